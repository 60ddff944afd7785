//! What pools need to do to threads and processes, and Python cannot, or not quickly.

use std::ffi::{CStr, CString, c_ulong};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{IntoRawFd, RawFd};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use pyo3::types::PyType;
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::interpreter::os_error;
use crate::lock::lock;

/// Raises an exception of this type in a thread, once that runs Python code. `None` takes it back.
#[pyfunction]
#[allow(unsafe_code)]
pub fn raise_in(thread: c_ulong, kind: Option<&Bound<'_, PyType>>) {
    let kind = kind.map_or(std::ptr::null_mut(), Bound::as_ptr);
    // SAFETY: this thread is attached, the type is alive, and an unknown id matches no thread.
    unsafe { pyo3::ffi::PyThreadState_SetAsyncExc(thread as _, kind) };
}

/// Some builds of Python lack `os.pidfd_open`.
#[pyfunction]
pub fn open_process(pid: i32) -> PyResult<RawFd> {
    let pid = Pid::from_raw(pid.max(0)).ok_or(io::Error::from(io::ErrorKind::InvalidInput))?;
    pidfd_open(pid, PidfdFlags::empty()).map(IntoRawFd::into_raw_fd).map_err(os_error)
}

/// A directory that is removed and made again has the same path and a new inode. Reading the inode
/// takes three times as long as reading the path, so a burst of tasks does it only this often.
const INODE_INTERVAL: Duration = Duration::from_micros(50);

/// The working directory at some moment.
pub struct WorkingDirectory {
    path: Option<CString>,
    inode: Option<u64>,
    inode_seen: Mutex<Instant>,
}

impl WorkingDirectory {
    pub fn now() -> Self {
        Self {
            path: with_path(|path| path.map(CStr::to_owned)),
            inode: inode(),
            inode_seen: Instant::now().into(),
        }
    }

    pub fn is_current(&self) -> bool {
        if with_path(|path| path != self.path.as_deref()) {
            return false;
        }
        let (now, mut seen) = (Instant::now(), lock(&self.inode_seen));
        if now - *seen >= INODE_INTERVAL {
            if inode() != self.inode {
                return false;
            }
            *seen = now;
        }
        true
    }
}

/// Unlike the safe ways to ask, this allocates nothing.
#[allow(unsafe_code)]
fn with_path<T>(look: impl FnOnce(Option<&CStr>) -> T) -> T {
    const LEN: usize = libc::PATH_MAX as usize;
    let mut buffer = MaybeUninit::<[u8; LEN]>::uninit();
    // SAFETY: the buffer has that length. Unless the result is null, it is a C string in the
    // buffer.
    look(unsafe {
        let path = libc::getcwd(buffer.as_mut_ptr().cast(), LEN);
        (!path.is_null()).then(|| CStr::from_ptr(path))
    })
}

fn inode() -> Option<u64> {
    rustix::fs::stat(c".").ok().map(|status| status.st_ino)
}
