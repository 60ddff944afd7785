//! Standard streams that are closed, and readers that stop early.

use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use rustix::io::ioctl_fionread;
use rustix::process::Signal;

use crate::harness::{BROKERCTL, Finished, Running, closed_pipe};
use crate::support::{Daemon, wait_until};

fn numbers(range: std::ops::Range<usize>) -> Vec<Vec<u8>> {
    range.map(|number| format!("{number:04}").into_bytes()).collect()
}

/// With one attempt allowed, a message that was charged for one would be a dead letter.
fn with_numbers(count: usize) -> Daemon {
    let daemon = Daemon::start();
    daemon.run("queue create q --max-attempts 1").ok();
    daemon.fill("q", numbers(0..count));
    daemon
}

/// Runs a line of shell that starts with `brokerctl`, and gives that command's exit status.
fn shell(daemon: &Daemon, rest: &str) -> Finished {
    let script = format!("\"$0\" {rest}; exit ${{PIPESTATUS[0]}}");
    Running::start(daemon.command("bash").args(["-c", &script, BROKERCTL])).finish()
}

#[test]
fn a_closed_output_is_an_error_and_takes_nothing() {
    let daemon = with_numbers(3);
    daemon.pipe("value", "object put x").ok();
    for command in [
        "get q --all",
        "get q --json",
        "work q --all -- cat",
        "subscribe t --group g",
        "call s",
        "object get x",
        "object get x --json",
        "queue peek q",
        "status",
        "completions bash",
    ] {
        shell(&daemon, &format!("{command} >&-")).exits(2, &["standard output is closed"]);
    }
    shell(&daemon, "get q --all <&- >&- 2>&-").exits(2, &[]);
    shell(&daemon, "put other <<< x >&-").ok();
    assert_eq!(shell(&daemon, "get q <&- 2>&-").ok(), "0000");
    shell(&daemon, "get q 1<> /dev/null").ok();
    assert_eq!(daemon.drain("q"), numbers(2..3));
    Running::writing_to(&mut daemon.ctl("object get x --json"), closed_pipe())
        .finish()
        .exits(2, &["Broken pipe"]);
}

#[test]
fn a_closed_input_is_not_an_empty_one() {
    let daemon = Daemon::start();
    for command in ["put q", "put q --lines", "publish t", "object put x", "call s"] {
        shell(&daemon, &format!("{command} <&-")).exits(2, &["cannot read standard input"]);
    }
    assert_eq!(daemon.info("q").totals.put, 0);
    daemon.run("object get x").exits(1, &[]);
}

#[test]
fn head_costs_only_the_lines_that_it_shows() {
    let daemon = with_numbers(5000);
    let head = |lines| shell(&daemon, &format!("get q --all --lines | head -{lines}"));
    assert_eq!(head(1).exits(2, &["stays queued"]).stdout, b"0000\n");
    assert_eq!(head(100).exits(2, &[]).stdout.len(), 500);
    assert_eq!(daemon.info("q").ready, 4899);
    let rest = shell(&daemon, "get q --all | cat").bytes();
    assert!(rest == numbers(101..5000).concat());
    assert_eq!(daemon.info("q").totals.done, 5000);
}

#[test]
fn a_pipe_is_followed_to_the_byte() {
    let daemon = with_numbers(5000);
    let (mut reader, writer) = io::pipe().unwrap();
    let get = Running::writing_to(&mut daemon.ctl("get q --all"), writer);
    reader.read_exact(&mut [0; 4 * 3000 + 3]).unwrap();
    drop(reader);
    get.finish().exits(2, &["Broken pipe"]);
    assert!(daemon.drain("q") == numbers(3000..5000));
}

#[test]
fn a_socket_keeps_what_its_reader_has_not_taken() {
    let daemon = with_numbers(10);
    let (mut reader, writer) = UnixStream::pair().unwrap();
    let get = Running::writing_to(&mut daemon.ctl("get q --all"), OwnedFd::from(writer));
    reader.read_exact(&mut [0; 4 * 3 + 1]).unwrap();
    drop(reader);
    get.finish().exits(2, &["stays queued"]);

    let (mut reader, writer) = UnixStream::pair().unwrap();
    let get = Running::writing_to(&mut daemon.ctl("get q -n 2"), OwnedFd::from(writer));
    reader.read_exact(&mut [0; 4 * 2]).unwrap();
    drop(reader);
    get.finish().ok();
    assert_eq!(daemon.drain("q"), numbers(5..10));
}

#[test]
fn other_bytes_in_the_pipe_do_not_count_as_taken() {
    let daemon = with_numbers(2);
    let (mut reader, mut writer) = io::pipe().unwrap();
    writer.write_all(b"earlier").unwrap();
    let get = Running::writing_to(&mut daemon.ctl("get q"), writer);
    wait_until("it has written", || ioctl_fionread(&reader) == Ok(11));
    reader.read_exact(&mut [0; 10]).unwrap();
    drop(reader);
    get.finish().exits(2, &["stays queued"]);
    assert_eq!(daemon.drain("q"), numbers(0..2));
}

#[test]
fn a_signal_returns_what_lies_unread_in_the_pipe() {
    let daemon = with_numbers(2);
    let (reader, writer) = io::pipe().unwrap();
    let mut get = Running::writing_to(&mut daemon.ctl("get q --all"), writer);
    wait_until("it has written", || ioctl_fionread(&reader) == Ok(4));
    get.process.signal(Signal::TERM);
    assert_eq!(get.process.wait().signal(), Some(Signal::TERM.as_raw()));
    assert_eq!(daemon.drain("q"), numbers(0..2));
}

