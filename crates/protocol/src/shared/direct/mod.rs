//! A direct ring: the front of one busy queue, in memory that its clients share.
//!
//! Each message lies in a *cell*. The ring itself is the *order*: entry `n` names the cell of the
//! message with the count `n`. A cell's state says who has it:
//!
//! ```text
//!            ┌─────────────── put ───────────────┐   ┌──────── get of a copy ────────┐
//! free ──────┴── loan ──► loaned ── send ──────► full ── take ──► claimed or viewed ──┴──► free
//! ```
//!
//! A put takes effect with one compare-and-swap on the order, once its cell has been written. A take
//! is one compare-and-swap on the cell, which also records who took it. So a client that stops
//! anywhere holds nobody up, and a claim may last for any number of laps.
//!
//! The entry after the last message is the [`Gate`], by which the daemon keeps producers out while it
//! adds messages of its own. To end the ring, it freezes every cell and reads who had what. A client
//! that finds its cell frozen goes on by frames, with what has become an ordinary claim or hold.

mod cell;
mod client;
mod daemon;
mod samples;
mod waiting;
mod words;

use serde::{Deserialize, Serialize};

use self::cell::Cell;
pub use self::cell::{Item, MAX_FRAME_BYTES, SHELVES, shelf_capacity, shelf_cells, shelf_for};
pub use self::client::{Refusal, Seat, Stub, Stubs};
pub use self::daemon::{Inventory, Occupant, Offered, Span, Taker, Use, Watch};
use self::samples::Samples;
pub use self::waiting::{BRIEF_WAIT, Wait};
use self::words::{Entry, State};
pub use self::words::{Gate, SEATS};
use super::atomic::{AtomicU64, Ordering};
use super::notifier::Notifier;
use crate::limits::DIRECT_SLOTS;

/// There are more entries than messages, so the gate never overwrites one that is in use.
const ENTRIES: usize = 2 * DIRECT_SLOTS;

/// A ring is closed after this many messages, so that its counts fit its words.
const LAST_COUNT: u32 = 1 << 31;

/// A search that takes more steps has met a damaged ring.
const MAX_STEPS: usize = 4 * ENTRIES;

/// Names one opening of a direct ring. It fits no later one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RingKey {
    /// Which of the arena's direct rings.
    pub place: u32,
    /// Counts the openings, from 1.
    pub number: u64,
}

impl RingKey {
    /// The number of a claim on the message with this count. If a client put that message, this is
    /// its id too. The numbers that the daemon counts out stay below these.
    #[inline]
    pub fn claim(self, count: u32) -> u64 {
        1 << 63 | self.number << 32 | u64::from(count)
    }

    /// Whether a claim was made at this ring.
    pub fn has_claim(self, claim: u64) -> bool {
        self.claim(claim as u32) == claim
    }
}

/// Words that one side writes, on cache lines of their own.
#[derive(Default)]
#[repr(C, align(128))]
struct Apart<T>(T);

/// What only the daemon writes.
#[derive(Default)]
struct Header {
    number: AtomicU64,
    /// The counts from which it wants to hear of a put, and of a take.
    watched_put: AtomicU64,
    watched_take: AtomicU64,
    /// How many cells each shelf has, above a bit that says whether it will get no more.
    shelves: [AtomicU64; SHELVES],
}

/// Where producers start to search. Hints can lag, but are never ahead.
#[derive(Default)]
struct ProducerHints {
    tail: AtomicU64,
    next_cell: [AtomicU64; SHELVES],
}

/// The shared memory of one direct ring. All zeros is a closed one.
#[repr(C)]
pub struct DirectRing {
    header: Apart<Header>,
    producers: Apart<ProducerHints>,
    head: Apart<AtomicU64>,
    /// How often `task_done` has been called here, as an [`Entry`] whose gate the closing shuts.
    tasks_done: Apart<AtomicU64>,
    /// Consumers sleep on this.
    filled: Notifier,
    /// Producers sleep on this until there is any room.
    freed: Notifier,
    /// Or briefly on this, until a count is a multiple of `batch`.
    batch_freed: Notifier,
    batch: Apart<AtomicU64>,
    /// The times of waits, and of claims that are acknowledged here.
    samples: Apart<[Samples; 2]>,
    order: [AtomicU64; ENTRIES],
    cells: [Cell; cell::CELLS],
}

