//! What the daemon does at a direct ring.
//!
//! It trusts nothing that it reads here. A daemon that dies in one of these steps takes it again,
//! so each can be repeated, whatever clients have done in between.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::super::atomic::{Ordering, fence};
use super::cell::{CELLS, Cell, Item, SHELVES, shelf_capacity, shelf_cells};
use super::words::{CLAIMED, Entry, FROZEN, FULL, Gate, LOANED, State, VIEWED};
use super::{DirectRing, ENTRIES, MAX_STEPS, RingKey, Spot};
use crate::limits::DIRECT_SLOTS;
use crate::wire::Field;
use crate::{Block, Encoding, Headers, Payload, Timings};

/// The counts of the messages that wait in a ring.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    /// That of the first.
    pub head: u32,
    /// That of the next put.
    pub tail: u32,
}

/// The counts from which on the daemon is to hear of a put, and of a take.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Watch {
    pub put: Option<u32>,
    pub take: Option<u32>,
}

/// Who has taken a message, and what it still has of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Taker {
    /// The client's number at the ring.
    pub seat: u32,
    /// Whether it took one of the daemon's messages with a claim, and not with a get.
    pub was_claim: bool,
    /// Whether it has a claim that it has not acknowledged.
    pub has_claim: bool,
    /// Whether it has a view of the cell's block.
    pub has_view: bool,
    /// About when it took the message. It is an earlier time if the client stopped just then.
    pub at: u64,
}

/// Why a cell is not free.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Use {
    /// This seat has its block on loan.
    Loaned(u32),
    /// This seat is in the middle of a put, and may go on writing to the cell.
    Writing(u32),
    /// The message with this count waits in it.
    Queued(u32),
    /// The message with this count has been taken.
    Taken(u32, Taker),
}

/// A producers' cell that is not free.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Occupant {
    pub shelf: usize,
    /// Which of the shelf's cells.
    pub position: usize,
    pub usage: Use,
    /// The length of the payload, and when it was put.
    pub len: u64,
    pub since: u64,
    /// These are read only at the closing. On a shelf of blocks there are no `bytes`.
    pub encoding: Encoding,
    pub bytes: Box<[u8]>,
    pub headers: Box<[u8]>,
}

/// All that has become of the messages which clients have put. It is exact if nobody moves
/// meanwhile, as after the closing.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Inventory {
    /// The count of the next put.
    pub tail: u32,
    /// How many claims have ever been made on those messages.
    pub claims: u64,
    /// How often `task_done` has been called.
    pub tasks_done: u32,
    /// The cells that are in use.
    pub occupants: Vec<Occupant>,
    /// How many consumers sleep until there is a message.
    pub consumers: u32,
    /// How many producers sleep until there is room.
    pub producers: u32,
    /// A sample of the waits of those messages, and of all claims that were acknowledged at the ring.
    pub timings: Timings,
}

fn taker(cell: &Cell, state: State) -> Taker {
    let (seat, was_claim) = (state.seat(), state.claims() > 0);
    let at = cell.taken.load(Ordering::Relaxed);
    Taker { seat, was_claim, has_claim: state.has(CLAIMED), has_view: state.has(VIEWED), at }
}

fn freeze(cell: &Cell) -> State {
    State(cell.state.fetch_or(FROZEN, Ordering::SeqCst))
}

/// One of the deliveries that the daemon adds to a ring.
#[derive(Clone, Copy, Debug, Default)]
pub struct Offered {
    /// Where its frame ends.
    pub end: usize,
    /// When its time to live ends, on the daemon's clock, or 0.
    pub expiry: u64,
}

impl DirectRing {
    /// Starts it empty, with its gate [diverted](Gate::Diverted). No producer may still be writing
    /// to it.
    pub fn open(&self, key: RingKey) {
        // First, so that a client of the last opening sees this before any other change.
        self.header.0.number.store(key.number, Ordering::SeqCst);
        self.header.0.shelves.iter().for_each(|it| it.store(0, Ordering::Release));
        self.watch(Watch::default());
        self.samples.0.iter().for_each(|it| it.reset());
        for count in 0..ENTRIES as u32 {
            let gate = if count == 0 { Gate::Diverted } else { Gate::Open };
            self.entry(count).store(Entry::end(key, count, gate).0, Ordering::Release);
        }
        for word in [&self.producers.0.tail, &self.head.0, &self.tasks_done.0] {
            Self::hint(key, word, 0);
        }
        [&self.filled, &self.freed, &self.batch_freed].iter().for_each(|it| it.reset());
    }

