//! The producer's side of a queue.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use brokerd_protocol::limits::{MAX_BATCH, MAX_CHUTE_BYTES, MAX_FRAME_BYTES, MAX_INLINE_BYTES};
use brokerd_protocol::shared::chute::Hitch;
use brokerd_protocol::shared::place::Side;
use brokerd_protocol::{ErrorKind, Payload, Request, error};
use serde::Serialize;

use super::Queue;
use crate::connection::{Deadline, Pending, Reply, Wait};
use crate::loan::{Load, Sent};
use crate::view::View;
use crate::{Envelope, Loan, Object, Outgoing, Result, blocking_forms, loan, out_of_line};

/// The most that a message adds to a frame beside its weight.
const MESSAGE_OVERHEAD: usize = 64;

/// The most that a block takes of the budget. In a small arena, all but the least get whole pages.
fn footprint(size: usize) -> usize {
    let paged = if size > 1024 { size.next_multiple_of(4096) } else { 0 };
    paged.max(size + size / 4) + 4 * MESSAGE_OVERHEAD
}

#[inline]
pub(crate) fn in_one_piece(item: &impl Outgoing) -> Cow<'_, [u8]> {
    item.as_slice().map_or_else(
        || {
            let mut bytes = vec![0; item.size()];
            item.write_to(&mut bytes);
            Cow::Owned(bytes)
        },
        Cow::Borrowed,
    )
}

impl Queue {
    blocking_forms! {
        /// Copies a payload into the queue, and waits for room in it and in the arena.
        ///
        /// Once this has returned, the message survives the death of this process, and any
        /// operation that begins later, in any process, sees it.
        put, try_put, put_timeout = put_async(item: impl Outgoing) -> (), at once put_at_once
    }

