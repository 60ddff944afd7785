//! A NATS JetStream work queue in memory: pipelined publishes, and a pull consumer that acks each.

use std::collections::VecDeque;

use async_nats::jetstream::consumer::{AckPolicy, pull};
use async_nats::jetstream::stream::{self, RetentionPolicy, StorageType, Stream};
use async_nats::jetstream::{self, Context};
use async_nats::{Client, Subject};
use futures_util::StreamExt;
use tokio::runtime::{self, Runtime};

use bench_common::{Job, Result, Transport, payload};

/// Messages in one pull, and between two reports of the consumer's progress.
const BATCH: u64 = 1024;

/// How far the producer may run ahead. A full stream refuses messages instead of waiting, and
/// without a bound the producer would take the server's time from the consumer.
const WINDOW: u64 = 4 * BATCH;

const PROGRESS: &str = "progress";

pub struct JetStream<'a> {
    job: &'a Job,
    runtime: Runtime,
    client: Client,
    context: Context,
}

impl<'a> JetStream<'a> {
    pub fn open(job: &'a Job) -> Result<Self> {
        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        let client = runtime.block_on(async_nats::connect(&job.address))?;
        let context = runtime.block_on(async { jetstream::new(client.clone()) });
        Ok(Self { job, runtime, client, context })
    }

    fn stream(&self, channel: &str) -> Result<Stream> {
        let config = stream::Config {
            name: channel.into(),
            retention: RetentionPolicy::WorkQueue,
            storage: StorageType::Memory,
            ..Default::default()
        };
        let create = || self.runtime.block_on(self.context.create_stream(config.clone()));
        // If both ends create it at the same moment, the server refuses one of them once.
        Ok(create().or_else(|_| create())?)
    }
}

impl Transport for JetStream<'_> {
    fn sender(&self, channel: &str) -> Result<impl FnMut(u64) -> Result> {
        let mut progress = self.runtime.block_on(self.client.subscribe(PROGRESS))?;
        self.stream(channel)?;
        let subject = Subject::from(channel);
        let mut unconfirmed = VecDeque::new();
        Ok(move |sequence| {
            self.runtime.block_on(async {
                if sequence >= WINDOW && sequence % BATCH == 0 {
                    progress.next().await.ok_or("the server hung up")?;
                    for confirmation in unconfirmed.drain(..BATCH as usize) {
                        confirmation.await?;
                    }
                }
                let mut bytes = vec![0; self.job.size];
                payload::write(&mut bytes, sequence);
                unconfirmed.push_back(self.context.publish(subject.clone(), bytes.into()).await?);
                Ok(())
            })
        })
    }

    fn receiver(&self, channel: &str) -> Result<impl FnMut() -> Result<u64>> {
        let consumer =
            self.runtime.block_on(self.stream(channel)?.create_consumer(pull::Config {
                durable_name: Some("worker".into()),
                ack_policy: AckPolicy::Explicit,
                max_ack_pending: -1,
                ..Default::default()
            }))?;
        let pulls = consumer.stream().max_messages_per_batch(BATCH as usize);
        let mut messages = self.runtime.block_on(pulls.messages())?;
        Ok(move || {
            self.runtime.block_on(async {
                let message = messages.next().await.ok_or("the server hung up")??;
                let sequence = payload::read(&message.payload, self.job)?;
                message.ack().await.map_err(|error| error.to_string())?;
                if (sequence + 1) % BATCH == 0 {
                    self.client.publish(PROGRESS, Vec::new().into()).await?;
                }
                Ok(sequence)
            })
        })
    }
}
