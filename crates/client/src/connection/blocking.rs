//! Driving futures by blocking a thread.
//!
//! Of the blocked threads, one leads: it watches the ring and sleeps on the socket, outside the
//! lock. The others follow. Whoever brings news wakes those that it concerns.
//!
//! A thread that is blocked on a direct ring alone sleeps there instead. Whoever else would have to
//! wait at one waits with the daemon, which the ring's other clients then keep informed.

use std::future::poll_fn;
use std::mem;
use std::pin::{Pin, pin};
use std::sync::{MutexGuard, PoisonError};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use brokerd_protocol::error;
use brokerd_protocol::shared::direct::{BRIEF_WAIT, Wait};
use brokerd_protocol::shared::notifier::WaitOutcome;
use brokerd_protocol::shared::spin::Contention;
use rustix::event::PollFlags;

use super::deadline::Deadline;
use super::interest::{
    BLOCKING, DirectWait, Interest, are_direct_waits_declined, decline_direct_waits, is_blocking,
};
use super::session::Session;
use super::shared::Connection;
use crate::Result;

/// After this long at a direct ring, a thread waits with the daemon, which serves in order and whose
/// death it would notice. It also bounds how long a client that stops in the middle of a wake-up, or
/// does not act on one, holds others up.
const MAX_DIRECT_SLEEP: Duration = Duration::from_millis(40);

