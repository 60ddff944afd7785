//! One run of the user's command, and what its end means for the message.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use brokerd_client::{Claim, ErrorKind, Outcome, Queue};
use brokerd_protocol::limits::MAX_REASON_BYTES;
use clap::{Args, value_parser};

use super::console::Console;
use super::keeper::{Ending, Environment, Invocation, Program};
use super::label::Label;
use super::launcher::Launcher;
use super::log::{Attempt, Fate, Log};
use super::output::{Output, Routes};
use super::payload::{self, PLACEHOLDER};
use crate::failure::{Context, Failure, Result};
use crate::interrupt::{CHECK_INTERVAL, Interrupt, SIGNALS};
use crate::reader::Reader;
use crate::{report, stdio, sys};
use brokerd_units::parse_duration;

/// A claim's deadline is this much later than its command's. So the daemon takes the message back
/// only if this process is stopped, and cannot kill the command itself.
pub const DEADLINE_GRACE: Duration = Duration::from_secs(1);

/// The claim's deadline while a finished command's output is written. That blocks for as long as
/// the reader likes, and the claim cannot be extended meanwhile.
const WRITING_DEADLINE: Duration = Duration::from_secs(24 * 3600);

#[derive(Args)]
pub struct Job {
    /// End standard input with a newline if the payload has none, as `read` needs
    #[arg(long)]
    lines: bool,
    /// Wait this long before a failed message is tried again
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    retry_delay: Option<Duration>,
    /// Kill a command that runs for longer than this, as a failed attempt
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub deadline: Option<Duration>,
    /// Make the message a dead letter at once on this exit status; may be repeated
    #[arg(long, value_name = "STATUS", value_parser = value_parser!(i32).range(1..=255))]
    reject_on: Vec<i32>,
    /// The command and its arguments. The payload is its standard input, and takes the place of
    /// each argument that is exactly {}
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

impl Job {
    pub fn program(&self) -> Result<Program<'_>> {
        let words = self.command.iter().map(|word| word.to_string_lossy());
        let mut with_braces = words.filter(|word| word.contains(PLACEHOLDER));
        if let Some(word) =
            with_braces.clone().next().filter(|_| with_braces.all(|it| it != PLACEHOLDER))
        {
            report::note(format_args!(
                "warning: the braces in {word:?} stay as they are; only an argument that is exactly {{}} becomes the payload"
            ));
        }
        if self.command[0] == PLACEHOLDER {
            return Err(Failure::error(
                "{} can be an argument, but not the command; to run each payload as a script, \
                 write `-- sh -c {}`",
            ));
        }
        // In our group a command can use the terminal, and gets Ctrl-C. One with a deadline is sure
        // to end, so Ctrl-C lets it finish.
        let group = if self.deadline.is_some() { 0 } else { sys::process_group() };
        Ok(Program { command: &self.command, deadline: self.deadline, group })
    }
}

/// What a worker's threads share.
pub struct Runner<'a> {
    pub job: &'a Job,
    pub launcher: Launcher,
    pub console: Console,
    pub routes: Routes,
    pub log: Option<Log>,
    pub interrupt: Interrupt,
    /// How many messages have been acknowledged here.
    pub done: AtomicU64,
    /// How many have become dead letters here.
    pub dead_letters: AtomicU64,
}

/// What a job's thread tells the main thread.
pub enum Report {
    Finished(Result<()>),
    /// The command has failed. The answer says whether a signal has come.
    AsksForSignal(mpsc::Sender<bool>),
}

/// What an attempt should do to its message.
enum Verdict {
    Done,
    Failed { cause: String, stderr_end: Vec<u8>, is_final: bool },
    Interrupted,
}

impl Verdict {
    fn rejected(cause: String) -> Self {
        Self::Failed { cause, stderr_end: Vec::new(), is_final: true }
    }
}

