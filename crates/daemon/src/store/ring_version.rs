//! The version of the rings that this program serves.

use std::hint::black_box;

use brokerd_protocol::shared::RING_VERSION;

/// The version follows a label in the program's file. The test of an upgrade across versions finds
/// it by that, and changes it in a copy.
static LABELLED: [[u8; 4]; 6] =
    [*b"brok", *b"erd ", *b"ring", *b" ver", *b"sion", RING_VERSION.to_le_bytes()];

pub fn ring_version() -> u32 {
    u32::from_le_bytes(black_box(&LABELLED)[5])
}
