//! The connection itself: the lock around its session, and futures that wait for news under it.

use std::future::poll_fn;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::task::{Context, Poll};
use std::thread;
use std::time::{Duration, SystemTime};

use brokerd_protocol::shared::direct::Stub;
use brokerd_protocol::shared::region::Region;
use brokerd_protocol::{Error, Request, error};

use super::destination::Destination;
use super::handshake::{self, Welcome};
use super::interest::{Interest, is_blocking, note_due};
use super::link::Link;
use super::poller::Poller;
use super::session::Session;
use super::transport::Transport;
use crate::arena::Arena;
use crate::ranges::Ranges;
use crate::{Result, fork_generation};

/// How often a stalled daemon is tried again.
const STALL_INTERVAL: Duration = Duration::from_millis(5);

/// The program's own way to block on a future. See [`Blocker`](crate::Blocker).
type BlockOn = dyn Fn(Arc<Connection>, Pin<&mut dyn Future<Output = ()>>) -> Result<()>
    + Send
    + Sync
    + std::panic::RefUnwindSafe
    + std::panic::UnwindSafe;

pub(crate) struct Connection {
    pub destination: Destination,
    pub welcome: Welcome,
    pub blocker: OnceLock<Box<BlockOn>>,
    /// Dropped before `link`, so that the daemon finds the mapping gone when it sees the hang-up.
    arena: Arena,
    ranges: Ranges,
    pub(super) this: Weak<Self>,
    poller: OnceLock<Arc<Poller>>,
    #[cfg(feature = "tokio")]
    drivers: super::tokio_drivers::Drivers,
    pub(super) link: Arc<Link>,
    session: Mutex<Session>,
    /// Counts the times that blocked threads had reason to look again.
    news: AtomicU64,
    /// Whether a thread runs [`outlast_stall`]. It changes under the lock.
    has_stall_thread: AtomicBool,
    fork_generation: u64,
}

impl Connection {
    pub fn open(destination: Destination, name: &str, ring_version: u32) -> Result<Arc<Self>> {
        let admission = handshake::greet(&destination, name, ring_version)?;
        let unmappable = handshake::unmappable(&admission.arena);
        let region = admission.rings.as_ref().map(Region::map).transpose().map_err(unmappable)?;
        let arena = Arena::map(admission.arena).map_err(unmappable)?;
        let link = Arc::new(Link {
            socket: admission.socket,
            region,
            budget: admission.welcome.budget.into(),
        });
        let transport = Transport::new(Arc::clone(&link), admission.welcome.clock_offset);
        Ok(Arc::new_cyclic(|this| Self {
            destination,
            welcome: admission.welcome,
            blocker: OnceLock::new(),
            arena,
            ranges: Ranges::new(admission.welcome.budget),
            this: this.clone(),
            poller: OnceLock::new(),
            #[cfg(feature = "tokio")]
            drivers: Default::default(),
            link,
            session: Mutex::new(Session::new(transport)),
            news: AtomicU64::new(0),
            has_stall_thread: AtomicBool::new(false),
            fork_generation: fork_generation::current(),
        }))
    }

    /// Copies this connection's holds to a new description of the arena, which keeps them.
    ///
    /// It takes no lock, so a fork never waits for another thread.
    pub fn pin(&self) -> Result<OwnedFd> {
        handshake::pin(&self.destination, &self.welcome)
    }

    #[inline]
    pub fn arena(&self) -> &Arena {
        &self.arena
    }

    #[inline]
    pub fn ranges(&self) -> &Ranges {
        &self.ranges
    }

