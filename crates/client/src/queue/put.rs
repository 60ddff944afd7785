//! The producer's side of a queue.

use std::sync::Arc;
use std::time::Duration;

use brokerd_protocol::limits::MAX_INLINE_BYTES;
use brokerd_protocol::{Payload, error};
use serde::Serialize;

use super::{Queue, direct};
use crate::connection::Deadline;
use crate::envelope::in_one_piece;
use crate::loan::{Load, Sent};
use crate::view::View;
use crate::{Envelope, Loan, Object, Outgoing, Result, blocking_forms, loan};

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
        let or_direct = direct::suits(item.envelope(), item.size());
        match or_direct.then(|| direct::try_put(&self.shared.hold, item, &mut None)) {
            Some(Ok(())) => return Some(Ok(())),
            Some(Err(refusal)) if !direct::is_final(refusal) => return None,
            _ => {}
        }
        let loan = match item.size() {
            ..=MAX_INLINE_BYTES => None,
            size => Some(loan::take_spare(self.connection(), size)?),
        };
        Some(self.send(item, loan, timeout, or_direct).wait())
    }

    /// As [`get_direct`](Self::get_direct), but a put. False says nothing of the queue.
    #[inline(always)]
    pub fn put_direct(&self, item: &impl Outgoing) -> bool {
        direct::suits(item.envelope(), item.size())
            && direct::try_put(&self.shared.hold, item, &mut None).is_ok()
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
            return loan::send(queue, envelope, load, timeout, or_direct);
        };
        item.write_to(loan.bytes_mut());
        loan::send(queue, envelope, Load::Loan(loan), timeout, or_direct)
    }

    /// [`put`](Self::put) as a future. If it is dropped, the message may or may not be put.
    #[inline]
    pub async fn put_async(&self, item: impl Outgoing, timeout: Option<Duration>) -> Result<()> {
        let (connection, queue, deadline) =
            (self.connection(), &self.shared.hold, Deadline::after(timeout));
        let or_direct = direct::suits(item.envelope(), item.size());
        // Tasks' puts stay in the order of their first polls.
        let is_next = connection.is_blocked_on().await
            || !connection.with(|session| Ok(session.has_unanswered_puts()))?;
        if or_direct && is_next {
            let mut filled = None;
            if direct::persist(queue, deadline, || direct::try_put(queue, &item, &mut filled))
                .await?
                .is_some()
            {
                return Ok(());
            }
        }
        let loan = match item.size() {
            ..=MAX_INLINE_BYTES => None,
            size => Some(
                loan::borrow(connection, Some(self.handle()), size, deadline.remaining()).await?,
            ),
        };
        self.send(&item, loan, deadline.remaining(), or_direct).finish().await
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
        loan::send(&self.shared.hold, &Envelope::new(), load, timeout, false).finish().await
    }

    blocking_forms! {
        /// Borrows `len` bytes of the arena, to write a payload in place.
        loan, try_loan, loan_timeout = loan_async(len: usize) -> Loan, at once loan_at_once
    }

    #[inline(always)]
    fn loan_at_once(&self, len: &usize, _: Option<Duration>) -> Option<Result<Loan>> {
        let view = match direct::try_loan(&self.shared.hold, *len, false) {
            Ok(view) => view,
            Err(refusal) if direct::is_final(refusal) => loan::take_spare(self.connection(), *len)?,
            Err(_) => return None,
        };
        Some(Ok(Loan::new(view, Arc::clone(&self.shared.hold))))
    }

    /// [`loan`](Self::loan) as a future.
    #[inline]
    pub async fn loan_async(&self, len: usize, timeout: Option<Duration>) -> Result<Loan> {
        let (connection, queue, deadline) =
            (self.connection(), &self.shared.hold, Deadline::after(timeout));
        // A task could not wait for room at a direct ring, and a block of one cannot wait elsewhere.
        let at_ring = match connection.is_blocked_on().await {
            true => {
                direct::persist(queue, deadline, || direct::try_loan(queue, len, false)).await?
            }
            false => None,
        };
        let view = match at_ring {
            Some(view) => view,
            None => {
                loan::borrow(connection, Some(self.handle()), len, deadline.remaining()).await?
            }
        };
        Ok(Loan::new(view, Arc::clone(queue)))
    }
}
