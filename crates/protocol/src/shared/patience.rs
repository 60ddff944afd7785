//! Waiting actively, but only while that pays.
//!
//! Sleeping and being woken costs tens of microseconds, so a waiter first yields the processor a
//! few times. That is waste when nothing comes, and harm when the processors are busy: a yield then
//! gives away a whole time slice, where a sleeper would be woken at once.

use std::thread;

use super::now;

/// How long to yield before sleeping, in nanoseconds: about the cost of a sleep and a wake-up.
const SPIN: u64 = 50_000;

/// How long to wait for a peer on another processor without yielding: about two switches of task.
const STARE: u64 = 4_000;

/// When yields show that the processors are busy, in nanoseconds.
#[derive(Clone, Copy, Debug)]
pub struct Temper {
    /// A yield that takes this long ran somebody's computation, not a peer's turn.
    long_yield: u64,
    /// Another one within this time of a rest's end, or within that rest's length, lengthens the
    /// next.
    soon: u64,
}

impl Temper {
    /// The daemon's turns are long, and sleeping costs two wake-ups for each message.
    pub const AROUND_THE_DAEMON: Self = Self { long_yield: 1_000_000, soon: 0 };
    /// Turns are short there, and sleeping costs no more than at a pipe.
    pub const AT_A_DIRECT_RING: Self = Self { long_yield: 400_000, soon: 100_000_000 };
}

/// How long to keep from yielding after that, at first and at most.
const MIN_REST: u64 = 2_000_000;
const MAX_REST: u64 = 500_000_000;

/// After `n` spins in vain in a row, the next `2^n - 1` waits sleep at once.
const MAX_MISSES: u32 = 6;

/// What one waiter has learned about whether active waiting pays.
#[derive(Clone, Copy, Debug, Default)]
pub struct Patience {
    misses: u32,
    waits_to_skip: u32,
    rest: u64,
    resting_until: u64,
}

impl Patience {
    /// Keeps the processor until `ready`, for a moment or not at all. False means:
    /// [`spin`](Self::spin).
    pub fn stare(&self, mut ready: impl FnMut() -> bool) -> bool {
        let start = now();
        if start < self.resting_until || self.waits_to_skip > 0 {
            return false;
        }
        while !ready() {
            if now() - start > STARE {
                return false;
            }
        }
        true
    }

    /// Yields until `ready`, for a short while or not at all. False means: go to sleep.
    pub fn spin(&mut self, temper: Temper, mut ready: impl FnMut() -> bool) -> bool {
        let start = now();
        if start < self.resting_until {
            return false;
        }
        if self.waits_to_skip > 0 {
            self.waits_to_skip -= 1;
            return false;
        }
        let mut before = start;
        loop {
            thread::yield_now();
            let (after, found) = (now(), ready());
            if after - before > temper.long_yield {
                self.rest_from(temper, before, after);
                return found;
            }
            if found {
                self.misses = 0;
                return true;
            }
            if after - start > SPIN {
                self.waits_to_skip = (1 << self.misses) - 1;
                self.misses = (self.misses + 1).min(MAX_MISSES);
                return false;
            }
            before = after;
        }
    }

    /// Rests longer each time that contention returns soon after the last rest.
    fn rest_from(&mut self, temper: Temper, before: u64, after: u64) {
        let soon = before < self.resting_until + self.rest.max(temper.soon);
        self.rest = if soon { (self.rest * 4).clamp(MIN_REST, MAX_REST) } else { MIN_REST };
        self.resting_until = after + self.rest;
    }
}
