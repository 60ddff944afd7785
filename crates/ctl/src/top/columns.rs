//! The columns of each table, and what their cells say.

use std::collections::VecDeque;

use brokerd_client::{
    ActorInfo, ClientInfo, ObjectInfo, QueueInfo, ResourceInfo, ServiceInfo, WorkerInfo,
};
use serde::Serialize;

use super::trends::{HISTORY, Trend};
use crate::report::{self, or_dash, queue_state};
use brokerd_units::format_size;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// It grows beyond its width where there is room.
    Name,
    Text,
    Number,
    Sparkline,
}

#[derive(Clone, Copy)]
pub struct Column {
    pub heading: &'static str,
    pub kind: Kind,
    pub width: u16,
    /// A narrow terminal loses the columns of the highest rank first.
    pub rank: u8,
}

pub type Cell<T> = (Column, fn(&T) -> String);

fn column<T>(
    heading: &'static str,
    kind: Kind,
    width: u16,
    rank: u8,
    text: fn(&T) -> String,
) -> Cell<T> {
    (Column { heading, kind, width, rank }, text)
}

#[derive(Serialize)]
pub struct QueueRow<'a> {
    #[serde(skip)]
    pub label: String,
    #[serde(flatten)]
    pub info: &'a QueueInfo,
    #[serde(flatten)]
    pub trend: &'a Trend,
}

pub fn object_name(object: &ObjectInfo) -> &str {
    object.name.as_deref().unwrap_or_default()
}

pub fn of_queues<'a>() -> Vec<Cell<QueueRow<'a>>> {
    use Kind::{Name, Number, Sparkline, Text};
    const SPARK: u16 = HISTORY as u16;
    vec![
        column("NAME", Name, 14, 0, |q| q.label.clone()),
        column("READY", Number, 6, 1, |q| brief(q.info.ready as f64)),
        column("READY TREND", Sparkline, SPARK, 5, |q| sparkline(&q.trend.depths)),
        column("PUT/S", Number, 6, 3, |q| brief(q.trend.put_per_second)),
        column("DONE/S", Number, 6, 2, |q| brief(q.trend.done_per_second)),
        column("DONE/S TREND", Sparkline, SPARK, 9, |q| sparkline(&q.trend.done_rates)),
        column("OLDEST", Number, 7, 4, |q| or_dash(q.info.oldest_age_us.map(report::age))),
        column("IN FLIGHT", Number, 9, 6, |q| brief(q.info.in_flight as f64)),
        column("DELAYED", Number, 7, 10, |q| brief(q.info.delayed as f64)),
        column("SIZE", Number, 10, 7, |q| format_size(q.info.bytes)),
        column("STATE", Text, 14, 8, |q| queue_state(q.info)),
    ]
}

pub fn of_clients<'a>() -> Vec<Cell<&'a ClientInfo>> {
    use Kind::{Name, Number, Text};
    vec![
        column("NAME", Name, 14, 0, |c| c.name.clone()),
        column("PID", Number, 7, 2, |c| c.pid.to_string()),
        column("UID", Number, 10, 7, |c| c.uid.to_string()),
        column("AGE", Number, 7, 6, |c| report::age(c.age_us)),
        column("CLAIMS", Number, 6, 3, |c| brief(c.claims as f64)),
        column("WAITING", Number, 7, 5, |c| brief(c.waiting as f64)),
        column("HELD", Number, 10, 1, |c| format_size(c.held_bytes)),
        column("HELD FOR", Number, 8, 4, |c| or_dash(c.oldest_hold_us.map(report::age))),
        column("TRANSPORT", Text, 14, 8, |c| c.transport.clone()),
    ]
}

pub fn of_services<'a>() -> Vec<Cell<&'a ServiceInfo>> {
    use Kind::{Name, Number};
    vec![
        column("NAME", Name, 14, 0, |s| s.name.clone()),
        column("HANDLERS", Number, 8, 3, |s| s.handlers.to_string()),
        column("WAITING", Number, 7, 1, |s| brief(s.backlog as f64)),
        column("RUNNING", Number, 7, 2, |s| brief(s.running as f64)),
        column("PAUSED", Number, 6, 7, |s| brief(s.paused as f64)),
        column("DONE", Number, 6, 4, |s| brief(s.done as f64)),
        column("FAILED", Number, 6, 5, |s| brief(s.failed as f64)),
        column("CANCELLED", Number, 9, 6, |s| brief(s.cancelled as f64)),
    ]
}

