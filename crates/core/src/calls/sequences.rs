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
use super::{Alarm, RECORD_COST};
use crate::queue::check_name;
use crate::table::{CallId, HandlerId, Key, SequenceId, ServiceId};
use crate::{Broker, Host, Result, Time};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Step {
    pub sequence: SequenceId,
    pub start: bool,
    pub end: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Sequence {
    pub name: Box<str>,
    service: ServiceId,
    /// Who has it, while it is open.
    pub handler: Option<HandlerId>,
    /// Its handler went while it was open.
    is_lost: bool,
    /// The request whose turn it is, and those behind it by their serial numbers.
    current: Option<CallId>,
    pub waiting: BTreeMap<u64, CallId>,
    pub expires_at: Option<Time>,
}

impl Sequence {
    pub fn cost(&self) -> u64 {
        RECORD_COST + 2 * self.name.len() as u64
    }
}

impl<H: Host> Broker<H> {
    /// Finds or creates the sequence of a request, which must then [join](Self::join_sequence) it.
    pub(super) fn find_step(&mut self, id: ServiceId, step: calls::Step<'_>) -> Result<Step> {
        let calls::Step { sequence: name, start, end } = step;
        let limit = MAX_SEQUENCES.min((self.budget() / 8 / RECORD_COST) as usize);
        let service = &mut self.state.calls.services[id];
        if let Some(&sequence) = service.sequences.get(name) {
            return Ok(Step { sequence, start, end });
        }
        check_name("sequence id", name)?;
        if service.sequences.len() >= limit {
            return Err(error!(
                Limit,
                "{service} has {limit} sequences, the limit for this arena size; end some"
            ));
        }
        let sequence = Sequence {
            name: name.into(),
            service: id,
            handler: None,
            is_lost: false,
            current: None,
            waiting: BTreeMap::new(),
            expires_at: None,
        };
        self.state.memory.books += sequence.cost();
        let sequence = self.state.calls.sequences.insert(sequence);
        service.sequences.insert(name.into(), sequence);
        Ok(Step { sequence, start, end })
    }

    pub(super) fn join_sequence(&mut self, id: SequenceId, call: CallId) {
        let serial = self.state.calls.calls[call].serial;
        self.state.calls.sequences[id].waiting.insert(serial, call);
        self.advance_sequence(id);
    }

    /// Takes out a call that has come to its end from `stage`.
    pub(super) fn leave_sequence(&mut self, step: Step, call: CallId, stage: Stage) {
        let sequence = &mut self.state.calls.sequences[step.sequence];
        if sequence.current != Some(call) {
            sequence.waiting.remove(&self.state.calls.calls[call].serial);
            return;
        }
        sequence.current = None;
        if step.end && matches!(stage, Stage::Running(_)) {
            sequence.is_lost = false;
            self.unbind_sequence(step.sequence);
        }
        self.advance_sequence(step.sequence);
    }

    /// Gives the next request its turn, if none has it.
    fn advance_sequence(&mut self, id: SequenceId) {
        while let sequence = &mut self.state.calls.sequences[id]
            && sequence.current.is_none()
        {
            let Some((_, call)) = sequence.waiting.pop_first() else {
                return self.rest_sequence(id);
            };
            let starts = self.state.calls.calls[call].step.is_some_and(|step| step.start);
            if starts || sequence.handler.is_some() {
                sequence.current = Some(call);
                let handler = sequence.handler;
                self.set_alarm(Alarm::Sequence(id), None);
                self.make_ready(call, handler);
            } else {
                self.abort(call, &self.not_open(id));
            }
        }
    }

    /// A sequence has no request.
    fn rest_sequence(&mut self, id: SequenceId) {
        let sequence = &self.state.calls.sequences[id];
        let idle = match sequence.handler {
            Some(handler) => self.state.calls.handlers[handler].sequence_idle,
            // For a while, its next request is told why it fails.
            None if sequence.is_lost => calls::SEQUENCE_IDLE,
            None => return self.remove_sequence(id),
        };
        self.set_alarm(Alarm::Sequence(id), Some(self.state.now + idle));
    }

    fn not_open(&self, id: SequenceId) -> Error {
        let Sequence { name, service, is_lost, .. } = &self.state.calls.sequences[id];
        let service = &self.state.calls.services[*service];
        if *is_lost {
            return error!(
                WorkerLost,
                "the handler that had sequence {name:?} of {service} went away; start it again"
            );
        }
        error!(
            NotFound,
            "sequence {name:?} of {service} was never started, or has ended, expired or lost its \
             handler; mark its first request as the start"
        )
    }

    pub(super) fn bind_sequence(&mut self, id: SequenceId, handler: HandlerId) {
        let sequence = &mut self.state.calls.sequences[id];
        (sequence.handler, sequence.is_lost) = (Some(handler), false);
        self.state.calls.handlers[handler].sequences.insert(id);
    }

    pub(super) fn unbind_sequence(&mut self, id: SequenceId) {
        if let Some(handler) = self.state.calls.sequences[id].handler.take() {
            self.state.calls.handlers[handler].sequences.remove(&id);
        }
    }

    /// For a handler that is going, and has nothing on offer.
    pub(super) fn lose_sequences_of(&mut self, handler: HandlerId) {
        while let Some(&id) = self.state.calls.handlers[handler].sequences.first() {
            self.unbind_sequence(id);
            let calls = &mut self.state.calls;
            let sequence = &mut calls.sequences[id];
            sequence.is_lost = true;
            // A request that was waiting for this handler is judged anew.
            let is_queued =
                |call: &mut CallId| matches!(calls.calls[*call].stage, Stage::Queued(_));
            if let Some(call) = sequence.current.take_if(is_queued) {
                sequence.waiting.insert(calls.calls[call].serial, call);
                calls.unqueue(call);
                calls.calls[call].stage = Stage::InSequence;
            }
            self.advance_sequence(id);
        }
    }

    pub(super) fn expire_sequence(&mut self, id: SequenceId) {
        let sequence = &self.state.calls.sequences[id];
        if let Some(handler) = sequence.handler {
            let expired = Event::Expired { handler: handler.bits(), sequence: &sequence.name };
            self.host.send(self.state.calls.handlers[handler].client, 0, &expired);
        }
        self.remove_sequence(id);
    }

    pub(super) fn remove_sequence(&mut self, id: SequenceId) {
        self.unbind_sequence(id);
        self.set_alarm(Alarm::Sequence(id), None);
        if let Some(sequence) = self.state.calls.sequences.remove(id) {
            self.state.memory.refund(sequence.cost());
            self.state.calls.services[sequence.service].sequences.remove(&sequence.name);
        }
    }
}
