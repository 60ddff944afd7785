//! Producers, consumers and the daemon agree on what became of each message of a chute.

use std::sync::Arc;

use loom::thread::{self, JoinHandle};

use crate::atomic::{Sabotage, sabotaged};
use crate::chute::{Chute, Item, Key};

/// With three threads that all retry, every interleaving would take a minute.
fn model(run: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = builder.preemption_bound.or(Some(3));
    builder.check(run);
}

fn item(byte: &u8) -> Item {
    Item { bytes: [*byte].into(), encoding: *byte, since: 0 }
}

fn open(room: u32, bytes: &[u8]) -> (Arc<Chute>, Key) {
    let (chute, key) = (Arc::new(Chute::default()), Key { place: 0, number: 1, room, width: 1 });
    chute.open(key, &bytes.iter().map(item).collect::<Vec<_>>());
    (chute, key)
}

fn whole(item: Item) -> u8 {
    assert_eq!(*item.bytes, [item.encoding], "a message is lost or torn");
    assert_ne!(item.encoding, 0, "a message is lost or torn");
    item.encoding
}

/// Gives the message back if its put has succeeded.
fn producer(chute: &Arc<Chute>, key: Key, byte: u8) -> JoinHandle<Option<u8>> {
    let chute = Arc::clone(chute);
    thread::spawn(move || {
        let slot = chute.reserve(key, byte.into()).ok()?;
        chute.fill(key, slot, &item(&byte).borrowed()).ok().map(|()| byte)
    })
}

fn consumer(chute: &Arc<Chute>, key: Key) -> JoinHandle<Option<u8>> {
    let chute = Arc::clone(chute);
    thread::spawn(move || chute.take(key).ok().map(|(_, it)| whole(it)))
}

fn join(threads: impl IntoIterator<Item = JoinHandle<Option<u8>>>) -> Vec<u8> {
    threads.into_iter().filter_map(|thread| thread.join().unwrap()).collect()
}

/// One slot is taken from and written to while the daemon closes the chute.
fn close_under_traffic() {
    let (chute, key) = open(1, &[1]);
    let (producer, consumer) = (producer(&chute, key, 2), consumer(&chute, key));
    let remains = chute.close(key);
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
        let (chute, key) = open(2, &[]);
        assert_eq!(join([1, 2].map(|byte| producer(&chute, key, byte))), [1, 2]);
        let mut found: Vec<u8> = chute.close(key).items.into_iter().map(whole).collect();
        found.sort_unstable();
        assert_eq!(found, [1, 2]);
    });
}

#[test]
fn competing_consumers_take_the_first_messages_once() {
    model(|| {
        let (chute, key) = open(2, &[1, 2]);
        let consumers = [(); 2].map(|()| consumer(&chute, key));
        let (remains, mut found) = (chute.close(key), join(consumers));
        found.sort_unstable();
        found.extend(remains.items.into_iter().map(whole));
        assert_eq!(found, [1, 2]);
    });
}

#[test]
fn an_old_key_is_no_good_when_the_chute_is_opened_again() {
    model(|| {
        let (chute, old) = open(1, &[1]);
        let late = consumer(&chute, old);
        let remained = chute.close(old).items.len();
        let new = Key { number: 2, ..old };
        chute.open(new, &[item(&2)]);
        assert_eq!(join([late]), [1][remained..]);
        assert_eq!(join([consumer(&chute, new)]), [2]);
    });
}
