//! The calls that this client makes: responses that have come and not been read, and telling the
//! daemon of those that have.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;
use std::sync::Arc;
use std::time::Instant;

use brokerd_protocol::{Delivery, Error, Request, error};

use super::waiters::Waiters;
use crate::Result;
use crate::connection::parcel::Parcel;
use crate::connection::transport::Transport;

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
struct OpenCall {
    parcels: VecDeque<Parcel>,
    end: Option<Result<(), Failure>>,
    read: u64,
    /// What the last `Pull` said: how many had been read, and whether a reader waited.
    reported: (u64, bool),
    is_polled: bool,
    /// When to stop waiting for the daemon to end it at its deadline.
    due: Option<Instant>,
    /// Its channel, and its request id.
    channel: Option<(u64, Arc<str>)>,
}

/// The calls of one channel.
#[derive(Default)]
struct Channel {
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
pub struct Calling {
    calls: BTreeMap<u64, OpenCall>,
    channels: BTreeMap<u64, Channel>,
    /// Whether someone waits for a call to be finished with, in order to make another.
    is_crowded: bool,
}

impl Calling {
    pub fn has(&self, id: u64) -> bool {
        self.calls.contains_key(&id)
    }

    /// Whether fewer than `limit` calls are open. If not, there is a notice when one closes.
    pub fn has_room(&mut self, limit: usize) -> bool {
        let is_full = self.calls.len() >= limit;
        self.is_crowded |= is_full;
        !is_full
    }

    /// Notes a call that has been sent. `channel` has the request id beside it.
    pub fn open(
        &mut self,
        id: u64,
        channel: Option<(u64, Arc<str>)>,
        due: Option<Instant>,
        waiters: &mut Waiters,
    ) {
        if let Some((number, _)) = channel
            && let Some(channel) = self.channels.get_mut(&number)
        {
            channel.open.insert(id);
            channel.by_due.extend(due.map(|due| (due, id)));
            // The reader may be asleep until a later deadline.
            if channel.by_due.first().is_some_and(|&(_, first)| first == id) {
                waiters.notify(number);
            }
        }
        self.calls.insert(id, OpenCall { channel, due, ..OpenCall::default() });
    }

    /// What the reader of a call watches: its channel, if it has one.
    pub fn reader_of(&self, id: u64) -> u64 {
        let channel = self.calls.get(&id).and_then(|call| call.channel.as_ref());
        channel.map_or(id, |&(channel, _)| channel)
    }

    pub fn due(&self, id: u64) -> Option<Instant> {
        self.calls.get(&id)?.due
    }

    /// The daemon itself releases what comes for a call that has been cancelled.
    #[inline]
    pub fn receive(&mut self, id: u64, response: &mut Delivery<'_>) {
        if let Some(call) = self.note_arrival(id) {
            call.parcels.push_back(Parcel::new(response));
        }
    }

    pub fn end(&mut self, id: u64, end: Result<(), Failure>) {
        if let Some(call) = self.note_arrival(id) {
            call.end = Some(end);
        }
    }

    /// Notes that something has come for a call, unless it has ended here.
    #[inline]
    fn note_arrival(&mut self, id: u64) -> Option<&mut OpenCall> {
        let call = self.calls.get_mut(&id).filter(|call| call.end.is_none())?;
        if let Some(channel) = call.channel.as_ref().and_then(|(id, _)| self.channels.get_mut(id)) {
            channel.arrivals.push_back(id);
        }
        Some(call)
    }

    /// Whether a call has a response or its end to read, if it is open.
    #[inline]
    pub fn has_next(&self, id: u64) -> Option<bool> {
        self.calls.get(&id).map(|call| !call.parcels.is_empty() || call.end.is_some())
    }

    #[inline]
    pub fn pop(
        &mut self,
        id: u64,
        transport: &mut Transport,
        waiters: &mut Waiters,
    ) -> Option<Next> {
        let call = self.calls.get_mut(&id)?;
        if let Some(parcel) = call.parcels.pop_front() {
            call.read += 1;
            if parcel.report {
                self.report(id, false, transport);
            }
            return Some(Next::Response(parcel));
        }
        let end = call.end.take()?;
        // The daemon counts a handler's error as unread, like a response.
        if end.is_err() || call.read > call.reported.0 {
            transport.tell(&Request::Forget { call: id, read: call.read });
        }
        self.remove(id, waiters);
        Some(Next::End(end))
    }

