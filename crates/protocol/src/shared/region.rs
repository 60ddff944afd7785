//! The memory that holds one client's rings and words.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{
    MemfdFlags, Mode, SealFlags, fchmod, fcntl_add_seals, fstat, ftruncate, memfd_create,
};
use rustix::thread::sched_getcpu;

use super::atomic::{AtomicU32, AtomicU64, Ordering, load_bytes, store_bytes};
use super::cache::{LINE, claim_line};
use super::ring::{Cursor, Ring};
use super::ticket::{Ticket, Word};
use crate::limits::{RING_BYTES, WORDS};

const _: () = assert!(WORDS == Ticket::WORDS);

/// Creates a memory file that only its owner can reopen and nobody can resize, so that no
/// mapping of it can raise SIGBUS.
pub fn sealed_memory(name: &str, len: u64) -> io::Result<OwnedFd> {
    let file = memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    fchmod(&file, Mode::RUSR | Mode::WUSR)?;
    ftruncate(&file, len)?;
    fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// How far ahead of itself a writer fetches the ring.
const AHEAD: usize = 8 * LINE;

/// One direction's ring.
#[repr(C)]
pub struct SharedRing {
    tail: Cursor,
    head: Cursor,
    words: [AtomicU64; RING_BYTES / 8],
}

impl Ring for SharedRing {
    const CAPACITY: usize = RING_BYTES;

    #[inline]
    fn tail(&self) -> &Cursor {
        &self.tail
    }

    #[inline]
    fn head(&self) -> &Cursor {
        &self.head
    }

    #[inline]
    fn store(&self, at: usize, bytes: &[u8]) {
        store_bytes(&self.words, at, bytes);
        for line in (at..at + bytes.len().min(AHEAD)).step_by(LINE) {
            let ahead = (line + bytes.len().max(AHEAD)) % RING_BYTES;
            claim_line(self.words[ahead / 8].as_ptr().cast());
        }
    }

    #[inline]
    fn load(&self, at: usize, len: usize, out: &mut Vec<u8>) {
        load_bytes(&self.words, at, len, out);
    }
}

#[repr(C)]
struct Layout {
    requests: SharedRing,
    events: SharedRing,
    words: [Word; WORDS],
    /// Where the client last waited. It is only a hint.
    processor: AtomicU32,
}

/// A mapping of one client's rings and words.
pub struct Region(MmapRaw);

impl Region {
    /// Creates a region, and the descriptor to pass to the client.
    pub fn create() -> io::Result<(Self, OwnedFd)> {
        let file = sealed_memory("brokerd-rings", size_of::<Layout>() as u64)?;
        Ok((Self::map(&file)?, file))
    }

    /// Maps a region that the daemon created.
    pub fn map(file: &OwnedFd) -> io::Result<Self> {
        if fstat(file.as_fd())?.st_size as usize != size_of::<Layout>() {
            return Err(io::Error::other("the rings have the wrong size"));
        }
        let map = MmapOptions::new().len(size_of::<Layout>()).map_raw(file)?;
        map.advise(memmap2::Advice::DontDump)?;
        Ok(Self(map))
    }

    #[inline]
    fn layout(&self) -> &Layout {
        // SAFETY: the mapping is page aligned, as large as `Layout` and lives as long as `self`.
        // `Layout` holds only atomic integers, which the peer may set to anything.
        unsafe { &*self.0.as_ptr().cast() }
    }

    /// The ring from the client to the daemon.
    #[inline]
    pub fn requests(&self) -> &SharedRing {
        &self.layout().requests
    }

    /// The ring from the daemon to the client.
    #[inline]
    pub fn events(&self) -> &SharedRing {
        &self.layout().events
    }

    /// For the client: tells on which processor it is about to wait.
    #[inline]
    pub fn note_processor(&self) {
        let processor = sched_getcpu() as u32;
        if self.processor() != processor {
            self.layout().processor.store(processor, Ordering::Relaxed);
        }
    }

    /// The processor on which the client says that it last waited.
    #[inline]
    pub fn processor(&self) -> u32 {
        self.layout().processor.load(Ordering::Relaxed)
    }

    /// The word with this index.
    #[inline]
    pub fn word(&self, index: usize) -> &Word {
        &self.layout().words[index % WORDS]
    }
}
