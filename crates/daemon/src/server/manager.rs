//! Whoever started us and will start us again: systemd, our own supervisor, or nobody.
//!
//! The protocols are those of sd_listen_fds(3), sd_watchdog_enabled(3) and sd_notify(3).

use std::collections::BTreeSet;
use std::env;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::parent_id;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use brokerd_protocol::address;
use brokerd_protocol::shared::now;
use rustix::net::{self, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix};

use super::error::Context;
use super::program::{Choice, Files};
use super::progress::Progress;
use super::{Error, sys};
use brokerd_core::Time;

/// How long news may wait for a manager that is busy, as it is during boot.
const SEND_TIMEOUT: Duration = Duration::from_secs(5);

/// How long a start may go without progress. It is systemd's default for the whole start.
const STALL_TIMEOUT: Duration = Duration::from_secs(90);

/// Has a file for each user whose units run on after a logout.
const LINGERERS: &str = "/var/lib/systemd/linger";

/// Our own supervisor has no address. It passes a connected socket under this name.
pub(super) const SUPERVISOR: &str = "supervisor";

/// Tells our own supervisor how long the next program may take to start. systemd has its own limit.
pub(super) const START_TIMEOUT: &str = "X_BROKERD_PATIENCE_USEC=";

/// Asks for this much more time to start, from now.
pub(super) const EXTENSION: &str = "EXTEND_TIMEOUT_USEC=";

/// Says that the loop runs. It is dropped if the socket is full, since the next will do as well.
const ALIVE: &str = "WATCHDOG=1";

/// Starts the name of every descriptor that a daemon has had kept. Any other is a socket to listen
/// on.
const KEPT: char = '_';

/// Without a manager, it does nothing.
#[derive(Default)]
pub(super) struct Manager {
    /// All that it passed, until that is taken.
    pub files: Files,
    notify: Option<Arc<NotifySocket>>,
    watchdog: Option<Watchdog>,
    /// How many descriptors it keeps for us.
    store_size: usize,
    pub choice: Choice,
    /// Whether it may give up on a start that takes long.
    pub times_start: bool,
    /// Set by SIGINT, which the units send for a stop. For a restart they send SIGTERM.
    pub is_dismissed: Arc<AtomicBool>,
}

/// Where news for the manager goes. It is kept open, so that the watchdog is fed even when no
/// descriptor is free.
struct NotifySocket {
    socket: UnixDatagram,
    address: Option<SocketAddrUnix>,
    /// The names in the manager's store.
    kept: Mutex<BTreeSet<String>>,
}

struct Watchdog {
    interval: Duration,
    due: Time,
}

fn number(variable: &str) -> Option<u64> {
    env::var(variable).ok()?.parse().ok()
}

/// The variables may have been meant for a parent of ours.
fn is_own(variable: &str) -> Option<bool> {
    number(variable).map(|pid| pid == u64::from(std::process::id()))
}

impl Manager {
    /// Must be called before the process opens anything.
    pub fn from_environment() -> Result<Self, Error> {
        let count = number("LISTEN_FDS").filter(|_| is_own("LISTEN_PID") == Some(true));
        let passed = sys::take_passed_descriptors(count.unwrap_or(0));
        let names = env::var("LISTEN_FDNAMES").unwrap_or_default();
        let names = names.split(':').chain(std::iter::repeat(""));
        let mut files = Files::new();
        for (file, name) in passed.cannot("take the passed descriptors")?.into_iter().zip(names) {
            files.entry(name.into()).or_default().push(file);
        }
        let manager = Self::with(files, Choice::from_environment())?;
        Ok(Self { times_start: manager.notify.is_some(), ..manager })
    }

