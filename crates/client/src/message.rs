//! A message that has been received.

use std::sync::Arc;
use std::time::Duration;

use brokerd_protocol::{Encoding, Handle, Headers, error};
use serde::Deserialize;

use crate::connection::{Connection, Contents, Extras, Parcel};
use crate::hold::{Hold, View};
use crate::{Result, bytes_of};

enum Body {
    /// A small payload that came in its frame, or a copy of a shared one.
    Owned(Box<[u8]>),
    Exclusive(View),
    Shared(View),
}

impl Body {
    #[inline]
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Owned(bytes) => bytes,
            Self::Exclusive(view) | Self::Shared(view) => view.bytes(),
        }
    }
}

fn adopt_extras(connection: &Arc<Connection>, extras: Extras<Handle>) -> Box<Extras<Hold>> {
    let Extras { headers, refs, priority, ttl } = extras;
    let refs = refs.into_iter().map(|handle| Hold::adopt(connection, handle)).collect();
    Box::new(Extras { headers, refs, priority, ttl })
}

/// A payload, read in place, with its envelope.
///
/// The bytes stay valid until the message is dropped, whatever becomes of the queue, the connection
/// or the daemon. Until then they count against the arena's budget.
pub struct Message {
    body: Body,
    encoding: Encoding,
    failures: u32,
    tight: bool,
    extras: Option<Box<Extras<Hold>>>,
}

bytes_of!(Message.body);

impl Message {
    #[inline(always)]
    pub(crate) fn adopt(connection: &Arc<Connection>, parcel: &mut Parcel) -> Self {
        let body = match parcel.contents {
            Contents::Bytes(ref mut bytes) => Body::Owned(std::mem::take(bytes)),
            Contents::Block(block) if parcel.shared || !connection.arena().is_writable => {
                Body::Shared(View::adopt(connection, block).into_shared())
            }
            Contents::Block(block) => {
                Body::Exclusive(View::adopt(connection, block).into_private())
            }
        };
        let extras = parcel.extras.take().map(|extras| adopt_extras(connection, *extras));
        let Parcel { encoding, failures, tight, .. } = *parcel;
        Self { body, encoding, failures, tight, extras }
    }

    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        self.body.bytes()
    }

    /// The payload for writing. It is copied first if others may read it, or if this client is only
    /// a reader.
    pub fn make_mut(&mut self) -> &mut [u8] {
        if let Body::Shared(view) = &self.body {
            self.body = Body::Owned(view.bytes().into());
        }
        match &mut self.body {
            Body::Owned(bytes) => bytes,
            Body::Exclusive(view) | Body::Shared(view) => view.bytes_mut(),
        }
    }

    /// Whether the payload is read in the arena. Those of up to 4 KiB may arrive as copies.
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
        self.tight
    }

    /// Decodes a MessagePack payload, such as [`Queue::put_value`](crate::Queue::put_value) sends.
    pub fn value<'a, T: Deserialize<'a>>(&'a self) -> Result<T> {
        rmp_serde::from_slice(self).map_err(|cause| {
            let (len, wanted) = (self.len(), std::any::type_name::<T>());
            error!(
                Encoding,
                "the payload of {len} bytes is not MessagePack for a {wanted}: {cause}"
            )
        })
    }

    /// How the producer says that the payload is to be read.
    pub fn encoding(&self) -> Encoding {
        self.encoding
    }

    /// Which attempt this is, from 1.
    pub fn attempt(&self) -> u32 {
        self.failures.saturating_add(1)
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
