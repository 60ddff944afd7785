//! What can be put: a payload, and an envelope around it.

use std::borrow::Cow;
use std::time::Duration;

use brokerd_protocol::limits::{MAX_HEADERS_BYTES, MAX_LIGHT_BYTES};
use brokerd_protocol::shared::direct::Item;
use brokerd_protocol::{Encoding, Handle, Headers, Payload, Post, error};
use serde::Serialize;

use crate::Result;

/// Something that can be put. Anything that is `AsRef<[u8]>` is.
///
/// Implement it for a payload that is in several pieces, to copy each piece only once.
pub trait Outgoing {
    /// The length of the payload.
    fn size(&self) -> usize;

    /// Fills `out`, which is [`size`](Self::size) bytes long. One put may call it more than once.
    fn write_to(&self, out: &mut [u8]);

    /// The payload, if it is in one piece.
    fn as_slice(&self) -> Option<&[u8]> {
        None
    }

    /// What travels with the payload.
    fn envelope(&self) -> &Envelope {
        static PLAIN: Envelope = Envelope::new();
        &PLAIN
    }
}

impl<T: AsRef<[u8]>> Outgoing for T {
    fn size(&self) -> usize {
        self.as_ref().len()
    }

    fn write_to(&self, out: &mut [u8]) {
        out.copy_from_slice(self.as_ref());
    }

    fn as_slice(&self) -> Option<&[u8]> {
        Some(self.as_ref())
    }
}

/// Everything about a message but its payload.
///
/// ```no_run
/// # use brokerd_client::{Client, Envelope};
/// # let jobs = Client::connect_default()?.queue("jobs")?;
/// jobs.put(Envelope::new().header("user", "ada").priority(-1).wrap(b"urgent"))?;
/// # brokerd_client::Result::<()>::Ok(())
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Envelope {
    encoding: Encoding,
    headers: Vec<u8>,
    refs: Vec<Handle>,
    priority: i64,
    delay: Duration,
    ttl: Option<Duration>,
    receipt: u64,
    follow: bool,
    failures: u32,
}

impl Envelope {
    /// An envelope for plain bytes.
    pub const fn new() -> Self {
        let headers = Vec::new();
        let refs = Vec::new();
        Self {
            encoding: Encoding::RAW,
            headers,
            refs,
            priority: 0,
            delay: Duration::ZERO,
            ttl: None,
            receipt: 0,
            follow: false,
            failures: 0,
        }
    }

    /// Says how to read the payload.
    #[must_use]
    pub fn encoding(self, encoding: Encoding) -> Self {
        Self { encoding, ..self }
    }

    /// Sets a header.
    #[must_use]
    pub fn header(self, name: &str, value: &str) -> Self {
        let others =
            Headers::from_encoded(&self.headers).iter().filter(|(other, _)| *other != name);
        Self { headers: Headers::encode(others.chain([(name, value)])), ..self }
    }

