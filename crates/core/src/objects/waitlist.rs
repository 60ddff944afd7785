//! Who gets memory when there is not enough.
//!
//! The oldest request on the waitlist is tried first. While it waits, only queues with little or no
//! backlog may pass it: so deep backlogs drain and make room for it, yet nothing stalls behind it.

use std::collections::VecDeque;
use std::time::Duration;

use brokerd_protocol::Error;
use serde::{Deserialize, Serialize};

use super::Objects;
use crate::clients::Env;
use crate::ids::{BlockId, Caller, QueueId};
use crate::time::{Time, Timer};

const REVIEW_INTERVAL: Duration = Duration::from_millis(100);

/// At 0, 1, 2, 4, ... of these into its wait, nobody passes the oldest request for one review.
/// Otherwise shallow streams alone could starve one that needs nearly everything.
const YIELD_PERIOD: Duration = Duration::from_secs(1);

const WARN_AFTER: Duration = Duration::from_secs(5);
const WARN_INTERVAL: Duration = Duration::from_secs(60);

/// How much those for whom memory is wanted have to go on with. Only the parts above can tell.
#[derive(Clone, Copy, PartialEq)]
pub enum Urgency {
    /// They have nothing. The request may use the whole budget.
    Starved,
    /// They have a short backlog. The request may pass older ones.
    Shallow,
    Deep,
}

/// A parked request's need for memory.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Demand {
    pub caller: Caller,
    /// The queue that the memory is for.
    pub queue: Option<QueueId>,
    pub cost: u64,
}

#[derive(Serialize, Deserialize)]
pub struct MemoryWait {
    pub demand: Demand,
    /// The blocks of a loan. Promises have none, nor has a put, which tries again from its queue.
    pub sizes: Vec<u64>,
    pub since: Time,
    /// When less memory was last in use than ever before during the wait.
    pub progress_at: Time,
    least_used: u64,
    /// Whether it was [starved](Urgency::Starved) at the last review.
    is_starved: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Waitlist {
    waits: VecDeque<MemoryWait>,
    needs_recheck: bool,
    review_at: Option<Time>,
    warn_from: Time,
}

impl Objects {
    /// The requests that wait for memory, oldest first.
    pub fn waitlist(&self) -> &VecDeque<MemoryWait> {
        &self.waitlist.waits
    }

    pub fn wait_of(&self, caller: Caller) -> Option<&MemoryWait> {
        self.waitlist().iter().find(|wait| wait.demand.caller == caller)
    }

    /// Something has happened that may let a waiting request through.
    #[inline]
    pub fn recheck_waitlist(&mut self) {
        self.waitlist.needs_recheck = !self.waitlist.waits.is_empty();
        self.recheck_recalls();
    }

    pub fn take_recheck(&mut self) -> bool {
        std::mem::take(&mut self.waitlist.needs_recheck)
    }

    /// How far a demand may fill the budget, if it is within that and it is its turn.
    pub fn limit_for(&self, env: &Env, demand: Demand, urgency: Urgency) -> Option<u64> {
        let limit = match urgency {
            Urgency::Starved => self.budget,
            Urgency::Shallow if self.is_spilling() => self.budget / 8 * 7,
            // What is on the disk comes back before more is added.
            Urgency::Deep if self.recall_lacks_memory() => return None,
            _ => self.limit_of_backlogs_for(env.now(), demand.cost),
        };
        let oldest = self.waitlist().front().filter(|first| first.demand.caller != demand.caller);
        let must_wait = oldest.is_some_and(|oldest| {
            urgency == Urgency::Deep
                || (oldest.is_starved && must_yield(env, demand.caller, env.now() - oldest.since))
        });
        (self.used() + demand.cost <= limit && !must_wait).then_some(limit)
    }

