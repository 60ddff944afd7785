//! A message inside the broker. There may be millions, so it is kept small.

use std::num::NonZeroU64;
use std::ops::{Deref, DerefMut};
use std::time::Duration;

use brokerd_protocol::limits::{MAX_DIRECT_BYTES, MAX_LIGHT_BYTES, MAX_WINDOW};
use brokerd_protocol::shared::direct::Item;
use brokerd_protocol::{Encoding, Headers, Post};
use serde::{Deserialize, Serialize};

use super::Time;
use super::access::Payer;
use super::holds::Held;
use super::table::{ClientId, ObjectId};

/// What a message's bookkeeping counts against the budget.
pub(super) const MESSAGE_COST: u64 = 128;

/// What it counts on top if it has extras.
pub(super) const EXTRAS_COST: u64 = 192;

/// The most that a message which goes on credit can count.
pub(super) const LIGHT_COST: u64 = MESSAGE_COST + EXTRAS_COST + MAX_LIGHT_BYTES as u64;

/// Boxed, because a message is moved several times on its way, and a wide move of fields that have
/// just been written stalls the processor.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub(super) struct Message(Box<Fields>);

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Fields {
    pub body: Body,
    pub extras: Option<Box<Extras>>,
    pub encoding: Encoding,
    /// Its priority; in a shuffle, the number that it drew.
    pub rank: i64,
    /// Given anew each time that it is put on a queue, and kept through retries.
    pub id: u64,
    /// When it joined its queue, as a number and as a time.
    pub serial: u64,
    pub since: Time,
    /// How many marks came before it.
    pub segment: u32,
    pub failures: u32,
    /// A consumer died holding it and one attempt is left, so it must not take others down with it.
    pub suspect: bool,
    pub payer: Option<Payer>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Body {
    Inline(#[serde(with = "serde_bytes")] Box<[u8]>),
    Object { id: ObjectId, len: u64 },
}

impl Default for Body {
    fn default() -> Self {
        Self::Inline(Box::default())
    }
}

/// What most messages do without.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Extras {
    #[serde(with = "serde_bytes")]
    pub headers: Box<[u8]>,
    pub refs: Box<[Held]>,
    /// Counted from `since`.
    pub ttl: Option<Duration>,
    /// Whom to tell when it leaves its queue, and by which number.
    pub receipt: Option<(ClientId, u64)>,
    /// Whether it still owes its receipt once it has become a dead letter.
    #[serde(default)]
    pub is_followed: bool,
    /// Whether such a message is among the dead letters now.
    #[serde(default)]
    pub is_followed_dead: bool,
    /// What the disk knows it by, if it is durable.
    pub key: Option<NonZeroU64>,
}

impl Deref for Message {
    type Target = Fields;

    #[inline(always)]
    fn deref(&self) -> &Fields {
        &self.0
    }
}

impl DerefMut for Message {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Fields {
        &mut self.0
    }
}

/// Messages that have ended, whose memory serves the next. In a stream, that saves every
/// allocation.
#[derive(Default)]
pub(super) struct Spent(Vec<Message>);

impl Spent {
    #[inline(always)]
    pub fn keep(&mut self, message: Message) {
        if self.0.len() < 2 * MAX_WINDOW as usize && message.weight() <= MAX_LIGHT_BYTES {
            self.0.push(message);
        }
    }

    /// A message for `post`, whose body is yet to be set.
    #[inline(always)]
    pub fn reuse(&mut self, post: &Post<'_>, refs: Vec<Held>) -> Message {
        let mut message = self.0.pop().unwrap_or_default();
        message.renew(post, refs);
        message
    }
}

impl Message {
    pub fn new(post: &Post<'_>, body: Body, refs: Vec<Held>) -> Self {
        let mut message = Self(Box::new(Fields { body, ..Fields::default() }));
        message.renew(post, refs);
        message
    }

    #[inline(always)]
    fn renew(&mut self, post: &Post<'_>, refs: Vec<Held>) {
        let Fields {
            body: _,
            extras,
            encoding,
            rank,
            id,
            serial,
            since,
            segment,
            failures,
            suspect,
            payer,
        } = &mut *self.0;
        let headers = post.headers.encoded();
        *extras = (!headers.is_empty() || !refs.is_empty() || post.ttl.is_some()).then(|| {
            let (headers, refs, ttl) = (headers.into(), refs.into(), post.ttl);
            Box::new(Extras { headers, refs, ttl, ..Extras::default() })
        });
        (*encoding, *rank) = (post.encoding, post.priority);
        (*id, *serial, *since, *segment, *failures, *suspect, *payer) = Default::default();
    }

    #[inline(always)]
    pub fn set_inline(&mut self, bytes: &[u8]) {
        match &mut self.body {
            Body::Inline(old) if old.len() == bytes.len() => old.copy_from_slice(bytes),
            body => *body = Body::Inline(bytes.into()),
        }
    }

    /// The length of its payload.
    pub fn size(&self) -> u64 {
        match &self.body {
            Body::Inline(bytes) => bytes.len() as u64,
            Body::Object { len, .. } => *len,
        }
    }

    pub fn inline_len(&self) -> usize {
        match &self.body {
            Body::Inline(bytes) => bytes.len(),
            Body::Object { .. } => 0,
        }
    }

    pub fn object(&self) -> Option<ObjectId> {
        match self.body {
            Body::Inline(_) => None,
            Body::Object { id, .. } => Some(id),
        }
    }

    pub fn headers(&self) -> Headers<'_> {
        Headers::from_encoded(self.extras.as_ref().map_or(&[], |extras| &extras.headers))
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers().iter().find_map(|(other, value)| (other == name).then_some(value))
    }

    pub fn refs(&self) -> &[Held] {
        self.extras.as_ref().map_or(&[], |extras| &extras.refs)
    }

    /// Visits everything that it keeps alive.
    #[inline(always)]
    pub fn for_each_hold(&self, mut visit: impl FnMut(Held)) {
        if let Some(id) = self.object() {
            visit(Held::Object(id));
        }
        self.refs().iter().copied().for_each(visit);
    }

    pub fn ttl(&self) -> Option<Duration> {
        self.extras.as_ref()?.ttl
    }

    /// Gives it its queue's time to live, unless it has its own.
    #[inline(always)]
    pub fn inherit_ttl(&mut self, ttl: Option<Duration>) {
        if ttl.is_some() && self.ttl().is_none() {
            self.extras.get_or_insert_default().ttl = ttl;
        }
    }

    #[inline(always)]
    pub fn key(&self) -> Option<NonZeroU64> {
        self.extras.as_ref()?.key
    }

    pub fn set_key(&mut self, key: Option<NonZeroU64>) {
        self.extras.get_or_insert_default().key = key;
    }

    pub fn expiry(&self) -> Option<Time> {
        self.ttl().map(|ttl| self.since + ttl)
    }

    /// The bytes that it has outside the arena, as [`Post::weight`] counts them.
    pub fn weight(&self) -> usize {
        self.inline_len() + self.headers().encoded().len() + self.refs().len() * Post::REF_WEIGHT
    }

    /// What it counts against the budget, apart from its block.
    pub fn cost(&self) -> u64 {
        MESSAGE_COST + self.weight() as u64 + if self.extras.is_some() { EXTRAS_COST } else { 0 }
    }

    /// Whether it has a short payload and its encoding, and nothing more, as a direct ring can
    /// carry.
    #[inline]
    pub fn is_plain(&self) -> bool {
        self.size() <= MAX_DIRECT_BYTES as u64
            && self.extras.is_none()
            && (self.rank, self.failures, self.payer) == (0, 0, None)
    }

    /// One that has come out of a direct ring.
    pub fn from_item(Item { bytes, encoding, since }: Item) -> Self {
        let (body, encoding, since) = (Body::Inline(bytes), Encoding(encoding), Time(since));
        Self(Box::new(Fields { body, encoding, since, ..Fields::default() }))
    }

    /// Whether it may be sent to a consumer that has not asked for it.
    pub fn can_go_ahead(&self) -> bool {
        self.weight() <= MAX_LIGHT_BYTES && self.ttl().is_none() && !self.suspect
    }
}
