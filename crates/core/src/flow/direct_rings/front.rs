//! A direct ring for the front of a long backlog, so that competing consumers need not ask for each
//! message.
//!
//! Producers go on through the broker, which also keeps the messages that it has copied there, as
//! offers. The consumer that finds the direct ring empty has it closed, and its next get opens
//! another.

use std::time::Duration;

use brokerd_protocol::WhenFull;
use brokerd_protocol::limits::DIRECT_SLOTS;
use brokerd_protocol::shared::direct::{Item, RingKey};

use super::FEW;
use super::opening::width_for;
use crate::message::Message;
use crate::queue::Stage;
use crate::table::QueueId;
use crate::{Broker, Host};

/// Nobody reports a take, so the broker looks this often while a producer waits for room.
const LOOK_INTERVAL: Duration = Duration::from_millis(1);

impl<H: Host> Broker<H> {
    pub(super) fn consider_front(&mut self, id: QueueId) {
        let queue = &self.state.queues[id];
        if queue.getters.is_empty() || queue.load.items < FEW || !queue.offers_can_return() {
            return;
        }
        let suits = self.parties_suit_direct_ring(id)
            && queue.rules.when_full != WhenFull::DropOldest
            && queue.messages().take(FEW as usize).all(Message::is_plain);
        match self.state.direct_rings.vacant_place().filter(|_| suits) {
            Some(place) if self.take_back_offers(id) => self.open_front(id, place),
            Some(_) => {}
            None => self.state.queues[id].habit.forget_gets(),
        }
    }

    fn open_front(&mut self, id: QueueId, place: usize) {
        let queue = &mut self.state.queues[id];
        let len = queue.backlog.iter().take(DIRECT_SLOTS).take_while(|it| it.is_plain()).count();
        if len == 0 {
            return;
        }
        let messages: Vec<Message> = (0..len).map_while(|_| queue.pop()).collect();
        messages.iter().for_each(|message| queue.enter(Stage::Offered, message));
        let width = width_for(messages.iter().map(Message::size).max().unwrap_or(0));
        let items: Vec<Item> = messages.iter().map(|it| self.copy_for_direct_ring(it)).collect();
        self.state.queues[id].front = messages.into();
        let key = self.state.direct_rings.next_key(place, len as u64, width);
        self.open_direct_ring(id, key, &items, true);
    }

    /// Counts what consumers have taken from a queue's front, if that is in a direct ring.
    pub(crate) fn settle_front(&mut self, id: QueueId) {
        if let Some(key) = self.front_key(id) {
            let taken = self.host.survey_direct_ring(key).taken;
            self.count_taken_from_front(id, key, taken);
        }
    }

    pub(crate) fn watch_front(&mut self, id: QueueId) {
        if self.front_key(id).is_some() && !self.state.queues[id].putters.is_empty() {
            self.wake_queue_by(id, self.state.now + LOOK_INTERVAL);
        }
    }

    pub(crate) fn front_key(&self, id: QueueId) -> Option<RingKey> {
        self.state.queues[id].direct.filter(|&key| self.state.direct_rings.is_front(key))
    }

    /// `taken` counts from the opening. Any member can have made it up.
    fn count_taken_from_front(&mut self, id: QueueId, key: RingKey, taken: u64) {
        let left = u64::from(key.room).saturating_sub(taken) as usize;
        while let queue = &mut self.state.queues[id]
            && queue.front.len() > left
            && let Some(message) = queue.front.pop_front()
        {
            queue.leave(Stage::Offered, &message);
            (queue.tasks, queue.totals.done) = (queue.tasks + 1, queue.totals.done + 1);
            queue.newest_taken = queue.newest_taken.max(message.serial);
            self.discard(message);
            self.stir(id);
        }
    }

    /// After the closing: what was not taken goes back to its place.
    pub(super) fn collect_front(&mut self, id: QueueId, key: RingKey, taken: u64) {
        self.count_taken_from_front(id, key, taken);
        let queue = &mut self.state.queues[id];
        queue.habit.learn(taken >= u64::from(key.room) / 4);
        while let Some(message) = queue.front.pop_back() {
            queue.leave(Stage::Offered, &message);
            queue.put_back(message);
        }
    }
}
