//! What the queues tell about themselves. Each report first counts what consumers have taken.

use std::collections::BTreeMap;

use brokerd_protocol::reports::{Page, QueueInfo};
use brokerd_protocol::wire::micros;
use brokerd_protocol::{Handle, Timings};

use super::{Phase, Queue, Queues, Role};
use crate::Result;
use crate::ids::{ClientId, Held, QueueId};
use crate::objects::{Context, Load, Message, Objects};

/// How many loans wait for memory, by their queue. One pass serves a whole page.
fn waiting_loans(objects: &Objects) -> BTreeMap<Option<QueueId>, usize> {
    let mut loans = BTreeMap::new();
    for wait in objects.waitlist().iter().filter(|wait| !wait.sizes.is_empty()) {
        *loans.entry(wait.demand.queue).or_default() += 1;
    }
    loans
}

impl Queues {
    pub fn len(&self) -> usize {
        self.table.len()
    }

    /// How many messages wait in a queue.
    pub fn size(&mut self, cx: &mut Context, id: QueueId) -> u64 {
        self.poll_takes(cx, id);
        self.count_unseen(cx, id) + self.table[id].messages.load.items
    }

    pub fn size_of(&mut self, cx: &mut Context, queue: Handle) -> Result<u64> {
        self.find_source(queue).map(|id| self.size(cx, id))
    }

    pub fn describe(&mut self, cx: &mut Context, queue: Handle) -> Result<QueueInfo> {
        self.find(queue).map(|id| self.describe_all(cx, &[id]).remove(0))
    }

    pub fn list(&mut self, cx: &mut Context, from: u64) -> Page<QueueInfo> {
        let (ids, next) = self.table.page(from);
        Page { rows: self.describe_all(cx, &ids), next }
    }

    fn describe_all(&mut self, cx: &mut Context, ids: &[QueueId]) -> Vec<QueueInfo> {
        let loans = waiting_loans(cx.objects);
        let mut rows: Vec<_> = ids.iter().map(|&id| self.info(cx, id, &loans)).collect();
        // Clients keep the claims, so one pass through those serves all rows.
        let mut claimed: BTreeMap<_, _> =
            ids.iter().zip(&mut rows).filter(|it| it.1.in_flight > 0).collect();
        for (.., claim) in (!claimed.is_empty()).then(|| self.claims()).into_iter().flatten() {
            if let Some(QueueInfo { oldest_claim_us: oldest, .. }) = claimed.get_mut(&claim.queue) {
                *oldest = Some(micros(cx.env.now() - claim.since)).max(*oldest);
            }
        }
        rows
    }

    /// Whether a client that holds this queue is a subscriber.
    pub fn is_subscription(&self, id: QueueId) -> bool {
        self.table[id].topic().is_some()
    }

