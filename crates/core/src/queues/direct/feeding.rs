//! Offering the backlog at a ring, counting what is taken, and waking the gets that wait with the
//! broker.

use std::time::Duration;

use brokerd_protocol::limits::{DIRECT_SLOTS, MAX_LIGHT_BYTES};
use brokerd_protocol::shared::direct::{Offered, Span, Taker, Use, Watch};
use brokerd_protocol::{Delivery, Fate};

use super::Direct;
use super::ring::Ring;
use crate::ids::{ClientId, QueueId};
use crate::objects::{Context, Message};
use crate::queues::messages::State;
use crate::queues::waiting::{Offer, Terms};
use crate::queues::{Queue, Queues};
use crate::time::Time;

/// How long a message may lie untaken, after a get has been told of it, before another is told.
const GRACE: Duration = Duration::from_millis(10);

/// The longest time between two looks at the claims that have a deadline.
const MAX_REVIEW_INTERVAL: Duration = Duration::from_secs(1);

/// Whether a message may be offered to consumers that have not asked for it.
fn fits_ring(message: &Message) -> bool {
    message.weight() <= MAX_LIGHT_BYTES && !message.is_suspect
}

/// When a message was taken, as far as its taker can be believed.
pub(super) fn time_of(taker: Taker, message: &Message, now: Time) -> Time {
    Time(taker.at).max(message.since).min(now)
}

fn is_urgent(message: &Message) -> bool {
    message.receipt().is_some() || message.key().is_some()
}

impl Queue {
    /// Whether what comes after the messages in its ring is for the broker to deliver or to say.
    pub(super) fn has_no_more_for_ring(&self) -> bool {
        match self.next_available() {
            Some(next) => !fits_ring(next),
            None => self.is_ranked() || self.is_sealed() || !self.joins.is_empty(),
        }
    }

    fn next_available(&self) -> Option<&Message> {
        self.messages.next().filter(|_| self.available() > 0)
    }
}

impl Queues {
    /// Looks where a queue's ring has got to, if it has one, and counts the offers that are taken.
    #[inline]
    pub(in crate::queues) fn poll_ring(&mut self, cx: &mut Context, id: QueueId) {
        if let Some(ring) = &self.table[id].direct.ring {
            let span = cx.env.host.look_at_direct_ring(ring.key);
            self.note_span(cx, id, span);
        }
    }

    fn note_span(&mut self, cx: &mut Context, id: QueueId, span: Option<Span>) {
        let Direct { ring: Some(ring), detours, .. } = &mut self.table[id].direct else { return };
        let is_possible = |span: &Span| {
            (ring.span.head..=span.tail).contains(&span.head) && ring.span.tail <= span.tail
        };
        let Some(span) = span.filter(is_possible) else { return self.close_ring(cx, id) };
        *detours = detours.saturating_sub(span.tail - ring.span.tail);
        ring.span = span;
        let counts = ring.offers.iter().map(|&(count, _)| count).take_while(|&it| it < span.head);
        let counts: Vec<u32> = counts.collect();
        if !counts.is_empty() {
            let takers = cx.env.host.collect_from_direct_ring(ring.key, &counts);
            let mut ring = self.table[id].direct.ring.take().expect("it is open");
            let is_whole = self.count_offers(cx, id, &mut ring, takers);
            self.table[id].direct.ring = Some(ring);
            if !is_whole {
                self.close_ring(cx, id);
            }
        }
    }

    /// Ends the first offers of a ring. False if any had no taker, and so has gone back.
    pub(super) fn count_offers(
        &mut self,
        cx: &mut Context,
        id: QueueId,
        ring: &mut Ring,
        takers: Vec<Option<Taker>>,
    ) -> bool {
        let mut untaken = Vec::new();
        for taker in takers {
            let Some((count, message)) = ring.offers.pop_front() else { break };
            ring.urgent -= usize::from(is_urgent(&message));
            let queue = &mut self.table[id];
            queue.messages.leave(State::Offered, &message);
            cx.objects.unpin_block(cx.env.now(), message.block());
            ring.offered_bytes -= message.size();
            match taker.and_then(|taker| Some((taker, ring.seat(taker.seat)?))) {
                None => untaken.push(message),
                Some((taker @ Taker { was_claim: true, has_claim: false, .. }, _)) => {
                    queue.note_delivery(&message, time_of(taker, &message, cx.env.now()));
                    queue.totals.done += 1;
                    self.discard(cx, message, Fate::Done);
                }
                Some((taker @ Taker { was_claim: claim, .. }, seat)) => {
                    let at = time_of(taker, &message, cx.env.now());
                    ring.gets += i64::from(!claim);
                    let terms = Terms { claim, deadline: seat.deadline, cursor: None };
                    self.hand_over(
                        cx,
                        id,
                        seat.client,
                        terms,
                        Offer { claim: ring.key.claim(count), message },
                        at,
                    );
                }
            }
        }
        self.mark_dirty(id);
        let is_whole = untaken.is_empty();
        untaken.into_iter().rev().for_each(|message| self.table[id].messages.put_back(message));
        is_whole
    }

