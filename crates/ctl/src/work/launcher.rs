//! The launcher: a process that forks [keepers](super::keeper).
//!
//! `work` has threads and a connection, so it cannot fork keepers itself. It forks the launcher
//! before it has either, and sends it a new socket for each keeper that it needs. Over that, the
//! keeper gets each command's standard streams and invocation, and reports the ending.

use std::io::{self, BufReader, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use rustix::process::setpgid;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::children::{Children, Event};
use super::keeper::{Ending, Invocation, Keeper, Program};
use crate::fork::{Child, fork};
use crate::interrupt::SIGNALS;
use brokerd_daemon::for_ctl as sys;

/// The most files in one message: a command's standard streams.
const MAX_FILES: usize = 3;

/// A command's ending, and whether its keeper takes another.
type Report = Result<(Ending, bool), String>;

pub struct Launcher {
    socket: UnixStream,
    /// Keepers that wait for a command. A new one costs as much as a short job.
    idle: Mutex<Vec<UnixStream>>,
    _process: Child,
}

impl Launcher {
    /// It fails once a thread has started.
    pub fn start(program: &Program<'_>) -> io::Result<Self> {
        let (process, socket) = fork(|socket| drop(serve(program, socket)))?;
        Ok(Self { socket, idle: Mutex::default(), _process: process })
    }

    /// Starts the command, with these as its standard input, output and error.
    pub fn launch(
        &self,
        streams: [OwnedFd; 3],
        invocation: &Invocation,
    ) -> io::Result<Launched<'_>> {
        // One that has been killed meanwhile refuses the streams.
        let idle = self.idle().pop();
        let keeper = match idle.filter(|keeper| send_files(keeper, &streams).is_ok()) {
            Some(keeper) => keeper,
            None => {
                let (ours, theirs) = UnixStream::pair()?;
                send_files(&ours, &streams)?;
                send_files(&self.socket, &[theirs.into()])?;
                ours
            }
        };
        drop(streams);
        // A keeper that is not there to read this has said why, or shows as killed.
        let _ = send(&keeper, invocation);
        Ok(Launched { launcher: self, keeper })
    }

    fn idle(&self) -> MutexGuard<'_, Vec<UnixStream>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A running command, which is killed if this is dropped. It becomes readable at the end.
pub struct Launched<'a> {
    launcher: &'a Launcher,
    keeper: UnixStream,
}

impl Launched<'_> {
    pub fn wait(self) -> io::Result<Ending> {
        let report: Report =
            receive(&self.keeper).map_err(|_| io::Error::other("its parent process was killed"))?;
        let (ending, can_go_on) = report.map_err(io::Error::other)?;
        if can_go_on {
            self.launcher.idle().push(self.keeper);
        }
        Ok(ending)
    }
}

impl AsFd for Launched<'_> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.keeper.as_fd()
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
                return keep(program, &worker).or_else(|cause| report_error(&worker, &cause));
            }
            Err(cause) => report_error(&worker, &cause)?,
        }
    }
}

fn keep(program: &Program<'_>, worker: &UnixStream) -> io::Result<()> {
    let keeper = Keeper::new(program)?;
    while let Some(streams) = receive_files(worker)? {
        let ending = keeper.keep(streams, receive(worker)?, worker)?;
        let can_go_on = keeper.can_go_on();
        send(worker, &Report::Ok((ending, can_go_on)))?;
        if !can_go_on {
            break;
        }
    }
    Ok(())
}

fn report_error(worker: &UnixStream, cause: &io::Error) -> io::Result<()> {
    send(worker, &Report::Err(cause.to_string()))
}

fn send(mut socket: &UnixStream, value: &impl Serialize) -> io::Result<()> {
    socket.write_all(&rmp_serde::to_vec(value).map_err(io::Error::other)?)
}

fn receive<T: DeserializeOwned>(socket: &UnixStream) -> io::Result<T> {
    rmp_serde::from_read(BufReader::new(socket)).map_err(io::Error::other)
}

fn send_files<const N: usize>(socket: &UnixStream, files: &[OwnedFd; N]) -> io::Result<()> {
    let files = files.each_ref().map(AsFd::as_fd);
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    sendmsg(socket, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

/// `None` once `work` has ended.
fn receive_files<const N: usize>(socket: &UnixStream) -> io::Result<Option<[OwnedFd; N]>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    retry_on_intr(|| {
        recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)
    })?;
    Ok(match control.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(files)) => Vec::from_iter(files).try_into().ok(),
        _ => None,
    })
}
