//! Handles as the user writes them.

use brokerd_client::{Error, ErrorKind, Handle};

use crate::failure::{Failure, Result};

pub fn parse_handle(text: &str) -> Result<Handle> {
    text.parse().map(Handle).map_err(|_| {
        Failure::error(format!("{text:?} is no handle; `brokerctl object list --all` shows them"))
    })
}

/// To a user, a stale handle is like an unknown name.
pub fn lookup_failure(handle: Handle, error: Error) -> Failure {
    match error.kind() {
        ErrorKind::Stale => Failure::nothing(format!(
            "there is no object {handle}, or it has been freed; `brokerctl object list --all` \
             shows those there are"
        )),
        _ => error.into(),
    }
}
