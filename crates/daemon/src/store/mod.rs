//! What outlives the daemon's process.

#[cfg(test)]
pub mod fuse;
mod journal;
mod log_memory;
mod ring_version;
pub mod snapshot;

pub use self::journal::Journal;
pub use self::ring_version::ring_version;

/// A place where a death leaves the world in a state of its own. The simulation dies at each.
#[inline(always)]
pub fn crash_point() {
    #[cfg(test)]
    fuse::burn();
}
