//! Workers, and the lines that they serve.

use std::collections::VecDeque;
use std::time::Duration;

use brokerd_protocol::limits::{MAX_FUNCTIONS, MAX_SLOTS, NO_WORKER_TIMEOUT};
use brokerd_protocol::{Handle, Settings, error};

use super::{Line, NAME_COST, Worker, WorkerId};
use crate::client::Caller;
use crate::holds::Held;
use crate::queue::{Role, Rules, check_name};
use crate::table::{ClientId, LineId};
use crate::{Broker, Host, Result};

/// What a worker counts against the budget for each line that it serves.
pub(super) const MEMBER_COST: u64 = 64;

/// A pool with more functions than this forgets those that have no task.
const LISTED_FUNCTIONS: u64 = 64;

const UNSERVED_REVIEW: Duration = Duration::from_millis(250);

fn check_slots(slots: u32) -> Result<usize> {
    Some(slots as usize).filter(|&slots| slots <= MAX_SLOTS).ok_or_else(|| {
        error!(Limit, "{slots} tasks at once are over a worker's limit of {MAX_SLOTS}")
    })
}

impl<H: Host> Broker<H> {
    /// The line for tasks of `function`. One that stays without tasks or workers goes at the flush.
    pub(super) fn line_for(&mut self, function: &str, pool: Option<&str>) -> Result<LineId> {
        let id = self.line_named(pool.unwrap_or(function), pool.is_some())?;
        if !self.state.scheduler.lines[id].functions.contains_key(function) {
            self.add_name("function name", function)?;
            self.state.scheduler.lines[id].functions.insert(function.into(), 0);
        }
        Ok(id)
    }

    /// Counts a task into its line, or with -1 out of it. With 0, its submission has failed.
    pub(super) fn count_task(&mut self, id: LineId, function: &str, change: i64) {
        let listed = LISTED_FUNCTIONS.min(self.name_limit() / 8);
        let line = &mut self.state.scheduler.lines[id];
        line.tasks = line.tasks.saturating_add_signed(change);
        let Some(tasks) = line.functions.get_mut(function) else { return };
        *tasks = tasks.saturating_add_signed(change);
        if *tasks == 0 && line.is_pool && line.functions.len() as u64 > listed {
            line.functions.remove(function);
            self.state.scheduler.functions -= 1;
            self.state.memory.refund(NAME_COST);
        }
    }

    /// A function that has a line of its own counts twice.
    fn name_limit(&self) -> u64 {
        (self.state.memory.budget / 8 / NAME_COST).min(2 * MAX_FUNCTIONS as u64)
    }

    fn line_named(&mut self, name: &str, is_pool: bool) -> Result<LineId> {
        if let Some(&id) = self.state.scheduler.line_names.get(name) {
            if self.state.scheduler.lines[id].is_pool != is_pool {
                return Err(error!(Conflict, "{name:?} cannot name both a function and a pool"));
            }
            return Ok(id);
        }
        self.add_name(if is_pool { "pool name" } else { "function name" }, name)?;
        let scheduler = &mut self.state.scheduler;
        let id = scheduler.lines.insert(Line { name: name.into(), is_pool, ..Line::default() });
        scheduler.line_names.insert(name.into(), id);
        scheduler.stir_line(id);
        Ok(id)
    }

    fn add_name(&mut self, field: &str, name: &str) -> Result<()> {
        check_name(field, name)?;
        let limit = self.name_limit();
        if self.state.scheduler.functions as u64 >= limit {
            return Err(error!(
                Limit,
                "there are {} functions and pools, the limit for this arena size; end some workers",
                limit / 2
            ));
        }
        self.state.scheduler.functions += 1;
        self.state.memory.books += NAME_COST;
        Ok(())
    }

    pub(super) fn advance_line(&mut self, id: LineId) {
        let scheduler = &mut self.state.scheduler;
        let line = &mut scheduler.lines[id];
        if !line.workers.is_empty() {
            scheduler.stirred_workers.extend(&line.workers);
        } else if line.is_pool {
            self.fail_unserved(id);
        } else if line.queued.is_empty() {
            line.unserved_since = None;
        } else {
            line.unserved_since.get_or_insert(self.state.now);
            self.plan_task_review(UNSERVED_REVIEW);
        }

        let scheduler = &mut self.state.scheduler;
        let line = &mut scheduler.lines[id];
        line.is_stirred = false;
        if line.tasks == 0 && line.workers.is_empty() {
            let names = 1 + line.functions.len();
            scheduler.line_names.remove(&line.name);
            scheduler.lines.remove(id);
            scheduler.functions -= names;
            self.state.memory.refund(names as u64 * NAME_COST);
        }
    }

    pub(super) fn review_unserved_lines(&mut self) {
        let lines = self.state.scheduler.lines.iter();
        let unserved = lines.filter_map(|(id, line)| Some((id, line.unserved_since?)));
        for (id, since) in unserved.collect::<Vec<_>>() {
            if self.state.now - since >= NO_WORKER_TIMEOUT {
                self.fail_unserved(id);
            } else {
                self.plan_task_review(UNSERVED_REVIEW);
            }
        }
    }

