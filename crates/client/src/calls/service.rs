//! The caller's handle on a service, and sending a request.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use brokerd_protocol::calls::{self, Terms, max_calls};
use brokerd_protocol::limits::MAX_INLINE_BYTES;
use brokerd_protocol::{ErrorKind, Payload, Request, error};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Stream;
use crate::connection::{Connection, Deadline, Step, due_after, unanswered};
use crate::envelope::in_one_piece;
use crate::view::View;
use crate::{Client, Envelope, Message, Outgoing, Result, ServiceInfo};

/// A service by its name, and the terms on which to call it.
///
/// ```no_run
/// # use std::time::Duration;
/// let client = brokerd_client::Client::connect_default()?;
/// let speech = client.service("speech").deadline(Duration::from_secs(30));
/// for chunk in speech.stream("Good morning")? {
///     println!("{} bytes", chunk?.len());
/// }
/// # brokerd_client::Result::<()>::Ok(())
/// ```
#[derive(Clone)]
pub struct Service {
    pub(super) connection: Arc<Connection>,
    name: Arc<str>,
    request_id: Option<Arc<str>>,
    deadline: Option<Duration>,
    handler_wait: Option<Duration>,
    max_items: Option<u64>,
    max_bytes: Option<u64>,
    step: Option<Step>,
}

/// How the responses of a call will be read.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reader {
    /// Whenever the program likes, so that waiting for its other calls to end might be for ever.
    Stream,
    AtOnce,
    Channel(u64),
}

impl Client {
    /// The service with this name. It need not have a handler yet.
    pub fn service(&self, name: &str) -> Service {
        Service {
            connection: Arc::clone(self.connection()),
            name: name.into(),
            request_id: None,
            deadline: None,
            handler_wait: None,
            max_items: None,
            max_bytes: None,
            step: None,
        }
    }

    /// A service with a [name](Service::name) that nobody else has, for a program and its workers.
    pub fn private_service(&self) -> Result<Service> {
        let number = self.connection().with(|session| Ok(session.next_id()))?;
        Ok(self.service(&format!("private.{}.{number}", self.connection().welcome.client)))
    }
}

impl Service {
    /// What [`Client::service`] finds it by.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its handlers and backlog, or [`NotFound`](ErrorKind::NotFound) if it has neither.
    pub fn info(&self) -> Result<ServiceInfo> {
        self.connection.call(&Request::DescribeService { service: &self.name })?.report()
    }

    /// [`info`](Self::info) as a future.
    pub async fn info_async(&self) -> Result<ServiceInfo> {
        self.connection.request(&Request::DescribeService { service: &self.name }).await?.report()
    }

