//! Reading a log back, and telling a torn tail from damage. Nothing here writes.

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use super::folder::Folder;
use super::format::{BadHeader, HEADER_BYTES, Header, MAX_NUMBER, Piece, Record, VERSION};
use super::index::{Entry, Index, Place};
use super::manifest::Manifest;
use super::reclaim::BALLAST;
use crate::Metadata;

/// Why a log cannot be read.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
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

pub fn name_of(segment: u64) -> String {
    format!("{segment:016}.log")
}

/// Some bytes that hold no record.
#[derive(Debug, thiserror::Error)]
#[error("{len} bytes at offset {offset} of {path:?}")]
pub struct Gap {
    pub path: PathBuf,
    pub offset: u64,
    pub len: u64,
}

/// All that a log holds.
pub struct Shelf<F> {
    pub(super) folder: F,
    pub(super) segments: VecDeque<Segment>,
    /// A log of version 1 has none.
    pub(super) manifest: Option<Manifest>,
    /// Where the last seal begins. What follows may never have reached the disk.
    pub(super) sealed: u64,
    pub index: Index,
    /// What was left out: the torn tail, or all that a salvage could not read.
    pub gaps: Vec<Gap>,
    /// The runs of segments that a salvage had to do without.
    pub missing: Vec<RangeInclusive<u64>>,
}

impl<F: Folder> Shelf<F> {
    /// Reads every segment, and refuses all damage but a torn tail.
    pub fn read(folder: F) -> Result<Self, Fault> {
        let (mut shelf, numbers) = Self::list(folder)?;
        if let Some(run) = shelf.missing.first() {
            return Err(shelf.damaged(*run.start(), 0, "the file is missing"));
        }
        for &number in &numbers {
            let bytes = shelf.bytes_of(number)?;
            let header = match Header::decode(&bytes) {
                Ok(header) if header.number == number => header,
                Err(BadHeader::Newer { version, may_be_damage }) => {
                    let path = shelf.path_of(number);
                    return Err(Fault::Newer { path, version, may_be_damage });
                }
                _ => return Err(shelf.damaged(number, 0, "its header is wrong")),
            };
            shelf.check_sequel(header)?;
            shelf.add(header, &bytes, Some(&number) == numbers.last())?;
            shelf.check_manifest()?;
        }
        Ok(shelf)
    }

    /// Reads every record that is whole.
    pub fn read_around_damage(folder: F) -> Result<Self, Fault> {
        let (mut shelf, numbers) = Self::list(folder)?;
        for number in numbers {
            let bytes = shelf.bytes_of(number)?;
            let header = match Header::decode(&bytes) {
                Ok(header) if header.number == number => header,
                Err(BadHeader::Newer { version, may_be_damage: may_be_damage @ false }) => {
                    let path = shelf.path_of(number);
                    return Err(Fault::Newer { path, version, may_be_damage });
                }
                _ => Header::guess(&bytes, number),
            };
            for Piece { offset, len, record } in header.pieces(&bytes) {
                match record {
                    Some(record) => {
                        shelf.index.apply(record, Place { segment: number, offset, len });
                    }
                    None => {
                        shelf.note_gap(number, offset, &bytes[offset as usize..][..len as usize])
                    }
                }
            }
            shelf.segments.push_back(Segment { header, len: bytes.len() as u64 });
        }
        Ok(shelf)
    }

    fn list(folder: F) -> Result<(Self, Vec<u64>), Fault> {
        let names = folder.names();
        let names =
            names.map_err(|cause| Fault::Unreadable { path: folder.path().into(), cause })?;
        let number_of = |name: &String| {
            let number = name.strip_suffix(".log")?.parse().ok()?;
            (name_of(number) == *name && number < MAX_NUMBER).then_some(number)
        };
        let mut numbers: Vec<u64> = names.iter().filter_map(number_of).collect();
        numbers.sort_unstable();
        let manifest = Manifest::among(&names);
        // The ballast is laid after the first segment, and a log never loses its only one.
        let is_emptied = numbers.is_empty() && names.iter().any(|name| name == BALLAST);
        let required = manifest.map(|manifest| manifest.first..=manifest.last);
        let missing = missing_from(&numbers, required.or(is_emptied.then_some(1..=1)));
        let (segments, index, gaps) = Default::default();
        Ok((Self { folder, segments, manifest, sealed: 0, index, gaps, missing }, numbers))
    }

