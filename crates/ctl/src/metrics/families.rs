//! Which metrics there are. `docs/monitoring.md` lists them, and their names are public.

use std::collections::{BTreeMap, HashSet};
use std::fmt;

use brokerd_client::{
    ActorInfo, ClientInfo, ObjectInfo, QueueInfo, ResourceInfo, SchedulerInfo, ServiceInfo, Status,
};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, prometheus_text};
use prometheus_client::registry::Registry;

use super::exposition::{Family, Labels, encode, encode_histograms};
use crate::reading::Reading;

const UP: &[Family<bool>] = &[("up", "Whether the daemon answered.", |&up| Some(up.into()))];

const INFO: &[Family<()>] = &[("info", "The daemon's version, and the namespace.", |()| Some(1))];

#[rustfmt::skip]
const DAEMON: &[Family<Status>] = &[
    ("uptime_seconds", "How long the daemon has run.", |s| Some(s.uptime_us)),
    ("restarts_total", "Crashes and upgrades that the namespace has outlasted.", |s| Some(s.restarts)),
    ("disk_log_bytes", "The size of the durable log.", |s| Some(s.disk.as_ref()?.log_bytes)),
    ("clients", "Connected clients.", |s| Some(s.clients)),
    ("queues", "Queues, topics and subscriptions.", |s| Some(s.queues)),
    ("objects", "Blocks that are loaned, stored or in a message.", |s| Some(s.objects)),
    ("arena_budget_bytes", "The bound on what is used.", |s| Some(s.arena.budget_bytes)),
    ("arena_used_bytes", "All that counts against the budget.", |s| Some(s.arena.used_bytes)),
    ("arena_live_bytes", "Payloads in memory that someone holds.", |s| Some(s.arena.live_bytes)),
    ("arena_resident_bytes", "The arena's pages in memory.", |s| Some(s.arena.resident_bytes)),
    ("arena_spilled_bytes", "What is in the spill file.", |s| Some(s.arena.spilled_bytes)),
    ("arena_spill_size_bytes", "The bound on what is spilled.", |s| Some(s.arena.spill_size_bytes)),
    ("arena_waiting_requests", "Requests that wait for memory.", |s| Some(s.arena.waiting)),
];

#[rustfmt::skip]
const QUEUES: &[Family<QueueInfo>] = &[
    ("queue_ready_messages", "Messages that wait for a consumer.", |q| Some(q.ready)),
    ("queue_delayed_messages", "Messages that wait for their time.", |q| Some(q.delayed)),
    ("queue_in_flight_messages", "Messages that are claimed.", |q| Some(q.in_flight)),
    ("queue_bytes", "The payloads of ready and delayed messages.", |q| Some(q.bytes)),
    ("queue_oldest_age_seconds", "How long the next message has waited.", |q| q.oldest_age_us.or(Some(0))),
    ("queue_oldest_claim_seconds", "How long the oldest claim has lasted.", |q| q.oldest_claim_us.or(Some(0))),
    ("queue_paused", "Whether its delivery is held.", |q| Some(q.paused.into())),
    ("queue_waiting_consumers", "Consumers that are blocked.", |q| Some(q.waiting_consumers)),
    ("queue_waiting_producers", "Producers that are blocked.", |q| Some(q.waiting_producers)),
    ("queue_shut_down", "Whether it refuses puts.", |q| Some(q.shut_down.into())),
    ("queue_max_messages", "The bound on messages, if it has one.", |q| q.max_items),
    ("queue_max_bytes", "The bound on payload bytes, if it has one.", |q| q.max_bytes),
    ("queue_put_total", "Messages accepted.", |q| Some(q.totals.put)),
    ("queue_done_total", "Messages taken or acknowledged.", |q| Some(q.totals.done)),
    ("queue_retried_total", "Messages queued again after a failure.", |q| Some(q.totals.retried)),
    ("queue_dead_lettered_total", "Messages made dead letters.", |q| Some(q.totals.dead_lettered)),
    ("queue_expired_total", "Messages that outlived their time to live.", |q| Some(q.totals.expired)),
    ("queue_dropped_total", "Messages dropped for want of room, or purged.", |q| Some(q.totals.dropped)),
];

const SYNCS: (&str, &str) = ("disk_sync_seconds", "The time to write and sync a group of changes.");
const WAITS: (&str, &str) = ("queue_wait_seconds", "The time from being ready to being taken.");
const ACKS: (&str, &str) = ("queue_ack_seconds", "The time from a claim to its acknowledgement.");