impl Connection {
    /// [`block_on`](Self::block_on), through the program's own
    /// [blocker](crate::Client::set_blocker) if it has one.
    pub fn complete<T>(&self, future: impl Future<Output = Result<T>>) -> Result<T> {
        let Some((blocker, this)) =
            self.blocker.get().and_then(|it| Some((it, self.this.upgrade()?)))
        else {
            return self.block_on(future);
        };
        let mut output = None;
        blocker(this, pin!(async { output = Some(future.await) }))?;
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
            let seen = self.news();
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
            let seen = self.news();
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
            Interest::DirectRing(wait, what) => {
                return self.sleep_at_direct_ring(wait, what, timeout);
            }
            Interest::RingAndMore => {
                decline_direct_waits();
                return true;
            }
            Interest::Reply(_) | Interest::AnyNews => {}
        }
        let session = self.lock();
        if self.news() != seen {
            return true;
        }
        // Tasks may be a part of this future, with no event loop to keep their time.
        let due = due.into_iter().chain(session.waiters.tasks.next_due()).min();
        let limit = due
            .map(|due| due.saturating_duration_since(Instant::now()))
            .into_iter()
            .chain(timeout)
            .min();
        let has_news = self.wait_for_news(session, interest, limit);
        let is_due = due.is_some_and(|due| due <= Instant::now());
        if is_due {
            self.change(|session| session.waiters.notify_due(Instant::now()));
        }
        has_news || is_due
    }

    fn wait_for_news<'c>(
        &'c self,
        mut session: MutexGuard<'c, Session>,
        interest: Interest,
        mut timeout: Option<Duration>,
    ) -> bool {
        // A future that hands out wakers of its own may wait for more than this poll has shown.
        let reply = match interest {
            Interest::Reply(id) if session.waiters.tasks.is_empty() => Some(id),
            _ => None,
        };
        let deadline = Deadline::after(timeout.filter(|_| reply.is_some()));
        loop {
            let (leads, mut is_in_time) = (!session.waiters.threads.has_leader(), true);
            if reply.is_some_and(|id| !session.awaits_reply(id)) {
                // It came while the lock was let go between two rounds.
            } else if leads {
                (session, is_in_time) = self.lead(session, timeout);
            } else {
                session = follow(session, reply, timeout);
            }
            let mut goes_on = is_in_time && reply.is_some_and(|id| session.awaits_reply(id));
            if goes_on {
                timeout = deadline.remaining();
                is_in_time = timeout != Some(Duration::ZERO);
                goes_on = is_in_time;
            }
            let successor = if goes_on { None } else { session.waiters.threads.pick_leader() };
            if leads {
                // Even without news: someone else may have to lead now.
                session.waiters.notify_threads();
                self.announce(session);
            } else {
                drop(session);
            }
            if !goes_on {
                successor.inspect(|successor| successor.notify_one());
                return is_in_time;
            }
            session = self.lock();
        }
    }

    /// Sleeps until the daemon has sent something, sorts that, and says whether it has.
    fn lead<'c>(
        &'c self,
        mut session: MutexGuard<'c, Session>,
        timeout: Option<Duration>,
    ) -> (MutexGuard<'c, Session>, bool) {
        session.waiters.threads.begin_lead();
        let (reader, mut spin) = (session.transport.event_reader(), session.daemon_spin);
        drop(session);

        let in_ring = self.link.region.as_ref().zip(reader).is_some_and(|(region, reader)| {
            region.note_processor();
            spin.spin(Contention::AROUND_THE_DAEMON, || reader.has_bytes(region.events()))
                || !reader.await_bytes(region.events())
        });
        let in_socket = !in_ring && self.link.poll(PollFlags::IN, timeout);

        let mut session = self.lock();
        session.daemon_spin = spin;
        let in_socket = session.waiters.threads.end_lead() || in_socket;
        if in_socket {
            session.pump_socket()
        } else {
            session.pump()
        }
        (session, in_ring || in_socket)
    }

    /// Whether this is polled by a thread that is blocked on it, and not by an event loop.
    #[inline]
    pub async fn is_blocked_on(&self) -> bool {
        poll_fn(|context| Poll::Ready(is_blocking(context))).await
    }

    /// Waits at a queue's direct ring until it is worth trying again. False if the daemon has to be
    /// asked instead.
    pub async fn await_direct_ring(&self, wait: &mut DirectWait, what: Wait) -> bool {
        if !self.is_blocked_on().await || wait.deadline.has_passed() {
            return false;
        }
        let now = Instant::now();
        if now - *wait.began.get_or_insert(now) >= MAX_DIRECT_SLEEP {
            return false;
        }
        Interest::DirectRing(*wait, what).note();
        // The thread sleeps between these two polls.
        let mut next = Poll::Pending;
        poll_fn(|_| mem::replace(&mut next, Poll::Ready(()))).await;
        !are_direct_waits_declined()
    }

    /// False if the sleep ended for want of time or by a signal.
    fn sleep_at_direct_ring(
        &self,
        wait: DirectWait,
        what: Wait,
        timeout: Option<Duration>,
    ) -> bool {
        let mut session = self.lock();
        let Some(access) = session.direct_access(wait.queue) else { return true };
        // Tasks may be a part of the same future, and nobody would bring them their news.
        if !session.waiters.tasks.is_empty() {
            decline_direct_waits();
            return true;
        }
        let mut spin = session.direct_ring_spin;
        drop(session);

        let longest = if matches!(what, Wait::Gate | Wait::Consumers) {
            BRIEF_WAIT
        } else {
            MAX_DIRECT_SLEEP
        };
        let limit =
            [timeout, wait.deadline.remaining()].into_iter().flatten().fold(longest, Duration::min);
        let outcome = self.arena().direct_ring(access.key()).wait(&access, what, &mut spin, limit);
        self.lock().direct_ring_spin = spin;
        if outcome == WaitOutcome::TimedOut && limit == longest {
            decline_direct_waits();
        }
        match outcome {
            WaitOutcome::Interrupted => false,
            WaitOutcome::TimedOut => timeout != Some(limit),
            WaitOutcome::Notified => true,
        }
    }
}

/// Sleeps until the `reply` with that id, or else until any news.
fn follow(
    mut session: MutexGuard<'_, Session>,
    reply: Option<u64>,
    timeout: Option<Duration>,
) -> MutexGuard<'_, Session> {
    let woken = session.waiters.threads.begin_follow(reply);
    let waited = woken.wait_timeout(session, timeout.unwrap_or(Duration::MAX));
    let mut session = waited.unwrap_or_else(PoisonError::into_inner).0;
    session.waiters.threads.end_follow(reply);
    session
}
