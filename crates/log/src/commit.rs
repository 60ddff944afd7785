//! Writing the broker's changes, and what becomes of them when the disk fails.

use std::io;

use crate::append::Log;
use crate::change::{Change, Contents};
use crate::folder::Folder;
use crate::format::Record;
use crate::writer::ReadArena;

/// A commit that has failed.
#[derive(Debug)]
pub struct Failure {
    pub cause: io::Error,
    /// See [`Stored::strays`](crate::Stored::strays).
    pub strays: Vec<u64>,
}

impl<F: Folder> Log<F> {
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
            // The disk may be too full for the record that finishes a message. Marking it in the
            // index lets its segment be removed, which has the same effect.
            finished_by(&pending).for_each(|key| self.catalog.index.finish(key));
            if is_lack_of_room(cause) && self.make_room() {
                outcome = self.append_changes(&pending, arena);
            }
        }
        outcome.map_err(|cause| {
            let is_written = |key: &u64| self.catalog.index.segment_of(*key).is_some();
            let strays =
                pending.iter().filter_map(Change::awaited_put).filter(is_written).collect();
            pending.retain(|change| change.awaited_put().is_none());
            self.pending = pending;
            Failure { cause, strays }
        })
    }

    fn append_changes(&mut self, changes: &[Change], arena: ReadArena<'_>) -> io::Result<()> {
        if changes.is_empty() {
            return Ok(());
        }
        self.append(|catalog, writer, written| {
            for run in changes.chunk_by(share_a_record) {
                let (record, extent) = match &run[0] {
                    Change::Define(_) | Change::Forget(_) => (record_of_queues(run), None),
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
                let location = match extent {
                    Some(extent) => {
                        let read = |_: &mut F, at, part: &mut [u8]| arena(extent.start + at, part);
                        writer.add_from(&mut catalog.folder, &record, extent.len, read)?
                    }
                    None => writer.add(&mut catalog.folder, &record)?,
                };
                written.push((record, location));
            }
            Ok(())
        })
    }
}

fn share_a_record(first: &Change, next: &Change) -> bool {
    use Change::{Define, Finish, Forget};
    matches!((first, next), (Finish(_), Finish(_)) | (Define(_) | Forget(_), Define(_) | Forget(_)))
}

fn record_of_queues(changes: &[Change]) -> Record<'static> {
    let parts = changes.iter().filter_map(|change| match change {
        Change::Define(definition) => Some(Record::Define((**definition).clone())),
        Change::Forget(number) => Some(Record::Forget(*number)),
        _ => None,
    });
    <[_; 1]>::try_from(Vec::from_iter(parts)).map_or_else(Record::Together, |[only]| only)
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
