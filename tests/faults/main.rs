//! Deaths, pauses, exhaustion and bad input, with real processes.

mod arena;
mod bad_frames;
mod bad_peers;
mod daemon_death;
mod direct_claims;
mod direct_rings;
mod kills;
mod kit;
mod limits;
mod order;
mod pauses;
mod raw;
mod sockets;
mod spilling;
#[path = "../support/mod.rs"]
mod support;
mod workers;
