//! What one command writes, on its way to the console.

use std::io::{self, ErrorKind, PipeReader, Seek, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, thread};

use brokerd_protocol::limits::MAX_REASON_BYTES;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{ioctl_fionread, retry_on_intr};
use tempfile::SpooledTempFile;

use super::console::{Console, Stream, Turn};
use crate::failure::{Context, Failure, Result};
use crate::input::read_some;
use crate::stdio;

/// As much as a pipe holds.
const CHUNK_BYTES: usize = 64 << 10;

/// Held output beyond this goes to a temporary file.
const MEMORY_BYTES: usize = 256 << 10;

/// A job that has this much held takes the console until it ends. Otherwise a command without an
/// end would fill the disk, and its reader would never see a byte.
const STREAMING_BYTES: u64 = 64 << 20;

/// How one of a command's streams reaches ours.
#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    /// The command writes to ours itself.
    Direct,
    /// Through a pipe, as it comes.
    Relayed,
    /// Through a pipe, when the command has ended.
    Held,
}

#[derive(Clone, Copy)]
pub struct Routes {
    pub stdout: Route,
    pub stderr: Route,
}

pub struct Output<'a> {
    console: &'a Console,
    /// Of standard output and standard error, while they are open.
    pipes: [Option<PipeReader>; 2],
    held: [Option<SpooledTempFile>; 2],
    held_bytes: u64,
    /// Kept from the moment that held output begins to go out.
    turn: Option<Turn<'a>>,
    stderr_end: Vec<u8>,
    /// Why some of the output is lost.
    failure: Option<Failure>,
}

const STREAMS: [Stream; 2] = [Stream::Stdout, Stream::Stderr];

impl<'a> Output<'a> {
    /// Also returns the command's standard output and standard error.
    pub fn new(console: &'a Console, routes: Routes) -> io::Result<(Self, [OwnedFd; 2])> {
        let connect = |stream, route| match route {
            Route::Direct => console.share(stream).map(|file| (None, file)),
            _ => io::pipe().map(|(reader, writer)| (Some(reader), writer.into())),
        };
        let (stdout, stderr) =
            (connect(Stream::Stdout, routes.stdout)?, connect(Stream::Stderr, routes.stderr)?);
        let output = Self {
            console,
            pipes: [stdout.0, stderr.0],
            held: [routes.stdout, routes.stderr]
                .map(|route| (route == Route::Held).then(|| SpooledTempFile::new(MEMORY_BYTES))),
            held_bytes: 0,
            turn: None,
            stderr_end: Vec::new(),
            failure: None,
        };
        Ok((output, [stdout.1, stderr.1]))
    }

    /// Reads the command's output until `ending` is readable.
    pub fn follow(&mut self, ending: impl AsFd) -> io::Result<()> {
        loop {
            let open = self.pipes.iter().flatten().map(AsFd::as_fd);
            let files = [ending.as_fd()].into_iter().chain(open);
            let mut watched: Vec<_> =
                files.map(|file| PollFd::from_borrowed_fd(file, PollFlags::IN)).collect();
            retry_on_intr(|| poll(&mut watched, None))?;
            let mut ready = watched.iter().map(|file| !file.revents().is_empty());
            if ready.next() == Some(true) {
                return Ok(());
            }
            let ready =
                self.pipes.each_ref().map(|pipe| pipe.is_some() && ready.next() == Some(true));
            for stream in STREAMS.into_iter().filter(|&stream| ready[stream as usize]) {
                if self.read(stream)? == 0 {
                    self.pipes[stream as usize] = None;
                }
            }
        }
    }

    /// Whether [`finish`](Self::finish) may have to wait for a slow reader or another job.
    pub fn has_more(&self) -> bool {
        self.held_bytes > 0 || self.pipes.iter().any(Option::is_some)
    }

