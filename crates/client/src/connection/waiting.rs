//! Driving futures by blocking a thread.
//!
//! Of the blocked threads, one leads: it watches the ring and sleeps on the socket, outside the
//! lock. The others [follow](super::followers). Whoever brings news wakes those that it concerns.

use std::pin::{Pin, pin};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Condvar, LazyLock, MutexGuard, PoisonError};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use brokerd_protocol::error;
use brokerd_protocol::shared::patience::Temper;
use rustix::event::PollFlags;

use super::followers::Interest;
use super::session::State;
use super::{Connection, Deadline};
use crate::{Client, Result};

struct Blocking;

impl Wake for Blocking {
    fn wake(self: Arc<Self>) {}
}

/// Marks a poll as coming from a thread that will do its own waiting.
static BLOCKING: LazyLock<Waker> = LazyLock::new(|| Arc::new(Blocking).into());

#[inline]
pub(super) fn is_blocking(context: &Context<'_>) -> bool {
    context.waker().data() == BLOCKING.data()
}

fn is_unanswered(state: &State, id: u64) -> bool {
    matches!(state.mailbox.replies.get(&id), Some(None)) && state.closed.is_none()
}

impl Connection {
    /// [`block_on`](Self::block_on), through the program's own [blocker](Client::set_blocker) if it
    /// has one.
    pub fn complete<T>(&self, future: impl Future<Output = Result<T>>) -> Result<T> {
        let Some((blocker, this)) =
            self.blocker.get().and_then(|it| Some((it, self.this.upgrade()?)))
        else {
            return self.block_on(future);
        };
        let mut output = None;
        blocker(&Client::new(this), pin!(async { output = Some(future.await) }))?;
        output.unwrap_or_else(|| Err(error!(Cancelled, "the blocker returned too early")))
    }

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
            let (polled, interest, due) = Interest::of(|| future.as_mut().poll(&mut context));
            if let Poll::Ready(output) = polled {
                return Some(output);
            }
            let remaining = deadline.remaining();
            if remaining == Some(Duration::ZERO) || !self.sleep(seen, interest, due, remaining) {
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
            let (polled, interest, due) = Interest::of(|| future.as_mut().poll(&mut context));
            if let Poll::Ready(output) = polled {
                return Ok(output);
            }
            pause(&|timeout| {
                self.sleep(seen, interest, due, Some(timeout));
            })?;
        }
    }

    /// False if the sleep ended for want of time or by a signal.
    fn sleep(
        &self,
        seen: u64,
        interest: Interest,
        due: Option<Instant>,
        timeout: Option<Duration>,
    ) -> bool {
        match interest {
            Interest::DirectRing(wait) => return self.sleep_at_direct_ring(wait, timeout),
            Interest::RingAndMore(queue) => {
                self.leave_direct_ring(queue);
                return true;
            }
            Interest::Reply(_) | Interest::AnyNews => {}
        }
        let state = self.lock();
        if self.news.load(Ordering::Acquire) != seen {
            return true;
        }
        // Tasks may be a part of this future, with no event loop to keep their time.
        let due = due.into_iter().chain(state.tasks.next_due()).min();
        let limit = Deadline(due).remaining().into_iter().chain(timeout).min();
        let has_news = self.wait_for_news(state, interest, limit);
        let is_due = due.is_some_and(|due| due <= Instant::now());
        if is_due {
            self.locked(|session| session.wake_due(Instant::now()));
        }
        has_news || is_due
    }

    fn wait_for_news<'c>(
        &'c self,
        mut state: MutexGuard<'c, State>,
        interest: Interest,
        mut timeout: Option<Duration>,
    ) -> bool {
        // A future that hands out wakers of its own may wait for more than this poll has shown.
        let reply = match interest {
            Interest::Reply(id) if state.tasks.is_empty() => Some(id),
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
                state.has_input = true;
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
        let region = self.transport.region.as_ref().filter(|_| !state.buffers.has_left_events);
        drop(state);

        let in_ring = region.is_some_and(|region| {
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
}
