//! The disk of a namespace's durable queues, as the loop sees it. Nothing here waits for a sync.

mod clock;
mod loading;
mod salvage;
mod state_dir;
#[cfg(test)]
mod tests;
mod worker;

use std::fs::File;
use std::path::Path;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use self::clock::Clocks;
pub use self::salvage::salvage;
pub(super) use self::state_dir::StateDir;
pub(super) use self::worker::Recall;
use self::worker::{Batch, Worker};
use super::Error;
use super::error::Context;
use super::spill::SharedFile;
use brokerd_core::{Broker, Change, Host, Stored, Transferred};
use brokerd_log::{Catalog, Directory};
use brokerd_protocol::reports::DiskInfo;

pub(super) struct Disk {
    batch: Batch,
    /// Until the first batch, the thread changes nothing. A start that fails leaves no trace.
    has_begun: bool,
    batches: Option<mpsc::Sender<Batch>>,
    reports: mpsc::Receiver<Stored>,
    recalled: mpsc::Receiver<Transferred>,
    info: Arc<Mutex<DiskInfo>>,
    thread: Option<JoinHandle<()>>,
}

/// What the disk's thread needs of the daemon.
pub(super) struct Wiring<'a> {
    pub state_dir: &'a Path,
    pub namespace: &'a str,
    pub arena: Arc<File>,
    pub spill: SharedFile,
    /// Wakes the loop after each report.
    pub waker: Arc<mio::Waker>,
}

fn reporter<T>(to: mpsc::Sender<T>, waker: &Arc<mio::Waker>) -> impl Fn(T) + use<T> {
    let waker = Arc::clone(waker);
    move |report| {
        let _ = to.send(report);
        let _ = waker.wake();
    }
}

impl Disk {
    /// A cold start: fills the broker with what the disk has kept.
    ///
    /// Once the broker's host has the result, call [`Broker::resend_unsynced`].
    pub fn load(
        wiring: Wiring<'_>,
        broker: &mut Broker,
        host: &mut dyn Host,
    ) -> Result<Self, Error> {
        let catalog = loading::load(wiring.state_dir, wiring.namespace, broker, host)?;
        Self::start(wiring, Some(catalog))
    }

    /// A warm start, for a broker that has had this disk and has all of its state. The
    /// thread reads the log while the loop runs.
    ///
    /// Once the broker's host has the result, call [`Broker::resend_unsynced`].
    pub fn resume(wiring: Wiring<'_>) -> Result<Self, Error> {
        Self::start(wiring, None)
    }

    fn start(wiring: Wiring<'_>, catalog: Option<Catalog<Directory>>) -> Result<Self, Error> {
        let ((batches, inbox), (outbox, reports)) = (mpsc::channel(), mpsc::channel());
        let Wiring { state_dir, namespace, arena, spill, waker } = wiring;
        let (recalled_to, recalled) = mpsc::channel();
        let (report, report_recall) = (reporter(outbox, &waker), reporter(recalled_to, &waker));
        let (path, info) = (state_dir::log_path(state_dir, namespace), Arc::default());
        let worker = Worker::new(path, catalog, arena, spill, Arc::clone(&info));
        let thread = thread::Builder::new().name("brokerd-disk".into());
        let thread = thread
            .spawn(move || worker.run(&inbox, report, report_recall))
            .cannot("start a thread")?;
        let (batches, thread) = (Some(batches), Some(thread));
        Ok(Self {
            batch: Batch::default(),
            has_begun: false,
            batches,
            reports,
            recalled,
            info,
            thread,
        })
    }

    pub fn store(&mut self, number: u64, change: &Change) {
        self.batch.changes.push(change.clone());
        self.batch.through = number;
    }

    /// Passes this turn's changes and `recalls` to the thread.
    #[inline]
    pub fn flush(&mut self, recalls: &mut Vec<Recall>) {
        if !self.batch.changes.is_empty() || !recalls.is_empty() || !self.has_begun {
            self.batch.recalls.append(recalls);
            self.send();
        }
    }

    fn send(&mut self) {
        self.has_begun = true;
        let (mut batch, clocks) = (std::mem::take(&mut self.batch), Clocks::read());
        batch.changes.iter_mut().for_each(|change| clocks.prepare_for_disk(change));
        batch.sent_at = Some(Instant::now());
        if let Some(batches) = &self.batches {
            // Without the thread, puts would wait for ever.
            batches.send(batch).expect("the disk's thread runs");
        }
    }

    pub fn info(&self) -> Option<DiskInfo> {
        Some(self.info.lock().ok()?.clone())
    }

    /// For [`Broker::stored`].
    pub fn next_report(&self) -> Option<Stored> {
        self.reports.try_recv().ok()
    }

    /// For [`Broker::transferred`].
    pub fn next_recalled(&self) -> Option<Transferred> {
        self.recalled.try_recv().ok()
    }
}

/// Waits until all that was handed over has been synced.
impl Drop for Disk {
    fn drop(&mut self) {
        if self.has_begun && !thread::panicking() {
            self.flush(&mut Vec::new());
        }
        self.batches = None;
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
