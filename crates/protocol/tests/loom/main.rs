//! Loom runs the ring, the tickets, the permits and the direct ring through their interleavings and
//! every allowed reordering.
//!
//! Each family of models also runs with an ordering or a step taken away, and must then fail: a
//! model that cannot fail shows nothing.

mod atomic;
#[allow(dead_code, reason = "the models leave out what has no concurrency")]
#[path = "../../src/shared/cache.rs"]
mod cache;
#[allow(dead_code, unused_imports, reason = "the models leave out what has no concurrency")]
#[path = "../../src/shared/direct/mod.rs"]
mod direct;
mod direct_rings;
#[allow(dead_code, reason = "the models leave out what has no concurrency")]
#[path = "../../src/shared/notifier.rs"]
mod notifier;
#[allow(dead_code, reason = "the models leave out what has no concurrency")]
#[path = "../../src/shared/permit.rs"]
mod permit;
mod pipe;
mod revocations;
#[allow(dead_code, reason = "the models leave out what has no concurrency")]
#[path = "../../src/shared/ring.rs"]
mod ring;
#[allow(dead_code, reason = "the models leave out what has no concurrency")]
#[path = "../../src/shared/spin.rs"]
mod spin;
#[allow(dead_code, reason = "the models leave out what has no concurrency")]
#[path = "../../src/shared/ticket.rs"]
mod ticket;
mod wake_ups;
mod withdrawals;

use brokerd_protocol::{Block, Delivery, Encoding, Handle, Headers, Histogram, Payload, Timings};

// The smallest direct ring in which two clients can meet.
mod limits {
    pub use brokerd_protocol::limits::PERMITS;

    pub const DIRECT_SLOTS: usize = 2;
    pub const MAX_INLINE_BYTES: usize = 8;
    pub const MAX_LIGHT_BYTES: usize = 8;
    pub const MAX_DIRECT_BYTES: usize = 16;
}

/// The real codec is private. Here a delivery is its encoding and then its payload.
mod wire {
    use super::{Delivery, Encoding, Headers, Payload};

    pub trait Field<'a>: Sized {
        fn read(input: &mut &'a [u8]) -> Result<Self, ()>;

        fn read_into(&mut self, input: &mut &'a [u8]) -> Result<(), ()> {
            Self::read(input).map(|value| *self = value)
        }
    }

    impl<'a> Field<'a> for Delivery<'a> {
        fn read(input: &mut &'a [u8]) -> Result<Self, ()> {
            let (&encoding, bytes) = input.split_first().ok_or(())?;
            let (payload, encoding) = (Payload::Bytes(bytes), Encoding(encoding));
            Ok(Self { payload, encoding, ..Self::default() })
        }
    }

    impl<'a> Field<'a> for Headers<'a> {
        fn read(input: &mut &'a [u8]) -> Result<Self, ()> {
            Ok(Self::from_encoded(input))
        }
    }
}

mod clock {
    use std::cell::Cell;

    /// A second passes between any two readings, so no waiter finds that spinning pays.
    pub fn now() -> u64 {
        thread_local!(static NOW: Cell<u64> = const { Cell::new(0) });
        NOW.set(NOW.get() + 1_000_000_000);
        NOW.get()
    }
}

/// What the direct ring reads of the real one, whose key is of the real ring's type.
#[derive(Clone, Copy, Debug)]
struct DirectAccess {
    key: direct::RingKey,
    room: u32,
    seat: u32,
}

impl DirectAccess {
    fn key(&self) -> direct::RingKey {
        self.key
    }
}
