//! The cell for one message, and the *shelves* on which cells are arranged.
//!
//! The first cells are the daemon's, and hold encoded deliveries. Producers use the others. On
//! shelf 0 the payload is in the cell. On each further shelf, every cell comes with a block of the
//! arena, twice as large as on the one before. The daemon stocks a shelf as it is needed.

use std::ops::Range;

use super::super::atomic::{AtomicU64, Ordering, load_bytes, store_bytes};
use super::super::cache::{LINE, claim_line};
use super::samples::Statistic;
use super::words::State;
use crate::limits::{DIRECT_SLOTS, MAX_DIRECT_BYTES, MAX_INLINE_BYTES, MAX_LIGHT_BYTES};
use crate::{Block, Encoding, Handle, Headers, Payload};

/// How many shelves a ring has.
pub const SHELVES: usize = (MAX_DIRECT_BYTES / MAX_INLINE_BYTES).ilog2() as usize + 1;

/// The longest encoded delivery that the daemon can add. It makes a cell an odd number of lines
/// long, which spreads the cells over all sets of a cache.
pub const MAX_FRAME_BYTES: usize = MAX_LIGHT_BYTES + MAX_LIGHT_BYTES / 32 * 8 + 128;

const BLOCK_CELLS: usize = DIRECT_SLOTS.div_ceil(4);
/// Enough for a full ring, and for those that are claimed or being written besides.
const INLINE_CELLS: usize = DIRECT_SLOTS + BLOCK_CELLS;
pub const FIRST_BLOCK_CELL: usize = DIRECT_SLOTS + INLINE_CELLS;
pub const CELLS: usize = FIRST_BLOCK_CELL + (SHELVES - 1) * BLOCK_CELLS;

/// How many words of a cell name its block.
const BLOCK_WORDS: usize = 2;

/// The longest payload on a shelf.
#[inline]
pub const fn shelf_capacity(shelf: usize) -> u64 {
    (MAX_INLINE_BYTES as u64) << shelf
}

/// The shelf of blocks for a payload of `len` bytes, if there is one.
#[inline]
pub fn shelf_for(len: usize) -> Option<usize> {
    let doublings = || len.div_ceil(MAX_INLINE_BYTES).next_power_of_two().ilog2() as usize;
    (len <= MAX_DIRECT_BYTES).then(|| doublings().max(1))
}

/// The indices that a shelf's cells can have.
#[inline]
pub const fn shelf_cells(shelf: usize) -> Range<usize> {
    let end = FIRST_BLOCK_CELL + shelf * BLOCK_CELLS;
    end - if shelf == 0 { INLINE_CELLS } else { BLOCK_CELLS }..end
}

/// All that a producer can put in a cell.
#[derive(Clone, Copy, Debug, Default)]
pub struct Item<'a> {
    /// The bytes, or the cell's own block.
    pub payload: Payload<'a>,
    /// Text that travels beside the payload.
    pub headers: Headers<'a>,
    /// How to read the payload.
    pub encoding: Encoding,
    /// When it was put, on the daemon's clock.
    pub since: u64,
}

#[repr(C, align(64))]
pub struct Cell {
    pub state: AtomicU64,
    /// When a producer's message was put, or when one of the daemon's expires.
    since: AtomicU64,
    /// When it was last taken. This is written after the take, and only ever reported.
    pub taken: Statistic,
    /// From the top: 32 bits of the payload's length, 24 of the headers' length, and the encoding.
    shape: AtomicU64,
    /// The payload or the block, and then the headers. Or else an encoded delivery.
    data: [AtomicU64; MAX_FRAME_BYTES / 8],
}

impl Default for Cell {
    fn default() -> Self {
        let (state, since, taken, shape) = Default::default();
        Self { state, since, taken, shape, data: std::array::from_fn(|_| AtomicU64::default()) }
    }
}

impl Cell {
    #[inline]
    pub fn state(&self) -> State {
        State(self.state.load(Ordering::Acquire))
    }

    /// Compare-and-swap. It is sequentially consistent, so that the check for sleepers which
    /// follows cannot be moved before it.
    #[inline]
    pub fn swap(&self, from: State, to: State) -> bool {
        self.state.compare_exchange(from.0, to.0, Ordering::SeqCst, Ordering::Relaxed).is_ok()
    }

