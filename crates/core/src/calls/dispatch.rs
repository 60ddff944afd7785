//! Which handler gets which requests.
//!
//! A handler is free while it has an accept waiting, and the one that has waited longest is served
//! first. With rings the requests are only offered, so it is known exactly which have been begun.

use std::time::Duration;

use brokerd_protocol::calls::{Called, MAX_ACCEPTS, MAX_REQUEST_BATCH, Step, max_calls};
use brokerd_protocol::{Delivery, Event, Ticket, error};
use serde::{Deserialize, Serialize};

use super::call::Stage;
use super::{Alarm, Calls};
use crate::client::Caller;
use crate::queue::Queue;
use crate::table::{CallId, ClientId, HandlerId, Key, ServiceId};
use crate::tickets::Tickets;
use crate::waiting::Awaits;
use crate::{Broker, Host, Result, Time};

/// An accept that waits.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Wish {
    pub caller: Caller,
    pub handler: HandlerId,
    count: usize,
    linger: Duration,
}

/// Requests that a handler begins by taking their tickets.
#[derive(Serialize, Deserialize)]
pub struct Offer {
    pub handler: HandlerId,
    tickets: Tickets,
    pub calls: Vec<CallId>,
}

impl<H: Host> Broker<H> {
    pub(crate) fn accept_requests(
        &mut self,
        caller: Caller,
        handler: u64,
        timeout: Option<Duration>,
        count: Option<u32>,
        linger: Duration,
    ) -> Result<()> {
        let handler = self.find_handler(caller.client, handler)?;
        let count = count.unwrap_or(1) as usize;
        if !(1..=MAX_REQUEST_BATCH).contains(&count) {
            return Err(error!(
                Invalid,
                "a batch cannot have {count} requests; ask for 1 to {MAX_REQUEST_BATCH}"
            ));
        }
        self.settle_offers_to(caller.client);
        let (account, most) = (&self.state.clients[caller.client].calls, max_calls(u64::MAX));
        if account.offers.contains_key(&caller.id) {
            return Err(error!(Invalid, "id {} is in use; an accept needs its own", caller.id));
        }
        if account.accepts + account.offers.len() >= MAX_ACCEPTS || account.running.len() >= most {
            return Err(error!(
                Limit,
                "this client is at its limit of {MAX_ACCEPTS} waiting accepts or {most} running \
                 calls; let some finish, or use another connection"
            ));
        }
        let service = self.state.calls.handlers[handler].service;
        self.park(caller, Awaits::Requests(service), timeout, 0)?;
        self.state.clients[caller.client].calls.accepts += 1;
        self.state.calls.services[service].wishes.push_back(Wish {
            caller,
            handler,
            count,
            linger,
        });
        self.state.calls.stir(service);
        Ok(())
    }

    pub(crate) fn withdraw_wish(&mut self, service: ServiceId, caller: Caller) {
        let wishes = &mut self.state.calls.services[service].wishes;
        if let Some(position) = wishes.iter().position(|wish| wish.caller == caller) {
            wishes.remove(position);
            self.state.clients[caller.client].calls.accepts -= 1;
        }
    }

    /// A batch that is still lingering goes as it is.
    pub(crate) fn time_out_accept(&mut self, id: ServiceId, caller: Caller) {
        let service = &self.state.calls.services[id];
        let Some(&wish) = service.wishes.iter().find(|wish| wish.caller == caller) else { return };
        let error = error!(Empty, "{service} has no request");
        match self.choose(id, &wish) {
            calls if calls.is_empty() => self.fail(caller, &error),
            calls => self.hand_out(id, &wish, calls),
        }
    }

