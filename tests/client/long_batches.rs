//! Batches that take several frames: they stay together, and say how far they got.

use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};

use brokerd_protocol::limits::MAX_BATCH;

use crate::kit::*;

on_both_transports!(a_failure_counts_every_part, batches_beyond_the_arena_stay_together);

/// Three of them are more than one frame may borrow of the arena.
const HUGE: usize = 60 << 20;

/// Its length, without the cost of its bytes.
struct Blank(usize);

impl brokerd_client::Outgoing for Blank {
    fn size(&self) -> usize {
        self.0
    }

    fn write_to(&self, _: &mut [u8]) {}
}

fn lengths(queue: &Queue, count: usize) -> Vec<usize> {
    (0..count).map(|_| queue.get().unwrap().len()).collect()
}

#[test]
fn small_messages_of_others_never_come_between_the_frames() {
    let daemon = Daemon::start();
    let (queue, is_done, len) = (daemon.queue(), AtomicBool::new(false), 40_000);
    thread::scope(|scope| {
        scope.spawn(|| {
            let other = daemon.queue();
            while !is_done.load(Ordering::Relaxed) {
                other.put(b"").unwrap();
                thread::sleep(Duration::from_millis(1));
            }
        });
        wait_until("the other has credit", || queue.len().unwrap() > 20);
        queue.put_many(vec![[7; 500]; len]).unwrap();
        is_done.store(true, Ordering::Relaxed);
    });
    queue.shutdown().unwrap();
    let batches = std::iter::from_fn(|| queue.get_many(MAX_BATCH).ok());
    let ours = batches.flatten().skip_while(|it| it.is_empty()).take_while(|it| !it.is_empty());
    assert_eq!(ours.count(), len);
}

fn batches_beyond_the_arena_stay_together(daemon: &Daemon) {
    let consumer = daemon.queue();
    let received = thread::scope(|scope| {
        for size in [HUGE, HUGE + 1] {
            scope.spawn(move || daemon.queue().put_many((0..6).map(|_| Blank(size))).unwrap());
        }
        scope.spawn(|| (0..6).for_each(|_| daemon.queue().put(Blank(HUGE + 2)).unwrap()));
        lengths(&consumer, 18)
    });
    for size in [HUGE, HUGE + 1] {
        let first = received.iter().position(|&len| len == size).unwrap();
        assert_eq!(received[first..first + 6], [size; 6], "{received:?}");
    }
}

fn a_failure_counts_every_part(daemon: &Daemon) {
    let (queue, other) = (daemon.queue_with(Settings::new().max_items(5)), daemon.queue());
    let batch = [HUGE, HUGE, HUGE, 1, 1, 1, 1].map(Blank);
    let error = thread::scope(|scope| {
        scope.spawn(|| {
            wait_until("the queue is full", || other.len().unwrap() == 5);
            other.shutdown().unwrap();
        });
        fails(ShutDown, queue.put_many(batch))
    });
    assert_eq!(error.count(), 5);
    mentions(error, &["the first 5 messages"]);
}

#[test]
fn a_batch_that_is_dropped_or_stands_still_lets_others_in() {
    let daemon = Daemon::start();
    let (queue, other, batch) = (daemon.queue(), daemon.queue(), [HUGE; 3].map(Blank));
    for is_dropped in [true, false] {
        let mut putting = Box::pin(queue.put_many_async(&batch, None));
        // One round trip at a time, until the first part is in.
        while other.is_empty().unwrap() {
            let mut polls = 0;
            daemon.process.pause();
            let once = queue.client().block_on_with(pin!(putting.as_mut()), |_| {
                polls += 1;
                Err(())
            });
            daemon.process.signal(rustix::process::Signal::CONT);
            assert!(once.is_err() && polls == 1);
        }
        let putting = (!is_dropped).then_some(putting);
        other.put(b"").unwrap();
        if let Some(mut putting) = putting {
            let outcome = queue.client().block_on_timeout(putting.as_mut(), DEADLINE).unwrap();
            let count = fails(Cancelled, outcome).count();
            assert_eq!(lengths(&other, count + 1), [vec![HUGE; count], vec![0]].concat());
        }
        other.purge().unwrap();
    }
}
