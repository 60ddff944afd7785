//! With the daemon stopped, timeouts still hold, and nothing is lost or done twice.

use std::pin::pin;

use brokerd_client::{ErrorKind, GRACE, Progress, Result, Select};
use rustix::process::Signal;
use tokio::runtime::Builder;

use crate::futures::run_by_hand;
use crate::kit::*;

on_both_transports!(
    every_timed_wait_ends_and_loses_nothing,
    futures_end_in_any_event_loop,
    a_full_ring_or_socket_holds_up_no_timeout,
    what_comes_too_late_goes_back_while_the_client_is_idle,
);

fn resume(daemon: &Daemon) {
    daemon.process.signal(Signal::CONT);
}

/// Checks that a call fails for want of an answer, and has waited for one.
#[track_caller]
fn unanswered<T>(kind: ErrorKind, call: impl FnOnce() -> Result<T>) {
    let started = Instant::now();
    assert!(fails(kind, call().map(drop)).is_unanswered());
    assert!(started.elapsed() >= GRACE);
}

/// Without rings, a put cannot be withdrawn.
fn put_failure(daemon: &Daemon) -> ErrorKind {
    if daemon.socket_only { OutcomeUnknown } else { Full }
}

macro_rules! side_by_side {
    ($($call:expr;)*) => { thread::scope(|scope| { $(scope.spawn(|| $call);)* }) };
}

fn every_timed_wait_ends_and_loses_nothing(daemon: &Daemon) {
    let (queue, other) = (daemon.queue(), daemon.queue());
    let client = queue.client();
    fill(&other, 0..8);
    let select = Select::new([queue.clone(), client.queue("idle").unwrap()]).unwrap();
    let refs = [client.put(b"value").unwrap()];
    let service = client.service("s").deadline(BRIEF);
    let (handler, channel) = (client.service("h").handler().unwrap(), client.channel().unwrap());
    daemon.process.pause();
    side_by_side! {
        unanswered(Empty, || queue.try_get());
        unanswered(Empty, || queue.get_timeout(BRIEF));
        unanswered(Empty, || queue.claim_timeout(BRIEF));
        unanswered(Empty, || queue.get_many_timeout(Batch::exactly(2), BRIEF));
        unanswered(Empty, || queue.try_claim_many(2));
        unanswered(Empty, || select.get_timeout(BRIEF));
        unanswered(Empty, || handler.accept_timeout(BRIEF));
        unanswered(Full, || queue.loan_timeout(LARGE, BRIEF));
        unanswered(Full, || queue.try_put(item(4)));
        unanswered(Full, || client.try_create_object(LARGE));
        unanswered(Full, || client.put_timeout(item(4), BRIEF));
        unanswered(TimedOut, || queue.join_timeout(BRIEF));
        unanswered(TimedOut, || refs[0].get_timeout(BRIEF));
        unanswered(TimedOut, || service.call(b"small"));
        unanswered(TimedOut, || service.call(item(4)));
        unanswered(TimedOut, || service.stream(b"").unwrap().get());
        assert_eq!(client.wait_timeout(&refs, 1, BRIEF).unwrap().len(), 0);
        unanswered(TimedOut, || {
            channel.send(&service, b"")?;
            match channel.get()?.unwrap().progress {
                Progress::Failed { error, .. } => Err(error),
                _ => Ok(()),
            }
        });
    }
    resume(daemon);
    let messages: Vec<_> = (0..8).map(|_| other.get().unwrap()).collect();
    assert_eq!(sorted(numbers(&messages)), range(0..8));
    assert!(messages.iter().all(|message| message.attempt() == 1));
    assert_eq!(queue.len().unwrap(), 0);
}

