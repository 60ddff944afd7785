//! The requests that wait on one queue, and what it has handed out ahead.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use brokerd_protocol::{Ticket, Until};
use serde::{Deserialize, Serialize};

use super::lanes::Lanes;
use crate::clients::Tickets;
use crate::ids::{Caller, ClientId};
use crate::objects::{Incoming, Load, Message, Payer};
use crate::time::Time;

/// A queue's way in.
#[derive(Default, Serialize, Deserialize)]
pub struct Puts {
    pub waiting: VecDeque<WaitingPut>,
    pub turn: Option<Turn>,
    pub credit: BTreeMap<ClientId, Credit>,
    pub low_on_credit: BTreeSet<ClientId>,
    /// The room that credit has been given for, or that puts have while they are synced.
    pub reserved: Load,
}

impl Puts {
    pub fn awaits_room(&self) -> bool {
        !self.waiting.is_empty() || !self.low_on_credit.is_empty()
    }
}

/// What a request asks for, beside putting its messages.
#[derive(Clone, Copy, Default)]
pub struct PutTerms {
    pub timeout: Option<Duration>,
    pub permit: Option<Ticket>,
    /// Whether its producer would put such a message in a direct ring.
    pub or_direct: bool,
    /// Whether it is answered with a count, and which longer batch it is a part of.
    pub is_batch: bool,
    pub part: Option<Part>,
}

#[derive(Serialize, Deserialize)]
pub struct WaitingPut {
    pub caller: Caller,
    pub messages: VecDeque<Incoming>,
    /// For a batch: how many have gone in.
    pub accepted: Option<u64>,
    pub part: Option<Part>,
    /// The word and the count of its [permit](brokerd_protocol::shared::permit).
    pub permit: Option<(usize, u64)>,
    /// Whether its timeout has been put off, because another batch had the turn.
    pub has_overtime: bool,
}

/// One frame of a batch that has several.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Part {
    pub batch: u64,
    pub more: bool,
}

/// The right of such a batch to put before anyone else.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Turn {
    pub client: ClientId,
    pub batch: u64,
    /// When its holder was last seen at work.
    pub since: Time,
}

/// Puts that one client may make without asking.
#[derive(Serialize, Deserialize)]
pub struct Credit {
    pub tickets: Tickets,
    /// How many puts may still arrive.
    pub left: u64,
    /// The largest payload, where bytes are bounded.
    pub size: Option<u64>,
    /// The memory that is set aside for each put, and whose quota that counts against.
    pub cost: u64,
    pub payer: Option<Payer>,
    pub window: u64,
    /// False once it has been taken back. Only puts that were on their way are `left` then.
    pub is_open: bool,
    /// The id of the last put that arrived.
    pub last_put: u64,
    /// Whether it has been used since the last tidy.
    pub is_active: bool,
}

/// A queue's way out.
#[derive(Default, Serialize, Deserialize)]
pub struct Gets {
    pub waiting: WaitingGets,
    /// Messages on offer still count as queued.
    pub lanes: Lanes<Terms, Offer>,
}

#[derive(Serialize, Deserialize)]
pub struct Offer {
    /// The number of the claim that it would become, or 0.
    pub claim: u64,
    pub message: Message,
}

/// What a consumer wants done with the messages that it takes.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Terms {
    pub claim: bool,
    pub deadline: Option<Duration>,
    pub cursor: Option<u32>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct WaitingGet {
    pub caller: Caller,
    pub terms: Terms,
    pub count: u64,
    pub until: Until,
    pub linger: Duration,
    /// When its timeout passed. It may still wait for an offer to another consumer to be decided.
    pub overdue: Option<Time>,
}

impl WaitingGet {
    /// How many messages it waits for, if that is more than one.
    fn batch(&self) -> Option<u64> {
        (self.until != Until::Any && self.count > 1).then_some(self.count)
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct WaitingGets {
    /// Oldest first.
    all: VecDeque<WaitingGet>,
    overdue: usize,
    /// How many of them wait for each size of batch above one.
    batches: BTreeMap<u64, usize>,
}

impl std::ops::Deref for WaitingGets {
    type Target = VecDeque<WaitingGet>;

    fn deref(&self) -> &Self::Target {
        &self.all
    }
}

impl WaitingGets {
    pub fn push(&mut self, get: WaitingGet) {
        if let Some(batch) = get.batch() {
            *self.batches.entry(batch).or_default() += 1;
        }
        self.all.push_back(get);
    }

    pub fn remove(&mut self, caller: Caller) {
        let Some(get) = self.position(caller).and_then(|at| self.all.remove(at)) else { return };
        self.overdue -= usize::from(get.overdue.is_some());
        if let Some((batch, count @ 2..)) =
            get.batch().and_then(|it| self.batches.remove_entry(&it))
        {
            self.batches.insert(batch, count - 1);
        }
    }

    pub fn send_to_back(&mut self, is_chosen: impl Fn(ClientId) -> bool) {
        let (back, front): (Vec<_>, _) =
            self.all.iter().partition(|it| is_chosen(it.caller.client));
        self.all = front.into_iter().chain(back).collect();
    }

    pub fn make_overdue(&mut self, caller: Caller, now: Time) {
        if let Some(position) = self.position(caller) {
            self.all[position].overdue = Some(now);
            self.overdue += 1;
        }
    }

    /// The first from `position` on whose time is up. The search begins where a `try_` call is.
    pub fn next_overdue(&self, position: usize) -> Option<usize> {
        let is_overdue = |position: &usize| self.all[*position].overdue.is_some();
        (position..self.all.len()).rev().filter(is_overdue).take(self.overdue).last()
    }

    /// The most messages that one of them waits for.
    pub fn largest_batch(&self) -> u64 {
        self.batches.last_key_value().map_or(u64::from(!self.is_empty()), |(&batch, _)| batch)
    }

    /// The one that is served is near the front, and one that gives up at once is at the back.
    fn position(&self, caller: Caller) -> Option<usize> {
        match self.all.back() {
            Some(last) if last.caller == caller => Some(self.all.len() - 1),
            _ => self.all.iter().position(|get| get.caller == caller),
        }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct WaitingJoin {
    pub caller: Caller,
    pub tasks: bool,
}

/// The producers that have registered with a queue.
#[derive(Default, Serialize, Deserialize)]
pub struct Producers {
    pub active: u32,
    pub ever_registered: u32,
    /// By producer: the requests that wait for the others to end the epoch.
    pub at_barrier: BTreeMap<u64, Caller>,
    /// Why the first one that was lost was.
    pub loss: Option<String>,
}
