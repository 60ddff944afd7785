//! The base class of `brokerd.Queue`: the calls that move items, with no Python frame in between.
#![allow(clippy::too_many_arguments, reason = "these are Python's keyword arguments")]

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use brokerd_client::{Batch, Error, ErrorKind, Outgoing, Select};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList, PyTuple};
use pyo3::{IntoPyObjectExt, intern};

use crate::decode::GotFrom;
use crate::encode::{Item, envelope};
use crate::handle::Handle;
use crate::interpreter::{ask, call, exception, imported};
use crate::loan;
use crate::lock::lock;
use crate::message::{Claim, Message};
use crate::wait::{Block, blocking, nothing, seconds, within};

/// `bytes` up to this length are put as they are, with no [`Item`] made of them.
const SHORT_BYTES: usize = 4096;

/// Counts the forks and the calls of `connect`, after which a handle may have to be replaced.
static GENERATION: AtomicU64 = AtomicU64::new(0);

/// Makes every endpoint call its `_reopen` before its next operation.
#[pyfunction]
pub fn unbind_all() {
    GENERATION.fetch_add(1, Ordering::Relaxed);
}

/// A handle, and the timeout of the operation that it is for.
type Timed<'py> = (Bound<'py, Handle>, Option<Duration>);

/// One end of a queue. The subclass supplies `_reopen`, which binds a handle and returns it.
#[pyclass(subclass, frozen, generic, module = "brokerd._native")]
#[derive(Default)]
pub struct Endpoint {
    /// The handle, and the generation in which it was bound. Locked only while the GIL is held.
    bound: Mutex<Option<(Py<Handle>, u64)>>,
    has_put: AtomicBool,
}

impl Endpoint {
    #[inline]
    fn bound(&self) -> MutexGuard<'_, Option<(Py<Handle>, u64)>> {
        lock(&self.bound)
    }

    #[inline]
    pub fn handle<'py>(slf: &Bound<'py, Self>) -> PyResult<Bound<'py, Handle>> {
        Ok(Self::handle_within(slf, None, ErrorKind::TimedOut)?.0)
    }

    /// The handle, which is reopened if need be, and the rest of the timeout after that. If
    /// reopening uses up the timeout, this fails with `kind`.
    #[inline]
    pub fn handle_within<'py>(
        slf: &Bound<'py, Self>,
        timeout: Option<Duration>,
        kind: ErrorKind,
    ) -> PyResult<Timed<'py>> {
        if let Some((handle, generation)) = &*slf.get().bound()
            && *generation == GENERATION.load(Ordering::Relaxed)
        {
            return Ok((handle.bind(slf.py()).clone(), timeout));
        }
        let (handle, left) = within(timeout, kind, &slf.getattr(intern!(slf.py(), "_reopen"))?)?;
        Ok((handle.cast_into()?, left))
    }

    #[inline]
    fn for_get<'py>(
        slf: &Bound<'py, Self>,
        block: Block,
        timeout: Option<f64>,
    ) -> PyResult<Timed<'py>> {
        Self::handle_within(slf, block.limit(timeout)?, ErrorKind::Empty)
    }

    #[inline]
    fn for_put<'py>(
        slf: &Bound<'py, Self>,
        block: Block,
        timeout: Option<f64>,
        priority: i64,
    ) -> PyResult<Timed<'py>> {
        let (handle, timeout) = Self::handle_within(slf, block.limit(timeout)?, ErrorKind::Full)?;
        if priority != 0 && handle.get().queue.ignores_priority() {
            call(imported!(slf.py(), "brokerd._errors", "warn_of_priority")?, (slf,))?;
        }
        slf.get().has_put.store(true, Ordering::Relaxed);
        Ok((handle, timeout))
    }

    /// Takes one message, and has `finish` make the result.
    #[inline]
    fn take(
        slf: &Bound<'_, Self>,
        block: Block,
        timeout: Option<f64>,
        finish: impl FnOnce(Python<'_>, &Handle, brokerd_client::Message) -> PyResult<Py<PyAny>>
        + Send
        + 'static,
    ) -> PyResult<Py<PyAny>> {
        let (handle, timeout) = Self::for_get(slf, block, timeout)?;
        if block != Block::Later {
            let (py, from) = (slf.py(), handle.get());
            let message = match from.queue.get_direct() {
                Some(message) => message,
                None => blocking(from.client.bind(py), from.queue.get_async(timeout))?,
            };
            return finish(py, from, message);
        }
        let owned = handle.clone().unbind();
        let taken = async move { Ok((owned.get().queue.get_async(timeout).await?, owned)) };
        block.run(handle.get().client.bind(slf.py()), taken, |py, (message, handle)| {
            finish(py, handle.get(), message)
        })
    }
}

