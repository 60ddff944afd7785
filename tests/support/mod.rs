//! A real daemon for one test, and waits that have deadlines.
#![allow(dead_code, reason = "each test binary uses its own part")]

mod probes;
pub mod role;

use std::fmt::Debug;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use brokerd_client::{Client, Error, ErrorKind, Message, Queue};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open, pidfd_send_signal};
use tempfile::TempDir;

/// Far longer than anything should take, even on a busy machine.
pub const DEADLINE: Duration = Duration::from_secs(60);

/// Polls until `condition` holds, and fails the test at the deadline.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < DEADLINE, "timed out waiting until {what}");
        thread::sleep(Duration::from_millis(1));
    }
}

/// The error of a call that must fail with `kind`.
#[track_caller]
pub fn fails<T: Debug>(kind: ErrorKind, result: Result<T, Error>) -> Error {
    let error = result.expect_err(kind.code());
    assert_eq!(error.kind(), kind, "{error}");
    error
}

/// Checks that a message for people has each of `parts`.
#[track_caller]
pub fn mentions(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    for part in parts {
        assert!(text.contains(part), "{part:?} is missing from: {text}");
    }
}

/// A child that is killed when the test ends, however it ends.
pub struct Process(pub Child);

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        Self(command.spawn().unwrap())
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    /// `kill -9`, and waits until the process has gone.
    pub fn kill(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }

    /// Kills the process at the deadline, unless the result has been fed or dropped by then.
    fn watchdog(&self) -> Sender<()> {
        let process = pidfd_open(Pid::from_child(&self.0), PidfdFlags::empty()).unwrap();
        let (leash, watch) = mpsc::channel();
        thread::spawn(move || {
            let end =
                std::iter::repeat_with(|| watch.recv_timeout(2 * DEADLINE)).find_map(Result::err);
            if end == Some(RecvTimeoutError::Timeout) {
                eprintln!("the test hangs; killing its daemon");
                let _ = pidfd_send_signal(process, Signal::KILL);
            }
        });
        leash
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        wait_until("the process exits", || self.0.try_wait().unwrap().is_some());
        self.0.wait().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// The `brokerd` binary, on a socket of its own.
pub struct Daemon {
    pub process: Process,
    pub socket: PathBuf,
    /// Whether its clients stay on the socket.
    pub socket_only: bool,
    directory: TempDir,
    /// A call that would block for ever fails when its daemon is killed.
    watchdog: Sender<()>,
}

impl Daemon {
    pub fn start() -> Self {
        Self::with_arena("256MiB")
    }

    /// It has no supervisor, so `process` is the one that runs the loop.
    pub fn with_arena(size: &str) -> Self {
        Self::with(&["--arena-size", size])
    }

    /// One whose arena can fill up.
    pub fn without_spilling(size: &str) -> Self {
        Self::with(&["--arena-size", size, "--spill-size", "0"])
    }

    pub fn with(arguments: &[&str]) -> Self {
        let daemon = Self::launch(|socket| {
            let mut command = Command::new(env!("CARGO_BIN_EXE_brokerd"));
            command.arg("--socket").arg(socket).arg("--no-supervise").args(arguments);
            command.env_remove("BROKERD_CONFIG");
            command
        });
        drop(daemon.client());
        daemon
    }

    /// Runs the command that is made for a socket in a scratch directory, and does not wait for it.
    pub fn launch(command: impl FnOnce(&Path) -> Command) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let socket = directory.path().join("brokerd.sock");
        let log = File::create(directory.path().join("log")).unwrap();
        let process = Process::spawn(command(&socket).stdin(Stdio::null()).stderr(log));
        let watchdog = process.watchdog();
        Self { process, socket, socket_only: false, directory, watchdog }
    }

    pub fn client(&self) -> Client {
        let options = Client::options().socket(&self.socket).socket_only(self.socket_only);
        options.timeout(DEADLINE).connect().unwrap()
    }

    /// Gives a long test that is getting on more time.
    pub fn feed_watchdog(&self) {
        let _ = self.watchdog.send(());
    }

    /// A scratch directory that goes with the daemon.
    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.directory().join("log")).unwrap()
    }

    /// Waits until nobody holds any payload.
    #[track_caller]
    pub fn assert_drains(&self) {
        let client = self.client();
        wait_until("live bytes are zero", || client.status().unwrap().arena.live_bytes == 0);
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let log = self.log();
        if thread::panicking() {
            eprintln!("the daemon's log:\n{log}");
        } else {
            assert!(!log.contains("panicked"), "the daemon panicked:\n{log}");
        }
    }
}

/// Takes what is queued. A daemon that is slow to answer does not pass for an empty queue.
pub fn backlog(queue: &Queue) -> impl Iterator<Item = Message> {
    std::iter::from_fn(|| {
        loop {
            match queue.try_get() {
                Err(error) if error.is_unanswered() => drop(queue.info().unwrap()),
                outcome => return outcome.ok(),
            }
        }
    })
}
