//! Running `brokerctl`, always against the test's own daemon.

use std::fs::{self, File};
use std::io::{self, PipeWriter, Read, Seek, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::thread;

use brokerd_client::QueueInfo;
use serde_json::Value;

use crate::support::{Daemon, Process, wait_until};

pub const BROKERCTL: &str = env!("CARGO_BIN_EXE_brokerctl");

/// Bytes of every value, which never repeat at a power of two.
pub fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 257) as u8).collect()
}

/// A pipe without a reader. A child that another test is starting may hold one for a moment.
pub fn closed_pipe() -> PipeWriter {
    let (_, writer) = io::pipe().unwrap();
    wait_until("the pipe is closed", || (&writer).write(b"?").is_err());
    writer
}

impl Daemon {
    /// `program` in the scratch directory, with this daemon in its environment.
    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env("BROKERD_SOCKET", &self.socket).env_remove("BROKERD_NAMESPACE");
        command.current_dir(self.directory()).stdin(Stdio::null());
        // When a job of `work` ends, Linux may hang up its group, if another test has stopped a
        // process in that.
        command.process_group(0);
        command
    }

    /// `brokerctl` with these words as its arguments.
    pub fn ctl(&self, words: &str) -> Command {
        let mut command = self.command(BROKERCTL);
        command.args(words.split_whitespace());
        command
    }

    #[track_caller]
    pub fn run(&self, words: &str) -> Finished {
        Running::start(&mut self.ctl(words)).finish()
    }

    /// Runs with `input` coming through a pipe.
    #[track_caller]
    pub fn pipe(&self, input: impl AsRef<[u8]>, words: &str) -> Finished {
        let mut running = Running::start(self.ctl(words).stdin(Stdio::piped()));
        let (mut stdin, input) = (running.process.0.stdin.take().unwrap(), input.as_ref().to_vec());
        thread::spawn(move || stdin.write_all(&input));
        running.finish()
    }

    pub fn file(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.directory().join(name);
        fs::write(&path, contents).unwrap();
        path
    }

    pub fn info(&self, queue: &str) -> QueueInfo {
        self.client().queue(queue).unwrap().info().unwrap()
    }

    pub fn fill(&self, queue: &str, payloads: impl IntoIterator<Item = impl AsRef<[u8]>>) {
        self.client().queue(queue).unwrap().put_many(payloads).unwrap();
    }

    /// Takes every message that is ready.
    pub fn drain(&self, queue: &str) -> Vec<Vec<u8>> {
        let queue = self.client().queue(queue).unwrap();
        std::iter::from_fn(|| queue.try_get().ok()).map(|message| message.to_vec()).collect()
    }
}

pub struct Running {
    pub process: Process,
    stdout: File,
    stderr: File,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let stdout = tempfile::tempfile().unwrap();
        Self { stdout: stdout.try_clone().unwrap(), ..Self::writing_to(command, stdout) }
    }

    pub fn writing_to(command: &mut Command, stdout: impl Into<Stdio>) -> Self {
        let stderr = tempfile::tempfile().unwrap();
        let process = Process::spawn(command.stdout(stdout).stderr(stderr.try_clone().unwrap()));
        Self { process, stdout: tempfile::tempfile().unwrap(), stderr }
    }

    #[track_caller]
    pub fn await_stdout(&self, text: &str) {
        wait_until(text, || so_far(&self.stdout).contains(text));
    }

    #[track_caller]
    pub fn await_stderr(&self, text: &str) {
        wait_until(text, || so_far(&self.stderr).contains(text));
    }

    #[track_caller]
    pub fn finish(mut self) -> Finished {
        let status = self.process.wait().code();
        let [stdout, stderr] = [self.stdout, self.stderr].map(|mut file| {
            let mut bytes = Vec::new();
            file.rewind().and_then(|()| file.read_to_end(&mut bytes)).unwrap();
            bytes
        });
        Finished { status, stdout, stderr: String::from_utf8(stderr).unwrap() }
    }
}

/// Reads without moving the offset, which the writer shares.
fn so_far(file: &File) -> String {
    let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
    file.read_exact_at(&mut bytes, 0).unwrap();
    String::from_utf8_lossy(&bytes).into()
}

pub struct Finished {
    pub status: Option<i32>,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl Finished {
    /// Asserts the exit status, and that standard error has each of `words`.
    #[track_caller]
    pub fn exits(self, status: i32, words: &[&str]) -> Self {
        assert_eq!(self.status, Some(status), "{}", self.stderr);
        for word in words {
            assert!(self.stderr.contains(word), "no {word:?} in: {}", self.stderr);
        }
        self
    }

    /// Asserts success in silence, and returns standard output.
    #[track_caller]
    pub fn bytes(self) -> Vec<u8> {
        assert_eq!((self.status, self.stderr.as_str()), (Some(0), ""));
        self.stdout
    }

    #[track_caller]
    pub fn ok(self) -> String {
        String::from_utf8(self.bytes()).unwrap()
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_slice(&self.bytes()).unwrap()
    }
}
