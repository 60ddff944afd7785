//! Who keeps what alive.
//!
//! A client is *given* holds and *releases* them. Messages, names, queues and tasks *add* and
//! *drop* theirs.

use std::collections::hash_map::Entry;

use brokerd_protocol::{Error, Handle, error};

use super::{HoldCount, Holding, Message, Notice, Objects, Payer, Usage};
use crate::Result;
use crate::clients::Env;
use crate::ids::{ClientId, Held, QueueId};
use crate::time::Time;

/// What a queue's bookkeeping counts against the budget.
pub const QUEUE_COST: u64 = 1024;

pub fn not_held(handle: Handle) -> Error {
    let cause = "it was released, or is another client's";
    error!(Stale, "this client does not hold handle {handle}: {cause}")
}

impl Usage {
    /// Counts a block of `len` bytes with these holds.
    #[inline]
    pub(super) fn add_views(&mut self, holds: HoldCount, len: u64) {
        self.with_clients += if holds.clients > 0 { len } else { 0 };
        self.only_with_clients += if holds.is_only_clients() { len } else { 0 };
    }

    #[inline]
    pub(super) fn remove_views(&mut self, holds: HoldCount, len: u64) {
        self.with_clients -= if holds.clients > 0 { len } else { 0 };
        self.only_with_clients -= if holds.is_only_clients() { len } else { 0 };
    }
}

impl Objects {
    /// Charges for a new queue, and counts the holds on it from now on.
    pub fn add_queue(&mut self, id: QueueId, payer: Option<Payer>) {
        self.queue_holds.insert(id, HoldCount::default());
        self.charge(None, QUEUE_COST);
        payer.inspect(|&payer| self.accounts.add(payer, 0, 1));
    }

    pub fn remove_queue(&mut self, id: QueueId, payer: Option<Payer>) {
        self.queue_holds.remove(&id);
        self.refund(None, QUEUE_COST);
        payer.inspect(|&payer| self.accounts.add(payer, 0, -1));
    }

    /// `None` if it is gone.
    pub fn holds_on(&self, held: Held) -> Option<HoldCount> {
        match held {
            Held::Block(id) => self.blocks.get(id).map(|block| block.holds),
            Held::Queue(id) => self.queue_holds.get(&id).copied(),
            Held::Ref(id) => self.refs.table.get(id).map(|reference| reference.holds),
        }
    }

    /// Adds to the number of holds on a thing, and to that of its clients. Returns the new count.
    #[inline]
    fn recount(&mut self, held: Held, all: i64, clients: i64) -> HoldCount {
        let (count, len) = match held {
            Held::Block(id) => {
                let block = &mut self.blocks[id];
                (&mut block.holds, block.len)
            }
            Held::Queue(id) => (self.queue_holds.get_mut(&id).expect("a held queue exists"), 0),
            Held::Ref(id) => (&mut self.refs.table[id].holds, 0),
        };
        self.usage.remove_views(*count, len);
        count.all = count.all.wrapping_add_signed(all);
        count.clients = count.clients.wrapping_add_signed(clients);
        self.usage.add_views(*count, len);
        *count
    }

    #[inline]
    pub fn add_hold(&mut self, held: Held) {
        self.recount(held, 1, 0);
    }

    /// Only a block goes at once. Anything else may contain further holds, to any depth.
    pub fn drop_hold(&mut self, held: Held) {
        match (held, self.recount(held, -1, 0)) {
            (Held::Block(id), HoldCount { all: 0, .. }) => self.free_block(id),
            (Held::Queue(id), HoldCount { all: 0, .. }) => {
                self.notices.push_back(Notice::QueueUnheld(id));
            }
            (Held::Ref(id), HoldCount { all: 0, .. }) => self.refs.unheld.push(id),
            (Held::Queue(_), HoldCount { clients: 0, .. }) => self.may_have_cycles = true,
            (Held::Ref(_), _) => self.may_have_cycles |= !self.refs.may_be_in_cycles.is_empty(),
            _ => {}
        }
    }

    #[inline]
    pub fn add_holds_of(&mut self, message: &Message) {
        message.for_each_hold(|held| self.add_hold(held));
    }

    #[inline]
    pub fn drop_holds_of(&mut self, message: &Message) {
        message.for_each_hold(|held| self.drop_hold(held));
    }

    /// Whether a hold has ended, since the last [look](Self::clear_may_have_cycles), that may
    /// have been the last from outside a cycle.
    pub fn may_have_cycles(&self) -> bool {
        self.may_have_cycles
    }

