//! One connection to the daemon, shared by any number of threads and tasks.
//!
//! Every operation is written once, as a future. A thread drives one by [`waiting`], and a task
//! through its [`event_loop`].

pub(crate) mod calls;
mod direct_rings;
mod event_loop;
mod followers;
mod handshake;
mod mailbox;
mod promises;
mod session;
mod stall;
mod tasks;
mod timeouts;
mod transport;
mod trust;
mod waiting;

use std::future::poll_fn;
use std::mem;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use brokerd_protocol::shared::region::Region;
use brokerd_protocol::wire::read_map;
use brokerd_protocol::{Block, Error, ErrorKind, Event, PIN_NAME, Request, error};
use serde::de::DeserializeOwned;

pub(crate) use self::direct_rings::Wait;
use self::followers::{Interest, note_due};
pub(crate) use self::handshake::{Destination, Welcome};
pub(crate) use self::mailbox::{Contents, Extras, Mode, Opened, Parcel, Reply};
use self::session::State;
pub(crate) use self::session::{Ahead, Session};
use self::tasks::{NOTICES, Watch};
pub(crate) use self::timeouts::{due_after, unanswered};
use self::transport::Transport;
use crate::arena::Arena;
use crate::ranges::Ranges;
use crate::{Blocker, Result, fork};

pub(crate) struct Connection {
    pub destination: Destination,
    pub welcome: Welcome,
    /// Before `transport`, so that the daemon finds the mapping gone when it sees the hang-up.
    arena: Arena,
    ranges: Ranges,
    this: Weak<Self>,
    pub blocker: OnceLock<Blocker>,
    poller: OnceLock<Arc<event_loop::Poller>>,
    #[cfg(feature = "tokio")]
    drivers: Mutex<Vec<event_loop::Driver>>,
    transport: Transport,
    state: Mutex<State>,
    /// Counts the times that waiters had reason to look again.
    news: AtomicU64,
    followers: Condvar,
    fork_generation: u64,
}

impl Connection {
    pub fn open(destination: Destination, name: &str, ring_version: u32) -> Result<Arc<Self>> {
        let admission = handshake::greet(&destination, name, ring_version)?;
        let unmappable = handshake::unmappable(&admission.arena);
        let region = admission.rings.as_ref().map(Region::map).transpose().map_err(unmappable)?;
        let clock_offset = admission.welcome.clock_offset;
        let arena = Arena::map(admission.arena).map_err(unmappable)?;
        Ok(Arc::new_cyclic(|this| Self {
            destination,
            welcome: admission.welcome,
            arena,
            ranges: Ranges::new(admission.welcome.budget),
            this: this.clone(),
            blocker: OnceLock::new(),
            poller: OnceLock::new(),
            #[cfg(feature = "tokio")]
            drivers: Mutex::default(),
            transport: Transport { socket: admission.socket, region, clock_offset },
            state: Mutex::default(),
            news: AtomicU64::new(0),
            followers: Condvar::new(),
            fork_generation: fork::generation(),
        }))
    }

