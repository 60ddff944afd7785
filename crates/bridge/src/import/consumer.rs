//! Opening the durable consumer, and making sure that it delivers just the route's messages.

use anyhow::{Result, anyhow, ensure};
use async_nats::jetstream::consumer::{self, AckPolicy};
use async_nats::jetstream::stream::{self, Stream};

use super::importer::Importer;
use super::pull::Replaced;
use crate::streams;

impl Importer<'_> {
    /// Opens or creates the stream and the consumer.
    pub(super) async fn attach(&self) -> Result<Stream> {
        let stream = streams::open_for(self.link, &self.config.streams, self.route).await?;
        let (info, name) = (stream.cached_info(), &self.consumer.name);
        let created = info.created.unix_timestamp_nanos();
        ensure!(
            self.stream_created.replace(Some(created)).is_none_or(|was| was == created),
            Replaced
        );

        let subject = &self.route.subject;
        let is_shared = is_shared(&info.config, subject);
        let wanted = consumer::Config {
            durable_name: Some(name.clone()),
            filter_subject: if is_shared { subject.clone() } else { String::new() },
            ack_policy: AckPolicy::Explicit,
            ack_wait: self.consumer.ack_wait,
            // Each importer has its own window, and the local queue counts the attempts.
            max_ack_pending: -1,
            max_deliver: -1,
            ..Default::default()
        };
        let consumer = stream.get_or_create_consumer(name, wanted).await;
        let consumer = consumer
            .map_err(|error| anyhow!("cannot open or create the consumer {name:?}: {error}"))?;
        let found = &consumer.cached_info().config;
        check(found, &info.config, subject).map_err(|flaw| {
            anyhow!("the consumer {name:?} {flaw}; give the route another `consumer`")
        })?;
        self.ack_wait.send_replace(found.ack_wait);
        Ok(stream)
    }
}

/// Whether a stream may have messages of other subjects.
fn is_shared(stream: &stream::Config, subject: &str) -> bool {
    stream.subjects != [subject] || stream.sources.as_ref().is_some_and(|all| !all.is_empty())
}

fn check(consumer: &consumer::Config, stream: &stream::Config, subject: &str) -> Result<()> {
    ensure!(
        consumer.deliver_subject.is_none() && consumer.ack_policy == AckPolicy::Explicit,
        "is not a pull consumer with explicit acknowledgement"
    );
    ensure!(!consumer.headers_only, "delivers no payloads");
    let filters = consumer.filter_subjects.iter().chain([&consumer.filter_subject]);
    let mut filters: Vec<&str> = filters.map(String::as_str).filter(|it| !it.is_empty()).collect();
    let is_right = match is_shared(stream, subject) {
        true => filters == [subject],
        false => filters.is_empty() || filters.iter().any(|it| streams::covers(it, subject)),
    };
    if filters.is_empty() {
        filters.extend(stream.subjects.iter().map(String::as_str));
    }
    ensure!(is_right, "takes {:?}, and not just {subject:?}", filters.join(", "));
    Ok(())
}
