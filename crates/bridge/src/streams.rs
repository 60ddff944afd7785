//! Streams: creating them, and staying within their bounds.

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use async_nats::jetstream::stream::{self, DiscardPolicy, RetentionPolicy, Stream};
use tokio::time::{Instant, sleep_until};

use crate::config::{Route, Streams};
use crate::nats::Link;

/// At least what the server stores beside a message's subject, headers and payload.
pub const RECORD_OVERHEAD: u64 = 64;

/// The pauses between looks at a stream that is full.
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

/// What the bridge's streams have in common.
///
/// They have no limits: exporters keep to the [`bounds`] themselves. A server that is killed can
/// bring back finished messages, and then drops the oldest unfinished ones to meet a stream's limit.
pub fn template(settings: &Streams, name: &str) -> stream::Config {
    stream::Config {
        name: name.into(),
        discard: DiscardPolicy::New,
        storage: settings.storage,
        num_replicas: settings.replicas,
        ..Default::default()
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

fn covers(pattern: &str, subject: &str) -> bool {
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

/// The most that exporters let a stream hold. `settings` count only if finished messages leave it.
pub fn bounds(stream: &stream::Config, settings: Option<Load>) -> Load {
    let own = |value| if stream.discard == DiscardPolicy::New { limit(value) } else { u64::MAX };
    let settings = settings.unwrap_or(Load { messages: u64::MAX, bytes: u64::MAX });
    Load {
        messages: own(stream.max_messages).min(settings.messages),
        bytes: own(stream.max_bytes).min(settings.bytes),
    }
}

/// What may be published before the next look at a stream.
pub struct Room {
    stream: Stream,
    bounds: Load,
    left: Load,
    looked: Option<Instant>,
}

impl Room {
    pub fn new(stream: Stream, bounds: Load) -> Self {
        Self { stream, bounds, left: Load::default(), looked: None }
    }

    /// Waits until a message of `bytes` fits, beside what is `on_its_way`.
    pub async fn take(&mut self, bytes: u64, on_its_way: impl Fn() -> Load) -> Result<()> {
        let mut pause = SHORTEST_PAUSE;
        while self.left.messages == 0 || self.left.bytes < bytes {
            if let Some(due) = self.looked.map(|at| at + pause).filter(|&due| due > Instant::now())
            {
                sleep_until(due).await;
            }
            pause = (2 * pause).min(LONGEST_PAUSE);
            let free = self.look(on_its_way()).await?;
            // Half is left for other exporters.
            self.left.messages = free.messages.div_ceil(2);
            self.left.bytes = (free.bytes / 2).max(bytes).min(free.bytes);
        }
        self.left.messages -= 1;
        self.left.bytes -= bytes;
        Ok(())
    }

    async fn look(&mut self, on_its_way: Load) -> Result<Load> {
        let info = self.stream.get_info().await;
        let state = info.map_err(|error| anyhow!("cannot look at the stream: {error}"))?.state;
        self.looked = Some(Instant::now());
        Ok(Load {
            messages: self.bounds.messages.saturating_sub(state.messages + on_its_way.messages),
            bytes: self.bounds.bytes.saturating_sub(state.bytes + on_its_way.bytes),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::covers;

    #[test]
    fn wildcards_cover_whole_tokens() {
        assert!(["a.b", "a.*", "*.*", "a.>", ">"].iter().all(|pattern| covers(pattern, "a.b")));
        assert!(!["a", "a.bc", "*", "a.b.>", "a.b.*"].iter().any(|pattern| covers(pattern, "a.b")));
    }
}
