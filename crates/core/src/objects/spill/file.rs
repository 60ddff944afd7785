//! Which parts of the spill file are in use.

use brokerd_protocol::Extent;
use serde::{Deserialize, Serialize};

use crate::Host;
use crate::objects::extents::Extents;

/// File systems give space back in blocks of this size.
const DISK_BLOCK: u64 = 4096;

/// The file is sparse, so its gaps cost nothing. It is never longer than this many times its size.
pub const SPARSENESS: u64 = 2;

#[derive(Default, Serialize, Deserialize)]
pub struct SpillFile {
    /// The most that may be in use.
    pub size: u64,
    /// Nothing from here on has been used.
    end: u64,
    free: Extents,
    /// The part of `free` that may still take space on the disk.
    freed: Extents,
    /// The longest extent since the file was last empty.
    longest: u64,
}

impl SpillFile {
    pub fn used(&self) -> u64 {
        self.end - self.free.total()
    }

    pub fn end(&self) -> u64 {
        self.end
    }

    /// Some room is kept for making way for a recall, or a full file could never be emptied.
    pub fn has_room(&self, len: u64, is_for_recall: bool) -> bool {
        let kept = if is_for_recall { 0 } else { (2 * self.longest).min(self.size / 2) };
        self.used() + len + kept <= self.size && self.place_for(len).is_some()
    }

    fn place_for(&self, len: u64) -> Option<u64> {
        self.free.best_fit(len).or(Some(self.end).filter(|end| end + len <= SPARSENESS * self.size))
    }

    /// # Panics
    /// Unless it [has room](Self::has_room).
    pub fn allocate(&mut self, len: u64) -> Extent {
        let extent = Extent { start: self.place_for(len).expect("there is room"), len };
        self.adopt(extent);
        extent
    }

    /// Takes an extent that is free.
    pub fn adopt(&mut self, extent: Extent) {
        self.extend_to(extent.end());
        self.free.remove(extent);
        self.freed.remove(extent);
        self.longest = self.longest.max(extent.len);
    }

    pub fn extend_to(&mut self, end: u64) {
        if end > self.end {
            self.free.insert(Extent { start: self.end, len: end - self.end });
            self.end = end;
        }
    }

    pub fn free(&mut self, extent: Extent) {
        self.free.insert(extent);
        self.freed.insert(extent);
        if self.used() == 0 {
            self.longest = 0;
        }
    }

    pub fn free_extents(&self) -> impl Iterator<Item = Extent> {
        self.free.iter()
    }

    /// Whether there is nothing to [give back](Self::give_back).
    #[inline]
    pub fn is_settled(&self) -> bool {
        self.freed.total() == 0
    }

    /// Has the host free the disk's blocks of which nothing is in use any more.
    #[inline]
    pub fn give_back(&mut self, host: &mut dyn Host) {
        while let Some(freed) = self.freed.largest() {
            self.freed.remove(freed);
            let run = self.free.last_before(freed.end()).expect("what was freed is free");
            let start = (freed.start - freed.start % DISK_BLOCK).max(run.start);
            let end = freed.end().next_multiple_of(DISK_BLOCK);
            let end = if run.end() == self.end { end } else { end.min(run.end()) };
            if start.next_multiple_of(DISK_BLOCK) + DISK_BLOCK <= end {
                host.free_spilled(Extent { start, len: end - start });
            }
        }
    }
}
