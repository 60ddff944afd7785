//! Messages on their way in.

use std::collections::VecDeque;
use std::time::Duration;

use brokerd_protocol::limits::MAX_INLINE_BYTES;
use brokerd_protocol::shared::permit;
use brokerd_protocol::{Error, ErrorKind, Fate, Handle, Post, Ticket, WhenFull, error};

use super::waiting::WaitingPut;
use super::{Answer, Phase, PutTerms, Queue, Queues};
use crate::Result;
use crate::clients::Awaits;
use crate::ids::{Caller, ClientId, Held, QueueId};
use crate::objects::{Context, Demand, Incoming, Load, Message, Objects, Receipt};

#[inline]
fn receive(cx: &mut Context, producer: ClientId, post: &Post<'_>) -> Result<Incoming> {
    let mut incoming = cx.objects.receive(&cx.env, producer, post)?;
    incoming.message.failures = post.failures.min(u32::MAX - 1);
    if post.receipt != 0 {
        let (number, follows, is_dead_letter) = (post.receipt, post.follow, false);
        incoming.message.extras_mut().receipt =
            Some(Receipt { producer, number, follows, is_dead_letter });
    }
    Ok(incoming)
}

impl Queues {
    /// A put that came with a ticket of credit. `None` if that is no longer good.
    #[inline]
    pub fn put_on_credit(
        &mut self,
        cx: &mut Context,
        by: Caller,
        queue: Handle,
        post: &Post,
        ticket: Ticket,
        or_direct: bool,
    ) -> Option<Result<()>> {
        let Some(Held::Queue(id)) = Held::from_handle(queue) else { return None };
        self.redeem(cx, id, by, ticket, post).then(|| {
            let incoming = receive(cx, by.client, post)?;
            self.accept(cx, id, incoming);
            self.note_put(id, or_direct);
            // It was on its way when the queue dropped its backlog.
            if self.table[id].phase == Phase::Closed {
                self.purge(cx, id);
            }
            Ok(())
        })
    }

    /// Parks a put behind the others, from where [`admit_puts`](Self::admit_puts) takes it.
    pub fn put(
        &mut self,
        cx: &mut Context,
        caller: Caller,
        queue: Handle,
        posts: &[Post],
        terms: PutTerms,
    ) -> Result<()> {
        let (PutTerms { timeout, part, .. }, mut target) = (terms, self.find_sink(queue));
        match (&target, part) {
            (&Ok(id), Some(part)) if !posts.is_empty() => {
                target = self.table[id].check_turn(caller.client, part).map(|()| id);
            }
            (&Ok(id), Some(last)) if !last.more => {
                self.end_turn(id, caller.client, part);
                cx.env.reply_done(caller, 0);
                return Ok(());
            }
            _ => {}
        }
        // Every post is looked at even if one is bad, because a put always takes over its loans.
        let mut messages = VecDeque::with_capacity(posts.len());
        for post in posts {
            match receive(cx, caller.client, post) {
                Ok(incoming) => messages.push_back(incoming),
                Err(error) => target = target.and(Err(error)),
            }
        }
        let parked = target.and_then(|id| {
            self.table[id].check_open()?;
            messages
                .iter()
                .try_for_each(|it| self.table[id].check_size(cx.objects, &it.message))?;
            let bytes = messages.iter().map(|it| it.message.cost() as usize).sum();
            cx.env.clients.park(cx.env.clock, caller, Awaits::Room(id), timeout, bytes).map(|()| id)
        });
        let id = parked.inspect_err(|_| drop_all(cx.objects, &messages))?;
        self.pause_producers(cx, id);
        if !terms.is_batch {
            self.note_put(id, terms.or_direct);
        }
        if terms.or_direct {
            self.invite(cx, id, caller.client);
        }
        let waiting = &mut self.table[id].puts.waiting;
        // The parts of the batch that has the turn go first, in their own order.
        let has_turn =
            |part: Option<_>, messages: &VecDeque<_>| part.is_some() && !messages.is_empty();
        let position = match has_turn(part, &messages) {
            true => waiting.iter().take_while(|it| has_turn(it.part, &it.messages)).count(),
            false => waiting.len(),
        };
        let (accepted, permit) =
            (terms.is_batch.then_some(0), terms.permit.map(|it| (it.index(), it.count())));
        let put = WaitingPut { caller, messages, accepted, part, permit, has_overtime: false };
        waiting.insert(position, put);
        self.mark_dirty(id);
        Ok(())
    }

