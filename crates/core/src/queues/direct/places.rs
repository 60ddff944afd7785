//! Which of the arena's places for direct rings are in use, and by whom.

use std::collections::BTreeSet;

use brokerd_handover::{self as record, Record};
use brokerd_protocol::limits::MAX_DIRECT_RINGS;
use brokerd_protocol::shared::direct::RingKey;
use serde::{Deserialize, Serialize};

use crate::Host;
use crate::ids::{ClientId, QueueId};

#[derive(Default, Serialize, Deserialize)]
pub struct Places {
    places: Vec<Place>,
    /// How many rings there have been.
    opened: u64,
    /// Clients that have left the rings in an upgrade. One may have been stopped in the middle of a
    /// put, and goes on by the old layout. So no ring opens until they are all unmapped.
    pub former_users: BTreeSet<ClientId>,
}

#[derive(Serialize, Deserialize)]
enum Place {
    Open(QueueId),
    /// It cannot be used again while these producers may still write to the ring with this number.
    Closed {
        number: u64,
        writers: Vec<ClientId>,
    },
    /// It has given its pages back.
    Clear,
    /// The arena has no room for it.
    Absent,
}

impl Place {
    fn is_unused_but_warm(&self) -> bool {
        matches!(self, Self::Closed { writers, .. } if writers.is_empty())
    }
}

impl Places {
    /// The arena has only the last `count` places.
    pub fn new(count: usize) -> Self {
        Self {
            places: (count..MAX_DIRECT_RINGS).map(|_| Place::Absent).collect(),
            ..Self::default()
        }
    }

    /// The queues that have a ring.
    pub fn queues(&self) -> impl Iterator<Item = QueueId> {
        (0..self.places.len() as u32).filter_map(|place| self.queue_at(place))
    }

    pub fn queue_at(&self, place: u32) -> Option<QueueId> {
        if let Some(&Place::Open(id)) = self.places.get(place as usize) { Some(id) } else { None }
    }

    /// Gives a queue a place: one that still has its pages, if there is such a one.
    pub fn open(&mut self, id: QueueId) -> Option<RingKey> {
        if !self.former_users.is_empty() {
            return None;
        }
        let is_clear = |it: &Place| matches!(it, Place::Clear);
        if self.places.len() < MAX_DIRECT_RINGS && !self.places.iter().any(is_clear) {
            self.places.push(Place::Clear);
        }
        let warm = self.places.iter().position(Place::is_unused_but_warm);
        let place = warm.or_else(|| self.places.iter().position(is_clear))?;
        (self.places[place], self.opened) = (Place::Open(id), self.opened + 1);
        Some(RingKey { place: place as u32, number: self.opened })
    }

    /// The `writers` are halfway through a put.
    pub fn close(&mut self, key: RingKey, writers: Vec<ClientId>) {
        self.places[key.place as usize] = Place::Closed { number: key.number, writers };
    }

    pub fn clear_unused(&mut self, host: &mut dyn Host) {
        for (index, place) in (0..).zip(&mut self.places).filter(|it| it.1.is_unused_but_warm()) {
            *place = Place::Clear;
            host.clear_direct_ring(index);
        }
    }

    /// Whether a client may still be writing to a ring that has been closed.
    pub fn awaits(&self, client: ClientId) -> bool {
        let awaits =
            |it: &Place| matches!(it, Place::Closed { writers, .. } if writers.contains(&client));
        self.former_users.contains(&client) || self.places.iter().any(awaits)
    }

    /// A client writes no more to the closed rings whose numbers `chosen` picks.
    pub fn release(&mut self, client: ClientId, chosen: impl Fn(u64) -> bool) {
        for place in &mut self.places {
            if let Place::Closed { number, writers } = place
                && chosen(*number)
            {
                writers.retain(|&writer| writer != client);
            }
        }
    }

    /// All rings must be closed.
    pub fn export(&self) -> Record<'_> {
        let place = |place: &Place| match place {
            Place::Closed { number, writers } => {
                Some((*number, writers.iter().map(|it| it.0).collect()))
            }
            Place::Clear => Some((0, Vec::new())),
            Place::Absent => None,
            Place::Open(_) => panic!("a direct ring has not been taken back"),
        };
        let (opened, places) = (self.opened, self.places.iter().map(place).collect());
        let former_users = self.former_users.iter().map(|it| it.0).collect();
        Record::DirectRings(record::DirectRings { opened, places, former_users })
    }

    pub fn import(record: &record::DirectRings) -> Self {
        let place = |place: &Option<(u64, Vec<u64>)>| match place {
            &Some((number, ref writers)) => {
                Place::Closed { number, writers: writers.iter().copied().map(ClientId).collect() }
            }
            None => Place::Absent,
        };
        let former_users = record.former_users.iter().copied().map(ClientId).collect();
        Self {
            places: record.places.iter().map(place).collect(),
            opened: record.opened,
            former_users,
        }
    }
}
