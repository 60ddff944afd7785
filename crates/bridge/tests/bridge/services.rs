//! Calls between three machines.

use std::time::Instant;

use brokerd_client::{
    Encoding, ErrorKind, Handler, Message, Responder, ServeOptions, Service, Stream,
};

use crate::kit::*;

tests! { WithNats:
    a_call_crosses_with_its_terms_and_ends_once,
    a_stream_keeps_its_order_and_pauses_for_its_caller,
    requests_go_where_a_handler_is_free_and_sequences_stay,
    two_machines_may_choose_the_same_sequence_id,
    a_lost_part_ends_its_calls_and_the_rest_goes_on,
    what_cannot_cross_is_refused_with_the_reason,
    a_handler_that_goes_fails_no_call_that_it_had_not_begun,
}

pub const OFFER: &str = "[[offer]]\nservice = 'echo'\n";
pub const USE: &str = "[[use]]\nservice = 'echo'\n";

pub fn service(machine: &Machine) -> Service {
    machine.client().service("echo").deadline(DEADLINE).handler_wait(DEADLINE)
}

#[track_caller]
pub fn accept(handler: &Handler) -> (Message, Responder) {
    handler.accept_timeout(DEADLINE).unwrap()
}

#[track_caller]
pub fn await_machines(service: &Service, count: u64) {
    let handlers = || service.info().map_or(0, |info| info.handlers);
    wait_until(&format!("{count} machines serve"), || handlers() == count);
}

/// A call that has given its first response.
#[track_caller]
pub fn begin(service: &Service, handler: &Handler) -> (Stream, Responder) {
    let stream = service.stream("begin").unwrap();
    let (request, responder) = accept(handler);
    assert_eq!(&*request, b"begin", "an earlier request was repeated");
    responder.send("first").unwrap();
    assert_eq!(&*stream.get().unwrap().unwrap(), b"first");
    (stream, responder)
}

#[track_caller]
pub fn check_lost(stream: &Stream) {
    assert_eq!(stream.get().unwrap_err().kind(), ErrorKind::WorkerLost);
    assert!(stream.get().unwrap().is_none());
}

fn a_call_crosses_with_its_terms_and_ends_once(nats: &Nats) {
    let server = nats.start("max_payload: 64KB\nauthorization { token: sesame }");
    let token = tempfile::NamedTempFile::new().unwrap();
    fs::write(&token, "sesame").unwrap();
    let [near, far] = [USE, OFFER].map(|route| {
        Machine::start(&[&server], &format!("token_file = {:?}\n{route}", token.path()))
    });
    let (echo, loading) = (service(&near), service(&far).loading().unwrap());
    wait_until("it is loading", || echo.info().is_ok_and(|info| info.loading == 1));

    let request = Envelope::new().encoding(Encoding::PICKLE).header("user", "ada");
    let patient = echo.clone().request_id("one").handler_wait(Duration::ZERO);
    let stream = patient.stream(request.wrap(item(1, 9 << 20))).unwrap();
    let handler = service(&far).handler_with(&ServeOptions::new().about("echoes")).unwrap();
    drop(loading);
    let (request, responder) = accept(&handler);
    assert_eq!((number(&request), request.len()), (1, 9 << 20));
    assert_eq!((request.encoding(), request.header("user")), (Encoding::PICKLE, Some("ada")));
    assert_eq!(responder.request_id(), "one");
    assert!(responder.deadline().unwrap() <= Instant::now() + DEADLINE);
    assert_eq!(echo.info().unwrap().about, "echoes");
    responder.send(item(2, 5 << 20)).unwrap();
    responder.fail_with("it broke", b"detail").unwrap();
    assert_eq!(number(&stream.get().unwrap().unwrap()), 2);
    let error = stream.get().unwrap_err();
    assert_eq!((error.kind(), error.message()), (ErrorKind::HandlerFailed, "it broke"));
    assert_eq!(stream.failure_detail(), b"detail");

    let (stream, responder) = begin(&echo, &handler);
    stream.cancel();
    wait_until("the handler hears of it", || responder.is_cancelled());
    drop(responder);

    let stream = echo.clone().deadline(Duration::from_millis(200)).stream("late").unwrap();
    assert_eq!(stream.get().unwrap_err().kind(), ErrorKind::TimedOut);
    wait_until("the request has gone", || service(&far).info().unwrap().backlog == 0);

    drop(handler);
    await_machines(&echo, 0);
    let error = echo.handler_wait(Duration::ZERO).call("nobody").unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NoHandler);
}

