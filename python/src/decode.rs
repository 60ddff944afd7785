//! From a message to a Python object, whose large buffers are views of the payload.

use std::ops::Range;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use brokerd_client::{Array, CopyOnWrite, Encoding, Error, ErrorKind, Handle, Message, Queue};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyTuple};

use crate::client::Client;
use crate::interpreter::{call, exception, imported};
use crate::memory::{Memory, Span};
use crate::refs::ContainedHolds;
use crate::wait::blocking;
use crate::{msgpack, pickled};

/// A view keeps its whole payload in the arena, and programs often keep only a small part of an
/// item, such as an image's label. So buffers below this size are copied.
const SMALL_BUFFER_BYTES: usize = 4 << 10;
/// For the same reason, a buffer is copied if another in its item is this many times larger.
const SMALL_BUFFER_RATIO: usize = 128;

/// Deserializes a payload. `writable` is for a consumer that owns it.
#[inline]
pub fn decode<'py>(
    py: Python<'py>,
    client: &Client,
    message: Message,
    writable: bool,
) -> PyResult<Bound<'py, PyAny>> {
    decode_as(py, client, message, Access::of(writable), |_, _| {})
}

/// The queue that a message has left for good. Knowing this does not keep the queue alive.
#[derive(Clone, Copy)]
pub struct GotFrom {
    queue: Handle,
    is_subscription: bool,
    is_named: bool,
}

impl GotFrom {
    #[inline]
    pub fn of(queue: &Queue) -> Self {
        let (is_subscription, is_named) = (queue.is_subscription(), queue.name().is_some());
        Self { queue: queue.handle(), is_subscription, is_named }
    }

    /// Deserializes the message. If that fails it becomes a dead letter, but not on an anonymous
    /// queue: that stands in for the standard one or serves a pool, and nobody would look there.
    #[inline]
    pub fn decode<'py>(
        self,
        client: &Bound<'py, Client>,
        message: Message,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, access) = (client.py(), Access::of(!self.is_subscription));
        let envelope = (self.is_named || self.is_subscription).then(|| message.envelope());
        decode_as(py, client.get(), message, access, |payload, error| {
            let (Some(envelope), reason) = (envelope, error.to_string()) else { return };
            let put = client.get().inner.put_dead_letter(self.queue, envelope, payload, &reason);
            let note = blocking(client, async { Ok(put.await) });
            let _ = error
                .add_note(py, note.unwrap_or_else(|it| format!("The message may be gone: {it}")));
        })
    }
}

/// A fetched value as an object, or a failure as its exception.
pub fn value_of<'py>(
    py: Python<'py>,
    client: &Client,
    value: Message,
) -> PyResult<Bound<'py, PyAny>> {
    let failure = value.failure();
    let object = decode_as(py, client, value, Access::Stored, |_, _| {});
    let Some(error) = failure else { return object };
    let revive = imported!(py, "brokerd._failures", "revive")?;
    Err(PyErr::from_value(call(revive, (error.kind().code(), error.message(), object.ok()))?))
}

#[derive(Clone, Copy, PartialEq)]
enum Access {
    /// The consumer has the payload to itself, and gets writable arrays.
    Owned,
    /// Others may read it, now or on a retry, so arrays are read-only.
    Shared,
    /// A stored value, also read-only. A copy would free no memory, so it is always read in place.
    Stored,
}

impl Access {
    fn of(writable: bool) -> Self {
        if writable { Self::Owned } else { Self::Shared }
    }
}

/// A failure is shown to `on_failure` with the payload, before that is let go.
#[inline]
fn decode_as<'py>(
    py: Python<'py>,
    client: &Client,
    message: Message,
    access: Access,
    on_failure: impl FnOnce(&[u8], &PyErr),
) -> PyResult<Bound<'py, PyAny>> {
    match message.encoding() {
        Encoding::PICKLE => unpickle(py, client, message, access, on_failure),
        Encoding::ARRAY => array(py, client, message, access, on_failure),
        Encoding::MSGPACK => {
            msgpack::decode(py, &message).inspect_err(|error| on_failure(&message, error))
        }
        _ => Ok(PyBytes::new(py, &message).into_any()),
    }
}

fn array<'py>(
    py: Python<'py>,
    client: &Client,
    message: Message,
    access: Access,
    on_failure: impl FnOnce(&[u8], &PyErr),
) -> PyResult<Bound<'py, PyAny>> {
    let array = match message.array() {
        Ok(array) => array,
        Err(error) => return Err(exception(py, &error)).inspect_err(|it| on_failure(&message, it)),
    };
    let (shape, dtype) = (PyTuple::new(py, array.shape())?, array.dtype().into_pyobject(py)?);
    let data = message.len() - array.data().len()..message.len();
    let (payload, memory) = split_into_views(client, message, &[data], access);
    let build = || call(imported!(py, "numpy", "ndarray")?, (shape, dtype, memory?.pop()));
    build().inspect_err(|error| on_failure(payload.bytes(), error))
}

