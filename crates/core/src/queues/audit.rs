//! For the simulation: recomputes from scratch all that this part keeps count of.

use std::collections::{BTreeMap, BTreeSet};

use brokerd_log::Change;
use brokerd_protocol::Order;
use brokerd_protocol::shared::direct::{Gate, shelf_capacity};

use super::{Phase, Queue, Queues, Role};
use crate::clients::{Clients, Source};
use crate::ids::{Held, QueueId};
use crate::objects::{Load, Message, Tally};
use crate::table::Table;

impl Queues {
    pub fn table(&self) -> &Table<QueueId, Queue> {
        &self.table
    }

    pub fn names(&self) -> &BTreeMap<String, QueueId> {
        &self.names
    }

    pub fn groups(&self) -> impl Iterator<Item = &QueueId> {
        self.groups.values()
    }

    pub fn is_synced_through(&self, change: u64) -> bool {
        self.disk.is_synced_through(change)
    }

    /// Whether the disk has yet to confirm that it has the message with this key.
    pub fn awaits_arrival(&self, key: u64) -> bool {
        self.disk
            .unsynced
            .iter()
            .any(|it| matches!(&it.change, Change::Put(put) if put.metadata.key == key))
    }

    fn unsynced_puts(&self) -> impl Iterator<Item = (QueueId, &Message)> {
        self.disk
            .unsynced
            .iter()
            .filter_map(|it| it.put.as_ref().map(|put| (put.queue, &put.message)))
    }

