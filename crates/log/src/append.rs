//! Appending to the last segment, starting the next one, and repairing the end after a failure.

use std::collections::VecDeque;
use std::io;

use crate::change::Change;
use crate::folder::Folder;
use crate::format::{BALLAST, DRAFT, Header, Location, Record, VERSION, name_of};
use crate::manifest::Manifest;
use crate::messages::Entry;
use crate::scan::{Catalog, Segment};
use crate::writer::Writer;

/// A segment that has grown by this much is followed by a new one.
pub const SEGMENT_BYTES: u64 = 16 << 20;

/// Zeros written ahead of small groups. A sync that does not grow its file is much quicker.
static PADDING: [u8; 128 << 10] = [0; 128 << 10];

pub struct Log<F> {
    pub catalog: Catalog<F>,
    salt: u32,
    pub(crate) segment_bytes: u64,
    /// The changes that are yet to be written.
    pub(crate) pending: Vec<Change>,
    pub(crate) tail: Tail,
    /// How much of the last segment is synced, and how long its file is.
    synced: u64,
    padded: u64,
    /// The bytes of the header and the queues' definitions that begin the last segment, if this
    /// process made it.
    pub(crate) preamble: u64,
    /// The bytes of the last group. Reclaiming works in proportion, so as not to fall behind.
    pub(crate) last_group: u64,
    /// The messages of the oldest segment that reclaiming has yet to come to.
    pub(crate) to_copy: VecDeque<Entry>,
    pub(crate) has_ballast: bool,
    is_manifest_synced: bool,
}

/// The state of the last segment's end.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Tail {
    Sealed,
    /// Synced, and not yet sealed.
    Synced,
    /// Not known: after a start or a failed write, anything may lie beyond its last record.
    Unknown,
    /// It must not grow: the next segment may exist, with this one's length in its header.
    Closed,
}

impl<F: Folder> Log<F> {
    /// Goes on from what has been read. `salt` should be random.
    pub fn new(catalog: Catalog<F>, salt: u32, segment_bytes: u64) -> Self {
        let tail = if catalog.segments.is_empty() { Tail::Closed } else { Tail::Unknown };
        Self {
            synced: catalog.sealed,
            catalog,
            salt,
            segment_bytes,
            pending: Vec::new(),
            tail,
            padded: 0,
            preamble: 0,
            last_group: 0,
            to_copy: VecDeque::new(),
            has_ballast: false,
            is_manifest_synced: false,
        }
    }

    /// Marks what is synced, so that damage there cannot pass for a torn tail. The seal itself is
    /// not synced, since losing it loses no change.
    pub fn seal(&mut self) {
        if self.tail == Tail::Synced
            && let Some(last) = self.catalog.segments.back_mut()
        {
            let (folder, mut writer) = (&mut self.catalog.folder, last.writer());
            // The next group overwrites a seal that has failed.
            if writer.add(folder, &Record::Seal).and_then(|_| writer.flush(folder)).is_ok() {
                (last.len, self.tail) = (writer.end(), Tail::Sealed);
            }
        }
    }

    /// Leaves nothing but synced records: no padding, and no torn tail.
    pub fn tidy(&mut self) -> io::Result<()> {
        if self.tail == Tail::Unknown {
            self.truncate_tail()?;
        }
        self.seal();
        let is_tidy = |last: &Segment| self.synced == last.len && self.padded == last.len;
        if self.catalog.segments.back().is_none_or(is_tidy) { Ok(()) } else { self.truncate_tail() }
    }

    /// Tidies, and records the log's length, so that a copy which is cut short is refused.
    pub fn close(&mut self) -> io::Result<()> {
        self.tidy()?;
        match (self.catalog.segments.front(), self.catalog.segments.back()) {
            (Some(first), Some(last)) if last.header.version == VERSION => {
                self.require_from(first.header.number)
            }
            _ => Ok(()),
        }
    }

    /// Appends what `write` writes and syncs it, or else leaves the log as it was.
    pub(crate) fn append<'r>(
        &mut self,
        write: impl FnOnce(
            &mut Catalog<F>,
            &mut Writer,
            &mut Vec<(Record<'r>, Location)>,
        ) -> io::Result<()>,
    ) -> io::Result<()> {
        let Segment { header, len: start } = self.open_segment()?;
        let (name, mut written) = (name_of(header.number), Vec::new());
        let mut writer = Writer::new(name.clone(), header, start);
        let outcome = write(&mut self.catalog, &mut writer, &mut written).and_then(|()| {
            writer.flush(&mut self.catalog.folder)?;
            self.pad(&name, start, writer.end());
            self.catalog.folder.sync(&name)
        });
        if outcome.is_err() {
            self.distrust_tail();
            if self.truncate_tail().is_ok() {
                self.seal();
            }
            return outcome;
        }
        self.set_len(writer.end());
        (self.synced, self.last_group) = (writer.end(), writer.end() - start);
        self.tail = Tail::Synced;
        written
            .into_iter()
            .for_each(|(record, location)| self.catalog.index.apply(record, location));
        Ok(())
    }

    fn pad(&mut self, name: &str, start: u64, end: u64) {
        let len = PADDING.len().min(self.segment_bytes as usize / 8);
        if end >= self.padded && end - start < len as u64 / 4 {
            // Padding only saves time, so it may fail on a disk that is nearly full.
            let _ = self.catalog.folder.write_at(name, end, &PADDING[..len]);
            self.padded = end + len as u64;
        }
    }