    /// Lets waiting puts in, in order, for as long as there is room and memory.
    pub(super) fn admit_puts(&mut self, cx: &mut Context, id: QueueId) {
        while !self.awaits_turn(cx, id)
            && let Some(put) = self.table[id].puts.waiting.front()
        {
            let (caller, position) = (put.caller, put.accepted.unwrap_or(0));
            let Some(Incoming { message, .. }) = put.messages.front() else {
                self.finish_put(cx, id, None);
                continue;
            };
            let queue = &self.table[id];
            let (size, charge) = (message.size(), message.cost() * queue.copies());
            // The queue may have become durable since the put came.
            let (is_storable, demand) =
                (queue.check_storable(message), queue.demand(cx.objects, id));
            if self.batch_awaits_credit(cx, id) || self.publisher_lacks_memory(cx, id, demand) {
                return;
            }
            if !self.make_room(cx, id, size) {
                cx.objects.stop_waiting(caller);
                if self.table[id].rules.when_full != WhenFull::Refuse {
                    return;
                }
                self.withdraw_put(cx, id, caller, &self.table[id].full());
                continue;
            }
            if let Err(error) =
                is_storable.and_then(|()| self.check_quota(cx, caller.client, charge))
            {
                self.withdraw_put(cx, id, caller, &error);
                continue;
            }
            let Some(incoming) = self.pop_if_affordable(cx, id, demand) else { return };
            if self.table[id].rules.durable {
                self.store_put(cx, id, caller, position, incoming);
            } else {
                self.accept(cx, id, incoming);
            }
            if self.table[id].puts.waiting.front().is_some_and(|put| put.messages.is_empty()) {
                self.finish_put(cx, id, Some(size));
            }
        }
    }

    /// Whether a message may go in, once unused credit is back and all takes are counted.
    pub(super) fn make_room(&mut self, cx: &mut Context, id: QueueId, size: u64) -> bool {
        let is_full = |queue: &Queue, reserved| {
            queue.bounds_puts() && queue.can_ever_hold(size) && !queue.has_room(reserved, size)
        };
        while let reserved = self.table[id].puts.reserved
            && let Some(target) = self.find_target(id, |queue| is_full(queue, reserved))
        {
            self.take_back_credit_on(cx, id);
            // The queue itself has been polled as it began to advance.
            if target != id {
                self.poll_takes(cx, target);
                self.watch_ring(cx, target);
            }
            if is_full(&self.table[target], self.table[id].puts.reserved) {
                return false;
            }
        }
        true
    }

    /// Whether a topic's first put waits for memory, and must go on waiting. That is quicker to
    /// find out than whether each subscription has room.
    fn publisher_lacks_memory(&mut self, cx: &mut Context, id: QueueId, demand: Demand) -> bool {
        self.table[id].subscriptions().is_some() && cx.objects.update_demand(demand) && {
            let urgency = self.urgency(cx.objects, id, demand.caller.client, demand.cost);
            cx.objects.limit_for(&cx.env, demand, urgency).is_none()
        }
    }

    /// The first put's next message, with a block if its payload came in a frame and is large.
    fn pop_if_affordable(
        &mut self,
        cx: &mut Context,
        id: QueueId,
        demand: Demand,
    ) -> Option<Incoming> {
        let (caller, next) =
            (demand.caller, self.table[id].puts.waiting.front()?.messages.front()?);
        let (block_len, mut block) = (len_of_new_block(&next.message), None);
        if !next.was_loan {
            let obtain = |this: &mut Self, cx: &mut Context| {
                let urgency = this.urgency(cx.objects, id, caller.client, demand.cost);
                cx.objects.obtain(&mut cx.env, demand, urgency, block_len.as_slice())
            };
            let blocks = obtain(self, cx).or_else(|| {
                if !cx.objects.make_room(&mut cx.env, demand.cost) {
                    self.reclaim(cx);
                }
                obtain(self, cx)
            });
            if blocks.is_none() && cx.objects.wait_of(caller).is_none() {
                cx.objects.wait(
                    &mut cx.env,
                    demand,
                    Vec::new(),
                    self.is_starved(id, caller.client),
                );
                self.await_takes();
            }
            block = blocks?.pop();
        }
        let awaits_sync = self.table[id].awaits_syncs();
        let put = self.table[id].puts.waiting.front_mut()?;
        if let Some((word, count)) = &mut put.permit {
            let next = permit::after_one(*count, awaits_sync);
            if !cx.env.host.advance_permit(
                caller.client,
                *word,
                std::mem::replace(count, next),
                next,
            ) {
                block.into_iter().for_each(|block| cx.objects.free_block(block));
                self.withdraw_put(cx, id, caller, &error!(Cancelled, "the put was withdrawn"));
                return None;
            }
        }
        put.accepted = put.accepted.map(|accepted| accepted + 1);
        let mut incoming = put.messages.pop_front()?;
        if let Some(block) = block {
            incoming.message.body = cx.objects.fill(&mut cx.env, block, incoming.message.inline());
        }
        Some(incoming)
    }