    pub fn set_block(&self, block: Block) {
        self.data[0].store(block.handle.0, Ordering::Relaxed);
        self.data[1].store(block.offset, Ordering::Relaxed);
    }

    #[inline]
    pub fn block(&self, len: u64) -> Block {
        let (handle, offset) =
            (self.data[0].load(Ordering::Relaxed), self.data[1].load(Ordering::Relaxed));
        Block { handle: Handle(handle), len, offset }
    }

    /// # Panics
    /// If the item is heavier than [`MAX_LIGHT_BYTES`].
    #[inline(always)]
    pub fn write(&self, item: &Item<'_>) {
        let headers = item.headers.encoded();
        let (len, headers_at) = match item.payload {
            Payload::Bytes(bytes) => {
                store_bytes(&self.data, 0, bytes);
                (bytes.len() as u64, bytes.len())
            }
            Payload::Block(block) => (block.len, 8 * BLOCK_WORDS),
        };
        if !headers.is_empty() {
            store_bytes(&self.data, headers_at, headers);
        }
        let shape = len << 32 | (headers.len() as u64) << 8 | u64::from(item.encoding.0);
        self.shape.store(shape, Ordering::Relaxed);
        self.since.store(item.since, Ordering::Relaxed);
    }

    /// For one of the daemon's cells.
    #[inline]
    pub fn expiry(&self) -> Option<u64> {
        Some(self.since.load(Ordering::Relaxed)).filter(|&expiry| expiry != 0)
    }

    /// The length of the payload, which is at most `most`, and when it was put.
    pub fn len_and_time(&self, most: u64) -> (u64, u64) {
        ((self.shape.load(Ordering::Relaxed) >> 32).min(most), self.since.load(Ordering::Relaxed))
    }

    /// Copies what cell `index` has, with its bytes into `buffer`. The copy is garbled if the cell is
    /// written meanwhile, but always within the bounds of its shelf.
    #[inline(always)]
    pub fn copy(&self, index: usize, buffer: &mut Vec<u8>) -> Contents {
        let shape = self.shape.load(Ordering::Relaxed);
        let (len, headers) = ((shape >> 32) as usize, shape as u32 as usize >> 8);
        let (block, len, data, total) = match index {
            ..DIRECT_SLOTS => {
                (None, len.min(MAX_FRAME_BYTES), &self.data[..], len.min(MAX_FRAME_BYTES))
            }
            DIRECT_SLOTS..FIRST_BLOCK_CELL => {
                let len = len.min(MAX_INLINE_BYTES);
                (None, len, &self.data[..], MAX_LIGHT_BYTES.min(len + headers))
            }
            _ => {
                let capacity = shelf_capacity(1 + (index - FIRST_BLOCK_CELL) / BLOCK_CELLS);
                let block = self.block(capacity.min(len as u64));
                (Some(block), 0, &self.data[BLOCK_WORDS..], headers.min(MAX_LIGHT_BYTES))
            }
        };
        buffer.clear();
        load_bytes(data, 0, total, buffer);
        Contents {
            block,
            len,
            encoding: Encoding(shape as u8),
            since: self.since.load(Ordering::Relaxed),
        }
    }

    /// Starts fetching as much of it as `len` bytes of data take.
    #[inline]
    pub fn fetch(&self, len: usize) {
        let start = std::ptr::from_ref(self).cast::<u8>();
        let end = std::mem::offset_of!(Self, data) + len;
        (0..end).step_by(LINE).for_each(|at| claim_line(start.wrapping_add(at)));
    }
}

/// What a cell had, beside the bytes that were copied out of it.
pub struct Contents {
    block: Option<Block>,
    /// How many of those bytes come before the headers.
    len: usize,
    encoding: Encoding,
    since: u64,
}

impl Contents {
    /// An encoded delivery comes as the payload.
    #[inline(always)]
    pub fn item(self, buffer: &[u8]) -> Item<'_> {
        let (bytes, headers) = buffer.split_at(self.len);
        let payload = self.block.map_or(Payload::Bytes(bytes), Payload::Block);
        Item {
            payload,
            headers: Headers::from_encoded(headers),
            encoding: self.encoding,
            since: self.since,
        }
    }
}
