//! Where the parts write their records for a [handover](brokerd_handover).

use std::time::Duration;

use brokerd_handover::{self as record, Record};
use brokerd_protocol::wire::PREFIX_BYTES;
use brokerd_protocol::{Handle, Request};

use crate::clients::Clients;
use crate::ids::{Caller, ClientId, Held};
use crate::time::Time;

pub struct Export<'a> {
    pub clients: &'a Clients,
    pub now: Time,
    pub write: &'a mut dyn FnMut(Record<'_>),
}

impl Export<'_> {
    pub fn record(&mut self, record: Record<'_>) {
        (self.write)(record);
    }

    /// What is left of a parked request's timeout.
    pub fn timeout(&self, caller: Caller) -> Option<Duration> {
        self.clients.deadline(caller).map(|deadline| deadline - self.now)
    }

    /// Has the next daemon make a parked request anew. It must not have had any effect yet.
    pub fn request(&mut self, caller: Caller, request: Request<'_>) {
        let mut frame = Vec::new();
        request.encode(caller.id, &mut frame);
        let (client, frame) = (caller.client.0, &frame[PREFIX_BYTES..]);
        self.record(Record::Request(record::Request { client, frame }));
    }
}

impl Held {
    pub fn import(handle: u64) -> Self {
        Self::from_handle(Handle(handle)).expect("a record has only real handles")
    }
}

impl From<Caller> for record::Caller {
    fn from(Caller { client, id }: Caller) -> Self {
        Self { client: client.0, id }
    }
}

impl From<record::Caller> for Caller {
    fn from(record::Caller { client, id }: record::Caller) -> Self {
        Self { client: ClientId(client), id }
    }
}
