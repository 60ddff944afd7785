//! A direct ring for the front of a long backlog, so that competing consumers need not ask for each
//! message.
//!
//! Producers go on through the broker, which also keeps the messages that it has copied there, as
//! offers. The consumer that finds the ring empty has it closed, and its next get opens another.

use std::time::Duration;

use brokerd_protocol::WhenFull;
use brokerd_protocol::limits::DIRECT_SLOTS;
use brokerd_protocol::shared::direct::{Item, RingKey};

use super::FEW;
use super::opening::{item_of, width_for};
use crate::ids::QueueId;
use crate::objects::{Context, Message};
use crate::queues::messages::State;
use crate::queues::{Queue, Queues};

/// Nobody reports a take, so the broker looks this often while a producer waits for room.
const LOOK_INTERVAL: Duration = Duration::from_millis(1);

impl Queues {
    pub(super) fn consider_front(&mut self, cx: &mut Context, id: QueueId) {
        let queue = &self.table[id];
        if queue.gets.waiting.is_empty()
            || queue.messages.load.items < FEW
            || !queue.offers_can_return()
        {
            return;
        }
        let suits = self.waiters_suit_ring(cx, id)
            && queue.rules.when_full != WhenFull::DropOldest
            && queue.unclaimed().take(FEW as usize).all(Message::is_plain);
        match self.rings.vacant_place().filter(|_| suits) {
            Some(place) if self.take_back_offers(cx, id) => self.open_front(cx, id, place),
            Some(_) => {}
            None => self.table[id].direct.traffic.forget_gets(),
        }
    }

    fn open_front(&mut self, cx: &mut Context, id: QueueId, place: usize) {
        let Queue { messages, direct, .. } = &mut self.table[id];
        let len = messages.backlog.iter().take(DIRECT_SLOTS).take_while(|it| it.is_plain()).count();
        direct.front = (0..len).map_while(|_| messages.pop()).collect();
        let Some(longest) = direct.front.iter().map(Message::size).max() else { return };
        direct.front.iter().for_each(|message| messages.enter(State::Offered, message));
        let items: Vec<Item> = direct.front.iter().map(|message| item_of(cx, message)).collect();
        let key = self.rings.next_key(place, len as u64, width_for(longest));
        self.open_ring(cx, id, key, &items, true);
    }

    pub(crate) fn front_key(&self, id: QueueId) -> Option<RingKey> {
        self.table[id].direct.ring.filter(|&key| self.rings.is_front(key))
    }

    /// Counts what consumers have taken from a queue's front, if that is in a ring.
    pub(in crate::queues) fn poll_front(&mut self, cx: &mut Context, id: QueueId) {
        if let Some(key) = self.front_key(id) {
            let taken = cx.env.host.survey_direct_ring(key).taken;
            self.count_taken_from_front(cx, id, key, taken);
        }
    }

    pub(in crate::queues) fn watch_front(&mut self, cx: &mut Context, id: QueueId) {
        if self.front_key(id).is_some() && !self.table[id].puts.waiting.is_empty() {
            self.wake_by(cx, id, cx.env.now() + LOOK_INTERVAL);
        }
    }

    /// `taken` counts from the opening. Any member can have made it up.
    fn count_taken_from_front(&mut self, cx: &mut Context, id: QueueId, key: RingKey, taken: u64) {
        let queue = &mut self.table[id];
        let len = queue
            .direct
            .front
            .len()
            .saturating_sub(u64::from(key.room).saturating_sub(taken) as usize);
        for message in queue.direct.front.drain(..len) {
            queue.messages.leave(State::Offered, &message);
            (queue.tasks, queue.totals.done) = (queue.tasks + 1, queue.totals.done + 1);
            queue.gets.newest_taken = queue.gets.newest_taken.max(message.serial);
            cx.objects.discard(message);
        }
        if len > 0 {
            self.mark_dirty(id);
        }
    }

    /// After the closing: what was not taken goes back to its place.
    pub(super) fn take_back_front(
        &mut self,
        cx: &mut Context,
        id: QueueId,
        key: RingKey,
        taken: u64,
    ) {
        self.count_taken_from_front(cx, id, key, taken);
        let Queue { messages, direct, .. } = &mut self.table[id];
        direct.traffic.note_closing(taken >= u64::from(key.room) / 4);
        while let Some(message) = direct.front.pop_back() {
            messages.leave(State::Offered, &message);
            messages.put_back(message);
        }
    }
}
