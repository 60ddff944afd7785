//! Calls: responses and ends, cancellation, handlers that go, and batches.

use std::pin::pin;

use brokerd_client::{Answer, Handler, Progress, Responder, Service, Stream};

use crate::kit::*;

on_both_transports!(
    responses_come_in_order_and_then_the_end,
    a_call_needs_exactly_one_response,
    a_failure_comes_after_the_responses,
    nothing_is_sent_after_the_end,
    envelopes_travel_both_ways,
    a_request_goes_to_a_free_handler,
    callers_take_turns,
    a_channel_tells_calls_apart_and_outlives_failures,
    queued_work_that_is_cancelled_never_starts,
    a_running_call_hears_of_each_kind_of_cancellation,
    a_callers_death_cancels_its_calls,
    a_request_waits_a_while_for_a_handler,
    a_killed_handler_loses_only_what_it_had_begun,
    a_dropped_accept_loses_nothing,
    a_batch_goes_when_it_is_full_or_has_lingered,
    bad_calls_are_refused,
    tasks_call_and_serve_on_one_thread,
);

impl Daemon {
    /// The scenario's service, through a new client.
    pub fn service(&self) -> Service {
        self.client().service("s")
    }

    pub fn handler(&self) -> Handler {
        self.service().handler().unwrap()
    }
}

#[track_caller]
pub fn accept(handler: &Handler, expected: u32) -> Responder {
    let (request, responder) = handler.accept_timeout(DEADLINE).unwrap();
    assert_eq!(number(request), expected);
    responder
}

#[track_caller]
pub fn read(stream: Stream) -> Vec<u32> {
    numbers(stream.map(Result::unwrap))
}

#[track_caller]
pub fn await_backlog(service: &Service, len: u64) {
    wait_until("the requests wait", || service.info().is_ok_and(|info| info.backlog == len));
}

fn responses_come_in_order_and_then_the_end(daemon: &Daemon) {
    let (service, handler) = (daemon.service(), daemon.handler());
    thread::scope(|scope| {
        scope.spawn(|| {
            let count_to = |request| (0..number(request)).map(|next| Ok::<_, String>(item(next)));
            handler.serve(|request, _| count_to(request)).unwrap();
        });
        let streams = [0, 1, 4, 3000].map(|len| (len, service.stream(item(len)).unwrap()));
        for (len, stream) in streams.into_iter().rev() {
            assert_eq!(read(stream), range(0..len));
        }
        let info = service.info().unwrap();
        assert_eq!([info.handlers, info.backlog, info.running, info.done], [1, 0, 0, 4]);
        assert_eq!(daemon.client().status().unwrap().services, [info]);
        handler.retire();
    });
}

fn a_call_needs_exactly_one_response(daemon: &Daemon) {
    let (service, handler) = (daemon.service(), daemon.handler());
    thread::scope(|scope| {
        scope.spawn(|| {
            handler.serve(|request, _| vec![Ok::<_, String>(item(4)); number(request) as usize])
        });
        mentions(fails(Invalid, service.call(item(0))), &["no response"]);
        mentions(fails(Invalid, service.call(item(1000))), &["several responses"]);
        assert_eq!(number(service.call(item(1)).unwrap()), 4);
        handler.retire();
    });
}

fn a_failure_comes_after_the_responses(daemon: &Daemon) {
    let stream = daemon.service().stream(item(1)).unwrap();
    let responder = accept(&daemon.handler(), 1);
    responder.send(item(4)).unwrap();
    let text = "é".repeat(50_000) + "the cause";
    responder.fail_with(&text, b"detail").unwrap();
    assert_eq!(number(stream.get().unwrap().unwrap()), 4);
    assert!(fails(HandlerFailed, stream.get()).message().ends_with("éthe cause"));
    assert_eq!(stream.failure_detail(), b"detail");
    assert!(stream.get().unwrap().is_none());
}

fn nothing_is_sent_after_the_end(daemon: &Daemon) {
    let stream = daemon.service().stream(item(1)).unwrap();
    let responder = accept(&daemon.handler(), 1);
    responder.reply(item(2)).unwrap();
    mentions(fails(ShutDown, responder.send(item(3))), &["after its end"]);
    fails(ShutDown, responder.end());
    assert_eq!(read(stream), [2]);
}

