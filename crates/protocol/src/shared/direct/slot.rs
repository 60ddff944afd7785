//! The slot for one message in a direct ring, and the word that says whose turn it is there.

use super::super::atomic::{AtomicU64, Ordering, load_bytes, store_bytes};
use super::super::cache::{LINE, claim_line};
use super::key::{Item, RingKey, SEATS};
use crate::limits::{MAX_DIRECT_BYTES, MAX_INLINE_BYTES};

/// From the top: 16 bits of the key's number, 32 of a count, 12 of a seat, and the flags.
#[derive(Clone, Copy, PartialEq)]
pub struct Word(pub u64);

pub const FREE: u64 = 0;
pub const WRITING: u64 = 1;
pub const FULL: u64 = 2;
pub const FROZEN: u64 = 4;

impl Word {
    #[inline]
    pub fn new(key: RingKey, count: u64, state: u64) -> Self {
        Self(key.number << 48 | count << 16 | state)
    }

    #[inline]
    pub fn signed(self, seat: u32) -> Self {
        Self(self.0 | u64::from(seat % SEATS as u32) << 4)
    }

    #[inline]
    pub fn fits(self, key: RingKey) -> bool {
        self.0 >> 48 == key.number & 0xffff
    }

    #[inline]
    pub fn count(self) -> u64 {
        self.0 >> 16 & 0xffff_ffff
    }

    pub fn seat(self) -> u32 {
        (self.0 >> 4) as u32 % SEATS as u32
    }

    #[inline]
    pub fn state(self) -> u64 {
        self.0 & (WRITING | FULL)
    }
}

#[repr(C, align(64))]
pub struct Slot {
    pub word: AtomicU64,
    since: AtomicU64,
    /// The payload's length, above its encoding.
    shape: AtomicU64,
    payload: [AtomicU64; MAX_INLINE_BYTES / 8],
}

/// For a payload that is too long for its slot. Apart, so that short ones touch few pages.
#[repr(C, align(64))]
pub struct Overflow([AtomicU64; MAX_DIRECT_BYTES / 8]);

impl Default for Slot {
    fn default() -> Self {
        let (word, since, shape) = Default::default();
        Self { word, since, shape, payload: std::array::from_fn(|_| AtomicU64::default()) }
    }
}

impl Default for Overflow {
    fn default() -> Self {
        Self(std::array::from_fn(|_| AtomicU64::default()))
    }
}

impl Slot {
    #[inline]
    pub fn word(&self) -> Word {
        Word(self.word.load(Ordering::Acquire))
    }

    /// Compare-and-swap. It is sequentially consistent, so that the check for sleepers which
    /// follows cannot be moved before it.
    #[inline]
    pub fn turn(&self, from: Word, to: Word) -> bool {
        self.word.compare_exchange(from.0, to.0, Ordering::SeqCst, Ordering::Relaxed).is_ok()
    }

    #[inline]
    pub fn len(&self, key: RingKey) -> usize {
        (self.shape.load(Ordering::Relaxed) >> 8).min(key.width.into()) as usize
    }

    #[inline]
    pub fn since(&self) -> u64 {
        self.since.load(Ordering::Relaxed)
    }

    #[inline]
    fn room_for<'s>(&'s self, len: usize, overflow: &'s Overflow) -> &'s [AtomicU64] {
        if len <= MAX_INLINE_BYTES { &self.payload } else { &overflow.0 }
    }

    #[inline]
    pub fn write(&self, overflow: &Overflow, item: &Item<&[u8]>) {
        let len = item.bytes.len();
        self.since.store(item.since, Ordering::Relaxed);
        self.shape.store((len as u64) << 8 | u64::from(item.encoding), Ordering::Relaxed);
        store_bytes(self.room_for(len, overflow), 0, item.bytes);
    }

    #[inline]
    pub fn read(&self, overflow: &Overflow, key: RingKey) -> Item {
        let (len, encoding) = (self.len(key), self.shape.load(Ordering::Relaxed) as u8);
        let mut bytes = Vec::with_capacity(len);
        load_bytes(self.room_for(len, overflow), 0, len, &mut bytes);
        Item { bytes: bytes.into(), encoding, since: self.since() }
    }

    /// Starts fetching as much of it as a payload of `len` bytes takes.
    #[inline]
    pub fn fetch(&self, len: usize) {
        let end =
            std::mem::offset_of!(Self, payload) + if len <= MAX_INLINE_BYTES { len } else { 0 };
        let start = std::ptr::from_ref(self).cast::<u8>();
        (0..end).step_by(LINE).for_each(|at| claim_line(start.wrapping_add(at)));
    }
}
