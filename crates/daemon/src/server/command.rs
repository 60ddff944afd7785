//! The `brokerd` command.

use std::ffi::{OsString, c_int};
use std::io::{self, IsTerminal, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;

use clap::Parser;
use nix::sys::signal::SigSet;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGXFSZ};

use super::error::Context;
use super::event_loop::EventLoop;
use super::manager::Manager;
use super::program::Choice;
use super::{Config, Error, disk, rehearsal, supervisor, sys};
use crate::config::{LogFormat, Sources};
use brokerd_units::format_size;

/// A shared-memory message broker for one Linux machine.
#[derive(Parser)]
#[command(name = "brokerd", version, about, long_about = None)]
#[command(after_help = "SIGTERM and SIGINT stop it. SIGHUP reloads the config.")]
pub struct Arguments {
    #[command(flatten)]
    sources: Sources,

    /// Start the daemon again whenever it dies, with its messages and its clients. This is the
    /// default, except under a systemd unit that does it
    #[arg(long, overrides_with_all = ["supervise", "no_supervise"])]
    supervise: bool,

    /// Run as one process, whose crash loses all but the durable queues
    #[arg(long, overrides_with_all = ["supervise", "no_supervise"])]
    no_supervise: bool,

    /// Check the config, show what it comes to, and exit
    #[arg(long)]
    check: bool,

    /// Keep what can still be read of damaged durable queues in the state directory, and exit
    #[arg(long, conflicts_with_all = ["check", "supervise"])]
    salvage: bool,

    /// Check the config and the snapshot on standard input, and exit
    #[arg(long, hide = true)]
    rehearse: bool,
}

/// Runs the `brokerd` command, whose name comes first in `arguments`, and returns its exit status.
///
/// Without `--no-supervise` it forks, so the process must have no other thread.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let Arguments { mut sources, supervise, no_supervise, check, salvage, rehearse } =
        match Arguments::try_parse_from(arguments) {
            Ok(arguments) => arguments,
            Err(usage) => {
                let _ = usage.print();
                return if usage.use_stderr() { 2 } else { 0 };
            }
        };
    if check || salvage || rehearse {
        let config = sources.complete().and_then(|()| sources.load());
        let outcome = config.and_then(|config| {
            if rehearse {
                return rehearsal::perform();
            }
            let text = if salvage { salvage_in(&config) } else { summary(&sources, &config) }?;
            io::stdout().write_all(text.as_bytes()).map_err(|cause| cause.to_string())
        });
        let complain = |cause| _ = writeln!(io::stderr(), "brokerd: {cause}");
        return outcome.map_err(complain).map_or(2, |()| 0);
    }
    // Looking up a user may open descriptors, so those that were passed are taken first.
    let manager =
        if sources.private { Ok(Manager::default()) } else { Manager::from_environment() };
    // A scheduler may send the first two to every process of a job. The third comes with a write
    // beyond `ulimit -f`, which then fails like any other.
    let _ = sys::set_ignored(&[SIGUSR1, SIGUSR2, SIGXFSZ], true);
    if sources.private {
        // It ends with its last client, which may be handling the same signal.
        let _ = SigSet::all().thread_block();
    }
    // Each client takes two descriptors, and the usual soft limit is 1,024.
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });

    let needs_supervisor = |manager: &Manager| match supervise {
        true => !manager.is_own_supervisor(),
        false => !no_supervise && manager.keeper().is_none(),
    };
    if manager.as_ref().is_ok_and(needs_supervisor) {
        return start(sources, manager, |sources, config, manager| {
            supervisor::supervise(&config, manager, |manager| start(sources, manager, run))
        });
    }
    start(sources, manager, run)
}

/// Reads the config and starts the log, and then has `run` give the exit status.
fn start(
    mut sources: Sources,
    manager: Result<Manager, Error>,
    run: impl FnOnce(Sources, Config, Manager) -> Result<u8, Error>,
) -> u8 {
    let config = sources.complete().and_then(|()| sources.load());
    let format = config.as_ref().ok().map(|config| config.log_format).or(sources.log_format);
    start_log(format.unwrap_or_default());
    let outcome = manager.and_then(|manager| {
        let config = config.or_else(|cause| {
            // A mistake in the file must not cost the messages of a daemon that has died.
            let stand_in = sources.stand_in().ok().filter(|_| manager.has_kept_files());
            stand_in.inspect(|_| tracing::error!("keeping the old config: {cause}")).ok_or(cause)
        });
        run(sources, config.map_err(Error::new)?, manager)
    });
    outcome.unwrap_or_else(|error| {
        tracing::error!("{error}");
        2
    })
}

fn summary(sources: &Sources, config: &Config) -> Result<String, String> {
    let mut text = match &sources.config {
        Some(path) => format!("the config {path:?} is valid\n"),
        None => "no config was given, and the flags and the environment are valid\n".into(),
    };
    text += &format!("socket {:?}\n", config.socket);
    if let Some(path) = &config.state_dir {
        text += &format!("state directory {path:?}\n");
    }
    for plan in config.plans()? {
        let (budget, queues) = (format_size(plan.budget), plan.config.queues.len());
        text += &format!("namespace {:?}: budget {budget}, declared queues {queues}\n", plan.name);
    }
    Ok(text)
}

fn salvage_in(config: &Config) -> Result<String, String> {
    let path = config.state_dir.as_ref().ok_or("--salvage needs --state-dir DIR, or a config")?;
    disk::salvage(path).map_err(|error| error.to_string())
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

fn run(sources: Sources, config: Config, manager: Manager) -> Result<u8, Error> {
    let is_dismissed = Arc::clone(&manager.is_dismissed);
    signal_hook::flag::register(SIGINT, is_dismissed).cannot("handle signals")?;
    let stop = signal_stream(&[SIGTERM, SIGINT])?;
    let mut hang_ups = signal_stream(&[SIGHUP])?;
    if manager.choice == Choice::Fallback {
        // It was run by a descriptor, whose number it has been given for a name.
        let _ = rustix::thread::set_name(c"brokerd");
    }
    if config.private {
        return EventLoop::new(config, stop, manager)?.run();
    }
    supervisor::awaited_signals().thread_unblock().cannot("handle signals")?;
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
