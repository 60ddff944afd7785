//! Clients: who is connected, and which of their requests have not been answered.

mod env;
mod tickets;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Index;
use std::time::Duration;

use brokerd_handover::{self as record, Kind, Record};
use brokerd_protocol::error;
use brokerd_protocol::limits::{MAX_WAITING_BYTES, MAX_WAITING_REQUESTS};
use serde::{Deserialize, Serialize};

pub use self::env::Env;
pub use self::tickets::Tickets;
use self::tickets::Words;
use crate::Result;
use crate::ids::{Caller, ClientId, QueueId, ServiceId, WaitId};
use crate::table::Table;
use crate::time::{Clock, Time, Timer};

/// What the host knows about a client.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Peer {
    pub name: String,
    pub pid: u32,
    pub uid: u32,
    /// Whether it maps the arena.
    pub mapped: bool,
    /// Whether it has rings, and words for tickets.
    pub rings: bool,
}

pub use brokerd_handover::Access;

/// What a parked request waits for, which tells the part that has the rest of it.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Awaits {
    Room(QueueId),
    Messages(QueueId),
    Join(QueueId),
    Producers(QueueId),
    /// It has had its effect, and only its answer waits for the change with this number.
    Disk(u64),
    Memory,
    /// Memory for the request of a call.
    CallMemory,
    Requests(ServiceId),
    Refs(WaitId),
}

/// Where the offers in a lane come from.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Source {
    Queue(QueueId),
    Service(ServiceId),
}

#[derive(Serialize, Deserialize)]
pub struct Parked {
    pub awaits: Awaits,
    pub deadline: Option<Time>,
    /// Its timeout is zero.
    is_try: bool,
    bytes: usize,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Client {
    pub peer: Peer,
    pub access: Access,
    /// What people and the protocol know it by.
    pub number: u64,
    pub since: Time,
    /// False once it has hung up. It lingers for as long as it may have views.
    pub is_connected: bool,
    /// How many threads its program has beside one, as far as it has said.
    pub other_threads: u32,
    /// The requests that wait, by their ids.
    pub parked: BTreeMap<u64, Parked>,
    /// The requests that have been answered with offers, by their ids.
    pub lanes: BTreeMap<u64, Source>,
    parked_bytes: usize,
    words: Words,
}

impl fmt::Display for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "client {:?} (pid {})", self.peer.name, self.peer.pid)
    }
}

/// Other parts may read a [`Client`], and change one only through these methods.
#[derive(Default, Serialize, Deserialize)]
pub struct Clients(Table<ClientId, Client>);

impl Index<ClientId> for Clients {
    type Output = Client;

    #[inline]
    fn index(&self, id: ClientId) -> &Client {
        &self.0[id]
    }
}

impl Clients {
    pub fn all(&self) -> &Table<ClientId, Client> {
        &self.0
    }

    pub fn set_threads(&mut self, id: ClientId, count: u32) {
        self.0[id].other_threads = count.saturating_sub(1);
    }

    pub fn connect(&mut self, peer: Peer, access: Access, number: u64, since: Time) -> ClientId {
        let client = Client { peer, access, number, since, ..Client::default() };
        self.0.insert(Client { is_connected: true, ..client })
    }

    pub fn disconnect(&mut self, id: ClientId) {
        self.0[id].is_connected = false;
    }

    /// From now on it uses only its socket.
    pub fn leave_rings(&mut self, id: ClientId) {
        self.0[id].peer.rings = false;
    }

    pub fn remove(&mut self, id: ClientId) {
        self.0.remove(id);
    }

    /// Unlike most methods, this takes an id that may be stale.
    pub fn is_connected(&self, id: ClientId) -> bool {
        self.0.get(id).is_some_and(|client| client.is_connected)
    }

