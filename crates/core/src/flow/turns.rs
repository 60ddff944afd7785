//! Turns: how a batch of several frames keeps other producers' messages out from between them.
//!
//! The batch opens with an empty part, which waits in line like any put. From then on its parts go
//! to the head of the line, and all other puts wait for its last.

use std::time::Duration;

use brokerd_protocol::error;
use brokerd_protocol::limits::TURN_TIMEOUT;

use crate::client::Caller;
use crate::queue::{Part, Queue, Turn};
use crate::table::{ClientId, QueueId};
use crate::{Broker, Host, Result};

/// How often those who wait behind a turn look whether its holder is still at work.
const REVIEW_INTERVAL: Duration = Duration::from_millis(100);

/// How long past its timeout a put waits for a turn to end, if the queue has room for it.
const OVERTIME: Duration = Duration::from_secs(1);

impl Queue {
    fn is_turn_of(&self, client: ClientId, part: Option<Part>) -> bool {
        let batch = part.map(|part| part.batch);
        self.turn.as_ref().is_some_and(|turn| turn.client == client && Some(turn.batch) == batch)
    }

    /// Whether another client has the turn.
    pub(crate) fn holds_back(&self, client: ClientId) -> bool {
        self.turn.as_ref().is_some_and(|turn| turn.client != client)
    }
}

impl<H: Host> Broker<H> {
    /// Fails a later part of a batch that has lost its turn.
    pub(super) fn check_turn(&self, id: QueueId, client: ClientId, part: Part) -> Result<()> {
        let queue = &self.state.queues[id];
        queue.check_open()?;
        if queue.is_turn_of(client, Some(part)) {
            return Ok(());
        }
        Err(error!(
            Cancelled,
            "the batch stood still for {TURN_TIMEOUT:?} while other producers waited for {queue}, \
             and they have gone ahead; put the rest again"
        ))
    }

    /// A part has gone in whole.
    pub(super) fn pass_turn(&mut self, id: QueueId, client: ClientId, part: Part) {
        let turn = Turn { client, batch: part.batch, since: self.state.now };
        self.state.queues[id].turn = part.more.then_some(turn);
        // Puts that are on their way were sent before the next part will be, and so precede it.
        self.take_back_credits(id);
    }

    /// A batch has ended early.
    pub(super) fn end_turn(&mut self, id: QueueId, client: ClientId, part: Option<Part>) {
        if self.state.queues[id].is_turn_of(client, part) {
            self.state.queues[id].turn = None;
            self.stir(id);
        }
    }

    /// Whether the first putter must wait for another's batch. If that has stalled, its turn ends.
    pub(super) fn awaits_turn(&mut self, id: QueueId) -> bool {
        let (queue, now) = (&self.state.queues[id], self.state.now);
        let (Some(turn), Some(first)) = (&queue.turn, queue.putters.front()) else { return false };
        if queue.is_turn_of(first.caller.client, first.part) {
            return false;
        }
        let since = if self.will_get_memory(id, turn.client) { now } else { turn.since };
        let is_there = self.state.clients.get(turn.client).is_some_and(|client| client.connected);
        let holds = is_there && now - since < TURN_TIMEOUT;
        self.state.queues[id].turn = holds.then_some(Turn { since, ..*turn });
        if holds {
            self.wake_queue_by(id, now + REVIEW_INTERVAL);
        }
        holds
    }

    /// Whether a turn's holder waits for memory that the puts behind it do not keep from it.
    fn will_get_memory(&self, id: QueueId, holder: ClientId) -> bool {
        let memory = &self.state.memory;
        memory.line.iter().find_map(|need| need.cost_of_loan(holder, id)).is_some_and(|cost| {
            let letters = self.state.queues[id].putters.iter().flat_map(|putter| &putter.letters);
            let loans = letters.filter(|letter| letter.was_loan);
            let kept: u64 = loans.map(|letter| letter.message.size()).sum();
            kept == 0 || kept + cost <= memory.budget / 8 * 7
        })
    }

    /// Gives a put whose time is up a little more, once, if only a turn is in its way. So a queue
    /// with room is not called full.
    pub(crate) fn grant_overtime(&mut self, id: QueueId, caller: Caller) -> bool {
        let has_room = self.state.queues[id].turn.is_some() && self.make_room(id, 0);
        let Queue { turn, putters, .. } = &mut self.state.queues[id];
        let holder = turn.as_ref().filter(|_| has_room).map(|turn| (turn.client, turn.batch));
        let Some(putter) = holder.and_then(|_| putters.iter_mut().find(|it| it.caller == caller))
        else {
            return false;
        };
        let is_holder = holder == putter.part.map(|part| (caller.client, part.batch));
        let is_granted = !is_holder && !std::mem::replace(&mut putter.has_overtime, true);
        if is_granted {
            self.postpone(caller, OVERTIME);
        }
        is_granted
    }
}
