//! What an event loop watches: one descriptor, for the socket and for the tasks' timeouts.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use brokerd_protocol::error;
use rustix::event::epoll;
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};

use super::{Connection, Session};
use crate::Result;

/// Readable while the socket is, or the timer has run out. Only a client with a loop has one.
pub(super) struct Poller {
    epoll: OwnedFd,
    timer: OwnedFd,
}

impl Poller {
    fn new(socket: BorrowedFd<'_>) -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        for source in [socket, timer.as_fd()] {
            epoll::add(&epoll, source, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
        }
        Ok(Self { epoll, timer })
    }

    /// This also clears a timer that has run out.
    fn set_timer(&self, due: Option<Instant>) {
        // Zero turns it off.
        let least = Duration::from_nanos(1);
        let left = due.map(|due| due.saturating_duration_since(Instant::now()).max(least));
        let it_value = left.and_then(|left| left.try_into().ok()).unwrap_or_default();
        let setting = Itimerspec { it_interval: Default::default(), it_value };
        let _ = timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &setting);
    }
}

impl AsRawFd for Poller {
    fn as_raw_fd(&self) -> RawFd {
        self.epoll.as_raw_fd()
    }
}

impl Session<'_> {
    /// Has the daemon's next frame make the socket readable, if any task waits.
    pub(super) fn listen_for_tasks(&mut self) {
        while let Some(region) = &self.transport.region
            && !self.state.tasks.is_empty()
            && !self.state.buffers.reader.await_bytes(region.events())
        {
            self.pump();
        }
    }
}

impl Connection {
    /// Arranges for a task to be woken by what it has just looked for, and returns its key.
    pub(super) fn enlist(&self, session: &mut Session<'_>, waker: &Waker) -> u64 {
        let key = session.state.tasks.insert(waker.clone(), session.state.watch);
        self.set_timer(session);
        session.listen_for_tasks();
        key
    }

    /// Moves the timer only forward, so that a stream of timed requests makes no system calls.
    fn set_timer(&self, session: &mut Session<'_>) {
        let due = session.state.tasks.next_due();
        if let Some(poller) = self.poller.get()
            && due.is_some_and(|due| session.state.timer.is_none_or(|set| due < set))
        {
            poller.set_timer(due);
            session.state.timer = due;
        }
    }

    fn poller(&self) -> Result<&Arc<Poller>> {
        if let Some(poller) = self.poller.get() {
            return Ok(poller);
        }
        self.with(|session| {
            let new = Poller::new(self.socket()).map_err(|cause| {
                error!(Limit, "cannot make an event loop's descriptors: {cause}; raise `ulimit -n`")
            })?;
            let poller = self.poller.get_or_init(|| Arc::new(new));
            session.state.has_event_loop = true;
            self.set_timer(session);
            Ok(poller)
        })
    }

    /// What a loop is to watch. If that cannot be made, the connection ends, as its socket shows.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        match self.poller() {
            Ok(poller) => poller.epoll.as_fd(),
            Err(error) => {
                self.close_with(error);
                self.socket()
            }
        }
    }

    /// Attends to what has made the descriptor readable, and wakes the tasks that it concerns.
    pub fn dispatch(&self) {
        let _ = self.with(|session| {
            if session.state.has_leader {
                session.state.is_readable = true;
            } else {
                session.pump_socket();
            }
            if let (Some(poller), Some(set)) = (self.poller.get(), session.state.timer)
                && let now = Instant::now()
                && set <= now
            {
                session.wake_due(now);
                session.state.timer = session.state.tasks.next_due();
                poller.set_timer(session.state.timer);
            }
            Ok(())
        });
    }

    /// Without tokio, the program's own loop calls [`dispatch`](Self::dispatch).
    #[cfg(not(feature = "tokio"))]
    pub(super) fn drive(&self) {}

    /// Has a task of the current tokio runtime, if there is one, call [`dispatch`](Self::dispatch).
    #[cfg(feature = "tokio")]
    pub(super) fn drive(&self) {
        use tokio::io::Interest;
        use tokio::io::unix::AsyncFd;

        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        let mut drivers = self.drivers.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
        drivers.retain(|driver| !driver.task.is_finished());
        if drivers.iter().any(|driver| driver.runtime == runtime.id()) {
            return;
        }
        let watched = self.poller().and_then(|poller| {
            // SAFETY: the poller owns its descriptor, and never replaces it.
            #[allow(unsafe_code)]
            unsafe { AsyncFd::register_with_interest(Arc::clone(poller), Interest::READABLE) }
                .map_err(|cause| error!(Limit, "tokio cannot watch the connection: {cause}"))
        });
        let (watched, this) = match watched {
            Ok(watched) => (watched, self.this.clone()),
            Err(error) => {
                drop(drivers);
                return self.close_with(error);
            }
        };
        let task = runtime.spawn(async move {
            while let Ok(mut ready) = watched.readable().await {
                ready.clear_ready();
                let Some(connection) = this.upgrade() else { return };
                connection.dispatch();
            }
        });
        drivers.push(Driver { runtime: runtime.id(), task: task.abort_handle() });
    }
}

/// The task that dispatches for a connection in one runtime, and ends with it.
#[cfg(feature = "tokio")]
pub(super) struct Driver {
    runtime: tokio::runtime::Id,
    task: tokio::task::AbortHandle,
}

#[cfg(feature = "tokio")]
impl Drop for Driver {
    fn drop(&mut self) {
        self.task.abort();
    }
}
