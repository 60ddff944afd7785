//! Objects: the blocks of the arena, references to values, who holds what, the budget, and what
//! [spills](spill) to the disk.
//!
//! Everything with a handle lives while a client, a message, a name or another object holds it.
//! This part counts the holds on queues too, since messages and values may contain queues.

mod accounts;
mod allocator;
#[cfg(any(test, feature = "simulation"))]
mod audit;
mod blocks;
mod budget;
mod extents;
mod frames;
mod handover;
mod holds;
mod message;
mod names;
mod refs;
mod spares;
mod spill;
mod waitlist;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde::{Deserialize, Serialize};

use self::accounts::Accounts;
pub use self::accounts::{Limits, Payer, Quota};
use self::allocator::{Allocation, Allocator};
pub use self::allocator::{arena_len, budget_within};
#[cfg(any(test, feature = "simulation"))]
pub use self::audit::Tally;
pub use self::blocks::BLOCK_COST;
pub use self::frames::Incoming;
pub use self::holds::QUEUE_COST;
use self::message::Recycler;
pub use self::message::{Body, EXTRAS_COST, LIGHT_COST, Load, MESSAGE_COST, Message, Receipt};
pub use self::refs::{Owner, PROMISE_COST, RefState, TASK_COST, Watcher};
use self::refs::{Reference, Refs};
use self::spares::Spares;
pub use self::spill::{
    Bundle, Reader, SPARSENESS, SPILL_ADDRESS, Source, Spilled, Transfer, Transferred,
};
use self::spill::{Residency, Spill};
use self::waitlist::Waitlist;
pub use self::waitlist::{Demand, MemoryWait, Urgency};
use crate::by_client::ByClient;
use crate::clients::Env;
use crate::ids::{BlockId, ClientId, Held, QueueId, RefId, TaskId};
use crate::lookup::Lookup;
use crate::table::Table;
use crate::time::Time;

/// What the parts above this one are given.
pub struct Context<'a> {
    pub env: Env<'a>,
    pub objects: &'a mut Objects,
}

/// Something that has happened here, and concerns a part above.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Notice {
    /// The last hold on a queue has ended.
    QueueUnheld(QueueId),
    /// A reference that was watched has its value now.
    Settled(Watcher, RefId),
    /// Through an alias, those who waited for a promise now wait for this task.
    TaskAwaited(TaskId),
    /// A reference has been freed, as someone has [asked to hear](Objects::notify_when_freed).
    Freed(RefId),
}

#[derive(Serialize, Deserialize)]
pub struct Objects {
    budget: u64,
    usage: Usage,
    accounts: Accounts,
    allocator: Allocator,
    blocks: Table<BlockId, BlockEntry>,
    refs: Refs,
    queue_holds: Lookup<QueueId, HoldCount>,
    holders: ByClient<Holder>,
    /// The clients with spare blocks, so that taking those back visits no others.
    with_spares: BTreeSet<ClientId>,
    /// How many blocks direct rings have in stock.
    stocked: usize,
    /// The size of a huge block that has been freed since the last flush.
    freed_huge: Option<u64>,
    waitlist: Waitlist,
    spill: Spill,
    notices: VecDeque<Notice>,
    may_have_cycles: bool,
    #[serde(skip)]
    recycler: Recycler,
}

/// Counts of bytes.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Usage {
    /// What counts against the budget outside the arena: records, inline payloads, and room that
    /// is set aside.
    pub bookkeeping: u64,
    /// The part of that which is set aside for the results of tasks.
    pub for_results: u64,
    /// The payloads that someone holds.
    pub live: u64,
    /// Those of them in blocks that a client holds.
    pub with_clients: u64,
    /// Those of them that nothing else holds, so that only a client can free them.
    pub only_with_clients: u64,
    /// What is handed out ahead, as credit, spare blocks or direct rings.
    pub ahead: u64,
}

/// The holds on one thing, and how many of them are clients'. A client counts once.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct HoldCount {
    pub all: u64,
    pub clients: u64,
}

impl HoldCount {
    #[inline]
    fn is_only_clients(self) -> bool {
        self.clients > 0 && self.all == self.clients
    }
}

#[derive(Serialize, Deserialize)]
pub struct BlockEntry {
    /// `None` while it is only on the disk.
    pub allocation: Option<Allocation>,
    residency: Residency,
    pub len: u64,
    pub holds: HoldCount,
    payer: Option<Payer>,
    /// Who borrowed it, for as long as they keep that hold.
    writer: Option<ClientId>,
    /// It has been put or sealed, so it may no longer be written.
    is_sent: bool,
    /// It has been sealed, so anyone may hold it by its handle.
    is_public: bool,
}

/// One client's holds on one thing.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Holding {
    count: u64,
    since: Time,
}

/// What one client has here.
#[derive(Default, Serialize, Deserialize)]
struct Holder {
    payer: Option<Payer>,
    /// It stands for a forked child, which needs all that it holds for as long as it lives.
    is_pin: bool,
    holds: Lookup<Held, Holding>,
    /// By the size of the blocks.
    spares: BTreeMap<u64, Spares>,
}

impl Objects {
    pub fn new(budget: u64) -> Self {
        let (usage, accounts, blocks, refs, queue_holds, holders) = Default::default();
        let (with_spares, freed_huge, waitlist, notices, recycler) = Default::default();
        Self {
            budget,
            usage,
            accounts,
            allocator: Allocator::new(budget),
            blocks,
            refs,
            queue_holds,
            holders,
            with_spares,
            stocked: 0,
            freed_huge,
            waitlist,
            spill: Spill::default(),
            notices,
            may_have_cycles: false,
            recycler,
        }
    }

    pub fn add_client(&mut self, client: ClientId, uid: u32) {
        let payer = self.accounts.open_if_limited(uid);
        self.holders.insert(client, Holder { payer, ..Holder::default() });
    }

    /// Forgets a client whose mappings are gone.
    pub fn remove_client(&mut self, env: &Env, client: ClientId) {
        self.release_all(env, client, |_| true);
        self.accounts.close(self.holders.remove(client).and_then(|holder| holder.payer));
    }

    pub fn pop_notice(&mut self) -> Option<Notice> {
        self.notices.pop_front()
    }

    /// Does one round of what has been put off, if there is any. All notices must have been dealt
    /// with, since they may name references that nothing holds.
    pub fn advance(&mut self, env: &mut Env) -> bool {
        self.free_unheld_refs() || self.pass_on_huge_block(env) || self.advance_spill(env)
    }

    /// Gives back what has not been used since the last call. Says whether more may follow.
    pub fn tidy(&mut self, env: &mut Env) -> bool {
        self.recycler = Recycler::default();
        self.take_back_idle_spares(env);
        self.stop_awaiting(env.now());
        let idle = self.allocator.take_idle();
        self.trim(env, idle);
        !self.with_spares.is_empty() || self.allocator.warm() > 0
    }

    pub fn reference(&self, id: RefId) -> &Reference {
        &self.refs.table[id]
    }
}
