//! One call, and how it comes to wait for a handler.

use std::time::Duration;

use brokerd_protocol::calls::{HANDLER_WAIT, Terms, max_calls};
use brokerd_protocol::limits::{MAX_LIGHT_BYTES, MAX_NAME_BYTES};
use brokerd_protocol::{Post, error};
use serde::{Deserialize, Serialize};

use super::backlog::{Backlog, Entry};
use super::sequences::Step;
use super::window::Window;
use super::{Alarm, Calls, RECORD_COST};
use crate::client::Caller;
use crate::message::Message;
use crate::table::{CallId, ClientId, HandlerId, ServiceId};
use crate::waiting::Awaits;
use crate::{Broker, Host, Result, Time};
use brokerd_units::format_size;

/// A full arena does not refuse this many small calls of a client, since they may be what empties it.
const CALLS_OVER_BUDGET: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Stage {
    /// Behind an earlier request of its sequence.
    InSequence,
    /// In the backlog of its sequence's handler, or else of its service.
    Queued(Option<HandlerId>),
    /// On offer under this accept.
    Offered(Caller),
    Running(ClientId),
    /// No handler has it or will.
    Over,
}

/// How far the caller has got with a call.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Hearing {
    Open,
    /// It has been sent the end, and has responses to read.
    Ended,
    /// It has no more to do with the call, and may be gone.
    Done,
}

#[derive(Serialize, Deserialize)]
pub struct Call {
    pub caller: Caller,
    pub service: ServiceId,
    pub serial: u64,
    /// When it joined a backlog.
    pub since: Time,
    pub stage: Stage,
    pub hearing: Hearing,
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
    pub fn entry(&self, id: CallId) -> Entry {
        (self.window.interest(), self.serial, id)
    }

    pub fn cost(&self) -> u64 {
        RECORD_COST + self.request_id.len() as u64
    }
}

impl Calls {
    pub(super) fn backlog(&mut self, service: ServiceId, of: Option<HandlerId>) -> &mut Backlog {
        match of {
            Some(handler) => &mut self.handlers[handler].backlog,
            None => &mut self.services[service].backlog,
        }
    }

    /// Takes a call out of the backlog that it is in, if any.
    pub(super) fn unqueue(&mut self, id: CallId) {
        let call = &self.calls[id];
        if let Stage::Queued(handler) = call.stage {
            let (client, entry) = (call.caller.client, call.entry(id));
            self.backlog(call.service, handler).remove(client, &entry);
        }
    }

    pub(super) fn queue(&mut self, id: CallId, handler: Option<HandlerId>) {
        let call = &mut self.calls[id];
        call.stage = Stage::Queued(handler);
        let (service, client, entry) = (call.service, call.caller.client, call.entry(id));
        self.backlog(service, handler).insert(client, entry);
        self.stir(service);
    }
}

impl<H: Host> Broker<H> {
    pub(crate) fn call(
        &mut self,
        caller: Caller,
        service: &str,
        post: &Post<'_>,
        terms: &Terms<'_>,
    ) -> Result<()> {
        // First, because a call always takes over its loan.
        let request = self.check_post(caller.client, post)?.message;
        let placed = self.check_call(caller, &request, terms).and_then(|()| {
            let service = self.open_service(service)?;
            Ok((service, terms.step.map(|step| self.find_step(service, step)).transpose()?))
        });
        let (service, step) = placed.inspect_err(|_| self.drop_contents(&request))?;

        let (serial, now) = (self.state.next_serial(), self.state.now);
        self.state.memory.charge_message(&request);
        let call = Call {
            caller,
            service,
            serial,
            since: now,
            stage: Stage::InSequence,
            hearing: Hearing::Open,
            request_bytes: request.size(),
            request: Some(request),
            request_id: terms.request_id.into(),
            step,
            deadline: terms.deadline.map(|deadline| now + deadline),
            handler_wait: terms.handler_wait.unwrap_or(HANDLER_WAIT),
            wake_at: None,
            window: Window::new(terms, self.state.memory.budget),
        };
        self.state.memory.books += call.cost();
        let account = &mut self.state.clients[caller.client].calls;
        account.request_bytes += call.request_bytes;
        let id = self.state.calls.calls.insert(call);
        account.made.insert(caller.id, id);
        self.state.calls.services[service].unbegun += 1;
        self.plan_call(id);
        match step {
            Some(step) => self.join_sequence(step.sequence, id),
            None => self.make_ready(id, None),
        }
        Ok(())
    }