    fn fail_unserved(&mut self, id: LineId) {
        self.state.scheduler.lines[id].unserved_since = None;
        while let line = &self.state.scheduler.lines[id]
            && let Some((_, &task)) = line.queued.first_key_value()
        {
            let function = self.state.scheduler.tasks[task].function();
            let error = if line.is_pool {
                error!(WorkerLost, "the pool that was to run {function:?} has ended")
            } else {
                error!(
                    NotFound,
                    "no worker has had the function {function:?} for {NO_WORKER_TIMEOUT:?}; start \
                     one, and see `brokerctl tasks` for the functions there are"
                )
            };
            self.fail_task(task, &error);
        }
    }

    /// Makes the caller a worker, and answers with its inbox.
    pub(crate) fn enlist(
        &mut self,
        caller: Caller,
        functions: &[&str],
        pool: Option<&str>,
        slots: u32,
        cancellations: Option<Handle>,
    ) -> Result<()> {
        let slots = check_slots(slots)?;
        let cancellations = cancellations.map(|queue| self.find_unless_inbox(queue)).transpose()?;
        let lines = functions.iter().map(|function| self.line_for(function, None));
        let mut lines = lines.collect::<Result<Vec<_>>>()?;
        lines.extend(pool.map(|pool| self.line_named(pool, true)).transpose()?);
        lines.sort_unstable();
        lines.dedup();
        if lines.is_empty() {
            return Err(error!(Invalid, "a worker needs a function or a pool"));
        }
        // Like a queue, a worker may be what empties a full arena.
        if lines.len() > 16 {
            self.afford(lines.len() as u64 * MEMBER_COST)?;
        }
        let rules = Rules::new(&Settings::new(), true);
        let inbox = self.create_for(caller.client, |this| this.create(None, Role::Inbox, rules))?;
        self.state.memory.books += lines.len() as u64 * MEMBER_COST;

        cancellations.into_iter().chain([inbox]).for_each(|queue| self.retain(Held::Queue(queue)));
        let (id, scheduler) =
            (WorkerId { client: caller.client, inbox }, &mut self.state.scheduler);
        for &line in &lines {
            scheduler.lines[line].workers.insert(id);
            scheduler.lines[line].unserved_since = None;
        }
        let (assigned, progress_at) = (VecDeque::new(), self.state.now);
        let worker =
            Worker { lines, cancellations, slots, window: 0, assigned, progress_at, finished: 0 };
        scheduler.workers.insert(id, worker);
        scheduler.stirred_workers.insert(id);
        self.reply_opened(caller, inbox);
        Ok(())
    }

    pub(super) fn find_worker(&self, client: ClientId, handle: Handle) -> Result<WorkerId> {
        let id = self.find_any(handle).map(|inbox| WorkerId { client, inbox }).ok();
        id.filter(|id| self.state.scheduler.workers.contains_key(id))
            .ok_or_else(|| error!(Stale, "this client has no worker {handle}"))
    }

    pub(crate) fn set_slots(&mut self, client: ClientId, worker: Handle, slots: u32) -> Result<()> {
        let (id, slots) = (self.find_worker(client, worker)?, check_slots(slots)?);
        let worker = self.state.scheduler.worker(id);
        (worker.slots, worker.window) = (slots, 0);
        if worker.assigned.len() > slots {
            self.take_back_tasks(id);
        }
        self.state.scheduler.stirred_workers.insert(id);
        Ok(())
    }

    pub(crate) fn retire(&mut self, client: ClientId, worker: Handle) -> Result<()> {
        self.find_worker(client, worker).map(|id| self.remove_worker(id))
    }

    pub(crate) fn lose_workers_of(&mut self, client: ClientId) {
        let ids: Vec<_> = self.state.scheduler.workers_of(client).map(|(&id, _)| id).collect();
        ids.into_iter().for_each(|id| self.remove_worker(id));
    }

    fn remove_worker(&mut self, id: WorkerId) {
        self.take_back_tasks(id);
        self.shut_down(id.inbox, true);
        let Some(worker) = self.state.scheduler.workers.remove(&id) else { return };
        for task in worker.assigned {
            self.retry_task(task, id.client, "was lost");
        }
        self.state.memory.refund(worker.lines.len() as u64 * MEMBER_COST);
        for line in worker.lines {
            self.state.scheduler.lines[line].workers.remove(&id);
            self.state.scheduler.stir_line(line);
        }
        let queues = worker.cancellations.into_iter().chain([id.inbox]);
        queues.for_each(|queue| self.let_go(Held::Queue(queue)));
    }

    pub(crate) fn count_workers(&self, function: &str) -> u64 {
        let scheduler = &self.state.scheduler;
        let line = scheduler.line_names.get(function).map(|&id| &scheduler.lines[id]);
        line.filter(|line| !line.is_pool).map_or(0, |line| line.workers.len() as u64)
    }
}
