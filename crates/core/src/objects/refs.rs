//! References: handles on values that may not exist yet.
//!
//! A reference starts as a promise and is settled once: with a value, with a failure, or as an
//! alias of another. What follows from that, and from its last hold ending, is put off until the
//! next flush. So no chain or nest causes recursion.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use brokerd_protocol::limits::MAX_LIGHT_BYTES;
use brokerd_protocol::{Error, Event, Handle, error};
use serde::{Deserialize, Serialize};

use super::{HoldCount, LIGHT_COST, Message, Notice, Objects, Payer};
use crate::Result;
use crate::clients::Env;
use crate::ids::{Caller, ClientId, Held, RefId, TaskId, WaitId};
use crate::table::Table;

/// What a reference's bookkeeping counts against the budget.
pub(super) const REF_COST: u64 = 128;

/// What a task's counts, beside its arguments.
pub const TASK_COST: u64 = 192;

/// A client's promise sets room aside for a light task, and for a light value after it. So neither
/// has to wait for memory, and neither needs an answer.
pub const PROMISE_COST: u64 = REF_COST + TASK_COST + MAX_LIGHT_BYTES as u64 + 2 * LIGHT_COST;

#[derive(Default, Serialize, Deserialize)]
pub struct Refs {
    pub table: Table<RefId, Reference>,
    pub by_name: BTreeMap<String, RefId>,
    pub names: BTreeMap<RefId, String>,
    /// Those that nothing holds, until the next flush.
    pub unheld: Vec<RefId>,
    /// Every cycle of containment that has a value in it runs through one of these.
    pub may_be_in_cycles: BTreeSet<RefId>,
    /// The size of the values that are the code of functions, which counts as bookkeeping.
    pub code_bytes: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Reference {
    pub state: RefState,
    pub holds: HoldCount,
    pub payer: Option<Payer>,
    /// Whether its end is worth a notice.
    pub is_missed: bool,
}

#[derive(Serialize, Deserialize)]
pub enum RefState {
    /// Some of the watchers may have gone.
    Promised { owner: Owner, watchers: Vec<Watcher> },
    /// A failure is a value too, whose headers say what went wrong.
    Settled { value: Message, failed: bool, is_code: bool },
    /// It holds its target.
    Alias(RefId),
}

/// Who has made a promise. Each holds the reference for as long as it owes the value.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Owner {
    Client(ClientId),
    Task(TaskId),
}

impl Owner {
    /// What is set aside for its promise.
    pub(super) fn room(self) -> u64 {
        match self {
            Self::Client(_) => PROMISE_COST - REF_COST,
            Self::Task(_) => LIGHT_COST,
        }
    }

    pub(super) fn room_for_result(self) -> u64 {
        if matches!(self, Self::Task(_)) { self.room() } else { 0 }
    }
}

/// Who is sent a [`Notice`] when a promise is settled.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Watcher {
    Actor(RefId),
    Task(TaskId),
    Wait(WaitId),
}

impl Reference {
    /// Who still owes its value.
    pub fn owner(&self) -> Option<Owner> {
        if let RefState::Promised { owner, .. } = self.state { Some(owner) } else { None }
    }

    pub fn target(&self) -> Option<RefId> {
        if let RefState::Alias(target) = self.state { Some(target) } else { None }
    }

    pub fn value(&self) -> Option<&Message> {
        if let RefState::Settled { value, .. } = &self.state { Some(value) } else { None }
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.state, RefState::Settled { failed: true, .. })
    }

    pub fn watchers(&self) -> &[Watcher] {
        if let RefState::Promised { watchers, .. } = &self.state { watchers } else { &[] }
    }

    /// Whether something other than clients and its owner holds it.
    fn is_contained(&self) -> bool {
        let by_task = u64::from(matches!(self.owner(), Some(Owner::Task(_))));
        self.holds.all > self.holds.clients + by_task
    }
}

impl Refs {
    /// One that nothing holds waits to be freed. It may be a promise that nobody will keep.
    pub fn is_live(&self, id: RefId) -> bool {
        self.table.get(id).is_some_and(|reference| reference.holds.all > 0)
    }
}

impl Objects {
    pub fn find_ref(&self, handle: Handle) -> Result<RefId> {
        match Held::from_handle(handle) {
            Some(Held::Ref(id)) if self.refs.is_live(id) => Ok(id),
            _ => Err(error!(
                Stale,
                "{handle} is no reference, or its object has been freed; keep a reference until \
                 its receiver has one"
            )),
        }
    }

