//! The end of the arena's file, beyond every block, where the direct rings are. It is divided into
//! *places*, each for one direct ring at a time.
#![allow(unsafe_code)]

use memmap2::MmapRaw;

use super::direct::DirectRing;
use crate::limits::MAX_DIRECT_RINGS;

// A stub names its place in one byte.
const _: () = assert!(MAX_DIRECT_RINGS <= 256);

/// How far apart the places are: whole pages, of every usual size.
pub const PLACE_BYTES: usize = size_of::<DirectRing>().next_multiple_of(64 << 10);

/// How much the arena's file is longer than its blocks need. An arena that has to fit a limit
/// lacks the first places, which its daemon never names.
pub const DIRECT_AREA_BYTES: usize = MAX_DIRECT_RINGS * PLACE_BYTES;

/// How far before the end of the arena's file a place starts.
///
/// # Panics
/// If there is no such place.
#[inline]
pub fn distance_from_end(index: u32) -> usize {
    assert!((index as usize) < MAX_DIRECT_RINGS);
    DIRECT_AREA_BYTES - index as usize * PLACE_BYTES
}

/// The direct ring at a place, in a mapping that ends where the arena's file does.
///
/// # Panics
/// If there is no such place, or the mapping has no room for it.
#[inline]
pub fn place(map: &MmapRaw, index: u32) -> &DirectRing {
    let start = map.len().checked_sub(distance_from_end(index)).expect("the place is mapped");
    let place = map.as_ptr().wrapping_add(start).cast::<DirectRing>();
    assert!(place.is_aligned());
    // SAFETY: the place is aligned and within the mapping, as just checked, and the file is sealed
    // against shrinking. It holds only atomic integers, which others may set to anything.
    unsafe { &*place }
}