fn futures_end_in_any_event_loop(daemon: &Daemon) {
    let (in_tokio, by_hand) = (daemon.queue(), daemon.queue());
    // It has no timers of its own.
    let runtime = Builder::new_current_thread().enable_io().build().unwrap();
    daemon.process.pause();
    side_by_side! {
        unanswered(Empty, || runtime.block_on(in_tokio.get_async(Some(BRIEF))));
        unanswered(Empty, || run_by_hand(&by_hand.client(), by_hand.claim_async(Some(BRIEF))));
    }
    resume(daemon);
}

fn a_full_ring_or_socket_holds_up_no_timeout(daemon: &Daemon) {
    let (queue, other) = (daemon.queue(), daemon.queue());
    queue.put(item(4)).unwrap();
    let (held, batch) = (queue.get().unwrap(), vec![[7; 500]; 4000]);
    daemon.process.pause();
    let mut putting = pin!(queue.put_many_async(&batch, Some(BRIEF)));
    assert!(queue.client().block_on_timeout(putting.as_mut(), Duration::ZERO).is_none());
    drop(held);
    side_by_side! {
        unanswered(Empty, || queue.try_get());
        unanswered(Full, || queue.client().function("f").try_submit(b"", &[]));
        assert_eq!(queue.try_put_many(&batch).unwrap(), 0);
    }
    match queue.client().block_on_timeout(putting, DEADLINE).unwrap() {
        Ok(count) => assert_eq!((count, put_failure(daemon)), (0, Full)),
        Err(error) => assert_eq!(error.kind(), put_failure(daemon)),
    }
    resume(daemon);
    // The release was behind the batch, and this client does nothing more to send it.
    wait_until("it is released", || other.client().status().unwrap().objects == 0);
    queue.len().unwrap();
    // The get that gave up may have been served, and its message is then on its way back.
    let expected = if daemon.socket_only { 4000 } else { 0 };
    wait_until("all are queued", || other.len().unwrap() >= expected);
    assert_eq!(other.purge().unwrap(), expected);
}

fn what_comes_too_late_goes_back_while_the_client_is_idle(daemon: &Daemon) {
    let (idle, other) = (daemon.queue(), daemon.queue());
    fill(&other, 0..1);
    daemon.process.pause();
    side_by_side! {
        unanswered(Empty, || idle.try_claim());
        unanswered(Full, || idle.try_loan(200 << 20));
    }
    resume(daemon);
    assert_eq!(number(other.get().unwrap()), 0);
    other.loan(200 << 20).unwrap();
}

#[test]
fn a_put_that_timed_out_never_arrives() {
    let daemon = Daemon::start();
    let queue = daemon.queue();
    let loan = queue.loan(LARGE).unwrap();
    let topic = queue.client().topic("t").unwrap();
    let subscription = topic.subscribe(&Settings::new()).unwrap();
    daemon.process.pause();
    let kept = thread::scope(|scope| {
        scope.spawn(|| unanswered(Full, || queue.try_put(item(0))));
        scope.spawn(|| unanswered(Full, || queue.put_timeout(item(1), BRIEF)));
        scope.spawn(|| unanswered(Full, || topic.try_publish(item(2))));
        scope.spawn(|| assert_eq!(queue.try_put_many([item(0), item(1)]).unwrap(), 0));
        loan.try_send().unwrap_err()
    });
    assert_eq!(kept.error().kind(), Full);
    resume(&daemon);
    assert_eq!((queue.len().unwrap(), subscription.len().unwrap()), (0, 0));
    // The words that were frozen serve again.
    let bounded = queue.client().queue_with("b", &Settings::new().max_items(9)).unwrap();
    (0..9).for_each(|_| assert_eq!(bounded.try_put_many([b""]).unwrap(), 1));
}

