//! What the daemon tells about itself. Reports travel as maps, and later versions add keys.

use serde::{Deserialize, Serialize};

use crate::{Encoding, Handle, Histogram, Order, Timings, WhenFull};

macro_rules! reports {
    ($($report:item)*) => {$(
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
        #[serde(default)]
        #[non_exhaustive]
        $report
    )*};
}

reports! {
    /// The daemon and one namespace at a glance.
    pub struct Status {
        /// The daemon's version.
        pub version: String,
        /// The process that runs the loop.
        pub pid: u32,
        /// How long it has run, in microseconds.
        pub uptime_us: u64,
        /// Connected clients, the one that asks included.
        pub clients: u64,
        /// Named and anonymous queues, and topics.
        pub queues: u64,
        /// Blocks that are loaned, stored or carried by a message.
        pub objects: u64,
        /// The memory.
        pub arena: ArenaInfo,
        /// The services that have a handler or a call.
        pub services: Vec<ServiceInfo>,
        /// How often another process has taken the namespace over, after a crash or in an upgrade.
        pub restarts: u64,
        /// The durable log, if there is a state directory.
        pub disk: Option<DiskInfo>,
    }

    /// The disk of a namespace's durable queues.
    pub struct DiskInfo {
        /// The size of the log.
        pub log_bytes: u64,
        /// How long it has taken to write and sync each group of changes, since the last restart.
        pub syncs: Histogram,
    }

    /// A service: who handles it, and its calls.
    pub struct ServiceInfo {
        /// Its name.
        pub name: String,
        /// Its registered handlers.
        pub handlers: u64,
        /// Further ones that have announced that they are still loading.
        pub loading: u64,
        /// Those of `handlers` that take only the requests of their open sequences.
        pub draining: u64,
        /// How many more requests its handlers would take now.
        pub free: u64,
        /// Requests that no handler has begun.
        pub backlog: u64,
        /// Calls that a handler has begun and not ended.
        pub running: u64,
        /// Those of them that wait for their caller to read.
        pub paused: u64,
        /// Its open sequences.
        pub sequences: u64,
        /// Calls that ended well, since it last had neither a handler nor a call.
        pub done: u64,
        /// Calls that ended with an error, since then.
        pub failed: u64,
        /// Calls that were cancelled or outlived their deadline, since then.
        pub cancelled: u64,
        /// What its newest handler says about it. A status leaves this out.
        #[serde(skip_serializing_if = "String::is_empty")]
        pub about: String,
    }

    /// How an arena's budget is used.
    pub struct ArenaInfo {
        /// The bound on `used_bytes`.
        pub budget_bytes: u64,
        /// Payloads in memory that someone holds, without bookkeeping or unused loans ahead.
        pub live_bytes: u64,
        /// Everything that counts against the budget.
        pub used_bytes: u64,
        /// The arena's pages that are in memory, as the kernel counts them.
        pub resident_bytes: u64,
        /// Requests that wait for memory.
        pub waiting: u64,
        /// What producers have been handed ahead, and have not used yet.
        pub ahead_bytes: u64,
        /// The rest of `used_bytes`: bookkeeping, its copies for a recovery, and rounding.
        pub overhead_bytes: u64,
        /// What is in the spill file. A durable payload needs no room there.
        pub spilled_bytes: u64,
        /// The bound on `spilled_bytes`. With 0, nothing spills.
        pub spill_size_bytes: u64,
    }

    /// A queue or topic: its settings, its backlog and what has passed through it.
    pub struct QueueInfo {
        /// Its handle.
        pub handle: Handle,
        /// Its name, unless it is anonymous.
        pub name: Option<String>,
        /// `queue`, `topic`, `subscription`, or a topic's `history`.
        pub kind: String,
        /// For a subscription: its topic.
        pub topic: Option<String>,
        /// For a subscription: its group.
        pub group: Option<String>,
        /// Messages that wait for a consumer.
        pub ready: u64,
        /// Messages that wait for their time.
        pub delayed: u64,
        /// Messages that are claimed.
        pub in_flight: u64,
        /// Messages that were put, and have been neither acknowledged nor counted by a `task_done`.
        pub unfinished_tasks: u64,
        /// The payload bytes of the ready and delayed messages.
        pub bytes: u64,
        /// How long the message that is next to go has waited, in microseconds.
        pub oldest_age_us: Option<u64>,
        /// Consumers that are blocked on it.
        pub waiting_consumers: u64,
        /// Producers that are blocked on it.
        pub waiting_producers: u64,
        /// Registered producers that have not finished.
        pub producers: u64,
        /// For a topic: its subscriptions.
        pub subscribers: u64,
        /// Whether it refuses puts.
        pub shut_down: bool,
        /// Whether a registered producer was lost, so that its end is no clean one.
        pub producer_lost: bool,
        /// Its bound in messages.
        pub max_items: Option<u64>,
        /// Its bound in payload bytes.
        pub max_bytes: Option<u64>,
        /// Its order.
        pub order: Order,
        /// What a put does when it is full.
        pub when_full: WhenFull,
        /// How often a message may be claimed. Dead letters have no limit.
        pub max_attempts: Option<u32>,
        /// How many messages a shuffle keeps back.
        pub min_after_dequeue: u64,
        /// The default time to live, in microseconds.
        pub ttl_us: Option<u64>,
        /// Whether it is kept on disk.
        pub durable: bool,
        /// What has happened since it was created.
        pub totals: Totals,
        /// Whether its delivery is held.
        pub paused: bool,
        /// The seed of its shuffle, if it was given one.
        pub seed: Option<u64>,
        /// How many producers must have registered before the last one's finish ends it.
        pub expected_producers: u32,
        /// For a topic: how many messages it keeps for later subscribers.
        pub history: u64,
        /// How long its oldest claim has lasted, in microseconds.
        pub oldest_claim_us: Option<u64>,
        /// How long its messages have taken, once any has been delivered.
        pub timings: Option<Box<Timings>>,
    }

    /// Counts of messages, which only grow.
    pub struct Totals {
        /// Accepted.
        pub put: u64,
        /// Taken by `get`, or acknowledged.
        pub done: u64,
        /// Queued again after a failed attempt.
        pub retried: u64,
        /// Moved to the dead letters.
        pub dead_lettered: u64,
        /// Outlived their time to live.
        pub expired: u64,
        /// Dropped for want of room, or purged.
        pub dropped: u64,
    }

    /// A client, and what it holds.
    pub struct ClientInfo {
        /// Its number.
        pub id: u64,
        /// What it calls itself.
        pub name: String,
        /// Its process, or 0 if that is hidden from the daemon.
        pub pid: u32,
        /// Its user.
        pub uid: u32,
        /// `rings` or `socket`; or `gone` while its last views keep its blocks.
        pub transport: String,
        /// How long ago it connected, in microseconds.
        pub age_us: u64,
        /// Messages that it has claimed.
        pub claims: u64,
        /// Its requests that wait.
        pub waiting: u64,
        /// The objects and loans that it holds.
        pub held_objects: u64,
        /// Their bytes.
        pub held_bytes: u64,
        /// How long it has had the oldest of those or of its claims, in microseconds.
        pub oldest_hold_us: Option<u64>,
        /// The subscriptions that it holds.
        pub subscriptions: Vec<Handle>,
    }
}

