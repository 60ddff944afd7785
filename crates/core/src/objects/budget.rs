//! The budget of the namespace, and the quotas of its clients and users.

use std::collections::VecDeque;

use brokerd_protocol::{Extent, error};
use brokerd_units::format_size;

use super::{Limits, Message, Objects, Payer, Usage};
use crate::Result;
use crate::clients::Env;
use crate::ids::ClientId;
use crate::time::Time;

/// Up to so much bookkeeping counts once. The rest counts four times: a daemon also has it in two
/// snapshots, or in one and the copy that it recovers from, and has as much in its journal.
const CHEAP_BOOKKEEPING: u64 = 4 << 20;

impl Objects {
    pub fn budget(&self) -> u64 {
        self.budget
    }

    /// What is in use beyond a smaller one spills, or else keeps puts waiting until it is freed.
    pub fn set_budget(&mut self, env: &mut Env, budget: u64) {
        self.budget = budget;
        self.allocator.set_budget(budget);
        self.trim_to_budget(env);
        self.recheck_waitlist();
    }

    pub fn usage(&self) -> Usage {
        self.usage
    }

    /// How much of the budget is in use.
    #[inline]
    pub fn used(&self) -> u64 {
        self.used_once() + 3 * self.copied().saturating_sub(CHEAP_BOOKKEEPING)
    }

    /// The bookkeeping that has copies. A result has them only in place of its task's.
    #[inline]
    fn copied(&self) -> u64 {
        self.usage.bookkeeping - self.usage.for_results
    }

    /// What so much more bookkeeping would add to that.
    pub fn weigh(&self, cost: u64) -> u64 {
        let cheap = CHEAP_BOOKKEEPING.saturating_sub(self.copied());
        cost + 3 * cost.saturating_sub(cheap)
    }

    /// How much more bookkeeping would add `room` to that.
    fn bookkeeping_within(&self, room: u64) -> u64 {
        let cheap = CHEAP_BOOKKEEPING.saturating_sub(self.copied()).min(room);
        cheap + (room - cheap) / 4
    }

    /// What is in use, without the copies that let the daemon recover.
    #[inline]
    pub fn used_once(&self) -> u64 {
        self.allocator.used() + self.usage.bookkeeping
    }

    /// Whether long backlogs should go to the disk.
    #[inline]
    pub fn has_much_bookkeeping(&self) -> bool {
        self.usage.bookkeeping.saturating_sub(self.usage.ahead) > self.budget / 16
            && self.spill_size() > 0
    }

    /// Whether so much is in use that more would soon spill or wait.
    pub fn is_tight(&self) -> bool {
        self.used() > self.budget / 2
    }

    pub fn fits(&self, cost: u64) -> bool {
        self.used() + cost <= self.budget
    }

    /// Refuses bookkeeping that cannot wait for memory, if there is none.
    pub fn check_fits(&self, cost: u64) -> Result<()> {
        if self.fits(cost) {
            return Ok(());
        }
        let [cost, used, budget] = [cost, self.used(), self.budget].map(format_size);
        Err(error!(
            ArenaFull,
            "the arena has no room for {cost}: {used} of {budget} are in use; drop some \
             references, or raise the arena size"
        ))
    }

    /// How far backlogs may fill the budget. The rest is for queues whose consumers have nothing,
    /// so that an early stage of a pipeline cannot starve a later one.
    pub fn backlog_limit(&self) -> u64 {
        self.budget / 4 * 3
    }

    /// The same for a demand of this `cost`. A large one may take all, if it can spill afterwards.
    #[inline]
    pub(super) fn limit_of_backlogs_for(&self, now: Time, cost: u64) -> u64 {
        let is_large = cost > self.backlog_limit() / 2 && self.can_spill(now, cost);
        if is_large { self.budget } else { self.backlog_limit() }
    }

    /// How much more may be handed out ahead: a small share in all, and none while anyone waits.
    pub fn room_ahead(&self, payer: Option<Payer>) -> u64 {
        if self.waitlist().is_empty() {
            self.room_ahead_within(payer, self.backlog_limit())
        } else {
            0
        }
    }

    /// The same for a queue with this `backlog`. A short one is not held back while others spill.
    pub fn room_ahead_for(&self, payer: Option<Payer>, backlog: u64) -> u64 {
        match self.is_spilling() && backlog <= self.budget / 32 {
            true => self.room_ahead_within(payer, self.budget / 8 * 7),
            false => self.room_ahead(payer),
        }
    }

