//! From a local queue to a subject. A claim is acknowledged once JetStream has confirmed it.
//!
//! Every failure has the same remedy: the claims are released, which costs no attempt, and a new
//! session sends them again. JetStream knows by their ids which of them it has already.

mod durability;
mod window;

use std::cell::RefCell;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, anyhow, bail};
use async_nats::jetstream::publish::PublishAck;
use async_nats::jetstream::response::Response;
use async_nats::jetstream::stream::{RetentionPolicy, Stream};
use async_nats::{Subject, Subscriber};
use brokerd_client::{Claim, ErrorKind, Message, MessageId, Outcome, Queue, QueueInfo};
use bytes::Bytes;
use futures_util::StreamExt;
use serde::Deserialize;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use self::window::Window;
use crate::config::{Config, Route};
use crate::nats::Link;
use crate::objects::Bucket;
use crate::retry::{Retry, Stop};
use crate::streams::{self, Load, RECORD_OVERHEAD, Room, limit};
use crate::{headers, local};

const LOCAL_REFERENCES: &str = "it holds local references (objects or queues), which the bridge cannot carry to another machine";

/// After this long, the daemon is asked again whether the queue is durable.
const DURABILITY_INTERVAL: Duration = Duration::from_millis(10);

/// What the messages of one claim share.
struct Batch {
    claimed: SystemTime,
    is_durable: bool,
    /// When the daemon last said whether they are durable, unless they have waited for room since.
    looked: Option<Instant>,
}

/// Exports until something fails, or until it is told to stop.
pub async fn session(
    config: &Config,
    route: &Route,
    link: &Link,
    retry: &Retry,
    stop: &Stop,
) -> Result<()> {
    let Some(opened) = stop.unless(Exporter::open(config, route, link, retry)).await else {
        return Ok(());
    };
    let (exporter, mut answers) = opened?;
    retry.announce(format_args!("exporting to {:?}", route.subject));
    let work = async {
        tokio::select! {
            failed = exporter.send_all() => failed,
            failed = exporter.confirm_all(&mut answers) => failed,
            failed = exporter.watch() => failed,
        }
    };
    let ended = stop.unless(link.while_up(work)).await;
    exporter.close(&mut answers).await;
    ended.unwrap_or(Ok(()))
}

struct Exporter<'a> {
    config: &'a Config,
    route: &'a Route,
    link: &'a Link,
    retry: &'a Retry,
    queue: Queue,
    stream: Stream,
    bounds: Load,
    bucket: Bucket<'a>,
    subject: Subject,
    /// The answer to a message comes to this, followed by its number in the window.
    inbox: String,
    window: RefCell<Window>,
    has_room: Notify,
}

impl<'a> Exporter<'a> {
    async fn open(
        config: &'a Config,
        route: &'a Route,
        link: &'a Link,
        retry: &'a Retry,
    ) -> Result<(Self, Subscriber)> {
        let has_ended = |info: &QueueInfo| {
            (info.shut_down && info.ready + info.delayed + info.in_flight == 0)
                .then_some("it has been shut down")
        };
        let queue = local::open(config, &route.queue, has_ended).await?;
        let is_durable = queue.info()?.durable;
        let open_stream = async {
            // Checked before the stream is created, since an unsafe one would keep its name from a
            // safe one.
            if is_durable {
                let found = streams::find(link, &route.stream).await?;
                let new = streams::template(&config.streams, &route.stream);
                let stream = found.as_ref().map_or(&new, |found| &found.cached_info().config);
                durability::check(stream, &config.nats, link)?;
            }
            streams::open_for(link, &config.streams, route).await
        };
        let stream = link.while_up(open_stream).await?;
        let inbox = format!("{}.", link.client.new_inbox());
        let answers = link.client.subscribe(format!("{inbox}*")).await?;
        let found = &stream.cached_info().config;
        let settings =
            Load { messages: config.streams.max_messages, bytes: config.streams.max_bytes };
        let drains = found.retention != RetentionPolicy::Limits;
        let exporter = Self {
            bounds: streams::bounds(found, drains.then_some(settings)),
            bucket: Bucket::beside(link, &config.streams, found),
            subject: route.subject.as_str().into(),
            window: RefCell::default(),
            has_room: Notify::new(),
            config,
            route,
            link,
            retry,
            queue,
            stream,
            inbox,
        };
        Ok((exporter, answers))
    }

