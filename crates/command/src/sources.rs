//! Flags beat the environment, which beats the file, which beats the defaults.

use std::env;
use std::io::{self, IsTerminal};
use std::os::unix::fs::FileTypeExt;
use std::path::PathBuf;

use brokerd_daemon::Config;
use brokerd_daemon::for_command::{ConfigSource, LogFormat, arena_room, check_budget};
use brokerd_protocol::{DEFAULT_NAMESPACE, address};
use brokerd_units::parse_size;
use clap::ValueEnum;

use crate::{file, text};

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    /// Lines for people
    Text,
    /// One JSON object on each line
    Json,
}

impl From<Format> for LogFormat {
    fn from(format: Format) -> Self {
        match format {
            Format::Text => Self::Text,
            Format::Json => Self::Json,
        }
    }
}

/// The config file, and what overrides it.
#[derive(Clone, clap::Args)]
pub struct Sources {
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

    /// Where to spill when memory is tight [default: $BROKERD_SPILL_DIR, else the config's, else the
    /// state directory, else a temporary directory on a disk]
    #[arg(long, value_name = "DIR")]
    spill_dir: Option<PathBuf>,

    /// The most to spill, or 0 for nothing [default: $BROKERD_SPILL_SIZE, else the config's, else
    /// half of the disk's free space]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    spill_size: Option<u64>,

    /// How to write the log [default: $BROKERD_LOG_FORMAT, else the config's, else text]
    #[arg(long, value_name = "FORMAT", ignore_case = true)]
    log_format: Option<Format>,

    /// Read no config file, and exit with the last client
    #[arg(long, hide = true, conflicts_with_all = ["config", "state_dir"])]
    private: bool,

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
            Format::from_str(text.trim(), true)
                .map_err(|_| format!("{text:?} is not a log format; choose text or json"))
        })?;
        fall_back(&mut self.arena_size, "BROKERD_ARENA_SIZE", parse_size)?;
        fall_back(&mut self.spill_size, "BROKERD_SPILL_SIZE", parse_size)?;
        self.spill_dir = self.spill_dir.take().or(path_in("BROKERD_SPILL_DIR"));
        if let (Some(path), None) = (&self.config, &self.piped)
            && path.metadata().is_ok_and(|file| file.file_type().is_fifo())
        {
            self.piped = Some(text::read(path)?);
        }
        Ok(())
    }

    /// Reads the file afresh, and returns a config that a daemon can run with.
    pub fn load(&self) -> Result<Config, String> {
        let socket = address::user_socket().unwrap_or_else(|| address::SYSTEM_SOCKET.into());
        let mut config = Config::new(socket);
        (config.private, config.room) = (self.private, self.room);
        if let Some(path) = &self.config {
            let text = self.piped.clone().map_or_else(|| text::read(path), Ok)?;
            file::apply(path, &text, &mut config)?;
            config.is_piped = self.piped.is_some();
        }
        config.socket = self.socket.clone().unwrap_or(config.socket);
        // A systemd unit may have several state directories, with colons between them.
        let of_unit = path_in("STATE_DIRECTORY").and_then(|paths| env::split_paths(&paths).next());
        let of_unit = of_unit.filter(|_| !self.private);
        config.state_dir = self.state_dir.clone().or(config.state_dir).or(of_unit);
        config.spill_dir = self.spill_dir.clone().or(config.spill_dir);
        config.spill_size = self.spill_size.or(config.spill_size);
        config.log_format = self.log_format.map_or(config.log_format, Into::into);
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

impl ConfigSource for Sources {
    fn is_private(&self) -> bool {
        self.private
    }

    fn start(&mut self) -> Result<Config, String> {
        let config = self.complete().and_then(|()| self.load());
        let format = config.as_ref().ok().map(|config| config.log_format);
        start_log(format.or(self.log_format.map(Into::into)).unwrap_or_default());
        config
    }

    fn stand_in(&self) -> Result<Config, String> {
        let mut config = Self { config: None, ..self.clone() }.load()?;
        config.is_stand_in = true;
        Ok(config)
    }

    fn reload(&self) -> Result<Config, String> {
        match self.config {
            Some(_) => self.load(),
            None => Err("there is no file to reload; start with --config FILE".into()),
        }
    }
}

fn start_log(format: LogFormat) {
    // A log that cannot be written must not stop the daemon.
    let logger = tracing_subscriber::fmt().log_internal_errors(false);
    let logger = logger.with_writer(io::stderr).with_target(false);
    let _ = match format {
        LogFormat::Text => logger.with_ansi(io::stderr().is_terminal()).try_init(),
        LogFormat::Json => logger.json().flatten_event(true).try_init(),
    };
}
