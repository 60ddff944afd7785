//! A connection's way from the listener to a namespace.

use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::time::Duration;

use brokerd_protocol::limits::{HANDSHAKE_TIMEOUT, MAX_CLIENTS, MAX_HELLO_BYTES};
use brokerd_protocol::{ErrorKind, error};
use mio::Token;
use rustix::process::{Resource, geteuid, getrlimit};

use super::{EventLoop, Fault, watch};
use crate::server::connection::{Connection, Member};
use crate::server::handshake::Applicant;
use crate::server::listener::Arrival;
use crate::server::{handshake, now, screening, sys};
use brokerd_core::Time;

const ACCEPTS_PER_TURN: usize = 64;

/// The descriptors that the manager's store needs room for. The daemon's include some to spare.
const KEPT_FOR_DAEMON: usize = 16;
const KEPT_FOR_NAMESPACE: usize = 4;

/// The descriptors that a daemon has open while it takes over.
const OPEN_FOR_DAEMON: usize = 48;
const OPEN_FOR_NAMESPACE: usize = 12;

/// What each client adds to both of those counts.
const FILES_OF_CLIENT: usize = 2;

/// How long to leave the listener alone after it has failed, instead of spinning on it.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// The least time between two refusals in the log, so that nobody can flood it.
const REFUSAL_INTERVAL: Duration = Duration::from_secs(1);

impl EventLoop {
    pub(super) fn accept(&mut self, now: Time) {
        for _ in 0..ACCEPTS_PER_TURN {
            if self.accept_at.is_none_or(|due| due > now) {
                return;
            }
            match self.listener.accept() {
                Ok(Arrival::Client(socket)) => self.add(socket, now),
                Ok(Arrival::Surplus(socket)) => {
                    handshake::refuse(
                        socket,
                        0,
                        &handshake::out_of_resources(rustix::io::Errno::MFILE.into()),
                    );
                }
                Ok(Arrival::Nobody) => self.accept_at = None,
                Err(_) => self.accept_at = Some(now + ACCEPT_PAUSE),
            }
        }
    }

    /// Those whom no namespace admits are turned away here, so that they take up no place.
    fn add(&mut self, socket: OwnedFd, now: Time) {
        let credentials = match sys::peer_credentials(socket.as_fd()) {
            Ok(credentials) => credentials,
            Err(cause) => return handshake::refuse(socket, 0, &handshake::out_of_resources(cause)),
        };
        let key = self.connections.vacant_key();
        let known = screening::check_known(&credentials, &self.namespaces)
            .or_else(|refusal| if self.may_await_key() { Ok(()) } else { Err(refusal) });
        let identified =
            screening::check_identified(&credentials, &self.namespaces, self.config.private);
        let watched = identified.and(known).and_then(|()| {
            let most = self.max_clients();
            if self.connections.len() >= most {
                let or = if most < MAX_CLIENTS { ", or let it keep more files open" } else { "" };
                return Err(error!(
                    Limit,
                    "the daemon has {most} clients, which is its limit; close some{or}"
                ));
            }
            watch(&self.poll, &socket, Token(2 * key)).map_err(handshake::out_of_resources)
        });
        match watched {
            Ok(()) => {
                self.connections.insert(Connection::new(Rc::new(socket), credentials, now));
                self.awaiting_hello.push_back((now, key));
            }
            Err(fault) => {
                self.log_refusal(credentials.uid, &fault);
                handshake::refuse(socket, 0, &fault);
            }
        }
    }

    /// Whether a client may show an arena's key in place of its user. That is for root's processes
    /// that have become another user, at a private daemon, which has no access list to name them
    /// in.
    fn takes_keys(&self) -> bool {
        self.config.private && geteuid().is_root()
    }

    /// Those who have yet to show a key get at most half of the places.
    fn may_await_key(&self) -> bool {
        let waiting = self.connections.iter().filter(|(_, connection)| connection.member.is_none());
        self.takes_keys() && waiting.count() < self.max_clients() / 2
    }

