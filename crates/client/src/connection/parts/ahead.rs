//! What the daemon hands a producer ahead of its asking: credit for puts, and spare blocks.

use std::collections::{BTreeMap, VecDeque};

use brokerd_protocol::limits::MAX_LIGHT_BYTES;
use brokerd_protocol::{Block, Handle, Post, Ticket};

use crate::connection::transport::Transport;

/// By queue: the ticket after the last, and the largest payload that a ticket is good for.
#[derive(Default)]
pub struct Credits(BTreeMap<Handle, (Ticket, u64)>);

impl Credits {
    pub fn receive(&mut self, queue: Handle, end: Ticket, size: u64) {
        self.0.insert(queue, (end, size));
    }

    pub fn forget(&mut self, queue: Handle) {
        self.0.remove(&queue);
    }

    /// The ticket with which a put would need no answer. It is not taken yet.
    #[inline]
    pub fn ticket_for(
        &self,
        queue: Handle,
        post: &Post<'_>,
        transport: &Transport,
    ) -> Option<Ticket> {
        let &(end, size) = self.0.get(&queue)?;
        let count = transport.word(end)?.count();
        // A contained handle may turn out to be stale, which only an answer could tell.
        let covered =
            post.size() <= size && post.weight() <= MAX_LIGHT_BYTES && post.refs.is_empty();
        (covered && count < end.count()).then(|| Ticket::new(end.index(), count))
    }
}

/// Blocks loaned ahead, by size.
#[derive(Default)]
pub struct Spares(BTreeMap<u64, VecDeque<(Block, Ticket)>>);

impl Spares {
    #[inline]
    pub fn receive(&mut self, block: Block, ticket: Ticket) {
        self.0.entry(block.len).or_default().push_back((block, ticket));
    }

    /// Takes one that is of about the right size.
    #[inline]
    pub fn take(&mut self, len: u64, transport: &Transport) -> Option<Block> {
        for (_, blocks) in self.0.range_mut(len..=len.saturating_add(len / 4 + 64)) {
            while let Some((block, ticket)) = blocks.pop_front() {
                if transport.take_tickets(ticket, 1) {
                    return Some(Block { len, ..block });
                }
            }
        }
        None
    }
}
