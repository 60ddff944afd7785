//! How much of the output its reader has taken, as far as the kernel tells.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileTypeExt;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::io::{Errno, ioctl_fionread};
use rustix::net::sockopt::{socket_domain, socket_type};
use rustix::net::{AddressFamily, SocketType};

use super::{stdio, sys};

/// The kernel has no event for a pipe that has been read, so we look: often at first, then less.
const MIN_PAUSE: Duration = Duration::from_micros(20);
const MAX_PAUSE: Duration = Duration::from_millis(100);

/// How long after a signal the reader may still take what has been written. What it takes later
/// belongs to a message that has been released, and so is delivered twice.
const GRACE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Pipe,
    /// A Unix stream socket, which some shells and runtimes use in place of a pipe.
    Socket,
    /// Anything else, for which what is written counts as taken.
    Sink,
}

impl Kind {
    pub fn of(file: &File) -> Self {
        if file.metadata().is_ok_and(|metadata| metadata.file_type().is_fifo()) {
            Self::Pipe
        } else if socket_domain(file) == Ok(AddressFamily::UNIX)
            && socket_type(file) == Ok(SocketType::STREAM)
        {
            Self::Socket
        } else {
            Self::Sink
        }
    }
}

/// Follows the reader through one batch of bytes.
pub struct Reader<'a> {
    file: &'a File,
    kind: Kind,
    pub total: u64,
    pub written: u64,
    /// Never more than the reader has taken.
    pub taken: u64,
    /// What a pipe held at the last look, other writers' bytes included.
    in_pipe: u64,
    /// How much of that must be read before our last byte is.
    ahead: u64,
    last_write: Instant,
    grace_began: Option<Instant>,
}

impl<'a> Reader<'a> {
    pub fn new(file: &'a File, kind: Kind, total: u64) -> Self {
        let (written, taken, in_pipe, ahead, grace_began) = Default::default();
        let last_write = Instant::now();
        Self { file, kind, total, written, taken, in_pipe, ahead, last_write, grace_began }
    }

    /// Follows the reader to the last byte that anyone has written so far.
    pub fn to_the_end(file: &'a File) -> io::Result<Self> {
        let mut reader = Self::new(file, Kind::of(file), 1);
        reader.update(1).map(|()| reader)
    }

    /// Gives the reader some time, and fails if it has gone. It may have taken more even then.
    pub fn pause(&self) -> io::Result<()> {
        let time = (self.last_write.elapsed() / 4).clamp(MIN_PAUSE, MAX_PAUSE);
        if stdio::await_hang_up(self.file, time).is_empty() {
            Ok(())
        } else {
            Err(Errno::PIPE.into())
        }
    }

    /// Whether to wait on after a signal. The first call starts the clock.
    pub fn is_in_grace(&mut self) -> bool {
        self.grace_began.get_or_insert_with(Instant::now).elapsed() < GRACE
    }

    /// Counts `bytes` more as written, and brings `taken` up to date.
    pub fn update(&mut self, bytes: u64) -> io::Result<()> {
        if bytes > 0 {
            (self.written, self.last_write) = (self.written + bytes, Instant::now());
        }
        let unread = match self.kind {
            Kind::Pipe => self.unread_in_pipe(bytes > 0)?,
            Kind::Socket if !self.is_socket_drained()? => self.written,
            Kind::Socket | Kind::Sink => 0,
        };
        self.taken = self.taken.max(self.written.saturating_sub(unread));
        Ok(())
    }

    /// A pipe that others write to may never be empty. Whenever it shrinks, though, the reader has
    /// taken at least that much from its front.
    fn unread_in_pipe(&mut self, has_written: bool) -> io::Result<u64> {
        let before = std::mem::replace(&mut self.in_pipe, ioctl_fionread(self.file)?);
        let shrunk = before.saturating_sub(self.in_pipe);
        self.ahead = if has_written { self.in_pipe } else { self.ahead.saturating_sub(shrunk) };
        Ok(self.ahead)
    }

    /// A socket also empties when its peer closes it with bytes unread. The kernel then leaves an
    /// error on it, unless a write that it cut short has consumed that error.
    fn is_socket_drained(&self) -> io::Result<bool> {
        let is_empty = !sys::has_unread_output(self.file)?;
        let hang_up = stdio::await_hang_up(self.file, Duration::ZERO);
        let is_clean_end = !hang_up.contains(PollFlags::ERR) && self.written == self.total;
        Ok(is_empty && (hang_up.is_empty() || is_clean_end))
    }
}
