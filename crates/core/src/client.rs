//! Clients: what each one has, and what happens to it when the client goes.

use std::collections::{BTreeMap, BTreeSet};

use brokerd_protocol::error;
use serde::{Deserialize, Serialize};

use super::access::{Access, Payer};
use super::calls::Account;
use super::flow::Claim;
use super::holds::{Held, Holding};
use super::lookup::Lookup;
use super::memory::Stock;
use super::table::{ClientId, QueueId};
use super::tickets::Words;
use super::waiting::Waiting;
use super::{Broker, Host, Result, State, Time};

/// What the host knows about a client.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Peer {
    pub name: String,
    pub pid: u32,
    pub uid: u32,
    /// Whether it maps the arena.
    pub mapped: bool,
    /// Whether it has rings and words.
    pub rings: bool,
}

/// Whom to answer, and under which id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Caller {
    pub client: ClientId,
    pub id: u64,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Client {
    pub peer: Peer,
    pub access: Access,
    pub payer: Option<Payer>,
    /// What people and the protocol know it by.
    pub number: u64,
    pub since: Time,
    pub connected: bool,
    /// It stands for a forked child, which needs all that it holds for as long as it lives.
    pub is_pin: bool,
    pub holds: Lookup<Held, Holding>,
    pub claims: Lookup<u64, Claim>,
    pub producers: BTreeMap<u64, QueueId>,
    pub waiting: BTreeMap<u64, Waiting>,
    pub waiting_bytes: usize,
    pub words: Words,
    /// The queues of its lanes, by request.
    pub lanes: BTreeMap<u64, QueueId>,
    pub lanes_ahead: usize,
    pub credits: BTreeSet<QueueId>,
    /// Its blocks loaned ahead, by size.
    pub stocks: BTreeMap<u64, Stock>,
    pub calls: Account,
}

impl Client {
    /// How messages to people refer to it.
    pub fn label(&self) -> String {
        format!("client {:?} (pid {})", self.peer.name, self.peer.pid)
    }
}

impl State {
    /// Every claim, with its client and its number.
    pub(super) fn claims(&self) -> impl Iterator<Item = (ClientId, u64, &Claim)> {
        self.clients.iter().flat_map(|(id, client)| {
            client.claims.iter().map(move |(&number, claim)| (id, number, claim))
        })
    }
}

impl<H: Host> Broker<H> {
    /// Admits a client, and returns its id and the number to tell it.
    pub fn connect(&mut self, peer: Peer, now: Time) -> (ClientId, u64) {
        let number = self.state.next_serial();
        let payer = self.state.memory.accounts.open(peer.uid);
        let client =
            Client { peer, payer, number, since: now, connected: true, ..Client::default() };
        (self.state.clients.insert(client), number)
    }

    /// How messages to people refer to a client.
    pub fn label(&self, id: ClientId) -> String {
        self.state.clients[id].label()
    }

    /// Passes a client's work on to others. Its last request must have been handled.
    ///
    /// Returns whether it lingers: it may still have views, so it keeps its blocks until the host
    /// says that it is [`unmapped`](Self::unmapped).
    pub fn disconnect(&mut self, id: ClientId) -> bool {
        self.state.clients[id].connected = false;
        self.cancel_all(id);
        self.end_calls_of(id);
        self.close_direct_rings_of(id);
        self.close_lanes_of(id);
        self.drop_credits_of(id);
        self.take_back_stocks(id, |_| true);
        self.fail_claims_of(id);
        self.lose_producers_of(id);
        self.lose_workers_of(id);

        let client = &self.state.clients[id];
        let (mapped, is_pin) = (client.peer.mapped, client.is_pin);
        if !is_pin {
            self.release_all(id, |held| !matches!(held, Held::Object(_)));
        }
        let has_views = is_pin || !self.state.clients[id].holds.is_empty();
        let lingers = mapped && (has_views || self.state.direct_rings.awaits(id));
        if !lingers {
            self.unmapped(id);
        }
        lingers
    }

    /// Forgets a disconnected client, whose mappings are gone.
    pub fn unmapped(&mut self, id: ClientId) {
        self.release_all(id, |_| true);
        self.state.direct_rings.release(id, |_| true);
        self.state.direct_rings.former_users.remove(&id);
        self.state.memory.accounts.close(self.state.clients[id].payer);
        self.state.clients.remove(id);
        self.plan_tidy();
    }

    /// Gives `id` all that client `number` holds.
    pub(super) fn pin(&mut self, id: ClientId, number: u64) -> Result<()> {
        let peer = &self.state.clients[id].peer;
        let same_process =
            |other: &Client| (other.peer.pid, other.peer.uid) == (peer.pid, peer.uid);
        let (source, _) = (self.state.clients.iter())
            .find(|(_, other)| other.number == number && same_process(other))
            .ok_or_else(|| error!(Stale, "this process has no client {number}"))?;
        self.settle_client(source);
        for held in self.state.clients[source].holds.keys().copied().collect::<Vec<_>>() {
            self.hold(id, held);
        }
        self.state.clients[id].is_pin = true;
        Ok(())
    }

    /// Catches up with the tickets that a client has taken without a word.
    pub(super) fn settle_client(&mut self, id: ClientId) {
        self.settle_stocks(id);
        self.settle_lanes_of(id);
        self.settle_offers_to(id);
    }
}
