//! Ends the waits that could never end: of tasks for their own results, or for a worker or a
//! resource that only their own end would free.
//!
//! Searching at each alias or wait could cost a whole graph each time, so one search serves many.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::time::Duration;

use brokerd_protocol::error;
use brokerd_protocol::limits::MAX_SLOTS;

use super::actors::CONSTRUCTOR_RANK;
use super::resources::Holder;
use super::{Scheduler, Stage, Worker};
use crate::ids::{RefId, TaskId, TaskQueueId, WaitId};
use crate::objects::{Context, Objects, Owner};
use crate::time::Clock;

const SEARCH_DELAY: Duration = Duration::from_millis(20);

/// The pause after a search for each step that it took, which keeps searches a small share of the time.
const PAUSE_PER_STEP: Duration = Duration::from_micros(5);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Party {
    Task(TaskId),
    /// A request in which a running task waits.
    Wait(WaitId),
    /// A free slot in one of the task queue's workers.
    Slot(TaskQueueId),
    /// The same in the worker of an actor, for which no other can stand in.
    Turn(TaskQueueId),
    /// The resources that a task or an actor is yet to be granted.
    Grant(Holder),
    /// An actor's end, which comes after that of the calls that it has begun.
    End(RefId),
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

    /// One member of each cycle of stuck parties that has nothing to do with slots or resources.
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
                None if self.is_stuck(next)
                    && !matches!(node.party, Party::Slot(_) | Party::Grant(_)) =>
                {
                    on_path[next] = Some(true);
                    path.push((Some(next), node.awaited.clone()));
                }
                _ => {}
            }
        }
        found
    }

    fn waits_for_itself(&self, start: usize) -> bool {
        let (mut seen, mut due) = (BTreeSet::new(), vec![start]);
        while let Some(place) = due.pop() {
            let awaited = self.nodes[place].awaited.iter();
            due.extend(awaited.filter(|&&it| self.is_stuck(it) && seen.insert(it)));
        }
        seen.contains(&start)
    }

    fn stuck_tasks(&self) -> impl Iterator<Item = (TaskId, &Node)> {
        self.nodes.iter().filter_map(|node| match node.party {
            Party::Task(id) if node.missing > 0 => Some((id, node)),
            _ => None,
        })
    }
}

/// The tasks that owe any of these promises.
fn owing(objects: &Objects, promises: &[RefId]) -> Vec<Party> {
    let task_of = |&id: &RefId| match objects.reference(id).owner()? {
        Owner::Task(task) => Some(Party::Task(task)),
        Owner::Client(_) => None,
    };
    promises.iter().filter_map(task_of).collect()
}

impl Scheduler {
    /// This task has come to wait, or something that others wait for has come to wait for it.
    pub fn suspect(&mut self, clock: &mut Clock, mut id: TaskId) {
        // A cycle through a queued call also runs through one that its actor has begun.
        if let Some(task) =
            self.tasks.get(id).filter(|it| it.stage == Stage::Queued && !self.task_waits.is_empty())
            && let Some(begun) = self.first_begun_by_actor(task.queue)
        {
            id = begun;
        }
        let may_be_stuck = self.tasks.get(id).is_some_and(|task| match task.stage {
            Stage::Waiting { .. } => true,
            Stage::Queued => {
                let waiter =
                    self.task_queues[task.queue].actor.map_or(Holder::Task(id), Holder::Actor);
                self.waits_may_fill_a_worker()
                    || !self.task_waits.is_empty() && self.in_the_way_of(waiter).is_some()
            }
            Stage::Assigned(_) => self.waits_of(id).next().is_some(),
        });
        if may_be_stuck {
            self.suspects.insert(id);
            self.plan_review(clock, SEARCH_DELAY);
        }
    }

    fn worker_of_actor(&self, queue: TaskQueueId) -> Option<&Worker> {
        let queue = &self.task_queues[queue];
        queue.actor.and(queue.workers.first()).map(|id| &self.workers[id])
    }

    fn first_begun_by_actor(&self, queue: TaskQueueId) -> Option<TaskId> {
        self.worker_of_actor(queue)?.assigned.front().copied()
    }

