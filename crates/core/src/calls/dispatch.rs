//! Which handler gets which requests.
//!
//! A handler is free while it has an accept waiting, and the one that has waited longest is served
//! first. With rings, requests are only offered in a [lane](crate::queues::Lanes), so it is known
//! exactly which have been begun.

use std::time::Duration;

use brokerd_protocol::calls::{Called, MAX_ACCEPTS, MAX_REQUEST_BATCH, Step, max_calls};
use brokerd_protocol::{Delivery, Error, Event, Ticket, error};

use super::Calls;
use super::call::Stage;
use super::services::Accept;
use crate::Result;
use crate::clients::{Awaits, Source};
use crate::ids::{CallId, Caller, ClientId, HandlerId, ServiceId};
use crate::objects::Context;
use crate::time::{Time, Timer};

impl Calls {
    pub fn accept(
        &mut self,
        cx: &mut Context,
        caller: Caller,
        handler: u64,
        timeout: Option<Duration>,
        count: Option<u32>,
        linger: Duration,
    ) -> Result<()> {
        let (handler, count) =
            (self.find_handler(caller.client, handler)?, count.unwrap_or(1) as usize);
        if !(1..=MAX_REQUEST_BATCH).contains(&count) {
            let advice = format!("ask for 1 to {MAX_REQUEST_BATCH}");
            return Err(error!(Invalid, "a batch cannot have {count} requests; {advice}"));
        }
        if self.handlers[handler].is_loading {
            let advice = "serve the service again without `loading`";
            return Err(error!(Invalid, "handler {} is loading; {advice}", handler.0));
        }
        self.poll_lanes_of(cx, caller.client);
        let (user, most) = (&mut self.users[caller.client], max_calls(u64::MAX));
        if user.accepts >= MAX_ACCEPTS || user.running.len() >= most {
            return Err(error!(
                Limit,
                "this client is at its limit of {MAX_ACCEPTS} waiting accepts or {most} running \
                 calls; let some finish, or use another connection"
            ));
        }
        let id = self.handlers[handler].service;
        cx.env.park(caller, Awaits::Requests(id), timeout)?;
        user.accepts += 1;
        self.services[id].lanes.note_request(caller.client);
        self.services[id].unfilled.remove(&handler);
        self.services[id].accepts.push_back(Accept { caller, handler, count, linger });
        self.mark_dirty(id);
        Ok(())
    }

    fn remove_accept(&mut self, id: ServiceId, caller: Caller) {
        let accepts = &mut self.services[id].accepts;
        if let Some(position) = accepts.iter().position(|accept| accept.caller == caller) {
            accepts.remove(position);
            self.users[caller.client].accepts -= 1;
        }
    }

    pub fn fail_accept(&mut self, cx: &mut Context, id: ServiceId, caller: Caller, error: &Error) {
        self.remove_accept(id, caller);
        cx.env.fail(caller, error);
    }

    /// A batch that is still lingering goes as it is.
    pub fn time_out_accept(&mut self, cx: &mut Context, id: ServiceId, caller: Caller) {
        let Some(&accept) = self.services[id].accepts.iter().find(|it| it.caller == caller) else {
            return;
        };
        match self.choose(cx, id, &accept) {
            calls if calls.is_empty() => {
                self.services[id].unfilled.insert(accept.handler, accept.count);
                let error = error!(Empty, "{} has no request", self.services[id]);
                self.fail_accept(cx, id, caller, &error);
            }
            calls => self.deliver(cx, id, &accept, calls),
        }
    }

