//! The system calls that rustix does not offer.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd};

fn check(result: libc::c_int) -> io::Result<()> {
    if result == -1 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Runs an open-file-description lock command on one byte, and returns the lock as the kernel left it.
fn lock_command(
    file: impl AsFd,
    command: libc::c_int,
    kind: libc::c_int,
    byte: u64,
) -> io::Result<libc::flock> {
    // SAFETY: `flock` is plain integers, for which zero is valid.
    let mut lock: libc::flock = unsafe { std::mem::zeroed() };
    (lock.l_type, lock.l_start, lock.l_len) = (kind as _, byte as _, 1);
    // SAFETY: the descriptor is open, and these commands take a pointer to one `flock`.
    check(unsafe { libc::fcntl(file.as_fd().as_raw_fd(), command, &raw mut lock) }).map(|()| lock)
}

/// Locks a byte for as long as this description, or any mapping made through it, exists.
pub fn lock_byte(file: impl AsFd, byte: u64) -> io::Result<()> {
    lock_command(file, libc::F_OFD_SETLK, libc::F_RDLCK, byte).map(drop)
}

/// Whether another description of the file has locked a byte.
pub fn is_byte_locked(file: impl AsFd, byte: u64) -> io::Result<bool> {
    lock_command(file, libc::F_OFD_GETLK, libc::F_WRLCK, byte)
        .map(|lock| i32::from(lock.l_type) != libc::F_UNLCK)
}

/// Who connected. The process id is 0 if that process is in a namespace that we cannot see into.
pub fn peer_credentials(socket: impl AsFd) -> io::Result<libc::ucred> {
    let mut credentials = libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX };
    let (socket, mut len) =
        (socket.as_fd().as_raw_fd(), size_of::<libc::ucred>() as libc::socklen_t);
    // SAFETY: the descriptor is open, and the pointers are to a `ucred` and its length.
    check(unsafe {
        libc::getsockopt(
            socket,
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut credentials).cast(),
            &mut len,
        )
    })
    .map(|()| credentials)
}
