//! Exactly one side wins each message of a put that is being withdrawn.

use brokerd_protocol::Ticket;
use brokerd_protocol::shared::permit::{self, Withdrawn, advance, after_one, renew, withdraw};
use brokerd_protocol::shared::ticket::Word;

/// Lets up to `len` messages in, as the daemon does, and says how many that were.
fn admit(word: &Word, permit: Ticket, len: usize, is_durable: bool) -> u64 {
    let counts = std::iter::successors(Some(permit.count()), |&it| Some(after_one(it, is_durable)));
    let is_taken = |&count: &u64| advance(word, count, after_one(count, is_durable));
    counts.take(len).take_while(is_taken).count() as u64
}

fn first() -> (Word, Ticket) {
    (Word::default(), Ticket::new(permit::WORDS.start, 0))
}

#[test]
fn a_withdrawal_says_how_many_went_in_and_whether_they_await_the_disk() {
    for (admitted, is_durable) in [(0, false), (0, true), (1, false), (3, true)] {
        let (word, permit) = first();
        assert_eq!(admit(&word, permit, admitted as usize, is_durable), admitted);
        let await_sync = is_durable && admitted > 0;
        assert_eq!(withdraw(&word, permit), Withdrawn { admitted, await_sync });
    }
}

#[test]
fn a_daemon_that_repeats_its_last_move_after_a_crash_gets_no_further() {
    let (word, permit) = first();
    assert_eq!(admit(&word, permit, 1, false), 1);
    withdraw(&word, permit);
    assert_eq!(admit(&word, permit, 5, false), 1);
}

#[test]
fn a_withdrawn_put_stays_out_once_its_word_serves_another() {
    let (word, old) = first();
    withdraw(&word, old);
    let new = renew(&word, old, 1);
    assert_eq!([false, true].map(|is_durable| admit(&word, old, 1, is_durable)), [0, 0]);
    assert_eq!(admit(&word, new, 2, false), 2);
}

#[test]
fn both_sides_of_a_race_agree() {
    for _ in 0..200 {
        let (word, permit) = first();
        std::thread::scope(|scope| {
            let daemon = scope.spawn(|| admit(&word, permit, 10_000, false));
            while word.count() == 0 {
                std::thread::yield_now();
            }
            assert_eq!(withdraw(&word, permit).admitted, daemon.join().unwrap());
        });
    }
}
