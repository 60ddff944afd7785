//! Clients' sessions in a namespace: admitting them, and ending them.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;

use brokerd_protocol::shared::region::{Region, sealed_memory};
use brokerd_protocol::shared::ring::Reader;
use brokerd_protocol::{Error, Event};
use serde::{Deserialize, Serialize};

use super::{Namespace, Step};
use crate::config::Credentials;
use crate::server::arena::MappingId;
use crate::server::handshake::{self, Applicant};
use crate::server::inbox::Inbox;
use crate::server::link::{Link, hang_up};
use crate::server::now;
use crate::server::outbox::{Outbox, Unsent};
use crate::store::crash_point;
use brokerd_core::{Access, ClientId, Host, Peer, Time};

/// Who a client is, and what it was allowed when it connected.
#[derive(Clone, Serialize, Deserialize)]
pub(in crate::server) struct Admission {
    /// Counts the namespace's admissions. It names the client's mapping and its kept descriptors.
    pub number: u64,
    pub peer: Peer,
    pub credentials: Credentials,
    /// What the config allows it. `granted` is what is left of that within the namespace's limits.
    pub access: Access,
    pub(super) granted: Access,
    /// Whether the daemon could watch its process.
    pub is_watched: bool,
    pub(super) version: u32,
    pub(super) hello_id: u64,
}

/// What a namespace has for one connected client.
pub(in crate::server) struct Session {
    pub admission: Admission,
    pub link: Rc<Link>,
    /// The loop's number for the connection.
    pub(super) key: usize,
    pub(super) inbox: Inbox,
    pub(super) reader: Reader,
}

impl Namespace {
    #[inline]
    pub fn session(&self, client: ClientId) -> &Session {
        &self.sessions[client]
    }

    pub fn clients(&self) -> Vec<ClientId> {
        self.sessions.iter().map(|(client, _)| client).collect()
    }

    /// Tells which of the loop's connections a client is.
    pub fn assign(&mut self, client: ClientId, key: usize) {
        self.sessions[client].key = key;
    }

    /// Welcomes a client, whose `hello` had `id`.
    pub fn admit(
        &mut self,
        socket: &Rc<OwnedFd>,
        id: u64,
        applicant: Applicant,
        is_watched: bool,
    ) -> Result<ClientId, Error> {
        let Applicant { peer, credentials, version, access, .. } = applicant;
        let granted = self.broker.access_within_limits(&peer, access)?;
        let number = self.attributes.admissions + 1;
        let admission = Admission {
            number,
            peer,
            credentials,
            access,
            granted,
            is_watched,
            version,
            hello_id: id,
        };
        self.let_in(socket, admission).map_err(handshake::out_of_resources)
    }

    /// The descriptors are kept before the client hears of them, so a later daemon finds them.
    fn let_in(&mut self, socket: &Rc<OwnedFd>, admission: Admission) -> io::Result<ClientId> {
        let arena = self.lend_arena(&admission)?;
        let (region, rings) = admission.peer.rings.then(Region::create).transpose()?.unzip();
        if let Some(fd_store) = &self.fd_store {
            let files: Vec<_> = [&**socket].into_iter().chain(&rings).map(AsFd::as_fd).collect();
            fd_store.keep(&admission.name(), &files)?;
        }
        let link = Link { socket: Rc::clone(socket), region, is_lost: false };
        let (client, number) = self.enter(admission, link, now());
        if let Err(cause) = self.welcome(client, number, arena.iter().chain(&rings)) {
            // The refusal that follows needs the socket.
            self.leave(client, None);
            return Err(cause);
        }
        crash_point();
        Ok(client)
    }

    pub(super) fn lend_arena(&self, admission: &Admission) -> io::Result<Option<OwnedFd>> {
        if admission.access == Access::Monitor {
            // Clients expect a file to map.
            return sealed_memory("brokerd-nothing", 1).map(Some);
        }
        let lend =
            || self.host.arena.lend(admission.mapping_id(), admission.access == Access::Member);
        admission.peer.mapped.then(lend).transpose()
    }

    /// Returns the client's id, and the number to tell it.
    pub(super) fn enter(&mut self, admission: Admission, link: Link, now: Time) -> (ClientId, u64) {
        self.note(&Step::Enter { admission: Box::new(admission.clone()), now });
        self.attributes.admissions = admission.number;
        let (client, number) = self.broker.connect(admission.peer.clone(), admission.granted, now);
        let (inbox, reader) = (Inbox::new(admission.peer.rings), Reader::default());
        self.add_session(
            client,
            Session { admission, link: Rc::new(link), key: 0, inbox, reader },
            Unsent::default(),
        );
        (client, number)
    }

    pub(super) fn add_session(&mut self, client: ClientId, session: Session, unsent: Unsent) {
        self.host.outboxes.insert(client, Outbox::new(Rc::clone(&session.link), unsent));
        self.sessions.insert(client, session);
    }

    pub(super) fn welcome<'f>(
        &self,
        client: ClientId,
        number: u64,
        files: impl Iterator<Item = &'f OwnedFd>,
    ) -> io::Result<()> {
        let Session { admission, link, .. } = &self.sessions[client];
        let (version, identity, budget) =
            (admission.version, self.attributes.identity, self.budget());
        let welcome = Event::Welcome { version, identity, client: number, budget, clock: now().0 };
        let files: Vec<_> = files.map(AsFd::as_fd).collect();
        handshake::answer(&link.socket, admission.hello_id, &welcome, &files)
    }

    /// Ends a membership and its connection. If the client is at fault, it is told why.
    pub fn dismiss(&mut self, client: ClientId, fault: Option<&Error>) {
        hang_up(&self.leave(client, fault).socket);
    }

    fn leave(&mut self, client: ClientId, fault: Option<&Error>) -> Rc<Link> {
        self.note(&Step::Dismiss { client, fault: fault.map(Into::into) });
        if let Some(fault) = fault {
            let (label, reason) = (self.broker.label(client), fault.message().escape_debug());
            self.host.warn(&format!("dropping {label}: {reason}"));
            self.host.send(client, 0, &Event::failure(fault));
        }
        self.host.shut(client);
        let lingers = self.broker.disconnect(&mut self.host, client);
        self.host.outboxes.remove(client);
        self.host.pending.restarts.retain(|&(asker, _)| asker != client);
        let Session { admission, link, .. } =
            self.sessions.remove(client).expect("the client has a session");
        if lingers {
            self.await_unmapping(client, admission.mapping_id());
        }
        if let Some(fd_store) = &self.fd_store {
            crash_point();
            fd_store.forget(&admission.name());
            crash_point();
        }
        link
    }

    /// Tells every member why the daemon ends for good.
    pub fn disconnect_all(&mut self, farewell: &Error) {
        self.warn_of_losses("the stop drops");
        for client in self.clients() {
            self.host.send(client, 0, &Event::failure(farewell));
            self.host.shut(client);
            hang_up(&self.sessions[client].link.socket);
        }
    }
}

impl Admission {
    fn mapping_id(&self) -> MappingId {
        MappingId(self.number)
    }

    /// Short, because all names must fit in one environment variable.
    pub(super) fn name(&self) -> String {
        format!("{:x}", self.number)
    }
}
