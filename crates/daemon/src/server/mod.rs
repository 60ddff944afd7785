//! The daemon around the broker: its socket, its connections, its arenas and the loop.

mod arena;
mod connection;
mod daemon;
pub(crate) mod disk;
mod error;
mod event_loop;
mod handshake;
mod host;
mod inbox;
mod inherited;
mod link;
mod listener;
mod manager;
mod namespace;
mod outbox;
pub(crate) mod process;
mod program;
mod progress;
pub(crate) mod rehearsal;
mod screening;
mod socket_file;
mod spill;
mod supervisor;
pub(crate) mod sys;

pub use self::daemon::Daemon;
pub use self::error::Error;

use std::sync::LazyLock;

use brokerd_protocol::shared;

use crate::config::Config;
use brokerd_core::Time;

/// The machine's own clock, which a client in any time namespace can work out exactly.
fn now() -> Time {
    #[cfg(test)]
    if let Some(time) = namespace::simulation::CLOCK.get() {
        return time;
    }
    static CORRECTION: LazyLock<i64> = LazyLock::new(shared::clock_correction);
    Time(shared::now().wrapping_add_signed(*CORRECTION))
}
