//! The clock by which clients stamp their requests.

use rustix::time::{ClockId, clock_gettime};

/// The monotonic clock, in nanoseconds.
#[inline]
pub fn now() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// What to add to [`now`] to undo this process's time namespace, as far as the kernel tells.
pub fn clock_correction() -> i64 {
    let read = || {
        let offsets = std::fs::read_to_string("/proc/self/timens_offsets").ok()?;
        let mut fields = offsets.split_whitespace().skip(1).map(str::parse::<i64>);
        let (seconds, nanoseconds) = (fields.next()?.ok()?, fields.next()?.ok()?);
        seconds.checked_mul(-1_000_000_000)?.checked_sub(nanoseconds)
    };
    read().unwrap_or(0)
}
