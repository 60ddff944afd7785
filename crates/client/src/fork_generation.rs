//! How a connection finds out that it is in a forked child.

use std::sync::atomic::{AtomicU64, Ordering};

static FORKS: AtomicU64 = AtomicU64::new(0);

/// How many forks lie between this process and the first that connected.
#[inline]
pub(crate) fn current() -> u64 {
    FORKS.load(Ordering::Relaxed)
}

/// For a new child.
pub(crate) fn advance() {
    FORKS.fetch_add(1, Ordering::Relaxed);
}
