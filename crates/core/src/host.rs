//! Everything that the broker needs of the world.

use brokerd_log::Change;
use brokerd_protocol::reports::Status;
use brokerd_protocol::shared::direct::{
    Gate, Inventory, Offered, RingKey, SHELVES, Span, Taker, Watch,
};
use brokerd_protocol::{Block, Event, Extent};

use crate::ids::ClientId;
use crate::objects::{Transfer, Transferred};

/// Of the answers that a host gives, only the readings of shared words, of direct rings and of
/// congestion affect the broker's state.
pub trait Host {
    /// Sends a frame. A client that has gone misses it.
    fn send(&mut self, client: ClientId, id: u64, event: &Event<'_>);

    /// Whether a client has much unread. If so, [`Broker::relieve`](crate::Broker::relieve) follows
    /// once it has caught up.
    fn is_congested(&mut self, _client: ClientId) -> bool {
        false
    }

    /// Reads one of a client's words.
    fn read_word(&mut self, client: ClientId, word: usize) -> u64;

    /// Sets one of a client's words, and returns what it was.
    fn swap_word(&mut self, client: ClientId, word: usize, count: u64) -> u64;

    /// [Advances](brokerd_protocol::shared::permit::advance) a permit, unless it has been
    /// withdrawn.
    fn advance_permit(&mut self, client: ClientId, word: usize, from: u64, to: u64) -> bool;

    /// These are the daemon's steps at a [`DirectRing`](brokerd_protocol::shared::direct::DirectRing).
    fn open_direct_ring(&mut self, key: RingKey);

    fn stock_direct_ring(
        &mut self,
        key: RingKey,
        shelf: usize,
        len: usize,
        blocks: &[Block],
        is_complete: bool,
    );

    fn look_at_direct_ring(&mut self, key: RingKey) -> Option<Span>;

    /// Sets a watch, and then looks.
    fn watch_direct_ring(&mut self, key: RingKey, watch: Watch) -> Option<Span>;

    fn set_direct_gate(&mut self, key: RingKey, gate: Gate) -> bool;

    fn append_to_direct_ring(
        &mut self,
        key: RingKey,
        first: u32,
        frames: &[u8],
        offers: &[Offered],
    );

    fn collect_from_direct_ring(&mut self, key: RingKey, counts: &[u32]) -> Vec<Option<Taker>>;

    fn survey_direct_ring(&mut self, key: RingKey, lens: &[usize; SHELVES]) -> Inventory;

    fn close_direct_ring(&mut self, key: RingKey, lens: &[usize; SHELVES]) -> Inventory;

    /// Gives the pages of a closed direct ring back to the kernel.
    fn clear_direct_ring(&mut self, place: u32);

    /// Copies out of the arena, for a client that does not map it.
    fn read_arena(&mut self, extent: Extent) -> Vec<u8>;

    /// Copies into the arena, for a client that does not map it.
    fn write_arena(&mut self, start: u64, bytes: &[u8]);

    /// Gives pages back to the kernel, and later calls [`Broker::trimmed`](crate::Broker::trimmed).
    fn trim(&mut self, extent: Extent);

    /// Moves bytes to or from the spill file, and later calls
    /// [`Broker::transferred`](crate::Broker::transferred) with this `number`.
    fn transfer(&mut self, number: u64, transfer: Transfer);

    /// Waits for a transfer to end, which is then not reported again. Only a cold start does this.
    fn await_transfer(&mut self) -> Transferred;

    /// Frees a part of the spill file, before any later write to it.
    fn free_spilled(&mut self, extent: Extent);

    /// Replaces the daemon, and answers request `id` when that is done or has failed.
    fn restart(&mut self, _client: ClientId, _id: u64) {}

    /// Whether the access lists make a member of a process with this user and these groups.
    fn is_member(&self, _uid: u32, _groups: Vec<u32>) -> bool {
        false
    }

    /// Writes a change to the disk, and later calls [`Broker::stored`](crate::Broker::stored).
    /// Changes come in the order of their numbers.
    fn store(&mut self, number: u64, change: &Change);

    /// Fills in what only the host knows.
    fn complete_status(&mut self, status: &mut Status);

    /// Tells the operator who has done something that cannot be undone.
    fn inform(&mut self, _message: &str) {}

    /// Tells the operator of something that looks wrong.
    fn warn(&mut self, message: &str);
}
