//! Credit: room that is set aside, so that a producer's puts need no answer.
//!
//! The producer publishes a put and then takes its ticket. So when credit is taken back, a put
//! whose ticket was taken is in the ring already, and its room stays reserved until it is read. A
//! put whose ticket was not taken is answered like any other.

use brokerd_protocol::limits::{MAX_CREDITS, MAX_INLINE_BYTES, MAX_LIGHT_BYTES, MAX_WINDOW};
use brokerd_protocol::{Event, Post, Ticket};

use super::waiting::Credit;
use super::{Phase, Queue, Queues};
use crate::clients::Tickets;
use crate::ids::{Caller, ClientId, Held, QueueId};
use crate::objects::{Context, LIGHT_COST, Load, Objects, Payer};

const FIRST_WINDOW: u64 = 8;

impl Credit {
    pub fn new(tickets: Tickets, size: Option<u64>, cost: u64, payer: Option<Payer>) -> Self {
        let (left, window, last_put) = (0, FIRST_WINDOW, 0);
        Self { tickets, left, size, cost, payer, window, is_open: true, last_put, is_active: true }
    }

    fn covers(&self, size: u64) -> bool {
        self.size.is_none_or(|largest| size <= largest)
    }

    fn load_of(&self, puts: u64) -> Load {
        Load { items: puts, bytes: puts * self.size.unwrap_or(0) }
    }
}

impl Queues {
    /// A client's put of `size` bytes had to be answered: gives it credit for more of the kind.
    pub(super) fn extend_credit(
        &mut self,
        cx: &mut Context,
        id: QueueId,
        client: ClientId,
        size: u64,
    ) {
        if !self.table[id].gives_credit(cx) {
            return;
        }
        if self.table[id].puts.credit.get(&client).is_some_and(|credit| !credit.covers(size)) {
            self.take_back_credit(cx, id, client);
        }
        if !self.table[id].puts.credit.contains_key(&client) {
            if !cx.env.clients[client].peer.rings
                || self.users[client].credit_on.len() >= MAX_CREDITS
            {
                return;
            }
            let is_bounded = self.targets(id).any(|queue| queue.rules.max_bytes.is_some());
            let roomy = (size + size / 8).max(MAX_INLINE_BYTES as u64);
            let size =
                is_bounded.then(|| roomy.min(self.table[id].rules.max_bytes.unwrap_or(roomy)));
            let cost = LIGHT_COST * self.targets(id).count().max(1) as u64;
            self.add_credit(
                id,
                client,
                Credit::new(cx.env.open_tickets(client), size, cost, cx.objects.payer(client)),
            );
        }
        if !self.top_up(cx, id, client) {
            self.table[id].puts.low_on_credit.insert(client);
        }
    }

    pub(super) fn add_credit(&mut self, id: QueueId, client: ClientId, credit: Credit) {
        self.table[id].puts.credit.insert(client, credit);
        self.users[client].credit_on.insert(id);
        self.with_credit.insert(id);
    }

    /// Uses up the ticket that came with a put, if it is good.
    #[inline]
    pub(super) fn redeem(
        &mut self,
        cx: &mut Context,
        id: QueueId,
        by: Caller,
        ticket: Ticket,
        post: &Post,
    ) -> bool {
        let Some(Queue { puts, .. }) = self.table.get_mut(id) else { return false };
        let Some(credit) = puts.credit.get_mut(&by.client) else { return false };
        let is_covered = credit.covers(post.size()) && post.weight() <= MAX_LIGHT_BYTES;
        if credit.left == 0 || ticket != credit.tickets.next() || !is_covered {
            return false;
        }
        credit.tickets.mark_used();
        (credit.last_put, credit.is_active) = (by.id, true);
        unreserve(cx.objects, &mut puts.reserved, credit, 1);
        if credit.left == 0 && !credit.is_open {
            self.drop_credit(cx, id, by.client);
        } else if credit.left == credit.window / 2 || credit.left == 0 {
            puts.low_on_credit.insert(by.client);
        }
        self.mark_dirty(id);
        true
    }

    pub(super) fn top_up_credit(&mut self, cx: &mut Context, id: QueueId) {
        while let Some(&client) = self.table[id].puts.low_on_credit.first()
            && self.top_up(cx, id, client)
        {
            self.table[id].puts.low_on_credit.remove(&client);
        }
    }