    fn info(
        &mut self,
        cx: &mut Context,
        id: QueueId,
        loans: &BTreeMap<Option<QueueId>, usize>,
    ) -> QueueInfo {
        self.poll_takes(cx, id);
        let (ring, mut info) = (self.survey_ring(cx, id), QueueInfo::default());
        let queue @ Queue { messages, gets, puts, rules, .. } = &self.table[id];
        (info.handle, info.name, info.kind) =
            (Held::Queue(id).handle(), queue.name.clone(), "queue".into());
        if let Role::Subscription { topic, group } = &queue.role {
            (info.kind, info.group) = ("subscription".into(), group.clone());
            info.topic.clone_from(&self.table[*topic].name);
        } else if let Some(subscriptions) = queue.subscriptions() {
            let history = self.history_of(id).and_then(|it| self.table[it].rules.max_items);
            (info.kind, info.history) = ("topic".into(), history.unwrap_or(0));
            info.subscribers = subscriptions.len() as u64 - u64::from(history.is_some());
        }
        (info.delayed, info.in_flight) = (messages.delayed.len(), messages.claimed + ring.claimed);
        info.ready = messages.load.items - info.delayed + ring.ready.items;
        info.unfinished_tasks = (queue.unfinished_tasks() + ring.tasks).max(0) as u64;
        info.bytes = messages.load.bytes + ring.ready.bytes;
        let next = queue.unclaimed().next().filter(|_| info.ready > 0);
        let bundled = messages.backlog.bundled_since();
        let oldest =
            next.map(|message| message.since).into_iter().chain(ring.oldest).chain(bundled).min();
        info.oldest_age_us = oldest.map(|since| micros(cx.env.now() - since));
        info.waiting_consumers = gets.waiting.len() as u64 + u64::from(ring.consumers);
        let producers = puts.waiting.len() + loans.get(&Some(id)).unwrap_or(&0);
        info.waiting_producers = producers as u64 + u64::from(ring.producers);
        (info.producers, info.producer_lost) =
            (queue.producers.active.into(), queue.producers.loss.is_some());
        (info.shut_down, info.durable) = (queue.phase != Phase::Open, rules.durable);
        (info.max_items, info.max_bytes) = (rules.max_items, rules.max_bytes);
        (info.order, info.when_full, info.ttl_us) =
            (rules.order, rules.when_full, rules.ttl.map(micros));
        (info.max_attempts, info.min_after_dequeue) = (rules.max_attempts, rules.min_after_dequeue);
        info.totals = queue.totals.clone();
        if queue.is_history() {
            // What it drops is lost to nobody.
            (info.kind, info.group, info.totals.dropped, info.oldest_age_us) =
                ("history".into(), None, 0, None);
        }
        (info.paused, info.seed, info.expected_producers) =
            (rules.paused, rules.seed, rules.producers);
        info.oldest_claim_us = ring.oldest_claim.map(|since| micros(cx.env.now() - since));
        let mut timings = ring.timings;
        timings.merge(&queue.timings);
        info.timings = (timings != Timings::default()).then(|| timings.into());
        info.totals.put += ring.put;
        info.totals.done += ring.put.saturating_sub(ring.ready.items + ring.claimed);
        info
    }

    /// How the log refers to a queue. A subscription alone does not know its topic's name.
    pub fn label(&self, id: QueueId) -> String {
        let queue = &self.table[id];
        queue
            .topic()
            .map_or_else(|| queue.to_string(), |it| format!("{queue} of {}", self.table[it]))
    }

    /// Whether a handle is that of a queue that ends with its last holder.
    pub fn ends_when_unheld(&self, handle: brokerd_protocol::Handle) -> bool {
        self.find_managed(handle).is_ok_and(|id| self.table[id].is_anonymous())
    }

    /// About how much memory each queue's backlog takes.
    pub fn backlog_costs(&self) -> impl Iterator<Item = (u64, QueueId)> {
        let backlogs = self.table.iter().filter(|(_, queue)| queue.messages.load.items > 0);
        backlogs.map(|(id, queue)| (queue.backlog_cost(), id))
    }

    /// Whether a put on this queue lands where consumers have something to go on with.
    pub fn has_backlog(&self, id: QueueId) -> bool {
        !self.targets(id).all(Queue::is_starved)
    }

    /// Whether no process but this client's can ever take from a queue.
    pub fn is_private_to(&self, objects: &Objects, id: QueueId, client: ClientId) -> bool {
        self.table[id].name.is_none()
            && objects.holds_on(Held::Queue(id)).is_some_and(|holds| holds.all == 1)
            && objects.is_held_by(client, Held::Queue(id))
    }

    /// The unfinished messages that the disk does not have, claimed ones included.
    pub fn in_memory_only(&mut self, cx: &mut Context) -> Vec<(QueueId, Load)> {
        self.close_rings(cx);
        self.poll_all_takes(cx);
        let queued = self.ids().flat_map(|id| self.messages(id).map(move |it| (id, it)));
        let claimed = self.claims().map(|(.., claim)| (claim.queue, &claim.message));
        // What a worker's inbox has is counted among the tasks.
        let is_counted = |&(id, message): &(QueueId, &Message)| {
            message.key().is_none()
                && self.table.get(id).is_some_and(|it| !matches!(it.role, Role::Inbox))
        };
        let mut loads = BTreeMap::<QueueId, Load>::new();
        for (id, message) in queued.chain(claimed).filter(is_counted) {
            *loads.entry(id).or_default() += Load::one(message.size());
        }
        for (id, queue) in self.table.iter() {
            for bundle in queue.messages.bundles().filter(|it| it.keys.words() == 0) {
                *loads.entry(id).or_default() += bundle.load;
            }
        }
        loads.into_iter().collect()
    }
}