    /// Does all that a service can do now.
    pub(crate) fn advance_service(&mut self, id: ServiceId) {
        let Some(service) = self.state.calls.services.get_mut(id) else { return };
        service.is_stirred = false;
        let (mut position, mut wake_at) = (0, None);
        while let service = &self.state.calls.services[id]
            && service.unbegun > 0
            && let Some(&wish) = service.wishes.get(position)
        {
            let calls = self.choose(id, &wish);
            let oldest = calls.iter().map(|&call| self.state.calls.calls[call].since).min();
            match oldest.map(|oldest| oldest + wish.linger) {
                Some(due) if due <= self.state.now || calls.len() == wish.count => {
                    self.hand_out(id, &wish, calls);
                }
                due => {
                    wake_at = earlier(wake_at, due);
                    position += 1;
                }
            }
        }
        let pressed_at = self.press_idle_requests(id);
        self.set_alarm(Alarm::Service(id), earlier(wake_at, pressed_at));
        self.remove_service_if_unused(id);
    }

    /// The requests that would go to a handler now. Those of callers who do not read are passed over.
    fn choose(&mut self, id: ServiceId, wish: &Wish) -> Vec<CallId> {
        let Calls { services, handlers, .. } = &self.state.calls;
        let (clients, budget) = (&mut self.state.clients, self.state.memory.budget);
        let mut admits = |client: ClientId, interest| {
            let account = &mut clients[client].calls;
            let admits = account.allowance.admits(interest, budget);
            if !admits {
                account.held_back.insert(id);
            }
            admits
        };
        let mut candidates = Vec::new();
        for backlog in [&handlers[wish.handler].backlog, &services[id].backlog] {
            backlog.nominate(wish.count, &mut admits, &mut candidates);
        }
        candidates.sort_unstable();
        candidates.into_iter().take(wish.count).map(|candidate| candidate.call).collect()
    }

    fn hand_out(&mut self, id: ServiceId, wish: &Wish, mut calls: Vec<CallId>) {
        let Wish { caller, handler, .. } = *wish;
        self.withdraw_wish(id, caller);
        self.unpark(caller);
        let requests = calls.iter().filter_map(|&id| self.state.calls.calls[id].request.as_ref());
        calls.truncate(self.fitting_in_reply(caller.client, requests));

        let client = &mut self.state.clients[caller.client];
        if !client.peer.rings {
            for &call in &calls {
                self.present(call, caller, None);
                self.begin(call, handler);
            }
            return self.reply_done(caller, calls.len() as u64);
        }
        let mut tickets = client.words.open(&mut self.host, caller.client);
        for &call in &calls {
            self.present(call, caller, Some(tickets.issue(1)));
        }
        self.reply(caller, &Event::Offered { lane: caller.id, ahead: false });
        let offers = &mut self.state.clients[caller.client].calls.offers;
        offers.insert(caller.id, Offer { handler, tickets, calls });
        self.state.calls.services[id].offers.push((self.state.now, caller));
    }

    /// Sends a request to a handler, with the room for its first responses.
    fn present(&mut self, id: CallId, to: Caller, ticket: Option<Ticket>) {
        let (serial, state) = (self.state.next_serial(), &mut self.state);
        state.calls.unqueue(id);
        let call = &mut state.calls.calls[id];
        let (service, client) = (call.service, call.caller.client);
        let stage = std::mem::replace(&mut call.stage, Stage::Offered(to));
        let allowance = &mut state.clients[client].calls.allowance;
        let room = call.window.grant(allowance, state.memory.budget).more;
        let request = call.request.take();
        let called = Called {
            call: id.bits(),
            items: room.items,
            bytes: room.bytes,
            request_id: &call.request_id,
            deadline: call.deadline.map(|deadline| deadline - state.now),
            step: call.step.map(|step| Step {
                sequence: &state.calls.sequences[step.sequence].name,
                start: step.start,
                end: step.end,
            }),
        };
        self.host.send(to.client, to.id, &Event::Called(called));
        if let Stage::Queued(handler) = stage {
            state.calls.backlog(service, handler).end_turn(client, serial);
        }
        if let Some(request) = &request {
            self.send_contents(to, request, |it| Event::Message(Delivery { ticket, ..it }));
        }
        self.state.calls.calls[id].request = request;
    }