    pub(super) fn advance_service(&mut self, cx: &mut Context, id: ServiceId) {
        let Some(service) = self.services.get_mut(id) else { return };
        service.is_dirty = false;
        let drains_until =
            if service.draining.is_empty() { None } else { self.remove_drained(cx, id) };
        let (mut position, mut lingers_until) = (0, None);
        while self.services[id].unbegun > 0
            && let Some(&accept) = self.services[id].accepts.get(position)
        {
            let calls = self.choose(cx, id, &accept);
            match calls.iter().map(|&call| self.calls[call].since + accept.linger).min() {
                Some(due) if due <= cx.env.now() || calls.len() == accept.count => {
                    self.deliver(cx, id, &accept, calls);
                }
                due => {
                    lingers_until = lingers_until.into_iter().chain(due).min();
                    position += 1;
                }
            }
        }
        let due = [lingers_until, drains_until, self.take_back_stalled(cx, id)]
            .into_iter()
            .flatten()
            .min();
        cx.env.clock.plan(&mut self.services[id].wake_at, due, Timer::Service(id));
        self.remove_service_if_unused(cx, id);
    }

    /// The requests that would go to a handler now. Those of callers who do not read are passed over.
    fn choose(&mut self, cx: &Context, id: ServiceId, accept: &Accept) -> Vec<CallId> {
        let mut admits = |client: ClientId, interest| {
            let user = &mut self.users[client];
            let admits = user.allowance.admits(interest, cx.objects.budget());
            user.held_back.extend((!admits).then_some(id));
            admits
        };
        let mut candidates = Vec::new();
        let handler = &self.handlers[accept.handler];
        let common = handler.drains_until.is_none().then_some(&self.services[id].backlog);
        for backlog in [&handler.backlog].into_iter().chain(common) {
            backlog.nominate(accept.count, &mut admits, &mut candidates);
        }
        candidates.sort_unstable();
        candidates.into_iter().take(accept.count).map(|candidate| candidate.call).collect()
    }

    fn deliver(
        &mut self,
        cx: &mut Context,
        id: ServiceId,
        accept: &Accept,
        mut calls: Vec<CallId>,
    ) {
        let Accept { caller, handler, .. } = *accept;
        self.remove_accept(id, caller);
        cx.env.unpark(caller);
        let requests = calls.iter().filter_map(|&id| self.calls[id].request.as_ref());
        calls.truncate(cx.objects.fitting_in_reply(&cx.env, caller.client, requests));
        if !cx.env.clients[caller.client].peer.rings {
            for &call in &calls {
                self.send_request(cx, call, caller, None);
                self.begin(cx, call, handler);
            }
            return cx.env.reply_done(caller, calls.len() as u64);
        }
        self.users[caller.client].accepts += 1;
        let lane = self.services[id].lanes.open(&mut cx.env, Source::Service(id), caller, handler);
        for call in calls {
            let (ticket, _) = self.services[id].lanes.offer(lane, call);
            self.send_request(cx, call, caller, Some(ticket));
        }
        cx.env.reply(caller, &Event::Offered {});
    }

    /// Sends a request to a handler, with the room for its first responses.
    fn send_request(&mut self, cx: &mut Context, id: CallId, to: Caller, ticket: Option<Ticket>) {
        self.dequeue(id);
        let call = &mut self.calls[id];
        let (service, client) = (call.service, call.caller.client);
        let stage = std::mem::replace(&mut call.stage, Stage::Offered(to));
        let room = call.window.grant(&mut self.users[client].allowance, cx.objects.budget()).more;
        let step = call.step.map(|it| Step {
            sequence: &self.sequences[it.sequence].name,
            start: it.start,
            end: it.end,
        });
        let (request_id, deadline) =
            (&call.request_id, call.deadline.map(|due| due - cx.env.now()));
        let called =
            Called { call: id.0, items: room.items, bytes: room.bytes, request_id, deadline, step };
        cx.env.reply(to, &Event::Called(called));
        if let Some(request) = &call.request {
            cx.objects
                .send(&mut cx.env, to, request, |it| Event::Message(Delivery { ticket, ..it }));
        }
        if let Stage::Queued(handler) = stage {
            self.backlog(service, handler).end_turn(client, cx.env.clock.next_serial());
        }
    }

