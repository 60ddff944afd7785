//! What the broker tells about itself. Each report first counts what clients have taken.

use std::collections::BTreeMap;

use brokerd_protocol::limits::MAX_PAGE_ROWS;
use brokerd_protocol::reports::{ClientInfo, Page, QueueInfo, Status};
use brokerd_protocol::wire::{micros, write_map};
use brokerd_protocol::{Event, Handle};
use serde::Serialize;

use super::client::{Caller, Client};
use super::holds::{Held, Holding};
use super::memory::Need;
use super::queue::{Phase, Role};
use super::table::{ClientId, Key, QueueId, Table};
use super::{Broker, Host, Result, Time};
use brokerd_units::format_size;

/// How many holders an error or a warning names.
const NAMED_HOLDERS: usize = 3;

/// How many holds one page of clients looks at before it stops taking rows.
const MAX_PAGE_HOLDS: usize = 8192;

/// The keys of one page of a table, and where the next starts.
pub(super) fn page<K: Key, T>(table: &Table<K, T>, from: u64) -> (Vec<K>, Option<u64>) {
    let mut keys = table.iter_from(usize::try_from(from).unwrap_or(usize::MAX)).map(|(key, _)| key);
    (keys.by_ref().take(MAX_PAGE_ROWS).collect(), keys.next().map(|key| key.index() as u64))
}

impl<H: Host> Broker<H> {
    pub(super) fn reply_report(&mut self, caller: Caller, report: &impl Serialize) -> Result<()> {
        let mut map = Vec::new();
        write_map(report, &mut map);
        self.reply(caller, &Event::report(&map));
        Ok(())
    }

    pub(super) fn size(&mut self, queue: Handle) -> Result<u64> {
        let id = self.look_at_queue(queue)?;
        self.settle_lanes(id, false);
        let in_direct_ring = self.survey_direct_ring(id).items;
        Ok(self.state.queues[id].load.items + in_direct_ring)
    }

    pub(super) fn report_status(&mut self, caller: Caller) -> Result<()> {
        let services = self.list_services();
        self.settle_all_lanes();
        for client in self.state.with_stocks.clone() {
            self.settle_stocks(client);
        }
        let in_direct_rings = self.bytes_in_direct_rings();
        let (state, mut status) = (&self.state, Status::default());
        let spares = |client: &ClientId| {
            state.clients[*client].stocks.values().map(|stock| stock.spares.len()).sum::<usize>()
        };
        status.clients = state.clients.iter().filter(|(_, client)| client.connected).count() as u64;
        status.queues = state.queues.len() as u64;
        status.objects =
            (state.objects.len() - state.with_stocks.iter().map(spares).sum::<usize>()) as u64;
        status.arena.budget_bytes = state.memory.budget;
        status.arena.live_bytes =
            state.memory.live.saturating_sub(state.refs.code_bytes) + in_direct_rings;
        status.arena.used_bytes = state.memory.used();
        status.arena.waiting = state.memory.line.len() as u64;
        status.services = services;
        self.host.complete_status(&mut status);
        self.reply_report(caller, &status)
    }

    pub(super) fn report_queue(&mut self, caller: Caller, queue: Handle) -> Result<()> {
        let info = self.queue_info(self.find_any(queue)?, &self.waiting_loans());
        self.reply_report(caller, &info)
    }

    pub(super) fn report_queues(&mut self, caller: Caller, from: u64) -> Result<()> {
        let (ids, next) = page(&self.state.queues, from);
        let loans = self.waiting_loans();
        let rows = ids.into_iter().map(|id| self.queue_info(id, &loans)).collect();
        self.reply_report(caller, &Page { rows, next })
    }

    pub(super) fn report_clients(&mut self, caller: Caller, from: u64) -> Result<()> {
        let (mut ids, mut next) = page(&self.state.clients, from);
        // A row costs as much as its client holds, so the page may have to end early.
        let mut holds = 0;
        let is_beyond = |id: &ClientId| {
            let before = holds;
            holds += self.state.clients[*id].holds.len();
            before > MAX_PAGE_HOLDS
        };
        if let Some(end) = ids.iter().position(is_beyond) {
            next = Some(ids[end].index() as u64);
            ids.truncate(end);
        }
        let rows = ids.into_iter().map(|id| self.client_info(id)).collect();
        self.reply_report(caller, &Page { rows, next })
    }

    /// How many loans wait for memory, by their queue. One pass serves a whole page.
    fn waiting_loans(&self) -> BTreeMap<QueueId, usize> {
        let mut loans = BTreeMap::new();
        for queue in self.state.memory.line.iter().filter_map(Need::loan_for) {
            *loans.entry(queue).or_default() += 1;
        }
        loans
    }

