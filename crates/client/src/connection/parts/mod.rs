//! What a session keeps track of. Each part owns its state, and none reads from the daemon.
//!
//! One that must send or wake is given the transport or the waiters. While input is being sorted
//! the transport is busy, so requests wait in [`returns`] then.

pub mod ahead;
pub mod calling;
pub mod direct_rings;
pub mod lanes;
pub mod permits;
pub mod promises;
pub mod replies;
pub mod returns;
pub mod serving;
mod tasks;
mod threads;
pub mod waiters;
