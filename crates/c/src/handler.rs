//! Serving calls.

use std::ffi::{c_char, c_void};
use std::ptr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ::brokerd_client::{Client, GRACE, Handler, Responder, Result};
use brokerd_protocol::error;

use crate::arguments::{brokerd_bytes, places, result, text};
use crate::client::brokerd_client;
use crate::envelope::{Item, brokerd_envelope};
use crate::handle::{self, kind};
use crate::message::{NO_BYTES, brokerd_message};
use crate::status::{brokerd_status, guard};
use crate::take::fill;
use crate::wait::{block_for, block_on, timeout};

/// One of a service's handlers. Threads may share it, to serve several requests at once.
pub struct brokerd_handler {
    pub(crate) handler: Arc<Handler>,
    pub(crate) client: Client,
}
kind!(brokerd_handler, "handler");

/// Answers one call. If it is freed before the call's end, the caller gets BROKERD_WORKER_LOST.
pub struct brokerd_responder {
    pub(crate) responder: Responder,
    pub(crate) client: Client,
}
kind!(brokerd_responder, "responder");

/// Registers a handler of a service.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brokerd_handler_open(
    client: *const brokerd_client,
    service: *const c_char,
    handler: Option<&mut *mut brokerd_handler>,
) -> brokerd_status {
    handle::give(handler, || {
        let client = handle::get(client)?.0.clone();
        // SAFETY: the contract.
        let service = client.service(unsafe { text(service, "service") }?);
        Ok(brokerd_handler { handler: service.handler()?.into(), client })
    })
}

/// Begins the next call, or gives BROKERD_EMPTY.
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_handler_accept(
    handler: *const brokerd_handler,
    timeout_ms: i64,
    request: Option<&mut *mut brokerd_message>,
    responder: Option<&mut *mut brokerd_responder>,
) -> brokerd_status {
    guard(|| {
        let request = result(request, "request", ptr::null_mut());
        let (place, request) = (result(responder, "responder", ptr::null_mut())?, request?);
        let brokerd_handler { handler, client } = handle::get(handler)?;
        let (message, responder) = block_on(client, handler.accept_async(timeout(timeout_ms)?))?;
        *request = handle::insert(brokerd_message(message));
        *place = handle::insert(brokerd_responder { responder, client: client.clone() });
        Ok(())
    })
}

/// Begins up to `count` calls, and says in `taken` how many. It waits for more until the oldest has
/// been queued for `delay_us` microseconds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brokerd_handler_accept_many(
    handler: *const brokerd_handler,
    count: usize,
    delay_us: u64,
    timeout_ms: i64,
    requests: *mut *mut brokerd_message,
    responders: *mut *mut brokerd_responder,
    taken: Option<&mut usize>,
) -> brokerd_status {
    guard(|| {
        let taken = result(taken, "taken", 0)?;
        // SAFETY: the contract.
        let (requests, responders) = unsafe {
            (places(requests, count, "requests")?, places(responders, count, "responders")?)
        };
        let brokerd_handler { handler, client } = handle::get(handler)?;
        let (delay, timeout) = (Duration::from_micros(delay_us), timeout(timeout_ms)?);
        let calls = block_on(client, handler.accept_many_async(count, delay, timeout))?;
        let (messages, answers): (Vec<_>, Vec<_>) = calls.into_iter().unzip();
        let answer = |responder| brokerd_responder { responder, client: client.clone() };
        fill(requests, messages.into_iter().map(brokerd_message));
        *taken = fill(responders, answers.into_iter().map(answer));
        Ok(())
    })
}

/// Takes no more requests. Accepts that wait, in any thread, give BROKERD_SHUT_DOWN, and later ones
/// BROKERD_STALE. Calls that have been begun go on.
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_handler_retire(handler: *const brokerd_handler) -> brokerd_status {
    guard(|| handle::get(handler).map(|it| it.handler.retire()))
}

/// Retires the handler, and frees the handle.
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_handler_free(handler: *mut brokerd_handler) -> brokerd_status {
    handle::free(handler)
}

impl brokerd_responder {
    fn respond(&self, response: &Item<'_>, is_last: bool, timeout_ms: i64) -> Result<()> {
        let Self { responder, client } = self;
        let send = |timeout| responder.respond_async(response, is_last, timeout);
        let Some(timeout) = timeout(timeout_ms)? else { return block_on(client, send(None)) };
        // As with a put, the daemon's answers may come after the timeout. Room may not.
        let started = Instant::now();
        let left = |grace| (timeout + grace).saturating_sub(started.elapsed());
        let sent = match block_for(client, left(GRACE), responder.has_room_async(response)) {
            Some(Ok(true)) => block_for(client, left(GRACE), send(Some(left(Duration::ZERO)))),
            Some(Ok(false)) => block_for(client, left(Duration::ZERO), send(None)),
            failed => failed.map(|outcome| outcome.map(drop)),
        };
        sent.unwrap_or_else(|| {
            Err(error!(Full, "the caller or the arena has no room for a response; try again"))
        })
    }
}

/// Sends a response. It waits while the caller has too much unread or the arena is full, and then
/// gives BROKERD_FULL. Once nobody will read the response, it gives BROKERD_CANCELLED.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brokerd_responder_send(
    responder: *const brokerd_responder,
    data: *const c_void,
    size: usize,
    envelope: *const brokerd_envelope,
    timeout_ms: i64,
) -> brokerd_status {
    guard(|| {
        // SAFETY: the contract.
        let response = unsafe { Item::read(data, size, envelope) }?;
        handle::get(responder)?.respond(&response, false, timeout_ms)
    })
}

/// Sends the call's last response. The responder must still be freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brokerd_responder_reply(
    responder: *const brokerd_responder,
    data: *const c_void,
    size: usize,
    envelope: *const brokerd_envelope,
    timeout_ms: i64,
) -> brokerd_status {
    guard(|| {
        // SAFETY: the contract.
        let response = unsafe { Item::read(data, size, envelope) }?;
        handle::get(responder)?.respond(&response, true, timeout_ms)
    })
}

/// Says that the call has no more responses. The responder must still be freed.
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_responder_end(responder: *const brokerd_responder) -> brokerd_status {
    guard(|| handle::get(responder)?.responder.end())
}

/// Gives the caller BROKERD_HANDLER_FAILED with this message. The responder must still be freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brokerd_responder_fail(
    responder: *const brokerd_responder,
    message: *const c_char,
) -> brokerd_status {
    guard(|| {
        // SAFETY: the contract.
        let message = unsafe { crate::arguments::prose(message) };
        handle::get(responder)?
            .responder
            .fail(&message.ok_or_else(|| crate::arguments::null("message"))?)
    })
}

/// Gives BROKERD_CANCELLED once nobody will read another response, so that long work can stop.
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_responder_check(responder: *const brokerd_responder) -> brokerd_status {
    guard(|| match handle::get(responder)?.responder.is_cancelled() {
        true => Err(error!(Cancelled, "the call has ended or been cancelled; free its responder")),
        false => Ok(()),
    })
}

/// The caller's label for the request, which may be empty, and does not end in NUL.
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_responder_request_id(
    responder: *const brokerd_responder,
    id: Option<&mut brokerd_bytes>,
) -> brokerd_status {
    guard(|| {
        let id = result(id, "id", NO_BYTES)?;
        *id = brokerd_bytes::of(handle::get(responder)?.responder.request_id().as_bytes());
        Ok(())
    })
}

/// Frees the handle.
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_responder_free(responder: *mut brokerd_responder) -> brokerd_status {
    handle::free(responder)
}
