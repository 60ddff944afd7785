//! Answering one call.

use std::fmt;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use brokerd_protocol::calls::fit_failure;
use brokerd_protocol::limits::MAX_INLINE_BYTES;
use brokerd_protocol::{Payload, Request, error};
use serde::Serialize;

use crate::connection::{CallInfo, Connection, Session, Step};
use crate::envelope::in_one_piece;
use crate::view::View;
use crate::{Envelope, Outgoing, Result, loan};

/// Sends the responses of a call, and then its one end. Nothing can be sent after that.
///
/// Once the call has been cancelled, sending fails with [`Cancelled`](crate::ErrorKind::Cancelled).
/// A responder that is dropped before the end gives its caller
/// [`WorkerLost`](crate::ErrorKind::WorkerLost).
pub struct Responder {
    connection: Arc<Connection>,
    call: CallInfo,
}

impl Responder {
    pub(super) fn new(connection: &Arc<Connection>, call: CallInfo) -> Self {
        Self { connection: Arc::clone(connection), call }
    }

    /// What [`Work::Resume`](super::Work::Resume) knows the call by.
    pub fn number(&self) -> u64 {
        self.call.call
    }

    /// The caller's label for the request, which may be empty.
    pub fn request_id(&self) -> &str {
        &self.call.request_id
    }

    /// When the call will be cancelled, if it has not ended.
    pub fn deadline(&self) -> Option<Instant> {
        self.call.deadline
    }

    /// The request's place in a sequence.
    pub fn step(&self) -> Option<&Step> {
        self.call.step.as_ref()
    }

    /// Whether nobody will read another response.
    pub fn is_cancelled(&self) -> bool {
        let check = |session: &mut Session| {
            session.catch_up();
            session.check_call(self.number())
        };
        self.connection.with(check).is_err()
    }

    /// Sends a response, and waits while the caller has too much unread or the arena is full.
    ///
    /// A handler that waits serves nobody else. [`has_room`](Self::has_room) and
    /// [`pause`](Self::pause) avoid that, as [`Handler::serve`](super::Handler::serve) does.
    #[inline]
    pub fn send(&self, response: impl Outgoing) -> Result<()> {
        self.connection.block_on(self.send_async(&response))
    }

    /// [`send`](Self::send) as a future. If it is dropped, nothing has been sent.
    #[inline]
    pub async fn send_async(&self, response: &impl Outgoing) -> Result<()> {
        self.respond_async(response, false, None).await
    }

    /// [Sends](Self::send) a response and ends the call.
    pub fn reply(&self, response: impl Outgoing) -> Result<()> {
        self.connection.block_on(self.reply_async(&response))
    }

    /// [`reply`](Self::reply) as a future. If it is dropped, nothing has been sent.
    pub async fn reply_async(&self, response: &impl Outgoing) -> Result<()> {
        self.respond_async(response, true, None).await
    }

    /// [`reply`](Self::reply) in MessagePack, for [`Service::call_value`](super::Service::call_value).
    ///
    /// For the other forms, pass them [`Envelope::wrap_value`].
    pub fn reply_value(&self, response: &(impl Serialize + ?Sized)) -> Result<()> {
        self.reply(Envelope::new().wrap_value(response)?)
    }

    /// Whether `response` can be sent without waiting for the caller. If not, room is asked for.
    #[inline]
    pub fn has_room(&self, response: &impl Outgoing) -> Result<bool> {
        self.connection.block_on(self.has_room_async(response))
    }

    /// [`has_room`](Self::has_room) as a future, which waits only for the daemon's answer.
    #[inline]
    pub async fn has_room_async(&self, response: &impl Outgoing) -> Result<bool> {
        let (call, bytes) = (self.number(), self.weigh(response)?);
        let mut asked = None;
        let has_room = self.connection.with(|session| {
            let has_room = session.has_room(call, bytes)? || {
                session.catch_up();
                session.has_room(call, bytes)?
            };
            if !has_room && let Some(request) = session.serving().need_room(call, bytes)? {
                asked = Some(session.ask(&request)?);
            }
            Ok(has_room)
        })?;
        let Some(id) = asked else { return Ok(has_room) };
        self.connection.pending(id).finish().await?;
        self.connection.with(|session| session.has_room(call, bytes))
    }

