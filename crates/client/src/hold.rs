//! Holds, which keep things alive in the daemon, and views of the blocks that they keep.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::{fmt, slice};

use brokerd_protocol::{Block, Handle, Request};

use crate::connection::Connection;

/// Keeps an object, a queue or a topic alive until it is dropped.
pub struct Hold {
    connection: Arc<Connection>,
    handle: Handle,
    release: Release,
}

/// What the end of a hold tells the daemon.
#[derive(Clone, Copy)]
enum Release {
    InOrder,
    /// No other client can name what is held, so none can tell when it goes.
    Timeless,
    /// A put has taken the hold over.
    None,
}

impl Hold {
    /// Takes charge of a hold that the daemon has just counted.
    #[inline]
    pub(crate) fn adopt(connection: &Arc<Connection>, handle: Handle) -> Self {
        Self { connection: Arc::clone(connection), handle, release: Release::InOrder }
    }

    /// What is held.
    #[inline]
    pub fn handle(&self) -> Handle {
        self.handle
    }

    #[inline]
    pub(crate) fn connection(&self) -> &Arc<Connection> {
        &self.connection
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let request = Request::Release { handle: self.handle };
        // If the connection has ended, the daemon releases everything anyway.
        let _ = match self.release {
            Release::InOrder => self.connection.tell(&request),
            Release::Timeless => self.connection.tell_timeless(&request),
            Release::None => Ok(()),
        };
    }
}

impl fmt::Debug for Hold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Hold").field(&self.handle.0).finish()
    }
}

/// The bytes of a held block.
pub(crate) struct View {
    hold: Hold,
    offset: u64,
    len: u64,
    /// Others may have a view of the same bytes.
    is_shared: bool,
}

impl View {
    /// The only view of a block, unless it is made [shared](Self::into_shared).
    #[inline]
    pub fn adopt(connection: &Arc<Connection>, block: Block) -> Self {
        let Block { handle, offset, len } = block;
        Self { hold: Hold::adopt(connection, handle), offset, len, is_shared: false }
    }

    /// For the payload of a message that was delivered as unshared, and so has never been sealed.
    #[inline]
    pub fn into_private(mut self) -> Self {
        self.hold.release = Release::Timeless;
        self
    }

    /// Gives up writing, because others may read the block.
    #[inline]
    pub fn into_shared(self) -> Self {
        Self { is_shared: true, ..self }
    }

    #[inline]
    pub fn block(&self) -> Block {
        Block { handle: self.hold.handle, offset: self.offset, len: self.len }
    }

    #[inline]
    pub fn connection(&self) -> &Arc<Connection> {
        &self.hold.connection
    }

    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len as u64);
    }

    /// Ends the view without a release, because a put has taken the hold over.
    #[inline]
    pub fn hand_over(mut self) {
        self.hold.release = Release::None;
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        let start = self.connection().arena().start_of(&self.block());
        // SAFETY: `start_of` checked the bounds, and the hold keeps both the mapping and the block.
        // The daemon lets a client write to a block only while nobody else has a view of it.
        unsafe { slice::from_raw_parts(start, self.len as usize) }
    }

    /// # Panics
    /// If the view is shared.
    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        assert!(!self.is_shared, "a shared block is not for writing");
        let start = self.connection().arena().start_of(&self.block());
        // SAFETY: as in `bytes`, and a view that is not shared is the only one.
        unsafe { slice::from_raw_parts_mut(start, self.len as usize) }
    }
}
