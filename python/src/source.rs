//! Memory of Python's that is about to be copied into a payload.
#![allow(unsafe_code)]

use std::hash::Hasher;
use std::{ptr, slice};

use pyo3::exceptions::PyValueError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyInt, PyTuple};
use twox_hash::XxHash3_64;

/// An array's elements, wherever they lie, to be gathered in row-major order.
pub struct Source {
    start: *const u8,
    len: usize,
    /// The length of each run of bytes that are contiguous in memory.
    run: usize,
    /// The length and the stride of each dimension around the runs.
    dimensions: Vec<(usize, isize)>,
    owner: Owner,
}

enum Owner {
    Export {
        _export: Export,
    },
    Object {
        _object: Py<PyAny>,
    },
    /// There are no bytes yet: they will be written in place.
    Blank,
}

// SAFETY: the memory is only read, and its owner holds it in place for any thread.
unsafe impl Send for Source {}
// SAFETY: as above.
unsafe impl Sync for Source {}

struct Export(Box<ffi::Py_buffer>);

impl Drop for Export {
    fn drop(&mut self) {
        // SAFETY: `PyObject_GetBuffer` filled the view, and this is its only release.
        Python::attach(|_| unsafe { ffi::PyBuffer_Release(&raw mut *self.0) });
    }
}

impl Source {
    /// Reads a part that `brokerd._codec` made: a buffer, the length of a blank, or a tensor's
    /// `(owner, address, element size, shape, strides in elements)`.
    pub fn new(part: &Bound<'_, PyAny>) -> PyResult<Self> {
        if part.is_exact_instance_of::<PyInt>() {
            let len = part.extract::<isize>()?.try_into()?;
            return Self::strided(ptr::null(), len, [], Owner::Blank);
        }
        if part.is_exact_instance_of::<PyTuple>() {
            let (object, address, size, shape, strides): (_, usize, usize, Vec<usize>, Vec<isize>) =
                part.extract()?;
            let strides = strides.into_iter().map(|stride| stride * size as isize);
            let owner = Owner::Object { _object: object };
            return Self::strided(
                address as *const u8,
                size,
                shape.into_iter().zip(strides),
                owner,
            );
        }

        let mut view = Box::new(ffi::Py_buffer::new());
        // SAFETY: both pointers are valid. No format is asked for, since NumPy has none for dates.
        if unsafe { ffi::PyObject_GetBuffer(part.as_ptr(), &raw mut *view, ffi::PyBUF_STRIDES) } < 0
        {
            return Err(PyErr::fetch(part.py()));
        }
        let ffi::Py_buffer { buf, len, itemsize, ndim, shape, strides, .. } = *view;
        let owner = Owner::Export { _export: Export(view) };
        if ndim == 0 || shape.is_null() || strides.is_null() {
            return Self::strided(buf.cast(), len as usize, [], owner);
        }
        // SAFETY: the exporter keeps `ndim` numbers at each until the view is released.
        let [shape, strides] =
            [shape, strides].map(|at| unsafe { slice::from_raw_parts(at, ndim as usize) });
        let dimensions = shape.iter().zip(strides).map(|(&len, &stride)| (len as usize, stride));
        Self::strided(buf.cast(), itemsize as usize, dimensions, owner)
    }

    fn strided(
        start: *const u8,
        element: usize,
        dimensions: impl IntoIterator<Item = (usize, isize)>,
        owner: Owner,
    ) -> PyResult<Self> {
        let mut dimensions: Vec<_> = dimensions.into_iter().filter(|&(len, _)| len != 1).collect();
        let len = dimensions.iter().try_fold(element, |all, &(len, _)| all.checked_mul(len));
        let len = len.ok_or_else(|| PyValueError::new_err("the array is too large"))?;
        let mut run = element;
        while let Some((len, _)) = dimensions.pop_if(|(_, stride)| *stride == run as isize) {
            run *= len;
        }
        Ok(Self { start, len, run, dimensions, owner })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_blank(&self) -> bool {
        matches!(self.owner, Owner::Blank)
    }

    /// Gives `hasher` the bytes that [`write_to`](Self::write_to) would write.
    pub fn hash(&self, hasher: &mut impl Hasher) {
        if self.len > 0 && !self.is_blank() && self.dimensions.is_empty() {
            // SAFETY: the owner holds these bytes, which are one run.
            return hasher.write(unsafe { slice::from_raw_parts(self.start, self.len) });
        }
        let mut gathered = vec![0; self.len];
        self.write_to(&mut gathered);
        hasher.write(&gathered);
    }

    /// Fills the start of `out`, unless this is a blank.
    pub fn write_to(&self, out: &mut [u8]) {
        if self.len > 0 && !self.is_blank() {
            // SAFETY: the owner holds every element that the dimensions lead to.
            unsafe { gather(self.start, self.run, &self.dimensions, &mut out[..self.len]) }
        }
    }
}

/// A hash of a buffer's bytes that goes on from `seed`. It tells changes, and is not for secrets.
#[pyfunction]
#[pyo3(signature = (buffer, seed=0))]
pub fn checksum(buffer: &Bound<'_, PyAny>, seed: u64) -> PyResult<u64> {
    let mut hasher = XxHash3_64::with_seed(seed);
    Source::new(buffer)?.hash(&mut hasher);
    Ok(hasher.finish())
}

/// # Safety
/// `run` bytes must be readable at each place that `dimensions` leads to from `start`, and
/// `out` must be as long as all of them, and not empty.
unsafe fn gather(start: *const u8, run: usize, dimensions: &[(usize, isize)], out: &mut [u8]) {
    // SAFETY: each call below covers part of what the caller vouched for.
    unsafe {
        match (dimensions, run) {
            ([], _) => ptr::copy_nonoverlapping(start, out.as_mut_ptr(), run),
            (&[(_, stride)], 1) => gather_elements::<1>(start, stride, out),
            (&[(_, stride)], 2) => gather_elements::<2>(start, stride, out),
            (&[(_, stride)], 4) => gather_elements::<4>(start, stride, out),
            (&[(_, stride)], 8) => gather_elements::<8>(start, stride, out),
            ([(len, stride), inner @ ..], _) => {
                for (index, row) in out.chunks_exact_mut(out.len() / len).enumerate() {
                    gather(start.offset(index as isize * stride), run, inner, row);
                }
            }
        }
    }
}

/// [`gather`] for one dimension of runs so short that calling `memcpy` would cost more than they
/// do.
///
/// # Safety
/// As for [`gather`], with runs of `RUN` bytes.
unsafe fn gather_elements<const RUN: usize>(start: *const u8, stride: isize, out: &mut [u8]) {
    for (index, element) in out.as_chunks_mut::<RUN>().0.iter_mut().enumerate() {
        // SAFETY: as for `gather`. An array of bytes needs no alignment.
        *element = unsafe { start.offset(index as isize * stride).cast::<[u8; RUN]>().read() };
    }
}
