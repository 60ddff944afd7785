//! Items whose arrays are filled in the arena.
#![allow(unsafe_code)]

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use brokerd_client::{CopyOnWrite, Envelope, Outgoing};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::{IntoPyObjectExt, ffi};

use crate::encode::Item;
use crate::handle::Handle;
use crate::interpreter::{copying, imported};
use crate::memory::{Memory, Span};
use crate::wait::{Block, nothing};

/// Borrows a block, writes `item` into it and returns the [`Loan`].
pub fn borrow(
    handle: &Bound<'_, Handle>,
    item: Item,
    block: Block,
    timeout: Option<Duration>,
) -> PyResult<Py<PyAny>> {
    let (owned, len) = (handle.clone().unbind(), item.size());
    let borrowed = async move { Ok((owned.get().queue.loan_async(len, timeout).await?, owned)) };
    block.run(handle.get().client.bind(handle.py()), borrowed, |py, (mut loan, handle)| {
        item.write_to(&mut loan);
        loan.set_envelope(item.envelope().clone());
        let memory = LoanMemory { private: OnceLock::new(), loan };
        // SAFETY: a loan's block stays in place until the loan is dropped, sent in place or not.
        let (payload, memory) = unsafe { Span::of(memory, |memory| &raw mut *memory.loan) };
        Loan { unsent: Some(Unsent { memory, payload, item }), handle }.into_py_any(py)
    })
}

/// An item in the arena, with blanks to fill. Dropping it and its memory returns the space.
#[pyclass(module = "brokerd._native")]
pub struct Loan {
    unsent: Option<Unsent>,
    handle: Py<Handle>,
}

/// What keeps the memory of a loan's arrays. The fields are dropped in this order.
struct LoanMemory {
    private: OnceLock<CopyOnWrite>,
    loan: brokerd_client::Loan,
}

/// How NumPy's `PyArrayObject` begins, which is part of its ABI.
#[repr(C)]
struct ArrayHead {
    object: ffi::PyObject,
    data: *mut u8,
}

struct Unsent {
    memory: Arc<LoanMemory>,
    payload: Span,
    item: Item,
}

/// The payload as it is now, for a put that copies it.
impl Outgoing for Unsent {
    fn size(&self) -> usize {
        self.item.size()
    }

    fn write_to(&self, out: &mut [u8]) {
        copying(out.len(), || out.copy_from_slice(self.payload.bytes()));
    }

    fn envelope(&self) -> &Envelope {
        self.item.envelope()
    }
}

fn already_sent() -> PyErr {
    PyValueError::new_err("the loan has already been sent")
}

#[pymethods]
impl Loan {
    /// The memory of each blank, in the order of their pickling.
    fn blanks(&self) -> PyResult<Vec<Memory>> {
        let Unsent { payload, item, .. } = self.unsent.as_ref().ok_or_else(already_sent)?;
        Ok(item.blanks().map(|blank| Memory::new(payload.slice(blank), true)).collect())
    }

    /// Moves the NumPy `arrays` that view the blanks onto a copy-on-write mapping of the same
    /// bytes, so that a write after the send cannot reach the consumer. False if no mapping can be
    /// made.
    fn divert_writes(&self, py: Python<'_>, arrays: Vec<Bound<'_, PyAny>>) -> PyResult<bool> {
        let Unsent { memory, payload, .. } = self.unsent.as_ref().ok_or_else(already_sent)?;
        // SAFETY: `LoanMemory` drops it before the loan, whose arrays no longer write to the block.
        let Some(mut private) = (unsafe { memory.loan.copy_on_write() }) else { return Ok(false) };
        let (old, new) = (payload.bytes().as_ptr_range(), private.as_mut_ptr());
        if memory.private.set(private).is_err() {
            return Ok(false);
        }
        let ndarray = imported!(py, "numpy", "ndarray")?;
        for array in arrays.iter().filter(|array| array.is_exact_instance(ndarray)) {
            // SAFETY: it is an array, and its base keeps `memory`, which keeps the same bytes at
            // `new`.
            unsafe {
                let data = &mut (*array.as_ptr().cast::<ArrayHead>()).data;
                if old.contains(&data.cast_const()) {
                    *data = new.add(data.addr() - old.start.addr());
                }
            }
        }
        Ok(true)
    }

    /// Puts the item. Unless it is to `copy`, nothing may write to the blanks any more.
    fn send(
        &mut self,
        py: Python<'_>,
        copy: bool,
        block: Block,
        timeout: Option<f64>,
    ) -> PyResult<Py<PyAny>> {
        let (handle, timeout) = (self.handle.clone_ref(py), block.limit(timeout)?);
        let unsent = self.unsent.take().ok_or_else(already_sent)?;
        let sent = async move {
            if copy {
                return handle.get().queue.put_async(unsent, timeout).await;
            }
            let Unsent { memory, payload, .. } = unsent;
            drop(payload);
            match Arc::try_unwrap(memory) {
                Ok(LoanMemory { private, loan }) => {
                    drop(private);
                    loan.send_or_discard(timeout).await
                }
                // SAFETY: Rust does not write to the loan again, and Python's arrays no longer can.
                Err(memory) => unsafe { memory.loan.send_in_place(timeout) }.await,
            }
        };
        block.run(self.handle.get().client.bind(py), sent, nothing)
    }
}