    /// Allocates blocks of `sizes`, which may be none, if the demand may be met now.
    pub fn obtain(
        &mut self,
        env: &mut Env,
        demand: Demand,
        urgency: Urgency,
        sizes: &[u64],
    ) -> Option<Vec<BlockId>> {
        let (limit, payer) =
            (self.limit_for(env, demand, urgency)?, self.payer(demand.caller.client));
        let ids: Vec<BlockId> = sizes.iter().map_while(|&it| self.allocate(it, payer)).collect();
        // A small block may have needed a whole new slab.
        if ids.len() < sizes.len() || self.used() > limit {
            // That frees nothing which was not free, so nobody needs to look again.
            let before = (self.waitlist.needs_recheck, self.spill.has_news);
            ids.into_iter().for_each(|id| self.free_block(id));
            (self.waitlist.needs_recheck, self.spill.has_news) = before;
            return None;
        }
        self.stop_waiting(demand.caller);
        self.trim_to_budget(env);
        Some(ids)
    }

    /// Puts a request on the waitlist.
    pub fn wait(&mut self, env: &mut Env, demand: Demand, sizes: Vec<u64>, is_starved: bool) {
        let (since, progress_at, least_used) = (env.now(), env.now(), self.used());
        let wait = MemoryWait { demand, sizes, since, progress_at, least_used, is_starved };
        self.waitlist.waits.push_back(wait);
        self.plan_review(env);
    }

    pub(super) fn plan_review(&mut self, env: &mut Env) {
        let due = env.now() + REVIEW_INTERVAL;
        env.clock.plan_by(&mut self.waitlist.review_at, due, Timer::Memory);
    }

    /// Tells the waitlist what a put costs by now. False if it is not on the list.
    pub fn update_demand(&mut self, demand: Demand) -> bool {
        let mut waits = self.waitlist.waits.iter_mut();
        let wait = waits.find(|wait| wait.demand.caller == demand.caller);
        wait.map(|wait| wait.demand = demand).is_some()
    }

    pub fn stop_waiting(&mut self, caller: Caller) {
        if let Some(position) = self.waitlist().iter().position(|it| it.demand.caller == caller) {
            self.waitlist.waits.remove(position);
            self.recheck_waitlist();
        }
    }

    /// Ends a request for a loan or for promises.
    pub fn fail_wait(&mut self, env: &mut Env, caller: Caller, error: &Error) {
        self.stop_waiting(caller);
        env.fail(caller, error);
    }

    /// For [`Timer::Memory`]. `starved` says of each wait in turn whether it is.
    pub fn review_waitlist(&mut self, env: &mut Env, starved: Vec<bool>) {
        let (now, used) = (env.now(), self.used());
        for (wait, is_starved) in self.waitlist.waits.iter_mut().zip(starved) {
            (wait.least_used, wait.progress_at) =
                (wait.least_used, wait.progress_at).min((used, now));
            wait.is_starved = is_starved;
        }
        if self.is_short() && !self.has_transfers() {
            self.stop_awaiting(now);
        }
        self.recheck_waitlist();
        let next = self.waitlist().front().map(|_| now + REVIEW_INTERVAL);
        env.clock.plan(&mut self.waitlist.review_at, next, Timer::Memory);
    }

    /// The request that the operator should be told of now, if there is one.
    pub fn take_overdue_wait(&mut self, now: Time) -> Option<Caller> {
        let oldest = self.waitlist.waits.front().filter(|wait| now - wait.since >= WARN_AFTER)?;
        (now >= self.waitlist.warn_from).then(|| {
            self.waitlist.warn_from = now + WARN_INTERVAL;
            oldest.demand.caller
        })
    }
}

/// Whether `caller` must stand back for a request that has waited this long.
fn must_yield(env: &Env, caller: Caller, waited: Duration) -> bool {
    let (waited, period) = (waited.as_nanos(), YIELD_PERIOD.as_nanos());
    let deadline = env.clients.deadline(caller);
    let can_wait = deadline.is_none_or(|due| due > env.now() + 2 * REVIEW_INTERVAL);
    // A brief wait is no reason to fail someone else's `try_` call.
    let is_due = if waited < period { can_wait } else { (waited / period).is_power_of_two() };
    is_due && waited % period < REVIEW_INTERVAL.as_nanos()
}
