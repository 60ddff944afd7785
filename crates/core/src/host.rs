//! Everything that the broker needs of the world.

use brokerd_log::Change;
use brokerd_protocol::reports::Status;
use brokerd_protocol::shared::direct::{Item, Leftovers, RingKey, Survey};
use brokerd_protocol::{Event, Extent};

use crate::ids::ClientId;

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

    /// Reads one of a client's words. With `watch`, the client will report its next move.
    fn read_word(&mut self, client: ClientId, word: usize, watch: bool) -> u64;

    /// Sets one of a client's words, and returns what it was.
    fn swap_word(&mut self, client: ClientId, word: usize, count: u64) -> u64;

    /// [Advances](brokerd_protocol::shared::permit::advance) a permit, unless it has been
    /// withdrawn.
    fn advance_permit(&mut self, _client: ClientId, _word: usize, _from: u64, _to: u64) -> bool {
        true
    }

    /// Sets up a direct ring, with these messages in it.
    fn open_direct_ring(&mut self, key: RingKey, items: &[Item]);

    /// Counts what an open direct ring holds.
    fn survey_direct_ring(&mut self, key: RingKey) -> Survey;

    /// Ends a direct ring, wakes those who wait there, and returns what it held.
    fn close_direct_ring(&mut self, key: RingKey) -> Leftovers;

    /// Gives the pages of a closed direct ring back to the kernel.
    fn clear_direct_ring(&mut self, place: u32);

    /// Copies out of the arena, for a client that does not map it.
    fn read_arena(&mut self, extent: Extent) -> Vec<u8>;

    /// Copies into the arena, for a client that does not map it.
    fn write_arena(&mut self, start: u64, bytes: &[u8]);

    /// Gives pages back to the kernel, and later calls [`Broker::trimmed`](crate::Broker::trimmed).
    fn trim(&mut self, extent: Extent);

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

    /// Tells the operator of something that looks wrong.
    fn warn(&mut self, message: &str);
}
