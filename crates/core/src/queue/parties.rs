//! Those who wait on a queue, or have been given something of it ahead.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use brokerd_protocol::{Ticket, Until};
use serde::{Deserialize, Serialize};

use crate::Time;
use crate::client::Caller;
use crate::message::Message;
use crate::table::ClientId;
use crate::tickets::Tickets;

/// A message that has been checked but not yet accepted. It holds what it contains.
#[derive(Serialize, Deserialize)]
pub struct Letter {
    pub message: Message,
    pub delay: Duration,
    /// Its payload was a fresh loan, so it has waited for memory already.
    pub was_loan: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Putter {
    pub caller: Caller,
    pub letters: VecDeque<Letter>,
    /// For a batch: how many have gone in.
    pub accepted: Option<u64>,
    /// Whether it can be sent to a direct ring instead.
    pub or_direct: bool,
    /// The word and the count of its [permit](brokerd_protocol::shared::permit).
    #[serde(default)]
    pub permit: Option<(usize, u64)>,
    #[serde(default)]
    pub part: Option<Part>,
    /// Whether its timeout has been put off, because another batch had the turn.
    #[serde(default)]
    pub has_overtime: bool,
}

impl Putter {
    pub fn new(caller: Caller, ticket: Option<Ticket>) -> Self {
        let permit = ticket.map(|ticket| (ticket.index(), ticket.count()));
        let (letters, accepted, part) = Default::default();
        Self { caller, letters, accepted, or_direct: false, permit, part, has_overtime: false }
    }
}

/// Which batch a `put_many` is a part of.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Part {
    pub batch: u64,
    pub more: bool,
}

/// The right of a batch of several frames to put before anyone else.
#[derive(Serialize, Deserialize)]
pub struct Turn {
    pub client: ClientId,
    pub batch: u64,
    /// When its holder was last seen at work.
    pub since: Time,
}

/// What a consumer wants done with the messages that it takes.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Terms {
    pub claim: bool,
    pub deadline: Option<Duration>,
    pub cursor: Option<u32>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Getter {
    pub caller: Caller,
    pub terms: Terms,
    pub count: u64,
    pub until: Until,
    pub linger: Duration,
    /// When its timeout passed. It may still wait for an offer to another consumer to be decided.
    pub overdue: Option<Time>,
}

impl Getter {
    /// Whether it wants one message for good, as a direct ring can give.
    pub fn is_plain(&self) -> bool {
        !self.terms.claim && self.count == 1 && self.until == Until::Any
    }

    /// How many messages it waits for, if that is more than one.
    fn batch(&self) -> Option<u64> {
        (self.until != Until::Any && self.count > 1).then_some(self.count)
    }
}

/// The consumers that wait, oldest first.
#[derive(Default, Serialize, Deserialize)]
pub struct Getters {
    line: VecDeque<Getter>,
    overdue: usize,
    /// How many of them wait for each size of batch above one.
    batches: BTreeMap<u64, usize>,
}

impl Getters {
    pub fn len(&self) -> usize {
        self.line.len()
    }

    pub fn is_empty(&self) -> bool {
        self.line.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Getter> {
        self.line.iter()
    }

    pub fn get(&self, position: usize) -> Option<Getter> {
        self.line.get(position).copied()
    }

    pub fn push(&mut self, getter: Getter) {
        if let Some(batch) = getter.batch() {
            *self.batches.entry(batch).or_default() += 1;
        }
        self.line.push_back(getter);
    }

    pub fn remove(&mut self, caller: Caller) {
        let removed = self.position(caller).and_then(|position| self.line.remove(position));
        let Some(getter) = removed else { return };
        self.overdue -= usize::from(getter.overdue.is_some());
        if let Some(Entry::Occupied(mut waiting)) =
            getter.batch().map(|batch| self.batches.entry(batch))
        {
            *waiting.get_mut() -= 1;
            if *waiting.get() == 0 {
                waiting.remove();
            }
        }
    }

    pub fn send_to_back(&mut self, clients: &BTreeSet<ClientId>) {
        self.line.make_contiguous().sort_by_key(|getter| clients.contains(&getter.caller.client));
    }

    pub fn make_overdue(&mut self, caller: Caller, now: Time) {
        if let Some(position) = self.position(caller) {
            self.line[position].overdue = Some(now);
            self.overdue += 1;
        }
    }

    /// The first from `position` on whose time is up. The search begins where a `try_` call is.
    pub fn next_overdue(&self, position: usize) -> Option<usize> {
        let is_overdue = |position: &usize| self.line[*position].overdue.is_some();
        (position..self.line.len()).rev().filter(is_overdue).take(self.overdue).last()
    }

    /// The most messages that one of them waits for.
    pub fn largest_batch(&self) -> u64 {
        self.batches.last_key_value().map_or(u64::from(!self.is_empty()), |(&batch, _)| batch)
    }

    /// The one that is served is near the front, and one that gives up at once is at the back.
    fn position(&self, caller: Caller) -> Option<usize> {
        match self.line.back() {
            Some(last) if last.caller == caller => Some(self.line.len() - 1),
            _ => self.line.iter().position(|getter| getter.caller == caller),
        }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Joiner {
    pub caller: Caller,
    pub tasks: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Producers {
    pub active: u32,
    pub ever_registered: u32,
    /// By producer: the requests that wait for the others to end the epoch.
    pub at_barrier: BTreeMap<u64, Caller>,
    /// Why the first one that was lost was.
    pub loss: Option<String>,
}

/// Messages on offer to a client with rings. They still count as queued.
#[derive(Serialize, Deserialize)]
pub struct Lane {
    /// The request that opened it.
    pub caller: Caller,
    pub terms: Terms,
    pub tickets: Tickets,
    /// Each with the number of the claim that it would become.
    pub offers: VecDeque<(u64, Message)>,
    /// Whether it stays open for messages that the client has not asked for.
    pub ahead: bool,
    /// How many offers have been made since one that asked for a report.
    pub unreported: u64,
    pub opened: Time,
}

impl Lane {
    pub fn first_serial(&self) -> Option<u64> {
        self.offers.front().map(|(_, message)| message.serial)
    }
}

/// Puts that one client may make without asking.
#[derive(Serialize, Deserialize)]
pub struct Credit {
    pub tickets: Tickets,
    /// How many puts may still arrive.
    pub left: u64,
    /// The largest payload, where bytes are bounded.
    pub size: Option<u64>,
    /// The memory that is set aside for each put.
    pub cost: u64,
    pub window: u64,
    /// False once it has been taken back. Only puts that were on their way are `left` then.
    pub open: bool,
    /// The id of the last put that arrived.
    pub last_put: u64,
    /// Whether it has been used since the last tidy.
    pub active: bool,
}
