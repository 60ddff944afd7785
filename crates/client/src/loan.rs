//! Space in the arena that a producer fills in place.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, mem};

use brokerd_protocol::{Block, Error, ErrorKind, Handle, Payload, Request};

use crate::connection::{Connection, Deadline, Pending};
use crate::hold::Hold;
use crate::queue::direct;
use crate::view::View;
use crate::{CopyOnWrite, Envelope, Result, bytes_of, out_of_line};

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
    View::loaned(connection, loan)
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
    #[inline]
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

/// With `or_direct`, such a message would have been put at the queue's direct ring if it could.
#[inline(always)]
pub(crate) fn send<'q>(
    queue: &'q Hold,
    envelope: &Envelope,
    load: Load<'_>,
    timeout: Option<Duration>,
    or_direct: bool,
) -> Sent<'q> {
    if let Err(error) = envelope.check() {
        return Sent(Err(error));
    }
    let (connection, queue) = (queue.connection(), queue.handle());
    let post = match &load {
        &Load::Plain(payload) => envelope.unchecked_post(payload, false),
        Load::Loan(view) => envelope.unchecked_post(Payload::Block(view.block()), false),
        Load::Kept(view) => {
            // Or it could be given back to its direct ring before the daemon has read the frame.
            view.stub().into_iter().for_each(|stub| connection.surrender(stub));
            envelope.unchecked_post(Payload::Block(view.block()), true)
        }
    };
    let mut request = Request::Put { queue, post, timeout, ticket: None, or_direct };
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
    body: Body,
    queue: Arc<Hold>,
    envelope: Envelope,
}

bytes_of!(mut Loan.body);

/// A loan's bytes.
enum Body {
    /// A copy, once it has been written to after a send that failed.
    Owned(Box<[u8]>),
    View(View),
}

impl Body {
    #[inline]
    fn view(&self) -> Option<&View> {
        match self {
            Self::Owned(_) => None,
            Self::View(view) => Some(view),
        }
    }

    #[inline]
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Owned(bytes) => bytes,
            Self::View(view) => view.bytes(),
        }
    }

    /// Copies the payload first, if it is shared.
    #[inline]
    fn bytes_mut(&mut self) -> &mut [u8] {
        if self.view().is_some_and(View::is_shared) {
            *self = Self::Owned(self.bytes().into());
        }
        match self {
            Self::Owned(bytes) => bytes,
            Self::View(view) => view.bytes_mut(),
        }
    }

    fn truncate(&mut self, len: usize) {
        match self {
            Self::Owned(bytes) => *bytes = mem::take(bytes).into_iter().take(len).collect(),
            Self::View(view) => view.truncate(len),
        }
    }
}

impl Loan {
    #[inline]
    pub(crate) fn new(view: View, queue: Arc<Hold>) -> Self {
        Self { body: Body::View(view), queue, envelope: Envelope::new() }
    }

    /// Shortens the payload to `len` bytes, if it is longer.
    pub fn truncate(&mut self, len: usize) {
        self.body.truncate(len);
    }

    /// Sets what travels with the payload.
    pub fn set_envelope(&mut self, envelope: Envelope) {
        self.envelope = envelope;
    }

    /// Puts the payload on the queue that lent it, and waits for room there.
    #[inline]
    pub fn send(self) -> Result<()> {
        let (queue, envelope) = (&self.queue, &self.envelope);
        match (self.body.view().map(|view| direct::try_send(queue, envelope, view)), self.body) {
            (Some(Ok(())), Body::View(view)) => {
                view.hand_over();
                Ok(())
            }
            (Some(Err(refusal)), Body::View(view)) if direct::is_final(refusal) => {
                let or_direct = direct::suits(envelope, view.bytes().len());
                send(queue, envelope, Load::Loan(view), None, or_direct).wait()
            }
            (_, body) => out_of_line(|| {
                let connection = Arc::clone(self.queue.connection());
                connection.block_on(
                    Self { body, queue: self.queue, envelope: self.envelope }.send_or_discard(None),
                )
            }),
        }
    }

    /// [`send`](Self::send) without waiting. The error gives the loan back.
    pub fn try_send(self) -> Result<(), SendError> {
        self.send_timeout(Duration::ZERO)
    }

