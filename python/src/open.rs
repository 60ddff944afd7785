//! The methods that Python sees on a [`Client`]: connecting, and opening queues and topics.

use std::ffi::OsStr;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::path::PathBuf;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::client::Client;
use crate::handle::Handle;
use crate::interpreter::ask;
use crate::msgpack;
use crate::settings::read_settings;
use crate::wait::{Block, connect};

#[pymethods]
impl Client {
    #[new]
    fn new(
        py: Python<'_>,
        socket: Option<PathBuf>,
        namespace: Option<&str>,
        name: &str,
    ) -> PyResult<Self> {
        let mut options = brokerd_client::Client::options().name(name);
        if let Some(socket) = socket {
            options = options.socket(socket);
        }
        if let Some(namespace) = namespace {
            options = options.namespace(namespace);
        }
        connect(py, options)
    }

    /// The socket, the namespace and the daemon's identity: together they say in which daemon this
    /// client's handles are valid.
    #[getter]
    fn origin(&self) -> (&OsStr, &str, u64) {
        (self.inner.socket().as_os_str(), self.inner.namespace(), self.inner.daemon_identity())
    }

    fn is_connected(&self) -> bool {
        self.inner.is_connected()
    }

    fn fileno(&self) -> RawFd {
        self.inner.as_fd().as_raw_fd()
    }

    fn close(&self) {
        self.inner.close();
    }

    fn status<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        msgpack::report(py, &ask(py, || self.inner.status())?)
    }

    fn _is_member_later(slf: &Bound<'_, Self>, uid: u32, groups: Vec<u32>) -> PyResult<Py<PyAny>> {
        let client = slf.get().inner.clone();
        let answer = async move { client.is_member_async(uid, groups).await };
        Block::Later.run(slf, answer, |py, is_member| is_member.into_py_any(py))
    }

    fn queue(
        slf: &Bound<'_, Self>,
        name: Option<&str>,
        settings: &Bound<'_, PyDict>,
    ) -> PyResult<Handle> {
        let settings = read_settings(settings)?;
        Handle::open(slf, |client| match name {
            Some(name) => client.queue_with(name, &settings),
            None => client.anonymous_queue(&settings),
        })
    }

    fn queue_by_handle(slf: &Bound<'_, Self>, number: u64, marks: u32) -> PyResult<Handle> {
        Handle::open(slf, |client| {
            let queue = client.queue_by_handle(brokerd_client::Handle(number))?;
            queue.set_marks_passed(marks);
            Ok(queue)
        })
    }

    /// A topic is opened as a queue: a put on that goes to every subscription.
    fn topic(slf: &Bound<'_, Self>, name: &str, history: u64) -> PyResult<Handle> {
        Handle::open(slf, |client| {
            let topic = client.topic_with_history(name, history)?;
            client.queue_by_handle(topic.info()?.handle)
        })
    }

    fn subscription(
        slf: &Bound<'_, Self>,
        topic: &str,
        group: Option<&str>,
        settings: &Bound<'_, PyDict>,
    ) -> PyResult<Handle> {
        let settings = read_settings(settings)?;
        Handle::open(slf, |client| match group {
            Some(group) => client.topic(topic)?.subscribe_group(group, &settings),
            None => client.topic(topic)?.subscribe(&settings),
        })
    }
}
