//! The fast transport: memory that clients share with the daemon, and with each other.
//!
//! Two [rings](ring) carry the same frames as the socket, and [words](ticket) decide races for what
//! the daemon hands out ahead of time. Through a [direct ring](direct), the messages of a busy queue
//! go past the daemon altogether. The daemon never waits for a client to let go of anything, so anyone may stop
//! or die at any instruction.

mod atomic;
pub mod cache;
mod clock;
pub mod direct;
pub mod direct_area;
pub mod notifier;
pub mod permit;
pub mod region;
pub mod ring;
pub mod spin;
pub mod ticket;

pub use self::clock::{clock_correction, now};
use self::ticket::Ticket;

/// The layout of the region and the direct area, and the meaning of the frames that only rings
/// carry.
pub const RING_VERSION: u32 = 3;

/// What a client with rings sends on its socket to wake the daemon.
///
/// It is a whole frame, a `cancel` of nothing, so it does no harm if the rings have just been
/// closed and the daemon reads it as a request.
pub const WAKE_DAEMON: [u8; 8] = [4, 0, 0, 0, 0x93, 17, 0, 0];

/// What the daemon sends on the socket to wake a client with rings.
pub const WAKE_CLIENT: u8 = 0;

/// Follows the last [`WAKE_CLIENT`] when the daemon has closed a client's rings. The bytes after it
/// continue those in the ring of events.
pub const END_OF_RINGS: u8 = 1;

/// The size of the little-endian [`now`] before each frame on the ring to the daemon.
pub const STAMP_BYTES: usize = 8;

crate::wire::number_field!(Ticket);