    /// Whom `party` waits for, and how many of those must end first.
    fn awaited_by(
        &self,
        objects: &mut Objects,
        party: Party,
        even_briefly: bool,
    ) -> (Vec<Party>, usize) {
        let (awaited, missing) = match party {
            Party::Task(id) => (self.awaited_by_task(objects, id, even_briefly), usize::MAX),
            Party::Wait(id) => {
                let (promises, missing) = self.waits[id].awaited(objects);
                let tasks = owing(objects, &promises);
                let owed_by_clients = promises.len() - tasks.len();
                (tasks, missing.saturating_sub(owed_by_clients))
            }
            Party::Turn(id) => {
                let is_constructor = |it: &TaskId| self.tasks[*it].rank == CONSTRUCTOR_RANK;
                let is_full = |it: &&Worker| {
                    it.assigned.len() >= it.slots || it.assigned.front().is_some_and(is_constructor)
                };
                let begun = self
                    .worker_of_actor(id)
                    .filter(is_full)
                    .into_iter()
                    .flat_map(|it| &it.assigned);
                (begun.copied().map(Party::Task).collect(), 1)
            }
            Party::Grant(waiter) => {
                let (_, holders, must_all_end) = self.in_the_way_of(waiter).unwrap_or_default();
                let ends = holders.into_iter().map(|holder| match holder {
                    Holder::Task(id) => Party::Task(id),
                    Holder::Actor(id) => Party::End(id),
                });
                (ends.collect(), if must_all_end { usize::MAX } else { 1 })
            }
            Party::End(id) => {
                let worker = self.worker_of_actor(self.actors[&id].queue);
                let begun = worker.into_iter().flat_map(|it| &it.assigned);
                (begun.copied().map(Party::Task).collect(), usize::MAX)
            }
            Party::Slot(id) => {
                let workers = self.task_queues[id]
                    .workers
                    .iter()
                    .map(|it| &self.workers[it])
                    .filter(|it| it.slots > 0);
                let are_full = workers.clone().all(|worker| worker.assigned.len() >= MAX_SLOTS);
                (
                    workers
                        .filter(|_| are_full)
                        .flat_map(|it| &it.assigned)
                        .copied()
                        .map(Party::Task)
                        .collect(),
                    1,
                )
            }
        };
        let missing = missing.min(awaited.len());
        (awaited, missing)
    }

    fn awaited_by_task(&self, objects: &mut Objects, id: TaskId, even_briefly: bool) -> Vec<Party> {
        let Some(task) = self.tasks.get(id) else { return Vec::new() };
        match task.stage {
            Stage::Waiting { .. } => {
                let inputs = task.inputs(objects);
                let before = self.call_before(id).map(Party::Task);
                let grant = task.needs.is_some().then_some(Party::Grant(Holder::Task(id)));
                owing(objects, &inputs).into_iter().chain(before).chain(grant).collect()
            }
            Stage::Queued => match self.task_queues[task.queue].actor {
                Some(actor) => vec![Party::Turn(task.queue), Party::Grant(Holder::Actor(actor))],
                None => vec![Party::Slot(task.queue), Party::Grant(Holder::Task(id))],
            },
            // The waits of an earlier attempt may not have ended yet.
            Stage::Assigned(by) => self
                .waits_of(id)
                .filter(|&it| self.waits[it].blocks(by.client, even_briefly))
                .map(Party::Wait)
                .collect(),
        }
    }

    /// All that the suspects wait for, however indirectly, and which of that is stuck.
    fn explore(
        &mut self,
        cx: &mut Context,
        suspects: &BTreeSet<TaskId>,
        even_briefly: bool,
    ) -> Graph {
        let (mut graph, mut place, mut edges) = (Graph::default(), 0, 0);
        suspects.iter().for_each(|&id| _ = graph.place_of(Party::Task(id)));
        while let Some(node) = graph.nodes.get(place) {
            let (awaited, missing) = self.awaited_by(cx.objects, node.party, even_briefly);
            let awaited: Vec<_> = awaited.into_iter().map(|party| graph.place_of(party)).collect();
            awaited.iter().for_each(|&other| graph.nodes[other].awaited_by.push(place));
            edges += awaited.len();
            (graph.nodes[place].awaited, graph.nodes[place].missing) = (awaited, missing);
            place += 1;
        }
        let steps = place.max(edges).try_into().unwrap_or(u32::MAX);
        self.next_cycle_search = cx.env.now() + PAUSE_PER_STEP.saturating_mul(steps);
        graph.end_all_that_can();
        graph
    }

