//! Lanes: how messages reach clients with rings.
//!
//! Every message is first only offered, and becomes the client's when it takes the ticket. So a
//! consumer that gives up, stops or dies before that has cost nothing. A queue's sole consumer
//! keeps its lane, and is offered messages ahead of its asking.

use std::collections::VecDeque;

use brokerd_protocol::limits::{MAX_LOOK_AHEADS, MAX_WINDOW};
use brokerd_protocol::{Event, Order, Until, WhenFull};

use super::get::Handover;
use crate::client::Caller;
use crate::message::Message;
use crate::queue::{Getter, Lane, Phase, Queue, Stage, Streak};
use crate::table::{ClientId, QueueId};
use crate::{Broker, Host};

/// How many messages in a row make a consumer the sole one.
const SOLE_AFTER: u64 = 3;

impl Queue {
    /// A lane ahead is always the only one.
    fn lane_ahead(&self) -> Option<&Lane> {
        self.lanes.first().filter(|lane| lane.ahead)
    }

    /// No more is sent ahead than has been taken, so little is wasted if it must be taken back.
    fn window(&self) -> u64 {
        self.streak.len.clamp(SOLE_AFTER, MAX_WINDOW)
    }

    /// Whether a later put can never change which message is next.
    fn suits_look_ahead(&self) -> bool {
        self.rules.order == Order::Fifo && self.rules.when_full != WhenFull::DropOldest
    }
}

impl<H: Host> Broker<H> {
    /// Offers messages to a consumer that has asked for them.
    pub(super) fn open_lane(&mut self, id: QueueId, getter: &Getter, messages: Vec<Message>) {
        let Getter { caller, terms, .. } = *getter;
        let (queue, client) = (&mut self.state.queues[id], &mut self.state.clients[caller.client]);
        if queue.streak.consumer != Some((caller.client, terms)) {
            queue.streak = Streak { consumer: Some((caller.client, terms)), len: 0 };
        }
        let ahead = queue.streak.len >= SOLE_AFTER
            && queue.suits_look_ahead()
            && queue.getters.is_empty()
            && queue.lanes.is_empty()
            && queue.next().is_none_or(Message::can_go_ahead)
            && getter.until == Until::Any
            && terms.deadline.is_none()
            && client.lanes_ahead < MAX_LOOK_AHEADS;

        let tickets = client.words.open(&mut self.host, caller.client);
        client.lanes.insert(caller.id, id);
        client.lanes_ahead += usize::from(ahead);
        let offers = VecDeque::with_capacity(messages.len());
        queue.lanes.push(Lane {
            caller,
            terms,
            tickets,
            offers,
            ahead,
            unreported: 0,
            opened: self.state.now,
        });
        self.state.with_lanes.insert(id);

        let (position, len) = (queue.lanes.len() - 1, messages.len());
        for (number, message) in (1..).zip(messages) {
            self.offer(id, position, message, number == len);
        }
        self.reply(caller, &Event::Offered { lane: caller.id, ahead });
        // Whether it has to be watched is decided there.
        self.stir(id);
    }

    #[inline(always)]
    fn offer(&mut self, id: QueueId, position: usize, message: Message, report: bool) {
        let claim = if self.state.queues[id].lanes[position].terms.claim {
            self.state.next_serial()
        } else {
            0
        };
        // A plain get ends the message. Neither its receipt nor the disk must wait for later ones.
        let report = report || (claim == 0 && (message.owes_receipt() || message.key().is_some()));
        let lane = &mut self.state.queues[id].lanes[position];
        lane.unreported = if report { 0 } else { lane.unreported + 1 };
        let (caller, ticket) = (lane.caller, Some(lane.tickets.issue(1)));
        self.send_message(id, caller, &message, Handover { claim, ticket, report, shared: false });
        let queue = &mut self.state.queues[id];
        queue.enter(Stage::Offered, &message);
        queue.lanes[position].offers.push_back((claim, message));
    }

    /// Fills the lane ahead to its window, or to `at_least` messages.
    pub(super) fn feed_lane_ahead(&mut self, id: QueueId, at_least: u64) {
        let window = self.state.queues[id].window();
        let mut fed = false;
        while let queue = &mut self.state.queues[id]
            && let Some(lane) = queue.lane_ahead()
            && let Some(next) = queue.next()
        {
            let (len, report) = (lane.offers.len() as u64, lane.unreported + 1 >= window / 2);
            if !next.can_go_ahead() {
                // That one has to be asked for, as soon as those before it have been taken.
                self.settle_lanes(id, true);
                return self.close_lanes(id, |lane| lane.offers.is_empty());
            }
            if len >= window.max(at_least) {
                break;
            }
            let Some(message) = queue.pop() else { break };
            self.offer(id, 0, message, report);
            fed = true;
        }
        if fed && self.awaits_takes(id) {
            self.settle_lanes(id, true);
        }
    }

