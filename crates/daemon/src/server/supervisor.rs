//! The supervisor: a service manager for one daemon, which speaks systemd's protocols to it.
//!
//! It holds the listener and a descriptor store, and knows nothing of what is in them.

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::{self as signals, SigSet};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::process::{self, Pid, Signal, WaitOptions, WaitStatus};

use super::error::Context;
use super::listener::Listener;
use super::manager::{EXTENSION, Manager, START_TIMEOUT, SUPERVISOR};
use super::program::{self, Choice, Files, HANDED_OVER};
use super::{Config, Error, sys};

/// How many daemons in a row may end before they are ready.
const MAX_FAILURES: u32 = 5;

/// Each of them but the first adds this to the wait, so that a brief shortage does not cost the
/// state.
const PAUSE: Duration = Duration::from_millis(100);

/// The signals that the supervisor waits for. A daemon starts with them blocked.
pub(super) fn awaited_signals() -> SigSet {
    use signals::Signal::*;
    [SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM].into_iter().collect()
}

struct Supervisor {
    /// What the next daemon is given.
    files: Files,
    news: UnixDatagram,
    signals: SignalFd,
    /// Whoever started the supervisor, who hears the daemon's other news.
    manager: Manager,
    is_stopping: bool,
    /// Whether the present daemon has said so.
    is_ready: bool,
    /// Whether an earlier one has.
    was_ever_ready: bool,
    /// When it is killed unless it is ready.
    deadline: Option<Instant>,
    /// How long it has said that its successor may take to become ready.
    start_timeout: Option<Duration>,
}

/// Runs daemons until one stops, and returns its status.
///
/// A daemon is a fork of this process that calls `run`, so it starts at once and its program cannot
/// be missing. Only one that has been handed over to is the program that is installed by then.
pub(super) fn supervise(
    config: &Config,
    mut manager: Manager,
    run: impl FnOnce(Result<Manager, Error>) -> u8,
) -> Result<u8, Error> {
    let listener = Listener::open(config, manager.take_socket()?)?;
    let mut supervisor =
        Supervisor::new(&listener, manager, config.private).cannot("start the supervisor")?;
    let (mut failures, mut is_handover) = (0, false);
    loop {
        let own = process::getpid();
        let ending = match sys::fork() {
            Ok(Some(daemon)) => {
                let start_timeout = supervisor.start_timeout.take().filter(|_| is_handover);
                supervisor.deadline =
                    start_timeout.map(|start_timeout| Instant::now() + start_timeout);
                Ok(supervisor.attend(daemon).cannot("wait for the daemon")?)
            }
            Ok(None) => {
                let _ = process::set_parent_process_death_signal(Some(Signal::KILL));
                if process::getppid() != Some(own) {
                    sys::exit_at_once(1);
                }
                listener.leave_to_parent();
                let times_start = supervisor.manager.times_start;
                let files = supervisor.into_files();
                if is_handover {
                    program::exec(None, &files);
                }
                // If the program that left the state has failed too, this one has a try.
                let choice = if failures < 2 { Choice::BuiltIn } else { Choice::BuiltInLastResort };
                let mut manager = Manager::with(files, choice);
                manager.iter_mut().for_each(|manager| manager.times_start = times_start);
                // A panic must not unwind into the supervisor's destructors.
                let run = AssertUnwindSafe(|| run(manager));
                sys::exit_at_once(catch_unwind(run).unwrap_or(101));
            }
            Err(cause) => Err(cause),
        };
        let status = ending.as_ref().ok().and_then(|status| status.exit_status());
        let is_ready = std::mem::take(&mut supervisor.is_ready);
        supervisor.was_ever_ready |= is_ready;
        failures = if is_ready { 0 } else { failures + 1 };
        is_handover = is_ready && status == Some(HANDED_OVER.into());
        match status {
            Some(0) if is_ready => return Ok(0),
            // It has said what is wrong, which another try will not mend.
            Some(2) if !supervisor.was_ever_ready => return Ok(2),
            _ if supervisor.is_stopping => return Ok(0),
            _ if is_handover => {}
            _ if failures == MAX_FAILURES => {
                return Err(Error::new(format!(
                    "giving up: the daemon {}, and {failures} in a row have ended before they were \
                     ready; see the log above",
                    describe(ending)
                )));
            }
            _ => tracing::warn!("the daemon {}; starting it again", describe(ending)),
        }
        thread::sleep(PAUSE * failures.saturating_sub(1));
    }
}

