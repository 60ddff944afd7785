//! A daemon as a process of its own: its signals, its limits and its supervisor.

use std::ffi::c_int;
use std::io::Read;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;

use nix::sys::signal::SigSet;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGXFSZ};

use super::error::Context;
use super::event_loop::EventLoop;
use super::manager::Manager;
use super::program::Choice;
use super::{Config, Error, supervisor, sys};

/// Where a daemon gets its config. Each new daemon under a supervisor asks again.
pub trait ConfigSource: Send + 'static {
    /// Whether the daemon is to serve one program, and end with it.
    fn is_private(&self) -> bool;

    /// Reads the config to start with, and starts the log in the format that it names.
    fn start(&mut self) -> Result<Config, String>;

    /// What a daemon that inherits its namespaces can run with when the file is bad.
    fn stand_in(&self) -> Result<Config, String>;

    /// Reads the config again, after SIGHUP.
    fn reload(&self) -> Result<Config, String>;
}

/// Runs a daemon until it is stopped, and returns the exit status.
///
/// Unless `supervise` says otherwise, it gets a supervisor if systemd does not act as one. That
/// takes a fork, so the process must have no other thread.
pub fn serve(source: impl ConfigSource, supervise: Option<bool>) -> u8 {
    // Looking up a user may open descriptors, so those that were passed are taken first.
    let manager =
        if source.is_private() { Ok(Manager::default()) } else { Manager::from_environment() };
    // A batch scheduler may send SIGUSR1 or SIGUSR2 to every process of a job. With SIGXFSZ
    // ignored, a write beyond `ulimit -f` fails like any other.
    let _ = sys::set_ignored(&[SIGUSR1, SIGUSR2, SIGXFSZ], true);
    if source.is_private() {
        // It ends with its last client, which may be handling the same signal.
        let _ = SigSet::all().thread_block();
    }
    // Each client takes two descriptors, and the usual soft limit is 1,024.
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });

    let needs_supervisor = |manager: &Manager| match supervise {
        Some(wanted) => wanted && !manager.is_own_supervisor(),
        None => manager.fd_store().is_none(),
    };
    if manager.as_ref().is_ok_and(needs_supervisor) {
        return start(source, manager, |source, config, manager| {
            supervisor::supervise(&config, manager, |manager| start(source, manager, run))
        });
    }
    start(source, manager, run)
}

/// Reads the config and starts the log, and then has `run` give the exit status.
fn start<S: ConfigSource>(
    mut source: S,
    manager: Result<Manager, Error>,
    run: impl FnOnce(S, Config, Manager) -> Result<u8, Error>,
) -> u8 {
    let config = source.start();
    let outcome = manager.and_then(|manager| {
        let config = config.or_else(|cause| {
            // A mistake in the file must not cost the messages of a daemon that has died.
            let stand_in = source.stand_in().ok().filter(|_| manager.has_kept_files());
            stand_in.inspect(|_| tracing::error!("keeping the old config: {cause}")).ok_or(cause)
        });
        run(source, config.map_err(Error::new)?, manager)
    });
    outcome.unwrap_or_else(|error| {
        tracing::error!("{error}");
        2
    })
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

fn run(source: impl ConfigSource, config: Config, manager: Manager) -> Result<u8, Error> {
    let is_dismissed = Arc::clone(&manager.is_dismissed);
    signal_hook::flag::register(SIGINT, is_dismissed).cannot("handle signals")?;
    let stop = signal_stream(&[SIGTERM, SIGINT])?;
    let mut hang_ups = signal_stream(&[SIGHUP])?;
    if manager.choice == Choice::Fallback {
        // The program was executed through a descriptor, so the kernel has named it by a number.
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
            reload(source.reload());
        }
    };
    let thread = thread::Builder::new().name("brokerd-reload".into());
    thread.spawn(read_configs).cannot("start a thread")?;
    event_loop.run()
}