    pub fn with(files: Files, choice: Choice) -> Result<Self, Error> {
        let supervisor = files.get(SUPERVISOR).and_then(|files| files.first());
        let is_supervised = supervisor.is_some();
        let (socket, address, store_size) = match (supervisor, env::var_os("NOTIFY_SOCKET")) {
            // The supervisor has the same limit on open files as we do, and we reach ours first.
            (Some(socket), _) => (socket.try_clone().map(Into::into), None, usize::MAX),
            (None, Some(path)) if !path.is_empty() => {
                let address = address::socket_address(Path::new(&path))
                    .map_err(|cause| Error::new(format!("NOTIFY_SOCKET: {cause}")))?;
                // Only a unit's main process gets back what it has stored.
                let store = number("FDSTORE").filter(|_| is_own("SYSTEMD_EXEC_PID") != Some(false));
                (UnixDatagram::unbound(), Some(address), store.unwrap_or(0) as usize)
            }
            (None, _) => return Ok(Self { files, ..Self::default() }),
        };
        let socket: UnixDatagram = socket.cannot("make a socket")?;
        socket.set_write_timeout(Some(SEND_TIMEOUT)).cannot("set a timeout")?;
        // The supervisor passes our news on, so its watchdog is ours.
        let main = if is_supervised { parent_id() } else { std::process::id() };
        let is_watched = number("WATCHDOG_PID").is_none_or(|pid| pid == u64::from(main));
        let watchdog = number("WATCHDOG_USEC")
            .filter(|&timeout| timeout > 0 && is_watched)
            .map(|timeout| Watchdog { interval: Duration::from_micros(timeout) / 3, due: Time(0) });
        let kept =
            Mutex::new(files.keys().filter(|name| name.starts_with(KEPT)).cloned().collect());
        let notify = Some(Arc::new(NotifySocket { socket, address, kept }));
        Ok(Self { files, notify, watchdog, store_size, choice, ..Self::default() })
    }

    /// Whether it is our own supervisor.
    pub fn is_own_supervisor(&self) -> bool {
        self.notify.as_ref().is_some_and(|notify| notify.address.is_none())
    }

    /// The listening socket that it has bound for us.
    pub fn take_socket(&mut self) -> Result<Option<OwnedFd>, Error> {
        let is_socket = |name: &String| !name.starts_with(KEPT) && name != SUPERVISOR;
        let mut sockets = Vec::new();
        for (_, files) in self.files.iter_mut().filter(|(name, _)| is_socket(name)) {
            sockets.append(files);
        }
        match sockets.len() {
            0 | 1 => Ok(sockets.pop()),
            count => Err(Error::new(format!(
                "the service manager passed {count} sockets; give the socket unit one ListenStream="
            ))),
        }
    }

    /// Its descriptor store, if it has one.
    pub fn fd_store(&self) -> Option<FdStore> {
        let notify = Arc::clone(self.notify.as_ref().filter(|_| self.store_size > 0)?);
        Some(FdStore { notify, prefix: KEPT.into() })
    }

    pub fn store_size(&self) -> usize {
        self.store_size
    }

    /// Whether an earlier daemon has left anything.
    pub fn has_kept_files(&self) -> bool {
        self.files.keys().any(|name| name.starts_with(KEPT))
    }

    /// Whether a daemon that has been told to stop may be followed by one that takes over.
    pub fn may_restart(&self) -> bool {
        self.store_size > 0
            && !self.is_own_supervisor()
            && !self.is_dismissed.load(Ordering::Relaxed)
    }

    /// Empties the store, which systemd would otherwise keep until the next start.
    pub fn forget_all(&self) {
        let Some(notify) = self.notify.as_ref().filter(|_| !self.is_own_supervisor()) else {
            return;
        };
        let names = notify.kept().clone();
        names.iter().for_each(|name| notify.forget(name));
    }

    /// Keeps the start from timing out for as long as the result lives and this thread gets on.
    pub fn extend_start(&self) -> Option<Progress> {
        let notify = Arc::clone(self.notify.as_ref().filter(|_| self.times_start)?);
        let news = format!("{EXTENSION}{}\nSTATUS=loading", STALL_TIMEOUT.as_micros());
        Progress::watch(move || _ = notify.send(&news, &[], SendFlags::DONTWAIT))
    }

    /// Warns if this is a user's unit, and systemd will stop it with the user's last session.
    pub fn check_linger(&self) {
        let is_user_unit = env::var_os("NOTIFY_SOCKET").is_some()
            && number("MANAGERPID").is_some_and(|pid| pid != 1);
        if let (true, Ok(user)) = (is_user_unit, env::var("USER"))
            && Path::new(LINGERERS).join(&user).try_exists().is_ok_and(|lingers| !lingers)
        {
            tracing::warn!(
                "all but the durable queues will be lost when {user:?} logs out; to keep them, run \
                 `loginctl enable-linger`"
            );
        }
    }

