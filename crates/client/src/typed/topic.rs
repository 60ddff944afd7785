//! A topic of one type.

use std::fmt;
use std::marker::PhantomData;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Format, Layout, Plain, Serde, TypedLoan, TypedQueue, record};
use crate::connection::Connection;
use crate::{Client, Result, Settings, Topic, blocking_forms};

/// A [`Topic`] of values of type `T`, which is checked as that of a [`TypedQueue`] is.
pub struct TypedTopic<T, F = Serde> {
    topic: Topic,
    format: PhantomData<fn(T, F) -> T>,
}

impl Client {
    /// Opens a topic of serde values.
    pub fn typed_topic<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
    ) -> Result<TypedTopic<T>> {
        TypedTopic::open(self, name)
    }

    /// Opens a topic of plain data, which is loaned and read in place.
    pub fn plain_topic<T: Layout>(&self, name: &str) -> Result<TypedTopic<T, Plain>> {
        TypedTopic::open(self, name)
    }
}

impl<T, F: Format<T>> TypedTopic<T, F> {
    fn open(client: &Client, name: &str) -> Result<Self> {
        let topic = client.topic(name)?;
        record::check(client, ("topic", name, topic.handle()), &F::describe())?;
        Ok(Self { topic, format: PhantomData })
    }

    fn connection(&self) -> &Connection {
        self.topic.connection()
    }

    /// The same topic without the type.
    pub fn untyped(&self) -> &Topic {
        &self.topic
    }

    blocking_forms! {
        /// See [`Topic::publish`].
        publish, try_publish, publish_timeout = publish_async(value: &T) -> ()
    }

    /// [`publish`](Self::publish) as a future.
    pub async fn publish_async(&self, value: &T, timeout: Option<Duration>) -> Result<()> {
        self.topic.publish_async(F::encode(value)?, timeout).await
    }

    /// See [`Topic::subscribe`].
    pub fn subscribe(&self, settings: &Settings) -> Result<TypedQueue<T, F>> {
        self.topic.subscribe(settings).map(TypedQueue::new)
    }

    /// See [`Topic::subscribe_group`].
    pub fn subscribe_group(&self, group: &str, settings: &Settings) -> Result<TypedQueue<T, F>> {
        self.topic.subscribe_group(group, settings).map(TypedQueue::new)
    }
}

impl<T: Layout> TypedTopic<T, Plain> {
    blocking_forms! {
        /// Borrows a `T` of the arena. Sending the loan publishes it.
        loan, try_loan, loan_timeout = loan_async() -> TypedLoan<T>
    }

    /// [`loan`](Self::loan) as a future.
    pub async fn loan_async(&self, timeout: Option<Duration>) -> Result<TypedLoan<T>> {
        self.topic.loan_async(size_of::<T>(), timeout).await.map(TypedLoan::new)
    }
}

impl<T, F> Clone for TypedTopic<T, F> {
    fn clone(&self) -> Self {
        Self { topic: self.topic.clone(), format: PhantomData }
    }
}

impl<T, F: Format<T>> fmt::Debug for TypedTopic<T, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("TypedTopic").field(&self.topic).field(&F::describe()).finish()
    }
}
