//! Giving space back: the oldest segment goes, once its unfinished messages have been copied.

use std::collections::VecDeque;
use std::io;

use crate::append::{Log, Tail};
use crate::folder::Folder;
use crate::format::{BALLAST, Record, VERSION, name_of};
use crate::messages::{Entry, Payload, PayloadReader};

/// How eagerly to reclaim. A log may be twice as large as its unfinished messages, plus some slack.
#[derive(Clone, Copy)]
pub enum Pace {
    /// A slack of two segments, since consumers are likely to empty the oldest by themselves.
    Busy,
    /// Almost no slack.
    Idle,
}

impl<F: Folder> Log<F> {
    /// Does a bounded share of the work, and says whether there is more.
    pub fn reclaim(&mut self, pace: Pace) -> io::Result<bool> {
        // A log of an earlier version gets its manifest even if nothing is written to it.
        if self.catalog.segments.back().is_some_and(|last| last.header.version < VERSION) {
            self.open_segment()?;
        }
        let slack = match pace {
            Pace::Busy => 2 * self.segment_bytes,
            Pace::Idle => self.segment_bytes / 256,
        };
        let mut allowance = (2 * std::mem::take(&mut self.last_group)).max(self.segment_bytes / 16);
        loop {
            self.drop_finished_segments()?;
            if !self.wastes_more_than(slack) {
                return Ok(false);
            }
            if allowance == 0 {
                return Ok(true);
            }
            allowance = allowance.saturating_sub(self.copy_forward(allowance)?.max(1));
        }
    }

    /// Frees what a full disk allows, and says whether that was anything.
    pub(crate) fn make_room(&mut self) -> bool {
        let (before, ballast) = (self.len(), self.ballast_bytes());
        let _ = self.drop_finished_segments();
        let is_worth_it = |log: &Self| {
            log.catalog.segments.front().is_some_and(|oldest| {
                let live = log.catalog.index.live_in(oldest.header.number);
                live <= ballast / 2 && oldest.len > 2 * (live + log.preamble) + ballast / 16
            })
        };
        if is_worth_it(self) && self.catalog.folder.remove(BALLAST).is_ok() {
            self.has_ballast = false;
            // Some file systems only reuse the room once its freeing is on the disk.
            let _ = self.catalog.folder.sync_names();
            let _ = self.copy_forward(ballast).and_then(|_| self.drop_finished_segments());
        }
        self.write_ballast();
        self.len() < before
    }

    fn len(&self) -> u64 {
        self.catalog.segments.iter().map(|segment| segment.len).sum()
    }

    fn wastes_more_than(&self, slack: u64) -> bool {
        let preambles = self.preamble * self.catalog.segments.len() as u64;
        self.len() > 2 * self.catalog.index.live() + preambles + slack
    }

    fn drop_finished_segments(&mut self) -> io::Result<()> {
        while self.catalog.segments.len() > 1
            && let oldest = self.catalog.segments[0].header.number
            && self.catalog.index.count_in(oldest) == 0
        {
            // Its messages may have been copied by a process that died before it could sync.
            if self.tail == Tail::Unknown {
                self.truncate_tail()?;
            }
            self.require_from(oldest + 1)?;
            let catalog = &mut self.catalog;
            catalog.folder.remove(&name_of(oldest))?;
            catalog.folder.sync_names()?;
            catalog.segments.pop_front();
            catalog.index.drop_segment(oldest);
            self.to_copy = VecDeque::new();
        }
        Ok(())
    }

    /// The first unfinished messages of the oldest segment: `len` bytes of them, and at least one.
    fn first_in(&mut self, oldest: u64, len: u64) -> io::Result<Vec<Entry>> {
        if self.to_copy.is_empty() {
            self.to_copy = self.catalog.entries_in(oldest).map_err(io::Error::other)?.into();
        }
        let is_there = |entry: &Entry| self.catalog.index.segment_of(entry.key) == Some(oldest);
        self.to_copy.drain(..self.to_copy.iter().take_while(|it| !is_there(it)).count());
        let mut taken = 0;
        let is_wanted = |entry: &Entry| {
            let before = taken;
            taken += entry.put.len;
            before <= len
        };
        Ok(self.to_copy.iter().copied().filter(is_there).take_while(is_wanted).collect())
    }

    /// Copies about `len` bytes of messages from the oldest segment to the last. Says how many.
    fn copy_forward(&mut self, len: u64) -> io::Result<u64> {
        let Some(oldest) = self.catalog.segments.front().map(|oldest| oldest.header.number) else {
            return Ok(0);
        };
        if self.catalog.segments.len() == 1 {
            self.roll()?;
        }
        let entries = self.first_in(oldest, len)?;
        if entries.is_empty() {
            return Ok(0);
        }
        self.append(|catalog, writer, written| {
            let mut buffer = Vec::new();
            for entry in entries {
                let (metadata, payload) =
                    catalog.message(entry, &mut buffer).map_err(io::Error::other)?;
                let location = match payload {
                    Payload::Small(bytes) => {
                        writer.add(&mut catalog.folder, &Record::Put(metadata.clone(), bytes))?
                    }
                    Payload::Large(len) => {
                        let mut reader = PayloadReader::new(&mut catalog.folder, entry.put)?;
                        let read = |folder: &mut F, _, part: &mut [u8]| reader.read(folder, part);
                        let record = Record::Put(metadata.clone(), &[]);
                        let location = writer.add_from(&mut catalog.folder, &record, len, read)?;
                        reader.verify(catalog, entry.put).map(|()| location)?
                    }
                };
                written.push((Record::Put(metadata, &[]), location));
            }
            Ok(())
        })?;
        self.seal();
        Ok(std::mem::take(&mut self.last_group))
    }
}