    /// Copies this connection's holds to a new description of the arena, which keeps them.
    ///
    /// It takes no lock, so a fork never waits for another thread.
    pub fn pin(&self) -> Result<OwnedFd> {
        let request = Request::Pin { client: self.welcome.client };
        for _ in 0..handshake::ATTEMPTS {
            let pin = handshake::greet(&self.destination, PIN_NAME, 0)?;
            if pin.welcome.identity != self.welcome.identity {
                break;
            }
            match handshake::exchange(&pin.socket, &request) {
                Ok((frame, _)) => match Event::decode(&frame)?.1 {
                    Event::Done { .. } => return Ok(pin.arena),
                    other => return Err(handshake::refusal(&other)),
                },
                Err(cause) if handshake::is_hang_up(&cause) => {}
                Err(_) => break,
            }
        }
        Err(transport::hung_up())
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
        self.transport.socket.as_fd()
    }

    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.fork_generation != fork::generation()
    }

    #[inline]
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline(always)]
    fn session<'s>(&'s self, state: &'s mut State) -> Session<'s> {
        Session { transport: &self.transport, arena: &self.arena, state }
    }

    /// Runs `action` under the lock. It must drop nothing that talks to the daemon.
    #[inline(always)]
    pub fn with<T>(&self, action: impl FnOnce(&mut Session<'_>) -> Result<T>) -> Result<T> {
        if self.is_inherited() { Err(inherited()) } else { self.locked(action) }
    }

    /// The same, for an action that may as well find nothing in a forked child.
    #[inline(always)]
    pub fn if_own<T>(&self, action: impl FnOnce(&mut Session<'_>) -> Option<T>) -> Option<T> {
        if self.is_inherited() { None } else { self.locked(action) }
    }

    #[inline(always)]
    fn locked<T>(&self, action: impl FnOnce(&mut Session<'_>) -> T) -> T {
        let mut state = self.lock();
        let mut session = self.session(&mut state);
        session.check_liveness();
        let result = action(&mut session);
        if state.has_news | state.has_input | state.buffers.is_blocked | state.was_blocked {
            self.announce(state);
        }
        result
    }

    /// Lets go of the lock, and wakes those who have reason to look again.
    fn announce(&self, mut state: MutexGuard<'_, State>) {
        let is_blocked = state.buffers.is_blocked;
        let is_unblocked = mem::replace(&mut state.was_blocked, is_blocked) && !is_blocked;
        if mem::take(&mut state.has_news) || is_unblocked {
            state.tasks.wake(NOTICES);
            state.has_input = true;
        }
        let has_input = mem::take(&mut state.has_input);
        if has_input {
            self.news.fetch_add(1, Ordering::Release);
        }
        let has_followers = has_input && state.followers.of_any_news > 0;
        let needs_helper = state.is_stalled() && !mem::replace(&mut state.has_helper, true);
        let (due, woken) = (mem::take(&mut state.followers.due), mem::take(&mut state.tasks.woken));
        drop(state);
        due.iter().for_each(|follower| follower.notify_one());
        if has_followers {
            self.followers.notify_all();
        }
        woken.into_iter().for_each(Waker::wake);
        if needs_helper {
            self.start_helper();
        }
    }

    /// Waits until `look` finds something.
    #[inline]
    pub fn until<T>(
        &self,
        look: impl FnMut(&mut Session<'_>) -> Option<T>,
    ) -> impl Future<Output = Result<T>> {
        self.until_news(Interest::AnyNews, look)
    }

    #[inline]
    fn until_news<T>(
        &self,
        interest: Interest,
        mut look: impl FnMut(&mut Session<'_>) -> Option<T>,
    ) -> impl Future<Output = Result<T>> {
        let mut enlisted = Enlisted { connection: self, key: None };
        poll_fn(move |context| {
            let (enlisted, mut old_waker) = (&mut enlisted, None);
            let found = self.with(|session| {
                old_waker = enlisted.key.take().and_then(|key| session.state.tasks.remove(key));
                let found = look(session).or_else(|| {
                    session.pump();
                    session.state.watch = Watch::default();
                    look(session)
                });
                if found.is_none() {
                    session.ensure_open()?;
                    note_due(session.state.watch.due);
                    if !waiting::is_blocking(context) {
                        enlisted.key = Some(self.enlist(session, context.waker()));
                    }
                }
                Ok(found)
            });
            drop(old_waker);
            found.transpose().map_or_else(
                || {
                    interest.note();
                    if enlisted.key.is_some() {
                        self.drive();
                    }
                    Poll::Pending
                },
                Poll::Ready,
            )
        })
    }

    /// Waits until all frames so far have been sent, and a small one would be. It fails with
    /// `kind`.
    pub async fn await_room(&self, timeout: Option<Duration>, kind: ErrorKind) -> Result<()> {
        let due = due_after(timeout);
        self.until(|session| match session.make_room() {
            true => Some(Ok(())),
            false => session.has_passed(due).then(|| Err(unanswered(kind))),
        })
        .await?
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

    pub fn ask(&self, request: &Request<'_>) -> Result<Pending<'_>> {
        self.with(|session| session.ask(request)).map(|id| self.pending(id))
    }

    #[inline]
    pub fn pending(&self, id: u64) -> Pending<'_> {
        Pending { connection: self, id, open: true }
    }

    /// Sends a request and awaits its reply.
    pub async fn request(&self, request: &Request<'_>) -> Result<Reply> {
        self.ask(request)?.finish().await
    }

    /// Sends a request and blocks until its reply.
    pub fn call(&self, request: &Request<'_>) -> Result<Reply> {
        self.complete(self.request(request))
    }

    pub fn close(&self) {
        self.close_with(error!(Disconnected, "this client has been closed; connect again"));
    }

    fn close_with(&self, error: Error) {
        let _ = self.with(|session| {
            session.close(error);
            Ok(())
        });
    }

    pub fn is_open(&self) -> bool {
        self.with(|session| session.ensure_open()).is_ok()
    }
}

#[cold]
fn inherited() -> Error {
    error!(Disconnected, "this client belongs to the parent process; connect anew after a fork")
}

/// A future's place among the tasks that wait, which it gives up when it is dropped.
struct Enlisted<'c> {
    connection: &'c Connection,
    key: Option<u64>,
}

impl Drop for Enlisted<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(key) = self.key {
            drop(self.connection.if_own(|session| session.state.tasks.remove(key)));
        }
    }
}

/// A request under way. Dropping it cancels the request and gives back what it brought.
pub(crate) struct Pending<'c> {
    connection: &'c Connection,
    id: u64,
    open: bool,
}

impl Pending<'_> {
    pub fn id(&self) -> u64 {
        self.id
    }

    pub async fn reply(&self) -> Result<Reply> {
        self.connection.until_news(Interest::Reply(self.id), |session| session.reply(self.id)).await
    }

    /// The reply, for a request that brings no messages.
    pub async fn finish(self) -> Result<Reply> {
        let reply = self.reply().await?;
        self.leave_open();
        match reply {
            Reply::Failed { error, .. } => Err(error),
            reply => Ok(reply),
        }
    }

    /// Blocks until a reply that brings nothing.
    pub fn wait_until_done(self) -> Result<()> {
        self.connection.block_on(self.finish())?.done()
    }

    /// Ends the wait without cancelling anything.
    pub fn leave_open(mut self) {
        self.open = false;
    }
}

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        if self.open {
            let _ = self.connection.with(|session| {
                session.abandon(self.id);
                Ok(())
            });
        }
    }
}

