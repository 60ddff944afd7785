//! A task's life: submitted, then finished, cancelled, or failed by an input or a lost worker.

use std::mem;
use std::time::Duration;

use brokerd_protocol::limits::MAX_BATCH;
use brokerd_protocol::tasks::{FORCED, Fulfilment, GPU, Job, Value, header};
use brokerd_protocol::{Error, Handle, Headers, error};

use super::actors::CONSTRUCTOR_RANK;
use super::promises::{keep_promise, receive_value};
use super::resources::{Holder, Needs};
use super::{Scheduler, Stage, Task, Worker, WorkerId};
use crate::Result;
use crate::ids::{ClientId, Held, QueueId, RefId, TaskId, TaskQueueId};
use crate::objects::{Context, Message, Objects, Owner, Watcher};
use crate::queues::Queues;
use crate::time::Clock;

const DEFAULT_MAX_ATTEMPTS: u32 = 3;

/// What a job names.
struct Checked {
    results: Vec<RefId>,
    code: Option<RefId>,
    queue: TaskQueueId,
    needs: Option<Box<Needs>>,
    stream: Option<QueueId>,
}

pub(super) fn headers_of(job: &Job<'_>) -> Vec<u8> {
    let numbers = [
        (header::TASK, job.results.first().map(|handle| handle.0)),
        (header::CODE, job.code.map(|handle| handle.0)),
        (header::INPUTS, Some(job.inputs.len() as u64).filter(|&len| len > 0)),
        (header::RETURNS, Some(job.results.len() as u64).filter(|&len| len > 1)),
    ];
    let texts = numbers.map(|(name, number)| Some((name, number?.to_string())));
    let texts = texts.iter().flatten().map(|(name, text)| (*name, text.as_str()));
    Headers::encode([(header::FUNCTION, job.function)].into_iter().chain(texts))
}

impl Task {
    /// The references that its inputs stand for.
    pub(super) fn inputs(&self, objects: &mut Objects) -> Vec<RefId> {
        let root = |held: &Held| {
            if let Held::Ref(input) = *held { Some(objects.resolve(input)) } else { None }
        };
        self.message.refs()[..self.inputs].iter().filter_map(root).collect()
    }
}

impl Scheduler {
    /// A task that is refused fails its results, so a submission needs no answer.
    pub fn submit(
        &mut self,
        cx: &mut Context,
        queues: &mut Queues,
        client: ClientId,
        job: Job,
    ) -> Result<()> {
        let (results, stream) = (job.results.clone(), job.stream);
        self.accept_task(cx, queues, client, job).inspect_err(|error| {
            if let Some(Ok(queue)) = stream.map(|it| queues.find_managed(it)) {
                queues.shut_down(cx, queue, false);
            }
            for handle in results {
                if let Ok(id) = cx.objects.find_promise(client, handle) {
                    cx.objects.break_promise(id, error);
                }
            }
        })
    }

