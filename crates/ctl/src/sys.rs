//! The system calls of `brokerctl` that rustix does not offer.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd};

/// Whether a Unix socket has sent anything that its peer has not read.
pub fn has_unread_output(socket: impl AsFd) -> io::Result<bool> {
    let mut queued: libc::c_int = 0;
    // SAFETY: the descriptor is open, and this request writes one `int`.
    match unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::TIOCOUTQ, &raw mut queued) } {
        0 => Ok(queued > 0),
        _ => Err(io::Error::last_os_error()),
    }
}

/// This process's group, or 0 if that lies outside its PID namespace, which rustix cannot express.
pub fn process_group() -> i32 {
    nix::unistd::getpgrp().as_raw()
}
