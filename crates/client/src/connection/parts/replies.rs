//! The requests that someone waits on, with their replies and their timeouts.
//!
//! The daemon times every wait, since only it knows whether a queue is empty or full. If its answer
//! is still missing a [`GRACE`](crate::GRACE) later, the client ends the request by itself, and
//! gives back what comes late.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use brokerd_protocol::limits::RING_BYTES;
use brokerd_protocol::{ErrorKind, Handle, Request};

use super::returns::Returns;
use crate::connection::deadline::due_after;
use crate::connection::reply::{Opened, Reply};

/// What becomes of a request that is not answered in time.
#[derive(Clone, Copy)]
pub enum Expiry {
    Fail(ErrorKind),
    /// It is a put, which is withdrawn. If that is too late, it has succeeded with this value.
    Withdraw(u64),
}

/// Makes the request that ends a producer, a handler or a worker, given its number.
type Undo = fn(u64) -> Request<'static>;

/// What must follow a request whose caller is no longer there to take charge of what it has made.
#[inline]
fn undo_for(request: &Request<'_>) -> Option<Undo> {
    const INTERRUPTED: Option<&str> = Some("it was interrupted as it registered");
    match request {
        Request::Register { .. } => {
            Some(|producer| Request::Finish { producer, failure: INTERRUPTED })
        }
        Request::Serve { .. } => Some(|handler| Request::Unserve { handler, grace: None }),
        Request::Enlist { .. } => Some(|worker| Request::Retire { worker: Handle(worker) }),
        _ => None,
    }
}

/// A request's timeout, and what happens after it.
fn timeout_of(request: &Request<'_>) -> Option<(Duration, Expiry)> {
    use ErrorKind::{Empty, Full, OutcomeUnknown, TimedOut};
    let (timeout, expiry) = match *request {
        Request::Get(get) => (get.timeout, Expiry::Fail(Empty)),
        Request::Accept { timeout, .. } => (timeout, Expiry::Fail(Empty)),
        Request::Put { timeout, .. } => (timeout, Expiry::Withdraw(0)),
        Request::PutMany { ref posts, timeout, .. } if !posts.is_empty() => {
            (timeout, Expiry::Withdraw(posts.len() as u64))
        }
        Request::PutMany { timeout, .. }
        | Request::Loan { timeout, .. }
        | Request::LoanForCall { timeout, .. }
        | Request::Promise { timeout, .. } => (timeout, Expiry::Fail(Full)),
        Request::Join { timeout, .. }
        | Request::Fetch { timeout, .. }
        | Request::Wait { timeout, .. } => (timeout, Expiry::Fail(TimedOut)),
        Request::EndEpoch { timeout, .. } => (timeout, Expiry::Fail(OutcomeUnknown)),
        _ => return None,
    };
    Some((timeout?, expiry))
}

#[derive(Default)]
pub struct Replies {
    /// The requests that someone waits on, and their replies once they have come.
    awaited: BTreeMap<u64, Option<Reply>>,
    undos: BTreeMap<u64, Undo>,
    /// Those of the awaited that have a timeout.
    timed: BTreeMap<u64, (Instant, Expiry)>,
    /// Those that have been given up, and whose answers are still to come.
    overdue: BTreeSet<u64>,
    /// The puts that have not been answered, whether or not anyone still waits on them.
    puts: BTreeSet<u64>,
    /// Until when an answer may still be queued behind the last large piece of input.
    backlog_until: Option<Instant>,
}

impl Replies {
    /// Starts waiting on a request that has just been sent.
    pub fn expect(&mut self, id: u64, request: &Request<'_>) {
        self.awaited.insert(id, None);
        self.puts
            .extend(matches!(request, Request::Put { .. } | Request::PutMany { .. }).then_some(id));
        self.undos.extend(undo_for(request).map(|undo| (id, undo)));
        if let Some((timeout, expiry)) = timeout_of(request) {
            self.limit(id, Some(timeout), expiry);
        }
    }

    pub fn limit(&mut self, id: u64, timeout: Option<Duration>, expiry: Expiry) {
        self.timed.extend(due_after(timeout).map(|due| (id, (due, expiry))));
    }

    pub fn is_unanswered(&self, id: u64) -> bool {
        matches!(self.awaited.get(&id), Some(None))
    }

    #[inline]
    pub fn has_unanswered_puts(&self) -> bool {
        !self.puts.is_empty()
    }

    /// When to give a request up, and how.
    pub fn expiry(&self, id: u64) -> Option<(Instant, Expiry)> {
        self.timed.get(&id).copied()
    }

    /// Keeps a reply for whoever waits on it, or else gives back what it has brought.
    pub fn receive(&mut self, id: u64, reply: Reply, returns: &mut Returns) {
        self.overdue.remove(&id);
        self.puts.remove(&id);
        match self.awaited.get_mut(&id) {
            Some(slot) => *slot = Some(reply),
            None => self.give_back(id, reply, returns),
        }
    }

    pub fn take(&mut self, id: u64) -> Option<Reply> {
        let reply = self.awaited.get_mut(&id)?.take()?;
        self.awaited.remove(&id);
        self.undos.remove(&id);
        self.timed.remove(&id);
        Some(reply)
    }

    /// Stops waiting on a request. Says whether the daemon still has it, or an offer for it.
    pub fn abandon(&mut self, id: u64, returns: &mut Returns) -> bool {
        self.timed.remove(&id);
        match self.awaited.remove(&id) {
            Some(None | Some(Reply::Offered)) => return true,
            Some(Some(reply)) => self.give_back(id, reply, returns),
            None => {}
        }
        false
    }

    fn give_back(&mut self, id: u64, reply: Reply, returns: &mut Returns) {
        if let Some(undo) = self.undos.remove(&id)
            && let Reply::Done(number) | Reply::Opened(Opened { handle: Handle(number), .. }) =
                reply
        {
            returns.push(undo(number));
        }
        returns.reply(reply);
    }

    pub fn mark_overdue(&mut self, id: u64) {
        self.overdue.insert(id);
    }

    pub fn has_overdue(&self) -> bool {
        !self.overdue.is_empty()
    }

    /// After much input, the daemon may have had more to send than there was room for.
    #[inline]
    pub fn note_input(&mut self, len: usize) {
        if len >= RING_BYTES / 8 {
            self.backlog_until = due_after(Some(Duration::ZERO));
        }
    }

    /// Puts `due` off for as long as an answer may be behind such a backlog.
    pub fn allow_for_backlog(&self, due: Instant) -> Instant {
        due.max(self.backlog_until.unwrap_or(due))
    }
}
