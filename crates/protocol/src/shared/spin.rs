//! Waiting actively, but only while that pays.
//!
//! Sleeping and being woken costs tens of microseconds, so a waiter first yields the processor a
//! few times. That is waste when nothing comes, and harm when the processors are busy: a yield then
//! gives away a whole time slice, where a sleeper would be woken at once.

use std::thread;

use super::clock::now;

/// How long to yield before sleeping, in nanoseconds: about the cost of a sleep and a wake-up.
const SPIN: u64 = 50_000;

/// How long to wait for a peer on another processor without yielding: about two switches of task.
const BUSY_WAIT: u64 = 4_000;

/// How to tell from yields that the processors are busy, in nanoseconds. A waiter then backs off:
/// for a while it sleeps at once.
#[derive(Clone, Copy, Debug)]
pub struct Contention {
    /// A yield that takes this long ran somebody's computation, not a peer's turn.
    long_yield: u64,
    /// A long yield this soon after a backoff, or sooner than that one lasted, lengthens the next.
    soon: u64,
}

impl Contention {
    /// For the daemon and those who wait for it. Its turns are long, and sleeping costs two
    /// wake-ups for each message, so backing off is a last resort.
    pub const AROUND_THE_DAEMON: Self = Self { long_yield: 1_000_000, soon: 0 };
    /// Peers at a direct ring run briefly, and sleeping costs no more than at a pipe.
    pub const AT_A_DIRECT_RING: Self = Self { long_yield: 400_000, soon: 100_000_000 };
}

/// How long a backoff lasts, at first and at most.
const MIN_BACKOFF: u64 = 2_000_000;
const MAX_BACKOFF: u64 = 500_000_000;

/// A waiter whose waits begin further apart than this has little to gain from spinning.
const BUSY_INTERVAL: u64 = 400_000;

/// A consumer that keeps up with a stream lets messages gather before it looks again, since each look
/// takes a cache line from the producer. It does so briefly if it has just waited, and for longer
/// while that brings it a batch.
const GATHER_BRIEFLY: u64 = 2_000;
const GATHER: u64 = 10_000;
const BATCH: u32 = 8;

/// After `n` spins in vain in a row, the next `2^n - 1` waits sleep at once.
const MAX_MISSES: u32 = 6;

/// What one waiter has learned about whether active waiting pays.
#[derive(Clone, Copy, Debug, Default)]
pub struct SpinPolicy {
    misses: u32,
    waits_to_skip: u32,
    backoff: u64,
    backoff_until: u64,
    last_wait: u64,
    gather: u64,
    /// What it has done since its last wait.
    takes: u32,
    has_put: bool,
}

impl SpinPolicy {
    /// Notes that a wait begins, and says whether the last one began only just before. If not, it
    /// is better to sleep at once: one yield to a busy process would cost many times what it saves.
    pub fn is_busy(&mut self) -> bool {
        let start = now();
        let interval = start - std::mem::replace(&mut self.last_wait, start);
        self.gather = match (std::mem::take(&mut self.has_put), std::mem::take(&mut self.takes)) {
            (false, BATCH..) if interval < 10 * GATHER => GATHER,
            (false, _) if interval < GATHER_BRIEFLY => GATHER_BRIEFLY,
            _ => 0,
        };
        interval < BUSY_INTERVAL
    }

    /// The waiter has put a message, so it may soon wait for an answer to that.
    #[inline]
    pub fn note_put(&mut self) {
        self.has_put = true;
    }

    /// The waiter has taken a message.
    #[inline]
    pub fn note_take(&mut self) {
        self.takes = self.takes.saturating_add(1);
    }

    /// Polls `ready` without yielding, for a moment or not at all. After false, try
    /// [`spin`](Self::spin).
    pub fn busy_wait(&self, mut ready: impl FnMut() -> bool) -> bool {
        let start = now();
        if start < self.backoff_until || self.waits_to_skip > 0 {
            return false;
        }
        while now() - start < self.gather {
            std::hint::spin_loop();
        }
        while !ready() {
            if now() - start > self.gather + BUSY_WAIT {
                return false;
            }
        }
        true
    }

    /// Yields until `ready`, for a short while or not at all. False means: go to sleep.
    pub fn spin(&mut self, contention: Contention, mut ready: impl FnMut() -> bool) -> bool {
        let start = now();
        if start < self.backoff_until {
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
            if after - before > contention.long_yield {
                self.back_off(contention, before, after);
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

    /// Backs off longer each time that contention returns soon after the last backoff.
    fn back_off(&mut self, contention: Contention, before: u64, after: u64) {
        let soon = before < self.backoff_until + self.backoff.max(contention.soon);
        self.backoff =
            if soon { (self.backoff * 4).clamp(MIN_BACKOFF, MAX_BACKOFF) } else { MIN_BACKOFF };
        self.backoff_until = after + self.backoff;
    }
}
