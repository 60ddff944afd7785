//! Spare blocks: loans that are offered ahead, so that a steady producer never asks for one.

use std::collections::VecDeque;
use std::mem;

use brokerd_protocol::limits::{MAX_STOCKS, MAX_WINDOW};
use brokerd_protocol::{Block, Event};
use serde::{Deserialize, Serialize};

use super::allocator::size_class;
use super::blocks::HUGE_BYTES;
use super::{Body, Objects};
use crate::clients::{Env, Tickets};
use crate::ids::{BlockId, ClientId, Held};

/// About how much a client has of one size. More would only spread a stream over colder memory.
const BYTES_PER_SIZE: u64 = 2 * HUGE_BYTES;

/// One client's spare blocks of one size.
#[derive(Serialize, Deserialize)]
pub struct Spares {
    tickets: Tickets,
    blocks: VecDeque<BlockId>,
    /// How many to keep. It doubles whenever the client has to ask after all.
    depth: u64,
    /// Whether any has been taken since the last tidy.
    is_active: bool,
}

impl Objects {
    /// A client had to ask for a block of `len` bytes. From the second time, it gets spares.
    pub(super) fn note_demand(&mut self, env: &mut Env, client: ClientId, len: u64) {
        let (by_size, size) = (&mut self.holders[client].spares, size_class(len, 8));
        if let Some(spares) = by_size.get_mut(&size) {
            let most = (BYTES_PER_SIZE / size).clamp(1, MAX_WINDOW);
            (spares.depth, spares.is_active) = ((2 * spares.depth).max(2).min(most), true);
            self.poll_spares(env, client);
        } else if env.clients[client].peer.rings && by_size.len() < MAX_STOCKS {
            let (tickets, blocks) = (env.open_tickets(client), VecDeque::new());
            by_size.insert(size, Spares { tickets, blocks, depth: 0, is_active: true });
            self.with_spares.insert(client);
        }
    }

    /// Turns the spares that a client has taken into loans, and replaces them.
    pub fn poll_spares(&mut self, env: &mut Env, client: ClientId) {
        self.poll_and_refill(env, client, |size| size <= HUGE_BYTES);
    }

    pub fn poll_all_spares(&mut self, env: &mut Env) {
        self.with_spares.clone().into_iter().for_each(|client| self.poll_spares(env, client));
    }

    /// Offers a huge block that has just been freed to whoever streams that size.
    pub(super) fn pass_on_huge_block(&mut self, env: &mut Env) -> bool {
        let Some(freed) = self.freed_huge.take() else { return false };
        for client in self.with_spares.clone() {
            self.poll_and_refill(env, client, |size| size == size_class(freed, 8));
        }
        true
    }

    fn poll_and_refill(&mut self, env: &mut Env, client: ClientId, refills: impl Fn(u64) -> bool) {
        let mut sizes = 0..;
        while let Some((&size, spares)) = self.holders[client].spares.range_mut(sizes).next() {
            let taken = spares.tickets.poll(env.host);
            spares.is_active |= taken > 0;
            for _ in 0..taken {
                let id = self.spares(client, size).blocks.pop_front().expect("one for each ticket");
                self.end_spare(id, size);
                self.lend(env, client, id, size);
            }
            if refills(size) {
                self.refill(env, client, size);
            }
            sizes = size + 1..;
        }
    }

    fn spares(&mut self, client: ClientId, size: u64) -> &mut Spares {
        self.holders[client].spares.get_mut(&size).expect("the client has spares of this size")
    }

    fn refill(&mut self, env: &mut Env, client: ClientId, size: u64) {
        let (payer, spares) = (self.payer(client), self.spares(client, size));
        for _ in spares.blocks.len() as u64..spares.depth {
            let has_room = self.room_ahead(payer) >= size;
            let Some(id) = has_room.then(|| self.allocate(size, payer)).flatten() else { break };
            self.usage.ahead += size;
            self.accounts.charge(payer, size);
            let (block, spares) =
                (Block { len: size, ..self.block(id) }, self.spares(client, size));
            spares.blocks.push_back(id);
            env.host.send(client, 0, &Event::Spare { block, ticket: spares.tickets.issue(1) });
        }
        self.trim_to_budget(env);
    }

    fn end_spare(&mut self, id: BlockId, size: u64) {
        self.usage.ahead -= size;
        self.accounts.refund(self.blocks[id].payer, size);
    }

    pub fn take_back_spares(&mut self, env: &mut Env, client: ClientId) {
        self.take_back_spares_if(env, client, |_| true);
    }

    pub fn take_back_all_spares(&mut self, env: &mut Env) {
        self.with_spares.clone().into_iter().for_each(|client| self.take_back_spares(env, client));
    }

    pub(super) fn take_back_idle_spares(&mut self, env: &mut Env) {
        for client in self.with_spares.clone() {
            self.take_back_spares_if(env, client, |spares| !mem::take(&mut spares.is_active));
        }
    }

    fn take_back_spares_if(&mut self, env: &mut Env, client: ClientId, f: fn(&mut Spares) -> bool) {
        for (size, mut spares) in mem::take(&mut self.holders[client].spares) {
            if !f(&mut spares) {
                self.holders[client].spares.insert(size, spares);
                continue;
            }
            let taken = spares.tickets.take_back(env.host);
            env.close_tickets(&spares.tickets);
            for (position, id) in (0..).zip(spares.blocks) {
                self.end_spare(id, size);
                if position < taken {
                    self.lend(env, client, id, size)
                } else {
                    self.free_block(id)
                }
            }
        }
        if self.holders[client].spares.is_empty() {
            self.with_spares.remove(&client);
        }
    }

    /// A block for a direct ring to lend out again and again. The ring holds it.
    pub fn stock(&mut self, size: u64) -> Option<BlockId> {
        let id = self.allocate(size, None)?;
        (self.usage.ahead, self.stocked) = (self.usage.ahead + size, self.stocked + 1);
        self.add_hold(Held::Block(id));
        Some(id)
    }

    /// Makes such a block the payload of `len` bytes that a producer has put, and returns the body
    /// of its message.
    pub fn mark_sent(&mut self, id: BlockId, len: u64) -> Body {
        self.resize(id, len);
        let block = &mut self.blocks[id];
        block.is_sent = true;
        block.allocation.iter_mut().for_each(|it| self.allocator.shrink(it, len));
        Body::Block { id, len }
    }

    /// Ends a ring's hold on a block of its stock.
    pub fn unstock(&mut self, env: &Env, id: BlockId, size: u64) {
        (self.usage.ahead, self.stocked) = (self.usage.ahead - size, self.stocked - 1);
        self.drop_hold(Held::Block(id));
        self.note_idle(env.now(), id);
    }

    /// Each spare block, and its size.
    pub(super) fn spare_blocks(&self) -> impl Iterator<Item = (BlockId, u64)> {
        let all = self.with_spares.iter().flat_map(|&client| &self.holders[client].spares);
        all.flat_map(|(&size, spares)| spares.blocks.iter().map(move |&id| (id, size)))
    }
}
