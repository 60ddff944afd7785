//! Programs that use a JetStream work queue in memory themselves, through async-nats.
//!
//! Publishes are pipelined and each is confirmed. If the job's `count` is 1, each also has an id, as
//! the bridge's do. The consumer pulls `depth` messages at a time, and acknowledges each.

mod requests;

use std::collections::VecDeque;

use async_nats::jetstream::consumer::{AckPolicy, pull};
use async_nats::jetstream::message::PublishMessage;
use async_nats::jetstream::stream::{self, RetentionPolicy, StorageType, Stream};
use async_nats::jetstream::{self, Context};
use async_nats::{Client, Subject};
use futures_util::StreamExt;
use tokio::runtime::{self, Runtime};

use bench_common::{Job, Result, Role, Transport, payload, play};

/// How many pulls the producer may run ahead. A full stream would refuse messages instead.
const PULLS_AHEAD: u64 = 4;

const PROGRESS: &str = "progress";

fn main() -> Result {
    let job = Job::from_arguments()?;
    let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
    let client = runtime.block_on(async_nats::connect(&job.address))?;
    match job.role {
        Role::Call => return requests::call(&job, &runtime, &client),
        Role::Serve => return runtime.block_on(requests::serve(&client)),
        _ => {}
    }
    let context = runtime.block_on(async { jetstream::new(client.clone()) });
    play(&job, &Direct { job: &job, runtime, client, context })
}

struct Direct<'a> {
    job: &'a Job,
    runtime: Runtime,
    client: Client,
    context: Context,
}

impl Direct<'_> {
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

impl Transport for Direct<'_> {
    fn sender(&self, channel: &str) -> Result<impl FnMut(u64) -> Result> {
        let mut progress = self.runtime.block_on(self.client.subscribe(PROGRESS))?;
        self.stream(channel)?;
        let (subject, Job { size, depth, count, .. }) = (Subject::from(channel), self.job);
        let mut unconfirmed = VecDeque::new();
        Ok(move |sequence| {
            self.runtime.block_on(async {
                if sequence >= PULLS_AHEAD * depth && sequence % depth == 0 {
                    progress.next().await.ok_or("the server hung up")?;
                    for confirmation in unconfirmed.drain(..*depth as usize) {
                        confirmation.await?;
                    }
                }
                let mut bytes = vec![0; *size];
                payload::write(&mut bytes, sequence);
                let mut message = PublishMessage::build().payload(bytes.into());
                if *count == 1 {
                    message = message.message_id(format!("{sequence:033x}"));
                }
                unconfirmed.push_back(self.context.send_publish(subject.clone(), message).await?);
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
        let pulls = consumer.stream().max_messages_per_batch(self.job.depth as usize);
        let mut messages = self.runtime.block_on(pulls.messages())?;
        Ok(move || {
            self.runtime.block_on(async {
                let message = messages.next().await.ok_or("the server hung up")??;
                let sequence = payload::read(&message.payload, self.job)?;
                message.ack().await.map_err(|error| error.to_string())?;
                if (sequence + 1) % self.job.depth == 0 {
                    self.client.publish(PROGRESS, Vec::new().into()).await?;
                }
                Ok(sequence)
            })
        })
    }
}