    /// Tells the daemon how much of a call has been read and whether a reader waits, if that is
    /// new.
    pub fn report(&mut self, id: u64, waiting: bool, transport: &mut Transport) {
        let Some(call) = self.calls.get_mut(&id) else { return };
        let read = call.read;
        if mem::replace(&mut call.reported, (read, waiting)) != (read, waiting) {
            transport.tell(&Request::Pull { call: id, read, waiting, eager: false });
        }
    }

    /// The same after a poll that found nothing, which makes the call an eager one.
    pub fn report_poll(&mut self, id: u64, transport: &mut Transport) {
        let Some(call) = self.calls.get_mut(&id) else { return };
        let (read, (known, waiting)) = (call.read, call.reported);
        if !mem::replace(&mut call.is_polled, true) || read > known {
            let waiting = waiting && read == known;
            call.reported = (read, waiting);
            transport.tell(&Request::Pull { call: id, read, waiting, eager: true });
        }
    }

    pub fn remove(&mut self, id: u64, waiters: &mut Waiters) {
        let OpenCall { channel, due, .. } = self.calls.remove(&id).unwrap_or_default();
        if let Some((number, _)) = channel
            && let Some(channel) = self.channels.get_mut(&number)
        {
            channel.open.remove(&id);
            channel.read_from.remove(&id);
            if let Some(due) = due {
                channel.by_due.remove(&(due, id));
            }
            if channel.is_closed && channel.open.is_empty() {
                waiters.notify(number);
            }
        }
        waiters.notice_if(mem::take(&mut self.is_crowded));
    }

    /// Makes `Cancelled` the next and last thing that a call gives, and frees its responses.
    pub fn cancel(&mut self, id: u64, transport: &mut Transport, waiters: &mut Waiters) {
        self.note_arrival(id);
        let Some(call) = self.calls.get_mut(&id) else { return };
        call.end = Some(Err(error!(Cancelled, "the call was cancelled").into()));
        call.parcels.clear();
        transport.tell(&Request::Forget { call: id, read: call.read });
        waiters.notify(self.reader_of(id));
    }

    pub fn open_channel(&mut self, number: u64) {
        self.channels.insert(number, Channel::default());
    }

    pub fn takes_calls(&self, channel: u64) -> bool {
        self.channels.get(&channel).is_some_and(|channel| !channel.is_closed)
    }

    /// Whether a channel is closed, and the ends of all its calls have been read.
    pub fn is_drained(&self, channel: u64) -> bool {
        self.channels.get(&channel).is_some_and(|it| it.is_closed && it.open.is_empty())
    }

    /// What has come next for any call of a channel, with the call's id and its request id.
    pub fn pop_from_channel(
        &mut self,
        number: u64,
        transport: &mut Transport,
        waiters: &mut Waiters,
    ) -> Option<(u64, Arc<str>, Next)> {
        loop {
            let channel = self.channels.get_mut(&number)?;
            let Some(id) = channel.arrivals.pop_front() else {
                let read_from = mem::take(&mut channel.read_from);
                read_from.into_iter().for_each(|id| self.report(id, false, transport));
                return None;
            };
            // A cancelled call leaves arrivals that stand for nothing.
            if let Some((_, request_id)) = self.calls.get(&id).and_then(|call| call.channel.clone())
            {
                channel.read_from.insert(id);
                if let Some(next) = self.pop(id, transport, waiters) {
                    return Some((id, request_id, next));
                }
            }
        }
    }

    /// The call of a channel whose deadline comes first.
    pub fn first_due(&self, channel: u64) -> Option<u64> {
        self.channels.get(&channel)?.by_due.first().map(|&(_, id)| id)
    }

    /// The calls of a channel whose ends have not been read.
    pub fn calls_of(&self, channel: u64) -> Vec<u64> {
        self.channels.get(&channel).into_iter().flat_map(|channel| &channel.open).copied().collect()
    }

    pub fn is_of_channel(&self, channel: u64, call: u64) -> bool {
        self.channels.get(&channel).is_some_and(|channel| channel.open.contains(&call))
    }

    pub fn close_channel(&mut self, number: u64, waiters: &mut Waiters) {
        if let Some(channel) = self.channels.get_mut(&number) {
            channel.is_closed = true;
            waiters.notify(number);
        }
    }

    pub fn remove_channel(&mut self, channel: u64) {
        self.channels.remove(&channel);
    }
}
