//! Taking requests and answering them. `brokerd._calls.jobs` runs the user's code in between.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use brokerd_client::{Envelope, Error, ErrorKind, Message, Responder, ServeOptions, Step, Work};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};

use super::caller::{Service, value};
use super::outbox::{Backlog, Entry, Outbox};
use crate::client::Client;
use crate::encode::Item;
use crate::interpreter::{ask, exception};
use crate::lock::lock;
use crate::wait::{Block, blocking, seconds};

/// How long one stream may keep the handler's thread while another is ready to continue.
const TIME_SLICE: Duration = Duration::from_millis(2);

#[pyclass(frozen, module = "brokerd._native")]
pub struct Handler {
    inner: brokerd_client::Handler,
    client: Py<Client>,
    count: usize,
    delay: Duration,
    backlog: Arc<Backlog>,
    /// The state of each open sequence.
    states: Mutex<HashMap<String, Py<PyDict>>>,
}

impl Handler {
    /// The state of a step's sequence. The earlier state is returned too, so that it is dropped
    /// outside the lock.
    fn state_for(&self, py: Python<'_>, step: &Step) -> (Py<PyDict>, Option<Py<PyDict>>) {
        let (fresh, mut states) = (PyDict::new(py).unbind(), lock(&self.states));
        let old = states.remove(&step.sequence);
        let state = old.as_ref().filter(|_| !step.start).map_or(fresh, |old| old.clone_ref(py));
        if !step.end {
            states.insert(step.sequence.clone(), state.clone_ref(py));
        }
        (state, old)
    }

    fn drop_state(&self, sequence: &str) {
        let state = lock(&self.states).remove(sequence);
        drop(state);
    }

    fn begin(this: &Py<Self>, py: Python<'_>, request: Message, responder: Responder) -> Call {
        Call {
            headers: request.headers().map(|(name, value)| (name.into(), value.into())).collect(),
            state: responder.step().map(|step| this.get().state_for(py, step).0),
            request: Mutex::new(Some(request)),
            responder,
            handler: this.clone_ref(py),
            outbox: Outbox::new(&this.get().backlog),
            has_ended: AtomicBool::new(false),
            slice_began: Mutex::new(Instant::now()),
        }
    }
}

#[pymethods]
impl Handler {
    #[new]
    fn new(
        py: Python<'_>,
        service: &Service,
        count: usize,
        delay: f64,
        sequence_idle: f64,
        about: &str,
    ) -> PyResult<Self> {
        let delay = seconds("batch_delay", delay)?;
        let options = ServeOptions::new()
            .sequence_idle(seconds("sequence_idle", sequence_idle)?)
            .about(about);
        let inner = ask(py, || service.inner.handler_with(&options))?;
        let client = service.client.clone_ref(py);
        let backlog = Arc::new(Backlog::new(client.get().inner.budget()));
        Ok(Self { inner, client, count, delay, backlog, states: Mutex::default() })
    }

    /// New calls, which may be none; the number of a paused one that can go on; or `None` once
    /// the handler has been retired, or has drained.
    fn work(slf: &Bound<'_, Self>, block: Block) -> PyResult<Py<PyAny>> {
        let this = slf.clone().unbind();
        let next = async move {
            let Self { inner, count, delay, .. } = this.get();
            Ok((inner.work_async(*count, *delay).await, this))
        };
        block.run(slf.get().client.bind(slf.py()), next, |py, (work, this)| match work {
            Ok(Work::Requests(requests)) => {
                let begin = |(request, responder)| Self::begin(&this, py, request, responder);
                requests.into_iter().map(begin).collect::<Vec<_>>().into_py_any(py)
            }
            Ok(Work::Resume(number)) => number.into_py_any(py),
            Ok(other) => {
                if let Work::Expired(sequence) = other {
                    this.get().drop_state(&sequence);
                }
                Vec::<Call>::new().into_py_any(py)
            }
            Err(error) if matches!(error.kind(), ErrorKind::ShutDown | ErrorKind::Stale) => {
                Ok(py.None())
            }
            Err(error) => Err(exception(py, &error)),
        })
    }

    /// Up to `count` of the calls that wait now.
    fn admit(slf: &Bound<'_, Self>, count: usize) -> PyResult<Vec<Call>> {
        let (py, this) = (slf.py(), slf.get());
        let requests = blocking(this.client.bind(py), this.inner.admit_async(count))?;
        // Before the calls begin, since one of them may start an expired sequence again.
        while let Some(sequence) = this.inner.take_expired() {
            this.drop_state(&sequence);
        }
        let begin = |(request, responder)| Self::begin(slf.as_unbound(), py, request, responder);
        Ok(requests.into_iter().map(begin).collect())
    }

    fn has_resumable(&self) -> bool {
        self.inner.has_resumable()
    }

    /// The number of the next call to be cancelled.
    fn cancelled(slf: &Bound<'_, Self>, block: Block) -> PyResult<Py<PyAny>> {
        let this = slf.clone().unbind();
        let next = async move { this.get().inner.cancelled_async().await };
        block.run(slf.get().client.bind(slf.py()), next, |py, number| number.into_py_any(py))
    }

    fn drain(&self, grace: f64) -> PyResult<()> {
        seconds("grace", grace).map(|grace| self.inner.drain(grace))
    }

    fn retire(&self) {
        self.inner.retire();
    }
}

/// The announcement of a handler to come.
#[pyclass(frozen, module = "brokerd._native")]
pub struct Loading(Mutex<Option<brokerd_client::Loading>>);

#[pymethods]
impl Loading {
    #[new]
    fn new(py: Python<'_>, service: &Service) -> PyResult<Self> {
        Ok(Self(Mutex::new(Some(ask(py, || service.inner.loading())?))))
    }

