//! Driving futures: by blocking a thread, or from an event loop.
//!
//! Of the blocked threads, one leads: it watches the ring and sleeps on the socket, outside the
//! lock. The others [follow](super::followers). Whoever brings news wakes those that it concerns,
//! and every task.

use std::collections::BTreeMap;
use std::pin::{Pin, pin};
use std::ptr;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Condvar, LazyLock, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use brokerd_protocol::shared::patience::Temper;
use rustix::event::PollFlags;

use super::followers::Interest;
use super::session::{Session, State};
use super::{Connection, Deadline};

/// Marks a poll as coming from a thread that will do its own waiting.
static BLOCKING: LazyLock<Waker> = LazyLock::new(|| Arc::new(Tasks::default()).into());

#[inline]
pub(super) fn is_blocking(context: &Context<'_>) -> bool {
    context.waker().data() == BLOCKING.data()
}

/// The tasks that wait, by what tells their wakers apart. Waking this wakes them all.
#[derive(Default)]
struct Tasks(Mutex<BTreeMap<[usize; 2], Waker>>);

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Wake for Tasks {
    fn wake(self: Arc<Self>) {
        let tasks = std::mem::take(&mut *lock(&self.0));
        tasks.into_values().for_each(Waker::wake);
    }
}

#[derive(Default)]
pub(super) struct Wakers {
    tasks: Arc<Tasks>,
    /// The socket's registration with each runtime that has waited on it.
    #[cfg(feature = "tokio")]
    reactors: Mutex<Vec<(tokio::runtime::Id, tokio::io::unix::AsyncFd<std::os::fd::RawFd>)>>,
}

impl Wakers {
    /// Arranges for a task to be woken by the next news.
    #[inline]
    pub fn enlist(&self, session: &mut Session<'_>, context: &Context<'_>) {
        if is_blocking(context) {
            return;
        }
        let waker = context.waker().clone();
        let task = [waker.data().addr(), ptr::from_ref(waker.vtable()).addr()];
        lock(&self.tasks.0).insert(task, waker);
        session.state.has_wakers = true;
        if let Some(region) = &session.transport.region {
            session.state.has_news |= !session.state.buffers.reader.await_bytes(region.events());
        }
    }

    pub fn wake_all(&self) {
        self.tasks.wake_by_ref();
    }
}

fn is_unanswered(state: &State, id: u64) -> bool {
    matches!(state.mailbox.replies.get(&id), Some(None)) && state.closed.is_none()
}

impl Connection {
    #[inline]
    pub fn block_on<F: Future>(&self, future: F) -> F::Output {
        let mut future = pin!(future);
        loop {
            if let Some(output) = self.block_on_timeout(future.as_mut(), None) {
                return output;
            }
        }
    }

    /// Gives up when the time is up, or a signal interrupts the sleep.
    #[inline]
    pub fn block_on_timeout<F>(
        &self,
        mut future: Pin<&mut F>,
        timeout: Option<Duration>,
    ) -> Option<F::Output>
    where
        F: Future + ?Sized,
    {
        let deadline = Deadline::after(timeout);
        let mut context = Context::from_waker(&BLOCKING);
        loop {
            let seen = self.news.load(Ordering::Acquire);
            let (polled, interest) = Interest::of(|| future.as_mut().poll(&mut context));
            if let Poll::Ready(output) = polled {
                return Some(output);
            }
            let remaining = deadline.remaining();
            if remaining == Some(Duration::ZERO) || !self.wait_for_news(seen, interest, remaining) {
                return None;
            }
        }
    }

    #[inline]
    pub fn block_on_with<F: Future, E>(
        &self,
        future: F,
        mut pause: impl FnMut(&(dyn Fn(Duration) + Sync)) -> Result<(), E>,
    ) -> Result<F::Output, E> {
        let mut future = pin!(future);
        let mut context = Context::from_waker(&BLOCKING);
        loop {
            let seen = self.news.load(Ordering::Acquire);
            let (polled, interest) = Interest::of(|| future.as_mut().poll(&mut context));
            if let Poll::Ready(output) = polled {
                return Ok(output);
            }
            pause(&|timeout| {
                self.wait_for_news(seen, interest, Some(timeout));
            })?;
        }
    }

