//! How a batch keeps other producers' messages out from between its own.
//!
//! A batch of several frames takes the queue's *turn*. It opens with an empty part, which waits
//! like any put. From then on its parts go first, and all other puts wait for its last.

use std::time::Duration;

use brokerd_protocol::error;
use brokerd_protocol::limits::TURN_TIMEOUT;

use super::waiting::Turn;
use super::{Part, Queue, Queues};
use crate::Result;
use crate::ids::{Caller, ClientId, QueueId};
use crate::objects::{Context, Objects};

/// How often those who wait behind a turn look whether its holder is still at work.
const REVIEW_INTERVAL: Duration = Duration::from_millis(100);

/// How long past its timeout a put waits for a turn to end, if the queue has room for it.
const OVERTIME: Duration = Duration::from_secs(1);

impl Queue {
    fn is_turn_of(&self, client: ClientId, part: Option<Part>) -> bool {
        self.puts
            .turn
            .zip(part)
            .is_some_and(|(it, part)| (it.client, it.batch) == (client, part.batch))
    }

    /// Fails a later part of a batch that has lost its turn.
    pub(super) fn check_turn(&self, client: ClientId, part: Part) -> Result<()> {
        self.check_open()?;
        if self.is_turn_of(client, Some(part)) {
            return Ok(());
        }
        Err(error!(
            Cancelled,
            "the batch stood still for {TURN_TIMEOUT:?} while other producers waited for {self}, \
             and they have gone ahead; put the rest again"
        ))
    }

    /// Whether a turn's holder waits for a loan that the puts behind it do not keep from it.
    fn will_get_memory(&self, objects: &Objects, id: QueueId, holder: ClientId) -> bool {
        let mut loans = objects.waitlist().iter().filter(|wait| !wait.sizes.is_empty());
        let loan =
            loans.find(|it| (it.demand.caller.client, it.demand.queue) == (holder, Some(id)));
        loan.is_some_and(|loan| {
            let waiting = self.puts.waiting.iter().flat_map(|put| &put.messages);
            let kept: u64 = waiting.filter(|it| it.was_loan).map(|it| it.message.size()).sum();
            kept == 0 || kept + loan.demand.cost <= objects.budget() / 8 * 7
        })
    }
}

impl Queues {
    /// Whether the first put is a batch that must let puts on credit arrive before it begins. They
    /// cannot be held back, so they would land in the middle if the batch had to wait for room.
    pub(super) fn batch_awaits_credit(&mut self, cx: &mut Context, id: QueueId) -> bool {
        let put = &self.table[id].puts.waiting[0];
        let is_overdue =
            || cx.env.clients.deadline(put.caller).is_some_and(|due| due <= cx.env.now());
        if put.accepted != Some(0) || put.messages.len() < 2 || is_overdue() {
            return false;
        }
        self.take_back_credit_on(cx, id);
        !self.table[id].puts.credit.is_empty()
    }

    /// A part has gone in whole.
    pub(super) fn continue_turn(
        &mut self,
        cx: &mut Context,
        id: QueueId,
        client: ClientId,
        part: Part,
    ) {
        let turn = Turn { client, batch: part.batch, since: cx.env.now() };
        self.table[id].puts.turn = part.more.then_some(turn);
        // Puts that are on their way were sent before the next part will be, and so precede it.
        self.take_back_credit_on(cx, id);
    }

    /// A batch has ended early.
    pub(super) fn end_turn(&mut self, id: QueueId, client: ClientId, part: Option<Part>) {
        if self.table[id].is_turn_of(client, part) {
            self.table[id].puts.turn = None;
            self.mark_dirty(id);
        }
    }

    /// Whether the first put must wait for another's batch. If that has stalled, its turn ends.
    pub(super) fn awaits_turn(&mut self, cx: &mut Context, id: QueueId) -> bool {
        let (queue, now) = (&mut self.table[id], cx.env.now());
        let Some((turn, first)) = queue.puts.turn.zip(queue.puts.waiting.front()) else {
            return false;
        };
        if queue.is_turn_of(first.caller.client, first.part) {
            return false;
        }
        let since =
            if queue.will_get_memory(cx.objects, id, turn.client) { now } else { turn.since };
        let lasts = cx.env.clients.is_connected(turn.client) && now - since < TURN_TIMEOUT;
        queue.puts.turn = lasts.then_some(Turn { since, ..turn });
        if lasts {
            self.wake_by(cx, id, now + REVIEW_INTERVAL);
        }
        lasts
    }

    /// Gives a put whose time is up a little more, once, if only a turn is in its way. So a queue
    /// with room is not called full.
    pub(super) fn grant_overtime(&mut self, cx: &mut Context, id: QueueId, caller: Caller) -> bool {
        let has_room = self.table[id].puts.turn.is_some() && self.make_room(cx, id, 0);
        let queue = &mut self.table[id];
        let position = queue.puts.waiting.iter().position(|put| has_room && put.caller == caller);
        let is_granted = position.is_some_and(|position| {
            !queue.is_turn_of(caller.client, queue.puts.waiting[position].part)
                && !std::mem::replace(&mut queue.puts.waiting[position].has_overtime, true)
        });
        if is_granted {
            cx.env.postpone(caller, OVERTIME);
        }
        is_granted
    }
}
