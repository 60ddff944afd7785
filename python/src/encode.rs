//! From a Python object to a payload, which is copied once.

use std::hash::Hasher;
use std::ops::Range;
use std::sync::Mutex;
use std::time::Duration;

use brokerd_client::{Array, Encoding, Envelope, Outgoing};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyMapping, PyString, PyTuple};
use twox_hash::XxHash3_64;

use crate::client::Client;
use crate::handle::Handle;
use crate::interpreter::{ask, call, copying, exception, imported};
use crate::lock::lock;
use crate::refs::Ref;
use crate::source::Source;
use crate::wait::seconds;
use crate::{msgpack, pickled};

/// How many objects are looked at to see whether an item is plain data.
const PLAIN_OBJECTS: usize = 128;

/// `pickle.dumps` copies strings and `bytes`. Longer ones take the slower setup that avoids the
/// copy.
const PLAIN_BYTES: usize = 16 << 10;

/// How an object that is neither `bytes` nor an array is serialized.
#[derive(Clone, Copy, PartialEq)]
pub enum Pickling {
    Standard,
    /// With the functions and classes that its reader could not import.
    ByValue,
    /// As MessagePack, for readers in any language.
    Portable,
}

/// Whether a tensor that the program has put in shared memory stays shared, instead of being
/// copied.
#[derive(Clone, Copy)]
enum Sharing<'a, 'py> {
    Never,
    Always,
    /// That depends on the kind of queue, which the daemon is asked for only if it matters.
    On(&'a Bound<'py, Handle>),
}

/// A serialized object.
pub struct Item {
    envelope: Envelope,
    encoding: Encoding,
    body: Body,
}

enum Body {
    Bytes(PyBackedBytes),
    Parts(Parts),
}

#[derive(Default)]
struct Parts {
    head: Vec<u8>,
    /// What follows the head, and where.
    rest: Vec<(usize, Source)>,
    /// The queues and references inside the object, which stay held until the message holds them.
    contained: Vec<Py<PyAny>>,
}

impl Parts {
    fn of_buffer(buffer: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self { rest: vec![(0, Source::new(buffer)?)], ..Self::default() })
    }

    fn end(&self) -> usize {
        self.rest.last().map_or(self.head.len(), |(start, source)| start + source.len())
    }

    fn push(&mut self, start: usize, source: Source) -> PyResult<()> {
        // With sizes up to this, no sum or rounding of two can overflow.
        if start.max(source.len()) > usize::MAX / 4 {
            return Err(PyValueError::new_err("the item is too large"));
        }
        self.rest.push((start, source));
        Ok(())
    }
}

impl Item {
    /// Serializes `obj` for a put on `queue`, where a tensor in shared memory may stay shared.
    #[inline]
    pub fn for_queue(
        obj: &Bound<'_, PyAny>,
        envelope: Envelope,
        queue: &Bound<'_, Handle>,
    ) -> PyResult<Self> {
        Self::new(obj, Pickling::Standard, Sharing::On(queue), envelope, &queue.get().client)
    }

    /// The same, for a put that copies it. One that is too large may [travel in pieces](Self::fit).
    #[inline]
    pub fn for_put(
        obj: &Bound<'_, PyAny>,
        envelope: Envelope,
        queue: &Bound<'_, Handle>,
        timeout: Option<Duration>,
    ) -> PyResult<Self> {
        let (py, Handle { client, queue: inner, .. }) = (obj.py(), queue.get());
        let item = Self::for_queue(obj, envelope, queue)?;
        // A consumer of a named queue may be in any language, and a bound in bytes is meant.
        let may_split = item.is_oversize(client)
            && inner.name().is_none()
            && ask(py, || inner.info())?.max_bytes.is_none();
        if may_split { item.fit(py, client, timeout) } else { Ok(item) }
    }

    /// Whether it would leave the arena no room for anything else.
    #[inline]
    fn is_oversize(&self, client: &Py<Client>) -> bool {
        self.size() as u64 > client.get().inner.budget() / 8 * 7
    }

