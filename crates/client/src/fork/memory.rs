//! Gives a forked child its views as they were at the fork, and nothing else of the arena.
//!
//! Shared memory is not copied on write, so each view needs one of three things:
//!
//! - If nobody writes to it and it is pinned, the child maps it again, through the pin.
//! - If the parent may write to it, the parent's own pages become copy-on-write before the fork.
//! - The rest is copied: loans, whose writes must reach the arena, the ends of a view that share a
//!   page with another block, and everything that could not be pinned.

use std::cmp::Reverse;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::ptr;

use rustix::mm::{self, MapFlags, ProtFlags};

use crate::arena::{Arena, READ_WRITE};
use crate::ranges::{Entry, Kind, Table, inner_pages, outer_pages};

/// Views that lie closer than this share a mapping in the child, which may have only so many.
const MAX_GAP_BYTES: usize = 4 << 20;

/// A description of the arena that keeps the parent's holds for the child.
pub(super) struct Pin {
    pub file: OwnedFd,
    /// The number of the first entry that may have come too late for it.
    pub first_unpinned: u64,
}

/// What the child does to its memory. The parent prepares it, since it may write again at once.
pub(super) struct Plan {
    pin: Option<OwnedFd>,
    arena: Range<usize>,
    /// The pages of the arena's mapping that the child keeps as they are, in order.
    kept: Vec<Range<usize>>,
    runs: Vec<Run>,
}

/// Pages that the child maps anew.
struct Run {
    pages: Range<usize>,
    /// The bytes to write there, by address. `None` if there was no memory for them, and then the
    /// pages are made unreadable.
    copies: Option<Vec<(usize, Vec<u8>)>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Treatment {
    Keep,
    Map,
    Copy,
}

impl Plan {
    pub fn new(arena: &Arena, table: &mut Table, pin: Option<Pin>) -> Self {
        let first_unpinned = pin.as_ref().map_or(0, |pin| pin.first_unpinned);
        let is_pinned = |entry: &Entry| entry.number < first_unpinned;
        detach_exclusive_views(arena, table, is_pinned);

        let mut pieces = Vec::new();
        for (_, entry) in table.entries() {
            let bytes = entry.bytes.clone();
            match (entry.kind, is_pinned(entry)) {
                (Kind::Mapped, true) => {}
                (Kind::Shared, true) => pieces.push((bytes, Treatment::Map)),
                (Kind::Detached, true) => {
                    let inner = inner_pages(&bytes);
                    pieces.push((bytes.start..inner.start, Treatment::Copy));
                    pieces.push((inner.end..bytes.end, Treatment::Copy));
                    pieces.push((inner, Treatment::Keep));
                }
                _ => pieces.push((bytes, Treatment::Copy)),
            }
        }
        pieces.retain(|(bytes, _)| !bytes.is_empty());
        pieces.sort_unstable_by_key(|(bytes, _)| bytes.start);

        let pin = pin.map(|pin| pin.file);
        let mut plan = Self { pin, arena: arena.addresses(), kept: Vec::new(), runs: Vec::new() };
        for (bytes, treatment) in pieces {
            match treatment {
                Treatment::Keep => plan.kept.push(bytes),
                Treatment::Map => _ = plan.run_for(&bytes),
                Treatment::Copy => plan.run_for(&bytes).copy(bytes),
            }
        }
        plan
    }

    /// The run that covers `bytes`, which begin no lower than those of any earlier call.
    fn run_for(&mut self, bytes: &Range<usize>) -> &mut Run {
        let pages = outer_pages(bytes);
        let can_grow = |run: &&mut Run| {
            let is_all_arena = [&run.pages, &pages].iter().all(|to| self.arena.contains(&to.start));
            let is_past_kept = self.kept.last().is_none_or(|kept| kept.start < run.pages.start);
            is_all_arena && is_past_kept && pages.start <= run.pages.end + MAX_GAP_BYTES
        };
        match self.runs.last_mut().filter(can_grow) {
            Some(run) => run.pages.end = run.pages.end.max(pages.end),
            None => self.runs.push(Run { pages, copies: Some(Vec::new()) }),
        }
        self.runs.last_mut().expect("there is a run by now")
    }

