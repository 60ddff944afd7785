//! Putting and taking through a queue's chute, and waiting there.
//!
//! Only a thread that is blocked on this one thing can wait at a chute. Whoever else would have to
//! wait has the daemon close it, and asks the daemon instead.

use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use brokerd_protocol::shared::annex::Side;
use brokerd_protocol::shared::bell::Waking;
use brokerd_protocol::shared::chute::{Hitch, Item};
use brokerd_protocol::{Encoding, Handle, Pass, Request};

use super::followers::Interest;
use super::waiting::is_blocking;
use super::{Connection, Deadline, Parcel, Session};
use crate::Result;

/// The longest sleep. It bounds how long a peer that stops or dies at a bad moment holds others up.
const NAP: Duration = Duration::from_millis(40);

/// One thread's wait at a chute.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Vigil {
    pass: Pass,
    side: Side,
    deadline: Deadline,
}

impl Session<'_> {
    /// `Closed` also if the queue has no chute.
    #[inline(always)]
    pub fn put_in_chute(
        &mut self,
        queue: Handle,
        bytes: &[u8],
        encoding: Encoding,
    ) -> Result<(), Hitch> {
        let pass = self.state.mailbox.passes.get(&queue).ok_or(Hitch::Closed)?;
        let since = self.state.rough_time.wrapping_add_signed(self.transport.clock_offset);
        let item = Item { bytes, encoding: encoding.0, since };
        let outcome = self.arena.place(pass).put(pass.key(), pass.seat, &item);
        if outcome == Err(Hitch::Closed) {
            self.leave_chute(queue);
        }
        outcome
    }

    /// For a consumer that has passed `cursor` marks. `Closed` also if the queue has no chute.
    #[inline(always)]
    pub fn take_from_chute(&mut self, queue: Handle, cursor: u32) -> Result<Parcel, Hitch> {
        let pass = self.state.mailbox.passes.get(&queue).filter(|pass| pass.cursor == cursor);
        let pass = pass.ok_or(Hitch::Closed)?;
        match self.arena.place(pass).take(pass.key(), &mut self.state.chute_buffer) {
            Ok(item) => Ok(Parcel::plain(item.bytes, Encoding(item.encoding))),
            Err(Hitch::Blocked) => Err(Hitch::Blocked),
            Err(Hitch::Closed) => {
                self.leave_chute(queue);
                Err(Hitch::Closed)
            }
        }
    }

    /// Has the daemon close the queue's chute, unless it has.
    #[cold]
    fn leave_chute(&mut self, queue: Handle) {
        if let Some(Pass { number, .. }) = self.state.mailbox.passes.remove(&queue) {
            // If the daemon has gone, the request that follows will tell.
            let _ = self.tell(&Request::CloseChute { number });
        }
    }

    pub(super) fn leave_all_chutes(&mut self) {
        while let Some((&queue, _)) = self.state.mailbox.passes.first_key_value() {
            self.leave_chute(queue);
        }
    }
}

impl Connection {
    /// For one who was blocked at a queue's chute. When this is done, it is worth trying again.
    pub fn await_chute(
        &self,
        queue: Handle,
        side: Side,
        deadline: Deadline,
    ) -> impl Future<Output = Result<()>> {
        let mut has_waited = false;
        poll_fn(move |context| {
            if std::mem::replace(&mut has_waited, true) {
                return Poll::Ready(Ok(()));
            }
            // Only the daemon says "full" or "empty", and only it can take more than the chute holds.
            let can_wait = is_blocking(context) && deadline.remaining() != Some(Duration::ZERO);
            let may_wait = |pass: &Pass| can_wait && (side == Side::Consumer || pass.is_bound);
            let pass = self.with(|session| {
                let pass = session.state.mailbox.passes.get(&queue).copied().filter(may_wait);
                if pass.is_none() {
                    session.leave_chute(queue);
                }
                Ok(pass)
            })?;
            let Some(pass) = pass else { return Poll::Ready(Ok(())) };
            Interest::Chute(Vigil { pass, side, deadline }).note();
            Poll::Pending
        })
    }

    /// False if the sleep ended for want of time or by a signal.
    pub(super) fn keep_vigil(&self, vigil: Vigil, timeout: Option<Duration>) -> bool {
        let Vigil { pass, side, deadline } = vigil;
        let (place, key) = (self.arena.place(&pass), pass.key());
        let limit = [timeout, deadline.remaining()].into_iter().flatten().fold(NAP, Duration::min);
        let mut patience = self.lock().chute_patience;
        let waking = place.wait(key, side, &mut patience, limit);
        self.lock().chute_patience = patience;

        // The daemon lets slow producers in by turns, and gets past one that has stopped halfway.
        let is_stuck = || side == Side::Producer || place.survey(key).is_being_written;
        if waking == Waking::TimedOut && is_stuck() {
            let _ = self.with(|session| {
                session.leave_chute(pass.queue);
                Ok(())
            });
        }
        waking == Waking::Rung || (waking == Waking::TimedOut && timeout != Some(limit))
    }
}