    /// Stores it in pieces, if those can spill, and returns an item that stands in for it.
    #[cold]
    fn fit(self, py: Python<'_>, client: &Py<Client>, timeout: Option<Duration>) -> PyResult<Self> {
        let inner = &client.get().inner;
        let arena = ask(py, || inner.status())?.arena;
        if arena.spilled_bytes + self.size() as u64 > arena.spill_size_bytes / 4 * 3 {
            return Ok(self);
        }
        let payload = PyBytes::new_with(py, self.size(), |out| {
            self.write_to(out);
            Ok(())
        })?;
        let arguments = (client, payload, self.encoding.0, timeout.map(|it| it.as_secs_f64()));
        let pieces = call(imported!(py, "brokerd._oversize", "Pieces")?, arguments)?;
        let mut item = Self::of_parts(serialize(&pieces, Pickling::Standard, Sharing::Never)?);
        item.set_envelope(py, self.envelope, client);
        if let (Body::Parts(new), Body::Parts(old)) = (&mut item.body, self.body) {
            new.contained.extend(old.contained);
        }
        Ok(item)
    }

    /// Serializes a call for an executor. As with the standard one, shared tensors stay shared.
    pub fn for_executor(obj: &Bound<'_, PyAny>, client: &Py<Client>) -> PyResult<Self> {
        let item = Self::new(obj, Pickling::Standard, Sharing::Always, Envelope::new(), client)?;
        if item.is_oversize(client) { item.fit(obj.py(), client, None) } else { Ok(item) }
    }

    /// Serializes a request or a response.
    #[inline]
    pub fn encode(
        obj: &Bound<'_, PyAny>,
        envelope: Envelope,
        client: &Py<Client>,
    ) -> PyResult<Self> {
        Self::new(obj, Pickling::Standard, Sharing::Never, envelope, client)
    }

    /// Serializes a stored value, or a task's arguments.
    pub fn encode_as(
        obj: &Bound<'_, PyAny>,
        pickling: Pickling,
        client: &Py<Client>,
    ) -> PyResult<Self> {
        Self::new(obj, pickling, Sharing::Never, Envelope::new(), client)
    }

    #[inline]
    fn new(
        obj: &Bound<'_, PyAny>,
        pickling: Pickling,
        sharing: Sharing<'_, '_>,
        envelope: Envelope,
        client: &Py<Client>,
    ) -> PyResult<Self> {
        if let Ok(bytes) = obj.cast_exact::<PyBytes>() {
            let body = Body::Bytes(bytes.clone().into());
            return Ok(Self { envelope, encoding: Encoding::RAW, body });
        }
        let mut item = Self::of_parts(match obj.cast_exact::<Encoded>() {
            Ok(encoded) => encoded.get().take()?,
            Err(_) => serialize(obj, pickling, sharing)?,
        });
        item.set_envelope(obj.py(), envelope, client);
        Ok(item)
    }

    #[inline]
    fn of_parts((encoding, parts): (Encoding, Parts)) -> Self {
        Self { envelope: Envelope::new(), encoding, body: Body::Parts(parts) }
    }

    /// Serializes for a pipe, where even `bytes` are pickled. It needs [an
    /// envelope](Self::set_envelope) before it can be put on a queue, as do the next two.
    pub fn for_pipe(obj: &Bound<'_, PyAny>) -> PyResult<Self> {
        serialize(obj, Pickling::Standard, Sharing::Always).map(Self::of_parts)
    }

    /// Like [`for_pipe`](Self::for_pipe), but a bare array is pickled too.
    pub fn pickled_for_pipe(obj: &Bound<'_, PyAny>) -> PyResult<Self> {
        let split_pickle = imported!(obj.py(), "brokerd._codec", "split_pickle")?;
        lay_out(&call(split_pickle, (obj, false, true))?).map(Self::of_parts)
    }

