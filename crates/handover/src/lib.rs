//! What one daemon leaves to the next in a restart: a namespace, as a stream of [`Record`]s.
//!
//! The records say what clients can see or have been promised, and nothing of how a daemon keeps
//! that. Counts, indexes and whatever was handed out ahead are not in them. So the daemon's insides
//! can change freely, and only a change here concerns upgrades.
//!
//! Each record is MessagePack with the names of its fields. A field that is added with
//! `#[serde(default)]` needs no new [`VERSION`]. Any other change does, and the new reader must then
//! take the last release's records too.
//!
//! Times are nanoseconds on the machine's monotonic clock. An id is the one that clients know, and
//! an account is a position in [`Memory::accounts`], from 1.

// A field has a comment where its name does not say enough.
#![allow(missing_docs)]

mod calls;
mod clients;
mod objects;
mod queues;
mod tasks;

use std::io::{self, Write};

use brokerd_protocol::reports::TaskTotals;
use serde::{Deserialize, Serialize};

pub use self::calls::*;
pub use self::clients::*;
pub use self::objects::*;
pub use self::queues::*;
pub use self::tasks::*;

/// Version 1 was a copy of the daemon's own state, which no later daemon reads.
pub const VERSION: u64 = 2;

/// A record comes after those of the things that it names.
#[derive(Serialize, Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
pub enum Record<'a> {
    Start(Start),
    /// For each slot of a table, the id that it has or will have next. No id is used twice.
    Numbering(Kind, Vec<u64>),
    Client(Client<'a>),
    Request(Request<'a>),

    Memory(Memory),
    Block(Block),
    Reference(Reference<'a>),
    Value(Value<'a>),
    /// A reference, and the one that it stands for.
    Alias(u64, u64),
    Holds(Holds),

    Queues(Queues),
    DirectRings(DirectRings),
    /// The name and the settings of a queue in the config.
    Declared(&'a str, #[serde(with = "serde_bytes")] &'a [u8]),
    Queue(Box<Queue<'a>>),
    Bundle(Box<Bundle<'a>>),
    Queued(Queued<'a>),
    Claim(Claim<'a>),
    Producer(Producer),
    WaitingPut(WaitingPut<'a>),
    CreditedPuts(CreditedPuts),
    Unsynced(Box<Unsynced<'a>>),
    /// An answer that waits for the change with this number to reach the disk.
    HeldAnswer(Caller, u64, Answer),

    Service(Service<'a>),
    Handler(Handler<'a>),
    Sequence(Sequence<'a>),
    Call(Box<Call<'a>>),

    TaskTotals(TaskTotals),
    Supply(Supply<'a>),
    Actor(Box<Actor<'a>>),
    Worker(Worker<'a>),
    Task(Box<Task<'a>>),

    /// The last of the broker's records. Those of the daemon around it follow.
    End,
    Connection(Box<Connection<'a>>),
    /// The last record of all.
    Namespace(Box<Namespace<'a>>),
}

#[derive(Serialize, Deserialize)]
pub struct Start {
    pub budget: u64,
    pub now: u64,
    /// The last number that was given to a message, a claim, a producer or a client.
    pub serial: u64,
}

/// The things whose ids clients know.
#[derive(Serialize, Deserialize)]
pub enum Kind {
    Clients,
    Blocks,
    References,
    Queues,
    Handlers,
    Calls,
}

impl<'a> Record<'a> {
    pub fn write(&self, mut out: &mut dyn Write) -> io::Result<()> {
        rmp_serde::encode::write_named(&mut out, self).map_err(io::Error::other)
    }

    /// Visits the records in `bytes`, up to the last of all.
    pub fn read_all(bytes: &'a [u8], visit: &mut dyn FnMut(Self)) -> io::Result<()> {
        let mut input = rmp_serde::Deserializer::from_read_ref(bytes);
        loop {
            let record = Self::deserialize(&mut input).map_err(io::Error::other)?;
            let is_last = matches!(record, Self::Namespace(_));
            visit(record);
            if is_last {
                return Ok(());
            }
        }
    }
}