impl Default for DirectRing {
    fn default() -> Self {
        let (header, producers, head, tasks_done) = Default::default();
        let (filled, freed, batch_freed, batch, samples) = Default::default();
        let order = std::array::from_fn(|_| AtomicU64::default());
        let cells = std::array::from_fn(|_| Cell::default());
        Self {
            header,
            producers,
            head,
            tasks_done,
            filled,
            freed,
            batch_freed,
            batch,
            samples,
            order,
            cells,
        }
    }
}

/// What the order has for one count.
enum Spot {
    Message(usize),
    /// No message yet, and the entry that a put would replace.
    End(Gate, Entry),
    /// A later lap has got as far as this count.
    Lapped(u32),
}

/// The first message that has not been taken.
struct Head {
    count: u32,
    /// Its cell and the state of that. If there is no such message, the gate.
    found: Result<(usize, State), Gate>,
}

impl DirectRing {
    #[inline]
    fn is_open_as(&self, key: RingKey) -> bool {
        self.header.0.number.load(Ordering::Acquire) == key.number
    }

    #[inline]
    fn entry(&self, count: u32) -> &AtomicU64 {
        &self.order[count as usize % ENTRIES]
    }

    #[inline(always)]
    fn spot(&self, key: RingKey, count: u32) -> Spot {
        let entry = Entry(self.entry(count).load(Ordering::Acquire));
        match entry.count() {
            _ if !entry.fits(key) || count >= LAST_COUNT => Spot::End(Gate::Closed, entry),
            other if other > count => Spot::Lapped(other),
            other if other < count => Spot::End(Gate::Open, entry),
            _ if entry.cell() < cell::CELLS => Spot::Message(entry.cell()),
            _ => Spot::End(entry.gate(), entry),
        }
    }

    /// A slow client of an earlier opening can have overwritten a hint.
    #[inline]
    fn hinted(key: RingKey, hint: &AtomicU64) -> u32 {
        Some(Entry(hint.load(Ordering::Acquire))).filter(|it| it.fits(key)).map_or(0, Entry::count)
    }

    #[inline]
    fn hint(key: RingKey, hint: &AtomicU64, count: u32) {
        hint.store(Entry::end(key, count, Gate::Open).0, Ordering::Release);
    }

    /// The count of the next put, the gate, and the entry there.
    #[inline(always)]
    fn find_tail(&self, key: RingKey) -> (u32, Gate, Entry) {
        let mut count = Self::hinted(key, &self.producers.0.tail);
        for _ in (0..MAX_STEPS).take_while(|_| self.is_open_as(key)) {
            match self.spot(key, count) {
                Spot::Message(_) => count += 1,
                Spot::Lapped(later) => count = later,
                Spot::End(gate, entry) => return (count, gate, entry),
            }
        }
        (count, Gate::Closed, Entry(0))
    }

    /// Whether a message that has been put has been taken too. Unlike the search for the head, this
    /// reads nothing that consumers write to before they come to that message.
    #[inline]
    fn is_taken(&self, key: RingKey, count: u32) -> bool {
        match self.spot(key, count) {
            Spot::Message(cell) => self.cells[cell].state().mark(key) > count,
            Spot::Lapped(_) | Spot::End(..) => true,
        }
    }

    #[inline]
    fn find_head(&self, key: RingKey) -> Head {
        let mut count = Self::hinted(key, &self.head.0);
        for _ in (0..MAX_STEPS).take_while(|_| self.is_open_as(key)) {
            match self.spot(key, count) {
                Spot::Message(cell) => match self.cells[cell].state() {
                    state if state.mark(key) > count => count += 1,
                    state => return Head { count, found: Ok((cell, state)) },
                },
                Spot::Lapped(later) => {
                    count = (count + 1).max(later - DIRECT_SLOTS.min(later as usize) as u32)
                }
                Spot::End(gate, _) => return Head { count, found: Err(gate) },
            }
        }
        Head { count, found: Err(Gate::Closed) }
    }
}
