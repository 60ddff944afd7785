//! What producers and consumers do at a direct ring. None of it waits.

use std::num::NonZeroU64;
use std::time::Duration;

use super::super::atomic::{AtomicU64, Ordering, back_off};
use super::super::cache::claim_line;
use super::cell::{Cell, FIRST_BLOCK_CELL, Item, shelf_cells};
use super::samples::Samples;
use super::words::{CLAIMED, Entry, FROZEN, FULL, Gate, LOANED, State, VIEWED};
use super::{DirectRing, Head, RingKey, Spot};
use crate::limits::DIRECT_SLOTS;
use crate::wire::Field;
use crate::{Block, Delivery, DirectAccess};

/// How many cells ahead of itself each side fetches.
const AHEAD: u32 = 12;

/// One client's place at one opening of a ring, and what it remembers of that.
#[derive(Clone, Debug)]
pub struct Seat {
    /// What the daemon has said about the ring.
    pub access: DirectAccess,
    /// About what the daemon's clock says, for the times that are reported of a take.
    pub now: u64,
    /// So many messages are known to have been taken.
    taken: u32,
    /// How many messages it has got here, and has not called `task_done` for.
    tasks: u32,
    /// The last watches on puts and on takes that it has answered.
    answered: [Option<u64>; 2],
    must_report: bool,
}

/// Why a put or a loan has done nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The ring has as many messages as it may.
    Full,
    /// The shelf has no free cell.
    NoCell {
        /// Which shelf.
        shelf: usize,
        /// Whether the daemon would add no more.
        is_complete: bool,
    },
    /// The gate is not open. After [`Gate::Closed`], the daemon must be told that the client has left.
    Gate(Gate),
}

/// By this a client ends its claim, view or loan of a cell, unless the daemon has taken that over.
///
/// It is two whole words, since narrow fields would make every move of a message stall.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stub {
    number: u64,
    /// From the top: the cell's mark, its index, the ring's place, and the flag that it is for.
    bits: NonZeroU64,
}

/// How to end what a take has brought.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stubs {
    /// For the claim, unless that has to be settled by a frame.
    pub claim: Option<Stub>,
    /// For the block, unless that has to be released by a frame.
    pub view: Option<Stub>,
}

impl Stub {
    #[inline]
    fn new(key: RingKey, cell: usize, state: State, flag: u64) -> Self {
        let (mark, place) = (u64::from(state.mark(key)), u64::from(key.place as u8));
        let bits = NonZeroU64::new(mark << 32 | (cell as u64) << 16 | place << 8 | flag);
        Self { number: key.number, bits: bits.expect("a stub has a flag") }
    }

    /// The opening that it is from.
    #[inline]
    pub fn key(self) -> RingKey {
        RingKey { place: ((self.bits.get() >> 8) as u8).into(), number: self.number }
    }

    #[inline]
    fn mark(self) -> u32 {
        (self.bits.get() >> 32) as u32
    }

    #[inline]
    fn cell(self) -> usize {
        ((self.bits.get() >> 16) as u16).into()
    }

    #[inline]
    fn flag(self) -> u64 {
        self.bits.get() & 0xff
    }
}

impl Seat {
    /// A seat that has done nothing yet.
    pub fn new(access: DirectAccess) -> Self {
        Self { access, now: 0, taken: 0, tasks: 0, answered: [None; 2], must_report: false }
    }

    /// Whether the daemon waits to hear of something that this seat has just done or seen.
    #[inline]
    pub fn take_report(&mut self) -> bool {
        std::mem::take(&mut self.must_report)
    }

    /// Every seat answers a watch once, so one that stops before it has told hides nothing.
    #[inline]
    fn heed(&mut self, side: usize, watch: &AtomicU64, passed: u32) {
        let from = watch.load(Ordering::SeqCst);
        if u64::from(passed) > from && self.answered[side].replace(from) != Some(from) {
            self.must_report = true;
        }
    }
}

impl DirectRing {
    /// Where the next message would go, and the entry that it would replace.
    #[inline(always)]
    fn vacancy(&self, seat: &mut Seat) -> Result<(u32, Entry), Refusal> {
        let (key, room) = (seat.access.key(), seat.access.room);
        let (tail, gate, entry) = self.find_tail(key);
        if gate != Gate::Open {
            return Err(Refusal::Gate(gate));
        }
        let is_full = |taken: u32| tail.saturating_sub(taken) >= room;
        if is_full(seat.taken) {
            seat.taken = seat.taken.max(Self::hinted(key, &self.head.0));
        }
        if is_full(seat.taken) {
            seat.taken = match self.find_head(key) {
                Head { found: Err(Gate::Closed), .. } => return Err(Refusal::Gate(Gate::Closed)),
                Head { count, .. } => count,
            };
        }
        if is_full(seat.taken) { Err(Refusal::Full) } else { Ok((tail, entry)) }
    }

