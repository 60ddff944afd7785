//! References and promises.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use brokerd_client::{ErrorKind, Handle, Hold, Message};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyTimeoutError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::client::Client;
use crate::decode::decode_stored;
use crate::encode::{Item, Pickling};
use crate::interpreter::{ask, call, imported};
use crate::lock::lock;
use crate::msgpack;
use crate::tasks::Task;
use crate::wait::{Block, blocking, within};

/// A reference to a stored value, a promise or a task's result. The value lives while one does.
///
/// It can travel in queues, in task arguments and in other stored values.
#[pyclass(frozen, generic, weakref, module = "brokerd")]
pub struct Ref {
    inner: brokerd_client::Ref,
    client: Py<Client>,
}

impl Ref {
    pub fn new(inner: brokerd_client::Ref, client: &Bound<'_, Client>) -> Self {
        Self { inner, client: client.clone().unbind() }
    }

    fn key(&self) -> (u64, &str, Handle) {
        let client = &self.client.get().inner;
        (client.daemon_identity(), client.namespace(), self.inner.handle())
    }

    /// The reference, if its handle means something to `client`.
    pub fn known_to(&self, client: &Client) -> Option<&brokerd_client::Ref> {
        let (identity, namespace, _) = self.key();
        let is_home =
            identity == client.inner.daemon_identity() && namespace == client.inner.namespace();
        is_home.then_some(&self.inner)
    }

    pub fn for_use_by(&self, client: &Client) -> PyResult<brokerd_client::Ref> {
        self.known_to(client).cloned().ok_or_else(|| {
            let (handle, socket) = (self.inner.handle(), self.client.get().inner.socket());
            PyValueError::new_err(format!(
                "reference {handle} belongs to another daemon or namespace, at {socket:?}; get it \
                 on its own, and put the value here"
            ))
        })
    }

    /// The connection to its daemon, which after a fork is not the one that holds it. Connecting
    /// counts against `timeout`.
    fn home<'py>(
        &self,
        py: Python<'py>,
        timeout: &mut Option<Duration>,
    ) -> PyResult<Bound<'py, Client>> {
        let client = self.client.bind(py);
        if client.get().inner.is_connected() {
            return Ok(client.clone());
        }
        let client_at = imported!(py, "brokerd._connection", "client_at")?;
        let connect =
            call(imported!(py, "functools", "partial")?, (client_at, client.getattr("origin")?))?;
        let connected;
        (connected, *timeout) = within(*timeout, ErrorKind::TimedOut, &connect)?;
        Ok(connected.cast_into()?)
    }

    fn ask<T: Send>(
        &self,
        py: Python<'_>,
        request: impl FnOnce(&brokerd_client::Ref) -> brokerd_client::Result<T> + Send,
    ) -> PyResult<T> {
        let home = self.home(py, &mut None)?;
        let (is_held, client) = (home.is(&self.client), &home.get().inner);
        ask(py, || match is_held {
            true => request(&self.inner),
            false => request(&client.reference(self.inner.handle())?),
        })
    }
}

#[pymethods]
impl Ref {
    /// The number by which `brokerctl` and `scheduler_info` know it.
    #[getter]
    fn handle(&self) -> u64 {
        self.inner.handle().0
    }

    /// Its state, size, holders and alias target.
    fn info<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        msgpack::report(py, &self.ask(py, |inner| inner.info())?)
    }

    /// Cancel the task that owes it, and say whether there was one.
    ///
    /// A task that has begun is interrupted, unless `running` is false: then it is left alone.
    #[pyo3(signature = (*, running=true))]
    fn cancel(&self, py: Python<'_>, running: bool) -> PyResult<bool> {
        self.ask(py, |inner| if running { inner.cancel() } else { inner.cancel_if_pending() })
    }

    /// Keep the value under `name` until `brokerd.delete(name)`.
    #[pyo3(signature = (name, *, replace=false))]
    fn set_name(&self, py: Python<'_>, name: &str, replace: bool) -> PyResult<()> {
        self.ask(py, |inner| if replace { inner.take_name(name) } else { inner.set_name(name) })
    }

    fn __reduce__<'py>(slf: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        call(imported!(slf.py(), "brokerd._objects", "reduce")?, (slf, &slf.get().client))
    }

    fn __eq__(&self, other: &Self) -> bool {
        self.key() == other.key()
    }

    fn __hash__(&self) -> u64 {
        self.handle() >> 2
    }

    fn __repr__(&self) -> String {
        format!("<Ref {}>", self.handle())
    }
}

