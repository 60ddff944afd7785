//! A connection to a daemon, which nearly every other object of the extension refers to.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use pyo3::prelude::*;

/// A connection to a daemon.
#[pyclass(frozen, module = "brokerd._native")]
pub struct Client {
    pub inner: brokerd_client::Client,
    /// The bytes of the arena that Python objects keep from being reused.
    pub pinned: Arc<AtomicU64>,
}

impl From<brokerd_client::Client> for Client {
    fn from(inner: brokerd_client::Client) -> Self {
        Self { inner, pinned: Arc::default() }
    }
}
