//! The keeper: a process that is the parent of one command at a time, and ends it if `work` dies.
//!
//! A killed process cannot clean up, and the kernel's parent-death signal reaches only a direct
//! child. The keeper adopts whatever the command orphans, so it can find all that was started.

use std::ffi::OsString;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::process::{
    Pid, Signal, WaitOptions, getpid, kill_process, set_child_subreaper, waitpid,
};
use serde::{Deserialize, Serialize};
use signal_hook::consts::SIGKILL;

use super::children::{Children, Event};
use super::payload::PLACEHOLDER;
use brokerd_daemon::for_ctl as sys;

/// What is the same for all of a worker's commands.
pub struct Program<'a> {
    pub command: &'a [OsString],
    pub deadline: Option<Duration>,
    /// The process group to join, or 0 for a new one.
    pub group: i32,
}

pub type Environment = Vec<(String, OsString)>;

/// What differs from one command to the next.
#[derive(Serialize, Deserialize)]
pub struct Invocation {
    pub environment: Environment,
    /// If an argument stands for it.
    pub payload: Option<OsString>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Ending {
    /// The status is as `wait` gives it.
    Exited(i32),
    Overran(Duration),
    /// With the payload among them, so that the command could not start.
    ArgumentsTooLong,
}

pub struct Keeper<'a> {
    program: &'a Program<'a>,
    children: Children,
}

impl<'a> Keeper<'a> {
    /// Makes this process a keeper.
    pub fn new(program: &'a Program<'a>) -> io::Result<Self> {
        set_child_subreaper(Some(getpid()))?;
        prefer_for_oom_kill();
        Ok(Self { program, children: Children::watch()? })
    }

    /// What one command has left running must not be killed with the next, so a keeper that has
    /// adopted any must end.
    pub fn can_go_on(&self) -> bool {
        !self.children.any_left()
    }

    /// Runs the command to its end, or until the other end of `worker` is closed.
    pub fn keep(
        &self,
        streams: [OwnedFd; 3],
        invocation: Invocation,
        worker: &UnixStream,
    ) -> io::Result<Ending> {
        let Self { program, children } = self;
        let has_payload = invocation.payload.is_some();
        let child = match spawn(program, streams, invocation) {
            Err(cause) if cause.kind() == ErrorKind::ArgumentListTooLong && has_payload => {
                return Ok(Ending::ArgumentsTooLong);
            }
            child => child?,
        };

        let until = program.deadline.and_then(|deadline| Instant::now().checked_add(deadline));
        let ending = loop {
            match children.next_event(worker, until) {
                Ok(Event::Exited(pid, status)) if pid == child => break Ok(Ending::Exited(status)),
                Ok(Event::Exited(..)) => {}
                Ok(Event::TimedOut) => {
                    break Ok(Ending::Overran(program.deadline.unwrap_or_default()));
                }
                Ok(Event::Readable) => break Err(io::Error::other("the worker has gone")),
                Err(cause) => break Err(cause),
            }
        };
        // A command that ends by itself may mean to leave something running.
        if !matches!(ending, Ok(Ending::Exited(status)) if status != SIGKILL) {
            kill_descendants();
        }
        ending
    }
}

fn spawn(
    program: &Program<'_>,
    [stdin, stdout, stderr]: [OwnedFd; 3],
    Invocation { environment, payload }: Invocation,
) -> io::Result<Pid> {
    let arguments = (program.command[1..].iter())
        .map(|word| payload.as_ref().filter(|_| word == PLACEHOLDER).unwrap_or(word));
    let mut command = Command::new(&program.command[0]);
    command.args(arguments).envs(environment).stdin(stdin).stdout(stdout).stderr(stderr);
    sys::tie_to_thread(command.process_group(program.group));
    Ok(Pid::from_child(&command.spawn()?))
}

/// The command inherits this, and so is killed before the daemon when memory runs out.
fn prefer_for_oom_kill() {
    const SETTING: &str = "/proc/self/oom_score_adj";
    let inherited = fs::read_to_string(SETTING).ok().and_then(|it| it.trim().parse::<i32>().ok());
    // Some sandboxes do not let it be written.
    let _ = fs::write(SETTING, (inherited.unwrap_or(0).max(0) + 500).min(1000).to_string());
}

/// Goes a generation at a time, since the children of each one that dies become ours. A child's id
/// cannot be reused before we have waited for it, so no other process is killed.
fn kill_descendants() {
    loop {
        let killed: Vec<_> =
            list_children().filter(|&child| kill_process(child, Signal::KILL).is_ok()).collect();
        if killed.is_empty() {
            return;
        }
        for child in killed {
            let _ = waitpid(Some(child), WaitOptions::empty());
        }
    }
}

fn list_children() -> impl Iterator<Item = Pid> {
    let parent = std::process::id().to_string();
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(move |entry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        // The program's name may hold any bytes. After it come the state and the parent.
        let stat = fs::read(entry.path().join("stat")).ok()?;
        let mut fields = stat.rsplit(|&byte| byte == b')').next()?.split(|&byte| byte == b' ');
        (fields.nth(2)? == parent.as_bytes()).then_some(pid)
    })
}