    /// The bytes of any buffer, as they are.
    pub fn of_buffer(buffer: &Bound<'_, PyAny>) -> PyResult<Self> {
        let body = match buffer.cast_exact::<PyBytes>() {
            Ok(bytes) => Body::Bytes(bytes.clone().into()),
            Err(_) => Body::Parts(Parts::of_buffer(buffer)?),
        };
        Ok(Self { envelope: Envelope::new(), encoding: Encoding::RAW, body })
    }

    /// Sets the envelope, and adds to it the encoding and what the message must hold.
    #[inline]
    pub fn set_envelope(&mut self, py: Python<'_>, envelope: Envelope, client: &Py<Client>) {
        let contained = self.contained().iter().filter_map(|it| handle_of(it.bind(py), client));
        self.envelope = contained.fold(envelope, Envelope::containing).encoding(self.encoding);
    }

    #[inline]
    fn contained(&self) -> &[Py<PyAny>] {
        match &self.body {
            Body::Bytes(_) => &[],
            Body::Parts(parts) => &parts.contained,
        }
    }

    /// Whether there is a queue or a reference inside the object.
    pub fn contains_handles(&self) -> bool {
        !self.contained().is_empty()
    }

    pub fn encoding(&self) -> Encoding {
        self.encoding
    }

    /// A hash of its bytes that goes on from `seed`.
    pub fn checksum(&self, seed: u64) -> u64 {
        let mut hasher = XxHash3_64::with_seed(seed);
        match &self.body {
            Body::Bytes(bytes) => hasher.write(bytes),
            Body::Parts(Parts { head, rest, .. }) => {
                hasher.write(head);
                rest.iter().for_each(|(_, source)| source.hash(&mut hasher));
            }
        }
        hasher.finish()
    }

    /// Copies the bytes out of the object, which may then change or be freed.
    pub fn detach(&mut self) {
        if self.as_slice().is_none() {
            let mut whole = vec![0; self.size()];
            self.write_to(&mut whole);
            if let Body::Parts(parts) = &mut self.body {
                (parts.head, parts.rest) = (whole, Vec::new());
            }
        }
    }

    /// Where the blanks are: the arrays of a loan, which are left unwritten for its caller to fill.
    pub fn blanks(&self) -> impl Iterator<Item = Range<usize>> {
        let rest = match &self.body {
            Body::Bytes(_) => &[][..],
            Body::Parts(parts) => &parts.rest,
        };
        let blanks = rest.iter().filter(|(_, source)| source.is_blank());
        blanks.map(|(start, source)| *start..start + source.len())
    }
}

impl Outgoing for Item {
    #[inline]
    fn size(&self) -> usize {
        match &self.body {
            Body::Bytes(bytes) => bytes.len(),
            Body::Parts(parts) => parts.end(),
        }
    }

    fn write_to(&self, out: &mut [u8]) {
        let blank: usize = self.blanks().map(|blank| blank.len()).sum();
        copying(out.len() - blank, || match &self.body {
            Body::Bytes(bytes) => out.copy_from_slice(bytes),
            Body::Parts(Parts { head, rest, .. }) => {
                let mut end = head.len();
                out[..end].copy_from_slice(head);
                for (start, source) in rest {
                    out[end..*start].fill(0);
                    source.write_to(&mut out[*start..]);
                    end = start + source.len();
                }
            }
        });
    }

    #[inline]
    fn as_slice(&self) -> Option<&[u8]> {
        match &self.body {
            Body::Bytes(bytes) => Some(bytes),
            Body::Parts(parts) => parts.rest.is_empty().then_some(&parts.head),
        }
    }

    #[inline]
    fn envelope(&self) -> &Envelope {
        &self.envelope
    }
}

/// Lets an item be sent without giving it up.
pub struct BorrowedItem<'i>(pub &'i Item);

impl Outgoing for BorrowedItem<'_> {
    fn size(&self) -> usize {
        self.0.size()
    }

    fn write_to(&self, out: &mut [u8]) {
        self.0.write_to(out);
    }

    fn as_slice(&self) -> Option<&[u8]> {
        self.0.as_slice()
    }

    fn envelope(&self) -> &Envelope {
        self.0.envelope()
    }
}

