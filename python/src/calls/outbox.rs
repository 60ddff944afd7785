//! What a handler has made for one call, and has had no room to send.
//!
//! A stream pauses at its first response without room. A generator of batches goes on for its other
//! calls, so further responses can pile up behind that one. Those are the handler's [`Backlog`].

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};

use brokerd_client::{Error, ErrorKind, Outgoing, Responder};

use crate::encode::Item;
use crate::lock::lock;

/// The bound on a handler's backlog where the arena's budget is larger.
const MAX_BACKLOG_BYTES: u64 = 1 << 30;

pub enum Entry {
    /// `counted` is what it adds to the backlog.
    Response {
        item: Item,
        is_last: bool,
        counted: u64,
    },
    End,
    Failure {
        message: String,
        detail: Vec<u8>,
    },
}

/// The responses that wait behind another, in all the outboxes of one handler.
pub struct Backlog {
    limit: u64,
    bytes: AtomicU64,
    /// How many calls have a part in it.
    calls: AtomicU64,
}

impl Backlog {
    pub fn new(budget: u64) -> Self {
        Self { limit: budget.min(MAX_BACKLOG_BYTES), bytes: 0.into(), calls: 0.into() }
    }

    /// Whether a call may keep `own` bytes, which have been counted.
    ///
    /// Any call may use the first half of the limit. The second is for calls within an equal share
    /// of the first, so that one which is far behind does not take the others with it.
    fn allows(&self, own: u64) -> bool {
        let (all, half) = (self.bytes.load(Relaxed), self.limit / 2);
        all <= half || (all <= self.limit && own <= half / self.calls.load(Relaxed).max(1))
    }
}

/// The unsent responses of one call. Only one thread sends from it at a time. Dropping an entry can
/// run Python code, so that never happens under the lock.
pub struct Outbox {
    entries: Mutex<VecDeque<Entry>>,
    backlog: Arc<Backlog>,
    /// Its part of the backlog.
    counted: AtomicU64,
}

impl Outbox {
    pub fn new(backlog: &Arc<Backlog>) -> Self {
        Self { entries: Mutex::default(), backlog: Arc::clone(backlog), counted: 0.into() }
    }

    fn entries(&self) -> MutexGuard<'_, VecDeque<Entry>> {
        lock(&self.entries)
    }

    pub fn is_empty(&self) -> bool {
        self.entries().is_empty()
    }

    pub fn push(&self, entry: Entry) {
        self.entries().push_back(entry);
    }

    /// Fails if the caller is too far behind. The outbox must then be cleared.
    #[inline]
    pub fn push_response(&self, mut item: Item, is_last: bool) -> Result<(), Error> {
        let mut counted = 0;
        if !self.is_empty() {
            // A `VecDeque` may have allocated twice the entries that it holds.
            counted = (item.size() + 2 * size_of::<Entry>()) as u64;
            let own = self.count(counted);
            if !self.backlog.allows(own) {
                let text = format!(
                    "the caller has fallen {own} bytes behind the rest of its batch, which is more \
                     than the handler keeps; read the stream sooner, or raise its max_items and \
                     max_bytes or the daemon's arena size"
                );
                return Err(Error::new(ErrorKind::Limit, text));
            }
            item.detach();
        }
        self.push(Entry::Response { item, is_last, counted });
        Ok(())
    }

    /// Adds to the backlog, and returns this outbox's part of it.
    fn count(&self, bytes: u64) -> u64 {
        self.backlog.bytes.fetch_add(bytes, Relaxed);
        let before = self.counted.fetch_add(bytes, Relaxed);
        self.backlog.calls.fetch_add(u64::from(before == 0), Relaxed);
        before + bytes
    }

    #[inline]
    fn discount(&self, bytes: u64) {
        if bytes > 0 {
            self.backlog.bytes.fetch_sub(bytes, Relaxed);
            let before = self.counted.fetch_sub(bytes, Relaxed);
            self.backlog.calls.fetch_sub(u64::from(before == bytes), Relaxed);
        }
    }

    pub fn clear(&self) {
        let entries = std::mem::take(&mut *self.entries());
        self.discount(self.counted.load(Relaxed));
        drop(entries);
    }

    /// Sends what there is room for, and says whether that was everything.
    #[inline]
    pub async fn flush(&self, responder: &Responder) -> Result<bool, Error> {
        loop {
            let Some(entry) = self.entries().pop_front() else { return Ok(true) };
            match entry {
                Entry::Response { mut item, is_last, counted } => {
                    self.discount(counted);
                    if !responder.has_room_async(&item).await? {
                        // The handler goes on, and may reuse the item's buffers.
                        item.detach();
                        self.entries().push_front(Entry::Response { item, is_last, counted: 0 });
                        return Ok(false);
                    }
                    match is_last {
                        true => responder.reply_async(&item).await?,
                        false => responder.send_async(&item).await?,
                    }
                }
                Entry::End => responder.end()?,
                Entry::Failure { message, detail } => responder.fail_with(&message, &detail)?,
            }
        }
    }
}

impl Drop for Outbox {
    fn drop(&mut self) {
        self.clear();
    }
}
