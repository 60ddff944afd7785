//! The log that keeps one namespace's durable queues: numbered segments of checksummed records.
//!
//! A group of changes is appended to the last segment, synced once, and then *sealed*. Only the
//! oldest segment is ever removed, so a record that finishes a message outlasts the message. The
//! manifest names a segment before anything is appended to it, and until just before its removal.

// Its users are the core and the daemon.
#![allow(missing_docs)]

mod change;
mod folder;
mod format;
mod index;
mod manifest;
mod reclaim;
mod salvage;
mod scan;
#[cfg(any(test, feature = "simulation"))]
pub mod simulated;
#[cfg(test)]
mod tests;
mod writer;

use std::io;

pub use self::change::{Arrival, Change, Contents, Definition, Metadata, Phase, Stored};
pub use self::folder::{Directory, Folder, create_directory, names_in};
use self::format::{Header, Record, VERSION};
use self::index::Place;
use self::manifest::Manifest;
pub use self::reclaim::Pace;
pub use self::salvage::salvage;
pub use self::scan::{Fault, Shelf};
use self::scan::{Segment, name_of};
pub use self::writer::ReadArena;
use self::writer::Writer;

/// A segment that has grown by this much is followed by a new one.
pub const SEGMENT_BYTES: u64 = 16 << 20;

/// Zeros written ahead of small groups. A sync that does not grow its file is much quicker.
static PADDING: [u8; 128 << 10] = [0; 128 << 10];

/// A new segment has this name until it is whole.
const DRAFT: &str = "draft";

pub struct Log<F> {
    shelf: Shelf<F>,
    salt: u32,
    segment_bytes: u64,
    /// The changes that are yet to be written.
    pending: Vec<Change>,
    tail: Tail,
    /// How much of the last segment is synced, and how long its file is.
    synced: u64,
    padded: u64,
    /// The bytes with which the last segment began, if this process made it.
    preamble: u64,
    /// The size of the last group, with which reclaiming must keep up.
    last_group: u64,
    has_ballast: bool,
    is_manifest_synced: bool,
}

/// A commit that has failed.
#[derive(Debug)]
pub struct Failure {
    pub cause: io::Error,
    /// See [`Stored::strays`].
    pub strays: Vec<u64>,
}

/// The state of the last segment's end.
#[derive(Clone, Copy, PartialEq)]
enum Tail {
    Sealed,
    /// Synced, and not yet sealed.
    Synced,
    /// Anything may lie beyond its last record.
    Ragged,
    /// The next segment may exist, and has this one's length in its header.
    Closed,
}

impl<F: Folder> Log<F> {
    /// Goes on from what has been read. `salt` should be random.
    pub fn new(shelf: Shelf<F>, salt: u32, segment_bytes: u64) -> Self {
        let tail = if shelf.segments.is_empty() { Tail::Closed } else { Tail::Ragged };
        Self {
            synced: shelf.sealed,
            shelf,
            salt,
            segment_bytes,
            pending: Vec::new(),
            tail,
            padded: 0,
            preamble: 0,
            last_group: 0,
            has_ballast: false,
            is_manifest_synced: false,
        }
    }