/// The handle that a message must hold for a queue or a reference inside it. One of another daemon
/// cannot be held through `client`, so only its pickled address travels.
fn handle_of(contained: &Bound<'_, PyAny>, client: &Py<Client>) -> Option<brokerd_client::Handle> {
    if let Ok(reference) = contained.cast::<Ref>() {
        return reference.get().known_to(client.get()).map(brokerd_client::Ref::handle);
    }
    let handle = contained.cast::<Handle>().ok()?.get();
    handle.client.is(client).then(|| handle.queue.handle())
}

fn serialize(
    obj: &Bound<'_, PyAny>,
    pickling: Pickling,
    sharing: Sharing<'_, '_>,
) -> PyResult<(Encoding, Parts)> {
    let py = obj.py();
    if pickling == Pickling::Portable && obj.get_type().name()? != "ndarray" {
        return Ok((Encoding::MSGPACK, Parts { head: msgpack::encode(obj)?, ..Parts::default() }));
    }
    if is_plain(obj, pickling, &mut { PLAIN_OBJECTS }) {
        let pickle = call(imported!(py, "pickle", "dumps")?, (obj, 5))?.cast_into::<PyBytes>()?;
        let pickle = pickle.as_bytes();
        let mut head = pickled::header(pickle.len(), [].into_iter(), pickle.len());
        head.extend_from_slice(pickle);
        return Ok((Encoding::PICKLE, Parts { head, ..Parts::default() }));
    }

    let sharing = match sharing {
        Sharing::Never => false.into_py_any(py),
        Sharing::Always => true.into_py_any(py),
        Sharing::On(queue) => queue.into_py_any(py),
    }?;
    let by_value = pickling == Pickling::ByValue;
    lay_out(&call(imported!(py, "brokerd._codec", "split")?, (obj, by_value, sharing))?)
}

