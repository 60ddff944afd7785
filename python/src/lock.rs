//! Locking. A panic becomes an exception that Python may catch and go on from, so a poisoned
//! mutex is used like any other.

use std::sync::{Mutex, MutexGuard, PoisonError};

#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
