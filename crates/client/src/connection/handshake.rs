//! From a socket path to a connection that the daemon has admitted.

use std::io::ErrorKind::ConnectionReset;
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use brokerd_protocol::limits::{HANDSHAKE_TIMEOUT, MAX_HELLO_BYTES, MAX_NAME_BYTES};
use brokerd_protocol::shared::{clock_correction, now};
use brokerd_protocol::wire::split_frame;
use brokerd_protocol::{
    Error, ErrorKind, Event, Hello, PIN_NAME, Request, VERSION, address, error,
};
use rustix::fs::fstat;
use rustix::io::{Errno, retry_on_intr};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendFlags,
};
use rustix::process::{Resource, getrlimit};

use super::destination::{Destination, Interrupt};
use super::link::hung_up;
use super::reply::refusal;
use super::trust;
use crate::Result;

/// A supervised daemon that dies in a handshake hangs up, and its successor answers the next.
const ATTEMPTS: usize = 4;

/// How long a wait for the daemon goes between two calls of the [`Interrupt`].
const SLICE: Duration = Duration::from_millis(10);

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
    let end = (0..=MAX_NAME_BYTES).rfind(|&end| name.is_char_boundary(end)).unwrap_or(0);
    let apply = |namespace: &str| {
        let (namespace, name) = (Some(namespace), &name[..end]);
        apply(to, Hello { version: VERSION, namespace, name, map: true, ring_version })
    };
    match apply(&to.namespace) {
        Err(refusal) if refusal.kind() == ErrorKind::Denied => {
            let Some(key) = trust::key_for(to) else { return Err(refusal) };
            apply(&key).map_err(|it| if it.kind() == ErrorKind::Denied { refusal } else { it })
        }
        admitted => admitted.inspect(|admission| trust::keep_key(to, &admission.arena)),
    }
}

/// Copies the holds of the client that was given `welcome` to a new description of the arena, which
/// keeps them.
pub(super) fn pin(to: &Destination, welcome: &Welcome) -> Result<OwnedFd> {
    let request = Request::Pin { client: welcome.client };
    for _ in 0..ATTEMPTS {
        let pin = greet(to, PIN_NAME, 0)?;
        if pin.welcome.identity != welcome.identity {
            break;
        }
        match exchange(&pin.socket, &request) {
            Ok((frame, _)) => match Event::decode(&frame)?.1 {
                Event::Done { .. } => return Ok(pin.arena),
                other => return Err(refusal(&other)),
            },
            Err(cause) if is_hang_up(&cause) => {}
            Err(_) => break,
        }
    }
    Err(hung_up())
}

