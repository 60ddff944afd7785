//! Why a daemon could not start or go on.

use std::io;

/// Why a daemon could not start or go on, with the next step where there is one.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

impl Error {
    pub(super) fn new(message: impl ToString) -> Self {
        Self(message.to_string())
    }
}

pub(super) trait Context<T> {
    /// Says what could not be done.
    fn cannot(self, action: impl AsRef<str>) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn cannot(self, action: impl AsRef<str>) -> Result<T, Error> {
        self.map_err(|cause| Error(format!("cannot {}: {}", action.as_ref(), cause.into())))
    }
}
