//! Frames on a blocking pipe or socket.
//!
//! The standard library's frame is a big-endian `i32` length and that many bytes. A length of -1
//! means that the real one follows as a `u64`. We add two more negative numbers, each followed by
//! such a length, so that everything else stays readable by a standard `Connection`.

use std::io::IoSlice;
use std::os::fd::BorrowedFd;

use pyo3::exceptions::{PyEOFError, PyOSError};
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, read, writev};

use crate::interpreter::os_error;

/// What the body of a frame is.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// The message's bytes, or its pickle.
    Plain = -1,
    /// A pickle with out-of-band buffers, in the layout of [`crate::pickled`].
    WithBuffers = -2,
    /// The id of a message that is in the pipe's queue, and padding.
    Queued = -3,
}

impl Kind {
    pub fn from_number(number: i32) -> PyResult<Self> {
        let kinds = [Self::Plain, Self::WithBuffers, Self::Queued];
        kinds.into_iter().find(|&kind| kind as i32 == number).ok_or_else(garbled)
    }
}

/// Whether a read would return at once.
pub fn is_readable(fd: BorrowedFd<'_>) -> bool {
    poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
}

/// Writes a frame. A short one takes a single system call, so it never mixes with another writer's.
pub fn write(py: Python<'_>, fd: BorrowedFd<'_>, kind: Kind, body: &[u8]) -> PyResult<()> {
    let mut head = [0; 12];
    let head = match i32::try_from(body.len()) {
        Ok(len) if kind == Kind::Plain => {
            head[..4].copy_from_slice(&len.to_be_bytes());
            &head[..4]
        }
        _ => {
            head[..4].copy_from_slice(&(kind as i32).to_be_bytes());
            head[4..].copy_from_slice(&(body.len() as u64).to_be_bytes());
            &head[..]
        }
    };
    let mut rest = &mut [IoSlice::new(head), IoSlice::new(body)][..];
    loop {
        match py.detach(|| writev(fd, rest)) {
            Ok(written) => IoSlice::advance_slices(&mut rest, written),
            Err(Errno::INTR) => {}
            Err(cause) => return Err(os_error(cause)),
        }
        if rest.is_empty() {
            return Ok(());
        }
        py.check_signals()?;
    }
}

/// Reads the kind and the length of the next frame, and no byte more: the next frame may be for
/// another process.
pub fn read_head(py: Python<'_>, fd: BorrowedFd<'_>) -> PyResult<(Kind, usize)> {
    let (mut short, mut long) = ([0; 4], [0; 8]);
    match fill(py, fd, &mut short)? {
        0 => return Err(PyEOFError::new_err(())),
        4 => {}
        _ => return Err(cut_short()),
    }
    let kind = match i32::from_be_bytes(short) {
        len @ 0.. => return Ok((Kind::Plain, len as usize)),
        number => Kind::from_number(number)?,
    };
    read_exact(py, fd, &mut long)?;
    let len = isize::try_from(u64::from_be_bytes(long)).map_err(|_| garbled())?;
    Ok((kind, len as usize))
}

pub fn read_body<'py>(
    py: Python<'py>,
    fd: BorrowedFd<'_>,
    len: usize,
) -> PyResult<Bound<'py, PyBytes>> {
    PyBytes::new_with(py, len, |body| read_exact(py, fd, body))
}

fn read_exact(py: Python<'_>, fd: BorrowedFd<'_>, buffer: &mut [u8]) -> PyResult<()> {
    if fill(py, fd, buffer)? == buffer.len() { Ok(()) } else { Err(cut_short()) }
}

/// Reads until `buffer` is full or the other end has closed, and returns how many bytes came.
fn fill(py: Python<'_>, fd: BorrowedFd<'_>, buffer: &mut [u8]) -> PyResult<usize> {
    let mut filled = 0;
    while filled < buffer.len() {
        match py.detach(|| read(fd, &mut buffer[filled..])) {
            Ok(0) => break,
            Ok(count) => filled += count,
            Err(Errno::INTR) => {}
            Err(cause) => return Err(os_error(cause)),
        }
        if filled < buffer.len() {
            py.check_signals()?;
        }
    }
    Ok(filled)
}

fn cut_short() -> PyErr {
    PyOSError::new_err("got end of file during message")
}

pub fn garbled() -> PyErr {
    PyOSError::new_err(
        "the pipe holds something that is no message; if several threads or processes use one end \
         at a time, give them a lock",
    )
}
