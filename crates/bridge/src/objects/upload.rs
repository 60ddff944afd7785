//! The grace period, for which a sweep leaves a new object alone, and uploads that stay within it.

use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use async_nats::jetstream::stream;

pub(super) const SHORTEST_GRACE: Duration = Duration::from_secs(2);
const LONGEST_GRACE: Duration = Duration::from_secs(30);

/// The grace period follows from the stream, so that all bridges agree on it.
pub(super) fn grace(stream: &stream::Config) -> Duration {
    stream.duplicate_window.clamp(SHORTEST_GRACE, LONGEST_GRACE)
}

/// The steps from an object's first chunk to the confirmation of its message.
pub struct Upload {
    /// By the wall clock, which also runs while the machine is suspended.
    last_step: SystemTime,
    longest_pause: Duration,
}

impl Upload {
    pub(super) fn begin(grace: Duration) -> Self {
        Self { last_step: SystemTime::now(), longest_pause: grace * 3 / 4 }
    }

    /// Notes a confirmation. Fails if a sweep could have come since the one before.
    pub fn advance(&mut self) -> Result<()> {
        let pause = self.last_step.elapsed().unwrap_or(Duration::MAX);
        ensure!(
            pause < self.longest_pause,
            "storing a payload has stalled, so it may have been collected"
        );
        self.last_step = SystemTime::now();
        Ok(())
    }
}
