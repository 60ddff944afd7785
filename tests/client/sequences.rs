//! Calls in sequences.

use brokerd_client::{ServeOptions, Service, Stream, Work};

use crate::calls::{accept, await_backlog, read};
use crate::kit::*;

on_both_transports!(
    a_sequence_stays_on_one_handler_and_in_order,
    an_idle_sequence_expires,
    a_sequence_does_not_outlive_its_handler,
    no_handler_sees_a_sequence_without_its_start,
);

/// Sends a step of the sequence "a", which 0 starts and 9 ends.
fn step(service: &Service, number: u32) -> Stream {
    service.clone().sequence("a", number == 0, number == 9).stream(item(number)).unwrap()
}

fn a_sequence_stays_on_one_handler_and_in_order(daemon: &Daemon) {
    let (service, first, second) = (daemon.service(), daemon.handler(), daemon.handler());
    let streams: Vec<_> = (0..10).chain([0]).map(|next| step(&service, next)).collect();
    await_backlog(&service, 11);
    for next in 0..10 {
        let responder = accept(&first, next);
        let step = responder.step().unwrap();
        assert_eq!((&*step.sequence, step.start, step.end), ("a", next == 0, next == 9));
        fails(Empty, first.try_accept());
        fails(Empty, second.try_accept());
        responder.reply(item(next)).unwrap();
    }
    // Once it has ended, the id is free for any handler.
    accept(&second, 0).reply(item(10)).unwrap();
    assert_eq!(streams.into_iter().flat_map(read).collect::<Vec<_>>(), range(0..11));
    let _next = step(&service, 1);
    await_backlog(&service, 1);
    fails(Empty, first.try_accept());
    accept(&second, 1);
}

fn an_idle_sequence_expires(daemon: &Daemon) {
    let service = daemon.service();
    let handler = daemon.service().handler_with(&ServeOptions::new().sequence_idle(BRIEF)).unwrap();
    let _start = step(&service, 0);
    let responder = accept(&handler, 0);
    // A sequence with a request under way is not idle.
    fails(Empty, handler.accept_timeout(3 * BRIEF));
    assert_eq!(service.info().unwrap().sequences, 1);
    responder.end().unwrap();
    assert!(matches!(handler.work(1, Duration::ZERO).unwrap(), Work::Expired(id) if id == "a"));
    mentions(fails(NotFound, step(&service, 1).get()), &["\"a\"", "expired"]);
}

fn a_sequence_does_not_outlive_its_handler(daemon: &Daemon) {
    let (service, first, second) = (daemon.service(), daemon.handler(), daemon.handler());
    let [start, next] = [0, 1].map(|next| step(&service, next));
    accept(&first, 0).end().unwrap();
    assert_eq!(read(start), [0; 0]);
    drop(first);
    fails(WorkerLost, next.get());
    fails(WorkerLost, step(&service, 2).get());
    let _again = step(&service, 0);
    accept(&second, 0);
}

fn no_handler_sees_a_sequence_without_its_start(daemon: &Daemon) {
    let (service, handler) = (daemon.service(), daemon.handler());
    fails(NotFound, step(&service, 4).get());
    let [start, next] = [0, 1].map(|next| step(&service, next));
    drop(start);
    fails(NotFound, next.get());
    fails(Empty, handler.try_accept());
    assert_eq!(service.info().unwrap().sequences, 0);
}
