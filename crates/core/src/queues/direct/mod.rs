//! [Direct rings](brokerd_protocol::shared::direct): leaving a busy queue to its clients, and
//! taking it back.
//!
//! While a queue has one, all of its messages are there, unless the ring is only for its [front],
//! and the broker hears nothing of their coming and going. It answers a plain put or get with
//! access to the ring. Anything else but a report first closes the ring.

mod front;
mod opening;
mod places;
mod traffic;

use std::collections::VecDeque;
use std::time::Duration;

use brokerd_protocol::shared::direct::{Item, RingKey, SEATS, Survey};
use brokerd_protocol::{DirectAccess, Encoding, Event, Payload, Post, Until};
use serde::{Deserialize, Serialize};

pub use self::places::DirectRings;
use self::places::OpenRing;
use self::traffic::Traffic;
use super::Queues;
use super::waiting::WaitingGet;
use crate::clients::Access;
use crate::ids::{Caller, ClientId, Held, QueueId};
use crate::objects::{Body, Context, Message};
use crate::time::Time;

/// A ring has repaid its opening and closing if it has passed many messages, or a few and lasted.
const MANY: u64 = 4096;
const FEW: u64 = 16;
const LASTING: Duration = Duration::from_millis(100);

/// Whoever sleeps at a ring wakes now and then by itself, so a crowd is better off with the broker.
const MAX_WAITERS: usize = 64;

/// One queue's use of a direct ring.
#[derive(Default, Serialize, Deserialize)]
pub struct Direct {
    pub ring: Option<RingKey>,
    /// The first messages, while copies of them are on offer in the ring.
    pub front: VecDeque<Message>,
    pub traffic: Traffic,
}

/// A reader cannot write to a ring, and nobody could count its messages against a quota.
pub fn may_use_rings(cx: &Context, id: ClientId) -> bool {
    let client = &cx.env.clients[id];
    client.peer.rings
        && client.peer.mapped
        && client.access == Access::Member
        && cx.objects.payer(id).is_none()
}

pub fn message_of(Item { bytes, encoding, since }: Item) -> Message {
    let mut message = Message::default();
    (message.body, message.encoding, message.since) =
        (Body::Inline(bytes), Encoding(encoding), Time(since));
    message
}

impl Queues {
    /// Whether a get wants one message for good, as a ring can give.
    fn get_suits_ring(&self, cx: &Context, id: QueueId, get: &WaitingGet) -> bool {
        (!get.terms.claim && get.count == 1 && get.until == Until::Any)
            && get.terms.cursor.is_none_or(|it| it == self.table[id].messages.segments.passed())
            && may_use_rings(cx, get.caller.client)
    }

    /// Sends a get to the queue's ring if it has one that will do. Otherwise closes any ring.
    pub(super) fn redirect_get(&mut self, cx: &mut Context, id: QueueId, get: &WaitingGet) -> bool {
        let is_plain = self.get_suits_ring(cx, id, get);
        let is_redirected = is_plain && self.redirect(cx, id, get.caller);
        if !is_redirected {
            self.close_ring(cx, id);
            self.table[id].direct.traffic.note_get(is_plain);
        }
        is_redirected
    }

    /// Sends a plain put to the queue's ring, if it fits. That takes over its loan all the same.
    pub(super) fn redirect_put(
        &mut self,
        cx: &mut Context,
        id: QueueId,
        by: Caller,
        post: &Post,
    ) -> bool {
        let fits = self.table[id].direct.ring.is_some_and(|key| post.size() <= key.width.into());
        if !(fits && self.front_key(id).is_none() && self.redirect(cx, id, by)) {
            return false;
        }
        if let Payload::Block(block) = post.payload
            && let Some(loan) = cx.objects.borrowed_by(by.client, block.handle)
        {
            cx.objects.release(&cx.env, by.client, Held::Block(loan));
        }
        true
    }

    /// Answers a request with access to the queue's ring. False if it has none, or no seat is left.
    fn redirect(&mut self, cx: &mut Context, id: QueueId, caller: Caller) -> bool {
        let Some(key @ RingKey { place, number, room, width }) = self.table[id].direct.ring else {
            return false;
        };
        let OpenRing { holds_all, is_front, ref mut members, .. } = *self.rings.get_mut(key);
        let seat = members.iter().position(|&it| it == caller.client).unwrap_or(members.len());
        if seat == SEATS || caller.id == 0 {
            return false;
        }
        members.extend((seat == members.len()).then_some(caller.client));
        let (queue, seat, cursor) =
            (Held::Queue(id).handle(), seat as u32, self.table[id].messages.segments.passed());
        let access =
            DirectAccess { queue, place, number, room, width, seat, holds_all, is_front, cursor };
        cx.env.reply(caller, &Event::Direct(access));
        true
    }

