//! An error as snapshots and the journal keep it.

use brokerd_protocol::{Error, ErrorKind};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Failure {
    code: String,
    message: String,
    #[serde(default)]
    count: usize,
}

impl From<&Error> for Failure {
    fn from(error: &Error) -> Self {
        Self {
            code: error.kind().code().into(),
            message: error.message().into(),
            count: error.count(),
        }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        Self::new(ErrorKind::from_code(&failure.code), failure.message).with_count(failure.count)
    }
}