impl Reply {
    pub fn value(self) -> Result<u64> {
        match self {
            Self::Done(value) => Ok(value),
            other => Err(other.into_error()),
        }
    }

    pub fn done(self) -> Result<()> {
        self.value().map(drop)
    }

    pub fn opened(self) -> Result<Opened> {
        match self {
            Self::Opened(opened) => Ok(opened),
            other => Err(other.into_error()),
        }
    }

    pub fn blocks(self) -> Result<Vec<Block>> {
        match self {
            Self::Blocks(blocks) if !blocks.is_empty() => Ok(blocks),
            other => Err(other.into_error()),
        }
    }

    pub fn report<T: DeserializeOwned>(self) -> Result<T> {
        match self {
            Self::Report(map) => read_map(&mut map.as_slice()),
            other => Err(other.into_error()),
        }
    }

    pub fn into_error(self) -> Error {
        match self {
            Self::Failed { error, .. } => error,
            other => error!(Protocol, "the daemon's answer makes no sense here: {other:?}"),
        }
    }
}

/// One timeout, shared by the steps of an operation.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Deadline(Option<Instant>);

impl Deadline {
    #[inline]
    pub fn after(timeout: Option<Duration>) -> Self {
        Self(timeout.and_then(|timeout| Instant::now().checked_add(timeout)))
    }

    pub fn has_passed(self) -> bool {
        self.remaining() == Some(Duration::ZERO)
    }

    #[inline]
    pub fn remaining(self) -> Option<Duration> {
        self.0.map(|end| end.saturating_duration_since(Instant::now()))
    }
}
