//! Counts what a transfer has moved, and shows it on a terminal once the transfer proves long.

use std::io::{self, IsTerminal};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use serde::Serialize;

use super::report;
use brokerd_units::format_size;

/// A transfer that is over sooner never shows a bar.
pub const QUIET_TIME: Duration = Duration::from_millis(300);

/// The most that one read or write moves, so that the bar moves within a large payload.
pub const STEP_BYTES: usize = 8 << 20;

/// Where a transfer will end.
#[derive(Clone, Copy)]
pub enum Goal {
    Bytes(u64),
    Messages(u64),
    Unknown,
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct Tally {
    pub messages: u64,
    pub bytes: u64,
}

pub struct Progress {
    pub tally: Tally,
    goal: Goal,
    bar: Option<ProgressBar>,
}

impl Progress {
    /// `data_on_terminal` says that a bar would be mixed up with what is typed or shown.
    pub fn new(goal: Goal, data_on_terminal: bool) -> Self {
        let bar = (!data_on_terminal && io::stderr().is_terminal()).then(|| {
            let (len, template) = match goal {
                Goal::Bytes(len) => {
                    (Some(len), "{wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left")
                }
                Goal::Messages(len) => (Some(len), "{wide_bar} {msg}, {eta} left"),
                Goal::Unknown => (None, "{spinner} {msg} in {elapsed}"),
            };
            ProgressBar::with_draw_target(len, ProgressDrawTarget::hidden())
                .with_style(ProgressStyle::with_template(template).expect("a valid template"))
        });
        Self { tally: Tally::default(), goal, bar }
    }

    pub fn advance(&mut self, messages: usize, bytes: usize) {
        self.tally.messages += messages as u64;
        self.tally.bytes += bytes as u64;
        let Some(bar) = &self.bar else { return };
        let Tally { messages, bytes } = self.tally;
        bar.set_position(if let Goal::Messages(_) = self.goal { messages } else { bytes });
        bar.set_message(format!("{}, {}", report::count(messages, "message"), format_size(bytes)));
        if bar.is_hidden() && bar.elapsed() > QUIET_TIME {
            bar.set_draw_target(ProgressDrawTarget::stderr());
            bar.tick();
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if let Some(bar) = &self.bar {
            bar.finish_and_clear();
        }
    }
}