fn a_stream_keeps_its_order_and_pauses_for_its_caller(nats: &Nats) {
    let server = nats.start("");
    let [near, far] = [USE, OFFER].map(|route| Machine::start(&[&server], route));
    let (echo, there) = (service(&near).max_items(8), service(&far));
    let handler = there.handler().unwrap();
    let (stream, responder) = begin(&echo, &handler);
    let mut sent = 0;
    wait_until("both daemons have paused the stream", || {
        while responder.has_room(&item(sent, 64)).unwrap() {
            responder.send(item(sent, 64)).unwrap();
            sent += 1;
            assert!(sent < 1000, "nothing holds the handler back");
        }
        echo.info().unwrap().paused == 1
    });

    let other = echo.stream("other").unwrap();
    let (_, second) = accept(&handler);
    second.reply("passes").unwrap();
    assert_eq!(&*other.get().unwrap().unwrap(), b"passes");
    while responder.has_room(&item(sent, 64)).unwrap() {
        responder.send(item(sent, 64)).unwrap();
        sent += 1;
        assert!(sent < 1000, "nothing holds the handler back");
    }

    thread::scope(|scope| {
        scope.spawn(|| {
            (sent..1500).for_each(|number| responder.send(item(number, 64)).unwrap());
            responder.end().unwrap();
        });
        assert_eq!(stream.map(|it| number(&it.unwrap())).collect::<Vec<_>>(), range(0..1500));
    });
}

fn requests_go_where_a_handler_is_free_and_sequences_stay(nats: &Nats) {
    let servers = nats.cluster("");
    let [near, a, b] = [(0, USE), (1, OFFER), (2, OFFER)]
        .map(|(at, route)| Machine::start(&[&servers[at]], route));
    let echo = service(&near);
    let handlers = [&a, &b].map(|machine| service(machine).handler().unwrap());
    await_machines(&echo, 2);
    // An accept that timed out would count as a free place, so this takes only what is there.
    let there = [service(&a), service(&b)];
    let next = || {
        let mut found = None;
        wait_until("a request arrives", || {
            found = there.iter().position(|it| it.info().unwrap().backlog > 0);
            found.is_some()
        });
        (found.unwrap(), accept(&handlers[found.unwrap()]).1)
    };
    let ask = |service: &Service| {
        let stream = service.stream("which").unwrap();
        let (machine, responder) = next();
        responder.reply("this").unwrap();
        assert_eq!(stream.map(Result::unwrap).count(), 1);
        machine
    };

    let home = ask(&echo.clone().sequence("s", true, false));
    for is_end in [false, false, false, false, true] {
        assert_eq!(ask(&echo.clone().sequence("s", false, is_end)), home);
    }

    let _long = echo.stream("long").unwrap();
    let (busy, _responder) = next();
    for _ in 0..10 {
        assert_ne!(ask(&echo), busy);
    }

    // A running batch that has places to fill gets more than one call.
    let _other = echo.stream("long").unwrap();
    let (_, _responder) = next();
    let _joining = [echo.stream("joins").unwrap(), echo.stream("joins").unwrap()];
    let mut admitted = Vec::new();
    wait_until("both join", || {
        admitted.extend(handlers[busy].admit(2 - admitted.len()).unwrap());
        admitted.len() == 2
    });
}

fn two_machines_may_choose_the_same_sequence_id(nats: &Nats) {
    let server = nats.start("");
    let [a, b, far] = [USE, USE, OFFER].map(|route| Machine::start(&[&server], route));
    let handler = service(&far).handler().unwrap();
    let [a, b] = [&a, &b].map(service);
    [&a, &b].into_iter().for_each(|it| await_machines(it, 1));
    let id_there = |service: &Service, start, end| {
        let stream = service.clone().sequence("s", start, end).stream("step").unwrap();
        let (_, responder) = accept(&handler);
        let id = responder.step().unwrap().sequence.clone();
        responder.reply("done").unwrap();
        assert_eq!(stream.map(Result::unwrap).count(), 1);
        id
    };
    assert_eq!([id_there(&a, true, false), id_there(&b, true, false)], ["s", "s~2"]);
    assert_eq!([id_there(&a, false, true), id_there(&b, false, false)], ["s", "s~2"]);
    assert_eq!([id_there(&b, false, true), id_there(&b, true, true)], ["s~2", "s"]);
}