fn apply(to: &Destination, hello: Hello<'_>) -> Result<Admission> {
    // A fork must get its pin, whatever the call that is under way has left of its time.
    let interrupt = to.interrupt.filter(|_| hello.name != PIN_NAME);
    let hello = Request::Hello(hello);
    let mut attempts = 1..ATTEMPTS;
    let (socket, asked, (frame, files)) = loop {
        let socket = dial(to, interrupt)?;
        trust::check(&socket, to)?;
        let asked = now();
        send(&socket, &hello);
        let peek = || net::recv(&socket, &mut [0], RecvFlags::PEEK);
        let answer = match in_slices(interrupt, peek)? {
            Err(Errno::AGAIN) => Err(silence()),
            _ => receive(&socket),
        };
        match answer {
            Ok(answer) => break (socket, asked, answer),
            Err(cause) if is_hang_up(&cause) && attempts.next().is_some() => {}
            Err(cause) if Errno::from_io_error(&cause) == Some(Errno::MFILE) => {
                return Err(out_of_descriptors());
            }
            Err(cause) => {
                let what = format!("the daemon at {:?} did not answer: {cause}", to.socket);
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
            // An estimate is off by up to half of the handshake, and calls that close together
            // could be reordered. So an exact offset is preferred, if one fits.
            let estimate = clock.wrapping_sub(asked.midpoint(answered)) as i64;
            let clock_offset = [clock_correction(), 0].into_iter().find(fits).unwrap_or(estimate);
            let arena = files.next().ok_or_else(out_of_descriptors)?;
            let welcome = Welcome { identity, client, budget, clock_offset };
            Ok(Admission { socket, welcome, arena, rings: files.next() })
        }
        other => Err(refusal(&other)),
    }
}

fn out_of_descriptors() -> Error {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    error!(
        Limit,
        "connecting needs 3 free descriptors, and this process may have only {limit} open; close \
         some, or raise `ulimit -n`"
    )
}

/// Explains a failure to map `arena` or the rings beside it.
pub(super) fn unmappable(arena: &OwnedFd) -> impl Fn(io::Error) -> Error + Copy + use<> {
    let size = fstat(arena).map_or(0, |file| file.st_size >> 20);
    move |cause| {
        let advice = getrlimit(Resource::As).current.map_or(String::new(), |limit| {
            format!("raise `ulimit -v` from {} MiB, or ", limit >> 20)
        });
        error!(
            Limit,
            "cannot map the daemon's {size} MiB of shared memory: {cause}; {advice}lower the \
             daemon's budget with BROKERD_ARENA_SIZE, and max_arena_size in its config if it is not private"
        )
    }
}

/// Repeats a call that gives up after a [`SLICE`], for as long as a handshake may take.
fn in_slices<T>(
    interrupt: Option<Interrupt>,
    mut call: impl FnMut() -> rustix::io::Result<T>,
) -> Result<rustix::io::Result<T>> {
    let started = Instant::now();
    loop {
        let is_last = started.elapsed() >= HANDSHAKE_TIMEOUT;
        match call() {
            Err(Errno::AGAIN | Errno::INTR) if is_last => return Ok(Err(Errno::AGAIN)),
            Err(Errno::AGAIN | Errno::INTR) => interrupt.map_or(Ok(()), |check| check())?,
            outcome => return Ok(outcome),
        }
    }
}

fn dial(to: &Destination, interrupt: Option<Interrupt>) -> Result<OwnedFd> {
    let open = || {
        let (family, kind) = (net::AddressFamily::UNIX, net::SocketType::STREAM);
        let socket = net::socket_with(family, kind, net::SocketFlags::CLOEXEC, None)?;
        set_socket_timeout(&socket, Timeout::Send, Some(SLICE))?;
        set_socket_timeout(&socket, Timeout::Recv, Some(SLICE))?;
        Ok(socket)
    };
    let address = address::socket_address(&to.socket)?;
    let socket = open().map_err(|cause| no_daemon(to, cause))?;
    let connected = in_slices(interrupt, || net::connect(&socket, &address))?;
    connected.map(|()| socket).map_err(|cause| no_daemon(to, cause))
}

fn no_daemon(to: &Destination, cause: Errno) -> Error {
    let (path, start) = (&to.socket, "start `brokerd`, or name its socket with BROKERD_SOCKET");
    match cause {
        Errno::MFILE => out_of_descriptors(),
        Errno::NOENT => {
            error!(Unreachable, "no daemon at {path:?}: there is no such socket; {start}")
        }
        Errno::CONNREFUSED => {
            let or = if to.is_default { ", or remove this one if no daemon is wanted" } else { "" };
            error!(Unreachable, "no daemon at {path:?}: nothing listens there; {start}{or}")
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

fn is_hang_up(cause: &io::Error) -> bool {
    cause.kind() == ConnectionReset
}

/// Sends one request over the socket, and reads one frame with the descriptors beside it.
fn exchange(socket: &OwnedFd, request: &Request<'_>) -> io::Result<(Vec<u8>, Vec<OwnedFd>)> {
    send(socket, request);
    receive(socket)
}

fn send(socket: &OwnedFd, request: &Request<'_>) {
    let mut bytes = Vec::new();
    request.encode(1, &mut bytes);
    // A daemon that refuses us may have closed already, and its reason is still there to read.
    let _ = retry_on_intr(|| net::send(socket, &bytes, SendFlags::NOSIGNAL));
}

fn silence() -> io::Error {
    io::Error::other(format!("{HANDSHAKE_TIMEOUT:?} passed"))
}

fn receive(socket: &OwnedFd) -> io::Result<(Vec<u8>, Vec<OwnedFd>)> {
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
        let read = || net::recvmsg(socket, &mut rest, &mut control, RecvFlags::CMSG_CLOEXEC);
        match in_slices(None, read).map_err(io::Error::other)? {
            // The kernel drops the descriptors that this process has no room for.
            Ok(received) if received.flags.contains(ReturnFlags::CTRUNC) => {
                return Err(Errno::MFILE.into());
            }
            Ok(received) if received.bytes > 0 => len += received.bytes,
            Ok(_) => return Err(io::Error::new(ConnectionReset, "it closed the connection")),
            Err(Errno::AGAIN) => return Err(silence()),
            Err(cause) => return Err(cause.into()),
        }
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(received) = message {
                files.extend(received);
            }
        }
    }
}
