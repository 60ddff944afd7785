//! The consumer's side of a queue.

use std::sync::atomic::Ordering;
use std::time::Duration;

use brokerd_protocol::limits::MAX_BATCH;
use brokerd_protocol::shared::blocking_ring::Side;
use brokerd_protocol::shared::direct::TryError;
use brokerd_protocol::{Get, Request, Until, error};

use super::{Batch, Queue};
use crate::connection::{Ahead, Deadline, DirectWait, Mode, Parcel, Reply};
use crate::{Claim, Message, Result, blocking_forms};

impl Queue {
    blocking_forms! {
        /// Removes the next message. This is at most once: if this process dies, the message is
        /// gone.
        get, try_get, get_timeout = get_async() -> Message, at once get_at_once
    }

    #[inline(always)]
    fn get_at_once(&self, _: Option<Duration>) -> Option<Result<Message>> {
        let (connection, queue, cursor) = (self.connection(), self.handle(), self.marks_passed());
        let mode = Mode { claim: false, cursor: Some(cursor) };
        connection.if_own(
            #[inline(always)]
            |session| match session.take_from_direct_ring(connection.arena(), queue, cursor) {
                Ok(mut parcel) => Some(Ok(Message::adopt(connection, &mut parcel))),
                Err(TryError::Blocked) => None,
                Err(TryError::Closed) => session.take_next_ahead(
                    connection.arena(),
                    queue,
                    mode,
                    #[inline(always)]
                    |parcel| Ok(Message::adopt(connection, parcel)),
                ),
            },
        )
    }

    /// [`get`](Self::get) as a future.
    #[inline]
    pub async fn get_async(&self, timeout: Option<Duration>) -> Result<Message> {
        if let Some(message) = self.get_at_once(timeout) {
            return message;
        }
        let parcel = self.receive_one(self.get_request(false, None, timeout)).await?;
        self.own(parcel)
    }

    blocking_forms! {
        /// Removes a batch of messages, each at most once.
        get_many, try_get_many, get_many_timeout = get_many_async(batch: impl Into<Batch>) -> Vec<Message>
    }

    /// [`get_many`](Self::get_many) as a future.
    pub async fn get_many_async(
        &self,
        batch: impl Into<Batch>,
        timeout: Option<Duration>,
    ) -> Result<Vec<Message>> {
        let parcels =
            self.receive_many(self.get_request(false, Some(batch.into()), timeout)).await?;
        parcels.into_iter().map(|parcel| self.own(parcel)).collect()
    }

    blocking_forms! {
        /// Claims the next message. This is at least once: unless the claim is acknowledged, the
        /// message goes to another consumer, also if this process is killed.
        claim, try_claim, claim_timeout = claim_async() -> Claim, at once claim_at_once
    }

    #[inline(always)]
    fn claim_at_once(&self, _: Option<Duration>) -> Option<Result<Claim>> {
        if self.claim_deadline.is_some() {
            return None;
        }
        let mode = Mode { claim: true, cursor: Some(self.marks_passed()) };
        self.connection().if_own(
            #[inline(always)]
            |session| {
                session.take_next_ahead(
                    self.connection().arena(),
                    self.handle(),
                    mode,
                    #[inline(always)]
                    |parcel| Ok(self.lease(parcel)),
                )
            },
        )
    }

    /// [`claim`](Self::claim) as a future.
    #[inline]
    pub async fn claim_async(&self, timeout: Option<Duration>) -> Result<Claim> {
        if let Some(claim) = self.claim_at_once(timeout) {
            return claim;
        }
        self.receive_one(self.get_request(true, None, timeout))
            .await
            .map(|mut parcel| self.lease(&mut parcel))
    }

    blocking_forms! {
        /// Claims a batch of messages, each at least once.
        claim_many, try_claim_many, claim_many_timeout = claim_many_async(batch: impl Into<Batch>) -> Vec<Claim>
    }

    /// [`claim_many`](Self::claim_many) as a future.
    pub async fn claim_many_async(
        &self,
        batch: impl Into<Batch>,
        timeout: Option<Duration>,
    ) -> Result<Vec<Claim>> {
        let parcels =
            self.receive_many(self.get_request(true, Some(batch.into()), timeout)).await?;
        Ok(parcels.into_iter().map(|mut parcel| self.lease(&mut parcel)).collect())
    }

    /// A handle whose claims are retried unless they are settled or extended within `deadline`.
    ///
    /// Without one, a claim lasts as long as its process, however slow or stopped that is.
    #[must_use]
    pub fn with_claim_deadline(&self, deadline: Duration) -> Self {
        Self { claim_deadline: Some(deadline), ..self.clone() }
    }