    /// [`send`](Self::send) with a limit on the wait. The error gives the loan back.
    pub fn send_timeout(self, timeout: Duration) -> Result<(), SendError> {
        let connection = Arc::clone(self.queue.connection());
        connection.block_on(self.send_async(Some(timeout)))
    }

    /// [`send`](Self::send) as a future. If it is dropped, the payload may or may not be sent.
    pub async fn send_async(mut self, timeout: Option<Duration>) -> Result<(), SendError> {
        let deadline = Deadline::after(timeout);
        let sent = match self.send_at_ring(deadline).await {
            Ok(false) => self.send_and_keep(deadline.remaining(), self.suits_ring().await).await,
            sent => sent.map(drop),
        };
        let Err(error) = sent else { return Ok(()) };
        // After any error but a full queue's, a consumer may be reading the block.
        if let Body::View(view) = &mut self.body
            && error.kind() != ErrorKind::Full
        {
            view.share();
        }
        Err(SendError { error, loan: Box::new(self) })
    }

    /// [`send_async`](Self::send_async) for a caller that does not want the loan back.
    ///
    /// The consumer can then always write to the payload without a copy.
    pub async fn send_or_discard(mut self, timeout: Option<Duration>) -> Result<()> {
        let deadline = Deadline::after(timeout);
        if self.send_at_ring(deadline).await? {
            return Ok(());
        }
        let (timeout, or_direct) = (deadline.remaining(), self.suits_ring().await);
        match self.body {
            Body::View(view) => {
                send(&self.queue, &self.envelope, Load::Loan(view), timeout, or_direct)
                    .finish()
                    .await
            }
            Body::Owned(_) => self.send_and_keep(timeout, or_direct).await,
        }
    }

    /// Whether such a loan would be one of the queue's direct ring, if that had a block for it.
    async fn suits_ring(&self) -> bool {
        direct::suits(&self.envelope, self.len()) && self.queue.connection().is_blocked_on().await
    }

    /// False if it is for the daemon. After true, the loan has no bytes any more.
    async fn send_at_ring(&mut self, deadline: Deadline) -> Result<bool> {
        let (queue, Body::View(view)) = (&self.queue, &self.body) else { return Ok(false) };
        let is_sent =
            direct::persist(queue, deadline, || direct::try_send(queue, &self.envelope, view))
                .await?
                .is_some();
        if is_sent
            && let Body::View(view) = mem::replace(&mut self.body, Body::Owned(Box::default()))
        {
            view.hand_over();
        }
        Ok(is_sent)
    }

    /// Sends the payload, and keeps its bytes as they are until the loan is dropped.
    ///
    /// This is for bindings to languages in which a pointer to the loan can outlive its sending.
    ///
    /// # Safety
    /// A consumer may be reading the bytes from now on, so the caller must not write to them.
    #[allow(unsafe_code)]
    pub async unsafe fn send_in_place(&self, timeout: Option<Duration>) -> Result<()> {
        self.send_and_keep(timeout, false).await
    }

    /// See [`Message::copy_on_write`](crate::Message::copy_on_write).
    ///
    /// # Safety
    /// The result must be dropped before the loan is dropped, consumed or written to.
    #[allow(unsafe_code)]
    pub unsafe fn copy_on_write(&self) -> Option<CopyOnWrite> {
        CopyOnWrite::of(self.body.view()?)
    }

    /// The daemon delivers a block that its producer still holds as shared, so nobody writes to it.
    async fn send_and_keep(&self, timeout: Option<Duration>, or_direct: bool) -> Result<()> {
        let (queue, deadline) = (&self.queue, Deadline::after(timeout));
        let load = match &self.body {
            Body::View(view) => Load::Kept(view),
            Body::Owned(bytes) => {
                let lender = Some(queue.handle());
                let mut view = borrow(queue.connection(), lender, bytes.len(), timeout).await?;
                view.bytes_mut().copy_from_slice(bytes);
                Load::Loan(view)
            }
        };
        send(queue, &self.envelope, load, deadline.remaining(), or_direct).finish().await
    }
}

/// A loan whose send failed, and why. After `Disconnected` it may have arrived all the same.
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

    /// The loan, as it was filled. If it may have arrived, the first write to it makes a copy.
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
