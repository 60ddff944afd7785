//! Taking messages from the durable consumer, as far as the window has room.

use std::fmt;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use async_nats::jetstream::stream::Stream;
use async_nats::{Message, Request, StatusCode, Subscriber};
use futures_util::StreamExt;
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::{sleep, timeout};

use super::importer::{Arrived, Importer};
use super::leftovers;
use super::window::{Arrival, Delivery};
use crate::config::Route;
use crate::nats::Link;
use crate::objects::Bucket;
use crate::streams::Load;

/// The longest that the server keeps a pull that it cannot fill. A pull that it has lost is noticed
/// only after this time.
const PULL_LIFE: Duration = Duration::from_secs(1);

/// How long a small pull is put off, in the hope of a larger one.
const GATHERING: Duration = Duration::from_millis(1);

/// A server drops a client that has 64 MiB unread, unless it is configured otherwise.
const MAX_PULL_BYTES: u64 = 16 << 20;

/// An upper bound on what the server counts of a delivery beside its headers and payload.
const DELIVERY_OVERHEAD: u64 = 4096;

/// The stream is not the one that the window's messages came from.
#[derive(Debug)]
pub struct Replaced;

impl fmt::Display for Replaced {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the stream has been made anew")
    }
}

impl<'a> Importer<'a> {
    /// Keeps one pull under way, until it is told to stop.
    pub(super) async fn pull_all(
        &self,
        pulls: &mut Pulls,
        stream: &Stream,
        bucket: &Rc<Bucket<'a>>,
        arrived: &UnboundedSender<Arrived<'a>>,
    ) -> Result<()> {
        let mut is_tidy = false;
        while let Some(held) = self.stop.unless(self.room()).await {
            self.ask(pulls, held).await?;
            let take = |mut message| {
                if let Some(delivery) = self.hold(&mut message)? {
                    let _ = arrived.send(Arrived { delivery, message, bucket: Rc::clone(bucket) });
                }
                Ok(())
            };
            if pulls.receive(PULL_LIFE + self.link.timeout, take).await? == 0 && !is_tidy {
                is_tidy =
                    leftovers::remove(stream, &self.consumer.name, &self.route.subject).await?;
            }
            self.retry.note_progress();
        }
        std::future::pending().await
    }

    /// Takes into the window what the last pull still brings, which would otherwise wait for
    /// `ack_wait`.
    pub(super) async fn finish_pull(&self, pulls: &mut Pulls) {
        let rest = pulls.receive(2 * PULL_LIFE, |mut message| self.hold(&mut message).map(drop));
        let _ = timeout(2 * PULL_LIFE, rest).await;
    }

    /// Waits until the window has room, and gives what it holds.
    async fn room(&self) -> Load {
        let Route { window, window_bytes, .. } = *self.route;
        let has_room = |held: Load| held.messages < window && held.bytes < window_bytes;
        let any_room = || self.window.shrink_until(|contents| has_room(contents.load()));
        let is_ample = |held: Load| window.saturating_sub(held.messages) >= window / 4;
        if !is_ample(any_room().await) {
            let ample = self.window.shrink_until(|contents| is_ample(contents.load()));
            let _ = timeout(GATHERING, ample).await;
        }
        any_room().await
    }

    async fn ask(&self, pulls: &mut Pulls, held: Load) -> Result<()> {
        let batch = self.route.window - held.messages;
        // The largest message must always fit, or it would hold up all behind it.
        let largest = self.link.client.max_payload() as u64 + DELIVERY_OVERHEAD;
        let max_bytes = (self.route.window_bytes - held.bytes).min(MAX_PULL_BYTES).max(largest);
        // The server prefers the oldest pull. If all lived equally long, one importer's would
        // nearly always be that, and a message that it had turned down would keep coming back to
        // it.
        let expires = PULL_LIFE.mul_f64(1.0 - fastrand::f64() / 2.0).as_nanos();
        let pull = format!(r#"{{"batch":{batch},"max_bytes":{max_bytes},"expires":{expires}}}"#);
        let subject = format!("CONSUMER.MSG.NEXT.{}.{}", self.route.stream, self.consumer.name);
        let request = Request::new().inbox(pulls.begin(batch)).payload(pull.into());
        Ok(self.link.jetstream.send_request(subject, request).await?)
    }

    /// Takes a message into the window. `None` if it is there already.
    fn hold(&self, message: &mut Message) -> Result<Option<Delivery>> {
        let reply = message.reply.take().context("a delivery cannot be acknowledged")?;
        let delivery = Delivery::parse(&reply)?;
        // The stream or the consumer may have changed since they were checked.
        ensure!(
            *message.subject == self.route.subject,
            "the consumer {:?} has delivered a message of {:?}, which stays in the stream",
            self.consumer.name,
            message.subject.as_str()
        );
        match self.window.add(delivery, reply, message.length as u64) {
            Arrival::New => Ok(Some(delivery)),
            Arrival::Known => Ok(None),
            Arrival::Conflicting => bail!(Replaced),
        }
    }
}

/// The subscription on which all pulls of a session are answered.
pub struct Pulls {
    deliveries: Subscriber,
    inbox: String,
    /// The number of the latest pull, and how many messages it may still bring.
    number: u64,
    awaited: u64,
}

impl Pulls {
    pub async fn open(link: &Link) -> Result<Self> {
        let inbox = link.client.new_inbox();
        let deliveries = link.client.subscribe(format!("{inbox}.*")).await?;
        Ok(Self { deliveries, inbox, number: 0, awaited: 0 })
    }

    fn reply_subject(&self) -> String {
        format!("{}.{}", self.inbox, self.number)
    }

    fn begin(&mut self, batch: u64) -> String {
        (self.number, self.awaited) = (self.number + 1, batch);
        self.reply_subject()
    }

    /// Takes deliveries until the latest pull has brought its batch, or has ended short of it.
    /// Returns how many came.
    async fn receive(
        &mut self,
        patience: Duration,
        take: impl Fn(Message) -> Result<()>,
    ) -> Result<u64> {
        let mut received = 0;
        let (mut alarm, mut awaited_before) = (pin!(sleep(patience)), self.awaited);
        while self.awaited > 0 {
            let message = tokio::select! {
                biased;
                message = self.deliveries.next() => message.context("the connection to NATS has closed")?,
                () = &mut alarm => {
                    ensure!(self.awaited < awaited_before, "JetStream has not answered a pull");
                    awaited_before = self.awaited;
                    alarm.set(sleep(patience));
                    continue;
                }
            };
            match message.status {
                None => {
                    (self.awaited, received) = (self.awaited - 1, received + 1);
                    take(message)?;
                }
                Some(_) if *message.subject != self.reply_subject() => {}
                Some(status) => {
                    self.awaited = 0;
                    judge_end(status, message.description.as_deref())?;
                }
            }
        }
        Ok(received)
    }
}

/// Fails unless a pull has only run out of time or of bytes.
fn judge_end(status: StatusCode, description: Option<&str>) -> Result<()> {
    match (status.as_u16(), description.unwrap_or_default()) {
        (404 | 408, _) | (409, "Message Size Exceeds MaxBytes" | "Batch Completed") => Ok(()),
        (503, _) => bail!("the consumer does not answer"),
        (status, description) => bail!("JetStream ended a pull: {status} {description}"),
    }
}
