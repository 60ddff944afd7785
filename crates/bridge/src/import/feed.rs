//! Putting what has arrived on the local queue, in order.

use std::slice;
use std::time::Duration;

use anyhow::Result;
use brokerd_client::{Envelope, ErrorKind, Wrapped};
use bytes::Bytes;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::sleep;

use super::window::Delivery;
use super::{Answer, Arrived, Importer, RETURN_DELAY};
use crate::headers;
use crate::objects::Bucket;
use crate::retry::printable;

/// How long a queue that refuses when it is full is left alone.
const FULL_PAUSE: Duration = Duration::from_millis(10);

/// The delivery from which a missing object is believed: a new leader may answer before it is
/// up to date.
const DELIVERIES_TO_BELIEVE: u64 = 3;

/// Messages that go in with one request, and their sequences.
#[derive(Default)]
struct Batch {
    items: Vec<Wrapped<Bytes>>,
    sequences: Vec<u64>,
}

/// Whether the daemon has turned down this message, and would take others.
fn is_about_the_message(error: &brokerd_client::Error) -> bool {
    matches!(error.kind(), ErrorKind::TooLarge | ErrorKind::Limit | ErrorKind::Invalid)
}

impl Importer<'_> {
    pub(super) async fn feed(&self, arrivals: &mut UnboundedReceiver<Arrived<'_>>) -> Result<()> {
        let (mut arrived, mut batch) = (Vec::new(), Batch::default());
        while arrivals.recv_many(&mut arrived, self.route.window as usize).await > 0 {
            for Arrived { delivery, message, bucket } in arrived.drain(..) {
                let map = message.headers.as_ref();
                let envelope = match headers::decode(map) {
                    Ok(envelope) => envelope.receipt(delivery.sequence),
                    Err(error) => {
                        self.turn_down(delivery.sequence, &error).await?;
                        continue;
                    }
                };
                if let Some(object) = map.and_then(|map| map.get(headers::OBJECT)) {
                    self.put_batch(&mut batch).await?;
                    self.put_object(delivery, envelope, &bucket, object.as_str()).await?;
                } else {
                    batch.items.push(envelope.wrap(message.payload));
                    batch.sequences.push(delivery.sequence);
                }
            }
            self.put_batch(&mut batch).await?;
        }
        Ok(())
    }

    async fn put_batch(&self, batch: &mut Batch) -> Result<()> {
        match self.put_all(&batch.items).await {
            // One bad message fails them all.
            Err(error) if is_about_the_message(&error) => {
                for (item, &sequence) in batch.items.iter().zip(&batch.sequences) {
                    let put = self.put_all(slice::from_ref(item)).await;
                    self.judge(sequence, put).await?;
                }
            }
            put => put?,
        }
        batch.items.clear();
        batch.sequences.clear();
        Ok(())
    }

    async fn put_all(&self, mut items: &[Wrapped<Bytes>]) -> brokerd_client::Result<()> {
        loop {
            items = &items[self.queue.put_many_async(items, None).await?..];
            if items.is_empty() {
                return Ok(());
            }
            sleep(FULL_PAUSE).await;
        }
    }

    /// Reads a stored payload straight into the arena.
    async fn put_object(
        &self,
        Delivery { sequence, count, .. }: Delivery,
        envelope: Envelope,
        bucket: &Bucket<'_>,
        name: &str,
    ) -> Result<()> {
        self.window.shrink_until(|contents| contents.object_bytes < self.route.window_bytes).await;
        let object = match self.link.while_up(bucket.find(name)).await {
            Ok(Some(object)) => object,
            Ok(None) if count >= DELIVERIES_TO_BELIEVE => {
                // An importer removes the object just before it acknowledges the message.
                tracing::warn!("message {sequence} counts as finished, since its object has gone");
                return self.end(sequence, Answer::Done).await;
            }
            Ok(None) => return self.end(sequence, Answer::GiveBack(RETURN_DELAY)).await,
            Err(error) => return self.put_off(sequence, &error).await,
        };
        let mut loan = match self.queue.loan_async(object.size, None).await {
            Ok(loan) => loan,
            Err(error) => return self.judge(sequence, Err(error)).await,
        };
        if let Err(error) = self.link.while_up(bucket.read(&object, &mut loan)).await {
            return self.put_off(sequence, &error).await;
        }
        self.window.add_object(sequence, name, object.size as u64);
        loan.set_envelope(envelope);
        while let Err(unsent) = loan.send_async(None).await {
            if unsent.error().kind() != ErrorKind::Full {
                return self.judge(sequence, Err(unsent.into())).await;
            }
            loan = unsent.into_loan();
            sleep(FULL_PAUSE).await;
        }
        Ok(())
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
        tracing::warn!("message {sequence} stays in the stream: {}", printable(why));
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