#[inline]
fn item_of(py: Python<'_>, from: &Handle, message: brokerd_client::Message) -> PyResult<Py<PyAny>> {
    GotFrom::of(&from.queue).decode(from.client.bind(py), message).map(Bound::unbind)
}

#[pymethods]
impl Endpoint {
    #[new]
    #[pyo3(signature = (*_args, **_keywords), text_signature = "(*args, **kwargs)")]
    fn new(_args: &Bound<'_, PyTuple>, _keywords: Option<&Bound<'_, PyDict>>) -> Self {
        Self::default()
    }

    fn _bind(&self, handle: Option<Py<Handle>>) {
        let generation = GENERATION.load(Ordering::Relaxed);
        *self.bound() = handle.map(|handle| (handle, generation));
    }

    fn _handle<'py>(slf: &Bound<'py, Self>) -> PyResult<Bound<'py, Handle>> {
        Self::handle(slf)
    }

    fn _has_put(&self) -> bool {
        self.has_put.load(Ordering::Relaxed)
    }

    /// Serialize `obj` and put it on the queue, or raise `queue.Full` if no room appears in time.
    ///
    /// The smallest `priority` leaves a priority queue first. The item stays hidden for `delay`
    /// seconds, and is dropped if it then waits for `ttl` seconds. `headers` maps strings to
    /// strings.
    #[pyo3(signature = (obj, block=Block::Yes, timeout=None, *, priority=0, delay=None, ttl=None, headers=None))]
    #[pyo3(
        text_signature = "($self, obj, block=True, timeout=None, *, priority=0, delay=None, ttl=None, headers=None)"
    )]
    fn put(
        slf: &Bound<'_, Self>,
        obj: &Bound<'_, PyAny>,
        block: Block,
        timeout: Option<f64>,
        priority: i64,
        delay: Option<f64>,
        ttl: Option<f64>,
        headers: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Py<PyAny>> {
        let (py, (handle, timeout)) = (slf.py(), Self::for_put(slf, block, timeout, priority)?);
        let is_plain = priority == 0 && delay.is_none() && ttl.is_none() && headers.is_none();
        // For a few bytes, making an item would cost as much as the put.
        if let Ok(bytes) = obj.cast_exact::<PyBytes>().map(|bytes| bytes.as_bytes())
            && bytes.len() <= SHORT_BYTES
            && is_plain
            && block != Block::Later
        {
            let to = handle.get();
            if !to.queue.put_direct(&bytes) {
                blocking(to.client.bind(py), to.queue.put_async(bytes, timeout))?;
            }
            return Ok(py.None());
        }
        let item = Item::for_put(obj, envelope(priority, delay, ttl, headers)?, &handle, timeout)?;
        if block != Block::Later
            && item.size() <= SHORT_BYTES
            && handle.get().queue.put_direct(&item)
        {
            return Ok(py.None());
        }
        let owned = handle.clone().unbind();
        let put = async move { owned.get().queue.put_async(item, timeout).await };
        block.run(handle.get().client.bind(slf.py()), put, nothing)
    }

    /// Put `items` in order, with no other producer's between them.
    ///
    /// If time runs out or it fails, the exception's `count` says how many of the first went in.
    #[pyo3(signature = (items, block=Block::Yes, timeout=None, *, priority=0, delay=None, ttl=None, headers=None))]
    #[pyo3(
        text_signature = "($self, items, block=True, timeout=None, *, priority=0, delay=None, ttl=None, headers=None)"
    )]
    fn put_many(
        slf: &Bound<'_, Self>,
        items: &Bound<'_, PyAny>,
        block: Block,
        timeout: Option<f64>,
        priority: i64,
        delay: Option<f64>,
        ttl: Option<f64>,
        headers: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Py<PyAny>> {
        let py = slf.py();
        let (handle, timeout) = Self::for_put(slf, block, timeout, priority)
            .map_err(|error| with_count(py, error, 0))?;
        let (client, envelope) = (&handle.get().client, envelope(priority, delay, ttl, headers)?);
        let items = call(&py.get_type::<PyList>(), (items,))?.cast_into::<PyList>()?;
        let items = items.iter().map(|obj| Item::for_put(&obj, envelope.clone(), &handle, timeout));
        let (items, owned) = (items.collect::<PyResult<Vec<_>>>()?, handle.clone().unbind());
        let total = items.len();
        let put = async move { Ok(owned.get().queue.put_many_async(&items, timeout).await) };
        block.run(client.bind(py), put, move |py, outcome| match outcome {
            Ok(count) if count == total => Ok(py.None()),
            Ok(count) => {
                let text = format!("only the first {count} of {total} items found room in time");
                Err(with_count(py, exception(py, &Error::new(ErrorKind::Full, text)), count))
            }
            Err(error) => Err(with_count(py, exception(py, &error), error.count())),
        })
    }

    /// Borrows the memory for `obj`, whose blanks are then filled in place.
    #[pyo3(signature = (obj, block, timeout, *, priority=0, delay=None, ttl=None, headers=None))]
    fn _loan(
        slf: &Bound<'_, Self>,
        obj: &Bound<'_, PyAny>,
        block: Block,
        timeout: Option<f64>,
        priority: i64,
        delay: Option<f64>,
        ttl: Option<f64>,
        headers: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Py<PyAny>> {
        let (handle, timeout) = Self::for_put(slf, block, timeout, priority)?;
        let item = Item::for_queue(obj, envelope(priority, delay, ttl, headers)?, &handle)?;
        loan::borrow(&handle, item, block, timeout)
    }

    /// Remove and return the next item, or raise `queue.Empty` if none comes in time.
    #[pyo3(signature = (block=Block::Yes, timeout=None))]
    #[pyo3(text_signature = "($self, block=True, timeout=None)")]
    fn get(slf: &Bound<'_, Self>, block: Block, timeout: Option<f64>) -> PyResult<Py<PyAny>> {
        Self::take(slf, block, timeout, item_of)
    }

    /// Like `get`, but return a `Message`, which has the item's headers too.
    #[pyo3(signature = (block=Block::Yes, timeout=None))]
    #[pyo3(text_signature = "($self, block=True, timeout=None)")]
    fn get_message(
        slf: &Bound<'_, Self>,
        block: Block,
        timeout: Option<f64>,
    ) -> PyResult<Py<PyAny>> {
        Self::take(slf, block, timeout, |py, from, message| {
            Message::new(py, from, message, Some(GotFrom::of(&from.queue))).into_py_any(py)
        })
    }

    /// Remove and return up to `count` items: by default whatever is there, once there is anything.
    ///
    /// With `linger`, wait for more until the oldest has been queued for that many seconds. With
    /// `exact`, wait for all `count`; a shorter rest at the end of the queue or of an epoch stays
    /// queued and raises `ShortBatch`, unless `allow_short`. A timeout takes nothing.
    #[pyo3(signature = (count, block=Block::Yes, timeout=None, *, exact=false, allow_short=false, linger=None))]
    #[pyo3(
        text_signature = "($self, count, block=True, timeout=None, *, exact=False, allow_short=False, linger=None)"
    )]
    fn get_many(
        slf: &Bound<'_, Self>,
        count: i64,
        block: Block,
        timeout: Option<f64>,
        exact: bool,
        allow_short: bool,
        linger: Option<f64>,
    ) -> PyResult<Py<PyAny>> {
        let (handle, timeout) = Self::for_get(slf, block, timeout)?;
        let (batch, owned) = (batch(count, exact, allow_short, linger)?, handle.clone().unbind());
        let taken =
            async move { Ok((owned.get().queue.get_many_async(batch, timeout).await?, owned)) };
        block.run(handle.get().client.bind(slf.py()), taken, |py, (messages, handle)| {
            let (items, mut failure) = (PyList::empty(py), None);
            for message in messages {
                match item_of(py, handle.get(), message) {
                    Ok(item) => items.append(item)?,
                    Err(error) => drop(failure.get_or_insert(error)),
                }
            }
            let Some(error) = failure else { return items.into_py_any(py) };
            call(imported!(py, "brokerd._errors", "keep_rest")?, (error.value(py), items))?;
            Err(error)
        })
    }

    /// Take the next item as a `Claim`: it comes back unless it is acknowledged.
    ///
    /// With a `deadline` it also comes back after that many seconds, unless the claim is extended.
    #[pyo3(signature = (timeout=None, *, block=Block::Yes, deadline=None))]
    #[pyo3(text_signature = "($self, timeout=None, *, block=True, deadline=None)")]
    fn claim(
        slf: &Bound<'_, Self>,
        timeout: Option<f64>,
        block: Block,
        deadline: Option<f64>,
    ) -> PyResult<Py<PyAny>> {
        let (handle, timeout) = Self::for_get(slf, block, timeout)?;
        if block != Block::Later
            && deadline.is_none()
            && let Some(claim) = handle.get().queue.claim_direct()
        {
            return Claim::create(slf.py(), handle.get(), claim).map(Py::into_any);
        }
        let (queue, owned) = (claiming(handle.get(), deadline)?, handle.clone().unbind());
        let claimed = async move {
            let claim = queue.claim_async(timeout).await;
            owned.get().queue.catch_up(&queue);
            Ok((claim?, owned))
        };
        block.run(handle.get().client.bind(slf.py()), claimed, |py, (claim, handle)| {
            Claim::create(py, handle.get(), claim).map(Py::into_any)
        })
    }

    /// Take a batch as `get_many` does, but as a list of claims.
    #[pyo3(signature = (count, timeout=None, *, block=Block::Yes, deadline=None, exact=false, allow_short=false, linger=None))]
    #[pyo3(
        text_signature = "($self, count, timeout=None, *, block=True, deadline=None, exact=False, allow_short=False, linger=None)"
    )]
    fn claim_many(
        slf: &Bound<'_, Self>,
        count: i64,
        timeout: Option<f64>,
        block: Block,
        deadline: Option<f64>,
        exact: bool,
        allow_short: bool,
        linger: Option<f64>,
    ) -> PyResult<Py<PyAny>> {
        let (handle, timeout) = Self::for_get(slf, block, timeout)?;
        let (queue, owned) = (claiming(handle.get(), deadline)?, handle.clone().unbind());
        let batch = batch(count, exact, allow_short, linger)?;
        let claimed = async move {
            let claims = queue.claim_many_async(batch, timeout).await;
            owned.get().queue.catch_up(&queue);
            Ok((claims?, owned))
        };
        block.run(handle.get().client.bind(slf.py()), claimed, |py, (claims, handle)| {
            let claims = claims.into_iter().map(|claim| Claim::create(py, handle.get(), claim));
            claims.collect::<PyResult<Vec<_>>>()?.into_py_any(py)
        })
    }

    /// Return the next `count` messages, or as many as are ready. They stay queued.
    #[pyo3(signature = (count=1))]
    fn peek(slf: &Bound<'_, Self>, count: usize) -> PyResult<Vec<Message>> {
        let (py, handle) = (slf.py(), Self::handle(slf)?);
        let handle = handle.get();
        let messages = ask(py, || handle.queue.peek(count))?;
        Ok(messages.into_iter().map(|message| Message::new(py, handle, message, None)).collect())
    }
}

