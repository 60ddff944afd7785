//! The consumer's side of a queue.

use std::sync::atomic::Ordering;
use std::time::Duration;

use brokerd_protocol::limits::DIRECT_SLOTS;
use brokerd_protocol::shared::direct::{Gate, Stubs, Wait};
use brokerd_protocol::wire::micros;
use brokerd_protocol::{Delivery, Get, Request, Until, error};

use super::{Batch, Queue};
use crate::connection::{Deadline, DirectWait, Miss, Parcel, Reply};
use crate::{Claim, Message, Result, blocking_forms};

impl Queue {
    blocking_forms! {
        /// Removes the next message. This is at most once: if this process dies, the message is
        /// gone.
        get, try_get, get_timeout = get_async() -> Message, at once get_at_once
    }

    #[inline(always)]
    fn get_at_once(&self, _: Option<Duration>) -> Option<Result<Message>> {
        self.get_direct().map(Ok)
    }

    /// Gets a message if that takes neither a wait nor the daemon. `None` says nothing of the queue.
    ///
    /// This is for bindings, to which polling [`get_async`](Self::get_async) would add a third.
    #[inline(always)]
    pub fn get_direct(&self) -> Option<Message> {
        self.take_at_once(
            false,
            #[inline(always)]
            |delivery, stubs| match Message::of_bytes(delivery) {
                Some(message) => message,
                None => Parcel::lend(delivery, stubs, |it| Message::adopt(self.connection(), it)),
            },
        )
    }

    /// The next message, if the queue's direct ring has one.
    #[inline(always)]
    fn take_at_once<T>(
        &self,
        claim: bool,
        adopt: impl FnOnce(&mut Delivery<'_>, Stubs) -> T,
    ) -> Option<T> {
        let (connection, get) = (self.connection(), self.get_request(claim, None, None));
        let mut taken = None;
        connection.if_own(
            #[inline(always)]
            |session| {
                session
                    .take_at_ring(
                        connection.arena(),
                        &get,
                        #[inline(always)]
                        |delivery, stubs| taken = Some(adopt(delivery, stubs)),
                    )
                    .ok()
            },
        );
        taken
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
        self.claim_direct().map(Ok)
    }

    /// As [`get_direct`](Self::get_direct), but a claim.
    #[inline(always)]
    pub fn claim_direct(&self) -> Option<Claim> {
        self.take_at_once(
            true,
            #[inline(always)]
            |delivery, stubs| {
                Parcel::lend(
                    delivery,
                    stubs,
                    #[inline(always)]
                    |it| self.lease(it),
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
        // As the daemon will have it, or no seat at a direct ring would ever suit this handle.
        Self { claim_deadline: Some(Duration::from_micros(micros(deadline))), ..self.clone() }
    }

    #[inline(always)]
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
        let (connection, deadline) = (self.connection(), Deadline::after(get.timeout));
        let suits_ring =
            get.until == Until::Any && (1..=DIRECT_SLOTS as u32).contains(&get.count.unwrap_or(1));
        let (mut wait, mut is_referred) = (DirectWait::new(get.queue, deadline), false);
        loop {
            let taken = match suits_ring {
                true => connection.with(|session| {
                    Ok(session.take_batch_at_ring(connection.arena(), &get, is_referred, &mut sink))
                })?,
                false => Err(Miss::NoRing),
            };
            is_referred = false;
            match taken {
                Ok(()) => return Ok(()),
                Err(Miss::Empty(Gate::Open)) if deadline.has_passed() => return Err(self.empty()),
                Err(Miss::Empty(_))
                    if connection.await_direct_ring(&mut wait, Wait::Message).await =>
                {
                    continue;
                }
                // The time has run out just now.
                Err(Miss::Empty(Gate::Open)) if deadline.has_passed() => continue,
                Err(_) => {}
            }
            get.timeout = deadline.remaining();
            match self.ask(&get, &mut sink).await? {
                Answer::Taken => return Ok(()),
                Answer::Referred => {
                    (wait, is_referred) = (DirectWait::new(get.queue, deadline), true)
                }
                Answer::TakenBack => {}
            }
        }
    }

    #[cold]
    fn empty(&self) -> crate::Error {
        match self.name() {
            Some(name) => error!(Empty, "queue {name:?} has no message"),
            None => error!(Empty, "an anonymous queue has no message"),
        }
    }

    async fn ask(&self, get: &Get, sink: &mut impl FnMut(Parcel)) -> Result<Answer> {
        let pending = self.connection().ask(&Request::Get(*get))?;
        match pending.reply().await? {
            Reply::Offered | Reply::Done(_) => {}
            Reply::DirectRing => return Ok(Answer::Referred),
            Reply::Failed { error, cursor: Some(cursor) } => {
                self.cursor.fetch_max(cursor, Ordering::Relaxed);
                return Err(error);
            }
            other => return Err(other.into_error()),
        }
        let is_taken =
            self.connection().with(|session| Ok(session.take(pending.id(), usize::MAX, sink)))?;
        Ok(if is_taken { Answer::Taken } else { Answer::TakenBack })
    }
}

/// What has come of asking the daemon for messages.
enum Answer {
    Taken,
    /// They are to be had at the queue's direct ring.
    Referred,
    /// It has given them to a quicker consumer.
    TakenBack,
}
