use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};
use std::process::Stdio;

use brokerd_client::{Encoding, Envelope, Message, Order, Queue, Settings};
use serde_json::json;

use crate::harness::{Running, pattern};
use crate::support::{DEADLINE, Daemon, wait_until};

#[test]
fn files_and_pipes_pass_unchanged() {
    let daemon = Daemon::start();
    for len in [0, 1, 512, 513, 70_000, 8 << 20, (8 << 20) + 1] {
        let payload = pattern(len);
        daemon.file("payload", &payload);
        daemon.run("put q payload").ok();
        daemon.pipe(&payload, "put q").ok();
        for _ in 0..2 {
            assert!(daemon.run("get q").bytes() == payload, "{len} bytes");
        }
    }
    daemon.assert_drains();
}

#[test]
fn each_file_is_a_message_and_a_dash_is_standard_input() {
    let daemon = Daemon::start();
    daemon.file("a", "\u{feff}a\r\n");
    assert_eq!(daemon.pipe("b", "put q a - a --json").json(), json!({"messages": 3, "bytes": 13}));
    assert_eq!(daemon.drain("q"), ["\u{feff}a\r\n", "b", "\u{feff}a\r\n"].map(str::as_bytes));
}

#[test]
fn redirected_input_is_read_from_where_it_stands() {
    let daemon = Daemon::start();
    let mut file = File::open(daemon.file("payload", pattern(9000))).unwrap();
    file.seek(SeekFrom::Start(1000)).unwrap();
    Running::start(daemon.ctl("put q").stdin(file)).finish().ok();
    assert_eq!(daemon.drain("q"), [&pattern(9000)[1000..]]);
}

#[test]
fn a_file_that_claims_to_be_empty_is_read_anyway() {
    let daemon = Daemon::start();
    daemon.run("put q /proc/version").ok();
    assert_eq!(daemon.drain("q"), [fs::read("/proc/version").unwrap()]);
}

#[test]
fn one_bad_file_stops_all_of_them() {
    let daemon = Daemon::with_arena("1MiB");
    daemon.file("good", "good");
    File::create(daemon.directory().join("huge")).unwrap().set_len(1 << 40).unwrap();
    daemon.run("put q good missing").exits(2, &["\"missing\"", "No such file"]);
    daemon.run("put q good .").exits(2, &["directory"]);
    daemon.run("put q good huge").exits(2, &["1099511627776", "1048576", "--arena-size"]);
    assert_eq!(daemon.info("q").totals.put, 0);
}

#[test]
fn a_pipe_may_nearly_fill_the_arena_but_not_exceed_it() {
    let daemon = Daemon::with_arena("4MiB");
    let payload = pattern((4 << 20) - (128 << 10));
    daemon.pipe(&payload, "put q").ok();
    assert!(daemon.run("get q").bytes() == payload);

    daemon.pipe(pattern((4 << 20) + 1), "put q").exits(2, &["4194305", "4194304"]);
    daemon.run("put q /dev/zero").exits(2, &["at least", "4194304"]);
    daemon.run("put q --lines /dev/zero").exits(2, &["line 1", "at least", "4194304"]);
}

#[test]
fn a_line_over_the_queues_bound_is_named() {
    let daemon = Daemon::start();
    daemon.run("queue create q --max-bytes 8").ok();
    let refused = daemon.pipe("a\nb\nfar too long\nc\n", "put q --lines");
    refused.exits(2, &["line 3", "12 bytes", "8 bytes", "2 messages went in"]);
    assert_eq!(daemon.drain("q"), [b"a", b"b"]);
}

#[test]
fn lines_are_the_same_however_the_file_was_saved() {
    let daemon = Daemon::start();
    let windows = "\u{feff}één\r\n\r\n t\rwo \r\n😀\r\n";
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in ["één\n\n t\rwo \n😀".as_bytes(), windows.as_bytes(), &utf16] {
        daemon.file("lines", saved);
        daemon.run("put q --lines lines lines").ok();
        assert_eq!(daemon.run("get q --all --lines").ok(), "één\n\n t\rwo \n😀\n".repeat(2));
    }
    daemon.pipe("", "put q --lines").ok();
    daemon.pipe(b"\xff\0\n\xef\xbb", "put q --lines").ok();
    assert_eq!(daemon.drain("q"), [b"\xff\0", b"\xef\xbb"]);

    daemon.pipe(b"\xff\xfea\0b", "put q --lines").ok();
    assert_eq!(daemon.drain("q"), ["a\u{fffd}".as_bytes()]);
    daemon.pipe("a\rb\r", "put q --lines").exits(0, &["warning", "CR"]);
}