    fn room_ahead_within(&self, payer: Option<Payer>, limit: u64) -> u64 {
        let share = (self.budget / 16).saturating_sub(self.usage.ahead);
        // The rest of a quota is left to the user's other clients.
        let quota = payer.map_or(u64::MAX, |payer| self.accounts.room(payer) / 4);
        share.min(quota).min(self.bookkeeping_within(limit.saturating_sub(self.used())))
    }

    /// Counts bookkeeping against the budget, and against the quotas of its `payer`.
    #[inline]
    pub fn charge(&mut self, payer: Option<Payer>, cost: u64) {
        self.usage.bookkeeping += cost;
        self.accounts.charge(payer, cost);
    }

    #[inline]
    pub fn refund(&mut self, payer: Option<Payer>, cost: u64) {
        self.usage.bookkeeping -= cost;
        self.accounts.refund(payer, cost);
        self.recheck_waitlist();
    }

    /// Charges for room that is handed out ahead, for puts that cannot be refused when they come.
    pub fn set_aside(&mut self, payer: Option<Payer>, cost: u64) {
        self.usage.ahead += cost;
        self.charge(payer, cost);
    }

    #[inline]
    pub fn end_set_aside(&mut self, payer: Option<Payer>, cost: u64) {
        self.usage.ahead -= cost;
        self.refund(payer, cost);
    }

    #[inline]
    pub fn charge_message(&mut self, message: &Message) {
        self.charge(message.payer, message.cost());
        self.usage.live += message.inline_len() as u64;
    }

    #[inline]
    pub fn refund_message(&mut self, message: &Message) {
        self.refund(message.payer, message.cost());
        self.usage.live -= message.inline_len() as u64;
    }

    /// The end of a message that has been charged for.
    #[inline]
    pub fn discard(&mut self, message: Message) {
        self.refund_message(&message);
        self.drop_holds_of(&message);
        self.recycler.keep(message);
    }

    pub fn limits(&self) -> Limits {
        self.accounts.limits
    }

    /// Gives each client the account that it now needs. What it has made so far does not count.
    pub fn set_limits(&mut self, env: &Env, limits: Limits) {
        self.accounts.limits = limits;
        for (id, client) in env.clients.all().iter() {
            let payer = &mut self.holders[id].payer;
            *payer = payer.or_else(|| self.accounts.open_if_limited(client.peer.uid));
        }
    }

    #[inline]
    pub fn payer(&self, client: ClientId) -> Option<Payer> {
        self.holders[client].payer
    }

    /// An account for what a user's earlier connections have left on the disk.
    pub fn open_account(&mut self, uid: u32) -> Payer {
        self.accounts.open(uid)
    }

    pub fn user_of(&self, payer: Option<Payer>) -> Option<u32> {
        payer.map(|payer| self.accounts.user_of(payer))
    }

    /// Refuses `cost` more bytes to a client that is at its quota, or whose user is.
    pub fn check_quota(&self, client: ClientId, cost: u64) -> Result<()> {
        self.payer(client).map_or(Ok(()), |payer| self.accounts.check_bytes(payer, cost))
    }

    /// The same for one more queue.
    pub fn check_queue_quota(&self, client: ClientId) -> Result<()> {
        self.payer(client).map_or(Ok(()), |payer| self.accounts.check_queue(payer))
    }

    pub fn trimming(&self) -> &VecDeque<Extent> {
        self.allocator.trimming()
    }

    /// The host has given back the pages of an extent that it was asked to trim.
    pub fn trimmed(&mut self, extent: Extent) {
        self.allocator.trimmed(extent);
        self.recheck_waitlist();
    }

    /// Free pages that are still in memory may only fill what the budget has left.
    pub fn trim_to_budget(&mut self, env: &mut Env) {
        self.trim(env, (self.used() + self.allocator.warm()).saturating_sub(self.budget));
    }

    /// Gives back `len` bytes of the free pages that are still in memory.
    pub(super) fn trim(&mut self, env: &mut Env, len: u64) {
        let allocator = &mut self.allocator;
        let kept = allocator.warm().saturating_sub(len);
        while let Some(extent) = allocator.start_trim(allocator.warm().saturating_sub(kept)) {
            env.host.trim(extent);
        }
    }
}
