//! How calls end. The caller and the handler each finish with a call in their own time.

use brokerd_protocol::calls::fit_failure;
use brokerd_protocol::{Error, ErrorKind, Event, error};

use super::Alarm;
use super::call::{Hearing, Stage};
use crate::client::Caller;
use crate::table::{CallId, ClientId, Key};
use crate::{Broker, Host, Result};

#[derive(Clone, Copy)]
enum Ending<'a> {
    Done,
    Raised { message: &'a str, detail: &'a [u8] },
    Aborted(&'a Error),
}

impl<H: Host> Broker<H> {
    pub(crate) fn end_call(&mut self, client: ClientId, number: u64) -> Result<()> {
        self.find_running(client, number).map(|id| self.complete_call(id))
    }

    pub(super) fn complete_call(&mut self, id: CallId) {
        self.tell_end(id, Ending::Done);
        self.finish_work(id);
    }

    pub(crate) fn fail_call(
        &mut self,
        client: ClientId,
        number: u64,
        message: &str,
        detail: &[u8],
    ) -> Result<()> {
        let id = self.find_running(client, number)?;
        let (message, detail) = fit_failure(message, detail);
        self.tell_end(id, Ending::Raised { message, detail });
        self.finish_work(id);
        Ok(())
    }

    pub(crate) fn give_up(&mut self, client: ClientId, number: u64, begun: bool) -> Result<()> {
        if !begun && self.state.clients[client].peer.rings {
            return Err(error!(Invalid, "a request on offer is given back by `cancel`"));
        }
        let id = self.find_running(client, number)?;
        let call = &self.state.calls.calls[id];
        // A start that the handler has not looked at opens nothing.
        if let Some(step) = call.step.filter(|step| step.start && !begun) {
            self.unbind_sequence(step.sequence);
        }
        let call = &self.state.calls.calls[id];
        if begun || call.hearing != Hearing::Open {
            self.lose(id, client, "gave it up");
            return Ok(());
        }
        if call.request.is_none() {
            return Err(error!(Invalid, "call {number} has been begun, and cannot go to another"));
        }
        if let Some(step) = call.step
            && self.state.calls.sequences[step.sequence].handler.is_none()
            && !step.start
        {
            self.lose(id, client, "has been retired");
            return Ok(());
        }
        let service = &mut self.state.calls.services[call.service];
        (service.unbegun, service.running) = (service.unbegun + 1, service.running - 1);
        self.state.clients[client].calls.running.remove(&id);
        self.requeue_request(id);
        Ok(())
    }

    fn lose(&mut self, id: CallId, client: ClientId, how: &str) {
        let call = &self.state.calls.calls[id];
        let (service, sent) = (&self.state.calls.services[call.service], call.window.sent());
        let error = error!(
            WorkerLost,
            "the handler of {service}, {}, {how} after {sent} responses; the call was not repeated",
            self.state.clients[client].label()
        );
        self.tell_end(id, Ending::Aborted(&error));
        self.finish_work(id);
    }

    /// Ends a call for its caller. Queued work never starts, and a handler that has begun is told.
    pub(super) fn abort(&mut self, id: CallId, error: &Error) {
        if let Stage::Offered(accept) = self.state.calls.calls[id].stage {
            self.take_back_offer(accept);
        }
        let call = &self.state.calls.calls[id];
        if call.hearing != Hearing::Open {
            return;
        }
        let stage = call.stage;
        self.state.calls.unqueue(id);
        self.tell_end(id, Ending::Aborted(error));
        match stage {
            Stage::Running(handler) => {
                let cancelled = Event::Cancelled { call: id.bits(), reason: error.message() };
                self.host.send(handler, 0, &cancelled);
                let request = self.state.calls.calls[id].request.take();
                request.into_iter().for_each(|request| self.discard(request));
            }
            _ => self.finish_work(id),
        }
    }

    /// The daemon releases the unread responses, because their caller may never look at them.
    pub(crate) fn forget_call(&mut self, caller: Caller, read: u64) {
        let Some(&id) = self.state.clients[caller.client].calls.made.get(&caller.id) else {
            return;
        };
        let holds = std::mem::take(&mut self.state.calls.calls[id].window.holds);
        for (_, held) in holds.into_iter().filter(|&(number, _)| number > read) {
            self.release(caller.client, held);
        }
        self.cancel_call_or_offer(caller);
    }

