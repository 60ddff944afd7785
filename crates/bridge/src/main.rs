//! `brokerd-bridge` carries queues, calls and tasks between machines, through NATS.
//!
//! It is an ordinary client of the daemon. Each route has a thread, and its own connections to the
//! daemon and to NATS, so one that waits holds up no other. `docs/scaling.md` is the manual.

mod config;
mod export;
mod headers;
mod heap;
mod import;
mod local;
mod nats;
mod objects;
mod peers;
mod retry;
mod route;
mod services;
mod streams;
mod tasks;
mod ticks;

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use clap::{Parser, ValueEnum};
use futures_util::future::{join_all, select_all};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::config::Config;

/// Carries brokerd's queues, calls and tasks between machines, through NATS.
#[derive(Parser)]
#[command(name = "brokerd-bridge", version, after_help = "SIGTERM and SIGINT stop it.")]
struct Arguments {
    /// The file with the servers and the routes
    #[arg(long, value_name = "FILE", default_value = "/etc/brokerd/bridge.toml")]
    config: PathBuf,

    /// The daemon's socket, in place of the config's
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,

    /// The daemon's namespace, in place of the config's
    #[arg(long, value_name = "NAME")]
    namespace: Option<String>,

    /// How to write the log
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    log_format: LogFormat,

    /// Check the config, show its routes, and exit
    #[arg(long)]
    check: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

fn main() -> ExitCode {
    match run(Arguments::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(io::stderr(), "brokerd-bridge: {error:#}");
            // Status 2 tells the service manager that another try will not help.
            ExitCode::from(if error.is::<config::Mistake>() { 2 } else { 1 })
        }
    }
}

fn run(arguments: Arguments) -> Result<()> {
    let mut config = Config::load(&arguments.config)?;
    config.socket = arguments.socket.or(config.socket);
    config.namespace = arguments.namespace.or(config.namespace);
    if arguments.check {
        let mut out = io::stdout();
        writeln!(out, "the config {:?} is valid", arguments.config)?;
        return Ok(config.descriptions().iter().try_for_each(|route| writeln!(out, "{route}"))?);
    }
    heap::keep_spare_memory();
    start_log(arguments.log_format);
    route::runtime()?.block_on(serve(Arc::new(config)))
}

fn start_log(format: LogFormat) {
    let lines = tracing_subscriber::fmt::layer().log_internal_errors(false);
    let lines = lines.with_writer(io::stderr).with_target(false);
    let lines = match format {
        LogFormat::Text => lines.with_ansi(io::stderr().is_terminal()).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).with_span_list(false).boxed(),
    };
    // The NATS client's own lines can hold credentials, so nothing turns them on.
    let ours = Targets::new().with_target(env!("CARGO_CRATE_NAME"), Level::INFO);
    tracing_subscriber::registry().with(lines).with(ours).init();
}

async fn serve(config: Arc<Config>) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let (stop, stopping) = watch::channel(false);
    let routes = config.descriptions();
    let spawn = |index| route::spawn(Arc::clone(&config), index, stopping.clone());
    let mut ends = (0..routes.len()).map(spawn).collect::<Result<Vec<_>>>()?;
    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
        (_, index, _) = select_all(&mut ends) => bail!("{} has crashed", routes[index]),
    }
    tracing::info!("stopping");
    stop.send_replace(true);
    // A route that is stuck loses nothing by being left behind.
    let _ = tokio::time::timeout(2 * config.nats.timeout + Duration::from_secs(2), join_all(ends))
        .await;
    Ok(())
}
