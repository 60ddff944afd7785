//! Puts and gets that go through the daemon, with what it has handed out for them.

use brokerd_protocol::{Block, Handle, Post, Request, Ticket};

use super::state::Session;
use crate::Result;
use crate::connection::parcel::Parcel;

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
        if on_credit
            .is_some_and(|ticket| self.has_rings() && self.transport.take_tickets(ticket, 1))
        {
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

    /// Takes up to `wanted` messages of a lane, all at once.
    #[inline]
    pub fn take(&mut self, lane: u64, wanted: usize, sink: &mut impl FnMut(Parcel)) -> bool {
        self.mailbox.lanes.take(lane, wanted, &mut self.transport, sink)
    }

    /// Forgets a queue whose handle is being dropped.
    pub fn forget(&mut self, queue: Handle) {
        self.mailbox.credits.forget(queue);
        self.mailbox.direct_rings.forget(queue);
    }
}
