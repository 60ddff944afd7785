//! How calls end. The caller and the handler each finish with a call in their own time.

use brokerd_protocol::calls::fit_failure;
use brokerd_protocol::{Error, ErrorKind, Event, error};

use super::Calls;
use super::call::{Reading, Stage};
use crate::Result;
use crate::ids::{CallId, Caller, ClientId};
use crate::objects::Context;
use crate::time::Timer;

#[derive(Clone, Copy)]
enum Ending<'a> {
    Done,
    Raised { message: &'a str, detail: &'a [u8] },
    Aborted(&'a Error),
}

impl Calls {
    pub fn end_call(&mut self, cx: &mut Context, client: ClientId, number: u64) -> Result<()> {
        self.find_running(cx, client, number).map(|id| self.complete(cx, id))
    }

    pub(super) fn complete(&mut self, cx: &mut Context, id: CallId) {
        self.send_end(cx, id, Ending::Done);
        self.finish_work(cx, id);
    }

    pub fn fail_call(
        &mut self,
        cx: &mut Context,
        client: ClientId,
        number: u64,
        message: &str,
        detail: &[u8],
    ) -> Result<()> {
        let (id, (message, detail)) =
            (self.find_running(cx, client, number)?, fit_failure(message, detail));
        self.send_end(cx, id, Ending::Raised { message, detail });
        self.finish_work(cx, id);
        Ok(())
    }

    pub fn give_up(
        &mut self,
        cx: &mut Context,
        client: ClientId,
        number: u64,
        begun: bool,
    ) -> Result<()> {
        if !begun && cx.env.clients[client].peer.rings {
            return Err(error!(Invalid, "a request on offer is given back by `cancel`"));
        }
        let id = self.find_running(cx, client, number)?;
        // If the handler gives back the first request of a sequence unread, the sequence has not
        // begun there, and may go to another handler.
        if let Some(step) = self.calls[id].step.filter(|step| step.start && !begun) {
            self.unbind_sequence(step.sequence);
        }
        let call = &self.calls[id];
        if begun || !call.is_open() {
            self.lose(cx, id, client, "gave it up");
        } else if call.request.is_none() {
            return Err(error!(Invalid, "call {number} has been begun, and cannot go to another"));
        } else if call
            .step
            .is_some_and(|it| !it.start && self.sequences[it.sequence].handler.is_none())
        {
            self.lose(cx, id, client, "has been retired");
        } else {
            let service = &mut self.services[call.service];
            (service.unbegun, service.running) = (service.unbegun + 1, service.running - 1);
            self.users[client].running.remove(&id);
            self.requeue(cx, id);
        }
        Ok(())
    }

    fn lose(&mut self, cx: &mut Context, id: CallId, client: ClientId, how: &str) {
        let (call, handler) = (&self.calls[id], &cx.env.clients[client]);
        let (service, sent) = (&self.services[call.service], call.window.sent());
        let error = error!(
            WorkerLost,
            "the handler of {service}, {handler}, {how} after {sent} responses; the call was not \
             repeated"
        );
        self.send_end(cx, id, Ending::Aborted(&error));
        self.finish_work(cx, id);
    }

    /// Ends a call for its caller. Queued work never starts, and a handler that has begun is told.
    pub(super) fn abort(&mut self, cx: &mut Context, id: CallId, error: &Error) {
        if let Stage::Offered(accept) = self.calls[id].stage {
            self.close_lane(cx, self.calls[id].service, accept);
        }
        let (stage, true) = (self.calls[id].stage, self.calls[id].is_open()) else { return };
        self.dequeue(id);
        self.send_end(cx, id, Ending::Aborted(error));
        let Stage::Running(handler) = stage else { return self.finish_work(cx, id) };
        cx.env.host.send(handler, 0, &Event::Cancelled { call: id.0, reason: error.message() });
        self.calls[id].drop_request(cx.objects);
    }

    pub(super) fn made_by(&self, caller: Caller) -> Option<CallId> {
        self.users[caller.client].made.get(&caller.id).copied()
    }

