//! [Direct rings](brokerd_protocol::shared::direct): leaving the front of a busy queue to its
//! clients.
//!
//! Such a queue is its ring, followed by its backlog. The broker [feeds](feeding) the ring from the
//! backlog, and keeps those messages as offers to whoever takes them. While there is no backlog,
//! [producers] put in the ring by themselves, and the broker hears nothing of those messages.
//!
//! A priority queue or a shuffle has a ring only in [shifts].
//!
//! Whatever the ring cannot do, such as a retry or a peek, first [closes](closing) it. A ring that
//! has been worth its cost is opened again at once.

mod closing;
mod feeding;
mod places;
mod producers;
mod ring;
mod shifts;

use std::time::Duration;

use brokerd_protocol::limits::DIRECT_SLOTS;
use brokerd_protocol::shared::direct::{Gate, Inventory, SEATS, Use};
use brokerd_protocol::{DirectAccess, Event, Timings, Until, WhenFull};
use serde::{Deserialize, Serialize};

#[cfg(any(test, feature = "simulation"))]
pub use self::closing::message_of;
pub use self::places::Places;
use self::ring::{Ring, Seat};
use super::waiting::WaitingGet;
use super::{Phase, Queue, Queues};
use crate::clients::Access;
use crate::ids::{Caller, ClientId, Held, QueueId};
use crate::objects::{Context, Load};
use crate::time::Time;

/// A queue gets a ring once it has served so many gets within [`SOON`].
const BUSY_GETS: u32 = 8;
const SOON: Duration = Duration::from_secs(2);

/// A ring has been worth its cost once it has passed so many messages. After one that was not, it
/// takes half as many gets to open the next.
const WORTHWHILE: u32 = 128;

/// The claims at a ring are looked over sixteen times within their deadline, so one that is shorter
/// than this would keep the broker busy.
const SHORTEST_DEADLINE: Duration = Duration::from_millis(16);

/// One queue's use of a direct ring.
#[derive(Serialize, Deserialize)]
pub struct Direct {
    pub ring: Option<Box<Ring>>,
    /// How many gets open a ring, how many there have been in a row, and since when.
    needed_gets: u32,
    gets: u32,
    since: Time,
    /// It rises with each put that could not have been direct, and falls with every other.
    detours: u32,
}

impl Default for Direct {
    fn default() -> Self {
        Self { ring: None, needed_gets: BUSY_GETS, gets: 0, since: Time(0), detours: 0 }
    }
}

impl Direct {
    /// A get has been served without a ring.
    pub fn note_get(&mut self, now: Time) {
        if self.gets == 0 || now - self.since > SOON {
            (self.gets, self.since) = (0, now);
        }
        self.gets = self.gets.saturating_add(1);
    }

    /// None of the messages in the ring expires before this.
    pub fn first_expiry(&self) -> Option<Time> {
        self.ring.as_ref()?.first_expiry
    }

    /// How many messages that only the ring knows were there when the broker last looked.
    #[inline]
    pub fn unseen(&self) -> u64 {
        self.ring.as_ref().map_or(0, |ring| ring.unseen())
    }
}

/// A reader cannot write to the arena, where the rings are.
pub fn may_use_rings(cx: &Context, id: ClientId) -> bool {
    let client = &cx.env.clients[id];
    client.peer.rings && client.peer.mapped && client.access == Access::Member
}

impl Queue {
    /// Whether a get can be made at a ring.
    fn can_refer(&self, cx: &Context, get: &WaitingGet) -> bool {
        (get.until == Until::Any && get.count <= DIRECT_SLOTS as u64)
            && get.terms.deadline.is_none_or(|deadline| deadline >= SHORTEST_DEADLINE)
            && get.terms.cursor.is_none_or(|cursor| cursor == self.messages.segments.passed())
            && may_use_rings(cx, get.caller.client)
    }