    /// Writes the rest, once the command has ended. Returns the end of its standard error.
    pub fn finish(mut self) -> Result<Vec<u8>> {
        for stream in STREAMS {
            self.read(stream).cannot("read the command's output")?;
        }
        if self.held_bytes > 0 && self.failure.is_none() {
            self.turn.get_or_insert_with(|| self.console.turn());
            STREAMS.into_iter().try_for_each(|stream| self.release(stream))?;
        }
        for (stream, pipe) in STREAMS.into_iter().zip(self.pipes) {
            if let Some(pipe) = pipe.filter(may_bring_more) {
                // Without it, the writer is left with a closed pipe. The job itself is complete.
                let _ = self.console.share(stream).and_then(|file| relay_for_good(pipe, file));
            }
        }
        self.failure.map_or(Ok(self.stderr_end), Err)
    }

    /// Takes what the pipe has now, and no more, since its writer may never stop.
    fn read(&mut self, stream: Stream) -> io::Result<usize> {
        let Some(pipe) = &mut self.pipes[stream as usize] else { return Ok(0) };
        let mut bytes = vec![0; ioctl_fionread(&*pipe)? as usize];
        if bytes.is_empty() {
            return Ok(0);
        }
        let len = read_some(pipe, &mut bytes)?;
        if stream == Stream::Stderr {
            self.stderr_end.extend(&bytes[len.saturating_sub(MAX_REASON_BYTES)..len]);
            self.stderr_end.drain(..self.stderr_end.len().saturating_sub(MAX_REASON_BYTES));
        }
        if let Err(failure) = self.pass_on(stream, &bytes[..len]) {
            // The command learns of it as it would from a reader that has gone.
            self.pipes[stream as usize] = None;
            self.failure.get_or_insert(failure);
        }
        Ok(len)
    }

    fn pass_on(&mut self, stream: Stream, bytes: &[u8]) -> Result<()> {
        let Some(held) = &mut self.held[stream as usize] else { return self.write(stream, bytes) };
        held.write_all(bytes).map_err(cannot_hold)?;
        self.held_bytes += bytes.len() as u64;
        if self.held_bytes < STREAMING_BYTES {
            return Ok(());
        }
        self.turn = self.turn.take().or_else(|| self.console.try_turn());
        if self.turn.is_some() { self.release(stream) } else { Ok(()) }
    }

    /// Writes what is held of a stream, and holds no more of it.
    fn release(&mut self, stream: Stream) -> Result<()> {
        let Some(mut held) = self.held[stream as usize].take() else { return Ok(()) };
        let len = held.stream_position().and_then(|len| held.rewind().map(|()| len));
        let len = len.map_err(cannot_hold)?;
        self.held_bytes -= len;
        let mut chunk = vec![0; len.min(CHUNK_BYTES as u64) as usize];
        while let len @ 1.. = read_some(&mut held, &mut chunk).map_err(cannot_hold)? {
            self.write(stream, &chunk[..len])?;
        }
        Ok(())
    }

    fn write(&mut self, stream: Stream, bytes: &[u8]) -> Result<()> {
        let written = match &mut self.turn {
            Some(turn) => turn.write(stream, bytes),
            None => self.console.turn().write(stream, bytes),
        };
        match (stream, written) {
            (Stream::Stdout, written) => written.cannot("write to standard output"),
            // Standard error is not the job's result, so the command decides what its loss means.
            (Stream::Stderr, Err(cause)) if cause.kind() == ErrorKind::BrokenPipe => {
                self.pipes[stream as usize] = None;
                Ok(())
            }
            (Stream::Stderr, _) => Ok(()),
        }
    }
}

fn cannot_hold(cause: io::Error) -> Failure {
    Failure::error(format!(
        "cannot hold a job's output in {:?}: {cause}; set TMPDIR to a directory with room, or use \
         --ungroup",
        env::temp_dir()
    ))
}

fn may_bring_more(pipe: &PipeReader) -> bool {
    stdio::await_hang_up(pipe, Duration::ZERO).is_empty() || ioctl_fionread(pipe) != Ok(0)
}

/// A process that the command has left running may outlive us, and would die of a closed pipe. So
/// its output is left to a process too, which ends with it and, like this thread, takes no SIGTERM.
fn relay_for_good(pipe: PipeReader, file: OwnedFd) -> io::Result<()> {
    let mut cat = Command::new("cat");
    let mut cat = cat.stdin(pipe).stdout(file).stderr(Stdio::null()).process_group(0).spawn()?;
    thread::Builder::new().spawn(move || cat.wait()).map(drop)
}
