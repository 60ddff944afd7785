//! How work ends: joins, epochs, registered producers and shutdown.

use std::time::Duration;

use brokerd_protocol::limits::{MAX_MARKS, MAX_PRODUCERS};
use brokerd_protocol::{Error, Fate, Handle, error};

use super::waiting::WaitingJoin;
use super::{Answer, Phase, Queue, Queues};
use crate::Result;
use crate::clients::Awaits;
use crate::ids::{Caller, ClientId, QueueId};
use crate::names::shorten;
use crate::objects::{Context, Message};

impl Queue {
    pub(super) fn unfinished_tasks(&self) -> i64 {
        self.tasks + self.messages.unfinished() as i64
    }

    fn all_producers_have_come(&self) -> bool {
        self.producers.ever_registered >= self.rules.producers
    }

    fn mark_epoch(&mut self) -> Result<()> {
        if self.messages.segments.mark(None) {
            return Ok(());
        }
        let what = format!("{MAX_MARKS} epochs that wait to be consumed");
        Err(error!(Limit, "{self} has {what}, which is the limit"))
    }
}

impl Queues {
    pub fn join(
        &mut self,
        cx: &mut Context,
        caller: Caller,
        queue: Handle,
        timeout: Option<Duration>,
        tasks: bool,
    ) -> Result<()> {
        let id = self.find_source(queue)?;
        cx.env.park(caller, Awaits::Join(id), timeout)?;
        self.table[id].joins.push(WaitingJoin { caller, tasks });
        self.mark_dirty(id);
        Ok(())
    }

    pub fn task_done(&mut self, cx: &mut Context, queue: Handle) -> Result<()> {
        let id = self.find_source(queue)?;
        self.close_ring_for_task(cx, id);
        self.poll_takes(cx, id);
        let queue = &mut self.table[id];
        if queue.unfinished_tasks() <= 0 {
            let cause = format!("{queue} has no unfinished task");
            return Err(error!(Invalid, "task_done() called too many times: {cause}"));
        }
        queue.tasks -= 1;
        self.mark_dirty(id);
        Ok(())
    }

    pub(super) fn serve_joins(&mut self, cx: &mut Context, id: QueueId) {
        let queue = &mut self.table[id];
        // A ring is closed as soon as it is empty.
        if queue.joins.is_empty() || queue.direct.ring.is_some() {
            return;
        }
        let (no_messages, no_tasks) =
            (queue.messages.unfinished() == 0, queue.unfinished_tasks() <= 0);
        let is_done = |join: &mut WaitingJoin| if join.tasks { no_tasks } else { no_messages };
        for join in queue.joins.extract_if(.., is_done).collect::<Vec<_>>() {
            cx.env.unpark(join.caller);
            self.answer_for(cx, id, join.caller, Answer::Changed(0));
        }
    }

    pub fn time_out_join(&mut self, cx: &mut Context, id: QueueId, caller: Caller) {
        self.fail(
            cx,
            caller,
            &error!(TimedOut, "{} still has unfinished messages", self.table[id]),
        );
    }

    pub fn end_epoch(
        &mut self,
        cx: &mut Context,
        caller: Caller,
        queue: Handle,
        producer: Option<u64>,
        timeout: Option<Duration>,
    ) -> Result<()> {
        let id = self.find_managed(queue)?;
        self.table[id].check_open()?;
        self.close_ring(cx, id);
        self.mark_dirty(id);
        let queue = &mut self.table[id];
        let Some(producer) = producer else {
            return queue.mark_epoch().map(|()| cx.env.reply_done(caller, 0));
        };
        if self.users[caller.client].producers.get(&producer) != Some(&id)
            || queue.producers.at_barrier.contains_key(&producer)
        {
            let or = "or is ending an epoch already";
            return Err(error!(Invalid, "{producer} is no producer of {queue}, {or}"));
        }
        cx.env.park(caller, Awaits::Producers(id), timeout)?;
        queue.producers.at_barrier.insert(producer, caller);
        lift_barrier(cx, queue);
        Ok(())
    }

    pub fn time_out_epoch(&mut self, cx: &mut Context, id: QueueId, caller: Caller) {
        let queue = &self.table[id];
        self.fail(
            cx,
            caller,
            &error!(TimedOut, "other producers of {queue} have not ended the epoch"),
        );
    }

    pub fn register(&mut self, cx: &mut Context, client: ClientId, queue: Handle) -> Result<u64> {
        let id = self.find_managed(queue)?;
        self.table[id].check_open()?;
        if self.users[client].producers.len() >= MAX_PRODUCERS {
            let what = format!("{MAX_PRODUCERS} registered producers");
            return Err(error!(Limit, "this client has {what}, which is the limit"));
        }
        let (producers, number) = (&mut self.table[id].producers, cx.env.clock.next_serial());
        producers.active += 1;
        producers.ever_registered = producers.ever_registered.saturating_add(1);
        self.users[client].producers.insert(number, id);
        Ok(number)
    }

