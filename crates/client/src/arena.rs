//! This process's mapping of the arena.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use brokerd_protocol::Block;
use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::mm::{self, MapFlags, ProtFlags};

pub(crate) struct Arena {
    map: MmapRaw,
    /// The daemon keeps this client's blocks until this description and its mappings are gone.
    file: OwnedFd,
    /// A reader's is not.
    pub is_writable: bool,
}

impl Arena {
    pub fn map(file: OwnedFd) -> io::Result<Self> {
        let is_writable = fcntl_getfl(&file)? & OFlags::RWMODE == OFlags::RDWR;
        let options = MmapOptions::new();
        let map =
            if is_writable { options.map_raw(&file) } else { options.map_raw_read_only(&file) }?;
        map.advise(Advice::DontDump)?;
        Ok(Self { map, file, is_writable })
    }

    /// Where a block starts.
    ///
    /// # Panics
    /// If the daemon named bytes outside the arena.
    #[inline]
    pub fn start_of(&self, block: &Block) -> *mut u8 {
        let len = self.map.len() as u64;
        assert!(
            block.offset <= len && block.len <= len - block.offset,
            "{block:?} is outside the arena"
        );
        self.map.as_mut_ptr().wrapping_add(block.offset as usize)
    }

    /// In a forked child: swaps the mapping for a copy-on-write one of `file`, or of the arena's own.
    pub fn make_private(&self, file: Option<BorrowedFd<'_>>) {
        let (start, len) = (self.map.as_mut_ptr().cast(), self.map.len());
        let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
        let file = file.unwrap_or(self.file.as_fd());
        // SAFETY: this replaces our own mapping by one of the same bytes at the same address, so
        // every view stays valid. If the kernel refuses, it leaves the old mapping in place.
        unsafe {
            let _ = mm::mmap(start, len, ProtFlags::READ | ProtFlags::WRITE, flags, file, 0);
            let _ = mm::madvise(start, len, mm::Advice::LinuxDontDump);
        }
    }

    pub fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
