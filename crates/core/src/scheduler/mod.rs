//! Tasks: messages that wait for their inputs, and whose consumers settle their results.
//!
//! A task that is ready waits in a *task queue*: its function's, or its pool's. A worker has an
//! ordinary queue of its own, its *inbox*, on which the scheduler puts a copy of each task that it
//! assigns. So tasks reach workers as any message does, ahead of their asking, and what is still in
//! an inbox has not begun and can be taken back.

mod actors;
#[cfg(any(test, feature = "simulation"))]
mod audit;
mod callers;
mod cycles;
mod dispatch;
mod handover;
mod lifecycle;
mod promises;
mod reports;
mod resources;
mod streams;
mod task_queues;
mod waits;
mod workers;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use brokerd_protocol::Handle;
use brokerd_protocol::reports::TaskTotals;
use brokerd_protocol::tasks::header;
use serde::{Deserialize, Serialize};

use self::actors::Actor;
pub use self::promises::fulfil;
use self::resources::Needs;
use self::task_queues::TaskQueue;
use self::waits::Wait;
use crate::ids::{ClientId, QueueId, RefId, TaskId, TaskQueueId, WaitId};
use crate::objects::{Context, Message, TASK_COST, Watcher};
use crate::queues::Queues;
use crate::table::Table;
use crate::time::{Clock, Time, Timer};

#[derive(Default, Serialize, Deserialize)]
pub struct Scheduler {
    tasks: Table<TaskId, Task>,
    task_queues: Table<TaskQueueId, TaskQueue>,
    by_name: BTreeMap<String, TaskQueueId>,
    /// How many names the task queues and their functions have, all together.
    names: u64,
    workers: BTreeMap<WorkerId, Worker>,
    actors: BTreeMap<RefId, Actor>,
    actor_names: BTreeMap<String, RefId>,
    /// The actors and callers for which a call that was held back may be next.
    dirty_callers: BTreeSet<(RefId, u64)>,
    /// How much of each GPU is granted, in any pool.
    gpus_in_use: BTreeMap<String, u64>,
    /// Each with its reader.
    streams: BTreeMap<TaskId, (ClientId, QueueId)>,
    ended_streams: Vec<QueueId>,
    /// How many tasks are in task queues.
    queued: usize,
    totals: TaskTotals,
    waits: Table<WaitId, Wait>,
    /// The waits that running tasks make.
    task_waits: BTreeSet<(TaskId, WaitId)>,
    /// The waits whose next value is on the disk.
    awaiting_disk: BTreeSet<WaitId>,
    /// Where a task may have to be assigned.
    dirty_queues: Vec<TaskQueueId>,
    dirty_workers: BTreeSet<WorkerId>,
    review_at: Option<Time>,
    /// Every cycle of tasks runs through one of these.
    suspects: BTreeSet<TaskId>,
    next_cycle_search: Time,
}

