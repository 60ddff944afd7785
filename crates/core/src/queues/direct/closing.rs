//! Closing a ring, which needs no help from any client.
//!
//! What waited there returns to the backlog, in its order. What clients had taken or borrowed
//! becomes their ordinary claims, holds and loans.

use brokerd_protocol::shared::direct::{Inventory, Occupant, RingKey, Use, shelf_capacity};
use brokerd_protocol::{Headers, Post};

use super::feeding::time_of;
use super::ring::Ring;
use super::shifts::next_producers_shift;
use super::{BUSY_GETS, WORTHWHILE};
use crate::ids::{ClientId, Held, QueueId};
use crate::objects::{Body, Context, Message};
use crate::queues::Queues;
use crate::queues::waiting::Offer;
use crate::time::Time;

/// A ring is idle if it has passed fewer messages than this between two tidies.
const FEW: u32 = 2 * BUSY_GETS;

/// The message that a producer has put in a cell.
pub fn message_of(key: RingKey, count: u32, occupant: &Occupant, body: Body) -> Message {
    let (encoding, headers) = (occupant.encoding, Headers::from_encoded(&occupant.headers));
    let mut message =
        Message::new(&Post { encoding, headers, ..Post::default() }, body, Vec::new());
    (message.id, message.since) = (key.claim(count), Time(occupant.since));
    message
}

impl Queues {
    /// Brings a queue's messages back to the broker, if it has a ring.
    pub(in crate::queues) fn close_ring(&mut self, cx: &mut Context, id: QueueId) {
        let Some(mut ring) = self.table[id].direct.ring.take() else { return };
        let inventory = cx.env.host.close_direct_ring(ring.key, &ring.shelf_lens());
        let counts: Vec<u32> = ring.offers.iter().map(|&(count, _)| count).collect();
        let takers = cx.env.host.collect_from_direct_ring(ring.key, &counts);
        let untaken = takers.iter().filter(|taker| taker.is_none()).count();
        ring.span.tail = ring.span.tail.max(inventory.tail);
        ring.keep_serials(cx.env.clock);
        cx.objects.end_set_aside(None, ring.cost());
        self.count_offers(cx, id, &mut ring, takers);

        let writers = inventory.occupants.iter().filter_map(|occupant| match occupant.usage {
            Use::Writing(seat) => ring.seat(seat).map(|seat| seat.client),
            _ => None,
        });
        self.rings.close(ring.key, writers.collect());
        let queued = self.adopt(cx, id, &ring, inventory);
        for (index, shelf) in ring.shelves.iter().enumerate() {
            shelf
                .blocks
                .iter()
                .for_each(|&block| cx.objects.unstock(&cx.env, block, shelf_capacity(index)));
        }
        ring.seats.iter().for_each(|seat| _ = self.users[seat.client].rings.remove(&id));

        let (is_ranked, direct) = (self.table[id].is_ranked(), &mut self.table[id].direct);
        let taken = u64::from(ring.span.tail).saturating_sub(queued + untaken as u64);
        direct.needed_gets = match taken >= WORTHWHILE.into() {
            was_worthwhile if is_ranked => next_producers_shift(direct.needed_gets, was_worthwhile),
            true => 0,
            false => WORTHWHILE / 2,
        };
        direct.gets = 0;
    }

