//! Claimed messages, and the ways in which a claim ends.

use std::time::Duration;

use brokerd_protocol::limits::MAX_REASON_BYTES;
use brokerd_protocol::{Fate, Handle, Headers, Order, error};
use serde::{Deserialize, Serialize};

use crate::message::Message;
use crate::queue::{Phase, Stage};
use crate::table::{ClientId, QueueId};
use crate::time::Timer;
use crate::{Broker, Host, Result, Time};

const REASON_HEADER: &str = "brokerd-reason";
const ATTEMPTS_HEADER: &str = "brokerd-attempts";

#[derive(Serialize, Deserialize)]
pub struct Claim {
    pub queue: QueueId,
    pub message: Message,
    deadline: Option<Time>,
}

#[derive(Clone, Copy)]
pub enum Outcome<'a> {
    Ack {
        as_get: bool,
    },
    Retry {
        delay: Duration,
        reason: &'a str,
    },
    Reject(&'a str),
    Release,
    /// The consumer went, for this reason. The message may have been what killed it.
    Lost(&'a str),
}

/// As much of a client's text as is kept.
pub fn shorten(reason: &str) -> &str {
    (0..=MAX_REASON_BYTES).rev().find_map(|end| reason.get(..end)).unwrap_or_default()
}

impl Message {
    /// Starts it afresh, with these headers of the broker's in place of any that it had.
    fn relabel(&mut self, labels: &[(&str, &str)]) {
        let users = self
            .headers()
            .iter()
            .filter(|(name, _)| ![REASON_HEADER, ATTEMPTS_HEADER].contains(name));
        let headers = Headers::encode(users.chain(labels.iter().copied()));
        let extras = self.extras.get_or_insert_default();
        (extras.headers, extras.ttl) = (headers.into(), None);
        self.extras.take_if(|extras| {
            extras.headers.is_empty()
                && extras.refs.is_empty()
                && extras.key.is_none()
                && extras.receipt.is_none()
        });
        (self.failures, self.suspect) = (0, false);
    }
}

impl<H: Host> Broker<H> {
    #[inline]
    pub(super) fn begin_claim(
        &mut self,
        queue: QueueId,
        client: ClientId,
        number: u64,
        deadline: Option<Duration>,
        message: Message,
    ) {
        self.state.queues[queue].enter(Stage::Claimed, &message);
        let deadline =
            deadline.map(|deadline| self.set_timer(deadline, Timer::Claim(client, number)));
        self.state.clients[client].claims.insert(number, Claim { queue, message, deadline });
    }

    #[inline(always)]
    fn remove_claim(&mut self, client: ClientId, number: u64) -> Result<Claim> {
        let Claim { queue, message, deadline } =
            match self.state.clients[client].claims.remove(&number) {
                Some(claim) => claim,
                None => self.remove_unsettled_claim(client, number)?,
            };
        self.cancel_timer(deadline, Timer::Claim(client, number));
        Ok(Claim { queue, message, deadline })
    }

    /// One whose ticket the client has taken without a word.
    #[cold]
    fn remove_unsettled_claim(&mut self, client: ClientId, number: u64) -> Result<Claim> {
        self.settle_lanes_of(client);
        self.state.clients[client].claims.remove(&number).ok_or_else(|| {
            error!(ClaimExpired, "claim {number} has ended, and its message may be with another consumer; extend a deadline in time")
        })
    }

    pub(crate) fn extend_claim(
        &mut self,
        client: ClientId,
        number: u64,
        deadline: Duration,
    ) -> Result<()> {
        let claim = self.remove_claim(client, number)?;
        let deadline = Some(self.set_timer(deadline, Timer::Claim(client, number)));
        self.state.clients[client].claims.insert(number, Claim { deadline, ..claim });
        Ok(())
    }

    pub(crate) fn expire_claim(&mut self, client: ClientId, number: u64) {
        let outcome =
            Outcome::Retry { delay: Duration::ZERO, reason: "its claim's deadline passed" };
        // The timer of a claim that has ended is cancelled, so this one exists.
        let _ = self.end_claim(client, number, outcome);
    }

    pub(crate) fn fail_claims_of(&mut self, client: ClientId) {
        let reason = format!("its consumer, {}, went away", self.state.clients[client].label());
        for number in self.state.clients[client].claims.keys().copied().collect::<Vec<_>>() {
            let _ = self.end_claim(client, number, Outcome::Lost(&reason));
        }
    }

    #[inline]
    pub(crate) fn end_claim(
        &mut self,
        client: ClientId,
        number: u64,
        outcome: Outcome<'_>,
    ) -> Result<()> {
        let Claim { queue: id, mut message, .. } = self.remove_claim(client, number)?;
        let Some(queue) = self.state.queues.get_mut(id) else {
            self.discard(message);
            return Ok(());
        };
        queue.leave(Stage::Claimed, &message);
        match outcome {
            Outcome::Ack { as_get } => {
                queue.totals.done += 1;
                queue.tasks += i64::from(as_get);
                self.send_receipt(&mut message, Fate::Done);
                self.discard(message);
            }
            Outcome::Reject(reason) => {
                self.bury(id, message, if reason.is_empty() { "it was rejected" } else { reason })
            }
            _ if queue.phase == Phase::Closed => {
                queue.totals.dropped += 1;
                self.discard(message);
            }
            Outcome::Release => self.bring_back(id, message),
            Outcome::Retry { delay, reason } => {
                self.fail_attempt(
                    id,
                    message,
                    delay,
                    if reason.is_empty() { "its consumer asked for a retry" } else { reason },
                    false,
                );
            }
            Outcome::Lost(reason) => self.fail_attempt(id, message, Duration::ZERO, reason, true),
        }
        self.stir(id);
        Ok(())
    }

    fn fail_attempt(
        &mut self,
        id: QueueId,
        mut message: Message,
        delay: Duration,
        reason: &str,
        was_fatal: bool,
    ) {
        let (serial, now) = (self.state.next_serial(), self.state.now);
        let queue = &mut self.state.queues[id];
        let attempts_left =
            queue.rules.max_attempts.map(|max| max.saturating_sub(message.failures + 1));
        if attempts_left == Some(0) {
            return self.bury(id, message, reason);
        }
        message.failures = message.failures.saturating_add(1).min(u32::MAX - 1);
        message.suspect = was_fatal && attempts_left == Some(1);
        queue.totals.retried += 1;
        if delay.is_zero() {
            self.store_ready(id, &message);
            self.bring_back(id, message);
        } else {
            message.serial = serial;
            self.store_delayed(id, &message, delay);
            self.state.queues[id].push_delayed(message, serial, now + delay);
        }
    }

    /// Returns a message to its old place, which is before any that were sent ahead.
    fn bring_back(&mut self, id: QueueId, message: Message) {
        self.close_lanes(id, |lane| lane.ahead);
        self.state.queues[id].put_back(message);
        // A direct ring would not keep the id by which its consumer knows it.
        self.state.queues[id].habit.interrupt();
    }

    /// Moves a message to the dead letters, over their bounds if need be.
    fn bury(&mut self, id: QueueId, mut message: Message, reason: &str) {
        self.state.queues[id].totals.dead_lettered += 1;
        self.send_receipt(&mut message, Fate::DeadLettered);
        self.state.memory.refund_message(&message);
        let attempts = (message.failures + 1).to_string();
        message.relabel(&[(REASON_HEADER, shorten(reason)), (ATTEMPTS_HEADER, &attempts)]);
        if self.state.queues[id].rules.order == Order::Shuffle {
            // The number that it drew must not pass for a priority.
            message.rank = 0;
        }
        let dead_letters = self.dead_letters(id);
        self.enqueue(dead_letters, message, Duration::ZERO);
    }

    pub(crate) fn requeue(&mut self, queue: Handle, count: Option<u64>) -> Result<u64> {
        let id = self.find_unless_inbox(queue)?;
        self.state.queues[id].check_open()?;
        let Some(dead_letters) = self.find_dead_letters(id) else { return Ok(0) };
        self.close_direct_ring(dead_letters);
        self.close_lanes(dead_letters, |_| true);
        self.check_as_durable(dead_letters, id)?;
        let mut moved = 0;
        while count.is_none_or(|count| moved < count)
            && let Some(mut message) = self.state.queues[dead_letters].pop_oldest()
        {
            self.state.queues[dead_letters].totals.done += 1;
            self.state.memory.refund_message(&message);
            message.relabel(&[]);
            message.extras.iter_mut().for_each(|extras| extras.is_followed_dead = false);
            self.enqueue(id, message, Duration::ZERO);
            moved += 1;
        }
        self.stir(dead_letters);
        Ok(moved)
    }
}
