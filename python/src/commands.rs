//! The two commands, which a wheel has to install as entry points.

use std::ffi::OsString;

use pyo3::prelude::*;

/// Runs `brokerd`, and returns its exit status.
#[pyfunction]
pub fn daemon_main(py: Python<'_>, args: Vec<OsString>) -> u8 {
    py.detach(|| brokerd_command::main(args))
}

/// Runs `brokerctl`, and returns its exit status.
#[pyfunction]
pub fn ctl_main(py: Python<'_>, args: Vec<OsString>) -> u8 {
    py.detach(|| brokerd_ctl::main(args))
}
