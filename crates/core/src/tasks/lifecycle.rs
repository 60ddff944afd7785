//! A task's life: submitted, then finished, cancelled, or failed by an input or a lost worker.

use std::time::Duration;

use brokerd_protocol::limits::MAX_BATCH;
use brokerd_protocol::tasks::{Fulfilment, Job, Value, header};
use brokerd_protocol::{Error, Handle, Headers, Post, error};

use super::{Stage, TASK_COST, Task, WorkerId};
use crate::holds::Held;
use crate::message::{Body, Message};
use crate::queue::Phase;
use crate::refs::{Owner, Watcher};
use crate::table::{ClientId, LineId, RefId, TaskId};
use crate::{Broker, Host, Result};

const DEFAULT_MAX_ATTEMPTS: u32 = 3;

fn headers_of(job: &Job<'_>) -> Vec<u8> {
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

impl<H: Host> Broker<H> {
    /// A task that is refused fails its results, so a submission needs no answer.
    pub(crate) fn submit(&mut self, client: ClientId, job: Job<'_>) -> Result<()> {
        let results = job.results.clone();
        self.accept_task(client, job).inspect_err(|error| {
            for handle in results {
                if let Ok(id) = self.promise_of(client, handle) {
                    self.break_promise(id, error);
                }
            }
        })
    }

    fn accept_task(&mut self, client: ClientId, job: Job<'_>) -> Result<()> {
        let (results, code, line) = match self.check_job(client, &job) {
            Ok(checked) => checked,
            Err(error) => {
                self.ignore_value(client, job.arguments);
                return Err(error);
            }
        };
        let (headers, inputs) = (headers_of(&job), job.inputs.len());
        let refs = [job.inputs, job.arguments.refs].concat();
        let checked = self.check_value(client, Value { refs, ..job.arguments }, &headers);
        self.count_task(line, job.function, checked.is_ok().into());
        let mut message = checked?;
        message.since = self.state.now;
        self.state.memory.charge_message(&message);
        self.state.memory.books += TASK_COST;
        code.into_iter().for_each(|id| self.retain(Held::Ref(id)));

        // What a task submits goes first, newest first, so that few tasks wait for others at once.
        let (serial, scheduler) = (self.state.next_serial() as i64, &mut self.state.scheduler);
        let rank = if scheduler.is_running_tasks(client) { -serial } else { serial };
        scheduler.totals.submitted += 1;
        let id = scheduler.tasks.insert(Task {
            handle: job.results[0],
            message,
            inputs,
            results,
            code,
            line,
            rank,
            max_attempts: job.max_attempts.unwrap_or(DEFAULT_MAX_ATTEMPTS),
            stage: Stage::Waiting { missing: inputs },
        });
        let mut may_wait_for_itself = false;
        for position in 0..job.results.len() {
            let result = self.state.scheduler.tasks[id].results[position];
            may_wait_for_itself |= self.state.refs.cells[result].is_watched();
            self.pass_promise(result, id);
        }
        if inputs == 0 {
            self.queue_task(id);
        }
        for root in self.inputs_of(id) {
            let owner = self.state.refs.cells[root].owner();
            may_wait_for_itself |= owner == Some(Owner::Task(id));
            match owner {
                Some(_) => self.watch(root, Watcher::Task(id)),
                None => self.input_settled(id, root),
            }
        }
        if may_wait_for_itself {
            self.suspect_task(id);
        }
        Ok(())
    }

    /// Its results, its code and its line.
    fn check_job(
        &mut self,
        client: ClientId,
        job: &Job<'_>,
    ) -> Result<(Vec<RefId>, Option<RefId>, LineId)> {
        let results = job.results.iter().map(|&handle| self.promise_of(client, handle));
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
        let refs = job.inputs.len() + job.arguments.refs.len();
        if refs > MAX_BATCH {
            return Err(error!(
                Limit,
                "a task with {refs} references is over the limit of {MAX_BATCH}; store some in lists"
            ));
        }
        job.inputs.iter().try_for_each(|&handle| self.find_ref(handle).map(drop))?;
        let code = job.code.map(|handle| self.find_code(handle)).transpose()?;
        Ok((results, code, self.line_for(job.function, job.pool)?))
    }

    /// The cells that a task's inputs stand for.
    pub(super) fn inputs_of(&mut self, id: TaskId) -> Vec<RefId> {
        let task = &self.state.scheduler.tasks[id];
        let inputs = task.message.refs()[..task.inputs].to_vec();
        let root =
            |held| if let Held::Ref(input) = held { Some(self.resolve(input)) } else { None };
        inputs.into_iter().filter_map(root).collect()
    }

    pub(crate) fn input_settled(&mut self, id: TaskId, input: RefId) {
        let Some(Task { stage: Stage::Waiting { missing }, results, .. }) =
            self.state.scheduler.tasks.get_mut(id)
        else {
            return;
        };
        if self.state.refs.cells[input].has_failed() {
            for result in std::mem::take(results) {
                // A cell that is settled leads to no other, so this is no cycle.
                let _ = self.alias(result, input);
                self.let_go_of_ref(result);
            }
            self.state.scheduler.totals.failed += 1;
            return self.remove_task(id);
        }
        *missing -= 1;
        if *missing == 0 {
            self.queue_task(id);
        }
    }

    pub(super) fn queue_task(&mut self, id: TaskId) {
        let scheduler = &mut self.state.scheduler;
        let task = &mut scheduler.tasks[id];
        task.stage = Stage::Queued;
        let line = task.line;
        scheduler.lines[line].queued.insert(task.rank, id);
        scheduler.queued += 1;
        scheduler.stir_line(line);
        self.suspect_task(id);
    }

    /// The task that a worker of `client` runs under this handle.
    pub(crate) fn find_running_task(&self, client: ClientId, handle: Handle) -> Result<TaskId> {
        let owner = self.find_ref(handle).ok().and_then(|id| self.state.refs.cells[id].owner());
        if let Some(Owner::Task(id)) = owner
            && let Stage::Assigned(worker) = self.state.scheduler.tasks[id].stage
            && worker.client == client
        {
            return Ok(id);
        }
        Err(error!(Cancelled, "the task {handle} has been cancelled, or has ended"))
    }

    /// A worker has run a task, and says what has become of each result.
    pub(crate) fn complete(
        &mut self,
        client: ClientId,
        worker: Handle,
        task: Handle,
        results: Vec<Fulfilment<'_>>,
        run_time: Option<Duration>,
    ) -> Result<()> {
        let id = self.unassign(client, worker, task, run_time);
        let owed = id.as_ref().map_or(0, |&id| self.state.scheduler.tasks[id].results.len());
        let given = results.len();
        if given != owed {
            results.into_iter().for_each(|result| self.ignore_value(client, result.value));
            let (id, error) = (id?, error!(Invalid, "a worker gave {given} results, not {owed}"));
            // One that was cancelled owes none.
            self.state.scheduler.totals.failed += u64::from(owed > 0);
            self.fail_results(id, &error);
            self.remove_task(id);
            return if owed > 0 { Err(error) } else { Ok(()) };
        }
        let (id, mut failed) = (id?, false);
        let cells = std::mem::take(&mut self.state.scheduler.tasks[id].results);
        for (cell, result) in cells.into_iter().zip(results) {
            failed |= result.failure.is_some() | self.keep_promise(client, cell, result).is_err();
            self.let_go_of_ref(cell);
        }
        let totals = &mut self.state.scheduler.totals;
        *if failed { &mut totals.failed } else { &mut totals.finished } += u64::from(owed > 0);
        self.remove_task(id);
        Ok(())
    }

    /// A worker gives a task up, as a failed attempt.
    pub(crate) fn abandon(&mut self, client: ClientId, worker: Handle, task: Handle) -> Result<()> {
        let id = self.unassign(client, worker, task, None)?;
        self.retry_task(id, client, "gave it up");
        Ok(())
    }

    /// An attempt has ended because of what the worker's `client` `did`.
    pub(super) fn retry_task(&mut self, id: TaskId, client: ClientId, did: &str) {
        let task = &mut self.state.scheduler.tasks[id];
        if task.results.is_empty() {
            return self.remove_task(id);
        }
        if task.is_last_attempt() {
            let (function, attempts) = (task.function(), task.max_attempts);
            let worker = self.state.clients[client].label();
            let error = error!(
                WorkerLost,
                "the worker that ran {function:?}, {worker}, {did} in attempt {attempts} of {attempts}"
            );
            return self.fail_task(id, &error);
        }
        task.message.failures += 1;
        self.state.scheduler.totals.retried += 1;
        self.queue_task(id);
    }

    /// Fails the task that owes a reference, unless it has begun and `running` ones are spared.
    pub(crate) fn cancel_task(&mut self, result: Handle, running: bool) -> Result<u64> {
        let root = self.resolve(self.find_ref(result)?);
        let Some(Owner::Task(id)) = self.state.refs.cells[root].owner() else { return Ok(0) };
        if let Stage::Assigned(worker) = self.state.scheduler.tasks[id].stage {
            self.take_back_tasks(worker);
        }
        let task = &self.state.scheduler.tasks[id];
        let (stage, handle) = (task.stage, task.handle);
        if matches!(stage, Stage::Assigned(_)) && !running {
            return Ok(0);
        }
        let error = error!(Cancelled, "the task {:?} was cancelled", task.function());
        self.fail_results(id, &error);
        self.fail_waits_of(id, &error);
        self.state.scheduler.totals.cancelled += 1;
        match stage {
            Stage::Assigned(worker) => self.tell_of_cancellation(worker, handle),
            _ => self.remove_task(id),
        }
        Ok(1)
    }

    fn tell_of_cancellation(&mut self, worker: WorkerId, task: Handle) {
        if let Some(queue) = self.state.scheduler.worker(worker).cancellations
            && self.state.queues[queue].phase == Phase::Open
        {
            let body = Body::Inline(task.to_string().into_bytes().into());
            self.enqueue(queue, Message::new(&Post::default(), body, Vec::new()), Duration::ZERO);
        }
    }

    /// Ends a task that no worker has.
    pub(super) fn fail_task(&mut self, id: TaskId, error: &Error) {
        self.state.scheduler.totals.failed += 1;
        self.fail_results(id, error);
        self.remove_task(id);
    }

    fn fail_results(&mut self, id: TaskId, error: &Error) {
        for result in std::mem::take(&mut self.state.scheduler.tasks[id].results) {
            self.break_promise(result, error);
            self.let_go_of_ref(result);
        }
    }

    /// Forgets a task that owes nothing and that no worker has.
    pub(super) fn remove_task(&mut self, id: TaskId) {
        let scheduler = &mut self.state.scheduler;
        let Some(task) = scheduler.tasks.remove(id) else { return };
        let line = &mut scheduler.lines[task.line];
        if task.stage == Stage::Queued {
            line.queued.remove(&task.rank);
            scheduler.queued -= 1;
        }
        if line.workers.is_empty() {
            scheduler.stir_line(task.line);
        }
        self.count_task(task.line, task.function(), -1);
        self.state.memory.refund(TASK_COST);
        self.discard(task.message);
        task.code.into_iter().for_each(|code| self.let_go_of_ref(code));
    }
}
