//! Items with their envelopes, and claims.

use std::mem;
use std::sync::Mutex;

use brokerd_client::{Lease, Outcome};
use pyo3::exceptions::PyValueError;
use pyo3::gc::{PyTraverseError, PyVisit};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};

use crate::client::Client;
use crate::decode::{GotFrom, decode};
use crate::handle::Handle;
use crate::interpreter::{ask, call, imported};
use crate::lock::lock;
use crate::wait::{Block, blocking, nothing, seconds};

/// How long a thread sleeps between looks at an item that another is deserializing.
const PAUSE_SECONDS: f64 = 0.001;

enum Contents {
    Serialized(brokerd_client::Message),
    Deserializing,
    Item(Py<PyAny>),
    Unreadable,
}

/// An item and what travelled with it.
#[pyclass(frozen, subclass, generic, module = "brokerd")]
pub struct Message {
    contents: Mutex<Contents>,
    client: Py<Client>,
    /// `None` if it is claimed, or only looked at.
    got_from: Option<GotFrom>,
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
        got_from: Option<GotFrom>,
    ) -> Self {
        Self {
            client: from.client.clone_ref(py),
            got_from,
            headers: message.headers().map(|(name, value)| (name.into(), value.into())).collect(),
            priority: message.priority(),
            attempt: message.attempt(),
            contents: Mutex::new(Contents::Serialized(message)),
        }
    }
}

#[pymethods]
impl Message {
    /// The item, which is deserialized when it is first asked for.
    #[getter]
    fn item(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        // No lock is held while Python code runs, since that may switch to another greenlet.
        let message = loop {
            let mut contents = lock(&self.contents);
            match &*contents {
                Contents::Item(item) => return Ok(item.clone_ref(py)),
                Contents::Unreadable => {
                    return Err(PyValueError::new_err(
                        "the item has already failed to deserialize",
                    ));
                }
                Contents::Serialized(_) | Contents::Deserializing => {}
            }
            if let Contents::Serialized(message) =
                mem::replace(&mut *contents, Contents::Deserializing)
            {
                break message;
            }
            drop(contents);
            call(imported!(py, "time", "sleep")?, (PAUSE_SECONDS,))?;
        };
        let item = match self.got_from {
            Some(from) => from.decode(self.client.bind(py), message),
            None => decode(py, self.client.get(), message, false),
        };
        let item = item.map(Bound::unbind);
        *lock(&self.contents) =
            item.as_ref().map_or(Contents::Unreadable, |item| Contents::Item(item.clone_ref(py)));
        item
    }

    /// The headers that it was put with.
    #[getter]
    fn headers<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        (&self.headers).into_py_dict(py)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        match &*lock(&self.contents) {
            Contents::Item(item) => visit.call(item),
            _ => Ok(()),
        }
    }

    fn __clear__(&self) {
        let contents = mem::replace(&mut *lock(&self.contents), Contents::Unreadable);
        drop(contents);
    }
}

/// A read-only message that is retried unless it is acknowledged, also if this process is killed.
///
/// As a context manager it gives the item, acknowledges at the end, and retries if the block
/// raises.
#[pyclass(frozen, extends = Message, module = "brokerd")]
pub struct Claim {
    lease: Mutex<Option<Lease>>,
}

impl Claim {
    pub fn create(
        py: Python<'_>,
        from: &Handle,
        claim: brokerd_client::Claim,
    ) -> PyResult<Py<Self>> {
        let (message, lease) = claim.into_parts();
        let base = PyClassInitializer::from(Message::new(py, from, message, None));
        Py::new(py, base.add_subclass(Self { lease: Mutex::new(Some(lease)) }))
    }

    fn take_lease(slf: &Bound<'_, Self>) -> PyResult<Lease> {
        let lease = lock(&slf.get().lease).take();
        lease.ok_or_else(already_settled)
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

fn already_settled() -> PyErr {
    PyValueError::new_err("the claim has already been settled")
}

#[pymethods]
impl Claim {
    /// Finish the item. After a deadline this raises `ClaimExpired`.
    fn ack(slf: &Bound<'_, Self>) -> PyResult<()> {
        // Usually nothing is awaited, so this keeps the GIL.
        let (lease, client) = (Self::take_lease(slf)?, &slf.as_super().get().client);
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
        // The lease stays here, so that a thread which extends never hinders one that acks.
        let extended = lock(&slf.get().lease).as_mut().map(|lease| lease.extend_async(deadline));
        blocking(slf.as_super().get().client.bind(slf.py()), extended.ok_or_else(already_settled)?)
    }

    fn __enter__(slf: &Bound<'_, Self>) -> PyResult<Py<PyAny>> {
        slf.as_super()
            .get()
            .item(slf.py())
            .inspect_err(|error| Self::fail(slf, error.value(slf.py())))
    }

    #[pyo3(signature = (_kind, error, _traceback, /))]
    fn __exit__(
        slf: &Bound<'_, Self>,
        _kind: &Bound<'_, PyAny>,
        error: Option<&Bound<'_, PyAny>>,
        _traceback: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let is_open = lock(&slf.get().lease).is_some();
        match error {
            Some(error) if is_open => Self::fail(slf, error),
            None if is_open => Self::ack(slf)?,
            _ => {}
        }
        Ok(())
    }
}
