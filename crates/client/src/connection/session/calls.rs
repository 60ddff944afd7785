//! Making calls and handling them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use brokerd_protocol::{ErrorKind, Post, Request, error};

use super::state::Session;
use crate::Result;
use crate::connection::deadline::unanswered;
use crate::connection::parcel::Parcel;
use crate::connection::parts::calling::{Calling, Next};
use crate::connection::parts::serving::{CallInfo, Serving, after_the_end};
use crate::connection::reply::Reply;

/// The caller's side.
impl Session {
    pub fn calling(&mut self) -> &mut Calling {
        &mut self.mailbox.calling
    }

    /// Sends a `Call`, and returns its id. `channel` has the request id beside it.
    pub fn call(
        &mut self,
        request: &Request<'_>,
        channel: Option<(u64, Arc<str>)>,
        due: Option<Instant>,
    ) -> Result<u64> {
        let id = self.next_id();
        self.ensure_open()?;
        if channel.as_ref().is_some_and(|&(channel, _)| !self.calling().takes_calls(channel)) {
            return Err(error!(ShutDown, "the channel has been closed; open another"));
        }
        self.send(id, request)?;
        self.mailbox.calling.open(id, channel, due, &mut self.waiters);
        Ok(id)
    }

    /// Ends a call whose deadline the daemon has not kept, and says whether it was due.
    fn expire_call(&mut self, id: u64) -> bool {
        let is_due = self.is_overdue(self.mailbox.calling.due(id));
        if is_due {
            self.calling().end(id, Err(unanswered(ErrorKind::TimedOut).into()));
            self.waiters.notify(self.mailbox.calling.reader_of(id));
        }
        is_due
    }

    /// A call that is gone has ended, unless it went with the connection.
    #[inline]
    fn has_next(&self, id: u64) -> bool {
        self.mailbox.calling.has_next(id).unwrap_or_else(|| self.transport.is_open())
    }

    /// Whether a call has something to read. If not, the daemon is told that it is being polled.
    pub fn poll_call(&mut self, id: u64) -> bool {
        self.catch_up();
        self.waiters.watch(id);
        let has_next = self.has_next(id) || self.expire_call(id);
        if !has_next {
            self.mailbox.calling.report_poll(id, &mut self.transport);
        }
        has_next
    }

    /// The next response of a call, or its end. Without one, the daemon is told of the wait.
    #[inline]
    pub fn next(&mut self, id: u64) -> Option<Next> {
        if !self.has_next(id) {
            self.pump();
            if !self.has_next(id) && !self.expire_call(id) {
                self.waiters.watch(id);
                self.mailbox.calling.report(id, true, &mut self.transport);
                return None;
            }
        }
        let next = self.mailbox.calling.pop(id, &mut self.transport, &mut self.waiters);
        // Another reader of the stream may have had the end.
        Some(next.unwrap_or(Next::End(Ok(()))))
    }

    /// Tells the daemon that a wait for [`next`](Self::next) has been given up.
    pub fn stop_waiting(&mut self, id: u64) {
        self.mailbox.calling.report(id, false, &mut self.transport);
        // Any other reader of the stream has to say that it still waits.
        self.waiters.notify(id);
    }

    pub fn cancel_call(&mut self, id: u64) {
        // A program that only ever cancels must not leave the daemon's frames unread.
        self.pump();
        self.mailbox.calling.cancel(id, &mut self.transport, &mut self.waiters);
    }

    /// Cancels a call that nobody will read.
    pub fn drop_call(&mut self, id: u64) {
        self.cancel_call(id);
        self.mailbox.calling.remove(id, &mut self.waiters);
    }

    pub fn open_channel(&mut self) -> u64 {
        let id = self.next_id();
        self.calling().open_channel(id);
        id
    }

