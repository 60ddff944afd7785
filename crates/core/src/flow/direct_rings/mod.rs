//! Direct rings: leaving a busy queue to its clients, and taking it back.
//!
//! While a queue has a [direct ring](brokerd_protocol::shared::direct), all of its messages are
//! there, unless it is only for the [front], and the broker hears nothing of their coming and
//! going. It answers a plain put or get with a pass for the direct ring. For anything else but a
//! report, it first closes the direct ring, and has a queue like any other.

mod front;
mod opening;
mod places;

use std::time::Duration;

use brokerd_protocol::shared::direct::{RingKey, SEATS, Survey};
use brokerd_protocol::{DirectAccess, Event, Payload, Post};

pub use self::places::DirectRings;
use self::places::{Opening, Use};
use crate::client::Caller;
use crate::holds::Held;
use crate::message::Message;
use crate::queue::Getter;
use crate::table::{ClientId, QueueId};
use crate::{Access, Broker, Host};

/// A direct ring has repaid its opening and closing if it has passed many messages, or a few and
/// has lasted.
const MANY: u64 = 4096;
const FEW: u64 = 16;
const LASTING: Duration = Duration::from_millis(100);

/// Whoever sleeps at a direct ring wakes now and then by itself, so a crowd is better off with the
/// broker.
const MAX_WAITERS: usize = 64;

impl<H: Host> Broker<H> {
    /// A reader cannot write to a direct ring, and nobody could count its messages against a quota.
    pub(crate) fn may_use_direct_rings(&self, client: ClientId) -> bool {
        let client = &self.state.clients[client];
        client.peer.rings
            && client.peer.mapped
            && client.access == Access::Member
            && client.payer.is_none()
    }

    pub(super) fn getter_suits_direct_ring(&self, id: QueueId, getter: &Getter) -> bool {
        let passed = self.state.queues[id].segments.passed();
        getter.is_plain()
            && getter.terms.cursor.is_none_or(|cursor| cursor == passed)
            && self.may_use_direct_rings(getter.caller.client)
    }

    /// Answers a plain put with a pass, if it fits the queue's direct ring. It takes over a loan
    /// all the same.
    pub(super) fn send_put_to_direct_ring(
        &mut self,
        id: QueueId,
        caller: Caller,
        post: &Post<'_>,
    ) -> bool {
        let fits = self.state.queues[id].direct.is_some_and(|key| post.size() <= key.width.into());
        if !fits || self.front_key(id).is_some() || !self.send_to_direct_ring(id, caller) {
            return false;
        }
        if let Payload::Block(block) = post.payload
            && let Ok(object) = self.object_held_by(caller.client, block.handle)
            && self.state.objects[object].writer == Some(caller.client)
        {
            self.release(caller.client, Held::Object(object));
        }
        true
    }

    /// Answers a request with a pass for the queue's direct ring. False if it has none.
    pub(super) fn send_to_direct_ring(&mut self, id: QueueId, caller: Caller) -> bool {
        let queue = &self.state.queues[id];
        let Some(RingKey { place, number, room, width }) = queue.direct else { return false };
        let Use::Open(direct) = &mut self.state.direct_rings.places[place as usize] else {
            return false;
        };
        let members = &mut direct.members;
        let seat = members.iter().position(|&it| it == caller.client).unwrap_or(members.len());
        if seat == SEATS || caller.id == 0 {
            return false;
        }
        members.extend((seat == members.len()).then_some(caller.client));
        let Opening { holds_all, is_front, .. } = *direct;
        let (cursor, seat) = (queue.segments.passed(), seat as u32);
        let queue = Held::Queue(id).handle();
        self.reply(
            caller,
            &Event::Direct(DirectAccess {
                queue,
                place,
                number,
                room,
                width,
                seat,
                holds_all,
                is_front,
                cursor,
            }),
        );
        true
    }

    /// Brings a queue's messages back to the broker, if they are in a direct ring.
    #[inline]
    pub(crate) fn close_direct_ring(&mut self, id: QueueId) {
        if let Some(key) = self.state.queues[id].direct {
            self.collect_direct_ring(id, key);
        }
    }

    /// A message is about to join the queue, which it can do behind a front.
    #[inline]
    pub(super) fn close_direct_ring_for_put(&mut self, id: QueueId) {
        if self.state.queues[id].direct.is_some() && self.front_key(id).is_none() {
            self.close_direct_ring(id);
        }
    }

