//! A queue's messages on offer in [lanes](super::lanes).
//!
//! A queue's sole consumer keeps its lane, and is offered messages *ahead* of its asking.

use brokerd_protocol::limits::{MAX_LIGHT_BYTES, MAX_LOOK_AHEADS, MAX_WINDOW};
use brokerd_protocol::{Delivery, Event, Order, Until, WhenFull};

use super::gets::delivery;
use super::messages::State;
use super::waiting::{Offer, Terms, WaitingGet};
use super::{Lane, Phase, Queue, Queues};
use crate::clients::Source;
use crate::ids::{Caller, ClientId, QueueId};
use crate::objects::{Context, Message};

/// How many messages in a row make a consumer the sole one.
const SOLE_AFTER: u64 = 3;

type QueueLane = Lane<Terms, Offer>;

/// Whether a message may be offered to a consumer that has not asked for it.
fn can_go_ahead(message: &Message) -> bool {
    message.weight() <= MAX_LIGHT_BYTES && message.ttl().is_none() && !message.is_suspect
}

fn first_serial(lane: &QueueLane) -> Option<u64> {
    lane.offers.front().map(|offer| offer.message.serial)
}

impl Queue {
    /// A lane ahead is always the only one.
    fn lane_ahead(&self) -> Option<&QueueLane> {
        self.gets.lanes.first().filter(|lane| lane.is_ahead)
    }

    /// Whether no consumer has taken a later message than one that is still on offer.
    pub(super) fn offers_can_return(&self) -> bool {
        self.gets.lanes.iter().filter_map(first_serial).all(|it| it > self.gets.newest_taken)
    }
}

impl Queues {
    /// Offers messages to a consumer that has asked for them.
    pub(super) fn open_lane(
        &mut self,
        cx: &mut Context,
        id: QueueId,
        get: &WaitingGet,
        messages: Vec<Message>,
    ) {
        let WaitingGet { caller, terms, .. } = *get;
        let Queue { gets, rules, messages: queued, .. } = &mut self.table[id];
        if gets.last_consumer.replace((caller.client, terms)) != Some((caller.client, terms)) {
            gets.streak = 0;
        }
        let ahead = gets.streak >= SOLE_AFTER
            // A later put must never change which message is next.
            && (rules.order == Order::Fifo && rules.when_full != WhenFull::DropOldest)
            && (gets.waiting.is_empty() && gets.lanes.is_empty())
            && queued.next().is_none_or(can_go_ahead)
            && (get.until == Until::Any && terms.deadline.is_none())
            && cx.env.clients[caller.client].lanes_ahead < MAX_LOOK_AHEADS;
        let position = gets.lanes.open(&mut cx.env, Source::Queue(id), caller, terms, ahead);
        self.with_lanes.insert(id);
        let len = messages.len();
        for (number, message) in (1..).zip(messages) {
            offer(cx, &mut self.table[id], position, message, number == len);
        }
        cx.env.reply(caller, &Event::Offered { lane: caller.id, ahead });
        // Advancing decides whether the lane has to be watched.
        self.mark_dirty(id);
    }

    /// Fills the lane ahead to its window, or to `at_least` messages.
    pub(super) fn feed_lane_ahead(&mut self, cx: &mut Context, id: QueueId, at_least: u64) {
        let (queue, mut has_fed) = (&mut self.table[id], false);
        // No more is sent ahead than has been taken, so little is wasted if it must be taken back.
        let window = queue.gets.streak.clamp(SOLE_AFTER, MAX_WINDOW);
        while let Some((lane, next)) = queue.lane_ahead().zip(queue.messages.next()) {
            if !can_go_ahead(next) {
                // That one has to be asked for, as soon as those before it have been taken.
                self.poll_lanes(cx, id, true);
                return self.close_lanes(cx, id, |lane| lane.offers.is_empty());
            }
            if lane.offers.len() as u64 >= window.max(at_least) {
                break;
            }
            let Some(message) = queue.messages.pop() else { break };
            offer(cx, queue, 0, message, queue.gets.unreported + 1 >= window / 2);
            has_fed = true;
        }
        if has_fed && self.awaits_takes(cx.objects, id) {
            self.poll_lanes(cx, id, true);
        }
    }

    /// Answers a get with the consumer's own lane ahead, if that will do. Otherwise closes that.
    pub(super) fn serve_from_lane_ahead(
        &mut self,
        cx: &mut Context,
        id: QueueId,
        get: &WaitingGet,
    ) -> bool {
        let Some(lane) = self.table[id].lane_ahead() else { return false };
        if (lane.caller.client, lane.terms, get.until) == (get.caller.client, get.terms, Until::Any)
        {
            self.poll_lanes(cx, id, false);
            self.feed_lane_ahead(cx, id, get.count.min(MAX_WINDOW));
            let queue = &self.table[id];
            if let Some(lane) = queue.lane_ahead().filter(|lane| !lane.offers.is_empty())
                && (lane.offers.len() as u64 >= get.count || queue.messages.next().is_none())
            {
                cx.env.reply(get.caller, &Event::Offered { lane: lane.caller.id, ahead: true });
                return true;
            }
        }
        self.close_lanes(cx, id, |lane| lane.is_ahead);
        false
    }

    /// Counts what consumers have taken. With `watch`, they will report their next take.
    pub(super) fn poll_lanes(&mut self, cx: &mut Context, id: QueueId, watch: bool) {
        for position in (0..self.table[id].gets.lanes.len()).rev() {
            let lanes = &mut self.table[id].gets.lanes;
            let (is_ahead, len) = (lanes[position].is_ahead, lanes[position].offers.len() as u64);
            let taken = lanes.poll(&mut cx.env, position, watch && is_ahead);
            self.count_taken(cx, id, position, taken);
            if taken == len && !is_ahead {
                self.remove_lane(cx, id, position);
            }
        }
    }