    /// Whether a failed commit has left changes, which the next one tries again.
    pub fn is_behind(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Writes changes and syncs them. If that fails, the puts that may fail are dropped.
    pub fn commit(&mut self, changes: Vec<Change>, arena: ReadArena<'_>) -> Result<(), Failure> {
        self.pending.extend(changes);
        let mut pending = std::mem::take(&mut self.pending);
        let mut outcome = self.append_changes(&pending, arena);
        if let Err(cause) = &outcome {
            // Removing a finished message is as good as writing that it is finished.
            finished_by(&pending).for_each(|key| self.shelf.index.finish(key));
            if is_lack_of_room(cause) && self.make_room() {
                outcome = self.append_changes(&pending, arena);
            }
        }
        outcome.map_err(|cause| {
            let is_written = |key: &u64| self.shelf.index.messages.contains_key(key);
            let strays =
                pending.iter().filter_map(Change::awaited_put).filter(is_written).collect();
            pending.retain(|change| change.awaited_put().is_none());
            self.pending = pending;
            Failure { cause, strays }
        })
    }

    /// Marks what is synced, so that damage there cannot pass for a torn tail. Nobody need wait.
    pub fn seal(&mut self) {
        if self.tail == Tail::Synced
            && let Some(last) = self.shelf.segments.back_mut()
        {
            let (folder, mut writer) = (&mut self.shelf.folder, last.writer());
            // The next group overwrites a seal that has failed.
            if writer.add(folder, &Record::Seal).and_then(|_| writer.flush(folder)).is_ok() {
                (last.len, self.tail) = (writer.end(), Tail::Sealed);
            }
        }
    }

    /// Leaves nothing but synced records: no padding, and no torn tail.
    pub fn tidy(&mut self) -> io::Result<()> {
        if self.tail == Tail::Ragged {
            self.cut()?;
        }
        self.seal();
        let is_tidy = |last: &Segment| self.synced == last.len && self.padded == last.len;
        if self.shelf.segments.back().is_none_or(is_tidy) { Ok(()) } else { self.cut() }
    }

    /// Tidies, and records the log's length, so that a copy which is cut short is refused.
    pub fn close(&mut self) -> io::Result<()> {
        self.tidy()?;
        match (self.shelf.segments.front(), self.shelf.segments.back()) {
            (Some(first), Some(last)) if last.header.version == VERSION => {
                self.require_from(first.header.number)
            }
            _ => Ok(()),
        }
    }

    fn append_changes(&mut self, changes: &[Change], arena: ReadArena<'_>) -> io::Result<()> {
        if changes.is_empty() {
            return Ok(());
        }
        let both_finish = |a: &_, b: &_| matches!((a, b), (Change::Finish(_), Change::Finish(_)));
        self.append(|shelf, writer, written| {
            for run in changes.chunk_by(both_finish) {
                let (record, extent) = match &run[0] {
                    Change::Define(definition) => (Record::Define((**definition).clone()), None),
                    Change::Forget(number) => (Record::Forget(*number), None),
                    Change::Put(arrival) => match &arrival.contents {
                        Contents::Bytes(bytes) => {
                            (Record::Put(arrival.metadata.clone(), bytes), None)
                        }
                        Contents::Arena(extent) => {
                            (Record::Put(arrival.metadata.clone(), &[]), Some(*extent))
                        }
                    },
                    Change::Move(metadata) => (Record::Move((**metadata).clone()), None),
                    Change::Finish(_) => (Record::Finish(finished_by(run).collect()), None),
                };
                let place = match extent {
                    Some(extent) => writer.add_from(&mut shelf.folder, &record, extent, arena)?,
                    None => writer.add(&mut shelf.folder, &record)?,
                };
                written.push((record, place));
            }
            Ok(())
        })
    }

    /// Appends what `write` writes and syncs it, or else leaves the log as it was.
    fn append<'r>(
        &mut self,
        write: impl FnOnce(&mut Shelf<F>, &mut Writer, &mut Vec<(Record<'r>, Place)>) -> io::Result<()>,
    ) -> io::Result<()> {
        let Segment { header, len: start } = self.open_segment()?;
        let (name, mut written) = (name_of(header.number), Vec::new());
        let mut writer = Writer::new(name.clone(), header, start);
        let outcome = write(&mut self.shelf, &mut writer, &mut written).and_then(|()| {
            writer.flush(&mut self.shelf.folder)?;
            self.pad(&name, start, writer.end());
            self.shelf.folder.sync(&name)
        });
        if outcome.is_err() {
            self.distrust_tail();
            if self.cut().is_ok() {
                self.seal();
            }
            return outcome;
        }
        self.set_len(writer.end());
        (self.synced, self.last_group) = (writer.end(), writer.end() - start);
        self.tail = Tail::Synced;
        written.into_iter().for_each(|(record, place)| self.shelf.index.apply(record, place));
        Ok(())
    }

    fn pad(&mut self, name: &str, start: u64, end: u64) {
        let len = PADDING.len().min(self.segment_bytes as usize / 8);
        if end >= self.padded && end - start < len as u64 / 4 {
            // A disk that is nearly full does without.
            let _ = self.shelf.folder.write_at(name, end, &PADDING[..len]);
            self.padded = end + len as u64;
        }
    }

    /// After a failed write or sync, nothing beyond the last good sync can be trusted.
    fn distrust_tail(&mut self) {
        self.set_len(self.synced);
        self.tail = Tail::Ragged;
    }

    fn set_len(&mut self, len: u64) {
        if let Some(last) = self.shelf.segments.back_mut() {
            last.len = len;
        }
    }

    /// Ends the last segment's file with its last record, and syncs it.
    fn cut(&mut self) -> io::Result<()> {
        let Some(&Segment { header, len }) = self.shelf.segments.back() else { return Ok(()) };
        let (folder, name) = (&mut self.shelf.folder, name_of(header.number));
        if self.tail != Tail::Ragged {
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

    /// The last segment, once it can take a group.
    fn open_segment(&mut self) -> io::Result<Segment> {
        if self.tail == Tail::Ragged {
            self.cut()?;
        }
        match self.shelf.segments.back() {
            Some(&last)
                if self.tail != Tail::Closed
                    && last.header.version == VERSION
                    && last.len < self.preamble + self.segment_bytes =>
            {
                self.update_manifest().map(|()| last)
            }
            _ => self.roll().inspect(|_| self.lay_ballast()),
        }
    }

    /// Starts a segment. It begins with every queue, so that no older one is needed for that.
    fn roll(&mut self) -> io::Result<Segment> {
        self.tidy()?;
        // A segment of this version must never be found without a manifest.
        self.update_manifest()?;
        let Shelf { folder, segments, index, .. } = &mut self.shelf;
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

    /// Makes sure that the manifest names the last segment.
    fn update_manifest(&mut self) -> io::Result<()> {
        let last = self.shelf.segments.back().map_or(0, |last| last.header.number);
        if self.is_manifest_synced && self.shelf.manifest.is_some_and(|it| it.last == last) {
            return Ok(());
        }
        self.require_from(self.shelf.segments.front().map_or(1, |first| first.header.number))
    }

    /// Records that a start needs all that is synced, from the segment `first` on.
    fn require_from(&mut self, first: u64) -> io::Result<()> {
        let Shelf { folder, segments, manifest, .. } = &mut self.shelf;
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

fn finished_by(changes: &[Change]) -> impl Iterator<Item = u64> {
    changes.iter().filter_map(|change| match change {
        Change::Finish(key) => Some(*key),
        _ => None,
    })
}

pub fn is_lack_of_room(cause: &io::Error) -> bool {
    matches!(cause.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}
