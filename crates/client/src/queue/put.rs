//! The producer's side of a queue.

use std::sync::Arc;
use std::time::Duration;

use brokerd_protocol::limits::{MAX_DIRECT_BYTES, MAX_INLINE_BYTES};
use brokerd_protocol::shared::blocking_ring::Side;
use brokerd_protocol::shared::direct::TryError;
use brokerd_protocol::{Payload, error};
use serde::Serialize;

use super::Queue;
use crate::connection::{Deadline, DirectWait, Pending, Reply};
use crate::envelope::in_one_piece;
use crate::loan::{Load, Sent};
use crate::view::View;
use crate::{Envelope, Loan, Object, Outgoing, Result, blocking_forms, loan, out_of_line};

impl Queue {
    blocking_forms! {
        /// Copies a payload into the queue, and waits for room in it and in the arena.
        ///
        /// Once this has returned, the message survives the death of this process, and any
        /// operation that begins later, in any process, sees it.
        put, try_put, put_timeout = put_async(item: impl Outgoing) -> (), at once put_at_once
    }

    /// A blocking put, unless it would have to wait at a direct ring or ask for a block.
    #[inline(always)]
    fn put_at_once(&self, item: &impl Outgoing, timeout: Option<Duration>) -> Option<Result<()>> {
        match self.put_in_direct_ring(item) {
            Ok(()) => return Some(Ok(())),
            Err(TryError::Blocked) => return None,
            Err(TryError::Closed) => {}
        }
        let loan = match item.size() {
            ..=MAX_INLINE_BYTES => None,
            size => Some(loan::take_spare(self.connection(), size)?),
        };
        Some(match self.send(item, loan, timeout, true).0 {
            Ok(Some(pending)) => out_of_line(|| {
                self.connection().block_on(self.put_until_done(item, Some(pending), timeout))
            }),
            sent => sent.map(drop),
        })
    }

    #[inline(always)]
    fn put_in_direct_ring(&self, item: &impl Outgoing) -> Result<(), TryError> {
        let encoding = item.envelope().sole_encoding().filter(|_| item.size() <= MAX_DIRECT_BYTES);
        let (encoding, bytes) = (encoding.ok_or(TryError::Closed)?, in_one_piece(item));
        let put = self.connection().if_own(
            #[inline(always)]
            |session| {
                Some(session.put_in_direct_ring(
                    self.connection().arena(),
                    self.handle(),
                    &bytes,
                    encoding,
                ))
            },
        );
        put.unwrap_or(Err(TryError::Closed))
    }

    /// Without a loan, the payload travels inline.
    #[inline(always)]
    fn send(
        &self,
        item: &impl Outgoing,
        loan: Option<View>,
        timeout: Option<Duration>,
        or_direct: bool,
    ) -> Sent<'_> {
        let (queue, envelope) = (&self.shared.hold, item.envelope());
        let Some(mut loan) = loan else {
            let bytes = in_one_piece(item);
            let load = Load::Plain(Payload::Bytes(&bytes));
            return loan::send_or_refer(queue, envelope, load, timeout, or_direct);
        };
        item.write_to(loan.bytes_mut());
        loan::send_or_refer(queue, envelope, Load::Loan(loan), timeout, or_direct)
    }

    /// [`put`](Self::put) as a future. If it is dropped, the message may or may not be put.
    #[inline]
    pub async fn put_async(&self, item: impl Outgoing, timeout: Option<Duration>) -> Result<()> {
        self.put_until_done(&item, None, timeout).await
    }

    /// Goes back and forth between the direct ring and the daemon, which may have been `asked`
    /// already.
    #[inline]
    async fn put_until_done<'q>(
        &'q self,
        item: &impl Outgoing,
        mut asked: Option<Pending<'q>>,
        timeout: Option<Duration>,
    ) -> Result<()> {
        let (connection, deadline) = (self.connection(), Deadline::after(timeout));
        let mut wait = DirectWait::new(self.handle(), Side::Producer, deadline);
        // Tasks' puts stay in the order of their first polls, which a second try would not keep.
        let or_direct = connection.is_blocked_on().await;
        loop {
            if let Some(pending) = asked.take() {
                match pending.finish().await? {
                    Reply::DirectRing => {}
                    reply => return reply.done(),
                }
            }
            match if or_direct { self.put_in_direct_ring(item) } else { Err(TryError::Closed) } {
                Ok(()) => return Ok(()),
                Err(TryError::Blocked) => connection.await_direct_ring(&mut wait).await,
                Err(TryError::Closed) => {
                    let (queue, timeout) = (Some(self.handle()), deadline.remaining());
                    let loan = match item.size() {
                        ..=MAX_INLINE_BYTES => None,
                        size => Some(loan::borrow(connection, queue, size, timeout).await?),
                    };
                    asked = self.send(item, loan, deadline.remaining(), or_direct).0?;
                    if asked.is_none() {
                        return Ok(());
                    }
                }
            }
        }
    }

    /// Puts a value as MessagePack, for [`Message::value`](crate::Message::value).
    ///
    /// For the other forms, pass them [`Envelope::wrap_value`].
    pub fn put_value(&self, value: &(impl Serialize + ?Sized)) -> Result<()> {
        self.put(Envelope::new().wrap_value(value)?)
    }

    blocking_forms! {
        /// Puts a sealed object as a payload, without copying it.
        put_object, try_put_object, put_object_timeout = put_object_async(object: &Object) -> ()
    }

    /// [`put_object`](Self::put_object) as a future.
    pub async fn put_object_async(&self, object: &Object, timeout: Option<Duration>) -> Result<()> {
        if !Arc::ptr_eq(object.view().connection(), self.connection()) {
            return Err(error!(
                Invalid,
                "another client holds the object; get it by its handle through this one"
            ));
        }
        let load = Load::Plain(Payload::Block(object.view().block()));
        loan::send(&self.shared.hold, &Envelope::new(), load, timeout).finish().await
    }

    blocking_forms! {
        /// Borrows `len` bytes of the arena, to write a payload in place.
        loan, try_loan, loan_timeout = loan_async(len: usize) -> Loan, at once loan_at_once
    }

    #[inline(always)]
    fn loan_at_once(&self, len: &usize, _: Option<Duration>) -> Option<Result<Loan>> {
        let view = loan::take_spare(self.connection(), *len)?;
        Some(Ok(Loan::new(view, Arc::clone(&self.shared.hold))))
    }

    /// [`loan`](Self::loan) as a future.
    #[inline]
    pub async fn loan_async(&self, len: usize, timeout: Option<Duration>) -> Result<Loan> {
        let view = loan::borrow(self.connection(), Some(self.handle()), len, timeout).await?;
        Ok(Loan::new(view, Arc::clone(&self.shared.hold)))
    }
}
