//! A broker with its arena and its members.
//!
//! Every method that changes the broker first notes a [`Step`] in the journal, and a replay calls
//! the same methods. Each namespace has a journal of its own, and recovers by itself.

mod durable;
mod handover;
mod image;
mod input;
mod leave_rings;
mod lingering;
mod recovery;
mod sessions;
#[cfg(test)]
pub(super) mod simulation;
mod spilling;
mod step;

use std::ffi::OsString;
use std::io;
use std::sync::Arc;

use brokerd_protocol::{Error, Event};
use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};

pub(super) use self::image::can_read;
use self::lingering::Lingering;
pub(super) use self::recovery::KeptNamespace;
use self::sessions::Session;
use self::step::Step;
use super::arena::Arena;
use super::host::{NamespaceHost, PendingWork};
use super::manager::FdStore;
use super::outbox::SendError;
use super::{now, sys};
use crate::config::{Members, NamespaceConfig};
use crate::store::Journal;
use brokerd_core::ByClient;
use brokerd_core::{Broker, ClientId, Host, Time, arena_len};

/// The least fall in bookkeeping for which the heap's pages go back to the kernel.
const HEAP_SLACK: u64 = 16 << 20;

pub(super) struct Namespace {
    attributes: Attributes,
    broker: Broker,
    host: NamespaceHost,
    sessions: ByClient<Session>,
    /// Where its descriptors wait for the next daemon, if there can be one.
    fd_store: Option<FdStore>,
    /// The most bookkeeping that there has been since the heap was trimmed.
    peak_bookkeeping: u64,
    /// Whether a request has been applied in this turn.
    has_worked: bool,
}

/// What a namespace knows beside its broker and its clients.
#[derive(Clone, Serialize, Deserialize)]
struct Attributes {
    name: String,
    members: Members,
    identity: u64,
    admissions: u64,
    /// How often another process has taken it over.
    takeovers: u64,
    /// The largest budget that its arena has room for.
    max_budget: u64,
    lingering: Lingering,
    state_dir: Option<OsString>,
}

fn random() -> io::Result<u64> {
    let mut bytes = [0; 8];
    getrandom(&mut bytes, GetRandomFlags::empty())?;
    Ok(u64::from_le_bytes(bytes))
}

impl Namespace {
    /// It admits only operators until it is [configured](Self::configure), and dies with the
    /// daemon until it is [kept](Self::keep).
    pub fn new(
        name: &str,
        budget: u64,
        max_budget: u64,
        waker: Arc<mio::Waker>,
    ) -> io::Result<Self> {
        let len = arena_len(max_budget);
        let arena = Arena::create(len, Arc::clone(&waker))?;
        let places = arena.places(len);
        let host = NamespaceHost::new(arena, Journal::default(), PendingWork::default(), waker);
        let (members, lingering, state_dir) = Default::default();
        let attributes = Attributes {
            name: name.into(),
            members,
            identity: random()?,
            admissions: 0,
            takeovers: 0,
            max_budget,
            lingering,
            state_dir,
        };
        Ok(Self::of(attributes, Broker::new(budget, places, random()?, now()), host))
    }

    fn of(attributes: Attributes, broker: Broker, mut host: NamespaceHost) -> Self {
        (host.members, host.takeovers) = (attributes.members.clone(), attributes.takeovers);
        let sessions = ByClient::default();
        Self {
            attributes,
            broker,
            host,
            sessions,
            fd_store: None,
            peak_bookkeeping: 0,
            has_worked: false,
        }
    }

    pub fn name(&self) -> &str {
        &self.attributes.name
    }

    /// See [`Arena::key`].
    pub fn key(&self) -> Option<String> {
        self.host.arena.key()
    }

    pub fn members(&self) -> &Members {
        &self.attributes.members
    }

    pub fn budget(&self) -> u64 {
        self.broker.budget()
    }

    pub fn largest_payload(&self) -> u64 {
        self.broker.largest_payload()
    }

    pub fn max_budget(&self) -> u64 {
        self.attributes.max_budget
    }

    pub fn set_budget(&mut self, budget: u64) {
        self.note(&Step::SetBudget { budget });
        self.broker.set_budget(&mut self.host, budget);
    }

