//! Lending memory, and the line of those who wait for it.
//!
//! The oldest request in the line is tried first. While it waits, only queues with little or no
//! backlog may pass it: so deep backlogs drain and make room for it, yet nothing stalls behind it.

use std::time::Duration;

use brokerd_protocol::{Error, ErrorKind, Event, Handle, error};
use serde::{Deserialize, Serialize};

use super::{OBJECT_COST, QUEUE_COST};
use crate::client::Caller;
use crate::message::MESSAGE_COST;
use crate::queue::Queue;
use crate::table::{ClientId, ObjectId, QueueId};
use crate::time::Timer;
use crate::waiting::Awaits;
use crate::{Broker, Host, Result, Time};
use brokerd_units::format_size;

const REVIEW_INTERVAL: Duration = Duration::from_millis(100);

/// At 0, 1, 2, 4, ... of these into its wait, nobody passes the oldest request for one review.
/// Otherwise shallow streams alone could starve one that needs nearly everything.
const YIELD_PERIOD: Duration = Duration::from_secs(1);

/// After this long without progress, a process that only waits for itself is told so.
const DEADLOCK_AFTER: Duration = Duration::from_secs(3);

const WARN_AFTER: Duration = Duration::from_secs(5);
const WARN_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Serialize, Deserialize)]
pub struct Need {
    caller: Caller,
    queue: Option<QueueId>,
    cost: u64,
    /// The blocks of a loan. Promises have none, nor has a put, which tries again from its queue.
    sizes: Vec<u64>,
    since: Time,
    /// The least memory that has been in use during the wait, and when that was.
    low_water: (u64, Time),
}

impl Need {
    /// The queue for which this is a loan, if it is one.
    pub fn loan_for(&self) -> Option<QueueId> {
        self.queue.filter(|_| !self.sizes.is_empty())
    }

    /// What it costs, if it is this client's loan for this queue.
    pub fn cost_of_loan(&self, client: ClientId, queue: QueueId) -> Option<u64> {
        (self.caller.client == client && self.loan_for() == Some(queue)).then_some(self.cost)
    }
}

impl<H: Host> Broker<H> {
    pub(crate) fn loan(
        &mut self,
        caller: Caller,
        sizes: Vec<u64>,
        queue: Option<Handle>,
        timeout: Option<Duration>,
    ) -> Result<()> {
        self.loan_as(caller, sizes, queue, timeout, Awaits::Memory)
    }

    pub(crate) fn loan_as(
        &mut self,
        caller: Caller,
        sizes: Vec<u64>,
        queue: Option<Handle>,
        timeout: Option<Duration>,
        awaits: Awaits,
    ) -> Result<()> {
        let queue = queue.map(|queue| self.find_inlet(queue)).transpose()?;
        if let Some(queue) = queue {
            self.state.queues[queue].check_open()?;
        }
        if sizes.is_empty() {
            return Err(error!(Invalid, "a loan needs at least one size"));
        }
        let cost = self.cost_of_blocks(&sizes)?;
        self.check_blocks(caller.client, &sizes)?;
        self.park(caller, awaits, timeout, size_of_val(&*sizes))?;
        match self.obtain(caller, queue, cost, &sizes) {
            Some(ids) => self.grant(caller, &ids, &sizes),
            None => self.join_line(caller, queue, cost, sizes),
        }
        Ok(())
    }

    /// What blocks of these sizes count against the budget, unless they can never fit.
    pub(crate) fn cost_of_blocks(&self, sizes: &[u64]) -> Result<u64> {
        let memory = &self.state.memory;
        let cost_of =
            |&size: &u64| memory.allocator.capacity_for(size.min(memory.budget)) + OBJECT_COST;
        let cost = sizes.iter().map(cost_of).fold(0, u64::saturating_add);
        let for_payloads = memory
            .budget
            .saturating_sub(self.state.queues.len() as u64 * QUEUE_COST + MESSAGE_COST);
        if cost > for_payloads {
            let (size, budget) =
                (sizes.iter().copied().fold(0, u64::saturating_add), memory.budget);
            return Err(error!(
                TooLarge,
                "a payload of {size} bytes ({}) and its bookkeeping do not fit in the arena's budget \
                 of {budget} bytes ({}); split it, or raise the daemon's arena size",
                format_size(size),
                format_size(budget)
            ));
        }
        Ok(cost)
    }

    /// Allocates blocks of `sizes`, which may be none, if `caller` may have `cost` more now.
    pub(crate) fn obtain(
        &mut self,
        caller: Caller,
        queue: Option<QueueId>,
        cost: u64,
        sizes: &[u64],
    ) -> Option<Vec<ObjectId>> {
        self.try_obtain(caller, queue, cost, sizes).or_else(|| {
            self.reclaim();
            self.try_obtain(caller, queue, cost, sizes)
        })
    }

