//! Queues, their messages, and what waits for the disk.

use std::num::NonZeroU32;
use std::time::Duration;

use brokerd_log::{Change, Keys, Phase};
use brokerd_protocol::reports::Totals;
use brokerd_protocol::{Extent, Timings};
use serde::{Deserialize, Serialize};

use crate::clients::{Caller, Failure};
use crate::objects::{Message, Spilled};

#[derive(Serialize, Deserialize)]
pub struct Queues {
    /// For shuffles that have none of their own.
    pub seed: u64,
    /// With a disk: the number of the last change, and of the last that it has reported on.
    pub changes: Option<(u64, u64)>,
}

/// All are closed.
#[derive(Serialize, Deserialize)]
pub struct DirectRings {
    /// How many there have been.
    pub opened: u64,
    /// For each place that the arena has: its last ring's number, and who may still write to that.
    pub places: Vec<Option<(u64, Vec<u64>)>>,
    /// The clients that may still write to a ring of an earlier layout.
    pub former_users: Vec<u64>,
}

#[derive(Serialize, Deserialize)]
pub struct Queue<'a> {
    pub id: u64,
    pub name: Option<&'a str>,
    /// False if it has been deleted, and is only still held.
    pub is_named: bool,
    pub role: Role,
    /// As the protocol encodes them.
    #[serde(with = "serde_bytes")]
    pub settings: &'a [u8],
    pub phase: Phase,
    pub account: Option<NonZeroU32>,
    /// Its number there, or 0, and the last of the changes that made it durable.
    pub on_disk: (u64, u64),
    /// If it has no name.
    pub dead_letters: Option<u64>,
    pub marks: Marks,
    /// The state of its random numbers, and the highest draw that it has delivered.
    pub shuffle: Option<(u64, i64)>,
    /// The client whose batch goes before all other puts, that batch, and when it last moved.
    pub turn: Option<(u64, u64, u64)>,
    pub producers_ever: u32,
    pub lost_producer: Option<&'a str>,
    /// Messages taken by `get`, less the `task_done` calls.
    pub tasks: i64,
    pub totals: Totals,
    pub timings: Timings,
    pub lack: Option<Lack>,
}

/// For a copy that is not whole yet: the bundles of its source that it lacks, by their first messages.
#[derive(Serialize, Deserialize)]
pub struct Lack {
    pub source: u64,
    /// The priority, the serial, and the marks before it.
    pub ready: Vec<(i64, u64, u32)>,
    /// When it is due, and the serial.
    pub delayed: Vec<(i64, u64)>,
}

#[derive(Serialize, Deserialize)]
pub enum Role {
    Queue,
    Topic,
    /// Its topic, and its group.
    Subscription(u64, Option<String>),
    Inbox,
}

/// The ends of epochs and the losses of producers that stand between a queue's messages.
#[derive(Serialize, Deserialize)]
pub struct Marks {
    pub passed: u32,
    pub pending: u32,
    /// Runs of marks that are losses: how many marks precede the first and the last, and why.
    pub losses: Vec<(u32, u32, String)>,
}

/// Some of a queue's messages that have been spilled, in their order.
#[derive(Serialize, Deserialize)]
pub struct Bundle<'a> {
    pub queue: u64,
    pub messages: u64,
    pub bytes: u64,
    pub marks_before: u32,
    /// The priorities and the serials of the first and the last message, and when the oldest was put.
    pub first: (i64, u64),
    pub last: (i64, u64),
    pub since: u64,
    /// If so, they are in the order in which they fall due, which each has for when it was put.
    pub is_delayed: bool,
    /// When the last of those with a time to live expires.
    pub expiry: Option<u64>,
    /// What they count against each account.
    pub charges: Vec<(NonZeroU32, u64)>,
    /// The handles that its messages hold, and the keys of those that are durable.
    pub holds: Vec<u64>,
    pub keys: Keys,
    /// Of the payloads that have no block: where those in the spill file lie, and how many
    /// the durable log has.
    pub extents: Vec<Extent>,
    pub logged: u64,
    /// One [`Bundled`] after the other. They are either here or in the spill file.
    #[serde(with = "serde_bytes")]
    pub contents: &'a [u8],
    pub copy: Option<Spilled>,
}

