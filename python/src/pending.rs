//! Operations that an event loop drives.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll, Wake, Waker};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use rustix::event::{EventfdFlags, eventfd};

use crate::client::Client;

type Operation = Pin<Box<dyn Future<Output = PyResult<Py<PyAny>>> + Send>>;

/// An operation that has not finished. It takes a message only in the poll that returns it.
#[pyclass(module = "brokerd._native")]
pub struct Pending {
    #[pyo3(get)]
    client: Py<Client>,
    /// The lock is never taken: it only makes the future `Sync`.
    operation: Mutex<Option<Operation>>,
}

impl Pending {
    pub fn new(
        client: Py<Client>,
        operation: impl Future<Output = PyResult<Py<PyAny>>> + Send + 'static,
    ) -> Self {
        Self { client, operation: Mutex::new(Some(Box::pin(operation))) }
    }

    fn operation(&mut self) -> &mut Option<Operation> {
        self.operation.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

#[pymethods]
impl Pending {
    /// The result in a tuple, or `None` if it has to be polled again once `bell` has rung.
    fn poll(&mut self, bell: &Bell) -> PyResult<Option<(Py<PyAny>,)>> {
        let Some(operation) = self.operation() else {
            return Err(PyRuntimeError::new_err("the operation has ended"));
        };
        match operation.as_mut().poll(&mut Context::from_waker(&bell.waker)) {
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

/// A descriptor that becomes readable when any thread finds news for a loop's operations.
#[pyclass(frozen, module = "brokerd._native")]
pub struct Bell {
    clapper: Arc<Clapper>,
    waker: Waker,
}

struct Clapper {
    event: OwnedFd,
    rung: AtomicBool,
}

impl Wake for Clapper {
    fn wake(self: Arc<Self>) {
        if !self.rung.swap(true, Ordering::SeqCst) {
            let _ = rustix::io::write(&self.event, &1u64.to_ne_bytes());
        }
    }
}

#[pymethods]
impl Bell {
    #[new]
    fn new() -> std::io::Result<Self> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let clapper = Arc::new(Clapper { event, rung: AtomicBool::new(false) });
        Ok(Self { waker: Arc::clone(&clapper).into(), clapper })
    }

    fn fileno(&self) -> RawFd {
        self.clapper.event.as_raw_fd()
    }

    /// Empties this descriptor and the client's. Every waiting operation must be polled afterwards.
    fn answer(&self, client: &Client) {
        let Clapper { event, rung } = &*self.clapper;
        // The caller is about to poll, so what `dispatch` finds need not ring.
        rung.store(true, Ordering::SeqCst);
        client.inner.dispatch();
        let _ = rustix::io::read(event, &mut [0; 8]);
        rung.store(false, Ordering::SeqCst);
    }
}