fn describe(ending: io::Result<WaitStatus>) -> String {
    match ending.map(|status| (status.terminating_signal(), status.exit_status())) {
        Ok((Some(signal), _)) => format!("was killed by signal {signal}"),
        Ok((_, status)) => format!("exited with status {}", status.unwrap_or_default()),
        Err(cause) => format!("could not be started: {cause}"),
    }
}

impl Supervisor {
    fn new(listener: &Listener, manager: Manager, is_private: bool) -> io::Result<Self> {
        // Otherwise no child could be waited for, and a daemon might sit out a signal to stop.
        sys::set_ignored(&[libc::SIGCHLD, libc::SIGQUIT], false)?;
        awaited_signals().thread_block()?;
        let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
        let heeded = if is_private { signals::SIGCHLD.into() } else { awaited_signals() };
        let signals = SignalFd::with_flags(&heeded, flags)?;
        let (news, line) = UnixDatagram::pair()?;
        let passed =
            [("socket", listener.as_fd().try_clone_to_owned()?), (SUPERVISOR, line.into())];
        let files = passed.map(|(name, file)| (name.into(), vec![file])).into();
        Ok(Self {
            files,
            news,
            signals,
            manager,
            is_stopping: false,
            is_ready: false,
            was_ever_ready: false,
            deadline: None,
            start_timeout: None,
        })
    }

    /// Closes all that is the supervisor's alone.
    fn into_files(self) -> Files {
        self.files
    }

    /// Serves a daemon until it ends, and kills it if it is not ready by the deadline.
    fn attend(&mut self, daemon: Pid) -> io::Result<WaitStatus> {
        loop {
            let sources = [self.news.as_fd(), self.signals.as_fd()];
            let mut sources = sources.map(|file| PollFd::from_borrowed_fd(file, PollFlags::IN));
            let deadline = self.deadline.filter(|_| !self.is_ready);
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            let left = left.and_then(|left| Timespec::try_from(left).ok());
            if retry_on_intr(|| poll(&mut sources, left.as_ref()))? == 0 {
                tracing::error!("the installed program has not become ready in time");
                let _ = process::kill_process(daemon, Signal::KILL);
                self.deadline = None;
            }
            while let Some(info) = self.signals.read_signal()? {
                let signal = Signal::from_named_raw(info.ssi_signo as i32);
                if let Some(signal) = signal.filter(|&signal| signal != Signal::CHILD) {
                    self.is_stopping |= signal != Signal::HUP;
                    let _ = process::kill_process(daemon, signal);
                }
            }
            // A container's first process inherits every orphan.
            let ended = std::iter::from_fn(|| process::wait(WaitOptions::NOHANG).ok().flatten());
            let status = ended.filter(|&(child, _)| child == daemon).last();
            // After the wait, so that a daemon's last words are among them.
            while self.hear() {}
            if let Some((_, status)) = status {
                return Ok(status);
            }
        }
    }

    /// Takes one piece of news, if there is any.
    fn hear(&mut self) -> bool {
        let mut text = [0; 1024];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let Ok(received) =
            net::recvmsg(&self.news, &mut [IoSliceMut::new(&mut text)], &mut control, flags)
        else {
            return false;
        };
        let mut files: Vec<OwnedFd> = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(received) = message {
                files.extend(received);
            }
        }
        let news = String::from_utf8_lossy(&text[..received.bytes]);
        let says = |line| news.lines().any(|other| other == line);
        let value = |key| news.lines().find_map(|line| line.strip_prefix(key));
        let duration = |key| value(key)?.parse().ok().map(Duration::from_micros);
        if let Some(start_timeout) = duration(START_TIMEOUT) {
            self.start_timeout = Some(start_timeout);
            return true;
        }
        if let Some(extension) = duration(EXTENSION) {
            self.deadline = self.deadline.map(|old| old.max(Instant::now() + extension));
            if self.was_ever_ready {
                return true;
            }
        }
        match value("FDNAME=") {
            Some(name) if says("FDSTOREREMOVE=1") => _ = self.files.remove(name),
            Some(name) => self.files.entry(name.into()).or_default().append(&mut files),
            // To the supervisor's own manager, the service goes on when a daemon does not.
            None if says("STOPPING=1") && !self.is_stopping => {}
            None => {
                self.is_ready |= says("READY=1");
                self.manager.tell(&news);
            }
        }
        true
    }
}
