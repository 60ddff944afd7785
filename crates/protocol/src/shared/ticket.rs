//! Tickets: how the daemon hands something out ahead of time, and takes it back without help.
//!
//! Each message on offer, block loaned ahead and put on credit has a ticket, which is a count on
//! one shared word. The client takes a ticket by moving the word past it with compare-and-swap.
//! The daemon takes back all that are left by freezing the word and then moving it past the last.
//! A word only grows, so exactly one side wins each ticket and an old one can never be taken.

use super::atomic::{AtomicU64, Ordering};

const INDEX_BITS: u32 = 12;

/// A count on one of a client's words.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(pub(super) u64);

impl Ticket {
    /// How many words a ticket can name.
    pub const WORDS: usize = 1 << INDEX_BITS;

    /// The ticket that is next when word `index` stands at `count`.
    #[inline]
    pub fn new(index: usize, count: u64) -> Self {
        Self(count << INDEX_BITS | (index % Self::WORDS) as u64)
    }

    /// Which word.
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize % Self::WORDS
    }

    /// Which count.
    #[inline]
    pub fn count(self) -> u64 {
        self.0 >> INDEX_BITS
    }
}

/// One shared word: the count of the next ticket, above a flag that the daemon sets.
#[derive(Default)]
#[repr(transparent)]
pub struct Word(AtomicU64);

const FROZEN: u64 = 1;
const FLAG_BITS: u32 = 1;

impl Word {
    /// The count of the next ticket.
    #[inline]
    pub fn count(&self) -> u64 {
        self.0.load(Ordering::Acquire) >> FLAG_BITS
    }

    /// For the client: takes `len` tickets from `count` on, unless the daemon took them back.
    #[inline]
    pub fn take(&self, count: u64, len: u64) -> bool {
        let (from, to) = (count << FLAG_BITS, (count + len) << FLAG_BITS);
        self.0.compare_exchange(from, to, Ordering::AcqRel, Ordering::Acquire).is_ok()
    }

    /// For the daemon: lets no more tickets be taken, and returns how far the client got.
    ///
    /// The count stays in the word, so a daemon that dies before noting it can read it again.
    pub fn freeze(&self) -> u64 {
        self.0.fetch_or(FROZEN, Ordering::AcqRel) >> FLAG_BITS
    }

    /// For the daemon: has a frozen word go on at `count`. Any other stays as it is.
    pub fn thaw(&self, count: u64) {
        if self.0.load(Ordering::Relaxed) & FROZEN != 0 {
            self.0.store(count << FLAG_BITS, Ordering::Release);
        }
    }

    /// Takes back every ticket before `end`, and returns how far the client got.
    pub fn skip_to(&self, end: u64) -> u64 {
        let count = self.freeze();
        self.thaw(end);
        count
    }
}
