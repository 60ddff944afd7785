//! The standard streams. Rust's own treat one that is closed as `/dev/null`, which would lose data.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags, fcntl_getfl, open};
use rustix::io::Errno;

use super::failure::{Context, Failure, Result};

/// Puts a descriptor in the place of each standard stream that is closed, so that no socket or file
/// gets its number. Reading such an input, or writing such an output, still fails.
///
/// Rust's runtime fills those places with a working `/dev/null`, so this must run before `main`.
pub extern "C" fn reserve_closed_streams() {
    for (number, mode) in [(0, OFlags::WRONLY), (1, OFlags::RDONLY), (2, OFlags::WRONLY)] {
        // A new descriptor gets the lowest number that is free.
        if let Ok(null) = open("/dev/null", mode, Mode::empty())
            && null.as_raw_fd() == number
        {
            std::mem::forget(null);
        }
    }
}

/// Standard output, without a buffer.
pub fn stdout() -> Result<File> {
    if fcntl_getfl(io::stdout()).is_ok_and(|flags| flags & OFlags::RWMODE == OFlags::RDONLY) {
        return Err(Failure::error(
            "standard output is closed; to discard the output, redirect it to /dev/null",
        ));
    }
    io::stdout().as_fd().try_clone_to_owned().map(File::from).cannot("write to standard output")
}

/// Fails once whoever read standard output has gone, as `head` does.
pub fn check_stdout() -> Result<()> {
    check_reader(io::stdout()).cannot("write to standard output")
}

/// The same for standard error.
pub fn check_stderr() -> Result<()> {
    check_reader(io::stderr()).cannot("write to standard error")
}

fn check_reader(stream: impl AsFd) -> io::Result<()> {
    if await_hang_up(stream, Duration::ZERO).is_empty() { Ok(()) } else { Err(Errno::PIPE.into()) }
}

/// Waits at most `time` for a stream's other end to go. Returns `ERR`, `HUP`, both or neither.
pub fn await_hang_up(stream: impl AsFd, time: Duration) -> PollFlags {
    let mut watched = [PollFd::new(&stream, PollFlags::empty())];
    // A signal leaves the flags empty, which the caller could take for a reader that is there.
    while poll(&mut watched, Timespec::try_from(time).ok().as_ref()) == Err(Errno::INTR) {}
    watched[0].revents()
}