    /// Answers the first put, all of whose messages are in. `size` is that of its last.
    fn finish_put(&mut self, cx: &mut Context, id: QueueId, size: Option<u64>) {
        let Some(put) = self.table[id].puts.waiting.pop_front() else { return };
        let WaitingPut { caller, accepted, .. } = put;
        cx.env.unpark(caller);
        if let Some(part) = put.part {
            self.continue_turn(cx, id, caller.client, part);
        }
        if let (Some(size), None) = (size, accepted) {
            // Before the answer, so that the next put finds it.
            self.extend_credit(cx, id, caller.client, size);
        }
        self.answer_put(cx, id, caller, accepted.unwrap_or(0));
    }

    fn answer_put(&mut self, cx: &mut Context, id: QueueId, caller: Caller, count: u64) {
        // What is published is in the groups already, so the disk goes on trying until it works.
        let is_topic = self.table[id].subscriptions().is_some();
        self.answer_for(
            cx,
            id,
            caller,
            if is_topic { Answer::Changed(count) } else { Answer::Done(count) },
        );
    }

    /// For a put whose time is up. Says whether it must fail now, and with which error if it does
    /// not wait for memory.
    pub fn time_out_put(&mut self, cx: &mut Context, id: QueueId, caller: Caller) -> Option<Error> {
        // A batch that has only waited for puts on credit still goes in as far as it can.
        self.admit_puts(cx, id);
        (!self.grant_overtime(cx, id, caller)).then(|| self.table[id].full())
    }

    /// Lets a waiting put go on without its permit, unless it has been withdrawn already.
    pub(super) fn void_permit(&mut self, cx: &mut Context, id: QueueId, caller: Caller) {
        let put = self.table[id].puts.waiting.iter_mut().find(|put| put.caller == caller);
        if let Some((word, count)) = put.and_then(|put| put.permit.take())
            && !cx.env.host.advance_permit(caller.client, word, count, permit::voided(count))
        {
            self.withdraw_put(cx, id, caller, &error!(Cancelled, "the put was withdrawn"));
        }
    }

    /// Ends a waiting put. A batch that only ran out of time or room is told how far it got.
    pub(super) fn withdraw_put(
        &mut self,
        cx: &mut Context,
        id: QueueId,
        caller: Caller,
        error: &Error,
    ) {
        cx.env.unpark(caller);
        cx.objects.stop_waiting(caller);
        let waiting = &mut self.table[id].puts.waiting;
        let position = waiting.iter().position(|put| put.caller == caller);
        let Some(put) = position.and_then(|position| waiting.remove(position)) else { return };
        drop_all(cx.objects, &put.messages);
        self.end_turn(id, caller.client, put.part);
        self.mark_dirty(id);
        // The opening of a turn has no messages, so a count would look like success.
        let is_opening = put.part.is_some() && put.messages.is_empty();
        match (put.accepted, error.kind() == ErrorKind::Full) {
            (Some(0), true) if !is_opening => cx.env.reply_done(caller, 0),
            (Some(count @ 1..), true) => self.answer_put(cx, id, caller, count),
            (Some(count @ 1..), false) => {
                let error = error.clone().with_count(count as usize);
                self.answer_for(cx, id, caller, Answer::Failed((&error).into()));
            }
            _ => cx.env.reply_failure(caller, error),
        }
    }

    /// Takes a message into a queue, or into every subscription of a topic.
    #[inline]
    fn accept(&mut self, cx: &mut Context, id: QueueId, Incoming { message, delay, .. }: Incoming) {
        match self.table[id].subscriptions() {
            None => self.enqueue(cx, id, message, delay),
            Some(_) => self.publish(cx, id, message, delay),
        }
    }

