//! What the daemon and its client have in common: frames, limits and the shared-memory rings.
//!
//! The bytes on the socket are stable, and `docs/protocol.md` describes them. This crate's Rust
//! items are not, except for those that `brokerd-client` re-exports.

pub mod address;
pub mod calls;
mod error;
mod event;
mod extent;
mod fate;
mod headers;
mod histogram;
pub mod limits;
mod payload;
mod post;
pub mod reports;
mod request;
mod settings;
pub mod shared;
pub mod tasks;
pub mod wire;

pub use error::{Error, ErrorKind};
pub use event::{Delivery, DirectAccess, Event};
pub use extent::Extent;
pub use fate::Fate;
pub use headers::{ATTEMPTS_HEADER, Headers, REASON_HEADER};
pub use histogram::{Histogram, Timings};
pub use payload::{Block, Encoding, Handle, Payload};
pub use post::Post;
pub use request::{Get, Hello, Peeked, Placement, Request, Until};
pub use settings::{Order, Settings, WhenFull};
pub use shared::ticket::Ticket;

/// The newest version of the socket protocol.
pub const VERSION: u32 = 1;

/// The namespace of a client that names none.
pub const DEFAULT_NAMESPACE: &str = "default";

/// What a connection calls itself if it is only there to [pin](Request::Pin) for a fork.
pub const PIN_NAME: &str = "forked child";