    /// Why a put would be refused now, if it had a cell.
    #[inline]
    pub fn check_room(&self, seat: &mut Seat) -> Result<(), Refusal> {
        self.vacancy(seat).map(drop)
    }

    /// Takes a free cell of a shelf, and starts fetching `len` bytes of one that comes soon.
    #[inline(always)]
    fn acquire<T>(
        &self,
        seat: &Seat,
        shelf: usize,
        flag: u64,
        len: usize,
        read: impl Fn(&Cell) -> T,
    ) -> Result<(usize, State, T), Refusal> {
        let (key, range) = (seat.access.key(), shelf_cells(shelf));
        let stock = self.header.0.shelves[shelf].load(Ordering::Acquire);
        let cells = &self.cells[range.start..][..range.len().min((stock >> 1) as usize)];
        let hint = &self.producers.0.next_cell[shelf];
        let start = (hint.load(Ordering::Relaxed) as usize).min(cells.len());
        for position in (start..cells.len()).chain(0..start) {
            let state = cells[position].state();
            // The ring must be ours after the state has been read, or the state may be another's.
            if state.has(FROZEN) || !self.is_open_as(key) {
                return Err(Refusal::Gate(Gate::Closed));
            }
            let (held, read) = (state.held_by(seat.access.seat, flag), read(&cells[position]));
            if state.flags() == 0 && cells[position].swap(state, held) {
                hint.store(position as u64 + 1, Ordering::Relaxed);
                cells.get(position + AHEAD as usize).inspect(|soon| soon.fetch(len));
                return Ok((range.start + position, held, read));
            }
        }
        Err(Refusal::NoCell { shelf, is_complete: stock & 1 != 0 })
    }

    /// Puts an item whose payload is bytes.
    ///
    /// # Panics
    /// If it is heavier than a cell holds.
    #[inline(always)]
    pub fn put(&self, seat: &mut Seat, item: &Item<'_>) -> Result<(), Refusal> {
        let (vacancy, len) = (self.vacancy(seat)?, item.payload.inline_len());
        let (cell, state, ()) = self.acquire(seat, 0, FULL, len, |_| ())?;
        self.cells[cell].write(item);
        self.publish(seat, cell, vacancy).map_err(|refusal| self.retract(cell, state, 0, refusal))
    }

    /// The first half of a [`put`](Self::put), for simulations of a producer that stalls. The second
    /// is [`finish_put`](Self::finish_put).
    pub fn begin_put(&self, seat: &mut Seat) -> Result<Stub, Refusal> {
        self.vacancy(seat)?;
        let (cell, state, ()) = self.acquire(seat, 0, FULL, 0, |_| ())?;
        Ok(Stub::new(seat.access.key(), cell, state, FULL))
    }

    /// See [`begin_put`](Self::begin_put).
    pub fn finish_put(&self, seat: &mut Seat, stub: Stub, item: &Item<'_>) -> Result<(), Refusal> {
        let cell = stub.cell();
        let state = self.cells[cell].state();
        self.cells[cell].write(item);
        let published = self.vacancy(seat).and_then(|vacancy| self.publish(seat, cell, vacancy));
        published.map_err(|refusal| self.retract(cell, state, 0, refusal))
    }

    /// Borrows a block from a shelf, whose first `len` bytes are to be filled.
    #[inline]
    pub fn loan(&self, seat: &Seat, shelf: usize, len: u64) -> Result<(Block, Stub), Refusal> {
        let key = seat.access.key();
        if let gate @ (Gate::Diverted | Gate::Closed) = self.find_tail(key).1 {
            return Err(Refusal::Gate(gate));
        }
        // The block is read first, since the cell may name another once the ring has ended.
        let (cell, state, block) = self.acquire(seat, shelf, LOANED, 0, |cell| cell.block(len))?;
        Ok((block, Stub::new(key, cell, state, LOANED)))
    }

    /// Puts an item whose payload is a [`loan`](Self::loan). After a refusal it is still on loan.
    #[inline]
    pub fn send(&self, seat: &mut Seat, loan: Stub, item: &Item<'_>) -> Result<(), Refusal> {
        let (cell, vacancy) = (loan.cell(), self.vacancy(seat)?);
        // A cell that is full is not used again under its writer, even if the ring ends.
        let state =
            self.change(loan, |state| state.with(FULL)).ok_or(Refusal::Gate(Gate::Closed))?;
        self.cells[cell].write(item);
        self.publish(seat, cell, vacancy)
            .map_err(|refusal| self.retract(cell, state, LOANED, refusal))
    }

