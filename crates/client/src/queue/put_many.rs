//! Putting a batch: in one frame, or in parts that keep the queue's turn between them.

use std::time::Duration;

use brokerd_protocol::limits::{MAX_BATCH, MAX_FRAME_BYTES, MAX_INLINE_BYTES};
use brokerd_protocol::{Error, ErrorKind, Payload, Post, Request, error};

use super::Queue;
use crate::connection::Deadline;
use crate::envelope::in_one_piece;
use crate::view::View;
use crate::{Outgoing, Result, loan};

/// The most of the arena that one part takes. Others wait while it is filled, so that must be
/// brief.
const MAX_PART_BYTES: u64 = 64 << 20;

/// The most that a message adds to a frame beside its weight.
const MESSAGE_OVERHEAD: usize = 64;

/// The most that a block takes of the budget. In a small arena, all but the least get whole pages.
fn footprint(size: usize) -> usize {
    let paged = if size > 1024 { size.next_multiple_of(4096) } else { 0 };
    paged.max(size + size / 4) + 4 * MESSAGE_OVERHEAD
}

impl Queue {
    /// Puts `items` in order, with no other producer's messages between them.
    ///
    /// The batch may exceed the queue's bounds, and then goes in as room appears. After an
    /// error, its [`count`](Error::count) says how many of the first went in.
    pub fn put_many<T: Outgoing>(&self, items: impl IntoIterator<Item = T>) -> Result<()> {
        let items: Vec<T> = items.into_iter().collect();
        match self.connection().block_on(self.put_many_async(&items, None))? {
            sent if sent == items.len() => Ok(()),
            sent => Err(error!(
                Full,
                "the queue is full, and took only the first {sent} of {} messages",
                items.len()
            )
            .with_count(sent)),
        }
    }

    /// [`put_many`](Self::put_many) without waiting. Returns how many of the first went in.
    pub fn try_put_many<T: Outgoing>(&self, items: impl IntoIterator<Item = T>) -> Result<usize> {
        self.put_many_timeout(items, Duration::ZERO)
    }

    /// [`put_many`](Self::put_many) with a limit on the wait. Returns how many of the first went
    /// in.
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
        let mut sent = 0;
        match self.put_parts(items, Deadline::after(timeout), &mut sent).await {
            Ok(()) => Ok(sent),
            Err(error) if error.kind() == ErrorKind::Full => Ok(sent + error.count()),
            Err(error) => {
                let count = sent + error.count();
                Err(partly_put(error, count))
            }
        }
    }

    async fn put_parts(
        &self,
        items: &[impl Outgoing],
        deadline: Deadline,
        sent: &mut usize,
    ) -> Result<()> {
        let (connection, budget) = (self.connection(), self.connection().budget());
        if items.is_empty() {
            return Ok(());
        }
        // Or each try would leave another large frame waiting for a stopped daemon.
        connection.await_room(deadline.remaining(), ErrorKind::Full).await?;
        if Self::frame_len(items, budget / 8 * 5)? == items.len() {
            *sent = self.put_frame(items, deadline, None, false).await?;
            return Ok(());
        }
        let turn = Turn { queue: self, batch: connection.with(|session| Ok(session.next_id()))? };
        let batch = Some(turn.batch);
        connection.request(&self.frame(Vec::new(), deadline.remaining(), batch, true)).await?;
        while let rest @ [_, ..] = &items[*sent..] {
            let len = Self::frame_len(rest, MAX_PART_BYTES.min(budget / 16))?;
            let accepted = self.put_frame(&rest[..len], deadline, batch, len < rest.len()).await?;
            *sent += accepted;
            if accepted < len {
                break;
            }
        }
        Ok(())
    }

    fn frame<'a>(
        &self,
        posts: Vec<Post<'a>>,
        timeout: Option<Duration>,
        batch: Option<u64>,
        more: bool,
    ) -> Request<'a> {
        Request::PutMany { queue: self.handle(), posts, timeout, batch, more, ticket: None }
    }

    /// How many of `items` fit in one frame and in `room` bytes of the arena: at least one.
    fn frame_len(items: &[impl Outgoing], room: u64) -> Result<usize> {
        let (mut frame, mut arena) = (0, 0);
        for (len, item) in items.iter().take(MAX_BATCH).enumerate() {
            frame += item.envelope().post(Payload::default())?.weight() + MESSAGE_OVERHEAD;
            match item.size() {
                size @ ..=MAX_INLINE_BYTES => frame += size,
                size => arena += footprint(size) as u64,
            }
            if frame > MAX_FRAME_BYTES - MESSAGE_OVERHEAD || arena > room {
                return Ok(len.max(1));
            }
        }
        Ok(items.len().min(MAX_BATCH))
    }

    async fn put_frame(
        &self,
        items: &[impl Outgoing],
        deadline: Deadline,
        batch: Option<u64>,
        more: bool,
    ) -> Result<usize> {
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

        let mut request = self.frame(posts, deadline.remaining(), batch, more);
        let asked = connection.with(|session| session.put(&mut request))?;
        loans.into_iter().for_each(View::hand_over);
        match asked {
            Some(id) => Ok(connection.pending(id).finish().await?.value()? as usize),
            None => Ok(items.len()),
        }
    }
}

/// The queue's turn, for a batch of several frames. Dropping it lets other producers in.
struct Turn<'q> {
    queue: &'q Queue,
    batch: u64,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let end = self.queue.frame(Vec::new(), None, Some(self.batch), false);
        let _ = self.queue.connection().tell(&end);
    }
}

/// The error of a batch of which `count` messages went in.
fn partly_put(error: Error, count: usize) -> Error {
    let is_exact = !matches!(error.kind(), ErrorKind::Disconnected | ErrorKind::OutcomeUnknown);
    let share = if is_exact { "the first" } else { "at least the first" };
    if count == 0 {
        return error;
    }
    let message = format!("{error}; {share} {count} messages of the batch went in");
    let counted = Error::new(error.kind(), message).with_count(count);
    if error.is_unanswered() { counted.unanswered() } else { counted }
}
