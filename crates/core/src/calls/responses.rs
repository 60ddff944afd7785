//! Responses on their way from a handler to a caller, and the room that comes back.

use std::mem;

use brokerd_protocol::{Delivery, Error, Event, Post, error};

use super::Calls;
use super::call::{Reading, Stage};
use super::window::{Allowance, Window};
use crate::Result;
use crate::ids::{CallId, Caller, ClientId};
use crate::objects::{Context, Load, Message};

impl Calls {
    /// A call that `client` has begun and not ended. Its ticket may not have been counted yet.
    pub(super) fn find_running(
        &mut self,
        cx: &mut Context,
        client: ClientId,
        number: u64,
    ) -> Result<CallId> {
        let id = CallId(number);
        if let Some((Stage::Offered(accept), service)) =
            self.calls.get(id).map(|it| (it.stage, it.service))
        {
            self.poll_lane(cx, service, accept);
        }
        if self.calls.get(id).is_none_or(|call| call.stage != Stage::Running(client)) {
            let rule = "nothing can be sent after the end";
            return Err(error!(Stale, "call {number} has ended or is not this client's; {rule}"));
        }
        Ok(id)
    }

    pub fn respond(
        &mut self,
        cx: &mut Context,
        client: ClientId,
        number: u64,
        post: &Post,
        last: bool,
    ) -> Result<()> {
        let call = self.find_running(cx, client, number);
        // The post is received even if the call is gone, since a response always takes over its loan.
        let forwarded = cx.objects.receive(&cx.env, client, post).and_then(|incoming| {
            let forwarded =
                call.clone().and_then(|id| self.forward(cx, id, &incoming.message, last));
            cx.objects.drop_holds_of(&incoming.message);
            forwarded
        });
        let id = call?;
        // The handler may not have asked for an answer, and a stream must have no silent gap.
        if let Err(error) = &forwarded {
            self.abort(
                cx,
                id,
                &Error::new(error.kind(), format!("a response was refused: {error}")),
            );
        }
        if last {
            self.complete(cx, id);
        }
        forwarded
    }

    fn forward(
        &mut self,
        cx: &mut Context,
        id: CallId,
        response: &Message,
        last: bool,
    ) -> Result<()> {
        let (caller, true) = (self.calls[id].caller, self.calls[id].is_open()) else {
            return Ok(());
        };
        let bytes = response.size() + (response.weight() - response.inline_len()) as u64;
        if !self.calls[id].window.covers(bytes) {
            let advice = "reserve them, and wait for the room";
            return Err(error!(Full, "the call has no room for {bytes} bytes; {advice}"));
        }
        let report = self.with_window(id, |window, _| window.spend(bytes)) && !last;
        cx.objects
            .send(&mut cx.env, caller, response, |it| Event::Response(Delivery { report, ..it }));
        cx.objects.give_contents(&cx.env, caller.client, response);
        self.calls[id].window.note_holds(cx.objects.gained_by(&cx.env, caller.client, response));
        self.calls[id].drop_request(cx.objects);
        if !last {
            self.grant_room(cx, id);
        }
        Ok(())
    }

    pub fn reserve(
        &mut self,
        cx: &mut Context,
        client: ClientId,
        number: u64,
        bytes: u64,
    ) -> Result<()> {
        let id = self.find_running(cx, client, number)?;
        // The client chose `bytes`, so cap it. No payload is over the budget, and a response's
        // headers and handles take less than 2 MiB.
        let bytes = bytes.min(cx.objects.budget() + (2 << 20));
        if self.calls[id].is_open() && !self.calls[id].window.covers(bytes) {
            self.with_window(id, |window, _| window.need = Some(bytes));
            self.grant_room(cx, id);
        }
        Ok(())
    }

    pub fn pull(
        &mut self,
        cx: &mut Context,
        caller: Caller,
        read: u64,
        waiting: bool,
        eager: bool,
    ) {
        let Some(id) = self.made_by(caller) else { return };
        // Its place in a backlog depends on the interest in it.
        self.dequeue(id);
        self.calls[id].window.is_eager |= eager;
        self.with_window(id, |window, allowance| window.note_read(allowance, read, waiting));
        let call = &self.calls[id];
        match (call.stage, call.reading) {
            (Stage::Queued(handler), _) => return self.enqueue(id, handler),
            (_, Reading::Ended) if call.window.unread().items == 0 => {
                return self.finish_reading(cx, id);
            }
            _ => self.grant_room(cx, id),
        }
        self.resume_calls_of(cx, caller.client);
    }

    /// Changes the window of a call whose caller is still there.
    pub(super) fn with_window<T>(
        &mut self,
        id: CallId,
        change: impl FnOnce(&mut Window, &mut Allowance) -> T,
    ) -> T {
        let call = &mut self.calls[id];
        let was_paused = call.window.need.is_some();
        let result = change(&mut call.window, &mut self.users[call.caller.client].allowance);
        if was_paused != call.window.need.is_some() {
            let paused = &mut self.services[call.service].paused;
            *paused = if was_paused { *paused - 1 } else { *paused + 1 };
        }
        result
    }

    /// Tells the handler of an open call of any more room that it can have.
    fn grant_room(&mut self, cx: &mut Context, id: CallId) {
        let (Stage::Running(handler), true) = (self.calls[id].stage, self.calls[id].is_open())
        else {
            return;
        };
        let grant =
            self.with_window(id, |window, allowance| window.grant(allowance, cx.objects.budget()));
        if grant.is_starved {
            self.users[self.calls[id].caller.client].starved.insert(id);
        } else if grant.more != Load::default() {
            let Load { items, bytes } = grant.more;
            cx.env.host.send(handler, 0, &Event::Room { call: id.0, items, bytes });
        }
    }

    /// Takes back the room of a call that sends no more.
    pub(super) fn close_window(&mut self, cx: &mut Context, id: CallId) {
        self.with_window(id, Window::close);
        let client = self.calls[id].caller.client;
        self.users[client].starved.remove(&id);
        self.resume_calls_of(cx, client);
    }

    /// Less of a caller's allowance is committed, which may let its other calls go on.
    pub(super) fn resume_calls_of(&mut self, cx: &mut Context, client: ClientId) {
        mem::take(&mut self.users[client].starved)
            .into_iter()
            .for_each(|id| self.grant_room(cx, id));
        mem::take(&mut self.users[client].held_back).into_iter().for_each(|id| self.mark_dirty(id));
    }
}
