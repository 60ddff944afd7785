//! A block's way to the disk and back.
//!
//! It keeps its handle, and may come back at another place in the arena. So it spills only while no
//! client holds it and nobody has been told its place. Its copy stays until the block is freed or put
//! anew, so it can leave memory again at no cost. The payload of a durable message needs no copy,
//! since the durable log has it.

use std::mem;
use std::num::NonZeroU64;
use std::time::Duration;

use brokerd_protocol::{Extent, error};
use brokerd_units::format_size;
use serde::{Deserialize, Serialize};

use super::{Job, OnDisk, SPILL_ADDRESS, Source, Spill, Spilled};
use crate::Result;
use crate::clients::Env;
use crate::ids::{BlockId, ClientId};
use crate::objects::{Allocation, BlockEntry, Body, Message, Objects, Payer};
use crate::time::Time;

/// After this long, a reader whose own views leave no room for a recall is told so.
const DEADLOCK_AFTER: Duration = Duration::from_secs(3);

const MAX_BYTES_AHEAD: u64 = 64 << 20;

/// What keeps a block in memory beside its clients, and what it has on the disk.
#[derive(Default, Serialize, Deserialize)]
pub struct Residency {
    /// How many offers and changes for the disk name its place.
    pins: u32,
    /// A call has carried it, and calls do not recall.
    is_fixed: bool,
    is_awaited: bool,
    is_listed: bool,
    on_disk: Option<Box<OnDisk>>,
    /// The key of an unfinished durable message that holds it. It is pinned until that is synced.
    pub logged: Option<NonZeroU64>,
}

impl Residency {
    pub fn copy(&self) -> Option<Spilled> {
        self.on_disk.as_ref()?.copy
    }

    fn source(&self, len: u64) -> Option<Source> {
        self.copy().map(Source::File).or(self.logged.map(|key| Source::Log { key: key.get(), len }))
    }

    fn has_copy(&self) -> bool {
        self.copy().is_some() || self.logged.is_some()
    }

    pub(super) fn job(&self) -> Option<u64> {
        self.on_disk.as_ref()?.job
    }

    #[cfg(any(test, feature = "simulation"))]
    pub fn pins(&self) -> u32 {
        self.pins
    }
}

/// Who needs a payload now.
#[derive(Clone, Copy)]
pub struct Reader {
    pub client: ClientId,
    /// Its time is up, so it waits for the disk but not for other clients.
    pub is_overdue: bool,
}

impl BlockEntry {
    #[inline]
    pub(super) fn can_spill(&self) -> bool {
        let Residency { pins, is_fixed, is_awaited, .. } = self.residency;
        (self.allocation.is_some() && self.len > 0 && self.holds.clients == 0)
            && (self.is_sent && !self.is_public)
            && (pins == 0 && !is_fixed && !is_awaited && self.residency.job().is_none())
    }
}

impl Spill {
    fn begin_absence(&mut self, block: &BlockEntry) {
        (self.absent, self.longest_absent) =
            (self.absent + block.len, self.longest_absent.max(block.len));
    }

    fn end_absence(&mut self, block: &BlockEntry) {
        self.absent -= block.len;
        self.longest_absent = if self.absent == 0 { 0 } else { self.longest_absent };
    }
}

impl Objects {
    /// Whether a message's payload is in memory.
    #[inline]
    pub fn is_resident(&self, message: &Message) -> bool {
        message.block().is_none_or(|id| self.blocks[id].allocation.is_some())
    }

    /// Whether a payload that is not in memory is being recalled.
    pub fn is_on_its_way(&self, message: &Message) -> bool {
        message.block().is_some_and(|id| self.blocks[id].residency.job().is_some())
    }

    /// Where a message's payload can be read for as long as it is pinned, unless it is inline or
    /// only in the durable log.
    pub fn address_of(&self, message: &Message) -> Option<Extent> {
        let Body::Block { id, len } = message.body else { return None };
        let BlockEntry { allocation, residency, .. } = &self.blocks[id];
        let on_disk = || Some(SPILL_ADDRESS + residency.copy()?.extent.start);
        Some(Extent { start: allocation.map(|it| it.extent.start).or_else(on_disk)?, len })
    }