    fn check_sequel(&self, header: Header) -> Result<(), Fault> {
        let Some(&Segment { header: Header { number, .. }, len }) = self.segments.back() else {
            return Ok(());
        };
        if header.previous_len == len {
            return Ok(());
        }
        Err(self.damaged(number, len.min(header.previous_len), "the file has the wrong length"))
    }

    /// Compares the segment that was read last with the manifest.
    fn check_manifest(&self) -> Result<(), Fault> {
        let Some(&Segment { header, len }) = self.segments.back() else { return Ok(()) };
        match self.manifest {
            None if header.version > 1 => {
                let what = "its manifest is missing, so segments may be too";
                Err(Fault::Damaged { path: self.folder.path().into(), offset: 0, what })
            }
            Some(manifest) if header.number == manifest.last && len < manifest.last_len => {
                Err(self.damaged(header.number, len, "the file is shorter than its manifest says"))
            }
            _ => Ok(()),
        }
    }

    fn add(&mut self, header: Header, bytes: &[u8], is_last: bool) -> Result<(), Fault> {
        let (segment, mut end) = (header.number, HEADER_BYTES as u64);
        let (mut pieces, mut defined) = (header.pieces(bytes), BTreeSet::new());
        self.sealed = end;
        while let Some(Piece { offset, len, record: Some(record) }) = pieces.next() {
            match &record {
                Record::Seal => self.sealed = offset,
                Record::Define(definition) => drop(defined.insert(definition.number)),
                _ => {}
            }
            self.index.apply(record, Place { segment, offset, len });
            end = offset + len;
        }
        // Only the last write can be torn, and nothing is sealed until it is synced.
        let rest = &bytes[end as usize..];
        if (!is_last && !rest.is_empty()) || pieces.any(|piece| piece.record == Some(Record::Seal))
        {
            return Err(self.damaged(segment, end, "a record fails its checksum"));
        }
        // Such a queue would go, and its messages with it, when the older segments do.
        if self.index.queues.keys().any(|number| !defined.contains(number)) {
            return Err(self.damaged(segment, end, "a queue's definition is missing"));
        }
        self.note_gap(segment, end, rest);
        self.segments.push_back(Segment { header, len: end });
        Ok(())
    }

    /// Zeros are only room that was made ahead.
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
    ) -> Result<(Metadata, &'b [u8]), Fault> {
        let moved = match entry.moved {
            Some(place) => Some(self.standing_at(place, buffer)?.0),
            None => None,
        };
        let (metadata, payload) = self.standing_at(entry.put, buffer)?;
        Ok((moved.unwrap_or(metadata), payload))
    }

    fn standing_at<'b>(
        &mut self,
        Place { segment, offset, len }: Place,
        buffer: &'b mut Vec<u8>,
    ) -> Result<(Metadata, &'b [u8]), Fault> {
        buffer.resize(len as usize, 0);
        let read = self.folder.read_at(&name_of(segment), offset, buffer);
        read.map_err(|cause| Fault::Unreadable { path: self.path_of(segment), cause })?;
        let position = self.segments.partition_point(|other| other.header.number < segment);
        match self.segments[position].header.piece_at(offset, buffer).and_then(|piece| piece.record)
        {
            Some(Record::Put(metadata, payload)) => Ok((metadata, payload)),
            Some(Record::Move(metadata)) => Ok((metadata, &[])),
            _ => Err(self.damaged(segment, offset, "a record fails its checksum")),
        }
    }

    fn bytes_of(&self, segment: u64) -> Result<Vec<u8>, Fault> {
        let read = self.folder.read(&name_of(segment));
        read.map_err(|cause| Fault::Unreadable { path: self.path_of(segment), cause })
    }

    fn path_of(&self, segment: u64) -> PathBuf {
        self.folder.path().join(name_of(segment))
    }

    fn damaged(&self, segment: u64, offset: u64, what: &'static str) -> Fault {
        Fault::Damaged { path: self.path_of(segment), offset, what }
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