reports! {
    /// A reference, and the value that it stands for.
    pub struct ObjectInfo {
        /// Its handle.
        pub handle: Handle,
        /// Its name, if it has one.
        pub name: Option<String>,
        /// `ready`, `failed` or `promised`; for a task's result, the state of that task.
        pub state: String,
        /// The reference at the end of its chain, if it is an alias.
        pub alias: Option<Handle>,
        /// The size of the value.
        pub bytes: u64,
        /// How to read the value.
        pub encoding: Encoding,
        /// Whether the value is the code of a function.
        pub is_code: bool,
        /// How many handles the value contains.
        pub contains: u64,
        /// The clients, messages, values, tasks and names that hold it.
        pub holds: u64,
        /// How many of those are clients.
        pub clients: u64,
        /// Why it has failed.
        pub error: Option<String>,
    }

    /// The functions, the workers and the tasks at a glance.
    pub struct SchedulerInfo {
        /// The functions that have workers or tasks.
        pub functions: Vec<FunctionInfo>,
        /// The workers.
        pub workers: Vec<WorkerInfo>,
        /// The actors that live or have handles.
        pub actors: Vec<ActorInfo>,
        /// What the pools have.
        pub resources: Vec<ResourceInfo>,
        /// Tasks that wait for their inputs, for an earlier call or for resources.
        pub waiting: u64,
        /// Tasks that wait for a worker.
        pub queued: u64,
        /// Tasks that have begun.
        pub running: u64,
        /// What has become of the others.
        pub totals: TaskTotals,
    }

    /// Counts of tasks, which only grow.
    pub struct TaskTotals {
        /// Accepted.
        pub submitted: u64,
        /// Ended with their results.
        pub finished: u64,
        /// Ended with a failure of their own, or of an input.
        pub failed: u64,
        /// Cancelled.
        pub cancelled: u64,
        /// Queued again after a worker was lost.
        pub retried: u64,
    }

    /// A function, and who can run it.
    pub struct FunctionInfo {
        /// Its name.
        pub name: String,
        /// The pool to which its tasks were sent, if they were.
        pub pool: Option<String>,
        /// How many workers can run it.
        pub workers: u64,
    }

    /// A worker.
    pub struct WorkerInfo {
        /// The number of its client.
        pub client: u64,
        /// What that client calls itself.
        pub name: String,
        /// Its process.
        pub pid: u32,
        /// The pool that it belongs to.
        pub pool: Option<String>,
        /// How many functions it has by name.
        pub functions: u64,
        /// How many tasks it runs at once.
        pub slots: u64,
        /// The tasks that it has begun.
        pub running: u64,
        /// The tasks that it has run.
        pub finished: u64,
    }

    /// An actor.
    pub struct ActorInfo {
        /// The handle of its reference.
        pub handle: Handle,
        /// Its class, or the function of a task that has a process of its own.
        pub class: String,
        /// Its name, if it has one.
        pub name: Option<String>,
        /// `waiting for resources`, `starting`, `alive` or `dead`.
        pub state: String,
        /// Whether it lives on when nobody holds it.
        pub detached: bool,
        /// Its process.
        pub pid: Option<u32>,
        /// The calls that have not begun.
        pub mailbox: u64,
        /// The calls that have.
        pub running: u64,
        /// The calls that this process has run.
        pub finished: u64,
        /// How often its process has been replaced.
        pub restarts: u32,
        /// The GPUs of which it holds all or a part.
        pub gpus: Vec<String>,
        /// Why it is dead.
        pub error: Option<String>,
    }

    /// One resource of one pool.
    pub struct ResourceInfo {
        /// The pool.
        pub pool: String,
        /// `CPU`, `GPU` or any other.
        pub name: String,
        /// How much the pool has.
        pub total: f64,
        /// How much of that is held.
        pub used: f64,
        /// The tasks and actors that wait, and need some.
        pub waiting: u64,
    }

    /// A task that has not finished.
    pub struct TaskInfo {
        /// The handle of its first result.
        pub handle: Handle,
        /// Its function.
        pub function: String,
        /// The pool to which it was sent, if it was.
        pub pool: Option<String>,
        /// The actor whose call it is.
        pub actor: Option<Handle>,
        /// `waiting` for inputs, `queued` for a worker, `running`, or `cancelled` while running.
        pub state: String,
        /// The first 32 of its inputs that are not ready, or of what it waits for as it runs.
        pub waits_for: Vec<Handle>,
        /// The client of the worker to which it is assigned.
        pub worker: Option<u64>,
        /// Which attempt is next or under way, from 1.
        pub attempt: u32,
        /// How long ago it was submitted, in microseconds.
        pub age_us: u64,
    }
}

/// Part of a listing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Page<T> {
    /// The rows of this part.
    pub rows: Vec<T>,
    /// Where the next part starts, if there is one.
    pub next: Option<u64>,
}
