//! Ends the waits that could never end: of tasks for their own results, or for a worker that only
//! their own end would free.
//!
//! Searching at each alias or wait could cost a whole graph each time, so one search serves many.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::time::Duration;

use brokerd_protocol::error;
use brokerd_protocol::limits::MAX_SLOTS;

use super::Stage;
use crate::refs::Owner;
use crate::table::{LineId, RefId, TaskId, WaiterId};
use crate::{Broker, Host};

const SEARCH_DELAY: Duration = Duration::from_millis(20);

/// The pause after a search for each step that it took, which keeps searches a small share of the time.
const PAUSE_PER_STEP: Duration = Duration::from_micros(5);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Party {
    Task(TaskId),
    /// A request in which a running task waits.
    Wait(WaiterId),
    /// A free slot in one of the line's workers.
    Slot(LineId),
}

struct Node {
    party: Party,
    awaited: Vec<usize>,
    awaited_by: Vec<usize>,
    /// How many of the awaited must end first. Once all that can end have, the rest are stuck.
    missing: usize,
}

/// Who waits for whom.
#[derive(Default)]
struct Graph {
    nodes: Vec<Node>,
    places: BTreeMap<Party, usize>,
}

impl Graph {
    fn place_of(&mut self, party: Party) -> usize {
        match self.places.entry(party) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(new) => {
                let (awaited, awaited_by) = (Vec::new(), Vec::new());
                self.nodes.push(Node { party, awaited, awaited_by, missing: 0 });
                *new.insert(self.nodes.len() - 1)
            }
        }
    }

    fn is_stuck(&self, place: usize) -> bool {
        self.nodes[place].missing > 0
    }

    fn end_all_that_can(&mut self) {
        let mut ended: Vec<_> = (0..self.nodes.len()).filter(|&it| !self.is_stuck(it)).collect();
        while let Some(place) = ended.pop() {
            for waiting in mem::take(&mut self.nodes[place].awaited_by) {
                if self.is_stuck(waiting) {
                    self.nodes[waiting].missing -= 1;
                    ended.extend((!self.is_stuck(waiting)).then_some(waiting));
                }
            }
        }
    }

    /// One member of each cycle of stuck parties that has nothing to do with slots.
    fn in_cycles(&self) -> Vec<Party> {
        // Depth first. For each node seen: whether it is on the path.
        let mut on_path = vec![None; self.nodes.len()];
        let mut path = vec![(None::<usize>, (0..self.nodes.len()).rev().collect::<Vec<_>>())];
        let mut found = Vec::new();
        while let Some((place, awaited)) = path.last_mut() {
            let Some(next) = awaited.pop() else {
                place.iter().for_each(|&place| on_path[place] = Some(false));
                path.pop();
                continue;
            };
            let node = &self.nodes[next];
            match on_path[next] {
                Some(true) => found.push(node.party),
                None if self.is_stuck(next) && !matches!(node.party, Party::Slot(_)) => {
                    on_path[next] = Some(true);
                    path.push((Some(next), node.awaited.clone()));
                }
                _ => {}
            }
        }
        found
    }

    fn stuck_tasks(&self) -> impl Iterator<Item = (TaskId, &Node)> {
        self.nodes.iter().filter_map(|node| match node.party {
            Party::Task(id) if node.missing > 0 => Some((id, node)),
            _ => None,
        })
    }
}

impl<H: Host> Broker<H> {
    /// This task has come to wait, or something that others wait for has come to wait for it.
    pub(crate) fn suspect_task(&mut self, id: TaskId) {
        let scheduler = &mut self.state.scheduler;
        let may_be_stuck = scheduler.tasks.get(id).is_some_and(|task| match task.stage {
            Stage::Waiting { .. } => true,
            Stage::Queued => self.state.refs.may_fill_a_worker(),
            Stage::Assigned(_) => self.state.refs.waits_of(id).next().is_some(),
        });
        if may_be_stuck {
            scheduler.suspects.insert(id);
            self.plan_task_review(SEARCH_DELAY);
        }
    }

    /// Whom `party` waits for, and how many of those must end first.
    fn awaited_by(&mut self, party: Party, even_briefly: bool) -> (Vec<Party>, usize) {
        let (scheduler, refs) = (&self.state.scheduler, &self.state.refs);
        let all = |awaited: Vec<Party>| {
            let missing = awaited.len();
            (awaited, missing)
        };
        match party {
            Party::Task(id) => match scheduler.tasks.get(id).map(|task| (task.stage, task.line)) {
                Some((Stage::Waiting { .. }, _)) => {
                    let inputs = self.inputs_of(id);
                    all(self.owing(&inputs))
                }
                Some((Stage::Queued, line)) => all(vec![Party::Slot(line)]),
                Some((Stage::Assigned(worker), _)) => {
                    // Those of an earlier attempt may not have ended yet.
                    let waits = refs
                        .waits_of(id)
                        .filter(|&it| refs.blocks(it, worker.client, even_briefly));
                    all(waits.map(Party::Wait).collect())
                }
                None => all(Vec::new()),
            },
            Party::Wait(id) => {
                let (cells, missing) = self.cells_awaited_by(id);
                let tasks = self.owing(&cells);
                let missing = missing.saturating_sub(cells.len() - tasks.len());
                (tasks, missing)
            }
            Party::Slot(line) => {
                let workers = scheduler.lines[line].workers.iter().map(|it| &scheduler.workers[it]);
                let workers = workers.filter(|worker| worker.slots > 0);
                if workers.clone().any(|worker| worker.assigned.len() < MAX_SLOTS) {
                    return all(Vec::new());
                }
                let tasks = workers.flat_map(|worker| &worker.assigned);
                let tasks: Vec<_> = tasks.copied().map(Party::Task).collect();
                let missing = tasks.len().min(1);
                (tasks, missing)
            }
        }
    }

