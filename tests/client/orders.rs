//! Priority, shuffle, delayed delivery and time to live.

use brokerd_client::Order;

use crate::kit::*;

on_both_transports!(
    the_smallest_priority_goes_first_and_equals_keep_their_order,
    an_urgent_message_overtakes_in_a_running_stream,
    a_seed_decides_a_shuffle,
    a_shuffle_keeps_messages_back_until_the_end,
    delayed_messages_come_in_the_order_of_their_times,
    messages_expire_and_are_counted,
    a_message_expires_while_its_consumer_is_busy,
);

fn put_at(queue: &Queue, priority: i64, number: u32) {
    queue.put(Envelope::new().priority(priority).wrap(item(number))).unwrap();
}

fn shuffle(seed: u64) -> Settings {
    Settings::new().order(Order::Shuffle).seed(seed)
}

fn the_smallest_priority_goes_first_and_equals_keep_their_order(daemon: &Daemon) {
    let queue = daemon.queue_with(Settings::new().order(Order::Priority));
    let priority = |number: u32| [3, i64::MIN, 0, i64::MAX, -1, 0, 3][number as usize % 7];
    (0..100).for_each(|number| put_at(&queue, priority(number), number));
    let mut expected = range(0..100);
    expected.sort_by_key(|&number| priority(number));

    let first = queue.claim().unwrap();
    assert_eq!(first.message().priority(), i64::MIN);
    first.release().unwrap();
    assert_eq!(numbers(queue.peek(100).unwrap()), expected);
    assert_eq!(drain(&queue), expected);
}

fn an_urgent_message_overtakes_in_a_running_stream(daemon: &Daemon) {
    let producer = daemon.queue_with(Settings::new().order(Order::Priority));
    let consumer = daemon.queue();
    fill(&producer, 0..50);
    for next in 0..50 {
        put_at(&producer, -1, 99);
        assert_eq!(numbers([consumer.get().unwrap(), consumer.get().unwrap()]), [99, next]);
    }
}

fn a_seed_decides_a_shuffle(daemon: &Daemon) {
    let [first, same, other] = [1, 1, 2].map(|seed| {
        let queue = daemon.client().anonymous_queue(&shuffle(seed)).unwrap();
        fill(&queue, 0..100);
        drain(&queue)
    });
    assert_eq!(first, same);
    assert_ne!(first, other);
    assert_ne!(first, range(0..100));
    assert_eq!(sorted(first), range(0..100));
}

fn a_shuffle_keeps_messages_back_until_the_end(daemon: &Daemon) {
    let queue = daemon.queue_with(shuffle(1).min_after_dequeue(10));
    for (start, end) in [(0, EpochEnd), (20, ShutDown)] {
        fill(&queue, start..start + 15);
        let mut taken = numbers(queue.get_many(2).unwrap());
        fails(Empty, queue.try_get_many(Batch::exactly(4)));
        taken.extend(drain(&queue));
        assert_eq!(taken.len(), 5);
        if end == EpochEnd { queue.end_epoch() } else { queue.shutdown() }.unwrap();
        taken.extend(drain_until(end, &queue));
        assert_eq!(sorted(taken), range(start..start + 15));
    }
}

fn delayed_messages_come_in_the_order_of_their_times(daemon: &Daemon) {
    let (producer, consumer) = (daemon.queue(), daemon.queue());
    warm_up(&producer, &consumer, by_get);
    let started = Instant::now();
    let delayed = |(delay, number)| Envelope::new().delay(delay).wrap(item(number));
    producer
        .put_many([(NEVER, 9), (2 * BRIEF, 2), (BRIEF, 1), (Duration::ZERO, 0)].map(delayed))
        .unwrap();
    for next in 0..3 {
        assert_eq!(number(consumer.get().unwrap()), next);
        assert!(started.elapsed() >= BRIEF * next);
    }
    fails(Empty, consumer.try_get());
    assert_eq!(producer.purge().unwrap(), 1);
}

fn messages_expire_and_are_counted(daemon: &Daemon) {
    let queue = daemon.queue_with(Settings::new().ttl(BRIEF).max_items(6));
    queue.put(Envelope::new().ttl(NEVER).wrap(item(99))).unwrap();
    // Only expiry makes room for these.
    fill(&queue, 0..10);
    wait_until("they expire", || queue.info().unwrap().totals.expired == 10);
    assert_eq!(drain(&queue), [99]);
}

fn a_message_expires_while_its_consumer_is_busy(daemon: &Daemon) {
    let (producer, consumer) = (daemon.queue(), daemon.queue());
    warm_up(&producer, &consumer, by_get);
    producer.put(Envelope::new().ttl(BRIEF).wrap(item(0))).unwrap();
    producer.put(item(1)).unwrap();
    wait_until("it expires", || producer.info().unwrap().totals.expired == 1);
    assert_eq!(number(consumer.get().unwrap()), 1);
}
