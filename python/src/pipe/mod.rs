//! The transport under `brokerd.multiprocessing.Pipe`.
//!
//! Each message is one [frame](frames) on a real pipe or socket. So the kernel keeps the order,
//! counts the open ends, blocks a sender that is too far ahead and says when a read would not
//! block. A large message goes through a queue instead, and its frame only says which one it is. A
//! short frame whose reader is already waiting is [handed over](handoff) without the kernel.

mod frames;
mod handoff;

use std::collections::HashMap;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, SystemTime};

use brokerd_client::{Encoding, Envelope, ErrorKind, Message, Outgoing};
use brokerd_protocol::shared::spin::{Contention, SpinPolicy};
use pyo3::exceptions::{PyConnectionError, PyOSError};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use self::frames::Kind;
pub use self::handoff::HandoffSlots;
use crate::decode::{decode, unpickle_copy};
use crate::encode::{BorrowedItem, Item};
use crate::endpoint::Endpoint;
use crate::handle::Handle;
use crate::interpreter::{ask, call, exception, imported};
use crate::lock::lock;
use crate::pickled;
use crate::wait::blocking;

/// Below this size, two copies through the kernel cost less than a trip through the daemon.
const QUEUED_BYTES: usize = 32 << 10;

/// The frame of a queued message is padded, so that the kernel's buffer is full, and the sender
/// blocks, once about this many bytes are unread in the queue.
const BACKLOG_BYTES: usize = 8 << 20;

/// The padding is limited so that about this many messages fit, however large they are.
const BACKLOG_MESSAGES: usize = 4;

/// The header that has a queued message's id.
const ID_HEADER: &str = "brokerd-pipe";

/// A message is queued before its frame is written. If it takes this long to come, it is not there.
const QUEUE_TIMEOUT: Duration = Duration::from_secs(1);

/// What one direction of a pipe has beside the kernel's buffer.
#[derive(FromPyObject)]
struct Direction {
    queue: Py<Endpoint>,
    /// Its index among the handoff slots.
    slot: usize,
}

/// One end of a pipe. Its descriptor belongs to the `Connection`, which passes it to each call.
#[pyclass(frozen, module = "brokerd._native")]
pub struct PipeTransport {
    incoming: Direction,
    outgoing: Direction,
    slots: Py<HandoffSlots>,
    /// How many bytes the kernel buffers.
    capacity: usize,
    spin: Mutex<SpinPolicy>,
    /// Messages that were taken from the queue while looking for another, by id. Their senders have
    /// been overtaken, or were killed before they could write the frame.
    early: Mutex<HashMap<String, Message>>,
}

/// A message as it has arrived.
enum Received<'py> {
    Plain(Bound<'py, PyBytes>),
    WithBuffers(Bound<'py, PyBytes>),
    Queued(Bound<'py, Handle>, Message),
}

#[allow(unsafe_code)]
fn borrow(fd: &RawFd) -> BorrowedFd<'_> {
    assert!(*fd >= 0);
    // SAFETY: the `Connection` keeps it open during the call. If another thread closes it, the
    // system calls fail or reach another file, as with `os.read`, and no memory is affected.
    unsafe { BorrowedFd::borrow_raw(*fd) }
}

/// An id that no other sender's message has, even if a process id has been reused.
fn new_id() -> String {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
    let (process, count) = (std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed));
    format!("{time:016x}{process:08x}{count:08x}")
}

const ID_LEN: usize = 32;

