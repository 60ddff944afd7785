//! A state directory that outlasts its daemons.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use brokerd_client::{Client, Queue, Settings};
use rustix::process::{Pid, Resource, Rlimit, Signal, prlimit};
use tempfile::TempDir;
use walkdir::WalkDir;

use crate::support::Daemon;

pub fn durable() -> Settings {
    Settings::new().durable(true)
}

pub fn jobs(client: &Client) -> Queue {
    client.queue_with("jobs", &durable()).unwrap()
}

/// The payloads that are ready, which stay queued.
pub fn texts(queue: &Queue) -> Vec<String> {
    let messages = queue.peek(10_000).unwrap();
    messages.iter().map(|message| String::from_utf8_lossy(message).into()).collect()
}

pub fn stop(mut daemon: Daemon) {
    daemon.process.signal(Signal::TERM);
    assert!(daemon.process.wait().success());
}

/// Makes every write beyond so many bytes of a file fail.
pub fn limit_files(daemon: &Daemon, bytes: Option<u64>) {
    let limit = Rlimit { current: bytes, maximum: None };
    prlimit(Some(Pid::from_child(&daemon.process.0)), Resource::Fsize, limit).unwrap();
}

/// The output of a `brokerctl` that must succeed.
pub fn ctl(daemon: &Daemon, arguments: &[&str]) -> String {
    let mut command = Command::new(env!("CARGO_BIN_EXE_brokerctl"));
    let output = command.arg("--socket").arg(&daemon.socket).args(arguments).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

pub struct State(TempDir);

impl State {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self) -> PathBuf {
        self.0.path().join("state dir")
    }

    fn command(&self) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_brokerd"));
        command.env_remove("BROKERD_CONFIG").arg("--state-dir").arg(self.path());
        command
    }

    pub fn launch(&self, arguments: &[&str]) -> Daemon {
        Daemon::launch(|socket| {
            let mut command = self.command();
            command.args(["--no-supervise", "--socket"]).arg(socket).args(arguments);
            command
        })
    }

    /// Dropping the daemon is `kill -9`.
    pub fn start(&self) -> (Daemon, Client) {
        let daemon = self.launch(&["--arena-size", "256MiB"]);
        let client = daemon.client();
        (daemon, client)
    }

    /// What a daemon says that must fail to start and change nothing.
    pub fn refusal(&self, arguments: &[&str]) -> String {
        let before = self.files();
        let mut daemon = self.launch(arguments);
        assert_eq!(daemon.process.wait().code(), Some(2));
        assert!(self.files() == before, "the state directory has changed");
        daemon.log()
    }

    pub fn salvage(&self) -> (Option<i32>, String) {
        let output = self.command().arg("--salvage").output().unwrap();
        (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
    }

    pub fn config(&self, text: &str) -> String {
        let path = self.0.path().join("brokerd.toml");
        fs::write(&path, text).unwrap();
        path.to_str().unwrap().into()
    }

    pub fn first_segment(&self) -> PathBuf {
        self.path().join("queues/default/0000000000000001.log")
    }

    pub fn files(&self) -> BTreeMap<PathBuf, Vec<u8>> {
        let read = |path: &Path| Some((path.into(), fs::read(path).ok()?));
        WalkDir::new(self.path()).into_iter().flatten().filter_map(|it| read(it.path())).collect()
    }

    pub fn size(&self) -> u64 {
        let entries = WalkDir::new(self.path()).into_iter().flatten();
        entries.filter_map(|entry| Some(entry.metadata().ok()?.len())).sum()
    }
}
