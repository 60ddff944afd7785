//! The tables: which there are, which rows they have, and in what order.

use std::cmp::Reverse;

use brokerd_client::{ClientInfo, SchedulerInfo};
use clap::ValueEnum;

use super::columns::{self, Cell, Column, QueueRow, brief, object_name};
use super::trends::Trends;
use crate::reading::Reading;
use crate::report::{self, queue_label};

#[derive(Clone, Copy, ValueEnum)]
pub enum Sort {
    /// The most messages in and out
    Rate,
    /// The most messages ready
    Depth,
    /// The longest wait
    Age,
    /// By name
    Name,
}

impl Sort {
    pub fn next(self) -> Self {
        let all = Self::value_variants();
        all[(self as usize + 1) % all.len()]
    }
}

/// What the user wants to see.
pub struct Choice {
    pub filter: String,
    pub sort: Sort,
}

impl Choice {
    pub fn queues<'a>(&self, trends: &'a Trends) -> Vec<QueueRow<'a>> {
        let mut rows: Vec<_> = (trends.reading.queues.iter())
            .map(|info| QueueRow { label: queue_label(info), info, trend: trends.of(info) })
            .filter(|row| row.label.contains(&self.filter))
            .collect();
        let weight = |QueueRow { info, trend, .. }: &QueueRow<'_>| match self.sort {
            Sort::Rate => {
                ((trend.put_per_second + trend.done_per_second).ceil() as u64, info.ready)
            }
            Sort::Depth => (info.ready, info.in_flight),
            Sort::Age => (info.oldest_age_us.unwrap_or(0), 0),
            Sort::Name => (0, 0),
        };
        rows.sort_by(|a, b| weight(b).cmp(&weight(a)).then_with(|| a.label.cmp(&b.label)));
        rows
    }

    pub fn clients<'a>(&self, trends: &'a Trends) -> Vec<&'a ClientInfo> {
        let mut rows = self.matching(&trends.reading.clients, |client| &client.name);
        rows.sort_by_key(|client| (Reverse((client.held_bytes, client.claims)), client.id));
        rows
    }

    fn matching<'a, T>(&self, all: &'a [T], name: fn(&T) -> &str) -> Vec<&'a T> {
        all.iter().filter(|row| name(row).contains(&self.filter)).collect()
    }

    /// Queues and clients, and the other tables where the daemon has anything for them.
    pub fn panes<'a>(&self, trends: &'a Trends) -> Vec<Pane<'a>> {
        let Reading { status, named_objects, scheduler, .. } = &trends.reading;
        let sort = self.sort.to_possible_value().unwrap_or_default();
        let title = format!("Queues by {}", sort.get_name());
        let mut panes = vec![Pane::new(title, columns::of_queues(), self.queues(trends))];
        if !status.services.is_empty() {
            let services = self.matching(&status.services, |service| &service.name);
            panes.push(Pane::new("Services".into(), columns::of_services(), services));
        }
        if !scheduler.workers.is_empty() || scheduler.totals.submitted > 0 {
            let workers = self.matching(&scheduler.workers, |worker| &worker.name);
            panes.push(Pane::new(tasks_title(scheduler), columns::of_workers(), workers));
        }
        if !scheduler.actors.is_empty() {
            let mut actors = self.matching(&scheduler.actors, columns::actor_label);
            actors.sort_by_key(|actor| Reverse(actor.mailbox));
            panes.push(Pane::new("Actors".into(), columns::of_actors(), actors));
        }
        if !scheduler.resources.is_empty() {
            let resources = self.matching(&scheduler.resources, |resource| &resource.name);
            panes.push(Pane::new("Resources".into(), columns::of_resources(), resources));
        }
        if !named_objects.is_empty() {
            let mut objects = self.matching(named_objects, object_name);
            objects.sort_by_key(|object| Reverse(object.bytes));
            panes.push(Pane::new("Named objects".into(), columns::of_objects(), objects));
        }
        panes.push(Pane::new("Clients".into(), columns::of_clients(), self.clients(trends)));
        panes
    }
}

fn tasks_title(SchedulerInfo { waiting, queued, running, totals, .. }: &SchedulerInfo) -> String {
    let [finished, failed] = [totals.finished, totals.failed].map(|count| brief(count as f64));
    format!(
        "Tasks: {waiting} waiting, {queued} queued, {running} running, {finished} finished, \
         {failed} failed. Workers"
    )
}

/// A table whose cells are worked out only when they are shown.
pub struct Pane<'a> {
    pub title: String,
    pub columns: Vec<Column>,
    pub len: usize,
    cell: Box<dyn Fn(usize, usize) -> String + 'a>,
}

impl<'a> Pane<'a> {
    fn new<T: 'a>(title: String, cells: Vec<Cell<T>>, rows: Vec<T>) -> Self {
        Self {
            title,
            columns: cells.iter().map(|(column, _)| *column).collect(),
            len: rows.len(),
            cell: Box::new(move |row, column| cells[column].1(&rows[row])),
        }
    }

    /// Every cell is escaped here, so no column can forget to.
    pub fn cell(&self, row: usize, column: usize) -> String {
        report::escape(&(self.cell)(row, column))
    }
}