    pub fn ready(&self, status: &str) {
        self.tell(&format!("READY=1\nSTATUS={status}"));
    }

    pub fn reloading(&self) {
        self.tell(&format!("RELOADING=1\nMONOTONIC_USEC={}", now() / 1000));
    }

    pub fn allow_successor(&self, start_timeout: Duration) {
        self.tell(&format!("{START_TIMEOUT}{}", start_timeout.as_micros()));
    }

    pub fn stopping(&self) {
        self.tell("STOPPING=1");
    }

    /// Only the loop calls this, so a loop that is stuck is noticed.
    #[inline]
    pub fn feed_watchdog(&mut self, now: Time) {
        let Some(watchdog) = &mut self.watchdog else { return };
        if watchdog.due <= now {
            watchdog.due = now + watchdog.interval;
            self.tell(ALIVE);
        }
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.watchdog.as_ref().map(|watchdog| watchdog.due)
    }

    pub fn tell(&self, news: &str) {
        self.notify.iter().for_each(|notify| notify.tell(news));
    }
}

impl NotifySocket {
    fn kept(&self) -> MutexGuard<'_, BTreeSet<String>> {
        self.kept.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn forget(&self, name: &str) {
        self.kept().remove(name);
        self.tell(&format!("FDSTOREREMOVE=1\nFDNAME={name}"));
    }

    fn tell(&self, news: &str) {
        if news == ALIVE {
            let _ = self.send(news, &[], SendFlags::DONTWAIT);
        } else if let Err(cause) = self.send(news, &[], SendFlags::empty()) {
            tracing::warn!("cannot notify the service manager: {cause}");
        }
    }

    fn send(&self, news: &str, files: &[BorrowedFd<'_>], flags: SendFlags) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !files.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(files));
        }
        let (news, flags) = ([IoSlice::new(news.as_bytes())], flags | SendFlags::NOSIGNAL);
        rustix::io::retry_on_intr(|| match &self.address {
            Some(address) => net::sendmsg_addr(&self.socket, address, &news, &mut control, flags),
            None => net::sendmsg(&self.socket, &news, &mut control, flags),
        })?;
        Ok(())
    }
}

/// The part of the manager's descriptor store whose names have one prefix.
#[derive(Clone)]
pub(super) struct FdStore {
    notify: Arc<NotifySocket>,
    prefix: String,
}

impl FdStore {
    /// The part for one of several things, such as a namespace.
    pub fn part(&self, number: usize) -> Self {
        Self { notify: Arc::clone(&self.notify), prefix: format!("{}{number}.", self.prefix) }
    }

    /// The numbers of the parts that have something among `files`.
    pub fn parts_in(&self, files: &Files) -> BTreeSet<usize> {
        let number =
            |name: &String| name.strip_prefix(&self.prefix)?.split_once('.')?.0.parse().ok();
        files.keys().filter_map(number).collect()
    }

    /// Takes what is this part's out of `files`, by the names that it was kept under.
    pub fn take_from(&self, files: &mut Files) -> Files {
        let (own, others) =
            std::mem::take(files).into_iter().partition(|(name, _)| name.starts_with(&self.prefix));
        *files = others;
        let own: Files = own;
        own.into_iter().map(|(name, files)| (name[self.prefix.len()..].into(), files)).collect()
    }

    /// What was kept under `name`.
    pub fn find<'f>(&self, name: &str, files: &'f Files) -> Option<&'f OwnedFd> {
        files.get(&format!("{}{name}", self.prefix))?.first()
    }

    /// At most two at a time. They are kept even when their peer hangs up.
    pub fn keep(&self, name: &str, files: &[BorrowedFd<'_>]) -> io::Result<()> {
        let name = format!("{}{name}", self.prefix);
        self.notify.send(
            &format!("FDSTORE=1\nFDNAME={name}\nFDPOLL=0"),
            files,
            SendFlags::empty(),
        )?;
        self.notify.kept().insert(name);
        Ok(())
    }

    pub fn forget(&self, name: &str) {
        self.notify.forget(&format!("{}{name}", self.prefix));
    }
}