/// A [`Message`] in a bundle, in postcard's encoding. That has no names, so any change here needs a
/// new [`VERSION`](crate::VERSION).
#[derive(Serialize, Deserialize)]
pub struct Bundled<'a> {
    #[serde(borrow)]
    pub payload: BundledPayload<'a>,
    pub encoding: u8,
    #[serde(with = "serde_bytes")]
    pub headers: &'a [u8],
    pub refs: Vec<u64>,
    pub priority: i64,
    /// The bits in which the id differs from the serial.
    pub id: u64,
    pub serial: u64,
    pub since: u64,
    pub failures: u32,
    pub is_suspect: bool,
    pub key: u64,
    pub ttl: Option<Duration>,
    pub account: u32,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum BundledPayload<'a> {
    Inline(#[serde(with = "serde_bytes")] &'a [u8]),
    Block {
        id: u64,
        len: u64,
    },
    Spilled(Spilled),
    /// In the durable log, under the message's key.
    Logged {
        len: u64,
    },
}

#[derive(Serialize, Deserialize)]
pub struct Queued<'a> {
    pub queue: u64,
    #[serde(borrow)]
    pub message: Message<'a>,
    /// If it is delayed.
    pub due: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub struct Claim<'a> {
    pub client: u64,
    pub number: u64,
    /// It may be gone.
    pub queue: u64,
    #[serde(borrow)]
    pub message: Message<'a>,
    pub deadline: Option<u64>,
    pub since: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Producer {
    pub client: u64,
    pub number: u64,
    /// It may be gone.
    pub queue: u64,
}

#[derive(Serialize, Deserialize)]
pub struct WaitingPut<'a> {
    pub caller: Caller,
    pub queue: u64,
    /// Each with its delay, and whether its payload was a fresh loan.
    #[serde(borrow)]
    pub messages: Vec<(Message<'a>, Duration, bool)>,
    /// For a batch: how many have gone in.
    pub accepted: Option<u64>,
    /// The longer batch of which it is a part, and whether more follow.
    pub part: Option<(u64, bool)>,
    /// Its word, and the count that it should have.
    pub permit: Option<(usize, u64)>,
    pub timeout: Option<Duration>,
}

/// Puts that are in their producer's ring, and that it counts as done.
#[derive(Serialize, Deserialize)]
pub struct CreditedPuts {
    pub client: u64,
    pub queue: u64,
    /// The word and the count of the first one's ticket.
    pub first: (usize, u64),
    pub len: u64,
    /// The largest payload, where bytes are bounded.
    pub size: Option<u64>,
}

/// A change that the disk has not confirmed.
#[derive(Serialize, Deserialize)]
pub struct Unsynced<'a> {
    pub number: u64,
    pub change: Change,
    /// The block that the disk reads from.
    pub block: Option<u64>,
    #[serde(borrow)]
    pub put: Option<UnsyncedPut<'a>>,
}

/// A message that joins its queue once it is synced.
#[derive(Serialize, Deserialize)]
pub struct UnsyncedPut<'a> {
    pub queue: u64,
    #[serde(borrow)]
    pub message: Message<'a>,
    pub delay: Duration,
    /// `None` once an earlier message of its batch has failed.
    pub caller: Option<Caller>,
    /// How many messages of its batch came before it.
    pub position: u64,
}

#[derive(Serialize, Deserialize)]
pub enum Answer {
    /// This value, unless the disk fails.
    Changed(u64),
    /// This queue, unless the disk fails.
    Created(u64),
    Done(u64),
    Failed(Failure),
}
