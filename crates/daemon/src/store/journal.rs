//! The last snapshot of a state machine, and everything that has gone into it since.
//!
//! A *step* is noted before it is taken. What a step learns of the world on its way, it learns
//! through a *reading*, which is noted before it is used. A replay takes the same steps and is
//! given the same readings. Where they run out, the last step simply goes on in the real world.
//!
//! It all lives in three memory files. Snapshots take turns in two of them, and the word that
//! commits an entry also says which snapshot the entries follow.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::fs::{MemfdFlags, memfd_create};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::log_memory::LogMemory;

/// A snapshot is due when the entries are as long as the last one, but no sooner than this.
const LEAST_BYTES: usize = 2 << 20;

/// Short entries can stand for long work. So a snapshot is also due after this much, if that is
/// many times what the last one took.
const LEAST_WORK: Duration = Duration::from_millis(100);
const WORK_PER_PAUSE: u32 = 16;

// Entries are tagged, so a replay that strays from what happened fails instead of going on.
const STEP: u8 = 1;
const READING: u8 = 2;
const STRAYED: &str = "a replay follows its journal";

/// The default keeps nothing, for a daemon that nobody would start again.
#[derive(Default)]
pub struct Journal {
    files: Option<Files>,
    /// During a replay: how far it has got.
    replayed: Option<usize>,
    scratch: Vec<u8>,
    work: Duration,
    last_len: usize,
    last_pause: Duration,
}

struct Files {
    entries: LogMemory,
    snapshots: [File; 2],
}

impl Journal {
    /// It is of no use until it has been given a [`snapshot`](Self::snapshot).
    pub fn create() -> io::Result<Self> {
        let file = |name| memfd_create(name, MemfdFlags::CLOEXEC);
        Self::open([file("brokerd-snapshot")?, file("brokerd-snapshot")?, file("brokerd-journal")?])
    }

    /// Opens the [`files`](Self::files) of another.
    pub fn open([even, odd, entries]: [OwnedFd; 3]) -> io::Result<Self> {
        let entries = LogMemory::open(entries.into())?;
        let files = Files { entries, snapshots: [even.into(), odd.into()] };
        let last_len = files.last_snapshot().metadata()?.len() as usize;
        Ok(Self { files: Some(files), last_len, ..Self::default() })
    }

    pub fn files(&self) -> Option<[BorrowedFd<'_>; 3]> {
        let Files { entries, snapshots: [even, odd] } = self.files.as_ref()?;
        Some([even.as_fd(), odd.as_fd(), entries.file().as_fd()])
    }

    pub fn last_snapshot(&self) -> Option<&File> {
        self.files.as_ref().map(Files::last_snapshot)
    }

    /// Notes a step that is about to be taken, with the `input` that it brings.
    #[inline]
    pub fn step(&mut self, step: &impl Serialize, input: &[u8]) {
        let (Some(files), None) = (&mut self.files, self.replayed) else { return };
        self.scratch.clear();
        postcard::to_io(&(STEP, step, input.len()), &mut self.scratch).expect("steps serialize");
        files.entries.append(self.scratch.len() + input.len(), |room| {
            let (head, tail) = room.split_at_mut(self.scratch.len());
            head.copy_from_slice(&self.scratch);
            tail.copy_from_slice(input);
            room.len()
        });
    }

    /// What `read` says, or what it said when this step was first taken.
    #[inline]
    pub fn reading(&mut self, read: impl FnOnce() -> u64) -> u64 {
        if self.is_behind() {
            return self.take(READING);
        }
        let value = read();
        self.note_reading(size_of::<(u64, u64)>(), |room| {
            postcard::to_slice(&(READING, value), room).expect("a reading fits").len()
        });
        value
    }

