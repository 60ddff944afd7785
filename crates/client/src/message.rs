//! A message that has been received.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use brokerd_protocol::{Delivery, Encoding, Handle, Headers, Payload, error};
use serde::Deserialize;

use crate::connection::{Connection, Contents, Extras, Parcel, has_extras};
use crate::hold::Hold;
use crate::view::View;
use crate::{CopyOnWrite, Envelope, Result, bytes_of};

fn adopt_extras(connection: &Arc<Connection>, extras: Extras<Handle>) -> Box<Extras<Hold>> {
    let Extras { headers, refs, priority, ttl, claim } = extras;
    let refs = refs.into_iter().map(|handle| Hold::adopt(connection, handle)).collect();
    Box::new(Extras { headers, refs, priority, ttl, claim })
}

/// A payload, read in place, with its envelope.
///
/// The bytes stay valid until the message is dropped, whatever becomes of the queue, the connection
/// or the daemon. Until then they count against the arena's budget.
pub struct Message {
    body: Body,
    facts: Facts,
    extras: Option<Box<Extras<Hold>>>,
}

// A stream spends much of its time on moving messages, so they are short, and of whole words.

/// From the top: 32 bits of failures, 24 for whether the arena was tight, and the encoding.
#[derive(Clone, Copy)]
struct Facts(u64);

impl Facts {
    #[inline(always)]
    fn new(failures: u32, is_tight: bool, encoding: Encoding) -> Self {
        Self(u64::from(failures) << 32 | u64::from(is_tight) << 8 | u64::from(encoding.0))
    }
}

enum Body {
    /// A small payload that came as a copy, or a copy of a shared one.
    Owned(Box<[u8]>),
    InArena(Box<InArena>),
}

struct InArena {
    view: View,
    /// What [`Message::value`] borrows from.
    decoded: OnceLock<Box<[u8]>>,
}

impl Body {
    #[inline]
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Owned(bytes) => bytes,
            Self::InArena(it) => it.view.bytes(),
        }
    }

    #[inline]
    fn view(&self) -> Option<&View> {
        match self {
            Self::Owned(_) => None,
            Self::InArena(it) => Some(&it.view),
        }
    }
}

bytes_of!(Message.body);

impl Message {
    #[inline(always)]
    pub(crate) fn adopt(connection: &Arc<Connection>, parcel: &mut Parcel) -> Self {
        let body = match parcel.contents {
            Contents::Bytes(ref mut bytes) => Body::Owned(std::mem::take(bytes)),
            Contents::Block(block) => {
                let view = match parcel.shared || !connection.arena().is_writable {
                    true => View::shared(connection, block),
                    false => View::exclusive(connection, block),
                };
                let (view, decoded) = (view.at_ring(parcel.stubs.view), OnceLock::new());
                Body::InArena(Box::new(InArena { view, decoded }))
            }
        };
        let extras = parcel.extras.take().map(|extras| adopt_extras(connection, *extras));
        Self { body, facts: Facts::new(parcel.failures, parcel.tight, parcel.encoding), extras }
    }

