//! Responses that have come and not been read, and telling the daemon of those that have.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;
use std::sync::Arc;
use std::time::Instant;

use brokerd_protocol::{Delivery, Error, ErrorKind, Request, error};

use crate::Result;
use crate::connection::{Parcel, Reply, Session, unanswered};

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
    /// When to stop waiting for the daemon to end it at its deadline.
    due: Option<Instant>,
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
    /// The calls that have deadlines.
    by_due: BTreeSet<(Instant, u64)>,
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

    /// What the reader of a call waits on: its channel, if it has one.
    pub fn reader_of(&self, id: u64) -> u64 {
        let channel = self.inbound.get(&id).and_then(|inbound| inbound.channel.as_ref());
        channel.map_or(id, |&(channel, _)| channel)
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
    pub fn call(
        &mut self,
        request: &Request<'_>,
        channel: Option<(u64, Arc<str>)>,
        due: Option<Instant>,
    ) -> Result<u64> {
        let id = self.next_id();
        self.ensure_open()?;
        let tray = channel.as_ref().map(|(channel, _)| *channel);
        if tray.is_some_and(|id| self.calling().trays.get(&id).is_none_or(|tray| tray.is_closed)) {
            return Err(error!(ShutDown, "the channel has been closed; open another"));
        }
        self.send(id, request)?;
        let calling = self.calling();
        calling.inbound.insert(id, Inbound { channel, due, ..Inbound::default() });
        if let Some(tray) = tray.and_then(|id| calling.trays.get_mut(&id)) {
            tray.open.insert(id);
            tray.by_due.extend(due.map(|due| (due, id)));
            // The reader may be asleep for longer.
            if tray.by_due.first().is_some_and(|&(_, first)| first == id) {
                self.notify_reader(id);
            }
        }
        Ok(id)
    }

    fn notify_reader(&mut self, id: u64) {
        let reader = self.calling().reader_of(id);
        self.notify(reader);
    }

    /// Ends a call whose deadline the daemon has not kept, and says whether it was due.
    fn expire_call(&mut self, id: u64) -> bool {
        let due = self.calling().inbound.get(&id).and_then(|inbound| inbound.due);
        let is_due = self.is_overdue(due);
        if is_due {
            self.calling().finish(id, Err(unanswered(ErrorKind::TimedOut).into()));
            self.notify_reader(id);
        }
        is_due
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
        self.watch(id);
        let has_next = self.has_next(id) || self.expire_call(id);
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
            if !self.has_next(id) && !self.expire_call(id) {
                self.watch(id);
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
        self.notify(id);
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
        let Inbound { channel, due, .. } = calling.inbound.remove(&id).unwrap_or_default();
        let is_crowded = mem::take(&mut calling.is_crowded);
        if let Some((channel, _)) = channel
            && let Some(tray) = calling.trays.get_mut(&channel)
        {
            tray.open.remove(&id);
            tray.read_from.remove(&id);
            if let Some(due) = due {
                tray.by_due.remove(&(due, id));
            }
            if tray.is_closed && tray.open.is_empty() {
                self.notify(channel);
            }
        }
        self.state.has_news |= is_crowded;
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
        self.notify_reader(id);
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
                let first_due = tray.by_due.first().copied();
                mem::take(&mut tray.read_from).into_iter().for_each(|id| self.report(id, false));
                if first_due.is_some_and(|(_, id)| self.expire_call(id)) {
                    continue;
                }
                self.watch(channel);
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
            self.notify(channel);
        }
    }

    pub fn drop_channel(&mut self, channel: u64) {
        self.calls_of(channel).into_iter().rev().for_each(|id| self.drop_call(id));
        self.calling().trays.remove(&channel);
    }
}
