//! Making promises, and the ways in which they are settled.

use std::mem;
use std::time::Duration;

use brokerd_protocol::limits::{MAX_BATCH, MAX_LIGHT_BYTES};
use brokerd_protocol::tasks::{Fulfilment, Value, header};
use brokerd_protocol::{Error, ErrorKind, Event, Handle, Headers, Post, error};

use super::{CELL_COST, Cell, CellState, Owner, PROMISE_ROOM};
use crate::client::Caller;
use crate::flow::shorten;
use crate::holds::Held;
use crate::message::{Body, Message};
use crate::table::{ClientId, RefId, TaskId};
use crate::waiting::Awaits;
use crate::{Broker, Host, Result};
use brokerd_units::format_size;

const PROMISE_COST: u64 = CELL_COST + PROMISE_ROOM;

/// One request's spare promises take at most one part in this many of the budget.
const SPARE_SHARE: u64 = 256;

fn failure_headers(kind: ErrorKind, message: &str) -> Vec<u8> {
    Headers::encode([(header::ERROR, kind.code()), (header::MESSAGE, shorten(message))])
}

/// A value that says nothing but `error`.
pub(super) fn failure(error: &Error) -> Message {
    let headers = failure_headers(error.kind(), error.message());
    let post = Post { headers: Headers::from_encoded(&headers), ..Post::default() };
    Message::new(&post, Body::Inline(Box::default()), Vec::new())
}

impl<H: Host> Broker<H> {
    /// Gives a client `count` promises. If they are only `spare`, it gets those that it can have now.
    pub(crate) fn promise(
        &mut self,
        caller: Caller,
        count: u32,
        spare: bool,
        timeout: Option<Duration>,
    ) -> Result<()> {
        let (count, memory) = (u64::from(count), &self.state.memory);
        if spare {
            let room =
                memory.room_ahead_for(self.payer(caller.client)).min(memory.budget / SPARE_SHARE);
            self.grant_promises(caller, count.min(MAX_BATCH as u64).min(room / PROMISE_COST));
            return Ok(());
        }
        let most = (memory.backlog_limit() / PROMISE_COST).min(MAX_BATCH as u64);
        if !(1..=most).contains(&count) {
            return Err(error!(
                Limit,
                "{count} promises cannot be made at once; ask for 1 to {most}"
            ));
        }
        let cost = count * PROMISE_COST;
        self.check_bytes(caller.client, cost)?;
        self.park(caller, Awaits::Memory, timeout, 0)?;
        match self.obtain(caller, None, cost, &[]) {
            Some(_) => self.grant_promises_worth(caller, cost),
            None => self.join_line(caller, None, cost, Vec::new()),
        }
        Ok(())
    }

    /// Answers a request for promises that had to be parked.
    pub(crate) fn grant_promises_worth(&mut self, caller: Caller, cost: u64) {
        self.unpark(caller);
        self.grant_promises(caller, cost / PROMISE_COST);
    }

    fn grant_promises(&mut self, caller: Caller, count: u64) {
        self.state.memory.books += count * PROMISE_COST;
        let payer = self.payer(caller.client);
        self.state.memory.accounts.charge(payer, count * PROMISE_COST);
        let promise = |_| {
            let owner = Owner::Client(caller.client);
            let state = CellState::Promised { owner, watchers: Vec::new() };
            let held = Held::Ref(self.state.refs.cells.insert(Cell {
                state,
                holds: 0,
                clients: 0,
                payer,
            }));
            self.hold(caller.client, held);
            held.handle()
        };
        let handles = (0..count).map(promise).collect();
        self.reply(caller, &Event::Refs { handles });
        self.trim_to_budget();
    }

    /// A promise that `client` has made and not yet kept.
    pub(crate) fn promise_of(&self, client: ClientId, handle: Handle) -> Result<RefId> {
        let id = self.find_ref(handle)?;
        if self.state.refs.cells[id].owner() != Some(Owner::Client(client)) {
            return Err(error!(
                Invalid,
                "reference {handle} is no open promise of this client; each is kept once, by its maker"
            ));
        }
        Ok(id)
    }

    /// Makes a client's promise a task's.
    pub(crate) fn pass_promise(&mut self, id: RefId, task: TaskId) {
        self.retain(Held::Ref(id));
        let cell = &mut self.state.refs.cells[id];
        if let CellState::Promised { owner, .. } = &mut cell.state {
            let unused = mem::replace(owner, Owner::Task(task)).room() - owner.room();
            let payer = cell.payer;
            self.refund_cell(payer, unused);
        }
    }

    /// A client has let go of a cell, so it cannot keep a promise that it has made for that.
    pub(crate) fn leave_ref(&mut self, client: ClientId, id: RefId) {
        let cell = &mut self.state.refs.cells[id];
        cell.clients -= 1;
        if cell.owner() == Some(Owner::Client(client)) && (cell.holds > 1 || cell.is_watched()) {
            let owner = self.state.clients[client].label();
            self.break_promise(
                id,
                &error!(ProducerLost, "{owner} went without keeping its promise"),
            );
        }
    }

