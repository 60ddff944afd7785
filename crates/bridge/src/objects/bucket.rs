//! Storing, reading and removing the objects of one bucket.

use std::cell::Cell;
use std::collections::VecDeque;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, ensure};
use async_nats::HeaderMap;
use async_nats::jetstream::message::StreamMessage;
use async_nats::jetstream::stream::{self, RawMessageErrorKind, RetentionPolicy, Stream};
use base64::prelude::{BASE64_URL_SAFE, Engine};
use bytes::Bytes;
use ring::digest;
use serde::Deserialize;
use tokio::sync::OnceCell;

use super::upload::{self, Upload};
use crate::config::Streams;
use crate::nats::Link;
use crate::streams::{self, Load, RECORD_OVERHEAD, Room};

/// Where a chunk belongs, so that one left by an interrupted attempt does no harm.
const OFFSET: &str = "Brokerd-Offset";

const MAX_CHUNK_BYTES: usize = 512 << 10;
const CHUNKS_IN_FLIGHT: usize = 16;

/// An upper bound on the bytes of a chunk's header.
const CHUNK_HEADER_BYTES: usize = 128;

/// An upper bound on the bytes of an object's description.
const DESCRIPTION_BYTES: u64 = 1024;

/// The bucket beside a stream. It is created when it is first needed.
pub struct Bucket<'a> {
    link: &'a Link,
    name: String,
    pub(super) wanted: stream::Config,
    stream: OnceCell<Stream>,
    room: Cell<Option<Room>>,
    max_bytes: u64,
    is_read_once: bool,
    pub(super) grace: Duration,
}

/// The part of an object's description that a reader needs.
#[derive(Deserialize)]
pub struct Object {
    pub size: usize,
    pub(super) nuid: String,
    #[serde(default)]
    deleted: bool,
}

impl<'a> Bucket<'a> {
    pub fn beside(link: &'a Link, settings: &Streams, stream: &stream::Config) -> Self {
        let name = format!("{}_payloads", stream.name);
        let wanted = stream::Config {
            subjects: vec![format!("$O.{name}.C.>"), format!("$O.{name}.M.>")],
            allow_rollup: true,
            allow_direct: true,
            // A payload is stored before its message, and must not expire before it.
            max_age: stream.max_age.saturating_mul(2),
            storage: stream.storage,
            num_replicas: stream.num_replicas,
            ..streams::template(settings, &format!("OBJ_{name}"))
        };
        let is_read_once = stream.retention == RetentionPolicy::WorkQueue;
        Self {
            link,
            name,
            wanted,
            stream: OnceCell::new(),
            room: Cell::new(None),
            max_bytes: settings.max_bytes,
            is_read_once,
            grace: upload::grace(stream),
        }
    }

    async fn stream(&self) -> Result<&Stream> {
        self.stream.get_or_try_init(|| streams::open(self.link, self.wanted.clone())).await
    }

    pub async fn config(&self) -> Result<&stream::Config> {
        Ok(&self.stream().await?.cached_info().config)
    }

    async fn bounds(&self) -> Result<Load> {
        let settings = Load { messages: u64::MAX, bytes: self.max_bytes };
        Ok(streams::bounds(self.config().await?, self.is_read_once.then_some(settings)))
    }

    /// `kind` is `C` for an object's chunks, `M` for its description, or `*` for both.
    pub(super) fn subject(&self, kind: char, object: &str) -> String {
        format!("$O.{}.{kind}.{}", self.name, BASE64_URL_SAFE.encode(object))
    }

    /// The subject of the note that an object's message is finished. It outlasts the object.
    fn finished_subject(&self, object: &str) -> String {
        self.subject('C', object) + ".finished"
    }

    fn chunk_bytes(&self) -> usize {
        self.link.client.max_payload().saturating_sub(CHUNK_HEADER_BYTES).clamp(1, MAX_CHUNK_BYTES)
    }

    /// An upper bound on what a payload takes of the bucket's `max_bytes`.
    fn footprint(&self, object: &str, len: usize) -> u64 {
        let overhead =
            RECORD_OVERHEAD as usize + CHUNK_HEADER_BYTES + self.subject('C', object).len();
        (len + len.div_ceil(self.chunk_bytes()) * overhead) as u64 + DESCRIPTION_BYTES
    }

    /// Why a payload can never be stored, if that is so.
    pub async fn refusal(&self, object: &str, len: usize) -> Result<Option<String>> {
        let max = self.bounds().await?.bytes;
        Ok((self.footprint(object, len) > max).then(|| {
            format!(
                "its payload of {len} bytes does not fit in the bucket {:?}, whose max_bytes is {max}",
                self.name
            )
        }))
    }

    /// Stores a payload once there is room.
    pub async fn put(&self, object: &str, payload: &Bytes) -> Result<Upload> {
        // A whole copy from an earlier attempt may be about to be collected, so it is replaced.
        // It stays until then, since an importer may have its message.
        let earlier = self.last(&self.subject('M', object)).await?;
        if earlier.is_none() {
            self.remove_part(object).await?;
            let mut room = match self.room.take() {
                Some(room) => room,
                None => Room::new(self.stream().await?.clone(), self.bounds().await?),
            };
            room.take(self.footprint(object, payload.len()), Load::default).await?;
            self.room.set(Some(room));
        }
        match (self.write(object, payload).await, earlier) {
            (Ok(upload), None) => Ok(upload),
            (Ok(upload), Some(earlier)) => {
                self.purge(self.subject('*', object), Some(earlier.sequence)).await.map(|()| upload)
            }
            (Err(error), _) => {
                // Exporters that each kept a part could fill the bucket, and none would ever
                // finish.
                if let Ok(None) = self.last(&self.subject('M', object)).await {
                    let _ = self.remove_part(object).await;
                }
                Err(anyhow!("cannot store a payload in the bucket {:?}: {error}", self.name))
            }
        }
    }

