//! Rings for priority queues and shuffles, in which any put may change which message is next.
//!
//! Such a ring is only ever fed by the broker, and a put closes it. So that it can still be of use
//! to a queue that has fallen behind, consumers and producers work in shifts: the ring opens while no
//! producer has credit, and puts then wait for a moment.

use std::time::Duration;

use brokerd_protocol::Order;

use crate::ids::QueueId;
use crate::objects::Context;
use crate::queues::{Queue, Queues};
use crate::time::Time;

/// The consumers' shift begins only when so many messages are ready.
pub(super) const LEAST_BACKLOG: u64 = 32;

/// The longest that it keeps a put waiting.
const CONSUMERS_SHIFT: Duration = Duration::from_millis(1);

/// The producers' shift lasts for at least so many gets, which the broker serves one by one.
pub(super) const PRODUCERS_SHIFT: u32 = 16;

impl Queue {
    #[inline]
    pub(super) fn is_ranked(&self) -> bool {
        self.rules.order != Order::Fifo
    }

    /// When the consumers' shift ends, if it is theirs.
    pub(super) fn end_of_consumers_shift(&self, now: Time) -> Option<Time> {
        let ring = self.direct.ring.as_ref().filter(|it| self.is_ranked() && it.len() > 0)?;
        Some(ring.opened + CONSUMERS_SHIFT).filter(|&end| now < end)
    }
}

impl Queues {
    /// Whether a queue's puts must wait for the end of the consumers' shift.
    #[inline]
    pub(in crate::queues) fn defers_puts(&mut self, cx: &mut Context, id: QueueId) -> bool {
        let queue = &self.table[id];
        let end = queue.end_of_consumers_shift(cx.env.now());
        let end = end.filter(|_| !queue.puts.waiting.is_empty());
        end.inspect(|&end| self.wake_by(cx, id, end)).is_some()
    }

    /// Before a message joins a queue's backlog.
    #[inline]
    pub(in crate::queues) fn close_ring_if_ranked(&mut self, cx: &mut Context, id: QueueId) {
        if self.table[id].is_ranked() {
            self.close_ring(cx, id);
        }
    }
}
