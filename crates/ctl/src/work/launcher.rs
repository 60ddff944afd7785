//! The launcher: a process that forks a [keeper](super::keeper) for each command.
//!
//! `work` has threads and a connection, so it cannot fork keepers itself. It forks the launcher
//! before it has either. For each command it sends the launcher a new socket, over which the keeper
//! gets the standard streams and the invocation, and reports the ending.

use std::io::{self, BufReader, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use rustix::process::setpgid;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::children::{Children, Event};
use super::keeper::{self, Ending, Invocation, Program};
use crate::fork::{Child, fork};
use crate::interrupt::SIGNALS;
use brokerd_daemon::for_ctl as sys;

/// The most files in one message: a command's standard streams.
const MAX_FILES: usize = 3;

pub struct Launcher {
    socket: UnixStream,
    _process: Child,
}

impl Launcher {
    /// It fails once a thread has started.
    pub fn start(program: &Program<'_>) -> io::Result<Self> {
        let (process, socket) = fork(|socket| drop(serve(program, socket)))?;
        Ok(Self { socket, _process: process })
    }

    /// Starts the command, with these as its standard input, output and error.
    pub fn launch(&self, streams: [OwnedFd; 3], invocation: &Invocation) -> io::Result<Launched> {
        let (ours, theirs) = UnixStream::pair()?;
        // The streams bypass the launcher, whose copy of a pipe could outlast the command's.
        send_files(&ours, streams)?;
        send_files(&self.socket, [theirs.into()])?;
        // A keeper that is not there to read this has said why, or shows as killed.
        let _ = send(&ours, invocation);
        Ok(Launched(ours))
    }
}

/// A running command, which is killed if this is dropped. It becomes readable at the end.
pub struct Launched(UnixStream);

impl Launched {
    pub fn wait(self) -> io::Result<Ending> {
        let ending: Result<Ending, String> =
            receive(&self.0).map_err(|_| io::Error::other("its parent process was killed"))?;
        ending.map_err(io::Error::other)
    }
}

impl AsFd for Launched {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn serve(program: &Program<'_>, socket: UnixStream) -> io::Result<()> {
    // Keepers must outlast what ends `work`, whether it is sent to its group, its name or its unit.
    setpgid(None, None)?;
    rustix::thread::set_name(c"job-keeper")?;
    for signal in SIGNALS {
        // Unlike an ignored signal, one that is caught has its default action again after `exec`.
        signal_hook::flag::register(signal, Arc::default())?;
    }
    let keepers = Children::watch()?;
    loop {
        let Event::Readable = keepers.next_event(&socket, None)? else { continue };
        let Some([worker]) = receive_files(&socket)? else { return Ok(()) };
        let worker = UnixStream::from(worker);
        match sys::fork() {
            Ok(Some(_)) => {}
            Ok(None) => {
                drop((socket, keepers));
                return report(&worker, keep(program, &worker));
            }
            Err(cause) => report(&worker, Err(cause))?,
        }
    }
}

fn keep(program: &Program<'_>, worker: &UnixStream) -> io::Result<Ending> {
    let streams = receive_files(worker)?.ok_or(Errno::MFILE)?;
    keeper::keep(program, streams, receive(worker)?, worker)
}

fn report(worker: &UnixStream, ending: io::Result<Ending>) -> io::Result<()> {
    send(worker, &ending.map_err(|cause| cause.to_string()))
}

fn send(mut socket: &UnixStream, value: &impl Serialize) -> io::Result<()> {
    socket.write_all(&rmp_serde::to_vec(value).map_err(io::Error::other)?)
}

fn receive<T: DeserializeOwned>(socket: &UnixStream) -> io::Result<T> {
    rmp_serde::from_read(BufReader::new(socket)).map_err(io::Error::other)
}

fn send_files<const N: usize>(socket: &UnixStream, files: [OwnedFd; N]) -> io::Result<()> {
    let files = files.each_ref().map(AsFd::as_fd);
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    sendmsg(socket, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

/// `None` once `work` has ended, or if this process can open no more.
fn receive_files<const N: usize>(socket: &UnixStream) -> io::Result<Option<[OwnedFd; N]>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    Ok(match control.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(files)) => Vec::from_iter(files).try_into().ok(),
        _ => None,
    })
}
