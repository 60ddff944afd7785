//! Requests on their way to a handler, and the room that it has for its responses.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;
use std::time::{Duration, Instant};

use brokerd_protocol::calls::{Called, MAX_SEQUENCES};
use brokerd_protocol::{Error, ErrorKind, Event, Post, Request, error};

use crate::connection::mailbox::Mailbox;
use crate::connection::{Parcel, Reply, Session};
use crate::{Result, Step};

/// A [`Called`] that has outlived its frame.
pub(crate) struct Presented {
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

/// Where the responses of one call go.
struct Outlet {
    handler: u64,
    accept: u64,
    items: u64,
    bytes: u64,
    /// The size of the response for which the daemon has been asked for room.
    need: Option<u64>,
    is_paused: bool,
    cancelled: Option<Error>,
}

impl Outlet {
    fn covers(&self, bytes: u64) -> bool {
        self.items > 0 && self.bytes >= bytes
    }
}

#[derive(Default)]
struct Desk {
    resumed: VecDeque<u64>,
    expired: VecDeque<String>,
    cancelled: BTreeSet<u64>,
}

#[derive(Default)]
pub(in crate::connection) struct Serving {
    desks: BTreeMap<u64, Desk>,
    /// By accept: its handler, and the calls whose requests are in its lane.
    accepts: BTreeMap<u64, (u64, Vec<Presented>)>,
    outlets: BTreeMap<u64, Outlet>,
    /// A copy of the transport's.
    pub first_on_socket: Option<u64>,
}

impl Serving {
    /// The request that returns a call which nobody took. An offer needs none, and by now the call
    /// may have gone to another accept of ours.
    fn give_back(&self, accept: u64, call: u64) -> Option<Request<'static>> {
        let is_ours = self.first_on_socket.is_some_and(|first| first <= accept);
        is_ours.then_some(Request::GiveUp { call, begun: false })
    }

    /// Queues a paused call for its handler, if it can go on.
    fn resume(&mut self, call: u64) {
        let Some(outlet) = self.outlets.get_mut(&call) else { return };
        let can_go_on =
            outlet.cancelled.is_some() || outlet.need.is_none_or(|need| outlet.covers(need));
        if can_go_on
            && mem::take(&mut outlet.is_paused)
            && let Some(desk) = self.desks.get_mut(&outlet.handler)
        {
            desk.resumed.push_back(call);
        }
    }
}

impl Mailbox {
    pub(in crate::connection) fn receive_for_handler(&mut self, id: u64, event: Event<'_>) {
        let serving = &mut self.serving;
        match event {
            Event::Called(called) => self.present(id, &called),
            Event::Room { call, items, bytes } => {
                if let Some(outlet) = serving.outlets.get_mut(&call) {
                    (outlet.items, outlet.bytes) = (outlet.items + items, outlet.bytes + bytes);
                    serving.resume(call);
                }
            }
            Event::Cancelled { call, reason } => {
                if let Some(outlet) = serving.outlets.get_mut(&call) {
                    outlet.cancelled = Some(Error::new(ErrorKind::Cancelled, reason));
                    if let Some(desk) = serving.desks.get_mut(&outlet.handler) {
                        desk.cancelled.insert(call);
                    }
                    serving.resume(call);
                }
            }
            Event::Expired { handler, sequence } => {
                if let Some(Desk { expired, .. }) = serving.desks.get_mut(&handler) {
                    // A handler that only ever accepts does not collect these.
                    if expired.len() == MAX_SEQUENCES {
                        expired.pop_front();
                    }
                    expired.push_back(sequence.into());
                }
            }
            _ => {}
        }
    }

    fn present(&mut self, accept: u64, called: &Called<'_>) {
        let Called { call, items, bytes, .. } = *called;
        let Some((handler, presented)) = self.serving.accepts.get_mut(&accept) else {
            return self.returns.extend(self.serving.give_back(accept, call));
        };
        presented.push(Presented {
            call,
            request_id: called.request_id.into(),
            deadline: called.deadline.and_then(|left| Instant::now().checked_add(left)),
            step: (called.step).map(|step| Step {
                sequence: step.sequence.into(),
                start: step.start,
                end: step.end,
            }),
        });
        let handler = *handler;
        let outlet =
            Outlet { handler, accept, items, bytes, need: None, is_paused: false, cancelled: None };
        self.serving.outlets.insert(call, outlet);
    }
}

