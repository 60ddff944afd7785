//! Which queues are durable, and making one so while it is in use.

use brokerd_log::{Change, Definition};
use brokerd_protocol::{Handle, error};
use brokerd_units::format_size;

use super::messages::give_key;
use crate::Result;
use crate::ids::QueueId;
use crate::objects::{Context, EXTRAS_COST, Message};
use crate::queues::{Queue, Queues, Role, Rules};

/// In a group's name on the disk, this stands between the topic's and its own. No name contains it.
pub(super) const GROUP_SEPARATOR: char = '\0';

impl Queues {
    /// Refuses rules that are durable, if a queue with this name cannot be.
    pub(in crate::queues) fn check_durable(&self, name: Option<&str>, rules: &Rules) -> Result<()> {
        match name {
            _ if !rules.durable => Ok(()),
            None => Err(error!(
                Invalid,
                "only a named queue can be durable, or a subscription group that is created so, since \
                 nothing else would be found after a restart; use a name, or leave durable unset"
            )),
            Some(_) if self.disk.is_present => Ok(()),
            Some(name) => Err(error!(
                Invalid,
                "queue {name:?} cannot be durable, because the daemon has no state directory; \
                 start it with --state-dir DIR, or set state_dir in its config and run `brokerctl \
                 restart`"
            )),
        }
    }

    pub fn is_durable(&self, queue: Handle) -> bool {
        self.find(queue).is_ok_and(|id| self.table[id].awaits_syncs())
    }

    /// Whether all that made a queue durable has been synced.
    pub(in crate::queues) fn has_reached_disk(&self, id: QueueId) -> bool {
        self.disk.is_synced_through(self.table[id].on_disk.since_change)
    }

    /// Tells the disk of a queue's rules and phase, if it is durable.
    pub(in crate::queues) fn store_queue(&mut self, cx: &mut Context, id: QueueId) {
        let Queue { ref name, ref role, ref rules, phase, payer, on_disk, .. } = self.table[id];
        let name = match *role {
            _ if !rules.durable => return,
            Role::Subscription { topic, group: Some(ref group) } => {
                format!(
                    "{}{GROUP_SEPARATOR}{group}",
                    self.table[topic].name.as_deref().unwrap_or_default()
                )
            }
            _ => name.clone().unwrap_or_default(),
        };
        let (number, settings, owner) = (on_disk.number, rules.encode(), cx.objects.user_of(payer));
        self.disk.store(
            cx,
            Change::Define(Box::new(Definition { number, name, phase, settings, owner })),
        );
    }

    pub(in crate::queues) fn store_deletion(&mut self, cx: &mut Context, id: QueueId) {
        if self.table[id].rules.durable {
            self.disk.store(cx, Change::Forget(self.table[id].on_disk.number));
        }
    }

    /// Keeps a queue on disk from now on, unless it cannot be durable or lacks the memory. False if
    /// its bundles have to come back first, after which this must be called again.
    pub(in crate::queues) fn try_make_durable(
        &mut self,
        cx: &mut Context,
        id: QueueId,
    ) -> Result<bool> {
        self.close_ring(cx, id);
        let queue = &self.table[id];
        if queue.rules.durable {
            return Ok(true);
        }
        self.check_durable(queue.name.as_deref(), &Rules { durable: true, ..queue.rules })?;
        if !self.has_its_name(id) {
            return Err(error!(NotFound, "{queue} has been deleted; open it again"));
        }
        let plain = queue.unclaimed().filter(|message| message.extras.is_none()).count() as u64;
        let both = [Some(id), self.find_dead_letters(id)].into_iter().flatten();
        let bundles = both.clone().flat_map(|it| self.table[it].messages.bundles());
        let bundled =
            bundles.map(|it| cx.objects.cost_of_opening(it) + it.load.items * EXTRAS_COST);
        let cost =
            cx.objects.weigh((plain + queue.messages.claimed) * EXTRAS_COST + bundled.sum::<u64>());
        let free = cx.objects.budget().saturating_sub(cx.objects.used() - cx.objects.usage().ahead);
        if cost > free {
            self.stop_gathering(id);
            let (queue, [cost, free]) = (&self.table[id], [cost, free].map(format_size));
            return Err(error!(
                ArenaFull,
                "{queue} stays in memory only, because its backlog would take {cost} more as a \
                 durable one, and the arena has {free} free; let consumers catch up, and try again"
            ));
        }
        let mut is_whole = true;
        for part in both {
            is_whole &= self.gather_bundles(cx, part)?;
        }
        match is_whole {
            true => {
                self.stop_gathering(id);
                self.make_durable(cx, id);
            }
            false => _ = self.awaiting_disk.insert(id),
        }
        Ok(is_whole)
    }

    /// Keeps a named queue and its dead letters, with all that they have and all that joins them.
    pub(in crate::queues) fn make_durable(&mut self, cx: &mut Context, id: QueueId) {
        if self.table[id].on_disk.number != 0 {
            return;
        }
        self.close_ring(cx, id);
        self.take_back_credit_on(cx, id);
        // An offer may have let its consumer write to a block that the disk is about to read.
        self.close_lane(cx, id);
        let queue = &mut self.table[id];
        (queue.on_disk.number, queue.rules.durable) = (cx.env.clock.next_serial(), true);
        self.store_queue(cx, id);
        self.store_backlog(cx, id);
        if let Some(dead_letters) = self.find_dead_letters(id) {
            self.make_durable(cx, dead_letters);
        }
        self.table[id].on_disk.since_change = self.disk.last;
    }

    fn store_backlog(&mut self, cx: &mut Context, id: QueueId) {
        let claims =
            (self.table[id].messages.claimed > 0).then(|| self.claims()).into_iter().flatten();
        let claims: Vec<_> = claims.filter(|it| it.2.queue == id).map(|it| (it.0, it.1)).collect();
        let (queue, mut left_out) = (&mut self.table[id], 0);
        let mut add_key = |message: &mut Message| {
            if !message.refs().is_empty() {
                return left_out += 1;
            }
            cx.objects.refund_message(message);
            give_key(message);
            cx.objects.charge_message(message);
        };
        queue
            .messages
            .backlog
            .iter_mut()
            .chain(queue.messages.delayed.iter_mut())
            .for_each(&mut add_key);
        for (client, number) in &claims {
            self.users[*client]
                .claims
                .get_mut(number)
                .into_iter()
                .for_each(|it| add_key(&mut it.message));
        }
        if let bundled @ 1.. = queue.messages.bundles().map(|it| it.load.items).sum::<u64>() {
            cx.env.host.warn(&format!(
                "{queue} is durable now, but {bundled} of its messages had been spilled, and would not \
                 outlast a stop"
            ));
        }
        if left_out > 0 {
            cx.env.host.warn(&format!(
                "{queue} is durable now, but {left_out} of its messages stay in memory only, \
                 because they hold references to objects or queues"
            ));
        }
        let claimed = claims.iter().filter_map(|(client, it)| self.users[*client].claims.get(it));
        let ready = claimed.map(|claim| &claim.message).chain(queue.messages.backlog.iter());
        let delayed = queue.messages.delayed.iter().map(|it| (it, Some(it.since)));
        for (message, due) in
            ready.map(|it| (it, None)).chain(delayed).filter(|it| it.0.key().is_some())
        {
            self.disk.store_queued(cx, queue, message, due);
        }
    }
}