/// By client and handle.
type Holds = BTreeMap<(usize, Handle), brokerd_client::Ref>;

thread_local! {
    static ARRIVING: RefCell<Holds> = const { RefCell::new(Holds::new()) };
}

/// While a payload is unpickled, the references in it share the holds that came with it.
pub struct Arrival(Holds);

fn address(client: &Client) -> usize {
    std::ptr::from_ref(client).addr()
}

impl Arrival {
    #[inline]
    pub fn new(client: &Client, contained: Vec<Hold>) -> Self {
        if contained.is_empty() {
            return Self(Holds::new());
        }
        let entry = |hold: Hold| ((address(client), hold.handle()), hold.into());
        let holds: Holds = contained.into_iter().map(entry).collect();
        ARRIVING.with_borrow_mut(|all| all.extend(holds.clone()));
        Self(holds)
    }
}

impl Drop for Arrival {
    /// Greenlets share a thread, so arrivals need not end in the reverse order of their beginnings.
    #[inline]
    fn drop(&mut self) {
        for key in self.0.keys() {
            ARRIVING.with_borrow_mut(|all| all.remove(key));
        }
    }
}

/// A hold on `handle`, if it has come with the payload that is being unpickled.
#[pyfunction]
pub fn arrived(client: &Bound<'_, Client>, handle: u64) -> Option<Ref> {
    let key = (address(client.get()), Handle(handle));
    ARRIVING.with_borrow(|holds| holds.get(&key).cloned()).map(|hold| Ref::new(hold, client))
}

/// The references of a list, and the connection to their daemon.
fn gather<'py>(
    refs: &Bound<'py, PyList>,
    timeout: &mut Option<Duration>,
) -> PyResult<(Bound<'py, Client>, Vec<brokerd_client::Ref>)> {
    let (mut home, mut inners) = (None, Vec::with_capacity(refs.len()));
    for (position, item) in refs.iter().enumerate() {
        let Ok(reference) = item.cast::<Ref>() else {
            let kind = item.get_type().name()?;
            return Err(PyTypeError::new_err(format!("item {position} must be a Ref, not {kind}")));
        };
        let client = match &home {
            Some(client) => client,
            None => home.insert(reference.get().home(refs.py(), timeout)?),
        };
        inners.push(reference.get().for_use_by(client.get())?);
    }
    Ok((home.ok_or_else(|| PyValueError::new_err("there is no reference"))?, inners))
}

/// A fetched value as an object, or a failure as its exception.
pub fn value_of<'py>(
    py: Python<'py>,
    client: &Client,
    value: Message,
) -> PyResult<Bound<'py, PyAny>> {
    let failure = value.failure();
    let object = decode_stored(py, client, value);
    let Some(error) = failure else { return object };
    let revive = imported!(py, "brokerd._failures", "revive")?;
    Err(PyErr::from_value(call(revive, (error.kind().code(), error.message(), object.ok()))?))
}

/// `task` is the one that waits, if it is one.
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
        // As when the daemon stops later on, none is known to be ready.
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
    block.run(client, stored, |py, (inner, client)| Ref { inner, client }.into_py_any(py))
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
        let (reason, details) = describe(error, &self.reference.get().client)?;
        let promise = self.take()?;
        ask(error.py(), || promise.fail_with(&reason, details))
    }
}

/// An exception as a reason that any language can read, and details that bring it back in Python.
pub fn describe(error: &Bound<'_, PyAny>, client: &Py<Client>) -> PyResult<(String, Item)> {
    let described = call(imported!(error.py(), "brokerd._failures", "describe")?, (error,))?;
    let (reason, details): (String, Bound<'_, PyAny>) = described.extract()?;
    Ok((reason, Item::encode_as(&details, Pickling::Standard, client)?))
}