    /// The end of a chain of aliases, at which all of the chain points afterwards.
    pub fn resolve(&mut self, id: RefId) -> RefId {
        let (root, mut link) = (self.root(id), id);
        while let Some(target) = self.reference(link).target().filter(|&it| it != root) {
            self.refs.table[link].state = RefState::Alias(root);
            self.add_hold(Held::Ref(root));
            self.drop_hold(Held::Ref(target));
            link = target;
        }
        root
    }

    /// The end of a chain of aliases, which stays as it is.
    pub fn root(&self, id: RefId) -> RefId {
        std::iter::successors(Some(id), |&id| self.reference(id).target()).last().unwrap_or(id)
    }

    pub fn find_root(&mut self, handle: Handle) -> Result<RefId> {
        self.find_ref(handle).map(|id| self.resolve(id))
    }

    /// The reference with a function's code, which from now on is not among the live bytes.
    pub fn find_code(&mut self, handle: Handle) -> Result<RefId> {
        let id = self.find_ref(handle)?;
        let RefState::Settled { value, is_code, .. } = &mut self.refs.table[id].state else {
            return Err(error!(Invalid, "the code {handle} has no value; store it first"));
        };
        self.refs.code_bytes += if mem::replace(is_code, true) { 0 } else { value.size() };
        Ok(id)
    }

    /// A promise that `client` has made and not yet kept.
    pub fn find_promise(&self, client: ClientId, handle: Handle) -> Result<RefId> {
        let id = self.find_ref(handle)?;
        if self.reference(id).owner() != Some(Owner::Client(client)) {
            let rule = "each is kept once, by its maker";
            return Err(error!(
                Invalid,
                "reference {handle} is no open promise of this client; {rule}"
            ));
        }
        Ok(id)
    }

    /// Answers a request with `count` new promises.
    pub fn grant_promises(&mut self, env: &mut Env, caller: Caller, count: u64) {
        let (payer, owner) = (self.payer(caller.client), Owner::Client(caller.client));
        let promise = |_| {
            let held = Held::Ref(self.insert_reference(None, owner, payer));
            self.give(env, caller.client, held);
            held.handle()
        };
        let handles = (0..count).map(promise).collect();
        env.reply(caller, &Event::Refs { handles });
        self.trim_to_budget(env);
    }

    /// A promise of the broker's own, which must be passed to a task or be settled, and be held.
    pub fn add_promise(&mut self) -> RefId {
        self.insert_reference(None, Owner::Task(TaskId(0)), None)
    }

    pub(super) fn insert_reference(
        &mut self,
        id: Option<RefId>,
        owner: Owner,
        payer: Option<Payer>,
    ) -> RefId {
        self.charge(payer, REF_COST + owner.room());
        self.usage.for_results += owner.room_for_result();
        let (state, holds) =
            (RefState::Promised { owner, watchers: Vec::new() }, HoldCount::default());
        let reference = Reference { state, holds, payer, is_missed: false };
        match id {
            Some(id) => {
                self.refs.table.restore(id, reference);
                id
            }
            None => self.refs.table.insert(reference),
        }
    }

    pub fn is_live(&self, id: RefId) -> bool {
        self.refs.is_live(id)
    }

    pub fn notify_when_freed(&mut self, id: RefId) {
        self.refs.table.get_mut(id).into_iter().for_each(|it| it.is_missed = true);
    }

    /// Answers a request with a reference, which its client holds from now on.
    pub fn reply_ref(&mut self, env: &mut Env, caller: Caller, id: RefId) {
        self.give(env, caller.client, Held::Ref(id));
        env.reply(caller, &Event::Refs { handles: vec![Held::Ref(id).handle()] });
    }

    /// Makes a promise a task's, which holds it from now on.
    pub fn pass_promise(&mut self, id: RefId, task: TaskId) {
        self.add_hold(Held::Ref(id));
        let Reference { state, payer, .. } = &mut self.refs.table[id];
        if let (RefState::Promised { owner, .. }, payer) = (state, *payer) {
            let (before, after) = (mem::replace(owner, Owner::Task(task)), *owner);
            self.usage.for_results += after.room() - before.room_for_result();
            self.refund(payer, before.room() - after.room());
        }
    }

    /// Has `watcher` notified when a reference is settled, at once if it is already. `is_there`
    /// tells which earlier watchers can be forgotten.
    pub fn watch(&mut self, id: RefId, watcher: Watcher, is_there: impl Fn(&Watcher) -> bool) {
        let RefState::Promised { watchers, .. } = &mut self.refs.table[id].state else {
            return self.notices.push_back(Notice::Settled(watcher, id));
        };
        // This goes by the length, since a snapshot does not keep the capacity.
        let len = watchers.len();
        if len.is_power_of_two() && watchers.iter().filter(|it| is_there(it)).count() <= len / 2 {
            watchers.retain(is_there);
        }
        watchers.push(watcher);
    }