impl Runner<'_> {
    /// Runs the command and settles the claim. An error means that no further job could run.
    pub fn run(&self, queue: &Queue, mut claim: Claim, main: &mpsc::Sender<Report>) -> Result<()> {
        let mut attempt = Attempt {
            message: Label::of(&claim),
            number: claim.attempt(),
            started: SystemTime::now(),
            duration: Duration::ZERO,
            status: None,
        };
        let verdict = self.attempt(queue, &mut claim, &mut attempt, main);
        let reason = match &verdict {
            Ok(Verdict::Failed { cause, stderr_end, .. }) => Some(explain(cause, stderr_end)),
            Ok(Verdict::Done | Verdict::Interrupted) => None,
            Err(failure) => Some(failure.message.clone()),
        };
        let reason = reason.as_deref();
        let outcome = match verdict {
            Ok(Verdict::Done) => Outcome::Ack,
            Ok(Verdict::Failed { is_final: true, .. }) => Outcome::Reject(reason.unwrap_or("")),
            Ok(Verdict::Failed { .. }) => Outcome::Retry {
                delay: self.job.retry_delay.unwrap_or_default(),
                reason: reason.unwrap_or(""),
            },
            Ok(Verdict::Interrupted) | Err(_) => Outcome::Release,
        };
        let settled = self.settle(queue, claim, outcome);
        let fate = *settled.as_ref().unwrap_or(&Fate::Unknown);
        self.done.fetch_add((fate == Fate::Done).into(), Ordering::Relaxed);
        self.dead_letters.fetch_add((fate == Fate::DeadLettered).into(), Ordering::Relaxed);

        let Attempt { message, number, .. } = &attempt;
        if let Ok(Verdict::Failed { cause, .. }) = &verdict {
            self.console.note(format_args!("{message}: attempt {number} failed: {cause}"));
        }
        if fate == Fate::Unknown {
            self.console
                .note(format_args!("warning: {message} is not settled, and may come again"));
        }
        let logged = self.log.as_ref().map_or(Ok(()), |log| log.record(&attempt, fate, reason));
        settled?;
        verdict.map_err(|failure| failure.noting(format_args!("{message} stays queued")))?;
        logged
    }

    /// For the main thread: answers a question, or gives the result of a job that has finished.
    pub fn receive(&self, report: Report) -> Option<Result<()>> {
        match report {
            Report::Finished(result) => Some(result),
            Report::AsksForSignal(reply) => {
                let _ = reply.send(self.interrupt.has_come());
                None
            }
        }
    }

    /// An error is not the message's fault.
    fn attempt(
        &self,
        queue: &Queue,
        claim: &mut Claim,
        attempt: &mut Attempt,
        main: &mpsc::Sender<Report>,
    ) -> Result<Verdict> {
        stdio::check_stdout()?;
        let is_argument = self.job.command.iter().any(|word| word == PLACEHOLDER);
        let payload = match is_argument.then(|| payload::as_argument(claim)).transpose() {
            Ok(payload) => payload,
            Err(cause) => return Ok(Verdict::rejected(cause)),
        };
        let invocation = Invocation { environment: environment(queue, claim), payload };
        let started = Instant::now();
        let (ending, output) = self
            .launch(claim, &invocation)
            .cannot(format_args!("run {:?}", self.job.command[0]))?;
        attempt.duration = started.elapsed();
        if let Ending::Exited(status) = ending {
            attempt.status = Some(ExitStatus::from_raw(status));
        }
        if self.job.deadline.is_some() && output.has_more() {
            // If the claim has not met its deadline, settling it will say so.
            let _ = claim.extend(WRITING_DEADLINE);
        }
        let stderr_end = output.finish()?;

        let (cause, is_final) = match ending {
            Ending::Exited(0) => return self.await_reader(claim),
            Ending::Exited(status) => {
                let status = ExitStatus::from_raw(status);
                // Ctrl-C reaches the command too, which is not the message's fault.
                if self.is_interrupted(status, main) {
                    return Ok(Verdict::Interrupted);
                }
                let is_final = status.code().is_some_and(|code| self.job.reject_on.contains(&code));
                (format!("the command ended with {status}"), is_final)
            }
            Ending::Overran(deadline) => (
                format!("the command ran past its deadline of {}", report::duration(deadline)),
                false,
            ),
            Ending::ArgumentsTooLong => {
                let cause = format!("its {} bytes make the command line too long", claim.len());
                return Ok(Verdict::rejected(payload::refusal(&cause)));
            }
        };
        // Nor is it the message's fault if the command could not write.
        stdio::check_stdout().and_then(|()| stdio::check_stderr())?;
        Ok(Verdict::Failed { cause, stderr_end, is_final })
    }

    /// The command may have ended of a signal that the main thread has not yet woken up to, so
    /// only that thread can tell.
    fn is_interrupted(&self, status: ExitStatus, main: &mpsc::Sender<Report>) -> bool {
        // One who signals the processes one by one may not have got to this one.
        if is_from_signal(status) && !self.interrupt.has_come() {
            thread::sleep(CHECK_INTERVAL);
        }
        let (reply, answer) = mpsc::channel();
        self.interrupt.has_come()
            || main.send(Report::AsksForSignal(reply)).is_ok() && answer.recv() == Ok(true)
    }

    fn launch(&self, payload: &[u8], invocation: &Invocation) -> io::Result<(Ending, Output<'_>)> {
        let stdin = payload::as_file(payload, self.job.lines)?;
        let (mut output, [stdout, stderr]) = Output::new(&self.console, self.routes)?;
        let command = self.launcher.launch([stdin.into(), stdout, stderr], invocation)?;
        output.follow(&command)?;
        Ok((command.wait()?, output))
    }

    /// The output may be the job's result, which is lost if the reader goes without taking it.
    fn await_reader(&self, claim: &mut Claim) -> Result<Verdict> {
        // If the reader had gone before the command wrote, the pipe is empty though nothing was
        // read.
        stdio::check_stdout()?;
        self.follow_reader(claim).cannot("write to standard output")
    }

    fn follow_reader(&self, claim: &mut Claim) -> io::Result<Verdict> {
        let mut reader = Reader::to_the_end(&self.console.stdout)?;
        while reader.taken < reader.total {
            if self.interrupt.has_come() && !reader.is_in_grace() {
                return Ok(Verdict::Interrupted);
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
        Ok(Verdict::Done)
    }

    fn settle(&self, queue: &Queue, claim: Claim, outcome: Outcome<'_>) -> Result<Fate> {
        let attempt = claim.attempt();
        let has_expired = match claim.settle(outcome) {
            Ok(()) => false,
            // The claim is settled even if the disk could not record that, and only consuming frees
            // a full disk. So the work goes on.
            Err(error) if matches!(error.kind(), ErrorKind::ClaimExpired | ErrorKind::Storage) => {
                self.console.note(format_args!("warning: {error}"));
                error.kind() == ErrorKind::ClaimExpired
            }
            Err(error) => return Err(error.into()),
        };
        // To the daemon, a claim that expires is a failed attempt.
        if has_expired || matches!(outcome, Outcome::Retry { .. }) {
            let is_last = queue.info()?.max_attempts.is_some_and(|most| attempt >= most);
            return Ok(if is_last { Fate::DeadLettered } else { Fate::Retried });
        }
        Ok(match outcome {
            Outcome::Ack => Fate::Done,
            Outcome::Reject(_) => Fate::DeadLettered,
            _ => Fate::Released,
        })
    }
}

fn environment(queue: &Queue, claim: &Claim) -> Environment {
    let client = queue.client();
    let headers: BTreeMap<_, _> = claim.message().headers().collect();
    vec![
        ("BROKERD_SOCKET".into(), client.socket().into()),
        ("BROKERD_NAMESPACE".into(), client.namespace().into()),
        ("BROKERD_QUEUE".into(), queue.name().unwrap_or_default().into()),
        ("BROKERD_ID".into(), claim.id().to_string().into()),
        ("BROKERD_PUT_AT".into(), report::timestamp(claim.put_at()).into()),
        ("BROKERD_ATTEMPT".into(), claim.attempt().to_string().into()),
        ("BROKERD_HEADERS".into(), report::json(&headers).into()),
    ]
}

/// A dead letter's reason. The daemon would cut a long one at its end, where the error is.
fn explain(cause: &str, stderr_end: &[u8]) -> String {
    let stderr = String::from_utf8_lossy(stderr_end);
    let stderr = stderr.trim();
    if stderr.is_empty() {
        return cause.into();
    }
    let start = format!("{cause}; its standard error ended with: ");
    let excess = (start.len() + stderr.len()).saturating_sub(MAX_REASON_BYTES);
    start + (excess..stderr.len()).find_map(|at| stderr.get(at..)).unwrap_or_default()
}

/// Shells report a signal as 128 plus its number.
fn is_from_signal(status: ExitStatus) -> bool {
    let signal = status.signal().or(status.code().map(|code| code - 128));
    signal.is_some_and(|signal| SIGNALS.contains(&signal))
}
