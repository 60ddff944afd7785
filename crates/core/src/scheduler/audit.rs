//! For the simulation: recomputes from scratch all that this part keeps count of.

use std::collections::BTreeMap;

use brokerd_protocol::Handle;
use brokerd_protocol::tasks::{CPU, GPU, UNIT};

use super::actors::Life;
use super::resources::Holder;
use super::task_queues::NAME_COST;
use super::workers::MEMBER_COST;
use super::{Scheduler, Stage, Task};
use crate::clients::{Awaits, Clients};
use crate::ids::{ClientId, Held, QueueId, TaskId};
use crate::objects::{Message, Notice, Objects, Owner, Tally, Watcher};

impl Task {
    /// Who owes each of the inputs that are not settled.
    fn awaited(&self, objects: &Objects) -> Vec<Owner> {
        let owner = |input: &Held| match *input {
            Held::Ref(id) => objects.reference(objects.root(id)).owner(),
            other => panic!("{other:?} is no input"),
        };
        self.message.refs()[..self.inputs].iter().filter_map(owner).collect()
    }
}

/// Each watcher of a promise, and who owes that.
fn watchers(objects: &Objects) -> impl Iterator<Item = (Watcher, Owner)> {
    objects
        .refs()
        .table
        .values()
        .flat_map(|it| it.watchers().iter().copied().zip(it.owner().into_iter().cycle()))
}

impl Scheduler {
    pub fn inboxes(&self) -> impl Iterator<Item = QueueId> {
        self.workers.keys().map(|id| id.inbox)
    }

    pub fn actor_handles(&self) -> impl Iterator<Item = Handle> {
        self.actors.keys().map(|&id| Held::Ref(id).handle())
    }

    pub fn submitted(&self) -> u64 {
        self.totals.submitted
    }

