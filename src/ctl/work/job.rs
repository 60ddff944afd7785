//! One run of the user's command, and what its end means for the message.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use brokerd_client::{Claim, ErrorKind, Outcome, Queue};
use clap::{Args, value_parser};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, Signal, kill_process_group};

use crate::ctl::failure::{Context, Result};
use crate::ctl::interrupt::{Interrupt, SIGNALS};
use crate::ctl::report;
use crate::units::parse_duration;

#[derive(Args)]
pub struct Job {
    /// Wait this long before a failed message is tried again
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    retry_delay: Option<Duration>,
    /// Kill a command that runs for longer than this, as a failed attempt
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub deadline: Option<Duration>,
    /// Make the message a dead letter at once on this exit status; may be repeated
    #[arg(long, value_name = "STATUS", value_parser = value_parser!(i32).range(1..=255))]
    reject_on: Vec<i32>,
    /// The command and its arguments. It reads the payload from standard input
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

enum Ending {
    Exited(ExitStatus),
    Overran(Duration),
}

impl Job {
    /// Runs the command and settles the claim. An error means that no further job could run.
    pub fn run(&self, queue: &Queue, claim: Claim, interrupt: &Interrupt) -> Result<()> {
        let ending = self.spawn(queue, &claim).and_then(|child| self.wait(child));
        let (reason, is_final) = match ending.cannot(format_args!("run {:?}", self.command[0])) {
            Err(failure) => {
                claim.release()?;
                return Err(failure.noting("the message stays queued"));
            }
            Ok(Ending::Exited(status)) if status.success() => return settle(claim, Outcome::Ack),
            // Ctrl-C reaches the command too, which is not the message's fault.
            Ok(Ending::Exited(status)) if was_interrupted(status) && interrupt.comes_soon() => {
                return settle(claim, Outcome::Release);
            }
            Ok(Ending::Exited(status)) => (
                format!("the command ended with {status}"),
                status.code().is_some_and(|code| self.reject_on.contains(&code)),
            ),
            Ok(Ending::Overran(deadline)) => (
                format!("the command ran past its deadline of {}", report::duration(deadline)),
                false,
            ),
        };
        report::note(format_args!("attempt {} failed: {reason}", claim.attempt()));
        let (delay, reason) = (self.retry_delay.unwrap_or_default(), reason.as_str());
        settle(
            claim,
            if is_final { Outcome::Reject(reason) } else { Outcome::Retry { delay, reason } },
        )
    }

    fn spawn(&self, queue: &Queue, claim: &Claim) -> io::Result<Child> {
        let client = queue.client();
        let headers: BTreeMap<_, _> = claim.message().headers().collect();
        let mut command = Command::new(&self.command[0]);
        command
            .args(&self.command[1..])
            .stdin(as_file(claim)?)
            .env("BROKERD_SOCKET", client.socket())
            .env("BROKERD_NAMESPACE", client.namespace())
            .env("BROKERD_QUEUE", queue.name().unwrap_or_default())
            .env("BROKERD_ATTEMPT", claim.attempt().to_string())
            .env("BROKERD_HEADERS", report::json(&headers));
        if self.deadline.is_some() {
            // So that whatever it has started can be killed with it.
            command.process_group(0);
        }
        command.spawn()
    }

    fn wait(&self, mut child: Child) -> io::Result<Ending> {
        let Some(deadline) = self.deadline else { return child.wait().map(Ending::Exited) };
        let group = Pid::from_child(&child);
        let (exited, exit) = mpsc::channel();
        thread::Builder::new().spawn(move || exited.send(child.wait()))?;
        match exit.recv_timeout(deadline) {
            Ok(status) => status.map(Ending::Exited),
            Err(_) => {
                let _ = kill_process_group(group, Signal::KILL);
                let _ = exit.recv();
                Ok(Ending::Overran(deadline))
            }
        }
    }
}

/// Unlike a pipe, a file lets the command seek, and stays whole if this process is killed.
fn as_file(payload: &[u8]) -> io::Result<File> {
    let mut file = File::from(memfd_create("brokerd-payload", MemfdFlags::CLOEXEC)?);
    file.write_all(payload)?;
    file.rewind()?;
    Ok(file)
}

/// Shells report a signal as 128 plus its number.
fn was_interrupted(status: ExitStatus) -> bool {
    let signal = status.signal().or(status.code().map(|code| code - 128));
    signal.is_some_and(|signal| SIGNALS.contains(&signal))
}

fn settle(claim: Claim, outcome: Outcome<'_>) -> Result<()> {
    match claim.settle(outcome) {
        Err(error) if error.kind() == ErrorKind::ClaimExpired => {
            report::note(format_args!("warning: {error}"));
            Ok(())
        }
        settled => Ok(settled?),
    }
}