    pub fn finish_producer(
        &mut self,
        cx: &mut Context,
        client: ClientId,
        number: u64,
        failure: Option<&str>,
    ) -> Result<()> {
        let id = self.users[client].producers.remove(&number);
        let id = id.ok_or_else(|| error!(Stale, "this client has no producer {number}"))?;
        if self.table.get(id).is_none() {
            return Ok(());
        }
        // A mark may follow, which comes after what has been put there.
        self.close_ring(cx, id);
        let queue = &mut self.table[id];
        if let Some(caller) = queue.producers.at_barrier.remove(&number) {
            cx.env.fail(caller, &error!(Cancelled, "the request was cancelled"));
        }
        queue.producers.active -= 1;
        let is_last = queue.producers.active == 0 && queue.all_producers_have_come();
        // Once someone has shut the queue down, its producers are expected to stop anyhow.
        if let Some(reason) = failure.filter(|_| queue.phase == Phase::Open) {
            let loss = format!("{}: {}", cx.env.clients[client], shorten(reason));
            queue.producers.loss.get_or_insert_with(|| loss.clone());
            if !is_last {
                queue.messages.segments.mark(Some(loss));
            }
        }
        if is_last {
            self.shut_down(cx, id, false)
        } else {
            lift_barrier(cx, queue)
        }
        self.mark_dirty(id);
        Ok(())
    }

    pub(super) fn lose_producers_of(&mut self, cx: &mut Context, client: ClientId) {
        while let Some((&number, _)) = self.users[client].producers.first_key_value() {
            let _ =
                self.finish_producer(cx, client, number, Some("it went away without finishing"));
        }
    }

    pub fn shut_down(&mut self, cx: &mut Context, id: QueueId, immediate: bool) {
        self.close_ring(cx, id);
        let phase = if immediate { Phase::Closed } else { Phase::Draining };
        if self.table[id].phase < phase {
            self.table[id].phase = phase;
            self.store_queue(cx, id);
        }
        if let Err(error) = self.table[id].check_open() {
            self.fail_producers(cx, id, &error);
        }
        self.take_back_credit_on(cx, id);
        if immediate {
            self.purge(cx, id);
        }
        self.mark_dirty(id);
    }

    /// Ends the puts, the ends of epochs and the loans that wait for a queue.
    fn fail_producers(&mut self, cx: &mut Context, id: QueueId, error: &Error) {
        let Queue { puts, producers, .. } = &self.table[id];
        let callers =
            puts.waiting.iter().map(|put| put.caller).chain(producers.at_barrier.values().copied());
        callers.collect::<Vec<_>>().into_iter().for_each(|caller| self.fail(cx, caller, error));
        while let Some(loan) = cx.objects.waitlist().iter().find(|it| it.demand.queue == Some(id)) {
            cx.objects.fail_wait(&mut cx.env, loan.demand.caller, error);
        }
    }

    /// Shuts a queue down as a client has asked.
    pub fn shut_down_for(&mut self, cx: &mut Context, by: ClientId, id: QueueId, immediate: bool) {
        if immediate {
            self.purge_for(cx, by, id, "shut down");
        }
        self.shut_down(cx, id, immediate);
    }

    /// Drops the messages that wait in a queue, or in a topic's subscriptions, and says how many.
    /// The log names the client and its `deed`, unless the queue is a program's own.
    pub fn purge_for(&mut self, cx: &mut Context, by: ClientId, id: QueueId, deed: &str) -> u64 {
        let len =
            self.subscriptions_of(id).into_iter().chain([id]).map(|id| self.purge(cx, id)).sum();
        if !self.is_anonymous(id) {
            let (label, messages) = (self.label(id), if len == 1 { "message" } else { "messages" });
            cx.env.log_deed(by, format_args!("{deed} {label}, dropping {len} {messages}"));
        }
        len
    }

    pub(super) fn purge(&mut self, cx: &mut Context, id: QueueId) -> u64 {
        let (bundled, messages) = (self.purge_bundles(cx, id), self.take_all(cx, id));
        let len = bundled + messages.len() as u64;
        messages.into_iter().for_each(|message| self.discard(cx, message, Fate::Dropped));
        self.table[id].totals.dropped += len;
        len
    }

    /// Removes the messages that no consumer has taken, oldest first, from a queue without bundles.
    /// They are still charged for.
    pub fn take_all(&mut self, cx: &mut Context, id: QueueId) -> Vec<Message> {
        self.take_back_offers(cx, id);
        self.mark_dirty(id);
        std::iter::from_fn(|| self.table[id].messages.pop_oldest()).collect()
    }
}

/// Marks the epoch's end once every producer has come to it.
fn lift_barrier(cx: &mut Context, queue: &mut Queue) {
    let arrived = queue.producers.at_barrier.len();
    if arrived == 0 || arrived < queue.producers.active as usize || !queue.all_producers_have_come()
    {
        return;
    }
    let marked = queue.mark_epoch();
    for caller in std::mem::take(&mut queue.producers.at_barrier).into_values() {
        cx.env.unpark(caller);
        match &marked {
            Ok(()) => cx.env.reply_done(caller, 0),
            Err(error) => cx.env.reply_failure(caller, error),
        }
    }
}