/// Places the pieces that `brokerd._codec.split` has made of an object.
fn lay_out(split: &Bound<'_, PyAny>) -> PyResult<(Encoding, Parts)> {
    let py = split.py();
    let (first, second, third): (Bound<'_, PyAny>, Bound<'_, PyAny>, Bound<'_, PyAny>) =
        split.extract()?;
    if let Ok(dtype) = first.cast::<PyString>() {
        let head = Array::header(dtype.to_str()?, &second.extract::<Vec<usize>>()?);
        let mut parts =
            Parts { head: head.map_err(|error| exception(py, &error))?, ..Parts::default() };
        parts.push(parts.end(), Source::new(&third)?)?;
        return Ok((Encoding::ARRAY, parts));
    }

    let chunks = sources(first)?;
    let buffers =
        second.cast_into::<PyList>()?.iter().map(sources).collect::<PyResult<Vec<_>>>()?;
    let len = |pieces: &Vec<Source>| pieces.iter().map(Source::len).sum();
    let head = pickled::header(len(&chunks), buffers.iter().map(len), 0);
    let mut parts = Parts { head, rest: Vec::new(), contained: third.extract()? };
    for chunk in chunks {
        parts.push(parts.end(), chunk)?;
    }
    for pieces in buffers {
        let mut start = pickled::buffer_start(parts.end());
        for piece in pieces {
            parts.push(start, piece)?;
            start = parts.end();
        }
    }
    Ok((Encoding::PICKLE, parts))
}

/// The pieces of a pickle or a buffer, which is one part or a list of them.
fn sources(parts: Bound<'_, PyAny>) -> PyResult<Vec<Source>> {
    match parts.cast_exact::<PyList>() {
        Ok(list) => list.iter().map(|part| Source::new(&part)).collect(),
        Err(_) => Ok(vec![Source::new(&parts)?]),
    }
}

/// Whether `obj` is a little built-in data, for which setting up a pickler would be most of the
/// work.
fn is_plain(obj: &Bound<'_, PyAny>, pickling: Pickling, budget: &mut usize) -> bool {
    let Some(left) = budget.checked_sub(1) else { return false };
    *budget = left;
    if let Ok(tuple) = obj.cast_exact::<PyTuple>() {
        tuple.iter().all(|item| is_plain(&item, pickling, budget))
    } else if let Ok(list) = obj.cast_exact::<PyList>() {
        list.iter().all(|item| is_plain(&item, pickling, budget))
    } else if let Ok(dict) = obj.cast_exact::<PyDict>() {
        dict.iter().all(|(key, value)| {
            is_plain(&key, pickling, budget) && is_plain(&value, pickling, budget)
        })
    } else if obj.is_exact_instance_of::<PyString>() || obj.is_exact_instance_of::<PyBytes>() {
        obj.len().is_ok_and(|len| len <= PLAIN_BYTES)
    } else {
        obj.is_exact_instance_of::<PyInt>()
            || obj.is_exact_instance_of::<PyFloat>()
            || obj.is_exact_instance_of::<PyBool>()
            || obj.is_none()
            || (pickling == Pickling::Standard && is_function(obj))
    }
}

/// Unless it is pickled by value, a function is sent as its name, which needs no special pickler.
fn is_function(obj: &Bound<'_, PyAny>) -> bool {
    imported!(obj.py(), "types", "FunctionType")
        .is_ok_and(|function: &Bound<'_, PyAny>| obj.get_type().is(function))
}

/// An object that is serialized ahead of its one put, so that its size is known.
#[pyclass(frozen, module = "brokerd._native")]
pub struct Encoded {
    contents: Mutex<Option<(Encoding, Parts)>>,
    #[pyo3(get)]
    size: usize,
}

impl Encoded {
    fn take(&self) -> PyResult<(Encoding, Parts)> {
        let contents = lock(&self.contents).take();
        contents.ok_or_else(already_put)
    }
}

fn already_put() -> PyErr {
    PyValueError::new_err("the item has already been put")
}

#[pymethods]
impl Encoded {
    #[new]
    fn new(obj: &Bound<'_, PyAny>) -> PyResult<Self> {
        let contents = if obj.is_exact_instance_of::<PyBytes>() {
            (Encoding::RAW, Parts::of_buffer(obj)?)
        } else {
            serialize(obj, Pickling::Standard, Sharing::Always)?
        };
        Ok(Self { size: contents.1.end(), contents: Mutex::new(Some(contents)) })
    }

    /// Has the message hold a reference that is no part of the item.
    fn contain(&self, reference: Py<Ref>) -> PyResult<()> {
        let mut contents = lock(&self.contents);
        contents.as_mut().ok_or_else(already_put)?.1.contained.push(reference.into_any());
        Ok(())
    }
}

/// The envelope that the keyword arguments of a put describe.
#[inline]
pub fn envelope(
    priority: i64,
    delay: Option<f64>,
    ttl: Option<f64>,
    headers: Option<&Bound<'_, PyAny>>,
) -> PyResult<Envelope> {
    let mut envelope = Envelope::new().priority(priority);
    if let Some(delay) = delay {
        envelope = envelope.delay(seconds("delay", delay)?);
    }
    if let Some(ttl) = ttl {
        envelope = envelope.ttl(seconds("ttl", ttl)?);
    }
    if let Some(headers) = headers {
        let read = || headers.cast::<PyMapping>()?.items()?.extract::<Vec<(String, String)>>();
        let pairs = read().map_err(|_| {
            PyTypeError::new_err(format!("headers must map strings to strings, unlike {headers:?}"))
        })?;
        envelope = envelope.headers(pairs.iter().map(|(name, value)| (&**name, &**value)));
    }
    Ok(envelope)
}

/// An exception as a reason that any language can read, and details that bring it back in Python.
pub fn encode_failure(error: &Bound<'_, PyAny>, client: &Py<Client>) -> PyResult<(String, Item)> {
    let described = call(imported!(error.py(), "brokerd._failures", "describe")?, (error,))?;
    let (reason, details): (String, Bound<'_, PyAny>) = described.extract()?;
    Ok((reason, Item::encode_as(&details, Pickling::Standard, client)?))
}
