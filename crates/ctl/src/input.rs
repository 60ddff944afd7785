//! What the user gives to send: files and pipes, how large one may be, and headers.

use std::borrow::Cow;
use std::fmt::{self, Display};
use std::fs::{self, File};
use std::io::ErrorKind::{InvalidFilename, NotADirectory, NotFound};
use std::io::{self, Read, Seek};
use std::os::fd::AsFd;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::failure::{Context, Failure, Result};
use super::progress::STEP_BYTES;
use brokerd_units::format_size;

/// How long a pipe that is too large is read on, to tell the user its size.
const MEASURING_TIME: Duration = Duration::from_millis(200);

pub struct Source<'a> {
    path: &'a Path,
    /// Known only for a regular file.
    pub size: Option<u64>,
}

impl<'a> Source<'a> {
    /// Checks that `path` can be read. It is not kept open, because there may be thousands.
    pub fn find(path: &'a Path) -> Result<Self> {
        let mut source = Self { path, size: None };
        let metadata =
            if source.is_stdin() { source.open()?.metadata() } else { fs::metadata(path) };
        let metadata = match metadata {
            Err(cause) if matches!(cause.kind(), NotFound | NotADirectory | InvalidFilename) => {
                return Err(Failure::error(format!(
                    "cannot read {source}: {cause}; name a file, or send text through standard \
                     input, as in `printf hello | brokerctl ...`"
                )));
            }
            metadata => source.reading(metadata)?,
        };
        if metadata.is_dir() {
            return Err(Failure::error(format!("{source} is a directory; name the files in it")));
        }
        // Opening a named pipe just to look would end its writer.
        if metadata.is_file() {
            let start = source.open()?.stream_position().unwrap_or(0);
            source.size = Some(metadata.len().saturating_sub(start));
        }
        Ok(source)
    }

    pub fn is_stdin(&self) -> bool {
        self.path == Path::new("-")
    }

    /// The path of a regular file, as it was given. That of a pipe, such as /dev/fd/63, says nothing.
    pub fn filename(&self) -> Option<Cow<'a, str>> {
        (self.size.is_some() && !self.is_stdin()).then(|| self.path.to_string_lossy())
    }

    pub fn open(&self) -> Result<File> {
        self.reading(if self.is_stdin() {
            io::stdin().as_fd().try_clone_to_owned().map(File::from)
        } else {
            File::open(self.path)
        })
    }

    pub fn read_all(&self, limit: Limit) -> Result<Vec<u8>> {
        limit.admit(self, self.size.unwrap_or(0))?;
        self.read_rest(&self.open()?, limit, |_| {})
    }

    /// Reads this source's `file` to its end, and tells `advance` the length of each step.
    pub fn read_rest(
        &self,
        file: &File,
        limit: Limit,
        mut advance: impl FnMut(usize),
    ) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        loop {
            let step = (limit.bytes + 1 - bytes.len() as u64).min(STEP_BYTES as u64);
            let len = self.reading(file.take(step).read_to_end(&mut bytes))?;
            advance(len);
            if bytes.len() as u64 > limit.bytes {
                let (rest, is_whole) = measure_rest(file);
                return Err(limit.refuse(self, bytes.len() as u64 + rest, is_whole));
            }
            if (len as u64) < step {
                return Ok(bytes);
            }
        }
    }

    /// Fails if `file` goes on after the `size` that it had. `verb` is what the user was doing.
    pub fn check_end(&self, mut file: &File, size: u64, verb: &str) -> Result<()> {
        if self.reading(read_some(&mut file, &mut [0]))? > 0 {
            return Err(Failure::error(format!(
                "{self} has grown past its {size} bytes; {verb} it once it is complete"
            )));
        }
        Ok(())
    }

    /// Names this source in the error of a read.
    pub fn reading<T>(&self, result: io::Result<T>) -> Result<T> {
        result.cannot(format_args!("read {self}"))
    }
}

impl Display for Source<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_stdin() { f.write_str("standard input") } else { write!(f, "{:?}", self.path) }
    }
}

/// The largest payload that can ever go in, and what sets it.
#[derive(Clone, Copy)]
pub struct Limit {
    pub bytes: u64,
    name: &'static str,
    remedy: &'static str,
}

impl Limit {
    pub fn new(budget: u64, max_bytes: Option<u64>) -> Self {
        match max_bytes {
            Some(bytes) if bytes < budget => Self {
                bytes,
                name: "the queue's max_bytes",
                remedy: "use a queue with a larger --max-bytes",
            },
            _ => Self {
                bytes: budget,
                name: "the arena's budget",
                remedy: "start brokerd with a larger --arena-size",
            },
        }
    }

    pub fn admit(self, what: impl Display, size: u64) -> Result<()> {
        if size <= self.bytes { Ok(()) } else { Err(self.refuse(what, size, true)) }
    }

    /// `is_whole` says whether `size` is all there is.
    pub fn refuse(self, what: impl Display, size: u64, is_whole: bool) -> Failure {
        let exactly = |bytes| format!("{} ({bytes} bytes)", format_size(bytes));
        Failure::error(format!(
            "{what} has {}{}, which is over {} of {}; split it, or {}",
            if is_whole { "" } else { "at least " },
            exactly(size),
            self.name,
            exactly(self.bytes),
            self.remedy
        ))
    }
}

/// Counts what is left in `pipe` for a moment, and says whether that reached its end.
fn measure_rest(mut pipe: &File) -> (u64, bool) {
    let (deadline, mut rest, mut scrap) = (Instant::now() + MEASURING_TIME, 0, vec![0; 1 << 16]);
    while let Some(left) = deadline.checked_duration_since(Instant::now())
        && let Ok(left) = Timespec::try_from(left)
        && poll(&mut [PollFd::new(pipe, PollFlags::IN)], Some(&left)) == Ok(1)
        && let Ok(len) = pipe.read(&mut scrap)
    {
        if len == 0 {
            return (rest, true);
        }
        rest += len as u64;
    }
    (rest, false)
}

/// One read, which returns as soon as there is anything.
pub fn read_some(reader: &mut impl Read, buffer: &mut [u8]) -> io::Result<usize> {
    loop {
        match reader.read(buffer) {
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
            read => return read,
        }
    }
}

pub fn parse_header(text: &str) -> std::result::Result<(String, String), &'static str> {
    match text.split_once('=') {
        Some((name, value)) if !name.is_empty() => Ok((name.into(), value.into())),
        _ => Err("write a header as NAME=VALUE, such as user=ada"),
    }
}
