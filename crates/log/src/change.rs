//! What passes between the broker and its disk.

use std::time::Duration;

use brokerd_protocol::{Encoding, Extent};
use serde::{Deserialize, Serialize};

/// How far a queue has got towards its end.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
pub enum Phase {
    Open,
    /// Puts fail, and consumers finish what there is.
    Draining,
    /// It has been shut down at once, and keeps nothing.
    Closed,
}

/// Something that the disk must know. Making a run of changes twice is the same as making it once.
///
/// Of definitions and deletions that follow each other in one commit, a power cut keeps all or none.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Change {
    /// A queue has been made, or its settings or its phase have changed.
    Define(Box<Definition>),
    /// The queue with this number has been deleted.
    Forget(u64),
    Put(Box<Arrival>),
    /// A message has failed an attempt, come due or gone to another queue.
    Move(Box<Metadata>),
    /// The message with this key is done with.
    Finish(u64),
}

impl Change {
    /// Its key, if it is a put that [may fail](Arrival::may_fail).
    pub fn awaited_put(&self) -> Option<u64> {
        match self {
            Self::Put(arrival) if arrival.may_fail => Some(arrival.metadata.key),
            _ => None,
        }
    }
}

/// A durable queue.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Definition {
    /// Higher than that of any earlier queue with its name.
    pub number: u64,
    pub name: String,
    pub phase: Phase,
    /// As the protocol encodes them.
    #[serde(with = "serde_bytes")]
    pub settings: Vec<u8>,
    /// The user whose quota it counts against.
    #[serde(default)]
    pub owner: Option<u32>,
}

/// All about a message but its payload.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Metadata {
    /// Names the message for as long as it lives, whichever queue it is in.
    pub key: u64,
    pub queue: u64,
    /// Its place in the queue.
    pub serial: u64,
    pub priority: i64,
    pub failures: u32,
    /// A consumer died while it held this message, which has one attempt left. It is delivered
    /// alone.
    pub is_suspect: bool,
    pub is_delayed: bool,
    /// When it became or becomes ready, in nanoseconds: on the broker's clock here, and since 1970
    /// on the disk.
    pub since: u64,
    pub ttl: Option<Duration>,
    pub encoding: Encoding,
    #[serde(with = "serde_bytes")]
    pub headers: Box<[u8]>,
    /// The user whose quota it counts against.
    #[serde(default)]
    pub owner: Option<u32>,
}

/// A message that is new to the disk.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Arrival {
    pub metadata: Metadata,
    pub contents: Contents,
    /// Its producer waits and can be told of a failure. Every other change has already happened,
    /// so the disk keeps trying it.
    pub may_fail: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Contents {
    Bytes(#[serde(with = "serde_bytes")] Box<[u8]>),
    /// The broker keeps these bytes unchanged until the disk has reported on the change.
    Arena(Extent),
}

/// What has become of the changes up to the one numbered `through`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stored {
    pub through: u64,
    /// Why they are not synced. Those that may fail have then been dropped.
    pub failure: Option<String>,
    /// The keys of dropped puts that are on the disk all the same, because a daemon wrote them
    /// before it died. The broker must finish them, or they would return at the next start.
    pub strays: Vec<u64>,
}