    /// A handler has taken a request.
    fn begin(&mut self, cx: &mut Context, id: CallId, handler: HandlerId) {
        let client = self.handlers[handler].client;
        self.count_as_running(id, client);
        let call = &mut self.calls[id];
        call.request.iter().for_each(|request| cx.objects.give_contents(&cx.env, client, request));
        // A handler on the socket has no tickets, so it declines a request by `give_up`. The request
        // is kept for that case. One with rings has taken it for good.
        if cx.env.clients[client].peer.rings {
            call.drop_request(cx.objects);
        }
        if let Some(step) = call.step {
            self.bind_sequence(step.sequence, handler);
        }
    }

    pub(super) fn count_as_running(&mut self, id: CallId, client: ClientId) {
        self.calls[id].stage = Stage::Running(client);
        let service = &mut self.services[self.calls[id].service];
        (service.unbegun, service.running) = (service.unbegun - 1, service.running + 1);
        self.users[client].running.insert(id);
    }

    /// Returns a request that was never begun to its old place.
    pub(super) fn requeue(&mut self, cx: &mut Context, id: CallId) {
        self.close_window(cx, id);
        self.enqueue(
            id,
            self.calls[id].step.and_then(|step| self.sequences[step.sequence].handler),
        );
        self.plan_call(cx.env.clock, id);
    }

    /// Catches up with the offers that a client has taken without saying so.
    pub fn poll_lanes_of(&mut self, cx: &mut Context, client: ClientId) {
        let mut last = 0;
        while let Some((id, source)) = cx.env.clients.next_lane(client, last) {
            last = id;
            if let Source::Service(service) = source {
                self.poll_lane(cx, service, Caller { client, id });
            }
        }
    }

    /// Ends a lane if its handler has taken from it. A batch is taken at once.
    pub(super) fn poll_lane(&mut self, cx: &mut Context, id: ServiceId, accept: Caller) {
        let lanes = &mut self.services[id].lanes;
        if let Some(position) = lanes.position(accept)
            && let taken @ 1.. = lanes.poll(&mut cx.env, position)
        {
            self.end_lane(cx, id, position, taken);
        }
    }

    pub fn close_lane(&mut self, cx: &mut Context, id: ServiceId, accept: Caller) {
        if let Some(position) = self.services[id].lanes.position(accept) {
            self.end_lane(cx, id, position, 0);
        }
    }

    /// Begins what has been taken, of which `polled` has been counted, and queues the rest again.
    fn end_lane(&mut self, cx: &mut Context, id: ServiceId, position: usize, polled: u64) {
        let lanes = &mut self.services[id].lanes;
        let is_whole = polled == lanes[position].offers.len() as u64;
        let taken = polled + if is_whole { 0 } else { lanes.take_back(&mut cx.env, position) };
        let lane = lanes.close(&mut cx.env, position);
        self.users[lane.caller.client].accepts -= 1;
        for (number, call) in (0..).zip(lane.offers) {
            if number < taken { self.begin(cx, call, lane.terms) } else { self.requeue(cx, call) }
        }
    }

    /// While handlers are free, takes back offers that others leave lying. Says when to look again.
    fn take_back_stalled(&mut self, cx: &mut Context, id: ServiceId) -> Option<Time> {
        let service = &mut self.services[id];
        service.accepts.front()?;
        let stalled = match service.lanes.find_stalled(cx.env.now()) {
            Ok(stalled) => stalled,
            Err(due) => return due,
        };
        service.accepts.make_contiguous().sort_by_key(|it| service.lanes.is_late(it.caller.client));
        stalled.into_iter().for_each(|accept| self.close_lane(cx, id, accept));
        self.mark_dirty(id);
        None
    }

    /// Takes back every offer.
    pub fn take_back_all(&mut self, cx: &mut Context) {
        for id in self.names.values().copied().collect::<Vec<_>>() {
            while !self.services[id].lanes.is_empty() {
                self.end_lane(cx, id, 0, 0);
            }
        }
    }

    /// Ends the accepts of a client that no longer has rings, which count on lanes.
    pub fn leave_rings(&mut self, cx: &mut Context, client: ClientId) {
        for (caller, awaits) in cx.env.clients.parked_by(client) {
            if let Awaits::Requests(id) = awaits {
                self.remove_accept(id, caller);
                cx.env.offer_nothing(caller);
            }
        }
    }
}
