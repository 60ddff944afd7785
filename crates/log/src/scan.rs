//! Reading a log back, and telling a torn tail from damage. Nothing here writes.

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use crate::folder::Folder;
use crate::format::{
    BALLAST, BadHeader, HEADER_BYTES, Header, Location, MAX_NUMBER, Record, VERSION, name_of,
};
use crate::index::Index;
use crate::manifest::Manifest;
use crate::skim::{Depth, Skimmed, skim};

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
    /// Whether large payloads are read too.
    is_thorough: bool,
    pub index: Index,
    /// What was left out: the torn tail, or all that a salvage could not read.
    pub gaps: Vec<Gap>,
    /// The runs of segments that a salvage had to do without.
    pub missing: Vec<RangeInclusive<u64>>,
}

impl<F: Folder> Catalog<F> {
    /// How many bytes its records take.
    pub fn size(&self) -> u64 {
        self.segments.iter().map(|segment| segment.len).sum()
    }

    /// Reads all but the large payloads, and refuses any damage there but a torn tail.
    pub fn read(folder: F) -> Result<Self, ReadError> {
        Self::scan(folder, false)
    }

    /// The same, with the large payloads.
    pub fn verify(folder: F) -> Result<Self, ReadError> {
        Self::scan(folder, true)
    }

    fn scan(folder: F, is_thorough: bool) -> Result<Self, ReadError> {
        let (mut catalog, numbers) = Self::list(folder, is_thorough)?;
        if let Some(run) = catalog.missing.first() {
            return Err(catalog.damaged(*run.start(), 0, "the file is missing"));
        }
        for &number in &numbers {
            let is_last = Some(&number) == numbers.last();
            let skimmed =
                catalog.skim(number, if is_last { Depth::Unsealed } else { Depth::Heads })?;
            let header = match Header::decode(&skimmed.bytes) {
                Ok(header) if header.number == number => header,
                Err(BadHeader::Newer { version, may_be_damage }) => {
                    let path = catalog.path_of(number);
                    return Err(ReadError::Newer { path, version, may_be_damage });
                }
                _ => return Err(catalog.damaged(number, 0, "its header is wrong")),
            };
            catalog.check_previous_len(header)?;
            catalog.add(header, &skimmed, is_last)?;
            catalog.check_manifest()?;
        }
        Ok(catalog)
    }

    /// Reads every record that is whole.
    pub fn read_around_damage(folder: F) -> Result<Self, ReadError> {
        let (mut catalog, numbers) = Self::list(folder, true)?;
        for number in numbers {
            let bytes = catalog.skim(number, Depth::Whole)?.bytes;
            let header = match Header::decode(&bytes) {
                Ok(header) if header.number == number => header,
                Err(BadHeader::Newer { version, may_be_damage: may_be_damage @ false }) => {
                    let path = catalog.path_of(number);
                    return Err(ReadError::Newer { path, version, may_be_damage });
                }
                _ => Header::guess(&bytes, number),
            };
            for piece in header.pieces(&bytes, 0) {
                let location @ Location { offset, len, .. } = piece.location(number);
                match piece.record {
                    Some(record) => catalog.index.apply(record, location),
                    None if offset + len == bytes.len() as u64 => {
                        catalog.note_tail(number, offset, &bytes[offset as usize..])
                    }
                    None => catalog.gaps.push(Gap { path: catalog.path_of(number), offset, len }),
                }
            }
            catalog.segments.push_back(Segment { header, len: bytes.len() as u64 });
        }
        Ok(catalog)
    }

    fn list(folder: F, is_thorough: bool) -> Result<(Self, Vec<u64>), ReadError> {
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
        Ok((
            Self { folder, segments, manifest, sealed: 0, is_thorough, index, gaps, missing },
            numbers,
        ))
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

    fn add(&mut self, header: Header, skimmed: &Skimmed, is_last: bool) -> Result<(), ReadError> {
        let Skimmed { bytes, whole_from } = skimmed;
        let (segment, mut end) = (header.number, HEADER_BYTES as u64);
        let (mut pieces, mut defined) = (header.pieces(bytes, *whole_from), BTreeSet::new());
        self.sealed = end;
        while let Some(piece) = pieces.next()
            && let location = piece.location(segment)
            && let Some(record) = piece.record
        {
            match &record {
                Record::Seal => self.sealed = location.offset,
                other => defined.extend(other.defined()),
            }
            self.index.apply(record, location);
            end = location.offset + location.len;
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
        self.note_tail(segment, end, rest);
        self.segments.push_back(Segment { header, len: end });
        Ok(())
    }

    /// Trailing zeros are padding, and no loss.
    fn note_tail(&mut self, segment: u64, offset: u64, bytes: &[u8]) {
        if let Some(last) = bytes.iter().rposition(|&byte| byte != 0) {
            self.gaps.push(Gap { path: self.path_of(segment), offset, len: last as u64 + 1 });
        }
    }

    pub(crate) fn segment(&self, number: u64) -> Segment {
        self.segments[self.segments.partition_point(|other| other.header.number < number)]
    }

    pub(crate) fn skim(&mut self, segment: u64, depth: Depth) -> Result<Skimmed, ReadError> {
        let depth = if self.is_thorough { Depth::Whole } else { depth };
        let read = skim(&mut self.folder, &name_of(segment), depth);
        read.map_err(|cause| ReadError::Unreadable { path: self.path_of(segment), cause })
    }

    pub(crate) fn path_of(&self, segment: u64) -> PathBuf {
        self.folder.path().join(name_of(segment))
    }

    pub(crate) fn damaged(&self, segment: u64, offset: u64, what: &'static str) -> ReadError {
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