    fn check_call(&mut self, caller: Caller, request: &Message, terms: &Terms<'_>) -> Result<()> {
        let (made, budget) = (&self.state.clients[caller.client].calls.made, self.budget());
        if caller.id == 0 || made.contains_key(&caller.id) {
            return Err(error!(Invalid, "id {} is 0 or in use; a call needs its own", caller.id));
        }
        if terms.request_id.len() > MAX_NAME_BYTES {
            let len = terms.request_id.len();
            return Err(error!(
                Invalid,
                "the request id has {len} bytes; shorten it to {MAX_NAME_BYTES}"
            ));
        }
        if terms.max_items == Some(0) || terms.max_bytes == Some(0) {
            return Err(error!(
                Invalid,
                "a stream's max_items and max_bytes cannot be 0; give at least 1, or leave them unset"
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
        if !is_exempt && self.state.memory.used() + cost > budget {
            let [cost, budget] = [cost, budget].map(format_size);
            return Err(error!(
                ArenaFull,
                "the arena of {budget} has no room for a call of {cost}; let other calls finish, \
                 or raise the arena size"
            ));
        }
        self.check_bytes(caller.client, request.cost())
    }

    /// Puts a request where `handler` finds it, or any handler if there is none.
    pub(super) fn make_ready(&mut self, id: CallId, handler: Option<HandlerId>) {
        self.state.calls.calls[id].since = self.state.now;
        self.state.calls.queue(id, handler);
        self.plan_call(id);
    }

    /// When a request gives up waiting for a handler, if that is what it does.
    fn handler_due(&self, call: &Call) -> Option<Time> {
        let service = &self.state.calls.services[call.service];
        (service.handlers == 0 && call.stage == Stage::Queued(None))
            .then(|| call.since.max(service.vacant_since) + call.handler_wait)
    }

    pub(super) fn plan_call(&mut self, id: CallId) {
        let call = &self.state.calls.calls[id];
        let due = call.deadline.into_iter().chain(self.handler_due(call)).min();
        self.set_alarm(Alarm::Call(id), due);
    }

    pub(super) fn review_call(&mut self, id: CallId) {
        let (call, now) = (&self.state.calls.calls[id], self.state.now);
        let (service, wait) = (&self.state.calls.services[call.service], call.handler_wait);
        let lacks_handler = self.handler_due(call).is_some_and(|due| due <= now);
        let error = if lacks_handler {
            error!(
                NoHandler,
                "{service} has had no handler for {wait:?}; start one, or check the name"
            )
        } else if call.deadline.is_some_and(|due| due <= now) {
            let remark = if service.handlers == 0 { ", which has no handler," } else { "" };
            error!(TimedOut, "the call to {service}{remark} has outlived its deadline")
        } else {
            return self.plan_call(id);
        };
        self.abort(id, &error);
    }

    /// Whether this is a loan for a request behind others of its client's.
    ///
    /// It gets only the share of a backlog, or requests could take the memory that responses need.
    pub(crate) fn adds_to_call_backlog(&self, caller: Caller) -> bool {
        let account = &self.state.clients[caller.client].calls;
        let last_loan = account.last_loan.and_then(|id| self.state.objects.get(id));
        (account.request_bytes >= self.budget() / 32 || last_loan.is_some_and(|loan| !loan.sent))
            && matches!(self.awaits(caller), Some(Awaits::CallMemory))
    }
}
