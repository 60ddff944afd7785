//! The atomics and futexes of the rings, the tickets and the direct ring. The loom models compile
//! those against their own.
//!
//! Bytes in shared memory are copied as atomic words too, since a peer may write to them at any
//! time.

use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::Relaxed;
pub use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};
use std::time::Duration;

use rustix::thread::{futex, sched_getcpu};

const WORD: usize = size_of::<AtomicU64>();

/// Sleeps for up to `limit` if `word` is `expected`.
pub fn futex_wait(word: &AtomicU32, expected: u32, limit: Duration) -> rustix::io::Result<()> {
    futex::wait(word, futex::Flags::empty(), expected, limit.try_into().ok().as_ref())
}

pub fn futex_wake(word: &AtomicU32, sleepers: u32) {
    let _ = futex::wake(word, futex::Flags::empty(), sleepers);
}

/// Pauses for about a microsecond, after a lost race. The winner then gets several steps done on
/// cache lines that it has to itself, where taking turns would move them back and forth each time.
#[cold]
pub fn back_off() {
    let end = super::clock::now() + 1000;
    while super::clock::now() < end {
        std::hint::spin_loop();
    }
}

/// The processor that this thread runs on.
#[inline]
pub fn processor() -> u32 {
    sched_getcpu() as u32
}

/// Copies `bytes` into `words` from the byte `at` on, in no order. The other bytes stay as they
/// are.
#[inline]
pub fn store_bytes(words: &[AtomicU64], at: usize, bytes: &[u8]) {
    let (head, rest) = bytes.split_at(bytes.len().min(at.wrapping_neg() % WORD));
    let (whole, tail) = rest.as_chunks::<WORD>();
    let first_whole = at.div_ceil(WORD);
    store_within_word(words, at, head);
    for (word, bytes) in words[first_whole..][..whole.len()].iter().zip(whole) {
        word.store(u64::from_le_bytes(*bytes), Relaxed);
    }
    store_within_word(words, (first_whole + whole.len()) * WORD, tail);
}

#[inline]
fn store_within_word(words: &[AtomicU64], at: usize, bytes: &[u8]) {
    if !bytes.is_empty() {
        let (word, shift) = (&words[at / WORD], at % WORD * 8);
        let value = bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte));
        let mask = (1 << (bytes.len() * 8)) - 1;
        word.store(word.load(Relaxed) & !(mask << shift) | value << shift, Relaxed);
    }
}

/// Appends `len` bytes from the byte `at` of `words` on. They are garbled if written meanwhile.
#[inline]
#[allow(unsafe_code)]
pub fn load_bytes(words: &[AtomicU64], at: usize, len: usize, out: &mut Vec<u8>) {
    out.reserve(len);
    let room = &mut out.spare_capacity_mut()[..len];
    let (head, rest) = room.split_at_mut(len.min(at.wrapping_neg() % WORD));
    let (whole, tail) = rest.as_chunks_mut::<WORD>();
    let (first_whole, count) = (at.div_ceil(WORD), whole.len());
    load_within_word(words, at, head);
    for (word, bytes) in words[first_whole..][..count].iter().zip(whole) {
        // SAFETY: `bytes` is room for one word. `array::map` would not be inlined.
        unsafe { bytes.as_mut_ptr().cast::<u64>().write_unaligned(word.load(Relaxed).to_le()) }
    }
    load_within_word(words, (first_whole + count) * WORD, tail);
    // SAFETY: the head, the whole words and the tail are `len` bytes, and have all been written.
    unsafe { out.set_len(out.len() + len) }
}

#[inline]
fn load_within_word(words: &[AtomicU64], at: usize, out: &mut [MaybeUninit<u8>]) {
    if !out.is_empty() {
        let value = words[at / WORD].load(Relaxed) >> (at % WORD * 8);
        out.iter_mut().zip(value.to_le_bytes()).for_each(|(out, byte)| _ = out.write(byte));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_at_any_offset_come_back_and_spare_their_neighbours() {
        for (at, len) in (0..=32).flat_map(|at| (0..=32 - at).map(move |len| (at, len))) {
            let words = [u64::MAX; 4].map(AtomicU64::new);
            let bytes: Vec<u8> = (0..len as u8).collect();
            store_bytes(&words, at, &bytes);

            let (mut all, mut part) = (Vec::new(), Vec::new());
            load_bytes(&words, 0, 32, &mut all);
            load_bytes(&words, at, len, &mut part);
            assert_eq!(part, bytes);
            assert_eq!(all, [vec![0xff; at], bytes, vec![0xff; 32 - at - len]].concat());
        }
    }
}