    /// Sets the call aside. Its handler's [`work`](super::Handler::work) gives it back once it has
    /// the room that was asked for, or has been cancelled.
    pub fn pause(&self) -> Result<()> {
        self.connection.with(|session| session.pause(self.number()))
    }

    /// Ends the call.
    pub fn end(&self) -> Result<()> {
        self.finish(&Request::End { call: self.number() })
    }

    /// Ends the call with [`HandlerFailed`](crate::ErrorKind::HandlerFailed), after its responses.
    pub fn fail(&self, message: &str) -> Result<()> {
        self.fail_with(message, &[])
    }

    /// [`fail`](Self::fail) with a detail for programs. Of a message over 64 KiB only the end is
    /// sent, and a detail that long is left out.
    pub fn fail_with(&self, message: &str, detail: &[u8]) -> Result<()> {
        let (message, detail) = fit_failure(message, detail);
        self.finish(&Request::Fail { call: self.number(), message, detail })
    }

    /// Leaves the call unfinished, as dropping the responder does.
    pub fn give_up(&self) -> Result<()> {
        self.finish(&Request::GiveUp { call: self.number(), begun: true })
    }

    fn finish(&self, request: &Request<'_>) -> Result<()> {
        self.connection.with(|session| session.finish_call(self.number(), request))
    }

    /// What a response counts against the room.
    #[inline]
    fn weigh(&self, response: &impl Outgoing) -> Result<u64> {
        let (size, budget) = (response.size() as u64, self.connection.budget());
        if size > budget {
            return Err(error!(
                TooLarge,
                "a response of {size} bytes does not fit in the arena's budget of {budget} bytes; \
                 split it, or raise the daemon's arena size"
            ));
        }
        Ok(size + response.envelope().post(Payload::default())?.weight() as u64)
    }

    /// [`send_async`](Self::send_async), or for the `last` response [`reply_async`](Self::reply_async).
    ///
    /// If the arena has no room within `timeout`, it fails with [`Full`](crate::ErrorKind::Full).
    #[inline]
    pub async fn respond_async(
        &self,
        response: &impl Outgoing,
        last: bool,
        timeout: Option<Duration>,
    ) -> Result<()> {
        let (call, bytes, mut loan) = (self.number(), self.weigh(response)?, None);
        let small;
        let payload = if response.size() <= MAX_INLINE_BYTES {
            small = in_one_piece(response);
            Payload::Bytes(&small)
        } else {
            // Room first, so that a paused stream takes none of the arena.
            self.with_room(bytes, |_| Ok(())).await?;
            let view = loan.insert(self.borrow(response.size(), timeout).await?);
            response.write_to(view.bytes_mut());
            Payload::Block(view.block())
        };
        let envelope = response.envelope();
        self.with_room(bytes, |session| {
            session.respond(call, envelope.post(payload)?, bytes, last)
        })
        .await?;
        if let Some(loan) = loan {
            loan.hand_over();
        }
        Ok(())
    }

    #[inline]
    async fn with_room(
        &self,
        bytes: u64,
        mut action: impl FnMut(&mut Session) -> Result<()>,
    ) -> Result<()> {
        let call = self.number();
        let mut attempt = |session: &mut Session| {
            session.catch_up();
            session.check_call(call)?;
            // A response that waited in the backlog would not survive its handler.
            if !session.make_room() {
                return Ok(None);
            }
            if session.has_room(call, bytes)? {
                return action(session).map(Some);
            }
            session
                .serving()
                .need_room(call, bytes)?
                .iter()
                .try_for_each(|request| session.tell(request))?;
            Ok(None)
        };
        self.connection.until(|session| attempt(session).transpose()).await?
    }

    /// Waits for memory, unless the call is cancelled meanwhile.
    async fn borrow(&self, len: usize, timeout: Option<Duration>) -> Result<View> {
        let mut borrowed = pin!(loan::borrow(&self.connection, None, len, timeout));
        let mut cancelled =
            pin!(self.connection.until(|session| session.check_call(self.number()).err()));
        poll_fn(|context| match borrowed.as_mut().poll(context) {
            Poll::Pending => {
                cancelled.as_mut().poll(context).map(|why| Err(why.unwrap_or_else(|error| error)))
            }
            ready => ready,
        })
        .await
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        // It usually has ended.
        self.connection.change(|session| session.give_up_call(self.number()));
    }
}

impl fmt::Debug for Responder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Responder").field("request_id", &self.request_id()).finish_non_exhaustive()
    }
}
