//! The log that keeps one namespace's durable queues: numbered segments of checksummed records.
//!
//! A group of changes is appended to the last segment and synced once. A *seal* then follows: a
//! record which says that all before it is on the disk, so that later damage there is not taken
//! for a torn write. Only the oldest segment is ever removed, so the record that finishes a message
//! is never lost before the message's own. The *manifest* says which segments must exist. It names
//! a segment before anything is appended to it, and until just before its removal.

// Its users are the core and the daemon.
#![allow(missing_docs)]

mod append;
mod change;
mod commit;
mod folder;
mod format;
mod index;
mod keys;
mod manifest;
mod messages;
mod reclaim;
mod salvage;
mod scan;
#[cfg(any(test, feature = "simulation"))]
pub mod simulated;
mod skim;
#[cfg(test)]
mod tests;
mod writer;

pub use self::append::{Log, SEGMENT_BYTES};
pub use self::change::{Arrival, Change, Contents, Definition, Metadata, Phase, Stored};
pub use self::commit::{Failure, is_lack_of_room};
pub use self::folder::{Directory, Folder, create_directory, names_in};
pub use self::keys::Keys;
pub use self::messages::Payload;
pub use self::reclaim::Pace;
pub use self::salvage::salvage;
pub use self::scan::{Catalog, ReadError};
pub use self::writer::ReadArena;
