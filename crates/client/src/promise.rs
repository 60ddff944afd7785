//! Storing values: at once, or as a promise that is kept later.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use brokerd_protocol::limits::{MAX_BATCH, MAX_INLINE_BYTES};
use brokerd_protocol::tasks::{Fulfilment, Value};
use brokerd_protocol::{ErrorKind, Payload, Post, Request, error};
use serde::Serialize;

use crate::claim::shorten;
use crate::connection::{Connection, Deadline, Reply, unanswered};
use crate::envelope::in_one_piece;
use crate::view::View;
use crate::{Client, Envelope, Hold, Outgoing, Ref, Result, blocking_forms, loan};

/// A payload that is ready for a frame.
pub(crate) struct Staged<'a> {
    envelope: &'a Envelope,
    bytes: Cow<'a, [u8]>,
    loan: Option<View>,
}

impl<'a> Staged<'a> {
    pub async fn new(
        connection: &Arc<Connection>,
        item: &'a impl Outgoing,
        timeout: Option<Duration>,
    ) -> Result<Self> {
        let envelope = item.envelope();
        let Post { headers, priority, delay, ttl, refs, .. } = envelope.post(Payload::default())?;
        if !headers.encoded().is_empty() || priority != 0 || !delay.is_zero() || ttl.is_some() {
            return Err(error!(
                Invalid,
                "only a message on a queue has headers, a priority, a delay or a ttl; leave them out"
            ));
        }
        if refs.len() > MAX_BATCH {
            let len = refs.len();
            return Err(error!(
                Limit,
                "a value with {len} references is over the limit of {MAX_BATCH}; store some in lists"
            ));
        }
        if item.size() <= MAX_INLINE_BYTES {
            return Ok(Self { envelope, bytes: in_one_piece(item), loan: None });
        }
        let mut loan = loan::borrow(connection, None, item.size(), timeout).await?;
        item.write_to(loan.bytes_mut());
        Ok(Self { envelope, bytes: Cow::default(), loan: Some(loan) })
    }

    pub fn value(&self) -> Result<Value<'_>> {
        let block = self.loan.as_ref().map(|loan| Payload::Block(loan.block()));
        let Post { payload, encoding, refs, .. } =
            self.envelope.post(block.unwrap_or(Payload::Bytes(&self.bytes)))?;
        Ok(Value { payload, encoding, refs })
    }

    /// The request that named the loan has taken it over.
    pub fn hand_over(self) {
        self.loan.into_iter().for_each(View::hand_over);
    }
}

/// Sends a request whose errors the daemon also reports through the references that it names.
///
/// The returned future waits only while the ring is full, and without rings, where nothing else
/// orders the request before what other processes do next.
pub(crate) fn post<'c>(
    connection: &'c Connection,
    request: &Request<'_>,
    timeout: Option<Duration>,
) -> Result<impl Future<Output = Result<()>> + use<'c>> {
    let (asked, is_flushed) = connection.with(|session| match session.has_rings() {
        true => session.tell(request).map(|()| (None, session.is_flushed())),
        false => Ok((Some(session.ask_within(request, timeout)?), false)),
    })?;
    let pending = asked.map(|id| connection.pending(id));
    Ok(async move {
        match pending {
            Some(pending) => match pending.reply().await? {
                Reply::Failed { error, .. } if error.is_unanswered() => Err(error),
                _ => Ok(()),
            },
            None if is_flushed => Ok(()),
            None => connection.await_room(timeout, ErrorKind::OutcomeUnknown).await,
        }
    })
}

/// References that this client has promised, from its spare promises if those are enough.
pub(crate) async fn promised(
    connection: &Arc<Connection>,
    count: usize,
    timeout: Option<Duration>,
) -> Result<Vec<Ref>> {
    let handles = match connection.with(|session| session.take_promises(count))? {
        Some(handles) => handles,
        None => {
            let count = count.try_into().unwrap_or(u32::MAX);
            match connection.request(&Request::Promise { count, spare: false, timeout }).await? {
                Reply::Refs(handles) if handles.len() == count as usize => handles,
                other => return Err(other.into_error()),
            }
        }
    };
    Ok(handles.into_iter().map(|handle| Hold::adopt(connection, handle).into()).collect())
}

/// The duty to give a [reference](Self::reference) its value. Those who wait for it get an error if
/// the promise is dropped, or its process dies.
#[derive(Debug)]
pub struct Promise {
    reference: Ref,
    open: bool,
}

