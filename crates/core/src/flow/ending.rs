//! How work ends: joins, epochs, registered producers and shutdown.

use std::time::Duration;

use brokerd_protocol::limits::{MAX_MARKS, MAX_PRODUCERS};
use brokerd_protocol::{Handle, error};

use super::claims::shorten;
use crate::client::Caller;
use crate::durable::Answer;
use crate::queue::{Joiner, Phase, Queue};
use crate::table::{ClientId, QueueId};
use crate::waiting::Awaits;
use crate::{Broker, Host, Result};

impl Queue {
    fn unfinished_tasks(&self) -> i64 {
        self.tasks + self.unfinished() as i64
    }

    fn all_producers_have_come(&self) -> bool {
        self.producers.ever_registered >= self.rules.producers
    }

    fn mark_epoch(&mut self) -> Result<()> {
        if self.segments.mark(None) {
            return Ok(());
        }
        Err(error!(
            Limit,
            "{self} has {MAX_MARKS} epochs that wait to be consumed, which is the limit"
        ))
    }
}

impl<H: Host> Broker<H> {
    pub(crate) fn join(
        &mut self,
        caller: Caller,
        queue: Handle,
        timeout: Option<Duration>,
        tasks: bool,
    ) -> Result<()> {
        let id = self.find_queue(queue)?;
        self.park(caller, Awaits::Join(id), timeout, 0)?;
        self.state.queues[id].joiners.push(Joiner { caller, tasks });
        self.stir(id);
        Ok(())
    }

    pub(crate) fn task_done(&mut self, queue: Handle) -> Result<()> {
        let id = self.find_queue(queue)?;
        self.settle_lanes(id, false);
        let queue = &mut self.state.queues[id];
        if queue.unfinished_tasks() <= 0 {
            return Err(error!(
                Invalid,
                "task_done() called too many times: {queue} has no unfinished task"
            ));
        }
        queue.tasks -= 1;
        self.stir(id);
        Ok(())
    }

    pub(super) fn serve_joiners(&mut self, id: QueueId) {
        let queue = &mut self.state.queues[id];
        if queue.joiners.is_empty() {
            return;
        }
        let (messages_done, tasks_done) = (queue.unfinished() == 0, queue.unfinished_tasks() <= 0);
        let is_done = |joiner: &mut Joiner| if joiner.tasks { tasks_done } else { messages_done };
        for Joiner { caller, .. } in queue.joiners.extract_if(.., is_done).collect::<Vec<_>>() {
            self.unpark(caller);
            self.answer_for(id, caller, Answer::Changed(0));
        }
    }

    pub(crate) fn end_epoch(
        &mut self,
        caller: Caller,
        queue: Handle,
        producer: Option<u64>,
        timeout: Option<Duration>,
    ) -> Result<()> {
        let id = self.find_unless_inbox(queue)?;
        self.state.queues[id].check_open()?;
        self.stir(id);
        let Some(producer) = producer else {
            self.state.queues[id].mark_epoch()?;
            self.reply_done(caller, 0);
            return Ok(());
        };
        let queue = &self.state.queues[id];
        if self.state.clients[caller.client].producers.get(&producer) != Some(&id)
            || queue.producers.at_barrier.contains_key(&producer)
        {
            return Err(error!(
                Invalid,
                "{producer} is no producer of {queue}, or is ending an epoch already"
            ));
        }
        self.park(caller, Awaits::Producers(id), timeout, 0)?;
        self.state.queues[id].producers.at_barrier.insert(producer, caller);
        self.lift_barrier(id);
        Ok(())
    }

    /// Marks the epoch's end once every producer has come to it.
    fn lift_barrier(&mut self, id: QueueId) {
        let queue = &mut self.state.queues[id];
        let arrived = queue.producers.at_barrier.len();
        if arrived == 0
            || arrived < queue.producers.active as usize
            || !queue.all_producers_have_come()
        {
            return;
        }
        let marked = queue.mark_epoch();
        for caller in std::mem::take(&mut queue.producers.at_barrier).into_values() {
            self.unpark(caller);
            match &marked {
                Ok(()) => self.reply_done(caller, 0),
                Err(error) => self.reply_failure(caller, error),
            }
        }
    }

