//! A second mapping of a block, whose writes stay private.
#![allow(unsafe_code)]

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::slice;
use std::sync::Arc;

use memmap2::{MmapOptions, MmapRaw};
use rustix::param::page_size;

use crate::bytes_of;
use crate::connection::Connection;
use crate::ranges::{Kind, outer_pages};
use crate::view::View;

/// A payload that is read in place. A write copies the page that it touches, and nobody else sees it.
pub struct CopyOnWrite {
    mapping: Mapping,
}

bytes_of!(mut CopyOnWrite.mapping);

struct Mapping {
    /// There is one until this is dropped.
    map: Option<MmapRaw>,
    /// The addresses of the payload.
    bytes: Range<usize>,
    /// Where the mapping begins in the arena.
    offset: u64,
    entry: u32,
    connection: Arc<Connection>,
}

impl CopyOnWrite {
    /// The result must not outlive `view`, which keeps the block.
    pub(crate) fn of(view: &View) -> Option<Self> {
        let (connection, block) = (view.connection(), view.block());
        let in_arena = block.offset as usize..(block.offset + block.len) as usize;
        let pages = outer_pages(&in_arena);
        let offset = pages.start as u64;

        let mut table = connection.ranges().lock();
        // A forked child has closed the arena.
        if connection.is_inherited() || in_arena.is_empty() || !table.may_map(pages.len()) {
            return None;
        }
        let map = match table.take_idle(offset, pages.len()) {
            Some(idle) => idle,
            None => {
                let (mut options, file) = (MmapOptions::new(), connection.arena().file());
                options.offset(offset).len(pages.len()).no_reserve_swap();
                // SAFETY: the file cannot shrink, and the mapping is used only through pointers.
                unsafe { options.map_copy(&file) }.inspect_err(|_| table.unmap_idle()).ok()?.into()
            }
        };
        let start = map.as_mut_ptr().expose_provenance() + (in_arena.start - pages.start);
        let bytes = start..start + in_arena.len();
        let entry = table.insert(bytes.clone(), Kind::Mapped);
        let connection = Arc::clone(connection);
        Some(Self { mapping: Mapping { map: Some(map), bytes, offset, entry, connection } })
    }
}

impl Mapping {
    fn start(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.bytes.start)
    }

    fn bytes(&self) -> &[u8] {
        // SAFETY: they lie in the mapping, and nobody writes to the block while its view lives.
        unsafe { slice::from_raw_parts(self.start(), self.bytes.len()) }
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and the mapping is private.
        unsafe { slice::from_raw_parts_mut(self.start(), self.bytes.len()) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let ranges = self.connection.ranges();
        let page_map = if self.connection.is_inherited() { None } else { ranges.page_map() };
        let is_reusable =
            page_map.is_some_and(|file| was_only_read(file, outer_pages(&self.bytes)));
        let mut table = ranges.lock();
        table.remove(self.entry);
        if let Some(map) = self.map.take_if(|_| is_reusable) {
            table.keep_idle(self.offset, map);
        }
    }
}

/// Whether some of the pages have been read, and none has become a copy. False if in doubt.
fn was_only_read(page_map: &File, pages: Range<usize>) -> bool {
    // The bits of an entry, as proc_pid_pagemap(5) has them.
    const PRESENT_OR_SWAPPED: u64 = 3 << 62;
    const OF_A_FILE: u64 = 1 << 61;
    const ENTRY_BYTES: usize = 8;

    let mut entries = vec![0; pages.len() / page_size() * ENTRY_BYTES];
    let first = (pages.start / page_size() * ENTRY_BYTES) as u64;
    if page_map.read_exact_at(&mut entries, first).is_err() {
        return false;
    }
    let entries = entries.as_chunks::<ENTRY_BYTES>().0.iter().copied().map(u64::from_ne_bytes);
    let mut touched = entries.filter(|entry| entry & PRESENT_OR_SWAPPED != 0).peekable();
    touched.peek().is_some() && touched.all(|entry| entry & OF_A_FILE != 0)
}