fn envelopes_travel_both_ways(daemon: &Daemon) {
    let (client, handler) = (daemon.client(), daemon.handler());
    let object = client.put_object(item(9)).unwrap();
    let envelope = Envelope::new().header("voice", "ada").containing(object.handle());
    let service = client.service("s").request_id("r1").deadline(NEVER);
    let stream = service.stream(envelope.clone().wrap(item(4))).unwrap();
    drop(object);

    let (mut request, responder) = handler.accept().unwrap();
    assert_eq!((request.header("voice"), responder.request_id()), (Some("ada"), "r1"));
    assert!(request.is_in_arena() && responder.deadline().is_some());
    request.make_mut().copy_from_slice(&item(14));
    responder.reply(envelope.wrap(&request)).unwrap();
    drop(request);

    let response = stream.get().unwrap().unwrap();
    assert!(response.is_in_arena() && number(&response) == 14);
    assert_eq!(number(client.object(response.contained()[0].handle()).unwrap()), 9);
}

fn a_request_goes_to_a_free_handler(daemon: &Daemon) {
    let (service, busy, free) = (daemon.service(), daemon.handler(), daemon.handler());
    let _slow = service.stream(item(0)).unwrap();
    let _unanswered = accept(&busy, 0);
    for next in 1..10 {
        let stream = service.stream(item(next)).unwrap();
        accept(&free, next).reply(item(next)).unwrap();
        assert_eq!(read(stream), [next]);
    }
    fails(Empty, free.try_accept());
}

fn callers_take_turns(daemon: &Daemon) {
    let (flooder, other, handler) = (daemon.service(), daemon.service(), daemon.handler());
    let _flood: Vec<_> = (0..50).map(|next| flooder.stream(item(next)).unwrap()).collect();
    await_backlog(&flooder, 50);
    let _one = other.stream(item(100)).unwrap();
    await_backlog(&other, 51);
    for next in [0, 100, 1, 2] {
        accept(&handler, next).end().unwrap();
    }
}

fn a_channel_tells_calls_apart_and_outlives_failures(daemon: &Daemon) {
    let (client, handler) = (daemon.client(), daemon.handler());
    let (channel, service) = (client.channel().unwrap(), client.service("s").request_id("same"));
    let next = || {
        let Answer { call, request_id, progress, .. } = channel.get().unwrap().unwrap();
        assert_eq!(&*request_id, "same");
        let what = match progress {
            Progress::Response(message) => number(message).to_string(),
            Progress::End => "end".into(),
            Progress::Failed { error, .. } => error.kind().code().into(),
        };
        (call, what)
    };
    let [a, b, c] = [0, 1, 2].map(|next| channel.send(&service, item(next)).unwrap());
    let responders = [0, 1, 2].map(|next| accept(&handler, next));
    responders[1].send(item(4)).unwrap();
    responders[0].fail("no").unwrap();
    responders[1].reply(item(5)).unwrap();
    for (call, what) in [(b, "4"), (a, "handler_failed"), (b, "5"), (b, "end")] {
        assert_eq!(next(), (call, what.into()));
    }

    let d = channel.send(&service, item(3)).unwrap();
    channel.close();
    fails(ShutDown, channel.send(&service, item(4)));
    channel.cancel(c);
    assert_eq!(next(), (c, "cancelled".into()));
    accept(&handler, 3).end().unwrap();
    assert_eq!(next(), (d, "end".into()));
    assert!(channel.get().unwrap().is_none());
}

fn queued_work_that_is_cancelled_never_starts(daemon: &Daemon) {
    let (service, handler) = (daemon.service(), daemon.handler());
    let cancelled = service.stream(item(4)).unwrap();
    cancelled.cancel();
    fails(Cancelled, cancelled.get());
    drop(service.stream(item(9)).unwrap());
    fails(TimedOut, service.clone().deadline(BRIEF).call(item(14)));
    fails(Empty, handler.try_accept());
    assert_eq!(service.info().unwrap().cancelled, 3);
    daemon.assert_drains();
}

