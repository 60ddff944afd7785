//! Calling into Python, and turning the client's errors into its exceptions.
#![allow(unsafe_code)]

use std::{mem, ptr, thread};

use brokerd_client::Error;
use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;
use pyo3::types::{PyString, PyTuple};
use pyo3::{BoundObject, ffi};
use rustix::io::Errno;

/// Copies of this many bytes let other threads run meanwhile.
const LONG_COPY_BYTES: usize = 256 << 10;

/// An attribute of a module, which is imported on first use.
macro_rules! imported {
    ($py:expr, $module:literal, $name:literal) => {{
        static VALUE: pyo3::sync::PyOnceLock<pyo3::Py<pyo3::PyAny>> = pyo3::sync::PyOnceLock::new();
        // No lock is held across the import, which a fork in another thread would leave locked.
        match VALUE.get($py) {
            Some(value) => Ok(value.bind($py)),
            None => $crate::interpreter::import($py, $module, $name).map(|value| {
                // Unlike `get_or_init`, this does not let go of the GIL under its lock.
                let _ = VALUE.set($py, value.unbind());
                VALUE.get($py).expect("it has just been set").bind($py)
            }),
        }
    }};
}

pub(crate) use imported;

unsafe extern "C-unwind" {
    fn PyObject_Call(
        function: *mut ffi::PyObject,
        args: *mut ffi::PyObject,
        keywords: *mut ffi::PyObject,
    ) -> *mut ffi::PyObject;
    fn PyObject_GetAttr(owner: *mut ffi::PyObject, name: *mut ffi::PyObject) -> *mut ffi::PyObject;
    fn PyImport_Import(name: *mut ffi::PyObject) -> *mut ffi::PyObject;
}

struct HangOnUnwind;

impl Drop for HangOnUnwind {
    fn drop(&mut self) {
        loop {
            thread::park();
        }
    }
}

/// Calls a function that may run Python code.
///
/// At exit, Python before 3.14 ends daemon threads with `pthread_exit`, which would abort the
/// process on reaching our frames. So such a thread hangs here instead, as it does in later
/// versions.
pub fn call<'py, A>(function: &Bound<'py, PyAny>, args: A) -> PyResult<Bound<'py, PyAny>>
where
    A: IntoPyObject<'py, Target = PyTuple>,
{
    let py = function.py();
    let args = args.into_pyobject(py).map_err(Into::into)?.into_bound();
    let guard = HangOnUnwind;
    // SAFETY: the thread is attached, and both objects are alive and of the right types.
    let result = unsafe { PyObject_Call(function.as_ptr(), args.as_ptr(), ptr::null_mut()) };
    mem::forget(guard);
    // SAFETY: the call returned a new reference, or null with an exception set.
    unsafe { Bound::from_owned_ptr_or_err(py, result) }
}

/// Gets an attribute that may be a property, as safely as a [`call`].
pub fn attribute<'py>(
    owner: &Bound<'py, PyAny>,
    name: &Bound<'py, PyString>,
) -> PyResult<Bound<'py, PyAny>> {
    let guard = HangOnUnwind;
    // SAFETY: the thread is attached, and both objects are alive.
    let result = unsafe { PyObject_GetAttr(owner.as_ptr(), name.as_ptr()) };
    mem::forget(guard);
    // SAFETY: that returned a new reference, or null with an exception set.
    unsafe { Bound::from_owned_ptr_or_err(owner.py(), result) }
}

/// Imports a name from a module, as safely as a [`call`].
#[cold]
pub fn import<'py>(py: Python<'py>, module: &str, name: &str) -> PyResult<Bound<'py, PyAny>> {
    let module = PyString::new(py, module);
    let guard = HangOnUnwind;
    // SAFETY: the thread is attached, and the string is alive.
    let result = unsafe { PyImport_Import(module.as_ptr()) };
    mem::forget(guard);
    // SAFETY: that returned a new reference, or null with an exception set.
    let module = unsafe { Bound::from_owned_ptr_or_err(py, result) }?;
    attribute(&module, &PyString::new(py, name))
}

/// The exception for `error`. If a signal handler has interrupted the call by raising, it is that
/// one.
pub fn exception(py: Python<'_>, error: &Error) -> PyErr {
    if let Some(raised) = PyErr::take(py) {
        return raised;
    }
    imported!(py, "brokerd._errors", "from_code")
        .and_then(|from_code| call(from_code, (error.kind().code(), error.message())))
        .map_or_else(|failure| failure, PyErr::from_value)
}

/// An `OSError` with its `errno`, which makes it a subclass such as `BrokenPipeError`.
pub fn os_error(cause: Errno) -> PyErr {
    PyOSError::new_err((cause.raw_os_error(), cause.to_string()))
}

/// Makes a call that waits only for the daemon's answer. The GIL is released during the wait, by
/// the blocker that every client is given when it connects.
pub fn ask<T>(py: Python<'_>, request: impl FnOnce() -> Result<T, Error>) -> PyResult<T> {
    request().map_err(|error| exception(py, &error))
}

/// Runs `copy`, which copies `len` bytes, and releases the GIL for it if those are many.
pub fn copying<T: Send>(len: usize, copy: impl FnOnce() -> T + Send) -> T {
    if len < LONG_COPY_BYTES { copy() } else { Python::attach(|py| py.detach(copy)) }
}
