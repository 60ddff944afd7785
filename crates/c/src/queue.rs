//! Queues: opening them, putting, and ending them.

use std::ffi::{c_char, c_void};
use std::sync::Arc;

use ::brokerd_client::{Outgoing, Queue, Result};
use brokerd_protocol::error;

use crate::arguments::{self, brokerd_bytes, list, result, text};
use crate::client::brokerd_client;
use crate::envelope::{Item, brokerd_envelope};
use crate::handle::{self, kind};
use crate::settings::brokerd_settings;
use crate::status::{brokerd_status, guard};
use crate::wait::{block_on, timeout};

/// A queue, or a subscription to a topic.
pub struct brokerd_queue(pub(crate) Arc<Queue>);
kind!(brokerd_queue, "queue");

/// Opens or creates a queue. A setting that differs from an existing queue's is BROKERD_CONFLICT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brokerd_queue_open(
    client: *const brokerd_client,
    name: *const c_char,
    settings: *const brokerd_settings,
    queue: Option<&mut *mut brokerd_queue>,
) -> brokerd_status {
    handle::give(queue, || {
        let client = &handle::get(client)?.0;
        // SAFETY: the contract.
        let (name, settings) =
            unsafe { (text(name, "name")?, arguments::options(settings, "settings")?) };
        settings.open(|settings| client.queue_with(name, settings))
    })
}

/// Copies a payload into the queue, or gives BROKERD_FULL. Once this has returned, the message
/// survives the death of this process.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brokerd_queue_put(
    queue: *const brokerd_queue,
    data: *const c_void,
    size: usize,
    envelope: *const brokerd_envelope,
    timeout_ms: i64,
) -> brokerd_status {
    guard(|| {
        let queue = &handle::get(queue)?.0;
        // For plain bytes, the compiler leaves out all that concerns envelopes.
        if envelope.is_null() {
            // SAFETY: the contract.
            put(queue, unsafe { list(data.cast::<u8>(), size, "data") }?, timeout_ms)
        } else {
            // SAFETY: the contract.
            put(queue, unsafe { Item::read(data, size, envelope) }?, timeout_ms)
        }
    })
}

#[inline]
fn put(queue: &Queue, item: impl Outgoing, timeout_ms: i64) -> Result<()> {
    match timeout(timeout_ms)? {
        None => queue.put(item),
        Some(timeout) => queue.put_timeout(item, timeout),
    }
}

/// Puts `count` payloads in order, each in that envelope, with no other producer's between them.
/// Unless it is NULL, `sent` says how many of the first went in, also after a failure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brokerd_queue_put_many(
    queue: *const brokerd_queue,
    payloads: *const brokerd_bytes,
    count: usize,
    envelope: *const brokerd_envelope,
    timeout_ms: i64,
    sent: Option<&mut usize>,
) -> brokerd_status {
    guard(|| {
        let mut unwanted = 0;
        let sent = result(sent.or(Some(&mut unwanted)), "sent", 0)?;
        let queue = &handle::get(queue)?.0;
        // SAFETY: the contract, for the list and for each payload in it.
        let items = unsafe {
            (list(payloads, count, "payloads")?.iter())
                .map(|payload| Item::read(payload.data, payload.size, envelope))
                .collect::<Result<Vec<_>>>()?
        };
        let outcome = block_on(&queue.client(), queue.put_many_async(&items, timeout(timeout_ms)?));
        *sent = outcome.inspect_err(|error| *sent = error.count())?;
        if *sent < count {
            return Err(error!(Full, "the queue took only the first {sent} of {count} messages"));
        }
        Ok(())
    })
}

/// Exactly how many messages wait, delayed ones included and claimed ones not.
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_queue_len(
    queue: *const brokerd_queue,
    len: Option<&mut u64>,
) -> brokerd_status {
    guard(|| {
        let len = result(len, "len", 0)?;
        *len = handle::get(queue)?.0.len()?;
        Ok(())
    })
}

/// Waits until nothing is queued or claimed any more.
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_queue_join(
    queue: *const brokerd_queue,
    timeout_ms: i64,
) -> brokerd_status {
    guard(|| {
        let queue = &handle::get(queue)?.0;
        block_on(&queue.client(), queue.join_async(timeout(timeout_ms)?))
    })
}

/// Makes puts fail. Consumers drain the queue, and then get BROKERD_SHUT_DOWN.
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_queue_shutdown(queue: *const brokerd_queue) -> brokerd_status {
    guard(|| handle::get(queue)?.0.shutdown())
}

/// Opens the queue of its dead letters.
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_queue_dead_letters(
    queue: *const brokerd_queue,
    letters: Option<&mut *mut brokerd_queue>,
) -> brokerd_status {
    handle::give(letters, || Ok(brokerd_queue(handle::get(queue)?.0.dead_letters()?.into())))
}

/// Drops the queue's messages, frees its name, and ends the handle.
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_queue_delete(queue: *mut brokerd_queue) -> brokerd_status {
    guard(|| Arc::unwrap_or_clone(handle::take(queue)?.0).delete())
}

/// Frees the handle. A queue keeps its messages, and a subscription without a group ends.
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_queue_free(queue: *mut brokerd_queue) -> brokerd_status {
    handle::free(queue)
}
