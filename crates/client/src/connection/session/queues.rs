//! Puts and gets, by the quickest way that the daemon has opened for them.

use brokerd_protocol::shared::direct::{Item, TryError};
use brokerd_protocol::{Block, DirectAccess, Encoding, Get, Handle, Post, Request, Ticket};

use super::state::Session;
use crate::Result;
use crate::arena::Arena;
use crate::connection::parcel::Parcel;
use crate::connection::parts::lanes::Mode;

/// What a look at the messages sent ahead found.
pub(crate) enum Ahead {
    Taken,
    /// The daemon has to be asked.
    Ask,
}

impl Session {
    /// Sends a put, on credit if there is any. Otherwise returns the id of the answer to wait for.
    #[inline(always)]
    pub fn put(&mut self, request: &mut Request<'_>) -> Result<Option<u64>> {
        let (id, mut on_credit) = (self.next_id(), None);
        match request {
            Request::Put { queue, post, ticket, timeout, .. } => {
                // A put on credit returns at once, so all of it must be in the ring by then.
                if self.make_room() {
                    on_credit = self.credit_for(*queue, post).or_else(|| {
                        self.pump();
                        self.credit_for(*queue, post).filter(|_| self.make_room())
                    });
                }
                *ticket = on_credit.or_else(|| timeout.and_then(|_| self.issue_permit(id, 1)));
            }
            Request::PutMany { posts, ticket, timeout: Some(_), .. } => {
                *ticket = self.issue_permit(id, posts.len() as u64);
            }
            _ => {}
        }
        // Publish first: then a put whose ticket is taken arrives even if this process stops.
        self.send(id, request).inspect_err(|_| self.mailbox.permits.settle(id))?;
        // If the rings turned out to be closed, it has gone without its ticket.
        if on_credit.is_some_and(|ticket| {
            self.has_rings() && self.transport.take_tickets(ticket, 1).is_some()
        }) {
            return Ok(None);
        }
        self.mailbox.replies.expect(id, request);
        Ok(Some(id))
    }

    #[inline]
    fn credit_for(&self, queue: Handle, post: &Post<'_>) -> Option<Ticket> {
        self.mailbox.credits.ticket_for(queue, post, &self.transport)
    }

    fn issue_permit(&mut self, id: u64, len: u64) -> Option<Ticket> {
        self.mailbox.permits.issue(self.transport.region(), id, len)
    }

    /// Takes a block that was loaned ahead, if one is of about the right size.
    #[inline]
    pub fn take_spare(&mut self, len: u64) -> Option<Block> {
        self.mailbox.spares.take(len, &self.transport).or_else(|| {
            self.pump();
            self.mailbox.spares.take(len, &self.transport)
        })
    }

    /// The next message that `queue` has sent ahead, if it is here already.
    #[inline(always)]
    pub fn take_next_ahead<T>(
        &mut self,
        arena: &Arena,
        queue: Handle,
        mode: Mode,
        adopt: impl FnOnce(&mut Parcel) -> T,
    ) -> Option<T> {
        let prefetch = |next: &Block| arena.fetch_for_reading(next);
        self.mailbox.lanes.take_next_ahead(queue, mode, &mut self.transport, adopt, prefetch)
    }

    /// Serves `get` from the messages sent ahead. `None` means that they are worth waiting for.
    #[inline]
    pub fn take_ahead(&mut self, get: &Get, sink: &mut impl FnMut(Parcel)) -> Option<Ahead> {
        let wanted = get.count.unwrap_or(1) as usize;
        let mode = Mode { claim: get.claim, cursor: get.cursor };
        let Some(lane) = self.mailbox.lanes.ahead_of(get.queue, mode) else {
            return Some(Ahead::Ask);
        };
        if self.mailbox.lanes.len(lane).is_some_and(|len| len < wanted) {
            self.pump();
        }
        match self.mailbox.lanes.len(lane) {
            Some(len) if len >= wanted && self.take(lane, wanted, sink) => Some(Ahead::Taken),
            // Only the daemon can say "empty", or that a short batch is all there is.
            // A second task asks too, or each message would wake them all.
            Some(0)
                if wanted == 1
                    && get.timeout.is_none()
                    && self.waiters.tasks.first_on(lane).is_none() =>
            {
                self.waiters.watch(lane);
                None
            }
            _ => Some(Ahead::Ask),
        }
    }

    /// Takes the messages with which the daemon answered `get`, unless it has taken them back.
    pub fn take_offered(
        &mut self,
        get: &Get,
        lane: u64,
        ahead: bool,
        sink: &mut impl FnMut(Parcel),
    ) -> bool {
        if ahead {
            let mode = Mode { claim: get.claim, cursor: get.cursor };
            self.mailbox.lanes.set_ahead(get.queue, lane, mode);
        }
        self.take(lane, get.count.unwrap_or(1) as usize, sink)
    }

    /// Takes up to `wanted` messages of a lane, all at once.
    #[inline]
    pub fn take(&mut self, lane: u64, wanted: usize, sink: &mut impl FnMut(Parcel)) -> bool {
        self.mailbox.lanes.take(lane, wanted, &mut self.transport, sink)
    }

    /// Gives back the messages that `queue` has sent ahead.
    pub fn close_lane_ahead(&mut self, queue: Handle) {
        self.mailbox.lanes.close_ahead(queue, &mut self.transport);
    }

    /// Forgets a queue whose handle is being dropped.
    pub fn forget(&mut self, queue: Handle) {
        self.mailbox.credits.forget(queue);
        self.mailbox.direct_rings.forget(queue);
        self.close_lane_ahead(queue);
    }

    #[inline]
    pub(in crate::connection) fn direct_access(&self, queue: Handle) -> Option<&DirectAccess> {
        self.mailbox.direct_rings.get(queue)
    }

    /// `Closed` also if the queue has no direct ring for so long a payload.
    #[inline(always)]
    pub fn put_in_direct_ring(
        &mut self,
        arena: &Arena,
        queue: Handle,
        bytes: &[u8],
        encoding: Encoding,
    ) -> Result<(), TryError> {
        let access = self.direct_access(queue);
        let access =
            access.filter(|access| !access.is_front && bytes.len() <= access.width as usize);
        let access = access.ok_or(TryError::Closed)?;
        let since = self.transport.daemon_time(self.rough_time);
        let item = Item { bytes, encoding: encoding.0, since };
        let outcome = arena.direct_ring(access).put(access.key(), access.seat, &item);
        if outcome == Err(TryError::Closed) {
            self.leave_direct_ring(queue);
        }
        outcome
    }

    /// For a consumer that has passed `cursor` marks. `Closed` also if the queue has no direct
    /// ring.
    #[inline(always)]
    pub fn take_from_direct_ring(
        &mut self,
        arena: &Arena,
        queue: Handle,
        cursor: u32,
    ) -> Result<Parcel, TryError> {
        let access = self.direct_access(queue).filter(|access| access.cursor == cursor);
        let access = access.ok_or(TryError::Closed)?;
        match arena.direct_ring(access).take(access.key()) {
            Ok(item) => Ok(Parcel::plain(item.bytes, Encoding(item.encoding))),
            Err(TryError::Blocked) => Err(TryError::Blocked),
            Err(TryError::Closed) => {
                self.leave_direct_ring(queue);
                Err(TryError::Closed)
            }
        }
    }

    #[cold]
    pub(in crate::connection) fn leave_direct_ring(&mut self, queue: Handle) {
        self.mailbox.direct_rings.leave(queue, &mut self.transport);
    }
}
