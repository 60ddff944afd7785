//! A namespace and its spill file. A replay moves no bytes.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use brokerd_core::Transferred;

use super::{Namespace, Step};

/// The name under which the file's descriptor is kept.
pub(super) const SPILL_FILE: &str = "spill";

impl Namespace {
    pub fn spill_file(&self) -> Option<&File> {
        self.host.spill.file().get()
    }

    /// Gives it the file that it has from now on.
    pub fn spill_to(&mut self, file: File) -> io::Result<()> {
        self.fd_store.as_ref().map_or(Ok(()), |store| store.keep(SPILL_FILE, &[file.as_fd()]))?;
        self.host.spill.file().get_or_init(|| file);
        Ok(())
    }

    pub fn set_spill_size(&mut self, size: u64) {
        self.note(&Step::SetSpillSize { size });
        self.broker.set_spill_size(&mut self.host, size);
    }

    pub fn collect_transferred(&mut self) {
        while let Some(report) =
            self.host.spill.next_report().or_else(|| self.host.disk.as_ref()?.next_recalled())
        {
            self.transferred(report);
        }
    }

    pub(super) fn transferred(&mut self, report: Transferred) {
        self.note(&Step::Transferred { report: report.clone() });
        self.broker.transferred(&mut self.host, report);
    }
}
