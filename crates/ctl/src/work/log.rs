//! The job log: a line of JSON for each attempt.

use std::fs::File;
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::time::{Duration, SystemTime};

use brokerd_protocol::wire::micros;
use serde::Serialize;

use super::label::Label;
use crate::failure::{Context, Result};
use crate::report;

/// What an attempt has made of its message.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Fate {
    Done,
    Retried,
    DeadLettered,
    /// It is back in its place, and this was no attempt.
    Released,
    /// The daemon went before it had heard.
    Unknown,
}

pub struct Attempt {
    pub message: Label,
    pub number: u32,
    pub started: SystemTime,
    /// How long the command ran.
    pub duration: Duration,
    /// Unless the command never started, or was killed at its deadline.
    pub status: Option<ExitStatus>,
}

#[derive(Serialize)]
struct Line<'a> {
    #[serde(flatten)]
    message: &'a Label,
    attempt: u32,
    started: String,
    duration_us: u64,
    exit_status: Option<i32>,
    signal: Option<i32>,
    outcome: Fate,
    reason: Option<&'a str>,
}

pub struct Log {
    path: PathBuf,
    file: File,
}

impl Log {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::options().append(true).create(true).open(path);
        Ok(Self {
            file: file.cannot(format_args!("open the job log {path:?}"))?,
            path: path.into(),
        })
    }

    pub fn record(&self, attempt: &Attempt, outcome: Fate, reason: Option<&str>) -> Result<()> {
        let line = report::json_line(&Line {
            message: &attempt.message,
            attempt: attempt.number,
            started: humantime::format_rfc3339_micros(attempt.started).to_string(),
            duration_us: micros(attempt.duration),
            exit_status: attempt.status.and_then(|status| status.code()),
            signal: attempt.status.and_then(|status| status.signal()),
            outcome,
            reason,
        });
        // One write to the end keeps the line whole beside those of other jobs and workers.
        (&self.file)
            .write_all(line.as_bytes())
            .cannot(format_args!("write to the job log {:?}", self.path))
    }
}
