//! When a queue gets a direct ring, and how its messages and its waiters move there.

use brokerd_protocol::limits::{DIRECT_SLOTS, MAX_DIRECT_BYTES, MAX_INLINE_BYTES};
use brokerd_protocol::shared::direct::{Item, RingKey};
use brokerd_protocol::{Order, WhenFull};

use super::MAX_WAITERS;
use super::places::{Opening, Use, slot_cost};
use crate::message::{Body, Message};
use crate::queue::{Lane, Phase, Queue, Role};
use crate::table::QueueId;
use crate::{Broker, Extent, Host};

/// A direct ring that is smaller than this, and than its queue's bound, would overflow at once.
const LEAST_ROOM: u64 = 4;

/// The width of a direct ring whose longest payload has `size` bytes.
pub fn width_for(size: u64) -> u64 {
    (if size <= MAX_INLINE_BYTES as u64 { MAX_INLINE_BYTES } else { MAX_DIRECT_BYTES }) as u64
}

impl Queue {
    /// Whether it has nothing but ready messages, and no rule or party that needs the broker.
    pub fn suits_direct_ring(&self) -> bool {
        let rules = &self.rules;
        matches!(self.role, Role::Queue)
            && self.phase == Phase::Open
            && rules.order == Order::Fifo
            && !rules.durable
            && rules.ttl.is_none()
            && self.segments.marks() == 0
            && self.producers.active == 0
            && self.claimed == 0
            && self.delayed.is_empty()
            && self.joiners.is_empty()
            && self.turn.is_none()
            && self.lanes.iter().all(|lane| !lane.terms.claim)
    }

    /// Whether no consumer has a later message than one that is still on offer.
    pub(super) fn offers_can_return(&self) -> bool {
        self.lanes.iter().filter_map(Lane::first_serial).all(|serial| serial > self.newest_taken)
    }
}

impl<H: Host> Broker<H> {
    /// Opens a direct ring for a queue that has shown the habit for one, as soon as that can be
    /// done.
    #[inline]
    pub(crate) fn consider_direct_ring(&mut self, id: QueueId) {
        let queue = &self.state.queues[id];
        if queue.direct.is_none() && queue.habit.is_formed(queue.load.items) {
            self.consider_whole(id);
        }
        let queue = &self.state.queues[id];
        if queue.direct.is_none() && queue.habit.asks_often() {
            self.consider_front(id);
        }
    }

    fn consider_whole(&mut self, id: QueueId) {
        let queue = &self.state.queues[id];
        if !queue.offers_can_return() {
            return;
        }
        let width = width_for(queue.habit.longest);
        let place =
            self.room_for_direct_ring(id, width).zip(self.state.direct_rings.vacant_place());
        let Some((room, place)) = place else { return self.state.queues[id].habit.interrupt() };
        self.take_back_credits(id);
        // Puts that are on their way will stir it again.
        if self.state.queues[id].credits.is_empty() && self.take_back_offers(id) {
            let key = self.state.direct_rings.next_key(place, room, width);
            self.open_whole(id, key);
        }
    }

    /// Closes all lanes, the newest offers first. False if it had to stop to keep the order.
    pub(crate) fn take_back_offers(&mut self, id: QueueId) -> bool {
        while let queue = &self.state.queues[id]
            && let Some(newest) = queue.lanes.iter().max_by_key(|lane| lane.first_serial())
        {
            if !queue.offers_can_return() {
                return false;
            }
            let caller = newest.caller;
            self.close_lanes(id, |lane| lane.caller == caller);
        }
        true
    }

    /// How large a direct ring the queue can have now, if any.
    fn room_for_direct_ring(&self, id: QueueId, width: u64) -> Option<u64> {
        let queue = &self.state.queues[id];
        // Several queues share what may be handed out ahead, and this one's credit comes back.
        let credit: u64 = queue.credits.values().map(|credit| credit.left * credit.cost).sum();
        let affordable = (self.state.memory.room_ahead() + credit) / 4 / slot_cost(width);
        let by_bytes = queue.rules.max_bytes.map(|max| max / width);
        let limits = [queue.rules.max_items, by_bytes, Some(DIRECT_SLOTS as u64)];
        let room = limits.into_iter().flatten().fold(affordable, u64::min);
        let fits = match queue.rules.max_items {
            Some(max) if max == room => queue.load.items <= room,
            _ => room >= LEAST_ROOM && queue.load.items <= room / 4,
        };
        let suits =
            fits && self.parties_suit_direct_ring(id)
                && queue.putters.iter().all(|putter| {
                    putter.or_direct && self.may_use_direct_rings(putter.caller.client)
                })
                && queue.messages().all(|message| message.is_plain() && message.size() <= width);
        suits.then_some(room)
    }

    pub(super) fn parties_suit_direct_ring(&self, id: QueueId) -> bool {
        let queue = &self.state.queues[id];
        queue.suits_direct_ring()
            && self.state.memory.line.is_empty()
            && queue.getters.len() + queue.putters.len() <= MAX_WAITERS
            && queue.getters.iter().all(|getter| self.getter_suits_direct_ring(id, getter))
    }

    fn open_whole(&mut self, id: QueueId, key: RingKey) {
        let messages: Vec<Message> = std::iter::from_fn(|| self.state.queues[id].pop()).collect();
        let items: Vec<Item> = messages.iter().map(|it| self.copy_for_direct_ring(it)).collect();
        // They are counted anew with all that the direct ring has carried.
        self.state.queues[id].totals.put -= messages.len() as u64;
        messages.into_iter().for_each(|message| self.discard(message));
        self.open_direct_ring(id, key, &items, false);
        for putter in std::mem::take(&mut self.state.queues[id].putters) {
            self.unpark(putter.caller);
            self.send_to_direct_ring(id, putter.caller);
            self.drop_letters(putter.letters);
        }
    }

    /// Fills a direct ring, and sends the waiting consumers there.
    pub(super) fn open_direct_ring(
        &mut self,
        id: QueueId,
        key: RingKey,
        items: &[Item],
        is_front: bool,
    ) {
        self.host.open_direct_ring(key, items);
        let queue = &mut self.state.queues[id];
        queue.direct = Some(key);
        let holds_all = queue.rules.when_full == WhenFull::Block
            && queue.rules.max_items == Some(key.room.into());
        let (members, opened) = (Vec::new(), self.state.now);
        let direct = Opening { queue: id, key, holds_all, is_front, members, opened, taken: None };
        self.state.memory.set_aside(direct.cost());
        self.state.direct_rings.places[key.place as usize] = Use::Open(direct);
        for getter in std::mem::take(&mut queue.getters).iter() {
            self.unpark(getter.caller);
            self.send_to_direct_ring(id, getter.caller);
        }
        self.plan_tidy();
    }

    pub(super) fn copy_for_direct_ring(&mut self, message: &Message) -> Item {
        let bytes = match message.body {
            Body::Inline(ref bytes) => bytes.clone(),
            Body::Object { id, len } => {
                self.host.read_arena(Extent { start: self.block(id).offset, len }).into()
            }
        };
        Item { bytes, encoding: message.encoding.0, since: message.since.0 }
    }
}
