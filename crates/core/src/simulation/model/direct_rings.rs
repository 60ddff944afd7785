//! Puts and takes of which the broker hears nothing.

use std::time::Duration;

use brokerd_protocol::Handle;

use super::queue::{Arrival, Letter};
use super::{Model, Wish};
use crate::ids::Caller;

/// Stands for the serial of the message at `position` in a direct ring, with gaps for latecomers.
pub fn serial_at(position: usize) -> u64 {
    2 * position as u64 + 2
}

impl Model {
    /// A put that began before others has its `position` among them. Any other must come last.
    pub fn put_in_direct_ring(
        &mut self,
        queue: Handle,
        tag: u64,
        bytes: &[u8],
        position: Option<usize>,
    ) {
        let id = self.find(queue).expect("a direct ring has a queue");
        let (payload, refs, delay) = (bytes.into(), Vec::new(), Duration::ZERO);
        self.accept(id, &Letter { tag, payload, refs, priority: 0, delay, ttl: None }, false);
        if let (Some(position), Some(entry)) = (position, self.queue(id).entries.last_mut()) {
            entry.arrival = Arrival::Earlier(serial_at(position) - 1);
        }
    }

    pub fn take_from_direct_ring(&mut self, queue: Handle, tag: u64, bytes: &[u8]) {
        let id = self.find(queue).expect("a direct ring has a queue");
        let queue = self.queue(id);
        let position = queue.position(tag).unwrap_or_else(|| panic!("{id:?} has no message {tag}"));
        let entry = queue.entries.remove(position);
        assert!(*entry.letter.payload == *bytes, "message {tag} has changed");
        assert!(!queue.ready().any(|other| queue.goes_before(other, &entry)), "{tag} overtakes");
        queue.tasks += 1;
    }

    /// A request that is answered with a pass must have done nothing.
    pub(super) fn withdraw(&mut self, caller: Caller) {
        let pending = self.pending.remove(&caller).expect("a pass answers a request");
        let is_untouched = match pending.wish {
            Wish::Put { letters, accepted: None } => letters.len() == 1,
            Wish::Get { get, sent, .. } => sent == 0 && !get.claim,
            _ => false,
        };
        assert!(is_untouched, "{caller:?} cannot be done at a direct ring");
        self.queues.values_mut().for_each(|queue| queue.putters.retain(|&it| it != caller));
    }
}
