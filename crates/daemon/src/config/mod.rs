//! What can be chosen about a daemon. `brokerd-command` reads it from flags and a file.

mod budget;
mod members;
mod room;

use std::collections::BTreeMap;
use std::path::PathBuf;

use brokerd_protocol::limits::MIN_BUDGET_BYTES;
use brokerd_protocol::{DEFAULT_NAMESPACE, Settings, address};
use serde::{Deserialize, Serialize};

pub use self::budget::check_budget;
pub(crate) use self::budget::{BLOCKS_PER_DIRECT_AREA, memory};
use self::budget::{default_budget, default_max_budget};
pub use self::members::Members;
pub(crate) use self::members::{Audience, Credentials};
pub use self::room::arena_room;
use brokerd_core::{Limits, max_queues};
use brokerd_units::format_size;

/// How to run a [`Daemon`](crate::Daemon).
// The fields are for `brokerd-command`, and are no public interface.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Config {
    #[doc(hidden)]
    pub socket: PathBuf,
    /// What the namespaces with no size of their own split.
    #[doc(hidden)]
    pub arena_size: Option<u64>,
    /// How far a reload can raise a namespace's budget.
    #[doc(hidden)]
    pub max_arena_size: Option<u64>,
    /// The [`arena_room`] at the start, if it was measured then.
    #[doc(hidden)]
    pub room: Option<u64>,
    #[doc(hidden)]
    pub state_dir: Option<PathBuf>,
    #[doc(hidden)]
    pub spill_dir: Option<PathBuf>,
    /// What the namespaces split.
    #[doc(hidden)]
    pub spill_size: Option<u64>,
    #[doc(hidden)]
    pub log_format: LogFormat,
    #[doc(hidden)]
    pub namespaces: BTreeMap<String, NamespaceConfig>,
    /// It serves one program, and ends with that program's last process.
    #[doc(hidden)]
    pub private: bool,
    /// The file could not be read, so this says nothing of the namespaces that a daemon inherits.
    #[doc(hidden)]
    pub is_stand_in: bool,
    /// It came through a pipe, so another program could not read it again.
    #[doc(hidden)]
    pub is_piped: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NamespaceConfig {
    pub arena_size: Option<u64>,
    pub members: Members,
    pub limits: Limits,
    pub queues: BTreeMap<String, Settings>,
}

/// A namespace with its budget worked out.
pub struct Plan<'c> {
    pub name: &'c str,
    pub budget: u64,
    pub max_budget: u64,
    pub config: &'c NamespaceConfig,
}

impl Config {
    /// A daemon that listens at `socket`. `@name` is a name in the abstract namespace, with no
    /// file.
    pub fn new(socket: impl Into<PathBuf>) -> Self {
        Self {
            socket: socket.into(),
            arena_size: None,
            max_arena_size: None,
            room: None,
            state_dir: None,
            spill_dir: None,
            spill_size: None,
            log_format: LogFormat::default(),
            namespaces: [(DEFAULT_NAMESPACE.into(), NamespaceConfig::default())].into(),
            private: false,
            is_stand_in: false,
            is_piped: false,
        }
    }

    /// Sets the memory budget in bytes. The default is half of what the machine or cgroup allows,
    /// or less under a `ulimit`.
    #[must_use]
    pub fn arena_size(mut self, bytes: u64) -> Self {
        self.arena_size = Some(bytes);
        self
    }

    /// Sets where durable queues are kept. Without a directory, no queue can be durable.
    #[must_use]
    pub fn state_dir(mut self, path: impl Into<PathBuf>) -> Self {
        self.state_dir = Some(path.into());
        self
    }

    /// Sets the most bytes that spill to the disk when memory is tight. The default is half of the
    /// disk's free space, and with 0 nothing spills.
    #[must_use]
    pub fn spill_size(mut self, bytes: u64) -> Self {
        self.spill_size = Some(bytes);
        self
    }

    /// The namespaces to run, unless a daemon could not run with this config.
    #[doc(hidden)]
    pub fn plans(&self) -> Result<Vec<Plan<'_>>, String> {
        address::socket_address(&self.socket).map_err(|error| error.to_string())?;
        let sharers = self.namespaces.values().filter(|config| config.arena_size.is_none()).count();
        let room = self.room.or_else(|| arena_room("self"));
        let shared = check_budget(self.arena_size.unwrap_or_else(|| default_budget(room)))?;
        let share = shared / sharers.max(1) as u64;
        if share < MIN_BUDGET_BYTES {
            let [shared, least] = [shared, MIN_BUDGET_BYTES].map(format_size);
            return Err(format!(
                "{sharers} namespaces cannot split {shared}, as each needs {least}; raise arena_size"
            ));
        }
        let mut plans = Vec::new();
        for (name, config) in &self.namespaces {
            let budget = config.arena_size.unwrap_or(share);
            let (queues, most) = (config.queues.len() as u64, max_queues(budget));
            if queues > most {
                return Err(format!(
                    "namespace {name:?} declares {queues} queues, and a budget of {} allows {most}; \
                     declare fewer, or raise its arena_size",
                    format_size(budget)
                ));
            }
            let is_durable = |(_, settings): &(_, &Settings)| settings.durable == Some(true);
            if let (Some((queue, _)), None) =
                (config.queues.iter().find(is_durable), &self.state_dir)
            {
                return Err(format!(
                    "queue {queue:?} of namespace {name:?} is durable, but there is no state \
                     directory; set state_dir at the top of the config, or give --state-dir DIR"
                ));
            }
            // Nothing reloads a private daemon.
            let default = || if self.private { budget } else { default_max_budget(budget, room) };
            let max_budget = self.max_arena_size.unwrap_or_else(default).max(budget);
            plans.push(Plan { name, budget, max_budget, config });
        }
        Ok(plans)
    }

    /// Who needs to be able to open the socket.
    pub(crate) fn audience(&self) -> Audience {
        Audience::of(self.namespaces.values().map(|config| &config.members))
    }
}
