//! Chutes: leaving a busy queue to its clients, and taking it back.
//!
//! While a queue has a [chute](brokerd_protocol::shared::chute), all of its messages are there, and
//! the broker hears nothing of their coming and going. It answers a plain put or get with a pass for
//! the chute. For anything else but a report, it first closes the chute, and has a queue like any other.

use std::time::Duration;

use brokerd_protocol::limits::{CHUTE_SLOTS, MAX_CHUTE_BYTES, MAX_CHUTES, MAX_INLINE_BYTES};
use brokerd_protocol::shared::chute::{Item, Key, SEATS, Survey};
use brokerd_protocol::{Event, Order, Pass, Payload, Post, WhenFull};
use serde::{Deserialize, Serialize};

use crate::broker::client::Caller;
use crate::broker::holds::Held;
use crate::broker::message::{Body, MESSAGE_COST, Message};
use crate::broker::queue::{Getter, Lane, Phase, Queue, Role};
use crate::broker::table::{ClientId, QueueId};
use crate::broker::{Access, Broker, Extent, Host, Time};

/// A chute that is smaller than this, and than its queue's bound, would overflow at once.
const LEAST_ROOM: u64 = 4;

/// A chute has repaid its opening and closing if it has passed many messages, or a few and has lasted.
const MANY: u64 = 4096;
const FEW: u64 = 16;
const LASTING: Duration = Duration::from_millis(100);

/// Whoever sleeps at a chute wakes now and then by itself, so a crowd is better off with the broker.
const MAX_WAITERS: usize = 64;

/// What is set aside for each slot, so that its message always fits the budget when it comes back.
fn slot_cost(width: u64) -> u64 {
    MESSAGE_COST + width
}

#[derive(Default, Serialize, Deserialize)]
pub struct Chutes {
    places: Vec<Use>,
    openings: u64,
}

/// What one of the places for chutes is doing.
#[derive(Serialize, Deserialize)]
enum Use {
    Open(Opening),
    /// It cannot be used again while these producers may still write to it.
    Closed {
        number: u64,
        writers: Vec<ClientId>,
    },
    /// It has given its pages back.
    Clear,
}

#[derive(Serialize, Deserialize)]
pub struct Opening {
    pub queue: QueueId,
    pub key: Key,
    holds_all: bool,
    /// By seat.
    members: Vec<ClientId>,
    opened: Time,
    /// How many messages had been taken at the last tidy.
    taken: Option<u64>,
}

impl Opening {
    pub fn cost(&self) -> u64 {
        u64::from(self.key.room) * slot_cost(self.key.width.into())
    }
}

impl Chutes {
    pub fn open(&self) -> impl Iterator<Item = &Opening> {
        self.places.iter().filter_map(|place| match place {
            Use::Open(chute) => Some(chute),
            _ => None,
        })
    }

    fn queues(&self, chosen: impl Fn(&Opening) -> bool) -> Vec<QueueId> {
        self.open().filter(|chute| chosen(chute)).map(|chute| chute.queue).collect()
    }

    /// One that still has its pages, if there is such a one.
    fn vacant_place(&mut self) -> Option<usize> {
        let is_warm = |it: &Use| matches!(it, Use::Closed { writers, .. } if writers.is_empty());
        let is_clear = |it: &Use| matches!(it, Use::Clear);
        if self.places.len() < MAX_CHUTES && !self.places.iter().any(is_clear) {
            self.places.push(Use::Clear);
        }
        self.places.iter().position(is_warm).or_else(|| self.places.iter().position(is_clear))
    }

    /// Whether a client may still be writing to a chute that has been closed.
    pub fn awaits(&self, client: ClientId) -> bool {
        let awaits =
            |it: &Use| matches!(it, Use::Closed { writers, .. } if writers.contains(&client));
        self.places.iter().any(awaits)
    }

