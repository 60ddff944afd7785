//! What the scheduler tells about itself.

use brokerd_protocol::reports::{
    ActorInfo, FunctionInfo, ObjectInfo, Page, ResourceInfo, SchedulerInfo, TaskInfo, WorkerInfo,
};
use brokerd_protocol::tasks::header;
use brokerd_protocol::wire::micros;

use super::actors::{Actor, Life};
use super::resources::{Holder, as_units};
use super::{Scheduler, Stage, TaskQueue, WorkerId};
use crate::ids::{Held, RefId, TaskId, TaskQueueId};
use crate::objects::{Context, Owner};
use crate::queues::Queues;

/// How many of the inputs that a task waits for a listing names.
const NAMED_INPUTS: usize = 32;

impl Life {
    fn state(self) -> &'static str {
        match self {
            Self::Lacking => "waiting for resources",
            Self::Unstarted | Self::Starting | Self::Constructing(_) | Self::Lost => "starting",
            Self::Alive => "alive",
            Self::Dead(_) => "dead",
        }
    }
}

impl Scheduler {
    fn state_of(&self, cx: &mut Context, queues: &mut Queues, id: TaskId) -> &'static str {
        let task = &self.tasks[id];
        let inbox = match task.stage {
            Stage::Waiting { .. } => return "waiting",
            Stage::Queued => return "queued",
            Stage::Assigned(_) if task.results.is_empty() => return "cancelled",
            Stage::Assigned(worker) => worker.inbox,
        };
        let is_in_inbox =
            queues.size(cx, inbox) > 0 && queues.messages(inbox).any(|it| task.has_copy(it));
        if is_in_inbox { "queued" } else { "running" }
    }

    /// Why a promise has not been kept yet, in words.
    pub(super) fn why_owed(&self, cx: &mut Context, queues: &mut Queues, owner: Owner) -> String {
        let id = match owner {
            Owner::Client(id) => return format!("{} has promised it", cx.env.clients[id]),
            Owner::Task(id) => id,
        };
        let (task, state) = (&self.tasks[id], self.state_of(cx, queues, id));
        let queue = &self.task_queues[task.queue];
        let lack = match queue.actor.map(|it| self.actors[&it].life) {
            Some(life) => format!(", and its actor is {}", life.state()),
            None if queue.workers.is_empty() => ", and no worker has it".into(),
            None if task.stage == (Stage::Waiting { missing: 0 }) => " for resources".into(),
            None if task.stage == Stage::Queued && queue.is_contended() => {
                ", and others hold the processors".into()
            }
            None => String::new(),
        };
        format!("its task {:?} is {state}{lack}", task.function())
    }

    pub fn describe_object(&self, cx: &mut Context, queues: &mut Queues, id: RefId) -> ObjectInfo {
        let (mut info, owner) = cx.objects.describe(id);
        if let Some(Owner::Task(task)) = owner {
            info.state = self.state_of(cx, queues, task).into();
        }
        info
    }

    pub fn describe(&self, cx: &mut Context, queues: &mut Queues) -> SchedulerInfo {
        let mut info = SchedulerInfo::default();
        (info.queued, info.totals) = (self.queued as u64, self.totals.clone());
        for (&id, worker) in &self.workers {
            let row = self.worker_info(cx, queues, id);
            info.running += row.running;
            info.queued += worker.assigned.len() as u64 - row.running;
            // One without slots only keeps its pool open.
            let is_listed =
                (row.slots > 0 || row.running > 0) && self.actor_served_by(worker).is_none();
            info.workers.extend(is_listed.then_some(row));
        }
        info.waiting = self.tasks.len() as u64 - info.queued - info.running;
        info.actors =
            self.actors.iter().map(|(&id, it)| self.actor_info(cx, queues, id, it)).collect();
        info.resources = self.by_name.values().flat_map(|&id| self.resources_of(id)).collect();
        let served = self.by_name.values().map(|&id| &self.task_queues[id]);
        for queue in served.filter(|queue| queue.actor.is_none()) {
            let workers =
                queue.workers.iter().filter(|id| self.workers[id].slots > 0).count() as u64;
            for name in queue.functions.keys() {
                let mut row = FunctionInfo::default();
                (row.name, row.pool, row.workers) =
                    (name.clone(), queue.pool().map(Into::into), workers);
                info.functions.push(row);
            }
        }
        info
    }

    fn actor_info(
        &self,
        cx: &mut Context,
        queues: &mut Queues,
        id: RefId,
        actor: &Actor,
    ) -> ActorInfo {
        let (queue, mut info) = (&self.task_queues[actor.queue], ActorInfo::default());
        (info.handle, info.class, info.name) =
            (Held::Ref(id).handle(), actor.class.clone(), actor.name.clone());
        (info.state, info.detached, info.restarts) =
            (actor.life.state().into(), actor.is_detached, actor.restarts);
        if let Some(worker) = queue.workers.first().map(|&it| self.worker_info(cx, queues, it)) {
            (info.pid, info.running, info.finished) =
                (Some(worker.pid), worker.running, worker.finished);
        }
        info.mailbox = queue.tasks - info.running;
        info.gpus = self.grant_of(Holder::Actor(id)).cloned().unwrap_or_default();
        if let Life::Dead(cause) = actor.life {
            info.error = cx
                .objects
                .reference(cause)
                .value()
                .and_then(|it| it.header(header::MESSAGE))
                .map(Into::into);
        }
        info
    }

    fn resources_of(&self, pool: TaskQueueId) -> Vec<ResourceInfo> {
        let TaskQueue { name: pool_name, supply: Some(supply), .. } = &self.task_queues[pool]
        else {
            return Vec::new();
        };
        let used = self.used_in(pool, supply);
        let row = |(name, &total): (&String, &u64)| {
            let mut info = ResourceInfo::default();
            (info.pool, info.name) = (pool_name.clone(), name.clone());
            (info.total, info.used) =
                (as_units(total), as_units(used.get(&**name).copied().unwrap_or(0)));
            info.waiting = supply
                .waiting
                .iter()
                .filter(|it| it.0.of(name) > 0)
                .map(|it| it.1.len() as u64)
                .sum();
            info
        };
        supply.totals.0.iter().filter(|it| *it.1 > 0).map(row).collect()
    }

    fn worker_info(&self, cx: &mut Context, queues: &mut Queues, id: WorkerId) -> WorkerInfo {
        let (worker, mut info) = (&self.workers[&id], WorkerInfo::default());
        info.running = (worker.assigned.len() as u64).saturating_sub(queues.size(cx, id.inbox));
        let (client, served) = (
            &cx.env.clients[id.client],
            worker.task_queues.iter().map(|&it| &self.task_queues[it]),
        );
        (info.client, info.pid, info.name) =
            (client.number, client.peer.pid, client.peer.name.clone());
        info.pool = served.clone().find_map(TaskQueue::pool).map(Into::into);
        info.functions = served.filter(|queue| !queue.is_pool).count() as u64;
        (info.slots, info.finished) = (worker.slots as u64, worker.finished);
        info
    }

    pub fn list(&self, cx: &mut Context, queues: &mut Queues, from: u64) -> Page<TaskInfo> {
        let (ids, next) = self.tasks.page(from);
        Page { rows: ids.into_iter().map(|id| self.task_info(cx, queues, id)).collect(), next }
    }

    fn task_info(&self, cx: &mut Context, queues: &mut Queues, id: TaskId) -> TaskInfo {
        let (task, mut info) = (&self.tasks[id], TaskInfo::default());
        (info.handle, info.function) = (task.handle, task.function().into());
        info.state = self.state_of(cx, queues, id).into();
        let actor = self.task_queues[task.queue].actor;
        let for_task = actor.map(|it| &self.actors[&it]).filter(|it| it.is_for_task);
        let pool = for_task.and_then(|it| it.needs.as_ref()).map_or(task.queue, |it| it.0);
        info.pool = self.task_queues[pool].pool().map(Into::into);
        info.actor = actor.map(|it| Held::Ref(it).handle());
        (info.attempt, info.age_us) =
            (task.message.failures + 1, micros(cx.env.now() - task.message.since));
        info.waits_for = if let Stage::Assigned(worker) = task.stage {
            info.worker = Some(cx.env.clients[worker.client].number);
            let awaited = self.waits_of(id).flat_map(|wait| self.waits[wait].awaited(cx.objects).0);
            awaited.map(|it| Held::Ref(it).handle()).take(NAMED_INPUTS).collect()
        } else {
            let inputs = task.message.refs().iter().zip(task.inputs(cx.objects));
            let missing = inputs.filter(|&(_, root)| cx.objects.reference(root).owner().is_some());
            missing.map(|(input, _)| input.handle()).take(NAMED_INPUTS).collect()
        };
        info
    }
}