#[test]
fn a_group_keeps_what_head_has_not_taken() {
    let daemon = Daemon::start();
    let topic = daemon.client().topic("t").unwrap();
    let group = topic.subscribe_group("g", &Default::default()).unwrap();
    topic.publish_many(numbers(0..100)).unwrap();
    shell(&daemon, "subscribe t --group g --lines | head -1").exits(2, &["stays queued"]);
    assert_eq!(group.len().unwrap(), 99);
}

#[test]
fn a_consumer_that_waits_ends_with_its_reader() {
    let daemon = Daemon::start();
    for command in ["get q --follow", "subscribe t", "work q -- cat"] {
        let consumer = Running::writing_to(&mut daemon.ctl(command), closed_pipe());
        consumer.finish().exits(2, &["standard output"]);
    }
}

#[test]
fn a_closed_output_stops_work_and_costs_no_attempt() {
    for (jobs, redirection) in [(1, ""), (4, ""), (1, "2>&1 > /dev/null")] {
        let daemon = with_numbers(100);
        // It writes until `head` has gone, so no job can succeed.
        let stream = if redirection.is_empty() { 1 } else { 2 };
        let command = format!("sh -c 'exec yes >&{stream}' {redirection}");
        shell(&daemon, &format!("work q --all -j {jobs} -- {command} | head -1")).exits(2, &[]);
        assert_eq!(daemon.drain("q"), numbers(0..100));
    }
    let daemon = with_numbers(1);
    let work = Running::writing_to(&mut daemon.ctl("work q --all -- touch ran"), closed_pipe());
    work.finish().exits(2, &["standard output", "stays queued"]);
    assert!(!daemon.directory().join("ran").exists());
}

#[test]
fn a_job_is_done_once_its_output_has_been_read() {
    let daemon = with_numbers(100);
    let (mut reader, writer) = io::pipe().unwrap();
    let work = Running::writing_to(&mut daemon.ctl("work q --all -- cat"), writer);
    reader.read_exact(&mut [0; 4 * 2 + 1]).unwrap();
    drop(reader);
    work.finish().exits(2, &["stays queued"]);
    assert_eq!(daemon.drain("q"), numbers(2..100));
}

#[test]
fn a_job_whose_output_was_not_shown_stays_queued() {
    // The second succeeds whether or not it could write.
    for command in ["awk 1", "sh -c 'awk 1; true'"] {
        let daemon = with_numbers(100);
        let work = shell(&daemon, &format!("work q --all -- {command} | head -1"));
        assert_eq!(work.exits(2, &["stays queued"]).stdout, b"0000\n");
        // If `head` ends before the first job does, nothing tells whether all of that was shown.
        let left = daemon.drain("q");
        assert!(left == numbers(1..100) || left == numbers(0..100), "{} are left", left.len());
    }
}

#[test]
fn a_slow_reader_does_not_count_against_the_deadline() {
    let daemon = with_numbers(1);
    let (reader, writer) = io::pipe().unwrap();
    let work = Running::writing_to(&mut daemon.ctl("work q --deadline 2s -- cat"), writer);
    wait_until("it has written", || ioctl_fionread(&reader) == Ok(4));
    // A later claim with the same deadline shows when that has passed.
    daemon.fill("clock", ["tick"]);
    let clock = daemon.client().queue("clock").unwrap();
    let _claim = clock.with_claim_deadline(Duration::from_secs(3)).claim().unwrap();
    wait_until("the deadline has passed", || daemon.info("clock").totals.retried == 1);
    work.process.signal(Signal::TERM);
    work.finish().ok();
    assert_eq!(daemon.drain("q"), numbers(0..1));
}

#[test]
fn a_silent_daemon_is_not_a_drained_queue() {
    let daemon = with_numbers(4);
    let start = |flags: &str| {
        let (reader, writer) = io::pipe().unwrap();
        let get = Running::writing_to(&mut daemon.ctl(&format!("get q --all {flags}")), writer);
        wait_until("it has written", || ioctl_fionread(&reader) == Ok(4));
        (get, reader)
    };
    let ((patient, mut output), (hasty, mut other)) = (start(""), start("--timeout 1s"));
    daemon.process.signal(Signal::STOP);
    let stat = format!("/proc/{}/stat", daemon.process.0.id());
    wait_until("it has stopped", || std::fs::read_to_string(&stat).unwrap().contains(") T "));
    output.read_exact(&mut [0; 4]).unwrap();
    other.read_exact(&mut [0; 4]).unwrap();
    hasty.finish().exits(2, &["daemon"]);
    daemon.process.signal(Signal::CONT);
    // The last request of the other may be served, and its message then returns.
    assert!(["00020003", "00030002"].contains(&&*io::read_to_string(output).unwrap()));
    patient.finish().ok();
}

#[test]
fn a_command_goes_before_the_daemon_when_memory_runs_out() {
    let daemon = with_numbers(1);
    let own: i32 =
        std::fs::read_to_string("/proc/self/oom_score_adj").unwrap().trim().parse().unwrap();
    let its = shell(&daemon, "work q --all -- cat /proc/self/oom_score_adj").ok();
    assert_eq!(its.trim(), (own.max(0) + 500).min(1000).to_string());
}
