//! Calls: one request to a named service, any number of responses, and exactly one end.

mod batch;
mod channel;
mod handler;
mod loading;
mod responder;
mod serve;
mod service;
mod stream;

pub use self::batch::BatchCall;
pub use self::channel::{Answer, Channel, Progress};
pub use self::handler::{Handler, ServeOptions, Work};
pub use self::loading::Loading;
pub use self::responder::Responder;
pub use self::service::Service;
pub use self::stream::Stream;
