//! One run of the user's command, and what its end means for the message.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use brokerd_client::{Claim, ErrorKind, Outcome, Queue};
use clap::{Args, value_parser};
use rustix::fs::{MemfdFlags, memfd_create};

use super::keeper::{Ending, Environment, Program};
use super::launcher::Launcher;
use crate::failure::{Context, Failure, Result};
use crate::interrupt::{Interrupt, SIGNALS};
use crate::reader::Reader;
use crate::{report, stdio, sys};
use brokerd_units::parse_duration;

/// A claim's deadline is this much later than its command's. So the daemon takes the message back
/// only if this process is stopped, and cannot kill the command itself.
pub const DEADLINE_GRACE: Duration = Duration::from_secs(1);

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

impl Job {
    pub fn program(&self) -> Program<'_> {
        // In our group a command can use the terminal, and gets Ctrl-C. One with a deadline is sure
        // to end, so Ctrl-C lets it finish.
        let group = if self.deadline.is_some() { 0 } else { sys::process_group() };
        Program { command: &self.command, deadline: self.deadline, group }
    }
}

/// What a worker's threads share.
pub struct Runner<'a> {
    pub job: &'a Job,
    pub launcher: Launcher,
    pub queue: Queue,
    pub stdout: File,
    pub interrupt: Interrupt,
    /// How many messages have become dead letters here.
    pub dead_letters: AtomicU64,
}

impl Runner<'_> {
    /// Runs the command and settles the claim. An error means that no further job could run.
    pub fn run(&self, claim: Claim) -> Result<()> {
        let ending = match stdio::check_stdout().and_then(|()| self.launch(&claim)) {
            Ok(ending) => ending,
            Err(failure) => return self.give_back(claim, failure),
        };
        let (reason, is_final) = match ending {
            Ending::Exited(0) => return self.ack_once_read(claim),
            Ending::Exited(status) => {
                let status = ExitStatus::from_raw(status);
                // Ctrl-C reaches the command too, which is not the message's fault.
                if self.interrupt.has_come()
                    || was_interrupted(status) && self.interrupt.comes_soon()
                {
                    return self.settle(claim, Outcome::Release);
                }
                let is_final = status.code().is_some_and(|code| self.job.reject_on.contains(&code));
                (format!("the command ended with {status}"), is_final)
            }
            Ending::Overran(deadline) => (
                format!("the command ran past its deadline of {}", report::duration(deadline)),
                false,
            ),
        };
        // Nor is it the message's fault if the command could not write.
        if let Err(failure) = stdio::check_stdout().and_then(|()| stdio::check_stderr()) {
            return self.give_back(claim, failure);
        }
        report::note(format_args!("attempt {} failed: {reason}", claim.attempt()));
        let (delay, reason) = (self.job.retry_delay.unwrap_or_default(), reason.as_str());
        self.settle(
            claim,
            if is_final { Outcome::Reject(reason) } else { Outcome::Retry { delay, reason } },
        )
    }

    /// The output may be the job's result, which is lost if the reader goes without taking it.
    fn ack_once_read(&self, mut claim: Claim) -> Result<()> {
        // If the reader had gone before the command wrote, the pipe is empty though nothing was
        // read.
        if let Err(failure) = stdio::check_stdout() {
            return self.give_back(claim, failure);
        }
        match self.await_reader(&mut claim).cannot("write to standard output") {
            Ok(true) => self.settle(claim, Outcome::Ack),
            Ok(false) => self.settle(claim, Outcome::Release),
            Err(failure) => self.give_back(claim, failure),
        }
    }

    /// False if a signal has ended the wait.
    fn await_reader(&self, claim: &mut Claim) -> io::Result<bool> {
        let mut reader = Reader::to_the_end(&self.stdout)?;
        while reader.taken < reader.total {
            if self.interrupt.has_come() && !reader.is_in_grace() {
                return Ok(false);
            }
            if let Some(deadline) = self.job.deadline {
                // The command has met its deadline. If the claim has not, settling it will say so.
                let _ = claim.extend(deadline.saturating_add(DEADLINE_GRACE));
            }
            let paused = reader.pause();
            reader.update(0)?;
            if reader.taken < reader.total {
                paused?;
            }
        }
        Ok(true)
    }

    fn launch(&self, claim: &Claim) -> Result<Ending> {
        as_file(claim)
            .and_then(|input| self.launcher.run(input, &self.environment(claim)))
            .cannot(format_args!("run {:?}", self.job.command[0]))
    }

    fn environment(&self, claim: &Claim) -> Environment {
        let client = self.queue.client();
        let headers: BTreeMap<_, _> = claim.message().headers().collect();
        vec![
            ("BROKERD_SOCKET".into(), client.socket().into()),
            ("BROKERD_NAMESPACE".into(), client.namespace().into()),
            ("BROKERD_QUEUE".into(), self.queue.name().unwrap_or_default().into()),
            ("BROKERD_ATTEMPT".into(), claim.attempt().to_string().into()),
            ("BROKERD_HEADERS".into(), report::json(&headers).into()),
        ]
    }

    fn give_back(&self, claim: Claim, failure: Failure) -> Result<()> {
        self.settle(claim, Outcome::Release)?;
        Err(failure.noting("the message stays queued"))
    }

    fn settle(&self, claim: Claim, outcome: Outcome<'_>) -> Result<()> {
        let attempt = claim.attempt();
        let has_expired = match claim.settle(outcome) {
            Ok(()) => false,
            // The claim is settled even if the disk could not record that, and only consuming frees
            // a full disk. So the work goes on.
            Err(error) if matches!(error.kind(), ErrorKind::ClaimExpired | ErrorKind::Storage) => {
                report::note(format_args!("warning: {error}"));
                error.kind() == ErrorKind::ClaimExpired
            }
            Err(error) => return Err(error.into()),
        };
        // To the daemon, a claim that expires is a failed attempt.
        let is_dead = if has_expired || matches!(outcome, Outcome::Retry { .. }) {
            self.queue.info()?.max_attempts.is_some_and(|most| attempt >= most)
        } else {
            matches!(outcome, Outcome::Reject(_))
        };
        self.dead_letters.fetch_add(is_dead.into(), Ordering::Relaxed);
        Ok(())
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
