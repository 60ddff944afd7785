//! The brokerd daemon: its config, the loop around the core, and what outlives its process.

mod config;
mod server;
mod store;

pub use self::config::Config;
pub use self::server::{Daemon, Error, main};

/// What `brokerctl` shares with the daemon. It is no public interface.
#[doc(hidden)]
pub mod for_ctl {
    pub use crate::server::command::Arguments;
    pub use crate::server::sys::{exit_at_once, fork, tie_to_thread};
}