#[test]
fn a_batch_that_is_cut_off_says_how_much_went_in() {
    let daemon = Daemon::start();
    let (queue, other) = (daemon.queue_with(Settings::new().max_items(3)), daemon.queue());
    let (batch, mut timeout) = ([0, 1, 2, 3, 5].map(item), Duration::from_millis(300));
    // The daemon has to be stopped before the timeout, or it answers.
    let count = loop {
        let started = Instant::now();
        let mut putting = pin!(queue.put_many_async(&batch, Some(timeout)));
        let early = queue.client().block_on_timeout(putting.as_mut(), Duration::ZERO);
        assert!(early.is_none() || started.elapsed() >= timeout);
        wait_until("a part is in", || other.len().unwrap() == 3);
        daemon.process.pause();
        let is_in_time = started.elapsed() < timeout;
        let outcome = early.or_else(|| queue.client().block_on_timeout(putting, DEADLINE));
        let count = outcome.unwrap().unwrap();
        resume(&daemon);
        assert_eq!(drain(&other), range(0..3));
        if is_in_time {
            break count;
        }
        timeout *= 2;
    };
    assert_eq!(count, 3);
}

/// Credit and a direct ring let puts succeed without the daemon, until they run out or the ring is
/// full.
#[test]
fn a_busy_queue_takes_puts_for_a_while_and_keeps_exactly_those() {
    let daemon = Daemon::start();
    let client = daemon.client();
    let [on_credit, in_direct_ring] = ["credit", "direct"].map(|name| client.queue(name).unwrap());
    (0..3000).for_each(|_| on_credit.put([0; 500]).unwrap());
    on_credit.purge().unwrap();
    warm_up_direct_ring(&in_direct_ring);
    daemon.process.pause();
    let until_full = |queue: &Queue| (0..).take_while(|_| queue.try_put([7; 500]).is_ok()).count();
    let sent = thread::scope(|scope| {
        [&on_credit, &in_direct_ring]
            .map(|it| scope.spawn(|| until_full(it)))
            .map(|it| it.join().unwrap())
    });
    resume(&daemon);
    assert_eq!([&on_credit, &in_direct_ring].map(|queue| queue.len().unwrap() as usize), sent);
}

fn warm_up_direct_ring(queue: &Queue) {
    for _ in 0..100 {
        queue.put([0; 500]).unwrap();
        queue.get().unwrap();
    }
}

/// Busy producers leave the daemon anywhere between reading a put and answering it.
#[test]
fn puts_arrive_exactly_if_they_say_so_wherever_the_daemon_stops() {
    const PRODUCERS: u32 = 24;
    let daemon = Daemon::start();
    let (consumer, done) = (daemon.queue(), std::sync::atomic::AtomicU32::new(0));
    let order = std::sync::atomic::Ordering::Relaxed;
    let opened = std::sync::atomic::AtomicU32::new(0);
    let produce = |base: u32| {
        let queue = daemon.queue();
        opened.fetch_add(1, order);
        let mut next = base;
        // A batch is never sent on credit.
        while queue.try_put_many([next.to_le_bytes()]).unwrap() == 1 {
            next += 1;
        }
        done.fetch_add(1, order);
        (queue, base..next)
    };
    let (queues, sent): (Vec<_>, Vec<_>) = thread::scope(|scope| {
        let producers: Vec<_> =
            (0..PRODUCERS).map(|index| scope.spawn(move || produce(index << 24))).collect();
        wait_until("all are at work", || {
            opened.load(order) == PRODUCERS && consumer.info().unwrap().totals.put > 2000
        });
        daemon.process.pause();
        wait_until("all have given up", || done.load(order) == PRODUCERS);
        producers.into_iter().map(|producer| producer.join().unwrap()).unzip()
    });
    resume(&daemon);
    queues.iter().for_each(|queue| assert!(queue.len().is_ok()));
    consumer.shutdown().unwrap();
    let batches = std::iter::from_fn(|| consumer.get_many(10_000).ok());
    let arrived = batches.flatten().map(|it| u32::from_le_bytes(it[..].try_into().unwrap()));
    assert_eq!(sorted(arrived.collect()), sent.into_iter().flatten().collect::<Vec<_>>());
}
