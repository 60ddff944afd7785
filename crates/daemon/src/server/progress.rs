//! Telling a long load from one that is stuck.

use std::fs;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

const INTERVAL: Duration = Duration::from_millis(250);

/// Watches the thread that made it, until it is dropped.
pub(super) struct Progress {
    stop: mpsc::Sender<()>,
    watcher: Option<JoinHandle<()>>,
}

impl Progress {
    /// Calls `report` now, and after each interval in which this thread has read or written
    /// something or the process's memory has changed. A thread that hangs or spins does neither.
    pub fn watch(report: impl Fn() + Send + 'static) -> Option<Self> {
        let io = format!("/proc/self/task/{}/io", rustix::thread::gettid().as_raw_nonzero());
        let counts = move || [&io, "/proc/self/statm"].map(|path| fs::read(path).ok());
        let (stop, stopped) = mpsc::channel();
        report();
        let watch = move || {
            let mut before = counts();
            while stopped.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
                if std::mem::replace(&mut before, counts()) != before {
                    report();
                }
            }
        };
        let watcher = thread::Builder::new().name("brokerd-start".into()).spawn(watch).ok()?;
        Some(Self { stop, watcher: Some(watcher) })
    }
}

impl Drop for Progress {
    /// No report follows.
    fn drop(&mut self) {
        let _ = self.stop.send(());
        let _ = self.watcher.take().map(JoinHandle::join);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::*;

    #[test]
    fn a_thread_that_reads_is_reported_again_and_again_until_the_drop() {
        let ((report, reports), started) = (mpsc::channel(), Instant::now());
        let progress = Progress::watch(move || report.send(()).unwrap());
        let mut count = 0;
        while count < 3 {
            assert!(started.elapsed() < Duration::from_secs(60));
            fs::read("/proc/self/stat").unwrap();
            count += usize::from(reports.recv_timeout(INTERVAL / 10).is_ok());
        }
        drop(progress);
        reports.try_iter().count();
        assert_eq!(reports.try_recv(), Err(mpsc::TryRecvError::Disconnected));
    }
}
