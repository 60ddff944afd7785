//! Objects: bytes with an id, which any client can read in place.

use std::ffi::c_void;
use std::ptr;

use ::brokerd_client::{Handle, Object, ObjectMut};

use crate::arguments::{brokerd_bytes, result};
use crate::client::brokerd_client;
use crate::handle::{self, kind};
use crate::message::NO_BYTES;
use crate::status::{brokerd_status, guard};
use crate::wait::{block_on, timeout};

/// An object that is still being written.
pub struct brokerd_draft(ObjectMut);
kind!(brokerd_draft, "draft");

/// A hold on a sealed object, which lives while a client or a message holds it.
pub struct brokerd_object(Object);
kind!(brokerd_object, "object");

/// Borrows `size` bytes of the arena, to fill and then seal.
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_object_create(
    client: *const brokerd_client,
    size: usize,
    timeout_ms: i64,
    draft: Option<&mut *mut brokerd_draft>,
) -> brokerd_status {
    handle::give(draft, || {
        let client = &handle::get(client)?.0;
        block_on(client, client.create_object_async(size, timeout(timeout_ms)?)).map(brokerd_draft)
    })
}

/// Where to write the object's bytes. It is valid until the draft ends.
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_draft_data(
    draft: *mut brokerd_draft,
    data: Option<&mut *mut c_void>,
) -> brokerd_status {
    guard(|| {
        let data = result(data, "data", ptr::null_mut())?;
        *data = handle::get_mut(draft)?.0.as_mut_ptr().cast();
        Ok(())
    })
}

/// Makes the bytes an object that any client can open by its id, and ends the draft.
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_draft_seal(
    draft: *mut brokerd_draft,
    object: Option<&mut *mut brokerd_object>,
) -> brokerd_status {
    let draft = handle::take(draft);
    handle::give(object, || draft?.0.seal().map(brokerd_object))
}

/// Returns the space of a draft that has not been sealed.
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_draft_free(draft: *mut brokerd_draft) -> brokerd_status {
    handle::free(draft)
}

/// Holds the object with this id, or gives BROKERD_STALE if it is gone.
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_object_open(
    client: *const brokerd_client,
    id: u64,
    object: Option<&mut *mut brokerd_object>,
) -> brokerd_status {
    handle::give(object, || handle::get(client)?.0.object(Handle(id)).map(brokerd_object))
}

/// What any client of the namespace opens the object by. Rust and Python call that its handle.
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_object_id(
    object: *const brokerd_object,
    id: Option<&mut u64>,
) -> brokerd_status {
    guard(|| {
        let id = result(id, "id", 0)?;
        *id = handle::get(object)?.0.handle().0;
        Ok(())
    })
}

/// The object's bytes, in place. They must not be written to.
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_object_payload(
    object: *const brokerd_object,
    payload: Option<&mut brokerd_bytes>,
) -> brokerd_status {
    guard(|| {
        let payload = result(payload, "payload", NO_BYTES)?;
        *payload = brokerd_bytes::of(&handle::get(object)?.0);
        Ok(())
    })
}

/// Gives up this hold.
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_object_free(object: *mut brokerd_object) -> brokerd_status {
    handle::free(object)
}