    /// Keeps a block where it is, until it is [unpinned](Self::unpin_block).
    #[inline]
    pub fn pin_block(&mut self, id: Option<BlockId>) {
        id.into_iter().for_each(|id| self.blocks[id].residency.pins += 1);
    }

    #[inline]
    pub fn unpin_block(&mut self, now: Time, id: Option<BlockId>) {
        if let Some(id) = id {
            self.blocks[id].residency.pins -= 1;
            self.note_idle(now, id);
        }
    }

    /// A message's block never spills from now on.
    pub fn keep_resident(&mut self, message: &Message) {
        message.block().into_iter().for_each(|id| self.blocks[id].residency.is_fixed = true);
    }

    /// The durable log has a message's payload from its next sync on.
    pub fn note_logged(&mut self, message: &Message) {
        if let Some(id) = message.block().filter(|&id| self.blocks[id].len == message.size()) {
            self.blocks[id].residency.logged = message.key();
        }
    }

    /// The durable log is about to lose the messages with some keys, of which one holds this block.
    pub fn note_unlogged(&mut self, id: BlockId, is_lost: impl FnOnce(u64) -> bool) {
        let block = &mut self.blocks[id];
        // A copy of its queue still needs it. That reader must be told that it cannot be read.
        let is_needed =
            block.holds.all > 1 && block.allocation.is_none() && block.residency.copy().is_none();
        block.residency.logged.take_if(|key| !is_needed && is_lost(key.get()));
    }

    /// A message has joined a backlog of so many bytes.
    #[inline]
    pub fn note_queued(&mut self, message: &Message, backlog: u64) {
        if let Some(id) =
            message.block().filter(|_| backlog > self.budget / 2 && self.spill_size() > 0)
        {
            self.spill.victims.add_far(id);
        }
    }

    /// The last client has released a block, which may be gone.
    #[inline]
    pub(in crate::objects) fn note_unviewed(&mut self, now: Time, id: BlockId) {
        if let Some(block) = self.blocks.get_mut(id) {
            block.residency.is_awaited = false;
            self.note_idle(now, id);
        }
    }

    /// Lists a block among the victims, if it could spill now.
    #[inline]
    pub(in crate::objects) fn note_idle(&mut self, now: Time, id: BlockId) {
        let Some(block) = self.blocks.get_mut(id).filter(|it| it.can_spill()) else { return };
        let has_copy = block.residency.has_copy();
        if (has_copy || self.spill.file.size > 0)
            && !mem::replace(&mut block.residency.is_listed, true)
        {
            self.spill.victims.add(id, now, has_copy);
            self.spill.victims.prune(self.blocks.len(), |id| self.blocks.get(id).is_some());
        }
    }

    /// Whether views of so many bytes would leave no room for a recall of the largest spilled block.
    #[inline]
    pub(in crate::objects) fn hinders_recall(&self, viewed: u64) -> bool {
        self.spill.absent > 0 && viewed + self.spill.longest_absent > self.budget / 8 * 7
    }

    /// Lets the blocks spill again that have been kept for readers who have not come.
    pub(in crate::objects) fn stop_awaiting(&mut self, now: Time) {
        mem::take(&mut self.spill.victims.awaited)
            .into_iter()
            .for_each(|id| self.note_unviewed(now, id));
    }

    /// A block is put anew, and its consumer may have written to it. One that is pinned has had other
    /// holders since it was last put, and so no writer.
    #[inline]
    pub(in crate::objects) fn drop_stale_copy(&mut self, id: BlockId) {
        let residency = &mut self.blocks[id].residency;
        if let Some(copy) =
            residency.on_disk.take_if(|_| residency.pins == 0).and_then(|it| it.copy)
        {
            self.spill.file.free(copy.extent);
        }
    }

    #[inline]
    pub(in crate::objects) fn forget_spilled(&mut self, block: &BlockEntry) {
        block.residency.copy().into_iter().for_each(|copy| self.spill.file.free(copy.extent));
        if block.allocation.is_none() {
            self.spill.end_absence(block);
        }
    }