    /// Takes over all that producers have put in a closed ring, and says how much of it is queued.
    fn adopt(&mut self, cx: &mut Context, id: QueueId, ring: &Ring, inventory: Inventory) -> u64 {
        let (mut queued, mut claimed, now) = (Vec::new(), 0, cx.env.now());
        for occupant in &inventory.occupants {
            let block = ring.shelves[occupant.shelf].blocks.get(occupant.position).copied();
            let (count, taker) = match occupant.usage {
                Use::Queued(count) => (count, None),
                Use::Taken(count, taker) => {
                    (count, ring.seat(taker.seat).map(|seat| (taker, seat)))
                }
                Use::Loaned(seat) | Use::Writing(seat) => {
                    if let (Some(block), Some(seat)) = (block, ring.seat(seat)) {
                        cx.objects.lend(
                            &cx.env,
                            seat.client,
                            block,
                            shelf_capacity(occupant.shelf),
                        );
                    }
                    continue;
                }
            };
            let body = match block {
                Some(block) => cx.objects.mark_sent(block, occupant.len),
                None => Body::Inline(occupant.bytes.clone()),
            };
            if let Some((block, (_, seat))) = block.zip(taker.filter(|(taker, _)| taker.has_view)) {
                cx.objects.give(&cx.env, seat.client, Held::Block(block));
            }
            let claimant = taker.filter(|(taker, _)| taker.has_claim);
            let is_repeat = claimant.is_some_and(|(_, it)| {
                self.users[it.client].claims.contains_key(&ring.key.claim(count))
            });
            if is_repeat || (claimant.is_none() && occupant.usage != Use::Queued(count)) {
                continue;
            }
            let mut message = message_of(ring.key, count, occupant, body);
            message.serial = ring.serial_of(count).unwrap_or_else(|| cx.env.clock.next_serial());
            (message.segment, message.since) =
                (self.table[id].messages.segments.passed(), message.since.min(now));
            cx.objects.add_holds_of(&message);
            cx.objects.charge_message(&message);
            match claimant {
                Some((taker, seat)) => {
                    let at = time_of(taker, &message, now);
                    let (offer, due) =
                        (Offer { claim: message.id, message }, seat.deadline.map(|it| now + it));
                    self.begin_claim(cx.env.clock, id, seat.client, offer, at, due);
                    claimed += 1;
                }
                None => queued.push(message),
            }
        }
        let (queue, len) = (&mut self.table[id], queued.len() as u64);
        // The backlog takes messages most cheaply at either end.
        queued.sort_unstable_by_key(|message| std::cmp::Reverse(message.serial));
        queued.into_iter().for_each(|message| queue.messages.put_back(message));
        let taken = ring.direct_puts().saturating_sub(len).max(claimed);
        queue.timings.merge(&inventory.timings);
        queue.totals.put += len + taken;
        queue.totals.done += taken - claimed;
        queue.tasks +=
            taken.saturating_sub(inventory.claims) as i64 - i64::from(inventory.tasks_done);
        len
    }

    fn close_rings_if(&mut self, cx: &mut Context, chosen: impl Fn(&Ring) -> bool) {
        let is_chosen = |&id: &QueueId| self.table[id].direct.ring.as_deref().is_some_and(&chosen);
        let ids: Vec<QueueId> = self.rings.queues().filter(is_chosen).collect();
        ids.into_iter().for_each(|id| self.close_ring(cx, id));
    }

    pub(in crate::queues) fn close_rings(&mut self, cx: &mut Context) {
        self.close_rings_if(cx, |_| true);
    }

    /// Takes back the memory that producers have at rings. Their next ones only have offers.
    pub(in crate::queues) fn close_stocked_rings(&mut self, cx: &mut Context) {
        self.close_rings_if(cx, |ring| ring.cost() > 0);
    }

    /// Makes all that a client has at rings known.
    pub fn close_rings_of(&mut self, cx: &mut Context, client: ClientId) {
        while let Some(&id) = self.users[client].rings.first() {
            self.close_ring(cx, id);
        }
    }

    /// Closes the ring at which a client may have made a claim.
    pub(in crate::queues) fn close_ring_with(
        &mut self,
        cx: &mut Context,
        client: ClientId,
        claim: u64,
    ) {
        self.close_rings_if(cx, |ring| {
            ring.key.has_claim(claim) && ring.seats.iter().any(|it| it.client == client)
        });
    }

    /// A client has found a ring closed or damaged, or wants it closed. It writes there no more.
    pub fn leave_ring(&mut self, cx: &mut Context, client: ClientId, number: u64) {
        self.close_rings_if(cx, |ring| {
            ring.key.number == number && ring.seats.iter().any(|it| it.client == client)
        });
        self.rings.release(client, |other| other == number);
    }

    /// Before a `task_done` by frame: closes a ring unless the task is sure to be from elsewhere.
    pub(in crate::queues) fn close_ring_for_task(&mut self, cx: &mut Context, id: QueueId) {
        let queue = &self.table[id];
        if queue.direct.ring.as_ref().is_some_and(|ring| queue.tasks <= ring.gets) {
            self.close_ring(cx, id);
        }
    }

    /// Closes the rings that have hardly been used since the last call, and frees their pages.
    pub(in crate::queues) fn close_idle_rings(&mut self, cx: &mut Context) {
        self.close_rings_if(cx, |ring| ring.tidied.is_some_and(|head| ring.span.head - head < FEW));
        for id in self.rings.queues().collect::<Vec<_>>() {
            let ring = self.ring(id);
            ring.tidied = Some(ring.span.head);
        }
        self.rings.clear_unused(cx.env.host);
    }
}
