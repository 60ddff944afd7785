//! `brokerctl`, written on the client crate. Each command is its arguments and a `run` method.

mod backup;
mod bench;
mod call;
mod consume;
mod daemons;
mod examples;
mod failure;
mod fork;
mod generate;
mod get;
mod global;
mod input;
mod inspect;
mod interrupt;
mod metrics;
mod object;
mod progress;
mod put;
mod queue;
mod reader;
mod reading;
mod reconnect;
mod report;
mod restart;
mod settings;
mod stdio;
mod sys;
mod tasks;
mod top;
mod work;

use std::ffi::OsString;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use self::failure::{ERROR, Result};
use self::global::Global;
pub use self::stdio::reserve_closed_streams;

/// Moves data through a brokerd daemon, and shows what is going on in it.
#[derive(Parser)]
#[command(name = "brokerctl", bin_name = "brokerctl", version, max_term_width = 100)]
#[command(
    after_help = "Exit status: 0 done, 1 nothing there or timed out, 2 error, 3 dead letters."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    global: Global,
}

#[derive(Subcommand)]
enum Command {
    /// Put files or standard input on a queue
    Put(put::Put),
    /// Write messages to standard output, and acknowledge each once it has been read
    Get(get::Get),
    /// Run a command for each message, whose exit status acknowledges or retries it
    Work(work::Work),
    /// Create, inspect and end queues
    #[command(subcommand)]
    Queue(queue::Command),
    /// Publish files or standard input to every subscriber of a topic
    Publish(put::Publish),
    /// Write what is published on a topic to standard output
    Subscribe(get::Subscribe),
    /// Store, read, list and delete objects
    #[command(subcommand)]
    Object(object::Command),
    /// Send a request to a service, and write its responses as they come
    Call(call::Call),
    /// Write a consistent copy of queues to a file, while they are in use
    Backup(backup::Backup),
    /// Bring back all queues of a backup, or none
    Restore(backup::Restore),
    /// Show the daemon at a glance
    Status,
    /// List the connected clients
    Clients,
    /// Show who holds how much memory, and for how long
    Memory,
    /// Show the functions, the workers, the tasks and what they wait for, and the references
    Tasks(tasks::Tasks),
    /// List the private daemons that your Python programs have started
    Daemons,
    /// Replace a supervised daemon with the installed brokerd, keeping its messages and clients
    Restart,
    /// Watch queues, clients and memory
    Top(top::Top),
    /// Print metrics in Prometheus's format, or serve them
    Metrics(metrics::Metrics),
    /// Measure throughput and latency between two processes
    Bench(bench::Bench),
    /// Print a shell's completion script
    Completions(generate::Completions),
    /// Write the man pages of brokerctl and brokerd
    Man(generate::ManPages),
}

impl Command {
    fn run(self, global: &Global) -> Result<()> {
        match self {
            Self::Put(put) => put.run(global),
            Self::Get(get) => get.run(global),
            Self::Work(work) => work.run(global),
            Self::Queue(command) => command.run(global),
            Self::Publish(publish) => publish.run(global),
            Self::Subscribe(subscribe) => subscribe.run(global),
            Self::Call(call) => call.run(global),
            Self::Object(command) => command.run(global),
            Self::Backup(backup) => backup.run(global),
            Self::Restore(restore) => restore.run(global),
            Self::Status => inspect::status(global),
            Self::Clients => inspect::clients(global),
            Self::Memory => inspect::memory(global),
            Self::Tasks(tasks) => tasks.run(global),
            Self::Daemons => daemons::list(global),
            Self::Restart => restart::run(global),
            Self::Top(top) => top.run(global),
            Self::Metrics(metrics) => metrics.run(global),
            Self::Bench(bench) => bench.run(global),
            Self::Completions(completions) => completions.run(command()),
            Self::Man(pages) => pages.run(command()),
        }
    }
}

/// The definition of all arguments, with their help.
fn command() -> clap::Command {
    examples::add_to(Cli::command())
}

/// Runs `brokerctl` and returns its exit status. `args` starts with the program's name.
///
/// Call it as the last thing that a process does: commands take over SIGINT and SIGTERM, and fork.
pub fn main(args: impl IntoIterator<Item = OsString>) -> u8 {
    reserve_closed_streams();
    match command().try_get_matches_from(args).and_then(|matches| Cli::from_arg_matches(&matches)) {
        Ok(cli) => cli.command.run(&cli.global).map_or_else(|failure| failure.report(), |()| 0),
        Err(usage) if usage.use_stderr() => {
            // The error quotes the arguments, which may hold control characters.
            usage.to_string().lines().for_each(report::to_stderr);
            ERROR
        }
        Err(help) => help.print().map_or(ERROR, |()| 0),
    }
}

#[cfg(test)]
mod tests {
    fn assert_documented(command: &clap::Command, manual: &str) {
        for flag in command.get_arguments().filter_map(clap::Arg::get_long) {
            assert!(manual.contains(&format!("--{flag}")), "docs/cli.md lacks --{flag}");
        }
        for command in command.get_subcommands() {
            assert!(manual.contains(command.get_name()), "docs/cli.md lacks {command}");
            assert_documented(command, manual);
        }
    }

    #[test]
    fn the_manual_names_every_command_and_flag() {
        super::command().debug_assert();
        assert_documented(&super::command(), include_str!("../../../docs/cli.md"));
    }
}
