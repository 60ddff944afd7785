//! A queue becomes durable while it is in use.

use std::thread;
use std::time::Duration;

use brokerd_client::{Claim, Client, Envelope, ErrorKind, Queue, Settings};
use rustix::process::Signal;

use crate::kit::{State, ctl, durable, jobs, stop, texts};
use crate::support::{Daemon, fails, mentions, wait_until};

const LARGE: &str = "a payload for the arena ";

/// Leaves a message of each kind in the queue `jobs`, of which the first is claimed.
fn fill(client: &Client) -> (Queue, Claim) {
    let queue = client.queue("jobs").unwrap();
    queue.put_many(["claimed", "rejected", "retried", &LARGE.repeat(500), "last"]).unwrap();
    queue.put(Envelope::new().delay(Duration::from_secs(3600)).wrap("delayed")).unwrap();
    let claim = queue.claim().unwrap();
    queue.claim().unwrap().reject("no").unwrap();
    queue.claim().unwrap().retry().unwrap();
    (queue, claim)
}

/// Stops the daemon after a further put, and looks for all that [`fill`] has left.
fn assert_all_is_kept(state: &State, daemon: Daemon, queue: &Queue) {
    wait_until("the queue is durable", || queue.info().unwrap().durable);
    queue.put("later").unwrap();
    assert_eq!(queue.len().unwrap(), 5);
    stop(daemon);
    let (_daemon, client) = state.start();
    let queue = client.existing_queue("jobs").unwrap();
    assert_eq!(texts(&queue), ["claimed", "retried", &LARGE.repeat(500), "last", "later"]);
    assert_eq!((queue.peek(2).unwrap()[1].attempt(), queue.info().unwrap().delayed), (2, 1));
    assert_eq!(texts(&client.existing_queue("jobs.dead").unwrap()), ["rejected"]);
}

#[test]
fn by_a_reload_even_beside_a_setting_that_cannot_change() {
    let state = State::new();
    let daemon = state.launch(&["--config", &state.config("[namespaces.default.queues.jobs]")]);
    let (queue, _claim) = fill(&daemon.client());
    state.config("[namespaces.default.queues.jobs]\ndurable = true\norder = 'priority'");
    daemon.process.signal(Signal::HUP);
    wait_until("the log names the setting", || daemon.log().contains("order cannot change"));
    assert_all_is_kept(&state, daemon, &queue);
}

#[test]
fn by_a_restart() {
    let state = State::new();
    let daemon = state.launch(&["--supervise", "--config", &state.config("")]);
    let (queue, _claim) = fill(&daemon.client());
    state.config("[namespaces.default.queues.jobs]\ndurable = true");
    ctl(&daemon, &["restart"]);
    assert!(queue.info().unwrap().durable);
    assert_all_is_kept(&state, daemon, &queue);
}

#[test]
fn by_a_request() {
    let state = State::new();
    let (daemon, client) = state.start();
    let (queue, _claim) = fill(&client);
    ctl(&daemon, &["queue", "update", "jobs", "--durable"]);
    assert_all_is_kept(&state, daemon, &queue);
}

#[test]
fn in_the_middle_of_a_stream() {
    let state = State::new();
    let (daemon, client) = state.start();
    let (producer, consumer) =
        (client.queue("jobs").unwrap(), daemon.client().queue("jobs").unwrap());
    for number in 0..200 {
        producer.put(number.to_string()).unwrap();
        assert_eq!(*consumer.get().unwrap(), *number.to_string().as_bytes());
    }
    producer.put_many(["taken"]).unwrap();
    (0..50).for_each(|number| producer.put(number.to_string()).unwrap());
    assert_eq!(*consumer.get().unwrap(), *b"taken");
    producer.make_durable().unwrap();
    drop(daemon);
    let (_daemon, client) = state.start();
    assert_eq!(texts(&jobs(&client)), (0..50).map(|it| it.to_string()).collect::<Vec<_>>());
}

