//! Lets a simulated daemon die at a chosen [`crash_point`](super::crash_point) of its thread.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

thread_local! {
    static LEFT: Cell<Option<usize>> = const { Cell::new(None) };
    static HAS_BLOWN: Cell<bool> = const { Cell::new(false) };
}

pub(super) fn burn() {
    let Some(left) = LEFT.get() else { return };
    LEFT.set(left.checked_sub(1));
    if left == 0 {
        HAS_BLOWN.set(true);
        // Unlike a panic, this prints nothing.
        resume_unwind(Box::new(()));
    }
}

/// Does `work`, which may pass as many points as are left of `fuse`, and dies at the next. Then
/// there is no result, even if `work` has caught the death.
pub fn run<T>(fuse: &mut Option<usize>, work: impl FnOnce() -> T) -> Option<T> {
    LEFT.set(*fuse);
    let outcome = catch_unwind(AssertUnwindSafe(work));
    *fuse = LEFT.take();
    (!HAS_BLOWN.take()).then(|| outcome.unwrap_or_else(|panic| resume_unwind(panic)))
}
