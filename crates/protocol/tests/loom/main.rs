//! Loom runs the ring and the tickets through every interleaving and every allowed reordering.
//!
//! Each model also runs with an ordering taken away, and must then fail: a model that cannot fail
//! shows nothing.

mod atomic;
mod pipe;
mod revocations;
#[allow(dead_code, reason = "the models leave out what has no concurrency")]
#[path = "../../src/shared/ring.rs"]
mod ring;
#[allow(dead_code, reason = "the models leave out what has no concurrency")]
#[path = "../../src/shared/ticket.rs"]
mod ticket;
mod wake_ups;
