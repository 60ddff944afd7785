//! The reports that take in several parts. Each first counts what clients have taken.

use std::cmp::Reverse;

use brokerd_protocol::reports::{ClientInfo, Page, Status};
use brokerd_protocol::wire::micros;
use brokerd_units::format_size;

use super::{Broker, Router};
use crate::Host;
use crate::ids::{ClientId, Held};
use crate::objects::Load;

/// How many holds one page of clients looks at before it stops taking rows.
const MAX_PAGE_HOLDS: usize = 8192;

/// How many queues the losses name. The others share one line.
const NAMED_QUEUES: usize = 20;

fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

fn describe(Load { items, bytes }: Load, place: &str) -> String {
    format!("{} ({}) of {place}", count(items, "message"), format_size(bytes))
}

impl Broker {
    /// What a stop would drop, in words: the unfinished work and named objects that are not on disk.
    pub fn losses(&mut self, host: &mut dyn Host) -> Vec<String> {
        let Router { mut cx, queues, scheduler, .. } = self.router(host);
        let mut backlogs = queues.in_memory_only(&mut cx);
        backlogs.sort_by_key(|(_, load)| Reverse(load.items));
        let (named, others) = backlogs.split_at(backlogs.len().min(NAMED_QUEUES));
        let mut losses: Vec<String> =
            named.iter().map(|&(id, load)| describe(load, &queues.label(id))).collect();
        if !others.is_empty() {
            let mut sum = Load::default();
            others.iter().for_each(|&(_, load)| sum += load);
            losses.push(describe(sum, &count(others.len() as u64, "other queue")));
        }
        for (number, noun) in [
            (cx.objects.count_names(), "named object"),
            (scheduler.count_tasks(), "unfinished task"),
            (scheduler.count_actors(), "actor"),
        ] {
            losses.extend((number > 0).then(|| count(number as u64, noun)));
        }
        losses
    }
}

impl Router<'_> {
    pub(super) fn status(&mut self) -> Status {
        let (cx, mut status) = (&mut self.cx, Status::default());
        status.services = self.calls.list(cx);
        self.queues.poll_all_takes(cx);
        cx.objects.poll_all_spares(&mut cx.env);
        let (in_rings, objects) = (self.queues.bytes_in_rings(cx), &cx.objects);
        status.clients = cx.env.clients.all().values().filter(|it| it.is_connected).count() as u64;
        (status.queues, status.objects) = (self.queues.len() as u64, objects.count_blocks() as u64);
        (status.arena.budget_bytes, status.arena.used_bytes) = (objects.budget(), objects.used());
        status.arena.live_bytes = (objects.usage().live - objects.absent_bytes())
            .saturating_sub(objects.code_bytes())
            + in_rings;
        status.arena.spilled_bytes = objects.spilled_bytes();
        status.arena.spill_size_bytes = objects.spill_size();
        status.arena.ahead_bytes = objects.usage().ahead.saturating_sub(in_rings);
        status.arena.overhead_bytes =
            objects.used().saturating_sub(status.arena.live_bytes + status.arena.ahead_bytes);
        status.arena.waiting = objects.waitlist().len() as u64;
        cx.env.host.complete_status(&mut status);
        status
    }

    pub(super) fn list_clients(&mut self, from: u64) -> Page<ClientInfo> {
        let ((ids, next), mut rows, mut holds) =
            (self.cx.env.clients.all().page(from), Vec::new(), 0);
        for id in ids {
            // A row costs as much as its client holds, so the page may have to end early.
            if holds > MAX_PAGE_HOLDS {
                return Page { rows, next: Some(id.slot() as u64) };
            }
            holds += self.cx.objects.count_holds(id);
            rows.push(self.client_info(id));
        }
        Page { rows, next }
    }

    fn client_info(&mut self, id: ClientId) -> ClientInfo {
        self.poll_client(id);
        let (claims, blocks) = self.queues.held_in_rings(&mut self.cx, id);
        let (client, now, mut info) =
            (&self.cx.env.clients[id], self.cx.env.now(), ClientInfo::default());
        (info.id, info.name, info.pid, info.uid) =
            (client.number, client.peer.name.clone(), client.peer.pid, client.peer.uid);
        let transport = if client.peer.rings { "rings" } else { "socket" };
        info.transport = if client.is_connected { transport } else { "gone" }.into();
        (info.age_us, info.waiting) = (micros(now - client.since), client.parked.len() as u64);
        (info.held_objects, info.held_bytes) = (blocks.items, blocks.bytes);
        for since in self.queues.claims_since(id).chain(claims) {
            info.claims += 1;
            info.oldest_hold_us = info.oldest_hold_us.max(Some(micros(now - since)));
        }
        let subscriptions =
            self.cx.objects.queues_held_by(id).filter(|&it| self.queues.is_subscription(it));
        info.subscriptions = subscriptions.map(|it| Held::Queue(it).handle()).collect();
        info.subscriptions.sort_unstable();
        for (len, since) in self.cx.objects.blocks_held_by(id) {
            (info.held_objects, info.held_bytes) = (info.held_objects + 1, info.held_bytes + len);
            info.oldest_hold_us = info.oldest_hold_us.max(Some(micros(now - since)));
        }
        info
    }
}
