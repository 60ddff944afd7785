//! A chute with the bells by which its two sides wake each other.

use std::time::Duration;

use super::bell::{Bell, Waking};
use super::chute::{Chute, Hitch, Item, Key, Remains, Survey};
use super::patience::{Patience, Temper};

/// One of the places in the [annex](super::annex).
#[repr(C)]
pub struct Place {
    /// Consumers sleep on this.
    filled: Bell,
    /// Producers sleep on this until there is room for a [`batch`].
    batch_freed: Bell,
    /// Or on this, until there is any.
    slot_freed: Bell,
    chute: Chute,
}

/// How long a producer holds out for a [`batch`] of room.
const BATCH_WAIT: Duration = Duration::from_millis(1);

/// How much room is worth waking a producer for. Its consumers have three times as much to go on with.
#[inline]
fn batch(key: Key) -> u32 {
    if key.room < 64 { 1 } else { key.room / 4 }
}

/// Who waits at a chute.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// For room.
    Producer,
    /// For a message.
    Consumer,
}

impl Place {
    /// The chute without its bells.
    pub fn chute(&self) -> &Chute {
        &self.chute
    }

    /// Puts a message, and wakes a consumer for it. See [`Chute::fill`].
    #[inline(always)]
    pub fn put(&self, key: Key, seat: u32, item: &Item<&[u8]>) -> Result<(), Hitch> {
        self.chute.fill(key, self.chute.reserve(key, seat)?, item)?;
        self.filled.ring();
        self.slot_freed.ring_if(|| !self.chute.lacks_room(key, 1));
        Ok(())
    }

    /// Takes a message, and wakes a producer for its room.
    #[inline(always)]
    pub fn take(&self, key: Key) -> Result<Item, Hitch> {
        let (count, item) = self.chute.take(key)?;
        self.slot_freed.ring();
        self.filled.ring_if(|| !self.chute.is_empty(key));
        if count % batch(key) == 0 {
            self.batch_freed.ring();
        }
        Ok(item)
    }

    /// Waits until `side` may no longer be blocked: actively while that pays, then for up to `limit`.
    pub fn wait(&self, key: Key, side: Side, patience: &mut Patience, limit: Duration) -> Waking {
        let mut comes_soon = |bell: &Bell, is_ready: &dyn Fn() -> bool| {
            (bell.is_rung_from_afar() && patience.stare(is_ready))
                || patience.spin(Temper::AT_A_CHUTE, is_ready)
        };
        let (is_empty, is_full) = (|| self.chute.is_empty(key), || self.chute.lacks_room(key, 1));
        match side {
            Side::Consumer if comes_soon(&self.filled, &|| !is_empty()) => Waking::Rung,
            Side::Consumer => self.filled.sleep(limit, is_empty),
            Side::Producer => {
                if comes_soon(&self.slot_freed, &|| !self.chute.lacks_room(key, batch(key))) {
                    return Waking::Rung;
                }
                if batch(key) > 1 && limit > 2 * BATCH_WAIT {
                    match self.batch_freed.sleep(BATCH_WAIT, is_full) {
                        Waking::TimedOut => {}
                        waking => return waking,
                    }
                }
                self.slot_freed.sleep(limit, is_full)
            }
        }
    }

    fn bells(&self) -> [&Bell; 3] {
        [&self.filled, &self.batch_freed, &self.slot_freed]
    }

    /// See [`Chute::open`].
    pub fn open(&self, key: Key, items: &[Item]) {
        self.bells().into_iter().for_each(Bell::reset);
        self.chute.open(key, items);
    }

    /// See [`Chute::survey`].
    pub fn survey(&self, key: Key) -> Survey {
        let [consumers, for_batch, for_any] = self.bells().map(Bell::sleepers);
        Survey { consumers, producers: for_batch.saturating_add(for_any), ..self.chute.survey(key) }
    }

    /// Closes the chute, and wakes all who wait there.
    pub fn close(&self, key: Key) -> Remains {
        let remains = self.chute.close(key);
        self.bells().into_iter().for_each(Bell::ring_for_all);
        remains
    }
}
