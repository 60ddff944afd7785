//! Turns records into few, large writes.

use std::io;

use crate::folder::Folder;
use crate::format::{Header, Location, Record};

/// Small enough to stay in the processor's cache between the checksum and the write.
pub const BUFFER_BYTES: usize = 256 << 10;

/// Fills a buffer with the arena's bytes from an offset.
pub type ReadArena<'a> = &'a dyn Fn(u64, &mut [u8]) -> io::Result<()>;

/// Appends to one file. Nothing is sure to be written until [`flush`](Self::flush).
pub struct Writer {
    name: String,
    header: Header,
    /// Where the buffer belongs in the file.
    offset: u64,
    buffer: Vec<u8>,
    fields: Vec<u8>,
}

impl Writer {
    pub fn new(name: String, header: Header, offset: u64) -> Self {
        let mut buffer = Vec::new();
        if offset == 0 {
            header.encode(&mut buffer);
        }
        Self { name, header, offset, buffer, fields: Vec::new() }
    }

    pub fn end(&self) -> u64 {
        self.offset + self.buffer.len() as u64
    }

    pub fn add(&mut self, folder: &mut impl Folder, record: &Record<'_>) -> io::Result<Location> {
        let payload = if let Record::Put(_, payload) = record { *payload } else { &[] };
        let copy = |_: &mut _, start: u64, part: &mut [u8]| {
            part.copy_from_slice(&payload[start as usize..][..part.len()]);
            Ok(())
        };
        self.add_from(folder, record, payload.len() as u64, copy)
    }

    /// Adds a record whose payload `read` gives, part by part and with the offset of each.
    pub fn add_from<F: Folder>(
        &mut self,
        folder: &mut F,
        record: &Record<'_>,
        payload_len: u64,
        mut read: impl FnMut(&mut F, u64, &mut [u8]) -> io::Result<()>,
    ) -> io::Result<Location> {
        let (offset, mut checksum) = (self.end(), crc32fast::Hasher::new());
        self.fields.clear();
        record.encode_fields(payload_len, &mut self.fields);
        checksum.update(&self.fields);
        self.header.encode_prefix(offset, self.fields.len() as u64 + payload_len, &mut self.buffer);
        self.buffer.extend(&self.fields);
        for start in (0..payload_len).step_by(BUFFER_BYTES) {
            let used = self.buffer.len();
            self.buffer.resize(used + BUFFER_BYTES.min((payload_len - start) as usize), 0);
            read(folder, start, &mut self.buffer[used..])?;
            checksum.update(&self.buffer[used..]);
            self.flush_if_full(folder)?;
        }
        self.buffer.extend(checksum.finalize().to_le_bytes());
        self.flush_if_full(folder)?;
        Ok(Location { segment: self.header.number, offset, len: self.end() - offset, payload_len })
    }

    fn flush_if_full(&mut self, folder: &mut impl Folder) -> io::Result<()> {
        if self.buffer.len() < BUFFER_BYTES { Ok(()) } else { self.flush(folder) }
    }

    pub fn flush(&mut self, folder: &mut impl Folder) -> io::Result<()> {
        folder.write_at(&self.name, self.offset, &self.buffer)?;
        self.offset = self.end();
        self.buffer.clear();
        Ok(())
    }
}
