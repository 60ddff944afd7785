//! Starting a program's private daemon.
//!
//! The program may have threads and much memory, so it does not fork. It spawns a bare interpreter,
//! which loads this library, forks the daemon and exits, leaving nobody a child to reap.
//! Only a program that has no interpreter to spawn, such as a frozen one, forks after all.
#![allow(unsafe_code)]

use std::ffi::OsString;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Read, Seek, Write};
use std::os::fd::{AsFd, BorrowedFd, IntoRawFd};
use std::os::unix::process::CommandExt;
use std::panic::catch_unwind;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use brokerd_client::{ConnectOptions, Error, ErrorKind};
use pyo3::prelude::*;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::{fcntl_dupfd_cloexec, retry_on_intr};
use rustix::process::{Pid, WaitOptions, waitpid};

use crate::client::Client;
use crate::interpreter::exception;
use crate::wait::{adopt, check_interrupt};

/// A start can fail because another process of the program has just started a daemon on the same
/// socket, or because the last one is still exiting. So it is tried this often.
const ATTEMPTS: usize = 4;
const START_TIMEOUT: Duration = Duration::from_secs(30);
/// If connecting fails only after this long, a daemon has the socket and does not answer.
/// StartingDaemon another would not help.
const UNRESPONSIVE: Duration = Duration::from_secs(4);
const CONNECT_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 250_000 };

/// Where a shared daemon is looked for when none has been named.
#[pyfunction]
pub fn default_socket() -> OsString {
    brokerd_client::Client::options().socket_path().into()
}

/// Connects to the private daemon at `socket`. If there is none, it starts one with `args`: by the
/// command `launcher`, or without that in a fork.
#[pyfunction]
pub fn connect_private(
    py: Python<'_>,
    socket: PathBuf,
    name: &str,
    launcher: Option<Vec<OsString>>,
    args: Vec<OsString>,
) -> PyResult<Client> {
    let options = brokerd_client::Client::options().socket(socket).namespace("default").name(name);
    let options = options.interrupt(check_interrupt);
    let failure = |cause: String| {
        let advice = "or run `brokerd` yourself and name its socket with BROKERD_SOCKET";
        let with = launcher.iter().flatten().next().map(|program| format!(" with {program:?}"));
        let with = with.unwrap_or_default();
        let text = format!("cannot start a private daemon{with}: {cause}; fix that, {advice}");
        Error::new(ErrorKind::Unreachable, text)
    };
    let connected = py.detach(|| {
        let mut last_log = String::new();
        for _ in 0..ATTEMPTS {
            if let Some(client) = try_connect(&options)? {
                return Ok(client);
            }
            let mut daemon =
                StartingDaemon::start(launcher.as_deref(), &args).map_err(|cause| {
                    let is_limit = cause.raw_os_error() == Some(libc::EMFILE);
                    failure(format!("{cause}{}", if is_limit { ", for `ulimit -n`" } else { "" }))
                })?;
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
            last_log = daemon.log();
        }
        Err(failure(format!("it ended with {:?}", last_log.trim())))
    });
    connected.map(adopt).map_err(|error| exception(py, &error))
}

fn try_connect(options: &ConnectOptions) -> Result<Option<brokerd_client::Client>, Error> {
    let started = Instant::now();
    match options.connect() {
        Err(error)
            if error.kind() == ErrorKind::Unreachable && started.elapsed() < UNRESPONSIVE =>
        {
            Ok(None)
        }
        connected => connected.map(Some),
    }
}

struct StartingDaemon {
    /// The daemon's standard output, which it never writes to, and closes by ending.
    stdout: io::PipeReader,
    /// Its standard error: a memory file, so that it keeps none of the program's pipes open.
    log: File,
}

impl StartingDaemon {
    fn start(launcher: Option<&[OsString]>, args: &[OsString]) -> io::Result<Self> {
        let log = File::from(memfd_create("brokerd-log", MemfdFlags::CLOEXEC)?);
        let (stdout, output) = io::pipe()?;
        // The waits fail if the program ignores SIGCHLD, and then the kernel has reaped the child.
        if let Some([program, options @ ..]) = launcher {
            let mut command = Command::new(program);
            command.args(options).args(args).current_dir("/").process_group(0);
            command.stdin(Stdio::null()).stdout(output).stderr(log.try_clone()?);
            let _ = command.spawn()?.wait();
        } else {
            let child = fork_launcher(
                [File::open("/dev/null")?.as_fd(), output.as_fd(), log.as_fd()],
                args,
            )?;
            let _ = retry_on_intr(|| waitpid(Some(child), WaitOptions::empty()));
        }
        Ok(Self { stdout, log })
    }

    /// Whether the daemon has exited, or does so within [`CONNECT_INTERVAL`].
    fn has_ended(&self) -> bool {
        poll(&mut [PollFd::new(&self.stdout, PollFlags::empty())], Some(&CONNECT_INTERVAL)) == Ok(1)
    }

    fn log(&mut self) -> String {
        let mut bytes = Vec::new();
        let _ = self.log.rewind().and_then(|()| self.log.read_to_end(&mut bytes));
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

/// Forks a child that has no descriptor but the standard `streams`, and does as [`run_private`].
fn fork_launcher(streams: [BorrowedFd<'_>; 3], args: &[OsString]) -> io::Result<Pid> {
    // SAFETY: the child never returns to the interpreter, and the C library keeps its allocator
    // usable across a fork.
    let child = unsafe { libc::fork() };
    if child < 0 {
        return Err(io::Error::last_os_error());
    } else if let Some(child) = Pid::from_raw(child) {
        return Ok(child);
    }
    let launch = || {
        // If the program has closed its standard streams, ours may have the numbers 0 to 2. So they
        // are copied to higher numbers before any of those is replaced.
        let moved =
            streams.map(|stream| fcntl_dupfd_cloexec(stream, 3).map(IntoRawFd::into_raw_fd));
        for (from, to) in moved.into_iter().zip(0..) {
            // SAFETY: it touches no memory, and nothing in this child uses the old stream again.
            unsafe { libc::dup2(from?, to) };
        }
        let names = fs::read_dir("/proc/self/fd")?.flatten().map(|entry| entry.file_name());
        let numbers: Vec<i32> = names.filter_map(|name| name.to_str()?.parse().ok()).collect();
        for number in numbers.into_iter().filter(|&number| number > 2) {
            // SAFETY: its owner is never used or dropped again, since this child does not return.
            unsafe { libc::close(number) };
        }
        std::env::set_current_dir("/")?;
        run_private(args.to_vec())
    };
    if let Ok(Err(cause)) = catch_unwind(launch) {
        let _ = writeln!(io::stderr(), "{cause}");
    }
    // SAFETY: nothing of the program's may be flushed twice.
    unsafe { libc::_exit(1) }
}

/// In the launcher: becomes the daemon, in a session of its own. Returns only on failure.
#[pyfunction]
pub fn run_private(args: Vec<OsString>) -> io::Result<()> {
    // SAFETY: the launcher has one thread, and neither process returns to the interpreter.
    let status = match unsafe { libc::fork() } {
        ..0 => return Err(io::Error::last_os_error()),
        0 => {
            let _ = rustix::process::setsid();
            let _ = fs::write("/proc/self/comm", "brokerd");
            brokerd_command::main(args)
        }
        _ => 0,
    };
    // SAFETY: nothing is left to flush.
    unsafe { libc::_exit(status.into()) }
}

/// A hash of `secret` that is equal in all processes, and too short to give the secret away.
#[pyfunction]
pub fn digest(secret: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(secret);
    hasher.finish()
}
