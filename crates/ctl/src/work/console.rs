//! The worker's standard output and error, which its jobs and its progress bar take turns at.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::event::{PollFd, PollFlags, poll};

use super::bar::{Bar, Counts};
use crate::failure::{Context, Result};
use crate::{report, stdio};

#[derive(Clone, Copy, PartialEq)]
pub enum Stream {
    Stdout,
    Stderr,
}

pub struct Console {
    pub stdout: File,
    stderr: File,
    pub has_bar: bool,
    is_stdout_terminal: bool,
    screen: Mutex<Screen>,
}

struct Screen {
    bar: Option<Bar>,
    /// Whether what was last shown beside our notes lacks its newline. A bar would erase it.
    is_mid_line: bool,
}

/// The right to write, for as long as it is kept.
pub struct Turn<'a> {
    console: &'a Console,
    screen: MutexGuard<'a, Screen>,
}

impl Console {
    pub fn new(bar: Option<Bar>) -> Result<Self> {
        let stdout = stdio::stdout()?;
        let stderr = io::stderr().as_fd().try_clone_to_owned().cannot("write to standard error")?;
        Ok(Self {
            is_stdout_terminal: stdout.is_terminal(),
            stdout,
            stderr: stderr.into(),
            has_bar: bar.is_some(),
            screen: Mutex::new(Screen { bar, is_mid_line: false }),
        })
    }

    fn file(&self, stream: Stream) -> &File {
        match stream {
            Stream::Stdout => &self.stdout,
            Stream::Stderr => &self.stderr,
        }
    }

    /// For a process that writes to the stream itself.
    pub fn share(&self, stream: Stream) -> io::Result<OwnedFd> {
        self.file(stream).try_clone().map(Into::into)
    }

    pub fn turn(&self) -> Turn<'_> {
        Turn { console: self, screen: self.screen.lock().unwrap_or_else(PoisonError::into_inner) }
    }

    pub fn try_turn(&self) -> Option<Turn<'_>> {
        self.screen.try_lock().ok().map(|screen| Turn { console: self, screen })
    }

    /// Tells the user something, on a line of its own.
    pub fn note(&self, message: impl Display) {
        let mut turn = self.turn();
        if turn.screen.is_mid_line {
            let _ = turn.write(Stream::Stderr, b"\n");
        }
        turn.clear_bar();
        report::note(message);
    }

    /// Draws the bar, if it is time and nothing is in its way.
    pub fn draw_bar(&self, count: impl FnOnce() -> Result<Counts>) -> Result<()> {
        let Some(mut turn) = self.has_bar.then(|| self.try_turn()).flatten() else { return Ok(()) };
        if let Screen { bar: Some(bar), is_mid_line: false } = &mut *turn.screen
            && bar.is_due()
        {
            bar.draw(count()?);
        }
        Ok(())
    }
}

impl Turn<'_> {
    pub fn clear_bar(&self) {
        self.screen.bar.iter().for_each(Bar::clear);
    }

    pub fn write(&mut self, stream: Stream, mut bytes: &[u8]) -> io::Result<()> {
        if let Some(&last) = bytes.last()
            && (stream == Stream::Stderr || self.console.is_stdout_terminal)
        {
            self.clear_bar();
            self.screen.is_mid_line = last != b'\n';
        }
        let mut file = self.console.file(stream);
        while !bytes.is_empty() {
            match file.write(bytes) {
                Ok(0) => return Err(ErrorKind::WriteZero.into()),
                Ok(len) => bytes = &bytes[len..],
                // Another process that has the stream may have made it non-blocking.
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => {
                    let _ = poll(&mut [PollFd::new(file, PollFlags::OUT)], None);
                }
                Err(cause) if cause.kind() == ErrorKind::Interrupted => {}
                Err(cause) => return Err(cause),
            }
        }
        Ok(())
    }
}
