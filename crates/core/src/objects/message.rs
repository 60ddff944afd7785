//! A message inside the broker. There may be millions, so it is kept small.
//!
//! The requests and responses of calls, the arguments of tasks and stored values are messages too.

use std::num::NonZeroU64;
use std::ops::{AddAssign, Deref, DerefMut, SubAssign};
use std::time::Duration;

use brokerd_protocol::limits::{MAX_LIGHT_BYTES, MAX_WINDOW};
use brokerd_protocol::tasks::header;
use brokerd_protocol::{Encoding, Error, ErrorKind, Headers, Post};
use serde::{Deserialize, Serialize};

use super::Payer;
use crate::ids::{BlockId, ClientId, Held};
use crate::names::shorten;
use crate::time::Time;

/// What a message's bookkeeping counts against the budget.
pub const MESSAGE_COST: u64 = 128;

/// What it counts on top if it has extras.
pub const EXTRAS_COST: u64 = 192;

/// The most that a message which goes on credit can count.
pub const LIGHT_COST: u64 = MESSAGE_COST + EXTRAS_COST + MAX_LIGHT_BYTES as u64;

/// Boxed, because a message is moved several times on its way, and a wide move of fields that have
/// just been written stalls the processor.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Message(Box<Fields>);

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Fields {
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
    pub is_suspect: bool,
    pub payer: Option<Payer>,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Body {
    Inline(#[serde(with = "serde_bytes")] Box<[u8]>),
    Block { id: BlockId, len: u64 },
}

impl Default for Body {
    fn default() -> Self {
        Self::Inline(Box::default())
    }
}

/// What most messages do without.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Extras {
    #[serde(with = "serde_bytes")]
    pub headers: Box<[u8]>,
    pub refs: Box<[Held]>,
    /// Counted from `since`.
    pub ttl: Option<Duration>,
    pub receipt: Option<Receipt>,
    /// What the disk knows it by, if it is durable.
    pub key: Option<NonZeroU64>,
}

/// Whom to tell how a message has left its queue.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Receipt {
    pub producer: ClientId,
    pub number: u64,
    /// Whether another is owed once the message has become a dead letter, and whether it is one.
    pub follows: bool,
    pub is_dead_letter: bool,
}

impl Deref for Message {
    type Target = Fields;

    fn deref(&self) -> &Fields {
        &self.0
    }
}

impl DerefMut for Message {
    fn deref_mut(&mut self) -> &mut Fields {
        &mut self.0
    }
}

/// A number of messages, and their payload bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Load {
    pub items: u64,
    pub bytes: u64,
}

impl Load {
    pub fn one(bytes: u64) -> Self {
        Self { items: 1, bytes }
    }
}

impl AddAssign for Load {
    fn add_assign(&mut self, more: Self) {
        *self =
            Self { items: self.items + more.items, bytes: self.bytes.saturating_add(more.bytes) };
    }
}

impl SubAssign for Load {
    fn sub_assign(&mut self, less: Self) {
        *self = Self { items: self.items - less.items, bytes: self.bytes - less.bytes };
    }
}

/// Messages that have ended, whose memory serves the next. In a stream, that saves every
/// allocation.
#[derive(Default)]
pub struct Recycler(Vec<Message>);

impl Recycler {
    #[inline]
    pub fn keep(&mut self, message: Message) {
        if self.0.len() < 2 * MAX_WINDOW as usize && message.weight() <= MAX_LIGHT_BYTES {
            self.0.push(message);
        }
    }

    /// A message for `post`, whose body is yet to be set.
    #[inline]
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

    /// A value that says nothing but `error`.
    pub fn failure(error: &Error) -> Self {
        let headers = Self::failure_headers(error.kind(), error.message());
        let post = Post { headers: Headers::from_encoded(&headers), ..Post::default() };
        Self::new(&post, Body::default(), Vec::new())
    }

    pub fn failure_headers(kind: ErrorKind, reason: &str) -> Vec<u8> {
        Headers::encode([(header::ERROR, kind.code()), (header::MESSAGE, shorten(reason))])
    }

    /// Sets every field but the body.
    #[inline]
    fn renew(&mut self, post: &Post<'_>, refs: Vec<Held>) {
        let (it, headers) = (&mut *self.0, post.headers.encoded());
        it.extras = (!headers.is_empty() || !refs.is_empty() || post.ttl.is_some()).then(|| {
            let (headers, refs, ttl) = (headers.into(), refs.into(), post.ttl);
            Box::new(Extras { headers, refs, ttl, ..Extras::default() })
        });
        (it.encoding, it.rank) = (post.encoding, post.priority);
        (it.id, it.serial, it.since, it.segment) = Default::default();
        (it.failures, it.is_suspect, it.payer) = Default::default();
    }

    #[inline]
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
            Body::Block { len, .. } => *len,
        }
    }

    /// Its payload, or nothing if that is in a block.
    pub fn inline(&self) -> &[u8] {
        if let Body::Inline(bytes) = &self.body { bytes } else { &[] }
    }

    pub fn inline_len(&self) -> usize {
        self.inline().len()
    }

    pub fn block(&self) -> Option<BlockId> {
        if let Body::Block { id, .. } = self.body { Some(id) } else { None }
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
    #[inline]
    pub fn for_each_hold(&self, mut visit: impl FnMut(Held)) {
        if let Some(id) = self.block() {
            visit(Held::Block(id));
        }
        self.refs().iter().copied().for_each(visit);
    }

    pub fn ttl(&self) -> Option<Duration> {
        self.extras.as_ref()?.ttl
    }

    pub fn expiry(&self) -> Option<Time> {
        self.ttl().map(|ttl| self.since + ttl)
    }

    pub fn key(&self) -> Option<NonZeroU64> {
        self.extras.as_ref()?.key
    }

    pub fn receipt(&self) -> Option<Receipt> {
        self.extras.as_ref()?.receipt
    }

    /// Adds to its [cost](Self::cost) if it had none.
    pub fn extras_mut(&mut self) -> &mut Extras {
        self.extras.get_or_insert_default()
    }

    pub fn drop_empty_extras(&mut self) {
        self.extras.take_if(|it| {
            let is_unset = it.ttl.is_none() && it.key.is_none() && it.receipt.is_none();
            is_unset && it.headers.is_empty() && it.refs.is_empty()
        });
    }

    /// The bytes that it has outside the arena, as [`Post::weight`] counts them.
    #[inline]
    pub fn weight(&self) -> usize {
        self.inline_len() + self.headers().encoded().len() + self.refs().len() * Post::REF_WEIGHT
    }

    /// What it counts against the budget, apart from its block.
    #[inline]
    pub fn cost(&self) -> u64 {
        MESSAGE_COST + self.weight() as u64 + if self.extras.is_some() { EXTRAS_COST } else { 0 }
    }
}
