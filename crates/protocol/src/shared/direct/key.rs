//! What names a direct ring, and what goes through one.

use serde::{Deserialize, Serialize};

/// How many clients one direct ring can tell apart. Each has a number there, its seat.
pub const SEATS: usize = 1 << 12;

/// Names one opening of a direct ring. It fits no later one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RingKey {
    /// Which of the arena's direct rings.
    pub place: u32,
    /// Counts the openings, from 1.
    pub number: u64,
    /// How many messages it holds.
    pub room: u32,
    /// How long a payload may be.
    pub width: u32,
}

/// A message in a direct ring.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Item<Bytes = Box<[u8]>> {
    /// The payload.
    pub bytes: Bytes,
    /// How to read it.
    pub encoding: u8,
    /// When it was put, on the daemon's clock.
    pub since: u64,
}

impl Item {
    /// The same, as it is put.
    pub fn borrowed(&self) -> Item<&[u8]> {
        Item { bytes: &self.bytes, encoding: self.encoding, since: self.since }
    }
}