    /// Counts what a client may have taken from rings without saying so.
    pub(in crate::queues) fn poll_rings_of(&mut self, cx: &mut Context, client: ClientId) {
        let has_offers = |&id: &QueueId| {
            self.table[id].direct.ring.as_ref().is_some_and(|it| !it.offers.is_empty())
        };
        let ids: Vec<QueueId> =
            self.users[client].rings.iter().copied().filter(has_offers).collect();
        ids.into_iter().for_each(|id| self.poll_ring(cx, id));
    }

    /// Closes a ring that has done all it can, so that its consumers come and ask.
    #[inline]
    pub(in crate::queues) fn close_spent_ring(&mut self, cx: &mut Context, id: QueueId) {
        let queue = &self.table[id];
        if let Some(ring) = &queue.direct.ring
            && (!queue.suits_ring(cx) || (ring.len() == 0 && queue.has_no_more_for_ring()))
        {
            self.close_ring(cx, id);
        }
    }

    /// Offers as much of the backlog as the ring has room for. The gate is shut while there is any.
    pub(in crate::queues) fn feed_ring(&mut self, cx: &mut Context, id: QueueId) {
        let queue = &mut self.table[id];
        let [is_shared, is_shuffle] = queue.kind_of_delivery();
        let available = queue.available();
        // What is on offer cannot spill.
        let most_bytes =
            if cx.objects.spill_size() > 0 { cx.objects.budget() / 8 } else { u64::MAX };
        let (Some(ring), messages) = (&mut queue.direct.ring, &mut queue.messages) else { return };
        let (first, mut frames, mut offers) = (ring.span.tail, Vec::new(), Vec::new());
        while (ring.len() as usize) < DIRECT_SLOTS
            && (offers.len() as u64) < available
            && (ring.offers.is_empty() || ring.offered_bytes < most_bytes)
            && messages.next().is_some_and(|it| fits_ring(it) && cx.objects.is_resident(it))
            && let Some(message) = messages.pop()
        {
            let it = cx.objects.delivery(&message);
            Delivery {
                shared: it.shared || (is_shared && message.block().is_some()),
                // The broker must hear at once of an acknowledgement that frees more than the cell.
                report: message.block().is_some() || message.extras.is_some(),
                failures: message.failures,
                priority: if is_shuffle { 0 } else { message.rank },
                message_id: message.id,
                durable: message.key().is_some(),
                since: message.since.0,
                ..it
            }
            .encode(&mut frames);
            let expiry = message.expiry();
            offers.push(Offered { end: frames.len(), expiry: expiry.map_or(0, |it| it.0) });
            ring.first_expiry = ring.first_expiry.into_iter().chain(expiry).min();
            messages.enter(State::Offered, &message);
            cx.objects.pin_block(message.block());
            ring.offered_bytes += message.size();
            ring.urgent += usize::from(is_urgent(&message));
            ring.offers.push_back((ring.span.tail, message));
            (ring.span.tail, ring.offered) = (ring.span.tail + 1, ring.offered + 1);
            ring.numbered = ring.span.tail;
        }
        if !offers.is_empty() {
            cx.env.host.append_to_direct_ring(ring.key, first, &frames, &offers);
        }
    }

