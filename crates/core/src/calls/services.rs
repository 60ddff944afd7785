//! Services and their handlers. A service exists while it has a handler or a call.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt;
use std::time::Duration;

use brokerd_protocol::calls::{MAX_HANDLERS, MAX_SERVICES, MAX_TEXT_BYTES, SEQUENCE_IDLE};
use brokerd_protocol::error;
use brokerd_protocol::reports::ServiceInfo;
use serde::{Deserialize, Serialize};

use super::backlog::Backlog;
use super::{Calls, RECORD_COST};
use crate::Result;
use crate::ids::{CallId, Caller, ClientId, HandlerId, SequenceId, ServiceId};
use crate::names::check_name;
use crate::objects::{Context, Objects};
use crate::queues::Lanes;
use crate::time::{Time, Timer};

#[derive(Default, Serialize, Deserialize)]
pub struct Service {
    pub name: String,
    pub about: String,
    /// All of them, of which some may be `loading` or `draining`.
    pub handlers: u64,
    pub loading: u64,
    pub draining: BTreeSet<HandlerId>,
    /// When its last handler went.
    pub vacant_since: Time,
    pub backlog: Backlog,
    pub sequences: BTreeMap<Box<str>, SequenceId>,
    /// Those that wait, oldest first.
    pub accepts: VecDeque<Accept>,
    /// The count of each handler whose last accept timed out. A running batch asks in that way.
    pub unfilled: BTreeMap<HandlerId, usize>,
    pub lanes: Lanes<HandlerId, CallId>,

    pub unbegun: u64,
    pub running: u64,
    pub paused: u64,
    pub done: u64,
    pub failed: u64,
    pub cancelled: u64,
    pub is_dirty: bool,
    pub wake_at: Option<Time>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Accept {
    pub caller: Caller,
    pub handler: HandlerId,
    pub count: usize,
    pub linger: Duration,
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
    /// It stands in for a handler to come, so that requests wait.
    pub is_loading: bool,
    /// It takes only the requests of its open sequences, and goes with the last of them or then.
    pub drains_until: Option<Time>,
}

impl Handler {
    pub fn new(client: ClientId, service: ServiceId, sequence_idle: Duration) -> Self {
        let (sequences, backlog, is_loading, drains_until) = Default::default();
        Self { client, service, sequence_idle, sequences, backlog, is_loading, drains_until }
    }
}

impl Calls {
    /// Finds or creates a service. If nothing comes of that, the next flush removes it.
    pub(super) fn open_service(&mut self, objects: &mut Objects, name: &str) -> Result<ServiceId> {
        if let Some(&id) = self.names.get(name) {
            return Ok(id);
        }
        check_name("service name", name)?;
        if self.services.len() >= MAX_SERVICES {
            return Err(error!(
                Limit,
                "there are {MAX_SERVICES} services, which is the limit; stop some"
            ));
        }
        Ok(self.add_service(objects, Service { name: name.into(), ..Service::default() }))
    }

    pub(super) fn add_service(&mut self, objects: &mut Objects, service: Service) -> ServiceId {
        objects.charge(None, service.cost());
        let id = self.services.insert(service);
        self.names.insert(self.services[id].name.clone(), id);
        self.mark_dirty(id);
        id
    }

    pub(super) fn remove_service_if_unused(&mut self, cx: &mut Context, id: ServiceId) {
        let service = &self.services[id];
        if service.handlers + service.unbegun + service.running > 0 {
            return;
        }
        // They are only kept to say that their handler went.
        service.sequences.clone().into_values().for_each(|it| self.remove_sequence(cx, it));
        let Some(mut service) = self.services.remove(id) else { return };
        cx.env.clock.plan(&mut service.wake_at, None, Timer::Service(id));
        cx.objects.refund(None, service.cost());
        self.names.remove(&service.name);
    }

    pub fn serve(
        &mut self,
        objects: &mut Objects,
        client: ClientId,
        name: &str,
        sequence_idle: Option<Duration>,
        about: &str,
        is_loading: bool,
    ) -> Result<u64> {
        if self.users[client].handlers.len() >= MAX_HANDLERS {
            let what = format!("{MAX_HANDLERS} handlers");
            return Err(error!(Limit, "this client has {what}, which is the limit; stop some"));
        }
        let (len, limit) = (about.len(), MAX_TEXT_BYTES.min(objects.budget() as usize / 64));
        if len > limit {
            let what = "the description of the service";
            return Err(error!(Limit, "{what} has {len} bytes; shorten it to {limit}"));
        }
        let id = self.open_service(objects, name)?;
        if !is_loading {
            let old = std::mem::replace(&mut self.services[id].about, about.into());
            objects.refund(None, old.len() as u64);
            objects.charge(None, len as u64);
        }
        let idle = sequence_idle.unwrap_or(SEQUENCE_IDLE);
        let handler =
            self.handlers.insert(Handler { is_loading, ..Handler::new(client, id, idle) });
        self.count_handler(objects, handler);
        Ok(handler.0)
    }

