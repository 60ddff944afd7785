//! A message that comes back unless it is acknowledged.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use brokerd_protocol::Request;
use brokerd_protocol::limits::MAX_REASON_BYTES;
use brokerd_protocol::shared::direct::Stub;
use serde::Deserialize;

use crate::connection::{Connection, Parcel};
use crate::hold::Hold;
use crate::{Message, Result, bytes_of};

/// How a claim ends.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Outcome<'a> {
    /// The work is done.
    Ack,
    /// The attempt failed. After the queue's `max_attempts` the message becomes a dead letter.
    Retry {
        /// How long to wait before the next attempt.
        delay: Duration,
        /// What the dead letter would say.
        reason: &'a str,
    },
    /// The message becomes a dead letter now, for this reason.
    Reject(&'a str),
    /// The message returns to its old place, and this counts as no attempt.
    Release,
}

/// Tells a message that comes again from another with the same contents, across all daemons.
///
/// It lasts through retries. A message gets a new one in each subscription of a topic, as a dead
/// letter, when it is requeued, and when a daemon starts afresh. It displays as 33 characters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MessageId {
    daemon: u64,
    number: u64,
}

impl MessageId {
    pub(crate) fn new(connection: &Connection, number: u64) -> Self {
        Self { daemon: connection.welcome.identity, number }
    }
}

impl fmt::Display for MessageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}-{:016x}", self.daemon, self.number)
    }
}

/// The ways to end a claim, other than `ack`, for a type with a `lease` and a view of the payload.
macro_rules! settling_methods {
    ($payload:ident) => {
        /// Queues the message again, as a failed attempt.
        pub fn retry(self) -> Result<()> {
            self.retry_after(Duration::ZERO)
        }

        /// Queues the message again after `delay`, as a failed attempt.
        pub fn retry_after(self, delay: Duration) -> Result<()> {
            self.settle(Outcome::Retry { delay, reason: "" })
        }

        /// Moves the message to the dead letters.
        pub fn reject(self, reason: &str) -> Result<()> {
            self.settle(Outcome::Reject(reason))
        }

        /// Returns the message to its old place, as no attempt.
        pub fn release(self) -> Result<()> {
            self.settle(Outcome::Release)
        }

        /// Ends the claim in any of those ways.
        #[inline]
        pub fn settle(self, outcome: Outcome<'_>) -> Result<()> {
            drop(self.$payload);
            self.lease.settle(outcome)
        }

        /// [`settle`](Self::settle) as a future.
        pub async fn settle_async(self, outcome: Outcome<'_>) -> Result<()> {
            drop(self.$payload);
            self.lease.settle_async(outcome).await
        }
    };
}

pub(crate) use settling_methods;

/// A claimed message. If it is dropped, or its process dies, the message is retried.
pub struct Claim {
    // Dropped first, so that the next consumer finds the payload unshared.
    message: Message,
    lease: Lease,
    message_id: u64,
    since: u64,
    is_durable: bool,
}

bytes_of!(Claim.message);

impl Claim {
    #[inline(always)]
    pub(crate) fn adopt(queue: &Arc<Hold>, parcel: &mut Parcel, has_deadline: bool) -> Self {
        parcel.shared = true;
        let lease = Lease {
            queue: Arc::clone(queue),
            claim: parcel.claim,
            stub: parcel.stubs.claim,
            has_deadline,
            open: true,
        };
        Self {
            message_id: parcel.message_id,
            since: parcel.since,
            is_durable: parcel.durable,
            message: Message::adopt(queue.connection(), parcel),
            lease,
        }
    }

    /// The message, with its headers.
    pub fn message(&self) -> &Message {
        &self.message
    }

    /// The message's id, which is the same on every attempt.
    pub fn id(&self) -> MessageId {
        MessageId::new(self.lease.queue.connection(), self.message_id)
    }

    /// When the message was put on this queue, to within a few milliseconds, or when its delay ended.
    pub fn put_at(&self) -> SystemTime {
        self.lease.queue.connection().wall_clock()(self.since)
    }

    /// Whether the daemon keeps the message on disk.
    pub fn is_durable(&self) -> bool {
        self.is_durable
    }

    /// See [`Message::attempt`].
    pub fn attempt(&self) -> u32 {
        self.message.attempt()
    }

    /// See [`Message::header`].
    pub fn header(&self, name: &str) -> Option<&str> {
        self.message.header(name)
    }

    /// See [`Message::value`].
    pub fn value<'a, T: Deserialize<'a>>(&'a self) -> Result<T> {
        self.message.value()
    }

