//! A namespace in a snapshot, from which this build goes on after a crash.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use brokerd_protocol::shared::ring::Reader;
use serde::{Deserialize, Serialize};

use super::sessions::Admission;
use super::spilling::SPILL_FILE;
use super::{Attributes, Namespace};
use crate::server::host::PendingWork;
use crate::server::manager::FdStore;
use crate::server::outbox::Unsent;
use crate::store::Journal;
use crate::store::snapshot::{self, Body, Form};
use brokerd_core::{Broker, ClientId};

/// The names under which its own descriptors are kept: the arena's, and then the journal's.
pub(super) const FILES: [&str; 4] = ["mem", "even", "odd", "log"];

/// A namespace in a snapshot.
#[derive(Serialize, Deserialize)]
pub(super) struct Image<B> {
    pub attributes: Attributes,
    pub sessions: Vec<SessionImage>,
    pub pending: PendingWork,
    pub broker: B,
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
    Image::read(file).map(drop)
}

impl Image<Broker> {
    pub fn read(file: &File) -> io::Result<Self> {
        match snapshot::read(file)? {
            (Form::Private, body) => postcard::from_bytes(&body).map_err(io::Error::other),
            (Form::Handover, body) => Self::import(&body),
        }
    }
}

impl Namespace {
    /// From now on it outlives the daemon.
    pub fn keep(&mut self, fd_store: FdStore) -> io::Result<()> {
        self.host.journal = Journal::create()?;
        self.snapshot()?;
        let host = &self.host;
        let files =
            [host.arena.as_fd()].into_iter().chain(host.journal.files().into_iter().flatten());
        // First, since a namespace that has the others is whole.
        self.spill_file().map_or(Ok(()), |file| fd_store.keep(SPILL_FILE, &[file.as_fd()]))?;
        for (name, file) in FILES.iter().zip(files) {
            fd_store.keep(name, &[file])?;
        }
        self.fd_store = Some(fd_store);
        Ok(())
    }

    /// Keeps the journal short.
    #[cold]
    pub(super) fn checkpoint(&mut self) {
        if let Err(cause) = self.snapshot() {
            tracing::warn!("cannot take a snapshot of namespace {:?}: {cause}", self.name());
        }
    }

    /// Only between turns.
    pub fn snapshot(&mut self) -> io::Result<()> {
        self.replace_snapshot(Form::Private, |this, out| {
            postcard::to_io(&this.image(), out).map(drop).map_err(io::Error::other)
        })
    }

    pub(super) fn replace_snapshot(
        &mut self,
        form: Form,
        body: fn(&Self, &mut Body) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut journal = std::mem::take(&mut self.host.journal);
        let outcome = journal.snapshot(|file| {
            snapshot::write(file, form, self.broker.uses_rings(), |out| body(self, out))
        });
        self.host.journal = journal;
        outcome
    }

    pub(super) fn image(&self) -> Image<&Broker> {
        let sessions = self.sessions.iter().map(|(client, session)| SessionImage {
            client,
            admission: session.admission.clone(),
            input: session.inbox.pending().into(),
            reader: session.reader,
            output: self.host.outboxes[client].unsent(),
        });
        Image {
            attributes: self.attributes.clone(),
            sessions: sessions.collect(),
            pending: self.host.pending.clone(),
            broker: &self.broker,
        }
    }
}
