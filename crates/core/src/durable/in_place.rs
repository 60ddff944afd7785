//! Making a queue durable while it is in use, with the messages that it has.

use std::num::NonZeroU64;

use brokerd_protocol::error;

use super::Change;
use super::messages::Ready;
use crate::memory::Memory;
use crate::message::{EXTRAS_COST, Message};
use crate::queue::Rules;
use crate::table::{ClientId, ObjectId, QueueId};
use crate::{Broker, Host, Result};
use brokerd_units::format_size;

/// Gives a message the key that the disk knows it by. False if the disk cannot keep it.
fn give_key(message: &mut Message, memory: &mut Memory) -> bool {
    if !message.refs().is_empty() {
        return false;
    }
    memory.refund_message(message);
    message.set_key(NonZeroU64::new(message.serial));
    memory.charge_message(message);
    true
}

impl<H: Host> Broker<H> {
    /// [`make_durable`](Self::make_durable), unless the queue cannot be, or lacks the memory.
    pub(crate) fn try_make_durable(&mut self, id: QueueId) -> Result<()> {
        self.close_direct_ring(id);
        let (queue, memory) = (&self.state.queues[id], &self.state.memory);
        self.check_durable(queue.name.as_deref(), &Rules { durable: true, ..queue.rules })?;
        if queue.name.as_ref().and_then(|name| self.state.queue_names.get(name)) != Some(&id) {
            return Err(error!(NotFound, "{queue} has been deleted; open it again"));
        }
        if queue.rules.durable {
            return Ok(());
        }
        let plain = queue.messages().filter(|message| message.extras.is_none()).count() as u64;
        let cost = (plain + queue.claimed) * EXTRAS_COST;
        let free = memory.budget.saturating_sub(memory.used() - memory.ahead);
        if cost > free {
            let [cost, free] = [cost, free].map(format_size);
            return Err(error!(
                ArenaFull,
                "{queue} stays in memory only, because its backlog would take {cost} more as a \
                 durable one, and the arena has {free} free; let consumers catch up, and try again"
            ));
        }
        self.make_durable(id);
        Ok(())
    }

    /// Keeps a named queue and its dead letters, with all that they have and all that joins them.
    pub(crate) fn make_durable(&mut self, id: QueueId) {
        if self.state.queues[id].number != 0 {
            return;
        }
        self.close_direct_ring(id);
        self.take_back_credits(id);
        // An offer may have let its consumer write to a block that the disk is about to read.
        self.close_lanes(id, |_| true);
        let number = self.state.next_serial();
        let queue = &mut self.state.queues[id];
        (queue.number, queue.rules.durable) = (number, true);
        self.store_queue(id);
        self.store_backlog(id);
        if let Some(dead_letters) = self.find_dead_letters(id) {
            self.make_durable(dead_letters);
        }
        self.state.queues[id].durable_from = self.state.disk.last;
    }

    fn store_backlog(&mut self, id: QueueId) {
        let claims = self.claims_on(id);
        let state = &mut self.state;
        let (queue, mut left_out) = (&mut state.queues[id], 0);
        for message in queue.backlog.iter_mut().chain(queue.delayed.values_mut()) {
            left_out += u64::from(!give_key(message, &mut state.memory));
        }
        for (client, number) in &claims {
            let claim = state.clients[*client].claims.get_mut(number).expect("it was just found");
            left_out += u64::from(!give_key(&mut claim.message, &mut state.memory));
        }
        if left_out > 0 {
            self.host.warn(&format!(
                "{queue} is durable now, but {left_out} of its messages stay in memory only, \
                 because they hold references to objects or queues"
            ));
        }
        for (change, payload) in self.arrivals(id, &claims) {
            self.record_arrival(change, payload);
        }
    }

    /// The claims on a queue's messages, by client and number.
    fn claims_on(&self, id: QueueId) -> Vec<(ClientId, u64)> {
        if self.state.queues[id].claimed == 0 {
            return Vec::new();
        }
        let claims = self.state.claims().filter(|(.., claim)| claim.queue == id);
        claims.map(|(client, number, _)| (client, number)).collect()
    }

    /// What the disk must be told of a queue's messages, each with the block that it refers to.
    fn arrivals(&self, id: QueueId, claims: &[(ClientId, u64)]) -> Vec<(Change, Option<ObjectId>)> {
        let (state, queue) = (&self.state, &self.state.queues[id]);
        let claimed =
            claims.iter().filter_map(|(client, it)| state.clients[*client].claims.get(it));
        let ready = claimed.map(|claim| &claim.message).chain(queue.backlog.iter());
        let delayed =
            queue.delayed.iter().map(|(&(due, _), it)| (it, Ready::After(due - state.now)));
        (ready.map(|message| (message, Ready::Since(message.since))).chain(delayed))
            .filter(|(message, _)| message.key().is_some())
            .map(|(message, ready)| (self.arrival(id, message, ready, false), message.object()))
            .collect()
    }
}
