//! Everything that happens under the connection's lock. None of it waits for an answer.
//!
//! [`state`] has the [`Session`], which sorts input into the parts. The other files add the
//! operations that need several parts, or a look at the input.

mod calls;
mod direct;
mod queues;
mod requests;
mod state;

pub(crate) use self::direct::Miss;
pub(crate) use self::state::Session;
