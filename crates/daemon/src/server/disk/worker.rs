//! The disk's thread. All that arrives during one sync shares the next. Between syncs, it reads
//! back the payloads that have left memory.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use brokerd_protocol::reports::DiskInfo;
use nix::sys::signal::{SigSet, Signal};

use super::loading::warn_of_torn_tail;
use crate::server::spill::SharedFile;
use brokerd_core::SPILL_ADDRESS;
use brokerd_core::{Change, Extent, Stored, Transferred};
use brokerd_log::{Catalog, Directory, Failure, Log, Pace, SEGMENT_BYTES, is_lack_of_room};

/// After this long without a change, the log is tidied, or what has failed is tried again.
const IDLE_AFTER: Duration = Duration::from_secs(1);

/// The bounds of the wait for producers that have just been answered.
const SHORTEST_GATHERING: Duration = Duration::from_micros(10);
const LONGEST_GATHERING: Duration = Duration::from_millis(2);

/// The least time between two failures in the daemon's log.
const COMPLAINT_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Batch {
    pub changes: Vec<Change>,
    /// The number of the last change.
    pub through: u64,
    pub recalls: Vec<Recall>,
    pub sent_at: Option<Instant>,
}

/// A transfer of the payload of the message with this key into the arena.
pub struct Recall {
    pub number: u64,
    pub key: u64,
    pub to: Extent,
}

pub(super) struct Worker {
    path: PathBuf,
    /// `None` until it has been read.
    log: Option<Log<Directory>>,
    arena: Arc<File>,
    spill: SharedFile,
    /// What is to be written next. Changes stay here only while the log cannot be read.
    batch: Batch,
    last_group: Option<Group>,
    reported_at: Instant,
    last_complaint: Option<Instant>,
    info: Arc<Mutex<DiskInfo>>,
    measured_at: Option<Instant>,
}

#[derive(Clone, Copy)]
struct Group {
    puts: usize,
    synced_at: Instant,
    /// About the least that a sync takes, however little it has to write.
    least_time: Duration,
}

impl Group {
    fn after(last: Option<Self>, puts: usize, began: Instant, synced_at: Instant) -> Self {
        let ceiling = last.map_or(LONGEST_GATHERING, |last| last.least_time * 9 / 8);
        let least_time =
            (synced_at - began).min(ceiling).clamp(SHORTEST_GATHERING, LONGEST_GATHERING);
        Self { puts, synced_at, least_time }
    }
}

pub(super) fn continue_log(catalog: Catalog<Directory>) -> Log<Directory> {
    Log::new(catalog, RandomState::new().hash_one(()) as u32, SEGMENT_BYTES)
}

impl Worker {
    pub fn new(
        path: PathBuf,
        catalog: Option<Catalog<Directory>>,
        arena: Arc<File>,
        spill: SharedFile,
        info: Arc<Mutex<DiskInfo>>,
    ) -> Self {
        let log = catalog.map(continue_log);
        Self {
            path,
            log,
            arena,
            spill,
            batch: Batch::default(),
            last_group: None,
            reported_at: Instant::now(),
            last_complaint: None,
            info,
            measured_at: None,
        }
    }

    pub fn run(
        mut self,
        inbox: &Receiver<Batch>,
        report: impl Fn(Stored),
        report_recall: impl Fn(Transferred),
    ) {
        // Going over a limit on file sizes is then an error like any other.
        let _ = SigSet::from(Signal::SIGXFSZ).thread_block();
        let mut next = inbox.recv().map_err(RecvTimeoutError::from);
        if next.is_err() {
            return;
        }
        let mut pace = Pace::Busy;
        let mut wait = None;
        loop {
            match next {
                Ok(first) if first.changes.is_empty() && !first.recalls.is_empty() => {
                    self.batch.recalls = first.recalls;
                    pace = Pace::Busy;
                }
                Ok(first) => {
                    let (puts, began) = (self.gather(first, inbox), Instant::now());
                    // Without the puts that have failed, the rest may fit.
                    let _ = self.commit(&report) || self.catch_up(&report);
                    self.last_group =
                        Some(Group::after(self.last_group, puts, began, self.reported_at));
                    pace = Pace::Busy;
                }
                Err(RecvTimeoutError::Timeout) if wait == Some(Duration::ZERO) => {}
                Err(RecvTimeoutError::Timeout) => {
                    self.catch_up(&report);
                    pace = Pace::Idle;
                }
                Err(RecvTimeoutError::Disconnected) => break,
            }
            std::mem::take(&mut self.batch.recalls)
                .into_iter()
                .for_each(|it| report_recall(self.recall(&it)));
            wait = self.do_chores(pace);
            self.measure_log(wait.is_none());
            next = match wait {
                Some(wait) => inbox.recv_timeout(wait),
                None => inbox.recv().map_err(RecvTimeoutError::from),
            };
        }
        self.catch_up(&report);
        if self.log.as_ref().is_some_and(Log::is_behind) || !self.batch.changes.is_empty() {
            tracing::error!(
                "ending with changes that {:?} could not take; unless another daemon takes over, \
                 its durable queues go back to how they were at the last sync that worked",
                self.path
            );
        }
        if let Some(Err(cause)) = self.log.as_mut().map(Log::close) {
            self.complain(&cause);
        }
    }

