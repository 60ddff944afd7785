//! What the scheduler tells about itself.

use brokerd_protocol::reports::{
    FunctionInfo, ObjectInfo, Page, SchedulerInfo, TaskInfo, WorkerInfo,
};
use brokerd_protocol::wire::micros;

use super::{Scheduler, Stage, TaskQueue, WorkerId};
use crate::ids::{Held, RefId, TaskId};
use crate::objects::{Context, Owner};
use crate::queues::Queues;

/// How many of the inputs that a task waits for a listing names.
const NAMED_INPUTS: usize = 32;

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
        let lack = if self.task_queues[task.queue].workers.is_empty() {
            ", and no worker has it"
        } else {
            ""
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
            info.workers.extend((row.slots > 0 || row.running > 0).then_some(row));
        }
        info.waiting = self.tasks.len() as u64 - info.queued - info.running;
        for queue in self.by_name.values().map(|&id| &self.task_queues[id]) {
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
        info.pool = self.task_queues[task.queue].pool().map(Into::into);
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