    /// After a failed write or sync, nothing beyond the last good sync can be trusted.
    fn distrust_tail(&mut self) {
        self.set_len(self.synced);
        self.tail = Tail::Unknown;
    }

    fn set_len(&mut self, len: u64) {
        if let Some(last) = self.catalog.segments.back_mut() {
            last.len = len;
        }
    }

    /// Ends the last segment's file with its last record, and syncs it.
    pub(crate) fn truncate_tail(&mut self) -> io::Result<()> {
        let Some(&Segment { header, len }) = self.catalog.segments.back() else { return Ok(()) };
        let (folder, name) = (&mut self.catalog.folder, name_of(header.number));
        if self.tail != Tail::Unknown {
            let outcome = folder.truncate(&name, len).and_then(|()| folder.sync(&name));
            outcome.inspect_err(|_| self.distrust_tail())?;
        } else {
            // What an earlier process has left is written again: after a failed sync, the kernel
            // takes pages for clean that never reached the disk.
            let mut inherited = vec![0; (len - self.synced) as usize];
            folder.read_at(&name, self.synced, &mut inherited)?;
            folder.truncate(&name, len)?;
            folder.write_at(&name, self.synced, &inherited)?;
            folder.sync(&name)?;
            folder.sync_names()?;
            self.tail = Tail::Synced;
        }
        (self.synced, self.padded) = (len, len);
        Ok(())
    }

    /// The segment to append to. This repairs the last one's end or starts a new one, if need be.
    pub(crate) fn open_segment(&mut self) -> io::Result<Segment> {
        if self.tail == Tail::Unknown {
            self.truncate_tail()?;
        }
        match self.catalog.segments.back() {
            Some(&last)
                if self.tail != Tail::Closed
                    && last.header.version == VERSION
                    && last.len < self.preamble + self.segment_bytes =>
            {
                self.update_manifest().map(|()| last)
            }
            _ => self.roll().inspect(|_| self.write_ballast()),
        }
    }

    /// Starts a segment. It repeats every queue's definition, so that older segments can go.
    pub(crate) fn roll(&mut self) -> io::Result<Segment> {
        self.tidy()?;
        // A segment of this version must never be found without a manifest.
        self.update_manifest()?;
        let Catalog { folder, segments, index, .. } = &mut self.catalog;
        let (number, previous_len) =
            segments.back().map_or((1, 0), |last| (last.header.number + 1, last.len));
        let header = Header { version: VERSION, salt: self.salt, number, previous_len };
        let mut writer = Writer::new(DRAFT.into(), header, 0);
        let mut draft = || {
            folder.create(DRAFT)?;
            for definition in index.queues.values() {
                writer.add(folder, &Record::Define(definition.clone()))?;
            }
            writer.add(folder, &Record::Seal)?;
            writer.flush(folder)?;
            folder.sync(DRAFT)
        };
        if let Err(cause) = draft() {
            let _ = folder.remove(DRAFT);
            return Err(cause);
        }
        self.tail = Tail::Closed;
        folder.rename(DRAFT, &name_of(number))?;
        folder.sync_names()?;

        let segment = Segment { header, len: writer.end() };
        segments.push_back(segment);
        (self.synced, self.padded, self.preamble) = (segment.len, segment.len, segment.len);
        self.tail = Tail::Sealed;
        self.update_manifest().map(|()| segment)
    }

    pub(crate) fn write_ballast(&mut self) {
        if !self.has_ballast && !self.catalog.segments.is_empty() {
            // Bytes that a file system cannot compress away.
            let noise =
                (0..self.ballast_bytes() / 4).map(|word| crc32fast::hash(&word.to_le_bytes()));
            let noise: Vec<u8> = noise.flat_map(u32::to_le_bytes).collect();
            let folder = &mut self.catalog.folder;
            let written = folder.create(BALLAST).and_then(|()| folder.write_at(BALLAST, 0, &noise));
            self.has_ballast = written.is_ok();
        }
    }

    pub(crate) fn ballast_bytes(&self) -> u64 {
        (self.segment_bytes / 256).max(4096)
    }

    /// Makes sure that the manifest names the last segment.
    fn update_manifest(&mut self) -> io::Result<()> {
        let last = self.catalog.segments.back().map_or(0, |last| last.header.number);
        if self.is_manifest_synced && self.catalog.manifest.is_some_and(|it| it.last == last) {
            return Ok(());
        }
        self.require_from(self.catalog.segments.front().map_or(1, |first| first.header.number))
    }

    /// Writes a manifest that requires the segments from `first` on, as far as they are synced.
    pub(crate) fn require_from(&mut self, first: u64) -> io::Result<()> {
        let Catalog { folder, segments, manifest, .. } = &mut self.catalog;
        let new = segments.back().map_or(Manifest::EMPTY, |last| Manifest {
            // A segment whose removal has failed may be gone all the same.
            first: manifest.map_or(first, |old| old.first.max(first)),
            last: last.header.number,
            last_len: self.synced,
        });
        self.is_manifest_synced = false;
        new.replace(*manifest, folder)?;
        *manifest = Some(new);
        folder.sync_names()?;
        self.is_manifest_synced = true;
        Ok(())
    }
}

impl Segment {
    fn writer(&self) -> Writer {
        Writer::new(name_of(self.header.number), self.header, self.len)
    }
}
