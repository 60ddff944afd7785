//! This part's records for the next daemon. They come after those of the references.

use brokerd_handover::{self as record, Record};
use brokerd_protocol::{Handle, Request};

use super::actors::{Actor, Life};
use super::dispatch::STALLED;
use super::resources::{Holder, Needs, Supply};
use super::waits::{Goal, Wait};
use super::{Scheduler, Stage, Task, Worker, WorkerId};
use crate::export::Export;
use crate::ids::{ClientId, QueueId, RefId, TaskId};
use crate::objects::Objects;
use crate::time::Clock;

impl Scheduler {
    pub fn export(&self, out: &mut Export) {
        out.record(Record::TaskTotals(self.totals.clone()));
        for queue in self.task_queues.values() {
            if let Some(Supply { totals, gpus, .. }) = queue.supply.as_deref() {
                let (pool, totals, gpus) = (&*queue.name, totals.0.clone(), gpus.clone());
                out.record(Record::Supply(record::Supply { pool, totals, gpus }));
            }
        }
        self.actors.iter().for_each(|(&id, actor)| self.export_actor(out, id, actor));
        for (id, worker @ &Worker { slots, window, finished, .. }) in &self.workers {
            let served = worker.task_queues.iter().map(|&it| &self.task_queues[it]);
            let functions = served.clone().filter(|it| !it.is_pool).map(|it| &*it.name).collect();
            let (pool, cancellations) =
                (served.clone().find_map(|it| it.pool()), worker.cancellations.map(|it| it.0));
            let (client, inbox) = (id.client.0, id.inbox.0);
            out.record(Record::Worker(record::Worker {
                client,
                inbox,
                functions,
                pool,
                cancellations,
                slots,
                window,
                finished,
                actor: self.actor_served_by(worker).map(|id| id.0),
            }));
            worker
                .assigned
                .iter()
                .for_each(|&task| self.export_task(out, task, Some((client, inbox))));
        }
        // A call must come after those that hold it back.
        let unassigned =
            self.tasks.iter().filter(|(_, it)| !matches!(it.stage, Stage::Assigned(_)));
        let mut unassigned: Vec<_> = unassigned.map(|(id, task)| (task.rank, id)).collect();
        unassigned.sort_unstable();
        unassigned.into_iter().for_each(|(_, task)| self.export_task(out, task, None));
        for &Wait { caller, ref refs, goal, task, .. } in self.waits.values() {
            let task = task
                .filter(|&id| self.is_run_by(id, caller.client))
                .map(|id| self.tasks[id].handle);
            let (refs, timeout) = (refs.clone(), out.timeout(caller));
            match goal {
                Goal::Values { .. } => out.request(caller, Request::Fetch { refs, timeout, task }),
                Goal::Readiness { count, .. } => {
                    out.request(caller, Request::Wait { refs, count, timeout, task })
                }
            }
        }
    }

    fn export_actor(&self, out: &mut Export, id: RefId, it: &Actor) {
        out.record(Record::Actor(Box::new(record::Actor {
            id: id.0,
            class: &it.class,
            name: it.name.as_deref(),
            keeper: it.keeper.0,
            orders: it.orders.map(|id| id.0),
            constructor: it.constructor.map(|ids| ids.map(|id| id.0)),
            needs: it
                .needs
                .as_ref()
                .map(|(pool, needs)| (&*self.task_queues[*pool].name, needs.0.clone())),
            gpus: self.grant_of(Holder::Actor(id)).cloned(),
            rank: it.rank,
            is_detached: it.is_detached,
            is_for_task: it.is_for_task,
            inputs: it.inputs.iter().map(|it| it.0).collect(),
            restarts: it.restarts,
            max_restarts: it.max_restarts,
            life: match it.life {
                Life::Unstarted => record::Life::Unstarted,
                Life::Lacking => record::Life::Lacking,
                Life::Starting => record::Life::Starting,
                Life::Constructing(result) => record::Life::Constructing(result.0),
                Life::Alive => record::Life::Alive,
                Life::Lost => record::Life::Lost,
                Life::Dead(cause) => record::Life::Dead(cause.0),
            },
            has_process: it.has_process,
        })));
    }

    fn import_actor(&mut self, objects: &mut Objects, it: &record::Actor<'_>) {
        let id = RefId(it.id);
        let actor = Actor {
            queue: self.queue_for_actor(objects, id).expect("it was within the limits"),
            class: it.class.into(),
            name: it.name.map(Into::into),
            keeper: ClientId(it.keeper),
            orders: it.orders.map(QueueId),
            constructor: it.constructor.map(|ids| ids.map(RefId)),
            needs: it
                .needs
                .as_ref()
                .map(|(pool, needs)| (self.by_name[*pool], Needs(needs.clone()))),
            rank: it.rank,
            is_detached: it.is_detached,
            is_for_task: it.is_for_task,
            inputs: it.inputs.iter().copied().map(brokerd_protocol::Handle).collect(),
            restarts: it.restarts,
            max_restarts: it.max_restarts,
            life: match it.life {
                record::Life::Unstarted => Life::Unstarted,
                record::Life::Lacking => Life::Lacking,
                record::Life::Starting => Life::Starting,
                record::Life::Constructing(result) => Life::Constructing(RefId(result)),
                record::Life::Alive => Life::Alive,
                record::Life::Lost => Life::Lost,
                record::Life::Dead(cause) => Life::Dead(RefId(cause)),
            },
            has_process: it.has_process,
            held_back: Default::default(),
            interrupted: Vec::new(),
        };
        self.add_actor(objects, id, actor);
        it.gpus.iter().for_each(|gpus| self.add_grant(Holder::Actor(id), gpus.clone()));
        if self.actors[&id].life == Life::Lacking {
            self.await_resources(Holder::Actor(id));
        }
    }

