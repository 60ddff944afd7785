//! Bytes that Python reads in place, through the buffer protocol.
#![allow(unsafe_code)]

use std::any::Any;
use std::ffi::c_int;
use std::ops::Range;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use pyo3::exceptions::PyMemoryError;
use pyo3::ffi;
use pyo3::prelude::*;

use crate::interpreter::copying;

/// Some bytes, and what keeps them in place.
#[derive(Clone)]
pub struct Span {
    start: *mut u8,
    len: usize,
    _owner: Arc<dyn Any + Send + Sync>,
}

// SAFETY: the owner keeps the bytes for any thread. As with a `bytearray`, Python code that shares
// them between threads must order its own accesses.
unsafe impl Send for Span {}
// SAFETY: as above.
unsafe impl Sync for Span {}

impl Span {
    /// The bytes that `find` finds in `owner`, which is returned too.
    ///
    /// # Safety
    /// They must stay where they are for as long as `owner` lives.
    pub unsafe fn of<T: Any + Send + Sync>(
        owner: T,
        find: impl FnOnce(&mut T) -> *mut [u8],
    ) -> (Self, Arc<T>) {
        let mut owner = Arc::new(owner);
        let bytes = find(Arc::get_mut(&mut owner).expect("the owner has just been wrapped"));
        (Self { start: bytes.cast(), len: bytes.len(), _owner: owner.clone() }, owner)
    }

    /// A copy that is aligned for any element type.
    pub fn copy_of(bytes: &[u8]) -> PyResult<Self> {
        let (mut copy, len) = (Vec::<u128>::new(), bytes.len());
        copy.try_reserve_exact(len.div_ceil(size_of::<u128>())).map_err(|_| {
            PyMemoryError::new_err(format!(
                "there is no memory for a view of {len} bytes; drop other views, or raise `ulimit -d`, \
                 `ulimit -v` or the limit of vm.overcommit_memory"
            ))
        })?;
        copying(len, || {
            // SAFETY: the vector has room for `len` bytes, and is new.
            unsafe { copy.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), len) }
        });
        Ok(Self { start: copy.as_mut_ptr().cast(), len, _owner: Arc::new(copy) })
    }

    /// # Panics
    /// If `range` is not inside this span.
    pub fn slice(&self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len);
        Self { start: self.start.wrapping_add(range.start), len: range.len(), ..self.clone() }
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the owner keeps these bytes.
        unsafe { slice::from_raw_parts(self.start, self.len) }
    }
}

/// The buffer under an array. Its payload is kept until the last such buffer has gone.
#[pyclass(frozen, module = "brokerd._native")]
pub struct Memory {
    span: Span,
    writable: AtomicBool,
}

impl Memory {
    pub fn new(span: Span, writable: bool) -> Self {
        Self { span, writable: writable.into() }
    }
}

#[pymethods]
impl Memory {
    #[getter]
    fn writable(&self) -> bool {
        self.writable.load(Ordering::Relaxed)
    }

    /// The same bytes, for a type that cannot be read-only. A received buffer is always private.
    fn as_writable(&self) -> Self {
        Self::new(self.span.clone(), true)
    }

    /// Makes later exports read-only.
    fn freeze(&self) {
        self.writable.store(false, Ordering::Relaxed);
    }

    fn __len__(&self) -> usize {
        self.span.len
    }

    unsafe fn __getbuffer__(
        slf: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let Span { start, len, .. } = slf.get().span;
        let readonly = c_int::from(!slf.get().writable());
        // SAFETY: Python passed a view to fill, which comes to hold this object and so the bytes.
        let status = unsafe {
            ffi::PyBuffer_FillInfo(view, slf.as_ptr(), start.cast(), len as isize, readonly, flags)
        };
        if status < 0 { Err(PyErr::fetch(slf.py())) } else { Ok(()) }
    }
}
