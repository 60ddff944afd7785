//! What things are known by, inside the core and to clients.

use brokerd_protocol::Handle;
use serde::{Deserialize, Serialize};

use crate::table::Key;

macro_rules! keys {
    ($($name:ident),*) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub u64);

        impl Key for $name {
            fn from_bits(bits: u64) -> Self {
                Self(bits)
            }

            fn bits(self) -> u64 {
                self.0
            }
        }
    )*};
}

keys!(ClientId, BlockId, BundleId, SlabId, RefId, QueueId);
keys!(CallId, HandlerId, SequenceId, ServiceId, WaitId, TaskId, TaskQueueId);

impl ClientId {
    /// A small number that no two clients share while the broker knows both.
    pub fn slot(self) -> usize {
        self.index()
    }
}

/// One request: whom to answer, and under which id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Caller {
    pub client: ClientId,
    pub id: u64,
}

/// What a handle stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Held {
    Block(BlockId),
    Queue(QueueId),
    Ref(RefId),
}

/// The low bits of a handle say its kind. None is 0, so no handle is.
const KIND_BITS: u32 = 2;
const BLOCK: u64 = 1;
const QUEUE: u64 = 2;
const REF: u64 = 3;

impl Held {
    pub fn from_handle(handle: Handle) -> Option<Self> {
        let bits = handle.0 >> KIND_BITS;
        match handle.0 % (1 << KIND_BITS) {
            BLOCK => Some(Self::Block(BlockId(bits))),
            QUEUE => Some(Self::Queue(QueueId(bits))),
            REF => Some(Self::Ref(RefId(bits))),
            _ => None,
        }
    }

    pub fn handle(self) -> Handle {
        match self {
            Self::Block(id) => Handle(id.0 << KIND_BITS | BLOCK),
            Self::Queue(id) => Handle(id.0 << KIND_BITS | QUEUE),
            Self::Ref(id) => Handle(id.0 << KIND_BITS | REF),
        }
    }
}