    #[cold]
    fn collect_direct_ring(&mut self, id: QueueId, key: RingKey) {
        let (remains, now) = (self.host.close_direct_ring(key), self.state.now);
        let place = &mut self.state.direct_rings.places[key.place as usize];
        let Use::Open(direct) = std::mem::replace(place, Use::Clear) else { return };
        // Any member can have written anything there.
        let writers = remains.writers.iter().filter_map(|&seat| direct.members.get(seat as usize));
        *place = Use::Closed { number: key.number, writers: writers.copied().collect() };
        self.state.memory.take_back(direct.cost());

        let queue = &mut self.state.queues[id];
        queue.direct = None;
        // Rivals that have emptied one front need not earn the next.
        if !(direct.is_front && remains.items.is_empty() && direct.members.len() > 1) {
            queue.habit.forget_gets();
        }
        self.stir(id);
        if direct.is_front {
            return self.collect_front(id, key, remains.taken);
        }

        let queue = &mut self.state.queues[id];
        queue.habit.interrupt();
        queue.totals.put += remains.taken + remains.items.len() as u64;
        queue.totals.done += remains.taken;
        queue.tasks += remains.taken as i64;
        let enough = if now - direct.opened >= LASTING { FEW } else { MANY };
        queue.habit.learn(remains.taken >= enough);
        for mut message in remains.items.into_iter().map(Message::from_item) {
            let (serial, queue) = (self.state.next_serial(), &mut self.state.queues[id]);
            (message.id, message.segment) = (serial, queue.segments.last());
            self.state.memory.charge_message(&message);
            let since = message.since.min(now);
            queue.push(message, serial, since);
        }
    }

    pub(crate) fn close_direct_rings(&mut self) {
        self.state
            .direct_rings
            .queues(|_| true)
            .into_iter()
            .for_each(|id| self.close_direct_ring(id));
    }

    /// The client may have been in the middle of a put, which would hold up all later ones.
    pub(crate) fn close_direct_rings_of(&mut self, client: ClientId) {
        let joined = self.state.direct_rings.queues(|direct| direct.members.contains(&client));
        joined.into_iter().for_each(|id| self.close_direct_ring(id));
    }

    /// A client wants more of a queue than its direct ring can do, or has found that closed.
    pub(crate) fn leave_direct_ring(&mut self, client: ClientId, number: u64) {
        let is_it =
            |direct: &Opening| direct.key.number == number && direct.members.contains(&client);
        self.state.direct_rings.queues(is_it).into_iter().for_each(|id| self.close_direct_ring(id));
        self.state.direct_rings.release(client, |other| other == number);
    }

    /// What a report must add to the broker's own counts of a queue, which this may change.
    pub(crate) fn survey_direct_ring(&mut self, id: QueueId) -> Survey {
        if self.front_key(id).is_some() {
            self.settle_front(id);
            return Survey::default();
        }
        let survey = self.state.queues[id].direct.map(|key| self.host.survey_direct_ring(key));
        survey.filter(|survey| survey.is_exact).unwrap_or_else(|| {
            self.close_direct_ring(id);
            Survey::default()
        })
    }

    /// The payload bytes that are only in direct rings.
    pub(crate) fn bytes_in_direct_rings(&mut self) -> u64 {
        self.state
            .direct_rings
            .queues(|_| true)
            .into_iter()
            .map(|id| self.survey_direct_ring(id).bytes)
            .sum()
    }

    /// Closes the direct rings that have hardly been used since the last call, and frees their
    /// pages.
    pub(crate) fn tidy_direct_rings(&mut self) {
        for index in 0..self.state.direct_rings.places.len() {
            if let Use::Open(direct) = &mut self.state.direct_rings.places[index] {
                let (survey, id) = (self.host.survey_direct_ring(direct.key), direct.queue);
                let before = direct.taken.replace(survey.taken);
                let is_quiet = before.is_some_and(|before| survey.taken < before + FEW);
                if is_quiet || survey.consumers as usize > MAX_WAITERS {
                    self.close_direct_ring(id);
                }
            }
            let place = &mut self.state.direct_rings.places[index];
            if matches!(place, Use::Closed { writers, .. } if writers.is_empty()) {
                *place = Use::Clear;
                self.host.clear_direct_ring(index as u32);
            }
        }
    }
}
