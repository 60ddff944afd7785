//! Where the broker has each message, and whether the model agrees.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use brokerd_protocol::shared::direct::{Taker, Use};
use brokerd_protocol::{Event, WhenFull};

use super::queue::{Arrival, BehindDisk, Entry, Lapse, Queue, Stage};
use super::{CANCELLATIONS, Model};
use crate::Time;
use crate::ids::QueueId;
use crate::ids::{Caller, Held};
use crate::names::DEAD_SUFFIX;
use crate::objects::{Body, Message};
use crate::queues::message_of;
use crate::simulation::host::{Output, tag_of};
use crate::simulation::rig::Rig;
use brokerd_log::Phase;

/// A [`Stage`], as far as the broker's state shows it.
#[derive(Debug, PartialEq)]
enum Sighted {
    Delayed(Time),
    Ready,
    Offered(Caller),
    Claimed(Caller),
}

struct Sighting {
    place: Sighted,
    serial: u64,
    segment: u32,
    failures: u32,
}

#[derive(Default)]
pub struct Census {
    /// By queue and tag.
    messages: BTreeMap<(QueueId, u64), Sighting>,
    delivered: BTreeSet<(QueueId, u64)>,
    behind_disk: BTreeMap<QueueId, BehindDisk>,
    /// The marks passed by each queue that has not been abandoned.
    passed: BTreeMap<QueueId, u32>,
    /// Claims whose tickets are taken, which the broker has not noticed yet.
    pub unsettled: BTreeSet<Caller>,
    /// Claims whose queues have gone.
    pub orphans: BTreeSet<Caller>,
}

impl Census {
    fn take(&mut self, broker: &Rig, unmodelled: &BTreeSet<QueueId>) {
        let (state, host) = (&broker.state, &broker.host);
        *self = Self { orphans: mem::take(&mut self.orphans), ..Self::default() };
        let mut sight = |id, message: &Message, place| {
            let tag = tag_of(message.headers(), broker.payload_of(message));
            let (serial, segment, failures) = (message.serial, message.segment, message.failures);
            let sighting = Sighting { place, serial, segment, failures };
            assert!(self.messages.insert((id, tag), sighting).is_none(), "{id:?} has {tag} twice");
        };
        for (id, queue) in state.queues.table().iter().filter(|(id, _)| !unmodelled.contains(id)) {
            queue.messages.backlog.iter().for_each(|message| sight(id, message, Sighted::Ready));
            let (ready, delayed) = (&queue.messages.backlog, &queue.messages.delayed);
            let [bundled, bundled_delayed] =
                [ready, delayed].map(|it| broker.look_into(it.bundles()));
            bundled.iter().for_each(|message| sight(id, message, Sighted::Ready));
            for message in delayed.iter().chain(&bundled_delayed) {
                sight(id, message, Sighted::Delayed(message.since));
            }
            let held_up = delayed.iter().skip(delayed.upcoming().count());
            let tag = |it: &Message| tag_of(it.headers(), broker.payload_of(it));
            let behind = BehindDisk {
                delayed: bundled_delayed.iter().chain(held_up).map(tag).collect(),
                ready: bundled.iter().map(tag).collect(),
            };
            self.behind_disk.insert(id, behind);
            for lane in queue.gets.lanes.iter() {
                let (first, client) = (lane.tickets.next(), lane.caller.client);
                for (count, offer) in (first.count()..).zip(&lane.offers) {
                    let (claim, message) = (offer.claim, &offer.message);
                    if count >= host.count(client, first) {
                        sight(id, message, Sighted::Offered(lane.caller));
                    } else if lane.terms.claim {
                        sight(id, message, Sighted::Claimed(Caller { client, id: claim }));
                        self.unsettled.insert(Caller { client, id: claim });
                    }
                }
            }
            if let Some(ring) = &queue.direct.ring {
                let (key, real) = (ring.key, host.ring(ring.key));
                let mut sight_taken = |message: &Message, count, taker: Option<Taker>| match taker {
                    None => sight(id, message, Sighted::Ready),
                    Some(Taker { has_claim: true, seat, .. }) => {
                        let by = Caller {
                            client: ring.seat(seat).unwrap().client,
                            id: key.claim(count),
                        };
                        sight(id, message, Sighted::Claimed(by));
                        self.unsettled.insert(by);
                    }
                    Some(_) => {}
                };
                for &(count, ref message) in &ring.offers {
                    sight_taken(message, count, real.taker_of(key, count));
                }
                for occupant in real.survey(key, &ring.shelf_lens(), true).occupants {
                    let (count, taker) = match occupant.usage {
                        Use::Queued(count) => (count, None),
                        Use::Taken(count, taker) => (count, Some(taker)),
                        Use::Loaned(_) | Use::Writing(_) => continue,
                    };
                    let body = match ring.shelves[occupant.shelf].blocks.get(occupant.position) {
                        Some(&id) => Body::Block { id, len: occupant.len },
                        None => Body::Inline(occupant.bytes.clone()),
                    };
                    let mut message = message_of(key, count, &occupant, body);
                    message.serial = ring.serial_of(count).unwrap_or(key.claim(count));
                    message.segment = queue.messages.segments.passed();
                    sight_taken(&message, count, taker);
                }
            }
            // Queues that only hold each other are closed.
            let is_held = state.objects.holds_on(Held::Queue(id)).is_some_and(|it| it.clients > 0);
            if queue.phase != Phase::Closed || is_held || !queue.is_anonymous() {
                self.passed.insert(id, queue.messages.segments.passed());
            }
        }
        for (client, id, claim) in state.queues.claims() {
            match state.queues.table().get(claim.queue) {
                Some(_) => {
                    sight(claim.queue, &claim.message, Sighted::Claimed(Caller { client, id }))
                }
                None => drop(self.orphans.insert(Caller { client, id })),
            }
        }
    }