pub fn of_workers<'a>() -> Vec<Cell<&'a WorkerInfo>> {
    use Kind::{Name, Number, Text};
    vec![
        column("NAME", Name, 14, 0, |w| w.name.clone()),
        column("PID", Number, 7, 3, |w| w.pid.to_string()),
        column("RUNNING", Number, 7, 1, |w| w.running.to_string()),
        column("SLOTS", Number, 5, 4, |w| w.slots.to_string()),
        column("FINISHED", Number, 8, 2, |w| brief(w.finished as f64)),
        column("POOL", Text, 24, 6, |w| or_dash(w.pool.as_ref())),
    ]
}

pub fn actor_label(actor: &ActorInfo) -> &str {
    actor.name.as_ref().unwrap_or(&actor.class)
}

pub fn of_actors<'a>() -> Vec<Cell<&'a ActorInfo>> {
    use Kind::{Name, Number, Text};
    vec![
        column("NAME", Name, 14, 0, |a| actor_label(a).into()),
        column("PID", Number, 7, 5, |a| or_dash(a.pid)),
        column("MAILBOX", Number, 7, 1, |a| brief(a.mailbox as f64)),
        column("RUNNING", Number, 7, 2, |a| a.running.to_string()),
        column("FINISHED", Number, 8, 6, |a| brief(a.finished as f64)),
        column("RESTARTS", Number, 8, 4, |a| a.restarts.to_string()),
        column("STATE", Text, 21, 3, |a| a.state.clone()),
    ]
}

pub fn of_resources<'a>() -> Vec<Cell<&'a ResourceInfo>> {
    use Kind::{Name, Number, Text};
    vec![
        column("NAME", Name, 14, 0, |r| r.name.clone()),
        column("USED", Number, 6, 1, |r| brief(r.used)),
        column("TOTAL", Number, 6, 2, |r| brief(r.total)),
        column("WAITING", Number, 7, 3, |r| brief(r.waiting as f64)),
        column("POOL", Text, 24, 6, |r| r.pool.clone()),
    ]
}

pub fn of_objects<'a>() -> Vec<Cell<&'a ObjectInfo>> {
    use Kind::{Name, Number, Text};
    vec![
        column("NAME", Name, 14, 0, |o| object_name(o).into()),
        column("SIZE", Number, 10, 1, |o| format_size(o.bytes)),
        column("CLIENTS", Number, 7, 3, |o| o.clients.to_string()),
        column("STATE", Text, 9, 2, |o| o.state.clone()),
    ]
}

/// A count or a rate in at most six characters.
pub fn brief(number: f64) -> String {
    match number {
        ..9.95 if number.fract() != 0.0 => format!("{number:.1}"),
        ..99_999.5 => format!("{number:.0}"),
        ..999_500.0 => format!("{:.0}k", number / 1e3),
        ..999_950_000.0 => format!("{:.1}M", number / 1e6),
        _ => format!("{:.1}G", number / 1e9),
    }
}

/// A bar for each value, the latest on the right. Only zero is blank.
fn sparkline(values: &VecDeque<f32>) -> String {
    // A full block would run into the row above.
    const BARS: [char; 8] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇'];
    let highest = values.iter().copied().fold(f32::MIN_POSITIVE, f32::max);
    let bar = |value: &f32| BARS[(value / highest * 7.0).ceil() as usize];
    format!("{:>HISTORY$}", values.iter().map(bar).collect::<String>())
}

#[cfg(test)]
mod tests {
    use super::{brief, sparkline};

    #[test]
    fn numbers_stay_short() {
        let numbers = [0.0, 0.26, 9.97, 99_999.0, 99_999.6, 999_600.0, 12_340_000.0, 999_960_000.0];
        assert_eq!(
            numbers.map(brief),
            ["0", "0.3", "10", "99999", "100k", "1.0M", "12.3M", "1.0G"]
        );
    }

    #[test]
    fn a_sparkline_tells_little_from_nothing() {
        assert!(sparkline(&[1000.0, 0.0, 1.0, 500.0].into()).ends_with(" ▇ ▁▄"));
        assert_eq!(sparkline(&[0.0; 3].into()).trim(), "");
    }
}
