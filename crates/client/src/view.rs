//! Views: the bytes of blocks that this client holds.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::{mem, slice};

use brokerd_protocol::Block;
use brokerd_protocol::shared::direct::Stub;

use crate::connection::Connection;
use crate::hold::{Hold, Release};
use crate::ranges::{Kind, inner_pages};

/// The bytes of a held block.
pub(crate) struct View {
    hold: Hold,
    offset: u64,
    len: u64,
    /// Its place in the connection's table of ranges.
    entry: u32,
    /// Others may have a view of the same bytes.
    is_shared: bool,
}

impl View {
    /// A block that this client is to fill.
    #[inline]
    pub fn loaned(connection: &Arc<Connection>, block: Block) -> Self {
        Self::adopt(connection, block, Kind::Loaned)
    }

    /// A block that others may read too.
    #[inline]
    pub fn shared(connection: &Arc<Connection>, block: Block) -> Self {
        Self::adopt(connection, block, Kind::Shared)
    }

    /// The payload of a message that was delivered as unshared, and so has never been sealed.
    #[inline]
    pub fn exclusive(connection: &Arc<Connection>, block: Block) -> Self {
        let mut view = Self::adopt(connection, block, Kind::Exclusive);
        view.hold.release = Release::Timeless;
        view
    }

    #[inline]
    fn adopt(connection: &Arc<Connection>, block: Block, kind: Kind) -> Self {
        let Block { handle, offset, len } = block;
        let start = connection.arena().start_of(&block).expose_provenance();
        let entry = connection.ranges().lock().insert(start..start + len as usize, kind);
        let is_shared = kind == Kind::Shared;
        Self { hold: Hold::adopt(connection, handle), offset, len, entry, is_shared }
    }

    /// The same view, of a block that belongs to a direct ring if there is a `stub`.
    #[inline]
    pub fn at_ring(mut self, stub: Option<Stub>) -> Self {
        self.hold.release = stub.map_or(self.hold.release, Release::AtRing);
        self
    }

    #[inline]
    pub fn stub(&self) -> Option<Stub> {
        if let Release::AtRing(stub) = self.hold.release { Some(stub) } else { None }
    }

    /// Gives up writing, because others may read the block.
    pub fn share(&mut self) {
        self.is_shared = true;
        self.connection().ranges().lock().set_kind(self.entry, Kind::Shared);
    }

    pub fn is_shared(&self) -> bool {
        self.is_shared
    }

    #[inline]
    pub fn block(&self) -> Block {
        Block { handle: self.hold.handle(), offset: self.offset, len: self.len }
    }

    #[inline]
    pub fn connection(&self) -> &Arc<Connection> {
        self.hold.connection()
    }

    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len as u64);
        // The daemon may give the rest to another block.
        self.connection().ranges().lock().truncate(self.entry, len);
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

impl Drop for View {
    #[inline]
    fn drop(&mut self) {
        let connection = self.hold.connection();
        let entry = connection.ranges().lock().remove(self.entry);
        if entry.kind == Kind::Detached && !connection.is_inherited() {
            // SAFETY: the pages were this view's alone, and it has ended.
            if !unsafe { connection.arena().attach(inner_pages(&entry.bytes)) } {
                // The block's next message would not show through, so there must be none.
                self.hold.release = Release::None;
            }
        }
    }
}

/// A payload, in the arena or not.
pub(crate) enum Body {
    /// A small payload that came in its frame, or a copy of a shared one.
    Owned(Box<[u8]>),
    View(View),
}

impl Body {
    #[inline]
    pub fn view(&self) -> Option<&View> {
        match self {
            Self::Owned(_) => None,
            Self::View(view) => Some(view),
        }
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Owned(bytes) => bytes,
            Self::View(view) => view.bytes(),
        }
    }

    /// Copies the payload first, if it is shared.
    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        if self.view().is_some_and(View::is_shared) {
            *self = Self::Owned(self.bytes().into());
        }
        match self {
            Self::Owned(bytes) => bytes,
            Self::View(view) => view.bytes_mut(),
        }
    }

    pub fn truncate(&mut self, len: usize) {
        match self {
            Self::Owned(bytes) => *bytes = mem::take(bytes).into_iter().take(len).collect(),
            Self::View(view) => view.truncate(len),
        }
    }
}