const TOPICS: &[Family<QueueInfo>] = &[
    ("topic_subscriptions", "Subscriptions; a group counts once.", |t| Some(t.subscribers)),
    ("topic_published_total", "Messages published.", |t| Some(t.totals.put)),
];

#[rustfmt::skip]
const SERVICES: &[Family<ServiceInfo>] = &[
    ("service_handlers", "Registered handlers.", |s| Some(s.handlers)),
    ("service_waiting_calls", "Calls that no handler has begun.", |s| Some(s.backlog)),
    ("service_running_calls", "Calls that a handler has begun.", |s| Some(s.running)),
    ("service_paused_calls", "Running calls that wait for their caller.", |s| Some(s.paused)),
    ("service_sequences", "Open sequences.", |s| Some(s.sequences)),
    ("service_done_total", "Calls that ended well.", |s| Some(s.done)),
    ("service_failed_total", "Calls that ended with an error.", |s| Some(s.failed)),
    ("service_cancelled_total", "Calls that were cancelled or ran out of time.", |s| Some(s.cancelled)),
];

#[rustfmt::skip]
const NAMED_OBJECTS: &[Family<Vec<ObjectInfo>>] = &[
    ("named_objects", "Objects that have names.", |all| Some(all.len() as u64)),
    ("named_objects_bytes", "Their values.", |all| Some(all.iter().map(|o| o.bytes).sum())),
];

#[rustfmt::skip]
const TASKS: &[Family<SchedulerInfo>] = &[
    ("workers", "Workers that run tasks.", |s| Some(s.workers.len() as u64)),
    ("worker_slots", "How many tasks they can run at once.", |s| Some(s.workers.iter().map(|w| w.slots).sum())),
    ("tasks_waiting", "Tasks that wait for their inputs.", |s| Some(s.waiting)),
    ("tasks_queued", "Tasks that wait for a worker.", |s| Some(s.queued)),
    ("tasks_running", "Tasks that have begun.", |s| Some(s.running)),
    ("tasks_submitted_total", "Tasks accepted.", |s| Some(s.totals.submitted)),
    ("tasks_finished_total", "Tasks that ended with their results.", |s| Some(s.totals.finished)),
    ("tasks_failed_total", "Tasks that failed, or whose input did.", |s| Some(s.totals.failed)),
    ("tasks_cancelled_total", "Tasks cancelled.", |s| Some(s.totals.cancelled)),
    ("tasks_retried_total", "Tasks queued again after a worker was lost.", |s| Some(s.totals.retried)),
];

#[rustfmt::skip]
const ACTORS: &[Family<ActorInfo>] = &[
    ("actor_alive", "Whether it takes calls.", |a| Some((a.state == "alive").into())),
    ("actor_mailbox_calls", "Calls that it has not begun.", |a| Some(a.mailbox)),
    ("actor_running_calls", "Calls that it has begun.", |a| Some(a.running)),
    ("actor_restarts_total", "How often its process was replaced.", |a| Some(a.restarts.into())),
];

#[rustfmt::skip]
const RESOURCES: &[Family<ResourceInfo>] = &[
    ("resource_supply_units", "How much the pool has.", |r| Some((r.total * 1e6).round() as u64)),
    ("resource_used_units", "How much of that is held.", |r| Some((r.used * 1e6).round() as u64)),
    ("resource_waiting", "Tasks and actors that wait, and need some.", |r| Some(r.waiting)),
];

fn labels_of_actor(actor: &ActorInfo) -> Labels {
    let labels = Labels::of("class", &actor.class);
    match actor.name.as_ref().filter(|_| actor.error.is_none()) {
        Some(name) => labels.and("actor", name),
        None => labels.and("handle", actor.handle),
    }
}

/// Clients that have the same name and user. A series for each connection would never stop growing.
type ClientGroup<'a> = Vec<&'a ClientInfo>;

#[rustfmt::skip]
fn client_families<'a>() -> [Family<ClientGroup<'a>>; 5] {
    [
        ("client_connections", "Clients of this name and user.", |all| sum(all, |c| (c.transport != "gone").into())),
        ("client_claims", "Messages that they have claimed.", |all| sum(all, |c| c.claims)),
        ("client_waiting_requests", "Their requests that wait.", |all| sum(all, |c| c.waiting)),
        ("client_held_bytes", "The objects and loans that they hold.", |all| sum(all, |c| c.held_bytes)),
        ("client_oldest_hold_seconds", "The age of their oldest hold.", |all| all.iter().map(|c| c.oldest_hold_us.unwrap_or(0)).max()),
    ]
}