    /// Refuses a client that may not add messages or end a queue's life.
    pub fn check_member(&self, id: ClientId) -> Result<()> {
        match self[id].access {
            Access::Member => Ok(()),
            Access::Reader => Err(error!(
                Denied,
                "user {} is a reader in this namespace, and may only consume; list it under \
                 `users` in the daemon's config",
                self[id].peer.uid
            )),
            Access::Monitor => Err(error!(
                Denied,
                "user {} is a monitor in this namespace, and may only ask for reports; list it \
                 under `readers` or `users` in the daemon's config",
                self[id].peer.uid
            )),
            Access::PinOnly => {
                Err(error!(Limit, "this connection is over max_connections, and may only pin"))
            }
        }
    }

    /// Records that a request waits. `bytes` is about how much of the daemon's memory it occupies.
    pub fn park(
        &mut self,
        clock: &mut Clock,
        caller: Caller,
        awaits: Awaits,
        timeout: Option<Duration>,
        bytes: usize,
    ) -> Result<()> {
        let (client, id) = (&mut self.0[caller.client], caller.id);
        if id == 0 || client.parked.contains_key(&id) || client.lanes.contains_key(&id) {
            let advice = "a request that may wait needs its own";
            return Err(error!(Invalid, "id {id} is 0 or in use; {advice}"));
        }
        if client.parked.len() + client.lanes.len() >= MAX_WAITING_REQUESTS
            || client.parked_bytes + bytes > MAX_WAITING_BYTES
        {
            return Err(error!(
                Limit,
                "this client is at its limit of {MAX_WAITING_REQUESTS} waiting requests or \
                 {MAX_WAITING_BYTES} bytes in them; let some finish, or use another connection"
            ));
        }
        let (mut deadline, due) = (None, timeout.map(|timeout| clock.now() + timeout));
        clock.plan(&mut deadline, due, Timer::Request(caller));
        client.parked.insert(
            id,
            Parked { awaits, deadline, is_try: timeout == Some(Duration::ZERO), bytes },
        );
        client.parked_bytes += bytes;
        Ok(())
    }

    /// What a request waits for, if it still does.
    pub fn awaits(&self, caller: Caller) -> Option<Awaits> {
        Some(self.0.get(caller.client)?.parked.get(&caller.id)?.awaits)
    }

    pub fn parked_by(&self, client: ClientId) -> Vec<(Caller, Awaits)> {
        self[client].parked.iter().map(|(&id, it)| (Caller { client, id }, it.awaits)).collect()
    }

    pub fn deadline(&self, caller: Caller) -> Option<Time> {
        self[caller.client].parked.get(&caller.id)?.deadline
    }

    /// The first of a client's lanes with an id above `after`.
    pub fn next_lane(&self, client: ClientId, after: u64) -> Option<(u64, Source)> {
        let mut later = self[client].lanes.range(after.checked_add(1)?..);
        later.next().map(|(&id, &source)| (id, source))
    }

    pub fn export(&self, write: &mut dyn FnMut(Record<'_>)) {
        write(Record::Numbering(Kind::Clients, self.0.numbering()));
        for (ClientId(id), client) in self.0.iter() {
            let &Client { access, number, is_connected, since: Time(since), .. } = client;
            let Peer { ref name, pid, uid, mapped, rings } = client.peer;
            let next_ticket = rings.then_some(client.words.fresh_count);
            write(Record::Client(record::Client {
                id,
                number,
                name,
                pid,
                uid,
                access,
                since,
                is_connected,
                mapped,
                next_ticket,
                other_threads: client.other_threads,
            }));
        }
    }

    pub fn import(&mut self, record: &Record<'_>) {
        match *record {
            Record::Numbering(Kind::Clients, ref keys) => self.0 = Table::numbered(keys),
            Record::Client(ref it @ record::Client { pid, uid, mapped, access, number, .. }) => {
                let (name, rings) = (it.name.into(), it.next_ticket.is_some());
                let (peer, since) = (Peer { name, pid, uid, mapped, rings }, Time(it.since));
                let mut client = Client { peer, access, number, since, ..Client::default() };
                (client.is_connected, client.other_threads) = (it.is_connected, it.other_threads);
                client.words.fresh_count = it.next_ticket.unwrap_or(0);
                self.0.restore(ClientId(it.id), client);
            }
            Record::End => self.0.reopen(),
            _ => {}
        }
    }
}