    pub fn socket(&self) -> BorrowedFd<'_> {
        self.link.socket.as_fd()
    }

    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.fork_generation != fork_generation::current()
    }

    #[inline]
    pub(super) fn news(&self) -> u64 {
        self.news.load(Ordering::Acquire)
    }

    #[inline]
    pub(super) fn lock(&self) -> MutexGuard<'_, Session> {
        self.session.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs `action` under the lock. It must drop nothing that talks to the daemon.
    #[inline(always)]
    pub fn with<T>(&self, action: impl FnOnce(&mut Session) -> Result<T>) -> Result<T> {
        if self.is_inherited() { Err(inherited()) } else { self.locked(action) }
    }

    /// The same, for an action that may as well find nothing in a forked child.
    #[inline(always)]
    pub fn if_own<T>(&self, action: impl FnOnce(&mut Session) -> Option<T>) -> Option<T> {
        if self.is_inherited() { None } else { self.locked(action) }
    }

    /// The same, for an action that cannot fail. In a forked child it does nothing.
    pub fn change(&self, action: impl FnOnce(&mut Session)) {
        if !self.is_inherited() {
            self.locked(action);
        }
    }

    #[inline(always)]
    fn locked<T>(&self, action: impl FnOnce(&mut Session) -> T) -> T {
        let mut session = self.lock();
        session.check_liveness();
        let result = action(&mut session);
        if session.needs_announcing() {
            self.announce(session);
        }
        result
    }

    /// Lets go of the lock, and wakes those who have reason to look again.
    pub(super) fn announce(&self, mut session: MutexGuard<'_, Session>) {
        let wake_ups = session.take_wake_ups();
        if wake_ups.has_news {
            self.news.fetch_add(1, Ordering::Release);
        }
        let needs_thread =
            session.is_stalled() && !self.has_stall_thread.swap(true, Ordering::Relaxed);
        drop(session);
        wake_ups.wake();
        if needs_thread {
            self.start_stall_thread();
        }
    }

    #[cold]
    fn start_stall_thread(&self) {
        let start = |connection: Arc<Self>| {
            thread::Builder::new().name("brokerd-stall".into()).spawn(|| outlast_stall(connection))
        };
        if self.this.upgrade().is_none_or(|connection| start(connection).is_err()) {
            // Each send tries to flush too, and the next one starts the thread if it can.
            self.has_stall_thread.store(false, Ordering::Relaxed);
        }
    }

    /// Waits until `look` finds something.
    #[inline]
    pub fn until<T>(
        &self,
        look: impl FnMut(&mut Session) -> Option<T>,
    ) -> impl Future<Output = Result<T>> {
        self.until_news(Interest::AnyNews, look)
    }

    #[inline]
    pub(super) fn until_news<T>(
        &self,
        interest: Interest,
        mut look: impl FnMut(&mut Session) -> Option<T>,
    ) -> impl Future<Output = Result<T>> {
        let mut registration = Registration { connection: self, key: None };
        poll_fn(move |context| {
            let mut found = None;
            let polled = registration.poll(context, interest, &mut |session| {
                found = look(session);
                found.is_some()
            });
            polled.map(|outcome| outcome.map(|()| found.expect("the look has found it")))
        })
    }

    /// Ends a claim, a view or a loan at a direct ring. False if a frame must do that.
    #[inline]
    pub fn settle(&self, stub: Stub) -> bool {
        !self.is_inherited() && self.arena.direct_ring(stub.key()).settle(stub)
    }

    pub fn budget(&self) -> u64 {
        self.link.budget.load(Ordering::Relaxed)
    }

    /// What turns a time on the daemon's clock into one of the calendar.
    pub fn wall_clock(&self) -> impl Fn(u64) -> SystemTime + use<> {
        let daemon_now =
            brokerd_protocol::shared::now().wrapping_add_signed(self.welcome.clock_offset);
        let origin = SystemTime::now() - Duration::from_nanos(daemon_now);
        move |time| origin + Duration::from_nanos(time)
    }

    /// Has a loan from a direct ring end by a frame, however it ends.
    pub fn surrender(&self, stub: Stub) {
        if !self.is_inherited() {
            self.arena.direct_ring(stub.key()).surrender(stub);
        }
    }

    /// Sends a request that is not answered.
    #[inline]
    pub fn tell(&self, request: &Request<'_>) -> Result<()> {
        self.with(|session| session.tell(request))
    }

    /// See [`Session::tell_timeless`].
    #[inline]
    pub fn tell_timeless(&self, request: &Request<'_>) -> Result<()> {
        self.with(|session| session.tell_timeless(request))
    }

    pub fn close(&self) {
        self.close_with(error!(Disconnected, "this client has been closed; connect again"));
    }

    fn close_with(&self, error: Error) {
        self.change(|session| session.close(error));
    }

    pub fn is_open(&self) -> bool {
        self.with(|session| session.ensure_open()).is_ok()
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
            session.has_event_loop = true;
            poller.wake_by(session.waiters.tasks.next_due());
            Ok(poller)
        })
    }

    /// What a loop is to watch. If that cannot be made, the connection ends, as its socket shows.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        match self.poller() {
            Ok(poller) => poller.as_fd(),
            Err(error) => {
                self.close_with(error);
                self.socket()
            }
        }
    }

    /// Attends to what has made the descriptor readable, and wakes the tasks that it concerns.
    pub fn dispatch(&self) {
        self.change(|session| {
            if !session.waiters.threads.leave_socket_to_leader() {
                session.pump_socket();
            }
            if let Some(poller) = self.poller.get()
                && let Some(now) = poller.expiry()
            {
                session.waiters.notify_due(now);
                poller.set_timer(session.waiters.tasks.next_due());
            }
        });
    }

    /// Has the current tokio runtime call [`dispatch`](Self::dispatch). Any other loop does so
    /// itself.
    fn drive(&self) {
        #[cfg(feature = "tokio")]
        {
            let this = self.this.clone();
            let dispatch = move || this.upgrade().inspect(|this| this.dispatch()).is_some();
            if let Err(error) = self.drivers.ensure(|| self.poller().cloned(), dispatch) {
                self.close_with(error);
            }
        }
    }
}