    pub(super) fn break_cycles(&mut self, cx: &mut Context) {
        if self.suspects.is_empty() {
            return;
        }
        let pause = self.next_cycle_search - cx.env.now();
        if !pause.is_zero() {
            return self.plan_review(cx.env.clock, pause);
        }
        let suspects = mem::take(&mut self.suspects);
        let graph = self.explore(cx, &suspects, false);
        let in_cycles = graph.in_cycles();
        if in_cycles.is_empty() && !self.fail_task_without_grant(cx, &graph) {
            return self.fail_task_without_slot(cx, &suspects);
        }
        in_cycles.into_iter().for_each(|party| self.fail_in_cycle(cx, party));
        // That may not have freed them all.
        graph.stuck_tasks().for_each(|(id, _)| self.suspect(cx.env.clock, id));
    }

    fn fail_in_cycle(&mut self, cx: &mut Context, party: Party) {
        let id = match party {
            Party::Task(id) => Some(id),
            Party::Wait(id) => self.waits.get(id).and_then(|wait| wait.task),
            Party::Turn(queue) => self.first_begun_by_actor(queue),
            Party::End(actor) => {
                self.actors.get(&actor).and_then(|it| self.first_begun_by_actor(it.queue))
            }
            Party::Slot(_) | Party::Grant(_) => None,
        };
        let Some((id, task)) = id.and_then(|id| Some((id, self.tasks.get(id)?))) else { return };
        let error = |what| {
            error!(Invalid, "the task {:?} {what} its own result, in a cycle", task.function())
        };
        match task.stage {
            Stage::Assigned(_) => self.fail_waits_of(cx, id, &error("waits for what depends on")),
            Stage::Queued => {
                self.fail_task(cx.objects, id, &error("can never run: its actor waits for"))
            }
            Stage::Waiting { .. } => {
                self.fail_task(cx.objects, id, &error("can never run: its inputs wait for"))
            }
        }
    }

    /// Fails one task whose resources are held by those who wait for it, if there is any.
    fn fail_task_without_grant(&mut self, cx: &mut Context, graph: &Graph) -> bool {
        let found = graph.stuck_tasks().find_map(|(id, node)| {
            let &place = node.awaited.last().filter(|&&it| graph.is_stuck(it))?;
            let Party::Grant(waiter) = graph.nodes[place].party else { return None };
            let (resource, ..) = self.in_the_way_of(waiter)?;
            graph.waits_for_itself(place).then_some((id, resource))
        });
        let Some((id, resource)) = found else { return false };
        let error = error!(
            Invalid,
            "the task {:?} can never run: it needs {resource:?}, whose holders wait for it, in a \
             cycle; return its reference instead of waiting for it, or ask for less",
            self.tasks[id].function()
        );
        self.fail_task(cx.objects, id, &error);
        true
    }

    /// Fails the queued task that would have run first, of those that stuck ones wait for.
    ///
    /// Here a wait with a timeout counts too: all that it could do is to run out.
    fn fail_task_without_slot(&mut self, cx: &mut Context, suspects: &BTreeSet<TaskId>) {
        if !self.waits_may_fill_a_worker() {
            return;
        }
        let graph = self.explore(cx, suspects, true);
        let awaited = graph.stuck_tasks().filter(|(_, node)| !node.awaited_by.is_empty());
        let queued = awaited.map(|(id, _)| id).filter(|&id| self.tasks[id].stage == Stage::Queued);
        if let Some(id) = queued.min_by_key(|&id| self.tasks[id].rank) {
            let error = error!(
                Limit,
                "the task {:?} can never run: each worker is at its limit of {MAX_SLOTS} tasks, \
                 which all wait; return references or pass them as arguments instead of waiting \
                 for them, or start more workers",
                self.tasks[id].function()
            );
            self.fail_task(cx.objects, id, &error);
            graph.stuck_tasks().for_each(|(id, _)| self.suspect(cx.env.clock, id));
        }
    }
}
