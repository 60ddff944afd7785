//! The object store: storing and fetching values, and promising them.

use std::sync::Mutex;
use std::time::Duration;

use brokerd_client::Handle;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyTimeoutError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::client::Client;
use crate::decode::value_of;
use crate::encode::{Item, Pickling, encode_failure};
use crate::interpreter::{ask, call, imported};
use crate::lock::lock;
use crate::refs::{Ref, arrived};
use crate::tasks::Task;
use crate::wait::{Block, blocking};

/// The references of a list, and the connection to their daemon.
fn gather<'py>(
    refs: &Bound<'py, PyList>,
    timeout: &mut Option<Duration>,
) -> PyResult<(Bound<'py, Client>, Vec<brokerd_client::Ref>)> {
    let (mut connected, mut inners) = (None, Vec::with_capacity(refs.len()));
    for (position, item) in refs.iter().enumerate() {
        let Ok(reference) = item.cast::<Ref>() else {
            let kind = item.get_type().name()?;
            return Err(PyTypeError::new_err(format!("item {position} must be a Ref, not {kind}")));
        };
        let client = match &connected {
            Some(client) => client,
            None => connected.insert(reference.get().connected_client(refs.py(), timeout)?),
        };
        inners.push(reference.get().for_use_by(client.get())?);
    }
    Ok((connected.ok_or_else(|| PyValueError::new_err("there is no reference"))?, inners))
}

/// The values of `refs`. If the caller is a task, `task` lets the scheduler know that it waits.
#[pyfunction]
#[pyo3(signature = (refs, block, timeout, task=None))]
pub fn fetch(
    refs: &Bound<'_, PyList>,
    block: Block,
    timeout: Option<f64>,
    task: Option<&Bound<'_, Task>>,
) -> PyResult<Py<PyAny>> {
    let mut timeout = block.limit(timeout)?;
    let (client, refs) = gather(refs, &mut timeout)?;
    let owned = client.clone().unbind();
    let context = task.and_then(|task| Task::context_on(task, &client));
    let fetched = async move {
        let values = match context {
            Some(context) => context.fetch_async(&refs, timeout).await?,
            None => owned.get().inner.fetch_async(&refs, timeout).await?,
        };
        Ok((values, owned))
    };
    block.run(&client, fetched, |py, (values, client)| {
        let values = values.into_iter().map(|value| value_of(py, client.get(), value));
        values.collect::<PyResult<Vec<_>>>()?.into_py_any(py)
    })
}

#[pyfunction]
#[pyo3(signature = (refs, count, block, timeout, task=None))]
pub fn find_ready(
    refs: &Bound<'_, PyList>,
    count: usize,
    block: Block,
    timeout: Option<f64>,
    task: Option<&Bound<'_, Task>>,
) -> PyResult<Py<PyAny>> {
    let mut timeout = block.limit(timeout)?;
    let (client, refs) = match gather(refs, &mut timeout) {
        // Connecting has timed out. As with any timeout of this call, that means that none is
        // ready.
        Err(error) if error.is_instance_of::<PyTimeoutError>(refs.py()) => {
            let any = refs.get_item(0)?.cast_into::<Ref>()?;
            let none = async { Ok(Vec::<usize>::new()) };
            return block
                .run(any.get().client.bind(refs.py()), none, |py, none| none.into_py_any(py));
        }
        gathered => gathered?,
    };
    let inner = client.get().inner.clone();
    let context = task.and_then(|task| Task::context_on(task, &client));
    let ready = async move {
        match context {
            Some(context) => context.wait_async(&refs, count, timeout).await,
            None => inner.wait_async(&refs, count, timeout).await,
        }
    };
    block.run(&client, ready, |py, positions| positions.into_py_any(py))
}

