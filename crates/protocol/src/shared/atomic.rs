//! The atomics of the rings, the tickets and the chute. The loom models compile those against their own.
#![allow(unsafe_code)]

pub use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};

/// Copies `bytes` to the start of `words`, in no order.
#[inline]
pub fn store_bytes(words: &[AtomicU64], bytes: &[u8]) {
    assert!(bytes.len() <= size_of_val(words));
    let start = words.as_ptr().cast::<u8>().cast_mut();
    // SAFETY: they fit, as just checked, and atomics may be written through a shared reference.
    unsafe { start.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
}

/// A copy of the first `len` bytes of `words`, which is garbled if they are written meanwhile.
#[inline]
pub fn load_bytes(words: &[AtomicU64], len: usize) -> Box<[u8]> {
    assert!(len <= size_of_val(words));
    let mut copy = Box::<[u8]>::new_uninit_slice(len);
    // SAFETY: there are so many, as just checked, and they initialize the copy. Any bytes are valid.
    unsafe {
        copy.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(words.as_ptr().cast(), len);
        copy.assume_init()
    }
}
