//! What stands for one machine: a daemon with the queue `jobs`, and its bridge.

use std::path::{Path, PathBuf};

use brokerd_client::Client;
use tempfile::TempDir;

use super::*;

pub const EXPORT: &str = "[[export]]\nqueue = 'jobs'\n";
pub const IMPORT: &str = "[[import]]\nqueue = 'jobs'\n";

pub struct Machine {
    pub bridge: Process,
    pub daemon: Process,
    daemon_flags: Vec<String>,
    directory: TempDir,
}

impl Machine {
    /// `config` continues the table `[nats]`, and must have the routes.
    pub fn start(servers: &[&Server], config: &str) -> Self {
        Self::with_daemon(servers, config, &[])
    }

    /// The daemon runs in the machine's own directory, with these further flags.
    pub fn with_daemon(servers: &[&Server], config: &str, flags: &[&str]) -> Self {
        Self::launch(command(BRIDGE), servers, config, flags)
    }

    /// Its first bridge runs on one side of a [`Network`].
    pub fn start_in(side: &Side, server: &Server, config: &str) -> Self {
        Self::launch(side.command(BRIDGE), &[server], config, &[])
    }

    fn launch(bridge: Command, servers: &[&Server], config: &str, flags: &[&str]) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let urls: Vec<_> = servers.iter().map(|server| server.url()).collect();
        let config = format!("socket = 'brokerd.sock'\n[nats]\nservers = {urls:?}\n{config}");
        fs::write(directory.path().join("bridge.toml"), config).unwrap();
        let daemon_flags: Vec<_> = flags.iter().map(|&flag| flag.into()).collect();
        let daemon = start_daemon(directory.path(), &daemon_flags);
        Self { bridge: start_bridge(bridge, directory.path()), daemon, daemon_flags, directory }
    }

    pub fn socket(&self) -> PathBuf {
        self.directory.path().join("brokerd.sock")
    }

    pub fn client(&self) -> Client {
        Client::connect_timeout(self.socket(), DEADLINE).unwrap()
    }

    pub fn jobs(&self) -> Queue {
        self.jobs_with(Settings::new())
    }

    pub fn jobs_with(&self, settings: Settings) -> Queue {
        self.client().queue_with("jobs", &settings).unwrap()
    }

    pub fn restart_bridge(&mut self) {
        self.bridge.kill();
        self.bridge = start_bridge(command(BRIDGE), self.directory.path());
    }

    pub fn restart_daemon(&mut self) {
        self.daemon.kill();
        self.daemon = start_daemon(self.directory.path(), &self.daemon_flags);
    }
}

fn start_daemon(directory: &Path, flags: &[String]) -> Process {
    let program = Path::new(BRIDGE).with_file_name("brokerd");
    assert!(program.exists(), "these tests need {program:?}; run `cargo build --bin brokerd`");
    let mut daemon = command(program);
    daemon.current_dir(directory).arg("--socket").arg(directory.join("brokerd.sock"));
    if !flags.iter().any(|flag| flag == "--arena-size") {
        daemon.args(["--arena-size", "128MiB"]);
    }
    Process::spawn(daemon.arg("--no-supervise").args(flags), directory.join("daemon.log"))
}

fn start_bridge(mut bridge: Command, directory: &Path) -> Process {
    bridge.arg("--config").arg(directory.join("bridge.toml")).env("RUST_LOG", "trace");
    Process::spawn(&mut bridge, directory.join("bridge.log"))
}