    /// Gives a reference its value, which has not been charged for.
    pub fn settle(&mut self, id: RefId, value: Message, failed: bool) {
        self.charge_message(&value);
        let was_contained = self.reference(id).is_contained();
        let watchers = self.replace_state(id, RefState::Settled { value, failed, is_code: false });
        self.notices.extend(watchers.into_iter().map(|watcher| Notice::Settled(watcher, id)));
        self.note_possible_cycle(id, was_contained);
    }

    pub fn break_promise(&mut self, id: RefId, error: &Error) {
        self.settle(id, Message::failure(error), true);
    }

    /// A client has released a reference, so it cannot keep a promise that it has made for that.
    pub(super) fn break_promise_of(&mut self, env: &Env, client: ClientId, id: RefId) {
        let reference = self.reference(id);
        let is_awaited = reference.holds.all > 1 || !reference.watchers().is_empty();
        if is_awaited && reference.owner() == Some(Owner::Client(client)) {
            let owner = &env.clients[client];
            self.break_promise(
                id,
                &error!(ProducerLost, "{owner} went without keeping its promise"),
            );
        }
    }

    /// Makes a promise stand for `target`.
    pub fn alias(&mut self, id: RefId, target: RefId) -> Result<()> {
        let root = self.resolve(target);
        if root == id {
            let [id, target] = [id, target].map(|id| Held::Ref(id).handle());
            let cause = "that would be a cycle of aliases";
            return Err(error!(Invalid, "reference {id} cannot stand for {target}: {cause}"));
        }
        self.note_possible_cycle(root, self.reference(id).is_contained());
        self.add_hold(Held::Ref(root));
        let mut moved = self.replace_state(id, RefState::Alias(root));
        let RefState::Promised { owner, watchers } = &mut self.refs.table[root].state else {
            self.notices.extend(moved.into_iter().map(|watcher| Notice::Settled(watcher, root)));
            return Ok(());
        };
        if let (&mut Owner::Task(task), false) = (owner, moved.is_empty()) {
            self.notices.push_back(Notice::TaskAwaited(task));
        }
        // Moving the shorter list keeps a long chain linear.
        if moved.len() > watchers.len() {
            mem::swap(&mut moved, watchers);
        }
        watchers.append(&mut moved);
        Ok(())
    }

    /// A value can lead back to itself only if something contained it first, or through a queue.
    pub(super) fn note_possible_cycle(&mut self, id: RefId, was_contained: bool) {
        let leads_back = |held: &Held| match held {
            Held::Ref(_) => was_contained,
            Held::Queue(_) => true,
            Held::Block(_) => false,
        };
        if self.reference(id).value().is_some_and(|value| value.refs().iter().any(leads_back)) {
            self.refs.may_be_in_cycles.insert(id);
        }
    }

    pub fn refs_maybe_in_cycles(&self) -> impl Iterator<Item = RefId> {
        self.refs.may_be_in_cycles.iter().copied()
    }

    /// False if there was none.
    pub(super) fn free_unheld_refs(&mut self) -> bool {
        let has_any = !self.refs.unheld.is_empty();
        while let Some(id) = self.refs.unheld.pop() {
            if let Some(Reference { state, payer, is_missed, .. }) = self.refs.table.remove(id) {
                self.notices.extend(is_missed.then_some(Notice::Freed(id)));
                self.refs.may_be_in_cycles.remove(&id);
                self.refund(payer, REF_COST);
                self.drop_state(state, payer);
            }
        }
        has_any
    }

    /// Returns who has watched the reference.
    pub(super) fn replace_state(&mut self, id: RefId, state: RefState) -> Vec<Watcher> {
        let reference = &mut self.refs.table[id];
        let (before, payer) = (mem::replace(&mut reference.state, state), reference.payer);
        self.drop_state(before, payer)
    }

    fn drop_state(&mut self, state: RefState, payer: Option<Payer>) -> Vec<Watcher> {
        match state {
            RefState::Promised { owner, watchers } => {
                self.usage.for_results -= owner.room_for_result();
                self.refund(payer, owner.room());
                return watchers;
            }
            RefState::Settled { value, is_code, .. } => {
                self.refs.code_bytes -= if is_code { value.size() } else { 0 };
                self.discard(value);
            }
            RefState::Alias(target) => self.drop_hold(Held::Ref(target)),
        }
        Vec::new()
    }
}