    /// A client writes no more to the closed chutes whose numbers `chosen` picks.
    pub fn release(&mut self, client: ClientId, chosen: impl Fn(u64) -> bool) {
        for place in &mut self.places {
            if let Use::Closed { number, writers } = place
                && chosen(*number)
            {
                writers.retain(|&writer| writer != client);
            }
        }
    }
}

impl Queue {
    /// Whether it has nothing but ready messages, and no rule or party that needs the broker.
    pub fn suits_chute(&self) -> bool {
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
            && self.lanes.iter().all(|lane| !lane.terms.claim)
    }

    /// Whether no consumer has a later message than one that is still on offer.
    fn offers_can_return(&self) -> bool {
        self.lanes.iter().filter_map(Lane::first_serial).all(|serial| serial > self.newest_taken)
    }
}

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

    /// Opens a chute for a queue that has shown the habit for one, as soon as that can be done.
    #[inline]
    pub(super) fn consider_chute(&mut self, id: QueueId) {
        let queue = &self.state.queues[id];
        if !queue.habit.is_formed(queue.load.items) || !queue.offers_can_return() {
            return;
        }
        let is_narrow = queue.habit.longest <= MAX_INLINE_BYTES as u64;
        let width = if is_narrow { MAX_INLINE_BYTES } else { MAX_CHUTE_BYTES } as u64;
        let place = self.room_for_chute(id, width).zip(self.state.chutes.vacant_place());
        let Some((room, place)) = place else { return self.state.queues[id].habit.interrupt() };
        self.take_back_credits(id);
        // Puts that are on their way will stir it again.
        if self.state.queues[id].credits.is_empty() && self.take_back_offers(id) {
            self.state.chutes.openings += 1;
            let (place, room, width) = (place as u32, room as u32, width as u32);
            self.open_chute(id, Key { place, number: self.state.chutes.openings, room, width });
        }
    }

    /// Closes all lanes, the newest offers first. False if it had to stop to keep the order.
    fn take_back_offers(&mut self, id: QueueId) -> bool {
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

    /// How large a chute the queue can have now, if any.
    fn room_for_chute(&self, id: QueueId, width: u64) -> Option<u64> {
        let queue = &self.state.queues[id];
        // Several queues share what may be handed out ahead, and this one's credit comes back.
        let credit: u64 = queue.credits.values().map(|credit| credit.left * credit.cost).sum();
        let affordable = (self.state.memory.room_ahead() + credit) / 4 / slot_cost(width);
        let by_bytes = queue.rules.max_bytes.map(|max| max / width);
        let limits = [queue.rules.max_items, by_bytes, Some(CHUTE_SLOTS as u64)];
        let room = limits.into_iter().flatten().fold(affordable, u64::min);
        let fits = match queue.rules.max_items {
            Some(max) if max == room => queue.load.items <= room,
            _ => room >= LEAST_ROOM && queue.load.items <= room / 4,
        };
        let suits = fits
            && queue.suits_chute()
            && self.state.memory.line.is_empty()
            && queue.getters.len() + queue.putters.len() <= MAX_WAITERS
            && queue.getters.iter().all(|getter| self.getter_suits_chute(id, getter))
            && queue
                .putters
                .iter()
                .all(|putter| putter.or_chute && self.may_use_chutes(putter.caller.client))
            && queue.messages().all(|message| message.is_plain() && message.size() <= width);
        suits.then_some(room)
    }

    fn open_chute(&mut self, id: QueueId, key: Key) {
        let messages: Vec<Message> = std::iter::from_fn(|| self.state.queues[id].pop()).collect();
        let items: Vec<Item> =
            messages.iter().map(|message| self.copy_for_chute(message)).collect();
        self.host.open_chute(key, &items);
        let queue = &mut self.state.queues[id];
        // They are counted anew with all that the chute has carried.
        queue.totals.put -= messages.len() as u64;
        queue.chute = Some(key);
        queue.habit.interrupt();

        let holds_all = queue.rules.when_full == WhenFull::Block
            && queue.rules.max_items == Some(key.room.into());
        let (members, opened) = (Vec::new(), self.state.now);
        let chute = Opening { queue: id, key, holds_all, members, opened, taken: None };
        self.state.memory.set_aside(chute.cost());
        self.state.chutes.places[key.place as usize] = Use::Open(chute);

        let getters = std::mem::take(&mut queue.getters);
        let putters = std::mem::take(&mut queue.putters);
        messages.into_iter().for_each(|message| self.discard(message));
        for caller in getters.iter().map(|it| it.caller).chain(putters.iter().map(|it| it.caller)) {
            self.unpark(caller);
            self.send_to_chute(id, caller);
        }
        putters.into_iter().for_each(|putter| self.drop_letters(putter.letters));
        self.plan_tidy();
    }

    fn copy_for_chute(&mut self, message: &Message) -> Item {
        let bytes = match message.body {
            Body::Inline(ref bytes) => bytes.clone(),
            Body::Object { id, len } => {
                self.host.read_arena(Extent { start: self.block(id).offset, len }).into()
            }
        };
        Item { bytes, encoding: message.encoding.0, since: message.since.0 }
    }

    /// Answers a plain put with a pass, if it fits the queue's chute. It takes over a loan all the same.
    pub(super) fn send_put_to_chute(
        &mut self,
        id: QueueId,
        caller: Caller,
        post: &Post<'_>,
    ) -> bool {
        let fits = self.state.queues[id].chute.is_some_and(|key| post.size() <= key.width.into());
        if !fits || !self.send_to_chute(id, caller) {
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
        let (holds_all, cursor, seat) = (chute.holds_all, queue.segments.passed(), seat as u32);
        let queue = Held::Queue(id).handle();
        self.reply(
            caller,
            &Event::Chute(Pass { queue, place, number, room, width, seat, holds_all, cursor }),
        );
        true
    }

    /// Brings a queue's messages back to the broker, if they are in a chute.
    #[inline]
    pub(in crate::broker) fn close_chute(&mut self, id: QueueId) {
        if let Some(key) = self.state.queues[id].chute {
            self.collect_chute(id, key);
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
        self.stir(id);
    }

    pub(in crate::broker) fn close_chutes(&mut self) {
        self.state.chutes.queues(|_| true).into_iter().for_each(|id| self.close_chute(id));
    }

    /// The client may have been in the middle of a put, which would hold up all later ones.
    pub(in crate::broker) fn close_chutes_of(&mut self, client: ClientId) {
        let joined = self.state.chutes.queues(|chute| chute.members.contains(&client));
        joined.into_iter().for_each(|id| self.close_chute(id));
    }

    /// A client wants more of a queue than its chute can do, or has found that closed.
    pub(in crate::broker) fn leave_chute(&mut self, client: ClientId, number: u64) {
        let is_it = |chute: &Opening| chute.key.number == number && chute.members.contains(&client);
        self.state.chutes.queues(is_it).into_iter().for_each(|id| self.close_chute(id));
        self.state.chutes.release(client, |other| other == number);
    }

    /// What a report must add to the broker's own counts of a queue, which this may change.
    pub(in crate::broker) fn survey_chute(&mut self, id: QueueId) -> Survey {
        let survey = self.state.queues[id].chute.map(|key| self.host.survey_chute(key));
        survey.filter(|survey| survey.is_exact).unwrap_or_else(|| {
            self.close_chute(id);
            Survey::default()
        })
    }

    /// The payload bytes in all chutes.
    pub(in crate::broker) fn bytes_in_chutes(&mut self) -> u64 {
        self.state.chutes.open().map(|chute| self.host.survey_chute(chute.key).bytes).sum()
    }

    /// Closes the chutes that have hardly been used since the last call, and frees their pages.
    pub(in crate::broker) fn tidy_chutes(&mut self) {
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
