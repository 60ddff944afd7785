//! `queue`: creating, inspecting, changing and ending queues.

mod target;

use std::time::Duration;

use brokerd_client::{Client, Message, Queue, QueueInfo};
use clap::{Subcommand, value_parser};
use serde_json::json;

use self::target::Target;
use super::failure::{Failure, Result};
use super::global::Global;
use super::report::{self, MessageReport, Table, or_dash, queue_label, queue_state};
use super::settings::SettingFlags;
use brokerd_units::{format_size, parse_duration};

/// How much of a payload `peek` shows.
const PREVIEW_CHARS: usize = 48;

#[derive(Subcommand)]
pub enum Command {
    /// Create a queue, or check that it has these settings
    Create {
        /// The queue
        name: String,
        #[command(flatten)]
        settings: SettingFlags,
        /// How many producers must have registered before the last one's finish ends the queue
        #[arg(long, value_name = "N")]
        producers: Option<u32>,
        /// Keep it on disk, so that a put returns once it is synced
        #[arg(long)]
        durable: bool,
    },
    /// Change a queue that is in use
    Update {
        /// The queue. A topic or a subscription cannot be durable
        name: String,
        /// Keep it on disk from now on, with the messages that it has
        #[arg(long, required = true)]
        durable: bool,
    },
    /// List queues, topics and subscriptions
    List,
    /// Show a queue's backlog, settings and totals, or a topic's subscriptions
    Show(Target),
    /// Show the next messages, which stay queued
    Peek {
        #[command(flatten)]
        queue: Target,
        /// Show at most this many
        #[arg(short = 'n', long, value_name = "N", default_value_t = 10)]
        #[arg(value_parser = value_parser!(u32).range(1..))]
        count: u32,
    },
    /// Wait until every message has been finished
    Join {
        #[command(flatten)]
        queue: Target,
        /// Give up after this long [default: wait]
        #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
        timeout: Option<Duration>,
    },
    /// Mark the end of an epoch behind the messages put so far
    EndEpoch(Target),
    /// Move dead letters from NAME.dead back to NAME, with fresh attempts
    Requeue {
        #[command(flatten)]
        queue: Target,
        /// Move only the oldest N [default: all]
        #[arg(short = 'n', long, value_name = "N")]
        count: Option<u64>,
    },
    /// Drop the messages that wait in a queue, or in all subscriptions of a topic
    Purge(Target),
    /// Refuse further puts; consumers drain the queue and then stop
    Shutdown {
        #[command(flatten)]
        queue: Target,
        /// Drop the backlog too, so that consumers stop at once
        #[arg(long)]
        immediate: bool,
    },
    /// Drop a queue, a group or a whole topic with its backlog, and free the name; NAME.dead stays
    Delete(Target),
}

impl Command {
    pub fn run(self, global: &Global) -> Result<()> {
        let client = global.connect("queue")?;
        let open = |queue: &Target| queue.open(&client);
        match self {
            Self::Create { name, settings, producers, durable } => {
                let mut settings = settings.settings();
                settings.producers = producers;
                settings.durable = durable.then_some(true);
                global.report(&client.queue_with(&name, &settings)?.info()?, String::new)
            }
            Self::Update { name, .. } => Ok(client.existing_queue(&name)?.make_durable()?),
            Self::List => {
                let queues = sorted(client.queues()?);
                global.report(&queues, || list(&queues))
            }
            Self::Show(queue) => show(&open(&queue)?, global),
            Self::Peek { queue, count } => peek(&open(&queue)?, count, global),
            Self::Join { queue, timeout: None } => Ok(open(&queue)?.join()?),
            Self::Join { queue, timeout: Some(time) } => Ok(open(&queue)?.join_timeout(time)?),
            Self::EndEpoch(queue) => Ok(open(&queue)?.end_epoch()?),
            Self::Requeue { mut queue, count } => {
                if let Some(stem) =
                    queue.name.strip_suffix(".dead").filter(|_| queue.may_be_queue())
                {
                    queue.name = stem.into();
                }
                moved("requeued", open(&queue)?.requeue(count)?, global)
            }
            Self::Purge(queue) => moved("purged", open(&queue)?.purge()?, global),
            Self::Shutdown { queue, immediate: false } => Ok(open(&queue)?.shutdown()?),
            Self::Shutdown { queue, immediate: true } => Ok(open(&queue)?.shutdown_immediately()?),
            Self::Delete(queue) => Ok(open(&queue)?.delete()?),
        }
    }
}

fn moved(verb: &str, count: u64, global: &Global) -> Result<()> {
    global
        .report(&json!({ verb: count }), || format!("{verb} {}\n", report::count(count, "message")))
}

fn sorted(mut queues: Vec<QueueInfo>) -> Vec<QueueInfo> {
    queues.sort_by_cached_key(queue_label);
    queues
}

