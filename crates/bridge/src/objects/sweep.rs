//! Collecting the objects that no message names, such as those of an exporter that died.
//!
//! An object is stored before its message. So a sweep takes only what has not changed for the
//! grace period, and an exporter that has paused for nearly that long stores its object again.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use async_nats::jetstream::stream::{RawMessageErrorKind, Stream};
use base64::prelude::{BASE64_URL_SAFE, Engine};
use futures_util::TryStreamExt;
use tokio::time::sleep;

use super::bucket::Bucket;
use super::upload::SHORTEST_GRACE;
use crate::config::{Config, Route};
use crate::nats::Link;
use crate::retry::printable;
use crate::{headers, streams};

/// A sweep may read the whole stream, so the next one waits this long for each message read.
const REST_PER_MESSAGE: Duration = Duration::from_millis(5);

/// What a bucket had at one time.
#[derive(Default)]
struct Listing {
    created: i128,
    last_sequence: u64,
    /// The subjects and how many messages each has, by the token that an object's subjects share.
    objects: BTreeMap<String, BTreeMap<String, usize>>,
}

/// Sweeps the bucket of a route's stream for as long as it is polled.
pub async fn keep_swept(config: &Config, route: &Route, link: &Link) -> ! {
    let (mut pause, mut earlier) = (SHORTEST_GRACE, None);
    let mut has_complained = false;
    loop {
        sleep(pause).await;
        let round = async {
            let Some(stream) = streams::find(link, &route.stream).await? else { return Ok(()) };
            let bucket = Bucket::beside(link, &config.streams, &stream.cached_info().config);
            pause = bucket.grace;
            let Some(found) = streams::find(link, &bucket.wanted.name).await? else {
                return Ok(());
            };
            let listing = Listing::of(&found).await?;
            let mut unused =
                earlier.take().map(|it: Listing| it.unchanged_in(&listing)).unwrap_or_default();
            let read = bucket.spare_named(&mut unused, &stream).await?;
            pause = pause.max(REST_PER_MESSAGE * read);
            earlier = Some(listing);
            for subject in unused.objects.into_values().flat_map(BTreeMap::into_keys) {
                bucket.purge(subject, Some(unused.last_sequence)).await?;
            }
            Ok(())
        };
        match link.while_up(round).await {
            Ok(()) => has_complained = false,
            Err(error) if !std::mem::replace(&mut has_complained, true) => {
                tracing::warn!(
                    "cannot collect unused payloads: {}; will try again",
                    printable(error)
                );
            }
            Err(_) => {}
        }
    }
}

impl Listing {
    async fn of(bucket: &Stream) -> Result<Self> {
        let mut subjects = bucket.info_with_subjects(">").await?;
        let mut listing = Self {
            created: subjects.info.created.unix_timestamp_nanos(),
            last_sequence: subjects.info.state.last_sequence,
            objects: BTreeMap::new(),
        };
        while let Some((subject, count)) = subjects.try_next().await? {
            if let Some(token) = subject.split('.').nth(3) {
                listing.objects.entry(token.into()).or_default().insert(subject, count);
            }
        }
        Ok(listing)
    }

    /// Keeps the objects that are the same in a `later` listing.
    fn unchanged_in(mut self, later: &Self) -> Self {
        let is_same_bucket = self.created == later.created;
        self.objects
            .retain(|token, subjects| is_same_bucket && later.objects.get(token) == Some(subjects));
        self
    }
}

impl Bucket<'_> {
    /// Takes out of a listing the objects that a message in `stream` names. Says how many it read.
    async fn spare_named(&self, listing: &mut Listing, stream: &Stream) -> Result<u32> {
        let unused = &mut listing.objects;
        if unused.is_empty() {
            return Ok(0);
        }
        let state = stream.get_info().await?.state;
        let (mut sequence, mut read) = (state.first_sequence.max(1), 0u32);
        while sequence <= state.last_sequence && !unused.is_empty() {
            let message = match stream.get_first_raw_message_by_subject(">", sequence).await {
                Err(error) if error.kind() == RawMessageErrorKind::NoMessageFound => break,
                message => message?,
            };
            (sequence, read) = (message.sequence + 1, read.saturating_add(1));
            let Some(name) = message.headers.get(headers::OBJECT) else { continue };
            let subjects = unused.remove(&BASE64_URL_SAFE.encode(name.as_str()));
            // Other clients keep an object's chunks under a token that only its description has.
            if !subjects.is_some_and(|it| it.contains_key(&self.subject('C', name.as_str())))
                && let Some(object) = self.find(name.as_str()).await?
            {
                unused.remove(&object.nuid);
            }
        }
        Ok(read)
    }
}
