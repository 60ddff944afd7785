//! Requests that wait for references: to read their values, or only to learn which are ready.

use std::time::Duration;

use brokerd_protocol::limits::{MAX_REPLY_BYTES, MAX_SLOTS};
use brokerd_protocol::{Delivery, Error, Event, Handle, Payload, error};
use serde::{Deserialize, Serialize};

use super::{Refs, Watcher};
use crate::client::Caller;
use crate::flow::FRAME_OVERHEAD;
use crate::holds::Held;
use crate::table::{ClientId, Key, RefId, TaskId, WaiterId};
use crate::waiting::Awaits;
use crate::{Broker, Host, Result};

/// It holds none of its references: one that is freed meanwhile is found stale.
#[derive(Serialize, Deserialize)]
pub struct Waiter {
    caller: Caller,
    refs: Vec<Handle>,
    wish: Wish,
    /// The running task in whose name it waits.
    task: Option<TaskId>,
    has_timeout: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Wish {
    /// It watches only the first reference that is not ready, which is at this position.
    Values { next: usize },
    /// It watches all that are not ready.
    Readiness { missing: usize },
}

impl Refs {
    /// Whether so many tasks wait that they may fill a worker.
    pub fn may_fill_a_worker(&self) -> bool {
        self.task_waits.len() >= MAX_SLOTS
    }

    pub fn waits_of(&self, task: TaskId) -> impl Iterator<Item = WaiterId> {
        let all = (task, WaiterId::from_bits(0))..=(task, WaiterId::from_bits(u64::MAX));
        self.task_waits.range(all).map(|&(_, wait)| wait)
    }

    pub fn task_in(&self, wait: WaiterId) -> Option<TaskId> {
        self.waiters.get(wait)?.task
    }

    /// Whether it holds `client` up. One with a timeout counts only if `even_briefly`.
    pub fn blocks(&self, wait: WaiterId, client: ClientId, even_briefly: bool) -> bool {
        let waiter = &self.waiters[wait];
        waiter.caller.client == client && (even_briefly || !waiter.has_timeout)
    }

    fn remove_waiter(&mut self, id: WaiterId) -> Option<Waiter> {
        let waiter = self.waiters.remove(id)?;
        if let Some(task) = waiter.task {
            self.task_waits.remove(&(task, id));
        }
        Some(waiter)
    }
}

impl<H: Host> Broker<H> {
    /// Delivers values in order, once all are there or all up to a failure.
    pub(crate) fn fetch(
        &mut self,
        caller: Caller,
        refs: Vec<Handle>,
        timeout: Option<Duration>,
        task: Option<Handle>,
    ) -> Result<()> {
        let id = self.add_waiter(caller, refs, Wish::Values { next: 0 }, timeout, task)?;
        self.wake_waiter(id);
        Ok(())
    }

    /// Says which references are settled, once `count` are or the time is up.
    pub(crate) fn wait(
        &mut self,
        caller: Caller,
        refs: Vec<Handle>,
        count: u32,
        timeout: Option<Duration>,
        task: Option<Handle>,
    ) -> Result<()> {
        if count as usize > refs.len() {
            let len = refs.len();
            return Err(error!(
                Invalid,
                "{count} of {len} references can never be ready; ask for fewer"
            ));
        }
        let mut promised = Vec::new();
        for &handle in &refs {
            let root = self.root_of(handle)?;
            promised.extend(self.state.refs.cells[root].owner().map(|_| root));
        }
        let missing = (count as usize).saturating_sub(refs.len() - promised.len());
        let wish = Wish::Readiness { missing };
        let id = self.add_waiter(caller, refs, wish, timeout, task)?;
        match missing {
            0 => self.tell_readiness(id),
            _ => promised.into_iter().for_each(|root| self.watch(root, Watcher::Request(id))),
        }
        self.suspect_waiter(id);
        Ok(())
    }

    fn add_waiter(
        &mut self,
        caller: Caller,
        refs: Vec<Handle>,
        wish: Wish,
        timeout: Option<Duration>,
        task: Option<Handle>,
    ) -> Result<WaiterId> {
        let task = task.map(|task| self.find_running_task(caller.client, task)).transpose()?;
        let (bytes, has_timeout) = (refs.len() * size_of::<(Handle, Watcher)>(), timeout.is_some());
        let id = self.state.refs.waiters.insert(Waiter { caller, refs, wish, task, has_timeout });
        self.state.refs.task_waits.extend(task.map(|task| (task, id)));
        let parked = self.park(caller, Awaits::Refs(id), timeout, bytes);
        parked.map(|()| id).inspect_err(|_| self.withdraw_waiter(id))
    }

    pub(crate) fn withdraw_waiter(&mut self, id: WaiterId) {
        self.state.refs.remove_waiter(id);
    }

    fn suspect_waiter(&mut self, id: WaiterId) {
        let refs = &self.state.refs;
        let waiter = refs.waiters.get(id).filter(|it| !it.has_timeout || refs.may_fill_a_worker());
        if let Some(task) = waiter.and_then(|waiter| waiter.task) {
            self.suspect_task(task);
        }
    }

