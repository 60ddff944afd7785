//! Items whose arrays are filled in the arena.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;

use brokerd_client::{Envelope, Outgoing};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::encode::Item;
use crate::handle::Handle;
use crate::interpreter::copying;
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
        // SAFETY: a loan's block stays in place until the loan is dropped, sent in place or not.
        let (payload, loan) = unsafe { Span::of(loan, |loan| &raw mut **loan) };
        Loan { unsent: Some(Unsent { loan, payload, item }), handle }.into_py_any(py)
    })
}

/// An item in the arena, with blanks to fill. Dropping it and its memory returns the space.
#[pyclass(module = "brokerd._native")]
pub struct Loan {
    unsent: Option<Unsent>,
    handle: Py<Handle>,
}

struct Unsent {
    loan: Arc<brokerd_client::Loan>,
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
            // SAFETY: Rust does not touch the loan again, and the caller has stopped Python's writes.
            unsafe { unsent.loan.send_in_place(timeout) }.await
        };
        block.run(self.handle.get().client.bind(py), sent, nothing)
    }
}
