//! Keeping timeouts when the daemon does not.
//!
//! The daemon times every wait, since only it knows whether a queue is empty or full. If its answer
//! is still missing a [`GRACE`] later, the client ends the request by itself. What comes late is
//! given back, and a put is withdrawn through its [permit](brokerd_protocol::shared::permit).

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use brokerd_protocol::limits::RING_BYTES;
use brokerd_protocol::shared::permit::{self, Withdrawn};
use brokerd_protocol::{Error, ErrorKind, Request, Ticket};

use super::{Reply, Session};
use crate::GRACE;

/// When to stop waiting for the daemon's answer to a request with this timeout.
#[inline]
pub(crate) fn due_after(timeout: Option<Duration>) -> Option<Instant> {
    timeout?.checked_add(GRACE).and_then(|limit| Instant::now().checked_add(limit))
}

/// The error of an operation that the daemon has left unanswered.
#[cold]
pub(crate) fn unanswered(kind: ErrorKind) -> Error {
    let outcome = match kind {
        ErrorKind::OutcomeUnknown => ", and may or may not carry out the request",
        _ => "",
    };
    let message = format!(
        "the daemon has not answered within {GRACE:?} of the timeout{outcome}; see whether it is \
         stopped or overloaded"
    );
    Error::new(kind, message).unanswered()
}

/// What becomes of a request that is not answered in time.
#[derive(Clone, Copy)]
pub(super) enum Expiry {
    Fail(ErrorKind),
    /// It is a put, which is withdrawn. If that is too late, it has succeeded with this value.
    Withdraw(u64),
}

#[derive(Default)]
pub(super) struct Timeouts {
    /// The requests with a timeout that someone waits on.
    timed: BTreeMap<u64, (Instant, Expiry)>,
    /// Those that have been given up, and whose answers are still to come.
    overdue: BTreeSet<u64>,
    /// By put: its permit, and how many messages it has.
    permits: BTreeMap<u64, (Ticket, u64)>,
    /// Permits that are finished with, and the messages that each was for.
    spent: Vec<(Ticket, u64)>,
    /// How many words have ever been used for permits.
    used: usize,
    /// How long the daemon has for what may follow the last large piece of input.
    backlog_until: Option<Instant>,
}

impl Timeouts {
    /// Starts the clock for a request that has just been sent, if it has a timeout.
    pub fn start(&mut self, id: u64, request: &Request<'_>) {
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
            _ => return,
        };
        self.limit(id, timeout, expiry);
    }

    pub fn limit(&mut self, id: u64, timeout: Option<Duration>, expiry: Expiry) {
        self.timed.extend(due_after(timeout).map(|due| (id, (due, expiry))));
    }

    /// Nobody waits on the request any more.
    #[inline]
    pub fn stop(&mut self, id: u64) {
        self.timed.remove(&id);
    }

    /// The daemon has finished with the request, or will never see it.
    #[inline]
    pub fn settle(&mut self, id: u64) {
        self.overdue.remove(&id);
        self.spent.extend(self.permits.remove(&id));
    }

    /// The daemon may have had more to send than there was room for.
    #[inline]
    pub fn note_input(&mut self, len: usize) {
        if len >= RING_BYTES / 8 {
            self.backlog_until = due_after(Some(Duration::ZERO));
        }
    }

    pub fn has_overdue(&self) -> bool {
        !self.overdue.is_empty()
    }
}

impl Session<'_> {
    /// A permit for the put `id` of `len` messages, unless there are no rings or all are in use.
    pub(super) fn issue_permit(&mut self, id: u64, len: u64) -> Option<Ticket> {
        let (region, timeouts) = (self.transport.region.as_ref()?, &mut self.state.timeouts);
        let permit = match timeouts.spent.pop() {
            Some((last, len)) => permit::renew(region.word(last.index()), last, len),
            None => {
                let index = permit::WORDS.clone().nth(timeouts.used)?;
                timeouts.used += 1;
                Ticket::new(index, 0)
            }
        };
        timeouts.permits.insert(id, (permit, len));
        Some(permit)
    }

    /// Whether `due` has passed. If so, all that has come has been read, so look once more before
    /// giving up. If not, the waiter is woken then.
    pub fn has_passed(&mut self, due: Option<Instant>) -> bool {
        let Some(due) = due else { return false };
        self.state.watch.due = Some(self.state.watch.due.map_or(due, |other| other.min(due)));
        let has_passed = due <= Instant::now();
        if has_passed {
            self.catch_up();
        }
        has_passed && self.state.closed.is_none()
    }

    /// [`has_passed`](Self::has_passed) for the daemon's answer, which is not late while it may
    /// still be behind a backlog of input.
    pub fn is_overdue(&mut self, due: Option<Instant>) -> bool {
        let Some(due) = due else { return false };
        if due <= Instant::now() {
            self.catch_up();
        }
        self.has_passed(Some(due.max(self.state.timeouts.backlog_until.unwrap_or(due))))
    }

    /// What stands in for the answer to request `id`, if that is overdue.
    pub(super) fn expire(&mut self, id: u64) -> Option<Reply> {
        let &(due, expiry) = self.state.timeouts.timed.get(&id)?;
        if !self.is_overdue(Some(due)) || self.state.mailbox.replies.get(&id)?.is_some() {
            return None;
        }
        let outcome = match expiry {
            Expiry::Fail(kind) => Err(unanswered(kind)),
            Expiry::Withdraw(value) => self.withdraw(id).map(|()| value),
        };
        self.state.timeouts.overdue.insert(id);
        // This starts the helper that gives back what comes late.
        self.state.has_input = true;
        self.abandon(id);
        Some(outcome.map_or_else(|error| Reply::Failed { error, cursor: None }, Reply::Done))
    }

    /// Stops a put where it is. It is a success if all of it had gone in.
    fn withdraw(&mut self, id: u64) -> Result<(), Error> {
        let timeouts = &mut self.state.timeouts;
        let (Some(region), Some(&(permit, len))) =
            (&self.transport.region, timeouts.permits.get(&id))
        else {
            return Err(unanswered(ErrorKind::OutcomeUnknown));
        };
        match permit::withdraw(region.word(permit.index()), permit) {
            Withdrawn { await_sync: true, .. } => Err(unanswered(ErrorKind::OutcomeUnknown)),
            Withdrawn { admitted, .. } if admitted == len => Ok(()),
            Withdrawn { admitted, .. } => {
                // A daemon that recovers from a crash may have to read a word that it has moved.
                if admitted == 0 {
                    timeouts.settle(id);
                }
                Err(unanswered(ErrorKind::Full).with_count(admitted as usize))
            }
        }
    }
}
