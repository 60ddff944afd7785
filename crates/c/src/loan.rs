//! Payloads that are written in place.

use std::ffi::c_void;
use std::ptr;

use brokerd_client::{Client, Loan, Result};
use brokerd_protocol::error;

use crate::arguments::result;
use crate::envelope::{Wrapping, brokerd_envelope};
use crate::handle::{self, kind};
use crate::queue::brokerd_queue;
use crate::status::{brokerd_status, guard};
use crate::wait::{block_on, timeout};

/// Bytes of the arena to fill and send. They start out as whatever an earlier message left there.
pub struct brokerd_loan {
    loan: Loan,
    client: Client,
    /// Where the caller's bytes begin, which is not 0 in an array.
    start: usize,
}
kind!(brokerd_loan, "loan");

impl brokerd_loan {
    /// `borrow` is given the size of the whole payload.
    pub(crate) fn new(
        client: Client,
        size: usize,
        Wrapping { envelope, prefix }: Wrapping,
        borrow: impl FnOnce(usize) -> Result<Loan>,
    ) -> Result<Self> {
        let mut loan = borrow(size.saturating_add(prefix.len()))?;
        loan[..prefix.len()].copy_from_slice(&prefix);
        loan.set_envelope(envelope);
        Ok(Self { loan, client, start: prefix.len() })
    }
}

/// Borrows `size` bytes of the arena, for a message of this queue in that envelope.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brokerd_queue_loan(
    queue: *const brokerd_queue,
    size: usize,
    envelope: *const brokerd_envelope,
    timeout_ms: i64,
    loan: Option<&mut *mut brokerd_loan>,
) -> brokerd_status {
    handle::give(loan, || {
        let (queue, timeout) = (&handle::get(queue)?.0, timeout(timeout_ms)?);
        // SAFETY: the contract.
        let wrapping = unsafe { Wrapping::read(envelope, size) }?;
        brokerd_loan::new(queue.client(), size, wrapping, |len| match timeout {
            None => queue.loan(len),
            Some(timeout) => queue.loan_timeout(len, timeout),
        })
    })
}

/// Where to write the payload, or the elements of an array. It is valid until the loan ends.
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_loan_data(
    loan: *mut brokerd_loan,
    data: Option<&mut *mut c_void>,
) -> brokerd_status {
    guard(|| {
        let (data, it) = (result(data, "data", ptr::null_mut())?, handle::get_mut(loan)?);
        *data = it.loan[it.start..].as_mut_ptr().cast();
        Ok(())
    })
}

/// Shortens the payload to `size` bytes, if it is longer. An array keeps its size.
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_loan_truncate(loan: *mut brokerd_loan, size: usize) -> brokerd_status {
    guard(|| {
        let it = handle::get_mut(loan)?;
        if it.start != 0 {
            return Err(error!(
                Invalid,
                "an array cannot be cut to {size} bytes; loan a smaller one"
            ));
        }
        it.loan.truncate(size);
        Ok(())
    })
}

/// Puts the payload on the queue or the topic that lent it, and ends the loan.
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_loan_send(loan: *mut brokerd_loan, timeout_ms: i64) -> brokerd_status {
    guard(|| {
        let brokerd_loan { loan, client, .. } = handle::take(loan)?;
        match timeout(timeout_ms)? {
            None => loan.send(),
            timeout => block_on(&client, loan.send_or_discard(timeout)),
        }
    })
}

/// Returns the space of a loan that has not been sent.
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_loan_free(loan: *mut brokerd_loan) -> brokerd_status {
    handle::free(loan)
}
