//! What a worker is told of its cancelled tasks.

use std::sync::{Mutex, mpsc};
use std::thread;

use brokerd_protocol::tasks::FORCED;
use pyo3::prelude::*;
use rustix::process::{Signal, getpid, kill_process};

use crate::handle::Handle;
use crate::lock::lock;

/// A thread reads the notices without the GIL, so a forced one ends even a task that keeps that.
#[pyclass(frozen, module = "brokerd._native")]
pub struct Cancellations(Mutex<mpsc::Receiver<u64>>);

#[pymethods]
impl Cancellations {
    #[new]
    fn new(notices: &Handle) -> PyResult<Self> {
        let ((sender, receiver), queue) = (mpsc::channel(), notices.queue.clone());
        thread::Builder::new().name("brokerd-notices".into()).spawn(move || {
            while let Ok(notice) = queue.get() {
                match str::from_utf8(&notice) {
                    Ok(FORCED) => _ = kill_process(getpid(), Signal::KILL),
                    text => text
                        .ok()
                        .and_then(|it| it.parse().ok())
                        .into_iter()
                        .for_each(|it| _ = sender.send(it)),
                }
            }
        })?;
        Ok(Self(Mutex::new(receiver)))
    }

    /// The handle of the next cancelled task, or `None` once the daemon has gone.
    fn next(&self, py: Python<'_>) -> Option<u64> {
        py.detach(|| lock(&self.0).recv().ok())
    }
}