    /// A blocking put, unless it would have to wait at a chute or ask for a block.
    #[inline(always)]
    fn put_at_once(&self, item: &impl Outgoing, timeout: Option<Duration>) -> Option<Result<()>> {
        match self.put_in_chute(item) {
            Ok(()) => return Some(Ok(())),
            Err(Hitch::Blocked) => return None,
            Err(Hitch::Closed) => {}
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
    fn put_in_chute(&self, item: &impl Outgoing) -> Result<(), Hitch> {
        let encoding = item.envelope().sole_encoding().filter(|_| item.size() <= MAX_CHUTE_BYTES);
        let (encoding, bytes) = (encoding.ok_or(Hitch::Closed)?, in_one_piece(item));
        let put = self.connection().if_own(
            #[inline(always)]
            |session| Some(session.put_in_chute(self.handle(), &bytes, encoding)),
        );
        put.unwrap_or(Err(Hitch::Closed))
    }

    /// Without a loan, the payload travels inline.
    #[inline(always)]
    fn send(
        &self,
        item: &impl Outgoing,
        loan: Option<View>,
        timeout: Option<Duration>,
        or_chute: bool,
    ) -> Sent<'_> {
        let (queue, envelope) = (&self.shared.hold, item.envelope());
        let Some(mut loan) = loan else {
            let bytes = in_one_piece(item);
            let load = Load::Plain(Payload::Bytes(&bytes));
            return loan::send_or_refer(queue, envelope, load, timeout, or_chute);
        };
        item.write_to(loan.bytes_mut());
        loan::send_or_refer(queue, envelope, Load::Loan(loan), timeout, or_chute)
    }

    /// [`put`](Self::put) as a future. If it is dropped, the message may or may not be put.
    #[inline]
    pub async fn put_async(&self, item: impl Outgoing, timeout: Option<Duration>) -> Result<()> {
        self.put_until_done(&item, None, timeout).await
    }

    /// Goes back and forth between the chute and the daemon, which may have been `asked` already.
    #[inline]
    async fn put_until_done<'q>(
        &'q self,
        item: &impl Outgoing,
        mut asked: Option<Pending<'q>>,
        timeout: Option<Duration>,
    ) -> Result<()> {
        let (connection, deadline) = (self.connection(), Deadline::after(timeout));
        let mut wait = Wait::new(self.handle(), Side::Producer, deadline);
        // Tasks' puts stay in the order of their first polls, which a second try would not keep.
        let or_chute = connection.is_blocked_on().await;
        loop {
            if let Some(pending) = asked.take() {
                match pending.finish().await? {
                    Reply::Chute => {}
                    reply => return reply.done(),
                }
            }
            match if or_chute { self.put_in_chute(item) } else { Err(Hitch::Closed) } {
                Ok(()) => return Ok(()),
                Err(Hitch::Blocked) => connection.await_chute(&mut wait).await,
                Err(Hitch::Closed) => {
                    let (queue, timeout) = (Some(self.handle()), deadline.remaining());
                    let loan = match item.size() {
                        ..=MAX_INLINE_BYTES => None,
                        size => Some(loan::borrow(connection, queue, size, timeout).await?),
                    };
                    asked = self.send(item, loan, deadline.remaining(), or_chute).0?;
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

    /// Puts `items` in order, with no other producer's messages between them.
    ///
    /// The batch may exceed the queue's bounds, and then goes in as room appears. Beyond 65,536
    /// messages, 16 MiB of small payloads or about half of the arena, it goes as several batches.
    pub fn put_many<T: Outgoing>(&self, items: impl IntoIterator<Item = T>) -> Result<()> {
        let items: Vec<T> = items.into_iter().collect();
        match self.connection().block_on(self.put_many_async(&items, None))? {
            sent if sent == items.len() => Ok(()),
            sent => Err(error!(
                Full,
                "the queue is full, and took only the first {sent} of {} messages",
                items.len()
            )),
        }
    }

    /// [`put_many`](Self::put_many) without waiting. Returns how many of the first went in.
    pub fn try_put_many<T: Outgoing>(&self, items: impl IntoIterator<Item = T>) -> Result<usize> {
        self.put_many_timeout(items, Duration::ZERO)
    }

    /// [`put_many`](Self::put_many) with a limit on the wait. Returns how many of the first went in.
    pub fn put_many_timeout<T: Outgoing>(
        &self,
        items: impl IntoIterator<Item = T>,
        timeout: Duration,
    ) -> Result<usize> {
        let items: Vec<T> = items.into_iter().collect();
        self.connection().block_on(self.put_many_async(&items, Some(timeout)))
    }

    /// [`put_many`](Self::put_many) as a future. Returns how many of the first went in.
    pub async fn put_many_async(
        &self,
        items: &[impl Outgoing],
        timeout: Option<Duration>,
    ) -> Result<usize> {
        let deadline = Deadline::after(timeout);
        let mut sent = 0;
        while sent < items.len() {
            let len = self.batch_len(&items[sent..])?;
            let accepted = match self.put_batch(&items[sent..sent + len], deadline).await {
                Err(error) if error.kind() == ErrorKind::Full => 0,
                accepted => accepted?,
            };
            sent += accepted;
            if accepted < len {
                break;
            }
        }
        Ok(sent)
    }

    /// How many of `items` fit in one frame and in half of the arena: at least one.
    fn batch_len(&self, items: &[impl Outgoing]) -> Result<usize> {
        let (mut frame, mut arena) = (0, 0);
        for (len, item) in items.iter().take(MAX_BATCH).enumerate() {
            frame += item.envelope().post(Payload::default())?.weight() + MESSAGE_OVERHEAD;
            match item.size() {
                size @ ..=MAX_INLINE_BYTES => frame += size,
                size => arena += footprint(size) as u64,
            }
            if frame > MAX_FRAME_BYTES - MESSAGE_OVERHEAD
                || arena > self.connection().welcome.budget / 8 * 5
            {
                return Ok(len.max(1));
            }
        }
        Ok(items.len().min(MAX_BATCH))
    }

    async fn put_batch(&self, items: &[impl Outgoing], deadline: Deadline) -> Result<usize> {
        let (connection, queue) = (self.connection(), self.handle());
        let is_large = |size: &usize| *size > MAX_INLINE_BYTES;
        let sizes: Vec<u64> =
            items.iter().map(Outgoing::size).filter(is_large).map(|size| size as u64).collect();
        let mut loans = Vec::new();
        if !sizes.is_empty() {
            let request =
                Request::Loan { sizes, queue: Some(queue), timeout: deadline.remaining() };
            let blocks = connection.request(&request).await?.blocks()?;
            loans.extend(blocks.into_iter().map(|block| loan::adopt(connection, block)));
        }

        let small: Vec<_> = items
            .iter()
            .map(|item| (!is_large(&item.size())).then(|| in_one_piece(item)))
            .collect();
        let mut unfilled = loans.iter_mut();
        let mut posts = Vec::with_capacity(items.len());
        for (item, small) in items.iter().zip(&small) {
            let payload = match small {
                Some(bytes) => Payload::Bytes(bytes),
                None => {
                    let view = unfilled
                        .next()
                        .ok_or_else(|| error!(Protocol, "the daemon lent too few blocks"))?;
                    item.write_to(view.bytes_mut());
                    Payload::Block(view.block())
                }
            };
            posts.push(item.envelope().post(payload)?);
        }

        let pending =
            connection.ask(&Request::PutMany { queue, posts, timeout: deadline.remaining() })?;
        loans.into_iter().for_each(View::hand_over);
        Ok(pending.finish().await?.value()? as usize)
    }
}