    /// The message of a delivery that is only bytes, which needs no [`Parcel`].
    #[inline(always)]
    pub(crate) fn of_bytes(delivery: &Delivery<'_>) -> Option<Self> {
        let (Payload::Bytes(bytes), false) = (delivery.payload, has_extras(delivery)) else {
            return None;
        };
        let facts = Facts::new(delivery.failures, delivery.tight, delivery.encoding);
        Some(Self { body: Body::Owned(bytes.into()), facts, extras: None })
    }

    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        self.body.bytes()
    }

    /// The payload for writing. It is copied first if others may read it, or if this client is only
    /// a reader.
    pub fn make_mut(&mut self) -> &mut [u8] {
        if self.is_shared() {
            self.body = Body::Owned(self.bytes().into());
        }
        match &mut self.body {
            Body::Owned(bytes) => bytes,
            Body::InArena(it) => {
                it.decoded.take();
                it.view.bytes_mut()
            }
        }
    }

    /// Whether [`make_mut`](Self::make_mut) would copy the payload.
    pub fn is_shared(&self) -> bool {
        self.body.view().is_some_and(View::is_shared)
    }

    /// The payload again, for bindings to languages that cannot keep a view from being written to.
    ///
    /// `None` if it is not in the arena, or the kernel would make no further mapping.
    ///
    /// # Safety
    /// The result must be dropped before the message is dropped or written to.
    #[allow(unsafe_code)]
    pub unsafe fn copy_on_write(&self) -> Option<CopyOnWrite> {
        CopyOnWrite::of(self.body.view()?)
    }

    /// Whether the payload is read in the arena. Those of up to 512 bytes may arrive as copies.
    pub fn is_in_arena(&self) -> bool {
        !matches!(self.body, Body::Owned(_))
    }

    #[inline]
    pub(crate) fn holds_nothing(&self) -> bool {
        matches!(self.body, Body::Owned(_)) && self.extras.is_none()
    }

    /// Whether clients held half of the arena, this payload included, when it was delivered.
    ///
    /// A reader that may keep its results for long should then copy this one, and drop the message.
    pub fn is_arena_tight(&self) -> bool {
        self.facts.0 & 1 << 8 != 0
    }

    /// Decodes a MessagePack payload, such as [`Queue::put_value`](crate::Queue::put_value) sends.
    ///
    /// It decodes a copy, which the message keeps. Every member of the namespace can write to the
    /// arena, and a `&str` there could stop being UTF-8 after it had been checked.
    pub fn value<'a, T: Deserialize<'a>>(&'a self) -> Result<T> {
        let bytes = match &self.body {
            Body::Owned(bytes) => bytes,
            Body::InArena(it) => it.decoded.get_or_init(|| it.view.bytes().into()),
        };
        rmp_serde::from_slice(bytes).map_err(|cause| {
            let (len, wanted) = (self.len(), std::any::type_name::<T>());
            error!(
                Encoding,
                "the payload of {len} bytes is not MessagePack for a {wanted}: {cause}"
            )
        })
    }

    /// How the producer says that the payload is to be read.
    pub fn encoding(&self) -> Encoding {
        Encoding(self.facts.0 as u8)
    }

    /// Which attempt this is, from 1.
    pub fn attempt(&self) -> u32 {
        ((self.facts.0 >> 32) as u32).saturating_add(1)
    }

    /// The priority that it was put with.
    pub fn priority(&self) -> i64 {
        self.extras.as_ref().map_or(0, |extras| extras.priority)
    }

    /// How much of its time to live was left when the daemon sent it.
    pub fn ttl(&self) -> Option<Duration> {
        self.extras.as_ref()?.ttl
    }

    /// The names and values of the headers.
    pub fn headers(&self) -> impl Iterator<Item = (&str, &str)> {
        Headers::from_encoded(self.extras.as_ref().map_or(&[], |extras| &extras.headers)).iter()
    }

    /// The value of one header.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers().find_map(|(other, value)| (other == name).then_some(value))
    }

    /// An envelope to put it again with: its encoding, headers, priority and what it contains.
    pub fn envelope(&self) -> Envelope {
        let envelope = Envelope::new().encoding(self.encoding());
        let Some(extras) = &self.extras else { return envelope };
        let envelope = envelope.headers(self.headers()).priority(extras.priority);
        extras.refs.iter().map(Hold::handle).fold(envelope, Envelope::containing)
    }

    /// The objects and queues that the message [contains](crate::Envelope::containing).
    pub fn contained(&self) -> &[Hold] {
        self.extras.as_ref().map_or(&[], |extras| &extras.refs)
    }

    pub(crate) fn set_contained(&mut self, holds: Vec<Hold>) {
        if let Some(extras) = &mut self.extras {
            extras.refs = holds;
        }
    }

    /// Takes the contained holds, so that they can outlive the message or end before it.
    pub fn take_contained(&mut self) -> Vec<Hold> {
        self.extras.as_mut().map(|extras| std::mem::take(&mut extras.refs)).unwrap_or_default()
    }
}
