//! Taking requests.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use brokerd_protocol::{Error, ErrorKind, Request, error};

use super::{Responder, Service};
use crate::connection::{Connection, Deadline, Notice, Session};
use crate::{Message, Result, blocking_forms};

/// A longer grace period is cut to this, which any clock can still add.
const LONGEST_GRACE: Duration = Duration::from_secs(100 * 365 * 86_400);

/// What can be chosen about a handler.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ServeOptions {
    sequence_idle: Option<Duration>,
    about: String,
}

impl ServeOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// How long a sequence of this handler's may go without a request. A minute by default.
    #[must_use]
    pub fn sequence_idle(self, idle: Duration) -> Self {
        Self { sequence_idle: Some(idle), ..self }
    }

    /// Describes the service to those who [ask](Service::info).
    #[must_use]
    pub fn about(self, about: &str) -> Self {
        Self { about: about.into(), ..self }
    }
}

/// One of a service's handlers. It is free for as long as it waits for a request.
///
/// ```no_run
/// let client = brokerd_client::Client::connect_default()?;
/// let handler = client.service("shout").handler()?;
/// loop {
///     let (request, responder) = handler.accept()?;
///     // This fails if the call has been cancelled meanwhile.
///     let _ = responder.reply(request.to_ascii_uppercase());
/// }
/// # brokerd_client::Result::<()>::Ok(())
/// ```
///
/// Threads and tasks may share a handler, to serve several requests at once. Dropping it
/// [retires](Self::retire) it.
pub struct Handler {
    connection: Arc<Connection>,
    number: u64,
}

/// What a free handler is to do next.
#[derive(Debug)]
#[non_exhaustive]
pub enum Work {
    /// Begin these calls. There is at least one.
    Requests(Vec<(Message, Responder)>),
    /// Go on with the [paused](Responder::pause) call of this [number](Responder::number).
    Resume(u64),
    /// Forget the sequence with this id, which has been idle for too long.
    Expired(String),
}

impl Service {
    /// Registers a handler of this service.
    pub fn handler(&self) -> Result<Handler> {
        self.handler_with(&ServeOptions::new())
    }

    /// [`handler`](Self::handler) with options.
    pub fn handler_with(&self, options: &ServeOptions) -> Result<Handler> {
        self.register(options, false)
    }

    pub(super) fn register(&self, options: &ServeOptions, loading: bool) -> Result<Handler> {
        let &ServeOptions { sequence_idle, ref about } = options;
        let request = Request::Serve { service: self.name(), sequence_idle, about, loading };
        let number = self.connection.call(&request)?.value()?;
        self.connection.with(|session| {
            session.serving().add_handler(number);
            Ok(())
        })?;
        Ok(Handler { connection: Arc::clone(&self.connection), number })
    }
}

impl Handler {
    pub(super) fn connection(&self) -> &Connection {
        &self.connection
    }

    blocking_forms! {
        /// Begins the next call. Until this returns, the request can still go to another handler.
        accept, try_accept, accept_timeout = accept_async() -> (Message, Responder)
    }

    /// [`accept`](Self::accept) as a future.
    pub async fn accept_async(&self, timeout: Option<Duration>) -> Result<(Message, Responder)> {
        let mut requests = self.accept_many_async(1, Duration::ZERO, timeout).await?;
        requests.pop().ok_or_else(|| error!(Protocol, "the daemon answered without a request"))
    }

    blocking_forms! {
        /// Begins up to `count` calls, waiting for more until the oldest has been queued for
        /// `delay`.
        accept_many, try_accept_many, accept_many_timeout = accept_many_async(count: usize, delay: Duration) -> Vec<(Message, Responder)>
    }

    /// [`accept_many`](Self::accept_many) as a future.
    pub async fn accept_many_async(
        &self,
        count: usize,
        delay: Duration,
        timeout: Option<Duration>,
    ) -> Result<Vec<(Message, Responder)>> {
        let deadline = Deadline::after(timeout);
        loop {
            if let Some(Work::Requests(requests)) = self.ask(count, delay, deadline, false).await? {
                return Ok(requests);
            }
        }
    }

    /// [`accept_many`](Self::accept_many) for a handler that pauses calls or keeps sequences.
    pub fn work(&self, count: usize, delay: Duration) -> Result<Work> {
        self.connection.block_on(self.work_async(count, delay))
    }

