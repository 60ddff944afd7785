//! A message as its producer sends it.

use std::time::Duration;

use crate::wire::record;
use crate::{Encoding, Handle, Headers, Payload};

record! {
    /// A message on its way in.
    pub struct Post<'a> {
        /// The bytes, a loan, or a sealed object that the client holds.
        pub payload: Payload<'a>,
        /// How to read the payload.
        pub encoding: Encoding,
        /// Text that travels beside the payload.
        pub headers: Headers<'a>,
        /// Handles that the message keeps alive, and that its consumer comes to hold.
        pub refs: Vec<Handle>,
        /// The place in a priority queue, smallest first.
        pub priority: i64,
        /// How long the message stays hidden.
        pub delay: Duration,
        /// How long it may then wait.
        pub ttl: Option<Duration>,
        /// Whether the client keeps its hold on a loan, which the put otherwise takes over.
        pub keep: bool,
        /// Unless 0, the client is sent this number in a `Receipt` when the message leaves its
        /// queue.
        pub receipt: u64,
        /// Whether a message that becomes a dead letter owes a further receipt.
        pub follow: bool,
        /// How many of its attempts have failed already, if it is being restored.
        pub failures: u32,
    }
}

impl Post<'_> {
    /// The bytes that travel in the frame and so live outside the arena.
    #[inline]
    pub fn weight(&self) -> usize {
        self.payload.inline_len()
            + self.headers.encoded().len()
            + self.refs.len() * Self::REF_WEIGHT
    }

    /// The most that one contained handle adds to a frame.
    pub const REF_WEIGHT: usize = 9;

    /// The length of the payload.
    #[inline]
    pub fn size(&self) -> u64 {
        match self.payload {
            Payload::Bytes(bytes) => bytes.len() as u64,
            Payload::Block(block) => block.len,
        }
    }
}
