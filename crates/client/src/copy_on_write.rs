//! A second mapping of a block, whose writes stay private.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::ops::Range;
use std::slice;
use std::sync::Arc;

use memmap2::{MmapOptions, MmapRaw};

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
    /// How many page faults the process had had when it was handed out.
    faults: u64,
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
                let (mut options, file) = (MmapOptions::new(), connection.arena().source());
                options.offset(offset).len(pages.len()).no_reserve_swap();
                // SAFETY: the file cannot shrink, and the mapping is used only through pointers.
                unsafe { options.map_copy(&file) }.inspect_err(|_| table.unmap_idle()).ok()?.into()
            }
        };
        let start = map.as_mut_ptr().expose_provenance() + (in_arena.start - pages.start);
        let bytes = start..start + in_arena.len();
        let entry = table.insert(bytes.clone(), Kind::Mapped);
        let connection = Arc::clone(connection);
        let (map, faults) = (Some(map), count_faults());
        Some(Self { mapping: Mapping { map, bytes, offset, entry, faults, connection } })
    }
}

fn count_faults() -> u64 {
    let mut usage = MaybeUninit::<libc::rusage>::zeroed();
    // SAFETY: the pointer is to a whole `rusage`, of which all zeros are a value too.
    let usage = unsafe {
        libc::getrusage(libc::RUSAGE_SELF, usage.as_mut_ptr());
        usage.assume_init()
    };
    (usage.ru_minflt + usage.ru_majflt) as u64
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
        // A copy takes a fault, and counting those costs the same however large the payload is.
        // A sandbox's kernel may count none.
        let is_untouched = || self.faults > 0 && count_faults() == self.faults;
        let is_reusable =
            page_map.is_some_and(|map| is_untouched() || map.has_no_copies(self.bytes.clone()));
        let mut table = ranges.lock();
        table.remove(self.entry);
        if let Some(map) = self.map.take_if(|_| is_reusable) {
            table.keep_idle(self.offset, map);
        }
    }
}
