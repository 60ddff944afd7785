//! The arena's memory file. The daemon maps only its annex, and so has no page table for the blocks.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::{Arc, mpsc};
use std::thread;

use brokerd_protocol::shared::annex::{self, ANNEX_BYTES, PLACE_BYTES};
use brokerd_protocol::shared::place::Place;
use brokerd_protocol::shared::region::sealed_memory;
use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::fs::{FallocateFlags, fallocate};
use serde::{Deserialize, Serialize};

use super::sys;
use crate::broker::Extent;

pub(super) struct Arena {
    file: Arc<File>,
    annex: MmapRaw,
    annex_start: u64,
    to_trim: mpsc::Sender<Extent>,
    trimmed: mpsc::Receiver<Extent>,
}

/// Stands for one client's description of the arena, and so for every mapping made through it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Lease(pub u64);

fn punch(file: &File, extent: Extent) {
    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    if let Err(cause) = fallocate(file, flags, extent.start, extent.len) {
        tracing::warn!("cannot give {} bytes back to the kernel: {cause}", extent.len);
    }
}

impl Arena {
    /// One with `len` bytes for blocks.
    pub fn create(len: u64, waker: Arc<mio::Waker>) -> io::Result<Self> {
        Self::open(
            sealed_memory(
                "brokerd-arena",
                len.next_multiple_of(PLACE_BYTES as u64) + ANNEX_BYTES as u64,
            )?,
            waker,
        )
    }

    /// Starts the thread that frees the file's pages and then calls on `waker`.
    pub fn open(file: OwnedFd, waker: Arc<mio::Waker>) -> io::Result<Self> {
        let file = Arc::new(File::from(file));
        let annex_start = file.metadata()?.len().checked_sub(ANNEX_BYTES as u64);
        let annex_start = annex_start.ok_or_else(|| io::Error::other("the arena has no annex"))?;
        let annex = MmapOptions::new().offset(annex_start).len(ANNEX_BYTES).map_raw(&*file)?;
        annex.advise(Advice::DontDump)?;
        let ((to_trim, requests), (done, trimmed)) = (mpsc::channel::<Extent>(), mpsc::channel());
        let shared = Arc::clone(&file);
        thread::Builder::new().name("brokerd-trim".into()).spawn(move || {
            for extent in requests {
                punch(&shared, extent);
                let _ = done.send(extent);
                let _ = waker.wake();
            }
        })?;
        Ok(Self { file, annex, annex_start, to_trim, trimmed })
    }

    /// Opens a description of its own for a client, with a lock that lasts exactly as long.
    ///
    /// The file's mode keeps other users from reopening a read-only one for writing.
    pub fn lend(&self, lease: Lease, is_writable: bool) -> io::Result<OwnedFd> {
        let path = format!("/proc/self/fd/{}", self.file.as_raw_fd());
        let file = File::options().read(true).write(is_writable).open(path)?;
        sys::lock_byte(&file, lease.0)?;
        Ok(file.into())
    }

    /// Whether any process may still see the arena through a lease.
    pub fn is_mapped(&self, lease: Lease) -> bool {
        sys::is_byte_locked(&self.file, lease.0).unwrap_or(true)
    }

    /// For the thread that copies payloads to the disk.
    pub fn share(&self) -> Arc<File> {
        Arc::clone(&self.file)
    }

    pub fn read(&self, extent: Extent) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; extent.len as usize];
        self.file.read_exact_at(&mut bytes, extent.start).map(|()| bytes)
    }

    pub fn write(&self, start: u64, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all_at(bytes, start)
    }

    pub fn place(&self, index: u32) -> &Place {
        annex::place(&self.annex, index)
    }

    /// A place is small, so this need not wait for the thread.
    pub fn clear_place(&self, index: u32) {
        let len = PLACE_BYTES as u64;
        punch(&self.file, Extent { start: self.annex_start + u64::from(index) * len, len });
    }

    pub fn trim(&self, extent: Extent) {
        let _ = self.to_trim.send(extent);
    }

    pub fn next_trimmed(&self) -> Option<Extent> {
        self.trimmed.try_recv().ok()
    }

    pub fn resident_bytes(&self) -> u64 {
        self.file.metadata().map_or(0, |metadata| metadata.blocks() * 512)
    }
}

impl AsFd for Arena {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
