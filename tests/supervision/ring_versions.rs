//! `brokerctl restart` to a program whose rings have another version.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use brokerd_protocol::shared::RING_VERSION;
use rustix::process::{getpid, kill_process};

use crate::crashes::hold_everything;
use crate::kit::*;
use crate::support::role::play;

/// Restarts into a program with the next version of the rings, and checks that nobody has any then.
#[track_caller]
fn upgrade(daemon: &Daemon) {
    let build = daemon.install_ring_version(RING_VERSION + 1);
    let (status, text) = daemon.restart();
    let client = daemon.client();
    assert_eq!((status, running_build(&client)), (0, build), "{text}");
    assert!(client.clients().unwrap().iter().all(|other| other.transport != "rings"));
    let versions = format!("ring version {}, not {RING_VERSION}", RING_VERSION + 1);
    mentions(daemon.log(), &[&versions, "go on over their sockets"]);
}

#[test]
fn all_that_clients_hold_and_wait_for_is_intact() {
    let daemon = Daemon::supervised();
    hold_everything(&daemon, |_| upgrade(&daemon));
}

#[test]
fn tasks_that_run_and_wait_and_a_handler_that_waits_go_on() {
    let daemon = Daemon::supervised();
    let (caller, server) = (daemon.client(), daemon.client());
    let (worker, handler) =
        (server.worker(&["f"]).unwrap(), server.service("s").handler().unwrap());
    let first = caller.function("f").submit_value(&1, &[]).unwrap();
    let queued = caller.function("f").submit_value(&2, &[]).unwrap();
    let waiting = caller.function("f").submit_value(&3, std::slice::from_ref(&queued)).unwrap();
    let running = worker.next_task_timeout(DEADLINE).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            let (request, responder) = handler.accept_timeout(DEADLINE).unwrap();
            responder.reply(item(number(&request) + 1)).unwrap();
        });
        wait_until("it waits", || caller.clients().unwrap().iter().any(|it| it.waiting > 0));
        upgrade(&daemon);
        let mut stream = caller.service("s").stream(item(6)).unwrap();
        assert_eq!(number(&stream.next().unwrap().unwrap()), 7);
    });
    running.finish_value(&10).unwrap();
    for result in [20, 30] {
        worker.next_task_timeout(DEADLINE).unwrap().finish_value(&result).unwrap();
    }
    let value = |result: brokerd_client::Ref| result.get_timeout(DEADLINE).unwrap().value::<i64>();
    assert_eq!([first, queued, waiting].map(|result| value(result).unwrap()), [10, 20, 30]);
}

/// One kind of stream: what its nth payload is, and how to take it.
type Stream = (fn(u32) -> Vec<u8>, fn(&Queue) -> u32);

fn by_claim(queue: &Queue) -> u32 {
    let claim = queue.claim_timeout(DEADLINE).unwrap();
    let (number, attempt) = (number(&claim), claim.attempt());
    claim.ack().unwrap();
    assert_eq!(attempt, 1);
    number
}

/// Short ones go in the cells of a direct ring, and the others in blocks.
const STREAMS: [Stream; 4] = [
    (|n| item(2 * n), |queue| next(queue) / 2),
    (|n| item(2 * n), |queue| by_claim(queue) / 2),
    (item, next),
    (item, by_claim),
];

#[test]
fn streams_of_every_kind_lose_and_repeat_nothing() {
    let daemon = Daemon::supervised();
    let (is_over, received) = (&AtomicBool::new(false), &STREAMS.map(|_| AtomicU32::new(0)));
    thread::scope(|scope| {
        let _stop = Stop(is_over);
        for (index, (make, take)) in STREAMS.into_iter().enumerate() {
            let (name, bounded) = (index.to_string(), Settings::new().max_items(64));
            let [from, to] = [(); 2].map(|()| daemon.client().queue_with(&name, &bounded).unwrap());
            const LAST: u32 = 1 << 30;
            scope.spawn(move || {
                let numbers = (0..).take_while(|_| !is_over.load(Relaxed)).chain([LAST]);
                numbers.for_each(|n| from.put_timeout(make(n), DEADLINE).unwrap());
            });
            scope.spawn(move || {
                for n in std::iter::repeat_with(|| take(&to)).take_while(|&n| n != LAST) {
                    assert_eq!(n, received[index].fetch_add(1, Relaxed), "in stream {index}");
                }
                assert_eq!(
                    to.info().unwrap().totals.put,
                    u64::from(received[index].load(Relaxed)) + 1
                );
            });
        }
        let await_flow = || {
            for count in received {
                let before = count.load(Relaxed);
                wait_until("the stream flows", || count.load(Relaxed) > before + 200);
            }
        };
        await_flow();
        upgrade(&daemon);
        await_flow();

        // Back again, where new clients get rings beside the old ones.
        daemon.install_build();
        assert_eq!(daemon.restart().0, 0);
        under_load(&daemon.client(), &daemon.client(), 0, || {});
        assert!(daemon.client().clients().unwrap().iter().any(|it| it.transport == "rings"));
        await_flow();
    });
    daemon.assert_drains();
}

