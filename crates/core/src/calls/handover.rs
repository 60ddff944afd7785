//! This part's records for the next daemon. All offers have been taken back.

use brokerd_handover::{self as record, Kind, Progress, Record};
use brokerd_protocol::Request;

use super::Calls;
use super::call::{Call, Stage};
use super::sequences::Step;
use super::services::{Accept, Handler, Service};
use super::window::Window;
use crate::export::Export;
use crate::ids::{CallId, ClientId, HandlerId, ServiceId};
use crate::objects::{Message, Objects};
use crate::table::Table;
use crate::time::{Clock, Time, Timer};

impl Calls {
    pub fn export(&self, out: &mut Export) {
        for service @ &Service { ref name, ref about, done, failed, cancelled, .. } in
            self.services.values()
        {
            let vacant_since = service.vacant_since.0;
            out.record(Record::Service(record::Service {
                name,
                about,
                vacant_since,
                done,
                failed,
                cancelled,
            }));
            for &Accept { caller, handler: HandlerId(handler), count, linger } in &service.accepts {
                let (timeout, count) = (out.timeout(caller), Some(count as u32));
                out.request(caller, Request::Accept { handler, timeout, count, linger });
            }
        }
        out.record(Record::Numbering(Kind::Handlers, self.handlers.numbering()));
        for (HandlerId(id), it) in self.handlers.iter() {
            out.record(Record::Handler(record::Handler {
                id,
                client: it.client.0,
                service: &self.services[it.service].name,
                sequence_idle: it.sequence_idle,
                is_loading: it.is_loading,
                drains_until: it.drains_until.map(|due| due.0),
            }));
        }
        for it in self.sequences.values() {
            let (service, name, is_lost) = (&self.services[it.service].name, &it.name, it.is_lost);
            let (handler, expires_at) = (it.handler.map(|id| id.0), it.expires_at.map(|at| at.0));
            out.record(Record::Sequence(record::Sequence {
                service,
                name,
                handler,
                is_lost,
                expires_at,
            }));
        }
        out.record(Record::Numbering(Kind::Calls, self.calls.numbering()));
        for (CallId(id), call) in self.calls.iter() {
            out.record(Record::Call(Box::new(record::Call {
                id,
                caller: call.caller.into(),
                service: self.services.get(call.service).map(|service| &*service.name),
                serial: call.serial,
                since: call.since.0,
                progress: match call.stage {
                    Stage::InSequence => Progress::InSequence,
                    Stage::Queued(handler) => Progress::Queued(handler.map(|id| id.0)),
                    Stage::Offered(_) => panic!("an offer has not been taken back"),
                    Stage::Running(client) => Progress::Running(client.0),
                    Stage::Over => Progress::Over,
                },
                reading: call.reading,
                request: call.request.as_ref().map(Message::export),
                request_bytes: call.request_bytes,
                request_id: &call.request_id,
                step: call.step.map(|it| (&*self.sequences[it.sequence].name, it.start, it.end)),
                deadline: call.deadline.map(|due| due.0),
                handler_wait: call.handler_wait,
                window: call.window.export(),
            })));
        }
    }

    pub fn import(&mut self, objects: &mut Objects, clock: &mut Clock, record: &Record<'_>) {
        match *record {
            Record::Client(ref client) => self.add_client(ClientId(client.id)),
            Record::Service(record::Service {
                name,
                about,
                vacant_since,
                done,
                failed,
                cancelled,
            }) => {
                let (name, about, vacant_since) = (name.into(), about.into(), Time(vacant_since));
                self.add_service(
                    objects,
                    Service {
                        name,
                        about,
                        vacant_since,
                        done,
                        failed,
                        cancelled,
                        ..Service::default()
                    },
                );
            }
            Record::Numbering(Kind::Handlers, ref keys) => self.handlers = Table::numbered(keys),
            Record::Numbering(Kind::Calls, ref keys) => self.calls = Table::numbered(keys),
            Record::Handler(ref it) => {
                let handler = Handler {
                    is_loading: it.is_loading,
                    drains_until: it.drains_until.map(Time),
                    ..Handler::new(ClientId(it.client), self.names[it.service], it.sequence_idle)
                };
                self.handlers.restore(HandlerId(it.id), handler);
                self.count_handler(objects, HandlerId(it.id));
            }
            Record::Sequence(ref it) => {
                let id = self.create_sequence(objects, self.names[it.service], it.name);
                it.handler.inspect(|&handler| self.bind_sequence(id, HandlerId(handler)));
                self.sequences[id].is_lost = it.is_lost;
                clock.plan(
                    &mut self.sequences[id].expires_at,
                    it.expires_at.map(Time),
                    Timer::Sequence(id),
                );
            }
            Record::Call(ref it) => self.import_call(objects, clock, it),
            Record::End => {
                self.handlers.reopen();
                self.calls.reopen();
            }
            _ => {}
        }
    }

    fn import_call(&mut self, objects: &mut Objects, clock: &mut Clock, it: &record::Call<'_>) {
        let (id, service) =
            (CallId(it.id), it.service.map_or(ServiceId(u64::MAX), |name| self.names[name]));
        let step = it.step.map(|(name, start, end)| Step {
            sequence: self.services[service].sequences[name],
            start,
            end,
        });
        let call = Call {
            caller: it.caller.into(),
            service,
            serial: it.serial,
            since: Time(it.since),
            stage: if it.progress == Progress::Over { Stage::Over } else { Stage::InSequence },
            reading: it.reading,
            request: it
                .request
                .as_ref()
                .map(|request| objects.import_message(request))
                .inspect(|it| objects.keep_resident(it)),
            request_bytes: it.request_bytes,
            request_id: it.request_id.into(),
            step,
            deadline: it.deadline.map(Time),
            handler_wait: it.handler_wait,
            wake_at: None,
            window: Window::import(&it.window),
        };
        if call.window.need.is_some() {
            self.services[service].paused += 1;
            self.users[call.caller.client].starved.insert(id);
        }
        self.calls.restore(id, call);
        self.count_in(objects, id);
        match it.progress {
            Progress::Queued(handler) => self.enqueue(id, handler.map(HandlerId)),
            Progress::Running(client) => self.count_as_running(id, ClientId(client)),
            Progress::InSequence | Progress::Over => {}
        }
        match step.map(|step| &mut self.sequences[step.sequence]) {
            Some(sequence) if it.progress == Progress::InSequence => {
                _ = sequence.waiting.insert(it.serial, id)
            }
            Some(sequence) => sequence.current = Some(id),
            None => {}
        }
        self.plan_call(clock, id);
    }
}
