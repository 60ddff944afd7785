//! The order of an actor's calls. Each caller's run in its order, so a call that waits for an input
//! holds back the later ones of its caller, and no others.

use super::{Scheduler, Stage, Task};
use crate::ids::{RefId, TaskId};
use crate::time::Clock;

impl Scheduler {
    /// Queues a new call, unless it has to be held back.
    pub(super) fn add_call(&mut self, clock: &mut Clock, actor: RefId, id: TaskId) {
        let Task { caller, rank, stage, queue, .. } = self.tasks[id];
        if stage == (Stage::Waiting { missing: 0 }) && self.first_held_back(actor, caller).is_none()
        {
            return self.queue_task(clock, id);
        }
        self.actor(actor).held_back.insert((caller, rank, id));
        // The actor may be dead.
        self.mark_dirty(queue);
    }

    fn first_held_back(&self, actor: RefId, caller: u64) -> Option<(u64, i64, TaskId)> {
        let mut later = self.actors[&actor].held_back.range((caller, i64::MIN, TaskId(0))..);
        later.next().copied().filter(|it| it.0 == caller)
    }

    /// The call that holds this one back.
    pub(super) fn call_before(&self, id: TaskId) -> Option<TaskId> {
        let Task { caller, rank, queue, .. } = self.tasks[id];
        let actor = &self.actors[&self.task_queues[queue].actor?];
        let before = actor.held_back.range(..(caller, rank, id)).next_back();
        before.filter(|it| it.0 == caller).map(|it| it.2)
    }

    /// Queues the calls that nothing holds back any more.
    pub(super) fn release_calls(&mut self, clock: &mut Clock) {
        while let Some((actor, caller)) = self.dirty_callers.pop_first() {
            while self.actors.contains_key(&actor)
                && let Some(first @ (.., id)) = self.first_held_back(actor, caller)
                && self.tasks[id].stage == (Stage::Waiting { missing: 0 })
            {
                self.actor(actor).held_back.remove(&first);
                self.queue_task(clock, id);
            }
        }
    }

    /// A call has been removed.
    pub(super) fn forget_call(&mut self, actor: RefId, id: TaskId, task: &Task) {
        if self.actor(actor).held_back.remove(&(task.caller, task.rank, id)) {
            self.dirty_callers.insert((actor, task.caller));
        }
    }
}
