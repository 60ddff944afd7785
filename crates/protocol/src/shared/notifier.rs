//! How one side of a direct ring sleeps until the other has moved, with no daemon between them.

use std::time::Duration;

use rustix::io::Errno;

use super::atomic::{AtomicU32, Ordering, fence, futex_wait, futex_wake, processor};

/// The unit of the count of resets. It is more than there can be sleepers.
const RESET: u32 = 1 << 23;

/// A condition variable in shared memory, which needs no lock.
///
/// A notification wakes one sleeper, and further ones are skipped until that one has woken. It must
/// then notify the next, if there is more to do. If it dies in between, the others sleep until
/// their time limit.
#[derive(Default)]
#[repr(C, align(128))]
pub struct Notifier {
    /// The futex: how many wake-ups there have been.
    wake_ups: AtomicU32,
    /// Not 0 if the next notification is to wake someone.
    is_armed: AtomicU32,
    /// How many sleep, below a count of the resets.
    sleepers: AtomicU32,
    /// The processor of a recent [`notify`](Self::notify).
    processor: AtomicU32,
}

/// How a sleep has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WaitOutcome {
    /// There may be something to do.
    Notified,
    /// No notification came in time.
    TimedOut,
    /// A signal came.
    Interrupted,
}

impl Notifier {
    /// Wakes a sleeper. It must follow a sequentially consistent change, which is the `count`th.
    #[inline(always)]
    pub fn notify(&self, count: u32) {
        // Asking for the processor every time would add a sixth to a put.
        if count.is_multiple_of(8)
            && let processor = processor()
            && self.processor.load(Ordering::Relaxed) != processor
        {
            self.processor.store(processor, Ordering::Relaxed);
        }
        self.notify_if(|| true);
    }

    /// The same, if `is_needed`, which is called only while someone sleeps. By this, one who has
    /// been woken wakes the next on its own side.
    #[inline]
    pub fn notify_if(&self, is_needed: impl FnOnce() -> bool) {
        if self.is_armed.load(Ordering::SeqCst) != 0
            && is_needed()
            && self.is_armed.swap(0, Ordering::SeqCst) != 0
        {
            self.wake(1);
        }
    }

    /// Wakes every sleeper. It must follow a sequentially consistent change.
    pub fn notify_all(&self) {
        if !self.sleepers.load(Ordering::SeqCst).is_multiple_of(RESET) {
            self.wake(i32::MAX as u32);
        }
    }

    #[cold]
    fn wake(&self, count: u32) {
        self.wake_ups.fetch_add(1, Ordering::SeqCst);
        futex_wake(&self.wake_ups, count);
    }

    fn arm(&self) {
        self.is_armed.store(1, Ordering::SeqCst);
        // Pairs with the change before a `notify`: either our next look sees that change, or the
        // `notify` finds us armed.
        fence(Ordering::SeqCst);
    }

    /// Sleeps for at most `limit`, if `is_blocked` still holds once a notification would wake us.
    pub fn sleep(&self, limit: Duration, is_blocked: impl FnOnce() -> bool) -> WaitOutcome {
        let wake_ups = self.wake_ups.load(Ordering::SeqCst);
        let resets = self.sleepers.fetch_add(1, Ordering::SeqCst) / RESET;
        self.arm();
        let slept = if is_blocked() { futex_wait(&self.wake_ups, wake_ups, limit) } else { Ok(()) };
        let leave =
            |word: u32| (word / RESET == resets && !word.is_multiple_of(RESET)).then(|| word - 1);
        let left = self.sleepers.fetch_update(Ordering::SeqCst, Ordering::SeqCst, leave);
        if left.is_ok_and(|word| word % RESET > 1) {
            self.arm();
        }
        match slept {
            Err(Errno::TIMEDOUT) => WaitOutcome::TimedOut,
            Err(Errno::INTR) => WaitOutcome::Interrupted,
            _ => WaitOutcome::Notified,
        }
    }

    /// Whether a recent [`notify`](Self::notify) ran on another processor than the caller does.
    #[inline]
    pub fn is_notified_from_elsewhere(&self) -> bool {
        self.processor.load(Ordering::Relaxed) != processor()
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
