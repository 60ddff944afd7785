//! The system calls that rustix does not offer.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::process::{Pid, Signal, set_parent_process_death_signal};

use crate::config::Credentials;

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

/// Gives the heap's free pages back. By itself, glibc keeps all that lie below a live allocation.
pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it has no preconditions, and takes the allocator's own locks.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Reads a socket option into `values`, and sets `len` to the bytes that it has or needs.
///
/// # Safety
/// Any bytes must be a valid `T`.
unsafe fn socket_option<T>(
    socket: BorrowedFd<'_>,
    option: libc::c_int,
    values: &mut [T],
    len: &mut libc::socklen_t,
) -> io::Result<()> {
    *len = size_of_val(values) as libc::socklen_t;
    let (socket, values) = (socket.as_raw_fd(), values.as_mut_ptr().cast());
    // SAFETY: the descriptor is open, and the kernel writes at most `len` bytes to `values`.
    check(unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, option, values, len) })
}

/// Who connected.
pub fn peer_credentials(socket: BorrowedFd<'_>) -> io::Result<Credentials> {
    let (mut peer, mut len) = ([libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX }], 0);
    // SAFETY: `ucred` is plain integers.
    unsafe { socket_option(socket, libc::SO_PEERCRED, &mut peer, &mut len) }?;
    let [libc::ucred { pid, uid, gid }] = peer;

    let mut groups: Vec<libc::gid_t> = vec![0; 32];
    loop {
        // SAFETY: a group id is an integer.
        let read = unsafe { socket_option(socket, libc::SO_PEERGROUPS, &mut groups, &mut len) };
        groups.resize(len as usize / size_of::<libc::gid_t>(), gid);
        match read {
            Err(cause) if cause.raw_os_error() == Some(libc::ERANGE) => {}
            // gVisor does not tell, so only the primary group can admit the peer there.
            Err(cause) if cause.raw_os_error() == Some(libc::ENOPROTOOPT) => break groups.clear(),
            read => break read?,
        }
    }
    groups.push(gid);
    Ok(Credentials { pid: pid as u32, uid, groups })
}

/// The first descriptor that a service manager passes.
const FIRST_PASSED: RawFd = 3;

/// Takes over the descriptors that a service manager passed, which it has said are ours.
pub fn take_passed_descriptors(count: u64) -> io::Result<Vec<OwnedFd>> {
    static ARE_TAKEN: AtomicBool = AtomicBool::new(false);
    if count > 0 && ARE_TAKEN.swap(true, Ordering::Relaxed) {
        return Err(io::Error::other("they have been taken already"));
    }
    let take = |number| {
        // SAFETY: setting a flag touches no memory, and fails if the number is not open.
        check(unsafe { libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC) })?;
        // SAFETY: it is open, it was passed for this purpose, and only this one call takes it.
        Ok(unsafe { OwnedFd::from_raw_fd(number) })
    };
    (FIRST_PASSED..).take(count as usize).map(take).collect()
}

fn check_is_only_thread() -> io::Result<()> {
    if std::fs::read_dir("/proc/self/task")?.count() > 1 {
        return Err(io::Error::other("this process has other threads, so it needs --no-supervise"));
    }
    Ok(())
}

/// Becomes `command`, with `files` where a service manager would pass them. They must be in the
/// order of their numbers.
///
/// If that fails the process ends, since its descriptors may not be where their owners think.
pub fn exec_passing(command: &mut Command, files: &[BorrowedFd<'_>]) -> ! {
    let moves = || files.iter().map(AsRawFd::as_raw_fd).zip(FIRST_PASSED..);
    let moved = check_is_only_thread().and_then(|()| {
        if moves().any(|(from, to)| from < to) {
            return Err(io::Error::other("a descriptor would be overwritten before its turn"));
        }
        // SAFETY: these touch no memory. Whatever owned `to` is never used or dropped again, as
        // there is no other thread and this one does not return.
        moves().try_for_each(|(from, to)| unsafe {
            check(libc::dup2(from, to)).and_then(|()| check(libc::fcntl(to, libc::F_SETFD, 0)))
        })
    });
    let cause = moved.err().unwrap_or_else(|| command.exec());
    tracing::error!("cannot run {:?}: {cause}", command.get_program());
    exit_at_once(1)
}

/// Returns the child's id, and `None` in the child. It fails if there are other threads.
pub fn fork() -> io::Result<Option<Pid>> {
    check_is_only_thread()?;
    // SAFETY: with one thread, the child has all that this process has, and no lock is held.
    let child = unsafe { libc::fork() };
    check(child).map(|()| Pid::from_raw(child))
}

/// Has the kernel kill the command's process when the thread that spawns it ends.
pub fn tie_to_thread(command: &mut Command) {
    let tie = || Ok(set_parent_process_death_signal(Some(Signal::KILL))?);
    // SAFETY: it makes one system call, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(tie) };
}

/// Ignores `signals`, or else gives them their default action whatever was inherited.
pub fn set_ignored(signals: &[libc::c_int], are_ignored: bool) -> io::Result<()> {
    let action = if are_ignored { libc::SIG_IGN } else { libc::SIG_DFL };
    signals.iter().try_for_each(|&signal| {
        // SAFETY: neither action runs code of ours.
        let before = unsafe { libc::signal(signal, action) };
        if before == libc::SIG_ERR { Err(io::Error::last_os_error()) } else { Ok(()) }
    })
}

/// Ends the process, and runs nothing that it has inherited or registered.
pub fn exit_at_once(status: u8) -> ! {
    // SAFETY: it has no preconditions.
    unsafe { libc::_exit(status.into()) }
}
