//! Reading a log back, and telling a torn tail from damage. Nothing here writes.

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use crate::change::Metadata;
use crate::folder::Folder;
use crate::format::{
    BALLAST, BadHeader, HEADER_BYTES, Header, MAX_NUMBER, Piece, Record, VERSION, name_of,
};
use crate::index::{Entry, Index, Location};
use crate::manifest::Manifest;

/// Why a log cannot be read.
#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("{path:?} is damaged at offset {offset}: {what}")]
    Damaged { path: PathBuf, offset: u64, what: &'static str },
    #[error(
        "{path:?} has format version {version} at offset 8, and this brokerd reads up to version \
         {VERSION}"
    )]
    Newer { path: PathBuf, version: u32, may_be_damage: bool },
    #[error("cannot read {path:?}: {cause}")]
    Unreadable { path: PathBuf, cause: io::Error },
}

#[derive(Clone, Copy)]
pub struct Segment {
    pub header: Header,
    /// Where its last record ends.
    pub len: u64,
}

/// Some bytes that hold no record.
#[derive(Debug, thiserror::Error)]
#[error("{len} bytes at offset {offset} of {path:?}")]
pub struct Gap {
    pub path: PathBuf,
    pub offset: u64,
    pub len: u64,
}

/// What has been read of a log: its segments, and an index of the queues and messages in them.
pub struct Catalog<F> {
    pub(crate) folder: F,
    pub(crate) segments: VecDeque<Segment>,
    /// A log of version 1 has none.
    pub(crate) manifest: Option<Manifest>,
    /// Where the last seal begins. What follows may never have reached the disk.
    pub(crate) sealed: u64,
    pub index: Index,
    /// What was left out: the torn tail, or all that a salvage could not read.
    pub gaps: Vec<Gap>,
    /// The runs of segments that a salvage had to do without.
    pub missing: Vec<RangeInclusive<u64>>,
}

impl<F: Folder> Catalog<F> {
    /// Reads every segment, and refuses all damage but a torn tail.
    pub fn read(folder: F) -> Result<Self, ReadError> {
        let (mut catalog, numbers) = Self::list(folder)?;
        if let Some(run) = catalog.missing.first() {
            return Err(catalog.damaged(*run.start(), 0, "the file is missing"));
        }
        for &number in &numbers {
            let bytes = catalog.bytes_of(number)?;
            let header = match Header::decode(&bytes) {
                Ok(header) if header.number == number => header,
                Err(BadHeader::Newer { version, may_be_damage }) => {
                    let path = catalog.path_of(number);
                    return Err(ReadError::Newer { path, version, may_be_damage });
                }
                _ => return Err(catalog.damaged(number, 0, "its header is wrong")),
            };
            catalog.check_previous_len(header)?;
            catalog.add(header, &bytes, Some(&number) == numbers.last())?;
            catalog.check_manifest()?;
        }
        Ok(catalog)
    }

    /// Reads every record that is whole.
    pub fn read_around_damage(folder: F) -> Result<Self, ReadError> {
        let (mut catalog, numbers) = Self::list(folder)?;
        for number in numbers {
            let bytes = catalog.bytes_of(number)?;
            let header = match Header::decode(&bytes) {
                Ok(header) if header.number == number => header,
                Err(BadHeader::Newer { version, may_be_damage: may_be_damage @ false }) => {
                    let path = catalog.path_of(number);
                    return Err(ReadError::Newer { path, version, may_be_damage });
                }
                _ => Header::guess(&bytes, number),
            };
            for Piece { offset, len, record } in header.pieces(&bytes) {
                match record {
                    Some(record) => {
                        catalog.index.apply(record, Location { segment: number, offset, len });
                    }
                    None => {
                        catalog.note_gap(number, offset, &bytes[offset as usize..][..len as usize])
                    }
                }
            }
            catalog.segments.push_back(Segment { header, len: bytes.len() as u64 });
        }
        Ok(catalog)
    }

    fn list(folder: F) -> Result<(Self, Vec<u64>), ReadError> {
        let names = folder.names();
        let names =
            names.map_err(|cause| ReadError::Unreadable { path: folder.path().into(), cause })?;
        let number_of = |name: &String| {
            let number = name.strip_suffix(".log")?.parse().ok()?;
            (name_of(number) == *name && number < MAX_NUMBER).then_some(number)
        };
        let mut numbers: Vec<u64> = names.iter().filter_map(number_of).collect();
        numbers.sort_unstable();
        let manifest = Manifest::among(&names);
        // The ballast is written after the first segment, and the last segment is never removed. So
        // a ballast without a segment means that someone has deleted them.
        let is_emptied = numbers.is_empty() && names.iter().any(|name| name == BALLAST);
        let required = manifest.map(|manifest| manifest.first..=manifest.last);
        let missing = missing_from(&numbers, required.or(is_emptied.then_some(1..=1)));
        let (segments, index, gaps) = Default::default();
        Ok((Self { folder, segments, manifest, sealed: 0, index, gaps, missing }, numbers))
    }

