//! From a message to a Python object, whose large buffers are views of the payload.

use std::ops::Range;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use brokerd_client::{CopyOnWrite, Encoding, Error, ErrorKind, Message};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyTuple};

use crate::client::Client;
use crate::interpreter::{call, exception, imported};
use crate::memory::{Memory, Span};
use crate::refs::Arrival;
use crate::{msgpack, pickled};

/// People keep small pieces of results, so these are copied and pin nothing: buffers below this size,
const SMALL_BUFFER_BYTES: usize = 4 << 10;
/// and those that the largest in their message outweighs by this much.
const SMALL_BUFFER_RATIO: usize = 128;

/// Deserializes a payload. `writable` is for a consumer that owns it.
#[inline]
pub fn decode<'py>(
    py: Python<'py>,
    client: &Client,
    message: Message,
    writable: bool,
) -> PyResult<Bound<'py, PyAny>> {
    decode_as(py, client, message, if writable { Access::Owned } else { Access::Shared })
}

/// Deserializes a stored value. A copy would free nothing, so it is always read in place.
pub fn decode_stored<'py>(
    py: Python<'py>,
    client: &Client,
    value: Message,
) -> PyResult<Bound<'py, PyAny>> {
    decode_as(py, client, value, Access::Stored)
}

#[derive(Clone, Copy, PartialEq)]
enum Access {
    Owned,
    Shared,
    Stored,
}

#[inline]
fn decode_as<'py>(
    py: Python<'py>,
    client: &Client,
    message: Message,
    access: Access,
) -> PyResult<Bound<'py, PyAny>> {
    match message.encoding() {
        Encoding::PICKLE => unpickle(py, client, message, access),
        Encoding::ARRAY => array(py, client, message, access),
        Encoding::MSGPACK => msgpack::decode(py, &message),
        _ => Ok(PyBytes::new(py, &message).into_any()),
    }
}

fn array<'py>(
    py: Python<'py>,
    client: &Client,
    message: Message,
    access: Access,
) -> PyResult<Bound<'py, PyAny>> {
    let array = message.array().map_err(|error| exception(py, &error))?;
    let (shape, dtype) = (PyTuple::new(py, array.shape())?, array.dtype().into_pyobject(py)?);
    let data = message.len() - array.data().len()..message.len();
    let memory = lend(client, message, &[data], access)?.1.pop();
    call(imported!(py, "numpy", "ndarray")?, (shape, dtype, memory))
}

fn unpickle<'py>(
    py: Python<'py>,
    client: &Client,
    mut message: Message,
    access: Access,
) -> PyResult<Bound<'py, PyAny>> {
    let Some((pickle, buffers)) = pickled::parts(&message) else {
        let text = format!("the payload of {} bytes is not a pickled item", message.len());
        return Err(exception(py, &Error::new(ErrorKind::Encoding, text)));
    };
    // Unpickling takes holds of its own. These must last until then, and not as long as the views.
    let _contained = Arrival::new(client, message.take_contained());
    if buffers.is_empty() && pickle.len() < SMALL_BUFFER_BYTES {
        return call(imported!(py, "pickle", "loads")?, (PyBytes::new(py, &message[pickle]),));
    }
    let (payload, buffers) = lend(client, message, &buffers, access)?;
    let pickle = Memory::new(payload.slice(pickle), false);
    call(imported!(py, "brokerd._codec", "join")?, (pickle, buffers))
}

/// What keeps a payload for Python's views. The fields are dropped in this order.
struct Kept {
    private: Option<CopyOnWrite>,
    message: Message,
    _pin: Option<Pin>,
}

/// The whole payload, and a view or a copy of each of its `buffers`.
///
/// Libraries such as torch write even to a read-only buffer, so none may be the bytes that others read.
#[allow(unsafe_code)]
fn lend(
    client: &Client,
    message: Message,
    buffers: &[Range<usize>],
    access: Access,
) -> PyResult<(Span, Vec<Memory>)> {
    let largest = buffers.iter().map(Range::len).max().unwrap_or(0);
    let (writable, is_stored) = (access == Access::Owned, access == Access::Stored);
    let small = SMALL_BUFFER_BYTES.max(if is_stored { 0 } else { largest / SMALL_BUFFER_RATIO });
    let pin = (largest >= small && !is_stored).then(|| Pin::new(client, &message)).flatten();
    let may_keep = largest >= small && (is_stored || pin.is_some());
    // SAFETY: `Kept` drops it before the message, which is then not written to.
    let private = (may_keep && message.is_shared()).then(|| unsafe { message.copy_on_write() });
    let private = private.flatten();
    let in_place = may_keep && (private.is_some() || !message.is_shared());
    // SAFETY: neither moves its bytes, since `make_mut` is called only where it copies nothing.
    let (payload, _) = unsafe {
        Span::of(Kept { private, message, _pin: pin }, |kept| match &mut kept.private {
            Some(private) => &raw mut **private,
            None if in_place => kept.message.make_mut(),
            None => ptr::from_ref::<[u8]>(&kept.message).cast_mut(),
        })
    };
    let memory = |range: &Range<usize>| {
        let span = match in_place && range.len() >= small {
            true => payload.slice(range.clone()),
            false => Span::copy_of(&payload.bytes()[range.clone()])?,
        };
        Ok(Memory::new(span, writable))
    };
    let buffers = buffers.iter().map(memory).collect::<PyResult<_>>()?;
    Ok((payload, buffers))
}

/// Counts a payload among those that Python objects keep in the arena.
struct Pin {
    pinned: Arc<AtomicU64>,
    len: u64,
}

impl Pin {
    /// `None` if keeping the payload could leave producers without room.
    fn new(client: &Client, message: &Message) -> Option<Self> {
        let pin = Self { pinned: Arc::clone(&client.pinned), len: message.len() as u64 };
        let pinned = pin.pinned.fetch_add(pin.len, Ordering::Relaxed) + pin.len;
        // The daemon's word covers all clients, but for a message sent ahead it is as old as the offer.
        (!message.is_arena_tight() && pinned <= client.inner.budget() / 2).then_some(pin)
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.pinned.fetch_sub(self.len, Ordering::Relaxed);
    }
}
