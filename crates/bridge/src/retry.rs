//! Trying again, and stopping.

use std::cell::{Cell, RefCell};
use std::fmt::Display;
use std::time::{Duration, Instant};

use tokio::sync::watch;
use tokio::time::sleep;

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);

/// How long the same complaint stays out of the log.
const QUIET: Duration = Duration::from_secs(60);

/// The pause after a failure that follows this many others. It is partly random, so that machines
/// do not all try again at once.
pub fn backoff(failures: usize) -> Duration {
    let pause = (FIRST_PAUSE * (1 << failures.min(16))).min(LONGEST_PAUSE);
    pause.mul_f64(1.0 - fastrand::f64() / 2.0)
}

#[derive(Default)]
pub struct Retry {
    failures: Cell<usize>,
    last_complaint: RefCell<Option<(String, Instant)>>,
    is_quiet: Cell<bool>,
}

impl Retry {
    /// Logs a failure, and waits longer than after the one before.
    pub async fn after(&self, error: &anyhow::Error) {
        self.complain(format!("{error:#}"));
        sleep(backoff(self.failures.replace(self.failures.get() + 1))).await;
    }

    /// Logs that an attempt has begun well, unless the failure before it was not logged either.
    pub fn announce(&self, news: impl Display) {
        if !self.is_quiet.get() {
            tracing::info!("{news}");
        }
    }

    /// Makes the next pause a short one.
    pub fn note_progress(&self) {
        self.failures.set(0);
    }

    fn complain(&self, text: String) {
        let mut last = self.last_complaint.borrow_mut();
        let is_old = last.as_ref().is_some_and(|(said, at)| *said == text && at.elapsed() < QUIET);
        self.is_quiet.set(is_old);
        if !is_old {
            tracing::warn!("{}; will try again", printable(&text));
            *last = Some((text, Instant::now()));
        }
    }
}

/// Keeps what a server or a publisher wrote from forging lines of the log.
pub fn printable(text: impl ToString) -> String {
    text.to_string().replace(char::is_control, " ")
}

/// The request to stop.
pub struct Stop(pub watch::Receiver<bool>);

impl Stop {
    pub fn is_requested(&self) -> bool {
        *self.0.borrow()
    }

    pub async fn requested(&self) {
        let _ = self.0.clone().wait_for(|&stop| stop).await;
    }

    /// The result of `work`, unless the request comes first.
    pub async fn unless<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.requested() => None,
            result = work => Some(result),
        }
    }
}