impl Session<'_> {
    fn serving(&mut self) -> &mut Serving {
        &mut self.state.mailbox.serving
    }

    pub fn open_desk(&mut self, handler: u64) {
        self.serving().desks.insert(handler, Desk::default());
    }

    pub fn close_desk(&mut self, handler: u64) {
        self.serving().desks.remove(&handler);
    }

    /// Sends an `Accept`, and returns its id.
    pub fn accept(
        &mut self,
        handler: u64,
        count: u32,
        linger: Duration,
        timeout: Option<Duration>,
    ) -> Result<u64> {
        let id = self.ask(&Request::Accept { handler, timeout, count: Some(count), linger })?;
        self.state.mailbox.lanes.insert(id, VecDeque::new());
        self.serving().accepts.insert(id, (handler, Vec::new()));
        Ok(id)
    }

    /// The answer to an accept, once it has come: no requests if the daemon has taken them back.
    pub fn take_requests(&mut self, accept: u64) -> Option<Result<Vec<(Parcel, Presented)>>> {
        if let failed @ Reply::Failed { .. } = self.reply(accept)? {
            return Some(Err(failed.into_error()));
        }
        let mut parcels = Vec::new();
        if !self.take(accept, usize::MAX, &mut |parcel| parcels.push(parcel)) {
            return Some(Ok(Vec::new()));
        }
        let presented = self.serving().accepts.remove(&accept).unwrap_or_default().1;
        Some(Ok(parcels.into_iter().zip(presented).collect()))
    }

    /// Ends an accept, and gives back what it has brought that was not taken.
    pub fn end_accept(&mut self, accept: u64) {
        self.abandon(accept);
        for Presented { call, .. } in self.serving().accepts.remove(&accept).unwrap_or_default().1 {
            // Another accept may have been offered the same call since.
            if self.serving().outlets.get(&call).is_some_and(|outlet| outlet.accept == accept) {
                self.remove_outlet(call);
                if let Some(request) = self.serving().give_back(accept, call) {
                    let _ = self.tell(&request);
                }
            }
        }
    }

    pub fn take_notice(&mut self, handler: u64) -> Option<Notice> {
        let desk = self.serving().desks.get_mut(&handler)?;
        let expired = desk.expired.pop_front().map(Notice::Expired);
        expired.or_else(|| desk.resumed.pop_front().map(Notice::Resumed))
    }

    pub fn has_resumed(&mut self, handler: u64) -> bool {
        self.serving().desks.get(&handler).is_some_and(|desk| !desk.resumed.is_empty())
    }

    pub fn take_cancelled(&mut self, handler: u64) -> Option<u64> {
        self.serving().desks.get_mut(&handler)?.cancelled.pop_first()
    }

    /// Reads what has come, so that a handler which never has to wait still hears of things.
    #[inline]
    pub fn catch_up(&mut self) {
        if self.transport.is_on_socket(&self.state.buffers) && !self.state.has_leader {
            self.pump_socket();
        } else {
            self.pump();
        }
    }

    /// Fails if a call can have no more responses.
    #[inline]
    pub fn check_call(&mut self, call: u64) -> Result<()> {
        self.outlet(call).map(drop)
    }

    #[inline]
    fn outlet(&mut self, call: u64) -> Result<&mut Outlet> {
        self.ensure_open()?;
        let outlet = self.serving().outlets.get_mut(&call).ok_or_else(after_the_end)?;
        outlet.cancelled.clone().map_or(Ok(outlet), Err)
    }

    #[inline]
    pub fn has_room(&mut self, call: u64, bytes: u64) -> Result<bool> {
        self.outlet(call).map(|outlet| outlet.covers(bytes))
    }

    /// The request that asks for room, unless it has been made.
    pub fn need_room(&mut self, call: u64, bytes: u64) -> Result<Option<Request<'static>>> {
        let need = &mut self.outlet(call)?.need;
        let is_new = need.is_none_or(|asked| asked < bytes);
        *need = (*need).max(Some(bytes));
        Ok(is_new.then_some(Request::Reserve { call, bytes }))
    }

    /// Sends a response of `bytes`, for which there is room.
    #[inline]
    pub fn respond(&mut self, call: u64, post: Post<'_>, bytes: u64, last: bool) -> Result<()> {
        self.tell(&Request::Respond { call, post, last })?;
        if last {
            self.remove_outlet(call);
        } else if let Some(outlet) = self.serving().outlets.get_mut(&call) {
            (outlet.items, outlet.bytes) = (outlet.items - 1, outlet.bytes - bytes);
            // Whoever else waits for room must ask anew.
            self.state.has_news |= outlet.need.take().is_some();
        }
        Ok(())
    }

    pub fn pause(&mut self, call: u64) -> Result<()> {
        self.ensure_open()?;
        let serving = self.serving();
        serving.outlets.get_mut(&call).ok_or_else(after_the_end)?.is_paused = true;
        serving.resume(call);
        self.state.has_news = true;
        Ok(())
    }

    /// Sends the frame that ends a call.
    pub fn finish_call(&mut self, call: u64, request: &Request<'_>) -> Result<()> {
        self.ensure_open()?;
        if self.remove_outlet(call) { self.tell(request) } else { Err(after_the_end()) }
    }

    /// Gives up a call, unless it has ended.
    pub fn drop_outlet(&mut self, call: u64) {
        if self.remove_outlet(call) {
            let _ = self.tell(&Request::GiveUp { call, begun: true });
        }
    }

    fn remove_outlet(&mut self, call: u64) -> bool {
        let serving = self.serving();
        let Some(outlet) = serving.outlets.remove(&call) else { return false };
        if let Some(desk) = serving.desks.get_mut(&outlet.handler) {
            desk.cancelled.remove(&call);
        }
        self.state.has_news |= outlet.need.is_some();
        true
    }
}

fn after_the_end() -> Error {
    error!(ShutDown, "the call has ended, and nothing can be sent after its end")
}
