//! How a thread waits at a direct ring: actively while that pays, and then asleep.

use std::time::Duration;

use super::super::atomic::Ordering;
use super::super::notifier::{Notifier, WaitOutcome};
use super::super::spin::{Contention, SpinPolicy};
use super::{DirectRing, Gate};
use crate::DirectAccess;

/// How long a producer waits for the gate, or holds out for a batch of room.
pub const BRIEF_WAIT: Duration = Duration::from_millis(2);

/// What a thread waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    /// A message.
    Message,
    /// Room, in a queue that is full.
    Room,
    /// The end of a [pause](Gate::Paused). It lasts a [`BRIEF_WAIT`] at most.
    Gate,
    /// Room in the ring or on a shelf, while the queue has more. It lasts no longer, and
    /// times out unless consumers are quick enough to take a quarter of the messages in that time.
    Consumers,
}

impl DirectRing {
    /// Waits for up to `limit`, until it is worth trying again.
    pub fn wait(
        &self,
        access: &DirectAccess,
        wait: Wait,
        spin: &mut SpinPolicy,
        limit: Duration,
    ) -> WaitOutcome {
        let key = access.key();
        let mut comes_soon = |notifier: &Notifier, is_ready: &dyn Fn() -> bool| {
            spin.is_busy()
                && ((notifier.is_notified_from_elsewhere() && spin.busy_wait(is_ready))
                    || spin.spin(Contention::AT_A_DIRECT_RING, is_ready))
        };
        if wait == Wait::Message {
            let is_empty = || self.find_head(key).found.is_err_and(|gate| gate != Gate::Closed);
            return if comes_soon(&self.filled, &|| !is_empty()) {
                WaitOutcome::Notified
            } else {
                self.filled.sleep(limit, is_empty)
            };
        }
        let gate = || self.find_tail(key).1;
        if wait == Wait::Gate {
            let is_paused = || gate() == Gate::Paused;
            return if comes_soon(&self.freed, &|| !is_paused()) {
                WaitOutcome::Notified
            } else {
                self.batch_freed.sleep(limit.min(BRIEF_WAIT), is_paused)
            };
        }
        // Being woken for each message costs too much. A quarter of them leaves the consumers
        // enough to work on while a producer wakes.
        let (head, tail) = (self.find_head(key).count, self.find_tail(key).0);
        let len = tail.saturating_sub(head);
        if wait == Wait::Consumers && len == 0 {
            return WaitOutcome::TimedOut;
        }
        let batch = if wait == Wait::Room && len < 64 { 1 } else { (len / 4).max(1) };
        let is_short_of = |len: u32| !self.is_taken(key, head + len - 1) && gate() == Gate::Open;
        let is_full = || len >= access.room && is_short_of(1);
        if (wait == Wait::Room && !is_full()) || comes_soon(&self.freed, &|| !is_short_of(batch)) {
            return WaitOutcome::Notified;
        }
        if wait == Wait::Consumers || (batch > 1 && limit > 2 * BRIEF_WAIT) {
            self.batch.0.store(batch.into(), Ordering::Relaxed);
            match self.batch_freed.sleep(limit.min(BRIEF_WAIT), || is_short_of(batch)) {
                WaitOutcome::TimedOut if wait == Wait::Room => {}
                WaitOutcome::TimedOut if !is_short_of(batch) => return WaitOutcome::Notified,
                outcome => return outcome,
            }
        }
        self.freed.sleep(limit, is_full)
    }
}
