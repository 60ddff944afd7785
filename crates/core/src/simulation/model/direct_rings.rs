//! What clients do at direct rings, of which the broker hears nothing.

use std::time::Duration;

use brokerd_protocol::{Delivery, Handle};

use super::queue::{Lapse, Letter, Stage};
use super::{Model, Wish};
use crate::ids::Caller;
use crate::simulation::host::{Output, tag_of};

impl Model {
    pub fn put_at_ring(&mut self, queue: Handle, tag: u64, bytes: &[u8]) {
        let id = self.find(queue).expect("a direct ring has a queue");
        assert!(self.queues[&id].putters.is_empty(), "{tag} jumps the line");
        let (payload, refs, delay) = (bytes.into(), Vec::new(), Duration::ZERO);
        let queue = &self.queues[&id];
        assert!(
            queue.rules.max_items.is_none_or(|max| queue.load(|_| true).items < max),
            "{id:?} is full"
        );
        self.accept(id, &Letter { tag, payload, refs, priority: 0, delay, ttl: None }, false);
    }

    /// A producer has found a ring of this much `room` full.
    pub fn refuse_at_ring(&self, queue: Handle, room: u32) {
        let id = self.find(queue).expect("a direct ring has a queue");
        assert!(self.queues[&id].load(|_| true).items >= room.into(), "{id:?} has room");
    }

    /// A consumer has found a ring empty, with its gate open.
    pub fn find_nothing_at_ring(&self, queue: Handle) {
        let id = self.find(queue).expect("a direct ring has a queue");
        assert_eq!(self.queues[&id].load(|_| true).items, 0, "{id:?} is not empty");
    }

    pub fn count_at_ring(&self, queue: Handle, count: Option<u32>, has_message: bool) {
        let id = self.find(queue).expect("a direct ring has a queue");
        let len = self.queues[&id].load(|_| true).items;
        assert!(
            count.is_none_or(|it| u64::from(it) == len) && (len > 0 || !has_message),
            "{id:?} has {len}"
        );
    }

    pub fn take_at_ring(
        &mut self,
        queue: Handle,
        output: &Output,
        delivery: &Delivery<'_>,
        deadline: Option<Duration>,
    ) {
        let Some(id) = self.find(queue) else { return };
        let (queue, tag) = (self.queue(id), tag_of(delivery.headers, &output.payload));
        let position = queue.check_next(tag, &output.payload, delivery);
        queue.check_no_offer_but_to(None);
        assert!(queue.entries[position].segment <= queue.passed, "epochs mix in {id:?}");
        if delivery.claim == 0 {
            queue.entries.remove(position);
            queue.tasks += 1;
        } else {
            let (by, lapse) = (
                Caller { id: delivery.claim, ..output.to },
                deadline.map_or(Lapse::Never, Lapse::After),
            );
            queue.entries[position].stage = Stage::Claimed { by, lapse };
        }
    }

    pub fn acknowledge_at_ring(&mut self, claim: Caller) {
        assert!(self.end_claim(claim).is_some(), "{claim:?} had ended already");
    }

    pub fn finish_task_at_ring(&mut self, queue: Handle) {
        if let Some(id) = self.find(queue) {
            assert!(!self.queues[&id].is_joined(true), "{id:?} has no unfinished task");
            self.queue(id).tasks -= 1;
        }
    }

    /// A get that is sent to a ring must have done nothing.
    pub(super) fn refer(&mut self, caller: Caller) {
        let wish = self.pending.remove(&caller).map(|pending| pending.wish);
        assert!(
            matches!(wish, None | Some(Wish::Get { sent: 0, .. })),
            "{caller:?} has been served"
        );
    }
}
