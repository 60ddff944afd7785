//! Calling a service.

use std::ffi::{c_char, c_void};
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use ::brokerd_client::{Client, Message, Result, Service, Stream};
use brokerd_protocol::error;

use crate::arguments::{self, optional_text, result, text};
use crate::client::brokerd_client;
use crate::envelope::{Item, brokerd_envelope};
use crate::handle::{self, kind};
use crate::message::brokerd_message;
use crate::status::{brokerd_status, guard};
use crate::wait::{block_on, timeout};

/// The responses of one call. While they are not read, the call pauses.
pub struct brokerd_stream {
    pub(crate) stream: Arc<Stream>,
    pub(crate) client: Client,
}
kind!(brokerd_stream, "stream");

/// The terms of a call.
#[repr(C)]
pub struct brokerd_call_options {
    /// `sizeof(brokerd_call_options)`.
    pub struct_size: usize,
    /// The request's envelope.
    pub envelope: *const brokerd_envelope,
    /// A label, which the handler sees.
    pub request_id: *const c_char,
    /// How long the request waits while the service has no handler. Five seconds by default.
    pub handler_wait_ms: u64,
}

/// # Safety
/// The contract, for each pointer. The data lasts as long as the item.
unsafe fn prepare<'a>(
    client: &Client,
    service: *const c_char,
    (data, size): (*const c_void, usize),
    options: *const brokerd_call_options,
    timeout_ms: i64,
) -> Result<(Service, Item<'a>)> {
    // SAFETY: the caller's promise.
    let (mut service, request, request_id, handler_wait_ms) = unsafe {
        let options = arguments::options(options, "options")?;
        (
            client.service(text(service, "service")?),
            Item::read(data, size, options.envelope)?,
            optional_text(options.request_id, "request_id")?,
            options.handler_wait_ms,
        )
    };
    if let Some(id) = request_id {
        service = service.request_id(id);
    }
    if handler_wait_ms != 0 {
        service = service.handler_wait(Duration::from_millis(handler_wait_ms));
    }
    if let Some(deadline) = timeout(timeout_ms)? {
        service = service.deadline(deadline);
    }
    Ok((service, request))
}

/// Sends a request and waits for its one response. After the timeout the call is cancelled, and
/// gives BROKERD_TIMED_OUT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brokerd_call(
    client: *const brokerd_client,
    service: *const c_char,
    data: *const c_void,
    size: usize,
    options: *const brokerd_call_options,
    timeout_ms: i64,
    response: Option<&mut *mut brokerd_message>,
) -> brokerd_status {
    handle::give(response, || {
        let client = &handle::get(client)?.0;
        // SAFETY: the contract.
        let (service, request) =
            unsafe { prepare(client, service, (data, size), options, timeout_ms) }?;
        service.call(request).map(brokerd_message)
    })
}

/// Sends a request that may have any number of responses. The timeout is that of the whole call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brokerd_stream_open(
    client: *const brokerd_client,
    service: *const c_char,
    data: *const c_void,
    size: usize,
    options: *const brokerd_call_options,
    timeout_ms: i64,
    stream: Option<&mut *mut brokerd_stream>,
) -> brokerd_status {
    handle::give(stream, || {
        let client = handle::get(client)?.0.clone();
        // SAFETY: the contract.
        let (service, request) =
            unsafe { prepare(&client, service, (data, size), options, timeout_ms) }?;
        Ok(brokerd_stream { stream: service.stream(request)?.into(), client })
    })
}

/// Waits for the next response, or gives BROKERD_EMPTY, after which the call goes on. After the last
/// response, or any other error, this succeeds and stores NULL.
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_stream_get(
    stream: *const brokerd_stream,
    timeout_ms: i64,
    response: Option<&mut *mut brokerd_message>,
) -> brokerd_status {
    guard(|| {
        let response = result(response, "response", ptr::null_mut())?;
        let brokerd_stream { stream, client } = handle::get(stream)?;
        if let Some(message) = block_on(client, next(stream, timeout(timeout_ms)?))? {
            *response = handle::insert(brokerd_message(message));
        }
        Ok(())
    })
}

pub(crate) async fn next(stream: &Stream, timeout: Option<Duration>) -> Result<Option<Message>> {
    if timeout.is_some() && !stream.poll_async(timeout).await {
        return Err(error!(Empty, "the call has no response yet"));
    }
    stream.get_async().await
}

/// Cancels the call. The next get, in any thread, gives BROKERD_CANCELLED.
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_stream_cancel(stream: *const brokerd_stream) -> brokerd_status {
    guard(|| handle::get(stream).map(|it| it.stream.cancel()))
}

/// Frees the handle, and cancels the call unless it has ended.
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_stream_free(stream: *mut brokerd_stream) -> brokerd_status {
    handle::free(stream)
}