fn a_running_call_hears_of_each_kind_of_cancellation(daemon: &Daemon) {
    let handler = daemon.handler();
    for way in ["cancel", "drop", "deadline"] {
        let mut deadline = if way == "deadline" { Duration::from_millis(500) } else { NEVER };
        // On a busy machine the deadline can pass before the call begins; then try a longer one.
        let (stream, responder) = loop {
            let stream = daemon.service().deadline(deadline).stream(item(1)).unwrap();
            match handler.accept_timeout(deadline.min(DEADLINE)) {
                Ok((request, responder)) => {
                    assert_eq!(number(request), 1);
                    break (stream, responder);
                }
                late => drop(fails(Empty, late)),
            }
            assert!(deadline < DEADLINE, "the request never came");
            fails(TimedOut, stream.get());
            deadline *= 2;
        };
        thread::scope(|scope| {
            let sender = scope.spawn(|| (0..).find_map(|_| responder.send(item(4)).err()).unwrap());
            assert!(stream.poll(DEADLINE));
            match way {
                "cancel" => stream.cancel(),
                "drop" => drop(stream),
                _ => assert_eq!(stream.last().unwrap().unwrap_err().kind(), TimedOut),
            }
            assert_eq!(sender.join().unwrap().kind(), Cancelled);
            // A loan that was on its way goes back when the handler next looks at its connection.
            let client = daemon.client();
            wait_until("all is freed", || {
                responder.is_cancelled() && client.status().unwrap().arena.live_bytes == 0
            });
        });
    }
}

#[test]
#[ignore = "a role"]
fn caller() {
    play(|client, mut line| {
        let _streams = [4, 9].map(|next| client.service("s").stream(item(next)).unwrap());
        line.say("sent");
        line.hear();
    });
}

fn a_callers_death_cancels_its_calls(daemon: &Daemon) {
    let (handler, mut child) = (daemon.handler(), daemon.cast(caller));
    child.line.expect("sent");
    let responder = accept(&handler, 4);
    responder.send(item(4)).unwrap();
    child.process.kill();
    wait_until("the call is cancelled", || responder.is_cancelled());
    fails(Empty, handler.try_accept());
    daemon.assert_drains();
}

fn a_request_waits_a_while_for_a_handler(daemon: &Daemon) {
    let (patient, hasty) = (daemon.service(), daemon.service().handler_wait(BRIEF));
    mentions(fails(NoHandler, hasty.call(item(4))), &["\"s\"", "no handler for 20ms"]);
    fails(NotFound, hasty.info());

    let early = patient.handler_wait(NEVER).stream(item(1)).unwrap();
    let handler = daemon.handler();
    accept(&handler, 1).reply(item(2)).unwrap();
    assert_eq!(read(early), [2]);

    // Waiting for a busy handler is not limited, and the wait begins when the last one goes.
    let queued = hasty.stream(item(3)).unwrap();
    assert!(!queued.poll(3 * BRIEF));
    drop(handler);
    fails(NoHandler, queued.get());
}

#[test]
#[ignore = "a role"]
fn doomed_handler() {
    play(|client, mut line| {
        let handler = client.service("s").handler().unwrap();
        let responder = accept(&handler, 0);
        responder.send(item(4)).unwrap();
        let mut second = pin!(handler.accept_async(None));
        assert!(client.block_on_timeout(second.as_mut(), Duration::ZERO).is_none());
        client.status().unwrap();
        line.say("free");
        line.hear();
    });
}

fn a_killed_handler_loses_only_what_it_had_begun(daemon: &Daemon) {
    let service = daemon.service().handler_wait(NEVER);
    let begun = service.stream(item(0)).unwrap();
    let mut child = daemon.cast(doomed_handler);
    child.line.expect("free");
    child.process.pause();
    // Without rings, a request is begun once it is sent.
    let offered = (!daemon.socket_only).then(|| service.stream(item(1)).unwrap());
    service.info().unwrap();
    child.process.kill();

    assert_eq!(number(begun.get().unwrap().unwrap()), 4);
    mentions(fails(WorkerLost, begun.get()), &["went away after 1 responses"]);
    let handler = daemon.handler();
    if let Some(offered) = offered {
        accept(&handler, 1).reply(item(2)).unwrap();
        assert_eq!(read(offered), [2]);
    }
    fails(Empty, handler.try_accept());
}

