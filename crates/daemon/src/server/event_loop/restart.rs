//! Handing over to the next daemon, and taking over from the last.

use std::fs::File;
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::{io, thread};

use brokerd_protocol::error;
use mio::Token;
use rustix::fs::{MemfdFlags, memfd_create};

use super::{Ending, EventLoop, Fault, watch};
use crate::server::connection::{Connection, Member};
use crate::server::error::Context;
use crate::server::namespace::Namespace;
use crate::server::{Error, handshake, now, rehearsal};
use crate::store::ring_version;

impl EventLoop {
    /// Takes up the connections of the clients that the namespaces came with.
    pub(super) fn rejoin(&mut self) -> io::Result<()> {
        for (index, namespace) in self.namespaces.iter_mut().enumerate() {
            for client in namespace.clients() {
                let (session, key) = (namespace.session(client), self.connections.vacant_key());
                let (socket, credentials) =
                    (Rc::clone(&session.link.socket), &session.admission.credentials);
                let mut connection = Connection::new(socket, credentials.clone(), now());
                connection.member = Some(Member { namespace: index, client });
                connection.fault = namespace.fault_of(client);
                (connection.is_active, connection.socket.is_readable) = (true, true);
                watch(&self.poll, &connection.socket.file, Token(2 * key))?;
                if session.admission.is_watched {
                    connection.process = handshake::watch_process(credentials.pid)?;
                    match &connection.process {
                        Some(process) => watch(&self.poll, process, Token(2 * key + 1))?,
                        None => connection.socket.has_hung_up = true,
                    }
                }
                namespace.assign(client, key);
                self.active.push(self.connections.insert(connection));
            }
        }
        self.expel_outsiders();
        Ok(())
    }

    /// Refuses restarts or begins one, and hands over when the rehearsal has gone well. Says
    /// whether anyone has asked.
    #[inline]
    pub(super) fn attend_to_restarts(&mut self) -> bool {
        if !self.is_restart_wanted() {
            self.rehearsal = None;
            return false;
        }
        self.refuse_restarts_of_members();
        if let Err(cause) = self.advance_restart() {
            tracing::warn!("{cause}");
            self.answer_restarts(Err(&cause));
        }
        true
    }

    #[inline]
    fn is_restart_wanted(&self) -> bool {
        self.namespaces.iter().any(|namespace| !namespace.restarts().is_empty())
    }

    fn refuse_restarts_of_members(&mut self) {
        for namespace in &mut self.namespaces {
            for (client, _) in namespace.restarts().to_vec() {
                let who = &namespace.session(client).admission.credentials;
                if !who.is_operator() {
                    let uid = who.uid;
                    let advice = "run this as root or as the daemon's user";
                    let refusal = error!(Denied, "user {uid} may not restart the daemon; {advice}");
                    namespace.answer_restarts(client, Err(&refusal));
                }
            }
        }
    }

    fn advance_restart(&mut self) -> Result<(), Fault> {
        if !self.is_restart_wanted() {
            return Ok(());
        } else if self.config.private {
            return Err(error!(Invalid, "a private daemon has the version of its program"));
        } else if self.manager.fd_store().is_none() {
            return Err(error!(
                Invalid,
                "nobody would start this daemon again; run it without --no-supervise"
            ));
        } else if self.config.is_piped {
            return Err(not_replaced("its config came through a pipe; next time, use a file"));
        }
        let outcome = match &self.rehearsal {
            None => self.rehearse().map_err(|cause| cause.to_string()),
            Some(rehearsal) => rehearsal.try_recv().map_or(Ok(()), |verdict| {
                verdict.map(|rings| self.ending = self.ending.or(Some(Ending::HandOver(rings))))
            }),
        };
        outcome.map_err(|cause| not_replaced(&cause))
    }

    /// The loop goes on meanwhile, so a program that hangs holds up nobody.
    fn rehearse(&mut self) -> io::Result<()> {
        let export = |namespace: &mut Namespace| {
            namespace.take_back_all(now());
            let file = File::from(memfd_create("brokerd-rehearsal", MemfdFlags::CLOEXEC)?);
            namespace.export(&file).map(|()| file)
        };
        let snapshots = self.namespaces.iter_mut().map(export).collect::<io::Result<Vec<_>>>()?;
        let start_timeout =
            snapshots.iter().map(rehearsal::start_timeout).sum::<io::Result<_>>()?;
        self.manager.allow_successor(start_timeout);
        let ((verdict, rehearsal), waker) = (mpsc::channel(), Arc::clone(&self.waker));
        thread::Builder::new().name("brokerd-restart".into()).spawn(move || {
            let _ = verdict.send(snapshots.into_iter().try_fold(0, |_, it| rehearsal::run(it)));
            let _ = waker.wake();
        })?;
        self.rehearsal = Some(rehearsal);
        Ok(())
    }

    pub(super) fn answer_restarts(&mut self, outcome: Result<(), &Fault>) {
        self.rehearsal = None;
        for namespace in &mut self.namespaces {
            while let Some(&(client, _)) = namespace.restarts().first() {
                namespace.answer_restarts(client, outcome);
            }
        }
    }

    /// Leaves every namespace as any later build can read it, and every client connected.
    pub(super) fn hand_over(&mut self) -> Result<(), Error> {
        self.listener.leave_in_place();
        if let Some(Ending::HandOver(theirs)) = self.ending
            && theirs != ring_version()
        {
            self.leave_rings(theirs);
        }
        self.namespaces.iter_mut().for_each(|namespace| namespace.take_back_all(now()));
        self.namespaces.iter_mut().try_for_each(Namespace::hand_over).cannot("hand over")
    }

    /// Only this build knows the layout of its rings, so it is this one that empties them.
    fn leave_rings(&mut self, theirs: u32) {
        let count: usize = self.namespaces.iter().map(Namespace::clients_with_rings).sum();
        tracing::warn!(
            "the installed program has ring version {theirs}, not {}, so {count} clients go on over \
             their sockets; that is slower and does not outlast a crash of the daemon, so upgrade \
             and restart them too",
            ring_version()
        );
        for namespace in &mut self.namespaces {
            for (client, fault) in namespace.leave_rings(now()) {
                namespace.dismiss(client, Some(&fault));
            }
        }
    }
}

pub(super) fn not_replaced(cause: &str) -> Fault {
    error!(Other, "the daemon was not replaced, and goes on with all that it has: {cause}")
}
