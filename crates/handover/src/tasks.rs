//! Workers and tasks.

use serde::{Deserialize, Serialize};

use crate::objects::Message;

#[derive(Serialize, Deserialize)]
pub struct Worker<'a> {
    pub client: u64,
    /// The queue with the tasks that it has been assigned and has not begun.
    pub inbox: u64,
    #[serde(borrow)]
    pub functions: Vec<&'a str>,
    pub pool: Option<&'a str>,
    /// The queue on which it is told of cancelled tasks.
    pub cancellations: Option<u64>,
    /// How many tasks it runs at once, and how many more it is assigned while they are quick.
    pub slots: usize,
    pub window: usize,
    pub finished: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Task<'a> {
    pub handle: u64,
    pub function: &'a str,
    pub pool: Option<&'a str>,
    pub arguments: Message<'a>,
    /// So many of the first handles in the arguments are what it waits for.
    pub inputs: usize,
    /// The references that it still owes.
    pub results: Vec<u64>,
    pub code: Option<u64>,
    /// The smallest runs first.
    pub rank: i64,
    pub max_attempts: u32,
    /// The client and the inbox of the worker to which it is assigned.
    pub worker: Option<(u64, u64)>,
}