#[cold]
fn inherited() -> Error {
    error!(Disconnected, "this client belongs to the parent process; connect anew after a fork")
}

/// Finishes what a stalled daemon has left open, once it goes on.
///
/// Frames that found no room must still be sent, and what comes for a request that was given up
/// must be given back, even if the program never uses the client again. So a thread does both, and
/// ends.
fn outlast_stall(mut connection: Arc<Connection>) {
    loop {
        let is_blocked = connection.locked(|session| {
            session.retry_stalled();
            connection.has_stall_thread.store(session.is_stalled(), Ordering::Relaxed);
            session.is_stalled().then(|| !session.is_flushed())
        });
        let Some(is_blocked) = is_blocked else { return };
        // Unsent frames keep the connection open. All else the daemon takes back at the hang-up.
        let (weak, _kept) = (Arc::downgrade(&connection), is_blocked.then_some(connection));
        thread::sleep(STALL_INTERVAL);
        let Some(alive) = weak.upgrade() else { return };
        connection = alive;
    }
}

/// A future's entry among the tasks that wait, which it gives up when it is dropped.
struct Registration<'c> {
    connection: &'c Connection,
    key: Option<u64>,
}

impl Registration<'_> {
    /// Ready once `look` is true. It is not generic, so that all operations share one copy.
    fn poll(
        &mut self,
        context: &Context<'_>,
        interest: Interest,
        look: &mut dyn FnMut(&mut Session) -> bool,
    ) -> Poll<Result<()>> {
        let (connection, mut old_waker) = (self.connection, None);
        let is_found = connection.with(|session| {
            old_waker = self.key.take().and_then(|key| session.waiters.tasks.remove(key));
            if look(session) {
                return Ok(true);
            }
            session.pump();
            session.waiters.begin_look();
            if look(session) {
                return Ok(true);
            }
            session.ensure_open()?;
            note_due(session.waiters.due());
            if !is_blocking(context) {
                self.key = Some(session.waiters.add_task(context.waker().clone()));
                if let Some(poller) = connection.poller.get() {
                    poller.wake_by(session.waiters.tasks.next_due());
                }
                session.listen_for_tasks();
            }
            Ok(false)
        });
        drop(old_waker);
        if is_found? {
            return Poll::Ready(Ok(()));
        }
        interest.note();
        if self.key.is_some() {
            connection.drive();
        }
        Poll::Pending
    }
}

impl Drop for Registration<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(key) = self.key {
            drop(self.connection.if_own(|session| session.waiters.tasks.remove(key)));
        }
    }
}
