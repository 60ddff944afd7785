//! How one side of a direct ring sleeps until the other has moved, with no daemon between them.

use std::sync::atomic::{AtomicU32, Ordering, fence};
use std::time::Duration;

use rustix::io::Errno;
use rustix::thread::{futex, sched_getcpu};

/// More than there can be sleepers.
const RESET: u32 = 1 << 23;

/// A ring wakes one sleeper, and further rings are skipped until that one is up. It is then for the
/// one who is up to ring, if there is more to do. Whoever dies in between costs the others one
/// sleep.
#[repr(C, align(128))]
pub struct Bell {
    /// How often it has rung. Sleepers wait on this word.
    rings: AtomicU32,
    /// Not 0 if the next ring is to wake someone.
    is_armed: AtomicU32,
    /// How many sleep, below a count of the resets.
    sleepers: AtomicU32,
    /// Where the last ringer ran.
    processor: AtomicU32,
}

/// How a sleep has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Waking {
    /// There may be something to do.
    Rung,
    /// Nobody rang in time.
    TimedOut,
    /// A signal came.
    Interrupted,
}

impl Bell {
    /// Wakes a sleeper. It must follow a sequentially consistent change.
    #[inline]
    pub fn ring(&self) {
        let processor = sched_getcpu() as u32;
        if self.processor.load(Ordering::Relaxed) != processor {
            self.processor.store(processor, Ordering::Relaxed);
        }
        self.ring_if(|| true);
    }

    /// The same, from a waiter's own side, where it may well be needless.
    #[inline]
    pub fn ring_if(&self, is_needed: impl FnOnce() -> bool) {
        if self.is_armed.load(Ordering::SeqCst) != 0
            && is_needed()
            && self.is_armed.swap(0, Ordering::SeqCst) != 0
        {
            self.wake(1);
        }
    }

    /// Wakes every sleeper.
    pub fn ring_for_all(&self) {
        self.wake(i32::MAX as u32);
    }

    #[cold]
    fn wake(&self, count: u32) {
        self.rings.fetch_add(1, Ordering::SeqCst);
        let _ = futex::wake(&self.rings, futex::Flags::empty(), count);
    }

    fn arm(&self) {
        self.is_armed.store(1, Ordering::SeqCst);
        // Pairs with the ringer's change: what we look at next shows that, or it finds us armed.
        fence(Ordering::SeqCst);
    }

    /// Sleeps for at most `limit`, if `is_blocked` still holds once a ring would be heard.
    pub fn sleep(&self, limit: Duration, is_blocked: impl FnOnce() -> bool) -> Waking {
        let rings = self.rings.load(Ordering::SeqCst);
        let resets = self.sleepers.fetch_add(1, Ordering::SeqCst) / RESET;
        self.arm();
        let wait = || {
            futex::wait(&self.rings, futex::Flags::empty(), rings, limit.try_into().ok().as_ref())
        };
        let slept = if is_blocked() { wait() } else { Ok(()) };
        let leave =
            |word: u32| (word / RESET == resets && !word.is_multiple_of(RESET)).then(|| word - 1);
        let left = self.sleepers.fetch_update(Ordering::SeqCst, Ordering::SeqCst, leave);
        if left.is_ok_and(|word| word % RESET > 1) {
            self.arm();
        }
        match slept {
            Err(Errno::TIMEDOUT) => Waking::TimedOut,
            Err(Errno::INTR) => Waking::Interrupted,
            _ => Waking::Rung,
        }
    }

    /// Whether the last ringer ran on another processor than the caller does.
    #[inline]
    pub fn is_rung_from_afar(&self) -> bool {
        self.processor.load(Ordering::Relaxed) != sched_getcpu() as u32
    }

    /// How many sleep.
    pub fn sleepers(&self) -> u32 {
        self.sleepers.load(Ordering::Relaxed) % RESET
    }

    /// Forgets those who have slept so far, some of whom may have died.
    pub fn reset(&self) {
        let word = self.sleepers.load(Ordering::Relaxed);
        self.sleepers.store((word / RESET * RESET).wrapping_add(RESET), Ordering::Relaxed);
    }
}
