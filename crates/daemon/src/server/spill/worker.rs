//! What a thread of the spill file does.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, mpsc};

use brokerd_core::{Extent, Source, Spilled, Transfer, Transferred};
use rustix::fs::{FallocateFlags, fallocate};

use super::SharedFile;
use super::directory::check_room;

/// Bytes pass through a buffer of this size, which stays in the processor's cache.
const BUFFER_BYTES: usize = 256 << 10;

/// Writes are synced once there are no more, or after so many bytes.
const GROUP_BYTES: u64 = 16 << 20;

pub enum Order {
    Transfer(u64, Transfer),
    Free(Extent),
}

#[derive(Clone)]
pub struct Worker {
    pub arena: Arc<File>,
    pub file: SharedFile,
    pub report_to: mpsc::Sender<Transferred>,
    pub waker: Arc<mio::Waker>,
}

impl Worker {
    pub fn run(&self, orders: &mpsc::Receiver<Order>) {
        let (mut buffer, mut unsynced, mut unsynced_bytes) = (vec![0; BUFFER_BYTES], Vec::new(), 0);
        loop {
            let order = match unsynced.is_empty() {
                true => orders.recv().ok(),
                false => orders.try_recv().ok(),
            };
            match order {
                None if unsynced.is_empty() => return,
                None => unsynced_bytes = GROUP_BYTES,
                Some(Order::Free(extent)) => self.free(extent),
                Some(Order::Transfer(number, transfer)) => {
                    let outcome =
                        self.carry_out(&transfer, &mut buffer).map_err(|it| it.to_string());
                    let report =
                        Transferred { number, outcome: outcome.map(|it| (it.0, it.1.into())) };
                    match written_by(&transfer) {
                        Some(len) => {
                            unsynced.push(report);
                            unsynced_bytes += len;
                        }
                        None => self.report([report]),
                    }
                }
            }
            if unsynced_bytes >= GROUP_BYTES {
                // A disk may fail long after a write has returned, and the memory is freed next.
                if let Err(cause) = self.file().and_then(File::sync_data) {
                    unsynced.iter_mut().for_each(|it| it.outcome = Err(cause.to_string()));
                }
                self.report(unsynced.drain(..));
                unsynced_bytes = 0;
            }
        }
    }

    pub fn report(&self, reports: impl IntoIterator<Item = Transferred>) {
        reports.into_iter().for_each(|report| _ = self.report_to.send(report));
        let _ = self.waker.wake();
    }

    fn file(&self) -> io::Result<&File> {
        self.file.get().ok_or_else(|| io::Error::other("the spill file has been lost"))
    }

    fn free(&self, Extent { start, len }: Extent) {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        // Where a file system cannot do that, the space is used again.
        let _ = self.file().map(|file| fallocate(file, flags, start, len));
    }

    /// Returns the checksum, and the bytes if those were asked for.
    fn carry_out(&self, transfer: &Transfer, buffer: &mut [u8]) -> io::Result<(u32, Vec<u8>)> {
        let file = self.file()?;
        written_by(transfer).map_or(Ok(()), |len| check_room(file, len))?;
        match *transfer {
            Transfer::SpillBlock { from, to } => {
                Ok((copy(&self.arena, from, file, to, buffer)?, Vec::new()))
            }
            Transfer::SpillBytes { ref bytes, to } => {
                file.write_all_at(bytes, to).map(|()| (crc32fast::hash(bytes), Vec::new()))
            }
            Transfer::RecallBlock { from: Source::Log { .. }, .. } => {
                unreachable!("the durable log has its own thread")
            }
            Transfer::RecallBlock { from: Source::File(from), to } => {
                Ok((verify(from, copy(file, from.extent, &self.arena, to, buffer)?)?, Vec::new()))
            }
            Transfer::RecallBytes { from } => {
                let mut bytes = vec![0; from.extent.len as usize];
                file.read_exact_at(&mut bytes, from.extent.start)?;
                Ok((verify(from, crc32fast::hash(&bytes))?, bytes))
            }
        }
    }
}

fn written_by(transfer: &Transfer) -> Option<u64> {
    match transfer {
        Transfer::SpillBlock { from, .. } => Some(from.len),
        Transfer::SpillBytes { bytes, .. } => Some(bytes.len() as u64),
        Transfer::RecallBlock { .. } | Transfer::RecallBytes { .. } => None,
    }
}

/// Returns the checksum of what it has copied.
fn copy(source: &File, from: Extent, target: &File, to: u64, buffer: &mut [u8]) -> io::Result<u32> {
    let mut checksum = crc32fast::Hasher::new();
    for done in (0..from.len).step_by(BUFFER_BYTES) {
        let chunk = &mut buffer[..(from.len - done).min(BUFFER_BYTES as u64) as usize];
        source.read_exact_at(chunk, from.start + done)?;
        checksum.update(chunk);
        target.write_all_at(chunk, to + done)?;
    }
    Ok(checksum.finalize())
}

fn verify(Spilled { extent, checksum }: Spilled, found: u32) -> io::Result<u32> {
    let Extent { start, len } = extent;
    let damage =
        || io::Error::other(format!("the {len} bytes at {start} of the spill file are damaged"));
    Some(found).filter(|&found| found == checksum).ok_or_else(damage)
}
