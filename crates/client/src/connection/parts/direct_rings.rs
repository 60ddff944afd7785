//! The direct rings that this client may use.

use std::collections::BTreeMap;

use brokerd_protocol::shared::direct::Seat;
use brokerd_protocol::{DirectAccess, Handle, Request};

use crate::connection::transport::Transport;

#[derive(Default)]
pub struct DirectRings {
    by_queue: BTreeMap<Handle, Seat>,
    /// By place: the number of the last direct ring that we have left. The daemon counts on our
    /// never writing there again, even if access to it is still on its way to us.
    left: BTreeMap<u32, u64>,
}

impl DirectRings {
    pub fn receive(&mut self, access: DirectAccess) {
        match self.by_queue.get_mut(&access.queue) {
            Some(seat) if seat.access.number == access.number => seat.access = access,
            _ if self.left.get(&access.place).is_some_and(|&left| left >= access.number) => {}
            _ => drop(self.by_queue.insert(access.queue, Seat::new(access))),
        }
    }

    #[inline]
    pub fn seat(&mut self, queue: Handle) -> Option<&mut Seat> {
        self.by_queue.get_mut(&queue)
    }

    pub fn forget(&mut self, queue: Handle) {
        self.by_queue.remove(&queue);
    }

    /// Has the daemon close the queue's direct ring, unless it has.
    #[cold]
    pub fn leave(&mut self, queue: Handle, transport: &mut Transport) {
        if let Some(Seat { access: DirectAccess { place, number, .. }, .. }) =
            self.by_queue.remove(&queue)
        {
            let left = self.left.entry(place).or_default();
            *left = number.max(*left);
            transport.tell(&Request::CloseDirect { number });
        }
    }
}