    fn check_previous_len(&self, header: Header) -> Result<(), ReadError> {
        let Some(&Segment { header: Header { number, .. }, len }) = self.segments.back() else {
            return Ok(());
        };
        if header.previous_len == len {
            return Ok(());
        }
        Err(self.damaged(number, len.min(header.previous_len), "the file has the wrong length"))
    }

    /// Compares the segment that was read last with the manifest.
    fn check_manifest(&self) -> Result<(), ReadError> {
        let Some(&Segment { header, len }) = self.segments.back() else { return Ok(()) };
        match self.manifest {
            None if header.version > 1 => {
                let what = "its manifest is missing, so segments may be too";
                Err(ReadError::Damaged { path: self.folder.path().into(), offset: 0, what })
            }
            Some(manifest) if header.number == manifest.last && len < manifest.last_len => {
                Err(self.damaged(header.number, len, "the file is shorter than its manifest says"))
            }
            _ => Ok(()),
        }
    }

    fn add(&mut self, header: Header, bytes: &[u8], is_last: bool) -> Result<(), ReadError> {
        let (segment, mut end) = (header.number, HEADER_BYTES as u64);
        let (mut pieces, mut defined) = (header.pieces(bytes), BTreeSet::new());
        self.sealed = end;
        while let Some(Piece { offset, len, record: Some(record) }) = pieces.next() {
            match &record {
                Record::Seal => self.sealed = offset,
                Record::Define(definition) => drop(defined.insert(definition.number)),
                _ => {}
            }
            self.index.apply(record, Location { segment, offset, len });
            end = offset + len;
        }
        // Only the last write can be torn, and nothing is sealed until it is synced.
        let rest = &bytes[end as usize..];
        if (!is_last && !rest.is_empty()) || pieces.any(|piece| piece.record == Some(Record::Seal))
        {
            return Err(self.damaged(segment, end, "a record fails its checksum"));
        }
        // Each segment defines every queue. One that did not would be lost with the older segments.
        if self.index.queues.keys().any(|number| !defined.contains(number)) {
            return Err(self.damaged(segment, end, "a queue's definition is missing"));
        }
        self.note_gap(segment, end, rest);
        self.segments.push_back(Segment { header, len: end });
        Ok(())
    }

    /// Trailing zeros are padding, and no loss.
    fn note_gap(&mut self, segment: u64, offset: u64, bytes: &[u8]) {
        if let Some(last) = bytes.iter().rposition(|&byte| byte != 0) {
            self.gaps.push(Gap { path: self.path_of(segment), offset, len: last as u64 + 1 });
        }
    }

    /// The unfinished messages, by their serials.
    pub fn entries(&self) -> Vec<Entry> {
        let mut entries: Vec<Entry> = self.index.messages.values().copied().collect();
        entries.sort_unstable_by_key(|entry| entry.serial);
        entries
    }

    /// A message as it stands now, and its payload, which is read into `buffer`.
    pub fn message<'b>(
        &mut self,
        entry: Entry,
        buffer: &'b mut Vec<u8>,
    ) -> Result<(Metadata, &'b [u8]), ReadError> {
        let moved = match entry.moved {
            Some(location) => Some(self.read_record(location, buffer)?.0),
            None => None,
        };
        let (metadata, payload) = self.read_record(entry.put, buffer)?;
        Ok((moved.unwrap_or(metadata), payload))
    }

    fn read_record<'b>(
        &mut self,
        Location { segment, offset, len }: Location,
        buffer: &'b mut Vec<u8>,
    ) -> Result<(Metadata, &'b [u8]), ReadError> {
        buffer.resize(len as usize, 0);
        let read = self.folder.read_at(&name_of(segment), offset, buffer);
        read.map_err(|cause| ReadError::Unreadable { path: self.path_of(segment), cause })?;
        let position = self.segments.partition_point(|other| other.header.number < segment);
        match self.segments[position].header.piece_at(offset, buffer).and_then(|piece| piece.record)
        {
            Some(Record::Put(metadata, payload)) => Ok((metadata, payload)),
            Some(Record::Move(metadata)) => Ok((metadata, &[])),
            _ => Err(self.damaged(segment, offset, "a record fails its checksum")),
        }
    }

    fn bytes_of(&self, segment: u64) -> Result<Vec<u8>, ReadError> {
        let read = self.folder.read(&name_of(segment));
        read.map_err(|cause| ReadError::Unreadable { path: self.path_of(segment), cause })
    }

    fn path_of(&self, segment: u64) -> PathBuf {
        self.folder.path().join(name_of(segment))
    }

    fn damaged(&self, segment: u64, offset: u64, what: &'static str) -> ReadError {
        ReadError::Damaged { path: self.path_of(segment), offset, what }
    }
}

/// The runs of numbers that are `required`, or lie between others, and are not among `numbers`.
fn missing_from(
    numbers: &[u64],
    required: Option<RangeInclusive<u64>>,
) -> Vec<RangeInclusive<u64>> {
    let (mut next, end) = required.map_or((u64::MAX, 0), RangeInclusive::into_inner);
    let mut runs = Vec::new();
    for &number in numbers {
        if next < number {
            runs.push(next..=number - 1);
        }
        next = number + 1;
    }
    runs.extend((next <= end).then_some(next..=end));
    runs
}
