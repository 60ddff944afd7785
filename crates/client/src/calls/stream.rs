//! The responses of one call.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use brokerd_protocol::error;

use crate::connection::{Connection, Failure, Next};
use crate::{Message, Result};

/// The responses of a call, in order, and then at most one error. Dropping it cancels the call.
///
/// A stream that is not read pauses, which frees its handler to serve others.
pub struct Stream {
    connection: Arc<Connection>,
    service: Arc<str>,
    id: u64,
    is_over: AtomicBool,
    detail: OnceLock<Box<[u8]>>,
}

impl Stream {
    pub(super) fn new(connection: &Arc<Connection>, service: &Arc<str>, id: u64) -> Self {
        Self {
            connection: Arc::clone(connection),
            service: Arc::clone(service),
            id,
            is_over: AtomicBool::new(false),
            detail: OnceLock::new(),
        }
    }

    /// The next response, or `None` after the last.
    #[inline]
    pub fn get(&self) -> Result<Option<Message>> {
        self.connection.block_on(self.get_async())
    }

    /// [`get`](Self::get) as a future. Dropping it loses no response.
    #[inline]
    pub async fn get_async(&self) -> Result<Option<Message>> {
        if self.is_over.load(Ordering::Relaxed) {
            return Ok(None);
        }
        let wait = Wait(self);
        let next = self.connection.until(|session| session.next(self.id)).await;
        std::mem::forget(wait);
        let end = match next {
            Ok(Next::Response(mut parcel)) => {
                return Ok(Some(Message::adopt(&self.connection, &mut parcel)));
            }
            Ok(Next::End(end)) => end,
            Err(error) => Err(error.into()),
        };
        self.is_over.store(true, Ordering::Relaxed);
        end.map(|()| None).map_err(|Failure { error, detail }| {
            let _ = self.detail.set(detail);
            error
        })
    }

    /// Waits up to `timeout` until [`get`](Self::get) would return at once, and says whether so.
    pub fn poll(&self, timeout: Duration) -> bool {
        self.connection.block_on(self.poll_async(Some(timeout)))
    }

    /// [`poll`](Self::poll) as a future.
    pub async fn poll_async(&self, timeout: Option<Duration>) -> bool {
        let end = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let ready = self.connection.until(|session| {
            let is_up = session.has_passed(end);
            let is_ready = session.poll_call(self.id);
            (is_ready || is_up).then_some(is_ready)
        });
        // A connection that has ended is for `get` to report.
        ready.await.unwrap_or(true)
    }

    /// Waits until [`get`](Self::get) would return at once.
    pub async fn ready_async(&self) {
        self.poll_async(None).await;
    }

    /// The one response of the call, once it has ended. None or several are an error.
    pub async fn single_async(&self) -> Result<Message> {
        let wrong = |what| {
            let service = &self.service;
            error!(
                Invalid,
                "service {service:?} gave {what}, where a call needs one; stream it instead"
            )
        };
        let response = self.get_async().await?.ok_or_else(|| wrong("no response"))?;
        if self.get_async().await?.is_some() {
            self.cancel();
            return Err(wrong("several responses"));
        }
        Ok(response)
    }

    /// Cancels the call and frees its unread responses. Unless the end has been read, the next
    /// [`get`](Self::get), in any thread, gives [`Cancelled`](crate::ErrorKind::Cancelled).
    pub fn cancel(&self) {
        self.connection.change(|session| session.cancel_call(self.id));
    }

    /// After [`HandlerFailed`](crate::ErrorKind::HandlerFailed): the detail that
    /// [`Responder::fail_with`](super::Responder::fail_with) sent.
    pub fn failure_detail(&self) -> &[u8] {
        self.detail.get().map_or(&[], |detail| detail)
    }
}

/// A wait for a response, which is dropped only if it is given up.
struct Wait<'s>(&'s Stream);

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        self.0.connection.change(|session| session.stop_waiting(self.0.id));
    }
}

impl Iterator for Stream {
    type Item = Result<Message>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        self.get().transpose()
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if !*self.is_over.get_mut() {
            self.connection.change(|session| session.drop_call(self.id));
        }
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").field("service", &self.service).finish_non_exhaustive()
    }
}
