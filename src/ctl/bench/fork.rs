//! A second process. It is forked, because the executable may be an interpreter that embeds us.
#![allow(unsafe_code)]

use std::io;
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};

use rustix::process::{
    Pid, Signal, WaitOptions, kill_process, set_parent_process_death_signal, waitpid,
};

/// A child that ends with this value, or with this process.
pub struct Child(Pid);

/// Runs `main` in a child, with a socket between the two. Call it before starting any thread.
pub fn fork(main: impl FnOnce(UnixStream)) -> io::Result<(Child, UnixStream)> {
    let (ours, theirs) = UnixStream::pair()?;
    // SAFETY: brokerctl has started no thread yet, so the child inherits no lock that is held.
    match unsafe { libc::fork() } {
        ..0 => Err(io::Error::last_os_error()),
        pid => match Pid::from_raw(pid) {
            Some(pid) => Ok((Child(pid), ours)),
            None => {
                drop(ours);
                let _ = set_parent_process_death_signal(Some(Signal::KILL));
                let outcome = catch_unwind(AssertUnwindSafe(|| main(theirs)));
                // SAFETY: `_exit` has no preconditions. It skips the parent's exit handlers.
                unsafe { libc::_exit(outcome.is_err().into()) }
            }
        },
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = kill_process(self.0, Signal::KILL);
        let _ = waitpid(Some(self.0), WaitOptions::empty());
    }
}
