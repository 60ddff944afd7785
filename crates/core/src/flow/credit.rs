//! Credit: room that is set aside, so that a producer's puts need no answer.
//!
//! The producer publishes a put and then takes its ticket. So when credit is taken back, a put
//! whose ticket was taken is in the ring already, and its room stays reserved until it is read. A
//! put whose ticket was not taken is answered like any other.

use brokerd_protocol::limits::{MAX_CREDITS, MAX_INLINE_BYTES, MAX_LIGHT_BYTES, MAX_WINDOW};
use brokerd_protocol::{Event, Post, Ticket};

use crate::client::Caller;
use crate::holds::Held;
use crate::message::LIGHT_COST;
use crate::queue::{Credit, Phase, Queue};
use crate::table::{ClientId, QueueId};
use crate::{Broker, Host};

const FIRST_WINDOW: u64 = 8;

impl Credit {
    fn covers(&self, size: u64) -> bool {
        self.size.is_none_or(|largest| size <= largest)
    }
}

impl<H: Host> Broker<H> {
    /// A client's put of `size` bytes had to be answered: gives it credit for more of the kind.
    pub(super) fn extend_credit(&mut self, id: QueueId, client: ClientId, size: u64) {
        if self.state.queues[id].credits.get(&client).is_some_and(|credit| !credit.covers(size)) {
            self.take_back_credit(id, client);
        }
        let is_bounded = self.outlets(id).any(|queue| queue.rules.max_bytes.is_some());
        let cost = LIGHT_COST * self.outlets(id).count().max(1) as u64;
        let (queue, holder) = (&mut self.state.queues[id], &mut self.state.clients[client]);
        if !queue.credits.contains_key(&client) {
            if !holder.peer.rings || holder.credits.len() >= MAX_CREDITS {
                return;
            }
            let roomy = (size + size / 8)
                .max(MAX_INLINE_BYTES as u64)
                .min(queue.rules.max_bytes.unwrap_or(u64::MAX));
            let (tickets, size) =
                (holder.words.open(&mut self.host, client), is_bounded.then_some(roomy));
            let credit = Credit {
                tickets,
                left: 0,
                size,
                cost,
                window: FIRST_WINDOW,
                open: true,
                last_put: 0,
                active: true,
            };
            queue.credits.insert(client, credit);
            holder.credits.insert(id);
            self.state.with_credits.insert(id);
        }
        if !self.top_up_credit(id, client) {
            self.state.queues[id].low_on_credit.insert(client);
        }
    }

    /// Uses up the ticket that came with a put, if it is good.
    #[inline]
    pub(super) fn redeem_credit(
        &mut self,
        id: QueueId,
        caller: Caller,
        ticket: Ticket,
        post: &Post<'_>,
    ) -> bool {
        let Some(queue) = self.state.queues.get_mut(id) else { return false };
        let Some(credit) = queue.credits.get_mut(&caller.client) else { return false };
        if credit.left == 0
            || ticket != credit.tickets.next()
            || !credit.covers(post.size())
            || post.weight() > MAX_LIGHT_BYTES
        {
            return false;
        }
        credit.tickets.punch();
        (credit.last_put, credit.active) = (caller.id, true);
        let (is_last, is_low) = (
            !credit.open && credit.left == 1,
            credit.left - 1 == credit.window / 2 || credit.left == 1,
        );
        if is_low {
            queue.low_on_credit.insert(caller.client);
        }
        self.unreserve(id, caller.client, 1);
        if is_last {
            self.drop_credit(id, caller.client);
        }
        self.stir(id);
        true
    }

    pub(super) fn top_up_credits(&mut self, id: QueueId) {
        while let Some(&client) = self.state.queues[id].low_on_credit.first()
            && self.top_up_credit(id, client)
        {
            self.state.queues[id].low_on_credit.remove(&client);
        }
    }

    /// False if there was too little room, so that it is worth trying again.
    fn top_up_credit(&mut self, id: QueueId, client: ClientId) -> bool {
        let queue = &self.state.queues[id];
        let Some(credit) = queue.credits.get(&client).filter(|credit| credit.open) else {
            return true;
        };
        if queue.phase != Phase::Open || !queue.putters.is_empty() || queue.turn.is_some() {
            return false;
        }
        let (size, payer) = (credit.size.unwrap_or(0), self.payer(client));
        let affordable = self.state.memory.room_ahead_for(payer) / credit.cost;
        let room = if affordable == 0 { 0 } else { self.room_for_credit(id, size) };
        let credits = &self.state.queues[id].credits;
        let credit = &credits[&client];
        let window = (2 * credit.window).min(MAX_WINDOW);
        let fair_share = room.min(affordable).div_ceil(credits.len() as u64);
        let len = (window - credit.left).min(fair_share);
        if len == 0 {
            return credit.left > credit.window / 2;
        }

        let (queue, memory) = (&mut self.state.queues[id], &mut self.state.memory);
        let Some(credit) = queue.credits.get_mut(&client) else { return true };
        credit.tickets.issue(len);
        (credit.left, credit.window) = (credit.left + len, window);
        queue.reserved.items += len;
        queue.reserved.bytes += len * size;
        memory.set_aside(len * credit.cost);
        memory.accounts.reserve(payer, len * credit.cost);
        let (end, size) = (credit.tickets.end(), credit.size.unwrap_or(u64::MAX));
        self.host.send(client, 0, &Event::Credit { queue: Held::Queue(id).handle(), end, size });
        credit.left > window / 2
    }

