//! A queue of one type.

use std::fmt;
use std::marker::PhantomData;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Format, Layout, Plain, Serde, TypedClaim, TypedLoan, record};
use crate::connection::Connection;
use crate::{Client, Error, Message, Outcome, Queue, Result, Settings, blocking_forms};

/// A [`Queue`] of values of type `T`.
///
/// The first program to open a queue with a type fixes that. For another type, opening it is a
/// [`Conflict`](crate::ErrorKind::Conflict) that names both.
pub struct TypedQueue<T, F = Serde> {
    queue: Queue,
    format: PhantomData<fn(T, F) -> T>,
}

impl Client {
    /// Opens or creates a queue of serde values.
    pub fn typed_queue<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        settings: &Settings,
    ) -> Result<TypedQueue<T>> {
        TypedQueue::open(self, name, settings)
    }

    /// Opens or creates a queue of plain data, which is loaned and read in place.
    pub fn plain_queue<T: Layout>(
        &self,
        name: &str,
        settings: &Settings,
    ) -> Result<TypedQueue<T, Plain>> {
        TypedQueue::open(self, name, settings)
    }
}

impl<T, F: Format<T>> TypedQueue<T, F> {
    fn open(client: &Client, name: &str, settings: &Settings) -> Result<Self> {
        let queue = client.queue_with(name, settings)?;
        record::check(client, ("queue", name, queue.handle()), &F::describe())?;
        Ok(Self::new(queue))
    }

    pub(super) fn new(queue: Queue) -> Self {
        Self { queue, format: PhantomData }
    }

    fn connection(&self) -> &Connection {
        self.queue.connection()
    }

    /// The same queue without the type: for its length, its end, its dead letters and all else.
    pub fn untyped(&self) -> &Queue {
        &self.queue
    }

    /// See [`Queue::put`].
    #[inline]
    pub fn put(&self, value: &T) -> Result<()> {
        self.queue.put(F::encode(value)?)
    }

    /// [`put`](Self::put) without waiting.
    pub fn try_put(&self, value: &T) -> Result<()> {
        self.put_timeout(value, Duration::ZERO)
    }

    /// [`put`](Self::put) with a limit on the wait.
    pub fn put_timeout(&self, value: &T, timeout: Duration) -> Result<()> {
        self.queue.put_timeout(F::encode(value)?, timeout)
    }

    /// [`put`](Self::put) as a future. If it is dropped, the value may or may not be put.
    pub async fn put_async(&self, value: &T, timeout: Option<Duration>) -> Result<()> {
        self.queue.put_async(F::encode(value)?, timeout).await
    }

    blocking_forms! {
        /// See [`Queue::get`]. A message that is no `T` becomes a dead letter, and gives
        /// [`Encoding`](crate::ErrorKind::Encoding).
        get, try_get, get_timeout = get_async() -> F::Received, at once get_at_once
    }

    #[inline]
    fn get_at_once(&self, _: Option<Duration>) -> Option<Result<F::Received>> {
        let decoded = F::decode(self.queue.get_direct()?);
        Some(decoded.or_else(|it| self.connection().complete(self.refuse(it))))
    }

    /// [`get`](Self::get) as a future.
    pub async fn get_async(&self, timeout: Option<Duration>) -> Result<F::Received> {
        let failure = match F::decode(self.queue.get_async(timeout).await?) {
            Ok(value) => return Ok(value),
            Err(failure) => failure,
        };
        self.refuse(failure).await
    }

    #[cold]
    async fn refuse<R>(&self, (error, message): (Error, Message)) -> Result<R> {
        let (client, queue, reason) = (self.queue.client(), self.queue.handle(), error.message());
        let outcome = client.put_dead_letter(queue, message.envelope(), &message, reason).await;
        Err(Error::new(error.kind(), format!("{reason}. {outcome}")))
    }

    blocking_forms! {
        /// See [`Queue::claim`]. A message that is no `T` becomes a dead letter, and gives
        /// [`Encoding`](crate::ErrorKind::Encoding).
        claim, try_claim, claim_timeout = claim_async() -> TypedClaim<T, F>, at once claim_at_once
    }

    #[inline]
    fn claim_at_once(&self, _: Option<Duration>) -> Option<Result<TypedClaim<T, F>>> {
        Some(TypedClaim::decode(self.queue.claim_direct()?).or_else(|(error, lease)| {
            lease.settle(Outcome::Reject(error.message())).and(Err(error))
        }))
    }

    /// [`claim`](Self::claim) as a future.
    pub async fn claim_async(&self, timeout: Option<Duration>) -> Result<TypedClaim<T, F>> {
        let (error, lease) = match TypedClaim::decode(self.queue.claim_async(timeout).await?) {
            Ok(claim) => return Ok(claim),
            Err(failure) => failure,
        };
        lease.settle_async(Outcome::Reject(error.message())).await.and(Err(error))
    }
}

impl<T: Layout> TypedQueue<T, Plain> {
    blocking_forms! {
        /// Borrows a `T` of the arena, to write in place.
        loan, try_loan, loan_timeout = loan_async() -> TypedLoan<T>
    }

    /// [`loan`](Self::loan) as a future.
    pub async fn loan_async(&self, timeout: Option<Duration>) -> Result<TypedLoan<T>> {
        self.queue.loan_async(size_of::<T>(), timeout).await.map(TypedLoan::new)
    }
}

impl<T, F> Clone for TypedQueue<T, F> {
    fn clone(&self) -> Self {
        Self { queue: self.queue.clone(), format: PhantomData }
    }
}

impl<T, F: Format<T>> fmt::Debug for TypedQueue<T, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("TypedQueue").field(&self.queue).field(&F::describe()).finish()
    }
}