    /// Whether the broker has found that nobody can reach a queue.
    pub fn has_abandoned(&self, id: QueueId) -> bool {
        !self.passed.contains_key(&id)
    }
}

impl Model {
    /// Learns of new queues, and of what the broker has come to.
    pub(super) fn begin_step(&mut self, broker: &Rig) {
        let cancellations = broker.state.queues.names().get(CANCELLATIONS).copied();
        let inboxes = broker.state.queues.table().iter().filter(|(_, it)| it.is_inbox());
        self.unmodelled.extend(inboxes.map(|(id, _)| id).chain(cancellations));
        self.census.take(broker, &self.unmodelled);
        for (id, real) in
            broker.state.queues.table().iter().filter(|(id, _)| !self.unmodelled.contains(id))
        {
            let queue = self.queues.entry(id).or_insert_with(|| {
                self.ever_seen.push(id);
                Queue::new(real.rules.clone(), real.subscriptions().is_some(), real.topic())
            });
            let named =
                |name| broker.state.queues.names().get(&format!("{name}{DEAD_SUFFIX}")).copied();
            queue.dead_letters = real.name.as_ref().map_or(real.dead_letters, named);
            queue.awaits_puts = real.puts.reserved.items > 0;
            queue.behind_disk = self.census.behind_disk.remove(&id).unwrap_or_default();
            queue.crowd = queue.load(|_| true);
        }
    }

    pub(super) fn note_deliveries(&mut self, outputs: &[Output]) {
        for output in outputs {
            if let (Event::Message(delivery), Some(&(id, _))) =
                (output.event(), self.gets.get(&output.to))
            {
                self.census.delivered.insert((id, tag_of(delivery.headers, &output.payload)));
            }
        }
    }

    /// Makes the moves that the broker must have made before it looked at a queue.
    pub(super) fn catch_up(&mut self, id: QueueId) {
        let (census, queue) = (&self.census, self.queues.get_mut(&id).expect("it is known"));
        if self.is_flushed {
            queue.pass_time(self.now);
        }
        if queue.is_lossy() && !census.has_abandoned(id) {
            let is_dropped = |entry: &mut Entry| {
                let key = (id, entry.letter.tag);
                matches!(entry.stage, Stage::Ready | Stage::Delayed(..))
                    && !census.messages.contains_key(&key)
                    && !census.delivered.contains(&key)
            };
            queue.dropped.extend(queue.entries.extract_if(.., is_dropped));
        }
        while census.passed.get(&id) > Some(&queue.passed) && queue.can_pass_mark() {
            queue.passed += 1;
        }
    }

    /// The broker has shown that `passed` marks are behind a queue.
    pub(super) fn pass_marks(&mut self, id: QueueId, passed: u32) {
        while self.queues[&id].passed < passed {
            if !self.queues[&id].can_pass_mark() {
                self.lapse_claims(|from, queue, entry| from == id && entry.segment <= queue.passed);
                let now = self.now;
                self.queue(id).pass_time(now);
            }
            assert!(self.queues[&id].can_pass_mark(), "{id:?} passes a mark too early");
            self.queue(id).passed += 1;
        }
    }