    /// The next `count` messages, or as many as are ready. They stay queued.
    pub fn peek(&self, count: usize) -> Result<Vec<Message>> {
        let connection = self.connection();
        let pending = connection
            .ask(&Request::Peek { queue: self.handle(), count: count.min(MAX_BATCH) as u32 })?;
        connection.complete(pending.reply())?.done()?;
        let mut parcels = Vec::new();
        connection.with(|session| {
            Ok(session.take(pending.id(), count, &mut |parcel| parcels.push(parcel)))
        })?;
        Ok(parcels.iter_mut().map(|parcel| Message::adopt(connection, parcel)).collect())
    }

    fn get_request(&self, claim: bool, batch: Option<Batch>, timeout: Option<Duration>) -> Get {
        Get {
            queue: self.handle(),
            timeout,
            claim,
            count: batch.map(|batch| u32::try_from(batch.count).unwrap_or(u32::MAX)),
            until: batch.map_or(Until::Any, |batch| batch.until),
            linger: batch.map_or(Duration::ZERO, |batch| batch.linger),
            deadline: self.claim_deadline.filter(|_| claim),
            cursor: Some(self.marks_passed()),
        }
    }

    /// On the socket every get goes as a claim, which this ends.
    #[inline]
    fn own(&self, mut parcel: Parcel) -> Result<Message> {
        let claim = parcel.claim;
        let message = Message::adopt(self.connection(), &mut parcel);
        if claim != 0 {
            self.connection().tell_timeless(&Request::Ack { claim, as_get: true })?;
        }
        Ok(message)
    }

    #[inline(always)]
    fn lease(&self, parcel: &mut Parcel) -> Claim {
        Claim::adopt(&self.shared.hold, parcel, self.claim_deadline.is_some())
    }

    async fn receive_one(&self, get: Get) -> Result<Parcel> {
        let mut received = None;
        self.receive(get, |parcel| received = Some(parcel)).await?;
        received.ok_or_else(|| error!(Protocol, "the daemon answered without a message"))
    }

    async fn receive_many(&self, get: Get) -> Result<Vec<Parcel>> {
        let mut received = Vec::new();
        self.receive(get, |parcel| received.push(parcel)).await?;
        Ok(received)
    }

    /// Takes messages in the same poll that returns, so that a dropped future has taken none.
    async fn receive(&self, mut get: Get, mut sink: impl FnMut(Parcel)) -> Result<()> {
        let deadline = Deadline::after(get.timeout);
        let is_plain = get.until == Until::Any && get.deadline.is_none() && get.count != Some(0);
        let suits_direct_ring = is_plain && !get.claim && get.count.is_none_or(|count| count == 1);
        loop {
            if suits_direct_ring && self.receive_from_direct_ring(&get, deadline, &mut sink).await?
            {
                return Ok(());
            }
            get.timeout = deadline.remaining();
            if is_plain
                && let Ahead::Taken =
                    self.connection().until(|session| session.take_ahead(&get, &mut sink)).await?
            {
                return Ok(());
            }
            if self.ask(&get, &mut sink).await? {
                return Ok(());
            }
        }
    }

    /// False if the queue has no direct ring, or has none any more.
    async fn receive_from_direct_ring(
        &self,
        get: &Get,
        deadline: Deadline,
        sink: &mut impl FnMut(Parcel),
    ) -> Result<bool> {
        let (connection, cursor) = (self.connection(), get.cursor.unwrap_or(0));
        let mut wait = DirectWait::new(get.queue, Side::Consumer, deadline);
        loop {
            match connection.with(|session| {
                Ok(session.take_from_direct_ring(connection.arena(), get.queue, cursor))
            })? {
                Ok(parcel) => break sink(parcel),
                Err(TryError::Closed) => return Ok(false),
                Err(TryError::Blocked) => connection.await_direct_ring(&mut wait).await,
            }
        }
        Ok(true)
    }

    /// False if the daemon has pointed to a direct ring, or took its answer back for a quicker
    /// consumer.
    async fn ask(&self, get: &Get, sink: &mut impl FnMut(Parcel)) -> Result<bool> {
        let pending = self.connection().ask(&Request::Get(*get))?;
        let (lane, ahead) = match pending.reply().await? {
            Reply::Offered { lane, ahead } => (lane, ahead),
            Reply::Done(_) => (pending.id(), false),
            Reply::DirectRing => return Ok(false),
            Reply::Failed { error, cursor: Some(cursor) } => {
                self.cursor.fetch_max(cursor, Ordering::Relaxed);
                return Err(error);
            }
            other => return Err(other.into_error()),
        };
        let taken =
            self.connection().with(|session| Ok(session.take_offered(get, lane, ahead, sink)))?;
        if ahead && lane == pending.id() {
            pending.leave_open();
        }
        Ok(taken)
    }
}
