//! What the simulation recounts of the scheduler.

use super::workers::MEMBER_COST;
use super::{NAME_COST, Scheduler, Stage, TASK_COST, Task};
use crate::State;
use crate::holds::Held;
use crate::message::Message;
use crate::refs::Owner;
use crate::table::{QueueId, RefId, TaskId};

impl Task {
    pub fn owes(&self, result: RefId) -> bool {
        self.results.contains(&result)
    }

    /// Who owes each of the inputs that are not settled.
    fn awaited(&self, state: &State) -> Vec<Owner> {
        let owner = |input: &Held| match *input {
            Held::Ref(id) => state.refs.cells[state.refs.root(id)].owner(),
            other => panic!("{other:?} is no input"),
        };
        self.message.refs()[..self.inputs].iter().filter_map(owner).collect()
    }
}

impl Scheduler {
    pub fn arguments(&self) -> impl Iterator<Item = &Message> {
        self.tasks.iter().map(|(_, task)| &task.message)
    }

    /// Those beside the arguments'.
    pub fn holds(&self) -> impl Iterator<Item = Held> {
        let cells = self.tasks.iter().flat_map(|(_, task)| task.results.iter().chain(&task.code));
        let cancellations = self.workers.values().filter_map(|worker| worker.cancellations);
        cells.copied().map(Held::Ref).chain(self.inboxes().chain(cancellations).map(Held::Queue))
    }

    /// What counts against the budget beside the arguments.
    pub fn books(&self) -> u64 {
        let names: usize = self.lines.iter().map(|(_, line)| 1 + line.functions.len()).sum();
        let members: usize = self.workers.values().map(|worker| worker.lines.len()).sum();
        assert_eq!(self.functions, names);
        self.tasks.len() as u64 * TASK_COST
            + names as u64 * NAME_COST
            + members as u64 * MEMBER_COST
    }

    pub fn inboxes(&self) -> impl Iterator<Item = QueueId> {
        self.workers.keys().map(|id| id.inbox)
    }

    pub fn submitted(&self) -> u64 {
        self.totals.submitted
    }

    /// `untaken` gives the messages of a queue whose tickets nobody has taken.
    pub fn audit<'a>(&self, state: &State, untaken: impl Fn(QueueId) -> Vec<&'a Message>) {
        self.audit_tasks(state);
        self.audit_lines();
        self.audit_workers(state, untaken);
        if !state.refs.has_work() && self.suspects.is_empty() {
            self.assert_has_no_cycle(state);
        }
        assert!(self.suspects.is_empty() || self.review_at.is_some(), "no search is planned");
    }

    fn audit_tasks(&self, state: &State) {
        for (id, task) in self.tasks.iter() {
            let awaited = task.awaited(state).len();
            match task.stage {
                Stage::Waiting { missing } => {
                    assert_eq!(missing, state.refs.wakes_due_to(id), "{id:?}");
                    assert!(missing > 0 && (missing == awaited || state.refs.has_work()), "{id:?}");
                }
                _ if awaited > 0 => panic!("{id:?} does not wait for its inputs"),
                Stage::Queued => assert_eq!(self.lines[task.line].queued[&task.rank], id),
                Stage::Assigned(worker) => assert!(self.workers[&worker].assigned.contains(&id)),
            }
            let owner = |&result: &RefId| state.refs.cells[result].owner();
            assert!(task.results.iter().all(|it| owner(it) == Some(Owner::Task(id))), "{id:?}");
            assert!(!task.results.is_empty() || matches!(task.stage, Stage::Assigned(_)), "{id:?}");
            assert!(task.message.failures < task.max_attempts, "{id:?}");
        }
        let open = self.tasks.iter().filter(|(_, task)| !task.results.is_empty()).count() as u64;
        let totals = &self.totals;
        assert_eq!(totals.submitted, totals.finished + totals.failed + totals.cancelled + open);
    }

    fn audit_lines(&self) {
        for (id, line) in self.lines.iter() {
            assert_eq!(self.line_names[&line.name], id);
            assert_eq!(line.is_stirred, self.stirred_lines.contains(&id), "{id:?}");
            let tasks = self.tasks.iter().filter(|(_, task)| task.line == id);
            let functions: Vec<&str> = tasks.map(|(_, task)| task.function()).collect();
            assert_eq!(line.tasks, functions.len() as u64, "{id:?}");
            assert_eq!(line.tasks, line.functions.values().sum::<u64>(), "{id:?}");
            for (name, &count) in &line.functions {
                assert_eq!(count, functions.iter().filter(|it| *it == name).count() as u64);
            }
            assert!(line.queued.values().all(|&task| self.tasks[task].stage == Stage::Queued));
            let serving = self.workers.iter().filter(|(_, worker)| worker.lines.contains(&id));
            assert!(serving.map(|(worker, _)| worker).eq(&line.workers), "{id:?}");
            if line.workers.is_empty() && !line.is_stirred {
                assert!(line.tasks > 0, "{id:?} has leaked");
                let is_timed = line.unserved_since.is_some() && self.review_at.is_some();
                assert!(line.queued.is_empty() || is_timed, "the tasks of {id:?} wait in silence");
            }
        }
        assert_eq!(self.line_names.len(), self.lines.len());
        assert_eq!(
            self.queued,
            self.lines.iter().map(|(_, line)| line.queued.len()).sum::<usize>()
        );
    }

    fn audit_workers<'a>(&self, state: &State, untaken: impl Fn(QueueId) -> Vec<&'a Message>) {
        for (&id, worker) in &self.workers {
            assert!(state.clients[id.client].connected, "a worker has outlived its client");
            let tasks = || worker.assigned.iter().map(|&task| &self.tasks[task]);
            assert!(tasks().all(|task| task.stage == Stage::Assigned(id)));

            let copies = untaken(id.inbox);
            let not_begun = tasks().filter(|task| copies.iter().any(|it| task.has_copy(it)));
            assert_eq!(not_begun.count(), copies.len(), "{:?}", id.inbox);

            if !copies.is_empty() && worker.assigned.len() > worker.slots {
                assert!(worker.slots > 0, "{:?} has no slots, but is given tasks", id.inbox);
                assert!(self.review_at.is_some(), "tasks are stuck in {:?}", id.inbox);
            }
            let has_offer = worker.lines.iter().any(|&line| !self.lines[line].queued.is_empty());
            let is_idle = worker.assigned.len() < worker.slots;
            assert!(!(is_idle && has_offer) || self.has_work(), "{:?} idles in vain", id.inbox);
        }
    }

    /// Strikes out the tasks that wait for none of the others, until none is left.
    fn assert_has_no_cycle(&self, state: &State) {
        let awaited = |id, task: &Task| match task.stage {
            Stage::Assigned(worker) => state.refs.surely_awaited_by(id, worker.client),
            _ => task.awaited(state),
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
