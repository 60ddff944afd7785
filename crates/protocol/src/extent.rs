//! A range of the arena.

use serde::{Deserialize, Serialize};

/// A range of the arena, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    /// The offset of its first byte.
    pub start: u64,
    /// Its length.
    pub len: u64,
}

impl Extent {
    /// The offset just past its last byte.
    pub fn end(self) -> u64 {
        self.start + self.len
    }
}