    /// Tells a new block of what the disks have of it already.
    pub(in crate::objects) fn adopt_copies(
        &mut self,
        id: BlockId,
        copy: Option<Spilled>,
        logged: Option<NonZeroU64>,
    ) {
        let block = &mut self.blocks[id];
        block.residency.on_disk = copy.map(|_| Box::new(OnDisk { copy, ..OnDisk::default() }));
        block.residency.logged = logged;
        copy.into_iter().for_each(|copy| self.spill.file.adopt(copy.extent));
        if block.allocation.is_none() {
            self.spill.begin_absence(block);
        }
    }

    /// The body of a message whose payload is only on a disk.
    pub fn add_absent(&mut self, from: Source, payer: Option<Payer>) -> Body {
        let (len, copy, logged) = match from {
            Source::File(copy) => (copy.extent.len, Some(copy), None),
            Source::Log { key, len } => (len, None, NonZeroU64::new(key)),
        };
        let id = self.add_block(None, payer);
        self.resize(id, len);
        (self.blocks[id].holds.all, self.blocks[id].is_sent) = (1, true);
        self.adopt_copies(id, copy, logged);
        Body::Block { id, len }
    }

    /// Spills so that `cost` more bytes will fit, and some more ahead of need. Says whether memory is
    /// on its way to being freed.
    #[inline]
    pub fn make_room(&mut self, env: &mut Env, cost: u64) -> bool {
        // A small block may need a whole new slab.
        let most = cost + self.allocator.slab_bytes();
        let needed = self.limit_of_backlogs_for(env.now(), cost).saturating_sub(most);
        let level = needed.min(self.backlog_limit() - self.budget / 8);
        let mut has_room = true;
        while let staying = self.used().saturating_sub(self.spill.leaving)
            && staying > level
            && let Some(id) = self.spill.victims.pop(
                env.now(),
                cost > 0 && staying > needed,
                has_room && self.can_spill(env.now(), 1),
            )
        {
            has_room &= self.spill_block(env, id);
        }
        self.is_spilling()
    }

    /// False if the disk has no room for it.
    pub(super) fn spill_block(&mut self, env: &mut Env, id: BlockId) -> bool {
        let Some(block) = self.blocks.get_mut(id) else { return true };
        block.residency.is_listed = false;
        let Some(allocation) = block.allocation.filter(|_| block.can_spill()) else { return true };
        let from = Extent { len: block.len, ..allocation.extent };
        // Another holder could outlive the durable message.
        block.residency.logged.take_if(|_| block.holds.all > 1);
        if block.residency.has_copy() {
            block.allocation = None;
            self.allocator.free(allocation);
            self.spill.begin_absence(block);
            self.recheck_waitlist();
        } else if self.can_spill(env.now(), from.len) {
            let to = self.spill.file.allocate(from.len);
            let job = Some(self.begin(env.host, Job::SpillBlock { id, from, to }));
            self.blocks[id].residency.on_disk = Some(Box::new(OnDisk { job, ..OnDisk::default() }));
        } else {
            self.note_idle(env.now(), id);
            return false;
        }
        true
    }

    pub(super) fn finish_spilling_block(
        &mut self,
        env: &mut Env,
        id: BlockId,
        job: u64,
        copy: Option<Spilled>,
    ) {
        let Some(block) = self.blocks.get_mut(id).filter(|it| it.residency.job() == Some(job))
        else {
            return copy.into_iter().for_each(|copy| self.spill.file.free(copy.extent));
        };
        block.residency.on_disk = copy.map(|_| Box::new(OnDisk { copy, ..OnDisk::default() }));
        match copy {
            Some(_) => _ = self.spill_block(env, id),
            None => self.note_idle(env.now(), id),
        }
    }

