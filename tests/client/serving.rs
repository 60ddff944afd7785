//! Calls: batches that requests join, and handlers that drain or load.

use std::sync::Arc;

use brokerd_client::{BatchCall, Handler, Service, Stream};

use crate::calls::{accept, await_backlog, read};
use crate::kit::*;

on_both_transports!(
    requests_take_the_places_of_calls_that_end_or_are_cancelled,
    an_unread_call_sits_out_of_its_batch,
    a_drain_finishes_paused_streams_and_takes_no_requests,
    what_outlasts_the_grace_period_is_lost,
    a_draining_handler_keeps_its_sequences_for_a_while,
    requests_wait_for_a_handler_that_is_loading,
);

const ENDLESS: u32 = u32::MAX;

type Serve = fn(&Handler);

/// Counts up to each request, in a batch of two. It fails a request for nothing.
fn in_batches(handler: &Handler) {
    let step = |batch: &mut [BatchCall<std::ops::Range<u32>, Vec<u8>>]| {
        assert!(batch.len() <= 2);
        thread::sleep(Duration::from_millis(1));
        for call in batch {
            match call.state.next() {
                Some(next) => call.send(next.to_le_bytes().into()),
                None => call.fail("nothing to count"),
            }
            if call.state.is_empty() {
                call.end();
            }
        }
    };
    handler.serve_batches(2, |request, _| 0..number(request), step).unwrap();
}

fn one_by_one(handler: &Handler) {
    let respond = |next: u32| {
        thread::sleep(Duration::from_millis(1));
        Ok::<_, String>(next.to_le_bytes())
    };
    handler.serve(|request, _| (0..number(request)).map(respond)).unwrap();
}

/// A handler on a thread of its own.
struct Served(Arc<Handler>, thread::JoinHandle<()>);

impl Served {
    fn start(daemon: &Daemon, serve: Serve) -> Self {
        let handler = Arc::new(daemon.handler());
        Self(Arc::clone(&handler), thread::spawn(move || serve(&handler)))
    }

    fn drain(self, grace: Duration) {
        self.0.drain(grace);
        wait_until("the handler has drained", || self.1.is_finished());
        self.1.join().unwrap();
    }
}

/// A stream that has begun, and pauses at `max_items`.
fn begun(service: &Service, count: u32, max_items: u64) -> Stream {
    let stream = service.clone().max_items(max_items).stream(item(count)).unwrap();
    assert!(stream.poll(DEADLINE));
    stream
}

fn counted(stream: Stream) -> Vec<u32> {
    stream.map(|it| u32::from_le_bytes(*it.unwrap().first_chunk().unwrap())).collect()
}

fn requests_take_the_places_of_calls_that_end_or_are_cancelled(daemon: &Daemon) {
    let (service, served) = (daemon.service(), Served::start(daemon, in_batches));
    let long = begun(&service, ENDLESS, 10_000);
    let short: Vec<_> = (1..5).map(|count| service.stream(item(count)).unwrap()).collect();
    for (count, stream) in (1..).zip(short) {
        assert_eq!(counted(stream), range(0..count));
    }
    fails(HandlerFailed, service.call(item(0)));

    let second = begun(&service, ENDLESS, 10_000);
    let third = service.stream(item(3)).unwrap();
    assert!(!third.poll(BRIEF));
    drop(second);
    assert_eq!(counted(third), range(0..3));
    assert_eq!(service.info().unwrap().paused, 0);
    drop(long);
    served.drain(NEVER);
    fails(Invalid, daemon.handler().serve_batches(0, |_, _| (), |_: &mut [BatchCall<_, &str>]| ()));
}

fn an_unread_call_sits_out_of_its_batch(daemon: &Daemon) {
    let (service, served) = (daemon.service(), Served::start(daemon, in_batches));
    let unread: Vec<_> = [2, 20, 20, 20].map(|count| (count, begun(&service, count, 1))).into();
    assert_eq!(counted(service.stream(item(5)).unwrap()), range(0..5));
    thread::scope(|scope| {
        for (count, stream) in unread {
            scope.spawn(move || assert_eq!(counted(stream), range(0..count)));
        }
    });
    served.drain(NEVER);
}

fn a_drain_finishes_paused_streams_and_takes_no_requests(daemon: &Daemon) {
    let service = daemon.service().handler_wait(NEVER);
    for serve in [in_batches, one_by_one] {
        let served = Served::start(daemon, serve);
        let stream = begun(&service, 20, 2);
        served.0.drain(NEVER);
        wait_until("it is no handler any more", || service.info().unwrap().handlers == 0);
        let waiting = service.stream(item(1)).unwrap();
        assert_eq!(counted(stream), range(0..20));
        served.drain(NEVER);
        accept(&daemon.handler(), 1).reply(item(7)).unwrap();
        assert_eq!(read(waiting), [7]);
    }
}

fn what_outlasts_the_grace_period_is_lost(daemon: &Daemon) {
    let service = daemon.service();
    for (serve, max_items) in
        [in_batches, one_by_one].into_iter().flat_map(|it| [(it, 1), (it, 10_000)])
    {
        let served = Served::start(daemon, serve);
        let mut stream = begun(&service, ENDLESS, max_items);
        served.drain(BRIEF);
        fails(WorkerLost, stream.find(Result::is_err).unwrap());
    }
}

fn a_draining_handler_keeps_its_sequences_for_a_while(daemon: &Daemon) {
    let service = daemon.service().handler_wait(NEVER);
    let step = |number| {
        service.clone().sequence("a", number == 0, number == 9).stream(item(number)).unwrap()
    };
    for ends in [true, false] {
        let (handler, _first) = (daemon.handler(), step(0));
        accept(&handler, 0).end().unwrap();
        handler.drain(NEVER);
        // The answer shows that the daemon has heard of the drain.
        fails(Empty, handler.try_accept());
        let _other = service.stream(item(5)).unwrap();
        await_backlog(&service, 1);
        let _second = step(1);
        accept(&handler, 1).end().unwrap();
        let last = ends.then(|| step(9));
        match ends {
            true => accept(&handler, 9).end().unwrap(),
            false => handler.drain(BRIEF),
        }
        wait_until("the handler has gone", || service.info().unwrap().handlers == 0);
        match last {
            Some(last) => assert!(read(last).is_empty()),
            None => drop(fails(WorkerLost, step(2).get())),
        }
        accept(&daemon.handler(), 5).end().unwrap();
    }
}

fn requests_wait_for_a_handler_that_is_loading(daemon: &Daemon) {
    let service = daemon.service().handler_wait(Duration::ZERO);
    let loading = daemon.service().loading().unwrap();
    let (first, second) = (service.stream(item(1)).unwrap(), service.stream(item(2)).unwrap());
    assert!(!first.poll(BRIEF));
    let info = service.info().unwrap();
    assert_eq!((info.handlers, info.loading, info.backlog), (0, 1, 2));
    accept(&daemon.handler(), 1).reply(item(7)).unwrap();
    assert_eq!(read(first), [7]);
    drop(loading);
    fails(NoHandler, second.get());
}
