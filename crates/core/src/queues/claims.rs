//! Claimed messages, the ways in which a claim ends, and dead letters.

use std::time::Duration;

use brokerd_protocol::{ATTEMPTS_HEADER, Fate, Headers, Order, REASON_HEADER, error};

use super::messages::State;
use super::waiting::Offer;
use super::{Claim, Phase, Queue, Queues, send_receipt};
use crate::Result;
use crate::ids::{ClientId, QueueId};
use crate::names::shorten;
use crate::objects::{Context, Message};
use crate::time::{Clock, Time, Timer};

#[derive(Clone, Copy)]
pub enum Outcome<'a> {
    /// With `as_get` the message counts as one from a `get`, which awaits a `task_done`.
    Ack {
        as_get: bool,
    },
    Retry {
        delay: Duration,
        reason: &'a str,
    },
    Reject(&'a str),
    /// The message returns, and that counts as no attempt.
    Release,
    /// The consumer went, for this reason. The message may have been what killed it.
    Lost(&'a str),
}

/// Starts a message afresh, with these headers of the broker's in place of any that it had.
pub(super) fn relabel(message: &mut Message, labels: &[(&str, &str)]) {
    let is_users = |(name, _): &(&str, &str)| ![REASON_HEADER, ATTEMPTS_HEADER].contains(name);
    let headers =
        Headers::encode(message.headers().iter().filter(is_users).chain(labels.iter().copied()));
    let extras = message.extras_mut();
    (extras.headers, extras.ttl) = (headers.into(), None);
    message.drop_empty_extras();
    (message.failures, message.is_suspect) = (0, false);
}

fn or<'a>(reason: &'a str, default: &'a str) -> &'a str {
    if reason.is_empty() { default } else { reason }
}

impl Queues {
    /// Every claim, with its client and its number.
    pub(crate) fn claims(&self) -> impl Iterator<Item = (ClientId, u64, &Claim)> {
        self.users.iter().flat_map(|(client, user)| {
            user.claims.iter().map(move |(&number, claim)| (client, number, claim))
        })
    }

    /// When each of a client's claims began.
    pub fn claims_since(&self, client: ClientId) -> impl Iterator<Item = Time> {
        self.users[client].claims.iter().map(|(_, claim)| claim.since)
    }

    #[inline]
    pub(super) fn begin_claim(
        &mut self,
        clock: &mut Clock,
        id: QueueId,
        by: ClientId,
        offer: Offer,
        since: Time,
        due: Option<Time>,
    ) {
        if let Some(queue) = self.table.get_mut(id) {
            queue.messages.enter(State::Claimed, &offer.message);
        }
        let mut claim = Claim { queue: id, message: offer.message, deadline: None, since };
        clock.plan(&mut claim.deadline, due, Timer::Claim(by, offer.claim));
        self.users[by].claims.insert(offer.claim, claim);
    }

    #[inline]
    fn remove_claim(&mut self, cx: &mut Context, client: ClientId, number: u64) -> Result<Claim> {
        let claim = self.users[client].claims.remove(&number).or_else(|| {
            // The client may have taken an offer without saying so, or another client's direct put.
            self.poll_takes_of(cx, client);
            if !self.users[client].claims.contains_key(&number) {
                self.close_ring_with(cx, client, number);
            }
            self.users[client].claims.remove(&number)
        });
        claim.ok_or_else(|| {
            error!(
                ClaimExpired,
                "claim {number} has ended, and its message may be with another consumer; extend a \
                 deadline in time"
            )
        })
    }

    pub fn extend_claim(
        &mut self,
        cx: &mut Context,
        client: ClientId,
        number: u64,
        by: Duration,
    ) -> Result<()> {
        let (mut claim, due) = (self.remove_claim(cx, client, number)?, cx.env.now() + by);
        cx.env.clock.plan(&mut claim.deadline, Some(due), Timer::Claim(client, number));
        self.users[client].claims.insert(number, claim);
        Ok(())
    }

    /// For [`Timer::Claim`], which is cancelled when its claim ends.
    pub fn expire_claim(&mut self, cx: &mut Context, client: ClientId, number: u64) {
        let (delay, reason) = (Duration::ZERO, "its claim's deadline passed");
        let _ = self.end_claim(cx, client, number, Outcome::Retry { delay, reason });
    }

    pub(super) fn fail_claims_of(&mut self, cx: &mut Context, client: ClientId) {
        let reason = format!("its consumer, {}, went away", cx.env.clients[client]);
        for number in self.users[client].claims.keys().copied().collect::<Vec<_>>() {
            let _ = self.end_claim(cx, client, number, Outcome::Lost(&reason));
        }
    }

    pub fn end_claim(
        &mut self,
        cx: &mut Context,
        client: ClientId,
        number: u64,
        outcome: Outcome,
    ) -> Result<()> {
        let Claim { queue: id, message, mut deadline, since } =
            self.remove_claim(cx, client, number)?;
        cx.env.clock.plan(&mut deadline, None, Timer::Claim(client, number));
        let Some(queue) = self.table.get_mut(id) else {
            self.discard(cx, message, Fate::Dropped);
            return Ok(());
        };
        queue.messages.leave(State::Claimed, &message);
        match outcome {
            Outcome::Ack { as_get } => {
                queue.totals.done += 1;
                if !as_get {
                    queue.timings.ack.add(cx.env.now() - since);
                }
                queue.tasks += i64::from(as_get);
                self.discard(cx, message, Fate::Done);
            }
            Outcome::Reject(why) => self.dead_letter(cx, id, message, or(why, "it was rejected")),
            _ if queue.phase == Phase::Closed => {
                queue.totals.dropped += 1;
                self.discard(cx, message, Fate::Dropped);
            }
            Outcome::Release => self.bring_back(cx, id, message),
            Outcome::Retry { reason, .. } | Outcome::Lost(reason) => {
                match queue.rules.max_attempts.map(|max| max.saturating_sub(message.failures + 1)) {
                    Some(0) => self.dead_letter(
                        cx,
                        id,
                        message,
                        or(reason, "its consumer asked for a retry"),
                    ),
                    attempts_left => self.retry(cx, id, message, outcome, attempts_left == Some(1)),
                }
            }
        }
        self.mark_dirty(id);
        Ok(())
    }

    fn retry(
        &mut self,
        cx: &mut Context,
        id: QueueId,
        mut message: Message,
        why: Outcome,
        is_last: bool,
    ) {
        message.failures = message.failures.saturating_add(1).min(u32::MAX - 1);
        message.is_suspect = is_last && matches!(why, Outcome::Lost(_));
        self.table[id].totals.retried += 1;
        if let Outcome::Retry { delay, .. } = why
            && !delay.is_zero()
        {
            self.crowd(cx, id);
            let due = cx.env.now() + delay;
            message.serial = cx.env.clock.next_serial();
            self.store_move(cx, id, &message, Some(due));
            self.table[id].messages.push_delayed(message, due);
        } else {
            self.store_move(cx, id, &message, None);
            self.bring_back(cx, id, message);
        }
    }

    /// Returns a message to its old place, which is before those in a direct ring.
    fn bring_back(&mut self, cx: &mut Context, id: QueueId, message: Message) {
        self.close_ring(cx, id);
        self.crowd(cx, id);
        self.table[id].messages.put_back(message);
    }

    /// A message is about to join a queue whatever its bounds. So the room that producers count on
    /// may no longer be there.
    pub(super) fn crowd(&mut self, cx: &mut Context, id: QueueId) {
        self.pause_producers(cx, id);
        let queue @ Queue { rules, .. } = &self.table[id];
        if queue.bounds_puts() && (rules.max_items.is_some() || rules.max_bytes.is_some()) {
            self.take_back_credit_on(cx, queue.topic().unwrap_or(id));
        }
    }

    /// Moves a message to the dead letters, over their bounds if need be.
    fn dead_letter(&mut self, cx: &mut Context, id: QueueId, mut message: Message, reason: &str) {
        self.table[id].totals.dead_lettered += 1;
        send_receipt(cx, &mut message, Fate::DeadLettered);
        cx.objects.refund_message(&message);
        let attempts = (message.failures + 1).to_string();
        relabel(&mut message, &[(REASON_HEADER, shorten(reason)), (ATTEMPTS_HEADER, &attempts)]);
        if self.table[id].rules.order == Order::Shuffle {
            // The number that it drew must not pass for a priority.
            message.rank = 0;
        }
        let dead_letters = self.dead_letters(cx, id, None);
        self.crowd(cx, dead_letters);
        self.enqueue(cx, dead_letters, message, Duration::ZERO);
    }
}