    /// Extends a shelf to `len` cells. On a shelf of blocks, each new cell gets one of `blocks`.
    pub fn stock(
        &self,
        key: RingKey,
        shelf: usize,
        len: usize,
        blocks: &[Block],
        is_complete: bool,
    ) {
        let stock = &self.header.0.shelves[shelf];
        let first = len.min((stock.load(Ordering::Acquire) >> 1) as usize);
        let cells = &self.cells[shelf_cells(shelf)][first..len];
        cells
            .iter()
            .rev()
            .zip(blocks.iter().rev())
            .for_each(|(cell, &block)| cell.set_block(block));
        cells.iter().for_each(|cell| cell.state.store(State::new(key, 0, 0).0, Ordering::Release));
        stock.store((len as u64) << 1 | u64::from(is_complete), Ordering::Release);
    }

    /// Finds both ends, or `None` if the ring is of no more use. They belong to one instant if
    /// they are equal, or if the gate is not open.
    pub fn span(&self, key: RingKey) -> Option<Span> {
        let (head, (tail, gate, _)) = (self.find_head(key), self.find_tail(key));
        (head.found != Err(Gate::Closed) && gate != Gate::Closed)
            .then_some(Span { head: head.count, tail })
    }

    /// Sets the gate. False if the ring is of no more use.
    pub fn set_gate(&self, key: RingKey, gate: Gate) -> bool {
        for _ in 0..MAX_STEPS {
            let (tail, before, Entry(entry)) = self.find_tail(key);
            if before == Gate::Closed {
                return before == gate;
            }
            let (word, Entry(shut)) = (self.entry(tail), Entry::end(key, tail, gate));
            // A daemon that has set it already may have died before it woke anyone.
            if before == gate
                || word.compare_exchange(entry, shut, Ordering::SeqCst, Ordering::Relaxed).is_ok()
            {
                if gate != Gate::Paused {
                    self.freed.notify_all();
                    self.batch_freed.notify_all();
                }
                return true;
            }
        }
        false
    }

    /// Adds encoded deliveries from the count `first` on, where the gate is shut. They lie in
    /// `frames`, one after the other.
    pub fn append(&self, key: RingKey, first: u32, frames: &[u8], offers: &[Offered]) {
        let (mut start, mut is_repeat) = (0, false);
        for (count, &Offered { end, expiry }) in (first..).zip(offers) {
            let frame = &frames[std::mem::replace(&mut start, end)..end];
            let Spot::End(gate @ (Gate::Paused | Gate::Diverted), _) = self.spot(key, count) else {
                is_repeat = true;
                continue;
            };
            let index = count as usize % DIRECT_SLOTS;
            self.cells[(index + 4) % DIRECT_SLOTS].fetch(frame.len());
            self.cells[index].write(&Item {
                payload: Payload::Bytes(frame),
                since: expiry,
                ..Item::default()
            });
            self.cells[index].state.store(State::new(key, count, FULL).0, Ordering::Release);
            self.entry(count + 1).store(Entry::end(key, count + 1, gate).0, Ordering::Release);
            self.entry(count).store(Entry::message(key, count, index).0, Ordering::Release);
            Self::hint(key, &self.producers.0.tail, count + 1);
        }
        fence(Ordering::SeqCst);
        // A daemon that has died within `notify` has used up the next wake-up, and woken nobody.
        if is_repeat { self.filled.notify_all() } else { self.filled.notify(0) }
    }

    /// Freezes the cells of the appended messages with these counts, and says who has taken each.
    pub fn collect(&self, key: RingKey, counts: &[u32]) -> Vec<Option<Taker>> {
        let cell = |count: u32| &self.cells[count as usize % DIRECT_SLOTS];
        counts.iter().for_each(|&count| cell(count).fetch(0));
        let collect = |&count: &u32| {
            Some(freeze(cell(count)))
                .filter(|it| it.mark(key) == count + 1)
                .map(|it| taker(cell(count), it))
        };
        counts.iter().map(collect).collect()
    }

    /// Who has taken the appended message with this count so far.
    pub fn taker_of(&self, key: RingKey, count: u32) -> Option<Taker> {
        let cell = &self.cells[count as usize % DIRECT_SLOTS];
        Some(cell.state()).filter(|it| it.mark(key) == count + 1).map(|it| taker(cell, it))
    }