impl PipeTransport {
    /// Sends `item` through the queue. False if the daemon has no room just now, or has gone: the
    /// caller then writes it out, so that a pipe never waits or fails where a standard one would
    /// not.
    fn send_queued(&self, py: Python<'_>, fd: BorrowedFd<'_>, item: &mut Item) -> PyResult<bool> {
        // Only a message in the daemon can hold the queues and references inside it.
        let must_queue = item.contains_handles();
        let timeout = (!must_queue).then_some(Duration::ZERO);
        let id = new_id();
        let mut put = || {
            let (handle, _) =
                Endpoint::handle_within(self.outgoing.queue.bind(py), timeout, ErrorKind::Full)?;
            let Handle { queue, client } = handle.get();
            item.set_envelope(py, Envelope::new().headers([(ID_HEADER, &*id)]), client);
            blocking(client.bind(py), queue.put_async(BorrowedItem(item), timeout))?;
            Ok(handle)
        };
        let handle = match put() {
            Ok(handle) => handle,
            Err(error) if !must_queue && is_refusal(py, &error)? => return Ok(false),
            Err(error) => return Err(error),
        };

        let share = item.size().min(BACKLOG_BYTES / BACKLOG_MESSAGES);
        let mut body = id.into_bytes();
        body.resize(ID_LEN + share * self.capacity / BACKLOG_BYTES, 0);
        self.write_frame(py, fd, Kind::Queued, &body).map(|()| true).inspect_err(|error| {
            if error.value(py).is_instance_of::<PyConnectionError>() {
                // Nobody will read the backlog. The pipe's own error matters more than this one's.
                let _ = ask(py, || handle.get().queue.purge());
            }
        })
    }

    fn write_frame(
        &self,
        py: Python<'_>,
        fd: BorrowedFd<'_>,
        kind: Kind,
        body: &[u8],
    ) -> PyResult<()> {
        let slot = self.slots.get().slot(self.outgoing.slot);
        if slot.offer(kind as i32, body) {
            return Ok(());
        }
        let written = frames::write(py, fd, kind, body);
        slot.redirect_reader();
        written
    }

    /// `None` if the frame's head already says that the message has more than `limit` bytes.
    fn read_frame<'py>(
        &self,
        py: Python<'py>,
        fd: BorrowedFd<'_>,
        limit: usize,
    ) -> PyResult<Option<(Kind, Bound<'py, PyBytes>)>> {
        // An answer often comes in less time than it takes to sleep and be woken.
        let (slot, mut policy) = (self.slots.get().slot(self.incoming.slot), *lock(&self.spin));
        let spin =
            |has_news: &dyn Fn() -> bool| _ = policy.spin(Contention::AT_A_DIRECT_RING, has_news);
        let handed = py.detach(|| slot.wait(|| frames::is_readable(fd), spin));
        *lock(&self.spin) = policy;
        if let Some((kind, body)) = handed {
            return Ok(Some((Kind::from_number(kind)?, PyBytes::new(py, &body))));
        }
        // A signal that came meanwhile would not interrupt the read.
        py.check_signals()?;
        let (kind, len) = frames::read_head(py, fd)?;
        if kind == Kind::Plain && len > limit {
            return Ok(None);
        }
        Ok(Some((kind, frames::read_body(py, fd, len)?)))
    }

    fn receive<'py>(
        &self,
        py: Python<'py>,
        fd: BorrowedFd<'_>,
        limit: usize,
    ) -> PyResult<Option<Received<'py>>> {
        let Some((kind, body)) = self.read_frame(py, fd, limit)? else { return Ok(None) };
        Ok(Some(match kind {
            Kind::Plain => Received::Plain(body),
            Kind::WithBuffers => Received::WithBuffers(body),
            Kind::Queued => {
                let id = body.as_bytes().get(..ID_LEN).and_then(|id| str::from_utf8(id).ok());
                let handle = Endpoint::handle(self.incoming.queue.bind(py))?;
                let message = self.take_queued(&handle, id.ok_or_else(frames::garbled)?)?;
                Received::Queued(handle, message)
            }
        }))
    }

    fn take_queued(&self, handle: &Bound<'_, Handle>, id: &str) -> PyResult<Message> {
        let (py, Handle { queue, client }) = (handle.py(), handle.get());
        loop {
            if let Some(message) = lock(&self.early).remove(id) {
                return Ok(message);
            }
            let get = async { Ok(queue.get_async(Some(QUEUE_TIMEOUT)).await) };
            match blocking(client.bind(py), get)? {
                Ok(message) => match message.header(ID_HEADER).unwrap_or_default() {
                    found if found == id => return Ok(message),
                    found => drop(lock(&self.early).insert(found.into(), message)),
                },
                Err(error) if error.is_unanswered() => {}
                Err(error) if error.kind() == ErrorKind::Empty => {
                    return Err(PyOSError::new_err(
                        "another reader has taken a part of this message; if several threads or \
                         processes use one end at a time, give them a lock",
                    ));
                }
                Err(error) => return Err(exception(py, &error)),
            }
        }
    }
}

