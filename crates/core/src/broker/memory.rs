//! Requests for memory. How urgent one is depends on every part, so they are served from here.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::time::Duration;

use brokerd_protocol::limits::MAX_BATCH;
use brokerd_protocol::{Event, Handle, error};
use brokerd_units::format_size;

use super::Router;
use crate::Result;
use crate::clients::Access;
use crate::clients::{Awaits, Env};
use crate::ids::{Caller, ClientId};
use crate::objects::TASK_COST;
use crate::objects::{BLOCK_COST, Demand, MemoryWait, PROMISE_COST, Urgency};

/// After this long without progress, a process that only waits for itself is told so.
const DEADLOCK_AFTER: Duration = Duration::from_secs(3);

/// One request's spare promises take at most one part in this many of the budget.
const SPARE_SHARE: u64 = 256;

/// How many holders an error or a warning names.
const NAMED_HOLDERS: usize = 3;

impl Router<'_> {
    pub(super) fn set_budget(&mut self, bytes: u64) {
        // What is handed out ahead is a share of the old one.
        self.queues.take_back_all(&mut self.cx);
        self.cx.objects.set_budget(&mut self.cx.env, bytes);
        while let Some(wait) = self.cx.objects.waitlist().iter().find(|it| it.demand.cost > bytes) {
            let [cost, budget] = [wait.demand.cost, bytes].map(format_size);
            let error = error!(
                TooLarge,
                "{cost} do not fit in the arena's budget, which is now {budget}; split that, or raise the arena size"
            );
            self.fail(wait.demand.caller, &error);
        }
        let Env { host, clients, .. } = &mut self.cx.env;
        for (id, _) in clients.all().iter().filter(|(_, it)| it.peer.rings && it.is_connected) {
            host.send(id, 0, &Event::Budget { bytes });
        }
    }

    pub(super) fn loan(
        &mut self,
        caller: Caller,
        sizes: Vec<u64>,
        queue: Option<Handle>,
        timeout: Option<Duration>,
        awaits: Awaits,
    ) -> Result<()> {
        let queue = queue.map(|queue| self.queues.find_open_sink(queue)).transpose()?;
        if sizes.is_empty() {
            return Err(error!(Invalid, "a loan needs at least one size"));
        }
        let cost = self.cx.objects.cost_of_blocks(&sizes)?;
        self.check_quota(caller.client, &sizes)?;
        self.cx.env.clients.park(
            self.cx.env.clock,
            caller,
            awaits,
            timeout,
            size_of_val(&*sizes),
        )?;
        self.grant_or_wait(Demand { caller, queue, cost }, sizes);
        Ok(())
    }

    /// Gives a client `count` promises. If they are only `spare`, it gets those that it can have now.
    pub(super) fn promise(
        &mut self,
        caller: Caller,
        count: u64,
        spare: bool,
        timeout: Option<Duration>,
    ) -> Result<()> {
        let objects = &mut *self.cx.objects;
        if spare {
            let room = objects
                .room_ahead(objects.payer(caller.client))
                .min(objects.budget() / SPARE_SHARE);
            objects.grant_promises(
                &mut self.cx.env,
                caller,
                count.min(MAX_BATCH as u64).min(room / PROMISE_COST),
            );
            return Ok(());
        }
        let most = (objects.backlog_limit() / PROMISE_COST).min(MAX_BATCH as u64);
        if !(1..=most).contains(&count) {
            return Err(error!(
                Limit,
                "{count} promises cannot be made at once; ask for 1 to {most}"
            ));
        }
        self.queues.check_quota(&mut self.cx, caller.client, count * PROMISE_COST)?;
        self.cx.env.park(caller, Awaits::Memory, timeout)?;
        self.grant_or_wait(Demand { caller, queue: None, cost: count * PROMISE_COST }, Vec::new());
        Ok(())
    }

    fn check_quota(&mut self, client: ClientId, sizes: &[u64]) -> Result<()> {
        let costs = sizes.iter().map(|size| size.saturating_add(BLOCK_COST));
        self.queues.check_quota(&mut self.cx, client, costs.fold(0, u64::saturating_add))
    }

    fn grant_or_wait(&mut self, demand: Demand, sizes: Vec<u64>) {
        if self.try_grant(demand, &sizes) {
            return;
        }
        if !self.cx.objects.make_room(&mut self.cx.env, demand.cost) {
            self.queues.reclaim(&mut self.cx);
        }
        if !self.try_grant(demand, &sizes) {
            let is_starved = self.is_starved(demand);
            self.cx.objects.wait(&mut self.cx.env, demand, sizes, is_starved);
            self.queues.await_takes();
        }
    }

    /// Answers a request for blocks of these sizes, or else for promises, if it may have them now.
    fn try_grant(&mut self, demand @ Demand { caller, cost, .. }: Demand, sizes: &[u64]) -> bool {
        let (urgency, cx) = (self.urgency(demand), &mut self.cx);
        let Some(ids) = cx.objects.obtain(&mut cx.env, demand, urgency, sizes) else {
            return false;
        };
        if cx.env.clients.awaits(caller) == Some(Awaits::CallMemory) {
            self.calls.note_loan(caller.client, ids[0]);
        }
        cx.env.unpark(caller);
        match sizes {
            [] => cx.objects.grant_promises(&mut cx.env, caller, cost / PROMISE_COST),
            _ => cx.objects.grant_loan(&mut cx.env, caller, &ids, sizes),
        }
        true
    }

    fn is_starved(&mut self, Demand { caller, queue, .. }: Demand) -> bool {
        if let Some(id) = queue {
            return self.queues.is_starved(id, caller.client);
        }
        let is_for_call = self.cx.env.clients.awaits(caller) == Some(Awaits::CallMemory);
        !(self.scheduler.has_backlog_for(caller.client)
            || (is_for_call && self.calls.has_backlog(self.cx.objects, caller.client)))
    }

    fn urgency(&mut self, demand: Demand) -> Urgency {
        match demand.queue {
            Some(id) => self.queues.urgency(self.cx.objects, id, demand.caller.client, demand.cost),
            None if self.cx.objects.fits(demand.cost) && self.is_starved(demand) => {
                Urgency::Starved
            }
            None => Urgency::Deep,
        }
    }

    pub(super) fn serve_waitlist(&mut self) {
        let mut position = 0;
        while let Some(&MemoryWait { demand, .. }) = self.cx.objects.waitlist().get(position) {
            let urgency = self.urgency(demand);
            if self.cx.objects.limit_for(&self.cx.env, demand, urgency).is_some() {
                let sizes = self.cx.objects.waitlist()[position].sizes.clone();
                if let Some(queue) = demand.queue.filter(|_| sizes.is_empty()) {
                    self.queues.recheck(queue);
                } else if let Err(error) = self.check_quota(demand.caller.client, &sizes) {
                    self.fail(demand.caller, &error);
                    continue;
                } else if self.try_grant(demand, &sizes) {
                    continue;
                }
            }
            position += 1;
        }
    }

    /// Looks after those who have waited long.
    pub(super) fn review_waitlist(&mut self) {
        let demands: Vec<Demand> = self.cx.objects.waitlist().iter().map(|it| it.demand).collect();
        let (starved, now) =
            (demands.into_iter().map(|it| self.is_starved(it)).collect(), self.cx.env.now());
        self.cx.objects.review_waitlist(&mut self.cx.env, starved);
        // Those who began to wait while the disk was making room have left what is handed out ahead.
        if self.cx.objects.is_short() && self.cx.objects.spill_size() > 0 {
            self.queues.reclaim(&mut self.cx);
            self.queues.await_takes();
        }

        let is_alone = LazyCell::new(|| self.cannot_anyone_go_on());
        let is_deadlocked = |&&MemoryWait { demand, progress_at, .. }: &&MemoryWait| {
            let client = demand.caller.client;
            let is_private = |id| {
                self.queues.is_private_to(self.cx.objects, id, client) && self.is_all_stuck(client)
            };
            now - progress_at >= DEADLOCK_AFTER
                && self.cx.objects.is_short()
                && demand.queue.map_or_else(|| *is_alone, is_private)
        };
        if let Some(wait) = self.cx.objects.waitlist().iter().find(is_deadlocked) {
            let advice = match wait.demand.queue {
                Some(_) => "no other process has this queue; get from it, drop what was got",
                None => {
                    "every other process is idle or waits too; drop some references or views, submit fewer tasks at once"
                }
            };
            let error =
                error!(ArenaFull, "{}; {advice}, or raise the arena size", self.shortage(wait));
            self.fail(wait.demand.caller, &error);
        }
        if let Some(wait) =
            self.cx.objects.take_overdue_wait(now).and_then(|it| self.cx.objects.wait_of(it))
        {
            let (client, waited) =
                (&self.cx.env.clients[wait.demand.caller.client], now - wait.since);
            let warning =
                format!("{client} has waited {} s: {}", waited.as_secs(), self.shortage(wait));
            if client.peer.rings {
                self.cx.env.host.send(
                    wait.demand.caller.client,
                    0,
                    &Event::Warning { message: &warning },
                );
            }
            self.cx.env.host.warn(&warning);
        }
    }

    /// Whether each thread of a client's program waits for memory.
    fn is_all_stuck(&self, client: ClientId) -> bool {
        let waits =
            self.cx.objects.waitlist().iter().filter(|it| it.demand.caller.client == client);
        waits.count() > self.cx.env.clients[client].other_threads as usize
    }

    /// Whether every process is an idle worker, or is blocked in all that it does.
    fn cannot_anyone_go_on(&self) -> bool {
        let clients = &self.cx.env.clients;
        // The id of a process in another namespace may be unknown.
        let process = |id| (clients[id].peer.pid, (clients[id].peer.pid == 0).then_some(id));
        let mut tasks = BTreeMap::<_, Option<usize>>::new();
        for (id, _) in clients.all().iter().filter(|(_, it)| !matches!(it.access, Access::Monitor))
        {
            let of_process = tasks.entry(process(id)).or_default();
            *of_process =
                self.scheduler.tasks_run_by(id).into_iter().chain(*of_process).reduce(|a, b| a + b);
        }
        let short = self.cx.objects.waitlist().iter().map(|it| it.demand.caller.client);
        for id in short.chain(self.scheduler.blocked_clients()) {
            let threads = clients[id].other_threads as usize + 1;
            let block_one =
                |it: &mut Option<usize>| *it = Some(it.unwrap_or(threads).saturating_sub(1));
            tasks.entry(process(id)).and_modify(block_one);
        }
        tasks.into_values().all(|it| it == Some(0))
    }

    /// Why a request waits for memory, in words.
    pub(super) fn shortage(&self, wait: &MemoryWait) -> String {
        let objects = &self.cx.objects;
        let [cost, used, budget] =
            [wait.demand.cost, objects.used(), objects.budget()].map(format_size);
        let mut text = format!("the arena has no room for {cost}: {used} of {budget} are in use");
        if wait.demand.queue.is_some_and(|id| self.queues.has_backlog(id)) {
            text += ", and a backlog may fill only three quarters";
        }
        text += &format!("; {}", objects.why_no_spill());
        // Finding the holders takes a while, and a `try_` call may come in a tight loop.
        if self.cx.env.now() > wait.since {
            text += &format!("; the largest holders are {}", self.largest_holders());
        }
        text
    }

    /// The clients, backlogs and stored values that take the most memory, in words.
    fn largest_holders(&self) -> String {
        let held = |id| self.cx.objects.blocks_held_by(id).map(|(len, _)| len).sum::<u64>();
        let clients =
            self.cx.env.clients.all().iter().map(|(id, client)| (held(id), client.to_string()));
        let backlogs = self.queues.backlog_costs().map(|(cost, id)| (cost, self.queues.label(id)));
        let stored = (self.cx.objects.stored_bytes(), "stored objects".into());
        let entries =
            self.cx.objects.cost_of_refs() + self.scheduler.count_tasks() as u64 * TASK_COST;
        let entries =
            (self.cx.objects.weigh(entries), "the bookkeeping of references and tasks".into());
        let mut holders: Vec<_> =
            clients.chain(backlogs).chain([stored, entries]).filter(|it| it.0 > 0).collect();
        holders.sort_by_key(|&(bytes, _)| std::cmp::Reverse(bytes));
        let name =
            |(bytes, holder): &(u64, String)| format!("{holder} with {}", format_size(*bytes));
        let named: Vec<String> = holders.iter().take(NAMED_HOLDERS).map(name).collect();
        if named.is_empty() { "claimed messages and bookkeeping".into() } else { named.join(", ") }
    }
}
