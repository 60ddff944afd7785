//! Loom runs the ring, the tickets and the direct ring through every interleaving and every allowed
//! reordering.
//!
//! Each model also runs with an ordering taken away, and must then fail: a model that cannot fail
//! shows nothing.

mod atomic;
#[allow(dead_code, reason = "the models leave out what has no concurrency")]
#[path = "../../src/shared/cache.rs"]
mod cache;
#[allow(dead_code, unused_imports, reason = "the models leave out what has no concurrency")]
#[path = "../../src/shared/direct/mod.rs"]
mod direct;
mod direct_rings;
mod pipe;
mod revocations;
#[allow(dead_code, reason = "the models leave out what has no concurrency")]
#[path = "../../src/shared/ring.rs"]
mod ring;
#[allow(dead_code, reason = "the models leave out what has no concurrency")]
#[path = "../../src/shared/ticket.rs"]
mod ticket;
mod wake_ups;

// The smallest direct ring in which two clients can meet.
mod limits {
    pub const DIRECT_SLOTS: usize = 2;
    pub const MAX_INLINE_BYTES: usize = 8;
    pub const MAX_DIRECT_BYTES: usize = 8;
}
