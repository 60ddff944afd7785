//! The `brokerd` command.

use std::ffi::{OsString, c_int};
use std::io::{self, IsTerminal, Read, Write};
use std::os::unix::net::UnixStream;
use std::thread;

use clap::Parser;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::error::Context;
use super::event_loop::EventLoop;
use super::manager::Manager;
use super::{Config, Error};
use crate::config::{LogFormat, Sources};
use crate::units::format_size;

/// A shared-memory message broker for one Linux machine.
#[derive(Parser)]
#[command(name = "brokerd", version, about, long_about = None)]
#[command(after_help = "SIGTERM and SIGINT stop it. SIGHUP reloads the config.")]
pub(crate) struct Arguments {
    #[command(flatten)]
    sources: Sources,

    /// Check the config, show what it comes to, and exit
    #[arg(long)]
    check: bool,
}

/// Runs the `brokerd` command, whose name comes first in `arguments`, and returns its exit status.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let Arguments { mut sources, check } = match Arguments::try_parse_from(arguments) {
        Ok(arguments) => arguments,
        Err(usage) => {
            let _ = usage.print();
            return if usage.use_stderr() { 2 } else { 0 };
        }
    };
    if check {
        let config = sources.add_environment().and_then(|()| sources.load());
        return match config.and_then(|config| summary(&sources, &config)) {
            Ok(summary) => io::stdout().write_all(summary.as_bytes()).map_or(2, |()| 0),
            Err(cause) => {
                let _ = writeln!(io::stderr(), "brokerd: {cause}");
                2
            }
        };
    }
    // Looking up a user may open descriptors, so those that were passed are taken first.
    let manager =
        if sources.private { Ok(Manager::default()) } else { Manager::from_environment() };
    let config = sources.add_environment().and_then(|()| sources.load()).map_err(Error::new);
    let format = config.as_ref().ok().map(|config| config.log_format).or(sources.log_format);
    start_log(format.unwrap_or_default());
    match config.and_then(|config| run(sources, config, manager?)) {
        Ok(()) => 0,
        Err(error) => {
            tracing::error!("{error}");
            2
        }
    }
}

fn summary(sources: &Sources, config: &Config) -> Result<String, String> {
    let mut text = match &sources.config {
        Some(path) => format!("the config {path:?} is valid\n"),
        None => "no config was given, and the flags and the environment are valid\n".into(),
    };
    text += &format!("socket {:?}\n", config.socket);
    for plan in config.plans()? {
        let (budget, queues) = (format_size(plan.budget), plan.config.queues.len());
        text += &format!("namespace {:?}: budget {budget}, declared queues {queues}\n", plan.name);
    }
    Ok(text)
}

fn start_log(format: LogFormat) {
    // A log that cannot be written must not stop the daemon.
    let logger = tracing_subscriber::fmt().log_internal_errors(false);
    let logger = logger.with_writer(io::stderr).with_target(false);
    let _ = match format {
        LogFormat::Text => logger.with_ansi(io::stderr().is_terminal()).try_init(),
        LogFormat::Json => logger.json().flatten_event(true).try_init(),
    };
}

/// A stream that has a byte to read after each of `signals`.
fn signal_stream(signals: &[c_int]) -> Result<UnixStream, Error> {
    let (stream, trigger) = UnixStream::pair().cannot("make a pipe for signals")?;
    for &signal in signals {
        let trigger = trigger.try_clone().cannot("make a pipe for signals")?;
        signal_hook::low_level::pipe::register(signal, trigger).cannot("handle signals")?;
    }
    Ok(stream)
}

fn run(sources: Sources, config: Config, manager: Manager) -> Result<(), Error> {
    // Each client takes two descriptors, and the usual soft limit is 1,024.
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });

    let stop = signal_stream(&[SIGTERM, SIGINT])?;
    if config.private {
        return EventLoop::new(config, stop, manager)?.run();
    }
    let mut hang_ups = signal_stream(&[SIGHUP])?;
    let mut event_loop = EventLoop::new(config, stop, manager)?;
    let reload = event_loop.reloader();
    // Reading a file and looking up its users can take long, so the loop does neither.
    let read_configs = move || {
        while hang_ups.read_exact(&mut [0]).is_ok() {
            reload(match sources.config {
                Some(_) => sources.load(),
                None => Err("there is no file to reload; start with --config FILE".into()),
            });
        }
    };
    let thread = thread::Builder::new().name("brokerd-reload".into());
    thread.spawn(read_configs).cannot("start a thread")?;
    event_loop.run()
}
