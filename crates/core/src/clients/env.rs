//! What every part is given: the host, the clock and the clients.

use std::time::Duration;

use brokerd_protocol::wire::write_map;
use brokerd_protocol::{Error, Event};
use serde::Serialize;

use super::{Awaits, Clients, Source, Tickets};
use crate::ids::{Caller, ClientId};
use crate::time::{Clock, Time, Timer};
use crate::{Host, Result};

pub struct Env<'a> {
    pub host: &'a mut dyn Host,
    pub clock: &'a mut Clock,
    pub clients: &'a mut Clients,
}

impl Env<'_> {
    pub fn now(&self) -> Time {
        self.clock.now()
    }

    /// Tells the log what a client has done, such as "purged queue "jobs"".
    pub fn log_deed(&mut self, by: ClientId, deed: std::fmt::Arguments<'_>) {
        let client = &self.clients[by];
        self.host.inform(&format!("{client} of user {} has {deed}", client.peer.uid));
    }

    /// A request with the id 0 wants no answer.
    pub fn reply(&mut self, caller: Caller, event: &Event<'_>) {
        if caller.id != 0 {
            self.host.send(caller.client, caller.id, event);
        }
    }

    pub fn reply_done(&mut self, caller: Caller, value: u64) {
        self.reply(caller, &Event::Done { value });
    }

    pub fn reply_failure(&mut self, caller: Caller, error: &Error) {
        self.reply(caller, &Event::failure(error));
    }

    pub fn reply_report(&mut self, caller: Caller, report: &impl Serialize) {
        let mut map = Vec::new();
        write_map(report, &mut map);
        self.reply(caller, &Event::report(&map));
    }

    /// [`Clients::park`], for a request that occupies next to no memory.
    pub fn park(&mut self, caller: Caller, on: Awaits, timeout: Option<Duration>) -> Result<()> {
        self.clients.park(self.clock, caller, on, timeout, 0)
    }

    /// Records that a request waits no more. The part that has the rest of it must answer it.
    pub fn unpark(&mut self, caller: Caller) {
        let client = &mut self.clients.0[caller.client];
        if let Some(mut parked) = client.parked.remove(&caller.id) {
            client.parked_bytes -= parked.bytes;
            self.clock.plan(&mut parked.deadline, None, Timer::Request(caller));
        }
    }

    /// Ends a parked request with an error.
    pub fn fail(&mut self, caller: Caller, error: &Error) {
        self.unpark(caller);
        self.reply_failure(caller, error);
    }

    /// Answers a parked request that counts on a lane with an empty one, so that it asks again.
    pub fn offer_nothing(&mut self, caller: Caller) {
        self.unpark(caller);
        self.reply(caller, &Event::Offered {});
    }

    /// Lets a parked request, whose time is up, wait this much longer.
    pub fn postpone(&mut self, caller: Caller, by: Duration) {
        let due = Some(self.now() + by);
        if let Some(parked) = self.clients.0[caller.client].parked.get_mut(&caller.id) {
            self.clock.plan(&mut parked.deadline, due, Timer::Request(caller));
        }
    }

    /// [Postpones](Self::postpone) the timeout of a request that was not to wait at all, once.
    pub fn postpone_try(&mut self, caller: Caller, by: Duration) -> bool {
        let parked = self.clients.0[caller.client].parked.get_mut(&caller.id);
        parked
            .is_some_and(|it| std::mem::take(&mut it.is_try))
            .then(|| self.postpone(caller, by))
            .is_some()
    }

    /// Begins a run of tickets on one of a client's words.
    pub fn open_tickets(&mut self, client: ClientId) -> Tickets {
        self.clients.0[client].words.open(self.host, client)
    }

    /// Frees the word of tickets that have all been taken, or taken back.
    pub fn close_tickets(&mut self, tickets: &Tickets) {
        self.clients.0[tickets.client].words.close(tickets);
    }

    /// Records that a request's id stays in use for a lane, and returns the lane's tickets.
    pub fn open_lane(&mut self, caller: Caller, source: Source) -> Tickets {
        self.clients.0[caller.client].lanes.insert(caller.id, source);
        self.open_tickets(caller.client)
    }

    pub fn close_lane(&mut self, caller: Caller, tickets: &Tickets) {
        self.clients.0[caller.client].lanes.remove(&caller.id);
        self.close_tickets(tickets);
    }
}
