//! Calls: a request to a service, answered by a stream of responses and one end.
//!
//! Requests wait here until a handler [accepts](dispatch) them. Responses never wait: each goes
//! straight to its caller, and a handler sends only what it has been given [room](window) for.

#[cfg(any(test, feature = "simulation"))]
mod audit;
mod backlog;
mod call;
mod dispatch;
mod ending;
mod responses;
mod sequences;
mod services;
mod window;

use std::collections::{BTreeMap, BTreeSet};

use brokerd_protocol::{Delivery, Event};
use serde::{Deserialize, Serialize};

use self::call::Call;
use self::dispatch::Offer;
use self::sequences::Sequence;
use self::services::{Handler, Service};
use self::window::Allowance;
use super::client::Caller;
use super::message::Message;
use super::table::{CallId, HandlerId, ObjectId, SequenceId, ServiceId, Table};
use super::time::Timer;
use super::{Broker, Host, Time};

/// What the bookkeeping of a call, a sequence, a handler or a service counts against the budget.
const RECORD_COST: u64 = 384;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Calls {
    calls: Table<CallId, Call>,
    services: Table<ServiceId, Service>,
    handlers: Table<HandlerId, Handler>,
    sequences: Table<SequenceId, Sequence>,
    names: BTreeMap<String, ServiceId>,
    stirred: Vec<ServiceId>,
}

/// One client's part in calls, on either side.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Account {
    /// Its own calls that are under way or unread, by the ids of their frames.
    made: BTreeMap<u64, CallId>,
    /// The payloads of the requests of those that are under way.
    request_bytes: u64,
    /// The last block that it borrowed for a request.
    pub last_loan: Option<ObjectId>,
    allowance: Allowance,
    /// What its reading may set going again.
    starved: BTreeSet<CallId>,
    held_back: BTreeSet<ServiceId>,

    handlers: BTreeSet<HandlerId>,
    accepts: usize,
    /// By the ids of their accepts.
    pub offers: BTreeMap<u64, Offer>,
    running: BTreeSet<CallId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Alarm {
    /// Its deadline has passed, or its wait for a handler.
    Call(CallId),
    /// A batch has lingered, or an offer has lain untaken.
    Service(ServiceId),
    /// It has been idle for too long.
    Sequence(SequenceId),
}

impl Calls {
    /// Has the next flush [advance](Broker::advance_service) a service.
    fn stir(&mut self, id: ServiceId) {
        if let Some(service) = self.services.get_mut(id)
            && !std::mem::replace(&mut service.is_stirred, true)
        {
            self.stirred.push(id);
        }
    }

    #[inline]
    pub fn pop_stirred(&mut self) -> Option<ServiceId> {
        self.stirred.pop()
    }

    fn due_of(&mut self, alarm: Alarm) -> &mut Option<Time> {
        match alarm {
            Alarm::Call(id) => &mut self.calls[id].wake_at,
            Alarm::Service(id) => &mut self.services[id].wake_at,
            Alarm::Sequence(id) => &mut self.sequences[id].expires_at,
        }
    }
}

impl<H: Host> Broker<H> {
    /// Sets, moves or cancels an alarm.
    fn set_alarm(&mut self, alarm: Alarm, due: Option<Time>) {
        let planned = std::mem::replace(self.state.calls.due_of(alarm), due);
        if planned != due {
            self.cancel_timer(planned, Timer::Calls(alarm));
            self.state.timers.extend(due.map(|due| (due, Timer::Calls(alarm))));
        }
    }

    pub(super) fn ring(&mut self, alarm: Alarm) {
        *self.state.calls.due_of(alarm) = None;
        match alarm {
            Alarm::Call(id) => self.review_call(id),
            Alarm::Service(id) => self.state.calls.stir(id),
            Alarm::Sequence(id) => self.expire_sequence(id),
        }
    }

    /// Sends the frame of a request or a response.
    fn send_contents(
        &mut self,
        to: Caller,
        message: &Message,
        event: impl FnOnce(Delivery<'_>) -> Event<'_>,
    ) {
        let copy =
            self.copied_extent(to.client, message).map(|extent| self.host.read_arena(extent));
        let is_shared = |id| self.state.objects[id].is_shared();
        let delivery = Delivery {
            payload: self.payload(message, copy.as_deref()),
            shared: copy.is_none() && message.object().is_some_and(is_shared),
            tight: message.object().is_some_and(|id| self.would_be_tight(id)),
            encoding: message.encoding,
            headers: message.headers(),
            refs: message.refs().iter().map(|held| held.handle()).collect(),
            ..Delivery::default()
        };
        self.host.send(to.client, to.id, &event(delivery));
    }

    /// The end of a message that was never charged to the budget.
    fn drop_contents(&mut self, message: &Message) {
        message.for_each_hold(|held| self.let_go(held));
    }
}
