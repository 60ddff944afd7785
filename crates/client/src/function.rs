//! Submitting tasks.

use std::fmt;
use std::time::Duration;

use brokerd_protocol::limits::MAX_BATCH;
use brokerd_protocol::tasks::Job;
use brokerd_protocol::{ErrorKind, Request, error};
use serde::Serialize;

use crate::connection::{Connection, Deadline};
use crate::promise::{Staged, post, promised};
use crate::{
    Actor, Client, Envelope, Outgoing, Queue, Ref, Resources, Result, SchedulerInfo, TaskInfo,
    blocking_forms,
};

/// A function that [workers](crate::Worker) run, known by its name.
///
/// ```no_run
/// # let client = brokerd_client::Client::connect_default()?;
/// let add = client.function("add");
/// let three = add.submit_value(&(1, 2), &[])?;
/// let seven = add.submit_value(&(4,), &[three])?; // runs once `three` is ready
/// assert_eq!(seven.get()?.value::<i64>()?, 7);
/// # brokerd_client::Result::<()>::Ok(())
/// ```
#[derive(Clone)]
pub struct Function {
    client: Client,
    name: String,
    pool: Option<String>,
    code: Option<Ref>,
    max_attempts: Option<u32>,
    failures: u32,
    actor: Option<Ref>,
    needs: Resources,
    stream: Option<Queue>,
}

impl Function {
    fn connection(&self) -> &Connection {
        self.client.connection()
    }

    /// How often a task may be started before a lost worker fails it. Three by default, and for an
    /// actor's method one.
    #[must_use]
    pub fn max_attempts(self, max_attempts: u32) -> Self {
        Self { max_attempts: Some(max_attempts), ..self }
    }

    /// Gives each task one attempt, which has this [number](crate::Message::attempt). That is for a
    /// task which stands in for an attempt at another.
    #[must_use]
    pub fn only_attempt(self, number: u32) -> Self {
        Self { max_attempts: Some(number), failures: number.saturating_sub(1), ..self }
    }

    /// Sends the tasks to the workers of a [pool](crate::WorkerOptions::pool), whatever they have.
    #[must_use]
    pub fn pool(self, pool: &str) -> Self {
        Self { pool: Some(pool.into()), ..self }
    }

    /// Sends a stored value with the tasks, from which a worker can [load](crate::Task::code) them.
    #[must_use]
    pub fn code(self, code: Ref) -> Self {
        Self { code: Some(code), ..self }
    }

    /// What each task takes of its pool's resources, in place of one processor. It cannot be GPUs.
    #[must_use]
    pub fn needs(self, needs: Resources) -> Self {
        Self { needs, ..self }
    }

    /// Has the daemon shut `queue` down when the task ends, or this client goes. A task can then put
    /// results there as it makes them, and its reader learns of its end even if it is killed.
    #[must_use]
    pub fn stream(self, queue: &Queue) -> Self {
        Self { stream: Some(queue.clone()), ..self }
    }

    /// Makes the tasks calls of this actor, as [`Actor::method`] does.
    #[must_use]
    pub fn actor(self, actor: &Actor) -> Self {
        Self { actor: Some(actor.reference().clone()), ..self }
    }

    /// How many workers have the function.
    pub fn workers(&self) -> Result<u64> {
        self.connection().call(&Request::CountWorkers { function: &self.name })?.value()
    }

    blocking_forms! {
        /// Submits a task that runs once `inputs` are ready, and returns the reference to its result.
        ///
        /// It waits only if the arena is full. Whatever else goes wrong, the result says: a failed
        /// input fails it in the same way.
        submit, try_submit, submit_timeout = submit_async(arguments: impl Outgoing, inputs: &[Ref]) -> Ref
    }

    /// [`submit`](Self::submit) as a future. If it is dropped, the task may or may not run.
    pub async fn submit_async(
        &self,
        arguments: impl Outgoing,
        inputs: &[Ref],
        timeout: Option<Duration>,
    ) -> Result<Ref> {
        Ok(self.submit_returning_async(1, arguments, inputs, timeout).await?.remove(0))
    }

    /// Submits `arguments` as MessagePack. A Python worker takes a tuple as positional arguments,
    /// which the values of the inputs follow.
    pub fn submit_value(
        &self,
        arguments: &(impl Serialize + ?Sized),
        inputs: &[Ref],
    ) -> Result<Ref> {
        self.submit(Envelope::new().wrap_value(arguments)?, inputs)
    }

    blocking_forms! {
        /// Like [`submit`](Self::submit), for a task with `count` results.
        submit_returning, try_submit_returning, submit_returning_timeout =
            submit_returning_async(count: usize, arguments: impl Outgoing, inputs: &[Ref]) -> Vec<Ref>
    }

    /// [`submit_returning`](Self::submit_returning) as a future.
    pub async fn submit_returning_async(
        &self,
        count: usize,
        arguments: impl Outgoing,
        inputs: &[Ref],
        timeout: Option<Duration>,
    ) -> Result<Vec<Ref>> {
        if count == 0 || inputs.len() > MAX_BATCH {
            let inputs = inputs.len();
            return Err(error!(
                Invalid,
                "a task cannot have {count} results and {inputs} inputs; it needs a result, and \
                 takes at most {MAX_BATCH} inputs"
            ));
        }
        let (connection, deadline) = (self.client.connection(), Deadline::after(timeout));
        if timeout.is_some() {
            // A task cannot be withdrawn once it waits for room in the ring.
            connection.await_room(timeout, ErrorKind::Full).await?;
        }
        let results = promised(connection, count, deadline.remaining()).await?;
        let staged = Staged::new(connection, &arguments, deadline.remaining()).await?;
        let job = Job {
            function: &self.name,
            results: results.iter().map(Ref::handle).collect(),
            arguments: staged.value()?,
            inputs: inputs.iter().map(Ref::handle).collect(),
            pool: self.pool.as_deref(),
            code: self.code.as_ref().map(Ref::handle),
            max_attempts: self.max_attempts,
            actor: self.actor.as_ref().map(Ref::handle),
            needs: self.needs.on_wire(),
            stream: self.stream.as_ref().map(Queue::handle),
            failures: self.failures,
        };
        let posted = post(connection, &Request::Submit { job }, deadline.remaining())?;
        staged.hand_over();
        posted.await.map(|()| results)
    }
}

impl fmt::Debug for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Function").field("name", &self.name).field("pool", &self.pool).finish()
    }
}

impl Client {
    /// The function with this name. Its tasks fail if no worker has it for five seconds.
    pub fn function(&self, name: &str) -> Function {
        let (client, name) = (self.clone(), name.into());
        let (pool, code, max_attempts, failures, actor, needs, stream) = Default::default();
        Function { client, name, pool, code, max_attempts, failures, actor, needs, stream }
    }

    /// The functions, the workers, and how many tasks are in each state.
    pub fn scheduler_info(&self) -> Result<SchedulerInfo> {
        self.connection().call(&Request::DescribeScheduler {})?.report()
    }

    /// Every task that has not finished, with what it waits for.
    pub fn tasks(&self) -> Result<Vec<TaskInfo>> {
        self.list(|from| Request::ListTasks { from })
    }
}
