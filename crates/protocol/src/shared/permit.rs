//! Permits: how a client withdraws a put without the daemon's help.
//!
//! A put with a timeout names one of the last [`PERMITS`] words, which the daemon never hands out.
//! The daemon moves that word on just before it lets each of the put's messages in. A client that
//! has waited long enough freezes the word. No more can go in then, and the word says how many
//! have.

use super::ticket::{Ticket, Word};
use crate::limits::PERMITS;

/// Each message moves the count on by this much. An odd count no longer tells the put's outcome:
/// the queue is durable, or the permit has been [voided].
const STEP: u64 = 2;

/// The words that a client uses for permits.
pub const WORDS: std::ops::Range<usize> = Ticket::WORDS - PERMITS..Ticket::WORDS;

/// Whether a put's ticket is a permit, and not one of credit.
#[inline]
pub fn is_permit(ticket: Ticket) -> bool {
    ticket.index() >= WORDS.start
}

/// For the daemon: a permit's count once one more message has gone in.
pub fn after_one(count: u64, is_durable: bool) -> u64 {
    (count | u64::from(is_durable)) + STEP
}

/// The count that lets a put go on without its permit, when its client leaves the rings.
pub fn voided(count: u64) -> u64 {
    after_one(count, true)
}

/// For the daemon: moves a word from one count to another, unless the client has frozen it first.
pub fn advance(word: &Word, from: u64, to: u64) -> bool {
    // The word is at `to` already if a daemon moved it, and died before it could journal that.
    word.take(from, to.saturating_sub(from)) || word.count() == to
}

/// How far a put had got when it was withdrawn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Withdrawn {
    /// How many of its messages the daemon had let in.
    pub admitted: u64,
    /// Whether the outcome is still open, because it depends on the disk or the permit is void.
    pub await_sync: bool,
}

/// For the client: lets no more of a put's messages in.
pub fn withdraw(word: &Word, permit: Ticket) -> Withdrawn {
    let moved = word.freeze().saturating_sub(permit.count());
    Withdrawn { admitted: moved / STEP, await_sync: !moved.is_multiple_of(STEP) }
}

/// For the client: readies a word for another put. The last one, of `len` messages, must have been
/// answered, or withdrawn with none let in.
pub fn renew(word: &Word, last: Ticket, len: u64) -> Ticket {
    let count = last.count() + (len + 1) * STEP;
    word.skip_to(count);
    Ticket::new(last.index(), count)
}
