//! Rings for priority queues and shuffles, in which any put may change which message is next.
//!
//! Such a ring is only ever fed by the broker, and a put closes it. So that it can still be of use
//! to a queue that has fallen behind, consumers and producers work in shifts: the ring opens while no
//! producer has credit, and puts then wait for a moment.

use std::ops::RangeInclusive;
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

/// The producers' shift lasts for so many gets, which the broker serves one by one.
const PRODUCERS_SHIFT: RangeInclusive<u32> = 16..=1024;

/// The length of the producers' next shift. It grows while the consumers make little of theirs.
pub(super) fn next_producers_shift(last: u32, was_worthwhile: bool) -> u32 {
    let wanted = if was_worthwhile { 0 } else { 4 * last };
    wanted.clamp(*PRODUCERS_SHIFT.start(), *PRODUCERS_SHIFT.end())
}

impl Queue {
    #[inline]
    pub(in crate::queues) fn is_ranked(&self) -> bool {
        self.rules.order != Order::Fifo
    }

    /// When the consumers' shift ends, if it is theirs.
    pub(super) fn end_of_consumers_shift(&self, now: Time) -> Option<Time> {
        let ring = self.direct.ring.as_ref().filter(|it| self.is_ranked() && it.len() > 0)?;
        Some(ring.opened + CONSUMERS_SHIFT).filter(|&end| now < end)
    }
}

impl Queues {
    /// Whether a queue's puts must wait for the end of the consumers' shift. A consumer's own put
    /// ends that, since it would keep the consumer from its next get.
    #[inline]
    pub(in crate::queues) fn defers_puts(&mut self, cx: &mut Context, id: QueueId) -> bool {
        let Some(end) = self.table[id].end_of_consumers_shift(cx.env.now()) else { return false };
        self.wake_by(cx, id, end);
        let mut puts = self.table[id].puts.waiting.iter();
        puts.all(|put| !self.users[put.caller.client].rings.contains(&id))
    }

    /// Before a message joins a queue's backlog.
    #[inline]
    pub(in crate::queues) fn close_ring_if_ranked(&mut self, cx: &mut Context, id: QueueId) {
        if self.table[id].is_ranked() {
            self.close_ring(cx, id);
        }
    }
}
