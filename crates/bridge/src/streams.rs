//! Streams: creating them, and staying within their bounds.

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use async_nats::jetstream::ErrorCode;
use async_nats::jetstream::context::GetStreamErrorKind;
use async_nats::jetstream::stream::{self, DiscardPolicy, RetentionPolicy, Stream};
use tokio::time::{Instant, sleep_until};

use crate::config::{Route, Streams};
use crate::nats::Link;

/// An upper bound on what the server stores beside a message's subject, headers and payload.
pub const RECORD_OVERHEAD: u64 = 64;

/// The pauses between requests for a stream's state.
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

/// Such a request costs the server as much as many messages, and importers have work while the
/// stream is full. So the pause adapts until requests find about this share of the stream free.
const FREE_SHARE: f64 = 0.3;

/// What the bridge's streams have in common.
///
/// They have no limits: exporters keep to the [`bounds`] themselves. A server that is killed can
/// bring back finished messages, and then drops the oldest unfinished ones to meet a stream's
/// limit.
pub fn template(settings: &Streams, name: &str) -> stream::Config {
    stream::Config {
        name: name.into(),
        discard: DiscardPolicy::New,
        storage: settings.storage,
        num_replicas: settings.replicas,
        ..Default::default()
    }
}

/// Opens a stream if it exists.
pub async fn find(link: &Link, name: &str) -> Result<Option<Stream>> {
    match link.jetstream.get_stream(name).await {
        Ok(stream) => Ok(Some(stream)),
        Err(error) => match error.kind() {
            GetStreamErrorKind::JetStream(it) if it.error_code() == ErrorCode::STREAM_NOT_FOUND => {
                Ok(None)
            }
            _ => Err(anyhow!("cannot open the stream {name:?}: {error}")),
        },
    }
}

/// Opens a stream as it is, or creates it.
pub async fn open(link: &Link, wanted: stream::Config) -> Result<Stream> {
    let name = wanted.name.clone();
    let stream = link.jetstream.get_or_create_stream(wanted).await;
    stream.map_err(|error| anyhow!("cannot open or create the stream {name:?}: {error}"))
}

/// Opens the stream of a route, or creates it as a work queue.
pub async fn open_for(link: &Link, settings: &Streams, route: &Route) -> Result<Stream> {
    let wanted = stream::Config {
        subjects: vec![route.subject.clone()],
        retention: RetentionPolicy::WorkQueue,
        duplicate_window: settings.duplicate_window,
        ..template(settings, &route.stream)
    };
    let stream = open(link, wanted).await?;
    let subjects = &stream.cached_info().config.subjects;
    ensure!(
        subjects.iter().any(|pattern| covers(pattern, &route.subject)),
        "the stream {:?} takes {subjects:?}, not {:?}; give the route another `stream` or `subject`",
        route.stream,
        route.subject,
    );
    Ok(stream)
}

pub fn covers(pattern: &str, subject: &str) -> bool {
    let (mut patterns, mut tokens) = (pattern.split('.'), subject.split('.'));
    loop {
        match (patterns.next(), tokens.next()) {
            (None, None) | (Some(">"), Some(_)) => return true,
            (Some(pattern), Some(token)) if pattern == "*" || pattern == token => {}
            _ => return false,
        }
    }
}

/// A stream's limit, which is none unless it is positive.
pub fn limit(value: impl Into<i64>) -> u64 {
    u64::try_from(value.into()).ok().filter(|&value| value > 0).unwrap_or(u64::MAX)
}

/// A number of messages, and their bytes.
#[derive(Clone, Copy, Default)]
pub struct Load {
    pub messages: u64,
    pub bytes: u64,
}

impl Load {
    /// The smaller of its shares of the messages and of the bytes.
    fn share_of(self, whole: Self) -> f64 {
        (self.messages as f64 / whole.messages as f64).min(self.bytes as f64 / whole.bytes as f64)
    }
}

/// The most that exporters let a stream hold. `settings` count only if finished messages leave it.
pub fn bounds(stream: &stream::Config, settings: Option<Load>) -> Load {
    let own = |value| if stream.discard == DiscardPolicy::New { limit(value) } else { u64::MAX };
    let settings = settings.unwrap_or(Load { messages: u64::MAX, bytes: u64::MAX });
    Load {
        messages: own(stream.max_messages).min(settings.messages),
        bytes: own(stream.max_bytes).min(settings.bytes),
    }
}

/// What may be published before the stream's state must be asked for again.
pub struct Room {
    stream: Stream,
    bounds: Load,
    left: Load,
    pause: Duration,
    next_look: Instant,
}

impl Room {
    pub fn new(stream: Stream, bounds: Load) -> Self {
        let (pause, next_look) = (SHORTEST_PAUSE, Instant::now());
        Self { stream, bounds, left: Load::default(), pause, next_look }
    }

    /// Waits until a message of `bytes` fits, beside what is `on_its_way`. True if it has had to
    /// look at the stream.
    pub async fn take(&mut self, bytes: u64, on_its_way: impl Fn() -> Load) -> Result<bool> {
        let mut has_looked = false;
        while self.left.messages == 0 || self.left.bytes < bytes {
            has_looked = true;
            if self.next_look > Instant::now() {
                sleep_until(self.next_look).await;
            }
            let free = self.look(on_its_way()).await?;
            let share = if free.bytes < bytes { 0.0 } else { free.share_of(self.bounds) };
            self.pause = next_pause(self.pause, share);
            self.next_look = Instant::now() + self.pause;
            // Half is left for other exporters.
            self.left.messages = free.messages.div_ceil(2);
            self.left.bytes = (free.bytes / 2).max(bytes).min(free.bytes);
        }
        self.left.messages -= 1;
        self.left.bytes -= bytes;
        Ok(has_looked)
    }

    async fn look(&self, on_its_way: Load) -> Result<Load> {
        let info = self.stream.get_info().await;
        let state = info.map_err(|error| anyhow!("cannot look at the stream: {error}"))?.state;
        Ok(Load {
            messages: self.bounds.messages.saturating_sub(state.messages + on_its_way.messages),
            bytes: self.bounds.bytes.saturating_sub(state.bytes + on_its_way.bytes),
        })
    }
}

fn next_pause(pause: Duration, free_share: f64) -> Duration {
    // The stream is emptying quickly, and a long pause would leave the importers idle.
    if free_share > 2.0 * FREE_SHARE {
        return SHORTEST_PAUSE;
    }
    pause.mul_f64((FREE_SHARE / free_share).min(2.0)).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
}

#[cfg(test)]
mod tests {
    use super::{LONGEST_PAUSE, SHORTEST_PAUSE, covers, next_pause};

    #[test]
    fn a_full_stream_is_looked_at_seldom_and_an_empty_one_at_once() {
        let after_ten = (0..10).fold(SHORTEST_PAUSE, |pause, _| next_pause(pause, 0.0));
        assert_eq!(after_ten, LONGEST_PAUSE);
        assert!(next_pause(LONGEST_PAUSE, 0.5) < LONGEST_PAUSE);
        assert_eq!(next_pause(LONGEST_PAUSE, 1.0), SHORTEST_PAUSE);
    }

    #[test]
    fn wildcards_cover_whole_tokens() {
        assert!(["a.b", "a.*", "*.*", "a.>", ">"].iter().all(|pattern| covers(pattern, "a.b")));
        assert!(!["a", "a.bc", "*", "a.b.>", "a.b.*"].iter().any(|pattern| covers(pattern, "a.b")));
    }
}
