//! Announcing a handler that is not ready yet.

use super::{Handler, ServeOptions, Service};
use crate::Result;

/// Keeps a service's requests waiting, whatever their [`handler_wait`](Service::handler_wait), until
/// it is dropped.
#[derive(Debug)]
#[must_use = "the announcement ends when this is dropped"]
pub struct Loading {
    _stand_in: Handler,
}

impl Service {
    /// Announces a handler that is still loading. Drop the result once that has been registered.
    pub fn loading(&self) -> Result<Loading> {
        Ok(Loading { _stand_in: self.register(&ServeOptions::new(), true)? })
    }
}
