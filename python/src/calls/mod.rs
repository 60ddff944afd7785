//! Calls: the caller's half, and the handler's.

mod caller;
mod channel;
mod handler;
mod outbox;

pub use self::caller::{Service, Stream};
pub use self::channel::Channel;
pub use self::handler::{Call, Handler, Loading};