    /// A message is about to join the queue, which it can do behind a ring for the front.
    #[inline]
    pub(super) fn close_ring_for_put(&mut self, cx: &mut Context, id: QueueId) {
        if self.table[id].direct.ring.is_some() && self.front_key(id).is_none() {
            self.close_ring(cx, id);
        }
    }

    /// Brings a queue's messages back to the broker, if they are in a ring.
    pub(super) fn close_ring(&mut self, cx: &mut Context, id: QueueId) {
        let Some(key) = self.table[id].direct.ring.take() else { return };
        let (left, now) = (cx.env.host.close_direct_ring(key), cx.env.now());
        let ring = self.rings.close(key, &left.writers);
        cx.objects.end_set_aside(None, ring.cost());
        self.mark_dirty(id);
        let queue = &mut self.table[id];
        // Competing consumers that have emptied a front get the next one at once.
        if !(ring.is_front && left.items.is_empty() && ring.members.len() > 1) {
            queue.direct.traffic.forget_gets();
        }
        if ring.is_front {
            return self.take_back_front(cx, id, key, left.taken);
        }
        queue.direct.traffic.interrupt();
        queue
            .direct
            .traffic
            .note_closing(left.taken >= if now - ring.opened >= LASTING { FEW } else { MANY });
        queue.totals.put += left.taken + left.items.len() as u64;
        queue.totals.done += left.taken;
        queue.tasks += left.taken as i64;
        for mut message in left.items.into_iter().map(message_of) {
            queue.stamp(&mut message, cx.env.clock.next_serial());
            (message.segment, message.since) =
                (queue.messages.segments.last(), message.since.min(now));
            cx.objects.charge_message(&message);
            queue.messages.push(message);
        }
    }

    pub fn has_rings(&self) -> bool {
        self.rings.open().next().is_some()
    }

    fn close_rings_if(&mut self, cx: &mut Context, chosen: impl Fn(&OpenRing) -> bool) {
        let ids: Vec<QueueId> =
            self.rings.open().filter(|it| chosen(it)).map(|it| it.queue).collect();
        ids.into_iter().for_each(|id| self.close_ring(cx, id));
    }

    pub(super) fn close_rings(&mut self, cx: &mut Context) {
        self.close_rings_if(cx, |_| true);
    }

    /// The client may have been in the middle of a put, which would hold up all later ones.
    pub(super) fn close_rings_of(&mut self, cx: &mut Context, client: ClientId) {
        self.close_rings_if(cx, |ring| ring.members.contains(&client));
    }

    /// A client wants more of a queue than its ring can do, or has found that closed.
    pub fn leave_ring(&mut self, cx: &mut Context, client: ClientId, number: u64) {
        self.close_rings_if(cx, |ring| ring.key.number == number && ring.members.contains(&client));
        self.rings.release(client, |other| other == number);
    }

    /// What a report must add to the broker's own counts of a queue, which this may change.
    pub(super) fn survey_ring(&mut self, cx: &mut Context, id: QueueId) -> Survey {
        if self.front_key(id).is_some() {
            self.poll_front(cx, id);
            return Survey::default();
        }
        let survey = self.table[id].direct.ring.map(|key| cx.env.host.survey_direct_ring(key));
        survey.filter(|survey| survey.is_exact).unwrap_or_else(|| {
            self.close_ring(cx, id);
            Survey::default()
        })
    }

    /// The payload bytes that are only in rings.
    pub fn bytes_in_rings(&mut self, cx: &mut Context) -> u64 {
        let ids: Vec<QueueId> = self.rings.open().map(|ring| ring.queue).collect();
        ids.into_iter().map(|id| self.survey_ring(cx, id).bytes).sum()
    }

    /// Closes the rings that have hardly been used since the last call, and frees their pages.
    pub(super) fn close_idle_rings(&mut self, cx: &mut Context) {
        for (id, key) in self.rings.open().map(|ring| (ring.queue, ring.key)).collect::<Vec<_>>() {
            let survey = cx.env.host.survey_direct_ring(key);
            let before = self.rings.get_mut(key).taken.replace(survey.taken);
            let is_idle = before.is_some_and(|before| survey.taken < before + FEW);
            if is_idle || survey.consumers as usize > MAX_WAITERS {
                self.close_ring(cx, id);
            }
        }
        self.rings.clear_unused(cx.env.host);
    }
}
