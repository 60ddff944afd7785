//! Producers, consumers and the daemon agree on what became of each message of a direct ring.

use std::sync::Arc;

use loom::thread::{self, JoinHandle};

use crate::atomic::{Sabotage, sabotaged};
use crate::direct::{DirectRing, Item, RingKey};

/// With three threads that all retry, every interleaving would take a minute.
fn model(run: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = builder.preemption_bound.or(Some(3));
    builder.check(run);
}

fn item(byte: &u8) -> Item {
    Item { bytes: [*byte].into(), encoding: *byte, since: 0 }
}

fn open(room: u32, bytes: &[u8]) -> (Arc<DirectRing>, RingKey) {
    let (direct, key) =
        (Arc::new(DirectRing::default()), RingKey { place: 0, number: 1, room, width: 1 });
    direct.open(key, &bytes.iter().map(item).collect::<Vec<_>>());
    (direct, key)
}

fn whole(item: Item) -> u8 {
    assert_eq!(*item.bytes, [item.encoding], "a message is lost or torn");
    assert_ne!(item.encoding, 0, "a message is lost or torn");
    item.encoding
}

/// Gives the message back if its put has succeeded.
fn producer(direct: &Arc<DirectRing>, key: RingKey, byte: u8) -> JoinHandle<Option<u8>> {
    let direct = Arc::clone(direct);
    thread::spawn(move || {
        let slot = direct.reserve(key, byte.into()).ok()?;
        direct.fill(key, slot, &item(&byte).borrowed()).ok().map(|()| byte)
    })
}

fn consumer(direct: &Arc<DirectRing>, key: RingKey) -> JoinHandle<Option<u8>> {
    let direct = Arc::clone(direct);
    thread::spawn(move || direct.take(key).ok().map(|(_, it)| whole(it)))
}

fn join(threads: impl IntoIterator<Item = JoinHandle<Option<u8>>>) -> Vec<u8> {
    threads.into_iter().filter_map(|thread| thread.join().unwrap()).collect()
}

/// One slot is taken from and written to while the daemon closes the direct ring.
fn close_under_traffic() {
    let (direct, key) = open(1, &[1]);
    let (producer, consumer) = (producer(&direct, key, 2), consumer(&direct, key));
    let remains = direct.close(key);
    let (put, mut found) = ([vec![1], join([producer])].concat(), join([consumer]));
    assert_eq!(remains.taken, found.len() as u64);
    found.extend(remains.items.into_iter().map(whole));
    assert_eq!(found, put, "a message is lost or torn");
    assert!(remains.writers.is_empty() || (remains.writers == [2] && put == [1]));
}

#[test]
fn each_message_is_taken_or_remains() {
    model(close_under_traffic);
}

#[test]
#[should_panic = "a message is lost or torn"]
fn a_relaxed_turn_tears_messages() {
    sabotaged(Sabotage::RelaxedWords, close_under_traffic);
}

#[test]
fn competing_producers_each_get_a_slot() {
    model(|| {
        let (direct, key) = open(2, &[]);
        assert_eq!(join([1, 2].map(|byte| producer(&direct, key, byte))), [1, 2]);
        let mut found: Vec<u8> = direct.close(key).items.into_iter().map(whole).collect();
        found.sort_unstable();
        assert_eq!(found, [1, 2]);
    });
}

#[test]
fn competing_consumers_take_the_first_messages_once() {
    model(|| {
        let (direct, key) = open(2, &[1, 2]);
        let consumers = [(); 2].map(|()| consumer(&direct, key));
        let (remains, mut found) = (direct.close(key), join(consumers));
        found.sort_unstable();
        found.extend(remains.items.into_iter().map(whole));
        assert_eq!(found, [1, 2]);
    });
}

#[test]
fn an_old_key_is_no_good_when_the_direct_ring_is_opened_again() {
    model(|| {
        let (direct, old) = open(1, &[1]);
        let late = consumer(&direct, old);
        let remained = direct.close(old).items.len();
        let new = RingKey { number: 2, ..old };
        direct.open(new, &[item(&2)]);
        assert_eq!(join([late]), [1][remained..]);
        assert_eq!(join([consumer(&direct, new)]), [2]);
    });
}