fn subscriptions_of(topic: &QueueInfo, client: &Client) -> Result<Vec<QueueInfo>> {
    Ok(sorted(client.queues()?.into_iter().filter(|info| info.topic == topic.name).collect()))
}

fn list(queues: &[QueueInfo]) -> String {
    let table = Table::new([
        "NAME",
        "KIND",
        ">READY",
        ">DELAYED",
        ">IN FLIGHT",
        ">SIZE",
        ">OLDEST",
        "STATE",
    ]);
    table.render(queues.iter().map(|info| {
        [
            queue_label(info),
            if info.durable { "durable".into() } else { info.kind.clone() },
            info.ready.to_string(),
            info.delayed.to_string(),
            info.in_flight.to_string(),
            format_size(info.bytes),
            or_dash(info.oldest_age_us.map(report::age)),
            queue_state(info),
        ]
    }))
}

fn show(queue: &Queue, global: &Global) -> Result<()> {
    let info = queue.info()?;
    if info.kind != "topic" {
        return global.report(&info, || describe(&info));
    }
    let subscriptions = subscriptions_of(&info, &queue.client())?;
    let facts = [
        ("name", queue_label(&info)),
        ("state", queue_state(&info)),
        ("waiting producers", info.waiting_producers.to_string()),
        ("put", info.totals.put.to_string()),
    ];
    global.report(&info, || format!("{}\n{}", report::fields(facts), list(&subscriptions)))
}

fn describe(info: &QueueInfo) -> String {
    let totals = &info.totals;
    let backlog = [
        ("name", queue_label(info)),
        ("state", queue_state(info)),
        ("ready", info.ready.to_string()),
        ("delayed", info.delayed.to_string()),
        ("in flight", info.in_flight.to_string()),
        ("size", format_size(info.bytes)),
        ("oldest", or_dash(info.oldest_age_us.map(report::age))),
        ("waiting consumers", info.waiting_consumers.to_string()),
        ("waiting producers", info.waiting_producers.to_string()),
        ("producers", info.producers.to_string()),
    ];
    let settings = [
        ("max items", or_dash(info.max_items)),
        ("max bytes", or_dash(info.max_bytes.map(format_size))),
        ("when full", info.when_full.to_string()),
        ("order", info.order.to_string()),
        ("min after dequeue", info.min_after_dequeue.to_string()),
        ("max attempts", or_dash(info.max_attempts)),
        ("ttl", or_dash(info.ttl_us.map(Duration::from_micros).map(report::duration))),
        ("durable", if info.durable { "yes" } else { "no" }.into()),
    ];
    let totals = [
        ("put", totals.put),
        ("done", totals.done),
        ("retried", totals.retried),
        ("dead-lettered", totals.dead_lettered),
        ("expired", totals.expired),
        ("dropped", totals.dropped),
    ];
    let totals = totals.map(|(label, total)| (label, total.to_string()));
    let gap = [("", String::new())];
    report::fields([&backlog[..], &gap, &settings, &gap, &totals].concat())
}

fn peek(queue: &Queue, count: u32, global: &Global) -> Result<()> {
    let info = queue.info()?;
    let messages = match info.kind.as_str() {
        "topic" => peek_at_topic(&info, &queue.client(), count)?,
        _ => queue.peek(count as usize)?,
    };
    if global.json {
        global
            .report(&messages.iter().map(MessageReport::from).collect::<Vec<_>>(), String::new)?;
    } else if !messages.is_empty() {
        let table = Table::new([">SIZE", ">ATTEMPT", ">PRIORITY", "PAYLOAD", "HEADERS"]);
        global.report(&(), || table.render(messages.iter().map(summarize)))?;
    }
    if messages.is_empty() {
        let (kind, label) = (&info.kind, queue_label(&info));
        return Err(Failure::nothing(format!("{kind} {label:?} has no message ready")));
    }
    Ok(())
}

/// A topic keeps no messages itself, so this looks at the subscription that is furthest behind.
fn peek_at_topic(topic: &QueueInfo, client: &Client, count: u32) -> Result<Vec<Message>> {
    match subscriptions_of(topic, client)?.iter().max_by_key(|info| info.ready) {
        Some(info) => Ok(client.queue_by_handle(info.handle)?.peek(count as usize)?),
        None => Ok(Vec::new()),
    }
}

fn summarize(message: &Message) -> [String; 5] {
    let start = &message[..message.len().min(4 * (PREVIEW_CHARS + 1))];
    let text = String::from_utf8_lossy(start);
    let mut preview: String = report::escape(&text).chars().take(PREVIEW_CHARS + 1).collect();
    if preview.chars().count() > PREVIEW_CHARS {
        preview.pop();
        preview.push('…');
    }
    let headers: Vec<_> =
        message.headers().map(|(name, value)| format!("{name}={value}")).collect();
    [
        format_size(message.len() as u64),
        message.attempt().to_string(),
        message.priority().to_string(),
        preview,
        headers.join(", "),
    ]
}
