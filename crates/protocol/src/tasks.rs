//! What the requests about references and tasks carry, and the headers of what they deliver.

use crate::wire::record;
use crate::{Encoding, Handle, Payload, Post};

/// The headers with which the daemon delivers failures and tasks.
pub mod header {
    /// On a value that is a failure: the error's code.
    pub const ERROR: &str = "error";
    /// On a value that is a failure: the error's message.
    pub const MESSAGE: &str = "message";
    /// On a task: the handle of its first result, which names it.
    pub const TASK: &str = "task";
    /// On a task: the function to run.
    pub const FUNCTION: &str = "function";
    /// On a task that has some: how many of the first contained handles are its inputs.
    pub const INPUTS: &str = "inputs";
    /// On a task with several results: how many.
    pub const RETURNS: &str = "returns";
    /// On a task that brings its code: the handle of that.
    pub const CODE: &str = "code";
}

/// The function of the first task that each of an actor's workers gets.
pub const CONSTRUCTOR: &str = "__init__";

/// What a worker finds among its cancellations when it is to end at once.
pub const FORCED: &str = "end";

/// The amount that is one whole of a resource.
pub const UNIT: u64 = 10_000;

/// The name of the resource that is processors.
pub const CPU: &str = "CPU";

/// The name of the resource that is a pool's GPUs.
pub const GPU: &str = "GPU";

record! {
    /// So much of something that a pool has.
    pub struct Resource<'a> {
        /// [`CPU`], [`GPU`] or any other.
        pub name: &'a str,
        /// In parts of a [`UNIT`].
        pub amount: u64,
    }
}

record! {
    /// An actor on its way in.
    pub struct ActorSpec<'a> {
        /// A stored value, by which it is known. It ends when that is freed.
        pub reference: Handle,
        /// What listings call it.
        pub class: &'a str,
        /// What others can find it by.
        pub name: Option<&'a str>,
        /// Whether an actor that has the name will do instead.
        pub get_if_exists: bool,
        /// Whether it lives on when nobody holds it.
        pub detached: bool,
        /// The queue on which its creator is told to start and end its processes.
        pub orders: Option<Handle>,
        /// How often a process may be replaced.
        pub max_restarts: u32,
        /// The code of its constructor.
        pub code: Option<Handle>,
        /// The one input of its constructor.
        pub arguments: Option<Handle>,
        /// The pool whose resources it takes.
        pub pool: Option<&'a str>,
        /// What each of its processes holds.
        pub needs: Vec<Resource<'a>>,
        /// Whether it is only the process of one task, and starts when that is ready.
        pub for_task: bool,
        /// References that must be ready before it starts.
        pub inputs: Vec<Handle>,
    }
}

record! {
    /// A stored value, or a task's arguments.
    pub struct Value<'a> {
        /// The bytes, a loan, which is taken over, or a sealed object that the client holds.
        pub payload: Payload<'a>,
        /// How to read the payload.
        pub encoding: Encoding,
        /// Handles that the value keeps alive.
        pub refs: Vec<Handle>,
    }
}

impl<'a> From<Value<'a>> for Post<'a> {
    fn from(Value { payload, encoding, refs }: Value<'a>) -> Self {
        Self { payload, encoding, refs, ..Self::default() }
    }
}

record! {
    /// How a promise is kept.
    pub struct Fulfilment<'a> {
        /// The value; for a failure, whatever tells more about it.
        pub value: Value<'a>,
        /// Another reference, which the promised one is to stand for instead.
        pub alias: Option<Handle>,
        /// Why there is no value.
        pub failure: Option<&'a str>,
    }
}

record! {
    /// A task on its way in.
    pub struct Job<'a> {
        /// The function to run.
        pub function: &'a str,
        /// Promises of this client, which the task takes over.
        pub results: Vec<Handle>,
        /// What the worker receives.
        pub arguments: Value<'a>,
        /// The references that must be ready before it runs.
        pub inputs: Vec<Handle>,
        /// The pool whose workers run it. Without one, those that have the function do.
        pub pool: Option<&'a str>,
        /// A stored value from which a worker can load the function.
        pub code: Option<Handle>,
        /// How often it may be started. Three by default, and for a call one.
        pub max_attempts: Option<u32>,
        /// The actor whose call it is.
        pub actor: Option<Handle>,
        /// What it takes of its pool's resources, in place of one processor.
        pub needs: Vec<Resource<'a>>,
        /// A queue that is shut down when the task ends, or this client goes.
        pub stream: Option<Handle>,
        /// How many of its attempts have failed already, elsewhere.
        pub failures: u32,
    }
}