fn sum(clients: &ClientGroup<'_>, count: fn(&ClientInfo) -> u64) -> Option<u64> {
    Some(clients.iter().copied().map(count).sum())
}

fn labels_of(queue: &QueueInfo) -> Labels {
    match (&queue.topic, &queue.group, &queue.name) {
        (Some(topic), Some(group), _) => Labels::of("topic", topic).and("group", group),
        (Some(topic), None, _) => Labels::of("topic", topic).and("handle", queue.handle),
        (None, _, Some(name)) if queue.kind == "topic" => Labels::of("topic", name),
        (None, _, Some(name)) => Labels::of("queue", name),
        (None, _, None) => Labels::of("handle", queue.handle),
    }
}

/// Each queue with labels of its own. A deleted queue that someone still holds keeps its name, so
/// it gets its handle too if a new queue has that name.
fn labelled<'a>(queues: impl Iterator<Item = &'a QueueInfo>) -> Vec<(Labels, &'a QueueInfo)> {
    let mut queues: Vec<_> = queues.map(|queue| (labels_of(queue), queue)).collect();
    queues.sort_by_key(|(_, queue)| queue.shut_down);
    let mut seen = HashSet::with_capacity(queues.len());
    let repeats: Vec<_> = (0..queues.len()).filter(|&at| !seen.insert(&queues[at].0)).collect();
    for at in repeats {
        let (labels, queue) = &mut queues[at];
        *labels = labels.clone().and("handle", queue.handle);
    }
    queues
}

/// Every metric; or without a reading, only that the daemon is down.
pub fn render(reading: Option<Reading>) -> String {
    let (mut registry, mut text) = (Registry::with_prefix("brokerd"), String::new());
    registry.register_collector(Box::new(Scrape(reading)));
    prometheus_text::encode(&mut text, &registry).expect("writing to a string cannot fail");
    text
}

#[derive(Debug)]
struct Scrape(Option<Reading>);

impl Collector for Scrape {
    fn encode(&self, mut out: DescriptorEncoder<'_>) -> fmt::Result {
        let out = &mut out;
        encode(out, UP, &[(Labels::default(), &self.0.is_some())])?;
        let Some(Reading { namespace, status, queues, clients, named_objects, scheduler }) =
            &self.0
        else {
            return Ok(());
        };
        encode(
            out,
            INFO,
            &[(Labels::of("version", &status.version).and("namespace", namespace), &())],
        )?;
        encode(out, DAEMON, &[(Labels::default(), status)])?;
        let (unlabelled, syncs) = (Labels::default(), status.disk.as_ref().map(|it| &it.syncs));
        encode_histograms(out, SYNCS, syncs.map(|it| (&unlabelled, it)).into_iter())?;
        let backlogs =
            labelled(queues.iter().filter(|it| it.kind != "topic" && it.kind != "history"));
        encode(out, QUEUES, &backlogs)?;
        let timings =
            || backlogs.iter().filter_map(|(labels, it)| Some((labels, it.timings.as_ref()?)));
        encode_histograms(out, WAITS, timings().map(|(labels, it)| (labels, &it.wait)))?;
        encode_histograms(out, ACKS, timings().map(|(labels, it)| (labels, &it.ack)))?;
        encode(out, TOPICS, &labelled(queues.iter().filter(|queue| queue.kind == "topic")))?;
        let services = status.services.iter().map(|each| (Labels::of("service", &each.name), each));
        encode(out, SERVICES, &services.collect::<Vec<_>>())?;
        encode(out, NAMED_OBJECTS, &[(Labels::default(), named_objects)])?;
        encode(out, TASKS, &[(Labels::default(), scheduler)])?;
        let actors = scheduler.actors.iter().map(|each| (labels_of_actor(each), each));
        encode(out, ACTORS, &actors.collect::<Vec<_>>())?;
        let resources = scheduler
            .resources
            .iter()
            .map(|it| (Labels::of("pool", &it.pool).and("resource", &it.name), it));
        encode(out, RESOURCES, &resources.collect::<Vec<_>>())?;

        let mut groups = BTreeMap::<Labels, ClientGroup<'_>>::new();
        for client in clients {
            let labels = Labels::of("client", &client.name).and("uid", client.uid);
            groups.entry(labels).or_default().push(client);
        }
        let groups: Vec<_> = groups.iter().map(|(labels, all)| (labels.clone(), all)).collect();
        encode(out, &client_families(), &groups)?;
        Ok(())
    }
}
