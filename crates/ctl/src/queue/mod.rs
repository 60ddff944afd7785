//! `queue`: creating, inspecting, changing and ending queues.

mod peek;
mod target;

use std::collections::BTreeMap;
use std::time::Duration;

use brokerd_client::{Client, ClientInfo, Queue, QueueInfo, Settings, WhenFull};
use brokerd_protocol::wire::micros;
use clap::{Args, Subcommand};
use serde::Serialize;
use serde_json::json;

use self::target::Target;
use super::failure::{Failure, Result};
use super::global::Global;
use super::report::{self, Table, or_dash, queue_label, queue_state};
use super::settings::SettingFlags;
use brokerd_units::{format_size, parse_duration, parse_size};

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
        #[command(flatten)]
        queue: Target,
        #[command(flatten)]
        changes: Changes,
    },
    /// Hold delivery; puts, and the claims that there are, go on
    Pause(Target),
    /// Deliver again after a pause
    Resume(Target),
    /// List queues, topics and subscriptions
    List,
    /// Show a queue's backlog, settings and totals, or a topic's subscriptions
    Show(Target),
    /// Show the next messages, or the claimed or delayed ones, which stay as they are
    Peek(peek::Peek),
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
    /// Undo a shutdown, so that the queue takes puts and requeued dead letters again
    Reopen(Target),
    /// Drop a queue, a group or a whole topic with its backlog, and free the name; NAME.dead stays
    Delete(Target),
}

#[derive(Args)]
#[group(required = true)]
pub struct Changes {
    /// The most messages that may wait, or 0 for no bound
    #[arg(long, value_name = "N")]
    max_items: Option<u64>,
    /// The most payload bytes that may wait, or 0 for no bound
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_bytes: Option<u64>,
    /// How often a message may be tried before it becomes a dead letter
    #[arg(long, value_name = "N")]
    max_attempts: Option<u32>,
    /// The time to live of later messages that state none, or 0 for no limit
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    ttl: Option<Duration>,
    /// Keep it on disk from now on, with the messages that it has
    #[arg(long)]
    durable: bool,
}

impl Changes {
    fn settings(&self) -> Settings {
        let mut settings = Settings::new();
        (settings.max_items, settings.max_bytes) = (self.max_items, self.max_bytes);
        (settings.max_attempts, settings.ttl_us) = (self.max_attempts, self.ttl.map(micros));
        settings.durable = self.durable.then_some(true);
        settings
    }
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
            Self::Update { queue, changes } => Ok(open(&queue)?.update(&changes.settings())?),
            Self::Pause(queue) => Ok(open(&queue)?.pause()?),
            Self::Resume(queue) => Ok(open(&queue)?.resume()?),
            Self::Reopen(queue) => Ok(open(&queue)?.reopen()?),
            Self::List => {
                let queues = with_subscribers(sorted(client.queues()?), &client)?;
                global.report(&queues, || list(&queues))
            }
            Self::Show(queue) => show(&open(&queue)?, global),
            Self::Peek(peek) => peek.run(&client, global),
            Self::Join { queue, timeout: None } => Ok(open(&queue)?.join()?),
            Self::Join { queue, timeout: Some(time) } => Ok(open(&queue)?.join_timeout(time)?),
            Self::EndEpoch(queue) => Ok(open(&queue)?.end_epoch()?),
            Self::Requeue { mut queue, count } => {
                if let Some(stem) =
                    queue.name.strip_suffix(".dead").filter(|_| queue.may_be_queue())
                {
                    queue.name = stem.into();
                }
                let queue = open(&queue)?;
                check_room_for_dead_letters(&queue, count)?;
                moved("requeued", queue.requeue(count)?, global)
            }
            Self::Purge(queue) => moved("purged", open(&queue)?.purge()?, global),
            Self::Shutdown { queue, immediate: false } => Ok(open(&queue)?.shutdown()?),
            Self::Shutdown { queue, immediate: true } => Ok(open(&queue)?.shutdown_immediately()?),
            Self::Delete(queue) => Ok(open(&queue)?.delete()?),
        }
    }
}

/// A queue that drops its oldest would drop what has just been requeued.
fn check_room_for_dead_letters(queue: &Queue, count: Option<u64>) -> Result<()> {
    let info = queue.info()?;
    if info.when_full != WhenFull::DropOldest {
        return Ok(());
    }
    let dead = queue.dead_letters()?.info()?;
    let items = count.unwrap_or(u64::MAX).min(dead.ready + dead.delayed);
    let bytes = if count.is_some() { 0 } else { dead.bytes };
    let exceeds = |bound: Option<u64>, load| bound.is_some_and(|bound| load > bound);
    if exceeds(info.max_items, info.ready + info.delayed + items)
        || exceeds(info.max_bytes, info.bytes + bytes)
    {
        return Err(Failure::error(format!(
            "{:?} drops its oldest, and has no room for {}; move fewer with -n, or raise its bounds",
            queue_label(&info),
            report::count(items, "dead letter")
        )));
    }
    Ok(())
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

#[derive(Serialize)]
struct Listed {
    #[serde(flatten)]
    info: QueueInfo,
    /// For a subscription: the clients that hold it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    subscribed: Vec<String>,
}

/// What listings call a client.
fn client_label(client: &ClientInfo) -> String {
    format!("{} [{}]", client.name, client.pid)
}

fn with_subscribers(queues: Vec<QueueInfo>, client: &Client) -> Result<Vec<Listed>> {
    let mut holders = BTreeMap::<_, Vec<_>>::new();
    if queues.iter().any(|info| info.kind == "subscription") {
        for client in client.clients()? {
            client
                .subscriptions
                .iter()
                .for_each(|&it| holders.entry(it).or_default().push(client_label(&client)));
        }
    }
    let listed = |info: QueueInfo| Listed {
        subscribed: holders.remove(&info.handle).unwrap_or_default(),
        info,
    };
    Ok(queues.into_iter().map(listed).collect())
}

fn list(queues: &[Listed]) -> String {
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
    table.render(queues.iter().map(|Listed { info, subscribed }| {
        [
            queue_label(info),
            if info.durable { "durable".into() } else { info.kind.clone() },
            info.ready.to_string(),
            info.delayed.to_string(),
            info.in_flight.to_string(),
            format_size(info.bytes),
            or_dash(info.oldest_age_us.map(report::age)),
            match subscribed.as_slice() {
                [] => queue_state(info),
                clients => format!("{}, read by {}", queue_state(info), clients.join(", ")),
            },
        ]
    }))
}

fn show(queue: &Queue, global: &Global) -> Result<()> {
    let info = queue.info()?;
    if info.kind != "topic" {
        return global.report(&info, || describe(&info));
    }
    let subscriptions =
        with_subscribers(subscriptions_of(&info, &queue.client())?, &queue.client())?;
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
        ("oldest claim", or_dash(info.oldest_claim_us.map(report::age))),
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
