//! A namespace and the disk of its durable queues. A replay runs without the disk.

use std::path::Path;
use std::sync::Arc;

use super::{Namespace, Step};
use crate::server::Error;
use crate::server::disk::{Disk, Wiring};
use crate::server::error::Context;
use brokerd_core::{Host, Stored};

impl Namespace {
    pub fn state_dir(&self) -> Option<&Path> {
        self.attributes.state_dir.as_deref().map(Path::new)
    }

    /// Brings back the durable queues that a state directory has for it, and lets it make more.
    pub fn load(&mut self, state_dir: &Path, waker: Arc<mio::Waker>) -> Result<(), Error> {
        let (namespace, arena) = (&self.attributes.name, self.host.arena.share());
        let wiring = Wiring {
            state_dir,
            namespace,
            arena,
            spill: Arc::clone(self.host.spill.file()),
            waker,
        };
        self.host.disk = Some(Disk::load(wiring, &mut self.broker, &mut self.host)?);
        self.attributes.state_dir = Some(state_dir.into());
        self.broker.resend_unsynced(&mut self.host);
        // No step says what was loaded.
        self.snapshot().cannot("take a snapshot")
    }

    /// After a replay: has the disk write all that the last daemon was not told is synced.
    pub(super) fn resume_disk(&mut self, waker: Arc<mio::Waker>) -> Result<(), Error> {
        let Some(state_dir) = self.state_dir() else { return Ok(()) };
        let (namespace, arena) = (self.name(), self.host.arena.share());
        self.host.disk = Some(Disk::resume(Wiring {
            state_dir,
            namespace,
            arena,
            spill: Arc::clone(self.host.spill.file()),
            waker,
        })?);
        self.broker.resend_unsynced(&mut self.host);
        Ok(())
    }

    /// Logs all that is in memory only, with `fate` before each item.
    pub fn warn_of_losses(&mut self, fate: &str) {
        self.note(&Step::WarnOfLosses);
        for loss in self.broker.losses(&mut self.host) {
            self.host.warn(&format!("in namespace {:?}, {fate} {loss}", self.attributes.name));
        }
    }

    pub fn collect_stored(&mut self) {
        while let Some(report) = self.host.disk.as_ref().and_then(Disk::next_report) {
            self.stored(report);
        }
    }

    pub(super) fn stored(&mut self, report: Stored) {
        self.note(&Step::Stored { report: report.clone() });
        self.broker.stored(&mut self.host, report);
    }
}