fn unpickle<'py>(
    py: Python<'py>,
    client: &Client,
    mut message: Message,
    access: Access,
    on_failure: impl FnOnce(&[u8], &PyErr),
) -> PyResult<Bound<'py, PyAny>> {
    let (pickle, buffers) = match parts_of(py, &message) {
        Ok(parts) => parts,
        Err(error) => return Err(error).inspect_err(|it| on_failure(&message, it)),
    };
    // The queues and references in the item take their own holds as they are unpickled. The
    // message's holds end then, so that an array which keeps the payload does not keep those too.
    let _contained = ContainedHolds::new(client, message.take_contained());
    if buffers.is_empty() && pickle.len() < SMALL_BUFFER_BYTES {
        let item = call(imported!(py, "pickle", "loads")?, (PyBytes::new(py, &message[pickle]),));
        return item.inspect_err(|error| on_failure(&message, error));
    }
    let (payload, buffers) = split_into_views(client, message, &buffers, access);
    let pickle = Memory::new(payload.slice(pickle), false);
    let join = || call(imported!(py, "brokerd._codec", "join")?, (pickle, buffers?));
    join().inspect_err(|error| on_failure(payload.bytes(), error))
}

/// Deserializes a payload that has come in pieces.
#[pyfunction]
pub fn decode_copy<'py>(
    payload: &Bound<'py, PyBytes>,
    encoding: u8,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, bytes) = (payload.py(), payload.as_bytes());
    match Encoding(encoding) {
        Encoding::PICKLE => unpickle_copy(py, bytes),
        Encoding::ARRAY => {
            let array = Array::decode(bytes)
                .ok_or_else(|| PyValueError::new_err("the payload is no array"))?;
            let memory = Memory::new(Span::copy_of(array.data())?, true);
            call(
                imported!(py, "numpy", "ndarray")?,
                (PyTuple::new(py, array.shape())?, array.dtype(), memory),
            )
        }
        _ => Ok(payload.clone().into_any()),
    }
}

/// Deserializes a pickled item that is not in the arena. Its buffers are writable copies.
pub fn unpickle_copy<'py>(py: Python<'py>, payload: &[u8]) -> PyResult<Bound<'py, PyAny>> {
    let (pickle, buffers) = parts_of(py, payload)?;
    let copy = |range: Range<usize>| Ok(Memory::new(Span::copy_of(&payload[range])?, true));
    let buffers = buffers.into_iter().map(copy).collect::<PyResult<Vec<_>>>()?;
    call(imported!(py, "brokerd._codec", "join")?, (copy(pickle)?, buffers))
}

#[inline]
fn parts_of(py: Python<'_>, payload: &[u8]) -> PyResult<(Range<usize>, Vec<Range<usize>>)> {
    pickled::parts(payload).ok_or_else(|| {
        let text = format!("the payload of {} bytes is not a pickled item", payload.len());
        exception(py, &Error::new(ErrorKind::Encoding, text))
    })
}

/// What keeps a payload for Python's views. The fields are dropped in this order.
struct PayloadOwner {
    private: Option<CopyOnWrite>,
    message: Message,
    _pin: Option<PinnedBytes>,
}

/// The whole payload, and a view or a copy of each of its `buffers`.
///
/// Libraries such as torch write even to a read-only buffer, so a payload that others can read is
/// viewed through a copy-on-write mapping.
#[allow(unsafe_code)]
fn split_into_views(
    client: &Client,
    message: Message,
    buffers: &[Range<usize>],
    access: Access,
) -> (Span, PyResult<Vec<Memory>>) {
    let largest = buffers.iter().map(Range::len).max().unwrap_or(0);
    let (writable, is_stored) = (access == Access::Owned, access == Access::Stored);
    let small = SMALL_BUFFER_BYTES.max(if is_stored { 0 } else { largest / SMALL_BUFFER_RATIO });
    let pin =
        (largest >= small && !is_stored).then(|| PinnedBytes::new(client, &message)).flatten();
    let may_keep = largest >= small && (is_stored || pin.is_some());
    // SAFETY: `PayloadOwner` drops it before the message, which is then not written to.
    let private = (may_keep && message.is_shared()).then(|| unsafe { message.copy_on_write() });
    let private = private.flatten();
    let in_place = may_keep && (private.is_some() || !message.is_shared());
    // SAFETY: neither moves its bytes, since `make_mut` is called only where it copies nothing.
    let (payload, _) = unsafe {
        Span::of(PayloadOwner { private, message, _pin: pin }, |owner| match &mut owner.private {
            Some(private) => &raw mut **private,
            None if in_place => owner.message.make_mut(),
            None => ptr::from_ref::<[u8]>(&owner.message).cast_mut(),
        })
    };
    let memory = |range: &Range<usize>| {
        let span = match in_place && range.len() >= small {
            true => payload.slice(range.clone()),
            false => Span::copy_of(&payload.bytes()[range.clone()])?,
        };
        Ok(Memory::new(span, writable))
    };
    let buffers = buffers.iter().map(memory).collect();
    (payload, buffers)
}

/// Counts a payload among those that Python objects keep in the arena.
struct PinnedBytes {
    pinned: Arc<AtomicU64>,
    len: u64,
}

impl PinnedBytes {
    /// `None` if keeping the payload could leave producers without room.
    fn new(client: &Client, message: &Message) -> Option<Self> {
        let pin = Self { pinned: Arc::clone(&client.pinned), len: message.len() as u64 };
        let pinned = pin.pinned.fetch_add(pin.len, Ordering::Relaxed) + pin.len;
        // The daemon's flag covers all clients, but is stale if the message was sent before it was
        // asked for. This process's own count is always current.
        (!message.is_arena_tight() && pinned <= client.inner.budget() / 2).then_some(pin)
    }
}

impl Drop for PinnedBytes {
    fn drop(&mut self) {
        self.pinned.fetch_sub(self.len, Ordering::Relaxed);
    }
}
