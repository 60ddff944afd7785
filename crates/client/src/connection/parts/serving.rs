//! The calls that this client handles: requests on their way to a handler, and the room that it has
//! for its responses.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;
use std::time::Instant;

use brokerd_protocol::calls::{Called, MAX_SEQUENCES};
use brokerd_protocol::{Error, ErrorKind, Request, error};

use super::waiters::Waiters;
use crate::Result;

/// A request's place in a sequence.
///
/// The requests of one sequence go to one handler, one at a time and in order.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Step {
    /// The sequence's id, which all callers of the service share.
    pub sequence: String,
    /// Whether the request opens the sequence. No other may come to one that is not open.
    pub start: bool,
    /// Whether the request closes the sequence.
    pub end: bool,
}

/// A [`Called`] that has outlived its frame.
pub(crate) struct CallInfo {
    pub call: u64,
    pub request_id: Box<str>,
    pub deadline: Option<Instant>,
    pub step: Option<Step>,
}

/// What a handler has to see to before it takes new requests.
pub(crate) enum Notice {
    Resumed(u64),
    Expired(String),
}

/// A call that has come, with the room for its responses in `items` and `bytes`.
struct RunningCall {
    handler: u64,
    accept: u64,
    items: u64,
    bytes: u64,
    /// The size of the response for which the daemon has been asked for room.
    need: Option<u64>,
    is_paused: bool,
    cancelled: Option<Error>,
}

impl RunningCall {
    fn covers(&self, bytes: u64) -> bool {
        self.items > 0 && self.bytes >= bytes
    }
}

/// What one handler has yet to be told.
#[derive(Default)]
struct Notices {
    resumed: VecDeque<u64>,
    expired: VecDeque<String>,
    cancelled: BTreeSet<u64>,
    /// When its grace period ends, if it is draining.
    drains_until: Option<Instant>,
}

#[derive(Default)]
pub struct Serving {
    handlers: BTreeMap<u64, Notices>,
    /// By accept: its handler, and the calls whose requests are in its lane.
    accepts: BTreeMap<u64, (u64, Vec<CallInfo>)>,
    calls: BTreeMap<u64, RunningCall>,
}

impl Serving {
    pub fn add_handler(&mut self, handler: u64) {
        self.handlers.insert(handler, Notices::default());
    }

    pub fn remove_handler(&mut self, handler: u64) {
        self.handlers.remove(&handler);
    }

    /// Begins a handler's grace period, or shortens it.
    pub fn drain(&mut self, handler: u64, until: Instant, waiters: &mut Waiters) {
        if let Some(Notices { drains_until, .. }) = self.handlers.get_mut(&handler) {
            *drains_until = Some(drains_until.map_or(until, |earlier| earlier.min(until)));
            waiters.notice_if(true);
        }
    }

    pub fn drains_until(&self, handler: u64) -> Option<Instant> {
        self.handlers.get(&handler)?.drains_until
    }

    pub fn has_calls(&self, handler: u64) -> bool {
        self.calls.values().any(|call| call.handler == handler)
    }

    pub fn begin_accept(&mut self, accept: u64, handler: u64) {
        self.accepts.insert(accept, (handler, Vec::new()));
    }

    /// Ends an accept whose requests have been taken, and returns their calls.
    pub fn take_accepted(&mut self, accept: u64) -> Vec<CallInfo> {
        self.accepts.remove(&accept).unwrap_or_default().1
    }

    /// Ends an accept, and returns the calls that it has brought and nobody took.
    pub fn abandon_accept(&mut self, accept: u64, waiters: &mut Waiters) -> Vec<u64> {
        let mut calls: Vec<u64> = self.take_accepted(accept).iter().map(|info| info.call).collect();
        // Another accept may have been offered the same call since.
        calls.retain(|id| {
            self.calls.get(id).is_some_and(|call| call.accept == accept)
                && self.remove(*id, waiters)
        });
        calls
    }

    /// False if nobody waits on the accept any more.
    pub fn receive_call(&mut self, accept: u64, called: &Called<'_>) -> bool {
        let Called { call, items, bytes, .. } = *called;
        let Some(&mut (handler, ref mut brought)) = self.accepts.get_mut(&accept) else {
            return false;
        };
        brought.push(CallInfo {
            call,
            request_id: called.request_id.into(),
            deadline: called.deadline.and_then(|left| Instant::now().checked_add(left)),
            step: (called.step).map(|step| Step {
                sequence: step.sequence.into(),
                start: step.start,
                end: step.end,
            }),
        });
        let running = RunningCall {
            handler,
            accept,
            items,
            bytes,
            need: None,
            is_paused: false,
            cancelled: None,
        };
        self.calls.insert(call, running);
        true
    }

