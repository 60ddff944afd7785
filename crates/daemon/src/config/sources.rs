//! Flags beat the environment, which beats the file, which beats the defaults.

use std::env;
use std::os::unix::fs::FileTypeExt;
use std::path::PathBuf;

use brokerd_protocol::{DEFAULT_NAMESPACE, address};
use clap::ValueEnum;

use super::budget::check_budget;
use super::{Config, LogFormat, arena_room, file, text};
use brokerd_units::parse_size;

/// The config file, and what overrides it.
#[derive(Clone, clap::Args)]
pub(crate) struct Sources {
    /// The TOML file to read, now and on SIGHUP [default: $BROKERD_CONFIG, else none]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,

    /// Where to listen [default: $BROKERD_SOCKET, else the config's, else
    /// $XDG_RUNTIME_DIR/brokerd/brokerd.sock, else /run/brokerd/brokerd.sock]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,

    /// The most memory to use, such as 4GiB [default: $BROKERD_ARENA_SIZE, else the config's, else
    /// half of what the machine or cgroup allows, or less under a ulimit]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    arena_size: Option<u64>,

    /// Where to keep durable queues [default: $BROKERD_STATE_DIR, else the config's, else systemd's
    /// $STATE_DIRECTORY, else none]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,

    /// How to write the log [default: $BROKERD_LOG_FORMAT, else the config's, else text]
    #[arg(long, value_name = "FORMAT", ignore_case = true)]
    pub log_format: Option<LogFormat>,

    /// Read no config file, and exit with the last client
    #[arg(long, hide = true, conflicts_with_all = ["config", "state_dir"])]
    pub private: bool,

    /// The process whose free address space the default budget is to fit
    #[arg(long, hide = true, default_value = "self")]
    client: String,

    /// Measured once, so that a reload or a recovery comes to the same budget.
    #[arg(skip)]
    room: Option<u64>,

    /// The text of a config that came through a pipe, which can be read only once.
    #[arg(skip)]
    piped: Option<String>,
}

/// Sets `choice` from a variable, unless a flag has set it. An empty variable counts as unset.
fn fall_back<T>(
    choice: &mut Option<T>,
    variable: &str,
    parse: impl Fn(&str) -> Result<T, String>,
) -> Result<(), String> {
    if let Some(value) = env::var_os(variable).filter(|value| choice.is_none() && !value.is_empty())
    {
        let parsed = parse(&value.to_string_lossy());
        *choice = Some(parsed.map_err(|cause| format!("{variable}: {cause}"))?);
    }
    Ok(())
}

fn path_in(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).filter(|path| !path.is_empty()).map(PathBuf::from)
}

impl Sources {
    /// Fills in from the environment what the flags have left open, and reads what is read once.
    pub fn complete(&mut self) -> Result<(), String> {
        self.room = self.room.or_else(|| arena_room(&self.client));
        self.socket = self.socket.take().or_else(address::from_environment);
        if !self.private {
            self.config = self.config.take().or(path_in("BROKERD_CONFIG"));
            self.state_dir = self.state_dir.take().or(path_in("BROKERD_STATE_DIR"));
        }
        fall_back(&mut self.log_format, "BROKERD_LOG_FORMAT", |text| {
            LogFormat::from_str(text.trim(), true)
                .map_err(|_| format!("{text:?} is not a log format; choose text or json"))
        })?;
        fall_back(&mut self.arena_size, "BROKERD_ARENA_SIZE", parse_size)?;
        if let (Some(path), None) = (&self.config, &self.piped)
            && path.metadata().is_ok_and(|file| file.file_type().is_fifo())
        {
            self.piped = Some(text::read(path)?);
        }
        Ok(())
    }

    /// What a daemon that inherits its namespaces can run with when the file is bad.
    pub fn stand_in(&self) -> Result<Config, String> {
        Ok(Config { is_stand_in: true, ..Self { config: None, ..self.clone() }.load()? })
    }

    /// Reads the file afresh, and returns a config that a daemon can run with.
    pub fn load(&self) -> Result<Config, String> {
        let socket = address::user_socket().unwrap_or_else(|| address::SYSTEM_SOCKET.into());
        let mut config = Config { private: self.private, room: self.room, ..Config::new(socket) };
        if let Some(path) = &self.config {
            let text = self.piped.clone().map_or_else(|| text::read(path), Ok)?;
            file::apply(path, &text, &mut config)?;
            config.is_piped = self.piped.is_some();
        }
        config.socket = self.socket.clone().unwrap_or(config.socket);
        // A unit may have several, with colons between them.
        let of_unit = path_in("STATE_DIRECTORY").and_then(|paths| env::split_paths(&paths).next());
        let of_unit = of_unit.filter(|_| !self.private);
        config.state_dir = self.state_dir.clone().or(config.state_dir).or(of_unit);
        config.log_format = self.log_format.unwrap_or(config.log_format);
        if let Some(size) = self.arena_size {
            config.arena_size = Some(check_budget(size)?);
            let is_alone = config.namespaces.len() == 1;
            for (name, namespace) in &mut config.namespaces {
                if is_alone || name == DEFAULT_NAMESPACE {
                    namespace.arena_size = namespace.arena_size.and(Some(size));
                }
            }
        }
        config.plans()?;
        Ok(config)
    }
}
