//! In an open ring, each message is taken once, whole and in its order, and the bound is exact.

use super::{Opening, join, model, sorted, uses};
use crate::atomic::{Memory, Sabotage, sabotage, use_memory};
use crate::direct::{Gate, Refusal, Taker, Use};

fn producers_compete() -> Vec<u8> {
    let ring = Opening::new(2, [2, 0]);
    let other = ring.spawn(1, |it| it.put(1));
    assert_eq!([ring.client(2).put(2), join(other)], [Ok(()); 2]);
    let found = ring.drain();
    assert_eq!(sorted(found.clone()), [1, 2], "a message is lost or repeated");
    found
}

#[test]
fn competing_producers_each_get_a_cell_and_a_count() {
    assert_eq!(model(2, producers_compete), 2);
}

#[test]
#[should_panic = "a message is"]
fn a_put_needs_atomic_steps() {
    sabotage(Sabotage::SplitSwap);
    model(3, producers_compete);
}

#[test]
fn one_of_two_producers_gets_the_last_room() {
    model(2, || {
        let ring = Opening::new(1, [2, 0]);
        let other = ring.spawn(1, |it| it.put(1));
        let winner = match [ring.client(2).put(2), join(other)] {
            [Ok(()), Err(Refusal::Full)] => 2,
            [Err(Refusal::Full), Ok(())] => 1,
            outcomes => panic!("the bound is not exact: {outcomes:?}"),
        };
        assert_eq!(ring.drain(), [winner]);
        assert_eq!(uses(&ring.end()), [], "the loser has kept its cell");
    });
}

/// A get and a claim compete for a producer's message and one of the daemon's.
fn consumers_compete() -> u8 {
    let ring = Opening::with_puts(2, 1, &[1]);
    assert!(ring.set_gate(ring.key, Gate::Diverted));
    ring.offer(1, &[2]);
    let claimant = ring.spawn(1, |it| it.take(true).unwrap().byte);
    let (got, claimed) = (ring.client(2).get().unwrap(), join(claimant));
    assert_eq!(sorted([got, claimed]), [1, 2], "a message is lost or repeated");

    let claim = Taker { seat: 1, was_claim: true, has_claim: true, has_view: false, at: 0 };
    let get = Taker { seat: 2, was_claim: false, has_claim: false, has_view: false, at: 0 };
    let takers = (uses(&ring.end()), ring.collect(ring.key, &[1]));
    match claimed {
        1 => assert_eq!(takers, (vec![Use::Taken(0, claim)], vec![Some(get)])),
        _ => assert_eq!(takers, (vec![], vec![Some(claim)])),
    }
    claimed
}

#[test]
fn competing_consumers_take_each_message_once() {
    assert_eq!(model(3, consumers_compete), 2);
}

#[test]
#[should_panic = "a message is lost or repeated"]
fn a_take_needs_one_atomic_step() {
    sabotage(Sabotage::SplitSwap);
    model(3, consumers_compete);
}

/// The only cell is emptied and filled again, perhaps while a consumer copies it.
fn reuse_a_cell() -> Option<u8> {
    let ring = Opening::with_puts(1, 1, &[1]);
    let slow = ring.spawn(1, |it| it.get().ok());
    let mut quick = ring.client(2);
    let got = quick.get().ok();
    quick.put(2).unwrap();
    let slow = join(slow);
    assert_eq!(sorted(got.into_iter().chain(slow).chain(ring.drain())), [1, 2]);
    slow
}

#[test]
fn a_copy_of_a_cell_that_has_been_used_again_is_thrown_away() {
    assert_eq!(model(2, reuse_a_cell), 3);
}

#[test]
#[should_panic = "a message is torn"]
fn a_relaxed_put_tears_messages() {
    sabotage(Sabotage::RelaxedWords);
    model(3, || {
        let ring = Opening::new(1, [1, 0]);
        let consumer = ring.spawn(1, |it| it.get());
        ring.client(2).put(1).unwrap();
        let _ = join(consumer);
    });
}

/// One client puts and gets until the order has gone round, while another stalls in a single step.
#[test]
fn a_client_that_is_lapped_keeps_to_the_order() {
    use_memory(Memory::Sequential);
    for is_producer in [false, true] {
        model(2, move || {
            let ring = Opening::with_puts(2, 3, &[1]);
            let slow = ring.spawn(1, move |it| match is_producer {
                true => (it.put(9).is_ok(), None),
                false => (false, it.get().ok()),
            });
            let (mut quick, mut put, mut found) = (ring.client(2), vec![1], Vec::new());
            for byte in 2..=5 {
                found.extend(quick.get());
                put.extend(quick.put(byte).map(|()| byte));
            }
            let (has_put, got) = join(slow);
            found.extend(ring.drain());
            assert!(found.iter().filter(|&&byte| byte != 9).is_sorted(), "out of order");
            put.extend(has_put.then_some(9));
            assert_eq!(sorted(found.into_iter().chain(got)), put);
        });
    }
}

