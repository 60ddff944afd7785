//! Whatever races with the closing, the client and the daemon agree on whether it has happened.

use super::{Opening, join, model, queued, spawn, uses};
use crate::atomic::{Sabotage, sabotage};
use crate::direct::{Taker, Use};

const DISAGREE: &str = "the two sides disagree";

fn put() -> Vec<Use> {
    let ring = Opening::new(1, [1, 0]);
    let producer = ring.spawn(1, |it| it.put(1).is_ok());
    let inventory = ring.end();
    match join(producer) {
        true => assert_eq!((queued(&inventory), inventory.tail), (vec![1], 1), "{DISAGREE}"),
        false => assert!(matches!(uses(&inventory)[..], [] | [Use::Writing(1)]), "{DISAGREE}"),
    }
    uses(&inventory)
}

fn gets() -> Vec<u8> {
    let ring = Opening::with_puts(2, 2, &[1, 2]);
    let consumer = ring.spawn(1, |it| [it.get(), it.get()]);
    let left = queued(&ring.end());
    let found: Vec<u8> = join(consumer).into_iter().flatten().chain(left.clone()).collect();
    assert_eq!(found, [1, 2], "{DISAGREE}");
    left
}

/// Claims a message, and says whether it could acknowledge that at the ring.
fn claimant(ring: &Opening) -> loom::thread::JoinHandle<Option<bool>> {
    ring.spawn(1, |it| it.take(true).ok().map(|message| it.settle(message.claim)))
}

fn taker(has_claim: bool, has_view: bool) -> Taker {
    Taker { seat: 1, was_claim: true, has_claim, has_view, at: 0 }
}

fn claim_of_a_put() -> Vec<Use> {
    let ring = Opening::with_puts(1, 1, &[1]);
    let (claimant, inventory) = (claimant(&ring), ring.end());
    let expected = match join(claimant) {
        None => (vec![Use::Queued(0)], 0),
        Some(false) => (vec![Use::Taken(0, taker(true, false))], 1),
        Some(true) => (vec![], 1),
    };
    assert_eq!((uses(&inventory), inventory.claims), expected, "{DISAGREE}");
    expected.0
}

fn claim_of_an_offer() -> Option<Taker> {
    let ring = Opening::with_offers(&[1]);
    let claimant = claimant(&ring);
    ring.end();
    let takers = ring.collect(ring.key, &[0]);
    assert_eq!(takers, [join(claimant).map(|is_settled| taker(!is_settled, false))], "{DISAGREE}");
    takers[0]
}

fn view() -> Vec<Use> {
    let ring = Opening::new(1, [0, 1]);
    let mut producer = ring.client(0);
    let loan = producer.loan(1).unwrap();
    producer.send(loan, 1).unwrap();
    let consumer = ring.spawn(1, |it| {
        it.take(true).ok().map(|message| (it.settle(message.claim), it.settle(message.view)))
    });
    let found = uses(&ring.end());
    if found.is_empty() {
        // The daemon frees the block, and anyone may write to it.
        ring.arena.block.set(0);
    }
    let expected = match join(consumer) {
        None => Some(Use::Queued(0)),
        Some((true, true)) => None,
        Some((is_acked, is_released)) => Some(Use::Taken(0, taker(!is_acked, !is_released))),
    };
    assert_eq!(found, expected.as_slice(), "{DISAGREE}");
    found
}

fn loan_that_is_sent() -> Vec<Use> {
    let ring = Opening::new(1, [0, 1]);
    let producer = ring.spawn(1, |it| it.loan(1).ok().map(|loan| it.send(loan, 1).is_ok()));
    let found = uses(&ring.end());
    if found == [Use::Queued(0)] {
        assert_eq!(ring.arena.block.get(), 1);
    }
    let is_agreed = matches!(
        (join(producer), &found[..]),
        (None, [])
            | (Some(false), [Use::Loaned(1) | Use::Writing(1)])
            | (Some(true), [Use::Queued(0)])
    );
    assert!(is_agreed, "{DISAGREE}");
    found
}

fn loan_that_is_given_back() -> Vec<Use> {
    let ring = Opening::new(1, [0, 1]);
    let producer = ring.spawn(1, |it| it.loan(1).is_ok_and(|loan| !it.settle(Some(loan))));
    let found = uses(&ring.end());
    assert_eq!(found, join(producer).then_some(Use::Loaned(1)).as_slice(), "{DISAGREE}");
    found
}

fn task_done() -> u32 {
    let ring = Opening::with_puts(2, 2, &[1, 2]);
    let mut worker = ring.client(1);
    assert_eq!([worker.get(), worker.get()], [Ok(1), Ok(2)]);
    let worker = spawn(move || u32::from(worker.task_done()) + u32::from(worker.task_done()));
    let counted = ring.end().tasks_done;
    assert_eq!(counted, join(worker), "{DISAGREE}");
    counted
}

/// Each model has its number of outcomes, and fails if the daemon freezes a word in two steps.
macro_rules! races {
    ($($model:ident: $outcomes:literal),*) => {$(
        mod $model {
            use super::*;

            #[test]
            fn comes_before_or_after_the_closing() {
                assert_eq!(model(3, $model), $outcomes);
            }

            #[test]
            #[should_panic = "the two sides disagree"]
            fn needs_an_atomic_freeze() {
                sabotage(Sabotage::SplitFlag);
                model(3, $model);
            }
        }
    )*};
}

races! {
    put: 3, gets: 3, claim_of_a_put: 3, claim_of_an_offer: 3, view: 4, loan_that_is_sent: 4,
    loan_that_is_given_back: 2, task_done: 3
}
