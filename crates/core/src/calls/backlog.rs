//! The requests that wait for a handler. Their callers take turns, so a flood delays no other.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::window::Interest;
use crate::ids::{CallId, ClientId};

/// A request, by the interest in it and then by age.
pub type Entry = (Interest, u64, CallId);

/// One caller's requests.
#[derive(Serialize, Deserialize)]
struct Waiting {
    /// When it formed or was last served, as a serial number.
    turn: u64,
    entries: BTreeSet<Entry>,
}

/// A request that could go next. The smallest should.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Candidate {
    round: usize,
    turn: u64,
    serial: u64,
    pub call: CallId,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Backlog {
    callers: BTreeMap<ClientId, Waiting>,
}

impl Backlog {
    pub fn insert(&mut self, client: ClientId, entry: Entry) {
        let first = || Waiting { turn: entry.1, entries: BTreeSet::new() };
        self.callers.entry(client).or_insert_with(first).entries.insert(entry);
    }

    pub fn remove(&mut self, client: ClientId, entry: &Entry) {
        if let Some(waiting) = self.callers.get_mut(&client)
            && waiting.entries.remove(entry)
            && waiting.entries.is_empty()
        {
            self.callers.remove(&client);
        }
    }

    /// Sends a caller to the back of the round.
    pub fn end_turn(&mut self, client: ClientId, serial: u64) {
        if let Some(waiting) = self.callers.get_mut(&client) {
            waiting.turn = serial;
        }
    }

    pub fn calls(&self) -> impl Iterator<Item = CallId> {
        self.callers.values().flat_map(|waiting| &waiting.entries).map(|&(_, _, call)| call)
    }

    /// Adds the `count` oldest requests of each caller, of those that `admits` lets through.
    pub fn nominate(
        &self,
        count: usize,
        mut admits: impl FnMut(ClientId, Interest) -> bool,
        candidates: &mut Vec<Candidate>,
    ) {
        for (&client, Waiting { turn, entries }) in &self.callers {
            let first = candidates.len();
            for interest in Interest::ALL {
                let from = entries.range((interest, 0, CallId(0))..);
                let mut alike = from.take_while(|entry| entry.0 == interest).take(count).peekable();
                if alike.peek().is_some() && admits(client, interest) {
                    let candidate = |&(_, serial, call): &Entry| Candidate {
                        round: 0,
                        turn: *turn,
                        serial,
                        call,
                    };
                    candidates.extend(alike.map(candidate));
                }
            }
            candidates[first..].sort_unstable();
            for (round, candidate) in candidates[first..].iter_mut().enumerate() {
                candidate.round = round;
            }
        }
    }
}