    /// A [`reading`](Self::reading) of more than a number.
    pub fn long_reading<T: Serialize + DeserializeOwned>(&mut self, read: impl FnOnce() -> T) -> T {
        if self.is_behind() {
            return self.take(READING);
        }
        let value = read();
        if self.files.is_some() {
            let entry = postcard::to_stdvec(&(READING, &value)).expect("readings serialize");
            self.note_reading(entry.len(), |room| {
                room.copy_from_slice(&entry);
                room.len()
            });
        }
        value
    }

    #[inline]
    fn note_reading(&mut self, room: usize, write: impl FnOnce(&mut [u8]) -> usize) {
        if let Some(files) = &mut self.files {
            files.entries.append(room, write);
            if let Some(replayed) = &mut self.replayed {
                *replayed = files.entries.contents().len();
            }
        }
    }

    /// Runs an effect on the world, which a replay skips unless it is the journal's very last.
    pub fn once(&mut self, effect: impl FnOnce()) {
        self.reading(|| {
            effect();
            0
        });
    }

    /// Whether this is a replay with entries left. The last daemon got further then, so what it did
    /// to the world at this point must not be done again.
    #[inline]
    pub fn is_behind(&self) -> bool {
        self.replayed.is_some_and(|replayed| replayed < self.entries().len())
    }

    pub fn is_replaying(&self) -> bool {
        self.replayed.is_some()
    }

    /// Begins or continues a replay: the next step, with its input in `input`. `None` ends it.
    pub fn next_step<S: DeserializeOwned>(&mut self, input: &mut Vec<u8>) -> Option<S> {
        self.replayed = self.replayed.or(Some(0)).filter(|&at| at < self.entries().len());
        self.replayed?;
        let (step, len): (S, usize) = self.take(STEP);
        let start = self.replayed?;
        input.clear();
        input.extend_from_slice(&self.entries()[start..start + len]);
        self.replayed = Some(start + len);
        Some(step)
    }

    fn take<T: DeserializeOwned>(&mut self, tag: u8) -> T {
        let entries = self.entries();
        let entry = entries[self.replayed.unwrap_or(0)..].strip_prefix(&[tag]).expect(STRAYED);
        let (value, rest) = postcard::take_from_bytes(entry).expect(STRAYED);
        self.replayed = Some(entries.len() - rest.len());
        value
    }

    #[inline]
    fn entries(&self) -> &[u8] {
        self.files.as_ref().map_or(&[], |files| files.entries.contents())
    }

    /// Counts time that a replay would have to spend again.
    pub fn add_work(&mut self, work: Duration) {
        self.work += work;
    }

    pub fn wants_snapshot(&self) -> bool {
        self.entries().len() > self.last_len.max(LEAST_BYTES)
            || self.work > LEAST_WORK.max(self.last_pause * WORK_PER_PAUSE)
    }

    /// Has `write`, which returns the length, replace the last snapshot and the entries. If it fails, they stay.
    pub fn snapshot(&mut self, write: impl FnOnce(&File) -> io::Result<usize>) -> io::Result<()> {
        let Some(files) = &mut self.files else { return Ok(()) };
        let (started, [last, next]) = (Instant::now(), files.slots());
        let written = write(&files.snapshots[next]);
        (self.work, self.last_pause) = (Duration::ZERO, started.elapsed());
        // After a failure, the next try comes when the entries have doubled.
        let old_len = std::mem::replace(&mut self.last_len, 2 * files.entries.contents().len());
        self.last_len = written?;
        files.entries.flip(self.last_len);
        // The budget has room for a second large snapshot only while that is written.
        if old_len > LEAST_BYTES {
            files.snapshots[last].set_len(0)?;
        }
        Ok(())
    }
}

impl Files {
    /// Where the last snapshot is, and where the next goes.
    fn slots(&self) -> [usize; 2] {
        [self.entries.bit(), !self.entries.bit()].map(usize::from)
    }

    fn last_snapshot(&self) -> &File {
        &self.snapshots[self.slots()[0]]
    }
}
