//! Counts in a shared file, which the harness reads while the processes run.

use std::fs::File;
use std::sync::atomic::{AtomicU64, Ordering};

use memmap2::MmapRaw;

use crate::{Job, Result};

/// Keeps the counts of two processes off each other's cache lines.
const SLOT_BYTES: usize = 128;

/// One process's count. It is stored plus one, so that zero means "not ready".
pub struct Tally {
    map: MmapRaw,
    offset: usize,
}

impl Tally {
    pub fn open(job: &Job, slot: usize) -> Result<Self> {
        let file = File::options().read(true).write(true).open(job.directory.join("tally"))?;
        let map = MmapRaw::map_raw(&file)?;
        if slot >= map.len() / SLOT_BYTES {
            return Err(format!("the tally has no slot {slot}").into());
        }
        Ok(Self { map, offset: slot * SLOT_BYTES })
    }

    #[inline]
    pub fn set(&self, count: u64) {
        self.word().store(count + 1, Ordering::Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.word().load(Ordering::Relaxed).saturating_sub(1)
    }

    #[inline]
    fn word(&self) -> &AtomicU64 {
        // SAFETY: `open` checked that the slot lies in the mapping, which lives as long as `self`.
        // Slots are aligned, and are only read and written as whole words.
        unsafe { AtomicU64::from_ptr(self.map.as_mut_ptr().add(self.offset).cast()) }
    }
}
