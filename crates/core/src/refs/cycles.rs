//! Collects values that only hold each other, as when a promise is kept with its own reference.

use std::collections::BTreeMap;

use brokerd_protocol::error;

use super::promises::failure;
use crate::holds::Held;
use crate::message::Message;
use crate::table::RefId;
use crate::{Broker, Host};

impl<H: Host> Broker<H> {
    /// A value can lead back to itself only if something contained it first, or through a queue.
    pub(super) fn suspect(&mut self, id: RefId, was_contained: bool) {
        let leads_back = |held: &Held| match held {
            Held::Ref(_) => was_contained,
            Held::Queue(_) => true,
            Held::Object(_) => false,
        };
        let refs = &mut self.state.refs;
        if refs.cells[id].value().is_some_and(|value| value.refs().iter().any(leads_back)) {
            refs.suspects.insert(id);
        }
    }

    pub(crate) fn collect_values(&mut self) {
        // For all that the suspects lead to: its holds that do not come from among these.
        let mut outside_holds = BTreeMap::new();
        let mut unseen: Vec<Held> =
            self.state.refs.suspects.iter().copied().map(Held::Ref).collect();
        let mut edges = Vec::new();
        while let Some(held) = unseen.pop() {
            if let Some(holds) = self.holds_if_unowned(held)
                && outside_holds.insert(held, holds).is_none()
            {
                let inner = self.contents_of(held);
                unseen.extend(&inner);
                edges.extend(inner);
            }
        }
        for inner in edges {
            outside_holds.entry(inner).and_modify(|holds| *holds -= 1);
        }

        let mut reachable: Vec<Held> =
            outside_holds.iter().filter(|(_, holds)| **holds > 0).map(|(&held, _)| held).collect();
        while let Some(held) = reachable.pop() {
            if outside_holds.remove(&held).is_some() {
                reachable.extend(self.contents_of(held));
            }
        }
        // Emptying the cells breaks the cycles, and counting does the rest.
        let freed = error!(Stale, "the object has been freed");
        for held in outside_holds.into_keys() {
            if let Held::Ref(id) = held {
                self.settle(id, failure(&freed), true);
            }
        }
    }

    /// The holds on a cell or a queue that no client has, and that may so be garbage.
    fn holds_if_unowned(&self, held: Held) -> Option<u64> {
        let (holds, clients) = match held {
            Held::Ref(id) => (self.state.refs.cells[id].holds, self.state.refs.cells[id].clients),
            Held::Queue(id) if self.state.queues[id].name.is_none() => {
                (self.state.queues[id].holds, self.state.queues[id].clients)
            }
            _ => return None,
        };
        (clients == 0).then_some(holds)
    }

    fn contents_of(&self, held: Held) -> Vec<Held> {
        match held {
            Held::Ref(id) => {
                let cell = &self.state.refs.cells[id];
                let contained = cell.value().into_iter().flat_map(Message::refs).copied();
                contained.chain(cell.target().map(Held::Ref)).collect()
            }
            Held::Queue(id) => {
                let queue = &self.state.queues[id];
                let contained = queue.messages().flat_map(Message::refs).copied();
                contained.chain(queue.dead_letters.map(Held::Queue)).collect()
            }
            Held::Object(_) => Vec::new(),
        }
    }
}
