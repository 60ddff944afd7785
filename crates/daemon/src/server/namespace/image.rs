//! Leaving a namespace for the next daemon.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use brokerd_protocol::shared::ring::Reader;
use serde::{Deserialize, Serialize};

use super::sessions::Admission;
use super::{Attributes, Namespace};
use crate::server::host::PendingWork;
use crate::server::manager::FdStore;
use crate::server::outbox::Unsent;
use crate::store::Journal;
use crate::store::snapshot::{self, Form};
use brokerd_core::{ClientId, State};

/// The names under which its own descriptors are kept: the arena's, and then the journal's.
pub(super) const FILES: [&str; 4] = ["mem", "even", "odd", "log"];

/// A namespace in a snapshot.
#[derive(Serialize, Deserialize)]
pub(super) struct Image<S> {
    pub attributes: Attributes,
    pub sessions: Vec<SessionImage>,
    pub pending: PendingWork,
    pub state: S,
}

#[derive(Serialize, Deserialize)]
pub(super) struct SessionImage {
    pub client: ClientId,
    pub admission: Admission,
    #[serde(with = "serde_bytes")]
    pub input: Vec<u8>,
    pub reader: Reader,
    pub output: Unsent,
}

/// Whether this build could take over from a snapshot.
pub(in crate::server) fn can_read(file: &File) -> io::Result<()> {
    snapshot::read::<Image<State>>(file).map(drop)
}

impl Namespace {
    /// From now on it outlives the daemon.
    pub fn keep(&mut self, fd_store: FdStore) -> io::Result<()> {
        self.broker.host.journal = Journal::create()?;
        self.snapshot(Form::Private)?;
        let host = &self.broker.host;
        let files =
            [host.arena.as_fd()].into_iter().chain(host.journal.files().into_iter().flatten());
        for (name, file) in FILES.iter().zip(files) {
            fd_store.keep(name, &[file])?;
        }
        self.fd_store = Some(fd_store);
        Ok(())
    }

    /// Keeps the journal short.
    #[cold]
    pub(super) fn checkpoint(&mut self) {
        if let Err(cause) = self.snapshot(Form::Private) {
            tracing::warn!("cannot take a snapshot of namespace {:?}: {cause}", self.name());
        }
    }

    /// Only between turns.
    pub fn snapshot(&mut self, form: Form) -> io::Result<()> {
        let mut journal = std::mem::take(&mut self.broker.host.journal);
        let outcome = journal.snapshot(&self.image(), form, self.broker.uses_rings());
        self.broker.host.journal = journal;
        outcome
    }

    /// Writes a portable snapshot for a rehearsal. It suits any version of the rings, since the
    /// clients can still [leave](Self::leave_rings) them.
    pub fn export(&self, file: &File) -> io::Result<()> {
        snapshot::write(file, &self.image(), Form::Portable, false).map(drop)
    }

    fn image(&self) -> Image<&State> {
        let sessions = self.sessions.iter().map(|(client, session)| SessionImage {
            client,
            admission: session.admission.clone(),
            input: session.inbox.pending().into(),
            reader: session.reader,
            output: self.broker.host.outboxes[client].unsent(),
        });
        Image {
            attributes: self.attributes.clone(),
            sessions: sessions.collect(),
            pending: self.broker.host.pending.clone(),
            state: self.broker.state(),
        }
    }
}