    pub(super) fn end_step(&mut self, broker: &Rig) {
        self.census.delivered.clear();
        for (name, &id) in &self.groups {
            assert!(!self.census.has_abandoned(id), "group {name:?} has gone without a deletion");
        }
        let ids: Vec<QueueId> = self.queues.keys().copied().collect();
        for (id, real) in broker.state.queues.table().iter().filter(|(id, _)| ids.contains(id)) {
            if let Some(putter) = real.puts.waiting.front() {
                self.admit(id, putter.caller, putter.messages.len());
            }
            self.catch_up(id);
        }
        self.lapse_claims(|_, _, _| true);
        for id in ids {
            let Some(real) = broker.state.queues.table().get(id) else {
                self.queues.remove(&id);
                continue;
            };
            if self.census.has_abandoned(id) && self.queues[&id].phase != Phase::Closed {
                self.queue(id).shut_down(true);
            }
            self.catch_up(id);
            self.pass_marks(id, real.messages.segments.passed());
            let queue = &self.queues[&id];
            assert_eq!(queue.phase, real.phase, "{id:?}");
            assert_eq!(
                queue.marks.len(),
                real.messages.segments.last() as usize,
                "marks of {id:?}"
            );
            // Credit that can still be used must be for room that is there.
            let may_be_used = real.puts.credit.values().any(|it| it.is_open && it.left > 0);
            let most = queue.rules.max_items.filter(|_| may_be_used && real.bounds_puts());
            let promised = queue.load(|_| true).items + real.puts.reserved.items;
            assert!(
                most.is_none_or(|most| promised <= most.max(queue.stretch)),
                "{id:?} promises too much"
            );
            self.check_drops(id);
            self.compare(id);
        }
        if let Some((id, tag)) = self.census.messages.keys().next() {
            panic!("{id:?} should not have message {tag}");
        }
    }

    fn check_drops(&mut self, id: QueueId) {
        let queue = self.queue(id);
        for dropped in mem::take(&mut queue.dropped) {
            let tag = dropped.letter.tag;
            assert!(!queue.can_hold(queue.crowd), "{id:?} drops {tag}, though it has room");
            if queue.rules.when_full == WhenFull::Refuse {
                assert!(matches!(dropped.arrival, Arrival::Put(_)), "{id:?} drops the old {tag}");
            } else if dropped.stage == Stage::Ready {
                let is_older = |entry: &Entry| {
                    entry.segment <= dropped.segment && entry.arrival.is_before(dropped.arrival)
                };
                let mut kept = queue.ready().filter(|entry| !entry.is_just_back);
                assert!(!kept.any(is_older), "{id:?} drops {tag}, which is not the oldest");
            }
        }
    }

    /// Crosses a queue's messages off the census, and learns their exact order.
    fn compare(&mut self, id: QueueId) {
        let (census, queue) = (&mut self.census, self.queues.get_mut(&id).expect("it is known"));
        let mut arrivals = Vec::new();
        for entry in &mut queue.entries {
            let tag = entry.letter.tag;
            let seen = census.messages.remove(&(id, tag));
            let seen = seen.unwrap_or_else(|| panic!("{id:?} has lost {tag}: {:?}", entry.stage));
            let place = match &mut entry.stage {
                Stage::Delayed(due, _) => Sighted::Delayed(*due),
                Stage::Ready => Sighted::Ready,
                Stage::Offered { lane, .. } => Sighted::Offered(*lane),
                Stage::Claimed { by, lapse } => {
                    if let Lapse::After(term) = *lapse
                        && !census.unsettled.contains(by)
                    {
                        *lapse = Lapse::At(self.now + term);
                    }
                    Sighted::Claimed(*by)
                }
            };
            let expected = (&place, entry.segment, entry.failures);
            assert_eq!((&seen.place, seen.segment, seen.failures), expected, "{tag} of {id:?}");
            entry.is_just_back = false;
            if !matches!(place, Sighted::Delayed(_)) {
                let arrival = mem::replace(&mut entry.arrival, Arrival::Earlier(seen.serial));
                arrivals.push((seen.serial, arrival));
            } else {
                entry.arrival = Arrival::Earlier(0);
            }
        }
        arrivals.sort_by_key(|&(serial, _)| serial);
        let is_in_order = arrivals.windows(2).all(|pair| !pair[1].1.is_before(pair[0].1));
        assert!(is_in_order, "{id:?} has its messages in the order {arrivals:?}");
    }
}
