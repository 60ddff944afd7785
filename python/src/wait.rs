//! How an operation waits: by blocking its thread, not at all, or in an event loop.

use std::time::Duration;

use brokerd_client::Error;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyBool;

use crate::client::Client;
use crate::interpreter::{call, exception, imported};
use crate::pending::Pending;

/// The longest sleep, and so the delay of a signal that did not interrupt this very thread.
pub const SIGNAL_CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// The same for other threads, which run no signal handlers, and may be a thousand.
const LONG_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Up to this many sleeps, it does not pay to find out which thread this is.
const SHORT_WAIT_SLEEPS: u32 = 3;

/// As the `block` of any operation, this makes it return a [`Pending`] for an event loop to drive.
#[pyclass(frozen, module = "brokerd._native")]
pub struct Later;

#[pymethods]
impl Later {
    #[new]
    fn new() -> Self {
        Self
    }
}

/// The `block` argument.
#[derive(Clone, Copy, PartialEq)]
pub enum Block {
    Yes,
    No,
    Later,
}

impl FromPyObject<'_, '_> for Block {
    type Error = PyErr;

    fn extract(block: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if !block.is_exact_instance_of::<PyBool>() && block.is_exact_instance_of::<Later>() {
            return Ok(Self::Later);
        }
        Ok(if block.is_truthy()? { Self::Yes } else { Self::No })
    }
}

impl Block {
    /// The limit on the wait. As in the standard library, a negative timeout has already passed.
    #[inline]
    pub fn limit(self, timeout: Option<f64>) -> PyResult<Option<Duration>> {
        match timeout {
            _ if self == Self::No => Ok(Some(Duration::ZERO)),
            None | Some(f64::INFINITY) => Ok(None),
            Some(..0.0) => Ok(Some(Duration::ZERO)),
            Some(timeout) => seconds("timeout", timeout).map(Some),
        }
    }

    /// Runs `future`, which waits for nothing but `client`, and has `finish` make its result.
    ///
    /// Signal handlers run between a sleep and the next poll. So one that raises has taken nothing.
    #[inline]
    pub fn run<T: 'static>(
        self,
        client: &Bound<'_, Client>,
        future: impl Future<Output = Result<T, Error>> + Send + 'static,
        finish: impl FnOnce(Python<'_>, T) -> PyResult<Py<PyAny>> + Send + 'static,
    ) -> PyResult<Py<PyAny>> {
        let py = client.py();
        let finish = |py: Python<'_>, outcome: Result<T, Error>| {
            finish(py, outcome.map_err(|error| exception(py, &error))?)
        };
        if self == Self::Later {
            let finished = async move {
                let outcome = future.await;
                Python::attach(|py| finish(py, outcome))
            };
            return Ok(Py::new(py, Pending::new(client.clone().unbind(), finished))?.into_any());
        }
        finish(py, Ok(blocking(client, future)?))
    }
}

/// Blocks this thread on `future`, which waits for nothing but `client`.
#[inline]
pub fn blocking<T>(
    client: &Bound<'_, Client>,
    future: impl Future<Output = Result<T, Error>>,
) -> PyResult<T> {
    let py = client.py();
    let (mut interval, mut sleeps) = (SIGNAL_CHECK_INTERVAL, 0u32);
    let outcome = client.get().inner.block_on_with(future, |sleep| {
        py.detach(|| sleep(interval));
        sleeps = sleeps.saturating_add(1);
        // Running Python code also raises an exception that another thread has sent to this one.
        if (sleeps == SHORT_WAIT_SLEEPS || interval == LONG_CHECK_INTERVAL) && !is_main_thread(py)?
        {
            interval = LONG_CHECK_INTERVAL;
        }
        py.check_signals()
    })?;
    outcome.map_err(|error| exception(py, &error))
}

#[cold]
fn is_main_thread(py: Python<'_>) -> PyResult<bool> {
    let main = call(imported!(py, "threading", "main_thread")?, ())?.getattr("ident")?;
    main.eq(call(imported!(py, "threading", "get_ident")?, ())?)
}

/// The result of an operation that has none.
pub fn nothing(py: Python<'_>, (): ()) -> PyResult<Py<PyAny>> {
    Ok(py.None())
}

/// The duration that the argument `name` gives in seconds.
pub fn seconds(name: &str, value: f64) -> PyResult<Duration> {
    /// A century, which the daemon can still add to its clock.
    const FOR_EVER: f64 = 100.0 * 365.0 * 86_400.0;
    if value >= 0.0 {
        return Ok(Duration::from_secs_f64(value.min(FOR_EVER)));
    }
    Err(PyValueError::new_err(format!("{name} must be 0 or more seconds, not {value}")))
}