    /// Asks to hear of puts and takes. Those that come before a later [`span`](Self::span) may go
    /// unreported.
    pub fn watch(&self, watch: Watch) {
        let header = &self.header.0;
        for (word, from) in [(&header.watched_put, watch.put), (&header.watched_take, watch.take)] {
            word.store(from.map_or(u64::MAX, u64::from), Ordering::SeqCst);
        }
        fence(Ordering::SeqCst);
    }

    /// Looks into the cells of shelves with these lengths, and copies their `contents` or not.
    pub fn survey(&self, key: RingKey, lens: &[usize; SHELVES], contents: bool) -> Inventory {
        let (mut inventory, mut counts) = (Inventory::default(), vec![None; CELLS]);
        for entry in self.order.iter().map(|entry| Entry(entry.load(Ordering::Acquire))) {
            if let Some(last) = counts.get_mut(entry.cell()).filter(|_| entry.fits(key)) {
                *last = Some(entry.count()).max(*last);
                inventory.tail = inventory.tail.max(entry.count().saturating_add(1));
            }
        }
        let (mut buffer, mut found) = (Vec::new(), BTreeSet::new());
        for (shelf, position, index) in Self::stocked(lens) {
            let (cell, state) = (&self.cells[index], self.cells[index].state());
            inventory.claims += u64::from(state.claims());
            let usage = match counts[index].filter(|&count| count >= state.mark(key)) {
                Some(count) if state.has(FULL) => Use::Queued(count),
                _ if state.has(FULL) => Use::Writing(state.seat()),
                _ if state.has(LOANED) => Use::Loaned(state.seat()),
                _ if state.has(CLAIMED | VIEWED) => {
                    Use::Taken(state.mark(key).wrapping_sub(1), taker(cell, state))
                }
                _ => continue,
            };
            // A message's id and its place in the backlog come from its count.
            if matches!(usage, Use::Queued(count) | Use::Taken(count, _) if !found.insert(count)) {
                continue;
            }
            let (mut len, since) = cell.len_and_time(shelf_capacity(shelf));
            let item = if contents {
                cell.copy(index, &mut buffer).item(&buffer)
            } else {
                Item::default()
            };
            let bytes = if let Payload::Bytes(bytes) = item.payload { bytes } else { &[] };
            len = if contents && shelf == 0 { bytes.len() as u64 } else { len };
            // Other clients will be sent the headers, which must not break their frames.
            let headers = Headers::read(&mut item.headers.encoded()).unwrap_or_default();
            let (encoding, bytes, headers) =
                (item.encoding, bytes.into(), headers.encoded().into());
            inventory.occupants.push(Occupant {
                shelf,
                position,
                usage,
                len,
                since,
                encoding,
                bytes,
                headers,
            });
        }
        inventory.tasks_done = Entry(self.tasks_done.0.load(Ordering::Acquire)).count();
        let [wait, ack] = self.samples.0.each_ref().map(|it| it.read());
        inventory.timings = Timings { wait, ack };
        inventory.consumers = self.filled.sleepers();
        inventory.producers = self.freed.sleepers() + self.batch_freed.sleepers();
        inventory
    }

    /// The shelf, the position there and the index of each cell that producers have.
    fn stocked(lens: &[usize; SHELVES]) -> impl Iterator<Item = (usize, usize, usize)> {
        let cells = |(shelf, &len): (usize, &usize)| {
            (0..len).zip(shelf_cells(shelf)).map(move |(position, index)| (shelf, position, index))
        };
        lens.iter().enumerate().flat_map(cells)
    }

    /// Ends all putting, and all taking and settling of what clients have put, and wakes those who
    /// wait. The appended messages must then be [collected](Self::collect).
    pub fn close(&self, key: RingKey, lens: &[usize; SHELVES]) -> Inventory {
        // With no cell to be had, producers cannot keep the gate from being shut.
        Self::stocked(lens).for_each(|(.., index)| _ = freeze(&self.cells[index]));
        self.set_gate(key, Gate::Closed);
        self.tasks_done.0.fetch_and(!0xffff | Gate::Closed as u64, Ordering::SeqCst);
        // Whatever a client has done to the order, all of them now find the ring closed.
        self.header.0.number.store(0, Ordering::SeqCst);
        [&self.filled, &self.freed, &self.batch_freed].iter().for_each(|it| it.notify_all());
        self.survey(key, lens, true)
    }
}
