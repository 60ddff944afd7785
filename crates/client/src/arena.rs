//! This process's mapping of the arena.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::fs::File;
use std::ops::{Range, RangeInclusive};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};
use std::{io, ptr};

use brokerd_protocol::Block;
use brokerd_protocol::shared::direct::{DirectRing, RingKey};
use brokerd_protocol::shared::direct_area;
use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::mm::{self, MapFlags, MremapFlags, ProtFlags};

pub(crate) const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Loans of these sizes have their pages mapped in one go. A larger one may well stay partly
/// unused.
const PREPARED: RangeInclusive<u64> = CHUNK..=64 << 20;
const CHUNK: u64 = 64 << 10;

/// After this long without a loan, the daemon may have given the pages back.
const KEPT_FOR: Duration = Duration::from_secs(2);

/// The chunks of the arena whose pages this process probably has in its page tables.
#[derive(Default)]
struct Mapped {
    chunks: BTreeSet<u64>,
    last_use: Option<Instant>,
}

pub(crate) struct Arena {
    map: MmapRaw,
    /// The daemon keeps this client's blocks until this description and its mappings are gone.
    file: OwnedFd,
    unlocked: OnceLock<Option<File>>,
    /// A reader's is not.
    pub is_writable: bool,
    mapped: Mutex<Mapped>,
}

impl Arena {
    pub fn map(file: OwnedFd) -> io::Result<Self> {
        let is_writable = fcntl_getfl(&file)? & OFlags::RWMODE == OFlags::RDWR;
        let options = MmapOptions::new();
        let map =
            if is_writable { options.map_raw(&file) } else { options.map_raw_read_only(&file) }?;
        map.advise(Advice::DontDump)?;
        Ok(Self { map, file, unlocked: OnceLock::new(), is_writable, mapped: Mutex::default() })
    }

    #[inline]
    pub fn contains(&self, block: &Block) -> bool {
        let len = self.map.len() as u64;
        block.offset <= len && block.len <= len - block.offset
    }

    /// Where a block starts.
    ///
    /// # Panics
    /// If the daemon named bytes outside the arena.
    #[inline]
    pub fn start_of(&self, block: &Block) -> *mut u8 {
        assert!(self.contains(block), "{block:?} is outside the arena");
        self.map.as_mut_ptr().wrapping_add(block.offset as usize)
    }

    #[inline]
    pub fn direct_ring(&self, key: RingKey) -> &DirectRing {
        direct_area::place(&self.map, key.place)
    }

    /// Maps a loan's pages, if they are new to this process. A fault for each costs far more.
    #[inline]
    pub fn prepare(&self, block: &Block) {
        if PREPARED.contains(&block.len) && self.is_new(block) {
            // Reading maps shared pages as writable too, and many at a time. Linux 5.14 began it.
            let _ = self.map.advise_range(Advice::PopulateRead, block.offset as _, block.len as _);
        }
    }

    fn is_new(&self, block: &Block) -> bool {
        // Not waiting is safe in a fork, and costs only faults.
        let Ok(mut mapped) = self.mapped.try_lock() else { return false };
        let now = Instant::now();
        if mapped.last_use.replace(now).is_some_and(|last| now - last > KEPT_FOR) {
            mapped.chunks.clear();
        }
        let ends = [block.offset, block.offset + block.len - 1].map(|offset| offset / CHUNK);
        let is_new = ends.iter().any(|end| !mapped.chunks.contains(end));
        if is_new {
            mapped.chunks.extend(ends[0]..=ends[1]);
        }
        is_new
    }

    /// The addresses of the whole mapping.
    pub fn addresses(&self) -> Range<usize> {
        let start = self.map.as_ptr().addr();
        start..start + self.map.len()
    }

    /// Makes the writes to `pages` private, without changing what they show. False if it cannot.
    ///
    /// # Safety
    /// The pages must lie within one view, which must call [`attach`](Self::attach) when it ends.
    pub unsafe fn detach(&self, pages: Range<usize>) -> bool {
        let (len, offset) = (pages.len(), (pages.start - self.addresses().start) as u64);
        let (access, flags) = (READ_WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE);
        // SAFETY: the new mapping has the same bytes. It is made elsewhere and then moved, because
        // a refused `MAP_FIXED` can leave a hole.
        unsafe {
            let Ok(new) = mm::mmap(ptr::null_mut(), len, access, flags, self.source(), offset)
            else {
                return false;
            };
            let place = ptr::without_provenance_mut(pages.start);
            let moved = mm::mremap_fixed(new, len, len, MremapFlags::MAYMOVE, place);
            moved.inspect_err(|_| _ = mm::munmap(new, len)).is_ok()
        }
    }

    /// Undoes [`detach`](Self::detach). False if it cannot.
    ///
    /// # Safety
    /// Nothing may use the pages meanwhile.
    pub unsafe fn attach(&self, pages: Range<usize>) -> bool {
        let (len, offset) = (pages.len(), (pages.start - self.addresses().start) as u64);
        let (place, flags) =
            (ptr::without_provenance_mut(pages.start), MapFlags::SHARED | MapFlags::FIXED);
        // SAFETY: the pages are ours and unused, and become what the rest of the mapping is.
        unsafe {
            mm::mmap(place, len, READ_WRITE, flags, &self.file, offset)
                .inspect(|_| _ = mm::madvise(place, len, mm::Advice::LinuxDontDump))
                .is_ok()
        }
    }

    /// What copy-on-write mappings are made from.
    ///
    /// A forked child keeps those, and through the client's own description they would keep every
    /// block that its parent held at the end. Only the daemon's user and root can open another.
    pub fn source(&self) -> BorrowedFd<'_> {
        let reopen = || File::open(format!("/proc/self/fd/{}", self.file.as_raw_fd())).ok();
        self.unlocked.get_or_init(reopen).as_ref().map_or(self.file.as_fd(), AsFd::as_fd)
    }

    /// All descriptors that it has open.
    pub fn files(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let unlocked = self.unlocked.get().and_then(Option::as_ref);
        [self.file.as_fd()].into_iter().chain(unlocked.map(AsFd::as_fd))
    }
}
