//! Topics: one stored payload for any number of subscribers.

use std::time::Duration;

use brokerd_protocol::{Handle, Request, Settings};
use serde::Serialize;

use crate::connection::Connection;
use crate::{Client, Loan, Outgoing, Queue, QueueInfo, Result, blocking_forms};

/// Passes each message to every subscription that exists when it is published.
#[derive(Clone, Debug)]
pub struct Topic {
    /// To the daemon, a topic is a queue whose puts fan out.
    inlet: Queue,
}

impl Client {
    /// Opens a topic. Topics and queues have separate names.
    pub fn topic(&self, name: &str) -> Result<Topic> {
        self.topic_with_history(name, 0)
    }

    /// Opens a topic that gives its last `history` messages to each new subscription, also once nobody
    /// holds it. With 0, it stays as it is.
    pub fn topic_with_history(&self, name: &str, history: u64) -> Result<Topic> {
        Queue::open(self.connection(), &Request::Topic { name, history }).map(Topic::new)
    }
}

impl Topic {
    pub(crate) fn new(inlet: Queue) -> Self {
        Self { inlet }
    }

    pub(crate) fn connection(&self) -> &Connection {
        self.inlet.connection()
    }

    pub(crate) fn handle(&self) -> Handle {
        self.inlet.handle()
    }

    /// Its name.
    pub fn name(&self) -> &str {
        self.inlet.name().unwrap_or_default()
    }

    /// How many subscribers it has, and how much has been published.
    pub fn info(&self) -> Result<QueueInfo> {
        self.inlet.info()
    }

    blocking_forms! {
        /// Publishes to all subscriptions at once, when each that blocks has room.
        publish, try_publish, publish_timeout = publish_async(item: impl Outgoing) -> ()
    }

    /// [`publish`](Self::publish) as a future.
    pub async fn publish_async(
        &self,
        item: impl Outgoing,
        timeout: Option<Duration>,
    ) -> Result<()> {
        self.inlet.put_async(item, timeout).await
    }

    /// [`Queue::put_value`] for a topic.
    pub fn publish_value(&self, value: &(impl Serialize + ?Sized)) -> Result<()> {
        self.inlet.put_value(value)
    }

    /// [`Queue::put_many`] for a topic.
    pub fn publish_many<T: Outgoing>(&self, items: impl IntoIterator<Item = T>) -> Result<()> {
        self.inlet.put_many(items)
    }

    /// [`Queue::put_many_async`] for a topic.
    pub async fn publish_many_async(
        &self,
        items: &[impl Outgoing],
        timeout: Option<Duration>,
    ) -> Result<usize> {
        self.inlet.put_many_async(items, timeout).await
    }

    blocking_forms! {
        /// Borrows `len` bytes of the arena. Sending the loan publishes it.
        loan, try_loan, loan_timeout = loan_async(len: usize) -> Loan
    }

    /// [`loan`](Self::loan) as a future.
    pub async fn loan_async(&self, len: usize, timeout: Option<Duration>) -> Result<Loan> {
        self.inlet.loan_async(len, timeout).await
    }

    /// A queue of its own, with its own bounds and policy, for what is published from now on.
    ///
    /// The subscription ends when nobody holds the queue any more.
    pub fn subscribe(&self, settings: &Settings) -> Result<Queue> {
        self.open(None, settings)
    }

    /// Like [`subscribe`](Self::subscribe), but all who name the same group share one queue.
    ///
    /// The group goes on collecting messages while it has no member, until its queue is
    /// [deleted](Queue::delete). It may be [durable](Settings::durable), and publishers then wait for the disk.
    pub fn subscribe_group(&self, group: &str, settings: &Settings) -> Result<Queue> {
        self.open(Some(group), settings)
    }

    /// Drops the messages that wait in its subscriptions, and returns how many.
    pub fn purge(&self) -> Result<u64> {
        self.inlet.purge()
    }

    /// Deletes every subscription and group, and frees the name. Its publishers find it shut down.
    pub fn delete(self) -> Result<()> {
        self.inlet.delete()
    }

    fn open(&self, group: Option<&str>, settings: &Settings) -> Result<Queue> {
        let request = Request::Subscribe {
            topic: self.inlet.handle(),
            group,
            settings: settings.clone().into(),
        };
        Queue::open(self.inlet.connection(), &request)
    }
}
