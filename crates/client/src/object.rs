//! Bytes with a handle, which any client can read in place.

use std::time::Duration;

use brokerd_protocol::{Block, Handle, Request, error};

use crate::connection::Reply;
use crate::hold::Hold;
use crate::view::View;
use crate::{Client, Outgoing, Result, blocking_forms, bytes_of, loan};

/// An object that is still being written. Dropping it returns the space.
pub struct ObjectMut {
    view: View,
}

bytes_of!(mut ObjectMut.view);

impl Client {
    blocking_forms! {
        /// Borrows `len` bytes of the arena, to fill and then [seal](ObjectMut::seal).
        create_object, try_create_object, create_object_timeout = create_object_async(len: usize) -> ObjectMut
    }

    /// [`create_object`](Self::create_object) as a future.
    pub async fn create_object_async(
        &self,
        len: usize,
        timeout: Option<Duration>,
    ) -> Result<ObjectMut> {
        loan::borrow(self.connection(), None, len, timeout).await.map(ObjectMut::new)
    }

    /// Stores a copy of `payload` as an object.
    pub fn put_object(&self, payload: impl Outgoing) -> Result<Object> {
        let mut object = self.create_object(payload.size())?;
        payload.write_to(&mut object);
        object.seal()
    }

    /// Gets and holds the sealed object with this [handle](Object::handle).
    pub fn object(&self, handle: Handle) -> Result<Object> {
        match self.connection().call(&Request::Hold { handle })? {
            Reply::Opened(queue) => {
                drop(Hold::adopt(self.connection(), queue.handle));
                Err(error!(Invalid, "handle {handle} is a queue; open it with `queue_by_handle`"))
            }
            Reply::Refs(_) => {
                drop(Hold::adopt(self.connection(), handle));
                Err(error!(Invalid, "handle {handle} is a reference; hold it with `reference`"))
            }
            reply => Ok(Object::new(View::shared(self.connection(), reply.blocks()?[0]))),
        }
    }
}

impl ObjectMut {
    pub(crate) fn new(view: View) -> Self {
        Self { view }
    }

    /// Shortens the object to `len` bytes, if it is longer.
    pub fn truncate(&mut self, len: usize) {
        self.view.truncate(len);
    }

    /// Ends the writing. From now on, any client can get the object by its handle.
    pub fn seal(self) -> Result<Object> {
        let Block { handle, len, .. } = self.view.block();
        self.view.connection().call(&Request::Seal { handle, len })?.done()?;
        Ok(Object::new(self.view))
    }
}

/// A sealed object. It lives while a client or a message holds it, and this is one hold.
pub struct Object {
    view: View,
}

bytes_of!(Object.view);

impl Object {
    pub(crate) fn new(mut view: View) -> Self {
        view.share();
        Self { view }
    }

    pub(crate) fn view(&self) -> &View {
        &self.view
    }

    /// What [`Client::object`](crate::Client::object) finds it by.
    pub fn handle(&self) -> Handle {
        self.view.block().handle
    }

    /// Gives up this hold, as dropping it does.
    pub fn release(self) {}
}