    fn try_obtain(
        &mut self,
        caller: Caller,
        queue: Option<QueueId>,
        cost: u64,
        sizes: &[u64],
    ) -> Option<Vec<ObjectId>> {
        let limit = self.limit_for(caller, queue, cost)?;
        let ids: Vec<ObjectId> = sizes.iter().map_while(|&size| self.allocate(size)).collect();
        // A small block may have needed a whole new slab.
        if ids.len() < sizes.len() || self.state.memory.used() > limit {
            let changed = self.state.memory.line_needs_a_look;
            ids.into_iter().for_each(|id| self.free_object(id));
            self.state.memory.line_needs_a_look = changed;
            return None;
        }
        self.trim_to_budget();
        Some(ids)
    }

    /// How far `caller` may fill the budget, if `cost` more is within that and it is its turn.
    fn limit_for(&mut self, caller: Caller, queue: Option<QueueId>, cost: u64) -> Option<u64> {
        let memory = &self.state.memory;
        let (needed, budget, backlog_limit) =
            (memory.used() + cost, memory.budget, memory.backlog_limit());
        let oldest = memory.line.front().map(|need| (need.caller, need.queue, need.since));
        if needed > budget {
            return None;
        }
        let is_hungry = self.is_hungry(caller, queue);
        let limit = if is_hungry { budget } else { backlog_limit };
        if needed > limit {
            return None;
        }
        let Some((first, its_queue, since)) = oldest.filter(|&(first, ..)| first != caller) else {
            return Some(limit);
        };

        let is_deep = |outlet: &Queue| outlet.backlog_cost() + cost > budget / 32;
        let may_pass =
            is_hungry || queue.is_some_and(|id| self.find_laggard(id, is_deep).is_none());
        let yields = |this: &mut Self| {
            this.must_yield(caller, this.state.now - since) && this.is_hungry(first, its_queue)
        };
        (may_pass && !yields(self)).then_some(limit)
    }

    /// Whether those for whom `caller` wants memory have nothing to go on with.
    fn is_hungry(&mut self, caller: Caller, queue: Option<QueueId>) -> bool {
        match queue {
            // Those who wait for a batch to end must leave it the memory to do so.
            Some(id) if self.state.queues[id].holds_back(caller.client) => false,
            Some(id) => self.find_laggard(id, |outlet| !outlet.is_hungry()).is_none(),
            None => {
                !self.state.scheduler.is_backlogged_for(caller.client)
                    && !self.adds_to_call_backlog(caller)
            }
        }
    }

    /// Whether a put is in the line, and may not have the `cost` that it comes to by now.
    pub(crate) fn keeps_waiting(&mut self, caller: Caller, cost: u64) -> bool {
        let mut line = self.state.memory.line.iter_mut();
        let Some(need) = line.find(|need| need.caller == caller) else { return false };
        need.cost = cost;
        let queue = need.queue;
        self.limit_for(caller, queue, cost).is_none()
    }

    /// Whether `caller` must stand back for a request that has waited this long.
    fn must_yield(&self, caller: Caller, waited: Duration) -> bool {
        let (waited, period) = (waited.as_nanos(), YIELD_PERIOD.as_nanos());
        let waiting = self.state.clients[caller.client].waiting.get(&caller.id);
        let deadline = waiting.and_then(|waiting| waiting.deadline);
        let can_wait = deadline.is_none_or(|due| due > self.state.now + 2 * REVIEW_INTERVAL);
        // A brief wait is no reason to fail someone else's `try_` call.
        let is_due = if waited < period { can_wait } else { (waited / period).is_power_of_two() };
        is_due && waited % period < REVIEW_INTERVAL.as_nanos()
    }

    /// Takes back all that was handed out ahead, and counts what consumers have taken.
    fn reclaim(&mut self) {
        self.close_direct_rings();
        while let Some(&client) = self.state.with_stocks.first() {
            self.take_back_stocks(client, |_| true);
        }
        for queue in self.state.with_credits.clone() {
            self.take_back_credits(queue);
        }
        for queue in self.state.with_lanes.clone() {
            self.settle_lanes(queue, true);
        }
    }

    fn grant(&mut self, caller: Caller, ids: &[ObjectId], sizes: &[u64]) {
        if let Some(Awaits::CallMemory) = self.awaits(caller) {
            self.state.clients[caller.client].calls.last_loan = ids.first().copied();
        }
        self.unpark(caller);
        for (&id, &size) in ids.iter().zip(sizes) {
            self.lend(caller.client, id, size);
        }
        self.reply(
            caller,
            &Event::Blocks { blocks: ids.iter().map(|&id| self.block(id)).collect() },
        );
        if let [size] = *sizes {
            self.note_demand(caller.client, size);
        }
    }