    /// Finishes the message. After a deadline this fails, because another consumer may have it.
    #[inline]
    pub fn ack(mut self) -> Result<()> {
        // Without a view to release first, nothing has to be moved.
        if self.message.holds_nothing()
            && let Some(acked) = self.lease.ack_unanswered()
        {
            return acked;
        }
        self.settle(Outcome::Ack)
    }

    /// Acknowledges each of `claims`. At the first error, the rest are retried.
    pub fn ack_many(claims: impl IntoIterator<Item = Self>) -> Result<()> {
        claims.into_iter().try_for_each(Self::ack)
    }

    settling_methods!(message);

    /// See [`Lease::extend`].
    pub fn extend(&mut self, deadline: Duration) -> Result<()> {
        self.lease.extend(deadline)
    }

    /// Separates the view from the duty to settle it, so that either can outlive the other.
    pub fn into_parts(self) -> (Message, Lease) {
        (self.message, self.lease)
    }
}

/// The duty to settle a [`Claim`]. If it is dropped, the message is retried.
#[derive(Debug)]
pub struct Lease {
    queue: Arc<Hold>,
    claim: u64,
    /// If it can be acknowledged at a direct ring.
    stub: Option<Stub>,
    has_deadline: bool,
    open: bool,
}

/// As much of `reason` as the daemon keeps.
pub(crate) fn shorten(reason: &str) -> &str {
    (0..=MAX_REASON_BYTES).rev().find_map(|end| reason.get(..end)).unwrap_or_default()
}

impl Lease {
    /// Sets the claim's deadline to this long from now.
    pub fn extend(&mut self, deadline: Duration) -> Result<()> {
        self.has_deadline = true;
        self.queue.connection().call(&Request::Extend { claim: self.claim, deadline })?.done()
    }

    /// [`extend`](Self::extend) as a future, which leaves the lease free to be settled meanwhile.
    pub fn extend_async(&mut self, deadline: Duration) -> impl Future<Output = Result<()>> + use<> {
        self.has_deadline = true;
        let (queue, claim) = (Arc::clone(&self.queue), self.claim);
        async move { queue.connection().request(&Request::Extend { claim, deadline }).await?.done() }
    }

    /// Ends the claim.
    #[inline]
    pub fn settle(mut self, outcome: Outcome<'_>) -> Result<()> {
        if matches!(outcome, Outcome::Ack)
            && let Some(acked) = self.ack_unanswered()
        {
            return acked;
        }
        let request = self.close(outcome);
        self.queue.connection().call(&request)?.done()
    }

    /// [`settle`](Self::settle) as a future. It takes effect when it is first polled.
    pub async fn settle_async(mut self, outcome: Outcome<'_>) -> Result<()> {
        if matches!(outcome, Outcome::Ack)
            && let Some(acked) = self.ack_unanswered()
        {
            return acked;
        }
        let request = self.close(outcome);
        self.queue.connection().request(&request).await?.done()
    }

    /// Acknowledges without an answer: at a direct ring, or by a frame that cannot fail and has room.
    #[inline]
    fn ack_unanswered(&mut self) -> Option<Result<()>> {
        let connection = self.queue.connection();
        let acked = connection.if_own(|session| {
            if self.stub.is_some_and(|stub| {
                session.is_open() && session.acknowledge_at_ring(connection.arena(), stub)
            }) {
                return Some(Ok(()));
            }
            let request = Request::Ack { claim: self.claim, as_get: false };
            (!self.has_deadline && session.has_rings() && session.make_room())
                .then(|| session.tell_timeless(&request))
        });
        self.open = acked.is_none();
        acked
    }

    /// The request for `outcome`.
    fn close<'a>(&mut self, outcome: Outcome<'a>) -> Request<'a> {
        self.open = false;
        let claim = self.claim;
        match outcome {
            Outcome::Ack => Request::Ack { claim, as_get: false },
            Outcome::Retry { delay, reason } => {
                Request::Retry { claim, delay, reason: shorten(reason) }
            }
            Outcome::Reject(reason) => Request::Reject { claim, reason: shorten(reason) },
            Outcome::Release => Request::ReleaseClaim { claim },
        }
    }
}

impl Drop for Lease {
    #[inline]
    fn drop(&mut self) {
        if self.open {
            let _ = self.queue.connection().with(|session| {
                // The message goes back in front of those in a direct ring.
                session.leave_direct_ring(self.queue.handle());
                let reason = "its consumer dropped the claim";
                session.tell(&Request::Retry { claim: self.claim, delay: Duration::ZERO, reason })
            });
        }
    }
}
