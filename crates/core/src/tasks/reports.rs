//! What the scheduler tells about itself.

use brokerd_protocol::reports::{FunctionInfo, Page, SchedulerInfo, TaskInfo, WorkerInfo};
use brokerd_protocol::wire::micros;

use super::{Line, Stage, WorkerId};
use crate::client::Caller;
use crate::holds::Held;
use crate::refs::Owner;
use crate::reports::page;
use crate::table::TaskId;
use crate::{Broker, Host, Result};

/// How many of the inputs that a task waits for a listing names.
const NAMED_INPUTS: usize = 32;

impl Line {
    fn pool(&self) -> Option<String> {
        self.is_pool.then(|| self.name.clone())
    }
}

impl<H: Host> Broker<H> {
    /// How many of its tasks a worker has begun.
    fn begun_by(&mut self, id: WorkerId) -> usize {
        self.settle_lanes(id.inbox, false);
        let in_inbox = self.state.queues[id.inbox].load.items as usize;
        self.state.scheduler.worker(id).assigned.len().saturating_sub(in_inbox)
    }

    pub(crate) fn task_state(&mut self, id: TaskId) -> &'static str {
        let worker = match self.state.scheduler.tasks[id].stage {
            Stage::Waiting { .. } => return "waiting",
            Stage::Queued => return "queued",
            Stage::Assigned(worker) => worker,
        };
        self.settle_lanes(worker.inbox, false);
        let task = &self.state.scheduler.tasks[id];
        let has_begun = !self.state.queues[worker.inbox].messages().any(|it| task.has_copy(it));
        match task.results.len() {
            0 => "cancelled",
            _ if has_begun => "running",
            _ => "queued",
        }
    }

    /// Why a promise has not been kept yet, in words.
    pub(crate) fn why_owed(&mut self, owner: Owner) -> String {
        let id = match owner {
            Owner::Client(id) => return format!("{} has promised it", self.label(id)),
            Owner::Task(id) => id,
        };
        let (state, scheduler) = (self.task_state(id), &self.state.scheduler);
        let (function, line) = (scheduler.tasks[id].function(), scheduler.tasks[id].line);
        let lack =
            if scheduler.lines[line].workers.is_empty() { ", and no worker has it" } else { "" };
        format!("its task {function:?} is {state}{lack}")
    }

    pub(crate) fn report_scheduler(&mut self, caller: Caller) -> Result<()> {
        let mut info = SchedulerInfo::default();
        let mut in_inboxes = 0;
        for id in self.state.scheduler.workers.keys().copied().collect::<Vec<_>>() {
            let worker = self.worker_info(id);
            info.running += worker.running;
            in_inboxes += self.state.scheduler.worker(id).assigned.len() as u64 - worker.running;
            // One without slots only keeps its pool open.
            if worker.slots > 0 || worker.running > 0 {
                info.workers.push(worker);
            }
        }
        let scheduler = &self.state.scheduler;
        info.queued = scheduler.queued as u64 + in_inboxes;
        info.waiting = scheduler.tasks.len() as u64 - info.queued - info.running;
        info.totals = scheduler.totals.clone();
        for line in scheduler.line_names.values().map(|&id| &scheduler.lines[id]) {
            let workers = line.workers.iter().filter(|id| scheduler.workers[id].slots > 0).count();
            for name in line.functions.keys() {
                let mut function = FunctionInfo::default();
                (function.name, function.pool) = (name.clone(), line.pool());
                function.workers = workers as u64;
                info.functions.push(function);
            }
        }
        self.reply_report(caller, &info)
    }

    fn worker_info(&mut self, id: WorkerId) -> WorkerInfo {
        let (running, mut info) = (self.begun_by(id), WorkerInfo::default());
        let (scheduler, client) = (&self.state.scheduler, &self.state.clients[id.client]);
        let worker = &scheduler.workers[&id];
        let lines = || worker.lines.iter().map(|&line| &scheduler.lines[line]);
        (info.client, info.pid) = (client.number, client.peer.pid);
        info.name.clone_from(&client.peer.name);
        info.pool = lines().find_map(Line::pool);
        info.functions = lines().filter(|line| !line.is_pool).count() as u64;
        (info.slots, info.running) = (worker.slots as u64, running as u64);
        info.finished = worker.finished;
        info
    }

    pub(crate) fn report_tasks(&mut self, caller: Caller, from: u64) -> Result<()> {
        let (ids, next) = page(&self.state.scheduler.tasks, from);
        let rows = ids.into_iter().map(|id| self.task_info(id)).collect();
        self.reply_report(caller, &Page { rows, next })
    }

    fn task_info(&mut self, id: TaskId) -> TaskInfo {
        let mut info = TaskInfo::default();
        info.state = self.task_state(id).into();
        let (roots, scheduler) = (self.inputs_of(id), &self.state.scheduler);
        let task = &scheduler.tasks[id];
        let inputs = task.message.refs().iter().zip(roots);
        let missing = inputs.filter(|(_, root)| self.state.refs.cells[*root].owner().is_some());
        info.waits_for =
            missing.map(|(input, _)| Held::handle(*input)).take(NAMED_INPUTS).collect();
        (info.handle, info.function) = (task.handle, task.function().into());
        info.pool = scheduler.lines[task.line].pool();
        info.attempt = task.message.failures + 1;
        info.age_us = micros(self.state.now - task.message.since);
        if let Stage::Assigned(worker) = task.stage {
            info.worker = Some(self.state.clients[worker.client].number);
            let waits: Vec<_> = self.state.refs.waits_of(id).collect();
            let cells = waits.into_iter().flat_map(|wait| self.cells_awaited_by(wait).0);
            info.waits_for = cells.map(|it| Held::Ref(it).handle()).take(NAMED_INPUTS).collect();
        }
        info
    }
}
