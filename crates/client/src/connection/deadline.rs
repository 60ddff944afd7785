//! Timeouts, and how long past them the daemon has to answer.

use std::time::{Duration, Instant};

use brokerd_protocol::{Error, ErrorKind};

/// How long past its timeout a call waits for a daemon that does not answer.
pub const GRACE: Duration = Duration::from_millis(1500);

/// When to stop waiting for the daemon's answer to a request with this timeout.
#[inline]
pub(crate) fn due_after(timeout: Option<Duration>) -> Option<Instant> {
    timeout?.checked_add(GRACE).and_then(|limit| Instant::now().checked_add(limit))
}

/// The error of an operation that the daemon has left unanswered.
#[cold]
pub(crate) fn unanswered(kind: ErrorKind) -> Error {
    let outcome = match kind {
        ErrorKind::OutcomeUnknown => ", and may or may not carry out the request",
        _ => "",
    };
    let message = format!(
        "the daemon has not answered within {GRACE:?} of the timeout{outcome}; see whether it is \
         stopped or overloaded"
    );
    Error::new(kind, message).unanswered()
}

/// One timeout, shared by the steps of an operation.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Deadline(Option<Instant>);

impl Deadline {
    #[inline]
    pub fn after(timeout: Option<Duration>) -> Self {
        Self(timeout.and_then(|timeout| Instant::now().checked_add(timeout)))
    }

    pub fn has_passed(self) -> bool {
        self.remaining() == Some(Duration::ZERO)
    }

    #[inline]
    pub fn remaining(self) -> Option<Duration> {
        self.0.map(|end| end.saturating_duration_since(Instant::now()))
    }
}
