//! Reading a message.

use std::ffi::c_char;
use std::ptr;

use brokerd_client::{Message, Result};
use brokerd_protocol::error;

use crate::arguments::{brokerd_bytes, result, text};
use crate::claim::brokerd_claim;
use crate::handle::{self, kind};
use crate::status::{brokerd_status, guard};

/// The most dimensions that an array can have, as in NumPy.
pub const BROKERD_MAX_DIMENSIONS: usize = 64;

/// What a result holds after a failure.
pub(crate) const NO_BYTES: brokerd_bytes = brokerd_bytes { data: ptr::null(), size: 0 };

/// A message. Its bytes stay valid, and count against the arena's budget, until it is freed.
pub struct brokerd_message(pub(crate) Message);
kind!(brokerd_message, "message");

/// A typed array in row-major order.
#[repr(C)]
pub struct brokerd_array {
    /// The elements, which belong to the message.
    pub elements: brokerd_bytes,
    /// Their type as NumPy writes it, such as `"<f4"`.
    pub dtype: [c_char; 8],
    /// How many dimensions there are.
    pub dimensions: usize,
    /// The length of each.
    pub shape: [usize; BROKERD_MAX_DIMENSIONS],
}

/// The whole of a call that reads a fact of a message, which may be that of a claim.
#[inline(always)]
fn read<T>(
    message: *const brokerd_message,
    (place, name, empty): (Option<&mut T>, &str, T),
    fact: impl FnOnce(&Message) -> Result<T>,
) -> brokerd_status {
    guard(|| {
        let (place, claim) = (result(place, name, empty)?, message.cast::<brokerd_claim>());
        *place = fact(match handle::is(claim) {
            true => handle::get(claim)?.0.message(),
            false => &handle::get(message)?.0,
        })?;
        Ok(())
    })
}

/// The payload, in place. It must not be written to.
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_message_payload(
    message: *const brokerd_message,
    payload: Option<&mut brokerd_bytes>,
) -> brokerd_status {
    read(message, (payload, "payload", NO_BYTES), |message| Ok(brokerd_bytes::of(message)))
}

/// The payload as a typed array, in place, or BROKERD_ENCODING if it is none.
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_message_array(
    message: *const brokerd_message,
    array: Option<&mut brokerd_array>,
) -> brokerd_status {
    let empty = || brokerd_array {
        elements: NO_BYTES,
        dtype: [0; 8],
        dimensions: 0,
        shape: [0; BROKERD_MAX_DIMENSIONS],
    };
    read(message, (array, "array", empty()), |message| {
        let (found, mut array) = (message.array()?, empty());
        array.elements = brokerd_bytes::of(found.data());
        array.dimensions = found.shape().len();
        array.shape[..array.dimensions].copy_from_slice(found.shape());
        (array.dtype.iter_mut().zip(found.dtype().bytes())).for_each(|(to, it)| *to = it as c_char);
        Ok(array)
    })
}

/// The value of a header, which does not end in NUL, or BROKERD_NOT_FOUND.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brokerd_message_header(
    message: *const brokerd_message,
    name: *const c_char,
    value: Option<&mut brokerd_bytes>,
) -> brokerd_status {
    read(message, (value, "value", NO_BYTES), |message| {
        // SAFETY: the contract.
        let name = unsafe { text(name, "name") }?;
        let value = message.header(name).map(|value| brokerd_bytes::of(value.as_bytes()));
        value.ok_or_else(|| error!(NotFound, "the message has no header {name:?}"))
    })
}

/// The id of one of the objects that the message keeps alive, or BROKERD_NOT_FOUND past the last.
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_message_object(
    message: *const brokerd_message,
    index: usize,
    id: Option<&mut u64>,
) -> brokerd_status {
    read(message, (id, "id", 0), |message| {
        let (objects, count) = (message.contained(), message.contained().len());
        let id = objects.get(index).map(|object| object.handle().0);
        id.ok_or_else(|| error!(NotFound, "the message has {count} objects, so none at {index}"))
    })
}

/// Which attempt this is, from 1.
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_message_attempt(
    message: *const brokerd_message,
    attempt: Option<&mut u32>,
) -> brokerd_status {
    read(message, (attempt, "attempt", 0), |message| Ok(message.attempt()))
}

/// How its producer says that the payload is to be read: one of `BROKERD_ENCODING_*`.
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_message_encoding(
    message: *const brokerd_message,
    encoding: Option<&mut u64>,
) -> brokerd_status {
    read(message, (encoding, "encoding", 0), |message| Ok(message.encoding().0.into()))
}

/// Frees the message and its bytes.
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_message_free(message: *mut brokerd_message) -> brokerd_status {
    handle::free(message)
}
