//! Services and their handlers. A service exists while it has a handler or a call.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt;
use std::time::Duration;

use brokerd_protocol::calls::{MAX_HANDLERS, MAX_SERVICES, MAX_TEXT_BYTES, SEQUENCE_IDLE};
use brokerd_protocol::error;
use brokerd_protocol::reports::ServiceInfo;
use serde::{Deserialize, Serialize};

use super::backlog::Backlog;
use super::dispatch::Wish;
use super::{Alarm, RECORD_COST};
use crate::client::Caller;
use crate::queue::{Queue, check_name};
use crate::table::{ClientId, HandlerId, Key, SequenceId, ServiceId};
use crate::{Broker, Host, Result, Time};

#[derive(Default, Serialize, Deserialize)]
pub struct Service {
    pub name: String,
    about: String,
    pub handlers: u64,
    /// When its last handler went.
    pub vacant_since: Time,
    pub backlog: Backlog,
    pub sequences: BTreeMap<Box<str>, SequenceId>,
    /// The accepts that wait, oldest first.
    pub wishes: VecDeque<Wish>,
    /// The accepts that have been answered with an offer, oldest first.
    pub offers: Vec<(Time, Caller)>,
    /// How long an offer may lie untaken while another handler is free.
    pub grace: Duration,

    pub unbegun: u64,
    pub running: u64,
    pub paused: u64,
    pub done: u64,
    pub failed: u64,
    pub cancelled: u64,
    pub is_stirred: bool,
    pub wake_at: Option<Time>,
}

impl Service {
    pub fn cost(&self) -> u64 {
        RECORD_COST + (self.name.len() + self.about.len()) as u64
    }
}

impl fmt::Display for Service {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "service {:?}", self.name)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Handler {
    pub client: ClientId,
    pub service: ServiceId,
    pub sequence_idle: Duration,
    pub sequences: BTreeSet<SequenceId>,
    /// The next requests of those sequences.
    pub backlog: Backlog,
}

impl<H: Host> Broker<H> {
    /// Finds or creates a service. If nothing comes of that, the next flush removes it.
    pub(super) fn open_service(&mut self, name: &str) -> Result<ServiceId> {
        let calls = &mut self.state.calls;
        if let Some(&id) = calls.names.get(name) {
            return Ok(id);
        }
        check_name("service name", name)?;
        if calls.services.len() >= MAX_SERVICES {
            return Err(error!(
                Limit,
                "there are {MAX_SERVICES} services, which is the limit; stop some"
            ));
        }
        let service =
            Service { name: name.into(), grace: Queue::FIRST_GRACE, ..Service::default() };
        self.state.memory.books += service.cost();
        let id = calls.services.insert(service);
        calls.names.insert(name.into(), id);
        calls.stir(id);
        Ok(id)
    }

    pub(super) fn remove_service_if_unused(&mut self, id: ServiceId) {
        let service = &self.state.calls.services[id];
        if service.handlers + service.unbegun + service.running > 0 {
            return;
        }
        // They are only kept to say that their handler went.
        for sequence in service.sequences.values().copied().collect::<Vec<_>>() {
            self.remove_sequence(sequence);
        }
        self.set_alarm(Alarm::Service(id), None);
        if let Some(service) = self.state.calls.services.remove(id) {
            self.state.memory.refund(service.cost());
            self.state.calls.names.remove(&service.name);
        }
    }

    pub(crate) fn serve(
        &mut self,
        client: ClientId,
        name: &str,
        sequence_idle: Option<Duration>,
        about: &str,
    ) -> Result<u64> {
        if self.state.clients[client].calls.handlers.len() >= MAX_HANDLERS {
            return Err(error!(
                Limit,
                "this client has {MAX_HANDLERS} handlers, which is the limit; stop some"
            ));
        }
        let (len, limit) = (about.len(), MAX_TEXT_BYTES.min(self.budget() as usize / 64));
        if len > limit {
            return Err(error!(
                Limit,
                "the description of the service has {len} bytes; shorten it to {limit}"
            ));
        }
        let id = self.open_service(name)?;
        let (service, memory) = (&mut self.state.calls.services[id], &mut self.state.memory);
        memory.refund(service.cost());
        (service.about, service.handlers) = (about.into(), service.handlers + 1);
        memory.books += service.cost() + RECORD_COST;
        let handler = self.state.calls.handlers.insert(Handler {
            client,
            service: id,
            sequence_idle: sequence_idle.unwrap_or(SEQUENCE_IDLE),
            sequences: BTreeSet::new(),
            backlog: Backlog::default(),
        });
        self.state.clients[client].calls.handlers.insert(handler);
        Ok(handler.bits())
    }

    pub(super) fn find_handler(&self, client: ClientId, number: u64) -> Result<HandlerId> {
        let id = HandlerId::from_bits(number);
        match self.state.calls.handlers.get(id) {
            Some(handler) if handler.client == client => Ok(id),
            _ => Err(error!(Stale, "this client has no handler {number}; serve the service again")),
        }
    }

    pub(crate) fn unserve(&mut self, client: ClientId, number: u64) -> Result<()> {
        let id = self.find_handler(client, number)?;
        let service = self.state.calls.handlers[id].service;
        let wishes = self.state.calls.services[service].wishes.iter();
        let accepts: Vec<Caller> =
            wishes.filter(|wish| wish.handler == id).map(|wish| wish.caller).collect();
        for caller in accepts {
            self.fail(caller, &error!(ShutDown, "the handler has been retired"));
        }
        let offers = self.state.clients[client].calls.offers.iter();
        let offered: Vec<u64> =
            offers.filter(|(_, offer)| offer.handler == id).map(|(&accept, _)| accept).collect();
        offered.into_iter().for_each(|id| self.take_back_offer(Caller { client, id }));
        self.lose_sequences_of(id);

        self.state.calls.handlers.remove(id);
        self.state.clients[client].calls.handlers.remove(&id);
        self.state.memory.refund(RECORD_COST);
        self.state.calls.stir(service);
        let service = &mut self.state.calls.services[service];
        service.handlers -= 1;
        if service.handlers == 0 {
            service.vacant_since = self.state.now;
            service
                .backlog
                .calls()
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|id| self.plan_call(id));
        }
        Ok(())
    }

    fn service_info(&mut self, id: ServiceId) -> ServiceInfo {
        for (_, accept) in self.state.calls.services[id].offers.clone() {
            self.settle_offer(accept);
        }
        let (service, mut info) = (&self.state.calls.services[id], ServiceInfo::default());
        info.name.clone_from(&service.name);
        (info.handlers, info.backlog) = (service.handlers, service.unbegun);
        (info.running, info.paused) = (service.running, service.paused);
        info.sequences = service.sequences.len() as u64;
        (info.done, info.failed, info.cancelled) =
            (service.done, service.failed, service.cancelled);
        info
    }

    pub(crate) fn list_services(&mut self) -> Vec<ServiceInfo> {
        let ids: Vec<ServiceId> = self.state.calls.names.values().copied().collect();
        ids.into_iter().map(|id| self.service_info(id)).collect()
    }

    pub(crate) fn report_service(&mut self, caller: Caller, name: &str) -> Result<()> {
        check_name("service name", name)?;
        let Some(&id) = self.state.calls.names.get(name) else {
            return Err(error!(
                NotFound,
                "there is no service {name:?}; `brokerctl status` shows those there are"
            ));
        };
        let mut info = self.service_info(id);
        info.about.clone_from(&self.state.calls.services[id].about);
        self.reply_report(caller, &info)
    }
}
