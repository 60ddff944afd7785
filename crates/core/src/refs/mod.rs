//! References: handles on values that may not exist yet.
//!
//! A reference names a *cell*, which starts as a promise and is settled once: with a value, with a
//! failure, or as an alias of another cell. What follows from that, and from a cell's last hold
//! ending, goes on a list that the next flush works off. So no chain or nest causes recursion.

#[cfg(any(test, feature = "simulation"))]
mod audit;
mod cycles;
mod names;
mod promises;
mod waiters;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use brokerd_protocol::limits::MAX_LIGHT_BYTES;
use brokerd_protocol::{Handle, error};
use serde::{Deserialize, Serialize};

use self::waiters::Waiter;
use super::access::Payer;
use super::holds::Held;
use super::message::{LIGHT_COST, Message};
use super::table::{ClientId, RefId, Table, TaskId, WaiterId};
use super::tasks::TASK_COST;
use super::{Broker, Host, Result};

/// What a cell's bookkeeping counts against the budget.
const CELL_COST: u64 = 128;

/// The room that a client's promise sets aside: for a light task, and for a light value after it.
/// So neither has to wait for memory, and neither needs an answer.
const PROMISE_ROOM: u64 = TASK_COST + MAX_LIGHT_BYTES as u64 + 2 * LIGHT_COST;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Refs {
    pub cells: Table<RefId, Cell>,
    names: BTreeMap<String, RefId>,
    named: BTreeMap<RefId, String>,
    waiters: Table<WaiterId, Waiter>,
    /// The waiters that are running tasks.
    task_waits: BTreeSet<(TaskId, WaiterId)>,
    /// Those who have yet to hear that this cell is settled.
    woken: VecDeque<(Watcher, RefId)>,
    unheld: Vec<RefId>,
    /// Every cycle of containment runs through one of these.
    suspects: BTreeSet<RefId>,
    /// The size of the values that are the code of functions, which counts as bookkeeping.
    pub code_bytes: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Cell {
    pub state: CellState,
    /// Everything that holds it, and how much of that is clients.
    pub holds: u64,
    pub clients: u64,
    payer: Option<Payer>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum CellState {
    /// Some of the watchers may have gone.
    Promised { owner: Owner, watchers: Vec<Watcher> },
    /// A failure is a value too, whose headers say what went wrong.
    Settled { value: Message, failed: bool, is_code: bool },
    /// It holds its target.
    Alias(RefId),
}

/// Who has made a promise. Each holds the cell for as long as it owes it.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum Owner {
    Client(ClientId),
    Task(TaskId),
}

impl Owner {
    fn room(self) -> u64 {
        match self {
            Self::Client(_) => PROMISE_ROOM,
            Self::Task(_) => LIGHT_COST,
        }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Watcher {
    Task(TaskId),
    Request(WaiterId),
}

impl Cell {
    /// Who still owes it.
    pub fn owner(&self) -> Option<Owner> {
        match self.state {
            CellState::Promised { owner, .. } => Some(owner),
            _ => None,
        }
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.state, CellState::Settled { failed: true, .. })
    }

    pub fn is_watched(&self) -> bool {
        matches!(&self.state, CellState::Promised { watchers, .. } if !watchers.is_empty())
    }

    fn target(&self) -> Option<RefId> {
        match self.state {
            CellState::Alias(target) => Some(target),
            _ => None,
        }
    }

    fn value(&self) -> Option<&Message> {
        match &self.state {
            CellState::Settled { value, .. } => Some(value),
            _ => None,
        }
    }
}

impl Refs {
    pub fn count_names(&self) -> usize {
        self.names.len()
    }

    /// The size of all values.
    pub fn stored_bytes(&self) -> u64 {
        self.cells.iter().filter_map(|(_, cell)| cell.value()).map(Message::size).sum()
    }

    /// A cell that nothing holds waits to be freed. It may be a promise that nobody will keep.
    pub fn is_live(&self, id: RefId) -> bool {
        self.cells.get(id).is_some_and(|cell| cell.holds > 0)
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        !self.woken.is_empty() || !self.unheld.is_empty()
    }
}

impl<H: Host> Broker<H> {
    pub(super) fn find_ref(&self, handle: Handle) -> Result<RefId> {
        match Held::from_handle(handle) {
            Some(Held::Ref(id)) if self.state.refs.is_live(id) => Ok(id),
            _ => Err(error!(
                Stale,
                "{handle} is no reference, or its object has been freed; keep a reference until \
                 its receiver has one"
            )),
        }
    }

    /// The cell at the end of a chain of aliases, at which all of the chain points afterwards.
    pub(super) fn resolve(&mut self, id: RefId) -> RefId {
        let mut root = id;
        while let Some(target) = self.state.refs.cells[root].target() {
            root = target;
        }
        let mut link = id;
        while let Some(target) = self.state.refs.cells[link].target().filter(|&it| it != root) {
            self.state.refs.cells[link].state = CellState::Alias(root);
            self.retain(Held::Ref(root));
            self.let_go_of_ref(target);
            link = target;
        }
        root
    }

    /// Has `watcher` woken when a promised cell is settled.
    pub(super) fn watch(&mut self, id: RefId, watcher: Watcher) {
        let (Refs { cells, waiters, .. }, tasks) =
            (&mut self.state.refs, &self.state.scheduler.tasks);
        let CellState::Promised { watchers, .. } = &mut cells[id].state else { return };
        let is_there = |watcher: &Watcher| match *watcher {
            Watcher::Task(id) => tasks.get(id).is_some(),
            Watcher::Request(id) => waiters.get(id).is_some(),
        };
        // This goes by the length, since a snapshot does not keep the capacity.
        let len = watchers.len();
        if len.is_power_of_two() && watchers.iter().filter(|it| is_there(it)).count() <= len / 2 {
            watchers.retain(is_there);
        }
        watchers.push(watcher);
    }

    pub(super) fn let_go_of_ref(&mut self, id: RefId) {
        let refs = &mut self.state.refs;
        refs.cells[id].holds -= 1;
        if refs.cells[id].holds == 0 {
            refs.unheld.push(id);
        } else if !refs.suspects.is_empty() {
            self.state.may_have_cycles = true;
            self.plan_tidy();
        }
    }

    /// Wakes the watchers of settled cells, and frees the cells that nothing holds.
    pub(super) fn advance_refs(&mut self) {
        while let Some((watcher, cell)) = self.state.refs.woken.pop_front() {
            match watcher {
                Watcher::Task(task) => self.input_settled(task, cell),
                Watcher::Request(waiter) => self.wake_waiter(waiter),
            }
        }
        while let Some(id) = self.state.refs.unheld.pop() {
            let refs = &mut self.state.refs;
            if let Some(cell) = refs.cells.remove(id) {
                refs.suspects.remove(&id);
                self.refund_cell(cell.payer, CELL_COST);
                self.drop_state(cell.state, cell.payer);
            }
        }
    }

    fn refund_cell(&mut self, payer: Option<Payer>, cost: u64) {
        self.state.memory.refund(cost);
        self.state.memory.accounts.refund(payer, cost);
    }

    /// Returns who has watched the cell.
    fn change_state(&mut self, id: RefId, state: CellState) -> Vec<Watcher> {
        let cell = &mut self.state.refs.cells[id];
        let (before, payer) = (std::mem::replace(&mut cell.state, state), cell.payer);
        self.drop_state(before, payer)
    }

    fn drop_state(&mut self, state: CellState, payer: Option<Payer>) -> Vec<Watcher> {
        match state {
            CellState::Promised { owner, watchers } => {
                self.refund_cell(payer, owner.room());
                return watchers;
            }
            CellState::Settled { value, is_code, .. } => {
                self.state.refs.code_bytes -= if is_code { value.size() } else { 0 };
                self.discard(value);
            }
            CellState::Alias(target) => self.let_go_of_ref(target),
        }
        Vec::new()
    }

    /// The cell with a function's code, which from now on is not among the live bytes.
    pub(super) fn find_code(&mut self, handle: Handle) -> Result<RefId> {
        let id = self.find_ref(handle)?;
        let refs = &mut self.state.refs;
        let CellState::Settled { value, is_code, .. } = &mut refs.cells[id].state else {
            return Err(error!(Invalid, "the code {handle} has no value; store it first"));
        };
        if !std::mem::replace(is_code, true) {
            refs.code_bytes += value.size();
        }
        Ok(id)
    }
}
