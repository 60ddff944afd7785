//! Space in the arena that a producer fills in place.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use brokerd_protocol::{Block, Error, Handle, Payload, Request};

use crate::connection::{Connection, Pending};
use crate::hold::{Hold, View};
use crate::{Envelope, Result, bytes_of};

/// Borrows a block, which is meant for `queue` if there is one.
#[inline]
pub(crate) async fn borrow(
    connection: &Arc<Connection>,
    queue: Option<Handle>,
    len: usize,
    timeout: Option<Duration>,
) -> Result<View> {
    if let Some(spare) = take_spare(connection, len) {
        return Ok(spare);
    }
    let request = Request::Loan { sizes: vec![len as u64], queue, timeout };
    Ok(adopt(connection, connection.request(&request).await?.blocks()?[0]))
}

/// A block that was loaned ahead, if one is of about the right size.
#[inline(always)]
pub(crate) fn take_spare(connection: &Arc<Connection>, len: usize) -> Option<View> {
    let spare = connection.if_own(
        #[inline(always)]
        |session| session.take_spare(len as u64),
    )?;
    Some(adopt(connection, spare))
}

#[inline(always)]
pub(crate) fn adopt(connection: &Arc<Connection>, loan: Block) -> View {
    connection.arena().prepare(&loan);
    View::adopt(connection, loan)
}

/// What a put sends.
pub(crate) enum Load<'a> {
    /// Bytes, or a sealed object.
    Plain(Payload<'a>),
    /// The put takes over the hold on it, whatever the answer.
    Loan(View),
    /// A loan that stays the client's.
    Kept(&'a View),
}

/// A put that has been sent, with the answer that it has to wait for, if any.
pub(crate) struct Sent<'q>(pub Result<Option<Pending<'q>>>);

impl Sent<'_> {
    #[inline(always)]
    pub async fn finish(self) -> Result<()> {
        match self.0? {
            Some(pending) => pending.finish().await?.done(),
            None => Ok(()),
        }
    }

    #[inline(always)]
    pub fn wait(self) -> Result<()> {
        self.0?.map_or(Ok(()), Pending::wait_until_done)
    }
}

#[inline(always)]
pub(crate) fn send<'q>(
    queue: &'q Hold,
    envelope: &Envelope,
    load: Load<'_>,
    timeout: Option<Duration>,
) -> Sent<'q> {
    send_or_refer(queue, envelope, load, timeout, false)
}

/// With `or_chute`, the daemon may refer the put to the queue's chute.
#[inline(always)]
pub(crate) fn send_or_refer<'q>(
    queue: &'q Hold,
    envelope: &Envelope,
    load: Load<'_>,
    timeout: Option<Duration>,
    or_chute: bool,
) -> Sent<'q> {
    if let Err(error) = envelope.check() {
        return Sent(Err(error));
    }
    let (connection, queue) = (queue.connection(), queue.handle());
    let post = match &load {
        &Load::Plain(payload) => envelope.unchecked_post(payload, false),
        Load::Loan(view) => envelope.unchecked_post(Payload::Block(view.block()), false),
        Load::Kept(view) => envelope.unchecked_post(Payload::Block(view.block()), true),
    };
    let mut request = Request::Put { queue, post, timeout, ticket: None, or_chute };
    let awaited = connection.with(|session| session.put(&mut request));
    if let (Load::Loan(view), Ok(_)) = (load, &awaited) {
        view.hand_over();
    }
    Sent(awaited.map(|id| id.map(|id| connection.pending(id))))
}

/// Bytes of the arena to fill and [`send`](Self::send). Dropping the loan returns the space.
///
/// The bytes start out as whatever an earlier message left there. Sending consumes the loan, so
/// writing afterwards does not compile:
///
/// ```compile_fail,E0382
/// # let queue = brokerd_client::Client::connect_default()?.queue("frames")?;
/// let mut loan = queue.loan(1024)?;
/// loan.send()?;
/// loan[0] = 1;
/// # brokerd_client::Result::<()>::Ok(())
/// ```
pub struct Loan {
    view: View,
    queue: Arc<Hold>,
    envelope: Envelope,
}

bytes_of!(mut Loan.view);

impl Loan {
    #[inline]
    pub(crate) fn new(view: View, queue: Arc<Hold>) -> Self {
        Self { view, queue, envelope: Envelope::new() }
    }

    /// Shortens the payload to `len` bytes, if it is longer.
    pub fn truncate(&mut self, len: usize) {
        self.view.truncate(len);
    }

    /// Sets what travels with the payload.
    pub fn set_envelope(&mut self, envelope: Envelope) {
        self.envelope = envelope;
    }

    /// Puts the payload on the queue that lent it, and waits for room there.
    #[inline]
    pub fn send(self) -> Result<()> {
        let Self { view, queue, envelope } = self;
        send(&queue, &envelope, Load::Loan(view), None).wait()
    }

    /// [`send`](Self::send) without waiting. The error gives the loan back.
    pub fn try_send(self) -> Result<(), SendError> {
        self.send_timeout(Duration::ZERO)
    }

    /// [`send`](Self::send) with a limit on the wait. The error gives the loan back.
    pub fn send_timeout(self, timeout: Duration) -> Result<(), SendError> {
        let connection = Arc::clone(self.view.connection());
        connection.block_on(self.send_async(Some(timeout)))
    }

    /// [`send`](Self::send) as a future. If it is dropped, the payload may or may not be sent.
    pub async fn send_async(self, timeout: Option<Duration>) -> Result<(), SendError> {
        match self.send_and_keep(timeout).await {
            Ok(()) => Ok(()),
            Err(error) => Err(SendError { error, loan: Box::new(self) }),
        }
    }

    /// Sends the payload, but keeps its block from being reused until the loan is dropped.
    ///
    /// This is for bindings to languages in which a pointer to the loan can outlive its sending.
    ///
    /// # Safety
    /// Unless this returns an error, the consumer owns the bytes and may write to them. The caller
    /// must not dereference the loan or send it again, nor write through a pointer to it.
    #[allow(unsafe_code)]
    pub async unsafe fn send_in_place(&self, timeout: Option<Duration>) -> Result<()> {
        self.send_and_keep(timeout).await
    }

    async fn send_and_keep(&self, timeout: Option<Duration>) -> Result<()> {
        send(&self.queue, &self.envelope, Load::Kept(&self.view), timeout).finish().await
    }
}

/// A loan that was not sent, and why.
#[derive(Debug)]
pub struct SendError {
    error: Error,
    loan: Box<Loan>,
}

impl SendError {
    /// Why it was not sent.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The loan, as it was filled.
    pub fn into_loan(self) -> Loan {
        *self.loan
    }
}

impl From<SendError> for Error {
    fn from(failure: SendError) -> Self {
        failure.error
    }
}

impl fmt::Display for SendError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl std::error::Error for SendError {}
