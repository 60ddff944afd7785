//! Full queues: the three policies, and bounds that stay exact under credit and direct rings.

use crate::kit::*;

on_both_transports!(
    a_full_queue_blocks_and_honours_the_timeout,
    an_empty_queue_honours_the_timeout,
    bytes_bound_a_queue,
    unused_credit_never_makes_a_queue_full,
    a_take_at_a_direct_ring_unblocks_the_producer,
    claims_that_return_leave_no_room_behind,
    blocked_producers_go_in_turn,
    a_loan_that_was_not_sent_comes_back,
    a_refusing_queue_fails_at_once,
    dropping_the_oldest_is_counted,
);

fn a_full_queue_blocks_and_honours_the_timeout(daemon: &Daemon) {
    let queue = daemon.queue_with(Settings::new().max_items(3));
    fill(&queue, 0..3);
    fails(Full, queue.try_put(item(8)));
    let started = Instant::now();
    fails(Full, queue.put_timeout(item(9), BRIEF));
    assert!(started.elapsed() >= BRIEF);
    assert_eq!(drain(&queue), range(0..3));
}

fn claims_that_return_leave_no_room_behind(daemon: &Daemon) {
    let queue = daemon.queue_with(Settings::new().max_items(8));
    for is_busy in [false, true] {
        if is_busy {
            warm_up(&queue, &queue, by_claim);
        }
        fill(&queue, 0..8);
        let claims = queue.claim_many(8).unwrap();
        fill(&queue, 8..9);
        claims.into_iter().for_each(|claim| claim.release().unwrap());
        fails(Full, queue.try_put(item(10)));
        assert_eq!(drain(&queue), range(0..9));
    }
}

fn an_empty_queue_honours_the_timeout(daemon: &Daemon) {
    let queue = daemon.queue();
    warm_up(&queue, &queue, by_get);
    let started = Instant::now();
    fails(Empty, queue.get_timeout(BRIEF));
    fails(Empty, queue.claim_timeout(BRIEF));
    assert!(started.elapsed() >= 2 * BRIEF);
    queue.put_timeout(item(1), Duration::MAX).unwrap();
    assert_eq!(number(queue.get_timeout(Duration::MAX).unwrap()), 1);
}

fn bytes_bound_a_queue(daemon: &Daemon) {
    let (producer, consumer) =
        (daemon.queue_with(Settings::new().max_bytes(25_000)), daemon.queue());
    warm_up(&producer, &consumer, by_get);
    (0..250).for_each(|_| producer.try_put([0; 100]).unwrap());
    fails(Full, producer.try_put([0; 1]));
    assert_eq!(consumer.info().unwrap().bytes, 25_000);
    mentions(fails(TooLarge, producer.put([0; 25_001])), &["25001", "25000"]);
    consumer.get().unwrap();
    producer.try_put([0; 100]).unwrap();
}

fn unused_credit_never_makes_a_queue_full(daemon: &Daemon) {
    let (first, second) = (daemon.queue_with(Settings::new().max_items(64)), daemon.queue());
    let consumer = daemon.queue();
    warm_up(&first, &consumer, by_get);
    (0..64).for_each(|next| second.try_put(item(next)).unwrap());
    fails(Full, first.try_put(item(64)));
    fails(Full, second.try_put(item(64)));
    assert_eq!(drain(&consumer), range(0..64));
}

fn a_take_at_a_direct_ring_unblocks_the_producer(daemon: &Daemon) {
    let (producer, consumer) = (daemon.queue_with(Settings::new().max_items(4)), daemon.queue());
    warm_up(&producer, &consumer, by_get);
    fill(&producer, 0..4);
    for next in 0..10 {
        thread::scope(|scope| {
            scope.spawn(|| producer.put(item(next + 4)).unwrap());
            await_producers(&producer, 1);
            assert_eq!(number(consumer.get().unwrap()), next);
        });
    }
}

fn blocked_producers_go_in_turn(daemon: &Daemon) {
    let queue = daemon.queue_with(Settings::new().max_items(1));
    fill(&queue, 0..1);
    thread::scope(|scope| {
        for next in 1..5 {
            scope.spawn(move || daemon.queue().put(item(next)).unwrap());
            await_producers(&queue, next.into());
        }
        (0..5).for_each(|next| assert_eq!(number(queue.get().unwrap()), next));
    });
}

fn a_loan_that_was_not_sent_comes_back(daemon: &Daemon) {
    let queue = daemon.queue_with(Settings::new().max_items(1));
    let mut loan = queue.loan(LARGE).unwrap();
    loan.copy_from_slice(&item(4));
    fill(&queue, 0..1);
    let failure = loan.send_timeout(BRIEF).unwrap_err();
    assert_eq!(failure.error().kind(), Full);
    assert_eq!(drain(&queue), [0]);
    failure.into_loan().try_send().unwrap();
    assert_eq!(drain(&queue), [4]);
}

fn a_refusing_queue_fails_at_once(daemon: &Daemon) {
    let queue = daemon.queue_with(Settings::new().max_items(4).when_full(WhenFull::Refuse));
    fill(&queue, 0..4);
    fails(Full, queue.put(item(4)));
    fails(Full, queue.put(item(5)));
    assert_eq!(number(queue.get().unwrap()), 0);
    mentions(fails(Full, queue.put_many((6..9).map(item))), &["first 1 of 3"]);
    assert_eq!(drain(&queue), [1, 2, 3, 6]);
}

fn dropping_the_oldest_is_counted(daemon: &Daemon) {
    let producer = daemon.queue_with(Settings::new().max_items(5).when_full(WhenFull::DropOldest));
    let consumer = daemon.queue();
    warm_up(&producer, &consumer, by_get);
    fill(&producer, 0..100);
    producer.put_many((100..120).map(item)).unwrap();
    assert_eq!(drain(&consumer), range(115..120));
    assert_eq!(producer.info().unwrap().totals.dropped, 115);
    producer.join().unwrap();
}