    fn end(&self) {
        lock(&self.0).take();
    }
}

/// What a handler can know about the call that it serves.
#[pyclass(frozen, module = "brokerd")]
pub struct Call {
    responder: Responder,
    handler: Py<Handler>,
    request: Mutex<Option<Message>>,
    headers: Vec<(String, String)>,
    /// A dictionary that lasts as long as the request's sequence, if it is in one.
    #[pyo3(get)]
    state: Option<Py<PyDict>>,
    outbox: Outbox,
    /// Whether its end has been sent, or waits in the outbox.
    has_ended: AtomicBool,
    slice_began: Mutex<Instant>,
}

impl Call {
    fn client(&self) -> &Py<Client> {
        &self.handler.get().client
    }

    fn finish(&self, entry: Entry) {
        if !self.has_ended.swap(true, Ordering::Relaxed) {
            self.outbox.push(entry);
        }
    }

    /// Drops what waits behind a response that could not be sent, since the caller would see a gap.
    /// The call is reopened, so that the failure can be sent as its end.
    fn abandon_responses(&self) {
        self.outbox.clear();
        self.has_ended.store(false, Ordering::Relaxed);
    }

    /// Whether this call has used up its time slice while another waits. In an event loop, other
    /// tasks cannot be seen from here, so one is assumed to wait.
    #[inline]
    fn should_yield(&self, block: Block) -> bool {
        let (now, mut began) = (Instant::now(), lock(&self.slice_began));
        now - *began >= TIME_SLICE && {
            *began = now;
            block == Block::Later || self.handler.get().inner.has_resumable()
        }
    }

    #[inline]
    fn flush(slf: &Bound<'_, Self>, may_yield: bool, block: Block) -> PyResult<Py<PyAny>> {
        let this = slf.clone().unbind();
        let flushed = async move {
            let this = this.get();
            let flushed = this.outbox.flush(&this.responder).await;
            let flushed = flushed.inspect_err(|_| this.abandon_responses());
            Ok(flushed? && !(may_yield && this.should_yield(block)))
        };
        block.run(slf.get().client().bind(slf.py()), flushed, |py, all| all.into_py_any(py))
    }
}

#[pymethods]
impl Call {
    /// The caller's label for the request, as a string. It may be empty.
    #[getter]
    fn request_id(&self) -> &str {
        self.responder.request_id()
    }

    /// The headers of the request.
    #[getter]
    fn headers<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        (&self.headers).into_py_dict(py)
    }

    /// The id of the request's sequence, as a string, if it is in one.
    #[getter]
    fn sequence_id(&self) -> Option<&str> {
        self.responder.step().map(|step| step.sequence.as_str())
    }

    /// Whether the request opens its sequence.
    #[getter]
    fn sequence_start(&self) -> bool {
        self.responder.step().is_some_and(|step| step.start)
    }

    /// Whether the request closes its sequence.
    #[getter]
    fn sequence_end(&self) -> bool {
        self.responder.step().is_some_and(|step| step.end)
    }

    /// The seconds until the call's deadline, if it has one.
    #[getter]
    fn time_left(&self) -> Option<f64> {
        let left = |deadline: Instant| deadline.saturating_duration_since(Instant::now());
        self.responder.deadline().map(|deadline| left(deadline).as_secs_f64())
    }

    /// Whether nobody will read another response. A long computation can look, and stop.
    #[getter]
    fn cancelled(&self) -> bool {
        self.responder.is_cancelled()
    }

    /// End the call early, as one of a batch that is finished before the others.
    fn end(&self) {
        self.finish(Entry::End);
    }

    #[getter]
    fn _number(&self) -> u64 {
        self.responder.number()
    }

    #[getter]
    fn _has_ended(&self) -> bool {
        self.has_ended.load(Ordering::Relaxed)
    }

    /// Whether something waits to be sent.
    #[getter]
    fn _is_behind(&self) -> bool {
        !self.outbox.is_empty()
    }

    fn _take_request(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let request = lock(&self.request).take();
        value(py, self.client(), request.ok_or_else(|| PyValueError::new_err("it has been taken"))?)
    }

    /// Sends a response. False if the job has to pause, and then to flush.
    fn _send(
        slf: &Bound<'_, Self>,
        response: &Bound<'_, PyAny>,
        is_last: bool,
        block: Block,
    ) -> PyResult<Py<PyAny>> {
        let this = slf.get();
        let response = Item::encode(response, Envelope::new(), this.client())?;
        if this.has_ended.fetch_or(is_last, Ordering::Relaxed) {
            let text = "the call has ended, and nothing can be sent after its end";
            return Err(exception(slf.py(), &Error::new(ErrorKind::ShutDown, text)));
        }
        if let Err(error) = this.outbox.push_response(response, is_last) {
            this.abandon_responses();
            return Err(exception(slf.py(), &error));
        }
        Self::flush(slf, !is_last, block)
    }

    fn _flush(slf: &Bound<'_, Self>, block: Block) -> PyResult<Py<PyAny>> {
        Self::flush(slf, false, block)
    }

    /// Ends the call with a failure, unless it has ended. The next flush sends it.
    fn _fail(&self, message: String, detail: &[u8]) {
        self.finish(Entry::Failure { message, detail: detail.into() });
    }

    /// Has the handler's `work` give this call's number once it can go on.
    fn _pause(&self) {
        // If the connection has ended, `work` says so.
        let _ = self.responder.pause();
    }

    /// Gives the call up, unless its end has been sent, and frees what it has.
    fn _close(&self) {
        let _ = self.responder.give_up();
        self.has_ended.store(true, Ordering::Relaxed);
        self.outbox.clear();
        let request = lock(&self.request).take();
        drop(request);
    }
}
