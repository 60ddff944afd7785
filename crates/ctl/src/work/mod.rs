//! `work`: runs a command for each message, and claims one only when its command can start.

mod bar;
mod children;
mod console;
mod job;
mod keeper;
mod label;
mod launcher;
mod log;
mod output;
mod payload;

use std::io::{self, IsTerminal};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use brokerd_client::Queue;
use clap::Args;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use self::bar::{Bar, Counts, DRAW_INTERVAL};
use self::console::Console;
use self::job::{DEADLINE_GRACE, Job, Report, Runner};
use self::launcher::Launcher;
use self::log::Log;
use self::output::{Route, Routes};
use super::consume::{self, Next};
use super::failure::{Context, Failure, Result};
use super::global::Global;
use super::interrupt::Interrupt;
use super::reconnect::{Consumer, WhenGone};
use super::report;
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
    /// Append a line of JSON to this file for each attempt
    #[arg(long, value_name = "FILE", alias = "joblog")]
    job_log: Option<PathBuf>,
    /// Show the progress bar even where a single job would have the terminal to itself
    #[arg(long, conflicts_with = "ungroup")]
    progress: bool,
    /// Let commands write straight to standard output and error. Their output may mix, and dead
    /// letters keep none of it
    #[arg(long, short)]
    ungroup: bool,
    /// Fail when the daemon goes [default: wait for the next]
    #[arg(long)]
    no_reconnect: bool,
    #[command(flatten)]
    job: Job,
}

impl Work {
    pub fn run(self, global: &Global) -> Result<()> {
        let (routes, has_bar) = self.routes();
        let console = Console::new(has_bar.then(|| Bar::new(self.all)))?;
        let launcher = Launcher::start(&self.job.program()?).cannot("start a process")?;
        // Each job takes a few descriptors here. Commands keep the launcher's limit.
        let files = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
        let log = self.job_log.as_deref().map(Log::open).transpose()?;
        let waits = !self.all && self.timeout != Some(Duration::ZERO);
        let mut consumer = Consumer::of_queue(global, "work", &self.queue, waits)?;
        // A backlog that went with its daemon must not pass for one that is done.
        let fails = self.no_reconnect || self.all && !consumer.queue()?.info()?.durable;
        let when_gone = if fails { WhenGone::Fail } else { WhenGone::Wait(self.timeout) };

        let (job, interrupt) = (&self.job, Interrupt::catch()?);
        let (done, dead_letters) = Default::default();
        let runner = Runner { job, launcher, console, routes, log, interrupt, done, dead_letters };
        let outcome = consumer
            .run(when_gone, &runner.interrupt, |queue| self.serve(&runner, queue))
            .and_then(
                |has_ended| if self.all && !has_ended { Err(self.undrained()) } else { Ok(()) },
            );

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

    /// How the commands' output travels, and whether there is a progress bar beside it.
    fn routes(&self) -> (Routes, bool) {
        let has_terminal = io::stderr().is_terminal();
        let (stdout, stderr, has_bar) = if self.ungroup {
            (Route::Direct, Route::Direct, false)
        } else if self.jobs.get() > 1 {
            (Route::Held, Route::Held, has_terminal)
        } else if !io::stdout().is_terminal() {
            (Route::Direct, Route::Relayed, has_terminal)
        } else if self.progress && has_terminal {
            // The bar must make way for the output, so it has to see it coming.
            (Route::Relayed, Route::Relayed, true)
        } else {
            (Route::Direct, Route::Relayed, false)
        };
        (Routes { stdout, stderr }, has_bar)
    }

    /// Runs the jobs of one daemon. It returns only once every command has ended.
    fn serve(&self, runner: &Runner<'_>, queue: &Queue) -> Result<()> {
        let queue = &match self.job.deadline {
            Some(deadline) => queue.with_claim_deadline(deadline.saturating_add(DEADLINE_GRACE)),
            None => queue.clone(),
        };
        let (main, reports) = mpsc::channel();
        let (dispatched, last_results) = thread::scope(|scope| {
            let dispatched = self.dispatch(scope, runner, queue, main, &reports);
            (dispatched, Vec::from_iter(reports.iter().filter_map(|it| runner.receive(it))))
        });
        runner.console.turn().clear_bar();
        dispatched?;
        last_results.into_iter().collect::<Result<()>>()?;
        if self.all && runner.interrupt.has_come() && !queue.is_empty()? {
            return Err(self.undrained());
        }
        Ok(())
    }

    /// With `--all`, success tells a script that the work is done.
    fn undrained(&self) -> Failure {
        Failure::nothing(format!("stopped before queue {:?} was empty", self.queue))
    }

    fn dispatch<'scope>(
        &self,
        scope: &'scope thread::Scope<'scope, '_>,
        runner: &'scope Runner<'_>,
        queue: &'scope Queue,
        main: mpsc::Sender<Report>,
        reports: &mpsc::Receiver<Report>,
    ) -> Result<()> {
        let Runner { console, interrupt, .. } = runner;
        let next_draw = if console.has_bar { DRAW_INTERVAL } else { Duration::MAX };
        let (mut running, mut last_busy) = (0, Instant::now());
        loop {
            let is_full = running == self.jobs.get();
            let awaited = is_full.then(|| reports.recv_timeout(next_draw).ok()).flatten();
            let arrived = awaited.into_iter().chain(reports.try_iter());
            for result in arrived.filter_map(|report| runner.receive(report)) {
                result?;
                (running, last_busy) = (running - 1, Instant::now());
            }
            console.draw_bar(|| {
                Ok(Counts {
                    done: runner.done.load(Ordering::Relaxed),
                    dead_letters: runner.dead_letters.load(Ordering::Relaxed),
                    running: running as u64,
                    queued: queue.len()?,
                })
            })?;
            if running == self.jobs.get() {
                continue;
            }
            if self.all && running == 0 && queue.is_empty()? {
                return Ok(());
            }

            let idle_left = self.timeout.map(|time| time.saturating_sub(last_busy.elapsed()));
            let wait = match running > 0 || self.all {
                true => Some(JOB_CHECK_INTERVAL),
                false => idle_left.into_iter().chain(console.has_bar.then_some(next_draw)).min(),
            };
            let is_last_wait = running == 0 && idle_left <= wait && idle_left.is_some();
            match consume::next(queue, 1, wait, interrupt)? {
                Next::Claims(claims) => {
                    for claim in claims {
                        let main = main.clone();
                        let job = move || {
                            let result = runner.run(queue, claim, &main);
                            let _ = main.send(Report::Finished(result));
                        };
                        Interrupt::spawn_deaf(scope, job).cannot("start a job")?;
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