    /// Sends waiting gets to the ring: one for each message there, and all whose time is up.
    /// False if no get can be answered in any other way.
    pub(in crate::queues) fn announce_messages(&mut self, cx: &mut Context, id: QueueId) -> bool {
        let (has_backlog, now) = (self.table[id].next_available().is_some(), cx.env.now());
        let Queue { direct, gets, .. } = &mut self.table[id];
        let Some(ring) = &mut direct.ring else { return true };
        let (Span { head, tail }, (announced, since)) = (ring.span, ring.announced);
        if has_backlog && gets.waiting.iter().any(|get| get.count > u64::from(tail - head)) {
            // The rest of that batch does not fit the ring.
            self.close_ring(cx, id);
            return true;
        }
        let announced = if now - since < GRACE { announced.max(head) } else { head };
        let (mut news, mut referred) = (u64::from(tail - announced), Vec::new());
        for get in gets.waiting.iter() {
            if news > 0 || (get.overdue.is_some() && head < tail) {
                news = news.saturating_sub(get.count);
                referred.push(*get);
            }
        }
        if announced < tail {
            ring.announced = (tail - news as u32, now);
        }
        for get in referred {
            if !self.refer(cx, id, get.caller, get.terms.deadline) {
                self.close_ring(cx, id);
                return true;
            }
            self.table[id].gets.waiting.remove(get.caller);
            cx.env.unpark(get.caller);
        }
        if head < tail && !self.table[id].gets.waiting.is_empty() {
            let due = self.ring(id).announced.1 + GRACE;
            self.wake_by(cx, id, due);
        }
        head == tail
    }

    /// Asks the ring's clients to report the next put or take that would give the broker work.
    pub(in crate::queues) fn watch_ring(&mut self, cx: &mut Context, id: QueueId) {
        let queue = &self.table[id];
        let Some(ring) = &queue.direct.ring else { return };
        let Span { head, tail } = ring.span;
        let is_awaited = self.awaits_takes(cx.objects, id)
            && queue.end_of_consumers_shift(cx.env.now()).is_none();
        let take = if ring.urgent > 0 || is_awaited {
            Some(head)
        } else if queue.has_no_more_for_ring() {
            Some(tail.saturating_sub(1).max(head))
        } else {
            queue.next_available().map(|_| head + (tail - head) / 2)
        };
        let watch = Watch { put: (!queue.gets.waiting.is_empty()).then_some(tail), take };
        let ring = self.ring(id);
        if std::mem::replace(&mut ring.watch, watch) == watch {
            return;
        }
        let has_passed = |from: Option<u32>, reached: u32| from.is_some_and(|from| from < reached);
        let span = cx.env.host.watch_direct_ring(ring.key, watch);
        if span.is_none_or(|it| has_passed(watch.put, it.tail) || has_passed(watch.take, it.head)) {
            // That is for the next turn, or quick clients could keep this one from ever ending.
            self.wake_by(cx, id, cx.env.now() + Duration::from_nanos(1));
        }
    }

    /// Closes a ring in which a message has outlived its time to live, so that it can be dropped.
    #[inline]
    pub(in crate::queues) fn close_ring_if_expired(&mut self, cx: &mut Context, id: QueueId) {
        let Some(ring) = &mut self.table[id].direct.ring else { return };
        let has_come = |expiry: Option<Time>| expiry.is_some_and(|it| it <= cx.env.now());
        if has_come(ring.first_expiry) {
            ring.first_expiry = ring.offers.iter().filter_map(|(_, it)| it.expiry()).min();
            if has_come(ring.first_expiry) {
                self.close_ring(cx, id);
            }
        }
    }

    /// Starts the deadline of any claim that has lasted since the last look.
    pub(in crate::queues) fn review_deadlines(&mut self, cx: &mut Context, id: QueueId) {
        let Some(ring) = &mut self.table[id].direct.ring else { return };
        let Some(shortest) = ring.seats.iter().filter_map(|seat| seat.deadline).min() else {
            return;
        };
        let (interval, now) = (MAX_REVIEW_INTERVAL.min(shortest / 16), cx.env.now());
        if ring.reviewed.1 + interval <= now {
            let (taken, _) = std::mem::replace(&mut ring.reviewed, (ring.span.head, now));
            let inventory = cx.env.host.survey_direct_ring(ring.key, &ring.shelf_lens());
            let has_deadline = |taker: Taker| {
                taker.has_claim && ring.seat(taker.seat).is_some_and(|it| it.deadline.is_some())
            };
            let mut uses = inventory.occupants.iter().map(|occupant| occupant.usage);
            if uses.any(
                |it| matches!(it, Use::Taken(count, taker) if count < taken && has_deadline(taker)),
            ) {
                return self.close_ring(cx, id);
            }
        }
        let due = ring.reviewed.1 + interval;
        self.wake_by(cx, id, due);
    }
}
