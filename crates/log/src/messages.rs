//! Reading the unfinished messages of a log.

use std::io;

use rustc_hash::FxHashMap;

use crate::change::Metadata;
use crate::folder::Folder;
use crate::format::{Location, PREFIX_BYTES, Record, SUFFIX_BYTES, name_of};
use crate::scan::{Catalog, ReadError};
use crate::skim::Depth;
use crate::writer::BUFFER_BYTES;

const BAD_RECORD: &str = "a record fails its checksum";

/// An unfinished message.
#[derive(Clone, Copy)]
pub struct Entry {
    pub key: u64,
    pub(crate) put: Location,
}

/// What has been read of a message's payload.
#[derive(Clone, Copy)]
pub enum Payload<'a> {
    Small(&'a [u8]),
    /// One of so many bytes, which is still [to be read](Catalog::read_payload).
    Large(u64),
}

/// Reads a put's payload part by part, and then checks its record.
pub(crate) struct PayloadReader {
    name: String,
    offset: u64,
    checksum: crc32fast::Hasher,
}

impl PayloadReader {
    pub fn new(folder: &mut impl Folder, put: Location) -> io::Result<Self> {
        let (name, offset) = (name_of(put.segment), put.offset + PREFIX_BYTES as u64);
        let mut reader = Self { name, offset, checksum: crc32fast::Hasher::new() };
        reader.read(folder, &mut vec![0; put.head_len() - PREFIX_BYTES])?;
        Ok(reader)
    }

    pub fn read(&mut self, folder: &mut impl Folder, part: &mut [u8]) -> io::Result<()> {
        folder.read_at(&self.name, self.offset, part)?;
        self.offset += part.len() as u64;
        self.checksum.update(part);
        Ok(())
    }

    pub fn verify<F: Folder>(self, catalog: &mut Catalog<F>, put: Location) -> io::Result<()> {
        let mut expected = [0; SUFFIX_BYTES];
        catalog.folder.read_at(&self.name, self.offset, &mut expected)?;
        if self.checksum.finalize().to_le_bytes() == expected {
            return Ok(());
        }
        let damage = catalog.damaged(put.segment, put.offset, BAD_RECORD);
        Err(io::Error::other(format!("{damage}, which `brokerd --salvage` leaves out")))
    }
}

impl<F: Folder> Catalog<F> {
    /// The numbers of the segments.
    pub fn numbers(&self) -> Vec<u64> {
        self.segments.iter().map(|segment| segment.header.number).collect()
    }

    /// The unfinished messages whose puts are in a segment, in the order of those.
    pub fn entries_in(&mut self, number: u64) -> Result<Vec<Entry>, ReadError> {
        let (segment, count) = (self.segment(number), self.index.count_in(number) as usize);
        if count == 0 {
            return Ok(Vec::new());
        }
        let skimmed = self.skim(number, Depth::Heads)?;
        // Of several puts with one key, the last counts.
        let mut puts = FxHashMap::default();
        let pieces = segment.header.pieces(&skimmed.bytes, skimmed.whole_from);
        for piece in pieces.take_while(|piece| piece.offset < segment.len) {
            if let Some(Record::Put(Metadata { key, .. }, _)) = piece.record
                && self.index.segment_of(key) == Some(number)
            {
                puts.insert(key, piece.location(number));
            }
        }
        if puts.len() != count {
            return Err(self.damaged(number, 0, BAD_RECORD));
        }
        let mut entries: Vec<_> = puts.into_iter().map(|(key, put)| Entry { key, put }).collect();
        entries.sort_unstable_by_key(|entry| entry.put.offset);
        Ok(entries)
    }

    /// A message as it stands now. A small payload is read into `buffer`.
    pub fn message<'b>(
        &mut self,
        Entry { key, put }: Entry,
        buffer: &'b mut Vec<u8>,
    ) -> Result<(Metadata, Payload<'b>), ReadError> {
        let moved = match self.index.last_move(key) {
            Some(location) => Some(self.read_record(location, buffer)?.0),
            None => None,
        };
        let (metadata, payload) = self.read_record(put, buffer)?;
        Ok((moved.unwrap_or(metadata), payload))
    }

    /// The same, with all of its payload.
    pub fn whole_message(&mut self, entry: Entry) -> io::Result<(Metadata, Vec<u8>)> {
        match self.message(entry, &mut Vec::new()).map_err(io::Error::other)? {
            (metadata, Payload::Small(bytes)) => Ok((metadata, bytes.into())),
            (metadata, Payload::Large(len)) => {
                let mut bytes = Vec::with_capacity(len as usize);
                self.read_payload(entry.key, len, |_, part| {
                    io::Write::write_all(&mut bytes, part)
                })?;
                Ok((metadata, bytes))
            }
        }
    }

    /// Passes the parts of a large payload to `write`, each with its offset. Only success says that
    /// they were the right ones.
    pub fn read_payload(
        &mut self,
        key: u64,
        len: u64,
        mut write: impl FnMut(u64, &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let put = self.index.large_put(key).filter(|put| put.payload_len == len);
        let put = put.ok_or_else(|| io::Error::other("the log does not have that message"))?;
        let mut reader = PayloadReader::new(&mut self.folder, put)?;
        let mut buffer = vec![0; BUFFER_BYTES.min(len as usize)];
        for start in (0..len).step_by(BUFFER_BYTES) {
            let part = &mut buffer[..BUFFER_BYTES.min((len - start) as usize)];
            reader.read(&mut self.folder, part)?;
            write(start, part)?;
        }
        reader.verify(self, put)
    }

    fn read_record<'b>(
        &mut self,
        location @ Location { segment, offset, len, payload_len }: Location,
        buffer: &'b mut Vec<u8>,
    ) -> Result<(Metadata, Payload<'b>), ReadError> {
        buffer.resize(if location.is_large() { location.head_len() } else { len as usize }, 0);
        let read = self.folder.read_at(&name_of(segment), offset, buffer);
        read.map_err(|cause| ReadError::Unreadable { path: self.path_of(segment), cause })?;
        let record = match location.is_large() {
            true => Record::decode(&buffer[PREFIX_BYTES..]),
            false => {
                self.segment(segment).header.piece_at(offset, buffer, true).and_then(|it| it.record)
            }
        };
        match record {
            Some(Record::Put(metadata, _)) if location.is_large() => {
                Ok((metadata, Payload::Large(payload_len)))
            }
            Some(Record::Put(metadata, payload)) => Ok((metadata, Payload::Small(payload))),
            Some(Record::Move(metadata)) => Ok((metadata, Payload::Small(&[]))),
            _ => Err(self.damaged(segment, offset, BAD_RECORD)),
        }
    }
}
