//! The broker's idea of time, and every reason for which it wakes.

use std::collections::BTreeSet;
use std::ops::{Add, Sub};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::ids::{CallId, Caller, ClientId, QueueId, SequenceId, ServiceId};

/// Nanoseconds on a monotonic clock. Arithmetic saturates, since clients choose the durations.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Time(pub u64);

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_nanos().try_into().unwrap_or(u64::MAX)))
    }
}

impl Sub for Time {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

/// Timers that are due at the same time fire in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Timer {
    /// A delay, a time to live, a lingering batch or an untaken offer needs a look.
    Queue(QueueId),
    /// The deadline of a client's claim has passed.
    Claim(ClientId, u64),
    /// A call's deadline has passed, or its wait for a handler.
    Call(CallId),
    /// A batch of requests has lingered, or an offer has lain untaken.
    Service(ServiceId),
    /// A sequence has been idle for too long.
    Sequence(SequenceId),
    /// Requests still wait for memory.
    Memory,
    /// A worker may be stalled, a function unserved, or tasks in a cycle.
    Tasks,
    /// A request's timeout has passed. It comes after whatever might still serve the request.
    Request(Caller),
    /// Unused credit, spare blocks and pages may go back.
    Tidy,
}

/// The time, the timers, and a counter that orders what happens at one time.
#[derive(Default, Serialize, Deserialize)]
pub struct Clock {
    now: Time,
    serial: u64,
    timers: BTreeSet<(Time, Timer)>,
}

impl Clock {
    pub fn now(&self) -> Time {
        self.now
    }

    pub fn advance_to(&mut self, now: Time) {
        self.now = self.now.max(now);
    }

    /// The last number that was given to a message, a claim, a producer or a client.
    pub fn serial(&self) -> u64 {
        self.serial
    }

    pub fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    /// Gives out no number up to `serial` from now on.
    pub fn skip_serials(&mut self, serial: u64) {
        self.serial = self.serial.max(serial);
    }

    /// Sets, moves or cancels a timer. Its owner keeps in `planned` when it is due.
    pub fn plan(&mut self, planned: &mut Option<Time>, due: Option<Time>, timer: Timer) {
        if *planned != due {
            if let Some(before) = std::mem::replace(planned, due) {
                self.timers.remove(&(before, timer));
            }
            if let Some(due) = due {
                self.timers.insert((due, timer));
            }
        }
    }

    /// Sets a timer, unless it is to fire sooner anyway.
    pub fn plan_by(&mut self, planned: &mut Option<Time>, due: Time, timer: Timer) {
        if planned.is_none_or(|planned| due < planned) {
            self.plan(planned, Some(due), timer);
        }
    }

    pub fn timers(&self) -> impl Iterator<Item = (Time, Timer)> {
        self.timers.iter().copied()
    }

    pub fn pop_due(&mut self) -> Option<Timer> {
        self.timers.first().filter(|&&(due, _)| due <= self.now)?;
        self.timers.pop_first().map(|(_, timer)| timer)
    }
}
