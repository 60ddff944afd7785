//! The `brokerd` command: its flags, its config file and its log.

mod accounts;
mod file;
mod mistake;
mod schema;
mod sources;
mod spelling;
#[cfg(test)]
mod tests;
mod text;
mod value;

use std::ffi::OsString;
use std::io::{self, Write};

use brokerd_daemon::{Config, for_command as daemon};
use brokerd_units::format_size;
use clap::Parser;

use self::sources::Sources;

/// A shared-memory message broker for one Linux machine.
#[derive(Parser)]
#[command(name = "brokerd", version, about, long_about = None)]
#[command(after_help = "SIGTERM and SIGINT stop it. SIGHUP reloads the config.")]
pub struct Arguments {
    #[command(flatten)]
    sources: Sources,

    /// Start the daemon again whenever it dies, with its messages and its clients. This is the
    /// default, except under a systemd unit that does it
    #[arg(long, overrides_with_all = ["supervise", "no_supervise"])]
    supervise: bool,

    /// Run as one process, whose crash loses all but the durable queues
    #[arg(long, overrides_with_all = ["supervise", "no_supervise"])]
    no_supervise: bool,

    /// Check the config, show what it comes to, and exit
    #[arg(long)]
    check: bool,

    /// Keep what can still be read of damaged durable queues in the state directory, and exit
    #[arg(long, conflicts_with_all = ["check", "supervise"])]
    salvage: bool,

    /// Check the config and the snapshot on standard input, and exit
    #[arg(long, hide = true)]
    rehearse: bool,
}

/// Runs the `brokerd` command, whose name comes first in `arguments`, and returns its exit status.
///
/// Without `--no-supervise` it forks, so the process must have no other thread.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let Arguments { mut sources, supervise, no_supervise, check, salvage, rehearse } =
        match Arguments::try_parse_from(arguments) {
            Ok(arguments) => arguments,
            Err(usage) => {
                let _ = usage.print();
                return if usage.use_stderr() { 2 } else { 0 };
            }
        };
    if !(check || salvage || rehearse) {
        return daemon::serve(sources, (supervise || no_supervise).then_some(supervise));
    }
    let config = sources.complete().and_then(|()| sources.load());
    let outcome = config.and_then(|config| {
        if rehearse {
            return daemon::rehearse();
        }
        let text = if salvage { salvage_in(&config) } else { summary(&sources, &config) }?;
        io::stdout().write_all(text.as_bytes()).map_err(|cause| cause.to_string())
    });
    let complain = |cause| _ = writeln!(io::stderr(), "brokerd: {cause}");
    outcome.map_err(complain).map_or(2, |()| 0)
}

fn summary(sources: &Sources, config: &Config) -> Result<String, String> {
    let mut text = match &sources.config {
        Some(path) => format!("the config {path:?} is valid\n"),
        None => "no config was given, and the flags and the environment are valid\n".into(),
    };
    text += &format!("socket {:?}\n", config.socket);
    if let Some(path) = &config.state_dir {
        text += &format!("state directory {path:?}\n");
    }
    for plan in config.plans()? {
        let (budget, queues) = (format_size(plan.budget), plan.config.queues.len());
        text += &format!("namespace {:?}: budget {budget}, declared queues {queues}\n", plan.name);
    }
    Ok(text)
}

fn salvage_in(config: &Config) -> Result<String, String> {
    let path = config.state_dir.as_ref().ok_or("--salvage needs --state-dir DIR, or a config")?;
    daemon::salvage(path).map_err(|error| error.to_string())
}
