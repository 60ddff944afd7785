//! A connection's first frame, and the answer that admits or refuses it.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use brokerd_protocol::limits::MAX_NAME_BYTES;
use brokerd_protocol::shared::RING_VERSION;
use brokerd_protocol::{DEFAULT_NAMESPACE, Error, Event, Request, VERSION, error};
use rustix::io::Errno;
use rustix::net::{self, SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use rustix::process::{Pid, PidfdFlags, geteuid, pidfd_open};

use super::sys;
use crate::broker::Peer;

/// A client that may come in.
pub(super) struct Applicant {
    pub peer: Peer,
    pub version: u32,
}

/// Reads a `hello`. Returns its id too, under which it must be answered either way.
pub(super) fn examine(socket: &OwnedFd, frame: &[u8]) -> (u64, Result<Applicant, Error>) {
    let (id, request) = Request::decode(frame);
    let examine = || {
        // First of all, so that a stranger learns nothing else.
        let credentials = sys::peer_credentials(socket).map_err(out_of_resources)?;
        let (uid, own) = (credentials.uid, geteuid().as_raw());
        if uid != own {
            return Err(error!(
                Denied,
                "this daemon admits only user {own}, not user {uid}; run as that user, or start your own daemon"
            ));
        }
        let Request::Hello(hello) = request? else {
            return Err(error!(Protocol, "the first frame must be a hello"));
        };
        if hello.version == 0 {
            return Err(error!(
                Protocol,
                "there is no protocol version 0; this daemon speaks 1 to {VERSION}"
            ));
        }
        if let Some(namespace) = hello.namespace.filter(|&namespace| namespace != DEFAULT_NAMESPACE)
        {
            let namespace: String = namespace.chars().take(MAX_NAME_BYTES).collect();
            return Err(error!(
                NotFound,
                "there is no namespace {namespace:?}; this daemon has only {DEFAULT_NAMESPACE:?}"
            ));
        }
        if hello.name.len() > MAX_NAME_BYTES {
            return Err(error!(
                Invalid,
                "the client's name has {} bytes; shorten it to {MAX_NAME_BYTES}",
                hello.name.len()
            ));
        }
        let rings = hello.map && hello.ring_version == RING_VERSION;
        let peer = Peer {
            name: hello.name.into(),
            pid: credentials.pid as u32,
            uid,
            mapped: hello.map,
            rings,
        };
        Ok(Applicant { peer, version: hello.version.min(VERSION) })
    };
    (id, examine())
}

/// A descriptor that becomes readable when a process exits, if the kernel lets us watch that one.
pub(super) fn watch_process(pid: u32) -> io::Result<Option<OwnedFd>> {
    match Pid::from_raw(pid as i32).map(|pid| pidfd_open(pid, PidfdFlags::empty())) {
        Some(Err(cause @ (Errno::MFILE | Errno::NFILE))) => Err(cause.into()),
        opened => Ok(opened.and_then(Result::ok)),
    }
}

pub(super) fn out_of_resources(cause: io::Error) -> Error {
    error!(
        Limit,
        "the daemon cannot take another client: {cause}; close some, or raise its limit on open files"
    )
}

/// Sends a connection's first frame, for which a new socket always has room.
pub(super) fn answer(
    socket: impl AsFd,
    id: u64,
    event: &Event<'_>,
    files: &[BorrowedFd<'_>],
) -> io::Result<()> {
    let mut frame = Vec::new();
    event.encode(id, &mut frame);
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !files.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(files));
    }
    net::sendmsg(
        socket,
        &[IoSlice::new(&frame)],
        &mut control,
        SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
    )?;
    Ok(())
}

pub(super) fn refuse(socket: impl AsFd, id: u64, error: &Error) {
    let _ = answer(socket, id, &Event::failure(error), &[]);
}