    /// Whether its next message stays the next, but for what closes the ring.
    pub fn suits_ring(&self, cx: &Context) -> bool {
        let rules = &self.rules;
        // A topic's credit is not a subscription's to take back.
        !(self.is_ranked() && self.topic().is_some())
            && (self.phase != Phase::Closed
                && self.tasks >= 0
                && self.errands.is_empty()
                && !rules.paused)
            && (rules.when_full != WhenFull::DropOldest || !self.diverts_puts(cx))
    }
}

/// What a report must add to the broker's own counts of a queue.
#[derive(Default)]
pub struct Unseen {
    pub ready: Load,
    pub oldest: Option<Time>,
    pub claimed: u64,
    pub oldest_claim: Option<Time>,
    pub timings: Timings,
    pub put: u64,
    pub tasks: i64,
    /// How many sleep at the ring.
    pub consumers: u32,
    pub producers: u32,
}

impl Queues {
    fn ring(&mut self, id: QueueId) -> &mut Ring {
        self.table[id].direct.ring.as_mut().expect("the queue has a direct ring")
    }

    /// For a get that has just come.
    pub(super) fn close_ring_unless_it_serves(
        &mut self,
        cx: &mut Context,
        id: QueueId,
        get: &WaitingGet,
    ) {
        if !self.table[id].can_refer(cx, get) {
            self.close_ring(cx, id);
            self.table[id].direct.gets = 0;
        }
    }

    /// Sends access to the queue's ring. False if no seat is left.
    fn refer(
        &mut self,
        cx: &mut Context,
        id: QueueId,
        to: Caller,
        deadline: Option<Duration>,
    ) -> bool {
        let queue = &self.table[id];
        let (room, holds_all, cursor) =
            (queue.ring_room(), queue.ring_holds_all(), queue.messages.segments.passed());
        let (ring, wanted) = (self.ring(id), Seat { client: to.client, deadline });
        let seat = ring.seats.iter().position(|&it| it == wanted).unwrap_or(ring.seats.len());
        if seat == SEATS {
            return false;
        }
        let (place, number, is_new) = (ring.key.place, ring.key.number, seat == ring.seats.len());
        if is_new {
            ring.seats.push(wanted);
            self.users[to.client].rings.insert(id);
            // A deadline needs a timer.
            self.mark_dirty(id);
        }
        let (queue, seat) = (Held::Queue(id).handle(), seat as u32);
        let access = DirectAccess { queue, place, number, room, holds_all, seat, deadline, cursor };
        cx.env.host.send(to.client, to.id, &Event::Direct(access));
        true
    }

    /// Opens a ring for a busy queue, as soon as that can be done.
    #[inline]
    pub(super) fn consider_ring(&mut self, cx: &mut Context, id: QueueId) {
        let queue @ Queue { direct, gets, .. } = &self.table[id];
        let is_due = (direct.gets >= direct.needed_gets && !gets.waiting.is_empty())
            && (!queue.is_ranked() || queue.available() >= shifts::LEAST_BACKLOG);
        if !(is_due && direct.ring.is_none() && gets.lanes.is_empty()) {
            return;
        }
        let suits = queue.suits_ring(cx)
            && !queue.has_no_more_for_ring()
            && gets.waiting.len() < SEATS
            && gets.waiting.iter().all(|get| queue.can_refer(cx, get));
        if suits && (queue.is_ranked() || queue.rules.when_full == WhenFull::DropOldest) {
            self.take_back_credit_on(cx, id);
            // Puts that are on their way will make it dirty again.
            if !self.table[id].puts.credit.is_empty() {
                return;
            }
        }
        match suits.then(|| self.rings.open(id)).flatten() {
            Some(key) => {
                cx.env.host.open_direct_ring(key);
                self.table[id].direct.ring = Some(Box::new(Ring::new(key, cx.env.now())));
            }
            None => self.table[id].direct.gets = 0,
        }
    }

    pub fn has_rings(&self) -> bool {
        self.rings.queues().next().is_some()
    }

