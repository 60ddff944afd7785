//! What pools need to do to threads and processes, and Python cannot.

use std::ffi::c_ulong;
use std::os::fd::{IntoRawFd, OwnedFd, RawFd};
use std::time::Duration;
use std::{io, thread};

use pyo3::prelude::*;
use pyo3::types::PyType;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, Signal, getpid, kill_process, pidfd_open};

/// Raises an exception of this type in a thread, once that runs Python code. `None` takes it back.
#[pyfunction]
#[allow(unsafe_code)]
pub fn raise_in(thread: c_ulong, kind: Option<&Bound<'_, PyType>>) {
    let kind = kind.map_or(std::ptr::null_mut(), Bound::as_ptr);
    // SAFETY: this thread is attached, the type is alive, and an unknown id matches no thread.
    unsafe { pyo3::ffi::PyThreadState_SetAsyncExc(thread as _, kind) };
}

fn open(pid: i32) -> io::Result<OwnedFd> {
    let pid = Pid::from_raw(pid.max(0)).ok_or(io::ErrorKind::InvalidInput)?;
    Ok(pidfd_open(pid, PidfdFlags::empty())?)
}

/// Some builds of Python lack `os.pidfd_open`.
#[pyfunction]
pub fn open_process(pid: i32) -> io::Result<RawFd> {
    open(pid).map(IntoRawFd::into_raw_fd)
}

/// Kills this process when another ends, whatever the interpreter is doing then.
#[pyfunction]
pub fn end_with(pid: i32) -> io::Result<()> {
    let process = open(pid)?;
    thread::Builder::new().name("brokerd-owner".into()).spawn(move || {
        while poll(&mut [PollFd::new(&process, PollFlags::IN)], None) != Ok(1) {
            thread::sleep(Duration::from_millis(10));
        }
        kill_process(getpid(), Signal::KILL)
    })?;
    Ok(())
}
