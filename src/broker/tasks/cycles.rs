//! Fails tasks that wait for their own results, as when an input becomes an alias of one.
//!
//! Searching at each alias could cost a whole graph each time, so one search serves many.

use std::collections::BTreeMap;
use std::mem;
use std::time::Duration;

use brokerd_protocol::error;

use super::Stage;
use crate::broker::refs::Owner;
use crate::broker::table::TaskId;
use crate::broker::{Broker, Host};

const SEARCH_DELAY: Duration = Duration::from_millis(20);

/// The pause after a search for each task that it saw, which keeps searches a small share of the time.
const PAUSE_PER_TASK: Duration = Duration::from_micros(5);

impl<H: Host> Broker<H> {
    /// Something that others wait for has come to wait for this task.
    pub(in crate::broker) fn suspect_task(&mut self, id: TaskId) {
        if self.is_waiting(id) {
            self.state.scheduler.suspects.push(id);
            self.plan_task_review(SEARCH_DELAY);
        }
    }

    fn is_waiting(&self, id: TaskId) -> bool {
        let task = self.state.scheduler.tasks.get(id);
        task.is_some_and(|task| matches!(task.stage, Stage::Waiting { .. }))
    }

    /// The waiting tasks that a waiting task waits for.
    fn awaited_by(&mut self, id: TaskId) -> Vec<TaskId> {
        let inputs = self.inputs_of(id).into_iter();
        let task_of = |input| match self.state.refs.cells[input].owner()? {
            Owner::Task(task) => Some(task),
            Owner::Client(_) => None,
        };
        inputs.filter_map(task_of).filter(|&task| self.is_waiting(task)).collect()
    }

    pub(super) fn break_task_cycles(&mut self) {
        if self.state.scheduler.suspects.is_empty() {
            return;
        }
        let pause = self.state.scheduler.next_cycle_search - self.state.now;
        if !pause.is_zero() {
            return self.plan_task_review(pause);
        }
        // Depth first. For each task seen: whether it is on the path.
        let mut on_path: BTreeMap<TaskId, bool> = BTreeMap::new();
        let mut path = vec![(None, mem::take(&mut self.state.scheduler.suspects))];
        let mut in_cycles = Vec::new();
        while let Some((task, awaited)) = path.last_mut() {
            let Some(next) = awaited.pop() else {
                on_path.extend(task.map(|task| (task, false)));
                path.pop();
                continue;
            };
            match on_path.get(&next) {
                Some(true) => in_cycles.push(next),
                None if self.is_waiting(next) => {
                    on_path.insert(next, true);
                    path.push((Some(next), self.awaited_by(next)));
                }
                _ => {}
            }
        }
        let pause = PAUSE_PER_TASK.saturating_mul(on_path.len().try_into().unwrap_or(u32::MAX));
        self.state.scheduler.next_cycle_search = self.state.now + pause;
        for id in in_cycles {
            if let Some(function) = self.state.scheduler.tasks.get(id).map(|task| task.function()) {
                let error = error!(
                    Invalid,
                    "the task {function:?} can never run: its inputs wait for its own result, in a cycle"
                );
                self.fail_task(id, &error);
            }
        }
    }
}