    /// [`work`](Self::work) as a future. Dropping it loses nothing.
    pub async fn work_async(&self, count: usize, delay: Duration) -> Result<Work> {
        loop {
            if let Some(work) = self.take_notice()? {
                return Ok(work);
            }
            match self.ask(count, delay, Deadline::after(None), true).await {
                Ok(Some(work)) => return Ok(work),
                Ok(None) => {}
                Err(error) if is_retirement(&error) => {
                    return self.await_notice().await?.ok_or(error);
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Work other than requests, if there is any now. It fails once a grace period is over.
    pub(super) fn take_notice(&self) -> Result<Option<Work>> {
        self.connection.with(|session| {
            session.catch_up();
            if self.is_out_of_time(session) {
                return Err(error!(ShutDown, "the handler's grace period is over"));
            }
            Ok(session.serving().take_notice(self.number).map(Work::from))
        })
    }

    fn is_out_of_time(&self, session: &mut Session) -> bool {
        session.serving().drains_until(self.number).is_some_and(|due| due <= Instant::now())
    }

    /// The work of a handler that gets no more requests. `None` unless it is draining, and has both
    /// calls and time left.
    async fn await_notice(&self) -> Result<Option<Work>> {
        let look = |session: &mut Session| {
            let due = session.serving().drains_until(self.number);
            if due.is_none() || session.has_passed(due) || !session.serving().has_calls(self.number)
            {
                return Some(None);
            }
            session.serving().take_notice(self.number).map(|notice| Some(notice.into()))
        };
        self.connection.until(look).await
    }

    /// Begins up to `count` of the calls that wait now, for the free places of a running batch.
    ///
    /// There may be none, as when the handler has been retired.
    pub fn admit(&self, count: usize) -> Result<Vec<(Message, Responder)>> {
        self.connection.block_on(self.admit_async(count))
    }

    /// [`admit`](Self::admit) as a future, which waits only for the daemon's answer.
    pub async fn admit_async(&self, count: usize) -> Result<Vec<(Message, Responder)>> {
        if count == 0 {
            return Ok(Vec::new());
        }
        match self.accept_many_async(count, Duration::ZERO, Some(Duration::ZERO)).await {
            Err(error) if error.kind() == ErrorKind::Empty || is_retirement(&error) => {
                Ok(Vec::new())
            }
            admitted => admitted,
        }
    }

    /// The next sequence that has [expired](Work::Expired), for a handler that does not wait for
    /// [`work`](Self::work) while its batch runs.
    pub fn take_expired(&self) -> Option<String> {
        self.connection.if_own(|session| session.serving().take_expired(self.number))
    }

    /// `None` if the daemon took its answer back because another handler was quicker.
    async fn ask(
        &self,
        count: usize,
        delay: Duration,
        deadline: Deadline,
        heeds_notices: bool,
    ) -> Result<Option<Work>> {
        let (connection, count) = (&self.connection, u32::try_from(count).unwrap_or(u32::MAX));
        let id = connection
            .with(|session| session.accept(self.number, count, delay, deadline.remaining()))?;
        let _accept = Accept { connection, id };
        let mut notice = None;
        let requests = connection.until(|session| {
            if heeds_notices {
                session.watch_notices();
                notice = session.serving().take_notice(self.number);
            }
            if notice.is_some() { Some(Ok(Vec::new())) } else { session.take_requests(id) }
        });
        let requests: Vec<_> = (requests.await??.into_iter())
            .map(|(mut parcel, call)| {
                (Message::adopt(connection, &mut parcel), Responder::new(connection, call))
            })
            .collect();
        Ok(if requests.is_empty() {
            notice.map(Work::from)
        } else {
            Some(Work::Requests(requests))
        })
    }

    /// Whether a paused call could go on. One that is being served may then want to take turns.
    pub fn has_resumable(&self) -> bool {
        self.connection
            .with(|session| Ok(session.serving().has_resumed(self.number)))
            .unwrap_or(false)
    }

    /// Whether the call that is being served has to make way for another, or for the handler's end.
    pub(super) fn must_yield(&self) -> bool {
        let look = |session: &mut Session| {
            Ok(session.serving().has_resumed(self.number) || self.is_out_of_time(session))
        };
        self.connection.with(look).unwrap_or(false)
    }

    /// Waits until one of its calls is cancelled, and gives the call's [number](Responder::number).
    pub async fn cancelled_async(&self) -> Result<u64> {
        self.connection.until(|session| session.serving().take_cancelled(self.number)).await
    }

    /// Takes no more requests. Accepts that wait, in any thread, fail with
    /// [`ShutDown`](crate::ErrorKind::ShutDown), and later ones with
    /// [`Stale`](crate::ErrorKind::Stale). Calls that have been begun go on.
    pub fn retire(&self) {
        // If the connection has ended, so has the handler.
        let _ = self.connection.with(|session| {
            if session.serving().drains_until(self.number).is_some() {
                session.drain_handler(self.number, Instant::now());
            }
            session.tell(&Request::Unserve { handler: self.number, grace: None })
        });
    }

    /// [Retires](Self::retire) the handler once its open sequences have ended, and until then takes
    /// only their requests. This returns at once.
    ///
    /// [`serve`](Self::serve), [`serve_batches`](Self::serve_batches) and [`work`](Self::work) go on
    /// until the last call has ended too. All of that lasts for at most `grace`, or until `retire`.
    pub fn drain(&self, grace: Duration) {
        let grace = grace.min(LONGEST_GRACE);
        let _ = self.connection.with(|session| {
            session.drain_handler(self.number, Instant::now() + grace);
            session.tell(&Request::Unserve { handler: self.number, grace: Some(grace) })
        });
    }
}

/// Whether a wait for requests has failed because its handler has been retired.
pub(super) fn is_retirement(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::ShutDown | ErrorKind::Stale)
}

impl From<Notice> for Work {
    fn from(notice: Notice) -> Self {
        match notice {
            Notice::Resumed(call) => Self::Resume(call),
            Notice::Expired(sequence) => Self::Expired(sequence),
        }
    }
}

/// An accept under way. Dropping it gives back what it brought and was not taken.
struct Accept<'c> {
    connection: &'c Connection,
    id: u64,
}

impl Drop for Accept<'_> {
    fn drop(&mut self) {
        self.connection.change(|session| session.end_accept(self.id));
    }
}

impl Drop for Handler {
    fn drop(&mut self) {
        self.retire();
        self.connection.change(|session| session.serving().remove_handler(self.number));
    }
}

impl fmt::Debug for Handler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Handler").field(&self.number).finish()
    }
}
