//! The parts of the frames about calls, and the limits on calls.

use std::time::Duration;

use crate::Error;
use crate::limits::{MAX_CREDITS, MAX_STOCKS, MAX_WAITING_REQUESTS, PERMITS, WORDS};
use crate::wire::{Field, record};

/// How long a request waits for its service to have a handler, unless it says otherwise.
pub const HANDLER_WAIT: Duration = Duration::from_secs(5);

/// How long a sequence may go without a request, unless its handler says otherwise.
pub const SEQUENCE_IDLE: Duration = Duration::from_secs(60);

/// The unread responses at which a stream pauses, unless its call says otherwise.
pub const STREAM_ITEMS: u64 = 256;

/// The unread responses at which all of a caller's streams pause.
pub const CALLER_ITEMS: u64 = 16_384;

/// The unread bytes at which all of a caller's streams pause. A stream has a quarter by default.
pub fn caller_bytes(budget: u64) -> u64 {
    (budget / 8).min(32 << 20)
}

/// One client's calls that are under way or unread. Their bookkeeping takes an eighth of the
/// budget.
pub fn max_calls(budget: u64) -> usize {
    (budget / (8 << 10)).clamp(16, 65_536) as usize
}

/// The services that have a handler or a call.
pub const MAX_SERVICES: usize = 4096;

/// One client's handlers.
pub const MAX_HANDLERS: usize = 1024;

/// One client's accepts that wait or are on offer, each of which may need a shared word.
pub const MAX_ACCEPTS: usize = 256;

const _: () = {
    let for_queues = MAX_WAITING_REQUESTS + MAX_CREDITS + MAX_STOCKS;
    assert!(for_queues + MAX_ACCEPTS + PERMITS < WORDS);
};

/// The requests of one batch.
pub const MAX_REQUEST_BATCH: usize = 4096;

/// The sequences that one service has open.
pub const MAX_SEQUENCES: usize = 65_536;

/// The text of a handler's failure; its detail; and what a handler says about its service.
pub const MAX_TEXT_BYTES: usize = 64 << 10;

/// As much of a handler's failure as is passed on. A traceback ends with what matters most.
pub fn fit_failure<'a>(message: &'a str, detail: &'a [u8]) -> (&'a str, &'a [u8]) {
    let starts = message.len().saturating_sub(MAX_TEXT_BYTES)..=message.len();
    let tail = starts.into_iter().find_map(|start| message.get(start..));
    (tail.unwrap_or_default(), if detail.len() > MAX_TEXT_BYTES { &[] } else { detail })
}

record! {
    /// How a call is to be handled.
    pub struct Terms<'a> {
        /// When the whole call is cancelled.
        pub deadline: Option<Duration>,
        /// The caller's own label, which need not be unique.
        pub request_id: &'a str,
        /// Whether the caller reads responses as they come, without waiting for this call alone.
        pub eager: bool,
        /// How long the request waits while its service has no handler.
        pub handler_wait: Option<Duration>,
        /// The unread responses at which the stream pauses.
        pub max_items: Option<u64>,
        /// The unread bytes at which the stream pauses.
        pub max_bytes: Option<u64>,
        /// Its place in a sequence.
        pub step: Option<Step<'a>>,
    }
}

/// Boxed, so that it makes no other request larger.
impl<'a> Field<'a> for Box<Terms<'a>> {
    fn write(&self, out: &mut Vec<u8>) {
        Terms::write(self, out);
    }

    fn read(input: &mut &'a [u8]) -> Result<Self, Error> {
        Terms::read(input).map(Self::new)
    }
}

record! {
    /// A request's place in a sequence.
    #[derive(Copy)]
    pub struct Step<'a> {
        /// The sequence's id, which all callers of the service share.
        pub sequence: &'a str,
        /// Whether it opens the sequence.
        pub start: bool,
        /// Whether it closes the sequence.
        pub end: bool,
    }
}

record! {
    /// What a handler is told about a call, before the message with its request.
    pub struct Called<'a> {
        /// The number by which to answer.
        pub call: u64,
        /// How many responses may be sent without asking.
        pub items: u64,
        /// How many bytes they may have in all.
        pub bytes: u64,
        /// The caller's label.
        pub request_id: &'a str,
        /// The time left until the call's deadline.
        pub deadline: Option<Duration>,
        /// Its place in a sequence.
        pub step: Option<Step<'a>>,
    }
}