    /// The promised cells that a waiter watches, and how many of them it needs.
    pub(crate) fn cells_awaited_by(&mut self, id: WaiterId) -> (Vec<RefId>, usize) {
        let Waiter { ref refs, wish, .. } = self.state.refs.waiters[id];
        let (handles, missing) = match wish {
            Wish::Values { next } => (refs.iter().skip(next).take(1).copied().collect(), 1),
            Wish::Readiness { missing } => (refs.clone(), missing),
        };
        let promised = |handle| {
            self.root_of(handle).ok().filter(|&root| self.state.refs.cells[root].owner().is_some())
        };
        let cells: Vec<RefId> = Vec::into_iter(handles).filter_map(promised).collect();
        let missing = missing.min(cells.len());
        (cells, missing)
    }

    pub(crate) fn fail_waits_of(&mut self, task: TaskId, error: &Error) {
        for id in self.state.refs.waits_of(task).collect::<Vec<_>>() {
            self.fail(self.state.refs.waiters[id].caller, error);
        }
    }

    fn root_of(&mut self, handle: Handle) -> Result<RefId> {
        self.find_ref(handle).map(|id| self.resolve(id))
    }

    /// A cell that the waiter watched has been settled.
    pub(super) fn wake_waiter(&mut self, id: WaiterId) {
        let Some(waiter) = self.state.refs.waiters.get_mut(id) else { return };
        match &mut waiter.wish {
            Wish::Readiness { missing: 1 } => self.tell_readiness(id),
            Wish::Readiness { missing } => *missing -= 1,
            &mut Wish::Values { next } => {
                let caller = waiter.caller;
                if let Err(error) = self.seek_values(id, next) {
                    self.fail(caller, &error);
                }
            }
        }
    }

    pub(crate) fn time_out_waiter(&mut self, id: WaiterId) {
        let Waiter { caller, ref refs, wish, .. } = self.state.refs.waiters[id];
        let Wish::Values { next } = wish else { return self.tell_readiness(id) };
        let handle = refs[next];
        let owner = self.root_of(handle).ok().and_then(|root| self.state.refs.cells[root].owner());
        let cause = owner.map_or_else(|| "it has been freed".into(), |owner| self.why_owed(owner));
        self.fail(caller, &error!(TimedOut, "object {handle} is not ready: {cause}"));
    }

    fn tell_readiness(&mut self, id: WaiterId) {
        let Some(Waiter { caller, refs, .. }) = self.state.refs.remove_waiter(id) else { return };
        self.unpark(caller);
        let mut is_ready = |handle| {
            self.root_of(handle).is_ok_and(|root| self.state.refs.cells[root].owner().is_none())
        };
        let positions = (0..).zip(refs).filter_map(|(at, it)| is_ready(it).then_some(at)).collect();
        self.reply(caller, &Event::Ready { positions });
    }

    fn seek_values(&mut self, id: WaiterId, mut next: usize) -> Result<()> {
        while let Some(&handle) = self.state.refs.waiters[id].refs.get(next) {
            let root = self.root_of(handle)?;
            if self.state.refs.cells[root].owner().is_some() {
                self.state.refs.waiters[id].wish = Wish::Values { next };
                self.watch(root, Watcher::Request(id));
                self.suspect_waiter(id);
                return Ok(());
            }
            next += 1;
            if self.state.refs.cells[root].has_failed() {
                break;
            }
        }
        let (caller, mut room, mut sent) = (self.state.refs.waiters[id].caller, MAX_REPLY_BYTES, 0);
        while sent < next {
            let root = self.root_of(self.state.refs.waiters[id].refs[sent])?;
            if !self.send_value(caller, root, &mut room) {
                break;
            }
            sent += 1;
        }
        self.withdraw_waiter(id);
        self.unpark(caller);
        self.reply_done(caller, sent as u64);
        Ok(())
    }

    /// False if the answer has no `room` left for it.
    fn send_value(&mut self, to: Caller, id: RefId, room: &mut usize) -> bool {
        let Some(value) = self.state.refs.cells[id].value() else { return false };
        let extent = self.copied_extent(to.client, value);
        let len = FRAME_OVERHEAD + value.weight() + extent.map_or(0, |extent| extent.len as usize);
        let Some(left) = room.checked_sub(len) else { return false };
        *room = left;

        let copy = extent.map(|extent| self.host.read_arena(extent));
        let payload = self.payload(value, copy.as_deref());
        let delivery = Delivery {
            payload,
            encoding: value.encoding,
            shared: matches!(payload, Payload::Block(_)),
            headers: value.headers(),
            refs: value.refs().iter().map(|held| held.handle()).collect(),
            ..Delivery::default()
        };
        self.host.send(to.client, to.id, &Event::Message(delivery));
        let block = value.object().map(Held::Object).filter(|_| copy.is_none());
        for held in block.into_iter().chain(value.refs().iter().copied()).collect::<Vec<_>>() {
            self.hold(to.client, held);
        }
        true
    }
}
