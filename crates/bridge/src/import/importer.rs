//! What the parts of an import share, and how they answer JetStream.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use async_nats::Subject;
use brokerd_client::Queue;
use bytes::Bytes;
use tokio::sync::watch;

use super::window::{Delivery, Held, Window};
use crate::config::{Config, Consumer, Route};
use crate::nats::Link;
use crate::objects::Bucket;
use crate::retry::{Retry, Stop, printable};

/// How long a message that was given back waits, so that it cannot go round in a tight circle.
pub const RETURN_DELAY: Duration = Duration::from_secs(1);

/// A message on its way to the local queue.
pub struct Arrived<'a> {
    pub delivery: Delivery,
    pub message: async_nats::Message,
    pub bucket: Rc<Bucket<'a>>,
}

/// What JetStream is told about a message.
#[derive(Clone, Copy)]
pub enum Answer {
    Done,
    InProgress,
    /// It is to be delivered again after this long, to any importer.
    GiveBack(Duration),
}

pub struct Importer<'a> {
    pub config: &'a Config,
    pub route: &'a Route,
    pub consumer: &'a Consumer,
    pub link: &'a Link,
    pub retry: &'a Retry,
    pub stop: &'a Stop,
    pub queue: Queue,
    /// Whether the queue is durable, and with it its dead letters.
    pub is_durable: bool,
    /// The unanswered messages. Its bound also bounds the channels between the parts.
    pub window: Window,
    /// The `ack_wait` of the consumer as it exists, which another importer may have created.
    pub ack_wait: watch::Sender<Duration>,
    pub stream_created: Cell<Option<i128>>,
    /// Unless the route says, this is found out at the first pickle on each connection to NATS.
    pub takes_pickles: Cell<Option<bool>>,
    /// Since when messages that were turned down have been counted, and how many there were.
    pub complaints: Cell<(std::time::Instant, u32)>,
}

impl Importer<'_> {
    pub async fn finish(&self, held: Held, bucket: &Bucket<'_>) -> Result<()> {
        if let Some(object) = &held.object
            && let Err(error) = self.link.while_up(bucket.remove(object)).await
        {
            tracing::warn!("a finished payload is left for later: {}", printable(error));
        }
        self.answer(held.reply, Answer::Done).await
    }

    pub async fn answer(&self, reply: Subject, answer: Answer) -> Result<()> {
        let payload = match answer {
            Answer::Done => Bytes::new(),
            Answer::InProgress => "+WPI".into(),
            Answer::GiveBack(Duration::ZERO) => "-NAK".into(),
            Answer::GiveBack(delay) => format!(r#"-NAK {{"delay":{}}}"#, delay.as_nanos()).into(),
        };
        let sent = self.link.client.publish(reply, payload).await;
        sent.map_err(|error| anyhow!("cannot answer JetStream: {error}"))
    }
}