/// Whether `error` came from brokerd, and not from a signal handler.
fn is_refusal(py: Python<'_>, error: &PyErr) -> PyResult<bool> {
    Ok(error.is_instance(py, imported!(py, "queue", "Full")?)
        || error.is_instance(py, imported!(py, "brokerd._errors", "BrokerError")?))
}

impl<'py> Received<'py> {
    fn into_object(self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let loads = imported!(py, "pickle", "loads")?;
        match self {
            Self::Plain(pickle) => call(loads, (pickle,)),
            Self::WithBuffers(payload) => unpickle_copy(py, payload.as_bytes()),
            Self::Queued(_, pickle) if pickle.encoding() == Encoding::RAW => {
                call(loads, (PyBytes::new(py, &pickle),))
            }
            Self::Queued(handle, message) => decode(py, handle.get().client.get(), message, true),
        }
    }

    /// As with a standard pipe, the bytes of an object are a pickle that needs nothing else.
    fn into_bytes(self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        let whole = match &self {
            Self::Plain(bytes) => return Ok(bytes.clone()),
            Self::WithBuffers(_) => None,
            Self::Queued(_, message) => match message.encoding() {
                Encoding::RAW => Some(&message[..]),
                Encoding::PICKLE => pickled::without_buffers(message),
                _ => None,
            },
        };
        if let Some(bytes) = whole {
            return Ok(PyBytes::new(py, bytes));
        }
        let pickler = imported!(py, "multiprocessing.reduction", "ForkingPickler")?;
        let pickle = call(&pickler.getattr("dumps")?, (self.into_object(py)?,))?;
        Ok(pickle.call_method0("tobytes")?.cast_into()?)
    }
}

#[pymethods]
impl PipeTransport {
    #[new]
    fn new(
        incoming: Direction,
        outgoing: Direction,
        slots: Py<HandoffSlots>,
        capacity: u32,
    ) -> Self {
        let capacity = capacity as usize;
        Self {
            incoming,
            outgoing,
            slots,
            capacity,
            spin: Mutex::default(),
            early: Mutex::default(),
        }
    }

    fn send(&self, fd: RawFd, obj: &Bound<'_, PyAny>) -> PyResult<()> {
        let (py, fd, mut item) = (obj.py(), borrow(&fd), Item::for_pipe(obj)?);
        if (item.size() >= QUEUED_BYTES || item.contains_handles())
            && self.send_queued(py, fd, &mut item)?
        {
            return Ok(());
        }
        if item.encoding() != Encoding::PICKLE {
            item = Item::pickled_for_pipe(obj)?;
        }
        item.detach();
        let payload = item.as_slice().expect("it has been detached");
        match pickled::without_buffers(payload) {
            Some(pickle) => self.write_frame(py, fd, Kind::Plain, pickle),
            None => self.write_frame(py, fd, Kind::WithBuffers, payload),
        }
    }

    fn send_bytes(&self, fd: RawFd, buffer: &Bound<'_, PyAny>) -> PyResult<()> {
        let (py, fd, mut item) = (buffer.py(), borrow(&fd), Item::of_buffer(buffer)?);
        if item.size() >= QUEUED_BYTES && self.send_queued(py, fd, &mut item)? {
            return Ok(());
        }
        item.detach();
        self.write_frame(py, fd, Kind::Plain, item.as_slice().expect("it has been detached"))
    }

    fn recv<'py>(&self, py: Python<'py>, fd: RawFd) -> PyResult<Bound<'py, PyAny>> {
        self.receive(py, borrow(&fd), usize::MAX)?.ok_or_else(frames::garbled)?.into_object(py)
    }

    /// `None` if the message has more than `limit` bytes.
    fn recv_bytes<'py>(
        &self,
        py: Python<'py>,
        fd: RawFd,
        limit: Option<usize>,
    ) -> PyResult<Option<Bound<'py, PyBytes>>> {
        let limit = limit.unwrap_or(usize::MAX);
        let bytes =
            self.receive(py, borrow(&fd), limit)?.map(|it| it.into_bytes(py)).transpose()?;
        Ok(bytes.filter(|bytes| bytes.as_bytes().len() <= limit))
    }

    #[staticmethod]
    fn is_readable(fd: RawFd) -> bool {
        frames::is_readable(borrow(&fd))
    }
}
