//! Why a command did not finish, and the exit status that says so.

use std::fmt::Display;

use brokerd_client::{Error, ErrorKind};

use super::report;

/// The exit status for "nothing there" and "timed out".
const NOTHING: u8 = 1;
pub const ERROR: u8 = 2;
const DEAD_LETTERS: u8 = 3;

pub type Result<T> = std::result::Result<T, Failure>;

#[derive(Debug)]
pub struct Failure {
    status: u8,
    pub message: String,
}

impl Failure {
    pub fn nothing(message: impl Display) -> Self {
        Self { status: NOTHING, message: message.to_string() }
    }

    pub fn error(message: impl Display) -> Self {
        Self { status: ERROR, message: message.to_string() }
    }

    pub fn dead_letters(message: impl Display) -> Self {
        Self { status: DEAD_LETTERS, message: message.to_string() }
    }

    pub fn is_error(&self) -> bool {
        self.status == ERROR
    }

    /// Adds what had been done by then.
    pub fn noting(self, note: impl Display) -> Self {
        Self { message: format!("{} ({note})", self.message), ..self }
    }

    /// Tells the user, and returns the exit status.
    pub fn report(&self) -> u8 {
        report::note(&self.message);
        self.status
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        use ErrorKind::{Empty, Full, NoHandler, NotFound, TimedOut};
        match error.kind() {
            Empty | Full | NoHandler | NotFound | TimedOut => Self::nothing(error),
            _ => Self::error(error),
        }
    }
}

/// Says what could not be done, in front of the cause.
pub trait Context<T> {
    fn cannot(self, action: impl Display) -> Result<T>;
}

impl<T> Context<T> for std::io::Result<T> {
    fn cannot(self, action: impl Display) -> Result<T> {
        self.map_err(|cause| Failure::error(format!("cannot {action}: {cause}")))
    }
}