#[test]
fn a_slow_pipes_lines_are_not_held_back() {
    let daemon = Daemon::start();
    let queue = daemon.client().queue("q").unwrap();
    let mut put = Running::start(daemon.ctl("put q --lines").stdin(Stdio::piped()));
    let mut stdin = put.process.0.stdin.take().unwrap();
    for (written, arrives) in [("\n", ""), ("a\nb", "a"), ("c\r\n", "bc")] {
        stdin.write_all(written.as_bytes()).unwrap();
        assert_eq!(&*queue.get_timeout(DEADLINE).unwrap(), arrives.as_bytes());
    }
    drop(stdin);
    put.finish().ok();
    assert!(queue.is_empty().unwrap());
}

#[test]
fn many_lines_pass_in_order_through_a_small_queue() {
    let daemon = Daemon::with_arena("4MiB");
    let line =
        |n: usize| format!("{n}{}\n", "x".repeat(if n.is_multiple_of(999) { 5 * n } else { 0 }));
    let text: String = (0..20_000).map(line).collect();
    daemon.run("queue create q --max-items 300").ok();
    let get = Running::start(&mut daemon.ctl("get q --follow --lines"));
    daemon.pipe(&text, "put q --lines --producer").ok();
    assert!(get.finish().ok() == text);
    daemon.assert_drains();
}

#[test]
fn a_full_queue_times_out_and_says_how_far_it_got() {
    let daemon = Daemon::start();
    daemon.file("large", pattern(5000));
    daemon.run("queue create q --max-items 2").ok();
    daemon.pipe("a\nb\nc\n", "put q --lines --timeout 20ms").exits(1, &["2 messages went in"]);
    daemon.run("put q large --timeout 20ms").exits(1, &["full"]);
    assert_eq!(daemon.drain("q"), [b"a", b"b"]);

    daemon.run("queue create r --max-items 1 --when-full refuse").ok();
    daemon.pipe("a\nb\n", "put r --lines").exits(1, &["1 message went in"]);
}

#[test]
fn the_envelope_reaches_the_consumer_on_every_path() {
    let daemon = Daemon::start();
    daemon.run("queue create q --order priority").ok();
    daemon.file("large", pattern(5000));
    for input in ["-", "--lines", "large"] {
        daemon.pipe("x", &format!("put q {input} -H a=b=c --header e= --priority -3")).ok();
        let message = daemon.run("get q --json").json();
        let mut headers = json!({"a": "b=c", "e": ""});
        if input == "large" {
            headers["filename"] = input.into();
        }
        assert_eq!(message["headers"], headers);
        assert_eq!(message["priority"], -3);
    }
    daemon.pipe("x", "put q --header oops").exits(2, &["oops", "NAME=VALUE"]);

    daemon.pipe("x", "put q --delay 1h").ok();
    daemon.pipe("x", "put q --ttl 1ms").ok();
    wait_until("it expires", || daemon.info("q").totals.expired == 1);
    assert_eq!((daemon.info("q").ready, daemon.info("q").delayed), (0, 1));
}

#[test]
fn a_producer_that_fails_is_not_a_clean_end() {
    let daemon = Daemon::start();
    daemon.run("queue create q --producers 2").ok();
    daemon.run("put q missing --producer").exits(2, &[]);
    daemon.pipe("a", "put q --producer").ok();
    assert_eq!(daemon.run("get q --follow").exits(2, &["missing"]).stdout, b"a");
}

#[test]
fn a_priority_that_would_be_ignored_gets_a_warning() {
    let daemon = Daemon::start();
    daemon.run("queue create shuffled --order shuffle").ok();
    daemon.run("queue create ranked --order priority").ok();
    daemon.pipe("x", "put q --priority 1").exits(0, &["fifo", "ignores --priority"]);
    daemon.pipe("x", "put shuffled --priority -1").exits(0, &["ignores --priority"]);
    daemon.pipe("x", "put ranked --priority 1").ok();
    assert_eq!(daemon.drain("q"), [b"x"]);

    let topic = daemon.client().topic("t").unwrap();
    let _plain = topic.subscribe(&Settings::new()).unwrap();
    daemon.pipe("x", "publish t --priority 1").exits(0, &["ignores --priority"]);
    let _ranked = topic.subscribe(&Settings::new().order(Order::Priority)).unwrap();
    daemon.pipe("x", "publish t --priority 1").ok();
}

