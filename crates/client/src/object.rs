//! Bytes with a handle, which any client can read in place.

use brokerd_protocol::{Block, Handle, Request};

use crate::view::View;
use crate::{Result, bytes_of};

/// An object that is still being written. Dropping it returns the space.
pub struct ObjectMut {
    view: View,
}

bytes_of!(mut ObjectMut.view);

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
