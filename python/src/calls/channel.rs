//! Many calls in flight, read in one place.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Mutex, MutexGuard, PoisonError};

use brokerd_client::{Answer, Error, Progress};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::sync::MutexExt;

use super::caller::{Service, failure, value};
use crate::client::Client;
use crate::encode::BorrowedItem;
use crate::interpreter::exception;
use crate::wait::Block;

#[pyclass(frozen, module = "brokerd._native")]
pub struct Channel {
    inner: brokerd_client::Channel,
    client: Py<Client>,
    /// The request id of each open call, as the object that was given.
    labels: Mutex<BTreeMap<u64, Py<PyAny>>>,
}

impl Channel {
    /// A sender may let go of the GIL under this lock, so a thread that waits for it does too.
    fn labels(&self, py: Python<'_>) -> MutexGuard<'_, BTreeMap<u64, Py<PyAny>>> {
        self.labels.lock_py_attached(py).unwrap_or_else(PoisonError::into_inner)
    }

    fn describe(
        &self,
        py: Python<'_>,
        answer: Result<Option<Answer>, Error>,
    ) -> PyResult<Py<PyAny>> {
        let (call, outcome) = match answer {
            Ok(None) => return Ok(py.None()),
            Ok(Some(Answer { call, progress: Progress::Response(response), .. })) => {
                let label = self.labels(py).get(&call).map(|label| label.clone_ref(py));
                match value(py, &self.client, response) {
                    Ok(response) => return (label, false, response).into_py_any(py),
                    Err(error) => {
                        self.inner.cancel(call);
                        (call, Some(error))
                    }
                }
            }
            Ok(Some(Answer { call, progress: Progress::Failed { error, detail }, .. })) => {
                (call, Some(failure(py, &error, &detail)))
            }
            Ok(Some(Answer { call, .. })) => (call, None),
            // The connection has ended, and with it every call.
            Err(error) => {
                let Some(call) = self.labels(py).keys().next().copied() else {
                    return Ok(py.None());
                };
                (call, Some(exception(py, &error)))
            }
        };
        let label = self.labels(py).remove(&call);
        match label {
            Some(label) => (label, true, outcome.map(|error| error.into_value(py))).into_py_any(py),
            // The call was already reported as ended, when one of its responses failed to unpickle.
            None => ().into_pyobject(py)?.into_py_any(py),
        }
    }
}

#[pymethods]
impl Channel {
    #[new]
    fn new(py: Python<'_>, client: Py<Client>) -> PyResult<Self> {
        let inner = client.get().inner.channel().map_err(|error| exception(py, &error))?;
        Ok(Self { inner, client, labels: Mutex::default() })
    }

    fn send(
        slf: &Bound<'_, Self>,
        service: Py<Service>,
        request: &Bound<'_, PyAny>,
        label: Py<PyAny>,
        block: Block,
    ) -> PyResult<Py<PyAny>> {
        let (request, this) = (service.get().encode(request)?, slf.clone().unbind());
        let sent = async move {
            let sending = this.get().inner.send_async(&service.get().inner, BorrowedItem(&request));
            let (mut sending, mut label) = (pin!(sending), Some(label));
            // The lock covers the sending, so that no answer is read before its label is there.
            let sent = poll_fn(|context| {
                let mut labels = Python::attach(|py| this.get().labels(py));
                let sent = sending.as_mut().poll(context);
                sent.map_ok(|call| labels.extend(label.take().map(|label| (call, label))))
            });
            Ok(sent.await)
        };
        block.run(slf.get().client.bind(slf.py()), sent, |py, sent| {
            sent.map(|()| py.None()).map_err(|error| failure(py, &error, &[]))
        })
    }

    /// `(label, False, response)`, or `(label, True, error or None)` at the end of a call. `()` is
    /// to be passed over, and `None` means that no more will come.
    fn get(slf: &Bound<'_, Self>, block: Block) -> PyResult<Py<PyAny>> {
        let this = slf.clone().unbind();
        let next = async move { Ok((this.get().inner.get_async().await, this)) };
        block.run(slf.get().client.bind(slf.py()), next, |py, (next, this)| {
            this.get().describe(py, next)
        })
    }

    fn cancel(&self, py: Python<'_>, label: Option<&Bound<'_, PyAny>>) -> PyResult<()> {
        let Some(label) = label else {
            self.inner.cancel_all();
            return Ok(());
        };
        let open: Vec<_> =
            self.labels(py).iter().map(|(&call, it)| (call, it.clone_ref(py))).collect();
        for (call, other) in open.into_iter().rev() {
            if label.eq(other)? {
                self.inner.cancel(call);
            }
        }
        Ok(())
    }

    fn close(&self) {
        self.inner.close();
    }
}
