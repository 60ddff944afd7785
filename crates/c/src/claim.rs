//! Settling a claim.

use std::ffi::c_char;
use std::time::Duration;

use brokerd_client::{Claim, Outcome};

use crate::arguments;
use crate::handle::{self, kind};
use crate::message::brokerd_message;
use crate::status::{brokerd_status, guard};

/// A claimed message. If it is freed unsettled, or its process dies, the message is retried.
pub struct brokerd_claim(pub(crate) Claim);
kind!(brokerd_claim, "claim");

/// The claim's message, for the calls that read one. It ends with the claim, and is not freed.
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_claim_message(claim: *const brokerd_claim) -> *const brokerd_message {
    claim.cast()
}

/// Finishes the message, and ends the claim.
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_claim_ack(claim: *mut brokerd_claim) -> brokerd_status {
    guard(|| handle::take(claim)?.0.ack())
}

/// Queues the message again after a delay, as a failed attempt, and ends the claim.
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_claim_retry(claim: *mut brokerd_claim, delay_ms: u64) -> brokerd_status {
    guard(|| handle::take(claim)?.0.retry_after(Duration::from_millis(delay_ms)))
}

/// Makes the message a dead letter, and ends the claim. The reason may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brokerd_claim_reject(
    claim: *mut brokerd_claim,
    reason: *const c_char,
) -> brokerd_status {
    guard(|| {
        let claim = handle::take(claim)?.0;
        // SAFETY: the contract.
        let reason = unsafe { arguments::prose(reason) };
        claim.settle(Outcome::Reject(&reason.unwrap_or_default()))
    })
}

/// Returns the message to its old place, as no attempt, and ends the claim.
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_claim_release(claim: *mut brokerd_claim) -> brokerd_status {
    guard(|| handle::take(claim)?.0.release())
}

/// Sets the claim's deadline to so long from now.
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_claim_extend(
    claim: *mut brokerd_claim,
    deadline_ms: u64,
) -> brokerd_status {
    guard(|| handle::get_mut(claim)?.0.extend(Duration::from_millis(deadline_ms)))
}

/// Frees a claim that has not been settled. Its message is retried.
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_claim_free(claim: *mut brokerd_claim) -> brokerd_status {
    handle::free(claim)
}
