//! `status`, `clients` and `memory`.

use std::cmp::Reverse;

use brokerd_client::{ArenaInfo, ClientInfo, ObjectInfo, QueueInfo, ServiceInfo};
use serde::Serialize;
use serde_json::json;

use super::failure::Result;
use super::global::Global;
use super::report::{self, Table, or_dash, queue_label};
use brokerd_units::format_size;

fn arena_fields(arena: &ArenaInfo) -> [(&'static str, String); 8] {
    let share = 100.0 * arena.used_bytes as f64 / arena.budget_bytes as f64;
    [
        ("budget", format_size(arena.budget_bytes)),
        ("used", format!("{} ({share:.0}%)", format_size(arena.used_bytes))),
        ("live", format_size(arena.live_bytes)),
        ("ahead", format_size(arena.ahead_bytes)),
        ("overhead", format_size(arena.overhead_bytes)),
        (
            "spilled",
            format!(
                "{} of {}",
                format_size(arena.spilled_bytes),
                format_size(arena.spill_size_bytes)
            ),
        ),
        ("resident", format_size(arena.resident_bytes)),
        ("waiting", report::count(arena.waiting, "request")),
    ]
}

pub fn status(global: &Global) -> Result<()> {
    let client = global.connect("status")?;
    let status = client.status()?;
    global.report(&status, || {
        let daemon = [
            ("socket", client.socket().display().to_string()),
            ("namespace", client.namespace().to_owned()),
            ("version", status.version.clone()),
            ("pid", status.pid.to_string()),
            ("uptime", report::age(status.uptime_us)),
            ("clients", status.clients.to_string()),
            ("queues", status.queues.to_string()),
            ("objects", status.objects.to_string()),
        ];
        report::fields(daemon.into_iter().chain(arena_fields(&status.arena)))
            + &service_table(&status.services)
    })
}

/// What `status` shows below its fields, if there are any services.
fn service_table(services: &[ServiceInfo]) -> String {
    if services.is_empty() {
        return String::new();
    }
    let table =
        Table::new(["SERVICE", ">HANDLERS", ">BACKLOG", ">RUNNING", ">PAUSED", ">DONE", ">FAILED"]);
    let rows = services.iter().map(|it| {
        let [handlers, backlog, running, paused, done, failed] =
            [it.handlers, it.backlog, it.running, it.paused, it.done, it.failed]
                .map(|n| n.to_string());
        [it.name.clone(), handlers, backlog, running, paused, done, failed]
    });
    format!("\n{}", table.render(rows))
}

pub fn clients(global: &Global) -> Result<()> {
    let clients = global.connect("clients")?.clients()?;
    let table = Table::new([
        ">ID",
        "NAME",
        ">PID",
        ">UID",
        "TRANSPORT",
        ">AGE",
        ">CLAIMS",
        ">WAITING",
        ">HELD",
    ]);
    global.report(&clients, || {
        table.render(clients.iter().map(|client| {
            [
                client.id.to_string(),
                client.name.clone(),
                client.pid.to_string(),
                client.uid.to_string(),
                client.transport.clone(),
                report::age(client.age_us),
                client.claims.to_string(),
                client.waiting.to_string(),
                format_size(client.held_bytes),
            ]
        }))
    })
}

/// A client with what it holds, a queue with its backlog, or a name with its object.
#[derive(Serialize)]
struct Holder {
    kind: String,
    name: String,
    pid: Option<u32>,
    items: u64,
    bytes: u64,
    oldest_us: Option<u64>,
}

impl From<ClientInfo> for Holder {
    fn from(client: ClientInfo) -> Self {
        Self {
            kind: "client".into(),
            name: client.name,
            pid: Some(client.pid),
            items: client.held_objects,
            bytes: client.held_bytes,
            oldest_us: client.oldest_hold_us,
        }
    }
}

impl From<QueueInfo> for Holder {
    fn from(queue: QueueInfo) -> Self {
        Self {
            name: queue_label(&queue),
            kind: queue.kind,
            pid: None,
            items: queue.ready + queue.delayed,
            bytes: queue.bytes,
            oldest_us: queue.oldest_age_us,
        }
    }
}

impl From<ObjectInfo> for Holder {
    fn from(object: ObjectInfo) -> Self {
        Self {
            kind: "object".into(),
            name: object.name.unwrap_or_default(),
            pid: None,
            items: 1,
            bytes: object.bytes,
            oldest_us: None,
        }
    }
}

pub fn memory(global: &Global) -> Result<()> {
    let client = global.connect("memory")?;
    let arena = client.status()?.arena;
    let (named, unnamed): (Vec<_>, Vec<_>) =
        client.objects()?.into_iter().partition(|it| it.name.is_some());
    let values = Holder {
        kind: "objects".into(),
        name: "(values and results without names)".into(),
        pid: None,
        items: unnamed.len() as u64,
        bytes: unnamed.iter().filter(|it| it.alias.is_none()).map(|it| it.bytes).sum(),
        oldest_us: None,
    };
    let mut holders: Vec<_> = (client.clients()?.into_iter().map(Holder::from))
        .chain(client.queues()?.into_iter().map(Holder::from))
        .chain(named.into_iter().map(Holder::from).chain([values]))
        .filter(|holder| holder.items > 0)
        .collect();
    holders.sort_by_key(|holder| Reverse(holder.bytes));

    global.report(&json!({ "arena": arena, "holders": holders }), || {
        let table = Table::new(["HOLDER", "KIND", ">PID", ">ITEMS", ">SIZE", ">OLDEST"]);
        let rows = holders.iter().map(|holder| {
            [
                holder.name.clone(),
                holder.kind.clone(),
                or_dash(holder.pid),
                holder.items.to_string(),
                format_size(holder.bytes),
                or_dash(holder.oldest_us.map(report::age)),
            ]
        });
        format!("{}\n{}", report::fields(arena_fields(&arena)), table.render(rows))
    })
}
