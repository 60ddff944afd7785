//! The frames that a client sends.
//!
//! A request's id comes back on every event that answers it. Id 0 asks for no answer. A timeout of
//! `None` waits for ever.

use std::time::Duration;

use crate::calls::Terms;
use crate::tasks::{ActorSpec, Fulfilment, Job, Resource};
use crate::wire::{Field, Fields, expected, frames, record};
use crate::{Error, Handle, Post, Settings, Ticket};

frames! {
    strict: true;
    /// A frame from a client to the daemon.
    pub enum Request<'a> {
        /// The first frame of a connection.
        1 => Hello(hello: Hello<'a>),
        /// Opens a queue, and creates it unless `existing`. Without a name it is anonymous.
        2 => Open { name: Option<&'a str>, settings: Box<Settings>, existing: bool },
        /// Puts a message on a queue or topic. With a `ticket` of credit, success is not answered.
        /// The ticket may be a [permit](crate::shared::permit) instead.
        /// With `or_direct`, the client would put such a message in a direct ring if it could.
        3 hot => Put {
            queue: Handle,
            post: Post<'a>,
            timeout: Option<Duration>,
            ticket: Option<Ticket>,
            or_direct: bool,
        },
        /// Puts messages with no others between them, and answers how many went in.
        /// Frames with the same `batch` are parts of one, and all but the last say `more`.
        4 => PutMany {
            queue: Handle,
            posts: Vec<Post<'a>>,
            timeout: Option<Duration>,
            batch: Option<u64>,
            more: bool,
            ticket: Option<Ticket>,
        },
        /// Gets or claims messages.
        5 => Get(get: Get),
        /// Finishes a claim. With `as_get` it counts as a `get`, which awaits a `TaskDone`.
        6 hot => Ack { claim: u64, as_get: bool },
        /// Gives up a claim as a failed attempt.
        7 => Retry { claim: u64, delay: Duration, reason: &'a str },
        /// Moves a claimed message to the dead letters.
        8 => Reject { claim: u64, reason: &'a str },
        /// Returns a claimed message to its old place, as no attempt.
        9 => ReleaseClaim { claim: u64 },
        /// Sets a claim's deadline, counted from now.
        10 => Extend { claim: u64, deadline: Duration },
        /// Borrows one block for each size, all or none. `queue` says what they are for.
        11 => Loan { sizes: Vec<u64>, queue: Option<Handle>, timeout: Option<Duration> },
        /// Turns a loan into an object of `len` bytes that anyone may hold.
        12 => Seal { handle: Handle, len: u64 },
        /// Adds a hold on a sealed object, a queue or a topic.
        13 => Hold { handle: Handle },
        /// Gives up one hold.
        14 hot => Release { handle: Handle },
        /// Writes into a loan, for a client that does not map the arena.
        15 => Write { handle: Handle, offset: u64, bytes: &'a [u8] },
        /// Reads from a held object, for a client that does not map the arena.
        16 => Read { handle: Handle, offset: u64, len: u64 },
        /// Ends a request that waits, or takes back what it was offered.
        17 => Cancel { request: u64 },
        /// Asks how many messages wait in a queue.
        18 => Size { queue: Handle },
        /// Waits until nothing is queued or claimed; with `tasks`, also for each `TaskDone`.
        19 => Join { queue: Handle, timeout: Option<Duration>, tasks: bool },
        /// Reports the work on one message from a `get` as done.
        20 => TaskDone { queue: Handle },
        /// Refuses further puts. With `immediate` it also frees the backlog.
        21 => Shutdown { queue: Handle, immediate: bool },
        /// Drops the messages that wait, in a queue or a topic's subscriptions, and answers how
        /// many.
        22 => Purge { queue: Handle },
        /// Shuts a queue, or a topic and its subscriptions, down at once and frees the name.
        23 => Delete { queue: Handle },
        /// Shows up to `count` messages, which stay where they are.
        24 => Peek { queue: Handle, count: u32, which: Peeked },
        /// Opens a queue's dead letters.
        25 => DeadLetters { queue: Handle },
        /// Moves `count` dead letters, or all, back to `queue`, and answers how many.
        26 => Requeue { queue: Handle, count: Option<u64> },
        /// Registers a producer, and answers its number.
        27 => Register { queue: Handle },
        /// Ends a producer's work: cleanly, or with the reason for its `failure`.
        28 => Finish { producer: u64, failure: Option<&'a str> },
        /// Ends an epoch. A `producer` waits until every registered producer has done so.
        29 => EndEpoch { queue: Handle, producer: Option<u64>, timeout: Option<Duration> },
        /// Opens a topic. Unless `history` is 0, it keeps so many messages for later subscribers.
        30 => Topic { name: &'a str, history: u64 },
        /// Opens a queue that receives what is put on `topic`. A `group` shares one until its
        /// deletion.
        31 => Subscribe { topic: Handle, group: Option<&'a str>, settings: Box<Settings> },
        /// Asks for a [`Status`](crate::reports::Status).
        32 => Status {},
        /// Asks for a [`QueueInfo`](crate::reports::QueueInfo).
        33 => Describe { queue: Handle },
        /// Asks for a [`Page`](crate::reports::Page) of queues.
        34 => ListQueues { from: u64 },
        /// Asks for a [`Page`](crate::reports::Page) of clients.
        35 => ListClients { from: u64 },
        /// Copies the holds of another connection of this process, for a child about to be forked.
        36 => Pin { client: u64 },
        /// Rings only: says that tickets for the messages of request `lane` were taken.
        37 hot => Took { lane: u64 },
        /// Has a supervised daemon hand over to the program that is now installed in its place.
        38 => Restart {},
        /// Rings only: the client has left the direct ring with this number, which is to be closed.
        39 => CloseDirect { number: u64 },

        /// Sends a request to a service. The responses and the end come under this frame's id.
        40 => Call { service: &'a str, post: Post<'a>, terms: Box<Terms<'a>> },
        /// Says how many responses of a call have been read, and whether a reader is blocked on it.
        /// `eager` makes it an eager call from now on.
        41 => Pull { call: u64, read: u64, waiting: bool, eager: bool },
        /// Borrows a block for a request, which may have to wait like a put behind a backlog.
        42 => LoanForCall { size: u64, timeout: Option<Duration> },
        /// Registers a handler of a service, and answers its number. One that is `loading` takes no
        /// requests, and only keeps them waiting.
        43 => Serve { service: &'a str, sequence_idle: Option<Duration>, about: &'a str, loading: bool },
        /// Gives a handler no more requests, except those of its open sequences for the time of
        /// `grace`. Calls that it has begun go on.
        44 => Unserve { handler: u64, grace: Option<Duration> },
        /// Asks for up to `count` requests, of which the oldest may `linger` for the others.
        45 => Accept { handler: u64, timeout: Option<Duration>, count: Option<u32>, linger: Duration },
        /// Sends a response, for which there must be room. The `last` one also ends the call.
        46 hot => Respond { call: u64, post: Post<'a>, last: bool },
        /// Asks for room for one response of `bytes`. If there is any, it comes before the answer.
        47 => Reserve { call: u64, bytes: u64 },
        /// Ends a call.
        48 => End { call: u64 },
        /// Ends a call with an error. `detail` is for programs, and is only passed on.
        49 => Fail { call: u64, message: &'a str, detail: &'a [u8] },
        /// Leaves a call unfinished. Unless it was `begun`, another handler gets it.
        50 => GiveUp { call: u64, begun: bool },
        /// Asks for a [`ServiceInfo`](crate::reports::ServiceInfo).
        51 => DescribeService { service: &'a str },
        /// Finishes with a call, cancels it if need be, and releases all but the `read` responses.
        52 => Forget { call: u64, read: u64 },
        /// Answers 1 if the namespace would admit a process with this user and these groups as a
        /// member, and else 0.
        59 => IsMember { uid: u32, groups: Vec<u32> },

        /// Promises `count` references. If they are only `spare`, there may be fewer, and no wait.
        60 => Promise { count: u32, spare: bool, timeout: Option<Duration> },
        /// Keeps a promise. If the fulfilment is refused, the promise fails with that error.
        61 => Fulfil { promise: Handle, fulfilment: Fulfilment<'a> },
        /// Waits for values and delivers them in order, up to the first failure. Answers how many.
        /// `task` is the running task that waits, if it is one.
        62 => Fetch { refs: Vec<Handle>, timeout: Option<Duration>, task: Option<Handle> },
        /// Answers which references are settled, once `count` are or the time is up.
        63 => Wait { refs: Vec<Handle>, count: u32, timeout: Option<Duration>, task: Option<Handle> },
        /// Gives a reference a name, which holds it.
        64 => Name { handle: Handle, name: &'a str, replace: bool },
        /// Frees an object's name.
        65 => Unname { name: &'a str },
        /// Adds a hold on the reference with this name.
        66 => LookUp { name: &'a str },
        /// Asks for an [`ObjectInfo`](crate::reports::ObjectInfo).
        67 => DescribeObject { handle: Handle },
        /// Asks for a [`Page`](crate::reports::Page) of objects, or of the `named` ones.
        68 => ListObjects { from: u64, named: bool },
        /// Submits a task. If it is refused, its results fail with that error.
        70 => Submit { job: Job<'a> },
        /// Cancels the task that owes `result`, even if it is `running`. Answers 1 if it did.
        /// With `force`, the worker that runs it is told to end.
        71 => CancelTask { result: Handle, running: bool, force: bool },
        /// Becomes a worker, and opens the queue from which to get its tasks, which names it.
        72 => Enlist { functions: Vec<&'a str>, pool: Option<&'a str>, slots: u32, cancellations: Option<Handle>, actor: Option<Handle> },
        /// Sets how many tasks a worker runs at once.
        73 => Slots { worker: Handle, slots: u32 },
        /// Finishes a task, with one fulfilment for each of its results. A worker that reports a
        /// short `run_time` is sent tasks in advance.
        74 => Complete { worker: Handle, task: Handle, results: Vec<Fulfilment<'a>>, run_time: Option<Duration> },
        /// Gives up a task as a failed attempt.
        75 => Abandon { worker: Handle, task: Handle },
        /// Ends a worker. The tasks that it has begun are failed attempts.
        76 => Retire { worker: Handle },
        /// Asks how many workers have a function.
        77 => CountWorkers { function: &'a str },
        /// Asks for a [`SchedulerInfo`](crate::reports::SchedulerInfo).
        78 => DescribeScheduler {},
        /// Asks for a [`Page`](crate::reports::Page) of tasks.
        79 => ListTasks { from: u64 },

        /// Changes the settings that are given. 0 removes a bound or the time to live.
        80 => Update { queue: Handle, settings: Box<Settings> },

        /// Rings only: the direct ring at this place has passed a count that the daemon watches.
        81 hot => Moved { place: u32 },
        /// Rings only: a put has found no cell on this shelf of a direct ring, or else no room in it.
        82 => Crowded { place: u32, shelf: Option<u32> },

        /// Gives a pool its resources, and the names of its GPUs.
        83 => Provide { pool: &'a str, resources: Vec<Resource<'a>>, gpus: Vec<&'a str> },
        /// Makes an actor, and adds a hold on its reference.
        84 => CreateActor { spec: ActorSpec<'a> },
        /// Adds a hold on the reference of the actor with this name.
        85 => LookUpActor { name: &'a str },
        /// Ends an actor, or with `restart` only its process.
        86 => KillActor { actor: Handle, restart: bool },
        /// Says that the process which this client started for an actor has ended, and how.
        87 => ActorExited { actor: Handle, how: &'a str },

        /// Undoes a shutdown.
        88 => Reopen { queue: Handle },
        /// Copies these queues as they all are now, and adds a hold on each copy.
        89 => Copy { queues: Vec<Handle> },
        /// Takes up to `count` messages of a copy, and answers how many: 0 at its end.
        90 => ReadCopy { copy: Handle, count: u32 },
        /// Opens a new anonymous queue that may be durable, and is to be installed.
        91 => Draft { settings: Box<Settings> },
        /// Gives all `drafts` their names, or none. With `replace`, the queues that have those are deleted.
        92 => Install { drafts: Vec<Placement<'a>>, replace: bool },
        /// Says how many threads of this client's program might free memory, those that wait included.
        93 => Threads { count: u32 },
    }
}

impl<'a> Request<'a> {
    /// Reads a frame's id and request. The id is 0 if the frame is broken before it.
    pub fn decode(frame: &'a [u8]) -> (u64, Result<Self, Error>) {
        let (mut id, mut request) = (0, Self::Status {});
        let outcome = request.decode_in_place(&mut id, frame);
        (id, outcome.map(|()| request))
    }

    /// [`decode`](Self::decode) for the hot path: overwrites `self` and `id`.
    #[inline(always)]
    pub fn decode_in_place(&mut self, id: &mut u64, frame: &'a [u8]) -> Result<(), Error> {
        *self = Self::Status {};
        let (mut fields, mut opcode) = (Fields::open(frame)?, 0);
        fields.fill(&mut opcode, "opcode")?;
        fields.fill(id, "id")?;
        self.fill(opcode, fields)
    }
}

record! {
    /// Who a client is and what it can do.
    pub struct Hello<'a> {
        /// The newest protocol version that the client speaks.
        pub version: u32,
        /// The namespace to join.
        pub namespace: Option<&'a str>,
        /// What listings call the client.
        pub name: &'a str,
        /// Whether to pass the arena's descriptor.
        pub map: bool,
        /// The ring layout that the client knows, or 0 to stay on the socket.
        pub ring_version: u32,
    }
}

record! {
    /// What a consumer asks for.
    #[derive(Copy)]
    pub struct Get {
        /// Where from.
        pub queue: Handle,
        /// How long to wait.
        pub timeout: Option<Duration>,
        /// Whether the messages come back unless they are acknowledged.
        pub claim: bool,
        /// The most messages to deliver. One by default.
        pub count: Option<u32>,
        /// When a batch is complete.
        pub until: Until,
        /// For [`Until::Linger`]: how long the oldest message may wait for others.
        pub linger: Duration,
        /// How long each claim may last.
        pub deadline: Option<Duration>,
        /// How many of the queue's marks this consumer has passed. `None` ignores marks.
        pub cursor: Option<u32>,
    }
}

record! {
    /// What a draft is to become.
    pub struct Placement<'a> {
        /// The draft.
        pub draft: Handle,
        /// Its name, or with a `topic` its group's.
        pub name: &'a str,
        /// The topic of which it becomes a group.
        pub topic: Option<Handle>,
        /// As for an update.
        pub settings: Box<Settings>,
        /// Whether it refuses puts.
        pub shut_down: bool,
    }
}

/// Which of a queue's messages a peek shows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Peeked {
    /// Those that are next.
    #[default]
    Ready,
    /// Those that have been claimed the longest.
    Claimed,
    /// Those whose delays end first.
    Delayed,
}

impl Field<'_> for Peeked {
    fn write(&self, out: &mut Vec<u8>) {
        (*self as u8).write(out);
    }

    fn read(input: &mut &[u8]) -> Result<Self, Error> {
        let all = [Self::Ready, Self::Claimed, Self::Delayed];
        all.get(usize::from(u8::read(input)?)).copied().ok_or_else(|| expected("0, 1 or 2"))
    }
}

/// When a batch is complete.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Until {
    /// With its first message.
    #[default]
    Any,
    /// When it is full, or when its oldest message has lingered.
    Linger,
    /// When it is full, or no more can come.
    FullOrEnd,
    /// Only when it is full.
    Full,
}

impl Field<'_> for Until {
    fn write(&self, out: &mut Vec<u8>) {
        (*self as u8).write(out);
    }

    fn read(input: &mut &[u8]) -> Result<Self, Error> {
        let all = [Self::Any, Self::Linger, Self::FullOrEnd, Self::Full];
        all.get(usize::from(u8::read(input)?)).copied().ok_or_else(|| expected("0, 1, 2 or 3"))
    }
}