    async fn send_all(&self) -> Result<()> {
        let mut room = Room::new(self.stream.clone(), self.bounds);
        // Sizes are not known before a claim, so the last batch stands for the next.
        let mut largest = self.route.window_bytes;
        loop {
            let claims = self.claim(largest).await?;
            largest = claims.iter().map(|claim| claim.len() as u64).max().unwrap_or(largest);
            let is_durable = claims.iter().any(Claim::is_durable);
            let mut batch =
                Batch { claimed: SystemTime::now(), is_durable, looked: Some(Instant::now()) };
            let admit = |claim: Claim| {
                let (id, (message, lease)) = (claim.id(), claim.into_parts());
                (self.window.borrow_mut().add(lease, message.len() as u64), id, message)
            };
            let admitted: Vec<_> = claims.into_iter().map(admit).collect();
            for (number, id, message) in admitted {
                self.send(&mut room, number, id, message, &mut batch).await?;
            }
        }
    }

    /// Claims as many messages of `size` as the window has room for, once a quarter of it is free:
    /// each batch wakes the daemon, the producer and the server.
    async fn claim(&self, size: u64) -> Result<Vec<Claim>> {
        let count = loop {
            let claimed = self.window.borrow().claimed;
            let by_bytes =
                self.route.window_bytes.saturating_sub(claimed.bytes).div_ceil(size.max(1));
            let by_count = self.route.window - claimed.messages;
            if by_bytes > 0 && by_count >= self.route.window.div_ceil(4) {
                break by_bytes.min(by_count);
            }
            self.has_room.notified().await;
        };
        let marks = self.queue.marks_passed();
        match self.queue.claim_many_async(count as usize, None).await {
            // Ends of epochs and lost producers are not carried.
            Err(_) if self.queue.marks_passed() > marks => Ok(Vec::new()),
            Err(error) if error.kind() == ErrorKind::ShutDown => bail!("the queue has ended"),
            claims => Ok(claims?),
        }
    }

    async fn send(
        &self,
        room: &mut Room,
        number: u64,
        id: MessageId,
        message: Message,
        batch: &mut Batch,
    ) -> Result<()> {
        if !message.contained().is_empty() {
            return self.reject(number, LOCAL_REFERENCES).await;
        }
        let mut headers = headers::encode(id, &message, batch.claimed)?;
        let (mut payload, max) = (Bytes::from_owner(message), self.max_message_bytes());
        let mut bytes = headers::size(&headers) + payload.len() as u64;
        let mut object_name = None;
        if bytes > max {
            let object = id.to_string();
            headers.insert(headers::OBJECT, object.as_str());
            bytes = headers::size(&headers);
            if bytes > max {
                let reason = format!("its headers take {bytes} bytes, and NATS allows {max}");
                return self.reject(number, &reason).await;
            }
            if let Some(reason) = self.bucket.refusal(&object, payload.len()).await? {
                return self.reject(number, &reason).await;
            }
            object_name = Some(object);
        }
        bytes += self.overhead();
        if room.take(bytes, || self.window.borrow().unconfirmed).await? {
            batch.looked = None;
        }
        self.check_durability(batch, object_name.is_some()).await?;
        // The object is stored only now, since a sweep collects one whose message is long in
        // coming.
        let upload = match object_name {
            Some(name) => Some(self.bucket.put(&name, &std::mem::take(&mut payload)).await?),
            None => None,
        };
        if upload.is_some() {
            self.check_durability(batch, true).await?;
        }
        self.window.borrow_mut().note_sent(number, bytes, upload);
        let subject = self.subject.clone();
        let reply = [&self.inbox, itoa::Buffer::new().format(number)].concat();
        let sent =
            self.link.client.publish_with_reply_and_headers(subject, reply, headers, payload);
        sent.await.map_err(|error| anyhow!("cannot publish: {error}"))
    }

