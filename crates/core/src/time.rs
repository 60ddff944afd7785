//! The broker's idea of time, and every reason for which it wakes.

use std::ops::{Add, Sub};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::calls::Alarm;
use super::client::Caller;
use super::table::{ClientId, QueueId};
use super::{Broker, Host};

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

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Timer {
    /// A delay, a time to live, a lingering batch or an untaken offer needs a look.
    Queue(QueueId),
    /// A claim's deadline has passed.
    Claim(ClientId, u64),
    /// A call, a sequence or a service needs a look.
    Calls(Alarm),
    /// Requests still wait for memory.
    Line,
    /// A worker may be stalled, a function unserved, or tasks in a cycle.
    Tasks,
    /// A request's timeout has passed. It sorts after whatever might still serve it.
    Request(Caller),
    /// Unused credit, loans and pages may go back.
    Tidy,
}

impl<H: Host> Broker<H> {
    pub(super) fn set_timer(&mut self, after: Duration, timer: Timer) -> Time {
        let due = self.state.now + after;
        self.state.timers.insert((due, timer));
        due
    }

    pub(super) fn cancel_timer(&mut self, due: Option<Time>, timer: Timer) {
        if let Some(due) = due {
            self.state.timers.remove(&(due, timer));
        }
    }

    pub(super) fn pop_due_timer(&mut self) -> Option<Timer> {
        self.next_deadline().filter(|&due| due <= self.state.now)?;
        self.state.timers.pop_first().map(|(_, timer)| timer)
    }
}
