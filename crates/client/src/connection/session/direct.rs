//! Single tries at a queue's direct ring.

use brokerd_protocol::shared::direct::{DirectRing, Gate, Item, Refusal, Seat, Stub, Stubs};
use brokerd_protocol::shared::now;
use brokerd_protocol::{Block, Delivery, DirectAccess, Get, Handle, Payload, Request};

use super::state::Session;
use crate::arena::Arena;
use crate::connection::parcel::Parcel;

/// Why a get has taken nothing at a direct ring.
#[derive(Clone, Copy)]
pub(crate) enum Miss {
    /// The queue has none that this client could use for it.
    NoRing,
    Empty(Gate),
    /// The daemon may have more of the batch than the ring has.
    Short,
}

const NO_RING: Refusal = Refusal::Gate(Gate::Closed);

impl Session {
    pub fn direct_access(&mut self, queue: Handle) -> Option<DirectAccess> {
        self.mailbox.direct_rings.seat(queue).map(|seat| seat.access)
    }

    /// Has the daemon close the queue's ring, unless it has.
    #[cold]
    pub fn leave_direct_ring(&mut self, queue: Handle) {
        self.mailbox.direct_rings.leave(queue, &mut self.transport);
    }

    #[cold]
    fn report_move(&mut self, place: u32) {
        // What has been done stays done, even if the daemon has gone.
        let _ = self.transport.send_timeless(&Request::Moved { place });
    }

    #[inline(always)]
    fn produce<T>(
        &mut self,
        arena: &Arena,
        queue: Handle,
        step: impl FnOnce(&DirectRing, &mut Seat) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let seat = self.mailbox.direct_rings.seat(queue).ok_or(NO_RING)?;
        let (outcome, place) =
            (step(arena.direct_ring(seat.access.key()), seat), seat.access.place);
        if seat.take_report() {
            self.report_move(place);
        }
        if matches!(outcome, Err(NO_RING)) {
            self.leave_direct_ring(queue);
        }
        outcome
    }

    /// Whether a put would overtake one that this client has sent to the daemon.
    #[inline]
    pub fn has_unanswered_puts(&self) -> bool {
        self.mailbox.replies.has_unanswered_puts()
    }

    /// Puts bytes, or else the ring's own block that is on `loan`.
    #[inline(always)]
    pub fn put_at_ring(
        &mut self,
        arena: &Arena,
        queue: Handle,
        item: Item<'_>,
        loan: Option<Stub>,
    ) -> Result<(), Refusal> {
        self.direct_ring_spin.note_put();
        let item = Item { since: self.transport.daemon_time(self.rough_time), ..item };
        self.produce(
            arena,
            queue,
            #[inline(always)]
            |ring, seat| match loan {
                None => ring.put(seat, &item),
                Some(loan) if loan.key() == seat.access.key() => ring.send(seat, loan, &item),
                // It is from an earlier ring, and is an ordinary loan by now.
                Some(_) => Err(Refusal::Gate(Gate::Diverted)),
            },
        )
    }

    /// Borrows a block of the ring. If it `needs_room`, only while the queue has that.
    #[inline]
    pub fn loan_at_ring(
        &mut self,
        arena: &Arena,
        queue: Handle,
        shelf: usize,
        len: usize,
        needs_room: bool,
    ) -> Result<(Block, Stub), Refusal> {
        self.produce(arena, queue, |ring, seat| {
            if needs_room {
                ring.check_room(seat)?;
            }
            let loan = ring.loan(seat, shelf, len as u64)?;
            // Any member can have made the block up.
            arena.contains(&loan.0).then_some(loan).ok_or(NO_RING)
        })
    }

    /// Says that the ring lacks cells on a shelf, or else room.
    pub fn report_crowding(&mut self, queue: Handle, shelf: Option<usize>) {
        if let Some(DirectAccess { place, .. }) = self.direct_access(queue) {
            self.transport
                .tell(&Request::Crowded { place, shelf: shelf.map(|shelf| shelf as u32) });
        }
    }

    /// Takes the next message for a get, of which only the queue and the terms count.
    #[inline(always)]
    pub fn take_at_ring(
        &mut self,
        arena: &Arena,
        get: &Get,
        adopt: impl FnOnce(&mut Delivery<'_>, Stubs),
    ) -> Result<(), Miss> {
        let suits = |it: &&mut Seat| {
            Some(it.access.cursor) == get.cursor
                && (!get.claim || it.access.deadline == get.deadline)
        };
        let seat = self.mailbox.direct_rings.seat(get.queue).filter(suits).ok_or(Miss::NoRing)?;
        let key = seat.access.key();
        seat.now = self.transport.daemon_time(self.rough_time);
        let taken = arena.direct_ring(key).take(
            seat,
            get.claim,
            &mut self.scratch,
            || self.transport.daemon_time(now()),
            #[inline(always)]
            |delivery: &mut Delivery<'_>, stubs: Stubs| {
                // Any member can have made the block up.
                if matches!(&delivery.payload, Payload::Block(block) if !arena.contains(block)) {
                    return false;
                }
                adopt(delivery, stubs);
                true
            },
        );
        if seat.take_report() {
            self.report_move(key.place);
        }
        match taken {
            Ok(true) => {
                self.direct_ring_spin.note_take();
                Ok(())
            }
            Ok(false) | Err(Gate::Closed) => {
                self.leave_direct_ring(get.queue);
                Err(Miss::NoRing)
            }
            Err(gate) => Err(Miss::Empty(gate)),
        }
    }

    /// Takes as many messages as a get asks for, or all that the queue has. After the daemon has
    /// `referred` it here, that is all that the ring has.
    pub fn take_batch_at_ring(
        &mut self,
        arena: &Arena,
        get: &Get,
        is_referred: bool,
        sink: &mut dyn FnMut(Parcel),
    ) -> Result<(), Miss> {
        let count = get.count.unwrap_or(1);
        if let Some(seat) =
            self.mailbox.direct_rings.seat(get.queue).filter(|_| count > 1 && !is_referred)
            && arena.direct_ring(seat.access.key()).may_cut_short(seat, count)
        {
            return Err(Miss::Short);
        }
        for taken in 0..count {
            let adopt = |it: &mut Delivery<'_>, stubs| sink(Parcel::lend(it, stubs, Parcel::take));
            match self.take_at_ring(arena, get, adopt) {
                Ok(()) => {}
                Err(miss) if taken == 0 => return Err(miss),
                Err(_) => break,
            }
        }
        Ok(())
    }

    /// What `look` finds at the queue's ring, if this client has a seat there.
    pub fn look_at_ring<T>(
        &mut self,
        arena: &Arena,
        queue: Handle,
        look: fn(&DirectRing, &Seat) -> T,
    ) -> Option<T> {
        let seat = self.mailbox.direct_rings.seat(queue)?;
        Some(look(arena.direct_ring(seat.access.key()), seat))
    }

    /// False if the daemon has to be told.
    #[inline]
    pub fn acknowledge_at_ring(&self, arena: &Arena, claim: Stub) -> bool {
        arena
            .direct_ring(claim.key())
            .acknowledge(claim, self.transport.daemon_time(self.rough_time))
    }

    /// False if the daemon has to be told.
    #[inline]
    pub fn task_done_at_ring(&mut self, arena: &Arena, queue: Handle) -> bool {
        let seat = self.mailbox.direct_rings.seat(queue);
        seat.is_some_and(|seat| arena.direct_ring(seat.access.key()).task_done(seat))
    }
}