    pub(crate) fn join_line(
        &mut self,
        caller: Caller,
        queue: Option<QueueId>,
        cost: u64,
        sizes: Vec<u64>,
    ) {
        let (memory, now) = (&mut self.state.memory, self.state.now);
        if !memory.line.iter().any(|need| need.caller == caller) {
            memory.line.push_back(Need {
                caller,
                queue,
                cost,
                sizes,
                since: now,
                low_water: (memory.used(), now),
            });
            self.plan_review();
        }
    }

    pub(crate) fn leave_line(&mut self, caller: Caller) {
        let memory = &mut self.state.memory;
        if let Some(position) = memory.line.iter().position(|need| need.caller == caller) {
            memory.line.remove(position);
            memory.note_change();
        }
    }

    /// Fails the loans that wait to be sent to a queue.
    pub(crate) fn fail_loans_for(&mut self, queue: QueueId, error: &Error) {
        while let Some(need) = self.state.memory.line.iter().find(|need| need.queue == Some(queue))
        {
            self.fail(need.caller, error);
        }
    }

    pub(crate) fn serve_line(&mut self) {
        let mut position = 0;
        while let Some(&Need { caller, queue, cost, .. }) = self.state.memory.line.get(position) {
            if self.limit_for(caller, queue, cost).is_some() {
                let sizes = self.state.memory.line[position].sizes.clone();
                if let Some(queue) = queue.filter(|_| sizes.is_empty()) {
                    self.stir(queue);
                } else if let Err(error) = self.check_blocks(caller.client, &sizes) {
                    self.fail(caller, &error);
                    continue;
                } else if let Some(ids) = self.try_obtain(caller, queue, cost, &sizes) {
                    self.leave_line(caller);
                    match sizes.len() {
                        0 => self.grant_promises_worth(caller, cost),
                        _ => self.grant(caller, &ids, &sizes),
                    }
                    continue;
                }
            }
            position += 1;
        }
    }

    fn plan_review(&mut self) {
        if !self.state.memory.line.is_empty()
            && !std::mem::replace(&mut self.state.memory.review_is_due, true)
        {
            self.set_timer(REVIEW_INTERVAL, Timer::Line);
        }
    }

    /// Looks after those who have waited long.
    pub(crate) fn review_line(&mut self) {
        self.state.memory.review_is_due = false;
        self.state.memory.note_change();
        let (now, used) = (self.state.now, self.state.memory.used());
        for need in &mut self.state.memory.line {
            need.low_water = need.low_water.min((used, now));
        }

        let is_deadlocked = |need: &&Need| {
            now - need.low_water.1 >= DEADLOCK_AFTER
                && need.queue.is_some_and(|queue| self.is_private_to(queue, need.caller.client))
        };
        if let Some(need) = self.state.memory.line.iter().find(is_deadlocked) {
            let advice = "no other process has this queue; get from it, drop what was got, or raise the arena size";
            let error =
                Error::new(ErrorKind::ArenaFull, format!("{}; {advice}", self.shortage(need)));
            self.fail(need.caller, &error);
        }

        let memory = &self.state.memory;
        if let Some(need) = memory
            .line
            .front()
            .filter(|need| now - need.since >= WARN_AFTER && now >= memory.quiet_until)
        {
            let (client, waited) =
                (self.state.clients[need.caller.client].label(), (now - need.since).as_secs());
            self.host.warn(&format!("{client} has waited {waited} s: {}", self.shortage(need)));
            self.state.memory.quiet_until = now + WARN_INTERVAL;
        }
        self.plan_review();
    }

    /// The error for a request whose time ran out, if it was memory that it waited for.
    pub(crate) fn no_memory(&self, caller: Caller) -> Option<Error> {
        let need = self.state.memory.line.iter().find(|need| need.caller == caller)?;
        Some(Error::new(ErrorKind::Full, self.shortage(need)))
    }

    fn shortage(&self, need: &Need) -> String {
        let memory = &self.state.memory;
        let [cost, used, budget] = [need.cost, memory.used(), memory.budget].map(format_size);
        let mut text = format!("the arena has no room for {cost}: {used} of {budget} are in use");
        if need.queue.is_some_and(|queue| !self.outlets(queue).all(Queue::is_hungry)) {
            text += ", and a backlog may fill only three quarters";
        }
        // Finding the holders takes a while, and a `try_` call may come in a tight loop.
        if self.state.now > need.since {
            text += &format!("; the largest holders are {}", self.largest_holders());
        }
        text
    }
}