    pub(super) fn count_handler(&mut self, objects: &mut Objects, id: HandlerId) {
        objects.charge(None, RECORD_COST);
        let handler = &self.handlers[id];
        let service = &mut self.services[handler.service];
        service.handlers += 1;
        service.loading += u64::from(handler.is_loading);
        service.draining.extend(handler.drains_until.map(|_| id));
        self.users[handler.client].handlers.insert(id);
    }

    pub(super) fn find_handler(&self, client: ClientId, number: u64) -> Result<HandlerId> {
        let id = Some(HandlerId(number)).filter(|id| self.users[client].handlers.contains(id));
        id.ok_or_else(|| {
            error!(Stale, "this client has no handler {number}; serve the service again")
        })
    }

    pub fn unserve(
        &mut self,
        cx: &mut Context,
        client: ClientId,
        number: u64,
        grace: Option<Duration>,
    ) -> Result<()> {
        let handler = self.find_handler(client, number)?;
        // This comes first, since an offer that has been taken may open a sequence.
        self.close_lanes_of(cx, handler);
        let it = &mut self.handlers[handler];
        match grace.filter(|_| !it.sequences.is_empty()) {
            Some(grace) => {
                let (id, due) = (it.service, cx.env.now() + grace);
                it.drains_until = Some(it.drains_until.map_or(due, |earlier| earlier.min(due)));
                self.services[id].draining.insert(handler);
                self.mark_dirty(id);
            }
            None => self.remove_handler(cx, handler),
        }
        Ok(())
    }

    /// Removes the draining handlers that are done or out of time. Says when to look again.
    pub(super) fn remove_drained(&mut self, cx: &mut Context, id: ServiceId) -> Option<Time> {
        for handler in self.services[id].draining.clone() {
            let it = &self.handlers[handler];
            if it.sequences.is_empty() || it.drains_until <= Some(cx.env.now()) {
                self.remove_handler(cx, handler);
            }
        }
        self.services[id].draining.iter().filter_map(|&it| self.handlers[it].drains_until).min()
    }

    fn close_lanes_of(&mut self, cx: &mut Context, handler: HandlerId) {
        let id = self.handlers[handler].service;
        while let Some(lane) = self.services[id].lanes.iter().find(|lane| lane.terms == handler) {
            self.close_lane(cx, id, lane.caller);
        }
    }

    pub(super) fn remove_handler(&mut self, cx: &mut Context, handler: HandlerId) {
        let Handler { client, service: id, is_loading, .. } = self.handlers[handler];
        while let Some(accept) = self.services[id].accepts.iter().find(|it| it.handler == handler) {
            self.fail_accept(
                cx,
                id,
                accept.caller,
                &error!(ShutDown, "the handler has been retired"),
            );
        }
        self.close_lanes_of(cx, handler);
        self.lose_sequences_of(cx, handler);
        self.handlers.remove(handler);
        self.users[client].handlers.remove(&handler);
        cx.objects.refund(None, RECORD_COST);
        self.mark_dirty(id);
        let service = &mut self.services[id];
        service.handlers -= 1;
        service.loading -= u64::from(is_loading);
        service.draining.remove(&handler);
        service.unfilled.remove(&handler);
        if service.handlers == 0 {
            service.vacant_since = cx.env.now();
            let calls: Vec<CallId> = service.backlog.calls().collect();
            calls.into_iter().for_each(|call| self.plan_call(cx.env.clock, call));
        }
    }

    fn info(&mut self, cx: &mut Context, id: ServiceId) -> ServiceInfo {
        let lanes: Vec<Caller> = self.services[id].lanes.iter().map(|lane| lane.caller).collect();
        lanes.into_iter().for_each(|accept| self.poll_lane(cx, id, accept));
        let (it, mut info) = (&self.services[id], ServiceInfo::default());
        (info.name, info.sequences) = (it.name.clone(), it.sequences.len() as u64);
        (info.handlers, info.loading) = (it.handlers - it.loading, it.loading);
        let waiting = it.accepts.iter().map(|accept| (&accept.handler, &accept.count));
        let free = waiting.chain(&it.unfilled).filter(|(id, _)| !it.draining.contains(id));
        info.free = free.map(|(_, count)| count).sum::<usize>() as u64;
        info.draining = it.draining.len() as u64;
        (info.backlog, info.running, info.paused) = (it.unbegun, it.running, it.paused);
        (info.done, info.failed, info.cancelled) = (it.done, it.failed, it.cancelled);
        info
    }

    pub fn list(&mut self, cx: &mut Context) -> Vec<ServiceInfo> {
        let ids: Vec<ServiceId> = self.names.values().copied().collect();
        ids.into_iter().map(|id| self.info(cx, id)).collect()
    }

    pub fn describe(&mut self, cx: &mut Context, name: &str) -> Result<ServiceInfo> {
        check_name("service name", name)?;
        let advice = "`brokerctl status` shows those there are";
        let &id = self
            .names
            .get(name)
            .ok_or_else(|| error!(NotFound, "there is no service {name:?}; {advice}"))?;
        let mut info = self.info(cx, id);
        info.about.clone_from(&self.services[id].about);
        Ok(info)
    }
}