    /// Answers a get with the consumer's own lane ahead, if that will do. Otherwise closes that lane.
    pub(super) fn serve_from_lane_ahead(&mut self, id: QueueId, getter: &Getter) -> bool {
        let Some(lane) = self.state.queues[id].lane_ahead() else { return false };
        if lane.caller.client == getter.caller.client
            && lane.terms == getter.terms
            && getter.until == Until::Any
        {
            self.settle_lanes(id, false);
            self.feed_lane_ahead(id, getter.count.min(MAX_WINDOW));
            let queue = &self.state.queues[id];
            if let Some(lane) = queue.lane_ahead().filter(|lane| !lane.offers.is_empty())
                && (lane.offers.len() as u64 >= getter.count || queue.next().is_none())
            {
                self.reply(getter.caller, &Event::Offered { lane: lane.caller.id, ahead: true });
                return true;
            }
        }
        self.close_lanes(id, |lane| lane.ahead);
        false
    }

    pub(crate) fn took(&mut self, lane: Caller) {
        if let Some(&id) = self.state.clients[lane.client].lanes.get(&lane.id) {
            // Taking a ticket ends the watch on its word, so the queue must decide about that anew.
            self.stir(id);
        }
    }

    /// Counts what consumers have taken. With `watch`, they will report their next take.
    pub(crate) fn settle_lanes(&mut self, id: QueueId, watch: bool) {
        for position in (0..self.state.queues[id].lanes.len()).rev() {
            let lane = &mut self.state.queues[id].lanes[position];
            if !lane.offers.is_empty() {
                let taken = lane.tickets.settle(&mut self.host, watch && lane.ahead);
                self.count_taken(id, position, taken);
            }
            let lane = &self.state.queues[id].lanes[position];
            if lane.offers.is_empty() && !lane.ahead {
                self.remove_lane(id, position);
            }
        }
    }

    pub(crate) fn settle_lanes_of(&mut self, client: ClientId) {
        let mut requests = 0..=u64::MAX;
        while let Some((&request, &id)) = self.state.clients[client].lanes.range(requests).next() {
            self.settle_lanes(id, false);
            let Some(next) = request.checked_add(1) else { return };
            requests = next..=u64::MAX;
        }
    }

    #[inline]
    fn count_taken(&mut self, id: QueueId, position: usize, len: u64) {
        if len > 0 {
            let queue = &mut self.state.queues[id];
            queue.streak.len += len;
            queue.grace = Queue::FIRST_GRACE;
            queue.late.clear();
        }
        for _ in 0..len {
            let queue = &mut self.state.queues[id];
            let lane = &mut queue.lanes[position];
            let (client, terms) = (lane.caller.client, lane.terms);
            let Some((claim, message)) = lane.offers.pop_front() else { return };
            queue.leave(Stage::Offered, &message);
            self.hand_over(id, client, terms, claim, message);
        }
    }

    /// Takes back what is left in the lanes that `chosen` picks.
    pub(crate) fn close_lanes(&mut self, id: QueueId, chosen: impl Fn(&Lane) -> bool) {
        for position in (0..self.state.queues[id].lanes.len()).rev() {
            let lane = &mut self.state.queues[id].lanes[position];
            if !chosen(lane) {
                continue;
            }
            let taken = lane.tickets.take_back(&mut self.host);
            self.count_taken(id, position, taken);
            let lane = self.remove_lane(id, position);
            self.reply(lane.caller, &Event::Closed {});
            let queue = &mut self.state.queues[id];
            if !lane.offers.is_empty() {
                queue.streak.len = 0;
            }
            for (_, message) in lane.offers.into_iter().rev() {
                queue.leave(Stage::Offered, &message);
                queue.put_back(message);
            }
            self.stir(id);
        }
    }

    pub(crate) fn close_lanes_of(&mut self, client: ClientId) {
        while let Some((_, &id)) = self.state.clients[client].lanes.first_key_value() {
            self.close_lanes(id, |lane| lane.caller.client == client);
        }
    }

    fn remove_lane(&mut self, id: QueueId, position: usize) -> Lane {
        let queue = &mut self.state.queues[id];
        let lane = queue.lanes.remove(position);
        if queue.lanes.is_empty() {
            self.state.with_lanes.remove(&id);
        }
        let client = &mut self.state.clients[lane.caller.client];
        client.words.close(&lane.tickets);
        client.lanes.remove(&lane.caller.id);
        client.lanes_ahead -= usize::from(lane.ahead);
        lane
    }

    /// While consumers wait, takes back offers that others leave lying, as a stopped process does.
    pub(super) fn press_idle_offers(&mut self, id: QueueId) {
        let (queue, now) = (&mut self.state.queues[id], self.state.now);
        let Some(oldest) = queue
            .lanes
            .first()
            .filter(|_| !queue.getters.is_empty() && queue.phase != Phase::Closed)
        else {
            return;
        };
        let grace = queue.grace;
        if now < oldest.opened + grace {
            let due = oldest.opened + grace;
            return self.wake_queue_by(id, due);
        }
        let is_idle = |lane: &Lane| lane.opened + grace <= now;
        queue
            .late
            .extend(queue.lanes.iter().filter(|lane| is_idle(lane)).map(|lane| lane.caller.client));
        // Their other requests would most likely leave an offer lying too.
        queue.getters.send_to_back(&queue.late);
        self.close_lanes(id, is_idle);
    }
}