fn a_lost_part_ends_its_calls_and_the_rest_goes_on(nats: &Nats) {
    let mut server = nats.start("");
    let [mut near, mut a, mut b] = [USE, OFFER, OFFER]
        .map(|route| Machine::start(&[&server], &format!("timeout = 3\n{route}")));
    let (echo, handler) = (service(&near), service(&a).handler().unwrap());

    let (stream, responder) = begin(&echo, &handler);
    drop(responder);
    check_lost(&stream);

    let (stream, responder) = begin(&echo, &handler);
    server.restart();
    check_lost(&stream);
    wait_until("the handler hears of it", || responder.is_cancelled());
    drop(responder);

    let (stream, responder) = begin(&echo, &handler);
    near.restart_bridge();
    check_lost(&stream);
    wait_until("the handler hears of it", || responder.is_cancelled());
    drop(responder);

    let (stream, _responder) = begin(&echo.clone().sequence("s", true, false), &handler);
    a.bridge.kill();
    check_lost(&stream);
    let next = echo.clone().sequence("s", false, false).call("next").unwrap_err();
    assert!(matches!(next.kind(), ErrorKind::WorkerLost | ErrorKind::NotFound), "{next}");

    let (stream, _responder) = begin(&echo, &service(&b).handler().unwrap());
    b.restart_daemon();
    check_lost(&stream);

    let handler = service(&b).handler().unwrap();
    let (_stream, responder) = begin(&echo, &handler);
    near.restart_daemon();
    wait_until("the handler hears of it", || responder.is_cancelled());
    drop(responder);

    // A bridge that is told to stop lets its calls end.
    let echo = service(&near);
    let (stream, responder) = begin(&echo, &handler);
    b.bridge.signal(Signal::TERM);
    await_machines(&echo, 0);
    responder.reply("last").unwrap();
    assert_eq!(stream.map(|it| it.unwrap().to_vec()).collect::<Vec<_>>(), [b"last"]);
    assert!(b.bridge.terminate().success());
}

fn what_cannot_cross_is_refused_with_the_reason(nats: &Nats) {
    let server = nats.start("");
    let near = Machine::start(&[&server], USE);
    let far = Machine::with_daemon(&[&server], OFFER, &["--arena-size", "8MiB"]);
    let (client, handler) = (near.client(), service(&far).handler().unwrap());
    let echo = client.service("echo").deadline(DEADLINE).handler_wait(DEADLINE);
    let pickle = || Envelope::new().encoding(Encoding::PICKLE).wrap("code");
    mentions(echo.call(pickle()).unwrap_err().message(), &["request", "pickle = true"]);

    mentions(echo.call(item(0, 9 << 20)).unwrap_err().message(), &["9437184 bytes", "arena size"]);

    let stored = client.put("value").unwrap();
    let nested = Envelope::new().containing(stored.handle()).wrap("list");
    mentions(echo.call(nested).unwrap_err().message(), &["cannot leave", "reference"]);

    let (stream, responder) = begin(&echo, &handler);
    responder.send(pickle()).unwrap();
    mentions(stream.get().unwrap_err().message(), &["response", "pickle = true"]);
    wait_until("the handler hears of it", || responder.is_cancelled());
    drop(responder);

    let (stream, responder) = begin(&echo, &handler);
    responder.fail_with("it broke", b"a pickled exception").unwrap();
    assert_eq!(stream.get().unwrap_err().message(), "it broke");
    assert_eq!(stream.failure_detail(), b"");
}

fn a_handler_that_goes_fails_no_call_that_it_had_not_begun(nats: &Nats) {
    let server = nats.start("");
    let [near, far] = [USE, OFFER].map(|route| Machine::start(&[&server], route));
    let (echo, there) = (service(&near), service(&far));
    let answer = |handler: &Handler, stream: Stream| {
        let (request, responder) = accept(handler);
        responder.reply(&*request).unwrap();
        stream.map(|it| it.unwrap().to_vec()).collect::<Vec<_>>()
    };

    let old = there.handler().unwrap();
    let waiting = echo.stream("waits").unwrap();
    wait_until("it has crossed", || there.info().unwrap().backlog == 1);
    let local = echo.handler().unwrap();
    old.retire();
    assert_eq!(answer(&local, waiting), [b"waits"]);
    drop((old, local));
    await_machines(&echo, 0);

    // One that drains gets the steps of its sequence, and nothing else.
    let old = there.handler().unwrap();
    let step = |start, end| echo.clone().sequence("s", start, end).stream("step").unwrap();
    answer(&old, step(true, false));
    old.drain(DEADLINE);
    wait_until("it drains here too", || echo.info().unwrap().draining == 1);
    let other = echo.stream("other").unwrap();
    answer(&old, step(false, false));
    assert_eq!(there.info().unwrap().backlog, 0);
    assert_eq!(answer(&there.handler().unwrap(), other), [b"other"]);
}