    /// Catches up with the offers that a client has taken without saying so.
    pub fn poll_lanes_of(&mut self, cx: &mut Context, client: ClientId) {
        let mut last = 0;
        while let Some((lane, source)) = cx.env.clients.next_lane(client, last) {
            last = lane;
            if let Source::Queue(id) = source {
                self.poll_lanes(cx, id, false);
            }
        }
    }

    pub fn poll_all_lanes(&mut self, cx: &mut Context) {
        self.with_lanes.clone().into_iter().for_each(|id| self.poll_lanes(cx, id, false));
    }

    fn count_taken(&mut self, cx: &mut Context, id: QueueId, position: usize, len: u64) {
        let gets = &mut self.table[id].gets;
        gets.streak += len;
        let (client, terms) = (gets.lanes[position].caller.client, gets.lanes[position].terms);
        for _ in 0..len {
            let queue = &mut self.table[id];
            let offer = queue.gets.lanes.pop(position);
            queue.messages.leave(State::Offered, &offer.message);
            self.hand_over(cx, id, client, terms, offer);
        }
    }

    /// Takes back what is left in the lanes that `chosen` picks.
    pub(super) fn close_lanes(
        &mut self,
        cx: &mut Context,
        id: QueueId,
        chosen: impl Fn(&QueueLane) -> bool,
    ) {
        for position in (0..self.table[id].gets.lanes.len()).rev() {
            if chosen(&self.table[id].gets.lanes[position]) {
                self.close_lane_at(cx, id, position);
            }
        }
    }

    fn close_lane_at(&mut self, cx: &mut Context, id: QueueId, position: usize) {
        let taken = self.table[id].gets.lanes.take_back(&mut cx.env, position);
        self.count_taken(cx, id, position, taken);
        let (lane, queue) = (self.remove_lane(cx, id, position), &mut self.table[id]);
        cx.env.reply(lane.caller, &Event::Closed {});
        for Offer { message, .. } in lane.offers.into_iter().rev() {
            queue.gets.streak = 0;
            queue.messages.leave(State::Offered, &message);
            queue.messages.put_back(message);
        }
        self.mark_dirty(id);
    }

    /// Takes back what is left of the answer to one get.
    pub fn close_lane(&mut self, cx: &mut Context, id: QueueId, caller: Caller) {
        self.close_lanes(cx, id, |lane| lane.caller == caller);
    }

    pub(super) fn close_lanes_of(&mut self, cx: &mut Context, client: ClientId) {
        for (lane, source) in cx.env.clients[client].lanes.clone().into_iter().rev() {
            if let Source::Queue(id) = source {
                self.close_lane(cx, id, Caller { client, id: lane });
            }
        }
    }

    fn remove_lane(&mut self, cx: &mut Context, id: QueueId, position: usize) -> QueueLane {
        let lanes = &mut self.table[id].gets.lanes;
        if lanes.len() == 1 {
            self.with_lanes.remove(&id);
        }
        lanes.close(&mut cx.env, position)
    }

    /// Closes all lanes, the newest offers first. False if it had to stop to keep the order.
    pub(super) fn take_back_offers(&mut self, cx: &mut Context, id: QueueId) -> bool {
        while let queue = &self.table[id]
            && let Some(newest) = queue.gets.lanes.iter().max_by_key(|lane| first_serial(lane))
        {
            if !queue.offers_can_return() {
                return false;
            }
            self.close_lane(cx, id, newest.caller);
        }
        true
    }

    /// While consumers wait, takes back the offers that others leave lying.
    pub(super) fn take_back_stalled_offers(&mut self, cx: &mut Context, id: QueueId) {
        let Queue { gets, phase, .. } = &mut self.table[id];
        if gets.waiting.is_empty() || *phase == Phase::Closed {
            return;
        }
        match gets.lanes.find_stalled(cx.env.now()) {
            Ok(stalled) => {
                gets.waiting.send_to_back(|client| gets.lanes.is_late(client));
                stalled.into_iter().rev().for_each(|caller| self.close_lane(cx, id, caller));
            }
            Err(due) => due.into_iter().for_each(|due| self.wake_by(cx, id, due)),
        }
    }
}

/// With `report`, the consumer is to say when it has taken the message.
#[inline]
fn offer(cx: &mut Context, queue: &mut Queue, position: usize, message: Message, report: bool) {
    let (is_subscription, is_shuffle) =
        (queue.topic().is_some(), queue.rules.order == Order::Shuffle);
    let Lane { caller, terms, .. } = queue.gets.lanes[position];
    let claim = if terms.claim { cx.env.clock.next_serial() } else { 0 };
    // A plain get ends the message. Neither its receipt nor the disk must wait for later ones.
    let report = report || (claim == 0 && (message.receipt().is_some() || message.key().is_some()));
    queue.gets.unreported = if report { 0 } else { queue.gets.unreported + 1 };
    queue.messages.enter(State::Offered, &message);
    let ((ticket, offer), now) =
        (queue.gets.lanes.offer(position, Offer { claim, message }), cx.env.now());
    cx.objects.send(&mut cx.env, caller, &offer.message, |it| {
        let it = delivery(it, offer, is_subscription, is_shuffle, now);
        Event::Message(Delivery { ticket: Some(ticket), report, ..it })
    });
}
