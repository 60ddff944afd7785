//! Running tasks.

use std::str::FromStr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use brokerd_protocol::limits::MAX_SLOTS;
use brokerd_protocol::tasks::{Fulfilment, header};
use brokerd_protocol::{Handle, Request, error};
use serde::Serialize;

use crate::claim::shorten;
use crate::connection::Connection;
use crate::promise::{Staged, post};
use crate::{Client, Envelope, Message, Outgoing, Queue, Ref, Result, TaskContext, blocking_forms};

/// What a worker runs, and how many tasks at once.
#[derive(Clone, Debug, Default)]
pub struct WorkerOptions {
    functions: Vec<String>,
    pool: Option<String>,
    slots: Option<u32>,
    cancellations: Option<Queue>,
    actor: Option<Handle>,
}

impl WorkerOptions {
    /// No functions yet, and one task at a time.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a function.
    #[must_use]
    pub fn function(mut self, name: &str) -> Self {
        self.functions.push(name.into());
        self
    }

    /// Joins a pool, and so takes any task that is [sent to it](crate::Function::pool).
    ///
    /// The tasks of a pool that has no member fail at once. A member without slots keeps it open.
    #[must_use]
    pub fn pool(self, name: &str) -> Self {
        Self { pool: Some(name.into()), ..self }
    }

    /// Becomes the one worker of the [actor](crate::Actor) with this handle, which it does not hold.
    #[must_use]
    pub fn actor(self, handle: Handle) -> Self {
        Self { actor: Some(handle), ..self }
    }

    /// See [`Worker::set_slots`].
    #[must_use]
    pub fn slots(self, slots: u32) -> Self {
        Self { slots: Some(slots), ..self }
    }

    /// Has the [handle](Task::handle) of a task that is cancelled while it runs put on `queue`, in
    /// decimal digits. After a [forced](Ref::cancel_by_force) one it is `end`, and the process should.
    #[must_use]
    pub fn cancellations(self, queue: &Queue) -> Self {
        Self { cancellations: Some(queue.clone()), ..self }
    }
}

impl Client {
    /// Becomes a worker that has these functions.
    pub fn worker(&self, functions: &[&str]) -> Result<Worker> {
        self.worker_with(
            &functions.iter().fold(WorkerOptions::new(), |all, name| all.function(name)),
        )
    }

    /// Becomes a worker.
    pub fn worker_with(&self, options: &WorkerOptions) -> Result<Worker> {
        let request = Request::Enlist {
            functions: options.functions.iter().map(String::as_str).collect(),
            pool: options.pool.as_deref(),
            slots: options.slots.unwrap_or(1),
            cancellations: options.cancellations.as_ref().map(Queue::handle),
            actor: options.actor,
        };
        Ok(Worker { inbox: Arc::new(Inbox(Queue::open(self.connection(), &request)?)) })
    }
}

/// Receives tasks, for as long as it or one of its tasks lives. Clones share its slots.
///
/// ```no_run
/// # fn main() -> brokerd_client::Result<()> {
/// let worker = brokerd_client::Client::connect_default()?.worker(&["add"])?;
/// loop {
///     let task = worker.next_task()?;
///     let mut terms: Vec<i64> = task.arguments().value()?;
///     for input in task.inputs() {
///         terms.push(input.get()?.value()?);
///     }
///     task.finish_value(&terms.iter().sum::<i64>())?;
/// }
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct Worker {
    inbox: Arc<Inbox>,
}

#[derive(Debug)]
struct Inbox(Queue);

impl Drop for Inbox {
    fn drop(&mut self) {
        let _ = self.0.connection().tell(&Request::Retire { worker: self.0.handle() });
    }
}

impl Worker {
    fn connection(&self) -> &Connection {
        self.inbox.0.connection()
    }

    blocking_forms! {
        /// Begins the next task, whose inputs are all ready.
        next_task, try_next_task, next_task_timeout = next_task_async() -> Task
    }

    /// [`next_task`](Self::next_task) as a future.
    pub async fn next_task_async(&self, timeout: Option<Duration>) -> Result<Task> {
        let mut arguments = self.inbox.0.get_async(timeout).await?;
        let handle = number(&arguments, header::TASK).ok_or_else(|| {
            error!(Protocol, "a message that is no task was put on a worker's queue")
        })?;
        let mut contained = arguments.take_contained();
        let inputs = contained.len().min(number(&arguments, header::INPUTS).unwrap_or(0));
        let inputs = contained.drain(..inputs).map(Ref::from).collect();
        arguments.set_contained(contained);
        let duty = Duty {
            inbox: Arc::clone(&self.inbox),
            task: Handle(handle),
            begun: Instant::now(),
            open: true,
        };
        Ok(Task { arguments, inputs, duty })
    }

    /// Sets how many tasks it runs at once. That many threads should be taking them.
    ///
    /// A task that waits for other tasks should add a slot and a thread meanwhile, or a small pool
    /// can come to wait for itself. It should wait through its [context](Task::context).
    pub fn set_slots(&self, slots: u32) -> Result<()> {
        let (connection, worker) = (self.connection(), self.inbox.0.handle());
        let request = Request::Slots { worker, slots };
        match slots as usize {
            ..=MAX_SLOTS => connection.complete(post(connection, &request, None)?),
            // The daemon says what is wrong.
            _ => connection.call(&request)?.done(),
        }
    }
}

fn number<T: FromStr>(message: &Message, name: &str) -> Option<T> {
    message.header(name)?.parse().ok()
}