    /// Adds a message to a queue whatever its bounds, after which a queue that drops does so. The
    /// message must hold what it contains, and is charged for here.
    #[inline]
    pub fn enqueue(
        &mut self,
        cx: &mut Context,
        id: QueueId,
        mut message: Message,
        delay: Duration,
    ) {
        self.pause_producers(cx, id);
        let queue = &self.table[id];
        if queue.rules.when_full == WhenFull::DropOldest && queue.room(Load::default(), 0) == 0 {
            self.close_ring(cx, id);
        }
        let queue = &mut self.table[id];
        queue.stamp(&mut message, cx.env.clock.next_serial());
        debug_assert!(queue.rules.durable || message.key().is_none(), "no move leaves the disk");
        if queue.rules.durable {
            self.store_transfer(cx, id, &mut message, delay);
        }
        self.insert(cx, id, message, delay);
    }

    /// The rest of [`enqueue`](Self::enqueue), for a stamped message that the disk knows of.
    #[inline]
    pub(super) fn insert(
        &mut self,
        cx: &mut Context,
        id: QueueId,
        mut message: Message,
        delay: Duration,
    ) {
        self.close_ring_if_ranked(cx, id);
        let (queue, now) = (&mut self.table[id], cx.env.now());
        (message.segment, message.since) = (queue.messages.segments.last(), now);
        queue.totals.put += 1;
        cx.objects.charge_message(&message);
        cx.objects.note_queued(&message, queue.messages.load.bytes);
        if delay.is_zero() {
            queue.messages.push(message)
        } else {
            queue.messages.push_delayed(message, now + delay)
        }
        if queue.rules.when_full == WhenFull::DropOldest {
            while let Some(oldest) = self.table[id].pop_excess() {
                self.discard(cx, oldest, Fate::Dropped);
            }
        }
        self.mark_dirty(id);
    }
}

impl Queue {
    /// Gives a message its place in this queue, and the queue's time to live unless it has its own.
    #[inline]
    pub(super) fn stamp(&self, message: &mut Message, serial: u64) {
        (message.id, message.serial) = (serial, serial);
        if self.rules.ttl.is_some() && message.ttl().is_none() {
            message.extras_mut().ttl = self.rules.ttl;
        }
    }

    fn check_size(&self, objects: &Objects, message: &Message) -> Result<()> {
        let size = message.size();
        if let Some(max) = self.rules.max_bytes.filter(|&max| size > max) {
            return Err(error!(
                TooLarge,
                "a payload of {size} bytes is over the max_bytes of {self}, which is {max}; split \
                 it, or use a larger queue"
            ));
        }
        self.check_storable(message)?;
        if message.weight() > MAX_INLINE_BYTES {
            objects.cost_of_blocks(&[message.weight() as u64])?;
        }
        Ok(())
    }

    /// The memory that the first put's next message needs to go in.
    fn demand(&self, objects: &Objects, id: QueueId) -> Demand {
        let WaitingPut { caller, ref messages, .. } = self.puts.waiting[0];
        let (message, block_len) = (&messages[0].message, len_of_new_block(&messages[0].message));
        let bookkeeping = (message.cost() - block_len.unwrap_or(0)) * self.copies();
        let block = objects.cost_of_blocks(block_len.as_slice()).unwrap_or(objects.budget());
        Demand { caller, queue: Some(id), cost: bookkeeping + block }
    }

    /// For a queue that drops: its oldest message, if it is over its bounds. Offers do not count,
    /// since dropping those could keep a consumer from ever winning one.
    fn pop_excess(&mut self) -> Option<Message> {
        if self.direct.ring.is_some() {
            return None;
        }
        let items = self.messages.load.items - self.offered().count() as u64;
        let bytes = self.messages.load.bytes - self.offered().map(Message::size).sum::<u64>();
        let is_over =
            self.rules.max_items.is_some_and(|max| items > max) || !self.can_ever_hold(bytes);
        let oldest = (is_over && items > self.wanted()).then(|| self.messages.pop_oldest())??;
        self.totals.dropped += 1;
        Some(oldest)
    }
}

/// A payload that came in a frame moves to a block if it is large.
fn len_of_new_block(message: &Message) -> Option<u64> {
    Some(message.inline_len() as u64).filter(|&len| len > MAX_INLINE_BYTES as u64)
}

pub(super) fn drop_all(objects: &mut Objects, messages: &VecDeque<Incoming>) {
    messages.iter().for_each(|incoming| objects.drop_holds_of(&incoming.message));
}