    /// Replaces all headers.
    #[must_use]
    pub fn headers<'a>(self, pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        Self { headers: Headers::encode(pairs), ..self }
    }

    /// Makes the message keep an object, a reference or a queue alive, which this client must hold.
    #[must_use]
    pub fn containing(mut self, handle: Handle) -> Self {
        self.refs.push(handle);
        self
    }

    /// Sets the place in a priority queue. The smallest goes first, and the default is 0.
    #[must_use]
    pub fn priority(self, priority: i64) -> Self {
        Self { priority, ..self }
    }

    /// Hides the message from consumers for a while.
    #[must_use]
    pub fn delay(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }

    /// Drops the message if it has not been taken this long after its delay.
    #[must_use]
    pub fn ttl(self, ttl: Duration) -> Self {
        Self { ttl: Some(ttl), ..self }
    }

    /// Asks for a [receipt](crate::Client::receipts) with this number when the message leaves its
    /// queue. The number 0 asks for none.
    #[must_use]
    pub fn receipt(self, number: u64) -> Self {
        Self { receipt: number, follow: false, ..self }
    }

    /// Like [`receipt`](Self::receipt), but a message that becomes a dead letter gives a further
    /// receipt when it is finished or dropped, there or after a requeue. A dead letter that is
    /// purged counts as finished.
    #[must_use]
    pub fn lasting_receipt(self, number: u64) -> Self {
        Self { receipt: number, follow: true, ..self }
    }

    /// Counts so many of its attempts as used up, as for a message that is being restored.
    #[must_use]
    pub fn failures(self, failures: u32) -> Self {
        Self { failures, ..self }
    }

    /// Puts a payload in the envelope.
    pub fn wrap<P: Outgoing>(self, payload: P) -> Wrapped<P> {
        Wrapped { envelope: self, payload }
    }

    /// Puts a value in the envelope, as MessagePack with named fields.
    pub fn wrap_value(self, value: &(impl Serialize + ?Sized)) -> Result<Wrapped<Vec<u8>>> {
        let bytes = rmp_serde::to_vec_named(value)
            .map_err(|cause| error!(Encoding, "cannot encode the value as MessagePack: {cause}"))?;
        Ok(self.encoding(Encoding::MSGPACK).wrap(bytes))
    }

    #[inline(always)]
    pub(crate) fn post<'a>(&'a self, payload: Payload<'a>) -> Result<Post<'a>> {
        self.check().map(|()| self.unchecked_post(payload, false))
    }

    #[inline(always)]
    pub(crate) fn check(&self) -> Result<()> {
        match self.headers.len() {
            ..=MAX_HEADERS_BYTES => Ok(()),
            len => Err(error!(
                Limit,
                "headers of {len} bytes are over the limit of {MAX_HEADERS_BYTES}; move them into the payload"
            )),
        }
    }

    /// Whether a direct ring can carry it, beside so many bytes of payload in the cell.
    #[inline(always)]
    pub(crate) fn suits_direct_ring(&self, inline_len: usize) -> bool {
        let Self { encoding: _, headers, refs, priority, delay, ttl, receipt, follow: _, failures } =
            self;
        let is_plain =
            refs.is_empty() && delay.is_zero() && ttl.is_none() && *priority == 0 && *receipt == 0;
        is_plain && *failures == 0 && inline_len + headers.len() <= MAX_LIGHT_BYTES
    }

    #[inline(always)]
    pub(crate) fn direct_item<'a>(&'a self, payload: Payload<'a>) -> Item<'a> {
        Item {
            payload,
            headers: Headers::from_encoded(&self.headers),
            encoding: self.encoding,
            since: 0,
        }
    }

    /// Without a `Result` around it, a post is built right in its request.
    #[inline(always)]
    pub(crate) fn unchecked_post<'a>(&'a self, payload: Payload<'a>, keep: bool) -> Post<'a> {
        let Self { encoding, priority, delay, ttl, receipt, follow, failures, .. } = *self;
        let refs = if self.refs.is_empty() { Vec::new() } else { self.refs.clone() };
        let headers = Headers::from_encoded(&self.headers);
        Post {
            payload,
            encoding,
            headers,
            refs,
            priority,
            delay,
            ttl,
            keep,
            receipt,
            follow,
            failures,
        }
    }
}

/// A payload in an [`Envelope`].
#[derive(Clone, Debug)]
pub struct Wrapped<P> {
    envelope: Envelope,
    payload: P,
}

impl<P: Outgoing> Outgoing for Wrapped<P> {
    fn size(&self) -> usize {
        self.payload.size()
    }

    fn write_to(&self, out: &mut [u8]) {
        self.payload.write_to(out);
    }

    fn as_slice(&self) -> Option<&[u8]> {
        self.payload.as_slice()
    }

    fn envelope(&self) -> &Envelope {
        &self.envelope
    }
}

/// The payload as one slice, which is a copy if it is not one already.
#[inline]
pub(crate) fn in_one_piece(item: &impl Outgoing) -> Cow<'_, [u8]> {
    item.as_slice().map_or_else(
        || {
            let mut bytes = vec![0; item.size()];
            item.write_to(&mut bytes);
            Cow::Owned(bytes)
        },
        Cow::Borrowed,
    )
}