    fn accept_task(
        &mut self,
        cx: &mut Context,
        queues: &mut Queues,
        client: ClientId,
        job: Job,
    ) -> Result<()> {
        let Checked { results, code, queue, needs, stream } =
            match self.check_job(cx.objects, queues, client, &job) {
                Ok(checked) => checked,
                Err(error) => {
                    cx.objects.ignore(&cx.env, client, &job.arguments.into());
                    return Err(error);
                }
            };
        let (headers, handle, inputs) = (headers_of(&job), job.results[0], job.inputs.len());
        let refs = [job.inputs, job.arguments.refs].concat();
        let message = receive_value(cx, queues, client, Value { refs, ..job.arguments }, &headers);
        self.count_task(cx.objects, queue, job.function, message.is_ok().into());
        let mut message = message?;
        (message.since, message.failures) = (cx.env.now(), job.failures);
        cx.objects.charge_message(&message);

        // What a task submits to its own workers goes first, newest first, so that few of their tasks
        // wait for others at once.
        let serial = cx.env.clock.next_serial() as i64;
        let is_call = job.actor.is_some();
        let is_nested = !is_call
            && self.workers_of(client).any(|(id, worker)| {
                !worker.assigned.is_empty()
                    && (needs.is_some() || self.task_queues[queue].workers.contains(id))
            });
        let rank = if is_nested { -serial } else { serial };
        let max_attempts =
            job.max_attempts.unwrap_or(if is_call { 1 } else { DEFAULT_MAX_ATTEMPTS });
        let (stage, caller) = (Stage::Waiting { missing: inputs }, cx.env.clients[client].number);
        self.totals.submitted += 1;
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
            caller,
            needs,
        };
        let id = self.add_task(cx.objects, cx.env.clock, task);
        stream.into_iter().for_each(|stream| self.add_stream(cx.objects, id, client, stream));
        Ok(())
    }

    /// Gives a task its results, and has it wait for its inputs unless it is assigned already.
    pub(super) fn add_task(
        &mut self,
        objects: &mut Objects,
        clock: &mut Clock,
        task: Task,
    ) -> TaskId {
        objects.charge(None, task.cost());
        let actor = self.task_queues[task.queue].actor;
        task.code.into_iter().chain(actor).for_each(|id| objects.add_hold(Held::Ref(id)));
        let (stage, id, mut may_wait_for_itself) = (task.stage, self.tasks.insert(task), false);
        for &result in &self.tasks[id].results {
            may_wait_for_itself |= !objects.reference(result).watchers().is_empty();
            objects.pass_promise(result, id);
        }
        if let (Some(actor), Stage::Waiting { .. }) = (actor, stage) {
            self.add_call(clock, actor, id);
        }
        match stage {
            Stage::Waiting { missing: 0 } if actor.is_none() => {
                self.queue_or_await_resources(clock, id)
            }
            Stage::Waiting { .. } => {
                for input in self.tasks[id].inputs(objects) {
                    may_wait_for_itself |=
                        objects.reference(input).owner() == Some(Owner::Task(id));
                    objects.watch(input, Watcher::Task(id), |it| self.is_there(it));
                }
            }
            Stage::Queued | Stage::Assigned(_) => {}
        }
        if may_wait_for_itself {
            self.suspect(clock, id);
        }
        id
    }

    fn check_job(
        &mut self,
        objects: &mut Objects,
        queues: &Queues,
        client: ClientId,
        job: &Job,
    ) -> Result<Checked> {
        let results = job.results.iter().map(|&handle| objects.find_promise(client, handle));
        let results = results.collect::<Result<Vec<_>>>()?;
        let has_duplicates = || {
            let mut sorted = results.clone();
            sorted.sort_unstable();
            sorted.windows(2).any(|pair| pair[0] == pair[1])
        };
        if results.is_empty() || (results.len() > 1 && has_duplicates()) {
            return Err(error!(
                Invalid,
                "a task needs at least one result, and a promise for each"
            ));
        }
        if job.max_attempts == Some(0) {
            return Err(error!(
                Invalid,
                "max_attempts cannot be 0; give at least 1, or leave it unset"
            ));
        }
        if job.failures >= job.max_attempts.unwrap_or(1).max(1) {
            let failures = job.failures;
            return Err(error!(
                Invalid,
                "a task with {failures} failures needs more `max_attempts`"
            ));
        }
        let refs = job.inputs.len() + job.arguments.refs.len();
        if refs > MAX_BATCH {
            let what = format!("a task with {refs} references");
            return Err(error!(
                Limit,
                "{what} is over the limit of {MAX_BATCH}; store some in lists"
            ));
        }
        job.inputs.iter().try_for_each(|&handle| objects.find_ref(handle).map(drop))?;
        let code = job.code.map(|handle| objects.find_code(handle)).transpose()?;
        let stream = job.stream.map(|queue| queues.find_managed(queue)).transpose()?;
        let needs = self.check_needs(job.pool, &job.needs)?.map(|(_, needs)| Box::new(needs));
        if let Some(needs) = &needs {
            if job.actor.is_some() || needs.of(GPU) > 0 {
                let why = "a call has its actor's resources, and only an actor can hold GPUs";
                return Err(error!(Invalid, "{:?} cannot have these needs: {why}", job.function));
            }
            objects.check_fits(needs.cost())?;
        }
        let queue = match job.actor {
            Some(actor) => {
                objects.find_ref(actor)?;
                let queue = self.actors[&self.find_actor(actor)?].queue;
                self.list_function(objects, queue, job.function).map(|()| queue)?
            }
            None => self.queue_for(objects, job.function, job.pool)?,
        };
        Ok(Checked { results, code, queue, needs, stream })
    }

    pub(super) fn input_settled(&mut self, cx: &mut Context, id: TaskId, input: RefId) {
        let Some(Task { stage: Stage::Waiting { missing }, rank, queue, caller, .. }) =
            self.tasks.get_mut(id)
        else {
            return;
        };
        if cx.objects.reference(input).has_failed() {
            return self.fail_like(cx.objects, id, input);
        }
        *missing -= 1;
        if *missing > 0 {
            return;
        }
        if let Some(actor) = self.task_queues[*queue].actor {
            self.dirty_callers.insert((actor, *caller));
            return;
        }
        // When memory is tight, a task that uses values up goes before those that only add some.
        if cx.objects.is_tight() {
            *rank = -rank.abs();
        }
        self.queue_or_await_resources(cx.env.clock, id);
    }

    fn queue_or_await_resources(&mut self, clock: &mut Clock, id: TaskId) {
        match self.tasks[id].needs {
            Some(_) if self.grant_of(Holder::Task(id)).is_none() => {
                self.await_resources(Holder::Task(id));
                if !self.task_waits.is_empty() {
                    self.suspect(clock, id);
                }
            }
            _ => self.queue_task(clock, id),
        }
    }

    pub(super) fn queue_task(&mut self, clock: &mut Clock, id: TaskId) {
        self.tasks[id].stage = Stage::Queued;
        let Task { queue, rank, .. } = self.tasks[id];
        self.task_queues[queue].queued.insert(rank, id);
        self.queued += 1;
        self.mark_dirty(queue);
        self.suspect(clock, id);
    }

    /// The task that a worker of `client` runs under this handle.
    pub(super) fn find_running(
        &self,
        objects: &Objects,
        client: ClientId,
        handle: Handle,
    ) -> Result<TaskId> {
        match objects.find_ref(handle).ok().and_then(|id| objects.reference(id).owner()) {
            Some(Owner::Task(id)) if self.is_run_by(id, client) => Ok(id),
            _ => Err(error!(Cancelled, "the task {handle} has been cancelled, or has ended")),
        }
    }

    pub(super) fn is_run_by(&self, id: TaskId, client: ClientId) -> bool {
        self.tasks
            .get(id)
            .is_some_and(|it| matches!(it.stage, Stage::Assigned(by) if by.client == client))
    }

    /// A worker has run a task, and says what has become of each result.
    pub fn complete(
        &mut self,
        cx: &mut Context,
        queues: &mut Queues,
        client: ClientId,
        [worker, task]: [Handle; 2],
        results: Vec<Fulfilment>,
        run_time: Option<Duration>,
    ) -> Result<()> {
        let id = self
            .find_worker(client, worker)
            .and_then(|it| self.unassign(cx, queues, it, task, run_time));
        let (given, owed) =
            (results.len(), id.as_ref().map_or(0, |&id| self.tasks[id].results.len()));
        if given != owed || owed == 0 {
            results.into_iter().for_each(|it| cx.objects.ignore(&cx.env, client, &it.value.into()));
            // One that was cancelled owes none.
            if owed == 0 {
                return id.map(|id| self.remove_task(cx.objects, id));
            }
            let error = error!(Invalid, "a worker gave {given} results, not {owed}");
            self.fail_task(cx.objects, id?, &error);
            return Err(error);
        }
        let (id, mut failed) = (id?, false);
        for (promise, result) in mem::take(&mut self.tasks[id].results).into_iter().zip(results) {
            failed |= result.failure.is_some()
                | keep_promise(cx, queues, client, promise, result).is_err();
            cx.objects.drop_hold(Held::Ref(promise));
        }
        *if failed { &mut self.totals.failed } else { &mut self.totals.finished } += 1;
        self.remove_task(cx.objects, id);
        Ok(())
    }

    /// A worker gives a task up, as a failed attempt.
    pub fn abandon(
        &mut self,
        cx: &mut Context,
        queues: &mut Queues,
        client: ClientId,
        [worker, task]: [Handle; 2],
    ) -> Result<()> {
        let worker = self.find_worker(client, worker)?;
        let id = self.unassign(cx, queues, worker, task, None)?;
        // A call that is tried again goes before those that were sent in advance.
        self.take_back_tasks(cx, queues, worker);
        self.retry_task(cx, id, client, "gave it up");
        Ok(())
    }

    /// Ends an attempt as failed. `did` says what the worker's `client` did, such as "gave it up",
    /// for the error after the last attempt.
    pub(super) fn retry_task(&mut self, cx: &mut Context, id: TaskId, client: ClientId, did: &str) {
        let task = &mut self.tasks[id];
        if task.results.is_empty() {
            self.remove_task(cx.objects, id);
        } else if task.is_last_attempt() {
            let (function, worker, last) =
                (task.function(), &cx.env.clients[client], task.max_attempts);
            let what = format!("the worker that ran {function:?}, {worker},");
            self.fail_task(
                cx.objects,
                id,
                &error!(WorkerLost, "{what} {did} in attempt {last} of {last}"),
            );
        } else {
            task.message.failures += 1;
            self.totals.retried += 1;
            self.queue_task(cx.env.clock, id);
        }
    }

    /// Fails the task that owes a reference, unless it has begun and `running` ones are spared. With
    /// `force`, its worker is told to end, even if the task has been cancelled before.
    pub fn cancel_task(
        &mut self,
        cx: &mut Context,
        queues: &mut Queues,
        result: Handle,
        [running, force]: [bool; 2],
    ) -> Result<u64> {
        let root = cx.objects.find_root(result)?;
        let Some(Owner::Task(id)) = cx.objects.reference(root).owner() else {
            let runs_it =
                |it: &Worker| it.assigned.iter().any(|&it| self.tasks[it].handle == result);
            let worker = force.then(|| self.workers.iter().find(|it| runs_it(it.1))).flatten();
            let worker = worker.map(|(&id, _)| id);
            worker.inspect(|&it| self.interrupt(cx, queues, it, result, true));
            return Ok(worker.is_some().into());
        };
        if let Stage::Assigned(worker) = self.tasks[id].stage {
            self.take_back_tasks(cx, queues, worker);
        }
        let Task { stage, handle, .. } = self.tasks[id];
        if matches!(stage, Stage::Assigned(_)) && !running {
            return Ok(0);
        }
        let error = error!(Cancelled, "the task {:?} was cancelled", self.tasks[id].function());
        self.fail_results(cx.objects, id, &error);
        self.fail_waits_of(cx, id, &error);
        self.end_stream(id);
        self.totals.cancelled += 1;
        let Stage::Assigned(worker) = stage else {
            return Ok(1).inspect(|_| self.remove_task(cx.objects, id));
        };
        self.interrupt(cx, queues, worker, handle, force);
        Ok(1)
    }

    fn interrupt(
        &mut self,
        cx: &mut Context,
        queues: &mut Queues,
        id: WorkerId,
        task: Handle,
        force: bool,
    ) {
        let Some(queue) = self.workers[&id].cancellations.filter(|&it| queues.is_open(it)) else {
            return;
        };
        let mut notice = Message::default();
        notice.set_inline(if force { FORCED.into() } else { task.to_string() }.as_bytes());
        queues.enqueue(cx, queue, notice, Duration::ZERO);
        // It must not begin another task, which its end would cost an attempt.
        if force {
            self.remove_worker(cx, queues, id);
        }
    }

    /// Ends a task that no worker has, with the failure that another reference stands for.
    pub(super) fn fail_like(&mut self, objects: &mut Objects, id: TaskId, failure: RefId) {
        for result in mem::take(&mut self.tasks[id].results) {
            // A reference that is settled leads to no other, so this is no cycle.
            let _ = objects.alias(result, failure);
            objects.drop_hold(Held::Ref(result));
        }
        self.totals.failed += 1;
        self.remove_task(objects, id);
    }

    /// Ends a task that no worker has.
    pub(super) fn fail_task(&mut self, objects: &mut Objects, id: TaskId, error: &Error) {
        self.totals.failed += 1;
        self.fail_results(objects, id, error);
        self.remove_task(objects, id);
    }

    fn fail_results(&mut self, objects: &mut Objects, id: TaskId, error: &Error) {
        for result in mem::take(&mut self.tasks[id].results) {
            objects.break_promise(result, error);
            objects.drop_hold(Held::Ref(result));
        }
    }

    /// Forgets a task that owes nothing and that no worker has.
    pub(super) fn remove_task(&mut self, objects: &mut Objects, id: TaskId) {
        if self.tasks.get(id).is_some_and(|task| task.needs.is_some()) {
            self.release_resources(Holder::Task(id));
        }
        let Some(task) = self.tasks.remove(id) else { return };
        let actor = self.task_queues[task.queue].actor;
        actor.inspect(|&actor| self.forget_call(actor, id, &task));
        self.recheck_resources(task.queue);
        self.end_stream(id);
        if task.stage == Stage::Queued {
            self.task_queues[task.queue].queued.remove(&task.rank);
            self.queued -= 1;
        }
        if self.task_queues[task.queue].workers.is_empty() || task.rank == CONSTRUCTOR_RANK {
            self.mark_dirty(task.queue);
        }
        self.count_task(objects, task.queue, task.function(), -1);
        objects.refund(None, task.cost());
        objects.discard(task.message);
        task.code.into_iter().chain(actor).for_each(|id| objects.drop_hold(Held::Ref(id)));
    }
}
