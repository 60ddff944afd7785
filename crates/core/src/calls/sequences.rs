//! Sequences: requests that go to one handler, one at a time and in order.
//!
//! A sequence is open from when a handler begins its start until that handler has finished its end,
//! has had no request of it for a while, or goes. Only a start may come to a sequence that is not
//! open, so no handler ever sees a sequence from the middle.

use std::collections::BTreeMap;

use brokerd_protocol::calls::{self, MAX_SEQUENCES};
use brokerd_protocol::{Error, Event, error};
use serde::{Deserialize, Serialize};

use super::call::Stage;
use super::{Calls, RECORD_COST};
use crate::Result;
use crate::ids::{CallId, HandlerId, SequenceId, ServiceId};
use crate::names::check_name;
use crate::objects::{Context, Objects};
use crate::time::{Time, Timer};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Step {
    pub sequence: SequenceId,
    pub start: bool,
    pub end: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Sequence {
    pub name: Box<str>,
    pub service: ServiceId,
    /// Who has it, while it is open.
    pub handler: Option<HandlerId>,
    /// Its handler went while it was open.
    pub is_lost: bool,
    /// The request whose turn it is, and those behind it by their serial numbers.
    pub current: Option<CallId>,
    pub waiting: BTreeMap<u64, CallId>,
    pub expires_at: Option<Time>,
}

impl Sequence {
    pub fn cost(&self) -> u64 {
        RECORD_COST + 2 * self.name.len() as u64
    }
}

impl Calls {
    /// Finds or creates the sequence of a request, which must then [join](Self::join_sequence) it.
    pub(super) fn find_step(
        &mut self,
        objects: &mut Objects,
        id: ServiceId,
        step: calls::Step,
    ) -> Result<Step> {
        let (calls::Step { sequence: name, start, end }, service) = (step, &self.services[id]);
        if let Some(&sequence) = service.sequences.get(name) {
            return Ok(Step { sequence, start, end });
        }
        check_name("sequence id", name)?;
        let limit = MAX_SEQUENCES.min((objects.budget() / 8 / RECORD_COST) as usize);
        if service.sequences.len() >= limit {
            let why = "the limit for this arena size";
            return Err(error!(Limit, "{service} has {limit} sequences, {why}; end some"));
        }
        Ok(Step { sequence: self.create_sequence(objects, id, name), start, end })
    }

    pub(super) fn create_sequence(
        &mut self,
        objects: &mut Objects,
        service: ServiceId,
        name: &str,
    ) -> SequenceId {
        let (handler, is_lost, current, waiting, expires_at) = Default::default();
        let sequence =
            Sequence { name: name.into(), service, handler, is_lost, current, waiting, expires_at };
        objects.charge(None, sequence.cost());
        let id = self.sequences.insert(sequence);
        self.services[service].sequences.insert(name.into(), id);
        id
    }

    pub(super) fn join_sequence(&mut self, cx: &mut Context, id: SequenceId, call: CallId) {
        self.sequences[id].waiting.insert(self.calls[call].serial, call);
        self.advance_sequence(cx, id);
    }

    /// Takes out a call that has come to its end from `stage`.
    pub(super) fn leave_sequence(
        &mut self,
        cx: &mut Context,
        step: Step,
        call: CallId,
        stage: Stage,
    ) {
        let sequence = &mut self.sequences[step.sequence];
        if sequence.current.take_if(|current| *current == call).is_none() {
            sequence.waiting.remove(&self.calls[call].serial);
            return;
        }
        if step.end && matches!(stage, Stage::Running(_)) {
            sequence.is_lost = false;
            self.unbind_sequence(step.sequence);
        }
        self.advance_sequence(cx, step.sequence);
    }

    /// Gives the next request its turn, if none has it.
    fn advance_sequence(&mut self, cx: &mut Context, id: SequenceId) {
        while let sequence @ Sequence { current: None, .. } = &mut self.sequences[id] {
            let Some((_, call)) = sequence.waiting.pop_first() else {
                return self.rest_sequence(cx, id);
            };
            let handler = sequence.handler;
            if handler.is_some() || self.calls[call].step.is_some_and(|step| step.start) {
                sequence.current = Some(call);
                cx.env.clock.plan(&mut sequence.expires_at, None, Timer::Sequence(id));
                self.make_ready(cx.env.clock, call, handler);
            } else {
                self.abort(cx, call, &self.not_open(id));
            }
        }
    }

    /// A sequence has no request.
    fn rest_sequence(&mut self, cx: &mut Context, id: SequenceId) {
        let sequence = &mut self.sequences[id];
        let idle = match sequence.handler {
            Some(handler) => self.handlers[handler].sequence_idle,
            // For a while, its next request is told why it fails.
            None if sequence.is_lost => calls::SEQUENCE_IDLE,
            None => return self.remove_sequence(cx, id),
        };
        let due = cx.env.now() + idle;
        cx.env.clock.plan(&mut sequence.expires_at, Some(due), Timer::Sequence(id));
    }

    fn not_open(&self, id: SequenceId) -> Error {
        let Sequence { name, service, is_lost, .. } = &self.sequences[id];
        let sequence = format!("sequence {name:?} of {}", self.services[*service]);
        if *is_lost {
            return error!(WorkerLost, "the handler that had {sequence} went away; start it again");
        }
        error!(
            NotFound,
            "{sequence} was never started, or has ended, expired or lost its handler; mark its \
             first request as the start"
        )
    }

    pub(super) fn bind_sequence(&mut self, id: SequenceId, handler: HandlerId) {
        (self.sequences[id].handler, self.sequences[id].is_lost) = (Some(handler), false);
        self.handlers[handler].sequences.insert(id);
    }

    pub(super) fn unbind_sequence(&mut self, id: SequenceId) {
        if let Some(handler) = self.sequences[id].handler.take() {
            let handler = &mut self.handlers[handler];
            handler.sequences.remove(&id);
            if handler.drains_until.is_some() {
                self.mark_dirty(self.sequences[id].service);
            }
        }
    }

    /// For a handler that is going, and has nothing on offer.
    pub(super) fn lose_sequences_of(&mut self, cx: &mut Context, handler: HandlerId) {
        while let Some(&id) = self.handlers[handler].sequences.first() {
            self.unbind_sequence(id);
            let sequence = &mut self.sequences[id];
            sequence.is_lost = true;
            // A request that was waiting for this handler is judged anew.
            if let Some(call) =
                sequence.current.take_if(|it| matches!(self.calls[*it].stage, Stage::Queued(_)))
            {
                sequence.waiting.insert(self.calls[call].serial, call);
                self.dequeue(call);
                self.calls[call].stage = Stage::InSequence;
            }
            self.advance_sequence(cx, id);
        }
    }

    /// For [`Timer::Sequence`].
    pub fn expire_sequence(&mut self, cx: &mut Context, id: SequenceId) {
        if let Sequence { handler: Some(handler), ref name, .. } = self.sequences[id] {
            let expired = Event::Expired { handler: handler.0, sequence: name };
            cx.env.host.send(self.handlers[handler].client, 0, &expired);
        }
        self.remove_sequence(cx, id);
    }

    pub(super) fn remove_sequence(&mut self, cx: &mut Context, id: SequenceId) {
        self.unbind_sequence(id);
        let Some(mut sequence) = self.sequences.remove(id) else { return };
        cx.env.clock.plan(&mut sequence.expires_at, None, Timer::Sequence(id));
        cx.objects.refund(None, sequence.cost());
        self.services[sequence.service].sequences.remove(&sequence.name);
    }
}
