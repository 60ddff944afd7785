//! Task queues: one for each function that workers know by name, for each pool and for each actor.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use brokerd_protocol::error;
use brokerd_protocol::limits::{MAX_FUNCTIONS, NO_WORKER_TIMEOUT};
use brokerd_protocol::tasks::CONSTRUCTOR;
use serde::{Deserialize, Serialize};

use super::resources::{Holder, Supply};
use super::{Scheduler, WorkerId};
use crate::Result;
use crate::ids::{Held, RefId, TaskId, TaskQueueId};
use crate::names::check_name;
use crate::objects::{Context, Objects};
use crate::queues::Queues;
use crate::time::Time;

/// What the name of a function or pool counts against the budget.
pub(super) const NAME_COST: u64 = 512;

/// A pool with more functions than this forgets those that have no task.
const LISTED_FUNCTIONS: u64 = 64;

const UNSERVED_REVIEW: Duration = Duration::from_millis(250);

#[derive(Default, Serialize, Deserialize)]
pub(super) struct TaskQueue {
    pub name: String,
    /// Nobody joins a pool that has ended, so its tasks do not wait for that.
    pub is_pool: bool,
    /// With the number of each one's tasks.
    pub functions: BTreeMap<String, u64>,
    pub workers: BTreeSet<WorkerId>,
    /// By rank.
    pub queued: BTreeMap<i64, TaskId>,
    /// Its tasks in all stages.
    pub tasks: u64,
    /// Since when tasks have been queued with no worker to run them.
    pub unserved_since: Option<Time>,
    pub is_dirty: bool,
    pub actor: Option<RefId>,
    pub supply: Option<Box<Supply>>,
}

impl TaskQueue {
    pub fn pool(&self) -> Option<&str> {
        (self.is_pool && self.actor.is_none()).then_some(&self.name)
    }

    #[inline]
    pub fn is_contended(&self) -> bool {
        self.supply.as_ref().is_some_and(|it| it.is_contended())
    }

    pub fn is_unused(&self) -> bool {
        let has_actors =
            self.actor.is_some() || self.supply.as_ref().is_some_and(|it| it.actors > 0);
        self.tasks == 0 && self.workers.is_empty() && !has_actors
    }
}

/// A function that has a task queue of its own counts twice.
fn name_limit(objects: &Objects) -> u64 {
    (objects.budget() / 8 / NAME_COST).min(2 * MAX_FUNCTIONS as u64)
}

impl Scheduler {
    /// The one for tasks of `function`. If it stays without tasks or workers, it goes at the flush.
    pub(super) fn queue_for(
        &mut self,
        objects: &mut Objects,
        function: &str,
        pool: Option<&str>,
    ) -> Result<TaskQueueId> {
        let id = self.queue_named(objects, pool.unwrap_or(function), pool.is_some())?;
        self.list_function(objects, id, function).map(|()| id)
    }

    pub(super) fn queue_for_actor(
        &mut self,
        objects: &mut Objects,
        actor: RefId,
    ) -> Result<TaskQueueId> {
        let name = format!("actor {}", Held::Ref(actor).handle());
        if self.by_name.contains_key(&name) {
            return Err(error!(Conflict, "a function or a pool is named {name:?}; try again"));
        }
        let id = self.queue_named(objects, &name, true)?;
        self.list_function(objects, id, CONSTRUCTOR)?;
        self.task_queues[id].actor = Some(actor);
        Ok(id)
    }

    pub(super) fn list_function(
        &mut self,
        objects: &mut Objects,
        id: TaskQueueId,
        function: &str,
    ) -> Result<()> {
        if !self.task_queues[id].functions.contains_key(function) {
            self.add_name(objects, "function name", function)?;
            self.task_queues[id].functions.insert(function.into(), 0);
        }
        Ok(())
    }

    pub(super) fn queue_named(
        &mut self,
        objects: &mut Objects,
        name: &str,
        is_pool: bool,
    ) -> Result<TaskQueueId> {
        match self.by_name.get(name) {
            Some(&id) if self.task_queues[id].actor.is_some() => {
                return Err(error!(Conflict, "{name:?} is an actor's; choose another name"));
            }
            Some(&id) if self.task_queues[id].is_pool == is_pool => return Ok(id),
            Some(_) => {
                return Err(error!(Conflict, "{name:?} cannot name both a function and a pool"));
            }
            None => {
                self.add_name(objects, if is_pool { "pool name" } else { "function name" }, name)?
            }
        }
        let id = self.task_queues.insert(TaskQueue {
            name: name.into(),
            is_pool,
            ..TaskQueue::default()
        });
        self.by_name.insert(name.into(), id);
        self.mark_dirty(id);
        Ok(id)
    }

