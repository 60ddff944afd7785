//! Calls: one request to a named service, any number of responses, and exactly one end.

mod channel;
mod handler;
mod responder;
mod serve;
mod service;
mod stream;

pub use self::channel::{Answer, Channel, Progress};
pub use self::handler::{Handler, ServeOptions, Work};
pub use self::responder::Responder;
pub use self::service::Service;
pub use self::stream::Stream;
