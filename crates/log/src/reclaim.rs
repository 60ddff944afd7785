//! Giving space back: the oldest segment goes, once what is unfinished in it has been copied on.

use std::io;

use super::format::{Record, VERSION};
use super::scan::name_of;
use super::{Folder, Log, Tail};

/// A file that only takes up room, so that a full disk has some left for getting out of that.
pub const BALLAST: &str = "ballast";

/// How much may be wasted on top of as much as is unfinished.
#[derive(Clone, Copy)]
pub enum Pace {
    /// Two segments, since consumers are likely to empty the oldest by themselves.
    Busy,
    /// Next to nothing.
    Idle,
}

impl<F: Folder> Log<F> {
    /// Does a bounded share of the work, and says whether there is more.
    pub fn reclaim(&mut self, pace: Pace) -> io::Result<bool> {
        // A log of an earlier version gets its manifest even if nothing is written to it.
        if self.shelf.segments.back().is_some_and(|last| last.header.version < VERSION) {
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
            allowance = allowance.saturating_sub(self.copy_on(allowance)?.max(1));
        }
    }

    /// Frees what a full disk allows, and says whether that was anything.
    pub(super) fn make_room(&mut self) -> bool {
        let (before, ballast) = (self.len(), self.ballast_bytes());
        let _ = self.drop_finished_segments();
        let is_worth_it = |log: &Self| {
            log.shelf.segments.front().is_some_and(|oldest| {
                let live = log.shelf.index.live_in(oldest.header.number);
                live <= ballast / 2 && oldest.len > 2 * (live + log.preamble) + ballast / 16
            })
        };
        if is_worth_it(self) && self.shelf.folder.remove(BALLAST).is_ok() {
            self.has_ballast = false;
            // Some file systems only reuse the room once its freeing is on the disk.
            let _ = self.shelf.folder.sync_names();
            let _ = self.copy_on(ballast).and_then(|_| self.drop_finished_segments());
        }
        self.lay_ballast();
        self.len() < before
    }

    pub(super) fn lay_ballast(&mut self) {
        if !self.has_ballast && !self.shelf.segments.is_empty() {
            // Bytes that a file system cannot compress away.
            let noise =
                (0..self.ballast_bytes() / 4).map(|word| crc32fast::hash(&word.to_le_bytes()));
            let noise: Vec<u8> = noise.flat_map(u32::to_le_bytes).collect();
            let folder = &mut self.shelf.folder;
            let laid = folder.create(BALLAST).and_then(|()| folder.write_at(BALLAST, 0, &noise));
            self.has_ballast = laid.is_ok();
        }
    }

    fn ballast_bytes(&self) -> u64 {
        (self.segment_bytes / 256).max(4096)
    }

    fn len(&self) -> u64 {
        self.shelf.segments.iter().map(|segment| segment.len).sum()
    }

    fn wastes_more_than(&self, slack: u64) -> bool {
        let preambles = self.preamble * self.shelf.segments.len() as u64;
        self.len() > 2 * self.shelf.index.live + preambles + slack
    }

    fn drop_finished_segments(&mut self) -> io::Result<()> {
        while self.shelf.segments.len() > 1
            && let oldest = self.shelf.segments[0].header.number
            && self.shelf.index.live_in(oldest) == 0
        {
            // Its messages may have been copied by a process that died before it could sync.
            if self.tail == Tail::Ragged {
                self.cut()?;
            }
            self.require_from(oldest + 1)?;
            let shelf = &mut self.shelf;
            shelf.folder.remove(&name_of(oldest))?;
            shelf.folder.sync_names()?;
            shelf.segments.pop_front();
            shelf.index.drop_segment(oldest);
        }
        Ok(())
    }

    /// Copies about `len` bytes of messages from the oldest segment to the last. Says how many.
    fn copy_on(&mut self, len: u64) -> io::Result<u64> {
        let Some(oldest) = self.shelf.segments.front().map(|oldest| oldest.header.number) else {
            return Ok(0);
        };
        if self.shelf.segments.len() == 1 {
            self.roll()?;
        }
        let entries = self.shelf.index.first_in(oldest, len);
        if entries.is_empty() {
            return Ok(0);
        }
        self.append(|shelf, writer, written| {
            let mut buffer = Vec::new();
            for entry in entries {
                let (metadata, payload) =
                    shelf.message(entry, &mut buffer).map_err(io::Error::other)?;
                let place =
                    writer.add(&mut shelf.folder, &Record::Put(metadata.clone(), payload))?;
                written.push((Record::Put(metadata, &[]), place));
            }
            Ok(())
        })?;
        self.seal();
        Ok(std::mem::take(&mut self.last_group))
    }
}
