//! How messages move: in through puts and credit, out through gets, lanes and claims, or past the
//! broker through direct rings.

mod claims;
mod credit;
mod cycles;
mod direct_rings;
mod ending;
mod get;
mod lanes;
mod open;
mod put;
mod receipts;
mod topics;
mod turns;

use brokerd_protocol::Fate;

pub(super) use self::claims::{Claim, Outcome, shorten};
pub(super) use self::direct_rings::DirectRings;
pub(super) use self::get::FRAME_OVERHEAD;
pub use self::open::max_queues;
use super::message::Message;
use super::table::{ClientId, QueueId};
use super::time::Timer;
use super::{Broker, Host, Time};
use crate::holds::Held;

impl<H: Host> Broker<H> {
    /// Has the next flush [`advance`](Self::advance) a queue.
    #[inline]
    pub(super) fn stir(&mut self, id: QueueId) {
        if !std::mem::replace(&mut self.state.queues[id].is_stirred, true) {
            self.state.stirred.push_back(id);
        }
    }

    /// Does all that a queue can do now. A step that may enable an earlier one stirs it again.
    pub(super) fn advance(&mut self, id: QueueId) {
        if self.state.queues.get(id).is_none() {
            return;
        }
        self.settle_lanes(id, self.awaits_takes(id));
        self.pass_time(id);
        // Only now, since a message that has just expired may have been its last holder.
        if self.state.queues[id].holds == 0 {
            return self.destroy(id);
        }
        self.state.queues[id].is_stirred = false;

        self.admit(id);
        self.pass_marks(id);
        self.consider_direct_ring(id);
        self.serve_getters(id);
        self.feed_lane_ahead(id, 0);
        self.top_up_credits(id);
        self.serve_joiners(id);
        self.watch_front(id);

        let queue = &self.state.queues[id];
        let next_delay = queue.delayed.first_key_value().map(|(&(due, _), _)| due);
        if let Some(due) = next_delay.into_iter().chain(queue.backlog.next_expiry()).min() {
            self.wake_queue_by(id, due);
        }
        if let Some(topic) = self.state.queues[id].topic().filter(|&topic| self.awaits_room(topic))
        {
            self.stir(topic);
        }
    }

    /// Whether anyone waits for a consumer to take what is on offer.
    fn awaits_takes(&self, id: QueueId) -> bool {
        let queue = &self.state.queues[id];
        !queue.putters.is_empty()
            || !queue.joiners.is_empty()
            || !self.state.memory.line.is_empty()
            || queue.topic().is_some_and(|topic| !self.state.queues[topic].putters.is_empty())
            // The consumer must hear of a mark or the end as soon as it has taken the last message.
            || (queue.is_sealed() && queue.segments.first().ready == 0)
    }

    fn awaits_room(&self, id: QueueId) -> bool {
        let queue = &self.state.queues[id];
        !queue.putters.is_empty() || !queue.low_on_credit.is_empty()
    }

    fn pass_time(&mut self, id: QueueId) {
        let now = self.state.now;
        while let Some((due, mut message)) = self.state.queues[id].pop_delayed(now) {
            let serial = self.state.next_serial();
            (message.serial, message.since) = (serial, due);
            self.store_ready(id, &message);
            self.state.queues[id].push(message, serial, due);
        }
        while let Some(message) = self.state.queues[id].pop_expired(now) {
            self.state.queues[id].totals.expired += 1;
            self.discard(message);
        }
    }

    /// Has a queue advanced at `due`, unless it will be sooner.
    fn wake_queue_by(&mut self, id: QueueId, due: Time) {
        let planned = self.state.queues[id].wake_at;
        if planned.is_none_or(|planned| due < planned) {
            self.cancel_timer(planned, Timer::Queue(id));
            self.state.timers.insert((due, Timer::Queue(id)));
            self.state.queues[id].wake_at = Some(due);
        }
    }

    pub(super) fn wake_queue(&mut self, id: QueueId) {
        self.state.queues[id].wake_at = None;
        self.stir(id);
    }

    /// The end of a message that a queue had accepted.
    #[inline(always)]
    pub(super) fn discard(&mut self, mut message: Message) {
        self.send_receipt(&mut message, Fate::Dropped);
        self.store_end(&message);
        self.state.memory.refund_message(&message);
        message.for_each_hold(|held| self.let_go(held));
        self.spent.keep(message);
    }

    /// Whether no other process can ever take from it.
    pub(super) fn is_private_to(&self, id: QueueId, client: ClientId) -> bool {
        let queue = &self.state.queues[id];
        queue.name.is_none()
            && queue.holds == 1
            && self.state.clients[client].holds.contains_key(&Held::Queue(id))
    }
}
