//! The frames that the daemon sends.
//!
//! An answer is any number of [`Event::Message`] frames, then exactly one other frame.

use std::time::Duration;

use crate::calls::Called;
use crate::shared::direct::RingKey;
use crate::wire::{Field, Fields, frames, record, take};
use crate::{Block, Encoding, Error, Fate, Handle, Headers, Payload, Ticket};

frames! {
    strict: false;
    /// A frame from the daemon to a client.
    pub enum Event<'a> {
        /// Answers `Hello`. `identity` differs between daemons; `clock` is in nanoseconds.
        1 => Welcome { version: u32, identity: u64, client: u64, budget: u64, clock: u64 },
        /// Success, with a count or a number where the request has one.
        2 hot => Done { value: u64 },
        /// Failure. After a mark, `cursor` is what the consumer's next `Get` carries.
        /// For a `PutMany`, `count` is how many went in.
        3 => Failed { code: &'a str, message: &'a str, cursor: Option<u32>, count: u64 },
        /// A queue or topic that the client now holds.
        4 => Opened { handle: Handle, name: Option<&'a str>, cursor: u32, subscription: bool, ignores_priority: bool },
        /// One message.
        5 => Message(delivery: Delivery<'a>),
        /// Loans, or the one object of a `Hold`, that the client now holds.
        6 => Blocks { blocks: Vec<Block> },
        /// Answers `Read`.
        7 => Data { bytes: &'a [u8] },
        /// Answers a request for a report.
        8 => Report { map: Rest<'a> },
        /// Rings only: the messages under this id are on offer.
        9 => Offered {},
        /// Rings only: the offers under this id have been taken back.
        10 => Closed {},
        /// Rings only: every ticket before `end` is good for one put of at most `size` bytes.
        11 hot => Credit { queue: Handle, end: Ticket, size: u64 },
        /// Rings only: a block loaned ahead, to whoever takes the ticket.
        12 hot => Spare { block: Block, ticket: Ticket },
        /// Rings only: the queue has a direct ring. As an answer, it means that the get has done
        /// nothing, and is to be tried there.
        13 => Direct(access: DirectAccess),
        /// Rings only: for the client's user, when one of its requests has long waited for memory.
        14 => Warning { message: &'a str },
        /// Rings only: the arena's budget has changed.
        15 => Budget { bytes: u64 },

        /// Part of the answer to `Accept`: the next message is the request of this call.
        20 => Called(called: Called<'a>),
        /// A handler has this much more room for the responses of a call.
        21 => Room { call: u64, items: u64, bytes: u64 },
        /// Nobody reads a call's responses any more. Its handler must still end it.
        22 => Cancelled { call: u64, reason: &'a str },
        /// A sequence of this handler's has been idle for too long.
        23 => Expired { handler: u64, sequence: &'a str },
        /// Ends a call with what its handler said in `Fail`.
        24 => Raised { message: &'a str, detail: &'a [u8] },
        /// One response of a call.
        25 => Response(delivery: Delivery<'a>),

        /// References that the client now holds.
        30 => Refs { handles: Vec<Handle> },
        /// Answers `Wait`: the places in its list of the references that are settled.
        31 => Ready { positions: Vec<u32> },

        /// A message that this client put with a `receipt` has left its queue.
        96 => Receipt { receipt: u64, fate: Fate },
    }
}

impl<'a> Event<'a> {
    /// Reads a frame's id and event. Fields that a later version added are ignored.
    pub fn decode(frame: &'a [u8]) -> Result<(u64, Self), Error> {
        let mut event = Self::Closed {};
        event.decode_in_place(frame).map(|id| (id, event))
    }

    /// [`decode`](Self::decode) for the hot path: overwrites `self`, and returns the id.
    #[inline(always)]
    pub fn decode_in_place(&mut self, frame: &'a [u8]) -> Result<u64, Error> {
        *self = Self::Closed {};
        let (mut fields, mut opcode, mut id) = (Fields::open(frame)?, 0, 0);
        fields.fill(&mut opcode, "opcode")?;
        fields.fill(&mut id, "id")?;
        self.fill(opcode, fields).map(|()| id)
    }

    /// The frame that reports `error`.
    pub fn failure(error: &'a Error) -> Self {
        let (code, message) = (error.kind().code(), error.message());
        Self::Failed { code, message, cursor: None, count: error.count() as u64 }
    }

    /// The frame that carries a report, which [`write_map`](crate::wire::write_map) encoded.
    pub fn report(map: &'a [u8]) -> Self {
        Self::Report { map: Rest(map) }
    }
}

record! {
    /// A message on its way out. The client comes to hold its block and its `refs`.
    pub struct Delivery<'a> {
        /// The bytes, or where they are.
        pub payload: Payload<'a>,
        /// Rings only: the message is a mere offer until this ticket is taken.
        pub ticket: Option<Ticket>,
        /// The number by which to acknowledge a claim, else 0.
        pub claim: u64,
        /// How to read the payload.
        pub encoding: Encoding,
        /// Rings only: whether taking the ticket is to be reported with `Took`. In a direct ring:
        /// whether a claim has to be settled by a frame.
        pub report: bool,
        /// Whether others may read the block, so that it must not be written.
        pub shared: bool,
        /// How many earlier attempts failed.
        pub failures: u32,
        /// Text that travels beside the payload.
        pub headers: Headers<'a>,
        /// The handles that the message contains.
        pub refs: Vec<Handle>,
        /// The priority that it was put with.
        pub priority: i64,
        /// Whether clients hold so much of the arena that a reader had better copy what it keeps.
        pub tight: bool,
        /// With a claim or in a peek: a number that the message keeps while it is in its queue, and no other
        /// has.
        pub message_id: u64,
        /// How much of its time to live is left.
        pub ttl: Option<Duration>,
        /// With a claim: whether the message is kept on disk.
        pub durable: bool,
        /// With a claim or in a peek: when it was put or its delay ends, on the daemon's clock.
        pub since: u64,
        /// In a peek at claimed messages: the number of the client that has it.
        pub claimant: u64,
        /// With that: since when, on the daemon's clock.
        pub claimed: u64,
    }
}

impl Delivery<'_> {
    /// Appends it, as the daemon offers it at a direct ring.
    #[inline]
    pub fn encode(&self, out: &mut Vec<u8>) {
        self.write(out);
    }
}

record! {
    /// What lets one client use the [direct ring](crate::shared::direct) of a queue.
    #[derive(Copy)]
    pub struct DirectAccess {
        /// The queue.
        pub queue: Handle,
        /// See [`RingKey::place`].
        pub place: u32,
        /// See [`RingKey::number`].
        pub number: u64,
        /// How many messages producers may fill it with.
        pub room: u32,
        /// Whether the queue is full when the ring is, so that a producer may wait there.
        pub holds_all: bool,
        /// The client's number at the ring, with which it marks the cells that it has.
        pub seat: u32,
        /// How long the claims of that seat may last.
        pub deadline: Option<Duration>,
        /// How many marks a consumer must have passed.
        pub cursor: u32,
    }
}

impl DirectAccess {
    /// The opening that it is good for.
    #[inline]
    pub fn key(&self) -> RingKey {
        RingKey { place: self.place, number: self.number }
    }
}

/// An encoded value that fills the rest of its frame.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Rest<'a>(pub &'a [u8]);

impl<'a> Field<'a> for Rest<'a> {
    fn write(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(self.0);
    }

    fn read(input: &mut &'a [u8]) -> Result<Self, Error> {
        take(input, input.len()).map(Self)
    }
}
