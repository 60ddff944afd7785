//! Receipts, by which a producer learns how its messages ended.

use brokerd_client::Fate;

use crate::kit::*;

on_both_transports!(
    a_receipt_tells_each_fate_once,
    a_plain_get_gives_its_receipt_at_once,
    a_receipt_never_goes_to_a_later_client,
);

fn put(queue: &Queue, number: u32) {
    queue.put(Envelope::new().receipt(number.into()).wrap(item(number))).unwrap();
}

fn receipts(queue: &Queue) -> Vec<(u64, Fate)> {
    let receipts = queue.client().receipts().unwrap();
    receipts.iter().map(|receipt| (receipt.number, receipt.fate)).collect()
}

fn a_receipt_tells_each_fate_once(daemon: &Daemon) {
    let (producer, consumer) = (daemon.queue(), daemon.queue());
    (1..=4).for_each(|number| put(&producer, number));
    consumer.claim().unwrap().retry().unwrap();
    let [first, second] = [(); 2].map(|()| consumer.claim().unwrap());
    second.ack().unwrap();
    assert_eq!(receipts(&producer), [(2, Fate::Done)]);
    first.reject("").unwrap();
    assert_eq!(receipts(&producer), [(1, Fate::DeadLettered)]);

    consumer.dead_letters().unwrap().get().unwrap();
    assert_eq!(producer.purge().unwrap(), 2);
    assert_eq!(receipts(&producer), [(3, Fate::Dropped), (4, Fate::Dropped)]);
}

fn a_plain_get_gives_its_receipt_at_once(daemon: &Daemon) {
    let (producer, consumer) = (daemon.queue(), daemon.queue());
    warm_up(&producer, &consumer, by_get);
    for sent in 1..=20 {
        put(&producer, sent);
        assert_eq!(number(consumer.get().unwrap()), sent);
        assert_eq!(receipts(&producer), [(sent.into(), Fate::Done)]);
    }
}

fn a_receipt_never_goes_to_a_later_client(daemon: &Daemon) {
    let consumer = daemon.queue();
    put(&daemon.queue(), 1);
    wait_until("the producer has gone", || consumer.client().status().unwrap().clients == 1);
    let later = daemon.queue();
    put(&later, 2);
    assert_eq!(drain(&consumer), [1, 2]);
    assert_eq!(receipts(&later), [(2, Fate::Done)]);
}