    /// The task that owes each of the cells that a task owes.
    fn owing(&self, cells: &[RefId]) -> Vec<Party> {
        let task_of = |&cell: &RefId| match self.state.refs.cells[cell].owner()? {
            Owner::Task(task) => Some(Party::Task(task)),
            Owner::Client(_) => None,
        };
        cells.iter().filter_map(task_of).collect()
    }

    /// All that the suspects wait for, however indirectly, and which of that is stuck.
    fn explore(&mut self, suspects: &BTreeSet<TaskId>, even_briefly: bool) -> Graph {
        let mut graph = Graph::default();
        for &id in suspects {
            graph.place_of(Party::Task(id));
        }
        let (mut place, mut edges) = (0, 0);
        while let Some(node) = graph.nodes.get(place) {
            let (awaited, missing) = self.awaited_by(node.party, even_briefly);
            let awaited: Vec<_> = awaited.into_iter().map(|party| graph.place_of(party)).collect();
            awaited.iter().for_each(|&other| graph.nodes[other].awaited_by.push(place));
            edges += awaited.len();
            (graph.nodes[place].awaited, graph.nodes[place].missing) = (awaited, missing);
            place += 1;
        }
        let pause = PAUSE_PER_STEP.saturating_mul(place.max(edges).try_into().unwrap_or(u32::MAX));
        self.state.scheduler.next_cycle_search = self.state.now + pause;
        graph.end_all_that_can();
        graph
    }

    pub(super) fn break_task_cycles(&mut self) {
        if self.state.scheduler.suspects.is_empty() {
            return;
        }
        let pause = self.state.scheduler.next_cycle_search - self.state.now;
        if !pause.is_zero() {
            return self.plan_task_review(pause);
        }
        let suspects = mem::take(&mut self.state.scheduler.suspects);
        let graph = self.explore(&suspects, false);
        let in_cycles = graph.in_cycles();
        if in_cycles.is_empty() {
            return self.fail_task_without_slot(&suspects);
        }
        in_cycles.into_iter().for_each(|party| self.fail_in_cycle(party));
        // That may not have freed them all.
        graph.stuck_tasks().for_each(|(id, _)| self.suspect_task(id));
    }

    fn fail_in_cycle(&mut self, party: Party) {
        let error = |what: String| error!(Invalid, "{what} its own result, in a cycle");
        let id = match party {
            Party::Task(id) => Some(id),
            Party::Wait(wait) => self.state.refs.task_in(wait),
            Party::Slot(_) => None,
        };
        let Some((id, task)) = id.and_then(|id| Some((id, self.state.scheduler.tasks.get(id)?)))
        else {
            return;
        };
        let name = task.function();
        if matches!(task.stage, Stage::Assigned(_)) {
            self.fail_waits_of(id, &error(format!("the task {name:?} waits for what depends on")));
        } else {
            let what = format!("the task {name:?} can never run: its inputs wait for");
            self.fail_task(id, &error(what));
        }
    }

    /// Fails the queued task that would have run first, of those that stuck ones wait for.
    ///
    /// Here a wait with a timeout counts too: all that it could do is to run out.
    fn fail_task_without_slot(&mut self, suspects: &BTreeSet<TaskId>) {
        if !self.state.refs.may_fill_a_worker() {
            return;
        }
        let graph = self.explore(suspects, true);
        let tasks = &self.state.scheduler.tasks;
        let awaited = graph.stuck_tasks().filter(|(_, node)| !node.awaited_by.is_empty());
        let queued = awaited.map(|(id, _)| id).filter(|&id| tasks[id].stage == Stage::Queued);
        if let Some(id) = queued.min_by_key(|&id| tasks[id].rank) {
            let error = error!(
                Limit,
                "the task {:?} can never run: each worker is at its limit of {MAX_SLOTS} tasks, \
                 which all wait; return references or pass them as arguments instead of waiting \
                 for them, or start more workers",
                tasks[id].function()
            );
            self.fail_task(id, &error);
            graph.stuck_tasks().for_each(|(id, _)| self.suspect_task(id));
        }
    }
}
