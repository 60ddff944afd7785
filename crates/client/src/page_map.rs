//! The kernel's account of this process's pages, which tells whether a mapping was written to.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::param::page_size;

// The bits of an entry, as proc_pid_pagemap(5) has them.
const PRESENT_OR_SWAPPED: u64 = 3 << 62;
const OF_A_FILE: u64 = 1 << 61;
const ENTRY_BYTES: usize = 8;

pub(crate) struct PageMap(File);

impl PageMap {
    /// `None` in a sandbox that has no such account, or a blank one.
    pub fn open() -> Option<Self> {
        let map = Self(File::open("/proc/self/pagemap").ok()?);
        let stack = std::ptr::from_ref(&map).addr();
        (!map.has_no_copies(stack..stack + 1)).then_some(map)
    }

    /// Whether none of the pages under these addresses is the process's own. False if in doubt.
    pub fn has_no_copies(&self, addresses: Range<usize>) -> bool {
        let pages = addresses.start / page_size()..addresses.end.div_ceil(page_size());
        let mut entries = vec![0; pages.len() * ENTRY_BYTES];
        let is_copy = |entry: &[u8; ENTRY_BYTES]| {
            let entry = u64::from_ne_bytes(*entry);
            entry & PRESENT_OR_SWAPPED != 0 && entry & OF_A_FILE == 0
        };
        self.0.read_exact_at(&mut entries, (pages.start * ENTRY_BYTES) as u64).is_ok()
            && !entries.as_chunks().0.iter().any(is_copy)
    }
}
