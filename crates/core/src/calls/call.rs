//! One call, and how it comes to wait for a handler.

use std::time::Duration;

use brokerd_protocol::calls::{HANDLER_WAIT, Terms, max_calls};
use brokerd_protocol::error;
use brokerd_protocol::limits::{MAX_LIGHT_BYTES, MAX_NAME_BYTES};
use brokerd_units::format_size;
use serde::{Deserialize, Serialize};

use super::backlog::{Backlog, Entry};
use super::sequences::Step;
use super::window::Window;
use super::{Calls, RECORD_COST};
use crate::Result;
use crate::ids::{CallId, Caller, ClientId, HandlerId, ServiceId};
use crate::objects::{Context, Message, Objects};
use crate::time::{Clock, Time, Timer};

pub use brokerd_handover::Reading;

/// A full arena does not refuse this many small calls of a client, since they may be what empties it.
const CALLS_OVER_BUDGET: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Stage {
    /// Behind an earlier request of its sequence.
    InSequence,
    /// In the backlog of its sequence's handler, or else of its service.
    Queued(Option<HandlerId>),
    /// On offer in the lane of this accept.
    Offered(Caller),
    Running(ClientId),
    /// No handler has it or will.
    Over,
}

#[derive(Serialize, Deserialize)]
pub struct Call {
    pub caller: Caller,
    /// It may be gone once the call is over.
    pub service: ServiceId,
    pub serial: u64,
    /// When it joined a backlog.
    pub since: Time,
    pub stage: Stage,
    pub reading: Reading,
    /// Kept for as long as it could still go to another handler.
    pub request: Option<Message>,
    pub request_bytes: u64,
    pub request_id: Box<str>,
    pub step: Option<Step>,
    pub deadline: Option<Time>,
    pub handler_wait: Duration,
    pub wake_at: Option<Time>,
    pub window: Window,
}

impl Call {
    fn entry(&self, id: CallId) -> Entry {
        (self.window.interest(), self.serial, id)
    }

    pub fn cost(&self) -> u64 {
        RECORD_COST + self.request_id.len() as u64
    }

    pub fn is_open(&self) -> bool {
        self.reading == Reading::Open
    }

    pub fn drop_request(&mut self, objects: &mut Objects) {
        self.request.take().into_iter().for_each(|request| objects.discard(request));
    }
}

impl Calls {
    /// Takes a request that holds what it contains, and has not been charged for.
    pub fn call(
        &mut self,
        cx: &mut Context,
        caller: Caller,
        service: &str,
        request: Message,
        terms: &Terms,
    ) -> Result<()> {
        let placed = self.check_call(cx.objects, caller, &request, terms).and_then(|()| {
            let service = self.open_service(cx.objects, service)?;
            Ok((
                service,
                terms.step.map(|step| self.find_step(cx.objects, service, step)).transpose()?,
            ))
        });
        let (service, step) = placed.inspect_err(|_| cx.objects.drop_holds_of(&request))?;
        cx.objects.charge_message(&request);
        let now = cx.env.now();
        let id = self.calls.insert(Call {
            caller,
            service,
            serial: cx.env.clock.next_serial(),
            since: now,
            stage: Stage::InSequence,
            reading: Reading::Open,
            request_bytes: request.size(),
            request: Some(request),
            request_id: terms.request_id.into(),
            step,
            deadline: terms.deadline.map(|deadline| now + deadline),
            handler_wait: terms.handler_wait.unwrap_or(HANDLER_WAIT),
            wake_at: None,
            window: Window::new(terms, cx.objects.budget()),
        });
        self.count_in(cx.objects, id);
        self.plan_call(cx.env.clock, id);
        match step {
            Some(step) => self.join_sequence(cx, step.sequence, id),
            None => self.make_ready(cx.env.clock, id, None),
        }
        Ok(())
    }

    /// Adds a new call to the counts of the budget, its caller and its service.
    pub(super) fn count_in(&mut self, objects: &mut Objects, id: CallId) {
        let call = &self.calls[id];
        objects.charge(None, call.cost());
        if call.reading != Reading::Done {
            let user = &mut self.users[call.caller.client];
            user.request_bytes += if call.is_open() { call.request_bytes } else { 0 };
            user.made.insert(call.caller.id, id);
            user.allowance.add(&call.window);
        }
        if call.stage != Stage::Over {
            self.services[call.service].unbegun += 1;
        }
    }

