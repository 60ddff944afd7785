//! This part's records for the next daemon. They come after those of the references.

use brokerd_handover::{self as record, Record};
use brokerd_protocol::{Handle, Request};

use super::dispatch::STALLED;
use super::waits::{Goal, Wait};
use super::{Scheduler, Stage, Task, Worker, WorkerId};
use crate::export::Export;
use crate::ids::{ClientId, QueueId, RefId};
use crate::objects::Objects;
use crate::time::Clock;

impl Scheduler {
    pub fn export(&self, out: &mut Export) {
        out.record(Record::TaskTotals(self.totals.clone()));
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
            }));
            worker
                .assigned
                .iter()
                .for_each(|&task| self.export_task(out, &self.tasks[task], Some((client, inbox))));
        }
        let unassigned =
            self.tasks.values().filter(|task| !matches!(task.stage, Stage::Assigned(_)));
        unassigned.for_each(|task| self.export_task(out, task, None));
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

    fn export_task(&self, out: &mut Export, task: &Task, worker: Option<(u64, u64)>) {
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
        })));
    }

    pub fn import(&mut self, objects: &mut Objects, clock: &mut Clock, record: &Record<'_>) {
        let worker_id =
            |(client, inbox)| WorkerId { client: ClientId(client), inbox: QueueId(inbox) };
        match *record {
            Record::TaskTotals(ref totals) => self.totals = totals.clone(),
            Record::Worker(ref it @ record::Worker { slots, window, finished, .. }) => {
                let task_queues = self
                    .queues_for(objects, &it.functions, it.pool)
                    .expect("they were within the limits");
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
            Record::Task(ref it) => {
                let record::Task { inputs, rank, max_attempts, .. } = **it;
                let queue = self
                    .queue_for(objects, it.function, it.pool)
                    .expect("it was within the limits");
                self.count_task(objects, queue, it.function, 1);
                let (handle, message, code) =
                    (Handle(it.handle), objects.import_message(&it.arguments), it.code.map(RefId));
                let (results, worker) =
                    (it.results.iter().copied().map(RefId).collect(), it.worker.map(worker_id));
                let stage = worker.map_or(Stage::Waiting { missing: inputs }, Stage::Assigned);
                let task = Task {
                    handle,
                    message,
                    inputs,
                    results,
                    code,
                    queue,
                    rank,
                    max_attempts,
                    stage,
                };
                let id = self.add_task(objects, clock, task);
                worker.inspect(|&worker| self.worker(worker).assigned.push_back(id));
                self.suspect(clock, id);
            }
            _ => {}
        }
    }
}