/// What has become of one of a task's results.
#[derive(Debug)]
#[non_exhaustive]
pub enum Returned<T> {
    /// It has this value.
    Value(T),
    /// It stands for another reference, which need not be ready.
    Alias(Ref),
    /// It has failed for this reason, with details for [`Client::fetch_async`].
    Failure(String, T),
}

/// A task that has begun. If it is dropped, or its process dies, it is retried.
#[derive(Debug)]
pub struct Task {
    arguments: Message,
    inputs: Vec<Ref>,
    duty: Duty,
}

impl Task {
    /// The handle of its first result.
    pub fn handle(&self) -> Handle {
        self.duty.task
    }

    /// The function to run.
    pub fn function(&self) -> &str {
        self.arguments.header(header::FUNCTION).unwrap_or_default()
    }

    /// What it was submitted with, and which [attempt](Message::attempt) this is.
    pub fn arguments(&self) -> &Message {
        &self.arguments
    }

    /// The references that it has waited for.
    pub fn inputs(&self) -> &[Ref] {
        &self.inputs
    }

    /// How many results it owes.
    pub fn returns(&self) -> usize {
        number(&self.arguments, header::RETURNS).unwrap_or(1)
    }

    /// The handle of the [code](crate::Function::code) that came with it.
    pub fn code(&self) -> Option<Handle> {
        number(&self.arguments, header::CODE).map(Handle)
    }

    /// Whether it has been cancelled, so that its results would be dropped. It costs a round trip.
    pub fn is_cancelled(&self) -> bool {
        self.context().is_cancelled()
    }

    /// What it waits for other tasks with.
    pub fn context(&self) -> TaskContext {
        self.duty.context()
    }

    /// Stores a copy of `result` as its one result.
    pub fn finish(self, result: impl Outgoing) -> Result<()> {
        self.finish_all(&[Returned::Value(result)])
    }

    /// Stores its one result as MessagePack.
    pub fn finish_value(self, result: &(impl Serialize + ?Sized)) -> Result<()> {
        self.finish(Envelope::new().wrap_value(result)?)
    }

    /// Makes its one result stand for `target`, which need not be ready.
    pub fn alias(self, target: &Ref) -> Result<()> {
        self.finish_all(&[Returned::<&[u8]>::Alias(target.clone())])
    }

    /// Fails its results, and the tasks that wait for them. It is not retried.
    pub fn fail(self, reason: &str) -> Result<()> {
        let failures = (0..self.returns()).map(|_| Returned::Failure(reason.into(), []));
        self.finish_all(&failures.collect::<Vec<_>>())
    }

    /// Settles each of its results.
    pub fn finish_all(self, results: &[Returned<impl Outgoing>]) -> Result<()> {
        let (_, _, mut duty) = self.into_parts();
        let inbox = Arc::clone(&duty.inbox);
        inbox.0.connection().block_on(duty.finish_async(results))
    }

    /// Separates the arguments and the inputs from the duty to finish, so that they can go first.
    pub fn into_parts(self) -> (Message, Vec<Ref>, Duty) {
        (self.arguments, self.inputs, self.duty)
    }
}

/// The duty to finish a [`Task`]. If it is dropped, the task is retried.
#[derive(Debug)]
pub struct Duty {
    inbox: Arc<Inbox>,
    task: Handle,
    begun: Instant,
    open: bool,
}

impl Duty {
    /// See [`Task::context`].
    pub fn context(&self) -> TaskContext {
        TaskContext { connection: Arc::clone(self.inbox.0.connection()), task: self.task }
    }

    /// Gives the task up as a failed attempt. Once this returns, no later call of its actor has begun.
    pub fn abandon(mut self) -> Result<()> {
        self.open = false;
        let request = Request::Abandon { worker: self.inbox.0.handle(), task: self.task };
        self.inbox.0.connection().call(&request)?.done()
    }

    /// [`Task::finish_all`] as a future. If a result cannot be stored, the duty stays open.
    pub async fn finish_async(&mut self, results: &[Returned<impl Outgoing>]) -> Result<()> {
        let connection = self.inbox.0.connection();
        let mut staged = Vec::with_capacity(results.len());
        for result in results {
            staged.push(match result {
                Returned::Value(item) | Returned::Failure(_, item) => {
                    Staged::new(connection, item, None).await?
                }
                Returned::Alias(_) => Staged::new(connection, b"", None).await?,
            });
        }
        let mut fulfilments = Vec::with_capacity(results.len());
        for (result, staged) in results.iter().zip(&staged) {
            let (alias, failure) = match result {
                Returned::Value(_) => (None, None),
                Returned::Alias(target) => (Some(target.handle()), None),
                Returned::Failure(reason, _) => (None, Some(shorten(reason))),
            };
            fulfilments.push(Fulfilment { value: staged.value()?, alias, failure });
        }
        let (worker, task) = (self.inbox.0.handle(), self.task);
        let run_time = Some(self.begun.elapsed());
        let posted = post(
            connection,
            &Request::Complete { worker, task, results: fulfilments, run_time },
            None,
        )?;
        staged.into_iter().for_each(Staged::hand_over);
        self.open = false;
        posted.await
    }
}

impl Drop for Duty {
    fn drop(&mut self) {
        if self.open {
            let request = Request::Abandon { worker: self.inbox.0.handle(), task: self.task };
            let _ = self.inbox.0.connection().tell(&request);
        }
    }
}
