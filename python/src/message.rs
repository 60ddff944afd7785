//! Items with their envelopes, and claims.

use std::mem;

use brokerd_client::{Lease, Outcome};
use pyo3::exceptions::PyValueError;
use pyo3::gc::{PyTraverseError, PyVisit};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};

use crate::client::Client;
use crate::decode::decode;
use crate::handle::Handle;
use crate::interpreter::{ask, exception};
use crate::wait::{Block, nothing, seconds};

enum Contents {
    Sealed(brokerd_client::Message),
    Item(Py<PyAny>),
    Unreadable,
}

/// An item and what travelled with it.
#[pyclass(subclass, generic, module = "brokerd")]
pub struct Message {
    contents: Contents,
    client: Py<Client>,
    writable: bool,
    headers: Vec<(String, String)>,
    /// The priority that it was put with.
    #[pyo3(get)]
    priority: i64,
    /// Which attempt this is, from 1.
    #[pyo3(get)]
    attempt: u32,
}

impl Message {
    pub fn new(
        py: Python<'_>,
        from: &Handle,
        message: brokerd_client::Message,
        writable: bool,
    ) -> Self {
        Self {
            client: from.client.clone_ref(py),
            writable,
            headers: message.headers().map(|(name, value)| (name.into(), value.into())).collect(),
            priority: message.priority(),
            attempt: message.attempt(),
            contents: Contents::Sealed(message),
        }
    }
}

#[pymethods]
impl Message {
    /// The item, which is deserialized when it is first asked for.
    #[getter]
    fn item(slf: &Bound<'_, Self>) -> PyResult<Py<PyAny>> {
        let (py, mut this) = (slf.py(), slf.try_borrow_mut()?);
        let item = match mem::replace(&mut this.contents, Contents::Unreadable) {
            Contents::Sealed(message) => {
                decode(py, this.client.get(), message, this.writable)?.unbind()
            }
            Contents::Item(item) => item,
            Contents::Unreadable => {
                return Err(PyValueError::new_err("the item has already failed to deserialize"));
            }
        };
        this.contents = Contents::Item(item.clone_ref(py));
        Ok(item)
    }

    /// The headers that it was put with.
    #[getter]
    fn headers<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        (&self.headers).into_py_dict(py)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        if let Contents::Item(item) = &self.contents { visit.call(item) } else { Ok(()) }
    }

    fn __clear__(&mut self) {
        self.contents = Contents::Unreadable;
    }
}

/// A read-only message that is retried unless it is acknowledged, also if this process is killed.
///
/// As a context manager it gives the item, acknowledges at the end, and retries if the block raises.
#[pyclass(extends = Message, module = "brokerd")]
pub struct Claim {
    lease: Option<Lease>,
}

impl Claim {
    pub fn create(
        py: Python<'_>,
        from: &Handle,
        claim: brokerd_client::Claim,
    ) -> PyResult<Py<Self>> {
        let (message, lease) = claim.into_parts();
        let base = PyClassInitializer::from(Message::new(py, from, message, false));
        Py::new(py, base.add_subclass(Self { lease: Some(lease) }))
    }

    fn take_lease(slf: &Bound<'_, Self>) -> PyResult<Lease> {
        let lease = slf.try_borrow_mut()?.lease.take();
        lease.ok_or_else(|| PyValueError::new_err("the claim has already been settled"))
    }

    fn settle(slf: &Bound<'_, Self>, outcome: Outcome<'_>) -> PyResult<()> {
        let lease = Self::take_lease(slf)?;
        ask(slf.py(), || lease.settle(outcome))
    }

    /// Retries because of `error`, which matters more than a failure to do so.
    fn fail(slf: &Bound<'_, Self>, error: &Bound<'_, PyAny>) {
        let _ = Self::retry(slf, 0.0, &format!("{error:?}"));
    }
}

#[pymethods]
impl Claim {
    /// Finish the item. After a deadline this raises `ClaimExpired`.
    fn ack(slf: &Bound<'_, Self>) -> PyResult<()> {
        // Usually nothing is awaited, so this keeps the GIL.
        let (lease, client) =
            (Self::take_lease(slf)?, slf.as_super().borrow().client.clone_ref(slf.py()));
        Block::Yes.run(client.bind(slf.py()), lease.settle_async(Outcome::Ack), nothing).map(drop)
    }

    /// Queue the item again after `delay` seconds, as a failed attempt.
    #[pyo3(signature = (delay=0.0, *, reason=""))]
    fn retry(slf: &Bound<'_, Self>, delay: f64, reason: &str) -> PyResult<()> {
        Self::settle(slf, Outcome::Retry { delay: seconds("delay", delay)?, reason })
    }

    /// Move the item to the dead letters.
    #[pyo3(signature = (reason=""))]
    fn reject(slf: &Bound<'_, Self>, reason: &str) -> PyResult<()> {
        Self::settle(slf, Outcome::Reject(reason))
    }

    /// Return the item to its old place, as no attempt.
    fn release(slf: &Bound<'_, Self>) -> PyResult<()> {
        Self::settle(slf, Outcome::Release)
    }

    /// Set the claim's deadline to this many seconds from now.
    fn extend(slf: &Bound<'_, Self>, deadline: f64) -> PyResult<()> {
        let deadline = seconds("deadline", deadline)?;
        let mut lease = Self::take_lease(slf)?;
        // This keeps the GIL, so that a thread which extends never gets in the way of one that acks.
        let extended = lease.extend(deadline);
        slf.borrow_mut().lease = Some(lease);
        extended.map_err(|error| exception(slf.py(), &error))
    }

    fn __enter__(slf: &Bound<'_, Self>) -> PyResult<Py<PyAny>> {
        Message::item(slf.as_super()).inspect_err(|error| Self::fail(slf, error.value(slf.py())))
    }

    #[pyo3(signature = (_kind, error, _traceback, /))]
    fn __exit__(
        slf: &Bound<'_, Self>,
        _kind: &Bound<'_, PyAny>,
        error: Option<&Bound<'_, PyAny>>,
        _traceback: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let is_open = slf.try_borrow()?.lease.is_some();
        match error {
            Some(error) if is_open => Self::fail(slf, error),
            None if is_open => Self::ack(slf)?,
            _ => {}
        }
        Ok(())
    }
}
