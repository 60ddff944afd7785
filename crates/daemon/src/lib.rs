//! The brokerd daemon: its config, the loop around the core, and what outlives its process.

// Of its public items, only `Config` is for other programs.
#[allow(missing_docs)]
mod config;
mod server;
mod store;

pub use self::config::Config;
pub use self::server::{Daemon, Error};

/// What the `brokerd` command needs. It is no public interface.
#[doc(hidden)]
pub mod for_command {
    pub use crate::config::{LogFormat, Members, NamespaceConfig, Plan, arena_room, check_budget};
    pub use crate::server::disk::salvage;
    pub use crate::server::process::{ConfigSource, serve};
    pub use crate::server::rehearsal::perform as rehearse;
}

/// What `brokerctl` shares with the daemon. It is no public interface.
#[doc(hidden)]
pub mod for_ctl {
    pub use crate::server::sys::{exit_at_once, fork, tie_to_thread};
}