    pub(crate) fn fulfil(
        &mut self,
        client: ClientId,
        promise: Handle,
        fulfilment: Fulfilment<'_>,
    ) -> Result<()> {
        match self.promise_of(client, promise) {
            Ok(id) => self.keep_promise(client, id, fulfilment),
            Err(error) => {
                self.ignore_value(client, fulfilment.value);
                Err(error)
            }
        }
    }

    /// Settles a promise as `client` says. If that is refused, the promise fails with the error.
    pub(crate) fn keep_promise(
        &mut self,
        client: ClientId,
        id: RefId,
        Fulfilment { value, alias, failure }: Fulfilment<'_>,
    ) -> Result<()> {
        let kept = if let Some(target) = alias {
            self.ignore_value(client, value);
            self.find_ref(target).and_then(|target| self.alias(id, target))
        } else {
            let headers = failure.map(|reason| failure_headers(ErrorKind::TaskFailed, reason));
            let value = self.check_value(client, value, &headers.unwrap_or_default());
            value.map(|value| self.settle(id, value, failure.is_some()))
        };
        kept.inspect_err(|error| self.break_promise(id, error))
    }

    /// A client's value, which holds what it contains. Only a light one is sure of its memory.
    pub(crate) fn check_value(
        &mut self,
        client: ClientId,
        value: Value<'_>,
        headers: &[u8],
    ) -> Result<Message> {
        let post = Post { headers: Headers::from_encoded(headers), ..value.into() };
        let message = self.check_post(client, &post)?.message;
        if message.weight() > MAX_LIGHT_BYTES + headers.len()
            && let Err(error) =
                self.afford(message.cost()).and_then(|()| self.check_bytes(client, message.cost()))
        {
            message.for_each_hold(|held| self.let_go(held));
            return Err(error);
        }
        Ok(message)
    }

    /// Takes over the loan of a value that has no use.
    pub(crate) fn ignore_value(&mut self, client: ClientId, value: Value<'_>) {
        if let Ok(letter) = self.check_post(client, &value.into()) {
            letter.message.for_each_hold(|held| self.let_go(held));
        }
    }

    /// Refuses bookkeeping that cannot wait for memory, if there is none.
    pub(crate) fn afford(&self, cost: u64) -> Result<()> {
        let memory = &self.state.memory;
        if memory.used() + cost <= memory.budget {
            return Ok(());
        }
        let [cost, used, budget] = [cost, memory.used(), memory.budget].map(format_size);
        Err(error!(
            ArenaFull,
            "the arena has no room for {cost}: {used} of {budget} are in use; drop some \
             references, or raise the arena size"
        ))
    }

    pub(crate) fn break_promise(&mut self, id: RefId, error: &Error) {
        self.settle(id, failure(error), true);
    }

    pub(super) fn settle(&mut self, id: RefId, value: Message, failed: bool) {
        self.state.memory.charge_message(&value);
        let is_contained = self.is_contained(id);
        let state = CellState::Settled { value, failed, is_code: false };
        let watchers = self.change_state(id, state);
        self.state.refs.woken.extend(watchers.into_iter().map(|watcher| (watcher, id)));
        self.suspect(id, is_contained);
    }

    /// Makes a promised cell stand for `target`.
    pub(crate) fn alias(&mut self, id: RefId, target: RefId) -> Result<()> {
        let root = self.resolve(target);
        if root == id {
            let [id, target] = [id, target].map(|id| Held::Ref(id).handle());
            return Err(error!(
                Invalid,
                "reference {id} cannot stand for {target}: that would be a cycle of aliases"
            ));
        }
        self.suspect(root, self.is_contained(id));
        self.retain(Held::Ref(root));
        let mut moved = self.change_state(id, CellState::Alias(root));
        let refs = &mut self.state.refs;
        let CellState::Promised { owner, watchers } = &mut refs.cells[root].state else {
            refs.woken.extend(moved.into_iter().map(|watcher| (watcher, root)));
            return Ok(());
        };
        let waits_on = Some(*owner).filter(|_| !moved.is_empty());
        // Moving the shorter list keeps a long chain linear.
        if moved.len() > watchers.len() {
            mem::swap(&mut moved, watchers);
        }
        watchers.append(&mut moved);
        if let Some(Owner::Task(task)) = waits_on {
            self.suspect_task(task);
        }
        Ok(())
    }

    /// Whether something other than clients and its owner holds a promised cell.
    fn is_contained(&self, id: RefId) -> bool {
        let cell = &self.state.refs.cells[id];
        cell.holds > cell.clients + u64::from(matches!(cell.owner(), Some(Owner::Task(_))))
    }
}