    /// The ring at this place, if it is open and the client has a seat there.
    fn ring_at(&self, client: ClientId, place: u32) -> Option<QueueId> {
        self.rings.queue_at(place).filter(|id| self.users[client].rings.contains(id))
    }

    /// A client says that a ring has passed a count that the broker watches.
    pub fn note_move(&mut self, client: ClientId, place: u32) {
        if let Some(id) = self.ring_at(client, place) {
            self.mark_dirty(id);
        }
    }

    /// The exact number of messages that only the ring knows.
    pub(super) fn count_unseen(&mut self, cx: &mut Context, id: QueueId) -> u64 {
        match self.table[id].direct.ring.as_ref().map(|ring| ring.gate) {
            Some(Gate::Open) => self.pause_producers(cx, id),
            _ => self.poll_ring(cx, id),
        }
        self.table[id].direct.unseen()
    }

    fn survey(&mut self, cx: &mut Context, id: QueueId) -> Option<Inventory> {
        let ring = self.table[id].direct.ring.as_ref()?;
        Some(cx.env.host.survey_direct_ring(ring.key, &ring.shelf_lens()))
    }

    pub(super) fn survey_ring(&mut self, cx: &mut Context, id: QueueId) -> Unseen {
        let items = self.count_unseen(cx, id);
        let Some(inventory) = self.survey(cx, id) else { return Unseen::default() };
        let (put, ready) = (self.ring(id).direct_puts(), Load { items, bytes: 0 });
        let Inventory { consumers, producers, claims, tasks_done, timings, .. } = inventory;
        let mut unseen = Unseen { ready, put, consumers, producers, timings, ..Unseen::default() };
        for occupant in &inventory.occupants {
            match occupant.usage {
                Use::Queued(_) => {
                    unseen.ready.bytes += occupant.len;
                    unseen.oldest = unseen.oldest.into_iter().chain([Time(occupant.since)]).min();
                }
                Use::Taken(_, taker) if taker.has_claim => {
                    unseen.claimed += 1;
                    let since = Time(taker.at.max(occupant.since));
                    unseen.oldest_claim = unseen.oldest_claim.into_iter().chain([since]).min();
                }
                Use::Taken(..) | Use::Loaned(_) | Use::Writing(_) => {}
            }
        }
        unseen.tasks = (put + unseen.claimed).saturating_sub(claims) as i64 - i64::from(tasks_done);
        unseen
    }

    /// The payload bytes that only rings know of.
    pub fn bytes_in_rings(&mut self, cx: &mut Context) -> u64 {
        let ids: Vec<QueueId> = self.rings.queues().collect();
        let inventories = ids.into_iter().filter_map(|id| self.survey(cx, id));
        let occupants = inventories.flat_map(|inventory| inventory.occupants);
        occupants
            .filter(|it| !matches!(it.usage, Use::Writing(_) | Use::Loaned(_)))
            .map(|it| it.len)
            .sum()
    }

    /// When each claim began that a client has at rings, and its blocks there.
    pub fn held_in_rings(&mut self, cx: &mut Context, client: ClientId) -> (Vec<Time>, Load) {
        let (mut claims, mut blocks) = (Vec::new(), Load::default());
        for id in self.users[client].rings.clone() {
            for occupant in self.survey(cx, id).unwrap_or_default().occupants {
                let (seat, claim, has_block) = match occupant.usage {
                    Use::Taken(_, taker) => {
                        (taker.seat, taker.has_claim.then_some(taker.at), taker.has_view)
                    }
                    Use::Loaned(seat) => (seat, None, true),
                    Use::Queued(_) | Use::Writing(_) => continue,
                };
                if self.ring(id).seat(seat).is_some_and(|it| it.client == client) {
                    claims.extend(claim.map(|at| Time(at.max(occupant.since))));
                    blocks += if has_block { Load::one(occupant.len) } else { Load::default() };
                }
            }
        }
        (claims, blocks)
    }
}
