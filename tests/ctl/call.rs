use std::fs::{self, File};

use brokerd_client::{Handler, Message, Responder};

use crate::harness::{Running, closed_pipe, pattern};
use crate::support::{DEADLINE, Daemon, wait_until};

fn serve(daemon: &Daemon) -> Handler {
    daemon.file("request", pattern(100_000));
    daemon.client().service("s").handler().unwrap()
}

fn accept(handler: &Handler) -> (Message, Responder) {
    handler.accept_timeout(DEADLINE).unwrap()
}

#[test]
fn responses_are_written_as_they_come() {
    let daemon = Daemon::start();
    let (handler, output) = (serve(&daemon), daemon.file("output", ""));
    let mut command = daemon.ctl("call s request -H a=b --request-id r --sequence q --start");
    let running = Running::writing_to(&mut command, File::create(&output).unwrap());
    let (request, responder) = accept(&handler);
    assert!(*request == pattern(100_000) && request.header("a") == Some("b"));
    assert!(responder.request_id() == "r" && responder.step().unwrap().start);
    responder.send("first").unwrap();
    wait_until("the first is written", || fs::read(&output).unwrap() == b"first");
    responder.reply(&request).unwrap();
    running.finish().ok();
    assert!(fs::read(&output).unwrap() == [b"first", &*request].concat());
}

#[test]
fn a_traceback_follows_the_responses_and_cannot_steer_the_terminal() {
    let daemon = Daemon::start();
    let handler = serve(&daemon);
    for (flag, expected) in [("--lines", "one\n"), ("--json", "\"text\":\"one\"}\n")] {
        let running = Running::start(&mut daemon.ctl(&format!("call s {flag}")));
        let (_, responder) = accept(&handler);
        responder.send("one").unwrap();
        responder.fail("Traceback:\n  line 1\nValueError: \x1b[2J\n").unwrap();
        let failed = running.finish().exits(2, &["\n  line 1\n", "ValueError: \\u{1b}[2J"]);
        assert!(failed.stdout.ends_with(expected.as_bytes()));
    }
}

#[test]
fn a_call_that_gets_nowhere_says_why() {
    let daemon = Daemon::with_arena("1MiB");
    daemon.run("call s --handler-wait 10ms").exits(1, &["\"s\"", "no handler"]);
    let _handler = serve(&daemon);
    daemon.run("call s --timeout 10ms").exits(1, &["deadline"]);
    daemon.run("call s missing").exits(2, &["missing"]);
    daemon.run("call s --start").exits(2, &["--sequence"]);
    daemon.pipe(pattern(2 << 20), "call s").exits(2, &["budget"]);
}

#[test]
fn a_closed_pipe_cancels_the_call() {
    let daemon = Daemon::start();
    let handler = serve(&daemon);
    let running = Running::writing_to(&mut daemon.ctl("call s"), closed_pipe());
    let (_, responder) = accept(&handler);
    responder.send("one").unwrap();
    running.finish().exits(2, &["standard output"]);
    wait_until("the call is cancelled", || responder.is_cancelled());
}

#[test]
fn status_shows_handlers_and_backlog() {
    let daemon = Daemon::start();
    let (_handler, service) = (serve(&daemon), daemon.client().service("s"));
    let _streams = ["a", "b"].map(|request| service.stream(request).unwrap());
    let row = &daemon.run("status --json").json()["services"][0];
    assert!(row["name"] == "s" && row["handlers"] == 1 && row["backlog"] == 2, "{row}");
    let text = daemon.run("status").ok();
    let last: Vec<_> = text.lines().last().unwrap().split_whitespace().collect();
    assert_eq!(last[..3], ["s", "1", "2"]);
}
