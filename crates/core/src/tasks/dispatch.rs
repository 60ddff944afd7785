//! Which worker gets which task.
//!
//! Idle workers are served first. A worker whose tasks are quick is also assigned some in advance,
//! and loses those again as soon as it is slow, so they never wait long behind a slow task.

use std::mem;
use std::time::Duration;

use brokerd_protocol::{Handle, error};

use super::{Stage, WorkerId};
use crate::holds::Held;
use crate::message::Body;
use crate::queue::Phase;
use crate::table::{ClientId, TaskId};
use crate::{Broker, Host, Result};

/// A task that takes longer gains little from being sent ahead.
const QUICK: Duration = Duration::from_micros(500);

/// A worker that finishes nothing for this long is assigned no more in advance, and loses what it
/// was if another is idle.
const STALLED: Duration = Duration::from_millis(3);

/// After this long it loses that in any case, so that later tasks cannot pass it for ever.
const STUCK: Duration = Duration::from_millis(50);

const MAX_WINDOW: usize = 64;

impl<H: Host> Broker<H> {
    pub(crate) fn dispatch(&mut self) {
        while let Some(line) = self.state.scheduler.stirred_lines.pop() {
            self.advance_line(line);
        }
        let workers = mem::take(&mut self.state.scheduler.stirred_workers);
        for in_advance in [false, true] {
            let mut hungry: Vec<WorkerId> = workers.iter().copied().collect();
            while !hungry.is_empty() {
                hungry.retain(|&worker| self.assign_next(worker, in_advance));
            }
        }
    }

    /// False if the worker has enough, or there is nothing for it.
    fn assign_next(&mut self, id: WorkerId, in_advance: bool) -> bool {
        let (scheduler, now) = (&mut self.state.scheduler, self.state.now);
        let Some(worker) = scheduler.workers.get_mut(&id) else { return false };
        let is_moving = worker.slots > 0 && now - worker.progress_at < STALLED;
        let capacity = worker.slots + if in_advance && is_moving { worker.window } else { 0 };
        if worker.assigned.len() >= capacity || self.state.queues[id.inbox].phase != Phase::Open {
            return false;
        }
        let fronts =
            worker.lines.iter().filter_map(|&it| scheduler.lines[it].queued.first_key_value());
        let Some((_, &next)) = fronts.min() else { return false };
        if worker.assigned.is_empty() {
            worker.progress_at = now;
        }
        worker.assigned.push_back(next);
        let task = &mut scheduler.tasks[next];
        scheduler.lines[task.line].queued.pop_first();
        scheduler.queued -= 1;
        task.stage = Stage::Assigned(id);

        let copy = task.message.clone();
        // The last attempt takes the arguments with it, so that the worker may write to them.
        let given_away = task.message.object().filter(|_| task.is_last_attempt());
        if given_away.is_some() {
            task.message.body = Body::Inline(Box::default());
        }
        copy.for_each_hold(|held| self.retain(held));
        given_away.into_iter().for_each(|object| self.let_go(Held::Object(object)));
        self.enqueue(id.inbox, copy, Duration::ZERO);
        // A wait that an earlier attempt left with the same client counts as this task's again.
        self.suspect_task(next);
        if in_advance {
            self.plan_task_review(STALLED);
        }
        true
    }

    /// Returns the tasks that a worker has not begun to their lines.
    pub(super) fn take_back_tasks(&mut self, id: WorkerId) {
        if self.state.queues[id.inbox].load.items == 0 {
            return;
        }
        self.close_lanes(id.inbox, |_| true);
        let copies: Vec<_> =
            std::iter::from_fn(|| self.state.queues[id.inbox].pop_oldest()).collect();
        for copy in copies.into_iter().rev() {
            let scheduler = &mut self.state.scheduler;
            let is_its = |&task: &TaskId| scheduler.tasks[task].has_copy(&copy);
            if let Some(position) = scheduler.workers[&id].assigned.iter().rposition(is_its)
                && let Some(task) = scheduler.worker(id).assigned.remove(position)
            {
                self.restore_task(task, &copy.body);
            }
            self.discard(copy);
        }
        self.state.scheduler.stirred_workers.insert(id);
    }

    fn restore_task(&mut self, id: TaskId, body: &Body) {
        let task = &mut self.state.scheduler.tasks[id];
        if task.results.is_empty() {
            return self.remove_task(id);
        }
        let gave_it_away = task.message.object().is_none() && task.message.size() == 0;
        if gave_it_away && let &Body::Object { id: object, .. } = body {
            task.message.body = body.clone();
            self.retain(Held::Object(object));
        }
        self.queue_task(id);
    }

    /// Takes a task from the worker that has run it.
    pub(super) fn unassign(
        &mut self,
        client: ClientId,
        worker: Handle,
        task: Handle,
        run_time: Option<Duration>,
    ) -> Result<TaskId> {
        let id = self.find_worker(client, worker)?;
        let (scheduler, now) = (&mut self.state.scheduler, self.state.now);
        let assigned = &scheduler.workers[&id].assigned;
        let position = assigned.iter().position(|&it| scheduler.tasks[it].handle == task);
        scheduler.stirred_workers.insert(id);
        let worker = scheduler.worker(id);
        let task = position
            .and_then(|position| worker.assigned.remove(position))
            .ok_or_else(|| error!(Stale, "this worker has no task {task}"))?;
        // By the daemon's own clock, no task on a busy machine would look quick.
        let was_quick = run_time.is_some_and(|run_time| run_time < QUICK);
        worker.progress_at = now;
        worker.window =
            if was_quick { (2 * worker.window + 1).min(MAX_WINDOW) } else { worker.window / 4 };
        worker.finished += 1;
        // Slow tasks must not be left to queue up behind each other.
        if worker.window == 0 && worker.assigned.len() > worker.slots {
            self.take_back_tasks(id);
        }
        Ok(task)
    }

    pub(super) fn relieve_slow_workers(&mut self) {
        let workers = self.state.scheduler.workers.iter();
        let loaded = workers.filter(|(_, worker)| worker.assigned.len() > worker.slots);
        for id in loaded.map(|(&id, _)| id).collect::<Vec<_>>() {
            let (scheduler, worker) = (&self.state.scheduler, &self.state.scheduler.workers[&id]);
            let peers = worker.lines.iter().flat_map(|&line| &scheduler.lines[line].workers);
            let mut peers = peers.map(|peer| &scheduler.workers[peer]);
            let has_idle_peer = peers.any(|peer| peer.assigned.len() < peer.slots);
            if self.state.now - worker.progress_at < if has_idle_peer { STALLED } else { STUCK } {
                self.plan_task_review(STALLED);
            } else {
                self.take_back_tasks(id);
            }
        }
    }
}