    /// Cancels a call that has not ended after this long. It then gives
    /// [`TimedOut`](ErrorKind::TimedOut), after the responses that came in time.
    #[must_use]
    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline: Some(deadline), ..self }
    }

    /// How long a request waits while the service has no handler, before it gives
    /// [`NoHandler`](ErrorKind::NoHandler). Five seconds by default.
    #[must_use]
    pub fn handler_wait(self, wait: Duration) -> Self {
        Self { handler_wait: Some(wait), ..self }
    }

    /// Labels requests, for their handlers and for a [`Channel`](super::Channel)'s answers.
    #[must_use]
    pub fn request_id(self, id: &str) -> Self {
        Self { request_id: Some(id.into()), ..self }
    }

    /// Pauses a stream while it has this many unread responses. 256 by default.
    #[must_use]
    pub fn max_items(self, items: u64) -> Self {
        Self { max_items: Some(items), ..self }
    }

    /// Pauses a stream while it has this many unread bytes. By default that is 8 MiB, or one part
    /// in 32 of a small arena.
    #[must_use]
    pub fn max_bytes(self, bytes: u64) -> Self {
        Self { max_bytes: Some(bytes), ..self }
    }

    /// Makes requests [steps](Step) of a sequence.
    #[must_use]
    pub fn sequence(self, id: &str, start: bool, end: bool) -> Self {
        Self { step: Some(Step { sequence: id.into(), start, end }), ..self }
    }

    /// Sends a request and returns its one response. None or several are an error.
    pub fn call(&self, request: impl Outgoing) -> Result<Message> {
        self.connection.block_on(self.call_async(request))
    }

    /// [`call`](Self::call) as a future. Dropping it cancels the call.
    pub async fn call_async(&self, request: impl Outgoing) -> Result<Message> {
        self.start_call_async(request).await?.single_async().await
    }

    /// [`call`](Self::call) with a request and a response in MessagePack.
    pub fn call_value<T: DeserializeOwned>(
        &self,
        request: &(impl Serialize + ?Sized),
    ) -> Result<T> {
        self.connection.block_on(self.call_value_async(request))
    }

    /// [`call_value`](Self::call_value) as a future. Dropping it cancels the call.
    pub async fn call_value_async<T: DeserializeOwned>(
        &self,
        request: &(impl Serialize + ?Sized),
    ) -> Result<T> {
        self.call_async(Envelope::new().wrap_value(request)?).await?.value()
    }

    /// The first half of [`call_async`](Self::call_async), of which [`Stream::single_async`] is the
    /// second. At the limit on a client's calls this waits, where [`stream`](Self::stream) fails.
    pub async fn start_call_async(&self, request: impl Outgoing) -> Result<Stream> {
        Ok(Stream::new(&self.connection, &self.name, self.send(request, Reader::AtOnce).await?))
    }

    /// Sends a request, and returns its responses as they come. Only a full arena makes it wait.
    pub fn stream(&self, request: impl Outgoing) -> Result<Stream> {
        self.connection.block_on(self.stream_async(request))
    }

    /// [`stream`](Self::stream) as a future. If it is dropped, nothing has been sent.
    pub async fn stream_async(&self, request: impl Outgoing) -> Result<Stream> {
        Ok(Stream::new(&self.connection, &self.name, self.send(request, Reader::Stream).await?))
    }

    /// Sends a request in the poll that returns its id.
    pub(super) async fn send(&self, request: impl Outgoing, reader: Reader) -> Result<u64> {
        let small;
        let due = due_after(self.deadline);
        let (deadline, mut loan) = (Deadline::after(self.deadline), None);
        let payload = if request.size() <= MAX_INLINE_BYTES {
            small = in_one_piece(&request);
            Payload::Bytes(&small)
        } else {
            let view = loan.insert(self.borrow(request.size() as u64).await?);
            request.write_to(view.bytes_mut());
            Payload::Block(view.block())
        };
        let channel = match reader {
            Reader::Channel(id) => Some((id, self.request_id.clone().unwrap_or_default())),
            _ => None,
        };
        let terms = Terms {
            deadline: None,
            request_id: self.request_id.as_deref().unwrap_or_default(),
            eager: channel.is_some(),
            handler_wait: self.handler_wait,
            max_items: self.max_items,
            max_bytes: self.max_bytes,
            step: (self.step.as_ref()).map(|step| calls::Step {
                sequence: &step.sequence,
                start: step.start,
                end: step.end,
            }),
        };
        let post = request.envelope().post(payload)?;
        let mut frame = Request::Call { service: &self.name, post, terms: terms.into() };
        // At the limit, the daemon refuses a stream and a call with a deadline.
        let limit = match reader == Reader::Stream || self.deadline.is_some() {
            true => usize::MAX,
            false => max_calls(self.connection.budget()),
        };
        let sent = (self.connection).until(|session| {
            if !session.make_room() {
                return session.has_passed(due).then(|| Err(unanswered(ErrorKind::TimedOut)));
            }
            if let Request::Call { terms, .. } = &mut frame {
                terms.deadline = deadline.remaining();
            }
            session.calling().has_room(limit).then(|| session.call(&frame, channel.clone(), due))
        });
        let id = sent.await??;
        if let Some(loan) = loan {
            loan.hand_over();
        }
        Ok(id)
    }

    async fn borrow(&self, size: u64) -> Result<View> {
        let connection = &self.connection;
        if let Some(block) = connection.with(|session| Ok(session.take_spare(size)))? {
            return Ok(View::loaned(connection, block));
        }
        match connection.request(&Request::LoanForCall { size, timeout: self.deadline }).await {
            Err(error) if error.is_unanswered() => Err(unanswered(ErrorKind::TimedOut)),
            Err(error) if error.kind() == ErrorKind::Full => Err(error!(
                TimedOut,
                "the call to service {:?} has outlived its deadline: {error}", self.name
            )),
            reply => Ok(View::loaned(connection, reply?.blocks()?[0])),
        }
    }
}

impl fmt::Debug for Service {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Service").field("name", &self.name).finish_non_exhaustive()
    }
}
