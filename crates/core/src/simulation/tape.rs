//! All that went into a run's broker, so that it can be played into a real namespace.

use std::fmt::Debug;
use std::sync::Arc;

use brokerd_protocol::Ticket;
use brokerd_protocol::limits::CONGESTION_BYTES;
use brokerd_protocol::shared::direct::{DirectRing, RingKey};

use crate::simulation::rig::Rig;
use crate::{ClientId, Peer, Stored, Time, Transferred};

/// One thing that a client or the daemon's loop does.
#[derive(Clone)]
pub enum Move {
    Connect(ClientId, Peer, Time),
    /// Frames that are applied in one go.
    Send(ClientId, Vec<Vec<u8>>, Time),
    /// The client tries to take so many tickets.
    Take(ClientId, Ticket, u64),
    /// A client takes a step at a direct ring, and says how that has ended.
    AtRing(RingKey, Arc<dyn Fn(&DirectRing) -> String + Send + Sync>),
    /// The client sets one of its words.
    Scribble(ClientId, usize, u64),
    /// A client writes into a loan, from this offset of the arena.
    Fill(u64, Vec<u8>),
    /// The client stops reading, or goes on.
    Stall(ClientId, bool),
    Flush(Time),
    /// The daemon is replaced.
    HandOver(Time),
    /// The oldest trim is done.
    Trimmed,
    /// The broker may spill so much.
    SpillSize(u64),
    Transferred(Transferred),
    /// The broker is given an empty disk.
    Mount,
    Stored(Stored),
    HangUp(ClientId),
    Unmap(ClientId),
    /// The config declares a queue of this name.
    Declare(&'static str),
    /// The client is dropped for a fault.
    Expel(ClientId),
    AnswerRestarts(ClientId),
}

impl Move {
    pub fn at_ring<T: Debug>(
        key: RingKey,
        step: impl Fn(&DirectRing) -> T + Send + Sync + 'static,
    ) -> Self {
        Self::AtRing(key, Arc::new(move |ring| format!("{:?}", step(ring))))
    }
}

#[derive(Clone, Default)]
pub struct Tape {
    pub budget: u64,
    pub seed: u64,
    pub start: Time,
    pub moves: Vec<Move>,
    /// The broker's state after the last move.
    pub end: Vec<u8>,
    /// Whether a real host might have found a client congested, which the fake one never does.
    pub may_congest: bool,
    unflushed_bytes: usize,
}

impl Tape {
    pub fn new(budget: u64, seed: u64, start: Time) -> Self {
        Self { budget, seed, start, ..Self::default() }
    }

    pub fn push(&mut self, next: Move) {
        match (self.moves.last_mut(), next) {
            (Some(Move::Send(client, frames, time)), Move::Send(same, more, then))
                if (*client, *time) == (same, then) =>
            {
                frames.extend(more);
            }
            (_, next) => {
                if matches!(next, Move::Flush(_)) {
                    self.unflushed_bytes = 0;
                }
                self.moves.push(next);
            }
        }
    }

    pub(super) fn count_output(&mut self, len: usize) {
        self.unflushed_bytes += len;
        self.may_congest |= self.unflushed_bytes > CONGESTION_BYTES;
    }

    /// What a broker's host has recorded.
    pub(super) fn of(broker: Rig) -> Self {
        let end = postcard::to_stdvec(&broker.state).expect("the state serializes");
        Self { end, ..broker.host.tape.expect("the run was recorded").into_inner() }
    }
}
