//! Sending a request, and reading its responses.
#![allow(clippy::too_many_arguments, reason = "these are Python's keyword arguments")]

use brokerd_client::{Error, Message};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyStopAsyncIteration, PyStopIteration, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::client::Client;
use crate::decode::decode;
use crate::encode::{Item, envelope};
use crate::interpreter::{ask, call, exception, imported};
use crate::msgpack;
use crate::wait::{Block, blocking, seconds};

/// The exception for the failure of a call, which may be one that its handler raised.
pub fn failure(py: Python<'_>, error: &Error, detail: &[u8]) -> PyErr {
    let args = (error.kind().code(), error.message(), PyBytes::new(py, detail));
    imported!(py, "brokerd._calls.failures", "unpack")
        .and_then(|unpack| call(unpack, args))
        .map_or_else(|failure| failure, PyErr::from_value)
}

/// A service, and the terms of one call to it.
#[pyclass(frozen, module = "brokerd._native")]
pub struct Service {
    pub inner: brokerd_client::Service,
    pub client: Py<Client>,
    envelope: brokerd_client::Envelope,
}

impl Service {
    pub fn encode(&self, request: &Bound<'_, PyAny>) -> PyResult<Item> {
        Item::encode(request, self.envelope.clone(), &self.client)
    }
}

fn bound(name: &str, value: i64) -> PyResult<u64> {
    let positive = u64::try_from(value).ok().filter(|&value| value > 0);
    positive.ok_or_else(|| PyValueError::new_err(format!("{name} must be 1 or more, not {value}")))
}

#[pymethods]
impl Service {
    #[new]
    #[pyo3(signature = (client, name, *, timeout=None, handler_wait=None, request_id=None, headers=None, max_items=None, max_bytes=None, sequence_id=None, sequence_start=false, sequence_end=false))]
    fn new(
        client: Py<Client>,
        name: &str,
        timeout: Option<f64>,
        handler_wait: Option<f64>,
        request_id: Option<&Bound<'_, PyAny>>,
        headers: Option<&Bound<'_, PyAny>>,
        max_items: Option<i64>,
        max_bytes: Option<i64>,
        sequence_id: Option<&Bound<'_, PyAny>>,
        sequence_start: bool,
        sequence_end: bool,
    ) -> PyResult<Self> {
        let mut inner = client.get().inner.service(name);
        if let Some(deadline) = Block::Yes.limit(timeout)? {
            inner = inner.deadline(deadline);
        }
        if let Some(wait) = handler_wait {
            inner = inner.handler_wait(seconds("handler_wait", wait)?);
        }
        if let Some(id) = request_id {
            inner = inner.request_id(id.str()?.to_str()?);
        }
        if let Some(items) = max_items {
            inner = inner.max_items(bound("max_items", items)?);
        }
        if let Some(bytes) = max_bytes {
            inner = inner.max_bytes(bound("max_bytes", bytes)?);
        }
        match sequence_id {
            Some(id) => inner = inner.sequence(id.str()?.to_str()?, sequence_start, sequence_end),
            None if sequence_start || sequence_end => {
                return Err(PyValueError::new_err("a sequence's start or end needs a sequence_id"));
            }
            None => {}
        }
        Ok(Self { inner, client, envelope: envelope(0, None, None, headers)? })
    }

    #[staticmethod]
    fn private_name(py: Python<'_>, client: &Client) -> PyResult<String> {
        let service = client.inner.private_service().map_err(|error| exception(py, &error))?;
        Ok(service.name().into())
    }

    fn info<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        msgpack::report(py, &ask(py, || self.inner.info())?)
    }

    fn _info_later(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let service = self.inner.clone();
        let info = async move { service.info_async().await };
        Block::Later.run(self.client.bind(py), info, |py, info| {
            msgpack::report(py, &info).map(Bound::unbind)
        })
    }

    fn call(
        slf: &Bound<'_, Self>,
        request: &Bound<'_, PyAny>,
        block: Block,
    ) -> PyResult<Py<PyAny>> {
        let (request, this) = (slf.get().encode(request)?, slf.clone().unbind());
        let called = async move {
            let response = match this.get().inner.start_call_async(request).await {
                Ok(stream) => (stream.single_async().await)
                    .map_err(|error| (error, stream.failure_detail().to_vec())),
                Err(error) => Err((error, Vec::new())),
            };
            Ok((response, this))
        };
        block.run(slf.get().client.bind(slf.py()), called, |py, (response, this)| match response {
            Ok(response) => value(py, &this.get().client, response),
            Err((error, detail)) => Err(failure(py, &error, &detail)),
        })
    }

    fn stream(
        slf: &Bound<'_, Self>,
        request: &Bound<'_, PyAny>,
        block: Block,
    ) -> PyResult<Py<PyAny>> {
        let (request, this) = (slf.get().encode(request)?, slf.clone().unbind());
        let sent = async move { Ok((this.get().inner.stream_async(request).await, this)) };
        block.run(slf.get().client.bind(slf.py()), sent, |py, (stream, this)| {
            let inner = stream.map_err(|error| failure(py, &error, &[]))?;
            Stream { inner, client: this.get().client.clone_ref(py) }.into_py_any(py)
        })
    }
}

/// A request or a response, which belongs to its receiver.
#[inline]
pub fn value(py: Python<'_>, client: &Py<Client>, message: Message) -> PyResult<Py<PyAny>> {
    decode(py, client.get(), message, true).map(Bound::unbind)
}

/// The responses of a call, as an iterator. Dropping it, or leaving its `with` block, cancels.
#[pyclass(frozen, generic, module = "brokerd")]
pub struct Stream {
    inner: brokerd_client::Stream,
    client: Py<Client>,
}

impl Stream {
    #[inline]
    fn get(slf: &Bound<'_, Self>, block: Block) -> PyResult<Py<PyAny>> {
        let this = slf.clone().unbind();
        let next = async move { Ok((this.get().inner.get_async().await, this)) };
        block.run(slf.get().client.bind(slf.py()), next, move |py, (next, this)| match next {
            Ok(Some(response)) => value(py, &this.get().client, response),
            Ok(None) if block == Block::Later => Err(PyStopAsyncIteration::new_err(())),
            Ok(None) => Err(PyStopIteration::new_err(())),
            Err(error) => Err(failure(py, &error, this.get().inner.failure_detail())),
        })
    }
}

#[pymethods]
impl Stream {
    fn __iter__(slf: Py<Self>) -> Py<Self> {
        slf
    }

    fn __next__(slf: &Bound<'_, Self>) -> PyResult<Py<PyAny>> {
        Self::get(slf, Block::Yes)
    }

    fn _next_later(slf: &Bound<'_, Self>) -> PyResult<Py<PyAny>> {
        Self::get(slf, Block::Later)
    }

    /// Wait up to `timeout` seconds until `next()` would not block, and say whether that is so.
    #[pyo3(signature = (timeout=Some(0.0)), text_signature = "($self, timeout=0.0)")]
    fn poll(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<bool> {
        let timeout = Block::Yes.limit(timeout)?;
        blocking(self.client.bind(py), async { Ok(self.inner.poll_async(timeout).await) })
    }

    /// Stop the work and free the unread responses. The next `next()` raises `Cancelled`.
    fn cancel(&self) {
        self.inner.cancel();
    }

    fn __enter__(slf: Py<Self>) -> Py<Self> {
        slf
    }

    #[pyo3(signature = (_kind, _error, _traceback, /))]
    fn __exit__(
        &self,
        _kind: &Bound<'_, PyAny>,
        _error: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) {
        self.inner.cancel();
    }
}