    /// Collects the next group, and says how many puts it has.
    ///
    /// The producers of the last one are likely to put again at once. Going on without them would
    /// split them into two crowds that each wait out the other's sync, so they get a sync's time.
    fn gather(&mut self, first: Batch, inbox: &Receiver<Batch>) -> usize {
        let (last, mut puts) = (self.last_group, 0);
        // Says how many of the puts were made after the last group's answers.
        let mut add = |Batch { changes, through, recalls, sent_at }| {
            self.batch.recalls.extend(recalls);
            let len = changes.iter().filter_map(Change::awaited_put).count();
            self.batch.changes.extend(changes);
            self.batch.through = self.batch.through.max(through);
            puts += len;
            if sent_at > last.map(|last| last.synced_at) { len } else { 0 }
        };
        let mut returned = add(first) + inbox.try_iter().map(&mut add).sum::<usize>();
        if let Some(last) = last {
            let until = last.synced_at + last.least_time;
            while returned < last.puts
                && let Some(left) = until.checked_duration_since(Instant::now())
                && let Ok(batch) = inbox.recv_timeout(left)
            {
                returned += add(batch);
            }
        }
        puts
    }

    fn log(&mut self) -> io::Result<&mut Log<Directory>> {
        let log = match self.log.take() {
            Some(log) => log,
            None => {
                let catalog = Catalog::read(Directory::new(self.path.clone()));
                continue_log(warn_of_torn_tail(catalog.map_err(io::Error::other)?))
            }
        };
        Ok(self.log.insert(log))
    }

    /// Says whether all is synced.
    fn commit(&mut self, report: &impl Fn(Stored)) -> bool {
        let (arena, spill, mut changes) = (
            Arc::clone(&self.arena),
            Arc::clone(&self.spill),
            std::mem::take(&mut self.batch.changes),
        );
        let read = |start: u64, bytes: &mut [u8]| match start
            .checked_sub(SPILL_ADDRESS)
            .zip(spill.get())
        {
            Some((start, file)) => file.read_exact_at(bytes, start),
            None => arena.read_exact_at(bytes, start),
        };
        let (began, has_changes) = (Instant::now(), !changes.is_empty());
        let outcome = match self.log() {
            Ok(log) => log.commit(changes, &read),
            Err(cause) => {
                changes.retain(|change| change.awaited_put().is_none());
                self.batch.changes = changes;
                Err(Failure { cause, strays: Vec::new() })
            }
        };
        let (failure, strays) = match outcome {
            Ok(()) => (None, Vec::new()),
            Err(Failure { cause, strays }) => (Some(self.complain(&cause)), strays),
        };
        let is_synced = failure.is_none();
        self.reported_at = Instant::now();
        if has_changes {
            self.info.lock().iter_mut().for_each(|it| it.syncs.add(self.reported_at - began));
        }
        if self.batch.through > 0 {
            report(Stored { through: self.batch.through, failure, strays });
        }
        self.log.iter_mut().for_each(Log::seal);
        is_synced
    }

    fn recall(&mut self, &Recall { number, key, to }: &Recall) -> Transferred {
        let arena = Arc::clone(&self.arena);
        let write = |at, part: &[u8]| arena.write_all_at(part, to.start + at);
        let read = self.log().and_then(|log| log.catalog.read_payload(key, to.len, write));
        Transferred {
            number,
            outcome: read.map(|()| Default::default()).map_err(|it| it.to_string()),
        }
    }

    /// That takes a look at every segment, so it is not done after every sync.
    fn measure_log(&mut self, is_last: bool) {
        if is_last || self.measured_at.is_none_or(|at| at.elapsed() > IDLE_AFTER / 10) {
            let size = self.log.as_ref().map_or(0, |log| log.catalog.size());
            self.info.lock().iter_mut().for_each(|it| it.log_bytes = size);
            self.measured_at = Some(Instant::now());
        }
    }

    fn catch_up(&mut self, report: &impl Fn(Stored)) -> bool {
        self.log.as_ref().is_some_and(Log::is_behind) && self.commit(report)
    }

    /// Says how long to wait before there may be more.
    fn do_chores(&mut self, pace: Pace) -> Option<Duration> {
        let log = self.log.as_mut()?;
        let wait = log.reclaim(pace).and_then(|has_more| match pace {
            _ if has_more => Ok(Some(Duration::ZERO)),
            Pace::Idle if !log.is_behind() => log.tidy().map(|()| None),
            _ => Ok(Some(IDLE_AFTER)),
        });
        wait.unwrap_or_else(|cause| {
            self.complain(&cause);
            Some(IDLE_AFTER)
        })
    }

    /// Tells the operator, and returns what to tell clients.
    fn complain(&mut self, cause: &io::Error) -> String {
        let advice = if is_lack_of_room(cause) {
            "free some space there, or let consumers catch up"
        } else {
            "have that disk looked at"
        };
        let text = format!("cannot write to {:?}: {cause}; {advice}", self.path);
        if self.last_complaint.is_none_or(|last| last.elapsed() >= COMPLAINT_INTERVAL) {
            self.last_complaint = Some(Instant::now());
            tracing::error!("{text}");
        }
        text
    }
}
