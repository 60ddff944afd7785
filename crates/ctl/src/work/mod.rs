//! `work`: runs a command for each message, and claims one only when its command can start.

mod children;
mod job;
mod keeper;
mod launcher;

use std::num::NonZeroUsize;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use clap::Args;

use self::job::{DEADLINE_GRACE, Job, Runner};
use self::launcher::Launcher;
use super::consume::{self, Next};
use super::failure::{Context, Failure, Result};
use super::global::Global;
use super::interrupt::Interrupt;
use super::{report, stdio};
use brokerd_units::parse_duration;

/// How often a wait for a message pauses to look at the jobs, while any are running.
const JOB_CHECK_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Args)]
pub struct Work {
    /// The queue, which is created if need be by a worker that may wait
    queue: String,
    /// Run this many commands at the same time
    #[arg(long, short, value_name = "N", default_value = "1")]
    jobs: NonZeroUsize,
    /// Stop once nothing is queued, delayed or running here [default: at the queue's shutdown]
    #[arg(long)]
    all: bool,
    /// Give up when there has been nothing to do for this long
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
    #[command(flatten)]
    job: Job,
}

impl Work {
    pub fn run(self, global: &Global) -> Result<()> {
        let stdout = stdio::stdout()?;
        let launcher = Launcher::start(&self.job.program()).cannot("start a process")?;
        let waits = !self.all && self.timeout != Some(Duration::ZERO);
        let mut queue = consume::open(&global.connect("work")?, &self.queue, waits)?;
        if let Some(deadline) = self.job.deadline {
            queue = queue.with_claim_deadline(deadline.saturating_add(DEADLINE_GRACE));
        }
        let interrupt = Interrupt::catch()?;
        let runner =
            Runner { job: &self.job, launcher, queue, stdout, interrupt, dead_letters: 0.into() };
        let (finished, results) = mpsc::channel();
        let outcome = thread::scope(|scope| self.dispatch(scope, &runner, finished, &results))
            .and_then(|()| results.try_iter().collect::<Result<()>>())
            .and_then(|()| self.check_drained(&runner));

        let dead_letters @ 1.. = runner.dead_letters.into_inner() else { return outcome };
        let note = format!(
            "{} went to the dead letters of queue {:?}",
            report::count(dead_letters, "message"),
            self.queue
        );
        match outcome {
            Err(failure) if failure.is_error() => Err(failure.noting(note)),
            // A service that is told to stop exits with 0, even if it has made dead letters.
            Ok(()) if runner.interrupt.has_come() && !self.all => {
                report::note(note);
                Ok(())
            }
            _ => Err(Failure::dead_letters(note)),
        }
    }

    /// With `--all`, success tells a script that the work is done.
    fn check_drained(&self, runner: &Runner<'_>) -> Result<()> {
        if self.all && runner.interrupt.has_come() && !runner.queue.is_empty()? {
            let name = &self.queue;
            return Err(Failure::nothing(format!("stopped before queue {name:?} was empty")));
        }
        Ok(())
    }

    fn dispatch<'scope>(
        &self,
        scope: &'scope thread::Scope<'scope, '_>,
        runner: &'scope Runner<'_>,
        finished: mpsc::Sender<Result<()>>,
        results: &mpsc::Receiver<Result<()>>,
    ) -> Result<()> {
        let Runner { queue, interrupt, .. } = runner;
        let (mut running, mut last_busy) = (0, Instant::now());
        loop {
            let awaited = (running == self.jobs.get()).then(|| results.recv().ok()).flatten();
            for result in awaited.into_iter().chain(results.try_iter()) {
                result?;
                (running, last_busy) = (running - 1, Instant::now());
            }
            if self.all && running == 0 && queue.is_empty()? {
                return Ok(());
            }

            let idle_left = self.timeout.map(|time| time.saturating_sub(last_busy.elapsed()));
            let wait = if running > 0 || self.all { Some(JOB_CHECK_INTERVAL) } else { idle_left };
            let is_last_wait = running == 0 && idle_left <= wait && idle_left.is_some();
            match consume::next(queue, 1, wait, interrupt)? {
                Next::Claims(claims) => {
                    for claim in claims {
                        let finished = finished.clone();
                        let job = move || drop(finished.send(runner.run(claim)));
                        thread::Builder::new().spawn_scoped(scope, job).cannot("start a job")?;
                        running += 1;
                    }
                }
                Next::Unanswered(error) if is_last_wait => return Err(error.into()),
                Next::TimedOut if is_last_wait => {
                    let (name, time) = (&self.queue, self.timeout.unwrap_or_default());
                    let time = report::duration(time);
                    return Err(Failure::nothing(format!(
                        "no message came on queue {name:?} for {time}"
                    )));
                }
                Next::TimedOut | Next::Unanswered(_) | Next::EpochEnd => {}
                Next::End | Next::Interrupted => return Ok(()),
            }
        }
    }
}
