//! Putting what has arrived on the local queue, in order.

use std::time::{Duration, SystemTime};

use anyhow::{Result, anyhow};
use brokerd_client::{Encoding, Envelope, ErrorKind, Outgoing};
use bytes::Bytes;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::sleep;

use super::importer::{Answer, Arrived, Importer, RETURN_DELAY};
use crate::headers::{self, Decoded};
use crate::nats;
use crate::objects::Bucket;
use crate::retry::printable;

/// How long a queue that refuses when it is full is left alone.
const FULL_PAUSE: Duration = Duration::from_millis(10);

/// The daemon counts a time to live only once the message is in the queue. So a put that waits
/// for room is made anew this often, with what is left.
const TTL_REFRESH: Duration = Duration::from_millis(100);

/// How many messages that stay in the stream are logged within one `ack_wait`.
const MAX_COMPLAINTS: u32 = 10;

/// A message that is ready for the local queue.
struct Item {
    sequence: u64,
    envelope: Envelope,
    expires: Option<SystemTime>,
    payload: Bytes,
}

impl Item {
    /// Gives it the time to live that is left. False if there is none.
    fn refresh(&mut self) -> bool {
        let Some(expires) = self.expires else { return true };
        let Ok(left) = expires.duration_since(SystemTime::now()) else { return false };
        self.envelope = std::mem::take(&mut self.envelope).ttl(left);
        true
    }

    fn patience(&self) -> Option<Duration> {
        self.expires.map(|_| TTL_REFRESH)
    }
}

impl Outgoing for Item {
    fn size(&self) -> usize {
        self.payload.len()
    }

    fn write_to(&self, out: &mut [u8]) {
        self.payload.write_to(out);
    }

    fn as_slice(&self) -> Option<&[u8]> {
        Some(&self.payload)
    }

    fn envelope(&self) -> &Envelope {
        &self.envelope
    }
}

/// Whether the daemon has turned down this message, and would take others.
fn is_about_the_message(error: &brokerd_client::Error) -> bool {
    matches!(error.kind(), ErrorKind::TooLarge | ErrorKind::Limit | ErrorKind::Invalid)
}