    #[inline(always)]
    fn publish(
        &self,
        seat: &mut Seat,
        cell: usize,
        mut vacancy: (u32, Entry),
    ) -> Result<(), Refusal> {
        let key = seat.access.key();
        loop {
            let (count, Entry(before)) = vacancy;
            let (entry, Entry(message)) = (self.entry(count), Entry::message(key, count, cell));
            if entry.compare_exchange(before, message, Ordering::SeqCst, Ordering::Relaxed).is_ok()
            {
                Self::hint(key, &self.producers.0.tail, count + 1);
                claim_line(std::ptr::from_ref(self.entry(count + 16)).cast());
                seat.heed(0, &self.header.0.watched_put, count + 1);
                self.filled.notify(count);
                self.freed.notify_if(|| self.vacancy(seat).is_ok());
                return Ok(());
            }
            back_off();
            vacancy = self.vacancy(seat)?;
        }
    }

    /// Gives up a cell whose message has not been published.
    #[cold]
    fn retract(&self, cell: usize, full: State, flags: u64, refusal: Refusal) -> Refusal {
        let is_retracted = self.cells[cell].swap(full.with(FULL), full.with(flags));
        if is_retracted { refusal } else { Refusal::Gate(Gate::Closed) }
    }

    /// Gets or claims the next message by way of `buffer`, and passes it to `adopt`. If there is
    /// none, says what the gate is. One that has expired by the daemon's `clock` ends the ring.
    ///
    /// It is passed and not returned, since moving it would cost as much as all the rest.
    #[inline(always)]
    pub fn take<T>(
        &self,
        seat: &mut Seat,
        is_claim: bool,
        buffer: &mut Vec<u8>,
        clock: impl Fn() -> u64,
        adopt: impl FnOnce(&mut Delivery<'_>, Stubs) -> T,
    ) -> Result<T, Gate> {
        let key = seat.access.key();
        let (count, cell, taken, contents, ttl) = loop {
            let Head { count, found } = self.find_head(key);
            let (cell, full) = match found {
                Ok(found) => found,
                Err(Gate::Closed) => return Err(Gate::Closed),
                Err(gate) => {
                    // The consumer that should have asked for more may have stopped.
                    seat.heed(1, &self.header.0.watched_take, count);
                    return Err(gate);
                }
            };
            let flags = if is_claim { CLAIMED } else { 0 }
                | if cell >= FIRST_BLOCK_CELL { VIEWED } else { 0 };
            // The copy comes first, since the cell is a producer's as soon as it is free.
            let contents = self.cells[cell].copy(cell, buffer);
            let expiry = if cell < DIRECT_SLOTS { self.cells[cell].expiry() } else { None };
            let ttl = expiry.map(|expiry| expiry.saturating_sub(clock()));
            let is_ready = full.flags() == FULL && self.is_open_as(key) && ttl != Some(0);
            let taken = full.taken(key, count, seat.access.seat, flags).filter(|_| is_ready);
            let taken = taken.ok_or(Gate::Closed)?;
            if self.cells[cell].swap(full, taken) {
                break (count, cell, taken, contents, ttl);
            }
            back_off();
        };
        if is_claim || cell < DIRECT_SLOTS {
            self.cells[cell].taken.store(seat.now, Ordering::Relaxed);
        }
        self.after_take(seat, count, buffer.len());
        seat.tasks += u32::from(!is_claim);

        let (id, stub) = (key.claim(count), |flag| Stub::new(key, cell, taken, flag));
        let (claim, claim_stub) = if is_claim { (id, Some(stub(CLAIMED))) } else { (0, None) };
        if cell < DIRECT_SLOTS {
            let mut delivery = Delivery::default();
            delivery.read_into(&mut &buffer[..]).map_err(|_| Gate::Closed)?;
            (delivery.claim, delivery.ttl) = (claim, ttl.map(Duration::from_nanos));
            let stubs = Stubs { claim: claim_stub.filter(|_| !delivery.report), view: None };
            return Ok(adopt(&mut delivery, stubs));
        }
        let Item { payload, headers, encoding, since } = contents.item(buffer);
        if Samples::is_due(count) {
            self.samples.0[0].add(since, seat.now);
        }
        let stubs = Stubs { claim: claim_stub, view: taken.has(VIEWED).then(|| stub(VIEWED)) };
        Ok(adopt(
            &mut Delivery {
                payload,
                headers,
                encoding,
                claim,
                message_id: id,
                since,
                ..Delivery::default()
            },
            stubs,
        ))
    }

    #[inline(always)]
    fn after_take(&self, seat: &mut Seat, count: u32, len: usize) {
        let key = seat.access.key();
        Self::hint(key, &self.head.0, count + 1);
        if let Spot::Message(soon) = self.spot(key, count + AHEAD) {
            self.cells[soon].fetch(len);
        }
        seat.heed(1, &self.header.0.watched_take, count + 1);
        self.freed.notify(count);
        self.filled.notify_if(|| self.find_head(key).found.is_ok());
        self.batch_freed.notify_if(|| {
            u64::from(count + 1).is_multiple_of(self.batch.0.load(Ordering::Relaxed))
        });
    }

    /// How many messages the queue has, if the ring has them all and producers leave time to count.
    pub fn count(&self, seat: &Seat) -> Option<u32> {
        let key = seat.access.key();
        (0..8).find_map(|_| {
            let (tail, gate, _) = self.find_tail(key);
            let head = self.find_head(key).count;
            // A pause leaves the tail alone unless the daemon adds something.
            let (later, later_gate, _) = self.find_tail(key);
            let is_steady = later == tail && [gate, later_gate] == [Gate::Open; 2];
            is_steady.then(|| tail.saturating_sub(head))
        })
    }

    /// Whether a message is there that cannot have expired.
    pub fn has_message(&self, seat: &Seat) -> bool {
        let key = seat.access.key();
        self.find_head(key).found.is_ok_and(|(cell, state)| {
            let may_expire = cell < DIRECT_SLOTS && self.cells[cell].expiry().is_some();
            state.flags() == FULL && !may_expire && self.is_open_as(key)
        })
    }

    /// Whether it has some of a batch of `len`, and the daemon may have more.
    pub fn may_cut_short(&self, seat: &Seat, len: u32) -> bool {
        let key = seat.access.key();
        let (head, (tail, gate, _)) = (self.find_head(key).count, self.find_tail(key));
        matches!(gate, Gate::Paused | Gate::Diverted)
            && (1..len).contains(&tail.saturating_sub(head))
    }

    /// [Settles](Self::settle) a claim, at about this time of the daemon's.
    #[inline]
    pub fn acknowledge(&self, claim: Stub, now: u64) -> bool {
        if !Samples::is_due(claim.mark().wrapping_sub(1)) {
            return self.settle(claim);
        }
        let taken = self.cells[claim.cell()].taken.load(Ordering::Relaxed);
        self.settle(claim).then(|| self.samples.0[1].add(taken, now)).is_some()
    }

    /// Acknowledges a claim, or ends a view or a loan. False if a frame must do that.
    #[inline]
    pub fn settle(&self, stub: Stub) -> bool {
        self.change(stub, |state| state.with(state.flags() & !stub.flag())).is_some()
    }

    /// Leaves a loan to the daemon, before a frame names it. It cannot be settled here after that.
    pub fn surrender(&self, stub: Stub) {
        self.change(stub, |state| state.with(state.flags() | FROZEN));
    }

    /// Changes the state of a cell that is still as its stub says, and returns the new one.
    #[inline]
    fn change(&self, stub: Stub, change: impl Fn(State) -> State) -> Option<State> {
        let (key, cell) = (stub.key(), &self.cells[stub.cell()]);
        loop {
            let state = cell.state();
            let is_ours = state.mark(key) == stub.mark() && state.has(stub.flag());
            if !is_ours || state.has(FROZEN) || !self.is_open_as(key) {
                return None;
            }
            if cell.swap(state, change(state)) {
                return Some(change(state));
            }
        }
    }

    /// Reports the work on a message that this seat has got as done. False if a frame must do that.
    #[inline]
    pub fn task_done(&self, seat: &mut Seat) -> bool {
        let key = seat.access.key();
        let next = |word| {
            let entry = Entry(word);
            let is_open = entry.fits(key) && entry.gate() == Gate::Open && self.is_open_as(key);
            is_open.then(|| Entry::end(key, entry.count().wrapping_add(1), Gate::Open).0)
        };
        let is_done = seat.tasks > 0
            && self.tasks_done.0.fetch_update(Ordering::AcqRel, Ordering::Acquire, next).is_ok();
        seat.tasks -= u32::from(is_done);
        is_done
    }
}
