//! Taking and putting many messages at once.

use std::pin::pin;

use brokerd_client::Claim;
use brokerd_protocol::limits::MAX_BATCH;

use crate::kit::*;

on_both_transports!(
    up_to_takes_what_is_there,
    an_exact_batch_that_times_out_loses_nothing,
    the_short_rest_is_delivered_or_left_as_chosen,
    a_batch_stops_at_the_end_of_an_epoch,
    the_delay_counts_from_the_oldest_message,
    a_batch_may_exceed_the_bound,
    a_batch_put_is_not_interleaved,
    a_batch_put_says_how_much_went_in,
    the_largest_batch_passes,
);

fn up_to_takes_what_is_there(daemon: &Daemon) {
    let (producer, consumer) = (daemon.queue(), daemon.queue());
    warm_up(&producer, &consumer, by_get);
    fails(Empty, consumer.try_get_many(4));
    for start in (0..200).step_by(10) {
        fill(&producer, start..start + 10);
        for expected in [start..start + 4, start + 4..start + 8, start + 8..start + 10] {
            assert_eq!(numbers(consumer.get_many(4).unwrap()), range(expected));
        }
    }
    fails(Invalid, consumer.get_many(0));
}

fn an_exact_batch_that_times_out_loses_nothing(daemon: &Daemon) {
    let queue = daemon.queue();
    fill(&queue, 0..5);
    fails(Empty, queue.get_many_timeout(Batch::exactly(6), BRIEF));
    fails(Empty, queue.try_claim_many(Batch::exactly_or_rest(6)));
    assert_eq!(queue.len().unwrap(), 5);
    thread::scope(|scope| {
        let batch = scope.spawn(|| daemon.queue().claim_many(Batch::exactly(6)).unwrap());
        await_consumers(&queue, 1);
        fill(&queue, 5..7);
        let batch = batch.join().unwrap();
        assert_eq!(numbers(&batch), range(0..6));
        assert!(batch.iter().all(|claim| claim.attempt() == 1));
        Claim::ack_many(batch).unwrap();
    });
    assert_eq!(drain(&queue), [6]);
}

fn the_short_rest_is_delivered_or_left_as_chosen(daemon: &Daemon) {
    let queue = daemon.queue();
    fill(&queue, 0..7);
    queue.shutdown().unwrap();
    assert_eq!(numbers(queue.get_many(Batch::exactly(4)).unwrap()), range(0..4));
    fails(ShortBatch, queue.get_many(Batch::exactly(4)));
    assert_eq!(numbers(queue.get_many(Batch::exactly_or_rest(4)).unwrap()), range(4..7));
    fails(ShutDown, queue.get_many(Batch::exactly(4)));
}

fn a_batch_stops_at_the_end_of_an_epoch(daemon: &Daemon) {
    let queue = daemon.queue();
    for batch in [Batch::up_to(5), Batch::exactly_or_rest(5), Batch::within(5, NEVER)] {
        fill(&queue, 0..3);
        queue.end_epoch().unwrap();
        fill(&queue, 3..8);
        fails(ShortBatch, queue.get_many(Batch::exactly(5)));
        assert_eq!(numbers(queue.get_many(batch).unwrap()), range(0..3));
        fails(EpochEnd, queue.get_many(batch));
        assert_eq!(numbers(queue.get_many(batch).unwrap()), range(3..8));
    }
}

fn the_delay_counts_from_the_oldest_message(daemon: &Daemon) {
    let queue = daemon.queue();
    let started = Instant::now();
    fill(&queue, 0..2);
    assert_eq!(numbers(queue.get_many(Batch::within(5, BRIEF)).unwrap()), [0, 1]);
    assert!(started.elapsed() >= BRIEF);

    fill(&queue, 2..3);
    fails(Empty, queue.get_many_timeout(Batch::exactly(5), 2 * BRIEF));
    fill(&queue, 3..4);
    assert_eq!(numbers(queue.try_get_many(Batch::within(5, BRIEF)).unwrap()), [2, 3]);

    fill(&queue, 0..6);
    assert_eq!(numbers(queue.get_many(Batch::within(5, NEVER)).unwrap()), range(0..5));
}

