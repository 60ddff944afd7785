//! The times of messages that the daemon never sees, as their consumers count them.

// Nothing depends on these words, so the loom models leave them out.
pub use std::sync::atomic::AtomicU64 as Statistic;
use std::sync::atomic::Ordering;

use crate::Histogram;

/// One message in so many is timed. A prime does not fall in step with a program's own pattern.
const PERIOD: u32 = 61;

/// A [`Histogram`] in shared memory.
#[derive(Default)]
pub struct Samples {
    counts: [Statistic; Histogram::BUCKETS],
    sum_us: Statistic,
}

impl Samples {
    /// Whether the message with this count is timed.
    #[inline]
    pub fn is_due(count: u32) -> bool {
        count % PERIOD == PERIOD / 2
    }

    #[cold]
    pub fn add(&self, since: u64, now: u64) {
        let (micros, weight) = (now.saturating_sub(since) / 1000, u64::from(PERIOD));
        self.counts[Histogram::bucket_of(micros)].fetch_add(weight, Ordering::Relaxed);
        self.sum_us.fetch_add(micros.saturating_mul(weight), Ordering::Relaxed);
    }

    pub fn reset(&self) {
        self.counts.iter().chain([&self.sum_us]).for_each(|it| it.store(0, Ordering::Relaxed));
    }

    pub fn read(&self) -> Histogram {
        let read = |word: &Statistic| word.load(Ordering::Relaxed);
        Histogram { counts: self.counts.each_ref().map(read), sum_us: read(&self.sum_us) }
    }
}
