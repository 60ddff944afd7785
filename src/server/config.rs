//! What can be chosen about a daemon.

use std::path::PathBuf;

use brokerd_protocol::limits::{MAX_BUDGET_BYTES, MIN_BUDGET_BYTES};

use super::{Error, budget};
use crate::units::format_size;

/// How to run a [`Daemon`](crate::Daemon).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    pub(super) socket: PathBuf,
    arena_size: Option<u64>,
    /// It serves one program, and ends with that program's last process.
    pub(super) private: bool,
}

impl Config {
    /// A daemon that listens at `socket`. `@name` is a name in the abstract namespace, with no file.
    pub fn new(socket: impl Into<PathBuf>) -> Self {
        Self { socket: socket.into(), arena_size: None, private: false }
    }

    /// Sets the memory budget in bytes. The default is half of what the machine or cgroup allows.
    #[must_use]
    pub fn arena_size(mut self, bytes: u64) -> Self {
        self.arena_size = Some(bytes);
        self
    }

    pub(super) fn budget(&self) -> Result<u64, Error> {
        let budget = self.arena_size.unwrap_or_else(budget::default_budget);
        if !(MIN_BUDGET_BYTES..=MAX_BUDGET_BYTES).contains(&budget) {
            let [least, most] = [MIN_BUDGET_BYTES, MAX_BUDGET_BYTES].map(format_size);
            return Err(Error::new(format!(
                "the arena size cannot be {budget} bytes; choose from {least} to {most}"
            )));
        }
        Ok(budget)
    }
}