    pub fn tally<'a>(&'a self, tally: &mut Tally<'a>) {
        tally.messages.extend(self.claims().map(|(.., claim)| &claim.message));
        tally.messages.extend(self.unsynced_puts().map(|(_, message)| message));
        tally.holds.extend(self.unsynced_puts().map(|(id, _)| Held::Queue(id)));
        tally.holds.extend(self.disk.unsynced.iter().filter_map(|it| it.block).map(Held::Block));
        tally.pins.extend(self.disk.unsynced.iter().filter_map(|it| it.block));
        tally.pins.extend(self.unsynced_puts().filter_map(|it| it.1.block()));
        tally.holds.extend(self.names.values().chain(self.groups()).map(|&id| Held::Queue(id)));
        for ring in self.table.values().filter_map(|queue| queue.direct.ring.as_ref()) {
            tally.set_aside += ring.cost();
            for (index, shelf) in ring.shelves.iter().enumerate() {
                tally.holds.extend(shelf.blocks.iter().copied().map(Held::Block));
                tally.stocked += shelf.blocks.len() as u64 * shelf_capacity(index);
            }
        }
        for queue in self.table.values() {
            tally.messages.extend(queue.unclaimed());
            tally.pins.extend(queue.offered().filter_map(Message::block));
            for bundle in queue.messages.bundles() {
                tally.holds.extend(&bundle.holds);
                tally.bundles.push(bundle);
                tally.bookkeeping += bundle.cost();
            }
            tally
                .holds
                .extend(queue.topic().into_iter().chain(queue.dead_letters).map(Held::Queue));
            let waiting = queue.puts.waiting.iter().flat_map(|put| &put.messages);
            waiting.for_each(|it| it.message.for_each_hold(|held| tally.holds.push(held)));
            tally.set_aside += queue.puts.credit.values().map(|it| it.left * it.cost).sum::<u64>();
        }
    }

    pub fn audit(&self, clients: &Clients) {
        self.audit_topics();
        self.audit_lanes(clients);
        for (id, queue) in self.table.iter() {
            assert_eq!(queue.is_dirty, self.dirty.contains(&id), "{id:?}");
            self.audit_counts(id, queue);
            self.audit_credit(id, queue);
            self.audit_ring(id, queue);
        }
        assert!(self.rings.queues().all(|id| self.table[id].direct.ring.is_some()));
    }

    /// Topics and their subscriptions know each other, and each name leads to what bears it.
    fn audit_topics(&self) {
        let (mut groups, mut topics) = (BTreeMap::new(), BTreeMap::new());
        for (id, queue) in self.table.iter() {
            if let Role::Subscription { topic, group } = &queue.role {
                assert!(self.table[*topic].subscriptions().is_some_and(|it| it.contains(&id)));
                assert!(
                    group.iter().all(|it| groups.insert((*topic, it.clone()), id).is_none()),
                    "{id:?}"
                );
            } else if let Some(subscriptions) = queue.subscriptions() {
                assert!(subscriptions.iter().all(|&it| self.table[it].topic() == Some(id)));
                let is_durable =
                    |it: &&QueueId| self.table[**it].rules.durable && !self.is_anonymous(**it);
                let durable = subscriptions.iter().filter(is_durable).count();
                assert!(
                    matches!(queue.role, Role::Topic { durable_groups, .. } if durable_groups == durable)
                );
                if queue.phase == Phase::Open {
                    assert_eq!(topics.insert(queue.name.clone().unwrap(), id), None, "{id:?}");
                }
            }
        }
        assert_eq!((&groups, &topics), (&self.groups, &self.topics));
    }

    fn audit_counts(&self, id: QueueId, queue: &Queue) {
        let (bundles, mut load) = (|| queue.messages.bundles(), Load::default());
        let loads = queue.unclaimed().map(|it| Load::one(it.size()));
        loads.chain(bundles().map(|it| it.load)).for_each(|it| load += it);
        let claimed = || self.claims().filter(|it| it.2.queue == id).map(|it| &it.2.message);
        let messages = &queue.messages;
        assert_eq!((messages.load, messages.claimed), (load, claimed().count() as u64), "{id:?}");

        // A wrong count for a later segment shows once that is the first.
        let count = |all: &mut dyn Iterator<Item = &Message>| {
            all.filter(|it| it.segment <= messages.segments.passed()).count() as u64
        };
        let first = messages.segments.first();
        for (expected, backlog) in
            [(first.ready, &messages.backlog), (first.delayed, &messages.delayed)]
        {
            let bundled = backlog.bundles().filter(|it| it.segment <= messages.segments.passed());
            let bundled = bundled.map(|it| it.load.items).sum::<u64>();
            assert_eq!(expected, bundled + count(&mut backlog.iter()), "{id:?}");
        }
        assert_eq!(first.offered, count(&mut queue.offered()), "{id:?}");
        assert_eq!(first.claimed, count(&mut claimed()), "{id:?}");
    }

    fn audit_credit(&self, id: QueueId, Queue { puts, .. }: &Queue) {
        let mut reserved = Load::default();
        self.unsynced_puts()
            .filter(|it| it.0 == id)
            .for_each(|it| reserved += Load::one(it.1.size()));
        for (&client, credit) in &puts.credit {
            reserved += Load { items: credit.left, bytes: credit.left * credit.size.unwrap_or(0) };
            assert!(self.users[client].credit_on.contains(&id));
        }
        assert_eq!(puts.reserved, reserved, "{id:?}");
        assert_eq!(self.with_credit.contains(&id), !puts.credit.is_empty(), "{id:?}");
        assert!(puts.low_on_credit.iter().all(|client| puts.credit.contains_key(client)));
    }

    fn audit_lanes(&self, clients: &Clients) {
        let mut listed = BTreeSet::new();
        for (id, Queue { gets, .. }) in self.table.iter() {
            assert_eq!(self.with_lanes.contains(&id), !gets.lanes.is_empty(), "{id:?}");
            for lane in gets.lanes.iter() {
                assert_eq!(gets.lanes.len(), 1, "{id:?}");
                let tickets = lane.tickets.end().count() - lane.tickets.next().count();
                assert_eq!(tickets, lane.offers.len() as u64, "{id:?}");
                listed.insert((lane.caller.client, lane.caller.id, id));
            }
        }
        for (id, client) in clients.all().iter() {
            for (&lane, &source) in &client.lanes {
                assert!(
                    !matches!(source, Source::Queue(queue) if !listed.remove(&(id, lane, queue)))
                );
            }
        }
        assert!(listed.is_empty(), "their clients do not know of the lanes {listed:?}");
    }

    /// A queue with a direct ring has no other way out, nor in while its gate is open.
    fn audit_ring(&self, id: QueueId, Queue { gets, puts, messages, direct, rules, .. }: &Queue) {
        let Some(ring) = &direct.ring else { return };
        assert_eq!(self.rings.queue_at(ring.key.place), Some(id));
        assert!(gets.lanes.is_empty(), "{id:?}");
        if rules.order != Order::Fifo {
            assert!(ring.gate == Gate::Diverted && puts.credit.is_empty(), "{id:?}");
        }
        if ring.gate == Gate::Open {
            assert_eq!(messages.load.items, ring.offers.len() as u64, "{id:?}");
            assert!(puts.waiting.is_empty() && puts.credit.is_empty(), "{id:?}");
            assert_eq!(messages.segments.marks(), 0, "{id:?}");
        }
    }
}
