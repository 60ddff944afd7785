//! Views: the bytes of blocks that this client holds.
#![allow(unsafe_code)]

use std::slice;
use std::sync::Arc;

use brokerd_protocol::Block;
use brokerd_protocol::shared::direct::Stub;

use crate::connection::Connection;
use crate::hold::{Hold, Release};
use crate::ranges::{Kind, inner_pages};

/// The bytes of a held block.
pub(crate) struct View {
    hold: Hold,
    /// If the block is a direct ring's. The daemon hears of its release only if that has closed.
    stub: Option<Stub>,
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
        Self { hold: Hold::adopt(connection, handle), stub: None, offset, len, entry, is_shared }
    }

    /// The same view, of a block that belongs to a direct ring if there is a `stub`.
    #[inline]
    pub fn at_ring(mut self, stub: Option<Stub>) -> Self {
        self.stub = stub;
        self
    }

    #[inline]
    pub fn stub(&self) -> Option<Stub> {
        self.stub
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
        (self.hold.release, self.stub) = (Release::None, None);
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
        // If this fails, the block's next message would not show through, so there must be none.
        let is_lost = entry.kind == Kind::Detached
            && !connection.is_inherited()
            // SAFETY: the pages were this view's alone, and it has ended.
            && !unsafe { connection.arena().attach(inner_pages(&entry.bytes)) };
        if is_lost || self.stub.is_some_and(|stub| connection.settle(stub)) {
            self.hold.release = Release::None;
        }
    }
}
