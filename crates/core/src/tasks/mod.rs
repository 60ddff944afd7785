//! Tasks: messages that wait for their inputs, and whose consumers settle their results.
//!
//! A task that is ready waits in a *line*: its function's, or its pool's. A worker has a queue of its
//! own, its *inbox*, on which the scheduler puts a copy of each task that it assigns. So tasks reach
//! workers as any message does, ahead of their asking, and what is still in an inbox has not begun
//! and can be taken back.

#[cfg(any(test, feature = "simulation"))]
mod audit;
mod cycles;
mod dispatch;
mod lifecycle;
mod reports;
mod workers;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use brokerd_protocol::Handle;
use brokerd_protocol::reports::TaskTotals;
use brokerd_protocol::tasks::header;
use serde::{Deserialize, Serialize};

use super::message::Message;
use super::table::{ClientId, LineId, QueueId, RefId, Table, TaskId};
use super::time::Timer;
use super::{Broker, Host, Time};

/// What a task's bookkeeping counts against the budget, beside its message.
pub(super) const TASK_COST: u64 = 192;

/// What the name of a function or pool counts.
const NAME_COST: u64 = 512;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Scheduler {
    pub tasks: Table<TaskId, Task>,
    lines: Table<LineId, Line>,
    line_names: BTreeMap<String, LineId>,
    /// The names of functions, in all lines together.
    functions: usize,
    workers: BTreeMap<WorkerId, Worker>,
    /// How many tasks are in lines.
    queued: usize,
    totals: TaskTotals,
    /// Where a task may have to be assigned.
    stirred_lines: Vec<LineId>,
    stirred_workers: BTreeSet<WorkerId>,
    review_at: Option<Time>,
    /// Every cycle of tasks runs through one of these.
    suspects: BTreeSet<TaskId>,
    next_cycle_search: Time,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Task {
    /// Its first result's.
    handle: Handle,
    /// The arguments. Its first contained handles are the inputs.
    message: Message,
    inputs: usize,
    /// Those that it still owes.
    results: Vec<RefId>,
    code: Option<RefId>,
    line: LineId,
    /// The smallest runs first.
    rank: i64,
    max_attempts: u32,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Stage {
    Waiting { missing: usize },
    Queued,
    Assigned(WorkerId),
}

#[derive(Default, Serialize, Deserialize)]
struct Line {
    name: String,
    /// Nobody joins a pool that has ended, so its tasks do not wait for that.
    is_pool: bool,
    /// With the number of each one's tasks.
    functions: BTreeMap<String, u64>,
    workers: BTreeSet<WorkerId>,
    queued: BTreeMap<i64, TaskId>,
    /// Its tasks in all stages.
    tasks: u64,
    /// Since when tasks have been queued with no worker to run them.
    unserved_since: Option<Time>,
    is_stirred: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct WorkerId {
    client: ClientId,
    inbox: QueueId,
}

#[derive(Serialize, Deserialize)]
struct Worker {
    lines: Vec<LineId>,
    /// Where it is told of cancelled tasks.
    cancellations: Option<QueueId>,
    /// How many tasks it runs at once, and how many more it is assigned while they are quick.
    slots: usize,
    window: usize,
    /// Those that are no longer in its inbox have begun, which several gets may do in any order.
    assigned: VecDeque<TaskId>,
    /// When it last finished a task, or stopped being idle.
    progress_at: Time,
    finished: u64,
}

impl Task {
    fn function(&self) -> &str {
        self.message.header(header::FUNCTION).unwrap_or_default()
    }

    /// Its headers name it.
    fn has_copy(&self, message: &Message) -> bool {
        self.message.headers().encoded() == message.headers().encoded()
    }

    fn is_last_attempt(&self) -> bool {
        self.message.failures + 1 >= self.max_attempts
    }
}

impl Scheduler {
    #[inline]
    pub fn has_work(&self) -> bool {
        !self.stirred_lines.is_empty() || !self.stirred_workers.is_empty()
    }

    #[track_caller]
    fn worker(&mut self, id: WorkerId) -> &mut Worker {
        self.workers.get_mut(&id).expect("the broker keeps no stale key")
    }

    fn workers_of(&self, client: ClientId) -> impl Iterator<Item = (&WorkerId, &Worker)> {
        let first = WorkerId { client, inbox: super::table::Key::from_bits(0) };
        self.workers.range(first..).take_while(move |(id, _)| id.client == client)
    }

    fn is_running_tasks(&self, client: ClientId) -> bool {
        self.workers_of(client).any(|(_, worker)| !worker.assigned.is_empty())
    }

    /// Whether memory for `client` would only add to tasks that wait. If those could take all of
    /// it, none would be left for the results that free them.
    pub fn is_backlogged_for(&self, client: ClientId) -> bool {
        let running = |worker: &Worker| worker.assigned.len().min(worker.slots);
        let running: usize = self.workers.values().map(running).sum();
        (self.queued > 0 || (1..self.tasks.len()).contains(&running))
            && !self.is_running_tasks(client)
    }

    fn stir_line(&mut self, id: LineId) {
        if !std::mem::replace(&mut self.lines[id].is_stirred, true) {
            self.stirred_lines.push(id);
        }
    }
}

impl<H: Host> Broker<H> {
    /// Has the tasks reviewed within `delay`.
    fn plan_task_review(&mut self, delay: Duration) {
        let planned = self.state.scheduler.review_at;
        if planned.is_none_or(|planned| self.state.now + delay < planned) {
            self.cancel_timer(planned, Timer::Tasks);
            self.state.scheduler.review_at = Some(self.set_timer(delay, Timer::Tasks));
        }
    }

    pub(super) fn review_tasks(&mut self) {
        self.state.scheduler.review_at = None;
        self.relieve_slow_workers();
        self.review_unserved_lines();
        self.break_task_cycles();
    }
}