    /// A queue can become durable while it is exported, and even while a batch waits for room.
    async fn check_durability(&self, batch: &mut Batch, has_object: bool) -> Result<()> {
        if !batch.is_durable && batch.looked.is_none_or(|it| it.elapsed() > DURABILITY_INTERVAL) {
            (batch.is_durable, batch.looked) = (self.queue.info()?.durable, Some(Instant::now()));
        }
        if batch.is_durable {
            durability::check(&self.stream.cached_info().config, &self.config.nats, self.link)?;
            if has_object {
                durability::check(self.bucket.config().await?, &self.config.nats, self.link)?;
            }
        }
        Ok(())
    }

    fn overhead(&self) -> u64 {
        RECORD_OVERHEAD + self.subject.len() as u64
    }

    /// The most that the headers and the payload of one message may have.
    fn max_message_bytes(&self) -> u64 {
        let stream = &self.stream.cached_info().config;
        let by_stream =
            limit(stream.max_bytes).min(self.bounds.bytes).saturating_sub(self.overhead());
        by_stream.min(limit(stream.max_message_size)).min(self.link.client.max_payload() as u64)
    }

    async fn reject(&self, number: u64, reason: &str) -> Result<()> {
        let Some(flight) = self.window.borrow_mut().remove(number) else { return Ok(()) };
        tracing::warn!("a message has become a dead letter: {reason}");
        Ok(flight.lease.settle_async(Outcome::Reject(reason)).await?)
    }

    async fn confirm_all(&self, answers: &mut Subscriber) -> Result<()> {
        loop {
            self.confirm_next(answers).await?;
            self.retry.note_progress();
            self.has_room.notify_one();
        }
    }

    async fn confirm_next(&self, answers: &mut Subscriber) -> Result<()> {
        let answer = answers.next().await.context("the connection to NATS has closed")?;
        let number = answer.subject.strip_prefix(&self.inbox).and_then(|rest| rest.parse().ok());
        let Some(number) = number else { return Ok(()) };
        let checked =
            confirmation(&answer).and_then(|()| self.window.borrow_mut().finish_upload(number));
        checked.inspect_err(|_| self.window.borrow_mut().note_answered(number))?;
        let Some(flight) = self.window.borrow_mut().remove(number) else { return Ok(()) };
        match flight.lease.settle_async(Outcome::Ack).await {
            // The next claim finds that too, and what is on its way meanwhile can still arrive.
            Err(error) if error.kind() == ErrorKind::Disconnected => Ok(()),
            acknowledged => Ok(acknowledged?),
        }
    }

    /// Fails once a message has gone unanswered for too long, as it does when a leader is lost.
    async fn watch(&self) -> Result<()> {
        loop {
            let oldest = self.window.borrow().oldest_unconfirmed();
            sleep(self.link.timeout).await;
            if oldest.is_some() && oldest == self.window.borrow().oldest_unconfirmed() {
                bail!("JetStream has not confirmed a message within {:?}", self.link.timeout);
            }
        }
    }

    /// Takes the answers that are still coming, and gives back the other claims.
    async fn close(self, answers: &mut Subscriber) {
        let rest = async {
            while self.link.is_up() && self.window.borrow().oldest_unconfirmed().is_some() {
                let _ = self.confirm_next(answers).await;
            }
        };
        let _ = timeout(self.link.timeout / 4, rest).await;
        for lease in self.window.into_inner().into_leases() {
            // If the daemon has gone, so have the claims.
            let _ = lease.settle_async(Outcome::Release).await;
        }
    }
}

/// What matters of a [`PublishAck`], which would allocate for the rest.
#[derive(Deserialize)]
struct Stored {
    #[serde(rename = "seq")]
    sequence: u64,
}

/// Fails unless the answer says that the stream has the message.
fn confirmation(answer: &async_nats::Message) -> Result<()> {
    if let Some(status) = answer.status {
        bail!("no stream answers on the subject (status {status})");
    }
    // `Response` would copy every answer before it tries each form.
    if let Ok(stored) = serde_json::from_slice::<Stored>(&answer.payload)
        // A refusal has the sequence 0. So has, on some servers, a repeat of what was never stored.
        && stored.sequence > 0
    {
        return Ok(());
    }
    match serde_json::from_slice::<Response<PublishAck>>(&answer.payload) {
        Ok(Response::Err { error }) => bail!("JetStream refused a message: {error}"),
        _ => bail!("JetStream answered a message without storing it"),
    }
}
