//! The `brokerd` command.

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use brokerd_protocol::address;
use clap::Parser;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use signal_hook::consts::{SIGINT, SIGTERM};

use super::error::Context;
use super::event_loop::EventLoop;
use super::{Config, Error};
use crate::units::parse_size;

/// A shared-memory message broker for one Linux machine.
#[derive(Parser)]
#[command(name = "brokerd", version)]
struct Arguments {
    /// Where to listen [default: $BROKERD_SOCKET, else $XDG_RUNTIME_DIR/brokerd/brokerd.sock, else
    /// /run/brokerd/brokerd.sock]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,

    /// The most memory to use, such as 4GiB [default: half of what the machine or cgroup allows]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, env = "BROKERD_ARENA_SIZE")]
    arena_size: Option<u64>,

    /// Exit with the last client
    #[arg(long, hide = true)]
    private: bool,
}

impl Arguments {
    fn into_config(self) -> Config {
        let socket = self.socket.or_else(address::from_environment).or_else(address::user_socket);
        let mut config = Config::new(socket.unwrap_or_else(|| address::SYSTEM_SOCKET.into()));
        config.private = self.private;
        self.arena_size.into_iter().fold(config, Config::arena_size)
    }
}

/// Runs the `brokerd` command, whose name comes first in `arguments`, and returns its exit status.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let config = match Arguments::try_parse_from(arguments) {
        Ok(arguments) => arguments.into_config(),
        Err(usage) => {
            let _ = usage.print();
            return if usage.use_stderr() { 2 } else { 0 };
        }
    };
    let logger =
        tracing_subscriber::fmt().with_writer(io::stderr).with_ansi(io::stderr().is_terminal());
    // A log that cannot be written must not stop the daemon.
    let _ = logger.with_target(false).log_internal_errors(false).try_init();
    match run(&config) {
        Ok(()) => 0,
        Err(error) => {
            tracing::error!("{error}");
            2
        }
    }
}

fn run(config: &Config) -> Result<(), Error> {
    // Each client takes two descriptors, and the usual soft limit is 1,024.
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });

    let (stop, trigger) = UnixStream::pair().cannot("make a pipe for signals")?;
    for signal in [SIGTERM, SIGINT] {
        let trigger = trigger.try_clone().cannot("make a pipe for signals")?;
        signal_hook::low_level::pipe::register(signal, trigger).cannot("handle signals")?;
    }
    drop(trigger);
    EventLoop::new(config, stop)?.run()
}
