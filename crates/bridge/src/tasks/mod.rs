//! Tasks between machines.
//!
//! The using bridge enlists one local worker, a proxy, for each offering bridge, with that machine's
//! functions and as many slots as it has workers. Each attempt at a task becomes a task with one
//! attempt there. So the submitter's daemon keeps the graph, counts the attempts and retries.

mod attempt;
mod copies;
mod local;
pub mod offer;
pub mod proxy;
mod roster;

use serde::{Deserialize, Serialize};

use crate::peers::Label;

/// From the using bridge. Tasks and values go by their handles there.
#[derive(Serialize, Deserialize)]
pub enum Order {
    /// The body is a value, to be kept for the inputs of tasks.
    Store(u64, Label),
    Forget(u64),
    /// The body is the arguments.
    Submit(u64, Job),
    Cancel(u64),
}

/// From the offering bridge.
#[derive(Serialize, Deserialize)]
pub enum Report {
    Supply(Supply),
    /// The next of a task's results.
    Result(u64, Outcome),
    /// In place of all results: the attempt has failed.
    Lost(u64),
}

#[derive(Serialize, Deserialize)]
pub struct Job {
    call: attempt::Call,
    label: Label,
    inputs: Vec<u64>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Supply {
    functions: Vec<String>,
    workers: u64,
    /// The size of the machine's arena.
    budget: u64,
    /// The bridge is stopping. The session is to be closed when its tasks have ended.
    is_leaving: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Outcome {
    /// With a failure, the body is its details instead of the value.
    failure: Option<String>,
    label: Label,
}