fn a_batch_may_exceed_the_bound(daemon: &Daemon) {
    let (producer, consumer) = (daemon.queue_with(Settings::new().max_items(4)), daemon.queue());
    thread::scope(|scope| {
        scope.spawn(|| {
            fill(&producer, 0..100);
            producer.put_many((100..200).map(item)).unwrap();
        });
        for (start, batch) in [0, 50, 100, 150]
            .into_iter()
            .zip([Batch::exactly(50), Batch::within(50, NEVER)].repeat(2))
        {
            assert_eq!(numbers(consumer.get_many(batch).unwrap()), range(start..start + 50));
        }
    });
    assert_eq!(producer.try_put_many((0..9).map(item)).unwrap(), 4, "the bound is back");
}

fn a_batch_put_is_not_interleaved(daemon: &Daemon) {
    let consumer = daemon.queue_with(Settings::new().max_items(8));
    let received = thread::scope(|scope| {
        for base in [0, 200] {
            scope.spawn(move || {
                let queue = daemon.queue();
                for start in (base..base + 200).step_by(20) {
                    queue.put_many((start..start + 20).map(item)).unwrap();
                }
            });
        }
        scope.spawn(|| fill(&daemon.queue(), 400..600));
        numbers((0..600).map(|_| consumer.get().unwrap()))
    });
    for (at, &start) in received.iter().enumerate().filter(|&(_, it)| it % 20 == 0 && *it < 400) {
        assert_eq!(received[at..at + 20], range(start..start + 20));
    }
    assert_eq!(sorted(received), range(0..600));
}

/// The daemon begins the batch when a later put, which needed no answer, has already returned.
#[test]
fn a_put_on_credit_does_not_land_inside_a_batch() {
    let daemon = Daemon::start();
    let (single, batcher) = (daemon.queue_with(Settings::new().max_items(8)), daemon.queue());
    warm_up(&single, &batcher, by_get);
    let batch: Vec<_> = (0..20u32).map(u32::to_le_bytes).collect();
    let mut putting = pin!(batcher.put_many_async(&batch, None));
    let mut overtaking = pin!(single.put_async(b"", None));

    daemon.process.pause();
    assert!(batcher.client().block_on_timeout(putting.as_mut(), Duration::ZERO).is_none());
    let _ = single.client().block_on_timeout(overtaking.as_mut(), Duration::ZERO);
    daemon.process.signal(rustix::process::Signal::CONT);

    let consumer = daemon.queue();
    let place = (0..21).position(|_| consumer.get().unwrap().is_empty());
    assert!(matches!(place, Some(0 | 20)), "it came at {place:?}");
}

fn a_batch_put_says_how_much_went_in(daemon: &Daemon) {
    let queue = daemon.queue_with(Settings::new().max_items(6));
    queue.put_many(Vec::<Vec<u8>>::new()).unwrap();
    assert_eq!(queue.put_many_timeout((0..20).map(item), BRIEF).unwrap(), 6);
    assert_eq!(queue.try_put_many((6..20).map(item)).unwrap(), 0);
    assert_eq!(drain(&queue), range(0..6));
    daemon.assert_drains();
}

fn the_largest_batch_passes(daemon: &Daemon) {
    let (queue, len) = (daemon.queue(), MAX_BATCH as u32 + 10);
    queue.put_many((0..len).map(u32::to_le_bytes)).unwrap();
    mentions(queue.get_many(Batch::exactly(MAX_BATCH + 1)).unwrap_err(), &["65536"]);
    let batches = [Batch::exactly(MAX_BATCH), Batch::up_to(usize::MAX)];
    let received: Vec<_> = batches.into_iter().flat_map(|it| queue.get_many(it).unwrap()).collect();
    assert!(received.iter().map(|it| u32::from_le_bytes(it[..].try_into().unwrap())).eq(0..len));
}