impl Importer<'_> {
    pub(super) async fn feed(&self, arrivals: &mut UnboundedReceiver<Arrived<'_>>) -> Result<()> {
        let (mut arrived, mut batch) = (Vec::new(), Vec::new());
        while arrivals.recv_many(&mut arrived, self.route.window as usize).await > 0 {
            for Arrived { delivery, message, bucket } in arrived.drain(..) {
                let (sequence, map) = (delivery.sequence, message.headers.as_ref());
                let Decoded { envelope, expires, .. } = match self.admit(headers::decode(map)).await
                {
                    Ok(decoded) => decoded,
                    Err(error) => {
                        self.turn_down(sequence, &error).await?;
                        continue;
                    }
                };
                let envelope = match self.is_durable {
                    true => envelope.receipt(sequence),
                    false => envelope.lasting_receipt(sequence),
                };
                let item = Item { sequence, envelope, expires, payload: message.payload };
                if let Some(object) = map.and_then(|map| map.get(headers::OBJECT)) {
                    self.put_batch(&mut batch).await?;
                    self.put_object(item, &bucket, object.as_str()).await?;
                } else {
                    batch.push(item);
                }
            }
            self.put_batch(&mut batch).await?;
        }
        Ok(())
    }

    /// Refuses a pickle that a stranger may have sent.
    async fn admit(&self, decoded: Result<Decoded>) -> Result<Decoded> {
        let decoded = decoded?;
        if decoded.encoding != Encoding::PICKLE {
            return Ok(decoded);
        }
        let takes_pickles = match self.takes_pickles.get() {
            Some(known) => known,
            None => nats::requires_authentication(&self.config.nats).await?,
        };
        self.takes_pickles.set(Some(takes_pickles));
        if takes_pickles { Ok(decoded) } else { Err(anyhow!(nats::UNTRUSTED_PICKLE)) }
    }

    /// Empties `batch`, with as few requests as may be.
    async fn put_batch(&self, batch: &mut Vec<Item>) -> Result<()> {
        if self.put_all(batch).await?.is_err() {
            // One bad message fails them all.
            for item in batch.drain(..) {
                let sequence = item.sequence;
                let put = self.put_all(&mut vec![item]).await?;
                self.judge(sequence, put).await?;
            }
        }
        Ok(())
    }

    /// Takes out of `items` what has gone in or has expired. The inner error is about one of the
    /// rest.
    async fn put_all(&self, items: &mut Vec<Item>) -> Result<brokerd_client::Result<()>> {
        while !items.is_empty() {
            for expired in items.extract_if(.., |item| !item.refresh()).collect::<Vec<_>>() {
                self.end(expired.sequence, Answer::Done).await?;
            }
            match self.queue.put_many_async(items, items.iter().find_map(Item::patience)).await {
                Err(error) if is_about_the_message(&error) => return Ok(Err(error)),
                sent => drop(items.drain(..sent?)),
            }
            if !items.is_empty() {
                sleep(FULL_PAUSE).await;
            }
        }
        Ok(Ok(()))
    }

    /// Reads a stored payload straight into the arena.
    async fn put_object(&self, mut item: Item, bucket: &Bucket<'_>, name: &str) -> Result<()> {
        let sequence = item.sequence;
        self.window.shrink_until(|contents| contents.object_bytes < self.route.window_bytes).await;
        if !item.refresh() {
            return self.expire_object(sequence, bucket, name).await;
        }
        let object = match self.link.while_up(bucket.find(name)).await {
            Ok(Some(object)) => object,
            Ok(None) if self.is_repeat(bucket, name).await => {
                return self.end(sequence, Answer::Done).await;
            }
            Ok(None) => {
                let why = anyhow!(
                    "its object {name:?} is missing; store that again, or remove the message"
                );
                return self.turn_down(sequence, &why).await;
            }
            Err(error) => return self.put_off(sequence, &error).await,
        };
        let mut loan = match self.queue.loan_async(object.size, None).await {
            Ok(loan) => loan,
            Err(error) => return self.judge(sequence, Err(error)).await,
        };
        if let Err(error) = self.link.while_up(bucket.read(&object, &mut loan)).await {
            return match self.is_repeat(bucket, name).await {
                true => self.end(sequence, Answer::Done).await,
                false => self.put_off(sequence, &error).await,
            };
        }
        self.window.add_object(sequence, name, object.size as u64);
        while item.refresh() {
            loan.set_envelope(item.envelope.clone());
            let Err(unsent) = loan.send_async(item.patience()).await else { return Ok(()) };
            if unsent.error().kind() != ErrorKind::Full {
                return self.judge(sequence, Err(unsent.into())).await;
            }
            loan = unsent.into_loan();
            sleep(FULL_PAUSE).await;
        }
        self.expire_object(sequence, bucket, name).await
    }

    async fn expire_object(&self, sequence: u64, bucket: &Bucket<'_>, name: &str) -> Result<()> {
        let Some(mut held) = self.window.remove(sequence) else { return Ok(()) };
        held.object = Some(name.into());
        self.finish(held, bucket).await
    }

    /// Whether an object has gone because an earlier delivery or copy of its message was finished.
    async fn is_repeat(&self, bucket: &Bucket<'_>, name: &str) -> bool {
        self.link.while_up(bucket.is_finished(name)).await.unwrap_or(false)
    }

    async fn judge(&self, sequence: u64, put: brokerd_client::Result<()>) -> Result<()> {
        match put {
            Err(error) if is_about_the_message(&error) => {
                self.turn_down(sequence, &error.into()).await
            }
            put => Ok(put?),
        }
    }

    /// Leaves a message that cannot go in here to another machine, or to an operator.
    async fn turn_down(&self, sequence: u64, why: &anyhow::Error) -> Result<()> {
        let delay = *self.ack_wait.borrow();
        // Each of them comes again after that delay, for as long as it stays.
        let (since, count) = match self.complaints.get() {
            (since, count) if since.elapsed() < delay => (since, count.saturating_add(1)),
            _ => (std::time::Instant::now(), 1),
        };
        self.complaints.set((since, count));
        if count <= MAX_COMPLAINTS {
            let more = if count == MAX_COMPLAINTS { " (further ones are not logged)" } else { "" };
            tracing::warn!("message {sequence} stays in the stream{more}: {}", printable(why));
        }
        self.end(sequence, Answer::GiveBack(delay)).await
    }

    async fn put_off(&self, sequence: u64, why: &anyhow::Error) -> Result<()> {
        tracing::warn!("message {sequence} will come again: {}", printable(why));
        self.end(sequence, Answer::GiveBack(RETURN_DELAY)).await
    }

    async fn end(&self, sequence: u64, answer: Answer) -> Result<()> {
        match self.window.remove(sequence) {
            Some(held) => self.answer(held.reply, answer).await,
            None => Ok(()),
        }
    }
}
