//! Workers coming and going.

use brokerd_protocol::limits::MAX_SLOTS;
use brokerd_protocol::tasks::Resource;
use brokerd_protocol::{Handle, error};

use super::resources::Supply;
use super::{Scheduler, Worker, WorkerId};
use crate::Result;
use crate::ids::{ClientId, Held, QueueId, RefId, TaskQueueId};
use crate::objects::{Context, Objects};
use crate::queues::Queues;

/// What a worker counts against the budget for each task queue that it serves.
pub(super) const MEMBER_COST: u64 = 64;

fn check_slots(slots: u32) -> Result<usize> {
    let error = || error!(Limit, "{slots} tasks at once are over a worker's limit of {MAX_SLOTS}");
    Some(slots as usize).filter(|&slots| slots <= MAX_SLOTS).ok_or_else(error)
}

impl Scheduler {
    /// The task queues of a worker that has these functions, and is in this pool.
    pub fn queues_for(
        &mut self,
        objects: &mut Objects,
        functions: &[&str],
        pool: Option<&str>,
    ) -> Result<Vec<TaskQueueId>> {
        let ids = functions.iter().map(|function| self.queue_for(objects, function, None));
        let mut ids = ids.collect::<Result<Vec<_>>>()?;
        ids.extend(pool.map(|pool| self.queue_named(objects, pool, true)).transpose()?);
        ids.sort_unstable();
        ids.dedup();
        match ids.len() as u64 {
            0 => Err(error!(Invalid, "a worker needs a function or a pool")),
            // Like a queue, a worker may be what empties a full arena.
            1..=16 => Ok(ids),
            len => objects.check_fits(len * MEMBER_COST).map(|()| ids),
        }
    }

    /// Gives a pool its resources, unless it has some.
    pub fn provide(
        &mut self,
        objects: &mut Objects,
        pool: &str,
        resources: &[Resource<'_>],
        gpus: &[&str],
    ) -> Result<()> {
        let supply = Supply::new(resources, gpus)?;
        let found = self.by_name.get(pool).filter(|&&id| self.task_queues[id].pool().is_some());
        let &id = found
            .ok_or_else(|| error!(NotFound, "there is no pool {pool:?}; enlist in it first"))?;
        if self.task_queues[id].supply.is_some() {
            return Err(error!(Conflict, "pool {pool:?} has its resources already"));
        }
        self.set_supply(objects, id, supply);
        Ok(())
    }

    /// Makes a worker for these task queues, and returns its inbox.
    pub fn enlist(
        &mut self,
        cx: &mut Context,
        queues: &mut Queues,
        client: ClientId,
        task_queues: Vec<TaskQueueId>,
        slots: u32,
        cancellations: Option<Handle>,
    ) -> Result<QueueId> {
        let (slots, progress_at) = (check_slots(slots)?, cx.env.now());
        let cancellations = cancellations.map(|queue| queues.find_managed(queue)).transpose()?;
        let inbox = queues.create_inbox(cx, client)?;
        let worker = Worker { task_queues, cancellations, slots, progress_at, ..Worker::default() };
        let actor = self.actor_served_by(&worker);
        self.add_worker(cx.objects, WorkerId { client, inbox }, worker);
        actor.inspect(|&actor| self.construct(cx, actor));
        Ok(inbox)
    }

    pub(super) fn add_worker(&mut self, objects: &mut Objects, id: WorkerId, worker: Worker) {
        objects.charge(None, worker.task_queues.len() as u64 * MEMBER_COST);
        worker
            .cancellations
            .into_iter()
            .chain([id.inbox])
            .for_each(|it| objects.add_hold(Held::Queue(it)));
        for &queue in &worker.task_queues {
            self.task_queues[queue].workers.insert(id);
            self.task_queues[queue].unserved_since = None;
            self.recheck_resources(queue);
        }
        self.workers.insert(id, worker);
        self.dirty_workers.insert(id);
    }

    pub(super) fn actor_served_by(&self, worker: &Worker) -> Option<RefId> {
        self.task_queues[*worker.task_queues.first()?].actor
    }

    pub(super) fn find_worker(&self, client: ClientId, handle: Handle) -> Result<WorkerId> {
        match Held::from_handle(handle) {
            Some(Held::Queue(inbox)) if self.workers.contains_key(&WorkerId { client, inbox }) => {
                Ok(WorkerId { client, inbox })
            }
            _ => Err(error!(Stale, "this client has no worker {handle}")),
        }
    }

    pub fn set_slots(
        &mut self,
        cx: &mut Context,
        queues: &mut Queues,
        client: ClientId,
        worker: Handle,
        slots: u32,
    ) -> Result<()> {
        let (id, slots) = (self.find_worker(client, worker)?, check_slots(slots)?);
        let worker = self.worker(id);
        (worker.slots, worker.window) = (slots, 0);
        if worker.assigned.len() > slots {
            self.take_back_tasks(cx, queues, id);
        }
        self.dirty_workers.insert(id);
        for at in 0..self.workers[&id].task_queues.len() {
            self.recheck_resources(self.workers[&id].task_queues[at]);
        }
        Ok(())
    }

    pub fn retire(
        &mut self,
        cx: &mut Context,
        queues: &mut Queues,
        client: ClientId,
        worker: Handle,
    ) -> Result<()> {
        self.find_worker(client, worker).map(|id| self.remove_worker(cx, queues, id))
    }

    pub fn disconnect(&mut self, cx: &mut Context, queues: &mut Queues, client: ClientId) {
        let ids: Vec<WorkerId> = self.workers_of(client).map(|(&id, _)| id).collect();
        ids.into_iter().for_each(|id| self.remove_worker(cx, queues, id));
        self.lose_keeper(cx, queues, client);
        self.end_streams_to(client);
    }

    pub(super) fn remove_worker(&mut self, cx: &mut Context, queues: &mut Queues, id: WorkerId) {
        self.take_back_tasks(cx, queues, id);
        queues.shut_down(cx, id.inbox, true);
        let Some(worker) = self.workers.remove(&id) else { return };
        cx.objects.refund(None, worker.task_queues.len() as u64 * MEMBER_COST);
        for &queue in &worker.task_queues {
            self.task_queues[queue].workers.remove(&id);
            self.mark_dirty(queue);
        }
        let begun = worker.assigned.iter().copied();
        match self.actor_served_by(&worker) {
            Some(actor) => self.lose_worker(cx, queues, actor, begun),
            None => begun.for_each(|task| self.retry_task(cx, task, id.client, "was lost")),
        }
        worker
            .cancellations
            .into_iter()
            .chain([id.inbox])
            .for_each(|it| cx.objects.drop_hold(Held::Queue(it)));
    }
}
