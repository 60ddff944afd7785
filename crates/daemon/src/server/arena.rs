//! The arena's memory file. The daemon maps only its direct area, and so has no page table for the
//! blocks.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::{Arc, Once, mpsc};
use std::thread;

use brokerd_protocol::shared::direct::DirectRing;
use brokerd_protocol::shared::direct_area::{self, DIRECT_AREA_BYTES, PLACE_BYTES};
use brokerd_protocol::shared::region::sealed_memory;
use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::fs::{FallocateFlags, fallocate};
use rustix::process::{Resource, getrlimit};
use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};

use super::sys;
use crate::config::{BLOCKS_PER_DIRECT_AREA, arena_room};
use brokerd_core::Extent;
use brokerd_units::format_size;

pub(super) struct Arena {
    file: Arc<File>,
    direct_area: MmapRaw,
    len: u64,
    to_trim: mpsc::Sender<Extent>,
    trimmed: mpsc::Receiver<Extent>,
}

/// Names one client's open file description of the arena, and so every mapping made through it.
/// It is the byte of the file that the description keeps locked.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct MappingId(pub u64);

/// Where the kernel cannot do that, as under gVisor, the pages stay and are reused.
fn punch(file: &File, extent: Extent) {
    static WARNING: Once = Once::new();
    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    if let Err(cause) = fallocate(file, flags, extent.start, extent.len) {
        WARNING.call_once(|| tracing::warn!("cannot give free memory back to the kernel: {cause}"));
    }
}

/// The size of a file with `blocks` bytes for blocks, and as much of a direct area as suits our
/// limits.
fn file_len(blocks: u64) -> io::Result<u64> {
    let limit = getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX);
    let Some(left) = limit.checked_sub(blocks) else {
        let [blocks, limit] = [blocks, limit].map(format_size);
        return Err(io::Error::other(format!(
            "its arena needs a file of {blocks} in memory, and `ulimit -f` allows {limit}; raise \
             that, or lower the arena size"
        )));
    };
    let wanted =
        if arena_room("self").is_some() { blocks / BLOCKS_PER_DIRECT_AREA } else { u64::MAX };
    let direct_area = wanted.min(left).min(DIRECT_AREA_BYTES as u64);
    Ok(blocks + direct_area - direct_area % PLACE_BYTES as u64)
}

/// The arena's part that is for blocks ends at a multiple of this, which is whole pages anywhere.
const ALIGNMENT: u64 = 64 << 10;

impl Arena {
    /// One with `len` bytes for blocks.
    pub fn create(len: u64, waker: Arc<mio::Waker>) -> io::Result<Self> {
        let mut secret = [0; 16];
        getrandom(&mut secret, GetRandomFlags::empty())?;
        let name = format!("brokerd-arena-{:032x}", u128::from_le_bytes(secret));
        Self::open(sealed_memory(&name, file_len(len.next_multiple_of(ALIGNMENT))?)?, waker)
    }

    /// How many direct rings it has places for, beyond `len` bytes for blocks. They are the last
    /// ones.
    pub fn places(&self, len: u64) -> usize {
        (self.len - len.next_multiple_of(ALIGNMENT)) as usize / PLACE_BYTES
    }

    /// The file's random name. Knowing it proves that one has had a descriptor of the arena.
    pub fn key(&self) -> Option<String> {
        fs::read_link(self.path()).ok()?.into_os_string().into_string().ok()
    }

    fn path(&self) -> String {
        format!("/proc/self/fd/{}", self.file.as_raw_fd())
    }

    /// Starts the thread that frees the file's pages and then calls on `waker`.
    pub fn open(file: OwnedFd, waker: Arc<mio::Waker>) -> io::Result<Self> {
        let file = Arc::new(File::from(file));
        let len = file.metadata()?.len();
        let direct_area = MmapOptions::new()
            .offset(len.saturating_sub(DIRECT_AREA_BYTES as u64))
            .map_raw(&*file)?;
        direct_area.advise(Advice::DontDump)?;
        let ((to_trim, requests), (done, trimmed)) = (mpsc::channel::<Extent>(), mpsc::channel());
        let shared = Arc::clone(&file);
        thread::Builder::new().name("brokerd-trim".into()).spawn(move || {
            for extent in requests {
                punch(&shared, extent);
                let _ = done.send(extent);
                let _ = waker.wake();
            }
        })?;
        Ok(Self { file, direct_area, len, to_trim, trimmed })
    }

    /// Opens a description of its own for a client, with a lock that lasts exactly as long.
    ///
    /// The file's mode keeps other users from reopening a read-only one for writing.
    pub fn lend(&self, mapping_id: MappingId, is_writable: bool) -> io::Result<OwnedFd> {
        let file = File::options().read(true).write(is_writable).open(self.path())?;
        sys::lock_byte(&file, mapping_id.0)?;
        Ok(file.into())
    }

    /// Whether any process may still see the arena through the description with this id.
    pub fn is_mapped(&self, mapping_id: MappingId) -> bool {
        sys::is_byte_locked(&self.file, mapping_id.0).unwrap_or(true)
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

    pub fn place(&self, index: u32) -> &DirectRing {
        direct_area::place(&self.direct_area, index)
    }

    /// Frees a direct ring's pages. They are few, so the loop does it without the trimming thread.
    pub fn clear_place(&self, index: u32) {
        let start = self.len - direct_area::distance_from_end(index) as u64;
        punch(&self.file, Extent { start, len: PLACE_BYTES as u64 });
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
