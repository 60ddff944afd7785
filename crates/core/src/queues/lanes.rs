//! Lanes: how anything reaches a consumer that has rings, from a queue or from a service.
//!
//! A request is answered with a lane of *offers*. Each becomes the consumer's only when that takes
//! its ticket. So a consumer that gives up, stops or dies before then has cost nothing.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Deref;
use std::time::Duration;

use brokerd_protocol::Ticket;
use serde::{Deserialize, Serialize};

use crate::clients::{Env, Source, Tickets};
use crate::ids::{Caller, ClientId};
use crate::time::Time;

/// How long an offer may at first lie untaken while another consumer waits.
const FIRST_GRACE: Duration = Duration::from_millis(20);

#[derive(Serialize, Deserialize)]
pub struct Lane<K, T> {
    /// The request that opened it, and what that asked for.
    pub caller: Caller,
    pub terms: K,
    /// Those that are not known to be taken, oldest first.
    pub offers: VecDeque<T>,
    pub opened: Time,
    pub tickets: Tickets,
}

/// The lanes of one queue or service, oldest first. Methods name one by its position.
#[derive(Serialize, Deserialize)]
pub struct Lanes<K, T> {
    open: Vec<Lane<K, T>>,
    grace: Duration,
    /// Who has let an offer lie for longer than the grace, since one was last taken.
    late: BTreeSet<ClientId>,
}

impl<K, T> Default for Lanes<K, T> {
    fn default() -> Self {
        Self { open: Vec::new(), grace: FIRST_GRACE, late: BTreeSet::new() }
    }
}

impl<K, T> Deref for Lanes<K, T> {
    type Target = [Lane<K, T>];

    fn deref(&self) -> &Self::Target {
        &self.open
    }
}

impl<K, T> Lanes<K, T> {
    pub fn open(&mut self, env: &mut Env, from: Source, to: Caller, terms: K) -> usize {
        let (tickets, offers) = (env.open_lane(to, from), VecDeque::new());
        self.open.push(Lane { caller: to, terms, offers, opened: env.now(), tickets });
        self.open.len() - 1
    }

    pub fn position(&self, caller: Caller) -> Option<usize> {
        self.open.iter().position(|lane| lane.caller == caller)
    }

    /// Adds an offer, which the consumer must be sent with the ticket that this returns.
    #[inline]
    pub fn offer(&mut self, position: usize, offer: T) -> (Ticket, &T) {
        let Lane { offers, tickets, .. } = &mut self.open[position];
        offers.push_back(offer);
        (tickets.issue(1), &offers[offers.len() - 1])
    }

    /// How many more offers have been taken, each of which must then be [popped](Self::pop).
    pub fn poll(&mut self, env: &mut Env, position: usize) -> u64 {
        let lane = &mut self.open[position];
        let taken = if lane.offers.is_empty() { 0 } else { lane.tickets.poll(env.host) };
        self.note_taken(taken)
    }

    /// Like [`poll`](Self::poll), but none of the rest can be taken any more.
    pub fn take_back(&mut self, env: &mut Env, position: usize) -> u64 {
        let taken = self.open[position].tickets.take_back(env.host);
        self.note_taken(taken)
    }

    fn note_taken(&mut self, taken: u64) -> u64 {
        if taken > 0 {
            self.grace = FIRST_GRACE;
            self.late.clear();
        }
        taken
    }

    #[inline]
    pub fn pop(&mut self, position: usize) -> T {
        self.open[position].offers.pop_front().expect("a ticket has its offer")
    }

    /// Ends a lane whose offers have all been taken or taken back, and returns it with the latter.
    pub fn close(&mut self, env: &mut Env, position: usize) -> Lane<K, T> {
        let lane = self.open.remove(position);
        env.close_lane(lane.caller, &lane.tickets);
        lane
    }

    /// For when others wait: the lanes that lie untaken, as a stopped process leaves them, and
    /// must be taken back. If there are none, when to look again.
    pub fn find_stalled(&mut self, now: Time) -> Result<Vec<Caller>, Option<Time>> {
        let stalled = self.open.iter().take_while(|lane| lane.opened + self.grace <= now);
        let stalled: Vec<Caller> = stalled.map(|lane| lane.caller).collect();
        self.late.extend(stalled.iter().map(|caller| caller.client));
        let next_due = || self.open.first().map(|oldest| oldest.opened + self.grace);
        if stalled.is_empty() { Err(next_due()) } else { Ok(stalled) }
    }

    /// The other requests of such a consumer would most likely leave an offer lying too.
    pub fn is_late(&self, consumer: ClientId) -> bool {
        self.late.contains(&consumer)
    }

    /// A late consumer that asks again was only slow. Such ones must not rob each other for ever.
    pub fn note_request(&mut self, consumer: ClientId) {
        if self.is_late(consumer) {
            self.late.clear();
            self.grace = self.grace.saturating_mul(2);
        }
    }
}
