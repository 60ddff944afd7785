//! Responses on their way from a handler to a caller, and the room that comes back.

use std::mem;

use brokerd_protocol::{Delivery, Error, Event, Post, error};

use super::call::{Hearing, Stage};
use super::window::{Allowance, Window};
use crate::client::Caller;
use crate::holds::Held;
use crate::message::Message;
use crate::queue::Load;
use crate::table::{CallId, ClientId, Key};
use crate::{Broker, Host, Result};

impl<H: Host> Broker<H> {
    /// A call that `client` has begun and not ended.
    pub(super) fn find_running(&mut self, client: ClientId, number: u64) -> Result<CallId> {
        let id = CallId::from_bits(number);
        let stage = |broker: &Self| broker.state.calls.calls.get(id).map(|call| call.stage);
        if let Some(Stage::Offered(accept)) = stage(self) {
            self.settle_offer(accept);
        }
        if stage(self) != Some(Stage::Running(client)) {
            return Err(error!(
                Stale,
                "call {number} has ended or is not this client's; nothing can be sent after the end"
            ));
        }
        Ok(id)
    }

    pub(crate) fn respond(
        &mut self,
        client: ClientId,
        number: u64,
        post: &Post<'_>,
        last: bool,
    ) -> Result<()> {
        let call = self.find_running(client, number);
        // Whatever became of the call, because a response always takes over its loan.
        let forwarded = self.check_post(client, post).and_then(|letter| {
            let forwarded = call.clone().and_then(|id| self.forward(id, &letter.message, last));
            self.drop_contents(&letter.message);
            forwarded
        });
        let id = call?;
        // The handler may not have asked for an answer, and a stream must have no silent gap.
        if let Err(error) = &forwarded {
            self.abort(id, &Error::new(error.kind(), format!("a response was refused: {error}")));
        }
        if last {
            self.complete_call(id);
        }
        forwarded
    }

    fn forward(&mut self, id: CallId, response: &Message, last: bool) -> Result<()> {
        let call = &mut self.state.calls.calls[id];
        if call.hearing != Hearing::Open {
            return Ok(());
        }
        let bytes = response.size() + (response.weight() - response.inline_len()) as u64;
        if !call.window.covers(bytes) {
            return Err(error!(
                Full,
                "the call has no room for {bytes} bytes; reserve them, and wait for the room"
            ));
        }
        let (caller, request) = (call.caller, call.request.take());
        let report = self.with_window(id, |window, _, _| window.spend(bytes)) && !last;
        self.send_contents(caller, response, |it| Event::Response(Delivery { report, ..it }));
        self.share_contents(caller.client, response);
        let block =
            response.object().filter(|_| self.copied_extent(caller.client, response).is_none());
        let holds = block.map(Held::Object).into_iter().chain(response.refs().iter().copied());
        self.state.calls.calls[id].window.note_holds(holds);
        request.into_iter().for_each(|request| self.discard(request));
        if !last {
            self.grant_room(id);
        }
        Ok(())
    }

    pub(crate) fn reserve(&mut self, client: ClientId, number: u64, bytes: u64) -> Result<()> {
        let id = self.find_running(client, number)?;
        let call = &self.state.calls.calls[id];
        // A frame has less beside its payload than this adds, and no payload is over the budget.
        let bytes = bytes.min(self.budget() + (2 << 20));
        if call.hearing == Hearing::Open && !call.window.covers(bytes) {
            self.with_window(id, |window, _, _| window.need = Some(bytes));
            self.grant_room(id);
        }
        Ok(())
    }

    pub(crate) fn pull(&mut self, caller: Caller, read: u64, waiting: bool, eager: bool) {
        let Some(&id) = self.state.clients[caller.client].calls.made.get(&caller.id) else {
            return;
        };
        // Its place in a backlog depends on the interest in it.
        self.state.calls.unqueue(id);
        self.state.calls.calls[id].window.is_eager |= eager;
        self.with_window(id, |window, allowance, _| window.note_read(allowance, read, waiting));
        let call = &self.state.calls.calls[id];
        match (call.stage, call.hearing) {
            (Stage::Queued(handler), _) => return self.state.calls.queue(id, handler),
            (_, Hearing::Ended) if call.window.unread().items == 0 => return self.forget(id),
            _ => self.grant_room(id),
        }
        self.resume_calls_of(caller.client);
    }

    /// Changes the window of a call whose caller is still there.
    pub(super) fn with_window<T>(
        &mut self,
        id: CallId,
        change: impl FnOnce(&mut Window, &mut Allowance, u64) -> T,
    ) -> T {
        let state = &mut self.state;
        let call = &mut state.calls.calls[id];
        let allowance = &mut state.clients[call.caller.client].calls.allowance;
        let was_paused = call.window.need.is_some();
        let result = change(&mut call.window, allowance, state.memory.budget);
        if was_paused != call.window.need.is_some() {
            let paused = &mut state.calls.services[call.service].paused;
            *paused = if was_paused { *paused - 1 } else { *paused + 1 };
        }
        result
    }

    /// Tells the handler of an open call of any more room that it can have.
    fn grant_room(&mut self, id: CallId) {
        let call = &self.state.calls.calls[id];
        let (Stage::Running(handler), Hearing::Open) = (call.stage, call.hearing) else { return };
        let client = call.caller.client;
        let grant = self.with_window(id, Window::grant);
        if grant.is_starved {
            self.state.clients[client].calls.starved.insert(id);
        } else if grant.more != Load::default() {
            let Load { items, bytes } = grant.more;
            self.host.send(handler, 0, &Event::Room { call: id.bits(), items, bytes });
        }
    }

    /// Takes back the room of a call that sends no more.
    pub(super) fn close_window(&mut self, id: CallId) {
        self.with_window(id, |window, allowance, _| window.close(allowance));
        let client = self.state.calls.calls[id].caller.client;
        self.state.clients[client].calls.starved.remove(&id);
        self.resume_calls_of(client);
    }

    /// Less of a caller's allowance is committed, which may let its other calls go on.
    pub(super) fn resume_calls_of(&mut self, client: ClientId) {
        let account = &mut self.state.clients[client].calls;
        let (starved, held_back) =
            (mem::take(&mut account.starved), mem::take(&mut account.held_back));
        starved.into_iter().for_each(|id| self.grant_room(id));
        held_back.into_iter().for_each(|service| self.state.calls.stir(service));
    }
}
