//! What the simulation recounts of the references.

use std::collections::BTreeMap;

use super::names::NAME_COST;
use super::{CELL_COST, CellState, Owner, Refs, Watcher};
use crate::State;
use crate::holds::Held;
use crate::message::Message;
use crate::table::{ClientId, RefId, TaskId};

impl Refs {
    pub fn values(&self) -> impl Iterator<Item = &Message> {
        self.cells.iter().filter_map(|(_, cell)| cell.value())
    }

    /// Those of names and aliases.
    pub fn holds(&self) -> impl Iterator<Item = Held> {
        let targets = self.cells.iter().filter_map(|(_, cell)| cell.target());
        targets.chain(self.names.values().copied()).map(Held::Ref)
    }

    /// What counts against the budget beside the values.
    pub fn books(&self) -> u64 {
        let cells = self.cells.iter().map(|(_, it)| CELL_COST + it.owner().map_or(0, Owner::room));
        cells.sum::<u64>() + self.names.len() as u64 * NAME_COST
    }

    pub fn names(&self) -> Vec<String> {
        self.names.keys().cloned().collect()
    }

    /// The end of a chain of aliases, which stays as it is.
    pub fn root(&self, id: RefId) -> RefId {
        let mut chain = std::iter::successors(Some(id), |&id| self.cells[id].target());
        let root = chain.by_ref().take(self.cells.len()).last();
        root.filter(|_| chain.next().is_none()).expect("aliases form no cycle")
    }

    /// How many times a task has yet to be woken.
    pub fn wakes_due_to(&self, task: TaskId) -> usize {
        let watching = self.cells.iter().flat_map(|(_, cell)| match &cell.state {
            CellState::Promised { watchers, .. } => watchers.as_slice(),
            _ => &[],
        });
        let all = watching.chain(self.woken.iter().map(|(watcher, _)| watcher));
        all.filter(|watcher| matches!(watcher, Watcher::Task(id) if *id == task)).count()
    }

    /// Who owes the cells that a running task cannot go on without.
    pub fn surely_awaited_by(&self, task: TaskId, client: ClientId) -> Vec<Owner> {
        let mut owners = Vec::new();
        for wait in self.waits_of(task).filter(|&wait| self.blocks(wait, client, false)) {
            let watched = self.cells.iter().filter_map(|(_, cell)| match &cell.state {
                CellState::Promised { owner, watchers } => Some((*owner, watchers)),
                _ => None,
            });
            let is_it = |it: &&Watcher| matches!(it, Watcher::Request(id) if *id == wait);
            let watched: Vec<Owner> = watched
                .flat_map(|(owner, all)| all.iter().filter(is_it).map(move |_| owner))
                .collect();
            // With more, any one may do.
            if let [only] = watched[..] {
                owners.push(only);
            }
        }
        owners
    }

    /// Crosses the cells off `counts`, which has every hold that there is.
    pub fn audit(&self, state: &State, counts: &mut BTreeMap<Held, u64>) {
        let mut code_bytes = 0;
        for (id, cell) in self.cells.iter() {
            let held = Held::Ref(id);
            let clients = state.clients.iter().filter(|(_, it)| it.holds.contains_key(&held));
            assert_eq!(cell.clients, clients.count() as u64, "{id:?}");
            assert_eq!(cell.holds, counts.remove(&held).unwrap_or(0), "{id:?}");
            assert_eq!(cell.holds == 0, self.unheld.contains(&id), "{id:?}");
            match &cell.state {
                &CellState::Promised { owner: Owner::Client(maker), .. } if cell.holds > 0 => {
                    assert!(state.clients[maker].holds.contains_key(&held), "nobody owes {id:?}");
                }
                &CellState::Promised { owner: Owner::Task(task), .. } => {
                    assert!(state.scheduler.tasks[task].owes(id), "nobody owes {id:?}");
                }
                CellState::Settled { value, is_code: true, .. } => code_bytes += value.size(),
                _ => {}
            }
        }
        assert_eq!(self.code_bytes, code_bytes);
        assert!(self.suspects.iter().all(|&id| self.cells.get(id).is_some()));
        assert_eq!(self.names.len(), self.named.len());
        assert!(self.names.iter().all(|(name, id)| self.named[id] == *name));
        assert!(self.task_waits.iter().all(|&(task, wait)| self.task_in(wait) == Some(task)));
        let parked: usize = state.clients.iter().map(|(_, client)| client.waiting.len()).sum();
        assert!(self.waiters.len() <= parked, "a waiter has outlived its request");
    }
}
