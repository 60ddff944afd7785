//! Waits for a child's end and for input at once, in a process that has one thread.

use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, WaitOptions, wait};
use signal_hook::SigId;
use signal_hook::consts::SIGCHLD;
use signal_hook::low_level::{pipe, unregister};

pub enum Event {
    /// The status is as `wait` gives it.
    Exited(Pid, i32),
    /// The socket has input, or has been closed.
    Readable,
    TimedOut,
}

pub struct Children {
    /// It gets a byte for each SIGCHLD.
    signals: UnixStream,
    handler: SigId,
}

impl Children {
    pub fn watch() -> io::Result<Self> {
        let (signals, notifier) = UnixStream::pair()?;
        Ok(Self { signals, handler: pipe::register(SIGCHLD, notifier)? })
    }

    /// Whether any child is still running. Those that have ended are forgotten.
    pub fn any_left(&self) -> bool {
        loop {
            match wait(WaitOptions::NOHANG) {
                Ok(Some(_)) => {}
                outcome => return !matches!(outcome, Err(Errno::CHILD)),
            }
        }
    }

    pub fn next_event(&self, socket: &UnixStream, until: Option<Instant>) -> io::Result<Event> {
        loop {
            if let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
                return Ok(Event::Exited(pid, status.as_raw()));
            }
            let left = until.map(|until| until.saturating_duration_since(Instant::now()));
            let timeout = left.and_then(|left| Timespec::try_from(left).ok());
            let mut watched = [socket, &self.signals].map(|it| PollFd::new(it, PollFlags::IN));
            match poll(&mut watched, timeout.as_ref()) {
                Ok(0) => return Ok(Event::TimedOut),
                Ok(_) if !watched[0].revents().is_empty() => return Ok(Event::Readable),
                Ok(_) => _ = (&self.signals).read(&mut [0; 64])?,
                Err(Errno::INTR) => {}
                Err(cause) => return Err(cause.into()),
            }
        }
    }
}

impl Drop for Children {
    fn drop(&mut self) {
        unregister(self.handler);
    }
}
