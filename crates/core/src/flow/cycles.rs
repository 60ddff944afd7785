//! Collects anonymous queues that only hold each other, as when a queue is put on itself.

use std::collections::BTreeMap;

use crate::holds::Held;
use crate::message::Message;
use crate::table::QueueId;
use crate::{Broker, Host};

impl<H: Host> Broker<H> {
    pub(crate) fn collect_cycles(&mut self) {
        let suspects = self
            .state
            .queues
            .iter()
            .filter(|(_, queue)| queue.is_anonymous() && queue.clients == 0);
        // For each suspect: its holds that do not come from another.
        let mut outside_holds: BTreeMap<QueueId, u64> =
            suspects.map(|(id, queue)| (id, queue.holds)).collect();
        for id in outside_holds.keys().copied().collect::<Vec<_>>() {
            for inner in self.queues_held_by(id) {
                outside_holds.entry(inner).and_modify(|holds| *holds -= 1);
            }
        }

        let mut reachable: Vec<QueueId> =
            outside_holds.iter().filter(|(_, holds)| **holds > 0).map(|(&id, _)| id).collect();
        while let Some(id) = reachable.pop() {
            if outside_holds.remove(&id).is_some() {
                reachable.extend(self.queues_held_by(id));
            }
        }
        // Dropping their messages breaks the cycles, and counting does the rest.
        for id in outside_holds.into_keys() {
            self.shut_down(id, true);
        }
    }

    fn queues_held_by(&self, id: QueueId) -> impl Iterator<Item = QueueId> {
        let queue = &self.state.queues[id];
        let contained = queue.messages().flat_map(Message::refs).filter_map(|held| match *held {
            Held::Queue(inner) => Some(inner),
            _ => None,
        });
        contained.chain(queue.dead_letters)
    }
}
