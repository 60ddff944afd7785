//! How an operation waits: by blocking its thread, not at all, in an event loop, or as a greenlet.

use std::pin::{Pin, pin};
use std::task::{Context, Poll};
use std::time::Duration;

use brokerd_client::{ConnectOptions, Error, ErrorKind};
use pyo3::exceptions::{PyRuntimeWarning, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict};

use crate::client::Client;
use crate::interpreter::{attribute, call, exception, imported};
use crate::pending::{Notifier, Pending};

/// The main thread's longest sleep at first. A signal usually ends it, but one that goes to another
/// thread does not, and Python runs the handler only once the main thread wakes.
const SIGNAL_CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// The longest sleep of other threads, and of a main thread that has been idle for a while. There may
/// be so many that frequent wake-ups would be costly.
const LONG_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Asking whether this is the main thread runs Python code, so a wait first sleeps this often.
const SHORT_WAIT_SLEEPS: u32 = 3;

/// After so many sleeps, a main thread counts as idle.
const LONG_WAIT_SLEEPS: u32 = 20;

/// As the `block` of any operation, this makes it return a [`Pending`] for an event loop to drive.
#[pyclass(frozen, module = "brokerd._native")]
pub struct Later;

#[pymethods]
impl Later {
    #[new]
    fn new() -> Self {
        Self
    }
}

/// The `block` argument.
#[derive(Clone, Copy, PartialEq)]
pub enum Block {
    Yes,
    No,
    Later,
}

impl FromPyObject<'_, '_> for Block {
    type Error = PyErr;

    fn extract(block: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if !block.is_exact_instance_of::<PyBool>() && block.is_exact_instance_of::<Later>() {
            return Ok(Self::Later);
        }
        Ok(if block.is_truthy()? { Self::Yes } else { Self::No })
    }
}

impl Block {
    /// The limit on the wait. As in the standard library, a negative timeout has already passed.
    #[inline]
    pub fn limit(self, timeout: Option<f64>) -> PyResult<Option<Duration>> {
        match timeout {
            _ if self == Self::No => Ok(Some(Duration::ZERO)),
            None | Some(f64::INFINITY) => Ok(None),
            Some(..0.0) => Ok(Some(Duration::ZERO)),
            Some(timeout) => seconds("timeout", timeout).map(Some),
        }
    }

    /// Runs `future`, which waits for nothing but `client`, and has `finish` make its result.
    ///
    /// Signal handlers run between a sleep and the next poll, and a message is taken only in the
    /// poll that returns it. So a handler that raises loses no message.
    #[inline]
    pub fn run<T: 'static>(
        self,
        client: &Bound<'_, Client>,
        future: impl Future<Output = Result<T, Error>> + Send + 'static,
        finish: impl FnOnce(Python<'_>, T) -> PyResult<Py<PyAny>> + Send + 'static,
    ) -> PyResult<Py<PyAny>> {
        let py = client.py();
        let finish = |py: Python<'_>, outcome: Result<T, Error>| {
            finish(py, outcome.map_err(|error| exception(py, &error))?)
        };
        if self == Self::Later {
            let finished = async move {
                let outcome = future.await;
                Python::attach(|py| finish(py, outcome))
            };
            return Ok(Py::new(py, Pending::new(client.clone().unbind(), finished))?.into_any());
        }
        finish(py, Ok(blocking(client, future)?))
    }
}

/// Blocks this thread on `future`, which waits for nothing but `client`.
#[inline]
pub fn blocking<T>(
    client: &Bound<'_, Client>,
    future: impl Future<Output = Result<T, Error>>,
) -> PyResult<T> {
    let py = client.py();
    let outcome = wait(py, &client.get().inner, pin!(future), || Ok(None))?;
    outcome.map_err(|error| exception(py, &error))
}

/// Wraps a new connection, and has all of its waits release the GIL and heed signals.
pub fn adopt(client: brokerd_client::Client) -> Client {
    client.set_blocker(blocker);
    client.into()
}

/// Does the waiting of the client's calls that have no async form, such as opening a queue. If the
/// call is made on behalf of an operation with a timeout (see [`within`]), that timeout applies.
fn blocker(
    client: &brokerd_client::Client,
    future: Pin<&mut dyn Future<Output = ()>>,
) -> Result<(), Error> {
    Python::attach(|py| wait(py, client, future, || time_left(py)).map_err(|it| raise(py, it)))
}

/// Connects, while other threads or greenlets run.
pub fn connect(py: Python<'_>, options: ConnectOptions) -> PyResult<Client> {
    fn switch() -> Result<(), Error> {
        Python::attach(|py| {
            let let_others_run = imported!(py, "brokerd._greenlets", "let_others_run");
            let_others_run.and_then(|it| call(it, ())).map_err(|error| raise(py, error))?;
            check_interrupt()
        })
    }
    let connected = match is_greenlet(py)? {
        true => options.interrupt(switch).connect(),
        false => py.detach(|| options.interrupt(check_interrupt).connect()),
    };
    connected.map(adopt).map_err(|error| exception(py, &error))
}

/// Lets a signal or a timeout end the wait for a daemon's first answer.
pub fn check_interrupt() -> Result<(), Error> {
    Python::attach(|py| {
        let checked = py.check_signals().and_then(|()| time_left(py));
        checked.map(drop).map_err(|error| raise(py, error))
    })
}