#[test]
fn references_stay_in_memory_and_the_log_says_so() {
    let state = State::new();
    let (daemon, client) = state.start();
    let queue = client.queue_with("jobs", &Settings::new().max_items(2)).unwrap();
    let message = || Envelope::new().containing(queue.handle()).wrap("reply here");
    queue.put(message()).unwrap();
    queue.put("plain").unwrap();
    thread::scope(|scope| {
        let blocked = scope.spawn(|| queue.put(message()));
        wait_until("a put waits", || queue.info().unwrap().waiting_producers == 1);
        queue.make_durable().unwrap();
        mentions(daemon.log(), &["1 of its messages", "references"]);
        let claim = queue.claim().unwrap();
        assert!(!claim.is_durable());
        mentions(fails(ErrorKind::Invalid, blocked.join().unwrap()), &["references"]);
    });
}

#[test]
fn a_backlog_that_would_outgrow_the_budget_has_to_shrink_first() {
    let state = State::new();
    let daemon = state.launch(&["--arena-size", "256KiB", "--spill-size", "0"]);
    let queue = daemon.client().queue("jobs").unwrap();
    while queue.try_put("x").is_ok() {}
    mentions(fails(ErrorKind::ArenaFull, queue.make_durable()), &["\"jobs\"", "catch up"]);
    while queue.make_durable().is_err() {
        (0..50).for_each(|_| drop(queue.try_get().unwrap()));
    }
    let len = queue.len().unwrap();
    drop(daemon);
    let daemon = state.launch(&["--arena-size", "256KiB", "--spill-size", "0"]);
    assert!(len > 500 && jobs(&daemon.client()).len().unwrap() == len);
}

#[test]
fn durable_dead_letters_are_not_requeued_into_memory() {
    let state = State::new();
    let (daemon, client) = state.start();
    jobs(&client).put("precious").unwrap();
    jobs(&client).claim().unwrap().reject("no").unwrap();
    jobs(&client).delete().unwrap();
    let queue = client.queue("jobs").unwrap();
    queue.put("new").unwrap();
    mentions(
        fails(ErrorKind::Conflict, queue.requeue(None)),
        &["jobs.dead", "update NAME --durable"],
    );
    mentions(fails(ErrorKind::Conflict, client.queue_with("jobs", &durable())), &["update NAME"]);

    queue.make_durable().unwrap();
    assert_eq!(queue.requeue(None).unwrap(), 1);
    drop(daemon);
    let (_daemon, client) = state.start();
    assert_eq!(texts(&jobs(&client)), ["new", "precious"]);
}

#[test]
fn by_the_config_once_the_arena_has_room() {
    let state = State::new();
    let daemon =
        state.launch(&["--arena-size", "1MiB", "--spill-size", "0", "--config", &state.config("")]);
    let queue = daemon.client().queue("jobs").unwrap();
    queue.put_many(["x"; 5000]).unwrap();
    state.config("[namespaces.default.queues.jobs]\ndurable = true");
    daemon.process.signal(Signal::HUP);
    wait_until("the log says why not", || daemon.log().contains("stays in memory only"));
    (0..4990).for_each(|_| drop(queue.get().unwrap()));
    wait_until("the queue is durable", || queue.info().unwrap().durable);
    stop(daemon);
    let (_daemon, client) = state.start();
    assert_eq!(client.existing_queue("jobs").unwrap().len().unwrap(), 10);
}

#[test]
fn with_a_backlog_that_has_spilled() {
    let state = State::new();
    let daemon = state.launch(&["--arena-size", "16MiB"]);
    let (client, large) = (daemon.client(), |number: u8| vec![number; 1 << 20]);
    let queue = client.queue("jobs").unwrap();
    queue.put_many((0..10_000).map(|number| number.to_string())).unwrap();
    wait_until("a bundle has spilled", || client.status().unwrap().arena.spilled_bytes > 0);
    (0..40).for_each(|number| queue.put(large(number)).unwrap());
    queue.make_durable().unwrap();
    drop(daemon);

    let daemon = state.launch(&["--arena-size", "16MiB"]);
    let queue = jobs(&daemon.client());
    (0..10_000)
        .for_each(|number| assert_eq!(*queue.try_get().unwrap(), *number.to_string().as_bytes()));
    (0..40).for_each(|number| assert!(*queue.get().unwrap() == large(number)));
}
