//! Taking a namespace over from an earlier daemon: its last snapshot, and a replay of its journal.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::OwnedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use brokerd_protocol::shared::region::Region;
use brokerd_protocol::{Error, error};
use rustix::fs::{FileType, fstat};

use super::image::{FILES, Image, SessionImage};
use super::sessions::{Admission, Session};
use super::spilling::SPILL_FILE;
use super::{Namespace, Step};
use crate::server::arena::Arena;
use crate::server::host::NamespaceHost;
use crate::server::inbox::Inbox;
use crate::server::link::{Link, hang_up};
use crate::server::manager::FdStore;
use crate::server::program::Files;
use crate::store::snapshot::{Form, Header};
use crate::store::{Journal, crash_point};
use brokerd_core::{Broker, ClientId, Time};

/// The files that an earlier daemon left of a namespace. Finding and loading it changes nothing.
pub(in crate::server) struct KeptNamespace {
    pub header: Header,
    arena: OwnedFd,
    journal: Journal,
}

/// A kept namespace whose snapshot has been read.
pub(in crate::server) struct Loaded(KeptNamespace, Image<Broker>);

impl KeptNamespace {
    /// `None` if the daemon died while it was making the namespace.
    pub fn find(fd_store: &FdStore, files: &Files) -> io::Result<Option<Self>> {
        let [Some(arena), Some(even), Some(odd), Some(log)] =
            FILES.map(|name| fd_store.find(name, files).map(OwnedFd::try_clone))
        else {
            return Ok(None);
        };
        let journal = Journal::open([even?, odd?, log?])?;
        let header = Header::read(journal.last_snapshot().expect("it has files"))?;
        Ok(Some(Self { header, arena: arena?, journal }))
    }

    pub fn load(self) -> io::Result<Loaded> {
        let image = Image::read(self.journal.last_snapshot().expect("it has files"))?;
        Ok(Loaded(self, image))
    }
}

impl Loaded {
    /// Brings the namespace to where the last daemon left it. `None` if the replay crashes, as that
    /// daemon may have at the same place: its clients are then let go, since another try would too.
    pub fn recover(
        self,
        mut files: Files,
        fd_store: FdStore,
        waker: Arc<mio::Waker>,
    ) -> io::Result<Option<Namespace>> {
        let Self(KeptNamespace { header, arena, journal }, image) = self;
        let name = image.attributes.name.clone();
        let mut unwanted: BTreeSet<String> = files.keys().cloned().collect();
        let host = NamespaceHost::new(
            Arena::open(arena, Arc::clone(&waker))?,
            journal,
            image.pending,
            Arc::clone(&waker),
        );
        if let Some(file) = files.remove(SPILL_FILE).and_then(|mut files| files.pop()) {
            host.spill.file().get_or_init(|| file.into());
        }
        let mut namespace = Namespace::of(image.attributes, image.broker, host);
        let mut links = Links { files, is_handover: header.form() == Form::Handover };

        let replay = AssertUnwindSafe(|| namespace.replay(image.sessions, &mut links));
        let Ok(replayed) = catch_unwind(replay) else {
            tracing::error!(
                "namespace {name:?} crashed again in its replay, so it starts afresh: its clients \
                 are disconnected, and only its durable queues keep their messages"
            );
            unwanted.iter().for_each(|name| fd_store.forget(name));
            return Ok(None);
        };
        replayed?;
        if links.is_handover {
            // Only its own build's entries may follow a snapshot, and the sockets are about to be
            // used.
            namespace.snapshot()?;
        }
        let sessions = namespace.sessions.iter().map(|(_, session)| session.admission.name());
        sessions
            .chain(FILES.into_iter().chain([SPILL_FILE]).map(String::from))
            .for_each(|name| _ = unwanted.remove(&name));
        unwanted.iter().for_each(|name| fd_store.forget(name));
        crash_point();
        namespace.fd_store = Some(fd_store);
        namespace.resume();
        if namespace.broker.is_resuming() {
            namespace.advance(Time(0));
        }
        namespace.resume_disk(waker).map_err(io::Error::other)?;
        Ok(Some(namespace))
    }
}

/// The clients' descriptors that no session has taken yet.
struct Links {
    files: Files,
    /// The last daemon stopped between two turns, so it is known what went through each socket.
    is_handover: bool,
}

