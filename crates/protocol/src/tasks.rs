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
        /// How often it may be started. Three by default.
        pub max_attempts: Option<u32>,
    }
}
