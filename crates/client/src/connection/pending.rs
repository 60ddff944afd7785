//! Awaiting the daemon's answer to a request.

use std::time::Duration;

use brokerd_protocol::{ErrorKind, Request};

use super::deadline::{due_after, unanswered};
use super::interest::Interest;
use super::reply::Reply;
use super::shared::Connection;
use crate::Result;

impl Connection {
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
            self.connection.change(|session| session.abandon(self.id));
        }
    }
}
