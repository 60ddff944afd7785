//! An error as snapshots and the journal keep it.

use brokerd_protocol::{Error, ErrorKind};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Failure {
    code: String,
    message: String,
}

impl From<&Error> for Failure {
    fn from(error: &Error) -> Self {
        Self { code: error.kind().code().into(), message: error.message().into() }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        Self::new(ErrorKind::from_code(&failure.code), failure.message)
    }
}