    pub(crate) fn register(&mut self, client: ClientId, queue: Handle) -> Result<u64> {
        let id = self.find_unless_inbox(queue)?;
        self.state.queues[id].check_open()?;
        if self.state.clients[client].producers.len() >= MAX_PRODUCERS {
            return Err(error!(
                Limit,
                "this client has {MAX_PRODUCERS} registered producers, which is the limit"
            ));
        }
        let producers = &mut self.state.queues[id].producers;
        producers.active += 1;
        producers.ever_registered = producers.ever_registered.saturating_add(1);
        let number = self.state.next_serial();
        self.state.clients[client].producers.insert(number, id);
        Ok(number)
    }

    pub(crate) fn finish_producer(
        &mut self,
        client: ClientId,
        number: u64,
        failure: Option<&str>,
    ) -> Result<()> {
        let owner = &mut self.state.clients[client];
        let id = owner
            .producers
            .remove(&number)
            .ok_or_else(|| error!(Stale, "this client has no producer {number}"))?;
        let loss = failure.map(|reason| format!("{}: {}", owner.label(), shorten(reason)));
        let Some(queue) = self.state.queues.get_mut(id) else { return Ok(()) };
        if let Some(&caller) = queue.producers.at_barrier.get(&number) {
            self.cancel(caller);
        }

        let queue = &mut self.state.queues[id];
        queue.producers.active -= 1;
        let is_last = queue.producers.active == 0 && queue.all_producers_have_come();
        // Once someone has shut the queue down, its producers are expected to stop anyhow.
        if let Some(loss) = loss.filter(|_| queue.phase == Phase::Open) {
            queue.producers.loss.get_or_insert_with(|| loss.clone());
            if !is_last {
                queue.segments.mark(Some(loss));
            }
        }
        if is_last {
            self.shut_down(id, false)
        } else {
            self.lift_barrier(id)
        }
        self.stir(id);
        Ok(())
    }

    pub(crate) fn lose_producers_of(&mut self, client: ClientId) {
        while let Some((&number, _)) = self.state.clients[client].producers.first_key_value() {
            let _ = self.finish_producer(client, number, Some("it went away without finishing"));
        }
    }

    pub(crate) fn shut_down(&mut self, id: QueueId, immediate: bool) {
        self.close_direct_ring(id);
        let queue = &mut self.state.queues[id];
        let phase = if immediate { Phase::Closed } else { Phase::Draining };
        if queue.phase < phase {
            queue.phase = phase;
            self.store_queue(id);
        }
        let queue = &self.state.queues[id];
        if let Err(error) = queue.check_open() {
            let putters = queue.putters.iter().map(|putter| putter.caller);
            for caller in
                putters.chain(queue.producers.at_barrier.values().copied()).collect::<Vec<_>>()
            {
                self.fail(caller, &error);
            }
            self.fail_loans_for(id, &error);
        }
        self.take_back_credits(id);
        if immediate {
            self.purge(id);
        }
        self.stir(id);
    }

    /// Drops the messages that wait, and returns how many.
    pub(crate) fn purge(&mut self, id: QueueId) -> u64 {
        self.close_lanes(id, |_| true);
        let mut dropped = 0;
        while let Some(message) = self.state.queues[id].pop_oldest() {
            self.discard(message);
            dropped += 1;
        }
        self.state.queues[id].totals.dropped += dropped;
        self.stir(id);
        dropped
    }

    /// Ends the gets and joins on a queue that is about to go.
    pub(super) fn fail_everyone(&mut self, id: QueueId) {
        let error =
            error!(ShutDown, "{} is gone, because nobody held it any more", self.state.queues[id]);
        while let queue = &self.state.queues[id]
            && let Some(caller) = queue
                .getters
                .get(0)
                .map(|getter| getter.caller)
                .or(queue.joiners.first().map(|joiner| joiner.caller))
        {
            self.fail(caller, &error);
        }
    }
}
