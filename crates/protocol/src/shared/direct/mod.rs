//! A direct ring: a queue of small messages that producers and consumers work by themselves.
//!
//! The daemon opens one for a busy queue, and closes it as soon as anything else is wanted of that
//! queue. It is a ring of slots, each with a word that says whose turn it is:
//!
//! ```text
//! free for message n ──► being written ──► full ──► free for message n + room
//! ```
//!
//! Clients move a word with compare-and-swap, and the daemon closes the direct ring by freezing
//! every word. So each message is either taken by one consumer or found by the daemon, and a client
//! that stops or dies halfway has done nothing.

mod key;
mod slot;

use std::ops::Range;

use serde::{Deserialize, Serialize};

pub use self::key::{Item, RingKey, SEATS};
use self::slot::{FREE, FROZEN, FULL, Overflow, Slot, WRITING, Word};
use super::atomic::{AtomicU64, Ordering};
use crate::limits::DIRECT_SLOTS;

/// A direct ring is of no more use after this many messages, so that its counts fit its words.
const LAST_COUNT: u64 = 1 << 31;

/// How many slots ahead of itself each side fetches.
const AHEAD: u64 = 4;

const SURVEY_ATTEMPTS: usize = 8;

/// Why a put or a take has done nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TryError {
    /// The direct ring is full, or has no message ready.
    Blocked,
    /// The daemon has to be asked.
    Closed,
}

/// What an open direct ring holds.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Survey {
    /// False if both ends kept moving, so that its messages could not be counted.
    pub is_exact: bool,
    /// How many messages have been taken.
    pub taken: u64,
    /// How many wait.
    pub items: u64,
    /// Their payload bytes.
    pub bytes: u64,
    /// When the first of them was put.
    pub oldest: Option<u64>,
    /// Whether a producer is in the middle of a put.
    pub is_being_written: bool,
    /// How many consumers sleep until there is a message.
    pub consumers: u32,
    /// How many producers sleep until there is room.
    pub producers: u32,
}

/// What a direct ring held when it was closed.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Leftovers {
    /// How many messages had been taken.
    pub taken: u64,
    /// The others, in order.
    pub items: Vec<Item>,
    /// The seats of the producers that were in the middle of a put, and may write on.
    pub writers: Vec<u32>,
}

/// A value on cache lines of its own.
#[derive(Default)]
#[repr(C, align(128))]
struct Padded(AtomicU64);

/// The shared memory of one direct ring. All zeros is a closed one.
#[repr(C)]
pub struct DirectRing {
    number: Padded,
    /// Hints of where to put and to take. They can lag, but are never ahead.
    tail: Padded,
    head: Padded,
    slots: [Slot; DIRECT_SLOTS],
    overflows: [Overflow; DIRECT_SLOTS],
}

impl Default for DirectRing {
    fn default() -> Self {
        let (number, tail, head) = Default::default();
        let slots = std::array::from_fn(|_| Slot::default());
        Self { number, tail, head, slots, overflows: std::array::from_fn(|_| Overflow::default()) }
    }
}

/// A slot that a producer has reserved.
#[derive(Clone, Copy)]
pub struct Reservation(Word);

impl DirectRing {
    #[inline]
    fn slot(&self, key: RingKey, count: u64) -> &Slot {
        &self.slots[(count as u32 % key.room) as usize]
    }

    #[inline]
    fn overflow(&self, key: RingKey, count: u64) -> &Overflow {
        &self.overflows[(count as u32 % key.room) as usize]
    }

    /// The next slot to put into (`FREE`) or to take from (`FULL`), searching from `hint`.
    /// `Blocked` if that slot has not reached `state` yet.
    #[inline]
    fn find(&self, key: RingKey, hint: &Padded, state: u64) -> Result<(&Slot, Word), TryError> {
        if self.number.0.load(Ordering::Acquire) != key.number {
            return Err(TryError::Closed);
        }
        match self.seek(key, hint, state).ok_or(TryError::Closed)? {
            (count, slot, word) if (word.count(), word.state()) == (count, state) => {
                Ok((slot, word))
            }
            _ => Err(TryError::Blocked),
        }
    }

    /// The first message from `hint` on that has not gone beyond `state`, with its slot and the
    /// word there. `None` if the direct ring is closed or damaged, or has outrun us by far.
    #[inline]
    fn seek(&self, key: RingKey, hint: &Padded, state: u64) -> Option<(u64, &Slot, Word)> {
        let mut count = Self::start(key, hint);
        for _ in 0..4 * DIRECT_SLOTS {
            let slot = self.slot(key, count);
            let word = slot.word();
            if !word.fits(key) || word.0 & FROZEN != 0 || count >= LAST_COUNT {
                return None;
            }
            if (word.count(), word.state()) <= (count, state) {
                return Some((count, slot, word));
            }
            // The slot may be laps ahead, and then so are all before it.
            count = 1 + count.max(word.count().saturating_sub(key.room.into()));
        }
        None
    }

    #[inline]
    fn start(key: RingKey, hint: &Padded) -> u64 {
        // A slow client of an earlier opening can have overwritten the hint.
        Some(Word(hint.0.load(Ordering::Acquire))).filter(|it| it.fits(key)).map_or(0, Word::count)
    }

    /// For a producer: the first half of a put. Until the second, later messages cannot be taken.
    #[inline]
    pub fn reserve(&self, key: RingKey, seat: u32) -> Result<Reservation, TryError> {
        loop {
            let (slot, free) = self.find(key, &self.tail, FREE)?;
            let writing = Word::new(key, free.count(), WRITING).signed(seat);
            if slot.turn(free, writing) {
                self.tail.0.store(Word::new(key, free.count() + 1, 0).0, Ordering::Release);
                return Ok(Reservation(writing));
            }
        }
    }

