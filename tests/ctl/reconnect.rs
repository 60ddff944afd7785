//! Consumers that outlast their daemon.

use std::fs;
use std::io::{self, Read};

use rustix::process::Signal;

use crate::harness::Running;
use crate::support::{Daemon, wait_until};
use crate::work::AWAIT_GO;

fn await_consumers(daemon: &Daemon, count: u64) {
    let client = daemon.client();
    wait_until("they wait", || {
        client.queues().unwrap().iter().map(|queue| queue.waiting_consumers).sum::<u64>() == count
    });
}

#[test]
fn consumers_wait_for_the_queue_to_be_created_again() {
    for command in ["get q --follow", "work q -- cat"] {
        let mut daemon = Daemon::with_state();
        let consumer = Running::start(&mut daemon.ctl(command));
        daemon.fill("q", ["before "]);
        daemon.run("queue join q").ok();
        daemon.start_cold();
        consumer.await_stderr("does not have the queue");
        daemon.run("queue create q --max-attempts 2").ok();
        daemon.pipe("after", "put q --producer").ok();
        let finished = consumer.finish().exits(0, &["the daemon has gone", "connected again"]);
        assert_eq!(finished.stdout, b"before after");
    }
}

#[test]
fn subscribers_subscribe_again_with_their_settings_and_their_count() {
    let mut daemon = Daemon::with_state();
    let subscribers = ["", "--group g"].map(|group| {
        Running::start(&mut daemon.ctl(&format!("subscribe t -n 2 --max-items 7 {group}")))
    });
    await_consumers(&daemon, 2);
    daemon.pipe("a", "publish t").ok();
    subscribers.iter().for_each(|subscriber| subscriber.await_stdout("a"));
    daemon.start_cold();
    await_consumers(&daemon, 2);
    let queues = daemon.client().queues().unwrap();
    assert_eq!(queues.iter().filter(|queue| queue.max_items == Some(7)).count(), 2);
    daemon.pipe("b", "publish t").ok();
    for subscriber in subscribers {
        assert_eq!(subscriber.finish().exits(0, &["may have been missed"]).stdout, b"ab");
    }
}

#[test]
fn a_batch_is_written_whole_before_the_next_daemons_messages() {
    let mut daemon = Daemon::with_state();
    let (mut reader, writer) = io::pipe().unwrap();
    // Batches into a pipe grow to two messages after 128.
    // Each is more than one write, so the first is acknowledged in the middle of the second.
    let large = b"large".repeat(2 << 20);
    daemon.fill("q", [&b"x"[..]; 128].into_iter().chain([&large[..]; 2]));
    let get = Running::writing_to(&mut daemon.ctl("get q --follow"), writer);
    reader.read_exact(&mut [0; 129]).unwrap();
    assert_eq!(daemon.info("q").in_flight, 2);
    daemon.start_cold();
    daemon.pipe("next", "put q --producer").ok();
    let mut rest = Vec::new();
    reader.read_to_end(&mut rest).unwrap();
    assert!(rest == [&large[1..], &large, b"next"].concat());
    get.finish().exits(0, &["connected again"]);
}

#[test]
fn a_running_command_finishes_and_its_durable_message_comes_again() {
    let mut daemon = Daemon::with_state();
    daemon.run("queue create q --durable").ok();
    daemon.fill("q", ["a", "b"]);
    let script = format!("cat; {AWAIT_GO}; echo");
    let mut command = daemon.ctl("work q --all --deadline 1h --job-log jobs -- sh -c");
    let work = Running::start(command.arg(script));
    work.await_stdout("a");
    daemon.start_cold();
    daemon.file("go", "");
    assert_eq!(work.finish().exits(0, &["(\"a\") is not settled"]).stdout, b"a\na\nb\n");
    let log = fs::read_to_string(daemon.directory().join("jobs")).unwrap();
    assert!(log.lines().next().unwrap().contains(r#""outcome":"unknown""#), "{log}");
}

#[test]
fn the_wait_for_a_daemon_can_be_declined_limited_and_interrupted() {
    let mut daemon = Daemon::with_state();
    daemon.pipe("x", "put backlog --delay 1h").ok();
    let start = |command| Running::start(&mut daemon.ctl(command));
    let declining = [
        "get q",
        "work q --no-reconnect -- true",
        "subscribe t --no-reconnect",
        "work backlog --all -- true",
    ]
    .map(start);
    let service = start("work q -- true");
    // Its timeout does not run while its command does.
    daemon.fill("busy", [format!("echo started; {AWAIT_GO}")]);
    let limited = start("work busy --timeout 100ms -- sh -c {}");
    limited.await_stdout("started");
    await_consumers(&daemon, 5);
    daemon.process.kill();
    for consumer in declining {
        assert!(!consumer.finish().exits(2, &["daemon"]).stderr.contains("waiting"));
    }
    service.await_stderr("waiting for the next");
    service.process.signal(Signal::TERM);
    service.finish().exits(0, &[]);
    daemon.file("go", "");
    limited.finish().exits(2, &["no daemon", "gave up after 100ms"]);
}

#[test]
fn the_first_connection_does_not_wait() {
    let daemon = Daemon::start();
    for command in ["get q --follow", "subscribe t", "work q -- true"] {
        daemon.run(&format!("--socket absent.sock {command}")).exits(2, &["no daemon"]);
        daemon.run(&format!("--namespace absent {command}")).exits(2, &["absent"]);
    }
}