    fn add_name(&mut self, objects: &mut Objects, field: &str, name: &str) -> Result<()> {
        check_name(field, name)?;
        if self.names >= name_limit(objects) {
            let what = format!("{} functions and pools", name_limit(objects) / 2);
            return Err(error!(
                Limit,
                "there are {what}, the limit for this arena size; end some workers"
            ));
        }
        self.names += 1;
        objects.charge(None, NAME_COST);
        Ok(())
    }

    /// Counts a task into its queue, or with -1 out of it. With 0, its submission has failed.
    pub(super) fn count_task(
        &mut self,
        objects: &mut Objects,
        id: TaskQueueId,
        function: &str,
        change: i64,
    ) {
        let (queue, listed) =
            (&mut self.task_queues[id], LISTED_FUNCTIONS.min(name_limit(objects) / 8));
        queue.tasks = queue.tasks.saturating_add_signed(change);
        let Some(tasks) = queue.functions.get_mut(function) else { return };
        *tasks = tasks.saturating_add_signed(change);
        if *tasks == 0
            && queue.is_pool
            && queue.functions.len() as u64 > listed
            && function != CONSTRUCTOR
        {
            queue.functions.remove(function);
            self.names -= 1;
            objects.refund(None, NAME_COST);
        }
    }

    pub(super) fn mark_dirty(&mut self, id: TaskQueueId) {
        if !std::mem::replace(&mut self.task_queues[id].is_dirty, true) {
            self.dirty_queues.push(id);
        }
    }

    pub(super) fn advance_queue(&mut self, cx: &mut Context, queues: &mut Queues, id: TaskQueueId) {
        // What an actor's step leads to may be another step.
        if let Some(actor) = self.task_queues[id].actor {
            self.task_queues[id].is_dirty = false;
            self.advance_actor(cx, queues, actor);
            self.dirty_workers.extend(&self.task_queues[id].workers);
            if self.task_queues[id].actor.is_none() {
                self.mark_dirty(id);
            }
            return;
        }
        let queue = &mut self.task_queues[id];
        if !queue.workers.is_empty() {
            self.dirty_workers.extend(&queue.workers);
        } else if queue.is_pool {
            self.fail_unserved(cx, id);
        } else if queue.queued.is_empty() {
            queue.unserved_since = None;
        } else {
            queue.unserved_since.get_or_insert(cx.env.now());
            self.plan_review(cx.env.clock, UNSERVED_REVIEW);
        }
        self.grant_resources(cx, queues, id);
        let queue = &mut self.task_queues[id];
        queue.is_dirty = false;
        if queue.is_unused() {
            let names = 1 + queue.functions.len() as u64;
            cx.objects.refund(None, queue.supply.as_ref().map_or(0, |it| it.cost()));
            self.by_name.remove(&queue.name);
            self.task_queues.remove(id);
            self.names -= names;
            cx.objects.refund(None, names * NAME_COST);
        }
    }

    pub(super) fn review_unserved(&mut self, cx: &mut Context) {
        let unserved =
            self.task_queues.iter().filter_map(|(id, it)| Some((id, it.unserved_since?)));
        for (id, since) in unserved.collect::<Vec<_>>() {
            if cx.env.now() - since >= NO_WORKER_TIMEOUT {
                self.fail_unserved(cx, id);
            } else {
                self.plan_review(cx.env.clock, UNSERVED_REVIEW);
            }
        }
    }

    fn fail_unserved(&mut self, cx: &mut Context, id: TaskQueueId) {
        self.task_queues[id].unserved_since = None;
        let queue = &self.task_queues[id];
        let lacking =
            queue.supply.iter().flat_map(|it| it.waiting.values()).flat_map(|it| it.values());
        let lacking =
            lacking.filter_map(|it| if let Holder::Task(id) = *it { Some(id) } else { None });
        for task in queue.queued.values().copied().chain(lacking).collect::<Vec<_>>() {
            let function = self.tasks[task].function();
            let error = if self.task_queues[id].is_pool {
                error!(WorkerLost, "the pool that was to run {function:?} has ended")
            } else {
                error!(
                    NotFound,
                    "no worker has had the function {function:?} for {NO_WORKER_TIMEOUT:?}; start \
                     one, and see `brokerctl tasks` for the functions there are"
                )
            };
            self.fail_task(cx.objects, task, &error);
        }
    }

    pub fn count_workers(&self, function: &str) -> u64 {
        let queue = self.by_name.get(function).map(|&id| &self.task_queues[id]);
        queue.filter(|queue| !queue.is_pool).map_or(0, |queue| queue.workers.len() as u64)
    }
}
