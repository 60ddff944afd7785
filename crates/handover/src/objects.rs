//! Memory, and who holds what.

use std::num::{NonZeroU32, NonZeroU64};
use std::time::Duration;

use brokerd_protocol::Extent;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Memory {
    pub limits: Limits,
    /// Each account's user, and whether its client is still known.
    pub accounts: Vec<(u32, bool)>,
    /// Beyond this offset, no page of the arena is in memory.
    pub touched: u64,
    /// Pages that are being given back to the kernel, oldest first.
    pub trimming: Vec<Extent>,
    /// The most that may be spilled, and the offset in the spill file beyond which nothing has been.
    #[serde(default)]
    pub spill_size: u64,
    #[serde(default)]
    pub spill_end: u64,
}

/// Some bytes in the spill file, and their CRC-32.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Spilled {
    pub extent: Extent,
    pub checksum: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    pub per_client: Quota,
    pub per_user: Quota,
}

/// The most that one client or one user may have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Quota {
    pub bytes: Option<u64>,
    /// For a client: those of its process.
    pub connections: Option<u64>,
    pub queues: Option<u64>,
}

/// A range of the arena.
#[derive(Serialize, Deserialize)]
pub struct Block {
    pub id: u64,
    pub start: u64,
    /// 0 if it is only on the disk.
    pub capacity: u64,
    pub len: u64,
    pub account: Option<NonZeroU32>,
    /// The client that has borrowed it.
    pub writer: Option<u64>,
    pub is_sent: bool,
    pub is_public: bool,
    #[serde(default)]
    pub copy: Option<Spilled>,
    /// The key of a durable message that has it as its payload.
    #[serde(default)]
    pub logged: Option<NonZeroU64>,
}

/// Unless a client has promised it, a later record gives it a value, a target or its task.
#[derive(Serialize, Deserialize)]
pub struct Reference<'a> {
    pub id: u64,
    #[serde(borrow)]
    pub name: Option<&'a str>,
    pub account: Option<NonZeroU32>,
    pub promised_by: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub struct Value<'a> {
    pub id: u64,
    #[serde(borrow)]
    pub value: Message<'a>,
    pub failed: bool,
    pub is_code: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Holds {
    pub client: u64,
    pub account: Option<NonZeroU32>,
    /// It stands for a forked child.
    pub is_pin: bool,
    /// Each handle, how many times it is held, and since when.
    pub holds: Vec<(u64, u64, u64)>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// A queue's message, a call's request, a task's arguments or a value. There may be millions, so
/// what most do without is left out.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Message<'a> {
    /// The payload, unless that is in a block with this id and length.
    #[serde(with = "serde_bytes")]
    pub bytes: &'a [u8],
    #[serde(skip_serializing_if = "is_default")]
    pub block: Option<(u64, u64)>,
    pub encoding: u8,
    #[serde(with = "serde_bytes", skip_serializing_if = "is_default")]
    pub headers: &'a [u8],
    /// The handles that it contains.
    #[serde(skip_serializing_if = "is_default")]
    pub refs: Vec<u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub priority: i64,
    pub id: u64,
    /// When it joined its queue, as a number and as a time.
    pub serial: u64,
    pub since: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub ttl: Option<Duration>,
    #[serde(skip_serializing_if = "is_default")]
    pub marks_before: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub failures: u32,
    /// A consumer died holding it, and one attempt is left.
    #[serde(skip_serializing_if = "is_default")]
    pub is_suspect: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub account: Option<NonZeroU32>,
    /// What the disk knows it by, or 0.
    #[serde(skip_serializing_if = "is_default")]
    pub key: u64,
    /// The producer that is owed one, its number, whether it follows the message to the dead
    /// letters, and whether the message is there.
    #[serde(skip_serializing_if = "is_default")]
    pub receipt: Option<(u64, u64, bool, bool)>,
}