    fn export_task(&self, out: &mut Export, id: TaskId, worker: Option<(u64, u64)>) {
        let (task, actor) = (&self.tasks[id], self.task_queues[self.tasks[id].queue].actor);
        out.record(Record::Task(Box::new(record::Task {
            handle: task.handle.0,
            function: task.function(),
            pool: self.task_queues[task.queue].pool(),
            arguments: task.message.export(),
            inputs: task.inputs,
            results: task.results.iter().map(|id| id.0).collect(),
            code: task.code.map(|id| id.0),
            rank: task.rank,
            max_attempts: task.max_attempts,
            worker,
            caller: task.caller,
            actor: actor.map(|id| id.0),
            is_interrupted: actor.is_some_and(|it| self.actors[&it].interrupted.contains(&id)),
            needs: task.needs.as_ref().map(|it| it.0.clone()),
            is_granted: self.grant_of(Holder::Task(id)).is_some(),
            stream: self.streams.get(&id).map(|(reader, queue)| (reader.0, queue.0)),
        })));
    }

    pub fn import(&mut self, objects: &mut Objects, clock: &mut Clock, record: &Record<'_>) {
        match *record {
            Record::TaskTotals(ref totals) => self.totals = totals.clone(),
            Record::Supply(ref it) => {
                let pool =
                    self.queue_named(objects, it.pool, true).expect("it was within the limits");
                self.set_supply(
                    objects,
                    pool,
                    Supply::of(Needs(it.totals.clone()), it.gpus.clone()),
                );
            }
            Record::Actor(ref it) => self.import_actor(objects, it),
            Record::Worker(ref it @ record::Worker { slots, window, finished, .. }) => {
                let task_queues = match it.actor {
                    Some(actor) => vec![self.actors[&RefId(actor)].queue],
                    None => self
                        .queues_for(objects, &it.functions, it.pool)
                        .expect("they were within the limits"),
                };
                let (cancellations, progress_at) = (it.cancellations.map(QueueId), clock.now());
                let worker = Worker {
                    task_queues,
                    cancellations,
                    slots,
                    window,
                    progress_at,
                    finished,
                    ..Worker::default()
                };
                self.add_worker(objects, worker_id((it.client, it.inbox)), worker);
                self.plan_review(clock, STALLED);
            }
            Record::Task(ref it) => self.import_task(objects, clock, it),
            _ => {}
        }
    }

    fn import_task(&mut self, objects: &mut Objects, clock: &mut Clock, it: &record::Task<'_>) {
        let (actor, worker) = (it.actor.map(RefId), it.worker.map(worker_id));
        let queue = match actor.map(|id| self.actors[&id].queue) {
            Some(queue) => self.list_function(objects, queue, it.function).map(|()| queue),
            None => self.queue_for(objects, it.function, it.pool),
        };
        let queue = queue.expect("it was within the limits");
        self.count_task(objects, queue, it.function, 1);
        // These have had their inputs, and must not wait in line again.
        let is_ready = it.is_granted || it.is_interrupted;
        let unassigned =
            if is_ready { Stage::Queued } else { Stage::Waiting { missing: it.inputs } };
        let task = Task {
            handle: Handle(it.handle),
            message: objects.import_message(&it.arguments),
            inputs: it.inputs,
            results: it.results.iter().copied().map(RefId).collect(),
            code: it.code.map(RefId),
            queue,
            rank: it.rank,
            max_attempts: it.max_attempts,
            stage: worker.map_or(unassigned, Stage::Assigned),
            caller: it.caller,
            needs: it.needs.clone().map(|needs| Box::new(Needs(needs))),
        };
        let id = self.add_task(objects, clock, task);
        match worker {
            Some(worker) => self.worker(worker).assigned.push_back(id),
            None if is_ready => self.queue_task(clock, id),
            None => {}
        }
        if it.is_granted {
            self.add_grant(Holder::Task(id), Vec::new());
        }
        actor
            .filter(|_| it.is_interrupted)
            .inspect(|&actor| self.actor(actor).interrupted.push(id));
        it.stream.inspect(|&(reader, queue)| {
            self.add_stream(objects, id, ClientId(reader), QueueId(queue))
        });
        self.suspect(clock, id);
    }
}

fn worker_id((client, inbox): (u64, u64)) -> WorkerId {
    WorkerId { client: ClientId(client), inbox: QueueId(inbox) }
}