#[pyfunction]
pub fn store(
    client: &Bound<'_, Client>,
    value: &Bound<'_, PyAny>,
    block: Block,
    timeout: Option<f64>,
) -> PyResult<Py<PyAny>> {
    let (owned, timeout) = (client.clone().unbind(), block.limit(timeout)?);
    let item = Item::encode_as(value, Pickling::ByValue, &owned)?;
    let stored = async move { Ok((owned.get().inner.put_async(item, timeout).await?, owned)) };
    block
        .run(client, stored, |py, (inner, client)| Ref::new(inner, client.bind(py)).into_py_any(py))
}

/// Stores a value, and gives its checksum too, which goes on from `seed`.
#[pyfunction]
pub fn store_and_sum(
    client: &Bound<'_, Client>,
    value: &Bound<'_, PyAny>,
    seed: u64,
) -> PyResult<(Ref, u64)> {
    let item = Item::encode_as(value, Pickling::ByValue, client.as_unbound())?;
    let checksum = item.checksum(seed);
    let stored = blocking(client, client.get().inner.put_async(item, None))?;
    Ok((Ref::new(stored, client), checksum))
}

#[pyfunction]
pub fn ref_by_handle(client: &Bound<'_, Client>, handle: u64) -> PyResult<Ref> {
    let hold = || ask(client.py(), || client.get().inner.reference(Handle(handle)));
    arrived(client, handle).map_or_else(|| Ok(Ref::new(hold()?, client)), Ok)
}

#[pyfunction]
pub fn ref_by_name(client: &Bound<'_, Client>, name: &str) -> PyResult<Ref> {
    let inner = &client.get().inner;
    Ok(Ref::new(ask(client.py(), || inner.named(name))?, client))
}

#[pyfunction]
pub fn delete_name(py: Python<'_>, client: &Client, name: &str) -> PyResult<()> {
    ask(py, || client.inner.delete_named(name))
}

/// A reference whose value comes later.
///
/// Those who wait for `ref` get an error if the promise is dropped, or its process dies.
#[pyclass(frozen, generic, weakref, module = "brokerd")]
pub struct Promise {
    inner: Mutex<Option<brokerd_client::Promise>>,
    /// The reference that is promised.
    #[pyo3(get, name = "ref")]
    reference: Py<Ref>,
}

impl Promise {
    fn take(&self) -> PyResult<brokerd_client::Promise> {
        let inner = lock(&self.inner).take();
        inner.ok_or_else(|| PyValueError::new_err("the promise has already been kept"))
    }
}

#[pymethods]
impl Promise {
    #[new]
    fn new(py: Python<'_>) -> PyResult<Py<Self>> {
        let client =
            call(imported!(py, "brokerd._connection", "client")?, ())?.cast_into::<Client>()?;
        let inner = client.get().inner.clone();
        let promised = async move { inner.promise_async(None).await };
        let promise = blocking(&client, promised)?;
        let reference = Py::new(py, Ref::new(promise.reference(), &client))?;
        let promise = Py::new(py, Self { inner: Mutex::new(Some(promise)), reference })?;
        call(&imported!(py, "brokerd._promises", "made")?.getattr("add")?, (&promise,))?;
        Ok(promise)
    }

    /// Give the reference its value. Another `Ref`, ready or not, makes it an alias of that.
    fn fulfil(&self, value: &Bound<'_, PyAny>) -> PyResult<()> {
        let (py, client) = (value.py(), &self.reference.get().client);
        if let Ok(target) = value.cast::<Ref>() {
            let (target, promise) = (target.get().for_use_by(client.get())?, self.take()?);
            return ask(py, || promise.alias(&target));
        }
        let (item, mut promise) =
            (Item::encode_as(value, Pickling::ByValue, client)?, self.take()?);
        // A value that finds no room leaves the promise open.
        blocking(client.bind(py), promise.fulfil_async(item, None))
            .inspect_err(|_| *lock(&self.inner) = Some(promise))
    }

    /// Make every `get` of the reference raise `error`.
    fn fail(&self, error: &Bound<'_, pyo3::exceptions::PyBaseException>) -> PyResult<()> {
        let (reason, details) = encode_failure(error, &self.reference.get().client)?;
        let promise = self.take()?;
        ask(error.py(), || promise.fail_with(&reason, details))
    }
}
