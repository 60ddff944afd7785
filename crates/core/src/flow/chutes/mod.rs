//! Chutes: leaving a busy queue to its clients, and taking it back.
//!
//! While a queue has a [chute](brokerd_protocol::shared::chute), all of its messages are there,
//! unless it is only for the [front], and the broker hears nothing of their coming and going. It answers a plain put or get with a pass for
//! the chute. For anything else but a report, it first closes the chute, and has a queue like any other.

mod front;
mod opening;
mod places;

use std::time::Duration;

use brokerd_protocol::shared::chute::{Key, SEATS, Survey};
use brokerd_protocol::{Event, Pass, Payload, Post};

pub use self::places::Chutes;
use self::places::{Opening, Use};
use crate::client::Caller;
use crate::holds::Held;
use crate::message::Message;
use crate::queue::Getter;
use crate::table::{ClientId, QueueId};
use crate::{Access, Broker, Host};

/// A chute has repaid its opening and closing if it has passed many messages, or a few and has lasted.
const MANY: u64 = 4096;
const FEW: u64 = 16;
const LASTING: Duration = Duration::from_millis(100);

/// Whoever sleeps at a chute wakes now and then by itself, so a crowd is better off with the broker.
const MAX_WAITERS: usize = 64;

impl<H: Host> Broker<H> {
    /// A reader cannot write to a chute, and nobody could count its messages against a quota.
    pub(super) fn may_use_chutes(&self, client: ClientId) -> bool {
        let client = &self.state.clients[client];
        client.peer.rings
            && client.peer.mapped
            && client.access == Access::Member
            && client.payer.is_none()
    }

    pub(super) fn getter_suits_chute(&self, id: QueueId, getter: &Getter) -> bool {
        let passed = self.state.queues[id].segments.passed();
        getter.is_plain()
            && getter.terms.cursor.is_none_or(|cursor| cursor == passed)
            && self.may_use_chutes(getter.caller.client)
    }