/// Leaves an exception set, for [`exception`] to find once the client has returned.
fn raise(py: Python<'_>, error: PyErr) -> Error {
    error.restore(py);
    Error::new(ErrorKind::Cancelled, "the wait was interrupted")
}

fn time_left(py: Python<'_>) -> PyResult<Option<f64>> {
    call(imported!(py, "brokerd._opening", "time_left")?, ())?.extract()
}

/// Runs `prepare`, which may have to connect or open a queue, as a part of an operation that fails
/// with `kind` when its time is up. Returns what is left of the timeout too.
#[cold]
pub fn within<'py>(
    timeout: Option<Duration>,
    kind: ErrorKind,
    prepare: &Bound<'py, PyAny>,
) -> PyResult<(Bound<'py, PyAny>, Option<Duration>)> {
    let within = imported!(prepare.py(), "brokerd._opening", "within")?;
    let args = (timeout.map(|timeout| timeout.as_secs_f64()), kind.code(), prepare);
    let (prepared, left) = call(within, args)?.extract()?;
    Ok((prepared, Block::Yes.limit(left)?))
}

/// `time_left` limits each sleep, and ends the wait by raising.
#[inline]
fn wait<F: Future + ?Sized>(
    py: Python<'_>,
    client: &brokerd_client::Client,
    mut future: Pin<&mut F>,
    time_left: impl Fn() -> PyResult<Option<f64>>,
) -> PyResult<F::Output> {
    let (mut interval, mut sleeps) = (SIGNAL_CHECK_INTERVAL, 0u32);
    // `Err(None)` leaves the blocking wait, because the caller turns out to be a greenlet.
    let blocked = client.block_on_with(future.as_mut(), |sleep| -> Result<(), Option<PyErr>> {
        if sleeps == 0 && is_greenlet(py)? {
            return Err(None);
        }
        let longest = Block::Yes.limit(time_left()?)?.map_or(interval, |left| left.min(interval));
        py.detach(|| sleep(longest));
        sleeps = sleeps.saturating_add(1);
        if sleeps == LONG_WAIT_SLEEPS || sleeps == SHORT_WAIT_SLEEPS && !is_main_thread(py)? {
            interval = LONG_CHECK_INTERVAL;
        }
        if let Some(warning) = (sleeps > SHORT_WAIT_SLEEPS).then(|| client.take_warning()).flatten()
        {
            call(imported!(py, "warnings", "warn")?, (warning, py.get_type::<PyRuntimeWarning>()))?;
        }
        // Running Python code also raises an exception that another thread has sent to this one.
        if sleeps >= SHORT_WAIT_SLEEPS
            && let Some(count) = call(imported!(py, "brokerd._threads", "count")?, ())?.extract()?
        {
            client.set_threads(count);
        }
        Ok(py.check_signals()?)
    });
    match blocked {
        Ok(output) => Ok(output),
        Err(Some(error)) => Err(error),
        Err(None) => wait_as_greenlet(py, client, future, &time_left),
    }
}

/// Whether this is a greenlet of gevent's, which must let others run while it waits.
#[inline]
fn is_greenlet(py: Python<'_>) -> PyResult<bool> {
    let modules = imported!(py, "sys", "modules")?.cast::<PyDict>()?;
    Ok(modules.contains(intern!(py, "gevent.monkey"))?
        && call(imported!(py, "brokerd._greenlets", "can_switch")?, ())?.is_truthy()?)
}

/// Waits by switching to other greenlets. A switch copies this stack to the heap and reuses its
/// place, so nothing that another greenlet uses may point into it. It also needs the GIL.
#[cold]
fn wait_as_greenlet<F: Future + ?Sized>(
    py: Python<'_>,
    client: &brokerd_client::Client,
    mut future: Pin<&mut F>,
    time_left: &dyn Fn() -> PyResult<Option<f64>>,
) -> PyResult<F::Output> {
    let driver_for = imported!(py, "brokerd._greenlets", "driver_for")?;
    let driver = call(driver_for, (Client::from(client.clone()),))?;
    let (key, waker) =
        driver.getattr(intern!(py, "notifier"))?.cast::<Notifier>()?.get().new_waker();
    let sleep = driver.getattr(intern!(py, "sleep"))?;
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Ok(output);
        }
        call(&sleep, (key, time_left()?))?;
    }
}

#[cold]
fn is_main_thread(py: Python<'_>) -> PyResult<bool> {
    let main = call(imported!(py, "threading", "main_thread")?, ())?;
    attribute(&main, intern!(py, "ident"))?.eq(call(imported!(py, "threading", "get_ident")?, ())?)
}

/// The result of an operation that has none.
pub fn nothing(py: Python<'_>, (): ()) -> PyResult<Py<PyAny>> {
    Ok(py.None())
}

/// The duration that the argument `name` gives in seconds.
pub fn seconds(name: &str, value: f64) -> PyResult<Duration> {
    /// A century, which the daemon can still add to its clock.
    const FOR_EVER: f64 = 100.0 * 365.0 * 86_400.0;
    if value >= 0.0 {
        return Ok(Duration::from_secs_f64(value.min(FOR_EVER)));
    }
    Err(PyValueError::new_err(format!("{name} must be 0 or more seconds, not {value}")))
}