/// Gets from whichever queue has an item, and returns its position and the item.
#[pyfunction]
pub fn get_any(
    py: Python<'_>,
    handles: Vec<Py<Handle>>,
    block: Block,
    timeout: Option<f64>,
) -> PyResult<Py<PyAny>> {
    /// Each call makes a new `Select`, which would always favour its first queue. So the queues are
    /// rotated by one from call to call.
    static ROTATION: AtomicUsize = AtomicUsize::new(0);
    let (len, timeout) = (handles.len(), block.limit(timeout)?);
    let first = ROTATION.fetch_add(1, Ordering::Relaxed);
    let position = move |index: usize| first.wrapping_add(index) % len;
    let queues = (0..len).map(|index| handles[position(index)].get().queue.clone());
    let select = Select::new(queues).map_err(|error| exception(py, &error))?;
    let client = handles[0].get().client.clone_ref(py);
    let taken = async move {
        let taken = select.get_async(timeout).await;
        for (index, queue) in select.queues().iter().enumerate() {
            handles[position(index)].get().queue.catch_up(queue);
        }
        Ok((taken?, handles))
    };
    block.run(client.bind(py), taken, move |py, ((index, message), handles)| {
        (position(index), item_of(py, handles[position(index)].get(), message)?).into_py_any(py)
    })
}

/// Notes on the exception of a batch how many of its items went in.
fn with_count(py: Python<'_>, error: PyErr, count: usize) -> PyErr {
    error.value(py).setattr(intern!(py, "count"), count).map_or_else(|failure| failure, |()| error)
}

fn claiming(handle: &Handle, deadline: Option<f64>) -> PyResult<brokerd_client::Queue> {
    Ok(match deadline {
        Some(deadline) => handle.queue.with_claim_deadline(seconds("deadline", deadline)?),
        None => handle.queue.clone(),
    })
}

fn batch(count: i64, exact: bool, allow_short: bool, linger: Option<f64>) -> PyResult<Batch> {
    let Ok(count @ 1..) = usize::try_from(count) else {
        return Err(PyValueError::new_err(format!("count must be 1 or more, not {count}")));
    };
    match (exact, linger) {
        (true, Some(_)) => Err(PyValueError::new_err("a batch is either exact or has a linger")),
        (true, None) if allow_short => Ok(Batch::exactly_or_rest(count)),
        (true, None) => Ok(Batch::exactly(count)),
        (false, Some(linger)) => Ok(Batch::within(count, seconds("linger", linger)?)),
        (false, None) => Ok(Batch::up_to(count)),
    }
}
