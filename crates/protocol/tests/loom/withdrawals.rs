//! A client withdraws a put as the daemon lets it in, and both agree on how far it got.

use std::rc::Rc;

use loom::thread;

use crate::atomic::{Sabotage, sabotaged};
use crate::permit::{WORDS, advance, after_one, renew, withdraw};
use crate::ticket::{Ticket, Word};

const LEN: u64 = 2;

/// The daemon makes each move twice, as it does if it dies before journaling the first.
fn admit(word: &Word, permit: Ticket) -> u64 {
    let counts = std::iter::successors(Some(permit.count()), |&it| Some(after_one(it, false)));
    let is_admitted = |&count: &u64| {
        let [first, again] = [(); 2].map(|()| advance(word, count, after_one(count, false)));
        assert_eq!(first, again, "the two sides disagree");
        first
    };
    counts.take(LEN as usize).take_while(is_admitted).count() as u64
}

fn withdraw_as_the_daemon_admits() {
    let (word, permit) = (Rc::new(Word::default()), Ticket::new(WORDS.start, 0));
    let daemon = thread::spawn({
        let word = Rc::clone(&word);
        move || admit(&word, permit)
    });
    let withdrawn = withdraw(&word, permit);
    // The word serves the next put at once, though the daemon has yet to come to this one.
    let next = (withdrawn.admitted == 0).then(|| renew(&word, permit, LEN));
    assert_eq!(withdrawn.admitted, daemon.join().unwrap(), "the two sides disagree");
    assert!(!withdrawn.await_sync);
    assert!(next.is_none_or(|next| admit(&word, next) == LEN));
}

#[test]
fn each_message_of_a_put_is_let_in_or_withdrawn() {
    loom::model(withdraw_as_the_daemon_admits);
}

#[test]
#[should_panic = "the two sides disagree"]
fn a_withdrawal_needs_one_atomic_step() {
    sabotaged(Sabotage::SplitFlag, withdraw_as_the_daemon_admits);
}
