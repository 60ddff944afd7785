//! A direct ring with the notifiers by which its two sides wake each other.

use std::time::Duration;

use super::direct::{DirectRing, Item, Leftovers, RingKey, Survey, TryError};
use super::notifier::{Notifier, WaitOutcome};
use super::spin::{Contention, SpinPolicy};

/// What lies at each place of the [direct area](super::direct_area).
#[repr(C)]
pub struct BlockingRing {
    /// Consumers sleep on this.
    filled: Notifier,
    /// Producers sleep on this until there is room for a [`batch`].
    batch_freed: Notifier,
    /// Or on this, until there is any.
    slot_freed: Notifier,
    direct: DirectRing,
}

/// How long a producer holds out for a [`batch`] of room.
const BATCH_WAIT: Duration = Duration::from_millis(1);

/// How much room is worth outcome a producer for. It is a quarter, which leaves the consumers
/// enough to work on while it wakes.
#[inline]
fn batch(key: RingKey) -> u32 {
    if key.room < 64 { 1 } else { key.room / 4 }
}

/// Who waits at a direct ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// For room.
    Producer,
    /// For a message.
    Consumer,
}

impl BlockingRing {
    /// The direct ring without its notifiers.
    pub fn direct(&self) -> &DirectRing {
        &self.direct
    }

    /// Puts a message, and wakes a consumer for it. See [`DirectRing::fill`].
    #[inline(always)]
    pub fn put(&self, key: RingKey, seat: u32, item: &Item<&[u8]>) -> Result<(), TryError> {
        self.direct.fill(key, self.direct.reserve(key, seat)?, item)?;
        self.filled.notify();
        self.slot_freed.notify_if(|| !self.direct.lacks_room(key, 1));
        Ok(())
    }

    /// Takes a message, and wakes a producer for its room.
    #[inline(always)]
    pub fn take(&self, key: RingKey) -> Result<Item, TryError> {
        let (count, item) = self.direct.take(key)?;
        self.slot_freed.notify();
        self.filled.notify_if(|| !self.direct.is_empty(key));
        if count % batch(key) == 0 {
            self.batch_freed.notify();
        }
        Ok(item)
    }

    /// Waits until `side` may no longer be blocked: actively while that pays, then for up to
    /// `limit`.
    pub fn wait(
        &self,
        key: RingKey,
        side: Side,
        spin_policy: &mut SpinPolicy,
        limit: Duration,
    ) -> WaitOutcome {
        let mut comes_soon = |notifier: &Notifier, is_ready: &dyn Fn() -> bool| {
            (notifier.is_notified_from_elsewhere() && spin_policy.busy_wait(is_ready))
                || spin_policy.spin(Contention::AT_A_DIRECT_RING, is_ready)
        };
        let (is_empty, is_full) = (|| self.direct.is_empty(key), || self.direct.lacks_room(key, 1));
        match side {
            Side::Consumer if comes_soon(&self.filled, &|| !is_empty()) => WaitOutcome::Notified,
            Side::Consumer => self.filled.sleep(limit, is_empty),
            Side::Producer => {
                if comes_soon(&self.slot_freed, &|| !self.direct.lacks_room(key, batch(key))) {
                    return WaitOutcome::Notified;
                }
                if batch(key) > 1 && limit > 2 * BATCH_WAIT {
                    match self.batch_freed.sleep(BATCH_WAIT, is_full) {
                        WaitOutcome::TimedOut => {}
                        outcome => return outcome,
                    }
                }
                self.slot_freed.sleep(limit, is_full)
            }
        }
    }

    fn notifiers(&self) -> [&Notifier; 3] {
        [&self.filled, &self.batch_freed, &self.slot_freed]
    }

    /// See [`DirectRing::open`].
    pub fn open(&self, key: RingKey, items: &[Item]) {
        self.notifiers().into_iter().for_each(Notifier::reset);
        self.direct.open(key, items);
    }

    /// See [`DirectRing::survey`].
    pub fn survey(&self, key: RingKey) -> Survey {
        let [consumers, for_batch, for_any] = self.notifiers().map(Notifier::sleepers);
        Survey {
            consumers,
            producers: for_batch.saturating_add(for_any),
            ..self.direct.survey(key)
        }
    }

    /// Closes the direct ring, and wakes all who wait there.
    pub fn close(&self, key: RingKey) -> Leftovers {
        let leftovers = self.direct.close(key);
        self.notifiers().into_iter().for_each(Notifier::notify_all);
        leftovers
    }
}
