//! Carrying on with the next daemon, after a cold start.

use std::sync::mpsc;

use brokerd_client::Reconnecting;
use rustix::process::Signal;

use crate::kit::*;

fn reconnecting(
    daemon: &Daemon,
    open: fn(&Client) -> brokerd_client::Result<Queue>,
) -> Reconnecting<Queue> {
    let options = Client::options().socket(&daemon.socket).socket_only(daemon.socket_only);
    options.name("patient").reconnecting(open).unwrap()
}

/// Runs a call that may block. The test's watchdog knows only the first daemon.
fn in_thread<T: Send + 'static>(call: impl FnOnce() -> T + Send + 'static) -> impl FnOnce() -> T {
    let (sender, outcome) = mpsc::channel();
    thread::spawn(move || sender.send(call()));
    move || outcome.recv_timeout(DEADLINE).unwrap()
}

#[test]
fn a_waiting_consumer_goes_on_at_the_next_daemon() {
    for (socket_only, signal) in [(false, Signal::KILL), (true, Signal::TERM)] {
        let mut daemon = Daemon::with_state();
        daemon.socket_only = socket_only;
        let mut queue = reconnecting(&daemon, |client| client.queue("q"));
        let received = in_thread(move || number(queue.get().unwrap()));
        await_consumers(&daemon.queue(), 1);
        daemon.process.signal(signal);
        daemon.process.wait();
        daemon.start_cold();

        await_consumers(&daemon.queue(), 1);
        assert!(daemon.client().clients().unwrap().iter().any(|client| client.name == "patient"));
        fill(&daemon.queue(), 4..5);
        assert_eq!(received(), 4);
    }
}

#[test]
fn a_claim_ends_with_its_daemon_and_a_durable_message_comes_again() {
    let mut daemon = Daemon::with_state();
    fill(&daemon.queue_with(Settings::new().durable(true)), 4..5);
    let mut queue = reconnecting(&daemon, |client| client.queue("q"));
    let old = queue.claim().unwrap();
    daemon.start_cold();
    let new = in_thread(move || queue.claim().unwrap())();
    assert_eq!([number(&old), number(&new)], [4, 4]);
    fails(Disconnected, old.ack());
    new.ack().unwrap();
    daemon.queue().join_timeout(DEADLINE).unwrap();
}

#[test]
fn a_put_that_was_under_way_is_not_repeated() {
    let mut daemon = Daemon::with_state();
    fill(&daemon.queue_with(Settings::new().max_items(1)), 0..1);
    let mut queue = reconnecting(&daemon, |client| client.queue("q"));
    let put = in_thread(move || (queue.current().unwrap().put(item(1)), queue));
    await_producers(&daemon.queue(), 1);
    daemon.start_cold();
    let (outcome, mut queue) = put();
    fails(Disconnected, outcome);
    queue.current_timeout(DEADLINE).unwrap().put(item(2)).unwrap();
    assert_eq!(drain(&daemon.queue()), [2]);
}

#[test]
fn an_idle_producer_does_not_write_to_the_old_daemons_memory() {
    let mut daemon = Daemon::with_state();
    let mut queue = reconnecting(&daemon, |client| client.queue("q"));
    let consumer = daemon.queue();
    warm_up(queue.current().unwrap(), &consumer, by_get);
    daemon.start_cold();
    queue.current_timeout(DEADLINE).unwrap().put(item(0)).unwrap();
    assert_eq!(drain(&daemon.queue()), [0]);
}

#[test]
fn a_timeout_or_a_failed_open_leaves_it_usable() {
    let mut daemon = Daemon::with_state();
    drop(daemon.queue());
    let mut queue = reconnecting(&daemon, |client| client.existing_queue("q"));
    daemon.process.kill();
    fails(Unreachable, queue.current_timeout(BRIEF));
    assert!(!queue.is_connected());
    daemon.start_cold();
    fails(NotFound, queue.current_timeout(DEADLINE));
    fill(&daemon.queue(), 0..1);
    assert_eq!(number(queue.get().unwrap()), 0);
    daemon.queue().shutdown().unwrap();
    fails(ShutDown, queue.get());
}
