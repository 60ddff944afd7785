//! Actors: workers that keep state between their calls.

use brokerd_protocol::tasks::ActorSpec;
use brokerd_protocol::{Handle, Request};

use crate::{Client, Function, Queue, Ref, Resources, Result, Worker, WorkerOptions};

/// A handle on an actor. It ends once nothing holds its [reference](Self::reference) and its calls
/// are done, unless it is [detached](ActorOptions::detached).
///
/// ```no_run
/// # let client = brokerd_client::Client::connect_default()?;
/// let add = client.actor("counter")?.method("add");
/// let total: i64 = add.submit_value(&(5,), &[])?.get()?.value()?;
/// # brokerd_client::Result::<()>::Ok(())
/// ```
#[derive(Clone, Debug)]
pub struct Actor {
    client: Client,
    reference: Ref,
}

impl Actor {
    /// What it is known by. That can travel as any reference does.
    pub fn reference(&self) -> &Ref {
        &self.reference
    }

    /// What submits calls of a method. Those of one client run in their order.
    pub fn method(&self, name: &str) -> Function {
        self.client.function(name).actor(self)
    }

    /// Ends it at once. Its calls fail with [`ActorDied`](crate::ErrorKind::ActorDied).
    pub fn kill(&self) -> Result<()> {
        self.client.kill_actor(self.reference.handle(), false)
    }
}

/// What an actor is called, and how it lives.
#[derive(Clone, Debug, Default)]
pub struct ActorOptions {
    class: String,
    name: Option<String>,
    get_if_exists: bool,
    detached: bool,
    about: Option<Ref>,
    orders: Option<Queue>,
    max_restarts: u32,
    constructor: Option<(Ref, Ref)>,
    needs: Option<(String, Resources)>,
    for_task: bool,
    inputs: Vec<Handle>,
}

impl ActorOptions {
    /// For an actor that listings show as one of this class.
    pub fn new(class: &str) -> Self {
        Self { class: class.into(), ..Self::default() }
    }

    /// Lets others [find](Client::actor) it. A name that is taken is a conflict, unless the actor
    /// that has it will do: `get_if_exists`.
    #[must_use]
    pub fn name(self, name: &str, get_if_exists: bool) -> Self {
        Self { name: Some(name.into()), get_if_exists, ..self }
    }

    /// Lets it live on when nobody holds it. It still ends with the client that has created it.
    #[must_use]
    pub fn detached(self) -> Self {
        Self { detached: true, ..self }
    }

    /// Makes this stored value its reference, so that all who have a handle can read that.
    #[must_use]
    pub fn about(self, value: Ref) -> Self {
        Self { about: Some(value), ..self }
    }

    /// Has the daemon say on `orders` when to start and to end a process for it, of which it may
    /// replace so many. The end of each must be [reported](Client::actor_exited).
    #[must_use]
    pub fn kept_by(self, orders: &Queue, max_restarts: u32) -> Self {
        Self { orders: Some(orders.clone()), max_restarts, ..self }
    }

    /// Gives each of its workers a first task, `__init__`, with this code and this one input. If that
    /// fails, so does every call.
    #[must_use]
    pub fn constructor(self, code: Ref, arguments: Ref) -> Self {
        Self { constructor: Some((code, arguments)), ..self }
    }

    /// What each of its processes holds of a pool's resources.
    #[must_use]
    pub fn needs(self, pool: &str, needs: Resources) -> Self {
        Self { needs: Some((pool.into(), needs)), ..self }
    }

    /// Has it take no resources and no process before these references are ready.
    #[must_use]
    pub fn after(self, inputs: impl IntoIterator<Item = Handle>) -> Self {
        Self { inputs: inputs.into_iter().collect(), ..self }
    }

    /// Makes it no more than the process of one task, which starts when that is ready. It is kept
    /// by the pool of which it has [needs](Self::needs).
    #[must_use]
    pub fn for_task(self, max_restarts: u32) -> Self {
        Self { for_task: true, max_restarts, ..self }
    }
}

impl Client {
    /// Becomes the actor with this name, for as long as the worker lives. Each of its tasks is a
    /// call, whose [function](crate::Task::function) is the method.
    pub fn become_actor(&self, name: &str) -> Result<Worker> {
        let actor = self.create_actor(&ActorOptions::new(name).name(name, false).detached())?;
        self.worker_with(&WorkerOptions::new().actor(actor.reference.handle()))
    }

    /// Makes an actor, whose calls wait for a [worker](WorkerOptions::actor).
    pub fn create_actor(&self, options: &ActorOptions) -> Result<Actor> {
        let about = options.about.clone().map_or_else(|| self.put(b""), Ok)?;
        let (code, arguments) =
            options.constructor.as_ref().map(|it| (it.0.handle(), it.1.handle())).unzip();
        let spec = ActorSpec {
            reference: about.handle(),
            class: &options.class,
            name: options.name.as_deref(),
            get_if_exists: options.get_if_exists,
            detached: options.detached,
            orders: options.orders.as_ref().map(Queue::handle),
            max_restarts: options.max_restarts,
            code,
            arguments,
            pool: options.needs.as_ref().map(|it| &*it.0),
            needs: options.needs.as_ref().map(|it| it.1.on_wire()).unwrap_or_default(),
            for_task: options.for_task,
            inputs: options.inputs.clone(),
        };
        Ok(self.actor_of(self.ask_for_reference(&Request::CreateActor { spec })?))
    }

    /// The living actor with this name.
    pub fn actor(&self, name: &str) -> Result<Actor> {
        Ok(self.actor_of(self.ask_for_reference(&Request::LookUpActor { name })?))
    }

    /// The actor that this [reference](Actor::reference) stands for.
    pub fn actor_of(&self, reference: Ref) -> Actor {
        Actor { client: self.clone(), reference }
    }

    /// Ends an actor; or with `restart` only its process, as a crash would.
    pub fn kill_actor(&self, actor: Handle, restart: bool) -> Result<()> {
        self.connection().call(&Request::KillActor { actor, restart })?.done()
    }

    /// Reports that the process which this client has started for an actor has ended. `how` is the
    /// predicate of a sentence, such as "exited with status 1".
    pub fn actor_exited(&self, actor: Handle, how: &str) -> Result<()> {
        self.connection().call(&Request::ActorExited { actor, how })?.done()
    }
}
