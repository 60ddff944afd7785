//! Calls: callers that do not read, and callers that flood.

use std::iter;
use std::sync::atomic::{AtomicU64, Ordering};

use brokerd_client::{Handler, Progress, Service};

use crate::calls::{accept, read};
use crate::kit::*;

on_both_transports!(a_stream_pauses_at_its_bounds_and_goes_on_when_it_is_read);

const MIB: usize = 1 << 20;

/// Answers `[size, count]` with that many responses of that size, for as long as `test` runs.
fn with_handler(handler: &Handler, test: impl FnOnce(&AtomicU64)) {
    struct Retire<'h>(&'h Handler);
    impl Drop for Retire<'_> {
        fn drop(&mut self) {
            self.0.retire();
        }
    }
    let made = &AtomicU64::new(0);
    thread::scope(|scope| {
        scope.spawn(|| {
            handler.serve(|request, _| {
                let [size, count]: [usize; 2] = request.value().unwrap();
                let response = move || {
                    made.fetch_add(1, Ordering::Relaxed);
                    Ok::<_, String>(vec![7; size])
                };
                iter::repeat_with(response).take(count)
            })
        });
        let _retire = Retire(handler);
        test(made);
    });
}

fn order(size: usize, count: usize) -> impl brokerd_client::Outgoing {
    Envelope::new().wrap_value(&[size, count]).unwrap()
}

#[track_caller]
fn await_pause(service: &Service) {
    wait_until("every running call is paused", || {
        service.info().is_ok_and(|info| info.paused > 0 && info.paused == info.running)
    });
}

fn a_stream_pauses_at_its_bounds_and_goes_on_when_it_is_read(daemon: &Daemon) {
    let service = daemon.service();
    let bounded = [(service.clone().max_items(5), 5), (service.max_bytes(3 * LARGE as u64), 3)];
    for (service, bound) in bounded {
        with_handler(&daemon.handler(), |made| {
            let stream = service.stream(order(LARGE, 100)).unwrap();
            await_pause(&service);
            // One more has been made, and waits with its handler.
            assert_eq!(made.load(Ordering::Relaxed), bound + 1);
            assert_eq!(service.call(order(1, 1)).unwrap().len(), 1);
            assert_eq!(stream.map(Result::unwrap).count(), 100);
        });
    }
}

#[test]
fn a_hundred_unread_streams_pause_only_themselves() {
    for size in [8, 100_000, MIB] {
        let daemon = Daemon::with_arena("32MiB");
        let (client, other) = (daemon.client(), daemon.service());
        let service = client.service("s");
        with_handler(&daemon.handler(), |_| {
            let open = |_| service.stream(order(size, usize::MAX)).unwrap();
            let streams: Vec<_> = (0..100).map(open).collect();
            await_pause(&service);
            assert_eq!(other.stream(order(MIB, 40)).unwrap().map(Result::unwrap).count(), 40);
            assert!(client.status().unwrap().arena.live_bytes <= 5 * MIB as u64);

            // The caller itself gets whatever it waits for, whatever it has only polled for.
            streams.iter().for_each(|stream| _ = stream.poll(Duration::ZERO));
            assert_eq!(service.call(order(2 * MIB, 1)).unwrap().len(), 2 * MIB);
            for stream in streams.iter().rev() {
                (0..3).for_each(|_| assert_eq!(stream.get().unwrap().unwrap().len(), size));
            }
            // Its limit is 4 MiB, which one response may pass; and each overdraft has 1 MiB.
            assert!(client.status().unwrap().arena.live_bytes <= 7 * MIB as u64);
        });
        daemon.assert_drains();
    }
}

#[test]
fn an_unread_channel_is_bounded_and_its_reader_can_still_call() {
    let daemon = Daemon::with_arena("32MiB");
    let client = daemon.client();
    let (channel, service) = (client.channel().unwrap(), client.service("s"));
    with_handler(&daemon.handler(), |_| {
        for _ in 0..100 {
            channel.send(&service, order(MIB, 1)).unwrap();
        }
        wait_until("the channel is full", || service.info().unwrap().done >= 4);
        assert_eq!(service.call(order(MIB, 1)).unwrap().len(), MIB);
        assert!(client.status().unwrap().arena.live_bytes <= 6 * MIB as u64);
        channel.close();
        let answers = iter::from_fn(|| channel.get().unwrap());
        assert_eq!(answers.filter(|it| matches!(it.progress, Progress::Response(_))).count(), 100);
    });
}

#[test]
fn floods_of_requests_leave_memory_for_the_responses() {
    for (size, count) in [(MIB, 40), (8, 5000)] {
        let daemon = Daemon::with_arena("16MiB");
        let handler = daemon.handler();
        let clients = [(); 4].map(|()| daemon.client());
        clients.iter().for_each(|client| client.set_threads(9));
        let channels = clients.each_ref().map(|client| client.channel().unwrap());
        thread::scope(|scope| {
            for (client, channel) in clients.iter().zip(&channels) {
                scope.spawn(move || {
                    let service = client.service("s");
                    for _ in 0..count {
                        channel.send(&service, vec![1; size]).unwrap();
                    }
                    channel.close();
                });
                scope.spawn(move || {
                    let answers = iter::from_fn(|| channel.get().unwrap());
                    let ends = answers.filter(|it| matches!(it.progress, Progress::End));
                    assert_eq!(ends.count(), count);
                });
            }
            wait_until("the callers are held up", || {
                let status = clients[0].status().unwrap();
                status.arena.waiting == 4 || status.services[0].backlog == 4 * 2048
            });
            for _ in 0..4 * count {
                let (request, responder) = handler.accept_timeout(DEADLINE).unwrap();
                responder.reply(&request).unwrap();
                daemon.feed_watchdog();
            }
        });
    }
}

#[test]
fn a_client_has_a_limit_on_its_calls() {
    let daemon = Daemon::with_arena("1MiB");
    let (service, handler) = (daemon.service(), daemon.handler());
    let mut streams: Vec<_> = (0..128).map(|_| service.stream(item(0)).unwrap()).collect();
    mentions(fails(Limit, service.stream(item(0)).unwrap().get()), &["128 calls"]);
    streams.clear();
    let stream = service.stream(item(1)).unwrap();
    let responder = accept(&handler, 1);
    fails(TooLarge, responder.send(vec![0; 2 * MIB]));
    responder.reply(item(2)).unwrap();
    assert_eq!(read(stream), [2]);
}