    /// A handler has taken a request.
    fn begin(&mut self, id: CallId, handler: HandlerId) {
        let client = self.state.calls.handlers[handler].client;
        let call = &mut self.state.calls.calls[id];
        call.stage = Stage::Running(client);
        let service = &mut self.state.calls.services[call.service];
        (service.unbegun, service.running) = (service.unbegun - 1, service.running + 1);
        self.state.clients[client].calls.running.insert(id);
        let (request, step) = (call.request.take(), call.step);
        if let Some(request) = request {
            self.share_contents(client, &request);
            if self.state.clients[client].peer.rings {
                self.discard(request);
            } else {
                // Without tickets, giving it back is the only way not to take it.
                self.state.calls.calls[id].request = Some(request);
            }
        }
        if let Some(step) = step {
            self.bind_sequence(step.sequence, handler);
        }
    }

    /// Returns a request that was never begun to its old place.
    pub(super) fn requeue_request(&mut self, id: CallId) {
        self.close_window(id);
        let calls = &mut self.state.calls;
        let step = calls.calls[id].step;
        calls.queue(id, step.and_then(|step| calls.sequences[step.sequence].handler));
        self.plan_call(id);
    }

    pub(crate) fn settle_offers_to(&mut self, client: ClientId) {
        let mut accepts = 0..=u64::MAX;
        while let Some((&id, _)) = self.state.clients[client].calls.offers.range(accepts).next() {
            self.settle_offer(Caller { client, id });
            let Some(next) = id.checked_add(1) else { return };
            accepts = next..=u64::MAX;
        }
    }

    /// Ends an offer if its handler has taken it. A batch is taken at once.
    pub(super) fn settle_offer(&mut self, accept: Caller) {
        let offers = &mut self.state.clients[accept.client].calls.offers;
        if let Some(offer) = offers.get_mut(&accept.id)
            && let taken @ 1.. = offer.tickets.settle(&mut self.host, false)
        {
            self.end_offer(accept, taken);
        }
    }

    pub(crate) fn take_back_offer(&mut self, accept: Caller) {
        self.end_offer(accept, 0);
    }

    /// Begins what has been taken, of which `known` has been counted, and queues the rest again.
    fn end_offer(&mut self, accept: Caller, known: u64) {
        let client = &mut self.state.clients[accept.client];
        let Some(mut offer) = client.calls.offers.remove(&accept.id) else { return };
        let is_whole = known == offer.calls.len() as u64;
        let taken = known + if is_whole { 0 } else { offer.tickets.take_back(&mut self.host) };
        client.words.close(&offer.tickets);
        let calls = &mut self.state.calls;
        let service = &mut calls.services[calls.handlers[offer.handler].service];
        service.offers.retain(|&(_, other)| other != accept);
        if taken > 0 {
            service.grace = Queue::FIRST_GRACE;
        }
        for (position, id) in (0..).zip(offer.calls) {
            if position < taken { self.begin(id, offer.handler) } else { self.requeue_request(id) }
        }
    }

    /// While handlers are free, takes back offers that others leave lying, as a stopped process
    /// does. Returns when to look again.
    fn press_idle_requests(&mut self, id: ServiceId) -> Option<Time> {
        loop {
            let service = &mut self.state.calls.services[id];
            let &(since, accept) = service.offers.first().filter(|_| !service.wishes.is_empty())?;
            if self.state.now < since + service.grace {
                return Some(since + service.grace);
            }
            // If every handler is slow, they must not rob each other for ever.
            service.grace = service.grace.saturating_mul(2);
            self.take_back_offer(accept);
        }
    }
}

fn earlier(one: Option<Time>, other: Option<Time>) -> Option<Time> {
    one.into_iter().chain(other).min()
}