    /// The second half. After `Closed`, the daemon must be told that the writing is over.
    ///
    /// # Panics
    /// If the payload is longer than the key's width.
    #[inline]
    pub fn fill(
        &self,
        key: RingKey,
        slot: Reservation,
        item: &Item<&[u8]>,
    ) -> Result<(), TryError> {
        assert!(item.bytes.len() <= key.width as usize);
        let Reservation(writing) = slot;
        let slot = self.slot(key, writing.count());
        self.slot(key, writing.count() + AHEAD).fetch(item.bytes.len());
        slot.write(self.overflow(key, writing.count()), item);
        slot.turn(writing, Word::new(key, writing.count(), FULL))
            .then_some(())
            .ok_or(TryError::Closed)
    }

    /// For a consumer: removes the next message, and says how many have gone before it.
    #[inline]
    pub fn take(&self, key: RingKey) -> Result<(u32, Item), TryError> {
        loop {
            let (slot, full) = self.find(key, &self.head, FULL)?;
            // The copy comes first, since the slot is a producer's as soon as it is free.
            let item = slot.read(self.overflow(key, full.count()), key);
            self.slot(key, full.count() + AHEAD).fetch(item.bytes.len());
            if slot.turn(full, Word::new(key, full.count() + u64::from(key.room), FREE)) {
                self.head.0.store(Word::new(key, full.count() + 1, 0).0, Ordering::Release);
                return Ok((full.count() as u32, item));
            }
        }
    }

    /// Whether it is open, and one of the next `len` puts would be blocked.
    #[inline]
    pub fn lacks_room(&self, key: RingKey, len: u32) -> bool {
        match self.find(key, &self.tail, FREE) {
            Ok((_, next)) => {
                let last = next.count() + u64::from(len) - 1;
                self.slot(key, last).word().count() < last
            }
            Err(error) => error == TryError::Blocked,
        }
    }

    /// Whether [`take`](Self::take) would be blocked.
    #[inline]
    pub fn is_empty(&self, key: RingKey) -> bool {
        self.find(key, &self.head, FULL).err() == Some(TryError::Blocked)
    }

    /// For the daemon: starts it with `items`. No producer may still be writing to it.
    pub fn open(&self, key: RingKey, items: &[Item]) {
        self.number.0.store(key.number, Ordering::Release);
        for (count, slot) in self.slots[..key.room as usize].iter().enumerate() {
            let write = |item: &&Item| slot.write(&self.overflows[count], &item.borrowed());
            let state = items.get(count).inspect(write).map_or(FREE, |_| FULL);
            slot.word.store(Word::new(key, count as u64, state).0, Ordering::Release);
        }
        for hint in [&self.tail, &self.head] {
            hint.0.store(Word::new(key, 0, 0).0, Ordering::Release);
        }
    }

    /// Counts what it holds.
    pub fn survey(&self, key: RingKey) -> Survey {
        let Some(span) = (0..SURVEY_ATTEMPTS).find_map(|_| self.span(key)) else {
            return Survey { taken: Self::start(key, &self.head), ..Survey::default() };
        };
        let mut survey = Survey { is_exact: true, taken: span.start, ..Survey::default() };
        for count in span.take(key.room as usize) {
            let slot = self.slot(key, count);
            let word = slot.word();
            if (word.count(), word.state()) == (count, WRITING) {
                survey.is_being_written = true;
            } else {
                survey.items += 1;
                survey.bytes += slot.len(key) as u64;
                survey.oldest.get_or_insert_with(|| slot.since());
            }
        }
        survey
    }

    /// The counts of the messages that it held at one instant. That is known only if one end stands
    /// still while the other is read.
    fn span(&self, key: RingKey) -> Option<Range<u64>> {
        let head = || self.seek(key, &self.head, FULL).map(|found| found.0);
        let tail = || self.seek(key, &self.tail, FREE).map(|found| found.0);
        let (early_tail, early_head, tail, head) = (tail()?, head()?, tail()?, head()?);
        (early_tail == tail || early_head == head).then_some(early_head..tail)
    }

    /// For the daemon: ends all putting and taking. A second call finds the same.
    pub fn close(&self, key: RingKey) -> Leftovers {
        self.collect(key, |slot| Word(slot.word.fetch_or(FROZEN, Ordering::SeqCst)))
    }

    /// What [`close`](Self::close) would find, provided that no client moves meanwhile.
    pub fn peek(&self, key: RingKey) -> Leftovers {
        self.collect(key, Slot::word)
    }

    fn collect(&self, key: RingKey, read: impl Fn(&Slot) -> Word) -> Leftovers {
        let words: Vec<Word> = self.slots[..key.room as usize].iter().map(read).collect();
        let counts = words.iter().filter(|word| word.fits(key)).map(|word| word.count());
        let taken = counts.min().unwrap_or(0);
        let mut leftovers = Leftovers { taken, ..Leftovers::default() };
        for count in taken..taken + u64::from(key.room) {
            let word = words[(count % u64::from(key.room)) as usize];
            if word.0 == Word::new(key, count, FULL).0 | word.0 & FROZEN {
                leftovers.items.push(self.slot(key, count).read(self.overflow(key, count), key));
            } else if word.fits(key) && word.state() == WRITING {
                leftovers.writers.push(word.seat());
            }
        }
        leftovers
    }
}
