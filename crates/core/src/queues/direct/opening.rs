//! When a queue gets a direct ring, and how its messages and its waiters move there.

use brokerd_protocol::limits::{DIRECT_SLOTS, MAX_DIRECT_BYTES, MAX_INLINE_BYTES};
use brokerd_protocol::shared::direct::{Item, RingKey};
use brokerd_protocol::{Order, WhenFull};

use super::places::{OpenRing, slot_cost};
use super::{MAX_WAITERS, may_use_rings};
use crate::ids::QueueId;
use crate::objects::{Context, Message};
use crate::queues::puts::drop_all;
use crate::queues::{Phase, Queue, Queues, Role};

/// A ring that is smaller than this, and than its queue's bound, would overflow at once.
const LEAST_ROOM: u64 = 4;

/// The width of a ring whose longest payload has `size` bytes.
pub fn width_for(size: u64) -> u64 {
    (if size <= MAX_INLINE_BYTES as u64 { MAX_INLINE_BYTES } else { MAX_DIRECT_BYTES }) as u64
}

pub fn item_of(cx: &mut Context, message: &Message) -> Item {
    let in_block = cx.objects.extent(message).map(|extent| cx.env.host.read_arena(extent).into());
    let bytes = in_block.unwrap_or_else(|| message.inline().into());
    Item { bytes, encoding: message.encoding.0, since: message.since.0 }
}

impl Queue {
    /// Whether it has nothing but ready messages, and no rule or party that needs the broker.
    pub fn suits_ring(&self) -> bool {
        let Self { rules, messages, .. } = self;
        (matches!(self.role, Role::Queue) && self.phase == Phase::Open)
            && (rules.order == Order::Fifo && !rules.durable && rules.ttl.is_none())
            && (messages.segments.marks() == 0
                && messages.claimed == 0
                && messages.delayed.is_empty())
            && (self.producers.active == 0 && self.joins.is_empty() && self.puts.turn.is_none())
            && self.gets.lanes.iter().all(|lane| !lane.terms.claim)
    }
}

impl Queues {
    /// Opens a ring for a queue whose traffic has earned one, as soon as that can be done.
    #[inline]
    pub(in crate::queues) fn consider_ring(&mut self, cx: &mut Context, id: QueueId) {
        let Queue { direct, messages, .. } = &self.table[id];
        if direct.ring.is_none() && direct.traffic.earns_ring(messages.load.items) {
            self.consider_whole(cx, id);
        }
        let direct = &self.table[id].direct;
        if direct.ring.is_none() && direct.traffic.earns_front() {
            self.consider_front(cx, id);
        }
    }

    fn consider_whole(&mut self, cx: &mut Context, id: QueueId) {
        if !self.table[id].offers_can_return() {
            return;
        }
        let width = width_for(self.table[id].direct.traffic.longest);
        let place = self.room_for_ring(cx, id, width).zip(self.rings.vacant_place());
        let Some((room, place)) = place else { return self.table[id].direct.traffic.interrupt() };
        self.take_back_credit_on(cx, id);
        // Puts that are on their way will make it dirty again.
        if !(self.table[id].puts.credit.is_empty() && self.take_back_offers(cx, id)) {
            return;
        }
        let (queue, mut items) = (&mut self.table[id], Vec::new());
        while let Some(message) = queue.messages.pop() {
            items.push(item_of(cx, &message));
            cx.objects.discard(message);
            // It is counted anew with all that the ring has carried.
            queue.totals.put -= 1;
        }
        let key = self.rings.next_key(place, room, width);
        self.open_ring(cx, id, key, &items, false);
        for put in std::mem::take(&mut self.table[id].puts.waiting) {
            cx.env.unpark(put.caller);
            self.redirect(cx, id, put.caller);
            drop_all(cx.objects, &put.messages);
        }
    }

    /// How large a ring the queue can have now, if any.
    fn room_for_ring(&self, cx: &Context, id: QueueId, width: u64) -> Option<u64> {
        let queue @ Queue { rules, puts, messages, .. } = &self.table[id];
        // Several queues share what may be handed out ahead, and this one's credit comes back.
        let credit: u64 = puts.credit.values().map(|credit| credit.left * credit.cost).sum();
        let affordable = (cx.objects.room_ahead(None) + credit) / 4 / slot_cost(width);
        let limits =
            [rules.max_items, rules.max_bytes.map(|max| max / width), Some(DIRECT_SLOTS as u64)];
        let room = limits.into_iter().flatten().fold(affordable, u64::min);
        let fits = match rules.max_items {
            Some(max) if max == room => messages.load.items <= room,
            _ => room >= LEAST_ROOM && messages.load.items <= room / 4,
        };
        let suits = fits
            && self.waiters_suit_ring(cx, id)
            && puts.waiting.iter().all(|put| put.or_direct && may_use_rings(cx, put.caller.client))
            && queue.unclaimed().all(|message| message.is_plain() && message.size() <= width);
        suits.then_some(room)
    }

    pub(super) fn waiters_suit_ring(&self, cx: &Context, id: QueueId) -> bool {
        let queue = &self.table[id];
        (queue.suits_ring() && cx.objects.waitlist().is_empty())
            && queue.gets.waiting.len() + queue.puts.waiting.len() <= MAX_WAITERS
            && queue.gets.waiting.iter().all(|get| self.get_suits_ring(cx, id, get))
    }

    /// Fills a ring, and sends the waiting consumers there.
    pub(super) fn open_ring(
        &mut self,
        cx: &mut Context,
        id: QueueId,
        key: RingKey,
        items: &[Item],
        is_front: bool,
    ) {
        cx.env.host.open_direct_ring(key, items);
        let Queue { rules, direct, gets, .. } = &mut self.table[id];
        direct.ring = Some(key);
        let holds_all =
            rules.when_full == WhenFull::Block && rules.max_items == Some(key.room.into());
        let (members, opened) = (Vec::new(), cx.env.now());
        let ring = OpenRing { queue: id, key, holds_all, is_front, members, opened, taken: None };
        cx.objects.set_aside(None, ring.cost());
        self.rings.insert(ring);
        for get in std::mem::take(&mut gets.waiting).iter() {
            cx.env.unpark(get.caller);
            self.redirect(cx, id, get.caller);
        }
    }
}