    /// False if there was too little room, so that it is worth trying again.
    fn top_up(&mut self, cx: &mut Context, id: QueueId, client: ClientId) -> bool {
        let Queue { puts, phase, .. } = &self.table[id];
        let Some(credit) = puts.credit.get(&client).filter(|it| it.is_open) else { return true };
        if *phase != Phase::Open || !puts.waiting.is_empty() || puts.turn.is_some() {
            return false;
        }
        let (size, producers) = (credit.size, puts.credit.len() as u64);
        // Each turn feeds a ring with more than it lets in, so quick consumers can catch up.
        let most = match self.table[id].direct.ring {
            Some(_) => (MAX_WINDOW / 2 / producers).max(FIRST_WINDOW),
            None => MAX_WINDOW,
        };
        let backlog = match cx.objects.is_spilling() {
            true => self.targets(id).map(Queue::backlog_cost).max().unwrap_or(0),
            false => 0,
        };
        let affordable = cx.objects.room_ahead_for(credit.payer, backlog) / credit.cost;
        let room =
            if affordable == 0 { 0 } else { self.room_for_credit(cx, id, size.unwrap_or(0)) };

        let puts = &mut self.table[id].puts;
        let Some(credit) = puts.credit.get_mut(&client) else { return true };
        let window = (2 * credit.window).min(most);
        let len = window.saturating_sub(credit.left).min(room.min(affordable).div_ceil(producers));
        credit.window = if len > 0 { window } else { credit.window.min(most) };
        if len > 0 {
            credit.tickets.issue(len);
            reserve(cx.objects, &mut puts.reserved, credit, len);
            let (queue, end) = (Held::Queue(id).handle(), credit.tickets.end());
            cx.env.host.send(
                client,
                0,
                &Event::Credit { queue, end, size: size.unwrap_or(u64::MAX) },
            );
        }
        credit.left > credit.window / 2
    }

    /// How many more puts of `size` bytes fit in every target, once subscribers' takes are counted.
    fn room_for_credit(&mut self, cx: &mut Context, id: QueueId, size: u64) -> u64 {
        let reserved = self.table[id].puts.reserved;
        let room = |it: &Queue| if it.bounds_puts() { it.room(reserved, size) } else { u64::MAX };
        // While one subscription is full, the others need no visit.
        while let Some(full) = self.find_target(id, |queue| room(queue) == 0) {
            if full != id {
                self.poll_takes(cx, full);
            }
            if room(&self.table[full]) == 0 {
                return 0;
            }
        }
        self.subscriptions_of(id).into_iter().for_each(|it| self.poll_takes(cx, it));
        self.targets(id).map(room).min().unwrap_or(u64::MAX)
    }

    pub(super) fn take_back_credit_on(&mut self, cx: &mut Context, id: QueueId) {
        for client in self.table[id].puts.credit.keys().copied().collect::<Vec<_>>() {
            self.take_back_credit(cx, id, client);
        }
    }

    /// Ends the credit on a queue that has not been used since the last call.
    pub(super) fn end_idle_credit(&mut self, cx: &mut Context, id: QueueId) {
        let idle = self.table[id].puts.credit.iter_mut().filter_map(|(&client, credit)| {
            (!std::mem::take(&mut credit.is_active)).then_some((client, credit.is_open))
        });
        for (client, is_open) in idle.collect::<Vec<_>>() {
            if is_open {
                self.take_back_credit(cx, id, client);
            } else {
                // Puts that were really on their way would have come long ago.
                self.drop_credit(cx, id, client);
                self.mark_dirty(id);
            }
        }
    }

    pub(super) fn take_back_credit(&mut self, cx: &mut Context, id: QueueId, client: ClientId) {
        let puts = &mut self.table[id].puts;
        let Some(credit) = puts.credit.get_mut(&client).filter(|it| it.is_open) else { return };
        (credit.is_open, credit.is_active) = (false, true);
        let (taken, arrived) = (credit.tickets.freeze(cx.env.host), credit.tickets.next().count());
        cx.env.close_tickets(&credit.tickets);
        if taken < arrived {
            // The last put was accepted before its ticket was taken, so it awaits an answer.
            cx.env.reply_done(Caller { client, id: credit.last_put }, 0);
        }
        let unused = credit.left.saturating_sub(taken.saturating_sub(arrived));
        unreserve(cx.objects, &mut puts.reserved, credit, unused);
        if credit.left == 0 {
            self.drop_credit(cx, id, client);
        }
    }

    /// Ends credit that has been taken back, and on which nothing more will arrive.
    pub(super) fn drop_credit(&mut self, cx: &mut Context, id: QueueId, client: ClientId) {
        let puts = &mut self.table[id].puts;
        if let Some(mut credit @ Credit { left, .. }) = puts.credit.remove(&client) {
            unreserve(cx.objects, &mut puts.reserved, &mut credit, left);
        }
        self.users[client].credit_on.remove(&id);
        puts.low_on_credit.remove(&client);
        if puts.credit.is_empty() {
            self.with_credit.remove(&id);
        }
    }

    pub(super) fn drop_credit_of(&mut self, cx: &mut Context, client: ClientId) {
        while let Some(&id) = self.users[client].credit_on.first() {
            self.take_back_credit(cx, id, client);
            self.drop_credit(cx, id, client);
            self.mark_dirty(id);
        }
    }
}

/// Sets aside the queue's room and the memory for `len` more puts.
pub(super) fn reserve(objects: &mut Objects, room: &mut Load, credit: &mut Credit, len: u64) {
    credit.left += len;
    *room += credit.load_of(len);
    objects.set_aside(credit.payer, len * credit.cost);
}

#[inline]
fn unreserve(objects: &mut Objects, room: &mut Load, credit: &mut Credit, len: u64) {
    credit.left -= len;
    *room -= credit.load_of(len);
    objects.end_set_aside(credit.payer, len * credit.cost);
}
