//! A memory file to which bytes are appended, all or nothing, whenever the process dies.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering};

use memmap2::{Advice, MmapMut, RemapOptions};

use super::crash_point;

/// The head is one word: the length of the contents, above a bit for the owner's use.
const HEAD_BYTES: usize = 8;

/// Only the pages that are written to cost memory.
const LEAST_BYTES: usize = 8 << 20;

pub(super) struct LogMemory {
    file: File,
    map: MmapMut,
    len: usize,
    bit: bool,
}

impl LogMemory {
    /// An empty file has no contents, and its bit is clear.
    pub fn open(file: File) -> io::Result<Self> {
        if file.metadata()?.len() == 0 {
            file.set_len(LEAST_BYTES as u64)?;
        }
        // SAFETY: only the running daemon maps or resizes this file. The manager merely keeps it.
        let map = unsafe { MmapMut::map_mut(&file) }?;
        // It holds payloads. The advice stays with the mapping when that is resized.
        map.advise(Advice::DontDump)?;
        let head = map.first_chunk().map_or(u64::MAX, |head| u64::from_ne_bytes(*head));
        let len = (head >> 1) as usize;
        if len > map.len().saturating_sub(HEAD_BYTES) {
            return Err(io::Error::other("the journal is shorter than it says"));
        }
        Ok(Self { file, map, len, bit: head & 1 == 1 })
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    #[inline]
    pub fn contents(&self) -> &[u8] {
        &self.map[HEAD_BYTES..][..self.len]
    }

    pub fn bit(&self) -> bool {
        self.bit
    }

    /// Appends what `write` puts at the start of `room` bytes, whose length it returns.
    #[inline]
    pub fn append(&mut self, room: usize, write: impl FnOnce(&mut [u8]) -> usize) {
        let start = HEAD_BYTES + self.len;
        if start + room > self.map.len() {
            // A daemon that went on without its journal would recover into a wrong state.
            self.resize(2 * (start + room)).expect("the journal can grow");
        }
        self.len += write(&mut self.map[start..start + room]);
        self.commit();
    }

    /// Empties it and flips its bit, in one step. It keeps the memory for about `room` bytes.
    pub fn flip(&mut self, room: usize) {
        (self.len, self.bit) = (0, !self.bit);
        self.commit();
        let wanted = LEAST_BYTES.max(2 * room);
        if self.map.len() > 2 * wanted {
            let _ = self.resize(wanted);
        }
    }

    #[inline]
    fn commit(&mut self) {
        crash_point();
        // SAFETY: the mapping is page aligned and longer than a word, and is borrowed exclusively.
        let head = unsafe { AtomicU64::from_ptr(self.map.as_mut_ptr().cast()) };
        head.store((self.len as u64) << 1 | u64::from(self.bit), Ordering::Release);
        // The step that an entry announces must not begin before the entry is committed.
        std::sync::atomic::compiler_fence(Ordering::SeqCst);
        crash_point();
    }

    #[cold]
    fn resize(&mut self, len: usize) -> io::Result<()> {
        self.file.set_len(len.max(self.map.len()) as u64)?;
        // SAFETY: the file is at least this long, and nothing borrows from the old mapping.
        unsafe { self.map.remap(len, RemapOptions::new().may_move(true)) }?;
        self.file.set_len(len as u64)
    }
}
