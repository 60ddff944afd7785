//! How long things have taken.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::wire::micros;

/// Counts of durations, in buckets that are each ten times as wide as the one before.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Histogram {
    /// For each of the [bounds](Self::BOUNDS_US), those up to it and above the one before. Then the rest.
    pub counts: [u64; Self::BUCKETS],
    /// Their sum, in microseconds.
    pub sum_us: u64,
}

impl Histogram {
    /// Where the buckets end, in microseconds.
    pub const BOUNDS_US: [u64; 7] =
        [1_000, 10_000, 100_000, 1_000_000, 10_000_000, 100_000_000, 1_000_000_000];

    /// How many counts there are.
    pub const BUCKETS: usize = Self::BOUNDS_US.len() + 1;

    /// Which of the counts a duration belongs to.
    #[inline]
    pub fn bucket_of(micros: u64) -> usize {
        Self::BOUNDS_US.iter().take_while(|&&bound| bound < micros).count()
    }

    /// Counts one more.
    #[inline]
    pub fn add(&mut self, duration: Duration) {
        let micros = micros(duration);
        let count = &mut self.counts[Self::bucket_of(micros)];
        *count = count.saturating_add(1);
        self.sum_us = self.sum_us.saturating_add(micros);
    }

    /// Counts all that `other` has.
    pub fn merge(&mut self, other: &Self) {
        let counts = self.counts.iter_mut().zip(other.counts);
        counts.for_each(|(count, more)| *count = count.saturating_add(more));
        self.sum_us = self.sum_us.saturating_add(other.sum_us);
    }
}

/// The times of one queue's messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Timings {
    /// From becoming ready to being taken.
    pub wait: Histogram,
    /// From being claimed to being acknowledged.
    pub ack: Histogram,
}

impl Timings {
    /// Counts all that `other` has.
    pub fn merge(&mut self, other: &Self) {
        self.wait.merge(&other.wait);
        self.ack.merge(&other.ack);
    }
}
