use brokerd_client::{Client, Envelope};

use crate::harness::{Running, closed_pipe, pattern};
use crate::support::Daemon;

#[test]
fn status_has_the_promised_keys() {
    let daemon = Daemon::with_arena("8MiB");
    daemon.fill("q", [pattern(1 << 20)]);
    let status = daemon.run("status --json").json();
    assert_eq!(status["pid"], daemon.process.0.id());
    assert!(status["clients"].as_u64() >= Some(1));
    assert_eq!(status["arena"]["budget_bytes"], 8 << 20);
    assert_eq!(status["arena"]["live_bytes"], 1 << 20);
    assert!(status["arena"]["resident_bytes"].as_u64() >= Some(1 << 20));
    assert!(daemon.run("status").ok().contains(&daemon.process.0.id().to_string()));
}

#[test]
fn memory_names_the_holders_largest_first() {
    let daemon = Daemon::start();
    daemon.fill("backlog", [pattern(1 << 20), pattern(1 << 20)]);
    let hoarder = Client::options().socket(&daemon.socket).name("hoarder").connect().unwrap();
    let _held = hoarder.put_object(pattern(3 << 20)).unwrap();

    let memory = daemon.run("memory --json").json();
    let [client, queue] = &memory["holders"].as_array().unwrap()[..] else { panic!("{memory}") };
    assert!(client["name"] == "hoarder" && client["bytes"] == 3 << 20, "{client}");
    assert!(client["pid"] == std::process::id() && client["oldest_us"].is_u64(), "{client}");
    assert!(queue["name"] == "backlog" && queue["bytes"] == 2 << 20 && queue["items"] == 2);

    let text = daemon.run("memory").ok();
    assert!(text.find("hoarder").unwrap() < text.find("backlog").unwrap());
    assert!(daemon.run("clients").ok().contains("hoarder"));
}

#[test]
fn users_text_cannot_steer_the_terminal() {
    const TEXT: &str = "a\x1b[2J\u{9b}\u{202e}\r\x07z";
    let daemon = Daemon::start();
    let client = Client::options().socket(&daemon.socket).name(TEXT).connect().unwrap();
    let queue = client.queue("q").unwrap();
    queue.put(Envelope::new().header(TEXT, TEXT).wrap(TEXT)).unwrap();
    queue.claim().unwrap().reject(TEXT).unwrap();
    queue.producer().unwrap().fail(TEXT).unwrap();
    let _held = client.put_object(pattern(5000)).unwrap();

    let assert_escaped = |shown: &str| {
        assert!(shown.contains("[2J"), "{shown:?}");
        assert!(
            shown.chars().all(|c| c == '\n' || (!c.is_control() && c != '\u{202e}')),
            "{shown:?}"
        );
    };
    for report in ["clients", "memory", "queue peek q.dead"] {
        assert_escaped(&daemon.run(report).ok());
        assert_escaped(&daemon.run(&format!("{report} --json")).ok());
    }
    assert_eq!(daemon.run("queue peek q.dead --json").json()[0]["headers"][TEXT], TEXT);
    assert_escaped(&daemon.run("get q --follow").stderr);
    for words in ["put q", "queue show"] {
        assert_escaped(&Running::start(daemon.ctl(words).arg(TEXT)).finish().stderr);
    }
    let usage = Running::start(daemon.ctl("get q --timeout").arg(TEXT)).finish().exits(2, &[]);
    assert!(!usage.stderr.contains(['\x1b', '\u{9b}', '\u{202e}']), "{:?}", usage.stderr);
}

#[test]
fn not_reaching_the_daemon_is_an_error_and_not_an_empty_queue() {
    let daemon = Daemon::start();
    daemon.run("--socket absent.sock get q --all").exits(2, &["absent.sock", "start `brokerd`"]);
    daemon.run("get q --all --namespace absent").exits(2, &["absent"]);
}

#[test]
fn a_report_into_a_closed_pipe_ends_quietly() {
    let daemon = Daemon::start();
    Running::writing_to(&mut daemon.ctl("status"), closed_pipe()).finish().ok();
}

#[test]
fn help_is_output_and_bad_usage_is_an_error() {
    let daemon = Daemon::start();
    assert!(daemon.run("--help").ok().contains("Exit status"));
    assert!(daemon.run("--version").ok().contains(env!("CARGO_PKG_VERSION")));
    assert_eq!(daemon.run("stats").exits(2, &["status"]).stdout, b"");
}

#[test]
fn clients_that_hold_too_much_for_one_page_are_all_listed() {
    let daemon = Daemon::start();
    let hoarders = ["first", "second", "third"].map(|name| {
        let client = Client::options().socket(&daemon.socket).name(name).connect().unwrap();
        (0..5000).map(|_| client.create_object(64).unwrap()).collect::<Vec<_>>()
    });
    let clients = daemon.run("clients --json").json();
    let hold_all = |client: &&serde_json::Value| client["held_objects"] == 5000;
    assert_eq!(clients.as_array().unwrap().iter().filter(hold_all).count(), hoarders.len());
}
