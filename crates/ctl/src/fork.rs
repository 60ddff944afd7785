//! A second process. It is forked, because the executable may be an interpreter that embeds us.

use std::io;
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};

use rustix::process::{
    Pid, Signal, WaitOptions, kill_process, set_parent_process_death_signal, waitpid,
};

use brokerd_daemon::for_ctl as sys;

/// A child that ends with this value, or with this process.
pub struct Child(Pid);

/// Runs `main` in a child, with a socket between the two. It fails once a thread has started.
pub fn fork(main: impl FnOnce(UnixStream)) -> io::Result<(Child, UnixStream)> {
    let (ours, theirs) = UnixStream::pair()?;
    if let Some(pid) = sys::fork()? {
        return Ok((Child(pid), ours));
    }
    drop(ours);
    let _ = set_parent_process_death_signal(Some(Signal::KILL));
    let outcome = catch_unwind(AssertUnwindSafe(|| main(theirs)));
    sys::exit_at_once(outcome.is_err().into())
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = kill_process(self.0, Signal::KILL);
        let _ = waitpid(Some(self.0), WaitOptions::empty());
    }
}
