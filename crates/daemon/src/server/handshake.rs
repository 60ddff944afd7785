//! The answer that admits or refuses a connection.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use brokerd_protocol::{Error, Event, error};
use rustix::io::Errno;
use rustix::net::{self, SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::config::Credentials;
use brokerd_core::{Access, Peer};

/// A client that may come in, and where.
pub(super) struct Applicant {
    pub peer: Peer,
    pub credentials: Credentials,
    pub version: u32,
    pub namespace: usize,
    pub access: Access,
}

/// A descriptor that becomes readable when a process exits, if the kernel lets us watch that one.
pub(super) fn watch_process(pid: u32) -> io::Result<Option<OwnedFd>> {
    match Pid::from_raw(pid as i32).map(|pid| pidfd_open(pid, PidfdFlags::empty())) {
        Some(Err(cause @ (Errno::MFILE | Errno::NFILE))) => Err(cause.into()),
        opened => Ok(opened.and_then(Result::ok)),
    }
}

/// Why a client could not be let in: a lack of something, unless it had stopped waiting.
pub(super) fn out_of_resources(cause: io::Error) -> Error {
    let advice = match Errno::from_io_error(&cause) {
        Some(Errno::PIPE | Errno::CONNRESET) => {
            return error!(Disconnected, "it hung up before it was answered");
        }
        Some(Errno::MFILE | Errno::NFILE | Errno::TOOMANYREFS) => {
            "; close some, or raise its limit on open files"
        }
        Some(Errno::NOMEM) => "; close some, or raise its limits on memory, such as `ulimit -v`",
        _ => "",
    };
    error!(Limit, "the daemon cannot take another client: {cause}{advice}")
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
