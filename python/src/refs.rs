//! References to stored values, and how those inside a message stay held while it is unpickled.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use brokerd_client::{ErrorKind, Handle, Hold};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::client::Client;
use crate::interpreter::{ask, call, imported};
use crate::msgpack;
use crate::wait::within;

/// A reference to a stored value, a promise or a task's result. The value lives while one does.
///
/// It can travel in queues, in task arguments and in other stored values.
#[pyclass(frozen, generic, weakref, module = "brokerd")]
pub struct Ref {
    inner: brokerd_client::Ref,
    pub client: Py<Client>,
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
        let is_same_daemon =
            identity == client.inner.daemon_identity() && namespace == client.inner.namespace();
        is_same_daemon.then_some(&self.inner)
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

    /// A working connection to its daemon. In a forked child `self.client` is the parent's, so this
    /// may have to connect, which counts against `timeout`.
    pub fn connected_client<'py>(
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
        let connected = self.connected_client(py, &mut None)?;
        let (is_held, client) = (connected.is(&self.client), &connected.get().inner);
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

    /// Cancel the task whose result it is, and say whether there was one.
    ///
    /// A task that has begun is interrupted, unless `running` is false: then it is left alone. With
    /// `force`, its process is killed.
    #[pyo3(signature = (*, running=true, force=false))]
    fn cancel(&self, py: Python<'_>, running: bool, force: bool) -> PyResult<bool> {
        self.ask(py, |inner| match (running, force) {
            (false, _) => inner.cancel_if_pending(),
            (true, false) => inner.cancel(),
            (true, true) => inner.cancel_by_force(),
        })
    }

    fn __await__<'py>(slf: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        let value = call(imported!(slf.py(), "brokerd.aio._objects", "get")?, (slf,))?;
        call(&value.getattr("__await__")?, ())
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

/// A working connection to the daemon of a reference.
#[pyfunction]
pub fn client_of<'py>(reference: &Bound<'py, Ref>) -> PyResult<Bound<'py, Client>> {
    reference.get().connected_client(reference.py(), &mut None)
}

/// Holds, by their client's address and their handle.
type Holds = BTreeMap<(usize, Handle), brokerd_client::Ref>;

thread_local! {
    static CONTAINED: RefCell<Holds> = const { RefCell::new(Holds::new()) };
}

/// A message comes with a hold on each queue and reference in it. While this guard lives,
/// unpickling finds those through [`arrived`], and so need not ask the daemon for new ones.
pub struct ContainedHolds(Holds);

fn address(client: &Client) -> usize {
    std::ptr::from_ref(client).addr()
}

impl ContainedHolds {
    #[inline]
    pub fn new(client: &Client, contained: Vec<Hold>) -> Self {
        if contained.is_empty() {
            return Self(Holds::new());
        }
        let entry = |hold: Hold| ((address(client), hold.handle()), hold.into());
        let holds: Holds = contained.into_iter().map(entry).collect();
        CONTAINED.with_borrow_mut(|all| all.extend(holds.clone()));
        Self(holds)
    }
}

impl Drop for ContainedHolds {
    /// Greenlets share a thread, so guards may be dropped in any order. Each removes only its own.
    #[inline]
    fn drop(&mut self) {
        for key in self.0.keys() {
            CONTAINED.with_borrow_mut(|all| all.remove(key));
        }
    }
}

/// A hold on `handle`, if it has come with the payload that is being unpickled.
#[pyfunction]
pub fn arrived(client: &Bound<'_, Client>, handle: u64) -> Option<Ref> {
    let key = (address(client.get()), Handle(handle));
    CONTAINED.with_borrow(|holds| holds.get(&key).cloned()).map(|hold| Ref::new(hold, client))
}
