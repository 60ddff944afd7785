//! Operations that an event loop waits for.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use ::brokerd_client::{Claim, Message, Result};
use brokerd_protocol::error;

use crate::arguments::result;
use crate::caller::{self, brokerd_stream};
use crate::claim::brokerd_claim;
use crate::client::brokerd_client;
use crate::envelope::{Item, brokerd_envelope};
use crate::executor::Executor;
use crate::handle::{self, kind};
use crate::handler::{brokerd_handler, brokerd_responder};
use crate::message::brokerd_message;
use crate::queue::brokerd_queue;
use crate::status::{brokerd_status, guard, report};
use crate::wait::timeout;

/// Operations of one client that are under way, each under a tag of the program's choice. An
/// operation keeps its queue, handler or stream open.
pub struct brokerd_poller(Executor<Result<Outcome>>);
kind!(brokerd_poller, "poller");

enum Outcome {
    Nothing,
    Message(Message),
    Claim(Claim),
    Request(Message, brokerd_responder),
}

/// The end of an operation. Its handles are the program's to free, and those it lacks are NULL.
#[repr(C)]
pub struct brokerd_event {
    /// The tag that it was begun with, which is free again.
    pub tag: u64,
    /// What the blocking call would have returned. brokerd_error() has the words for a failure.
    pub status: brokerd_status,
    /// A message, a request or a response.
    pub message: *mut brokerd_message,
    /// A claim.
    pub claim: *mut brokerd_claim,
    /// What answers the request.
    pub responder: *mut brokerd_responder,
}

/// Makes a poller for what has been opened through `client`.
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_poller_open(
    client: *const brokerd_client,
    poller: Option<&mut *mut brokerd_poller>,
) -> brokerd_status {
    handle::give(poller, || Executor::new(handle::get(client)?.0.clone()).map(brokerd_poller))
}

/// The descriptor for an event loop to watch for reading. Do not read or close it.
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_poller_fd(
    poller: *mut brokerd_poller,
    fd: Option<&mut c_int>,
) -> brokerd_status {
    guard(|| {
        let fd = result(fd, "fd", -1)?;
        *fd = handle::get_mut(poller)?.0.descriptor();
        Ok(())
    })
}

/// Gives the next event, and never waits. When the descriptor is readable, call this until it gives
/// BROKERD_EMPTY. Operations begin and go on only in here.
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_poller_next(
    poller: *mut brokerd_poller,
    event: Option<&mut brokerd_event>,
) -> brokerd_status {
    guard(|| {
        let (message, claim, responder) = (null_mut(), null_mut(), null_mut());
        let status = brokerd_status::BROKERD_OK;
        let event =
            result(event, "event", brokerd_event { tag: 0, status, message, claim, responder })?;
        let Some((tag, outcome)) = handle::get_mut(poller)?.0.next()? else {
            return Err(error!(Empty, "the poller has no event; wait for its descriptor"));
        };
        event.tag = tag;
        match outcome {
            Ok(Outcome::Nothing) => {}
            Ok(Outcome::Message(it)) => event.message = handle::insert(brokerd_message(it)),
            Ok(Outcome::Claim(it)) => event.claim = handle::insert(brokerd_claim(it)),
            Ok(Outcome::Request(request, responder)) => {
                event.message = handle::insert(brokerd_message(request));
                event.responder = handle::insert(responder);
            }
            Err(error) => event.status = report(error),
        }
        Ok(())
    })
}

/// Begins a brokerd_queue_put() of a copy of the payload. A poller's puts on one queue keep their
/// order: each starts, and its timeout too, when the one before has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brokerd_poller_put(
    poller: *mut brokerd_poller,
    tag: u64,
    queue: *const brokerd_queue,
    data: *const c_void,
    size: usize,
    envelope: *const brokerd_envelope,
    timeout_ms: i64,
) -> brokerd_status {
    guard(|| {
        let (queue, timeout) = (Arc::clone(&handle::get(queue)?.0), timeout(timeout_ms)?);
        // SAFETY: the contract.
        let item = unsafe { Item::read(data, size, envelope) }?.into_owned();
        handle::get_mut(poller)?.0.spawn(tag, &queue.client(), Some(queue.handle()), async move {
            queue.put_async(item, timeout).await.map(|()| Outcome::Nothing)
        })
    })
}

/// Begins a brokerd_queue_get().
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_poller_get(
    poller: *mut brokerd_poller,
    tag: u64,
    queue: *const brokerd_queue,
    timeout_ms: i64,
) -> brokerd_status {
    guard(|| {
        let (queue, timeout) = (Arc::clone(&handle::get(queue)?.0), timeout(timeout_ms)?);
        handle::get_mut(poller)?.0.spawn(tag, &queue.client(), None, async move {
            queue.get_async(timeout).await.map(Outcome::Message)
        })
    })
}

/// Begins a brokerd_queue_claim().
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_poller_claim(
    poller: *mut brokerd_poller,
    tag: u64,
    queue: *const brokerd_queue,
    timeout_ms: i64,
) -> brokerd_status {
    guard(|| {
        let (queue, timeout) = (Arc::clone(&handle::get(queue)?.0), timeout(timeout_ms)?);
        handle::get_mut(poller)?.0.spawn(tag, &queue.client(), None, async move {
            queue.claim_async(timeout).await.map(Outcome::Claim)
        })
    })
}

/// Begins a brokerd_handler_accept().
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_poller_accept(
    poller: *mut brokerd_poller,
    tag: u64,
    handler: *const brokerd_handler,
    timeout_ms: i64,
) -> brokerd_status {
    guard(|| {
        let (it, timeout) = (handle::get(handler)?, timeout(timeout_ms)?);
        let (handler, client) = (Arc::clone(&it.handler), it.client.clone());
        handle::get_mut(poller)?.0.spawn(tag, &it.client, None, async move {
            let (request, responder) = handler.accept_async(timeout).await?;
            Ok(Outcome::Request(request, brokerd_responder { responder, client }))
        })
    })
}

/// Begins a brokerd_stream_get().
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_poller_response(
    poller: *mut brokerd_poller,
    tag: u64,
    stream: *const brokerd_stream,
    timeout_ms: i64,
) -> brokerd_status {
    guard(|| {
        let (it, timeout) = (handle::get(stream)?, timeout(timeout_ms)?);
        let stream = Arc::clone(&it.stream);
        handle::get_mut(poller)?.0.spawn(tag, &it.client, None, async move {
            Ok(caller::next(&stream, timeout).await?.map_or(Outcome::Nothing, Outcome::Message))
        })
    })
}

/// Gives an operation up, without an event. That loses no message. A put may or may not happen.
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_poller_cancel(poller: *mut brokerd_poller, tag: u64) -> brokerd_status {
    guard(|| handle::get_mut(poller)?.0.remove(tag))
}

/// Cancels all its operations, closes its descriptor, and frees the handle.
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_poller_free(poller: *mut brokerd_poller) -> brokerd_status {
    handle::free(poller)
}
