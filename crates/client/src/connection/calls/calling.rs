//! Responses that have come and not been read, and telling the daemon of those that have.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;
use std::sync::Arc;

use brokerd_protocol::{Delivery, Error, ErrorKind, Request, error};

use crate::Result;
use crate::connection::{Parcel, Reply, Session};

pub(crate) struct Failure {
    pub error: Error,
    pub detail: Box<[u8]>,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, detail: Box::default() }
    }
}

pub(crate) enum Next {
    Response(Parcel),
    End(Result<(), Failure>),
}

#[derive(Default)]
struct Inbound {
    parcels: VecDeque<Parcel>,
    end: Option<Result<(), Failure>>,
    read: u64,
    /// What the last `Pull` said.
    reported: (u64, bool),
    is_polled: bool,
    /// Its channel, and its request id.
    channel: Option<(u64, Arc<str>)>,
}

/// The calls of one channel.
#[derive(Default)]
struct Tray {
    open: BTreeSet<u64>,
    /// The call of each response and each end, in the order of their coming.
    arrivals: VecDeque<u64>,
    /// The calls that have been read from since the channel last had nothing.
    read_from: BTreeSet<u64>,
    is_closed: bool,
}

#[derive(Default)]
pub(in crate::connection) struct Calling {
    inbound: BTreeMap<u64, Inbound>,
    trays: BTreeMap<u64, Tray>,
    /// Whether someone waits for a call to be finished with, in order to make another.
    is_crowded: bool,
}

impl Calling {
    pub fn has(&self, id: u64) -> bool {
        self.inbound.contains_key(&id)
    }

    /// The daemon itself releases what comes for a call that has been cancelled.
    #[inline]
    pub fn receive(&mut self, id: u64, mut response: Delivery<'_>) {
        if let Some(inbound) = self.arrival(id) {
            inbound.parcels.push_back(Parcel::new(&mut response));
        }
    }

    pub fn end(&mut self, id: u64, reply: Reply) {
        self.finish(id, reply.done().map_err(Failure::from));
    }

    pub fn raise(&mut self, id: u64, message: &str, detail: &[u8]) {
        let error = Error::new(ErrorKind::HandlerFailed, message);
        self.finish(id, Err(Failure { error, detail: detail.into() }));
    }

    fn finish(&mut self, id: u64, end: Result<(), Failure>) {
        if let Some(inbound) = self.arrival(id) {
            inbound.end = Some(end);
        }
    }

    /// Notes that something has come for a call, unless it has ended here.
    #[inline]
    fn arrival(&mut self, id: u64) -> Option<&mut Inbound> {
        let inbound = self.inbound.get_mut(&id).filter(|inbound| inbound.end.is_none())?;
        if let Some(tray) = inbound.channel.as_ref().and_then(|(id, _)| self.trays.get_mut(id)) {
            tray.arrivals.push_back(id);
        }
        Some(inbound)
    }
}

