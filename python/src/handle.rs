//! A hold on a queue, and the calls that move no items.

use std::sync::{Arc, Mutex, MutexGuard};

use brokerd_client::{Error, Queue};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::client::Client;
use crate::interpreter::{ask, call, imported};
use crate::lock::lock;
use crate::msgpack;
use crate::settings::read_settings;
use crate::wait::{Block, nothing};

/// A queue as one connection knows it. The queue lives at least as long as this.
#[pyclass(frozen, module = "brokerd._native")]
pub struct Handle {
    pub queue: Queue,
    #[pyo3(get)]
    pub client: Py<Client>,
}

impl Handle {
    pub fn open(
        client: &Bound<'_, Client>,
        open: impl FnOnce(&brokerd_client::Client) -> Result<Queue, Error> + Send,
    ) -> PyResult<Self> {
        let inner = &client.get().inner;
        Ok(Self { queue: ask(client.py(), || open(inner))?, client: client.clone().unbind() })
    }
}

#[pymethods]
impl Handle {
    #[getter]
    fn number(&self) -> u64 {
        self.queue.handle().0
    }

    #[getter]
    fn name(&self) -> Option<&str> {
        self.queue.name()
    }

    #[getter]
    fn marks_passed(&self) -> u32 {
        self.queue.marks_passed()
    }

    fn size(&self, py: Python<'_>) -> PyResult<u64> {
        ask(py, || self.queue.len())
    }

    fn is_empty(&self, py: Python<'_>) -> PyResult<bool> {
        ask(py, || self.queue.is_empty())
    }

    fn is_full(&self, py: Python<'_>) -> PyResult<bool> {
        ask(py, || self.queue.is_full())
    }

    fn info<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        msgpack::report(py, &ask(py, || self.queue.info())?)
    }

    fn join(
        slf: &Bound<'_, Self>,
        tasks: bool,
        block: Block,
        timeout: Option<f64>,
    ) -> PyResult<Py<PyAny>> {
        let (queue, timeout) = (slf.get().queue.clone(), block.limit(timeout)?);
        let joined = async move {
            if tasks {
                queue.join_tasks_async(timeout).await
            } else {
                queue.join_async(timeout).await
            }
        };
        block.run(slf.get().client.bind(slf.py()), joined, nothing)
    }

    fn task_done(&self, py: Python<'_>) -> PyResult<()> {
        ask(py, || self.queue.task_done())
    }

    fn shutdown(&self, py: Python<'_>, immediate: bool) -> PyResult<()> {
        ask(
            py,
            || if immediate { self.queue.shutdown_immediately() } else { self.queue.shutdown() },
        )
    }

    fn purge(&self, py: Python<'_>) -> PyResult<u64> {
        ask(py, || self.queue.purge())
    }

    fn delete(&self, py: Python<'_>) -> PyResult<()> {
        ask(py, || self.queue.clone().delete())
    }

    fn update(&self, changes: &Bound<'_, pyo3::types::PyDict>) -> PyResult<()> {
        let settings = read_settings(changes)?;
        ask(changes.py(), || self.queue.update(&settings))
    }

    fn reopen(&self, py: Python<'_>) -> PyResult<()> {
        ask(py, || self.queue.reopen())
    }

    fn dead_letters(&self, py: Python<'_>) -> PyResult<Self> {
        Self::open(self.client.bind(py), |_| self.queue.dead_letters())
    }

    fn requeue(&self, py: Python<'_>, count: Option<u64>) -> PyResult<u64> {
        ask(py, || self.queue.requeue(count))
    }

    fn end_epoch(&self, py: Python<'_>) -> PyResult<()> {
        ask(py, || self.queue.end_epoch())
    }

    fn producer(&self, py: Python<'_>) -> PyResult<Producer> {
        let producer = Arc::new(ask(py, || self.queue.producer())?);
        Ok(Producer { producer: Mutex::new(Some(producer)), client: self.client.clone_ref(py) })
    }
}

/// A promise to finish filling a queue. Consumers get `ProducerLost` unless it is kept.
///
/// Leaving its `with` block finishes it, or fails it if the block raises.
#[pyclass(frozen, module = "brokerd")]
pub struct Producer {
    producer: Mutex<Option<Arc<brokerd_client::Producer>>>,
    client: Py<Client>,
}

impl Producer {
    fn slot(&self) -> MutexGuard<'_, Option<Arc<brokerd_client::Producer>>> {
        lock(&self.producer)
    }

    /// Takes the producer, to end it. That fails while another thread waits in its `end_epoch`.
    fn take(&self) -> PyResult<brokerd_client::Producer> {
        let mut slot = self.slot();
        Arc::try_unwrap(slot.take().ok_or_else(finished)?).map_err(|busy| {
            *slot = Some(busy);
            PyValueError::new_err("the producer is still waiting in end_epoch()")
        })
    }
}

fn finished() -> PyErr {
    PyValueError::new_err("the producer has finished; register another with producer()")
}

#[pymethods]
impl Producer {
    /// Wait until every registered producer has ended this epoch, then mark its end once.
    #[pyo3(signature = (timeout=None, *, block=Block::Yes))]
    #[pyo3(text_signature = "($self, timeout=None, *, block=True)")]
    fn end_epoch(&self, py: Python<'_>, timeout: Option<f64>, block: Block) -> PyResult<Py<PyAny>> {
        let (producer, timeout) = (self.slot().clone(), block.limit(timeout)?);
        let producer = producer.ok_or_else(finished)?;
        block.run(
            self.client.bind(py),
            async move { producer.end_epoch_async(timeout).await },
            nothing,
        )
    }

    /// Say that all items have been put. The last producer to finish shuts the queue down.
    fn finish(&self, py: Python<'_>) -> PyResult<()> {
        let producer = self.take()?;
        ask(py, || producer.finish())
    }

    /// Say that this producer cannot go on. Consumers are told the reason.
    fn fail(&self, py: Python<'_>, reason: &str) -> PyResult<()> {
        let producer = self.take()?;
        ask(py, || producer.fail(reason))
    }

    fn __enter__(slf: Py<Self>) -> Py<Self> {
        slf
    }

    #[pyo3(signature = (_kind, error, _traceback, /))]
    fn __exit__(
        &self,
        py: Python<'_>,
        _kind: &Bound<'_, PyAny>,
        error: Option<&Bound<'_, PyAny>>,
        _traceback: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let is_open = self.slot().is_some();
        match error {
            _ if !is_open => Ok(()),
            None => self.finish(py),
            // The block's own exception matters more than a failure to report it.
            Some(error) => {
                let reason = call(imported!(py, "brokerd._failures", "as_reason")?, (error,))?;
                self.fail(py, reason.extract()?).or(Ok(()))
            }
        }
    }
}