    /// Allocates nothing, because an allocation could take the addresses that it has just freed.
    ///
    /// # Safety
    /// Only for the child, before it does anything else with the connection.
    pub unsafe fn carry_out(self) {
        let at = ptr::with_exposed_provenance_mut;
        // SAFETY: all these pages belong to the arena's mapping or to a `CopyOnWrite`, and only views
        // are read from now on. Each view's bytes are kept, mapped again or copied back.
        unsafe {
            if let Some(pin) = &self.pin {
                // The pin also keeps queues and references, so it must last even without any view.
                let _ = mm::mmap(ptr::null_mut(), 1, ProtFlags::empty(), MapFlags::PRIVATE, pin, 0);
            }
            let mut start = self.arena.start;
            for kept in self.kept.iter().chain([&(self.arena.end..self.arena.end)]) {
                let _ = mm::munmap(at(start), kept.start.saturating_sub(start));
                start = kept.end;
            }
            let mut runs = self.runs;
            for run in &mut runs {
                let source = self.pin.as_ref().filter(|_| self.arena.contains(&run.pages.start));
                run.map(source.map(|pin| (pin, (run.pages.start - self.arena.start) as u64)));
            }
            for (start, bytes) in runs.iter().flat_map(|run| run.copies.iter().flatten()) {
                at(*start).cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            }
        }
    }
}

impl Run {
    fn copy(&mut self, bytes: Range<usize>) {
        let (mut copy, len) = (Vec::<u8>::new(), bytes.len());
        let (Some(copies), Ok(())) = (&mut self.copies, copy.try_reserve_exact(len)) else {
            return self.copies = None;
        };
        // SAFETY: the table is locked, so the view cannot end, and there is room for it. A write by
        // another thread may be caught half-way, as the fork catches those to all other memory.
        unsafe {
            let source = ptr::with_exposed_provenance(bytes.start);
            copy.as_mut_ptr().copy_from_nonoverlapping(source, len);
            copy.set_len(len);
        }
        copies.push((bytes.start, copy));
    }

    /// Maps the pages from a file and an offset, or else blank.
    ///
    /// # Safety
    /// Whatever was there is replaced.
    unsafe fn map(&mut self, source: Option<(&OwnedFd, u64)>) {
        let (place, len) = (ptr::with_exposed_provenance_mut(self.pages.start), self.pages.len());
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE | MapFlags::FIXED;
        // Only writable pages count against `ulimit -d` and strict overcommit.
        let access = match &self.copies {
            None => ProtFlags::empty(),
            Some(copies) if copies.is_empty() => ProtFlags::READ,
            Some(_) => READ_WRITE,
        };
        // SAFETY: the caller gives up these pages.
        unsafe {
            let mapped = match source {
                Some((file, offset)) => mm::mmap(place, len, access, flags, file, offset),
                None => mm::mmap_anonymous(place, len, access, flags),
            };
            if mapped.is_err() {
                // A fault is better than other bytes, and a child that execs needs neither.
                self.copies = None;
                let _ = mm::mmap_anonymous(place, len, ProtFlags::empty(), flags);
            }
            let _ = mm::madvise(place, len, mm::Advice::LinuxDontDump);
        }
    }
}

/// Makes the parent's later writes private. The largest views go first, as mappings may run out.
fn detach_exclusive_views(arena: &Arena, table: &mut Table, is_pinned: impl Fn(&Entry) -> bool) {
    let mut views: Vec<_> = (table.entries())
        .filter(|(_, entry)| entry.kind == Kind::Exclusive && is_pinned(entry))
        .map(|(key, entry)| (key, inner_pages(&entry.bytes)))
        .filter(|(_, pages)| !pages.is_empty())
        .collect();
    views.sort_unstable_by_key(|(_, pages)| Reverse(pages.len()));
    for (key, pages) in views {
        // SAFETY: the pages are within the view, which attaches them if its entry says `Detached`.
        if table.may_map(pages.len()) && unsafe { arena.detach(pages) } {
            table.set_kind(key, Kind::Detached);
        }
    }
}
