//! Taking messages from a queue, singly or in batches.

use std::time::Duration;

use brokerd_client::{Batch, Queue, Result};

use crate::arguments::{self, no_choice, places, result};
use crate::claim::brokerd_claim;
use crate::handle::{self, Kind};
use crate::message::brokerd_message;
use crate::queue::brokerd_queue;
use crate::status::{brokerd_status, guard};
use crate::wait::{block_on, timeout};

/// Whatever is there, once there is anything. This is the default.
pub const BROKERD_BATCH_UP_TO: u64 = 0;
/// All of `count`, or fewer once the oldest message has been queued for `delay_us`.
pub const BROKERD_BATCH_WITHIN: u64 = 1;
/// All of `count`. A shorter rest at the queue's end stays queued, and gives BROKERD_SHORT_BATCH.
pub const BROKERD_BATCH_EXACTLY: u64 = 2;
/// All of `count`, or that rest.
pub const BROKERD_BATCH_EXACTLY_OR_REST: u64 = 3;

/// When a batch is complete. Its messages stay queued until then, so a timeout loses none.
#[repr(C)]
pub struct brokerd_batch {
    /// `sizeof(brokerd_batch)`.
    pub struct_size: usize,
    /// One of `BROKERD_BATCH_*`.
    pub until: u64,
    /// For BROKERD_BATCH_WITHIN, in microseconds.
    pub delay_us: u64,
}

impl brokerd_batch {
    fn of(&self, count: usize) -> Result<Batch> {
        match self.until {
            BROKERD_BATCH_UP_TO => Ok(Batch::up_to(count)),
            BROKERD_BATCH_WITHIN => Ok(Batch::within(count, Duration::from_micros(self.delay_us))),
            BROKERD_BATCH_EXACTLY => Ok(Batch::exactly(count)),
            BROKERD_BATCH_EXACTLY_OR_REST => Ok(Batch::exactly_or_rest(count)),
            other => Err(no_choice("until", other, "BROKERD_BATCH")),
        }
    }
}

/// Removes the next message, or gives BROKERD_EMPTY. This is at most once: if this process dies, the
/// message is gone.
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_queue_get(
    queue: *const brokerd_queue,
    timeout_ms: i64,
    message: Option<&mut *mut brokerd_message>,
) -> brokerd_status {
    handle::give(message, || {
        let (queue, timeout) = (&handle::get(queue)?.0, timeout(timeout_ms)?);
        match queue.get_direct() {
            Some(message) => Ok(brokerd_message(message)),
            None => wait(queue, || queue.get_async(timeout)).map(brokerd_message),
        }
    })
}

/// Claims the next message, or gives BROKERD_EMPTY. This is at least once: unless the claim is
/// acknowledged, the message goes to another consumer, also if this process is killed.
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_queue_claim(
    queue: *const brokerd_queue,
    timeout_ms: i64,
    claim: Option<&mut *mut brokerd_claim>,
) -> brokerd_status {
    handle::give(claim, || {
        let (queue, timeout) = (&handle::get(queue)?.0, timeout(timeout_ms)?);
        match queue.claim_direct() {
            Some(claim) => Ok(brokerd_claim(claim)),
            None => wait(queue, || queue.claim_async(timeout)).map(brokerd_claim),
        }
    })
}

/// Keeps the future out of the frame of a call that finds its message at once.
#[inline(never)]
fn wait<F: Future>(queue: &Queue, begin: impl FnOnce() -> F) -> F::Output {
    block_on(&queue.client(), begin())
}

/// Gets up to `count` messages into `messages`, and says in `taken` how many.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brokerd_queue_get_many(
    queue: *const brokerd_queue,
    count: usize,
    batch: *const brokerd_batch,
    timeout_ms: i64,
    messages: *mut *mut brokerd_message,
    taken: Option<&mut usize>,
) -> brokerd_status {
    guard(|| {
        let taken = result(taken, "taken", 0)?;
        // SAFETY: the contract.
        let (places, batch) =
            unsafe { (places(messages, count, "messages")?, arguments::options(batch, "batch")?) };
        let (queue, batch, timeout) =
            (&handle::get(queue)?.0, batch.of(count)?, timeout(timeout_ms)?);
        let messages = wait(queue, || queue.get_many_async(batch, timeout))?;
        *taken = fill(places, messages.into_iter().map(brokerd_message));
        Ok(())
    })
}

/// Claims up to `count` messages into `claims`, and says in `taken` how many.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brokerd_queue_claim_many(
    queue: *const brokerd_queue,
    count: usize,
    batch: *const brokerd_batch,
    timeout_ms: i64,
    claims: *mut *mut brokerd_claim,
    taken: Option<&mut usize>,
) -> brokerd_status {
    guard(|| {
        let taken = result(taken, "taken", 0)?;
        // SAFETY: the contract.
        let (places, batch) =
            unsafe { (places(claims, count, "claims")?, arguments::options(batch, "batch")?) };
        let (queue, batch, timeout) =
            (&handle::get(queue)?.0, batch.of(count)?, timeout(timeout_ms)?);
        let claims = wait(queue, || queue.claim_many_async(batch, timeout))?;
        *taken = fill(places, claims.into_iter().map(brokerd_claim));
        Ok(())
    })
}

/// Gives C a handle for each value, and returns how many.
pub(crate) fn fill<T: Kind>(places: &mut [*mut T], values: impl Iterator<Item = T>) -> usize {
    places.iter_mut().zip(values).map(|(place, value)| *place = handle::insert(value)).count()
}