    /// Answers a plain put with a pass, if it fits the queue's chute. It takes over a loan all the same.
    pub(super) fn send_put_to_chute(
        &mut self,
        id: QueueId,
        caller: Caller,
        post: &Post<'_>,
    ) -> bool {
        let fits = self.state.queues[id].chute.is_some_and(|key| post.size() <= key.width.into());
        if !fits || self.front_key(id).is_some() || !self.send_to_chute(id, caller) {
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

    /// Answers a request with a pass for the queue's chute. False if it has none.
    pub(super) fn send_to_chute(&mut self, id: QueueId, caller: Caller) -> bool {
        let queue = &self.state.queues[id];
        let Some(Key { place, number, room, width }) = queue.chute else { return false };
        let Use::Open(chute) = &mut self.state.chutes.places[place as usize] else {
            return false;
        };
        let members = &mut chute.members;
        let seat = members.iter().position(|&it| it == caller.client).unwrap_or(members.len());
        if seat == SEATS || caller.id == 0 {
            return false;
        }
        members.extend((seat == members.len()).then_some(caller.client));
        let Opening { holds_all, is_front, .. } = *chute;
        let (cursor, seat) = (queue.segments.passed(), seat as u32);
        let queue = Held::Queue(id).handle();
        self.reply(
            caller,
            &Event::Chute(Pass {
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

    /// Brings a queue's messages back to the broker, if they are in a chute.
    #[inline]
    pub(crate) fn close_chute(&mut self, id: QueueId) {
        if let Some(key) = self.state.queues[id].chute {
            self.collect_chute(id, key);
        }
    }

    /// A message is about to join the queue, which it can do behind a front.
    #[inline]
    pub(super) fn close_chute_for_put(&mut self, id: QueueId) {
        if self.state.queues[id].chute.is_some() && self.front_key(id).is_none() {
            self.close_chute(id);
        }
    }

    #[cold]
    fn collect_chute(&mut self, id: QueueId, key: Key) {
        let (remains, now) = (self.host.close_chute(key), self.state.now);
        let place = &mut self.state.chutes.places[key.place as usize];
        let Use::Open(chute) = std::mem::replace(place, Use::Clear) else { return };
        // Any member can have written anything there.
        let writers = remains.writers.iter().filter_map(|&seat| chute.members.get(seat as usize));
        *place = Use::Closed { number: key.number, writers: writers.copied().collect() };
        self.state.memory.take_back(chute.cost());

        let queue = &mut self.state.queues[id];
        queue.chute = None;
        // Rivals that have emptied one front need not earn the next.
        if !(chute.is_front && remains.items.is_empty() && chute.members.len() > 1) {
            queue.habit.forget_gets();
        }
        self.stir(id);
        if chute.is_front {
            return self.collect_front(id, key, remains.taken);
        }

        let queue = &mut self.state.queues[id];
        queue.habit.interrupt();
        queue.totals.put += remains.taken + remains.items.len() as u64;
        queue.totals.done += remains.taken;
        queue.tasks += remains.taken as i64;
        let enough = if now - chute.opened >= LASTING { FEW } else { MANY };
        queue.habit.learn(remains.taken >= enough);
        for mut message in remains.items.into_iter().map(Message::from_item) {
            let (serial, queue) = (self.state.next_serial(), &mut self.state.queues[id]);
            (message.id, message.segment) = (serial, queue.segments.last());
            self.state.memory.charge_message(&message);
            let since = message.since.min(now);
            queue.push(message, serial, since);
        }
    }

    pub(crate) fn close_chutes(&mut self) {
        self.state.chutes.queues(|_| true).into_iter().for_each(|id| self.close_chute(id));
    }

    /// The client may have been in the middle of a put, which would hold up all later ones.
    pub(crate) fn close_chutes_of(&mut self, client: ClientId) {
        let joined = self.state.chutes.queues(|chute| chute.members.contains(&client));
        joined.into_iter().for_each(|id| self.close_chute(id));
    }

    /// A client wants more of a queue than its chute can do, or has found that closed.
    pub(crate) fn leave_chute(&mut self, client: ClientId, number: u64) {
        let is_it = |chute: &Opening| chute.key.number == number && chute.members.contains(&client);
        self.state.chutes.queues(is_it).into_iter().for_each(|id| self.close_chute(id));
        self.state.chutes.release(client, |other| other == number);
    }

    /// What a report must add to the broker's own counts of a queue, which this may change.
    pub(crate) fn survey_chute(&mut self, id: QueueId) -> Survey {
        if self.front_key(id).is_some() {
            self.settle_front(id);
            return Survey::default();
        }
        let survey = self.state.queues[id].chute.map(|key| self.host.survey_chute(key));
        survey.filter(|survey| survey.is_exact).unwrap_or_else(|| {
            self.close_chute(id);
            Survey::default()
        })
    }

    /// The payload bytes that are only in chutes.
    pub(crate) fn bytes_in_chutes(&mut self) -> u64 {
        self.state.chutes.queues(|_| true).into_iter().map(|id| self.survey_chute(id).bytes).sum()
    }

    /// Closes the chutes that have hardly been used since the last call, and frees their pages.
    pub(crate) fn tidy_chutes(&mut self) {
        for index in 0..self.state.chutes.places.len() {
            if let Use::Open(chute) = &mut self.state.chutes.places[index] {
                let (survey, id) = (self.host.survey_chute(chute.key), chute.queue);
                let before = chute.taken.replace(survey.taken);
                let is_quiet = before.is_some_and(|before| survey.taken < before + FEW);
                if is_quiet || survey.consumers as usize > MAX_WAITERS {
                    self.close_chute(id);
                }
            }
            let place = &mut self.state.chutes.places[index];
            if matches!(place, Use::Closed { writers, .. } if writers.is_empty()) {
                *place = Use::Clear;
                self.host.clear_chute(index as u32);
            }
        }
    }
}