    pub fn receive_room(&mut self, id: u64, items: u64, bytes: u64) {
        if let Some(call) = self.calls.get_mut(&id) {
            (call.items, call.bytes) = (call.items + items, call.bytes + bytes);
            self.resume(id);
        }
    }

    pub fn receive_cancellation(&mut self, id: u64, reason: &str) {
        if let Some(call) = self.calls.get_mut(&id) {
            call.cancelled = Some(Error::new(ErrorKind::Cancelled, reason));
            if let Some(notices) = self.handlers.get_mut(&call.handler) {
                notices.cancelled.insert(id);
            }
            self.resume(id);
        }
    }

    pub fn receive_expiry(&mut self, handler: u64, sequence: &str) {
        if let Some(Notices { expired, .. }) = self.handlers.get_mut(&handler) {
            // A handler that only ever accepts does not collect these.
            if expired.len() == MAX_SEQUENCES {
                expired.pop_front();
            }
            expired.push_back(sequence.into());
        }
    }

    /// Queues a paused call for its handler, if it can go on.
    fn resume(&mut self, id: u64) {
        let Some(call) = self.calls.get_mut(&id) else { return };
        let can_go_on = call.cancelled.is_some() || call.need.is_none_or(|need| call.covers(need));
        if can_go_on
            && mem::take(&mut call.is_paused)
            && let Some(notices) = self.handlers.get_mut(&call.handler)
        {
            notices.resumed.push_back(id);
        }
    }

    pub fn take_notice(&mut self, handler: u64) -> Option<Notice> {
        let expired = self.take_expired(handler).map(Notice::Expired);
        expired
            .or_else(|| self.handlers.get_mut(&handler)?.resumed.pop_front().map(Notice::Resumed))
    }

    pub fn take_expired(&mut self, handler: u64) -> Option<String> {
        self.handlers.get_mut(&handler)?.expired.pop_front()
    }

    pub fn has_resumed(&self, handler: u64) -> bool {
        self.handlers.get(&handler).is_some_and(|notices| !notices.resumed.is_empty())
    }

    pub fn take_cancelled(&mut self, handler: u64) -> Option<u64> {
        self.handlers.get_mut(&handler)?.cancelled.pop_first()
    }

    /// Fails if the call can have no more responses.
    #[inline]
    fn running(&mut self, id: u64) -> Result<&mut RunningCall> {
        let call = self.calls.get_mut(&id).ok_or_else(after_the_end)?;
        call.cancelled.clone().map_or(Ok(call), Err)
    }

    #[inline]
    pub fn has_room(&mut self, id: u64, bytes: u64) -> Result<bool> {
        self.running(id).map(|call| call.covers(bytes))
    }

    /// The request that asks for room, unless it has been made.
    pub fn need_room(&mut self, id: u64, bytes: u64) -> Result<Option<Request<'static>>> {
        let need = &mut self.running(id)?.need;
        let is_new = need.is_none_or(|asked| asked < bytes);
        *need = (*need).max(Some(bytes));
        Ok(is_new.then_some(Request::Reserve { call: id, bytes }))
    }

    /// A response of `bytes` has been sent.
    #[inline]
    pub fn use_room(&mut self, id: u64, bytes: u64, waiters: &mut Waiters) {
        if let Some(call) = self.calls.get_mut(&id) {
            (call.items, call.bytes) = (call.items - 1, call.bytes - bytes);
            // Whoever else waits for room must ask anew.
            waiters.notice_if(call.need.take().is_some());
        }
    }

    pub fn pause(&mut self, id: u64, waiters: &mut Waiters) -> Result<()> {
        self.calls.get_mut(&id).ok_or_else(after_the_end)?.is_paused = true;
        self.resume(id);
        waiters.notice_if(true);
        Ok(())
    }

    /// False if the call had ended already.
    pub fn remove(&mut self, id: u64, waiters: &mut Waiters) -> bool {
        let Some(call) = self.calls.remove(&id) else { return false };
        if let Some(notices) = self.handlers.get_mut(&call.handler) {
            notices.cancelled.remove(&id);
            // A draining handler waits for its last call to end.
            waiters.notice_if(notices.drains_until.is_some());
        }
        waiters.notice_if(call.need.is_some());
        true
    }
}

pub fn after_the_end() -> Error {
    error!(ShutDown, "the call has ended, and nothing can be sent after its end")
}
