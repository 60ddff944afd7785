//! Requests that are answered: sending one, taking its reply, and giving it up.

use std::mem;
use std::time::{Duration, Instant};

use brokerd_protocol::{ErrorKind, Handle, Request};

use super::state::{Mailbox, Session};
use crate::Result;
use crate::connection::deadline::unanswered;
use crate::connection::parts::replies::Expiry;
use crate::connection::reply::{Receipt, Reply};

impl Session {
    pub fn take_warning(&mut self) -> Option<String> {
        self.mailbox.warning.take()
    }

    pub fn set_threads(&mut self, count: u32) {
        if mem::replace(&mut self.threads, count) != count {
            // It has an id, so that a daemon which does not know it says so and does not hang up.
            let id = self.next_id();
            let _ = self.transport.send(id, &Request::Threads { count });
        }
    }

    /// Sends a request, and returns the id under which its answer will be kept.
    pub fn ask(&mut self, request: &Request<'_>) -> Result<u64> {
        use Request::{Accept, Fetch, Get, Peek, ReadCopy};
        let id = self.next_id();
        self.send(id, request)?;
        self.mailbox.replies.expect(id, request);
        if matches!(request, Get(_) | Peek { .. } | ReadCopy { .. } | Fetch { .. } | Accept { .. })
        {
            self.mailbox.lanes.open(id);
        }
        Ok(id)
    }

    /// [`ask`](Self::ask) for a request that has no timeout of its own, and cannot be withdrawn.
    pub fn ask_within(&mut self, request: &Request<'_>, timeout: Option<Duration>) -> Result<u64> {
        let id = self.ask(request)?;
        self.mailbox.replies.limit(id, timeout, Expiry::Fail(ErrorKind::OutcomeUnknown));
        Ok(id)
    }

    /// Whether the reply to a request is still to come.
    pub(in crate::connection) fn awaits_reply(&self, id: u64) -> bool {
        self.mailbox.replies.is_unanswered(id) && self.transport.is_open()
    }

    pub(in crate::connection) fn reply(&mut self, id: u64) -> Option<Reply> {
        self.waiters.watch(id);
        if self.mailbox.replies.is_unanswered(id)
            && let Some(stand_in) = self.expire(id)
        {
            return Some(stand_in);
        }
        self.mailbox.replies.take(id)
    }

    /// Stops waiting on a request, and gives back whatever it has brought.
    pub(in crate::connection) fn abandon(&mut self, id: u64) {
        let Mailbox { lanes, replies, returns, .. } = &mut self.mailbox;
        let parcels = lanes.remove(id);
        if replies.abandon(id, returns) || !parcels.is_empty() {
            returns.push(Request::Cancel { request: id });
        }
        parcels.into_iter().for_each(|parcel| returns.parcel(parcel));
        returns.send(&mut self.transport);
    }

    /// Whether `due` has passed. If so, all that has come has been read, so look once more before
    /// giving up. If not, the waiter is woken then.
    pub fn has_passed(&mut self, due: Option<Instant>) -> bool {
        let Some(due) = due else { return false };
        self.waiters.watch_time(due);
        let has_passed = due <= Instant::now();
        if has_passed {
            self.catch_up();
        }
        has_passed && self.transport.is_open()
    }

    /// [`has_passed`](Self::has_passed) for the daemon's answer, which is not late while it may
    /// still be behind a backlog of input.
    pub(super) fn is_overdue(&mut self, due: Option<Instant>) -> bool {
        let Some(due) = due else { return false };
        if due <= Instant::now() {
            self.catch_up();
        }
        self.has_passed(Some(self.mailbox.replies.allow_for_backlog(due)))
    }

    /// What stands in for the answer to request `id`, if that is overdue.
    fn expire(&mut self, id: u64) -> Option<Reply> {
        let (due, expiry) = self.mailbox.replies.expiry(id)?;
        if !self.is_overdue(Some(due)) || !self.mailbox.replies.is_unanswered(id) {
            return None;
        }
        let outcome = match expiry {
            Expiry::Fail(kind) => Err(unanswered(kind)),
            Expiry::Withdraw(value) => {
                self.mailbox.permits.withdraw(self.transport.region(), id).map(|()| value)
            }
        };
        self.mailbox.replies.mark_overdue(id);
        // Announcing that starts the thread which gives back what comes late.
        self.waiters.notify_threads();
        self.abandon(id);
        Some(outcome.map_or_else(|error| Reply::Failed { error, cursor: None }, Reply::Done))
    }

    /// Takes `count` spare promises if there are that many, and asks for more in good time.
    pub fn take_promises(&mut self, count: usize) -> Result<Option<Vec<Handle>>> {
        if let Some(id) = self.promises.refill_under_way() {
            self.pump();
            if let Some(reply) = self.reply(id) {
                self.promises.end_refill(reply);
            }
        }
        let taken = self.promises.take(count);
        if let Some(request) = self.promises.next_refill() {
            let id = self.ask(&request)?;
            self.promises.begin_refill(id);
        }
        Ok(taken)
    }

    pub fn take_receipts(&mut self) -> Option<Vec<Receipt>> {
        Some(mem::take(&mut self.mailbox.receipts)).filter(|all| !all.is_empty())
    }
}
