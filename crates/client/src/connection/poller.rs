//! What an event loop watches: one descriptor, for the socket and for the tasks' timeouts.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rustix::event::epoll;
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};

/// Readable while the socket is, or the timer has run out. Only a client with a loop has one.
pub(super) struct Poller {
    epoll: OwnedFd,
    timer: OwnedFd,
    /// When the timer runs out. It changes only under the connection's lock.
    due: Mutex<Option<Instant>>,
}

impl Poller {
    pub fn new(socket: BorrowedFd<'_>) -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        for source in [socket, timer.as_fd()] {
            epoll::add(&epoll, source, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
        }
        Ok(Self { epoll, timer, due: Mutex::default() })
    }

    fn due(&self) -> MutexGuard<'_, Option<Instant>> {
        self.due.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// It only ever makes the timer earlier, so a stream of timed requests makes no system calls.
    pub fn wake_by(&self, due: Option<Instant>) {
        if due.is_some_and(|due| self.due().is_none_or(|set| due < set)) {
            self.set_timer(due);
        }
    }

    /// The time now, if the timer has run out.
    pub fn expiry(&self) -> Option<Instant> {
        let (due, now) = ((*self.due())?, Instant::now());
        (due <= now).then_some(now)
    }

    /// This also clears a timer that has run out.
    pub fn set_timer(&self, due: Option<Instant>) {
        *self.due() = due;
        // Zero turns it off.
        let least = Duration::from_nanos(1);
        let left = due.map(|due| due.saturating_duration_since(Instant::now()).max(least));
        let it_value = left.and_then(|left| left.try_into().ok()).unwrap_or_default();
        let setting = Itimerspec { it_interval: Default::default(), it_value };
        let _ = timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &setting);
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

impl AsRawFd for Poller {
    fn as_raw_fd(&self) -> RawFd {
        self.epoll.as_raw_fd()
    }
}