    /// Removes the chunks of an object that has no description.
    async fn remove_part(&self, object: &str) -> Result<()> {
        let subject = self.subject('C', object);
        if self.last(&subject).await?.is_some() { self.purge(subject, None).await } else { Ok(()) }
    }

    async fn write(&self, object: &str, payload: &Bytes) -> Result<Upload> {
        let mut upload = Upload::begin(self.grace);
        let (jetstream, chunk_bytes) = (&self.link.jetstream, self.chunk_bytes());
        let mut digest = digest::Context::new(&digest::SHA256);
        let mut unconfirmed = VecDeque::new();
        for (index, chunk) in payload.chunks(chunk_bytes).enumerate() {
            let mut headers = HeaderMap::new();
            headers.insert(OFFSET, (index * chunk_bytes).to_string());
            let (subject, bytes) = (self.subject('C', object), payload.slice_ref(chunk));
            unconfirmed.push_back(jetstream.publish_with_headers(subject, headers, bytes).await?);
            // The server gets on with the chunk while it is hashed.
            tokio::task::yield_now().await;
            digest.update(chunk);
            if unconfirmed.len() == CHUNKS_IN_FLIGHT
                && let Some(oldest) = unconfirmed.pop_front()
            {
                oldest.await?;
                upload.advance()?;
            }
        }
        for confirmation in unconfirmed {
            confirmation.await?;
            upload.advance()?;
        }
        let description = serde_json::json!({
            "name": object,
            "bucket": self.name,
            "nuid": BASE64_URL_SAFE.encode(object),
            "size": payload.len(),
            "chunks": payload.len().div_ceil(chunk_bytes),
            "mtime": humantime::format_rfc3339(SystemTime::now()).to_string(),
            "digest": format!("SHA-256={}", BASE64_URL_SAFE.encode(digest.finish())),
            "options": { "max_chunk_size": chunk_bytes },
        });
        jetstream.publish(self.subject('M', object), description.to_string().into()).await?.await?;
        upload.advance().map(|()| upload)
    }

    pub async fn find(&self, object: &str) -> Result<Option<Object>> {
        let Some(last) = self.last(&self.subject('M', object)).await? else { return Ok(None) };
        let found: Object =
            serde_json::from_slice(&last.payload).context("its object's description is damaged")?;
        Ok((!found.deleted).then_some(found))
    }

    /// Fills all of `out`, which has the object's size.
    pub async fn read(&self, object: &Object, out: &mut [u8]) -> Result<()> {
        let subject = format!("$O.{}.C.{}", self.name, object.nuid);
        let (mut filled, mut sequence) = (0, 1);
        while filled < out.len() {
            let chunk = self.next(&subject, sequence).await?;
            sequence = chunk.sequence + 1;
            let offset = chunk.headers.get(OFFSET).and_then(|offset| offset.as_str().parse().ok());
            let known = filled.checked_sub(offset.unwrap_or(filled));
            if let Some(new) = known.and_then(|known| chunk.payload.get(known..)) {
                ensure!(new.len() <= out.len() - filled, "its object is longer than described");
                out[filled..][..new.len()].copy_from_slice(new);
                filled += new.len();
            }
        }
        Ok(())
    }

    /// Removes an object whose message is finished, unless other consumers may still come to it.
    ///
    /// The message may come again all the same, so a note tells this from the loss of an object.
    pub async fn remove(&self, object: &str) -> Result<()> {
        if !self.is_read_once {
            return Ok(());
        }
        self.link.jetstream.publish(self.finished_subject(object), Bytes::new()).await?.await?;
        self.purge(self.subject('*', object), None).await
    }

    /// Whether the object was [removed](Self::remove) because its message was finished.
    pub async fn is_finished(&self, object: &str) -> Result<bool> {
        Ok(self.last(&self.finished_subject(object)).await?.is_some())
    }

    pub(super) async fn purge(&self, subject: String, through: Option<u64>) -> Result<()> {
        let request = self.stream().await?.purge().filter(subject);
        let purged = match through {
            Some(sequence) => request.sequence(sequence + 1).await,
            None => request.await,
        };
        purged.map(drop).map_err(|error| anyhow!("cannot remove a stored payload: {error}"))
    }

    /// Asks the stream's leader, since a replica that lags would miss it.
    async fn last(&self, subject: &str) -> Result<Option<StreamMessage>> {
        match self.stream().await?.get_last_raw_message_by_subject(subject).await {
            Ok(message) => Ok(Some(message)),
            Err(error) if error.kind() == RawMessageErrorKind::NoMessageFound => Ok(None),
            Err(error) => Err(anyhow!("cannot look into the bucket {:?}: {error}", self.name)),
        }
    }

    /// Any replica answers quickly. The leader answers in base64, but has every chunk.
    async fn next(&self, subject: &str, sequence: u64) -> Result<StreamMessage> {
        let stream = self.stream().await?;
        if stream.cached_info().config.allow_direct
            && let Ok(chunk) = stream.direct_get_next_for_subject(subject, Some(sequence)).await
        {
            return Ok(chunk);
        }
        let chunk = stream.get_first_raw_message_by_subject(subject, sequence).await;
        chunk.map_err(|error| anyhow!("cannot read its object: {error}"))
    }
}
