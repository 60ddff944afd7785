//! Starting a program's private daemon.
//!
//! The program may have threads and much memory, so it does not fork. It spawns a bare interpreter,
//! which loads this library, forks the daemon and exits, leaving nobody a child to reap.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Read, Seek};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use brokerd_client::{ConnectOptions, Error, ErrorKind};
use pyo3::prelude::*;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::client::Client;
use crate::interpreter::ask;

/// A start fails without fault if a sibling's daemon has just taken the socket, or is just leaving it.
const ATTEMPTS: usize = 4;
const START_TIMEOUT: Duration = Duration::from_secs(30);
const CONNECT_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 250_000 };

/// Connects to the private daemon at `socket`, which `program` starts with `args` if there is none.
#[pyfunction]
pub fn connect_private(
    py: Python<'_>,
    socket: PathBuf,
    name: &str,
    program: OsString,
    args: Vec<OsString>,
) -> PyResult<Client> {
    let options = brokerd_client::Client::options().socket(socket).namespace("default").name(name);
    let failure = |cause: String| {
        let advice = "or run `brokerd` yourself and name its socket with BROKERD_SOCKET";
        let text =
            format!("cannot start a private daemon with {program:?}: {cause}; mend that, {advice}");
        Error::new(ErrorKind::Unreachable, text)
    };
    let connected = ask(py, || {
        let mut last_words = String::new();
        for _ in 0..ATTEMPTS {
            if let Some(client) = try_connect(&options)? {
                return Ok(client);
            }
            let mut daemon =
                Starting::spawn(&program, &args).map_err(|cause| failure(cause.to_string()))?;
            let started = Instant::now();
            loop {
                if let Some(client) = try_connect(&options)? {
                    return Ok(client);
                } else if started.elapsed() > START_TIMEOUT {
                    return Err(failure(format!("it did not listen within {START_TIMEOUT:?}")));
                } else if daemon.has_ended() {
                    break;
                }
            }
            last_words = daemon.log();
        }
        Err(failure(format!("it ended with {:?}", last_words.trim())))
    });
    connected.map(Client::from)
}

fn try_connect(options: &ConnectOptions) -> Result<Option<brokerd_client::Client>, Error> {
    match options.connect() {
        Err(error) if error.kind() == ErrorKind::Unreachable => Ok(None),
        connected => connected.map(Some),
    }
}

struct Starting {
    /// The daemon's standard output, which it never writes to, and closes by ending.
    lifeline: io::PipeReader,
    /// Its standard error: a memory file, so that it keeps none of the program's pipes open.
    log: File,
}

impl Starting {
    fn spawn(program: &OsStr, args: &[OsString]) -> io::Result<Self> {
        let log = File::from(memfd_create("brokerd-log", MemfdFlags::CLOEXEC)?);
        let (lifeline, output) = io::pipe()?;
        let mut command = Command::new(program);
        command.args(args).current_dir("/").process_group(0);
        let mut launcher =
            command.stdin(Stdio::null()).stdout(output).stderr(log.try_clone()?).spawn()?;
        // This fails if the program ignores SIGCHLD, and then the kernel has reaped the launcher.
        let _ = launcher.wait();
        Ok(Self { lifeline, log })
    }

    /// Waits a moment for that.
    fn has_ended(&self) -> bool {
        poll(&mut [PollFd::new(&self.lifeline, PollFlags::empty())], Some(&CONNECT_INTERVAL))
            == Ok(1)
    }

    fn log(&mut self) -> String {
        let mut bytes = Vec::new();
        let _ = self.log.rewind().and_then(|()| self.log.read_to_end(&mut bytes));
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

/// In the bare interpreter: becomes the daemon, in a session of its own. Returns only on failure.
#[pyfunction]
#[allow(unsafe_code)]
pub fn run_private(args: Vec<OsString>) -> io::Result<()> {
    // SAFETY: this interpreter has one thread, and neither process returns to it.
    let status = match unsafe { libc::fork() } {
        ..0 => return Err(io::Error::last_os_error()),
        0 => {
            let _ = rustix::process::setsid();
            let _ = fs::write("/proc/self/comm", "brokerd");
            brokerd::daemon_main(args)
        }
        _ => 0,
    };
    // SAFETY: nothing is left to flush.
    unsafe { libc::_exit(status.into()) }
}

/// A number that is the same wherever `secret` is, and too short to give it away.
#[pyfunction]
pub fn digest(secret: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(secret);
    hasher.finish()
}