    pub(crate) fn cancel_call_or_offer(&mut self, caller: Caller) {
        self.take_back_offer(caller);
        let made =
            |broker: &Self| broker.state.clients[caller.client].calls.made.get(&caller.id).copied();
        if let Some(id) =
            made(self).filter(|&id| self.state.calls.calls[id].hearing == Hearing::Open)
        {
            self.abort(id, &error!(Cancelled, "the call was cancelled"));
        }
        if let Some(id) = made(self) {
            self.forget(id);
        }
    }

    pub(crate) fn end_calls_of(&mut self, client: ClientId) {
        while let Some(handler) = self.state.clients[client].calls.handlers.pop_first() {
            // It is this client's, so it is found.
            let _ = self.unserve(client, handler.bits());
        }
        while let Some(&id) = self.state.clients[client].calls.running.first() {
            self.lose(id, client, "went away");
        }
        // So that the calls which end first set none of the others going.
        self.state.clients[client].calls.starved.clear();
        while let Some((&id, _)) = self.state.clients[client].calls.made.last_key_value() {
            self.cancel_call_or_offer(Caller { client, id });
        }
    }

    /// Sends the one event that ends a call, unless one has been sent.
    fn tell_end(&mut self, id: CallId, ending: Ending<'_>) {
        let call = &mut self.state.calls.calls[id];
        if call.hearing != Hearing::Open {
            return;
        }
        (call.hearing, call.deadline) = (Hearing::Ended, None);
        let (caller, service) = (call.caller, &mut self.state.calls.services[call.service]);
        self.state.clients[caller.client].calls.request_bytes -= call.request_bytes;
        self.state.memory.note_change();
        match ending {
            Ending::Done => {
                service.done += 1;
                self.reply_done(caller, self.state.calls.calls[id].window.sent());
            }
            Ending::Raised { message, detail } => {
                service.failed += 1;
                let bytes = (message.len() + detail.len()) as u64;
                self.with_window(id, |window, allowance, budget| {
                    window.spend_on_error(allowance, bytes, budget);
                });
                self.reply(caller, &Event::Raised { message, detail });
            }
            Ending::Aborted(error) => {
                match error.kind() {
                    ErrorKind::Cancelled | ErrorKind::TimedOut => service.cancelled += 1,
                    _ => service.failed += 1,
                }
                self.reply_failure(caller, error);
            }
        }
        self.set_alarm(Alarm::Call(id), None);
        self.close_window(id);
        if self.state.calls.calls[id].window.unread().items == 0 {
            self.forget(id);
        }
    }

    /// The caller has finished with a call that has ended.
    pub(super) fn forget(&mut self, id: CallId) {
        self.with_window(id, |window, allowance, _| window.note_read(allowance, u64::MAX, false));
        let call = &mut self.state.calls.calls[id];
        let caller = call.caller;
        call.hearing = Hearing::Done;
        self.state.clients[caller.client].calls.made.remove(&caller.id);
        self.remove_call_if_finished(id);
        self.resume_calls_of(caller.client);
    }

    /// No handler has any more to do with a call that has ended.
    fn finish_work(&mut self, id: CallId) {
        let call = &mut self.state.calls.calls[id];
        let stage = std::mem::replace(&mut call.stage, Stage::Over);
        let (request, step, service) = (call.request.take(), call.step.take(), call.service);
        if let Stage::Running(client) = stage {
            self.state.clients[client].calls.running.remove(&id);
            self.state.calls.services[service].running -= 1;
        } else {
            self.state.calls.services[service].unbegun -= 1;
        }
        if self.state.calls.services[service].handlers == 0 {
            self.state.calls.stir(service);
        }
        request.into_iter().for_each(|request| self.discard(request));
        if let Some(step) = step {
            self.leave_sequence(step, id, stage);
        }
        self.remove_call_if_finished(id);
    }

    fn remove_call_if_finished(&mut self, id: CallId) {
        let call = &self.state.calls.calls[id];
        if call.stage == Stage::Over && call.hearing == Hearing::Done {
            self.state.memory.refund(call.cost());
            self.state.calls.calls.remove(id);
        }
    }
}
