//! The state machine of one namespace: its memory, objects, queues, calls, tasks and clients.
//!
//! It does no I/O and reads no clock. Requests, hang-ups and the time come in as arguments, and
//! everything else goes through the [`Host`]. The same inputs always give the same outputs.
//!
//! It is made of parts, each of which owns its state and uses only those below it:
//!
//! | Part | Owns |
//! |---|---|
//! | `broker` | The other parts. It routes requests, and drives the parts until none has work |
//! | `scheduler` | Tasks, workers, and requests that wait for references |
//! | `calls` | Services, calls, and the room for their responses |
//! | `queues` | Queues, topics, claims, the disk's view of them, and delivery to consumers |
//! | `objects` | Blocks, references, holds, the budget and what is spilled |
//! | `clients` | Who is connected, and which of their requests wait |
//!
//! A part never calls upward. It queues a notice, which the broker passes on.

#![forbid(unsafe_code)]
// Its only user is the daemon.
#![allow(missing_docs)]

mod broker;
mod by_client;
mod calls;
mod clients;
mod collector;
mod export;
mod host;
mod ids;
mod lookup;
mod names;
mod objects;
mod queues;
mod random;
mod scheduler;
#[cfg(any(test, feature = "simulation"))]
pub mod simulation;
mod table;
mod time;

pub use brokerd_handover::Failure;
pub use brokerd_log::{Arrival, Change, Contents, Metadata, Stored};
pub use brokerd_protocol::Extent;

pub use self::broker::Broker;
pub use self::by_client::ByClient;
pub use self::clients::{Access, Peer};
pub use self::host::Host;
pub use self::ids::ClientId;
pub use self::names::check_name;
pub use self::objects::{
    Limits, Quota, SPARSENESS, SPILL_ADDRESS, Source, Spilled, Transfer, Transferred, arena_len,
    budget_within,
};
pub use self::queues::{Restorer, check_declaration, max_queues};
pub use self::time::Time;

type Result<T, E = brokerd_protocol::Error> = std::result::Result<T, E>;
