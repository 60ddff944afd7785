//! Blocks: ranges of the arena with handles. One begins as a client's loan.

use brokerd_protocol::limits::MAX_CHUNK_BYTES;
use brokerd_protocol::{Block, Event, Extent, Handle, error};
use brokerd_units::format_size;

use super::holds::{QUEUE_COST, not_held};
use super::{Allocation, BlockEntry, Body, MESSAGE_COST, Objects, Payer};
use crate::Result;
use crate::clients::Env;
use crate::ids::{BlockId, Caller, ClientId, Held};

/// What a block's bookkeeping counts against the budget.
pub const BLOCK_COST: u64 = 128;

/// A block over this size is made spare only just after one was freed, which may be in the cache.
pub(super) const HUGE_BYTES: u64 = 2 << 20;

impl Objects {
    /// What blocks of these sizes count against the budget, unless they can never fit.
    pub fn cost_of_blocks(&self, sizes: &[u64]) -> Result<u64> {
        let budget = self.budget;
        let cost_of = |&size: &u64| self.allocator.capacity_for(size.min(budget)) + BLOCK_COST;
        let cost = sizes.iter().map(cost_of).fold(0, u64::saturating_add);
        if cost > budget.saturating_sub(self.queue_holds.len() as u64 * QUEUE_COST + MESSAGE_COST) {
            let size = sizes.iter().copied().fold(0, u64::saturating_add);
            let [short_size, short_budget] = [size, budget].map(format_size);
            return Err(error!(
                TooLarge,
                "a payload of {size} bytes ({short_size}) and its bookkeeping do not fit in the \
                 arena's budget of {budget} bytes ({short_budget}); split it, or raise the \
                 daemon's arena size"
            ));
        }
        Ok(cost)
    }

    /// Allocates a block that nobody holds yet, and that has no live bytes until it is resized.
    pub(super) fn allocate(&mut self, capacity: u64, payer: Option<Payer>) -> Option<BlockId> {
        let allocation = self.allocator.allocate(capacity)?;
        Some(self.add_block(Some(allocation), payer))
    }

    pub(super) fn add_block(
        &mut self,
        allocation: Option<Allocation>,
        payer: Option<Payer>,
    ) -> BlockId {
        self.charge(payer, BLOCK_COST);
        let (residency, holds, writer, is_sent, is_public) = Default::default();
        self.blocks.insert(BlockEntry {
            allocation,
            residency,
            len: 0,
            holds,
            payer,
            writer,
            is_sent,
            is_public,
        })
    }

    pub fn largest_block(&self) -> u64 {
        self.blocks.values().map(|it| it.len).max().unwrap_or(0)
    }

    /// Frees a block that nobody holds.
    pub fn free_block(&mut self, id: BlockId) {
        let Some(block) = self.blocks.remove(id) else { return };
        block.allocation.into_iter().for_each(|it| self.allocator.free(it));
        self.forget_spilled(&block);
        self.usage.live -= block.len;
        self.accounts.refund(block.payer, block.len);
        self.refund(block.payer, BLOCK_COST);
        if block.is_sent && block.len > HUGE_BYTES {
            self.freed_huge = Some(block.len);
        }
    }

    pub(super) fn resize(&mut self, id: BlockId, len: u64) {
        let block = &mut self.blocks[id];
        self.usage.live = self.usage.live - block.len + len;
        self.usage.remove_views(block.holds, block.len);
        self.usage.add_views(block.holds, len);
        self.accounts.refund(block.payer, std::mem::replace(&mut block.len, len));
        self.accounts.charge(block.payer, len);
        // A block that is only a little too large is worth more whole, for the next of its size.
        // One that a forked child has pinned is still mapped there at its full length.
        if let Some(allocation) = &mut block.allocation
            && (len < allocation.extent.len / 2 && block.holds.all <= 1)
        {
            self.allocator.shrink(allocation, len);
            self.recheck_waitlist();
        }
    }

    /// Makes a new block a client's loan of `len` bytes.
    pub fn lend(&mut self, env: &Env, client: ClientId, id: BlockId, len: u64) {
        self.resize(id, len);
        self.blocks[id].writer = Some(client);
        self.give(env, client, Held::Block(id));
    }

    /// Answers a request for a loan with new blocks.
    pub fn grant_loan(&mut self, env: &mut Env, caller: Caller, ids: &[BlockId], sizes: &[u64]) {
        ids.iter().zip(sizes).for_each(|(&id, &size)| self.lend(env, caller.client, id, size));
        let blocks = ids.iter().map(|&id| self.block(id)).collect();
        env.reply(caller, &Event::Blocks { blocks });
        if let [size] = *sizes {
            self.note_demand(env, caller.client, size);
        }
    }