    /// How many more puts of `size` bytes fit in every outlet, once subscribers' takes are counted.
    fn room_for_credit(&mut self, id: QueueId, size: u64) -> u64 {
        let reserved = self.state.queues[id].reserved;
        let room =
            |queue: &Queue| if queue.bounds_puts() { queue.room(reserved, size) } else { u64::MAX };
        // While one subscription is full, the others need no visit.
        while let Some(full) = self.find_laggard(id, |queue| room(queue) == 0) {
            if full != id {
                self.settle_lanes(full, false);
            }
            if room(&self.state.queues[full]) == 0 {
                return 0;
            }
        }
        self.subscribers_of(id).into_iter().for_each(|it| self.settle_lanes(it, false));
        self.outlets(id).map(room).min().unwrap_or(u64::MAX)
    }

    #[inline(always)]
    fn unreserve(&mut self, id: QueueId, client: ClientId, len: u64) {
        let (queue, memory) = (&mut self.state.queues[id], &mut self.state.memory);
        let Some(credit) = queue.credits.get_mut(&client).filter(|_| len > 0) else { return };
        credit.left -= len;
        queue.reserved.items -= len;
        queue.reserved.bytes -= len * credit.size.unwrap_or(0);
        memory.take_back(len * credit.cost);
        memory.accounts.unreserve(self.state.clients[client].payer, len * credit.cost);
    }

    pub(crate) fn take_back_credits(&mut self, id: QueueId) {
        for client in self.state.queues[id].credits.keys().copied().collect::<Vec<_>>() {
            self.take_back_credit(id, client);
        }
    }

    /// Ends the credits on a queue that have not been used since the last call.
    pub(crate) fn end_idle_credits(&mut self, id: QueueId) {
        let credits = self.state.queues[id].credits.iter_mut();
        let idle = credits.filter_map(|(&client, credit)| {
            (!std::mem::take(&mut credit.active)).then_some((client, credit.open))
        });
        for (client, is_open) in idle.collect::<Vec<_>>() {
            if is_open {
                self.take_back_credit(id, client);
            } else {
                // Puts that were really on their way would have come long ago.
                self.drop_credit(id, client);
                self.stir(id);
            }
        }
    }

    pub(crate) fn take_back_credit(&mut self, id: QueueId, client: ClientId) {
        let Some(credit) =
            self.state.queues[id].credits.get_mut(&client).filter(|credit| credit.open)
        else {
            return;
        };
        (credit.open, credit.active) = (false, true);
        let (taken, arrived) =
            (credit.tickets.take_back_quietly(&mut self.host), credit.tickets.next().count());
        let on_the_way = taken.saturating_sub(arrived).min(credit.left);
        let (unused, last_put) = (credit.left - on_the_way, credit.last_put);
        if taken < arrived {
            // The last put was accepted before its ticket was taken, so its producer awaits an answer.
            self.reply_done(Caller { client, id: last_put }, 0);
        }
        self.unreserve(id, client, unused);
        if on_the_way == 0 {
            self.drop_credit(id, client);
        }
    }

    /// Ends a credit on which nothing more will arrive.
    fn drop_credit(&mut self, id: QueueId, client: ClientId) {
        let left = self.state.queues[id].credits.get(&client).map_or(0, |credit| credit.left);
        self.unreserve(id, client, left);
        let (queue, holder) = (&mut self.state.queues[id], &mut self.state.clients[client]);
        if let Some(credit) = queue.credits.remove(&client) {
            holder.words.close(&credit.tickets);
        }
        holder.credits.remove(&id);
        queue.low_on_credit.remove(&client);
        if queue.credits.is_empty() {
            self.state.with_credits.remove(&id);
        }
    }

    pub(crate) fn drop_credits_of(&mut self, client: ClientId) {
        while let Some(&id) = self.state.clients[client].credits.first() {
            self.take_back_credit(id, client);
            self.drop_credit(id, client);
            self.stir(id);
        }
    }

    /// For a queue that is shut down and about to go.
    pub(super) fn drop_credits_on(&mut self, id: QueueId) {
        while let Some((&client, _)) = self.state.queues[id].credits.first_key_value() {
            self.drop_credit(id, client);
        }
    }
}
