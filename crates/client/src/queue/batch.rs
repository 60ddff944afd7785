//! How many messages a get takes.

use std::time::Duration;

use brokerd_protocol::Until;
use brokerd_protocol::limits::MAX_BATCH;

/// How many messages to take at once. A number `n` stands for [`Batch::up_to`]`(n)`.
///
/// The messages stay queued until the batch is complete, so a timeout loses none. A batch may be
/// larger than the queue's bound, and has at most 65,536 messages.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Batch {
    pub(super) count: usize,
    pub(super) until: Until,
    pub(super) linger: Duration,
}

impl Batch {
    /// Whatever is there, once there is anything, up to `count`.
    pub fn up_to(count: usize) -> Self {
        Self { count: count.min(MAX_BATCH), until: Until::Any, linger: Duration::ZERO }
    }

    /// Up to `count`, waiting for more until the oldest message has been queued for `delay`.
    pub fn within(count: usize, delay: Duration) -> Self {
        Self { until: Until::Linger, linger: delay, ..Self::up_to(count) }
    }

    /// Exactly `count`. A shorter rest at the end of the queue or of an epoch stays queued, and
    /// gives [`ShortBatch`](crate::ErrorKind::ShortBatch).
    pub fn exactly(count: usize) -> Self {
        Self { count, until: Until::Full, linger: Duration::ZERO }
    }

    /// Exactly `count`, or the shorter rest at the end of the queue or of an epoch.
    pub fn exactly_or_rest(count: usize) -> Self {
        Self { until: Until::FullOrEnd, ..Self::exactly(count) }
    }
}

impl From<usize> for Batch {
    fn from(count: usize) -> Self {
        Self::up_to(count)
    }
}