    pub fn tally<'a>(&'a self, tally: &mut Tally<'a>) {
        tally.messages.extend(self.tasks.values().map(|task| &task.message));
        let refs = self.tasks.values().flat_map(|task| task.results.iter().chain(&task.code));
        let queues = self.workers.values().filter_map(|it| it.cancellations).chain(self.inboxes());
        tally.holds.extend(refs.copied().map(Held::Ref).chain(queues.map(Held::Queue)));
        let names: usize = self.task_queues.values().map(|it| 1 + it.functions.len()).sum();
        let members: usize = self.workers.values().map(|worker| worker.task_queues.len()).sum();
        assert_eq!(self.names, names as u64);
        let calls = self.tasks.values().filter_map(|task| self.task_queues[task.queue].actor);
        let streams =
            self.streams.values().map(|it| it.1).chain(self.ended_streams.iter().copied());
        tally.holds.extend(calls.map(Held::Ref).chain(streams.map(Held::Queue)));
        for (&id, actor) in &self.actors {
            tally.holds.extend(actor.holds(id));
            tally.bookkeeping += actor.cost();
        }
        let supplies = self.task_queues.values().filter_map(|queue| queue.supply.as_ref());
        tally.bookkeeping += self.tasks.values().map(Task::cost).sum::<u64>()
            + supplies.map(|it| it.cost()).sum::<u64>()
            + self.names * NAME_COST
            + members as u64 * MEMBER_COST;
    }

    /// `untaken` gives the messages of a queue whose tickets nobody has taken.
    pub fn audit<'a>(
        &self,
        clients: &Clients,
        objects: &Objects,
        untaken: impl Fn(QueueId) -> Vec<&'a Message>,
    ) {
        self.audit_tasks(objects);
        self.audit_task_queues();
        self.audit_actors(objects);
        self.audit_resources();
        self.audit_workers(clients, untaken);
        if objects.notices().next().is_none() && self.suspects.is_empty() {
            self.assert_has_no_cycle(objects);
        }
        assert!(self.suspects.is_empty() || self.review_at.is_some(), "no search is planned");
        assert!(self.task_waits.iter().all(|&(task, wait)| self.waits[wait].task == Some(task)));
        assert!(
            self.waits.iter().all(|(id, it)| clients.awaits(it.caller) == Some(Awaits::Refs(id)))
        );
    }

    fn audit_tasks(&self, objects: &Objects) {
        for (id, task) in self.tasks.iter() {
            let awaited = task.awaited(objects).len();
            match task.stage {
                Stage::Waiting { missing } => {
                    let queue = &self.task_queues[task.queue];
                    let is_in_line = match (queue.actor, &task.needs, &queue.supply) {
                        (Some(actor), ..) => {
                            self.actors[&actor].held_back.contains(&(task.caller, task.rank, id))
                        }
                        (_, Some(needs), Some(supply)) => {
                            supply.waiting.get(needs).is_some_and(|it| it.contains_key(&task.rank))
                        }
                        _ => false,
                    };
                    let watching = watchers(objects)
                        .filter(|it| matches!(it.0, Watcher::Task(it) if it == id))
                        .count();
                    let due = objects.notices().filter(
                        |it| matches!(it, Notice::Settled(Watcher::Task(it), _) if *it == id),
                    );
                    assert!(
                        (missing > 0 || is_in_line)
                            && watching == awaited
                            && missing == watching + due.count(),
                        "{id:?}"
                    );
                }
                _ if awaited > 0 => panic!("{id:?} does not wait for its inputs"),
                Stage::Queued => assert_eq!(self.task_queues[task.queue].queued[&task.rank], id),
                Stage::Assigned(worker) => assert!(self.workers[&worker].assigned.contains(&id)),
            }
            assert!(
                task.results
                    .iter()
                    .all(|&it| objects.reference(it).owner() == Some(Owner::Task(id))),
                "{id:?}"
            );
            assert!(!task.results.is_empty() || matches!(task.stage, Stage::Assigned(_)), "{id:?}");
            assert!(task.message.failures < task.max_attempts, "{id:?}");
        }
        for (id, reference) in objects.refs().table.iter() {
            if let Some(Owner::Task(task)) = reference.owner() {
                assert!(self.tasks[task].results.contains(&id), "nobody owes {id:?}");
            }
        }
        let (open, totals) =
            (self.tasks.values().filter(|it| !it.results.is_empty()).count() as u64, &self.totals);
        assert_eq!(totals.submitted, totals.finished + totals.failed + totals.cancelled + open);
    }

    fn audit_task_queues(&self) {
        for (id, queue) in self.task_queues.iter() {
            assert_eq!(self.by_name[&queue.name], id);
            assert_eq!(queue.is_dirty, self.dirty_queues.contains(&id), "{id:?}");
            let functions: Vec<&str> =
                self.tasks.values().filter(|it| it.queue == id).map(Task::function).collect();
            assert_eq!(
                [queue.tasks; 2],
                [functions.len() as u64, queue.functions.values().sum()],
                "{id:?}"
            );
            for (name, &count) in &queue.functions {
                assert_eq!(count, functions.iter().filter(|it| *it == name).count() as u64);
            }
            assert!(queue.queued.values().all(|&task| self.tasks[task].stage == Stage::Queued));
            let serving =
                self.workers.iter().filter(|(_, worker)| worker.task_queues.contains(&id));
            assert!(serving.map(|(worker, _)| worker).eq(&queue.workers), "{id:?}");
            if queue.workers.is_empty() && !queue.is_dirty && queue.actor.is_none() {
                assert!(!queue.is_unused(), "{id:?} has leaked");
                let is_timed = queue.unserved_since.is_some() && self.review_at.is_some();
                assert!(queue.queued.is_empty() || is_timed, "the tasks of {id:?} wait in silence");
            }
        }
        assert_eq!(self.by_name.len(), self.task_queues.len());
        assert_eq!(self.queued, self.task_queues.values().map(|it| it.queued.len()).sum::<usize>());
    }

    fn audit_actors(&self, objects: &Objects) {
        let is_quiet = !self.is_dirty() && objects.notices().next().is_none();
        for (&id, actor) in &self.actors {
            let queue = &self.task_queues[actor.queue];
            assert_eq!(queue.actor, Some(id));
            let has_worker = matches!(actor.life, Life::Constructing(_) | Life::Alive);
            assert_eq!(queue.workers.len(), usize::from(has_worker), "{id:?}");
            assert_eq!(
                self.grant_of(Holder::Actor(id)).is_some(),
                actor.has_process && actor.needs.is_some()
            );
            assert!(actor.life != Life::Lost || actor.has_process, "nobody will report on {id:?}");
            if is_quiet {
                assert!(!actor.is_dead() || queue.tasks == 0, "{id:?} is dead, and has calls");
                let is_freed = objects.holds_on(Held::Ref(id)).is_none();
                assert!(!is_freed || (actor.is_dead() && actor.has_process), "{id:?} has leaked");
                let is_stuck = |&(.., call): &(u64, i64, TaskId)| {
                    self.call_before(call).is_none()
                        && self.tasks[call].stage == Stage::Waiting { missing: 0 }
                };
                assert!(
                    !actor.held_back.iter().any(is_stuck),
                    "a call of {id:?} is held back in vain"
                );
            }
        }
        assert!(
            self.actor_names.iter().all(|(name, id)| self.actors[id].name.as_ref() == Some(name)
                && !self.actors[id].is_dead())
        );
    }

    /// Nothing but a processor, which a task gets back when its wait ends, is granted twice.
    fn audit_resources(&self) {
        let mut gpus = BTreeMap::<String, u64>::new();
        for (id, supply) in
            self.task_queues.iter().filter_map(|(id, it)| Some((id, it.supply.as_ref()?)))
        {
            let is_within =
                |(&name, &used): (&&str, &u64)| name == CPU || used <= supply.totals.of(name);
            assert!(self.used_in(id, supply).iter().all(is_within), "{id:?}");
            for (&holder, granted) in &supply.grants {
                let amount = self.needs_of(holder).map_or(0, |it| it.1.of(GPU));
                assert_eq!(granted.len() as u64, amount.div_ceil(UNIT));
                granted
                    .iter()
                    .for_each(|it| *gpus.entry(it.clone()).or_default() += amount.min(UNIT));
            }
            assert!(self.is_dirty() || self.next_holder(id).is_none(), "{id:?} grants too little");
        }
        assert!(gpus == self.gpus_in_use && gpus.values().all(|&used| used <= UNIT));
    }

    fn audit_workers<'a>(&self, clients: &Clients, untaken: impl Fn(QueueId) -> Vec<&'a Message>) {
        for (&id, worker) in &self.workers {
            assert!(clients.is_connected(id.client), "a worker has outlived its client");
            let tasks = || worker.assigned.iter().map(|&task| &self.tasks[task]);
            assert!(tasks().all(|task| task.stage == Stage::Assigned(id)));

            let copies = untaken(id.inbox);
            let not_begun = tasks().filter(|task| copies.iter().any(|it| task.has_copy(it)));
            assert_eq!(not_begun.count(), copies.len(), "{:?}", id.inbox);

            if !copies.is_empty() && worker.assigned.len() > worker.slots {
                assert!(worker.slots > 0, "{:?} has no slots, but is given tasks", id.inbox);
                assert!(self.review_at.is_some(), "tasks are stuck in {:?}", id.inbox);
            }
            let has_offer = worker.task_queues.iter().any(|&it| self.next_in(it, true).is_some());
            let is_idle = worker.assigned.len() < worker.slots;
            assert!(!(is_idle && has_offer) || self.is_dirty(), "{:?} idles in vain", id.inbox);
        }
    }

    /// Who owes the promises that a running task cannot go on without.
    fn surely_awaited_by(&self, objects: &Objects, task: TaskId, client: ClientId) -> Vec<Owner> {
        let only_owner = |wait| {
            let mut owners =
                watchers(objects).filter(|it| matches!(it.0, Watcher::Wait(id) if id == wait));
            // With more, any one may do.
            owners.next().filter(|_| owners.next().is_none()).map(|(_, owner)| owner)
        };
        self.waits_of(task)
            .filter(|&it| self.waits[it].blocks(client, false))
            .filter_map(only_owner)
            .collect()
    }

    /// Strikes out the tasks that wait for none of the others, until none is left.
    fn assert_has_no_cycle(&self, objects: &Objects) {
        let awaited = |id, task: &Task| match task.stage {
            Stage::Assigned(worker) => self.surely_awaited_by(objects, id, worker.client),
            Stage::Queued => {
                let queue = &self.task_queues[task.queue];
                let worker = queue.actor.and(queue.workers.first()).map(|it| &self.workers[it]);
                let alone = worker.filter(|it| it.slots == 1 && it.assigned.len() == 1);
                alone.map(|it| Owner::Task(it.assigned[0])).into_iter().collect()
            }
            Stage::Waiting { .. } => task
                .awaited(objects)
                .into_iter()
                .chain(self.call_before(id).map(Owner::Task))
                .collect(),
        };
        let mut left: Vec<(TaskId, Vec<Owner>)> =
            self.tasks.iter().map(|(id, task)| (id, awaited(id, task))).collect();
        while !left.is_empty() {
            let ids: Vec<TaskId> = left.iter().map(|&(id, _)| id).collect();
            left.retain(|(_, awaited)| ids.iter().any(|&id| awaited.contains(&Owner::Task(id))));
            assert!(left.len() < ids.len(), "{ids:?} wait for each other unnoticed");
        }
    }
}
