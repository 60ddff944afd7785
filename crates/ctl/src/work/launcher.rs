//! The launcher: a process that forks a [keeper](super::keeper) for each command.
//!
//! `work` has threads and a connection, so it cannot fork keepers itself. It forks the launcher
//! before it has either. For each command it sends the launcher the payload's file and a new socket,
//! over which the keeper reads the environment and reports the ending.

use std::fs::File;
use std::io::{self, BufReader, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use rustix::process::setpgid;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::children::{Children, Event};
use super::keeper::{self, Ending, Environment, Program};
use crate::fork::{Child, fork};
use crate::interrupt::SIGNALS;
use brokerd_daemon::for_ctl as sys;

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

    /// Runs the command once, and waits for its end.
    pub fn run(&self, input: File, environment: &Environment) -> io::Result<Ending> {
        let (ours, theirs) = UnixStream::pair()?;
        send(&ours, environment)?;
        send_files(&self.socket, [input.into(), theirs.into()])?;
        let ending: Result<Ending, String> =
            receive(&ours).map_err(|_| io::Error::other("its parent process was killed"))?;
        ending.map_err(io::Error::other)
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
        let Some([input, worker]) = receive_files(&socket)? else { return Ok(()) };
        let worker = UnixStream::from(worker);
        match sys::fork() {
            Ok(Some(_)) => {}
            Ok(None) => {
                drop((socket, keepers));
                let keep = |environment| keeper::keep(program, input.into(), environment, &worker);
                return report(&worker, receive(&worker).and_then(keep));
            }
            Err(cause) => report(&worker, Err(cause))?,
        }
    }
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

fn send_files(socket: &UnixStream, files: [OwnedFd; 2]) -> io::Result<()> {
    let files = files.each_ref().map(AsFd::as_fd);
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    sendmsg(socket, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

/// `None` once `work` has ended.
fn receive_files(socket: &UnixStream) -> io::Result<Option<[OwnedFd; 2]>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    Ok(match control.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(files)) => Vec::from_iter(files).try_into().ok(),
        _ => None,
    })
}
