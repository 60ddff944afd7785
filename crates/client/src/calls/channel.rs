//! Many calls in flight, read in one place.

use std::fmt;
use std::sync::Arc;

use brokerd_protocol::{Error, error};

use super::Service;
use super::service::Reader;
use crate::connection::{Connection, Failure, Next};
use crate::{Client, Message, Outgoing, Result};

/// Sends requests without waiting for their responses, and gives all responses as they come.
///
/// A call that fails leaves the others alone. Dropping the channel cancels them all.
pub struct Channel {
    connection: Arc<Connection>,
    id: u64,
}

/// Something that has come for one of a channel's calls.
#[derive(Debug)]
#[non_exhaustive]
pub struct Answer {
    /// What [`Channel::send`] returned.
    pub call: u64,
    /// The call's [request id](Service::request_id), which need not be unique.
    pub request_id: Arc<str>,
    /// What has come.
    pub progress: Progress,
}

/// A call gives any number of responses, and then either its end or its failure.
#[derive(Debug)]
pub enum Progress {
    /// The next response.
    Response(Message),
    /// There are no more.
    End,
    /// It failed or was cancelled.
    Failed {
        /// Why.
        error: Error,
        /// What [`Responder::fail_with`](super::Responder::fail_with) sent, if anything.
        detail: Box<[u8]>,
    },
}

impl Client {
    /// Opens a channel, for calls to any services.
    pub fn channel(&self) -> Result<Channel> {
        let id = self.connection().with(|session| Ok(session.open_channel()))?;
        Ok(Channel { connection: Arc::clone(self.connection()), id })
    }
}

impl Channel {
    /// Sends a request, and returns the number of its call.
    ///
    /// It waits only while the arena is full, or this client is at its limit of calls. Those count
    /// until their ends have been read, so a thread that sends that many must not be the reader.
    pub fn send(&self, service: &Service, request: impl Outgoing) -> Result<u64> {
        self.connection.block_on(self.send_async(service, request))
    }

    /// [`send`](Self::send) as a future. If it is dropped, nothing has been sent.
    pub async fn send_async(&self, service: &Service, request: impl Outgoing) -> Result<u64> {
        if !Arc::ptr_eq(&service.connection, &self.connection) {
            return Err(error!(
                Invalid,
                "the service and the channel belong to different clients; open both through one"
            ));
        }
        service.send(request, Reader::Channel(self.id)).await
    }

    /// The next answer, or `None` once the channel is [closed](Self::close) and every call has
    /// ended.
    pub fn get(&self) -> Result<Option<Answer>> {
        self.connection.block_on(self.get_async())
    }

    /// [`get`](Self::get) as a future. Dropping it loses no answer.
    pub async fn get_async(&self) -> Result<Option<Answer>> {
        let next = self.connection.until(|session| session.next_of_channel(self.id)).await?;
        Ok(next.map(|(call, request_id, next)| {
            let progress = match next {
                Next::Response(mut parcel) => {
                    Progress::Response(Message::adopt(&self.connection, &mut parcel))
                }
                Next::End(Ok(())) => Progress::End,
                Next::End(Err(Failure { error, detail })) => Progress::Failed { error, detail },
            };
            Answer { call, request_id, progress }
        }))
    }

    /// Cancels a call whose end has not been read. Its next answer is its last, and says so.
    pub fn cancel(&self, call: u64) {
        self.connection.change(|session| {
            if session.calling().is_of_channel(self.id, call) {
                session.cancel_call(call);
            }
        });
    }

    /// [Cancels](Self::cancel) every call. The channel stays usable.
    pub fn cancel_all(&self) {
        // The newest first, or each would start as the one before it makes way.
        self.connection.change(|session| {
            session
                .calling()
                .calls_of(self.id)
                .into_iter()
                .rev()
                .for_each(|call| session.cancel_call(call));
        });
    }

    /// Refuses further requests. Those that have been sent go on.
    pub fn close(&self) {
        self.connection.change(|session| session.close_channel(self.id));
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.connection.change(|session| session.drop_channel(self.id));
    }
}

impl fmt::Debug for Channel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Channel").finish_non_exhaustive()
    }
}
