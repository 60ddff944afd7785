//! Giving space back: the oldest segment goes, once its unfinished messages have been copied.

use std::io;

use crate::append::{Log, Tail};
use crate::folder::Folder;
use crate::format::{BALLAST, Record, VERSION, name_of};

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
        self.len() > 2 * self.catalog.index.live + preambles + slack
    }

    fn drop_finished_segments(&mut self) -> io::Result<()> {
        while self.catalog.segments.len() > 1
            && let oldest = self.catalog.segments[0].header.number
            && self.catalog.index.live_in(oldest) == 0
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
        }
        Ok(())
    }

    /// Copies about `len` bytes of messages from the oldest segment to the last. Says how many.
    fn copy_forward(&mut self, len: u64) -> io::Result<u64> {
        let Some(oldest) = self.catalog.segments.front().map(|oldest| oldest.header.number) else {
            return Ok(0);
        };
        if self.catalog.segments.len() == 1 {
            self.roll()?;
        }
        let entries = self.catalog.index.first_in(oldest, len);
        if entries.is_empty() {
            return Ok(0);
        }
        self.append(|catalog, writer, written| {
            let mut buffer = Vec::new();
            for entry in entries {
                let (metadata, payload) =
                    catalog.message(entry, &mut buffer).map_err(io::Error::other)?;
                let location =
                    writer.add(&mut catalog.folder, &Record::Put(metadata.clone(), payload))?;
                written.push((Record::Put(metadata, &[]), location));
            }
            Ok(())
        })?;
        self.seal();
        Ok(std::mem::take(&mut self.last_group))
    }
}
