//! Running the daemon's command line again, with the program that is installed now or an earlier
//! one.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use super::sys;

/// Descriptors by name.
pub(super) type Files = BTreeMap<String, Vec<OwnedFd>>;

/// With this status a daemon asks its manager to start the program that is installed now.
pub(super) const HANDED_OVER: u8 = 75;

/// Set for a program that is run because a later one could not take over.
const FALLBACK: &str = "BROKERD_FALLBACK";

/// Why this program is the one that runs.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Choice {
    #[default]
    Installed,
    /// It is a fork of the supervisor, which may be older than the state and misread it. So it
    /// makes way for the program that left the state.
    BuiltIn,
    /// It is a fork of the supervisor too, but makes way only if it cannot read the state.
    BuiltInLastResort,
    /// It left the state, and another program has made way for it.
    Fallback,
}

impl Choice {
    pub fn from_environment() -> Self {
        if std::env::var_os(FALLBACK).is_some() { Self::Fallback } else { Self::Installed }
    }
}

/// The program that is running, even if another has been installed in its place.
pub(super) fn running() -> io::Result<File> {
    File::open("/proc/self/exe")
}

/// The process's own command line. Under Python that begins with the interpreter.
pub(super) fn command(program: Option<&OsStr>) -> io::Result<Command> {
    let line = fs::read("/proc/self/cmdline")?;
    let line = line.strip_suffix(&[0]).unwrap_or(&line);
    let mut words = line.split(|&byte| byte == 0).map(OsStr::from_bytes);
    let name = words.next().unwrap_or_default();
    let mut command = Command::new(program.unwrap_or(name));
    command.arg0(name).args(words).env_remove(FALLBACK);
    Ok(command)
}

/// Becomes the installed program, or the `earlier` one, and passes it `files` as a manager would.
///
/// If this fails the process ends.
pub(super) fn exec(earlier: Option<BorrowedFd<'_>>, files: &Files) -> ! {
    let Err(cause) = try_exec(earlier, files);
    tracing::error!("cannot run the daemon's program: {cause}");
    sys::exit_at_once(1)
}

fn try_exec(earlier: Option<BorrowedFd<'_>>, files: &Files) -> io::Result<Infallible> {
    let mut passed: Vec<_> = (files.iter())
        .flat_map(|(name, files)| files.iter().map(|file| (file.as_fd(), name.as_str())))
        .collect();
    passed.sort_unstable_by_key(|(file, _)| file.as_raw_fd());
    let (files, names): (Vec<_>, Vec<_>) = passed.into_iter().unzip();

    let out_of_the_way = |program| rustix::io::fcntl_dupfd_cloexec(program, 3 + files.len() as i32);
    let earlier = earlier.map(out_of_the_way).transpose()?;
    let path = earlier.as_ref().map(|program| format!("/proc/self/fd/{}", program.as_raw_fd()));
    let mut command = command(path.as_ref().map(OsStr::new))?;
    command.envs(earlier.iter().map(|_| (FALLBACK, "1")));
    command.env("LISTEN_PID", std::process::id().to_string());
    command.env("LISTEN_FDS", files.len().to_string()).env("LISTEN_FDNAMES", names.join(":"));
    sys::exec_passing(&mut command, &files)
}