    /// What has come next for any call of a channel, or `Some(None)` once it is closed and drained.
    pub fn next_of_channel(&mut self, channel: u64) -> Option<Option<(u64, Arc<str>, Next)>> {
        loop {
            let calling = &mut self.mailbox.calling;
            let next = calling.pop_from_channel(channel, &mut self.transport, &mut self.waiters);
            if next.is_some() || calling.is_drained(channel) {
                return Some(next);
            }
            if !calling.first_due(channel).is_some_and(|id| self.expire_call(id)) {
                self.waiters.watch(channel);
                return None;
            }
        }
    }

    pub fn close_channel(&mut self, channel: u64) {
        self.mailbox.calling.close_channel(channel, &mut self.waiters);
    }

    pub fn drop_channel(&mut self, channel: u64) {
        self.calling().calls_of(channel).into_iter().rev().for_each(|id| self.drop_call(id));
        self.calling().remove_channel(channel);
    }
}

/// The handler's side.
impl Session {
    pub fn serving(&mut self) -> &mut Serving {
        &mut self.mailbox.serving
    }

    /// Has a look that watches an accept repeated after each notice too.
    pub fn watch_notices(&mut self) {
        self.waiters.watch_notices();
    }

    pub fn drain_handler(&mut self, handler: u64, until: Instant) {
        self.mailbox.serving.drain(handler, until, &mut self.waiters);
    }

    /// Sends an `Accept`, and returns its id.
    pub fn accept(
        &mut self,
        handler: u64,
        count: u32,
        linger: Duration,
        timeout: Option<Duration>,
    ) -> Result<u64> {
        let id = self.ask(&Request::Accept { handler, timeout, count: Some(count), linger })?;
        self.serving().begin_accept(id, handler);
        Ok(id)
    }

    /// The answer to an accept, once it has come: no requests if the daemon has taken them back.
    pub fn take_requests(&mut self, accept: u64) -> Option<Result<Vec<(Parcel, CallInfo)>>> {
        if let failed @ Reply::Failed { .. } = self.reply(accept)? {
            return Some(Err(failed.into_error()));
        }
        let mut parcels = Vec::new();
        if !self.take(accept, usize::MAX, &mut |parcel| parcels.push(parcel)) {
            return Some(Ok(Vec::new()));
        }
        Some(Ok(parcels.into_iter().zip(self.serving().take_accepted(accept)).collect()))
    }

    /// Ends an accept, and gives back what it has brought that was not taken.
    pub fn end_accept(&mut self, accept: u64) {
        self.abandon(accept);
        for call in self.mailbox.serving.abandon_accept(accept, &mut self.waiters) {
            self.mailbox.give_back_call(accept, call, &self.transport);
        }
        self.mailbox.returns.send(&mut self.transport);
    }

    /// Fails if a call can have no more responses.
    #[inline]
    pub fn check_call(&mut self, call: u64) -> Result<()> {
        self.has_room(call, 0).map(drop)
    }

    #[inline]
    pub fn has_room(&mut self, call: u64, bytes: u64) -> Result<bool> {
        self.ensure_open()?;
        self.serving().has_room(call, bytes)
    }

    /// Sends a response of `bytes`, for which there is room.
    #[inline]
    pub fn respond(&mut self, call: u64, post: Post<'_>, bytes: u64, last: bool) -> Result<()> {
        self.tell(&Request::Respond { call, post, last })?;
        if last {
            self.mailbox.serving.remove(call, &mut self.waiters);
        } else {
            self.mailbox.serving.use_room(call, bytes, &mut self.waiters);
        }
        Ok(())
    }

    pub fn pause(&mut self, call: u64) -> Result<()> {
        self.ensure_open()?;
        self.mailbox.serving.pause(call, &mut self.waiters)
    }

    /// Sends the frame that ends a call.
    pub fn finish_call(&mut self, call: u64, request: &Request<'_>) -> Result<()> {
        self.ensure_open()?;
        let was_running = self.mailbox.serving.remove(call, &mut self.waiters);
        if was_running { self.tell(request) } else { Err(after_the_end()) }
    }

    /// Gives up a call, unless it has ended.
    pub fn give_up_call(&mut self, call: u64) {
        if self.mailbox.serving.remove(call, &mut self.waiters) {
            self.transport.tell(&Request::GiveUp { call, begun: true });
        }
    }
}