#[test]
fn a_stopped_handler_keeps_no_request_from_a_free_one() {
    let daemon = Daemon::start();
    let service = daemon.service().handler_wait(NEVER);
    let _begun = service.stream(item(0)).unwrap();
    let mut child = daemon.cast(doomed_handler);
    child.line.expect("free");
    let _offered = service.stream(item(1)).unwrap();
    service.info().unwrap();
    accept(&daemon.handler(), 1);
}

fn a_dropped_accept_loses_nothing(daemon: &Daemon) {
    let (client, service) = (daemon.client(), daemon.service());
    let (hesitant, other) = (client.service("s").handler().unwrap(), daemon.handler());
    for is_answered in [false, true] {
        let stream = service.stream(item(4)).unwrap();
        await_backlog(&service, 1);
        let mut future = Box::pin(hesitant.accept_async(None));
        let mut context = std::task::Context::from_waker(std::task::Waker::noop());
        let taken = future.as_mut().poll(&mut context);
        if is_answered {
            client.status().unwrap();
        }
        drop(future);
        // Without rings, an answer is given back once it has been read.
        client.status().unwrap();
        match taken {
            // The daemon can answer within the first poll.
            std::task::Poll::Ready(taken) => taken.unwrap().1.end().unwrap(),
            std::task::Poll::Pending => accept(&other, 4).end().unwrap(),
        }
        assert_eq!(read(stream), [0; 0]);
    }
}

fn a_batch_goes_when_it_is_full_or_has_lingered(daemon: &Daemon) {
    let (service, handler) = (daemon.service(), daemon.handler());
    let started = Instant::now();
    let streams: Vec<_> = (0..7).map(|next| service.stream(item(next)).unwrap()).collect();
    for (delay, expected) in [(NEVER, 0..5), (BRIEF, 5..7)] {
        let batch = handler.accept_many(5, delay).unwrap();
        assert_eq!(numbers(batch.iter().map(|(request, _)| request)), range(expected));
        for (request, responder) in batch.into_iter().rev() {
            responder.reply(item(number(request) + 10)).unwrap();
        }
    }
    assert!(started.elapsed() >= BRIEF);
    assert_eq!(streams.into_iter().flat_map(read).collect::<Vec<_>>(), range(10..17));
}

fn bad_calls_are_refused(daemon: &Daemon) {
    let (client, handler) = (daemon.client(), daemon.handler());
    let service = client.service("s");
    mentions(fails(Invalid, client.service("").call(item(4))), &["service name"]);
    fails(Invalid, client.service("a\nb").handler());
    fails(Invalid, service.clone().max_items(0).call(item(4)));
    fails(Invalid, service.clone().request_id(&"x".repeat(201)).call(item(4)));
    fails(Invalid, handler.accept_many(0, BRIEF));
    fails(Invalid, daemon.client().channel().unwrap().send(&service, item(4)));
    assert_ne!(client.private_service().unwrap().name(), client.private_service().unwrap().name());

    let stream = service.stream(item(1)).unwrap();
    let stale = Envelope::new().containing(brokerd_client::Handle(5 << 40 | 1));
    accept(&handler, 1).reply(stale.wrap(item(4))).unwrap();
    mentions(fails(Stale, stream.get()), &["a response was refused"]);

    let stream = service.stream(item(1)).unwrap();
    drop(accept(&handler, 1));
    mentions(fails(WorkerLost, stream.get()), &["gave it up"]);
}

fn tasks_call_and_serve_on_one_thread(daemon: &Daemon) {
    let service = daemon.service();
    let handler = service.handler().unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let call = |next| {
            let service = service.clone();
            tokio::spawn(async move { number(service.call_async(item(next)).await.unwrap()) })
        };
        let calls: Vec<_> = (0..100).map(call).collect();
        for _ in 0..100 {
            let (request, responder) = handler.accept_async(None).await.unwrap();
            tokio::spawn(async move { responder.reply_async(&request).await.unwrap() });
        }
        for (next, call) in (0..).zip(calls) {
            assert_eq!(call.await.unwrap(), next);
        }
    });
}
