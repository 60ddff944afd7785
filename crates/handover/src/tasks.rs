//! Workers, tasks, actors and resources.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::objects::Message;

/// Amounts of resources by name, as the protocol counts them.
pub type Amounts = BTreeMap<String, u64>;

/// The resources of a pool.
#[derive(Serialize, Deserialize)]
pub struct Supply<'a> {
    pub pool: &'a str,
    pub totals: Amounts,
    pub gpus: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Actor<'a> {
    /// Its reference, which may have been freed.
    pub id: u64,
    pub class: &'a str,
    pub name: Option<&'a str>,
    /// The client that starts its processes, and the queue of the orders for that.
    pub keeper: u64,
    pub orders: Option<u64>,
    /// The references to its code and its arguments.
    pub constructor: Option<[u64; 2]>,
    /// With the pool that has them. Once they are granted, `gpus` is set. Until then the smallest
    /// rank is first.
    pub needs: Option<(&'a str, Amounts)>,
    pub gpus: Option<Vec<String>>,
    pub rank: i64,
    pub is_detached: bool,
    pub is_for_task: bool,
    pub inputs: Vec<u64>,
    pub restarts: u32,
    pub max_restarts: u32,
    pub life: Life,
    pub has_process: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Life {
    Unstarted,
    Lacking,
    Starting,
    /// With the reference to the constructor's result.
    Constructing(u64),
    Alive,
    Lost,
    /// With the reference to the failure that its calls get.
    Dead(u64),
}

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
    #[serde(default)]
    pub actor: Option<u64>,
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
    /// The number of the client that has submitted it.
    #[serde(default)]
    pub caller: u64,
    /// For a call: its actor, and whether it had begun when that lost its worker.
    #[serde(default)]
    pub actor: Option<u64>,
    #[serde(default)]
    pub is_interrupted: bool,
    #[serde(default)]
    pub needs: Option<Amounts>,
    #[serde(default)]
    pub is_granted: bool,
    /// The client that reads its stream, and that queue.
    #[serde(default)]
    pub stream: Option<(u64, u64)>,
}
