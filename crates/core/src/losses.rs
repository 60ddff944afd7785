//! What a stop would drop: all unfinished work and named objects that are not on the disk.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::message::Message;
use super::queue::{Load, Role};
use super::table::QueueId;
use super::{Broker, Host};
use brokerd_units::format_size;

/// How many queues are named. The others share one line.
const NAMED_QUEUES: usize = 20;

fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

fn describe(Load { items, bytes }: Load, place: &str) -> String {
    format!("{} ({}) of {place}", count(items, "message"), format_size(bytes))
}

impl<H: Host> Broker<H> {
    /// Each loss in words, the longest backlogs first.
    pub fn losses(&mut self) -> Vec<String> {
        let mut backlogs = self.backlogs_in_memory();
        backlogs.sort_by_key(|(_, load)| Reverse(load.items));
        let (named, others) = backlogs.split_at(backlogs.len().min(NAMED_QUEUES));
        let mut losses: Vec<String> =
            named.iter().map(|&(id, load)| describe(load, &self.label_of(id))).collect();
        if !others.is_empty() {
            let items = others.iter().map(|(_, load)| load.items).sum();
            let bytes = others.iter().map(|(_, load)| load.bytes).sum();
            let place = count(others.len() as u64, "other queue");
            losses.push(describe(Load { items, bytes }, &place));
        }
        let (objects, tasks) = (self.state.refs.count_names(), self.state.scheduler.tasks.len());
        for (number, noun) in [(objects, "named object"), (tasks, "unfinished task")] {
            losses.extend((number > 0).then(|| count(number as u64, noun)));
        }
        losses
    }

    /// The unfinished messages that the disk does not have, claimed ones included.
    fn backlogs_in_memory(&mut self) -> Vec<(QueueId, Load)> {
        self.close_direct_rings();
        self.settle_all_lanes();
        let (queues, mut loads) = (&self.state.queues, BTreeMap::<QueueId, Load>::new());
        let queued = queues.iter().flat_map(|(id, queue)| queue.messages().map(move |it| (id, it)));
        let claimed = self.state.claims().map(|(.., claim)| (claim.queue, &claim.message));
        // What a worker's inbox has is counted among the tasks.
        let is_lost = |&(id, message): &(QueueId, &Message)| {
            message.key().is_none()
                && queues.get(id).is_some_and(|it| !matches!(it.role, Role::Inbox))
        };
        for (id, message) in queued.chain(claimed).filter(is_lost) {
            let load = loads.entry(id).or_default();
            *load = Load { items: load.items + 1, bytes: load.bytes + message.size() };
        }
        loads.into_iter().collect()
    }
}
