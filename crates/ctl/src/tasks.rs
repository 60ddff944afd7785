//! `tasks`: the scheduler, and the references that tie its tasks together.

use std::cmp::Reverse;

use brokerd_client::{
    ActorInfo, FunctionInfo, ObjectInfo, ResourceInfo, SchedulerInfo, TaskInfo, WorkerInfo,
};
use clap::Args;
use serde::Serialize;

use super::failure::Result;
use super::global::Global;
use super::object;
use super::report::{self, Table, or_dash};

/// How many tasks and references the text shows. A graph may have millions.
const SHOWN_ROWS: usize = 20;

const STATES: [&str; 4] = ["running", "cancelled", "queued", "waiting"];

#[derive(Args)]
pub struct Tasks {
    /// Show every actor, task and reference, not only the first 20
    #[arg(long)]
    all: bool,
}

#[derive(Serialize)]
struct Overview {
    #[serde(flatten)]
    scheduler: SchedulerInfo,
    tasks: Vec<TaskInfo>,
    objects: Vec<ObjectInfo>,
}

impl Tasks {
    pub fn run(self, global: &Global) -> Result<()> {
        let client = global.connect("tasks")?;
        let (scheduler, mut tasks, mut objects) =
            (client.scheduler_info()?, client.tasks()?, client.objects()?);
        tasks.sort_by_key(|it| (STATES.iter().position(|&s| s == it.state), Reverse(it.age_us)));
        object::sort(&mut objects);
        let overview = Overview { scheduler, tasks, objects };
        global.report(&overview, || overview.text(if self.all { usize::MAX } else { SHOWN_ROWS }))
    }
}

impl Overview {
    fn text(&self, most_rows: usize) -> String {
        let SchedulerInfo { functions, workers, actors, resources, totals, .. } = &self.scheduler;
        let counts = [
            ("waiting", self.scheduler.waiting),
            ("queued", self.scheduler.queued),
            ("running", self.scheduler.running),
            ("finished", totals.finished),
            ("failed", totals.failed),
            ("cancelled", totals.cancelled),
            ("retried", totals.retried),
        ];
        [
            report::fields(counts.map(|(label, count)| (label, count.to_string()))),
            section(functions, usize::MAX, function_table),
            section(workers, usize::MAX, worker_table),
            section(actors, most_rows, actor_table),
            section(resources, usize::MAX, resource_table),
            section(&self.tasks, most_rows, |tasks| task_table(tasks, functions)),
            section(&self.objects, most_rows, object::table),
        ]
        .concat()
    }
}

fn section<T>(rows: &[T], most_rows: usize, table: impl FnOnce(&[T]) -> String) -> String {
    match rows.split_at(rows.len().min(most_rows)) {
        ([], _) => String::new(),
        (shown, []) => format!("\n{}", table(shown)),
        (shown, rest) => format!("\n{}and {} more, which --all shows\n", table(shown), rest.len()),
    }
}

fn function_table(functions: &[FunctionInfo]) -> String {
    let row =
        |it: &FunctionInfo| [it.name.clone(), or_dash(it.pool.as_ref()), it.workers.to_string()];
    Table::new(["FUNCTION", "POOL", ">WORKERS"]).render(functions.iter().map(row))
}

fn worker_table(workers: &[WorkerInfo]) -> String {
    let table = Table::new([
        ">WORKER",
        "NAME",
        ">PID",
        "POOL",
        ">FUNCTIONS",
        ">SLOTS",
        ">RUNNING",
        ">FINISHED",
    ]);
    table.render(workers.iter().map(|worker| {
        [
            worker.client.to_string(),
            worker.name.clone(),
            worker.pid.to_string(),
            or_dash(worker.pool.as_ref()),
            worker.functions.to_string(),
            worker.slots.to_string(),
            worker.running.to_string(),
            worker.finished.to_string(),
        ]
    }))
}

fn actor_table(actors: &[ActorInfo]) -> String {
    let table = Table::new([
        ">ACTOR",
        "CLASS",
        "NAME",
        ">PID",
        ">MAILBOX",
        ">RUNNING",
        ">RESTARTS",
        "GPUS",
        "STATE",
    ]);
    table.render(actors.iter().map(|actor| {
        [
            actor.handle.to_string(),
            actor.class.clone(),
            or_dash(actor.name.as_ref()),
            or_dash(actor.pid),
            actor.mailbox.to_string(),
            actor.running.to_string(),
            actor.restarts.to_string(),
            or_dash((!actor.gpus.is_empty()).then(|| actor.gpus.join(","))),
            actor.error.as_ref().map_or(actor.state.clone(), |error| format!("dead: {error}")),
        ]
    }))
}

fn resource_table(resources: &[ResourceInfo]) -> String {
    let row = |it: &ResourceInfo| {
        [
            it.name.clone(),
            it.pool.clone(),
            it.used.to_string(),
            it.total.to_string(),
            it.waiting.to_string(),
        ]
    };
    Table::new(["RESOURCE", "POOL", ">USED", ">TOTAL", ">WAITING"])
        .render(resources.iter().map(row))
}

fn task_table(tasks: &[TaskInfo], functions: &[FunctionInfo]) -> String {
    let table =
        Table::new([">TASK", "FUNCTION", "STATE", ">ATTEMPT", ">AGE", ">WORKER", "WAITS FOR"]);
    table.render(tasks.iter().map(|task| {
        [
            task.handle.to_string(),
            task.function.clone(),
            task.state.clone(),
            task.attempt.to_string(),
            report::age(task.age_us),
            or_dash(task.worker),
            waits_for(task, functions),
        ]
    }))
}

fn waits_for(task: &TaskInfo, functions: &[FunctionInfo]) -> String {
    let serves =
        |it: &FunctionInfo| it.workers > 0 && it.name == task.function && it.pool == task.pool;
    match task.state.as_str() {
        _ if !task.waits_for.is_empty() => {
            task.waits_for.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
        }
        "waiting" | "queued" if task.actor.is_some() => format!("actor {}", or_dash(task.actor)),
        "waiting" => "resources".into(),
        "queued" if functions.iter().any(serves) => "a free worker".into(),
        "queued" => "a worker that has the function".into(),
        _ => "-".into(),
    }
}
