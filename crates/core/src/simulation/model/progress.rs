//! No request waits that could be served.

use std::time::Duration;

use brokerd_protocol::{Get, Order, WhenFull};

use super::queue::{Lapse, Stage, Verdict, wanted_by};
use super::{Model, Pending, Wish};
use crate::ids::Caller;
use crate::ids::QueueId;
use crate::objects::Load;
use crate::simulation::rig::Rig;
use brokerd_log::Phase;

/// The most that the slab of a small block can add to its cost.
const SLAB_SLACK: u64 = 16 << 10;

impl Model {
    /// Call it only when the broker has seen every frame, and has flushed.
    pub fn assert_nobody_waits_in_vain(&self, broker: &Rig) {
        for (&caller, pending) in &self.pending {
            assert!(!self.is_owed_an_answer(broker, caller, pending), "{caller:?} waits in vain");
        }
        for (&id, queue) in &self.queues {
            let is_unnoticed =
                |stage| matches!(stage, Stage::Claimed { lapse: Lapse::After(_), .. });
            let real = &broker.state.queues.table()[id];
            let will_look = real.direct.ring.is_some() && real.wake_at.is_some();
            assert!(
                will_look || !queue.entries.iter().any(|entry| is_unnoticed(entry.stage)),
                "a deadline has not begun"
            );
        }
    }

    fn has_news(&self, id: QueueId, get: &Get) -> bool {
        let queue = &self.queues[&id];
        queue.can_pass_mark() || queue.judge(get, false, self.now) != Verdict::Wait
    }

    fn is_owed_an_answer(&self, broker: &Rig, by: Caller, pending: &Pending) -> bool {
        // One that was not to wait for memory may have waited for the disk.
        let is_postponed = self.may_have_spilled
            && broker.state.clients.deadline(by).is_some_and(|due| {
                pending
                    .deadline
                    .is_some_and(|it| due <= it + Duration::from_secs(1) && self.now < due)
            });
        let is_overdue =
            !is_postponed && pending.deadline.is_some_and(|deadline| deadline <= self.now);
        let queue = pending.queue.map(|id| (id, &self.queues[&id]));
        let is_shut = queue.is_some_and(|(_, queue)| queue.phase != Phase::Open);
        match (&pending.wish, queue) {
            (Wish::Get { get, .. }, Some((id, queue))) => {
                // What others leave lying, on offer or at a ring, must come to it in the end.
                let real = &broker.state.queues.table()[id];
                let is_offered = |stage| matches!(stage, Stage::Offered { .. });
                let is_left_to_others = match real.direct.ring {
                    Some(_) => queue.ready().next().is_some() && !is_overdue,
                    None => queue.entries.iter().any(|entry| is_offered(entry.stage)),
                };
                let is_refused = !matches!(
                    queue.judge(get, false, self.now),
                    Verdict::Wait | Verdict::Deliver(_)
                );
                match is_left_to_others {
                    true => is_refused || real.wake_at.is_none(),
                    false => is_overdue || self.has_news(id, get),
                }
            }
            _ if is_overdue => true,
            (Wish::Put { letters, .. }, Some((id, queue))) => {
                let is_first = queue.putters.front() == Some(&by);
                let size = letters.front().map_or(0, |letter| letter.payload.len() as u64);
                let can_go = queue.rules.when_full == WhenFull::Refuse || self.has_room(id, size);
                let lacks_memory = broker.state.objects.wait_of(by).is_some()
                    && !self.has_memory(broker, Some(id), &[size]);
                // The consumers of a priority queue or a shuffle may have their shift at a ring.
                let real = &broker.state.queues.table()[id];
                let is_deferred = (queue.rules.order != Order::Fifo && real.direct.ring.is_some())
                    && real.wake_at.is_some_and(|it| it <= self.now + Duration::from_millis(1));
                is_shut || (is_first && can_go && !lacks_memory && !is_deferred)
            }
            (Wish::Loan { sizes }, _) => is_shut || self.has_memory(broker, pending.queue, sizes),
            (Wish::Join { tasks }, Some((_, queue))) => queue.is_joined(*tasks),
            (Wish::Barrier { producer }, Some((_, queue))) => !queue.at_barrier.contains(producer),
            (_, None) => true,
        }
    }

    fn has_room(&self, id: QueueId, size: u64) -> bool {
        self.outlets(id).into_iter().all(|id| {
            let queue = &self.queues[&id];
            let load = queue.load(|_| true);
            let batches = self.pending.values().filter_map(|pending| match pending.wish {
                Wish::Get { get, .. } if pending.queue == Some(id) => Some(get),
                _ => None,
            });
            let wanted = batches.map(|get| wanted_by(&get, &queue.rules)).max();
            queue.is_lossy()
                || !queue.can_hold(Load { items: 1, bytes: size })
                || queue.can_hold(Load { items: load.items + 1, bytes: load.bytes + size })
                || Some(load.items) < wanted
        })
    }

    /// Whether blocks clearly fit, with nobody else in line for them.
    fn has_memory(&self, broker: &Rig, id: Option<QueueId>, sizes: &[u64]) -> bool {
        let memory = &broker.state.objects;
        let outlets = id.map(|id| self.outlets(id)).unwrap_or_default();
        let may_add_to_tasks = id.is_none() && broker.state.scheduler.count_tasks() > 0;
        let is_hungry =
            !may_add_to_tasks && outlets.iter().all(|id| self.queues[id].load(|_| true).items == 0);
        let limit = if is_hungry { memory.budget() } else { memory.backlog_limit() };
        let cost =
            sizes.iter().map(|size| size + SLAB_SLACK).sum::<u64>() + 1024 * outlets.len() as u64;
        memory.waitlist().len() <= 1 && memory.used() - memory.usage().ahead + cost <= limit
    }
}
