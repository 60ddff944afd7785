//! A daemon that ends, and another that starts afresh on the same socket.

use std::fs::File;
use std::path::Path;
use std::process::{Command, Stdio};

use crate::support::{Daemon, Process};

fn command(socket: &Path) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_brokerd"));
    command.args(["--no-supervise", "--arena-size", "64MiB", "--socket"]).arg(socket);
    command.arg("--state-dir").arg(socket.with_file_name("state")).env_remove("BROKERD_CONFIG");
    command
}

impl Daemon {
    /// One that can have durable queues.
    pub fn with_state() -> Self {
        let daemon = Self::launch(command);
        drop(daemon.client());
        daemon
    }

    /// Kills the daemon if it runs, and starts the next.
    pub fn start_cold(&mut self) {
        self.process.kill();
        let log = File::options().append(true).open(self.directory().join("log")).unwrap();
        self.process = Process::spawn(command(&self.socket).stdin(Stdio::null()).stderr(log));
        drop(self.client());
    }
}