impl Session<'_> {
    fn calling(&mut self) -> &mut Calling {
        &mut self.state.mailbox.calling
    }

    /// Whether fewer than `limit` calls are open. If not, there is news when one closes.
    pub fn may_call(&mut self, limit: usize) -> bool {
        let calling = self.calling();
        let is_full = calling.inbound.len() >= limit;
        calling.is_crowded |= is_full;
        !is_full
    }

    /// Sends a `Call`, and returns its id. `channel` has the request id beside it.
    pub fn call(&mut self, request: &Request<'_>, channel: Option<(u64, Arc<str>)>) -> Result<u64> {
        let id = self.next_id();
        self.ensure_open()?;
        let tray = channel.as_ref().map(|(channel, _)| *channel);
        if tray.is_some_and(|id| self.calling().trays.get(&id).is_none_or(|tray| tray.is_closed)) {
            return Err(error!(ShutDown, "the channel has been closed; open another"));
        }
        self.send(id, request)?;
        let calling = self.calling();
        calling.inbound.insert(id, Inbound { channel, ..Inbound::default() });
        if let Some(tray) = tray.and_then(|id| calling.trays.get_mut(&id)) {
            tray.open.insert(id);
        }
        Ok(id)
    }

    #[inline]
    fn has_next(&mut self, id: u64) -> bool {
        match self.calling().inbound.get(&id) {
            Some(inbound) => !inbound.parcels.is_empty() || inbound.end.is_some(),
            None => self.ensure_open().is_ok(),
        }
    }

    /// Whether a call has something to read. If not, the daemon is told that it is looked out for.
    pub fn poll_call(&mut self, id: u64) -> bool {
        self.catch_up();
        let has_next = self.has_next(id);
        if let Some(inbound) = self.calling().inbound.get_mut(&id).filter(|_| !has_next) {
            let (read, (known, waiting)) = (inbound.read, inbound.reported);
            if !mem::replace(&mut inbound.is_polled, true) || read > known {
                let waiting = waiting && read == known;
                inbound.reported = (read, waiting);
                let _ = self.tell(&Request::Pull { call: id, read, waiting, eager: true });
            }
        }
        has_next
    }

    /// The next response of a call, or its end. Without one, the daemon is told of the wait.
    #[inline]
    pub fn next(&mut self, id: u64) -> Option<Next> {
        if !self.has_next(id) {
            self.pump();
            if !self.has_next(id) {
                self.report(id, true);
                return None;
            }
        }
        // Another reader of the stream may have had the end.
        Some(self.pop(id).unwrap_or(Next::End(Ok(()))))
    }

    /// Tells the daemon that a wait for [`next`](Self::next) has been given up.
    pub fn stop_waiting(&mut self, id: u64) {
        self.report(id, false);
        // Any other reader of the stream has to say that it still waits.
        self.state.has_news = true;
    }

    #[inline]
    fn pop(&mut self, id: u64) -> Option<Next> {
        let inbound = self.calling().inbound.get_mut(&id)?;
        if let Some(parcel) = inbound.parcels.pop_front() {
            inbound.read += 1;
            if parcel.report {
                self.report(id, false);
            }
            return Some(Next::Response(parcel));
        }
        let end = inbound.end.take()?;
        // The daemon counts a handler's error as unread, like a response.
        if end.is_err() || inbound.read > inbound.reported.0 {
            let read = inbound.read;
            let _ = self.tell(&Request::Forget { call: id, read });
        }
        self.remove_call(id);
        Some(Next::End(end))
    }

    fn report(&mut self, id: u64, waiting: bool) {
        let Some(inbound) = self.calling().inbound.get_mut(&id) else { return };
        let read = inbound.read;
        if mem::replace(&mut inbound.reported, (read, waiting)) != (read, waiting) {
            // If the daemon has gone, the next wait says so.
            let _ = self.tell(&Request::Pull { call: id, read, waiting, eager: false });
        }
    }

    fn remove_call(&mut self, id: u64) {
        let calling = self.calling();
        let channel = calling.inbound.remove(&id).and_then(|inbound| inbound.channel);
        let mut has_news = mem::take(&mut calling.is_crowded);
        if let Some(tray) = channel.and_then(|(channel, _)| calling.trays.get_mut(&channel)) {
            tray.open.remove(&id);
            tray.read_from.remove(&id);
            has_news |= tray.is_closed && tray.open.is_empty();
        }
        self.state.has_news |= has_news;
    }

    /// Makes `Cancelled` the next and last thing that a call gives, and frees its responses.
    pub fn cancel_call(&mut self, id: u64) {
        // A program that only ever cancels must not leave the daemon's frames unread.
        self.pump();
        let calling = self.calling();
        calling.arrival(id);
        let Some(inbound) = calling.inbound.get_mut(&id) else { return };
        inbound.end = Some(Err(error!(Cancelled, "the call was cancelled").into()));
        inbound.parcels.clear();
        let read = inbound.read;
        let _ = self.tell(&Request::Forget { call: id, read });
        self.state.has_news = true;
    }

    /// Cancels a call that nobody will read.
    pub fn drop_call(&mut self, id: u64) {
        self.cancel_call(id);
        self.remove_call(id);
    }

    pub fn open_channel(&mut self) -> u64 {
        let id = self.next_id();
        self.calling().trays.insert(id, Tray::default());
        id
    }

    /// What has come next for any call of a channel, or `Some(None)` once it is closed and drained.
    pub fn next_of_channel(&mut self, channel: u64) -> Option<Option<(u64, Arc<str>, Next)>> {
        loop {
            let calling = self.calling();
            let tray = calling.trays.get_mut(&channel)?;
            let Some(id) = tray.arrivals.pop_front() else {
                if tray.is_closed && tray.open.is_empty() {
                    return Some(None);
                }
                mem::take(&mut tray.read_from).into_iter().for_each(|id| self.report(id, false));
                return None;
            };
            // A cancelled call leaves arrivals that stand for nothing.
            if let Some((_, request_id)) =
                calling.inbound.get(&id).and_then(|inbound| inbound.channel.clone())
            {
                tray.read_from.insert(id);
                if let Some(next) = self.pop(id) {
                    return Some(Some((id, request_id, next)));
                }
            }
        }
    }

    /// The calls of a channel whose ends have not been read.
    pub fn calls_of(&mut self, channel: u64) -> Vec<u64> {
        self.calling()
            .trays
            .get(&channel)
            .into_iter()
            .flat_map(|tray| &tray.open)
            .copied()
            .collect()
    }

    pub fn is_of_channel(&mut self, channel: u64, call: u64) -> bool {
        self.calling().trays.get(&channel).is_some_and(|tray| tray.open.contains(&call))
    }

    pub fn close_channel(&mut self, channel: u64) {
        if let Some(tray) = self.calling().trays.get_mut(&channel) {
            tray.is_closed = true;
            self.state.has_news = true;
        }
    }

    pub fn drop_channel(&mut self, channel: u64) {
        self.calls_of(channel).into_iter().rev().for_each(|id| self.drop_call(id));
        self.calling().trays.remove(&channel);
    }
}