/// The block passes from a producer to a consumer, and on to the next producer.
fn pass_a_block_on() -> bool {
    let ring = Opening::new(1, [0, 1]);
    let mut producer = ring.client(2);
    let loan = producer.loan(1).unwrap();
    producer.send(loan, 1).unwrap();
    let consumer = ring.spawn(1, |it| {
        let message = it.take(true).unwrap();
        assert!(it.settle(message.claim));
        assert_eq!(it.ring.arena.block.get(), 1, "the bytes under a view have changed");
        assert!(it.settle(message.view));
    });
    let is_loaned_again = producer.loan(2).is_ok();
    join(consumer);
    is_loaned_again
}

#[test]
fn a_block_is_loaned_again_only_after_its_view_has_ended() {
    assert_eq!(model(3, pass_a_block_on), 2);
}

#[test]
#[should_panic = "Causality violation"]
fn relaxed_states_race_on_a_block() {
    sabotage(Sabotage::RelaxedWords);
    model(3, pass_a_block_on);
}

#[test]
fn a_claim_and_its_view_can_end_in_two_threads() {
    model(3, || {
        let ring = Opening::new(1, [0, 1]);
        let mut client = ring.client(1);
        let loan = client.loan(1).unwrap();
        client.send(loan, 1).unwrap();
        let message = client.take(true).unwrap();
        let viewer = ring.spawn(1, move |it| it.settle(message.view));
        assert!(client.settle(message.claim) && join(viewer));
        assert_eq!(uses(&ring.end()), []);
    });
}

/// The daemon shuts the gate, adds a message if there is room, and opens the gate again.
fn append_as_a_producer_puts(room: u32) -> &'static [u8] {
    let ring = Opening::new(room, [1, 0]);
    let producer = ring.spawn(1, |it| it.put(1).is_ok());
    assert!(ring.set_gate(ring.key, Gate::Paused));
    let tail = ring.span(ring.key).unwrap().tail;
    if tail < room {
        ring.offer(tail, &[2]);
    }
    assert!(ring.set_gate(ring.key, Gate::Open));
    let expected: &[u8] = match (join(producer), tail) {
        (true, 0) => &[2, 1],
        (true, _) => &[1, 2][..room as usize],
        (false, _) => &[2],
    };
    assert!(expected.len() <= room as usize, "the bound is not exact");
    assert_eq!(ring.drain(), expected, "a message is lost or out of order");
    expected
}

#[test]
fn a_put_comes_before_or_after_what_the_daemon_appends() {
    assert_eq!(model(3, || append_as_a_producer_puts(1)), 2);
    assert_eq!(model(3, || append_as_a_producer_puts(2)), 3);
}

#[test]
#[should_panic = "a message is lost or out of order"]
fn the_gate_needs_one_atomic_step() {
    sabotage(Sabotage::SplitSwap);
    model(3, || append_as_a_producer_puts(2));
}

/// The daemon counts what has been taken, and uses that cell for its next message.
fn refill_under_a_consumer() {
    let ring = Opening::with_offers(&[1, 2]);
    let slow = ring.spawn(1, |it| it.take(true).ok().map(|got| (got.byte, it.settle(got.claim))));
    let got = ring.client(2).get().unwrap();
    let taker = ring.collect(ring.key, &[0])[0].unwrap();
    ring.offer(2, &[3]);
    let (claimed, is_settled) = join(slow).unwrap();
    assert_eq!(taker.seat, if claimed == 1 { 1 } else { 2 });
    assert_eq!(taker.has_claim, !is_settled, "the two sides disagree");
    assert_eq!(sorted([got, claimed].into_iter().chain(ring.drain())), [1, 2, 3]);
}

#[test]
fn a_claim_outlasts_the_refilling_of_its_cell() {
    model(1, refill_under_a_consumer);
}

fn take_as_the_daemon_appends() {
    let ring = Opening::with_offers(&[]);
    let consumer = ring.spawn(1, |it| it.get());
    ring.offer(0, &[1]);
    assert!(matches!(join(consumer), Ok(1) | Err(Gate::Diverted)), "a message is torn");
}

#[test]
fn an_appended_message_is_whole() {
    model(3, take_as_the_daemon_appends);
}

#[test]
#[should_panic = "a message is torn"]
fn a_relaxed_append_tears_messages() {
    sabotage(Sabotage::RelaxedPositions);
    model(3, take_as_the_daemon_appends);
}