    fn queue_info(&mut self, id: QueueId, loans: &BTreeMap<QueueId, usize>) -> QueueInfo {
        self.settle_lanes(id, false);
        let direct = self.survey_direct_ring(id);
        let (queue, mut info) = (&self.state.queues[id], QueueInfo::default());
        info.handle = Held::Queue(id).handle();
        info.name.clone_from(&queue.name);
        match &queue.role {
            Role::Queue | Role::Inbox => info.kind = "queue".into(),
            Role::Topic(subscribers) => {
                (info.kind, info.subscribers) = ("topic".into(), subscribers.len() as u64)
            }
            Role::Subscription { topic, group } => {
                (info.kind, info.group) = ("subscription".into(), group.clone());
                info.topic.clone_from(&self.state.queues[*topic].name);
            }
        }
        info.delayed = queue.delayed.len() as u64;
        info.ready = queue.load.items - info.delayed + direct.items;
        info.in_flight = queue.claimed;
        info.bytes = queue.load.bytes + direct.bytes;
        let next = queue.messages().next().filter(|_| info.ready > 0);
        let oldest = next.map(|message| message.since).or(direct.oldest.map(Time));
        info.oldest_age_us = oldest.map(|since| micros(self.state.now - since));
        let idle_lanes = queue.lanes.iter().filter(|lane| lane.offers.is_empty()).count();
        info.waiting_consumers =
            (queue.getters.len() + idle_lanes) as u64 + u64::from(direct.consumers);
        info.waiting_producers = (queue.putters.len() + loans.get(&id).unwrap_or(&0)) as u64
            + u64::from(direct.producers);
        info.producers = queue.producers.active.into();
        info.shut_down = queue.phase != Phase::Open;
        info.producer_lost = queue.producers.loss.is_some();
        info.max_items = queue.rules.max_items;
        info.max_bytes = queue.rules.max_bytes;
        info.order = queue.rules.order;
        info.when_full = queue.rules.when_full;
        info.max_attempts = queue.rules.max_attempts;
        info.min_after_dequeue = queue.rules.min_after_dequeue;
        info.ttl_us = queue.rules.ttl.map(micros);
        info.durable = queue.rules.durable;
        info.totals = queue.totals.clone();
        info.totals.put += direct.taken + direct.items;
        info.totals.done += direct.taken;
        info
    }

    fn client_info(&mut self, id: ClientId) -> ClientInfo {
        self.settle_client(id);
        let (client, now, mut info) =
            (&self.state.clients[id], self.state.now, ClientInfo::default());
        info.id = client.number;
        info.name.clone_from(&client.peer.name);
        (info.pid, info.uid) = (client.peer.pid, client.peer.uid);
        info.transport = match (client.connected, client.peer.rings) {
            (false, _) => "gone",
            (true, true) => "rings",
            (true, false) => "socket",
        }
        .into();
        info.age_us = micros(now - client.since);
        info.claims = client.claims.len() as u64;
        info.waiting = client.waiting.len() as u64;
        for (len, holding) in self.objects_of(client) {
            info.held_objects += 1;
            info.held_bytes += len;
            info.oldest_hold_us = info.oldest_hold_us.max(Some(micros(now - holding.since)));
        }
        info
    }

    /// The length of each object that a client holds.
    fn objects_of<'c>(&self, client: &'c Client) -> impl Iterator<Item = (u64, &'c Holding)> {
        client.holds.iter().filter_map(|(held, holding)| match *held {
            Held::Object(id) => Some((self.state.objects[id].len, holding)),
            _ => None,
        })
    }

    /// How the log refers to a queue. A subscription alone does not know its topic's name.
    pub(super) fn label_of(&self, id: QueueId) -> String {
        let queue = &self.state.queues[id];
        match queue.topic() {
            Some(topic) => format!("{queue} of {}", self.state.queues[topic]),
            None => queue.to_string(),
        }
    }

    /// The clients, backlogs and stored values that take the most memory, in words.
    pub(super) fn largest_holders(&self) -> String {
        let held = |client| self.objects_of(client).map(|(len, _)| len).sum::<u64>();
        let clients = self.state.clients.iter().map(|(_, client)| (held(client), client.label()));
        let backlogs = (self.state.queues.iter().filter(|(_, queue)| queue.load.items > 0))
            .map(|(id, queue)| (queue.backlog_cost(), self.label_of(id)));
        let stored = (self.state.refs.stored_bytes(), "stored objects".into());
        let mut holders: Vec<_> = clients.chain(backlogs).chain([stored]).collect();
        holders.retain(|(bytes, _)| *bytes > 0);
        holders.sort_by_key(|(bytes, _)| std::cmp::Reverse(*bytes));
        let named: Vec<String> = (holders.into_iter().take(NAMED_HOLDERS))
            .map(|(bytes, holder)| format!("{holder} with {}", format_size(bytes)))
            .collect();
        if named.is_empty() { "claimed messages and bookkeeping".into() } else { named.join(", ") }
    }
}
