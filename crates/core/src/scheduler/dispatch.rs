//! Which worker gets which task.
//!
//! Idle workers are served first. A worker whose tasks are quick is also assigned some in advance,
//! and loses those again as soon as it is slow, so they never wait long behind a slow task.

use std::mem;
use std::time::Duration;

use brokerd_protocol::{Handle, error};

use super::{Scheduler, Stage, WorkerId};
use crate::Result;
use crate::ids::{Held, TaskId, TaskQueueId};
use crate::objects::{Body, Context, Message};
use crate::queues::Queues;

/// A task that takes longer gains little from being sent ahead.
const QUICK: Duration = Duration::from_micros(500);

/// A worker that finishes nothing for this long is assigned no more in advance. If another worker
/// is idle, the tasks that it has not begun are taken back.
pub(super) const STALLED: Duration = Duration::from_millis(3);

/// After this long they are taken back even if no worker is idle, so that later tasks cannot pass
/// them for ever.
const STUCK: Duration = Duration::from_millis(50);

const MAX_WINDOW: usize = 64;

impl Scheduler {
    pub(super) fn dispatch(&mut self, cx: &mut Context, queues: &mut Queues) {
        self.shut_down_streams(cx, queues);
        self.release_calls(cx.env.clock);
        while let Some(id) = self.dirty_queues.pop() {
            self.advance_queue(cx, queues, id);
        }
        let workers = mem::take(&mut self.dirty_workers);
        for in_advance in [false, true] {
            let mut wanting: Vec<WorkerId> = workers.iter().copied().collect();
            while !wanting.is_empty() {
                wanting.retain(|&worker| self.assign_next(cx, queues, worker, in_advance));
            }
        }
    }

    /// The first of a task queue with its rank, if that may go to a worker now.
    #[inline]
    pub(super) fn next_in(&self, id: TaskQueueId, has_slot: bool) -> Option<(i64, TaskId)> {
        let queue = &self.task_queues[id];
        let (&rank, &task) = queue.queued.first_key_value()?;
        let is_plain = self.tasks[task].needs.is_none();
        let may_go = match queue.actor {
            Some(actor) => self.actors[&actor].accepts(rank),
            None if is_plain && !queue.is_contended() => true,
            None => has_slot && (!is_plain || self.has_processor_for_plain(id)),
        };
        may_go.then_some((rank, task))
    }

    /// False if the worker has enough, or there is nothing for it.
    fn assign_next(
        &mut self,
        cx: &mut Context,
        queues: &mut Queues,
        id: WorkerId,
        in_advance: bool,
    ) -> bool {
        let (Some(worker), now) = (self.workers.get(&id), cx.env.now()) else { return false };
        let is_moving = worker.slots > 0 && now - worker.progress_at < STALLED;
        let capacity = worker.slots + if in_advance && is_moving { worker.window } else { 0 };
        if worker.assigned.len() >= capacity || !queues.is_open(id.inbox) {
            return false;
        }
        let has_slot = worker.assigned.len() < worker.slots;
        let fronts = worker.task_queues.iter().filter_map(|&it| self.next_in(it, has_slot));
        let Some((_, next)) = fronts.min() else { return false };
        let worker = self.worker(id);
        if worker.assigned.is_empty() {
            worker.progress_at = now;
        }
        worker.assigned.push_back(next);
        let task = &mut self.tasks[next];
        self.task_queues[task.queue].queued.pop_first();
        self.queued -= 1;
        task.stage = Stage::Assigned(id);

        if cx.objects.absent_bytes() > 0 {
            let inputs = task.inputs(cx.objects).into_iter();
            let blocks: Vec<_> =
                inputs.filter_map(|it| cx.objects.reference(it).value()?.block()).collect();
            cx.objects.recall_ahead(&mut cx.env, task.message.block().into_iter().chain(blocks));
        }
        let copy = task.message.clone();
        cx.objects.add_holds_of(&copy);
        // The last attempt takes the arguments with it, so that the worker may write to them.
        if let Some(block) = task.message.block().filter(|_| task.is_last_attempt()) {
            task.message.body = Body::default();
            cx.objects.drop_hold(Held::Block(block));
        }
        queues.enqueue(cx, id.inbox, copy, Duration::ZERO);
        // A wait that an earlier attempt left with the same client counts as this task's again.
        self.suspect(cx.env.clock, next);
        self.recheck_resources(self.tasks[next].queue);
        if in_advance {
            self.plan_review(cx.env.clock, STALLED);
        }
        true
    }

    /// Returns the tasks that a worker has not begun to their task queues.
    pub(super) fn take_back_tasks(&mut self, cx: &mut Context, queues: &mut Queues, id: WorkerId) {
        if queues.messages(id.inbox).next().is_none() {
            return;
        }
        for copy in queues.take_all(cx, id.inbox).into_iter().rev() {
            let position =
                self.workers[&id].assigned.iter().rposition(|&it| self.tasks[it].has_copy(&copy));
            if let Some(task) =
                position.and_then(|position| self.worker(id).assigned.remove(position))
            {
                self.restore_task(cx, task, &copy);
            }
            cx.objects.discard(copy);
        }
        self.dirty_workers.insert(id);
    }

    fn restore_task(&mut self, cx: &mut Context, id: TaskId, copy: &Message) {
        let task = &mut self.tasks[id];
        if task.results.is_empty() {
            return self.remove_task(cx.objects, id);
        }
        if let (None, Some(block)) = (task.message.block(), copy.block()) {
            task.message.body = copy.body.clone();
            cx.objects.add_hold(Held::Block(block));
        }
        self.queue_task(cx.env.clock, id);
    }

    /// Takes a task from the worker that has run it.
    pub(super) fn unassign(
        &mut self,
        cx: &mut Context,
        queues: &mut Queues,
        id: WorkerId,
        task: Handle,
        run_time: Option<Duration>,
    ) -> Result<TaskId> {
        let position =
            self.workers[&id].assigned.iter().position(|&it| self.tasks[it].handle == task);
        self.dirty_workers.insert(id);
        let worker = self.worker(id);
        let found = position.and_then(|position| worker.assigned.remove(position));
        let task = found.ok_or_else(|| error!(Stale, "this worker has no task {task}"))?;
        // The worker reports the time. The daemon's own measure would include waits for a processor,
        // so on a busy machine no task would look quick.
        let was_quick = run_time.is_some_and(|run_time| run_time < QUICK);
        worker.window =
            if was_quick { (2 * worker.window + 1).min(MAX_WINDOW) } else { worker.window / 4 };
        (worker.progress_at, worker.finished) = (cx.env.now(), worker.finished + 1);
        // Slow tasks must not be left to queue up behind each other.
        if worker.window == 0 && worker.assigned.len() > worker.slots {
            self.take_back_tasks(cx, queues, id);
        }
        Ok(task)
    }

    pub(super) fn relieve_slow_workers(&mut self, cx: &mut Context, queues: &mut Queues) {
        let loaded = self.workers.iter().filter(|(_, worker)| worker.assigned.len() > worker.slots);
        for id in loaded.map(|(&id, _)| id).collect::<Vec<_>>() {
            let worker = &self.workers[&id];
            let peers =
                worker.task_queues.iter().flat_map(|&queue| &self.task_queues[queue].workers);
            let has_idle_peer =
                peers.map(|peer| &self.workers[peer]).any(|it| it.assigned.len() < it.slots);
            if cx.env.now() - worker.progress_at < if has_idle_peer { STALLED } else { STUCK } {
                self.plan_review(cx.env.clock, STALLED);
            } else {
                self.take_back_tasks(cx, queues, id);
            }
        }
    }
}
