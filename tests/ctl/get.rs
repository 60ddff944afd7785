use std::fs::File;
use std::io::{self, Read};
use std::os::unix::process::ExitStatusExt;

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Running, closed_pipe, pattern};
use crate::support::{Daemon, wait_until};

#[test]
fn it_takes_as_many_as_it_is_asked_for() {
    let daemon = Daemon::start();
    daemon.fill("q", ["a", "b", "c", "", "d", "e"]);
    assert_eq!(daemon.run("get q").ok(), "a");
    assert_eq!(daemon.run("get q -n 3 --lines").ok(), "b\nc\n\n");
    assert_eq!(daemon.run("get q --all").ok(), "de");
    assert_eq!(daemon.info("q").totals.done, 6);
}

#[test]
fn nothing_there_is_status_1() {
    let daemon = Daemon::start();
    for flags in ["--all", "--timeout 0", "--timeout 10ms", "--follow --timeout 10ms"] {
        assert_eq!(daemon.run(&format!("get q {flags}")).exits(1, &["\"q\""]).stdout, b"");
    }
    daemon.fill("q", ["a"]);
    assert_eq!(daemon.run("get q -n 2 --timeout 10ms").exits(1, &["1 message"]).stdout, b"a");
    daemon.run("queue shutdown q").ok();
    daemon.run("get q").exits(1, &["shut down"]);
    daemon.run("get q --follow").ok();
    daemon.run("get q --all -n 2").exits(2, &["--all"]);
}

#[test]
fn it_waits_for_a_message() {
    let daemon = Daemon::start();
    let get = Running::start(&mut daemon.ctl("get q"));
    wait_until("it waits", || daemon.info("q").waiting_consumers == 1);
    daemon.fill("q", ["a", "b"]);
    assert_eq!(get.finish().ok(), "a");
    assert_eq!(daemon.drain("q"), [b"b"]);
}

#[test]
fn epochs_are_read_one_at_a_time_or_passed_over() {
    let daemon = Daemon::start();
    for epoch in ["a\nb", "c", "d", "e"] {
        daemon.pipe(epoch, "put q --lines").ok();
        daemon.run("queue end-epoch q").ok();
    }
    assert_eq!(daemon.run("get q --epoch").ok(), "ab");
    assert_eq!(daemon.run("get q --epoch").ok(), "c");
    assert_eq!(daemon.run("get q --all").ok(), "de");
}

#[test]
fn json_has_text_or_base64() {
    let daemon = Daemon::start();
    daemon.fill("q", [&b"a\nb"[..], b"\xff\0"]);
    let text = json!({"size": 3, "attempt": 1, "priority": 0, "headers": {}, "text": "a\nb"});
    let mut got = daemon.run("get q --json").json();
    let peeked = daemon.run("queue peek q --json").json();
    let [id, put_at] =
        ["id", "put_at"].map(|key| got.as_object_mut().unwrap().remove(key).unwrap());
    assert!(id != peeked[0]["id"] && put_at.as_str().unwrap().ends_with('Z'), "{id} {put_at}");
    assert_eq!(got, text);
    assert_eq!(daemon.run("get q --json").json()["base64"], "/wA=");
}

/// With one attempt allowed, a message that was charged for one would be a dead letter.
fn with_one_attempt(payloads: &[Vec<u8>]) -> Daemon {
    let daemon = Daemon::start();
    daemon.run("queue create q --max-attempts 1").ok();
    daemon.fill("q", payloads);
    daemon
}

#[test]
fn a_full_disk_or_a_closed_pipe_releases_everything() {
    let payloads = [b"a".to_vec(), pattern(100_000), b"c".to_vec()];
    let daemon = with_one_attempt(&payloads);
    let full = File::options().write(true).open("/dev/full").unwrap();
    Running::writing_to(&mut daemon.ctl("get q --all"), full).finish().exits(2, &["No space"]);
    Running::writing_to(&mut daemon.ctl("get q -n 2"), closed_pipe())
        .finish()
        .exits(2, &["stays queued"]);
    assert!(daemon.drain("q") == payloads);
}

#[test]
fn a_pipe_that_closes_midway_costs_only_what_was_read() {
    let payloads = [b"a".to_vec(), b"b".to_vec(), pattern(4 << 20), b"d".to_vec()];
    let daemon = with_one_attempt(&payloads);
    let (mut reader, writer) = io::pipe().unwrap();
    let get = Running::writing_to(&mut daemon.ctl("get q --all"), writer);
    reader.read_exact(&mut [0; 100]).unwrap();
    drop(reader);
    get.finish().exits(2, &["Broken pipe"]);
    assert!(daemon.drain("q") == payloads[2..]);
}

#[test]
fn a_signal_releases_what_a_slow_reader_has_not_taken() {
    let payloads = [b"a".to_vec(), pattern(4 << 20), b"c".to_vec()];
    let daemon = with_one_attempt(&payloads);
    let (mut reader, writer) = io::pipe().unwrap();
    let mut get = Running::writing_to(&mut daemon.ctl("get q --follow"), writer);
    reader.read_exact(&mut [0; 100]).unwrap();
    get.process.signal(Signal::TERM);
    assert_eq!(get.process.wait().signal(), Some(Signal::TERM.as_raw()));
    assert!(daemon.drain("q") == payloads[1..]);
}

#[test]
fn the_daemons_death_is_an_error() {
    let mut daemon = Daemon::start();
    let get = Running::start(&mut daemon.ctl("get q --follow --no-reconnect"));
    wait_until("it waits", || daemon.info("q").waiting_consumers == 1);
    daemon.process.kill();
    get.finish().exits(2, &["daemon"]);
}