    /// Sends for blocks that are needed together, and keeps them in memory for a while.
    /// [News](Self::take_recall_news) follows.
    pub fn recall(&mut self, env: &mut Env, blocks: &[BlockId], by: Reader) -> Result<()> {
        let (mut cost, mut whole) = (0, 0);
        for &id in blocks {
            let BlockEntry { allocation, len, residency, .. } = &mut self.blocks[id];
            residency.on_disk.as_mut().map_or(Ok(()), |it| it.take_failure())?;
            let capacity = self.allocator.capacity_for(*len);
            cost += if allocation.is_none() && residency.job().is_none() { capacity } else { 0 };
            whole += capacity;
        }
        // All or none, or two readers could each keep the other from the rest of its batch.
        if (cost == 0 || self.fits(cost))
            && blocks.iter().all(|&id| self.begin_recall(env, id, self.budget))
        {
            blocks.iter().for_each(|&id| self.await_block(id));
            return Ok(());
        }
        self.spill.shortfall = self.spill.shortfall.max(cost);
        let is_relieved = self.make_room(env, cost) || self.spill.has_news;
        let ongoing =
            self.spill.shortage.filter(|&(_, last)| env.now() - last < DEADLOCK_AFTER / 3);
        let since = ongoing.map_or(env.now(), |(since, _)| since);
        self.spill.shortage = Some((since, env.now()));
        let waited = env.now() - since;
        self.plan_review(env);
        let own = || self.blocks_held_by(by.client).map(|(len, _)| len).sum::<u64>();
        let is_hopeless = waited >= DEADLOCK_AFTER && own() + whole > self.budget / 8 * 7;
        if is_relieved || !(is_hopeless || (by.is_overdue && !waited.is_zero())) {
            return Ok(());
        }
        let [cost, own, viewed, budget] =
            [cost, own(), self.usage.with_clients, self.budget].map(format_size);
        Err(error!(
            ArenaFull,
            "{cost} must come back from the disk, and the arena has no room for that: clients are viewing \
             {viewed} of {budget}, and this one {own}; drop some views, or raise the arena size"
        ))
    }

    /// Sends for the first of some blocks that will be needed soon, as far as memory can be spared.
    /// Says whether any of those is not in memory yet.
    pub fn recall_ahead(&mut self, env: &mut Env, blocks: impl Iterator<Item = BlockId>) -> bool {
        let (mut room, mut is_absent) = (MAX_BYTES_AHEAD.min(self.budget / 8), false);
        for id in blocks {
            let BlockEntry { allocation, len, ref residency, .. } = self.blocks[id];
            let has_failed = residency.on_disk.as_ref().is_some_and(|it| it.failure.is_some());
            let may_begin = !has_failed && !self.is_short() && !self.recall_lacks_memory();
            is_absent |= allocation.is_none();
            let is_coming = allocation.is_some()
                || (may_begin && self.begin_recall(env, id, self.budget / 8 * 7));
            let Some(left) = room.checked_sub(len).filter(|_| is_coming) else { break };
            room = left;
        }
        is_absent
    }

    fn await_block(&mut self, id: BlockId) {
        if !mem::replace(&mut self.blocks[id].residency.is_awaited, true) {
            self.spill.victims.awaited.push(id);
        }
    }

    /// False if it would take the memory in use beyond `limit`.
    fn begin_recall(&mut self, env: &mut Env, id: BlockId, limit: u64) -> bool {
        let BlockEntry { allocation, len, ref residency, .. } = self.blocks[id];
        let (None, Some(from), None) = (allocation, residency.source(len), residency.job()) else {
            return true;
        };
        let fits = self.used() + self.allocator.capacity_for(len) <= limit;
        let Some(to) = fits.then(|| self.allocator.allocate(len)).flatten() else { return false };
        // A small block may have needed a whole new slab.
        if self.used() > limit {
            self.allocator.free(to);
            self.trim_to_budget(env);
            return false;
        }
        self.trim_to_budget(env);
        let job = self.begin(env.host, Job::RecallBlock { id, from, to });
        self.blocks[id].residency.on_disk.get_or_insert_default().job = Some(job);
        self.spill.shortage = None;
        true
    }

    pub(super) fn finish_recalling_block(
        &mut self,
        env: &mut Env,
        id: BlockId,
        place: Allocation,
        failure: Option<String>,
    ) {
        let Some(block) = self.blocks.get_mut(id) else { return self.allocator.free(place) };
        let on_disk = block.residency.on_disk.get_or_insert_default();
        (on_disk.job, on_disk.failure) = (None, failure);
        if let Some(cause) = &on_disk.failure {
            env.host.warn(&format!("cannot read back what was spilled: {cause}"));
            return self.allocator.free(place);
        }
        block.allocation = Some(place);
        self.spill.end_absence(block);
        self.await_block(id);
    }
}
