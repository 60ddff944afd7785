//! A client may stall at any instruction while its ring is closed and the place is opened again. It
//! then does nothing to the later opening.

use super::{Opening, join, model, queued, spawn, uses};
use crate::atomic::{Sabotage, sabotage};
use crate::direct::Use;

const HARMED: &str = "the later opening is harmed";

fn slow_consumer() {
    let old = Opening::with_puts(1, 1, &[1]);
    let slow = old.spawn(1, |it| it.get().ok());
    let left = queued(&old.end());
    let new = old.next();
    assert_eq!(new.client(2).put(2), Ok(()), "{HARMED}");
    assert_eq!(Vec::from_iter(join(slow).into_iter().chain(left)), [1], "{HARMED}");
    assert_eq!(new.drain(), [2], "{HARMED}");
}

#[test]
fn a_slow_consumer_takes_nothing_from_a_later_opening() {
    model(1, slow_consumer);
}

#[test]
#[should_panic = "the later opening is harmed"]
fn a_take_must_compare_the_state_as_it_swaps() {
    sabotage(Sabotage::SplitSwap);
    model(1, slow_consumer);
}

/// The marks of the later opening start one above the old ones, so its state passes for an old one.
#[test]
fn a_slow_consumer_does_not_rely_on_the_marks_alone() {
    const INVERSE_OF_MARK_FACTOR: u64 = 0x0e8b_2f51;
    model(1, || {
        let mut old = Opening::with_puts(1, 1, &[1]);
        assert_eq!((old.drain(), old.client(0).put(2)), (vec![1], Ok(())));
        let slow = old.spawn(1, |it| it.get().ok());
        let left = queued(&old.end());
        old.key.number += INVERSE_OF_MARK_FACTOR - 1;
        let new = old.next();
        assert_eq!(new.client(2).put(3), Ok(()), "{HARMED}");
        assert_eq!(Vec::from_iter(join(slow).into_iter().chain(left)), [2], "{HARMED}");
        assert_eq!(new.drain(), [3], "{HARMED}");
    });
}

fn slow_producer(heeds_writers: bool) {
    let old = Opening::new(1, [1, 0]);
    let slow = old.spawn(1, |it| it.put(1).is_ok());
    let inventory = old.end();
    if heeds_writers && uses(&inventory) == [Use::Writing(1)] {
        return assert!(!join(slow));
    }
    let new = old.next();
    assert_eq!(new.client(2).put(2), Ok(()), "{HARMED}");
    assert_eq!(join(slow), queued(&inventory) == [1]);
    assert_eq!(new.drain(), [2], "{HARMED}");
}

#[test]
fn a_slow_producer_writes_nothing_to_a_later_opening() {
    model(1, || slow_producer(true));
}

#[test]
#[should_panic = "a message is torn"]
fn a_place_must_not_be_opened_under_a_writer() {
    model(1, || slow_producer(false));
}

#[test]
fn a_slow_loan_is_not_of_a_later_block() {
    model(1, || {
        let old = Opening::new(1, [0, 1]);
        let slow = old.spawn(1, |it| it.loan(1).is_ok());
        let is_loaned = uses(&old.end()) == [Use::Loaned(1)];
        let new = old.next();
        assert_eq!(join(slow), is_loaned);
        assert_eq!(uses(&new.end()), [], "{HARMED}");
    });
}

/// The same seat claims the same count in the same cell of both openings.
#[test]
fn a_slow_acknowledgement_ends_no_later_claim() {
    model(2, || {
        let old = Opening::with_puts(1, 1, &[1]);
        let claim = old.client(1).take(true).unwrap().claim;
        let slow = old.spawn(1, move |it| it.settle(claim));
        let is_settled = uses(&old.end()).is_empty();
        let new = old.next();
        new.client(0).put(2).unwrap();
        new.client(1).take(true).unwrap();
        assert_eq!(join(slow), is_settled);
        assert!(matches!(uses(&new.end())[..], [Use::Taken(0, _)]), "{HARMED}");
    });
}

#[test]
fn a_slow_task_done_is_not_counted_in_a_later_opening() {
    model(2, || {
        let old = Opening::with_puts(1, 1, &[1]);
        let mut worker = old.client(1);
        worker.get().unwrap();
        let slow = spawn(move || worker.task_done());
        let counted = old.end().tasks_done;
        let new = old.next();
        assert_eq!(u32::from(join(slow)), counted);
        assert_eq!(new.end().tasks_done, 0, "{HARMED}");
    });
}
