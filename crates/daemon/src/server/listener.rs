//! The listening socket.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use brokerd_protocol::address;
use rustix::fs::{Mode, fchmod};
use rustix::io::{Errno, ioctl_fionbio};
use rustix::net::{self, SocketAddrUnix, SocketType, sockopt};
use rustix::process::umask;

use super::Error;
use super::error::Context;
use super::socket_file::{self, FLAGS, Lock, OwnFile, claim_path, in_use, new_socket, unusable};
use crate::config::{Audience, Config};

const BACKLOG: i32 = 4096;

pub(super) struct Listener {
    /// Removed before the lock is let go.
    file: Option<OwnFile>,
    lock: Option<Lock>,
    socket: OwnedFd,
    /// Where it listens.
    pub path: PathBuf,
    /// Given up at the descriptor limit, so that a client can be told why it is turned away.
    reserve: Option<OwnedFd>,
}

pub(super) enum Arrival {
    Client(OwnedFd),
    /// There is no descriptor to spare for it.
    Surplus(OwnedFd),
    Nobody,
}

impl Listener {
    /// Listens on the socket that was `passed`, or else at the config's path.
    pub fn open(config: &Config, passed: Option<OwnedFd>) -> Result<Self, Error> {
        let listener = match passed {
            Some(socket) => Self::adopt(socket)?,
            None => return Self::bind(&config.socket, config.audience()),
        };
        if !config.is_stand_in {
            listener.open_to(config.audience());
        }
        Ok(listener)
    }

    fn bind(path: &Path, audience: Audience) -> Result<Self, Error> {
        let address = address::socket_address(path).map_err(Error::new)?;
        let has_file = address::abstract_name(path).is_none();
        let lock = has_file.then(|| claim_path(path, &address)).transpose()?;

        let socket = new_socket().cannot("make a socket")?;
        match bind_for(audience, &socket, &address) {
            Err(Errno::ADDRINUSE) => return Err(in_use(path)),
            bound => bound.map_err(|cause| unusable(path, cause.into()))?,
        }
        let listener = Self {
            file: has_file.then(|| OwnFile::at(path)).flatten(),
            lock,
            reserve: socket.try_clone().ok(),
            socket,
            path: path.into(),
        };
        listener.open_to(audience);
        net::listen(&listener.socket, BACKLOG).cannot("listen")?;
        Ok(listener)
    }

    /// Listens on a socket that a service manager has bound, and whose file stays when we go.
    fn adopt(socket: OwnedFd) -> Result<Self, Error> {
        let address = net::getsockname(&socket).and_then(SocketAddrUnix::try_from).ok();
        let listens = sockopt::socket_type(&socket) == Ok(SocketType::STREAM)
            && sockopt::socket_acceptconn(&socket) == Ok(true);
        let Some(address) = address.filter(|_| listens) else {
            return Err(Error::new(
                "the service manager passed something other than a listening Unix stream socket; \
                 give the socket unit ListenStream=PATH and Accept=no",
            ));
        };
        ioctl_fionbio(&socket, true).cannot("make the socket non-blocking")?;
        let path = match address.abstract_name() {
            Some(name) => &[b"@", name].concat(),
            None => address.path_bytes().unwrap_or_default(),
        };
        let (path, reserve) = (OsStr::from_bytes(path).into(), socket.try_clone().ok());
        Ok(Self { file: None, lock: None, socket, path, reserve })
    }

    /// Has its file stay when we go, for a daemon that takes the socket over.
    pub fn leave_in_place(&mut self) {
        std::mem::forget(self.file.take());
    }

    /// Has the file go when we do, as it would have with the earlier daemon that made it.
    pub fn take_over_file(&mut self) {
        self.file = OwnFile::at(&self.path);
    }

    /// In a forked child: closes its descriptors, and removes no file.
    pub fn leave_to_parent(mut self) {
        self.leave_in_place();
        self.lock.into_iter().for_each(Lock::leave_to_parent);
    }

    /// Lets `audience` connect, and as few others as a mode can.
    pub fn open_to(&self, audience: Audience) {
        if address::abstract_name(&self.path).is_none()
            && let Err(cause) = socket_file::open_to(&self.path, audience)
        {
            tracing::warn!("the socket {:?} keeps the mode that it has: {cause}", self.path);
        }
    }

    /// A surplus client must be dropped before the next call.
    pub fn accept(&mut self) -> io::Result<Arrival> {
        if self.reserve.is_none() {
            self.reserve = self.socket.try_clone().ok();
        }
        let accepted = match net::accept_with(&self.socket, FLAGS) {
            Err(Errno::MFILE | Errno::NFILE) if self.reserve.take().is_some() => {
                net::accept_with(&self.socket, FLAGS).map(Arrival::Surplus)
            }
            accepted => accepted.map(Arrival::Client),
        };
        match accepted {
            Err(Errno::AGAIN) => Ok(Arrival::Nobody),
            accepted => Ok(accepted?),
        }
    }
}

/// The file takes its mode from the socket. One for other users starts open to all, so that a
/// client that waits for us finds nobody listening yet, instead of being denied.
fn bind_for(audience: Audience, socket: &OwnedFd, address: &SocketAddrUnix) -> Result<(), Errno> {
    if audience == Audience::Owner {
        fchmod(socket, Mode::RUSR | Mode::WUSR)?;
        return net::bind(socket, address);
    }
    // Only the command has a config that admits others, so the umask is ours to change.
    let inherited = umask(Mode::XUSR | Mode::XGRP | Mode::XOTH);
    let bound = net::bind(socket, address);
    umask(inherited);
    bound
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
