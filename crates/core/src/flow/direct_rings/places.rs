//! Which of the arena's places for direct rings are in use, and by whom.

use std::collections::BTreeSet;

use brokerd_protocol::limits::MAX_DIRECT_RINGS;
use brokerd_protocol::shared::direct::RingKey;
use serde::{Deserialize, Serialize};

use crate::message::MESSAGE_COST;
use crate::table::{ClientId, QueueId};
use crate::{Broker, Host, Time};

/// What is set aside for each slot, so that its message always fits the budget when it comes back.
pub fn slot_cost(width: u64) -> u64 {
    MESSAGE_COST + width
}

#[derive(Default, Serialize, Deserialize)]
pub struct DirectRings {
    pub(super) places: Vec<Use>,
    openings: u64,
    /// Clients that have left the rings in an upgrade. One may have been stopped in the middle of a
    /// put, and goes on by the old layout. So no direct ring opens until they are all unmapped.
    #[serde(default)]
    pub former_users: BTreeSet<ClientId>,
}

/// What one of the places for direct rings is doing.
#[derive(Serialize, Deserialize)]
pub enum Use {
    Open(Opening),
    /// It cannot be used again while these producers may still write to it.
    Closed {
        number: u64,
        writers: Vec<ClientId>,
    },
    /// It has given its pages back.
    Clear,
    /// The arena has no room for it.
    Absent,
}

#[derive(Serialize, Deserialize)]
pub struct Opening {
    pub queue: QueueId,
    pub key: RingKey,
    pub(super) holds_all: bool,
    /// Whether it is only for the [front](super::front) of its queue.
    pub is_front: bool,
    /// By seat.
    pub(super) members: Vec<ClientId>,
    pub(super) opened: Time,
    /// How many messages had been taken at the last tidy.
    pub(super) taken: Option<u64>,
}

impl Opening {
    pub fn cost(&self) -> u64 {
        // The messages of a front are still on the books.
        if self.is_front { 0 } else { u64::from(self.key.room) * slot_cost(self.key.width.into()) }
    }
}

impl<H: Host> Broker<H> {
    /// For a new broker: has it use only the last `count` places.
    pub fn limit_direct_rings(&mut self, count: usize) {
        self.state.direct_rings.places = (count..MAX_DIRECT_RINGS).map(|_| Use::Absent).collect();
    }
}

impl DirectRings {
    pub fn open(&self) -> impl Iterator<Item = &Opening> {
        self.places.iter().filter_map(|place| match place {
            Use::Open(direct) => Some(direct),
            _ => None,
        })
    }

    pub(super) fn queues(&self, chosen: impl Fn(&Opening) -> bool) -> Vec<QueueId> {
        self.open().filter(|direct| chosen(direct)).map(|direct| direct.queue).collect()
    }

    pub(super) fn is_front(&self, key: RingKey) -> bool {
        matches!(&self.places[key.place as usize], Use::Open(direct) if direct.is_front)
    }

    pub(super) fn next_key(&mut self, place: usize, room: u64, width: u64) -> RingKey {
        self.openings += 1;
        RingKey {
            place: place as u32,
            number: self.openings,
            room: room as u32,
            width: width as u32,
        }
    }

    /// One that still has its pages, if there is such a one.
    pub(super) fn vacant_place(&mut self) -> Option<usize> {
        if !self.former_users.is_empty() {
            return None;
        }
        let is_warm = |it: &Use| matches!(it, Use::Closed { writers, .. } if writers.is_empty());
        let is_clear = |it: &Use| matches!(it, Use::Clear);
        if self.places.len() < MAX_DIRECT_RINGS && !self.places.iter().any(is_clear) {
            self.places.push(Use::Clear);
        }
        self.places.iter().position(is_warm).or_else(|| self.places.iter().position(is_clear))
    }

    /// Whether a client may still be writing to a direct ring that has been closed.
    pub fn awaits(&self, client: ClientId) -> bool {
        let awaits =
            |it: &Use| matches!(it, Use::Closed { writers, .. } if writers.contains(&client));
        self.former_users.contains(&client) || self.places.iter().any(awaits)
    }

    /// A client writes no more to the closed direct rings whose numbers `chosen` picks.
    pub fn release(&mut self, client: ClientId, chosen: impl Fn(u64) -> bool) {
        for place in &mut self.places {
            if let Use::Closed { number, writers } = place
                && chosen(*number)
            {
                writers.retain(|&writer| writer != client);
            }
        }
    }
}