#[test]
#[ignore = "a role for child processes"]
fn sleeper() {
    play(|client, mut line| {
        let [ahead, direct, empty] =
            ["ahead", "direct", "empty"].map(|it| client.queue(it).unwrap());
        (0..40).for_each(|n| ahead.put(item(n)).unwrap());
        (0..20).for_each(|n| assert_eq!(next(&ahead), n));
        for n in 0..100 {
            direct.put(item(2 * n)).unwrap();
            assert_eq!(next(&direct), 2 * n);
        }
        thread::scope(|scope| {
            scope.spawn(|| assert_eq!(next(&direct), 2));
            scope.spawn(|| assert_eq!(next(&empty), 5));
            line.say("ready");
            line.expect("go on");
        });
        (30..40).for_each(|n| assert_eq!(next(&ahead), n));
        (40..44).for_each(|n| ahead.put(item(n)).unwrap());
    });
}

#[test]
fn a_stopped_client_holds_up_nobody_and_goes_on_later() {
    let daemon = Daemon::supervised();
    let client = daemon.client();
    let [ahead, direct, empty] = ["ahead", "direct", "empty"].map(|it| client.queue(it).unwrap());
    let mut child = daemon.cast(sleeper);
    child.line.expect("ready");
    wait_until("it waits", || {
        [&direct, &empty].iter().all(|it| it.info().unwrap().waiting_consumers == 1)
    });
    child.process.pause();
    upgrade(&daemon);

    // Neither what was on offer to it nor what its gets wait for is bound to it.
    (20..30).for_each(|n| assert_eq!(next(&ahead), n));
    empty.put(item(3)).unwrap();
    assert_eq!(next(&empty), 3);
    empty.put(item(5)).unwrap();
    direct.put(item(2)).unwrap();
    child.process.signal(Signal::CONT);
    child.line.say("go on");
    child.finish();
    (40..44).for_each(|n| assert_eq!(next(&ahead), n));
    [ahead, direct, empty].iter().for_each(|queue| _ = fails(Empty, queue.try_get()));
    daemon.assert_drains();
}

/// Their frame is larger than a ring.
fn batch() -> impl Iterator<Item = Vec<u8>> {
    (0..30_000).map(|n| item(2 * n))
}

#[test]
#[ignore = "a role for child processes"]
fn stalled_producer() {
    play(|client, mut line| {
        let (kept, other) = (client.queue("kept").unwrap(), Client::connect_default().unwrap());
        let withdrawn = other.queue("withdrawn").unwrap();
        line.say("ready");
        line.expect("put");
        thread::scope(|scope| {
            scope.spawn(|| {
                assert_eq!(kept.put_many_timeout(batch(), DEADLINE).unwrap(), batch().count())
            });
            assert_eq!(withdrawn.try_put_many(batch()).unwrap(), 0);
            line.say("stalled");
        });
        withdrawn.put(item(1)).unwrap();
    });
}

#[test]
fn a_frame_that_is_half_in_the_ring_arrives_once_unless_it_was_withdrawn() {
    let daemon = Daemon::supervised();
    let client = daemon.client();
    let mut child = daemon.cast(stalled_producer);
    child.line.expect("ready");
    let process = loop_pid(&client);
    kill_process(pid(process), Signal::STOP).unwrap();
    wait_until("the daemon has stopped", || has_state(process, 'T'));
    child.line.say("put");
    child.line.expect("stalled");
    child.process.pause();
    kill_process(pid(process), Signal::CONT).unwrap();
    upgrade(&daemon);
    child.process.signal(Signal::CONT);
    child.finish();

    let [kept, withdrawn] = ["kept", "withdrawn"].map(|name| client.queue(name).unwrap());
    let all = kept.try_get_many(usize::MAX).unwrap();
    assert!(all.iter().map(|message| message.to_vec()).eq(batch()));
    assert_eq!((withdrawn.len().unwrap(), next(&withdrawn)), (1, 1));
}

#[test]
#[ignore = "a role for child processes"]
fn dies_after_its_ack() {
    play(|client, mut line| {
        let claim = client.queue("jobs").unwrap().claim().unwrap();
        line.say("holding");
        line.expect("ack");
        claim.ack().unwrap();
        kill_process(getpid(), Signal::KILL).unwrap();
    });
}

#[test]
fn the_request_that_finds_the_ring_closed_outlives_its_client() {
    let daemon = Daemon::supervised();
    let jobs = daemon.client().queue("jobs").unwrap();
    jobs.put(item(2)).unwrap();
    let mut child = daemon.cast(dies_after_its_ack);
    child.line.expect("holding");
    upgrade(&daemon);
    child.line.say("ack");
    child.process.wait();
    wait_until("the claim has ended", || jobs.info().unwrap().in_flight == 0);
    let totals = jobs.info().unwrap().totals;
    assert_eq!((totals.done, totals.retried), (1, 0));
}

#[test]
fn the_old_program_goes_on_with_the_moved_clients_if_the_new_one_fails_to_start() {
    let daemon = Daemon::supervised();
    daemon.install_ring_version(RING_VERSION + 1);
    let other = daemon.directory().join("other");
    fs::rename(daemon.program(), &other).unwrap();
    daemon.install_script(&format!("case \"$*\" in *--rehearse) exec {other:?} \"$@\";; esac"));
    hold_everything(&daemon, |client| {
        mentions(fails(Other, client.restart()), &["failed to start"]);
        assert_eq!(running_build(client), original_build());
    });
    mentions(daemon.log(), &["go on over their sockets"]);
}