    pub fn clear_may_have_cycles(&mut self) {
        self.may_have_cycles = false;
    }

    /// Gives a client one more hold.
    #[inline]
    pub fn give(&mut self, env: &Env, client: ClientId, held: Held) {
        self.add_holding(client, held, Holding { count: 1, since: env.now() });
    }

    pub(super) fn add_holding(&mut self, client: ClientId, held: Held, holding: Holding) {
        match self.holders[client].holds.entry(held) {
            Entry::Occupied(known) => return known.into_mut().count += holding.count,
            Entry::Vacant(vacant) => _ = vacant.insert(holding),
        }
        self.recount(held, 1, 1);
    }

    pub fn is_held_by(&self, client: ClientId, held: Held) -> bool {
        self.holders[client].holds.contains_key(&held)
    }

    /// Ends one of a client's holds. False if it is not known to have one.
    pub fn release(&mut self, env: &Env, client: ClientId, held: Held) -> bool {
        let Entry::Occupied(mut holding) = self.holders[client].holds.entry(held) else {
            return false;
        };
        holding.get_mut().count -= 1;
        if holding.get().count == 0 {
            holding.remove();
            self.end_holding(env, client, held);
        } else if let Held::Block(id) = held {
            self.blocks[id].writer.take_if(|writer| *writer == client);
        }
        true
    }

    pub fn release_by_handle(&mut self, env: &Env, client: ClientId, handle: Handle) -> Result<()> {
        let held = Held::from_handle(handle).filter(|&held| self.release(env, client, held));
        held.map(drop).ok_or_else(|| not_held(handle))
    }

    pub(super) fn release_all(&mut self, env: &Env, client: ClientId, chosen: fn(Held) -> bool) {
        let holds = self.holders[client].holds.keys().copied();
        for held in holds.filter(|&held| chosen(held)).collect::<Vec<_>>() {
            self.holders[client].holds.remove(&held);
            self.end_holding(env, client, held);
        }
    }

    fn end_holding(&mut self, env: &Env, client: ClientId, held: Held) {
        self.recount(held, 0, -1);
        match held {
            Held::Block(id) => _ = self.blocks[id].writer.take_if(|writer| *writer == client),
            Held::Ref(id) => self.break_promise_of(env, client, id),
            Held::Queue(_) => {}
        }
        self.drop_hold(held);
        if let Held::Block(id) = held {
            self.note_unviewed(env.now(), id);
        }
    }

    /// Releases all but the blocks of a client that has hung up. Says whether it may have views.
    pub fn disconnect(&mut self, env: &Env, client: ClientId) -> bool {
        if self.holders[client].is_pin {
            return true;
        }
        self.release_all(env, client, |held| !matches!(held, Held::Block(_)));
        !self.holders[client].holds.is_empty()
    }

    /// Gives `pin` all that `source` holds, for a forked child.
    pub fn pin(&mut self, env: &Env, pin: ClientId, source: ClientId) {
        let holds: Vec<Held> = self.holders[source].holds.keys().copied().collect();
        holds.into_iter().for_each(|held| self.give(env, pin, held));
        self.holders[pin].is_pin = true;
    }

    /// What `handle` stands for, if anyone may hold it.
    pub fn find_public(&self, handle: Handle) -> Result<Held> {
        let is_public = |held: &Held| match *held {
            Held::Block(id) => self.blocks.get(id).is_some_and(|block| block.is_public),
            Held::Queue(id) => self.queue_holds.contains_key(&id),
            Held::Ref(id) => self.refs.is_live(id),
        };
        Held::from_handle(handle).filter(is_public).ok_or_else(|| {
            let advice = "keep a hold until its receiver has one";
            error!(Stale, "handle {handle} is stale or not sealed; {advice}")
        })
    }

    pub fn count_holds(&self, client: ClientId) -> usize {
        self.holders[client].holds.len()
    }

    /// The length of each block that a client holds, and since when it does.
    pub fn blocks_held_by(&self, client: ClientId) -> impl Iterator<Item = (u64, Time)> {
        self.holders[client].holds.iter().filter_map(|(held, holding)| match *held {
            Held::Block(id) => Some((self.blocks[id].len, holding.since)),
            _ => None,
        })
    }

    pub fn queues_held_by(&self, client: ClientId) -> impl Iterator<Item = QueueId> {
        let queue = |held: &Held| if let Held::Queue(id) = *held { Some(id) } else { None };
        self.holders[client].holds.keys().filter_map(queue)
    }
}
