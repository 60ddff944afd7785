//! The state machine of one namespace: its memory, objects, queues and clients.
//!
//! It does no I/O and reads no clock. Requests, hang-ups and the time come in as arguments, and
//! everything else goes through the [`Host`]. The same inputs always give the same outputs, and the
//! whole state can be serialized.
//!
//! A request changes the state and *stirs* the queues that it touched. [`Broker::flush`] then lets
//! each stirred queue do all that has become possible, so a run of puts is delivered in one go.

#![forbid(unsafe_code)]
// Its only user is the daemon.
#![allow(missing_docs)]

mod access;
mod allocator;
mod calls;
mod client;
mod durable;
mod failure;
mod flow;
mod holds;
mod host;
mod leave_rings;
mod lookup;
mod losses;
mod memory;
mod message;
mod queue;
mod random;
mod refs;
mod reports;
mod requests;
#[cfg(any(test, feature = "simulation"))]
pub mod simulation;
mod table;
mod tasks;
mod tickets;
mod tidy;
mod time;
mod waiting;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use brokerd_protocol::{Error, Event};
use serde::{Deserialize, Serialize};

pub use self::access::{Access, Limits, Quota, check_declaration};
pub use self::allocator::budget_within;
use self::calls::Calls;
pub use self::client::Peer;
use self::client::{Caller, Client};
use self::durable::Disk;
pub use self::durable::{Arrival, Change, Contents, Definition, Metadata, Stored};
pub use self::failure::Failure;
use self::flow::DirectRings;
pub use self::flow::max_queues;
pub use self::host::Host;
use self::memory::{Memory, Object};
use self::message::Spent;
pub use self::queue::{Phase, check_name};
use self::queue::{Queue, Rules};
use self::random::Random;
use self::refs::Refs;
pub use self::table::ClientId;
use self::table::{ObjectId, QueueId, Table};
use self::tasks::Scheduler;
pub use self::time::Time;
use self::time::Timer;
pub use brokerd_protocol::Extent;

type Result<T, E = Error> = std::result::Result<T, E>;

pub struct Broker<H> {
    pub host: H,
    state: State,
    spent: Spent,
}

/// All that a broker knows.
#[derive(Serialize, Deserialize)]
pub struct State {
    now: Time,
    random: Random,
    /// The last number given to a message, a claim, a producer or a client.
    serial: u64,
    clients: Table<ClientId, Client>,
    objects: Table<ObjectId, Object>,
    queues: Table<QueueId, Queue>,
    queue_names: BTreeMap<String, QueueId>,
    topic_names: BTreeMap<String, QueueId>,
    /// By topic and name. As a queue's name does, a group's name holds it.
    #[serde(default)]
    groups: BTreeMap<(QueueId, String), QueueId>,
    declared: BTreeMap<String, Rules>,
    calls: Calls,
    refs: Refs,
    scheduler: Scheduler,
    memory: Memory,
    disk: Disk,
    timers: BTreeSet<(Time, Timer)>,
    stirred: VecDeque<QueueId>,
    /// Where things have been handed out ahead, so that taking them back visits nothing else.
    with_lanes: BTreeSet<QueueId>,
    with_credits: BTreeSet<QueueId>,
    with_stocks: BTreeSet<ClientId>,
    tidy_is_due: bool,
    may_have_cycles: bool,
    direct_rings: DirectRings,
}

impl State {
    fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }
}

impl<H: Host> Broker<H> {
    /// The address range that a budget needs. It is larger, so fragmentation rarely matters.
    pub fn arena_len(budget: u64) -> u64 {
        allocator::arena_len(budget)
    }

    pub fn new(host: H, budget: u64, seed: u64, now: Time) -> Self {
        let state = State {
            now,
            random: Random::new(seed),
            serial: 0,
            clients: Table::default(),
            objects: Table::default(),
            queues: Table::default(),
            queue_names: BTreeMap::new(),
            topic_names: BTreeMap::new(),
            groups: BTreeMap::new(),
            declared: BTreeMap::new(),
            calls: Calls::default(),
            refs: Refs::default(),
            scheduler: Scheduler::default(),
            memory: Memory::new(budget),
            disk: Disk::default(),
            timers: BTreeSet::new(),
            stirred: VecDeque::new(),
            with_lanes: BTreeSet::new(),
            with_credits: BTreeSet::new(),
            with_stocks: BTreeSet::new(),
            tidy_is_due: false,
            may_have_cycles: false,
            direct_rings: DirectRings::default(),
        };
        Self::resume(host, state)
    }

    /// Goes on from another broker's [`state`](Self::state).
    pub fn resume(host: H, state: State) -> Self {
        let mut broker = Self { host, state, spent: Spent::default() };
        broker.adopt_groups();
        broker
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    pub fn budget(&self) -> u64 {
        self.state.memory.budget
    }

    /// How much of the budget is in use outside the arena.
    pub fn books(&self) -> u64 {
        self.state.memory.books
    }

    /// When [`flush`](Self::flush) must next be called, if nothing else happens.
    pub fn next_deadline(&self) -> Option<Time> {
        self.state.timers.first().map(|&(due, _)| due)
    }

    /// Does everything that has become possible or due by `now`.
    pub fn flush(&mut self, now: Time) {
        self.state.now = self.state.now.max(now);
        loop {
            if let Some(queue) = self.state.stirred.pop_front() {
                self.advance(queue);
            } else if let Some(service) = self.state.calls.pop_stirred() {
                self.advance_service(service);
            } else if self.state.refs.has_work() {
                self.advance_refs();
            } else if self.state.scheduler.has_work() {
                self.dispatch();
            } else if self.state.memory.take_change() {
                self.serve_line();
            } else if let Some(size) = self.state.memory.freed_huge.take() {
                self.recycle(size);
            } else if let Some(timer) = self.pop_due_timer() {
                self.fire(timer);
            } else {
                return;
            }
        }
    }

    fn fire(&mut self, timer: Timer) {
        match timer {
            Timer::Request(caller) => self.time_out(caller),
            Timer::Claim(client, claim) => self.expire_claim(client, claim),
            Timer::Queue(queue) => self.wake_queue(queue),
            Timer::Calls(alarm) => self.ring(alarm),
            Timer::Line => self.review_line(),
            Timer::Tasks => self.review_tasks(),
            Timer::Tidy => self.tidy(),
        }
    }

    fn reply(&mut self, caller: Caller, event: &Event<'_>) {
        if caller.id != 0 {
            self.host.send(caller.client, caller.id, event);
        }
    }

    fn reply_done(&mut self, caller: Caller, value: u64) {
        self.reply(caller, &Event::Done { value });
    }

    fn reply_failure(&mut self, caller: Caller, error: &Error) {
        self.reply(caller, &Event::failure(error));
    }
}
