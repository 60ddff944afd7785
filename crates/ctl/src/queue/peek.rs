//! `queue peek`.

use std::time::SystemTime;

use brokerd_client::{Client, Peeked, Sighting};
use brokerd_protocol::wire::micros;
use brokerd_units::format_size;
use clap::{Args, value_parser};
use serde::Serialize;

use super::target::Target;
use super::{client_label, subscriptions_of};
use crate::failure::{Failure, Result};
use crate::global::Global;
use crate::report::{self, MessageReport, Table, or_dash, queue_label, timestamp};

/// How much of a payload a row shows.
const PREVIEW_CHARS: usize = 48;

#[derive(Args)]
pub struct Peek {
    #[command(flatten)]
    queue: Target,
    /// Show at most this many
    #[arg(short = 'n', long, value_name = "N", default_value_t = 10)]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    count: u32,
    /// Show the oldest claims, with who has each and for how long
    #[arg(long)]
    claimed: bool,
    /// Show the messages whose delays end first
    #[arg(long, conflicts_with = "claimed")]
    delayed: bool,
}

#[derive(Serialize)]
struct Row<'a> {
    #[serde(flatten)]
    message: MessageReport<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    claimed_by: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    claimed_at: Option<String>,
    #[serde(skip)]
    sighting: &'a Sighting,
}

impl Peek {
    pub fn run(self, client: &Client, global: &Global) -> Result<()> {
        let (which, state) = match self {
            Self { claimed: true, .. } => (Peeked::Claimed, "claimed"),
            Self { delayed: true, .. } => (Peeked::Delayed, "delayed"),
            _ => (Peeked::Ready, "ready"),
        };
        let queue = self.queue.open(client)?;
        let (info, mut source) = (queue.info()?, Some(queue));
        if info.kind == "topic" {
            // A topic keeps no messages itself, so this looks at the subscription that has the most.
            let fullest =
                subscriptions_of(&info, client)?.into_iter().max_by_key(|it| match which {
                    Peeked::Ready => it.ready,
                    Peeked::Claimed => it.in_flight,
                    Peeked::Delayed => it.delayed,
                });
            source = fullest.map(|it| client.queue_by_handle(it.handle)).transpose()?;
        }
        let seen = source.map_or(Ok(Vec::new()), |it| it.peek_at(which, self.count as usize))?;
        let clients = if self.claimed { client.clients()? } else { Vec::new() };
        let label_of = |number| {
            clients
                .iter()
                .find(|it| it.id == number)
                .map_or(format!("client {number}"), client_label)
        };
        let rows = seen.iter().map(|sighting| Row {
            message: MessageReport::from(&sighting.message).known_as(sighting.id, sighting.put_at),
            claimed_by: sighting.claim.map(|(number, _)| label_of(number)),
            claimed_at: sighting.claim.map(|(_, since)| timestamp(since)),
            sighting,
        });
        let rows: Vec<_> = rows.collect();
        global
            .report(&rows, || if rows.is_empty() { String::new() } else { table(&rows, which) })?;
        match rows.is_empty() {
            true => Err(Failure::nothing(format!(
                "{} {:?} has no message {state}",
                info.kind,
                queue_label(&info)
            ))),
            false => Ok(()),
        }
    }
}

fn table(rows: &[Row<'_>], which: Peeked) -> String {
    let time = if which == Peeked::Delayed { "DUE" } else { "PUT" };
    let cells = |Row { sighting: Sighting { message, id, put_at, .. }, .. }: &Row<'_>| {
        let headers: Vec<_> =
            message.headers().map(|(name, value)| format!("{name}={value}")).collect();
        let (size, attempt) = (format_size(message.len() as u64), message.attempt().to_string());
        [
            id.to_string(),
            timestamp(*put_at),
            size,
            attempt,
            message.priority().to_string(),
            preview(message),
            headers.join(", "),
        ]
    };
    if which != Peeked::Claimed {
        return Table::new(["ID", time, ">SIZE", ">ATTEMPT", ">PRIORITY", "PAYLOAD", "HEADERS"])
            .render(rows.iter().map(cells));
    }
    let table = Table::new(["ID", time, ">HELD", "BY", ">SIZE", ">ATTEMPT", "PAYLOAD", "HEADERS"]);
    table.render(rows.iter().map(|row| {
        let [id, time, size, attempt, _, payload, headers] = cells(row);
        let held = row
            .sighting
            .claim
            .map(|(_, since)| SystemTime::now().duration_since(since).unwrap_or_default());
        [
            id,
            time,
            or_dash(held.map(micros).map(report::age)),
            or_dash(row.claimed_by.as_ref()),
            size,
            attempt,
            payload,
            headers,
        ]
    }))
}

fn preview(payload: &[u8]) -> String {
    let text = String::from_utf8_lossy(&payload[..payload.len().min(4 * (PREVIEW_CHARS + 1))]);
    let mut preview: String = report::escape(&text).chars().take(PREVIEW_CHARS + 1).collect();
    if preview.chars().count() > PREVIEW_CHARS {
        preview.pop();
        preview.push('…');
    }
    preview
}