    fn check_call(
        &self,
        objects: &Objects,
        caller: Caller,
        request: &Message,
        terms: &Terms,
    ) -> Result<()> {
        let (made, budget) = (&self.users[caller.client].made, objects.budget());
        if caller.id == 0 || made.contains_key(&caller.id) {
            return Err(error!(Invalid, "id {} is 0 or in use; a call needs its own", caller.id));
        }
        let len = terms.request_id.len();
        if len > MAX_NAME_BYTES {
            return Err(error!(
                Invalid,
                "the request id has {len} bytes; shorten it to {MAX_NAME_BYTES}"
            ));
        }
        if terms.max_items == Some(0) || terms.max_bytes == Some(0) {
            let advice = "give at least 1, or leave them unset";
            return Err(error!(
                Invalid,
                "a stream's max_items and max_bytes cannot be 0; {advice}"
            ));
        }
        let (open, limit) = (made.len(), max_calls(budget));
        if open >= limit {
            return Err(error!(
                Limit,
                "this client has {limit} calls under way or unread, the limit for this arena size; \
                 read or cancel some"
            ));
        }
        let cost = request.cost() + RECORD_COST;
        let is_exempt = open < CALLS_OVER_BUDGET && request.weight() <= MAX_LIGHT_BYTES;
        if !is_exempt && !objects.fits(cost) {
            let [cost, budget] = [cost, budget].map(format_size);
            return Err(error!(
                ArenaFull,
                "the arena of {budget} has no room for a call of {cost}; let other calls finish, \
                 or raise the arena size"
            ));
        }
        Ok(())
    }

    pub(super) fn backlog(&mut self, service: ServiceId, of: Option<HandlerId>) -> &mut Backlog {
        match of {
            Some(handler) => &mut self.handlers[handler].backlog,
            None => &mut self.services[service].backlog,
        }
    }

    pub(super) fn enqueue(&mut self, id: CallId, handler: Option<HandlerId>) {
        let call = &mut self.calls[id];
        call.stage = Stage::Queued(handler);
        let (service, client, entry) = (call.service, call.caller.client, call.entry(id));
        self.backlog(service, handler).insert(client, entry);
        self.mark_dirty(service);
    }

    /// Takes a call out of the backlog that it is in, if any.
    pub(super) fn dequeue(&mut self, id: CallId) {
        let call = &self.calls[id];
        if let Stage::Queued(handler) = call.stage {
            let (client, entry) = (call.caller.client, call.entry(id));
            self.backlog(call.service, handler).remove(client, &entry);
        }
    }

    /// Puts a request where `handler` finds it, or any handler if there is none.
    pub(super) fn make_ready(&mut self, clock: &mut Clock, id: CallId, handler: Option<HandlerId>) {
        self.calls[id].since = clock.now();
        self.enqueue(id, handler);
        self.plan_call(clock, id);
    }

    /// When a request gives up waiting for a handler, if that is what it does.
    fn handler_due(&self, call: &Call) -> Option<Time> {
        let service = self.services.get(call.service).filter(|it| it.handlers == 0)?;
        (call.stage == Stage::Queued(None))
            .then(|| call.since.max(service.vacant_since) + call.handler_wait)
    }

    pub(super) fn plan_call(&mut self, clock: &mut Clock, id: CallId) {
        let due =
            self.calls[id].deadline.into_iter().chain(self.handler_due(&self.calls[id])).min();
        clock.plan(&mut self.calls[id].wake_at, due, Timer::Call(id));
    }

    /// For [`Timer::Call`].
    pub fn review_call(&mut self, cx: &mut Context, id: CallId) {
        self.calls[id].wake_at = None;
        let (call, now) = (&self.calls[id], cx.env.now());
        let (service, wait) = (&self.services[call.service], call.handler_wait);
        let error = if self.handler_due(call).is_some_and(|due| due <= now) {
            error!(
                NoHandler,
                "{service} has had no handler for {wait:?}; start one, or check the name"
            )
        } else if call.deadline.is_some_and(|due| due <= now) {
            let remark = if service.handlers == 0 { ", which has no handler," } else { "" };
            error!(TimedOut, "the call to {service}{remark} has outlived its deadline")
        } else {
            return self.plan_call(cx.env.clock, id);
        };
        self.abort(cx, id, &error);
    }
}
