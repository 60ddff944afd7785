//! The daemon around the broker: its socket, its connections, its arena and the loop.

mod arena;
mod budget;
mod command;
mod config;
mod connection;
mod daemon;
mod error;
mod event_loop;
mod handshake;
mod inbox;
mod listener;
mod namespace;
mod outlets;
mod sys;

pub use self::command::main;
pub use self::config::Config;
pub use self::daemon::Daemon;
pub use self::error::Error;

use crate::broker::Time;

fn now() -> Time {
    Time(brokerd_protocol::shared::now())
}
