//! Putting and taking through a queue's direct ring, and waiting there.
//!
//! Only a thread that is blocked on this one thing can wait at a direct ring. Whoever else would
//! have to wait has the daemon close it, and asks the daemon instead.

use std::future::poll_fn;
use std::mem;
use std::task::Poll;
use std::time::{Duration, Instant};

use brokerd_protocol::shared::bell::Waking;
use brokerd_protocol::shared::direct::{Item, TryError};
use brokerd_protocol::shared::place::Side;
use brokerd_protocol::{DirectAccess, Encoding, Handle, Request};

use super::followers::Interest;
use super::waiting::is_blocking;
use super::{Connection, Deadline, Parcel, Session};

/// The longest sleep. It bounds how long a peer that stops or dies at a bad moment holds others up.
const NAP: Duration = Duration::from_millis(40);

/// One operation's wait at a direct ring, which may take many rounds.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Wait {
    queue: Handle,
    side: Side,
    deadline: Deadline,
    began: Option<Instant>,
}

impl Wait {
    pub fn new(queue: Handle, side: Side, deadline: Deadline) -> Self {
        Self { queue, side, deadline, began: None }
    }

    pub(super) fn queue(&self) -> Handle {
        self.queue
    }
}

impl Session<'_> {
    /// `Closed` also if the queue has no direct ring for so long a payload.
    #[inline(always)]
    pub fn put_in_direct_ring(
        &mut self,
        queue: Handle,
        bytes: &[u8],
        encoding: Encoding,
    ) -> Result<(), TryError> {
        let pass = self.state.mailbox.passes.get(&queue);
        let pass = pass.filter(|pass| !pass.is_front && bytes.len() <= pass.width as usize);
        let pass = pass.ok_or(TryError::Closed)?;
        let since = self.state.rough_time.wrapping_add_signed(self.transport.clock_offset);
        let item = Item { bytes, encoding: encoding.0, since };
        let outcome = self.arena.place(pass).put(pass.key(), pass.seat, &item);
        if outcome == Err(TryError::Closed) {
            self.leave_direct_ring(queue);
        }
        outcome
    }

    /// For a consumer that has passed `cursor` marks. `Closed` also if the queue has no direct
    /// ring.
    #[inline(always)]
    pub fn take_from_direct_ring(
        &mut self,
        queue: Handle,
        cursor: u32,
    ) -> Result<Parcel, TryError> {
        let pass = self.state.mailbox.passes.get(&queue).filter(|pass| pass.cursor == cursor);
        let pass = pass.ok_or(TryError::Closed)?;
        match self.arena.place(pass).take(pass.key()) {
            Ok(item) => Ok(Parcel::plain(item.bytes, Encoding(item.encoding))),
            Err(TryError::Blocked) => Err(TryError::Blocked),
            Err(TryError::Closed) => {
                self.leave_direct_ring(queue);
                Err(TryError::Closed)
            }
        }
    }

    /// Has the daemon close the queue's direct ring, unless it has.
    #[cold]
    pub(super) fn leave_direct_ring(&mut self, queue: Handle) {
        if let Some(DirectAccess { place, number, .. }) = self.state.mailbox.passes.remove(&queue) {
            let left = self.state.mailbox.left_direct_rings.entry(place).or_default();
            *left = number.max(*left);
            // If the daemon has gone, the request that follows will tell.
            let _ = self.tell(&Request::CloseDirect { number });
        }
    }
}

impl Connection {
    /// Whether this is polled by a thread that is blocked on it, and not by an event loop.
    #[inline]
    pub async fn is_blocked_on(&self) -> bool {
        poll_fn(|context| Poll::Ready(is_blocking(context))).await
    }

    /// For one who was blocked at a queue's direct ring. When this is done, it is worth trying
    /// again.
    pub async fn await_direct_ring(&self, wait: &mut Wait) {
        // Only the daemon says "full" or "empty".
        if !self.is_blocked_on().await || wait.deadline.remaining() == Some(Duration::ZERO) {
            return self.leave_direct_ring(wait.queue);
        }
        wait.began.get_or_insert_with(Instant::now);
        Interest::DirectRing(*wait).note();
        // The thread sleeps between these two polls.
        let mut next = Poll::Pending;
        poll_fn(|_| mem::replace(&mut next, Poll::Ready(()))).await
    }

    pub(super) fn leave_direct_ring(&self, queue: Handle) {
        let _ = self.with(|session| {
            session.leave_direct_ring(queue);
            Ok(())
        });
    }

    /// False if the sleep ended for want of time or by a signal.
    pub(super) fn sleep_at_direct_ring(&self, wait: Wait, timeout: Option<Duration>) -> bool {
        let Wait { queue, side, deadline, began } = wait;
        let state = self.lock();
        let Some(&pass) = state.mailbox.passes.get(&queue) else { return true };
        // Tasks may be a part of the same future, and nobody would bring them their news.
        let can_wait =
            state.tasks.is_empty() && !pass.is_front && (side == Side::Consumer || pass.holds_all);
        let mut patience = state.direct_ring_patience;
        drop(state);

        let (place, key) = (self.arena.place(&pass), pass.key());
        let limit = [timeout, deadline.remaining()].into_iter().flatten().fold(NAP, Duration::min);
        let waking = can_wait.then(|| place.wait(key, side, &mut patience, limit));
        self.lock().direct_ring_patience = patience;

        // The daemon lets producers in by turns, and gets past one that has stopped halfway.
        let is_stuck = || {
            side == Side::Producer
                || (place.direct().is_empty(key) && place.survey(key).is_being_written)
        };
        if !can_wait || (began.is_some_and(|began| began.elapsed() >= NAP) && is_stuck()) {
            self.leave_direct_ring(queue);
        }
        match waking {
            Some(Waking::Interrupted) => false,
            Some(Waking::TimedOut) => timeout != Some(limit),
            Some(Waking::Rung) | None => true,
        }
    }
}