#[derive(Serialize, Deserialize)]
struct Task {
    /// Its first result's.
    handle: Handle,
    /// The arguments. Its first contained handles are the inputs.
    message: Message,
    inputs: usize,
    /// Those that it still owes.
    results: Vec<RefId>,
    code: Option<RefId>,
    queue: TaskQueueId,
    /// The smallest runs first.
    rank: i64,
    max_attempts: u32,
    stage: Stage,
    /// The number of the client that has submitted it.
    caller: u64,
    needs: Option<Box<Needs>>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Stage {
    /// For inputs. With none missing, it is a call that is held back, or it lacks resources.
    Waiting {
        missing: usize,
    },
    Queued,
    Assigned(WorkerId),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct WorkerId {
    client: ClientId,
    inbox: QueueId,
}

#[derive(Default, Serialize, Deserialize)]
struct Worker {
    task_queues: Vec<TaskQueueId>,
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

    /// Whether a message in an inbox is this task's copy. Its headers name it.
    fn has_copy(&self, message: &Message) -> bool {
        self.message.headers().encoded() == message.headers().encoded()
    }

    fn cost(&self) -> u64 {
        TASK_COST + self.needs.as_ref().map_or(0, |it| it.cost())
    }

    fn is_last_attempt(&self) -> bool {
        self.message.failures + 1 >= self.max_attempts
    }
}

impl Scheduler {
    pub fn count_tasks(&self) -> usize {
        self.tasks.len()
    }

    pub fn count_actors(&self) -> usize {
        self.actors.values().filter(|it| !it.is_dead() && !it.is_for_task).count()
    }

    /// Assigns all that can be. False if nothing has changed since the last call.
    #[inline]
    pub fn advance(&mut self, cx: &mut Context, queues: &mut Queues) -> bool {
        self.is_dirty().then(|| self.dispatch(cx, queues)).is_some()
    }

    #[inline]
    fn is_dirty(&self) -> bool {
        !(self.dirty_queues.is_empty()
            && self.dirty_workers.is_empty()
            && self.dirty_callers.is_empty()
            && self.ended_streams.is_empty())
    }

    /// For [`Notice::Settled`](crate::objects::Notice::Settled).
    pub fn settled(&mut self, cx: &mut Context, watcher: Watcher, reference: RefId) {
        match watcher {
            Watcher::Actor(id) => self.recheck_actor(id),
            Watcher::Task(id) => self.input_settled(cx, id, reference),
            Watcher::Wait(id) => self.wake_wait(cx, id),
        }
    }

    /// For [`Timer::Tasks`].
    pub fn review(&mut self, cx: &mut Context, queues: &mut Queues) {
        self.review_at = None;
        self.relieve_slow_workers(cx, queues);
        self.review_unserved(cx);
        self.break_cycles(cx);
    }

    fn plan_review(&mut self, clock: &mut Clock, within: Duration) {
        clock.plan_by(&mut self.review_at, clock.now() + within, Timer::Tasks);
    }

    /// Whether memory for `client` would only add to tasks that wait. If those could take all of
    /// it, none would be left for the results that free them.
    pub fn has_backlog_for(&self, client: ClientId) -> bool {
        let running: usize = self.workers.values().map(|it| it.assigned.len().min(it.slots)).sum();
        (self.queued > 0 || (1..self.tasks.len()).contains(&running))
            && !self.is_running_tasks(client)
    }

    #[track_caller]
    fn worker(&mut self, id: WorkerId) -> &mut Worker {
        self.workers.get_mut(&id).expect("the broker keeps no stale key")
    }

    fn workers_of(&self, client: ClientId) -> impl Iterator<Item = (&WorkerId, &Worker)> {
        self.workers.range(
            WorkerId { client, inbox: QueueId(0) }..=WorkerId { client, inbox: QueueId(u64::MAX) },
        )
    }

    fn is_running_tasks(&self, client: ClientId) -> bool {
        self.workers_of(client).any(|(_, worker)| !worker.assigned.is_empty())
    }

    /// How many tasks a client is running, unless it is no worker that could run any.
    pub fn tasks_run_by(&self, client: ClientId) -> Option<usize> {
        let workers = self.workers_of(client).filter(|(_, it)| it.slots > 0);
        workers.map(|(_, it)| it.assigned.len().min(it.slots)).reduce(|a, b| a + b)
    }

    /// The client of each wait for references that has no timeout.
    pub fn blocked_clients(&self) -> impl Iterator<Item = ClientId> {
        let waits = self.waits.values().filter(|it| it.blocks(it.caller.client, false));
        waits.map(|it| it.caller.client)
    }

    fn is_there(&self, watcher: &Watcher) -> bool {
        match *watcher {
            Watcher::Actor(id) => self.actors.contains_key(&id),
            Watcher::Task(id) => self.tasks.get(id).is_some(),
            Watcher::Wait(id) => self.waits.get(id).is_some(),
        }
    }
}
