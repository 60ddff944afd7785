//! Leaving the state to the next daemon, as the records of [`brokerd_handover`].

use brokerd_handover::{self as record, Record};
use brokerd_protocol::Request;
use serde_bytes::ByteBuf;

use super::{Broker, Router};
use crate::Host;
use crate::export::Export;
use crate::ids::{Caller, ClientId};
use crate::time::Time;

impl Broker {
    /// Takes back all offers, credit, spare blocks and direct rings, which no record describes.
    pub fn take_back_all(&mut self, host: &mut dyn Host, now: Time) {
        self.flush(host, now);
        let Router { mut cx, queues, calls, .. } = self.router(host);
        queues.take_back_all(&mut cx);
        calls.take_back_all(&mut cx);
    }

    /// Whether anything depends on the layout of the rings.
    pub fn uses_rings(&self) -> bool {
        self.queues.has_rings() || !self.clients_with_rings().is_empty()
    }

    /// Makes every client one on the plain socket, for a successor whose rings differ.
    ///
    /// The rings must be closed, and every request in them must have been handled.
    pub fn leave_rings(&mut self, host: &mut dyn Host, now: Time) {
        self.take_back_all(host, now);
        for client in self.clients_with_rings() {
            let Router { mut cx, queues, calls, .. } = self.router(host);
            queues.leave_rings(&mut cx, client);
            calls.leave_rings(&mut cx, client);
            cx.env.clients.leave_rings(client);
        }
    }

    fn clients_with_rings(&self) -> Vec<ClientId> {
        self.clients
            .all()
            .iter()
            .filter(|(_, it)| it.is_connected && it.peer.rings)
            .map(|it| it.0)
            .collect()
    }

    /// Nothing may have happened since [`take_back_all`](Self::take_back_all).
    pub fn export(&self, write: &mut dyn FnMut(Record<'_>)) {
        let now = self.clock.now();
        write(Record::Start(record::Start {
            budget: self.budget(),
            now: now.0,
            serial: self.clock.serial(),
        }));
        self.clients.export(write);
        let out = &mut Export { clients: &self.clients, now, write };
        self.objects.export_things(out);
        self.queues.export_things(out);
        self.objects.export_holds(out);
        self.queues.export_holds(&self.objects, out);
        self.calls.export(out);
        self.scheduler.export(out);
        out.record(Record::End);
    }

    /// A broker that takes the records after `start`. It must be flushed before anything else.
    pub fn starting_at(start: &record::Start) -> Self {
        let mut broker = Self::new(start.budget, 0, 0, Time(start.now));
        broker.clock.skip_serials(start.serial);
        Self { resumed: Some(Vec::new()), ..broker }
    }

    /// Whether it has been imported, and has yet to be flushed.
    pub fn is_resuming(&self) -> bool {
        self.resumed.is_some()
    }

    pub fn import(&mut self, record: &Record<'_>) {
        let Self { clock, clients, objects, queues, calls, scheduler, resumed, .. } = self;
        clients.import(record);
        queues.import(objects, clients, clock, record);
        calls.import(objects, clock, record);
        scheduler.import(objects, clock, record);
        // Last, since at the end it looks for what nothing holds.
        objects.import(record);
        if let (Record::Request(request), Some(resumed)) = (record, resumed) {
            resumed.push((ClientId(request.client), ByteBuf::from(request.frame)));
        }
    }
}

impl Router<'_> {
    /// Makes the requests anew that were waiting at the handover, all before any is served.
    #[cold]
    pub(super) fn resume(&mut self, requests: Vec<(ClientId, ByteBuf)>) {
        self.cx.objects.trim_to_budget(&mut self.cx.env);
        self.cx.objects.set_spill_size(&self.cx.env, self.cx.objects.spill_size());
        for (client, frame) in requests {
            let (id, request) = Request::decode(&frame);
            if let Err(error) =
                request.and_then(|request| self.apply(Caller { client, id }, request))
            {
                self.cx.env.reply_failure(Caller { client, id }, &error);
            }
        }
        self.plan_tidy();
    }
}
