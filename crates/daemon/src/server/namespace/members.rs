//! The coming and going of a namespace's members.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;

use brokerd_protocol::shared::region::Region;
use brokerd_protocol::shared::ring::Reader;
use brokerd_protocol::{Error, Event};
use serde::{Deserialize, Serialize};

use super::{Namespace, Step};
use crate::config::Credentials;
use crate::server::arena::Lease;
use crate::server::handshake::{self, Applicant};
use crate::server::inbox::Inbox;
use crate::server::link::{Link, hang_up};
use crate::server::now;
use crate::server::outbox::{Outbox, Unsent};
use crate::store::crash_point;
use brokerd_core::{Access, ClientId, Host, Peer, Time};

/// On what terms a client came in.
#[derive(Clone, Serialize, Deserialize)]
pub(in crate::server) struct Pass {
    /// Counts the namespace's admissions. It names the client's lease and its kept descriptors.
    pub number: u64,
    pub peer: Peer,
    pub credentials: Credentials,
    /// What the config gave it, and what is left of that within the limits.
    pub access: Access,
    granted: Access,
    /// Whether the daemon could watch its process.
    pub is_watched: bool,
    version: u32,
    hello_id: u64,
}

/// A member's place.
pub(in crate::server) struct Seat {
    pub pass: Pass,
    pub link: Rc<Link>,
    /// The loop's number for the connection.
    pub(super) key: usize,
    pub(super) inbox: Inbox,
    pub(super) reader: Reader,
}

impl Namespace {
    #[inline]
    pub fn seat(&self, client: ClientId) -> &Seat {
        &self.seats[client]
    }

    pub fn clients(&self) -> Vec<ClientId> {
        self.seats.iter().map(|(client, _)| client).collect()
    }

    /// Tells which of the loop's connections a client is.
    pub fn assign(&mut self, client: ClientId, key: usize) {
        self.seats[client].key = key;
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
        let number = self.register.admissions + 1;
        let pass =
            Pass { number, peer, credentials, access, granted, is_watched, version, hello_id: id };
        self.let_in(socket, pass).map_err(handshake::out_of_resources)
    }

    /// The descriptors are kept before the client hears of them, so a later daemon finds them.
    fn let_in(&mut self, socket: &Rc<OwnedFd>, pass: Pass) -> io::Result<ClientId> {
        let arena = self.lend_arena(&pass)?;
        let (region, rings) = pass.peer.rings.then(Region::create).transpose()?.unzip();
        if let Some(keeper) = &self.keeper {
            let files: Vec<_> = [&**socket].into_iter().chain(&rings).map(AsFd::as_fd).collect();
            keeper.keep(&pass.name(), &files)?;
        }
        let link = Link { socket: Rc::clone(socket), region, is_lost: false };
        let (client, number) = self.enter(pass, link, now());
        if let Err(cause) = self.welcome(client, number, arena.iter().chain(&rings)) {
            // The refusal that follows needs the socket.
            self.leave(client, None);
            return Err(cause);
        }
        crash_point();
        Ok(client)
    }

    pub(super) fn lend_arena(&self, pass: &Pass) -> io::Result<Option<OwnedFd>> {
        let lend = || self.broker.host.arena.lend(pass.lease(), pass.access == Access::Member);
        pass.peer.mapped.then(lend).transpose()
    }

    /// Returns the client's id, and the number to tell it.
    pub(super) fn enter(&mut self, pass: Pass, link: Link, now: Time) -> (ClientId, u64) {
        self.note(&Step::Enter { pass: Box::new(pass.clone()), now });
        self.register.admissions = pass.number;
        let (client, number) = self.broker.connect(pass.peer.clone(), now);
        self.broker.grant_access(client, pass.granted);
        let (inbox, reader) = (Inbox::new(pass.peer.rings), Reader::default());
        self.sit(
            client,
            Seat { pass, link: Rc::new(link), key: 0, inbox, reader },
            Unsent::default(),
        );
        (client, number)
    }

    pub(super) fn sit(&mut self, client: ClientId, seat: Seat, unsent: Unsent) {
        self.broker.host.outboxes.insert(client, Outbox::new(Rc::clone(&seat.link), unsent));
        self.seats.insert(client, seat);
    }

    pub(super) fn welcome<'f>(
        &self,
        client: ClientId,
        number: u64,
        files: impl Iterator<Item = &'f OwnedFd>,
    ) -> io::Result<()> {
        let Seat { pass, link, .. } = &self.seats[client];
        let (version, identity, budget) = (pass.version, self.register.identity, self.budget());
        let welcome = Event::Welcome { version, identity, client: number, budget, clock: now().0 };
        let files: Vec<_> = files.map(AsFd::as_fd).collect();
        handshake::answer(&link.socket, pass.hello_id, &welcome, &files)
    }

    /// Ends a membership and its connection. If the client is at fault, it is told why.
    pub fn dismiss(&mut self, client: ClientId, fault: Option<&Error>) {
        hang_up(&self.leave(client, fault).socket);
    }

    fn leave(&mut self, client: ClientId, fault: Option<&Error>) -> Rc<Link> {
        self.note(&Step::Dismiss { client, fault: fault.map(Into::into) });
        if let Some(fault) = fault {
            let (label, reason) = (self.broker.label(client), fault.message().escape_debug());
            self.broker.host.warn(&format!("dropping {label}: {reason}"));
            self.broker.host.send(client, 0, &Event::failure(fault));
        }
        self.broker.host.shut(client);
        let lingers = self.broker.disconnect(client);
        self.broker.host.outboxes.remove(client);
        self.broker.host.errands.restarts.retain(|&(asker, _)| asker != client);
        let Seat { pass, link, .. } = self.seats.remove(client).expect("the client has a seat");
        if lingers {
            self.await_unmapping(client, pass.lease());
        }
        if let Some(keeper) = &self.keeper {
            crash_point();
            keeper.forget(&pass.name());
            crash_point();
        }
        link
    }

    /// Tells every member why the daemon ends for good.
    pub fn part(&mut self, farewell: &Error) {
        self.warn_of_losses("the stop drops");
        for client in self.clients() {
            self.broker.host.send(client, 0, &Event::failure(farewell));
            self.broker.host.shut(client);
            hang_up(&self.seats[client].link.socket);
        }
    }
}

impl Pass {
    fn lease(&self) -> Lease {
        Lease(self.number)
    }

    /// Short, because all names must fit in one environment variable.
    pub(super) fn name(&self) -> String {
        format!("{:x}", self.number)
    }
}
