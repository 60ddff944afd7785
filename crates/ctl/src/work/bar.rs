//! The progress bar. It is drawn only when asked, so that output can pass it.

use std::time::{Duration, Instant};

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

use crate::progress::QUIET_TIME;

pub const DRAW_INTERVAL: Duration = Duration::from_millis(100);

pub struct Counts {
    pub done: u64,
    pub dead_letters: u64,
    pub running: u64,
    pub queued: u64,
}

pub struct Bar {
    /// Unlike a bar alone, this can be cleared without being drawn again at once.
    screen: MultiProgress,
    bar: ProgressBar,
    due: Instant,
}

impl Bar {
    /// A worker that outlasts its backlog has no time left to show.
    pub fn new(has_end: bool) -> Self {
        let template = if has_end { "{wide_bar} {msg}, {eta} left" } else { "{spinner} {msg}" };
        let style = ProgressStyle::with_template(template).expect("a valid template");
        let screen = MultiProgress::new();
        let bar = screen.add(ProgressBar::no_length().with_style(style));
        Self { screen, bar, due: Instant::now() + QUIET_TIME }
    }

    pub fn is_due(&self) -> bool {
        Instant::now() >= self.due
    }

    pub fn draw(&mut self, Counts { done, dead_letters, running, queued }: Counts) {
        self.due = Instant::now() + DRAW_INTERVAL;
        self.bar.update(|state| {
            state.set_len(done + dead_letters + running + queued);
            state.set_pos(done + dead_letters);
        });
        self.bar.set_message(format!(
            "{done} done, {dead_letters} dead, {running} running, {queued} queued"
        ));
    }

    pub fn clear(&self) {
        let _ = self.screen.clear();
    }
}
