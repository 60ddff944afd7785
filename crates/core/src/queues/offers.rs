//! A queue's messages on offer in a [lane](super::lanes), for a get that no direct ring serves.
//!
//! An offer that is not taken returns to its place. No later message may have gone by then, so a
//! queue has one lane at a time, and its other gets wait until that is decided.

use brokerd_protocol::{Delivery, Event};

use super::gets::delivery;
use super::messages::State;
use super::waiting::{Offer, WaitingGet};
use super::{Phase, Queue, Queues};
use crate::clients::Source;
use crate::ids::{ClientId, QueueId};
use crate::objects::{Context, Message};

impl Queues {
    /// Offers messages to a consumer that has asked for them. It takes all or none, and says so.
    pub(super) fn open_lane(
        &mut self,
        cx: &mut Context,
        id: QueueId,
        get: &WaitingGet,
        messages: Vec<Message>,
    ) {
        let (WaitingGet { caller, terms, .. }, queue, now) =
            (*get, &mut self.table[id], cx.env.now());
        let kind = queue.kind_of_delivery();
        let position = queue.gets.lanes.open(&mut cx.env, Source::Queue(id), caller, terms);
        for message in messages {
            let claim = if terms.claim { cx.env.clock.next_serial() } else { 0 };
            queue.messages.enter(State::Offered, &message);
            cx.objects.pin_block(message.block());
            let (ticket, offer) = queue.gets.lanes.offer(position, Offer { claim, message });
            cx.objects.send(&mut cx.env, caller, &offer.message, |it| {
                let it = delivery(it, &offer.message, claim, kind, now);
                Event::Message(Delivery { ticket: Some(ticket), report: true, ..it })
            });
        }
        cx.env.reply(caller, &Event::Offered {});
        self.with_lanes.insert(id);
    }

    /// Counts what consumers have taken from a queue, in its lane or at its ring.
    #[inline]
    pub(super) fn poll_takes(&mut self, cx: &mut Context, id: QueueId) {
        self.poll_ring(cx, id);
        let lanes = &mut self.table[id].gets.lanes;
        if let Some(len) = lanes.first().map(|lane| lane.offers.len() as u64) {
            let taken = lanes.poll(&mut cx.env, 0);
            self.count_taken(cx, id, taken);
            if taken == len {
                self.with_lanes.remove(&id);
                self.table[id].gets.lanes.close(&mut cx.env, 0);
            }
        }
    }

    /// Catches up with the offers that a client has taken without saying so.
    pub fn poll_takes_of(&mut self, cx: &mut Context, client: ClientId) {
        let mut last = 0;
        while let Some((lane, source)) = cx.env.clients.next_lane(client, last) {
            last = lane;
            if let Source::Queue(id) = source {
                self.poll_takes(cx, id);
            }
        }
        self.poll_rings_of(cx, client);
    }

    pub fn poll_all_takes(&mut self, cx: &mut Context) {
        let ids: Vec<QueueId> =
            self.with_lanes.iter().copied().chain(self.rings.queues()).collect();
        ids.into_iter().for_each(|id| self.poll_takes(cx, id));
    }

    fn count_taken(&mut self, cx: &mut Context, id: QueueId, len: u64) {
        let lane = &self.table[id].gets.lanes[0];
        let (client, terms, at) = (lane.caller.client, lane.terms, lane.opened);
        for _ in 0..len {
            let queue = &mut self.table[id];
            let offer = queue.gets.lanes.pop(0);
            queue.messages.leave(State::Offered, &offer.message);
            cx.objects.unpin_block(cx.env.now(), offer.message.block());
            self.hand_over(cx, id, client, terms, offer, at);
        }
    }

    /// Takes back what is left in a queue's lane, if it has one.
    pub fn close_lane(&mut self, cx: &mut Context, id: QueueId) {
        if !self.with_lanes.remove(&id) {
            return;
        }
        let taken = self.table[id].gets.lanes.take_back(&mut cx.env, 0);
        self.count_taken(cx, id, taken);
        let queue = &mut self.table[id];
        let lane = queue.gets.lanes.close(&mut cx.env, 0);
        cx.env.reply(lane.caller, &Event::Closed {});
        for Offer { message, .. } in lane.offers.into_iter().rev() {
            queue.messages.leave(State::Offered, &message);
            cx.objects.unpin_block(cx.env.now(), message.block());
            queue.messages.put_back(message);
        }
        self.mark_dirty(id);
    }

    pub(super) fn close_lanes_of(&mut self, cx: &mut Context, client: ClientId) {
        for source in cx.env.clients[client].lanes.clone().into_values() {
            if let Source::Queue(id) = source {
                self.close_lane(cx, id);
            }
        }
    }

    /// Takes back all that a queue has on offer, so that its backlog has every ready message.
    pub(super) fn take_back_offers(&mut self, cx: &mut Context, id: QueueId) {
        self.close_ring(cx, id);
        self.close_lane(cx, id);
    }

    /// While consumers wait, takes back an offer that another leaves lying.
    pub(super) fn take_back_stalled_offers(&mut self, cx: &mut Context, id: QueueId) {
        let Queue { gets, phase, .. } = &mut self.table[id];
        if gets.waiting.is_empty() || *phase == Phase::Closed {
            return;
        }
        match gets.lanes.find_stalled(cx.env.now()) {
            Ok(_) => {
                gets.waiting.send_to_back(|client| gets.lanes.is_late(client));
                self.close_lane(cx, id);
            }
            Err(due) => due.into_iter().for_each(|due| self.wake_by(cx, id, due)),
        }
    }
}
