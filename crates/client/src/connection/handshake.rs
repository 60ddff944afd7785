//! From a socket path to a connection that the daemon has admitted.

use std::io::ErrorKind::ConnectionReset;
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use brokerd_protocol::limits::{HANDSHAKE_TIMEOUT, MAX_HELLO_BYTES, MAX_NAME_BYTES};
use brokerd_protocol::shared::{clock_correction, now};
use brokerd_protocol::wire::split_frame;
use brokerd_protocol::{Error, ErrorKind, Event, Hello, Request, VERSION, address, error};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendFlags};

use super::trust;
use crate::Result;

/// A supervised daemon that dies in a handshake hangs up, and its successor answers the next.
pub(super) const ATTEMPTS: usize = 4;

/// Where a connection leads.
#[derive(Clone, Debug)]
pub(crate) struct Destination {
    pub socket: PathBuf,
    /// Nobody named the socket.
    pub is_default: bool,
    pub namespace: String,
}

/// What the daemon said on admitting us.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Welcome {
    pub identity: u64,
    pub client: u64,
    pub budget: u64,
    /// What to add to our clock to get the daemon's, which differs across time namespaces.
    pub clock_offset: i64,
}

pub(super) struct Admission {
    pub socket: OwnedFd,
    pub welcome: Welcome,
    pub arena: OwnedFd,
    pub rings: Option<OwnedFd>,
}

pub(super) fn greet(to: &Destination, name: &str, ring_version: u32) -> Result<Admission> {
    let path = &to.socket;
    let end = (0..=MAX_NAME_BYTES).rfind(|&end| name.is_char_boundary(end)).unwrap_or(0);
    let namespace = Some(to.namespace.as_str());
    let hello = Hello { version: VERSION, namespace, name: &name[..end], map: true, ring_version };
    let hello = Request::Hello(hello);

    let mut attempts = 1..ATTEMPTS;
    let (socket, asked, (frame, files)) = loop {
        let socket =
            dial(&address::socket_address(path)?).map_err(|cause| no_daemon(path, cause))?;
        trust::check(&socket, to)?;
        let asked = now();
        match exchange(&socket, &hello) {
            Ok(answer) => break (socket, asked, answer),
            Err(cause) if is_hang_up(&cause) && attempts.next().is_some() => {}
            Err(cause) => {
                let what = format!("the daemon at {path:?} did not answer: {cause}");
                return Err(error!(Unreachable, "{what}; see its log"));
            }
        }
    };
    let answered = now();

    let mut files = files.into_iter();
    match Event::decode(&frame)?.1 {
        Event::Welcome { identity, client, budget, clock, .. } => {
            let fits =
                |offset: &i64| (asked..=answered).contains(&clock.wrapping_sub(*offset as u64));
            // An estimate is off by up to half of the handshake, in which calls could change places.
            let estimate = clock.wrapping_sub(asked.midpoint(answered)) as i64;
            let clock_offset = [clock_correction(), 0].into_iter().find(fits).unwrap_or(estimate);
            let arena = files.next().ok_or_else(|| {
                error!(
                    Limit,
                    "no descriptor is free for the arena; raise the limit with `ulimit -n`"
                )
            })?;
            let welcome = Welcome { identity, client, budget, clock_offset };
            Ok(Admission { socket, welcome, arena, rings: files.next() })
        }
        other => Err(refusal(&other)),
    }
}

/// The error that an answer other than the expected one stands for.
pub(super) fn refusal(event: &Event<'_>) -> Error {
    match *event {
        Event::Failed { code, message, .. } => Error::new(ErrorKind::from_code(code), message),
        _ => error!(Protocol, "the daemon's answer makes no sense here: {event:?}"),
    }
}

fn dial(address: &net::SocketAddrUnix) -> rustix::io::Result<OwnedFd> {
    let (family, kind) = (net::AddressFamily::UNIX, net::SocketType::STREAM);
    let socket = net::socket_with(family, kind, net::SocketFlags::CLOEXEC, None)?;
    set_socket_timeout(&socket, Timeout::Send, Some(HANDSHAKE_TIMEOUT))?;
    set_socket_timeout(&socket, Timeout::Recv, Some(HANDSHAKE_TIMEOUT))?;
    retry_on_intr(|| net::connect(&socket, address))?;
    Ok(socket)
}

fn no_daemon(path: &Path, cause: Errno) -> Error {
    let start = "start `brokerd`, or name its socket with BROKERD_SOCKET";
    match cause {
        Errno::NOENT => {
            error!(Unreachable, "no daemon at {path:?}: there is no such socket; {start}")
        }
        Errno::CONNREFUSED => {
            error!(Unreachable, "no daemon at {path:?}: nothing listens there; {start}")
        }
        Errno::ACCESS | Errno::PERM => error!(
            Denied,
            "user {} may not open the socket {path:?}; have it listed in the daemon's config, \
             or start your own daemon with `brokerd --socket PATH`",
            rustix::process::geteuid().as_raw()
        ),
        _ => error!(Unreachable, "cannot connect to {path:?}: {}", io::Error::from(cause)),
    }
}

pub(super) fn is_hang_up(cause: &io::Error) -> bool {
    cause.kind() == ConnectionReset
}

/// Sends one request over the socket, and reads one frame with the descriptors beside it.
pub(super) fn exchange(
    socket: &OwnedFd,
    request: &Request<'_>,
) -> io::Result<(Vec<u8>, Vec<OwnedFd>)> {
    let mut bytes = Vec::new();
    request.encode(1, &mut bytes);
    // A daemon that refuses us may have closed already, and its reason is still there to read.
    let _ = retry_on_intr(|| net::send(socket, &bytes, SendFlags::NOSIGNAL));

    let (mut buffer, mut len, mut files) = ([0; MAX_HELLO_BYTES], 0, Vec::new());
    loop {
        if let Some(frame) =
            split_frame(&buffer[..len], MAX_HELLO_BYTES).map_err(io::Error::other)?
        {
            return Ok((frame.to_vec(), files));
        }
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut rest = [IoSliceMut::new(&mut buffer[len..])];
        match retry_on_intr(|| {
            net::recvmsg(socket, &mut rest, &mut control, RecvFlags::CMSG_CLOEXEC)
        }) {
            Ok(received) if received.bytes > 0 => len += received.bytes,
            Ok(_) => return Err(io::Error::new(ConnectionReset, "it closed the connection")),
            Err(Errno::AGAIN) => {
                return Err(io::Error::other(format!("{HANDSHAKE_TIMEOUT:?} passed")));
            }
            Err(cause) => return Err(cause.into()),
        }
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(received) = message {
                files.extend(received);
            }
        }
    }
}
