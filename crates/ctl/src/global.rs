//! The flags that every command takes.

use std::io::{self, Write};
use std::path::PathBuf;

use brokerd_client::{Client, ConnectOptions};
use clap::Args;
use serde::Serialize;

use super::failure::{Context, Failure, Result};
use super::{report, stdio};

#[derive(Args, Clone)]
#[command(next_help_heading = "Global options")]
pub struct Global {
    /// The daemon's socket [default: $BROKERD_SOCKET, else the user's daemon, else the machine's]
    #[arg(long, global = true, value_name = "PATH")]
    pub socket: Option<PathBuf>,
    /// The namespace to join [default: $BROKERD_NAMESPACE, else "default"]
    #[arg(long, global = true, value_name = "NAME")]
    pub namespace: Option<String>,
    /// Report in JSON
    #[arg(long, global = true)]
    pub json: bool,
}

impl Global {
    /// The way to the daemon, under a name that tells listings which command this is.
    pub fn options(&self, command: &str) -> ConnectOptions {
        let mut options = Client::options().name(format!("brokerctl {command}"));
        if let Some(socket) = &self.socket {
            options = options.socket(socket);
        }
        if let Some(namespace) = &self.namespace {
            options = options.namespace(namespace);
        }
        options
    }

    pub fn connect(&self, command: &str) -> Result<Client> {
        // Always status 2: a failure to connect must not look like an empty queue.
        self.options(command).connect().map_err(Failure::error)
    }

    /// Prints `value` as JSON, or else `text`.
    pub fn report(&self, value: &impl Serialize, text: impl FnOnce() -> String) -> Result<()> {
        let output = if self.json { report::json_line(value) } else { text() };
        print(output.as_bytes())
    }
}

/// Writes to standard output, whose reader is free to lose interest.
pub fn print(output: &[u8]) -> Result<()> {
    if output.is_empty() {
        return Ok(());
    }
    match stdio::stdout()?.write_all(output) {
        Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.cannot("write the report"),
    }
}