    /// No more than the next daemon could take over. A manager drops without a word what its store
    /// has no room for.
    fn max_clients(&self) -> usize {
        let (store_size, namespaces) = (self.manager.store_size(), self.namespaces.len());
        if store_size == 0 {
            return MAX_CLIENTS;
        }
        let limit = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize);
        let in_store = store_size.saturating_sub(KEPT_FOR_DAEMON + KEPT_FOR_NAMESPACE * namespaces);
        let in_successor = limit.saturating_sub(OPEN_FOR_DAEMON + OPEN_FOR_NAMESPACE * namespaces);
        MAX_CLIENTS.min(in_store.min(in_successor) / FILES_OF_CLIENT)
    }

    pub(super) fn apply_hello(&mut self, key: usize) -> Result<Option<Time>, Fault> {
        let takes_keys = self.takes_keys();
        let connection = &mut self.connections[key];
        let (id, applicant) = match connection.hello.peek(MAX_HELLO_BYTES) {
            Ok(None) => return Ok(None),
            Ok(Some(frame)) => {
                let who = &connection.credentials;
                let examined = screening::examine(frame.body, who, &self.namespaces, takes_keys);
                connection.hello.consume(frame.body.len());
                examined
            }
            Err(fault) => (0, Err(fault)),
        };
        if let Err(fault) = applicant.and_then(|applicant| self.admit(key, id, applicant)) {
            handshake::refuse(&self.connections[key].socket.file, id, &fault);
            self.log_refusal(self.connections[key].credentials.uid, &fault);
            return Err(fault);
        }
        self.exit_if_unused_from = self.exit_if_unused_from.and(Some(Time(0)));
        Ok(None)
    }

    fn admit(&mut self, key: usize, id: u64, applicant: Applicant) -> Result<(), Fault> {
        let connection = &mut self.connections[key];
        let hello = std::mem::take(&mut connection.hello);
        if applicant.peer.rings && !hello.pending().is_empty() {
            return Err(error!(Protocol, "a client that asks for rings must wait for the welcome"));
        }
        connection.process =
            handshake::watch_process(applicant.peer.pid).map_err(handshake::out_of_resources)?;
        if let Some(process) = &connection.process {
            watch(&self.poll, process, Token(2 * key + 1)).map_err(handshake::out_of_resources)?;
        }
        let (index, is_watched) = (applicant.namespace, connection.process.is_some());
        let namespace = &mut self.namespaces[index];
        let client = namespace.admit(&connection.socket.file, id, applicant, is_watched)?;
        namespace.assign(client, key);
        namespace.take_in(client, |bytes| bytes.extend_from_slice(hello.pending()));
        connection.member = Some(Member { namespace: index, client });
        Ok(())
    }

    pub(super) fn drop_late_hellos(&mut self, now: Time) {
        while let Some(&(accepted_at, key)) = self.awaiting_hello.front() {
            let lacks_hello = |connection: &&Connection| {
                connection.member.is_none() && connection.accepted_at == accepted_at
            };
            if let Some(connection) = self.connections.get(key).filter(lacks_hello) {
                if now < accepted_at + HANDSHAKE_TIMEOUT {
                    return;
                }
                let fault = error!(Protocol, "no hello came within {HANDSHAKE_TIMEOUT:?}");
                handshake::refuse(&connection.socket.file, 0, &fault);
                self.close(key, None);
            }
            self.awaiting_hello.pop_front();
        }
    }

    fn log_refusal(&mut self, uid: u32, fault: &Fault) {
        if matches!(fault.kind(), ErrorKind::Denied | ErrorKind::Limit) && self.quiet_until <= now()
        {
            self.quiet_until = now() + REFUSAL_INTERVAL;
            tracing::warn!("refusing a connection of user {uid}: {fault}");
        }
    }
}