    /// Cancels a call and releases its unread responses, which its caller may never look at.
    pub fn forget(&mut self, cx: &mut Context, caller: Caller, read: u64) {
        let Some(id) = self.made_by(caller) else { return };
        let holds = std::mem::take(&mut self.calls[id].window.holds);
        for (_, held) in holds.into_iter().filter(|&(number, _)| number > read) {
            cx.objects.release(&cx.env, caller.client, held);
        }
        self.cancel(cx, caller);
    }

    pub fn cancel(&mut self, cx: &mut Context, caller: Caller) {
        if let Some(id) = self.made_by(caller).filter(|&id| self.calls[id].is_open()) {
            self.abort(cx, id, &error!(Cancelled, "the call was cancelled"));
        }
        if let Some(id) = self.made_by(caller) {
            self.finish_reading(cx, id);
        }
    }

    pub fn disconnect(&mut self, cx: &mut Context, client: ClientId) {
        while let Some(&handler) = self.users[client].handlers.first() {
            self.remove_handler(cx, handler);
        }
        while let Some(&id) = self.users[client].running.first() {
            self.lose(cx, id, client, "went away");
        }
        // Each cancelled call frees room. Clearing this first keeps that room from being granted to
        // calls that are about to be cancelled too.
        self.users[client].starved.clear();
        while let Some((&id, _)) = self.users[client].made.last_key_value() {
            self.cancel(cx, Caller { client, id });
        }
    }

    /// Sends the one event that ends a call, unless one has been sent.
    fn send_end(&mut self, cx: &mut Context, id: CallId, ending: Ending<'_>) {
        let call = &mut self.calls[id];
        if !call.is_open() {
            return;
        }
        (call.reading, call.deadline) = (Reading::Ended, None);
        cx.env.clock.plan(&mut call.wake_at, None, Timer::Call(id));
        let (caller, service) = (call.caller, &mut self.services[call.service]);
        self.users[caller.client].request_bytes -= call.request_bytes;
        cx.objects.recheck_waitlist();
        match ending {
            Ending::Done => {
                service.done += 1;
                cx.env.reply_done(caller, call.window.sent());
            }
            Ending::Raised { message, detail } => {
                service.failed += 1;
                let (bytes, budget) = ((message.len() + detail.len()) as u64, cx.objects.budget());
                self.with_window(id, |window, allowance| {
                    window.spend_on_error(allowance, bytes, budget)
                });
                cx.env.reply(caller, &Event::Raised { message, detail });
            }
            Ending::Aborted(error) => {
                match error.kind() {
                    ErrorKind::Cancelled | ErrorKind::TimedOut => service.cancelled += 1,
                    _ => service.failed += 1,
                }
                cx.env.reply_failure(caller, error);
            }
        }
        self.close_window(cx, id);
        if self.calls[id].window.unread().items == 0 {
            self.finish_reading(cx, id);
        }
    }

    /// The caller has no more to do with a call that has ended.
    pub(super) fn finish_reading(&mut self, cx: &mut Context, id: CallId) {
        self.with_window(id, |window, allowance| window.note_read(allowance, u64::MAX, false));
        self.calls[id].reading = Reading::Done;
        let caller = self.calls[id].caller;
        self.users[caller.client].made.remove(&caller.id);
        self.remove_call_if_finished(cx, id);
        self.resume_calls_of(cx, caller.client);
    }

    /// No handler has any more to do with a call that has ended.
    fn finish_work(&mut self, cx: &mut Context, id: CallId) {
        let call = &mut self.calls[id];
        call.drop_request(cx.objects);
        let (stage, step, service) =
            (std::mem::replace(&mut call.stage, Stage::Over), call.step.take(), call.service);
        if let Stage::Running(client) = stage {
            self.users[client].running.remove(&id);
            self.services[service].running -= 1;
        } else {
            self.services[service].unbegun -= 1;
        }
        if self.services[service].handlers == 0 {
            self.mark_dirty(service);
        }
        if let Some(step) = step {
            self.leave_sequence(cx, step, id, stage);
        }
        self.remove_call_if_finished(cx, id);
    }

    fn remove_call_if_finished(&mut self, cx: &mut Context, id: CallId) {
        if (self.calls[id].stage, self.calls[id].reading) == (Stage::Over, Reading::Done) {
            cx.objects.refund(None, self.calls[id].cost());
            self.calls.remove(id);
        }
    }
}
