//! The address ranges through which this process sees one arena. A fork has to know them all.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use memmap2::MmapRaw;
use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};
use slab::Slab;

use crate::page_map::PageMap;

/// How many ranges may have a mapping of their own before small ones are copied instead. Each takes
/// up to two of the 65,530 that Linux allows a process by default.
const MAX_MAPPED: usize = 12_000;
const SMALL_BYTES: usize = 1 << 20;

/// How many unused copy-on-write mappings are kept.
const MAX_IDLE: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// A view that nobody writes to.
    Shared,
    /// A view whose writes must reach the arena, since it is yet to be sent.
    Loaned,
    /// A received payload, which this process alone reads and writes.
    Exclusive,
    /// The same, after a fork has made its [inner pages](inner_pages) copy-on-write.
    Detached,
    /// A [`CopyOnWrite`](crate::CopyOnWrite), which lies outside the arena's mapping.
    Mapped,
}

pub(crate) struct Entry {
    pub bytes: Range<usize>,
    pub kind: Kind,
    /// Later entries have higher numbers.
    pub number: u64,
}

pub(crate) struct Ranges {
    table: Mutex<Table>,
    page_map: OnceLock<Option<PageMap>>,
}

#[derive(Default)]
pub(crate) struct Table {
    entries: Slab<Entry>,
    next_number: u64,
    /// How many entries are `Detached` or `Mapped`.
    mapped: usize,
    /// Unused mappings that nobody has written to, by their offset in the arena and their length.
    /// Blocks are reused, and reading through a new mapping takes several times as long.
    idle: BTreeMap<(u64, usize), MmapRaw>,
    idle_bytes: usize,
    max_idle_bytes: usize,
}

impl Ranges {
    pub fn new(budget: u64) -> Self {
        // Idle mappings cost no memory, but they would count against these limits.
        let is_limited =
            [Resource::As, Resource::Data].iter().any(|&limit| getrlimit(limit).current.is_some());
        let max_idle_bytes = if is_limited { 0 } else { (budget / 2) as usize };
        let table = Mutex::new(Table { max_idle_bytes, ..Table::default() });
        Self { table, page_map: OnceLock::new() }
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn page_map(&self) -> Option<&PageMap> {
        self.page_map.get_or_init(PageMap::open).as_ref()
    }
}

impl Table {
    #[inline]
    pub fn insert(&mut self, bytes: Range<usize>, kind: Kind) -> u32 {
        let number = self.next_number;
        self.next_number += 1;
        self.mapped += mappings(kind);
        self.entries.insert(Entry { bytes, kind, number }) as u32
    }

    #[inline]
    pub fn remove(&mut self, entry: u32) -> Entry {
        let entry = self.entries.remove(entry as usize);
        self.mapped -= mappings(entry.kind);
        entry
    }

    pub fn set_kind(&mut self, entry: u32, kind: Kind) {
        let old = std::mem::replace(&mut self.entries[entry as usize].kind, kind);
        self.mapped = self.mapped - mappings(old) + mappings(kind);
    }

    pub fn truncate(&mut self, entry: u32, len: usize) {
        let bytes = &mut self.entries[entry as usize].bytes;
        bytes.end = bytes.start + len.min(bytes.len());
    }

    pub fn entries(&self) -> impl Iterator<Item = (u32, &Entry)> {
        self.entries.iter().map(|(key, entry)| (key as u32, entry))
    }

    pub fn next_number(&self) -> u64 {
        self.next_number
    }

    /// Whether a range of this length may have a mapping of its own.
    pub fn may_map(&self, len: usize) -> bool {
        self.mapped < MAX_MAPPED || len >= SMALL_BYTES
    }

    pub fn take_idle(&mut self, offset: u64, len: usize) -> Option<MmapRaw> {
        self.idle.remove(&(offset, len)).inspect(|_| self.idle_bytes -= len)
    }

    pub fn keep_idle(&mut self, offset: u64, map: MmapRaw) {
        let len = map.len();
        if len > self.max_idle_bytes {
            return;
        }
        // The blocks that are in use by now will soon be here again.
        if self.idle.len() == MAX_IDLE || self.idle_bytes + len > self.max_idle_bytes {
            self.unmap_idle();
        }
        if self.idle.insert((offset, len), map).is_none() {
            self.idle_bytes += len;
        }
    }

    pub fn unmap_idle(&mut self) {
        self.idle.clear();
        self.idle_bytes = 0;
    }
}

#[inline]
fn mappings(kind: Kind) -> usize {
    matches!(kind, Kind::Detached | Kind::Mapped).into()
}

/// The pages that hold nothing but `bytes`.
pub(crate) fn inner_pages(bytes: &Range<usize>) -> Range<usize> {
    let page = page_size();
    bytes.start.next_multiple_of(page)..bytes.end / page * page
}

/// The pages that hold any of `bytes`.
pub(crate) fn outer_pages(bytes: &Range<usize>) -> Range<usize> {
    let page = page_size();
    bytes.start / page * page..bytes.end.next_multiple_of(page)
}