impl Links {
    /// A client's link, and the descriptor of its rings.
    fn take(&mut self, admission: &Admission) -> io::Result<(Link, Option<OwnedFd>)> {
        let is_socket = |file: &OwnedFd| {
            fstat(file).is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode).is_socket())
        };
        let files = self.files.remove(&admission.name()).unwrap_or_default();
        let (mut sockets, mut rings): (Vec<_>, Vec<_>) = files.into_iter().partition(is_socket);
        let (socket, rings) = (sockets.pop(), rings.pop());
        // Rings that the client has left are still kept, and may have another layout.
        let rings = rings.filter(|_| admission.peer.rings);
        let region = rings.as_ref().map(Region::map).transpose()?;
        let is_whole = if admission.peer.rings { region.is_some() } else { self.is_handover };
        let link = match socket {
            Some(socket) if is_whole => Link { socket: Rc::new(socket), region, is_lost: false },
            socket => {
                socket.into_iter().for_each(hang_up);
                Link::lost(region)?
            }
        };
        Ok((link, rings))
    }
}

impl Namespace {
    fn replay(&mut self, sessions: Vec<SessionImage>, links: &mut Links) -> io::Result<()> {
        let started = Instant::now();
        for SessionImage { client, admission, input, reader, output } in sessions {
            let (link, mut inbox) =
                (Rc::new(links.take(&admission)?.0), Inbox::new(admission.peer.rings));
            inbox.bytes = input;
            self.add_session(client, Session { admission, link, key: 0, inbox, reader }, output);
        }
        let mut input = Vec::new();
        while let Some(step) = self.host.journal.next_step(&mut input) {
            self.replay_step(step, &input, links)?;
            self.host.drop_repeats();
        }
        crash_point();
        self.host.journal.add_work(started.elapsed());
        Ok(())
    }

    /// Results are dropped. What the loop did about one is a later step, and if the daemon died
    /// before that, the loop comes upon the cause again.
    fn replay_step(&mut self, step: Step, input: &[u8], links: &mut Links) -> io::Result<()> {
        match step {
            Step::Configure => self.configure(&rmp_serde::from_slice(input).expect("a config")),
            Step::Abandon => self.abandon(),
            Step::Enter { admission, now } => {
                let (link, rings) = links.take(&admission)?;
                let (client, number) = self.enter(*admission, link, now);
                if !self.host.journal.is_behind() {
                    // The daemon may have died before the welcome. A client that has had one
                    // skips the second.
                    let arena = self.lend_arena(&self.sessions[client].admission)?;
                    let _ = self.welcome(client, number, arena.iter().chain(&rings));
                }
            }
            Step::TakeIn { client } => _ = self.take_in(client, |to| to.extend_from_slice(input)),
            Step::Apply { client, now, until, overdue } => {
                self.sessions[client].inbox.set_overdue(overdue);
                let _ = self.apply(client, now, until);
            }
            Step::Advance { now } => self.advance(now),
            Step::Relieve { client } => self.relieve(client),
            Step::Dismiss { client, fault } => self.dismiss(client, fault.map(Into::into).as_ref()),
            Step::Unmapped { clients } => self.unmapped(&clients),
            Step::LeaveRings { now } => {
                self.leave_rings(now);
                links.is_handover = !self.host.journal.is_behind();
            }
            Step::TakeBackAll { now } => self.take_back_all(now),
            Step::Trimmed => self.trimmed(),
            Step::CountTakeover => self.count_takeover(),
            Step::SetBudget { budget } => self.set_budget(budget),
            Step::SetSpillSize { size } => self.set_spill_size(size),
            Step::Transferred { report } => self.transferred(report),
            Step::WarnOfLosses => self.warn_of_losses(""),
            Step::Stored { report } => self.stored(report),
            Step::AnswerRestarts { client, failure } => {
                self.answer_restarts(client, failure.map(Error::from).as_ref().map_or(Ok(()), Err));
            }
        }
        Ok(())
    }

    /// Does what the last daemon may have been about to do.
    fn resume(&mut self) {
        let host = &mut self.host;
        host.pending.trims.iter().for_each(|&extent| host.arena.trim(extent));
        self.broker.resend_transfers(host);
        for (client, session) in self.sessions.iter() {
            host.outboxes[client].drop_repeats();
            host.retry(client);
            if session.has_ring() {
                session.release_ring();
                session.link.wake();
            }
        }
    }

    /// Why a client that has come through a recovery cannot go on.
    pub fn fault_of(&self, client: ClientId) -> Option<Error> {
        let is_impossible = self.host.outboxes[client].is_impossible();
        is_impossible.then(|| error!(Protocol, "the ring holds more than was ever sent"))
    }
}