#[test]
fn items_that_end_with_nul_pass_unchanged() {
    let daemon = Daemon::start();
    daemon.pipe(b"\xff\xfetwo\nlines\r\0\0last\r", "put q -0").ok();
    daemon.pipe("one\0", "put q --null").ok();
    assert_eq!(daemon.drain("q"), [&b"\xff\xfetwo\nlines\r"[..], b"", b"last\r", b"one"]);
    daemon.run("put q --null --lines").exits(2, &["--null", "--lines"]);
    daemon.run("queue create small --max-bytes 4").ok();
    daemon.pipe("a\0too long\0", "put small -0").exits(2, &["item 2", "1 message went in"]);
}

#[test]
fn a_whole_file_has_its_name_in_a_header() {
    let daemon = Daemon::start();
    daemon.file("small", "x");
    daemon.file("large", pattern(5000));
    for (input, expected) in [
        ("small", json!({"filename": "small"})),
        ("./large", json!({"filename": "./large"})),
        ("small -H filename=other", json!({"filename": "other"})),
        ("small --lines", json!({})),
        ("-", json!({})),
        ("/dev/stdin", json!({})),
    ] {
        daemon.pipe("x", &format!("put q {input}")).ok();
        assert_eq!(daemon.run("get q --json").json()["headers"], expected, "{input}");
    }
}

#[test]
fn text_that_is_no_file_gets_a_hint() {
    let daemon = Daemon::start();
    for text in ["hello", &"long".repeat(100)] {
        daemon.run(&format!("put q {text}")).exits(2, &[text, "standard input", "printf"]);
    }
}

#[test]
fn what_get_writes_as_json_is_read_back() {
    let daemon = Daemon::start();
    let ranked = Settings::new().order(Order::Priority);
    let [from, to] = ["from", "to"].map(|name| daemon.client().queue_with(name, &ranked).unwrap());
    let urgent = Envelope::new().priority(i64::MIN).header("a\n", "\u{202e}é").header("b", "");
    from.put(urgent.wrap("text\r\n\0\u{2028}😀")).unwrap();
    from.put_value(&("a value", 7)).unwrap();
    from.put_many([pattern(300_000), Vec::new()]).unwrap();
    from.put(Envelope::new().encoding(Encoding(200)).priority(3).wrap("last")).unwrap();
    let contents = |queue: &Queue| -> Vec<_> {
        let describe = |it: &Message| {
            format!("{:?}", (it.headers().collect::<Vec<_>>(), it.priority(), it.encoding()))
        };
        queue.peek(10).unwrap().iter().map(|it| (describe(it), it.to_vec())).collect()
    };
    let before = contents(&from);
    let saved = daemon.run("get from --all --json").bytes();
    assert_eq!(daemon.pipe(saved, "put to --from-json --json").json()["messages"], 5);
    assert!(contents(&to) == before);
}

#[test]
fn flags_go_over_the_json_and_unknown_keys_are_ignored() {
    let daemon = Daemon::start();
    daemon.run("queue create q --order priority").ok();
    let line = r#"{"id":"x","size":99,"priority":5,"headers":{"a":"1","b":"2"},"text":"t"}"#;
    daemon.pipe(format!("\u{feff}{line}\r\n\r\n"), "put q --from-json -H b=3 --priority 0").ok();
    let message = daemon.run("get q --all --json").json();
    assert!(message["headers"] == json!({"a": "1", "b": "3"}) && message["priority"] == 0);
    daemon.pipe(line, "put fifo --from-json").exits(0, &["ignores the priorities"]);
}

#[test]
fn a_line_that_is_no_message_is_named() {
    let daemon = Daemon::with_arena("1MiB");
    for (line, cause) in [
        (r#"{"text":"cut"#, "column"),
        (r#"["a"]"#, "not a JSON object"),
        (r#"{"size":1}"#, "neither"),
        (r#"{"text":"","base64":""}"#, "both"),
        (r#"{"base64":"!"}"#, "cannot be decoded"),
        (r#"{"text":"","encoding":256}"#, "256"),
        (&format!(r#"{{"text":"{}"}}"#, "x".repeat(1_100_000)), "1100000 bytes"),
    ] {
        let input = format!("{{\"text\":\"a\"}}\n\n{line}\n{{\"text\":\"b\"}}\n");
        daemon.pipe(input, "put q --from-json").exits(2, &["line 3", cause, "1 message went in"]);
        assert_eq!(daemon.drain("q"), [b"a"]);
    }
    daemon.run("put q --from-json /dev/zero").exits(2, &["line 1", "longer than"]);
}
