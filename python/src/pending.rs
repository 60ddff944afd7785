//! Operations that an event loop drives.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll, Wake, Waker};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use rustix::event::{EventfdFlags, eventfd};

use crate::client::Client;
use crate::lock::lock;

type Operation = Pin<Box<dyn Future<Output = PyResult<Py<PyAny>>> + Send>>;

/// An operation that has not finished. It takes a message only in the poll that returns it.
#[pyclass(module = "brokerd._native")]
pub struct Pending {
    #[pyo3(get)]
    client: Py<Client>,
    /// The lock is never taken: it only makes the future `Sync`.
    operation: Mutex<Option<Operation>>,
    /// The number under which the notifier reports it. Each poll gives it a new one.
    #[pyo3(get)]
    key: u64,
}

impl Pending {
    pub fn new(
        client: Py<Client>,
        operation: impl Future<Output = PyResult<Py<PyAny>>> + Send + 'static,
    ) -> Self {
        Self { client, operation: Mutex::new(Some(Box::pin(operation))), key: 0 }
    }

    fn operation(&mut self) -> &mut Option<Operation> {
        self.operation.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

#[pymethods]
impl Pending {
    /// The result in a tuple, or `None` if it has to be polled again once `notifier` reports its
    /// key.
    fn poll(&mut self, notifier: &Notifier) -> PyResult<Option<(Py<PyAny>,)>> {
        let waker;
        (self.key, waker) = notifier.new_waker();
        let Some(operation) = self.operation() else {
            return Err(PyRuntimeError::new_err("the operation has ended"));
        };
        match operation.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Pending => Ok(None),
            Poll::Ready(result) => {
                self.cancel();
                Ok(Some((result?,)))
            }
        }
    }

    /// Gives up the operation, if it is still under way.
    fn cancel(&mut self) {
        *self.operation() = None;
    }
}

/// An eventfd that an event loop watches. It becomes readable when any thread wakes one of the
/// loop's operations.
#[pyclass(frozen, module = "brokerd._native")]
pub struct Notifier {
    shared: Arc<Shared>,
    last_key: AtomicU64,
}

struct Shared {
    event: OwnedFd,
    /// Whether the eventfd has been written to since the last drain.
    is_signalled: AtomicBool,
    /// The keys of the operations that have been woken.
    woken: Mutex<Vec<u64>>,
}

struct OperationWaker {
    notifier: Arc<Shared>,
    key: u64,
}

impl Wake for OperationWaker {
    fn wake(self: Arc<Self>) {
        lock(&self.notifier.woken).push(self.key);
        if !self.notifier.is_signalled.swap(true, Ordering::SeqCst) {
            let _ = rustix::io::write(&self.notifier.event, &1u64.to_ne_bytes());
        }
    }
}

impl Notifier {
    /// A waker for one operation, and the key by which [`drain`](Self::drain) will report it.
    pub fn new_waker(&self) -> (u64, Waker) {
        let key = self.last_key.fetch_add(1, Ordering::Relaxed) + 1;
        (key, Arc::new(OperationWaker { notifier: Arc::clone(&self.shared), key }).into())
    }
}

#[pymethods]
impl Notifier {
    #[new]
    fn new() -> std::io::Result<Self> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let shared =
            Shared { event, is_signalled: AtomicBool::new(false), woken: Mutex::default() };
        Ok(Self { shared: Arc::new(shared), last_key: AtomicU64::new(0) })
    }

    fn fileno(&self) -> RawFd {
        self.shared.event.as_raw_fd()
    }

    /// Empties this descriptor and the client's, and returns the keys of the operations to poll
    /// again.
    fn drain(&self, client: &Client) -> Vec<u64> {
        let Shared { event, is_signalled, woken } = &*self.shared;
        // The operations that `dispatch` wakes are returned below, so they need no write to the
        // eventfd.
        is_signalled.store(true, Ordering::SeqCst);
        client.inner.dispatch();
        let _ = rustix::io::read(event, &mut [0; 8]);
        is_signalled.store(false, Ordering::SeqCst);
        std::mem::take(&mut lock(woken))
    }
}