    /// False if the sleep ended for want of time or by a signal.
    fn wait_for_news(&self, seen: u64, interest: Interest, mut timeout: Option<Duration>) -> bool {
        match interest {
            Interest::Chute(wait) => return self.sleep_at_chute(wait, timeout),
            Interest::ChuteAndMore(queue) => {
                self.leave_chute(queue);
                return true;
            }
            Interest::Reply(_) | Interest::AnyNews => {}
        }
        let mut state = self.lock();
        if self.news.load(Ordering::Acquire) != seen {
            return true;
        }
        // A future that hands out wakers of its own may wait for more than this poll has shown.
        let reply = match interest {
            Interest::Reply(id) if !state.has_wakers => Some(id),
            _ => None,
        };
        let deadline = Deadline::after(timeout.filter(|_| reply.is_some()));
        loop {
            let (leads, mut is_in_time) = (!state.has_leader, true);
            if reply.is_some_and(|id| !is_unanswered(&state, id)) {
                // It came while the lock was let go between two rounds.
            } else if leads {
                (state, is_in_time) = self.lead(state, timeout);
            } else {
                state = self.follow(state, reply, timeout);
            }
            let mut goes_on = is_in_time && reply.is_some_and(|id| is_unanswered(&state, id));
            if goes_on {
                timeout = deadline.remaining();
                is_in_time = timeout != Some(Duration::ZERO);
                goes_on = is_in_time;
            }
            let successor =
                if goes_on || state.has_leader { None } else { state.followers.pick_leader() };
            if leads {
                // Even without news: someone else may have to lead now.
                self.announce(state);
            } else {
                drop(state);
            }
            if !goes_on {
                successor.inspect(|successor| successor.notify_one());
                return is_in_time;
            }
            state = self.lock();
        }
    }

    fn follow<'c>(
        &self,
        mut state: MutexGuard<'c, State>,
        reply: Option<u64>,
        timeout: Option<Duration>,
    ) -> MutexGuard<'c, State> {
        let sleep = |state, on: &Condvar| {
            let waited = on.wait_timeout(state, timeout.unwrap_or(Duration::MAX));
            waited.unwrap_or_else(PoisonError::into_inner).0
        };
        if let Some(id) = reply {
            let own = Arc::new(Condvar::new());
            state.followers.of_replies.insert(id, Arc::clone(&own));
            state = sleep(state, &own);
            state.followers.of_replies.remove(&id);
        } else {
            state.followers.of_any_news += 1;
            state = sleep(state, &self.followers);
            state.followers.of_any_news -= 1;
        }
        state
    }

    /// Sleeps until the daemon has sent something, sorts that, and says whether it has.
    fn lead<'c>(
        &'c self,
        mut state: MutexGuard<'c, State>,
        timeout: Option<Duration>,
    ) -> (MutexGuard<'c, State>, bool) {
        state.has_leader = true;
        let (reader, mut patience) = (state.buffers.reader, state.patience);
        drop(state);

        let in_ring = self.transport.region.as_ref().is_some_and(|region| {
            region.note_processor();
            patience.spin(Temper::AROUND_THE_DAEMON, || reader.has_bytes(region.events()))
                || !reader.await_bytes(region.events())
        });
        let in_socket = !in_ring && self.transport.poll(PollFlags::IN, timeout);

        let mut state = self.lock();
        (state.has_leader, state.patience) = (false, patience);
        let in_socket = std::mem::take(&mut state.is_readable) || in_socket;
        let mut session = self.session(&mut state);
        if in_socket {
            session.pump_socket()
        } else {
            session.pump()
        }
        (state, in_ring || in_socket)
    }

    /// Reads what has made the socket readable, and wakes the tasks.
    pub fn dispatch(&self) {
        let _ = self.with(|session| {
            if session.state.has_leader {
                session.state.is_readable = true;
            } else {
                session.pump_socket();
            }
            Ok(())
        });
    }

    /// Without tokio, the program's own loop calls [`dispatch`](Self::dispatch).
    #[cfg(not(feature = "tokio"))]
    pub(super) fn drive(&self, _: &Context<'_>) {}

    /// Has the current tokio runtime, if there is one, wake the tasks when the socket is readable.
    #[cfg(feature = "tokio")]
    pub(super) fn drive(&self, context: &Context<'_>) {
        use std::os::fd::AsRawFd;

        use tokio::io::Interest;
        use tokio::io::unix::AsyncFd;

        if is_blocking(context) {
            return;
        }
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        let everyone = Waker::from(Arc::clone(&self.wakers.tasks));
        let mut context = Context::from_waker(&everyone);
        let mut reactors = lock(&self.wakers.reactors);
        if !reactors.iter().any(|(id, _)| *id == runtime.id()) {
            reactors.retain(|(_, socket)| {
                !matches!(socket.poll_read_ready(&mut context), Poll::Ready(Err(_)))
            });
            // SAFETY: the connection keeps the socket open, and drops its wakers before it.
            #[allow(unsafe_code)]
            let registered = unsafe {
                AsyncFd::register_with_interest(self.socket().as_raw_fd(), Interest::READABLE)
            };
            match registered {
                Ok(socket) => reactors.push((runtime.id(), socket)),
                Err(_) => return self.close(),
            }
        }
        let ours = reactors.iter().find(|(id, _)| *id == runtime.id());
        let ready = ours.map(|(_, socket)| {
            socket.poll_read_ready(&mut context).map_ok(|mut ready| ready.clear_ready())
        });
        drop(reactors);
        if let Some(Poll::Ready(Ok(()))) = ready {
            self.dispatch();
        }
    }
}