    /// Writes a payload into a new block, and returns the body of the message that holds it.
    pub fn fill(&mut self, env: &mut Env, id: BlockId, bytes: &[u8]) -> Body {
        self.resize(id, bytes.len() as u64);
        self.add_hold(Held::Block(id));
        env.host.write_arena(self.block(id).offset, bytes);
        self.blocks[id].is_sent = true;
        self.note_idle(env.now(), id);
        Body::Block { id, len: bytes.len() as u64 }
    }

    /// For a cold start, where nobody is held up by waiting for the disk.
    pub fn make_room_now(&mut self, env: &mut Env) {
        while self.make_room(env, 0) && self.used() > self.backlog_limit() {
            let transferred = env.host.await_transfer();
            self.transferred(env, transferred);
        }
    }

    /// How the protocol names a block, which must be in memory.
    #[inline]
    pub fn block(&self, id: BlockId) -> Block {
        let BlockEntry { len, allocation, .. } = self.blocks[id];
        let offset = allocation.expect("the block is in memory").extent.start;
        Block { handle: Held::Block(id).handle(), len, offset }
    }

    /// How many blocks there are, beside the spare ones.
    pub fn count_blocks(&self) -> usize {
        self.blocks.len() - self.spare_blocks().count() - self.stocked
    }

    /// Whether a block, which may be gone, is a loan that has yet to be put or sealed.
    pub fn is_unsent(&self, id: BlockId) -> bool {
        self.blocks.get(id).is_some_and(|block| !block.is_sent)
    }

    /// The block with this handle, if `client` has borrowed it and keeps that hold.
    #[inline]
    pub fn borrowed_by(&self, client: ClientId, handle: Handle) -> Option<BlockId> {
        let Some(Held::Block(id)) = Held::from_handle(handle) else { return None };
        (self.blocks.get(id)?.writer == Some(client)).then_some(id)
    }

    #[inline]
    pub fn block_held_by(&self, client: ClientId, handle: Handle) -> Option<BlockId> {
        // A writer is a holder, and is quicker to find.
        self.borrowed_by(client, handle).or_else(|| match Held::from_handle(handle)? {
            held @ Held::Block(id) if self.is_held_by(client, held) => Some(id),
            _ => None,
        })
    }

    fn find_loan(&self, client: ClientId, handle: Handle) -> Result<BlockId> {
        self.block_held_by(client, handle).ok_or_else(|| not_held(handle))?;
        self.borrowed_by(client, handle).filter(|&id| self.is_unsent(id)).ok_or_else(|| {
            error!(Invalid, "object {handle} is not on loan to this client; borrow a new one")
        })
    }

    /// The part of a block that a request names.
    pub(super) fn extent_of(&self, id: BlockId, offset: u64, len: u64) -> Result<Extent> {
        let Block { handle, len: whole, offset: start } = self.block(id);
        if offset.checked_add(len).is_none_or(|end| end > whole) {
            let what = format!("the {whole} of object {handle}");
            return Err(error!(Invalid, "{len} bytes from {offset} do not fit in {what}"));
        }
        Ok(Extent { start: start + offset, len })
    }

    pub fn seal(&mut self, client: ClientId, handle: Handle, len: u64) -> Result<()> {
        let id = self.find_loan(client, handle)?;
        self.extent_of(id, 0, len)?;
        self.resize(id, len);
        let block = &mut self.blocks[id];
        (block.writer, block.is_sent, block.is_public) = (None, true, true);
        Ok(())
    }

    /// Where a `Write` goes.
    pub fn writable(&self, client: ClientId, handle: Handle, at: u64, len: u64) -> Result<Extent> {
        self.extent_of(self.find_loan(client, handle)?, at, check_chunk(len)?)
    }

    /// Where a `Read` comes from.
    pub fn readable(&self, client: ClientId, handle: Handle, at: u64, len: u64) -> Result<Extent> {
        let id = self.block_held_by(client, handle).ok_or_else(|| not_held(handle))?;
        self.extent_of(id, at, check_chunk(len)?)
    }
}

fn check_chunk(len: u64) -> Result<u64> {
    Some(len).filter(|&len| len <= MAX_CHUNK_BYTES as u64).ok_or_else(|| {
        let limit = MAX_CHUNK_BYTES;
        error!(Limit, "{len} bytes are over the limit of {limit} for one frame; use several")
    })
}
