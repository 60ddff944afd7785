//! One connection to the daemon, shared by any number of threads and tasks.
//!
//! Every operation is written once, as a future. [`waiting`] has the ways to drive one.

pub(crate) mod calls;
mod chutes;
mod followers;
mod handshake;
mod mailbox;
mod promises;
mod session;
mod transport;
mod trust;
mod waiting;

use std::future::poll_fn;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::Poll;
use std::time::{Duration, Instant};

use brokerd_protocol::shared::region::Region;
use brokerd_protocol::wire::read_map;
use brokerd_protocol::{Block, Error, Event, PIN_NAME, Request, error};
use serde::de::DeserializeOwned;

pub(crate) use self::chutes::Wait;
use self::followers::Interest;
pub(crate) use self::handshake::{Destination, Welcome};
pub(crate) use self::mailbox::{Contents, Extras, Mode, Opened, Parcel, Reply};
use self::session::State;
pub(crate) use self::session::{Ahead, Session};
use self::transport::Transport;
use crate::arena::Arena;
use crate::ranges::Ranges;
use crate::{Result, fork};

pub(crate) struct Connection {
    pub destination: Destination,
    pub welcome: Welcome,
    /// Before `transport`, so that the daemon finds the mapping gone when it sees the hang-up.
    arena: Arena,
    ranges: Ranges,
    wakers: waiting::Wakers,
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
        Ok(Arc::new(Self {
            destination,
            welcome: admission.welcome,
            arena: Arena::map(admission.arena).map_err(unmappable)?,
            ranges: Ranges::new(admission.welcome.budget),
            wakers: waiting::Wakers::default(),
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
    pub fn has_rings(&self) -> bool {
        self.transport.region.is_some()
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
        if state.has_news {
            self.announce(state);
        }
        result
    }

    fn announce(&self, mut state: MutexGuard<'_, State>) {
        state.has_news = false;
        self.news.fetch_add(1, Ordering::Release);
        let (has_followers, has_wakers) =
            (state.followers.of_any_news > 0, std::mem::take(&mut state.has_wakers));
        let due = std::mem::take(&mut state.followers.due);
        drop(state);
        due.iter().for_each(|follower| follower.notify_one());
        if has_followers {
            self.followers.notify_all();
        }
        if has_wakers {
            self.wakers.wake_all();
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
        poll_fn(move |context| {
            let found = self.with(|session| {
                let found = look(session).or_else(|| {
                    session.pump();
                    look(session)
                });
                if found.is_none() {
                    session.ensure_open()?;
                    self.wakers.enlist(session, context);
                }
                Ok(found)
            });
            found.transpose().map_or_else(
                || {
                    interest.note();
                    self.drive(context);
                    Poll::Pending
                },
                Poll::Ready,
            )
        })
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
        self.block_on(self.request(request))
    }

    pub fn close(&self) {
        let _ = self.with(|session| {
            session.close(error!(Disconnected, "this client has been closed; connect again"));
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

    #[inline]
    pub fn remaining(self) -> Option<Duration> {
        self.0.map(|end| end.saturating_duration_since(Instant::now()))
    }
}
