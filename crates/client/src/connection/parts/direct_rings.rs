//! The direct rings that this client may use.

use std::collections::BTreeMap;

use brokerd_protocol::{DirectAccess, Handle, Request};

use crate::connection::transport::Transport;

#[derive(Default)]
pub struct DirectRings {
    by_queue: BTreeMap<Handle, DirectAccess>,
    /// By place: the number of the last direct ring that we have left. The daemon counts on our
    /// never writing there again, even if access to it is still on its way to us.
    left: BTreeMap<u32, u64>,
}

impl DirectRings {
    pub fn receive(&mut self, access: DirectAccess) {
        if self.left.get(&access.place).is_none_or(|&left| left < access.number) {
            self.by_queue.insert(access.queue, access);
        }
    }

    #[inline]
    pub fn get(&self, queue: Handle) -> Option<&DirectAccess> {
        self.by_queue.get(&queue)
    }

    pub fn forget(&mut self, queue: Handle) {
        self.by_queue.remove(&queue);
    }

    /// Has the daemon close the queue's direct ring, unless it has.
    #[cold]
    pub fn leave(&mut self, queue: Handle, transport: &mut Transport) {
        if let Some(DirectAccess { place, number, .. }) = self.by_queue.remove(&queue) {
            let left = self.left.entry(place).or_default();
            *left = number.max(*left);
            transport.tell(&Request::CloseDirect { number });
        }
    }
}
