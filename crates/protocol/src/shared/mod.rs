//! The fast transport: memory that one client shares with the daemon.
//!
//! Two [rings](ring) carry the same frames as the socket, and [words](ticket) decide races for
//! what the daemon hands out ahead of time. Neither side ever waits for the other to let go of
//! anything, so either may stop or die at any instruction.

pub mod patience;
pub mod region;
pub mod ring;
pub mod ticket;

/// The atomics of [`ring`] and [`ticket`]. The loom models compile both against their own.
mod atomic {
    pub use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};
}

use rustix::time::{ClockId, clock_gettime};

/// The layout of the region and the meaning of the frames that only rings carry.
pub const RING_VERSION: u32 = 1;

/// The size of the little-endian [`now`] before each frame on the ring to the daemon.
pub const STAMP_BYTES: usize = 8;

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

crate::wire::number_field!(Ticket);
use ticket::Ticket;