impl Promise {
    /// The reference that is promised.
    pub fn reference(&self) -> Ref {
        self.reference.clone()
    }

    /// Keeps the promise with a copy of `item`.
    pub fn fulfil(mut self, item: impl Outgoing) -> Result<()> {
        self.reference().connection().block_on(self.fulfil_async(item, None))
    }

    /// [`fulfil`](Self::fulfil) as a future. If it gets no memory, the promise stays open.
    pub async fn fulfil_async(
        &mut self,
        item: impl Outgoing,
        timeout: Option<Duration>,
    ) -> Result<()> {
        self.settle(item, None, None, timeout).await
    }

    /// Makes the reference stand for `target`, which need not be ready. A cycle is refused.
    pub fn alias(mut self, target: &Ref) -> Result<()> {
        self.reference().connection().complete(self.settle([], Some(target), None, None))
    }

    /// Makes every `get` of the reference fail with [`TaskFailed`](crate::ErrorKind::TaskFailed).
    pub fn fail(self, reason: &str) -> Result<()> {
        self.fail_with(reason, [])
    }

    /// Like [`fail`](Self::fail), with `details` for [`Client::fetch_async`].
    pub fn fail_with(mut self, reason: &str, details: impl Outgoing) -> Result<()> {
        self.reference().connection().complete(self.settle(details, None, Some(reason), None))
    }

    async fn settle(
        &mut self,
        item: impl Outgoing,
        alias: Option<&Ref>,
        failure: Option<&str>,
        timeout: Option<Duration>,
    ) -> Result<()> {
        let (connection, promise) = (self.reference.connection(), self.reference.handle());
        let deadline = Deadline::after(timeout);
        let staged = Staged::new(connection, &item, timeout).await?;
        let (alias, failure) = (alias.map(Ref::handle), failure.map(shorten));
        let fulfilment = Fulfilment { value: staged.value()?, alias, failure };
        let request = Request::Fulfil { promise, fulfilment };
        let id = connection.with(|session| session.ask_within(&request, deadline.remaining()))?;
        let pending = connection.pending(id);
        staged.hand_over();
        self.open = false;
        pending.finish().await?.done()
    }
}

impl Drop for Promise {
    fn drop(&mut self) {
        if self.open {
            let failure = Some("its promise was dropped without being kept");
            let (promise, fulfilment) =
                (self.reference.handle(), Fulfilment { failure, ..Fulfilment::default() });
            let _ = self.reference.connection().tell(&Request::Fulfil { promise, fulfilment });
        }
    }
}

impl Client {
    blocking_forms! {
        /// Stores a copy of `item`, which keeps what its [envelope](Envelope::containing) contains.
        put, try_put, put_timeout = put_async(item: impl Outgoing) -> Ref
    }

    /// [`put`](Self::put) as a future.
    pub async fn put_async(&self, item: impl Outgoing, timeout: Option<Duration>) -> Result<Ref> {
        let (connection, deadline) = (self.connection(), Deadline::after(timeout));
        let reference = promised(connection, 1, timeout).await?.remove(0);
        let staged = Staged::new(connection, &item, deadline.remaining()).await?;
        let fulfilment = Fulfilment { value: staged.value()?, ..Fulfilment::default() };
        let request = Request::Fulfil { promise: reference.handle(), fulfilment };
        let posted = post(connection, &request, deadline.remaining())?;
        staged.hand_over();
        match posted.await {
            // Nobody else has the reference, so the value goes with it.
            Err(error) if error.is_unanswered() => Err(unanswered(ErrorKind::Full)),
            posted => posted.map(|()| reference),
        }
    }

    /// Stores a value as MessagePack, for [`Message::value`](crate::Message::value).
    pub fn put_value(&self, value: &(impl Serialize + ?Sized)) -> Result<Ref> {
        self.put(Envelope::new().wrap_value(value)?)
    }

    blocking_forms! {
        /// Makes a reference whose value comes later.
        promise, try_promise, promise_timeout = promise_async() -> Promise
    }

    /// [`promise`](Self::promise) as a future.
    pub async fn promise_async(&self, timeout: Option<Duration>) -> Result<Promise> {
        let reference = promised(self.connection(), 1, timeout).await?.remove(0);
        Ok(Promise { reference, open: true })
    }
}
