//! Whether a queue is used so plainly that a direct ring would pay.

use serde::{Deserialize, Serialize};

/// How many plain messages in a row earn a direct ring.
const FIRST_RUN: u64 = 16;

/// The run doubles with each direct ring that is closed before it has paid, this many times.
const MAX_SETBACKS: u32 = 12;

#[derive(Default, Serialize, Deserialize)]
pub struct Traffic {
    /// How many plain messages have come since anything else did.
    run: u64,
    /// The longest of their payloads.
    pub longest: u64,
    /// Whether the last get was a plain one.
    is_taken_plainly: bool,
    /// How many plain gets have been asked for in a row, which a sole consumer rarely needs to.
    gets: u64,
    setbacks: u32,
}

impl Traffic {
    /// Whether the run is long enough, and includes all of a backlog of `len` messages.
    #[inline]
    pub fn earns_ring(&self, len: u64) -> bool {
        self.is_taken_plainly && self.run >= len.max(FIRST_RUN << self.setbacks)
    }

    /// Whether consumers compete for a backlog.
    #[inline]
    pub fn earns_front(&self) -> bool {
        self.gets >= FIRST_RUN << self.setbacks
    }

    pub fn forget_gets(&mut self) {
        self.gets = 0;
    }

    #[inline]
    pub fn note_message(&mut self, is_plain: bool, size: u64) {
        (self.run, self.longest) = (self.run + 1, self.longest.max(size));
        if !is_plain {
            self.interrupt();
        }
    }

    pub fn note_get(&mut self, is_plain: bool) {
        (self.is_taken_plainly, self.gets) = (is_plain, if is_plain { self.gets + 1 } else { 0 });
        if !is_plain {
            self.interrupt();
        }
    }

    /// Something has come that a direct ring could not carry.
    pub fn interrupt(&mut self) {
        (self.run, self.longest) = (0, 0);
    }

    /// A direct ring has been closed.
    pub fn note_closing(&mut self, has_paid: bool) {
        self.setbacks = if has_paid { 0 } else { MAX_SETBACKS.min(self.setbacks + 1) };
    }
}