    pub fn count_takeover(&mut self) {
        self.note(&Step::CountTakeover);
        self.attributes.takeovers += 1;
        self.host.takeovers = self.attributes.takeovers;
    }

    #[inline]
    fn note(&mut self, step: &Step) {
        self.host.journal.step(step, &[]);
    }

    /// Applies all but the size.
    pub fn configure(&mut self, config: &NamespaceConfig) {
        // Settings leave out what is unset, so only a format with names can read them back.
        let encoded = rmp_serde::to_vec_named(config).expect("a config serializes");
        self.host.journal.step(&Step::Configure, &encoded);
        self.set_members(config.members.clone());
        self.broker.set_limits(&mut self.host, config.limits);
        for error in self.broker.declare(&mut self.host, &config.queues) {
            self.host.warn(&format!("in namespace {:?}, {error}", self.attributes.name));
        }
    }

    /// For a namespace that the config no longer has: admits only operators from now on.
    pub fn abandon(&mut self) {
        self.note(&Step::Abandon);
        self.set_members(Members::default());
    }

    fn set_members(&mut self, members: Members) {
        self.host.members = members.clone();
        self.attributes.members = members;
    }

    pub fn collect_trimmed(&mut self) {
        while self.host.arena.next_trimmed().is_some() {
            self.trimmed();
        }
    }

    fn trimmed(&mut self) {
        self.note(&Step::Trimmed);
        if let Some(extent) = self.host.pending.trims.pop_front() {
            self.broker.trimmed(extent);
        }
    }

    /// Who waits for a restart, and under which id.
    pub fn restarts(&self) -> &[(ClientId, u64)] {
        &self.host.pending.restarts
    }

    /// Answers all that `client` has asked for.
    pub fn answer_restarts(&mut self, client: ClientId, outcome: Result<(), &Error>) {
        self.note(&Step::AnswerRestarts { client, failure: outcome.err().map(Into::into) });
        let answer = outcome.map_or_else(Event::failure, |()| Event::Done { value: 0 });
        let asked = self.host.pending.restarts.extract_if(.., |asker| asker.0 == client);
        for (_, id) in asked.filter(|&(_, id)| id != 0).collect::<Vec<_>>() {
            self.host.send(client, id, &answer);
        }
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.broker.next_deadline().into_iter().chain(self.attributes.lingering.next_look()).min()
    }

    /// Does everything that has become possible or due by `now`, and sends what comes of it, until
    /// some connection needs the loop's care. Returns the loop's number for that one.
    pub fn flush(&mut self, now: Time) -> Option<(usize, SendError)> {
        self.check_lingering(now);
        loop {
            self.advance(now);
            match self.host.flush()? {
                (client, Ok(())) => self.relieve(client),
                (client, Err(trouble)) => return Some((self.sessions[client].key, trouble)),
            }
        }
    }

    /// The processors of the clients that have been sent something since the last call, as bits.
    pub fn take_reached(&mut self) -> u64 {
        std::mem::take(&mut self.host.reached)
    }

    fn advance(&mut self, now: Time) {
        self.note(&Step::Advance { now });
        self.broker.flush(&mut self.host, now);
        self.host.disk.iter_mut().for_each(|disk| disk.flush(&mut self.host.recalls));
    }

    fn relieve(&mut self, client: ClientId) {
        self.note(&Step::Relieve { client });
        self.host.outboxes[client].is_congested = false;
        self.broker.relieve(client);
    }

    /// The last thing in a turn, which began at `began`.
    pub fn tidy(&mut self, began: Time) {
        // Only when a backlog has halved, so the cost is small beside that of its messages.
        let bookkeeping = self.broker.bookkeeping();
        self.peak_bookkeeping = self.peak_bookkeeping.max(bookkeeping);
        let has_shrunk = self.peak_bookkeeping - bookkeeping > bookkeeping.max(HEAP_SLACK);
        if has_shrunk {
            self.peak_bookkeeping = bookkeeping;
            sys::trim_heap();
        }
        if self.fd_store.is_some() {
            if std::mem::take(&mut self.has_worked) {
                self.host.journal.add_work(now() - began);
            }
            if has_shrunk || self.host.journal.wants_snapshot() {
                self.checkpoint();
            }
        }
    }
}
