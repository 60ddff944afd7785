//! Which daemon and namespace to connect to.

use std::path::PathBuf;

use crate::Result;

/// Where a connection leads.
#[derive(Clone, Debug)]
pub(crate) struct Destination {
    pub socket: PathBuf,
    /// Nobody named the socket.
    pub is_default: bool,
    pub namespace: String,
    /// See [`ConnectOptions::interrupt`](crate::ConnectOptions::interrupt).
    pub interrupt: Option<Interrupt>,
}

pub(crate) type Interrupt = fn() -> Result<()>;
