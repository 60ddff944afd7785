//! What the broker knows of one open ring.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use brokerd_protocol::shared::direct::{Gate, RingKey, SHELVES, Span, Watch};
use serde::{Deserialize, Serialize};

use crate::ids::{BlockId, ClientId};
use crate::objects::{LIGHT_COST, Message};
use crate::time::{Clock, Time};

#[derive(Serialize, Deserialize)]
pub struct Ring {
    pub key: RingKey,
    pub(super) opened: Time,
    pub(super) seats: Vec<Seat>,
    pub gate: Gate,
    /// Where its ends were at the last look. The tail stays there unless the gate is open.
    pub span: Span,
    pub(super) watch: Watch,

    /// The broker's messages in it that are not known to be taken, with their counts.
    pub offers: VecDeque<(u32, Message)>,
    pub(super) offered_bytes: u64,
    /// How many offers there have been, and how many of them gets have taken.
    pub(super) offered: u32,
    pub(super) gets: i64,
    /// How many of `offers` have an end that a producer or the disk must hear of at once.
    pub(super) urgent: usize,
    /// None of `offers` expires before this.
    pub(super) first_expiry: Option<Time>,
    /// Parked gets have been told of the messages before this count, at this time.
    pub(super) announced: (u32, Time),

    pub shelves: [Shelf; SHELVES],
    /// The serials that are kept for the producers' messages: the counts of each run of those, and
    /// its first serial.
    pub(super) serials: Vec<(Range<u32>, u64)>,
    /// Every message before this count has a serial.
    pub(super) numbered: u32,
    /// Whether producers are so far ahead of consumers that they must go through the broker.
    pub(super) is_crowded: bool,

    /// The head at the last tidy, and the head and the time of the last look at deadlines.
    pub(super) tidied: Option<u32>,
    pub(super) reviewed: (u32, Time),
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Seat {
    pub client: ClientId,
    /// How long each of its claims may last.
    pub deadline: Option<Duration>,
}

/// The cells that producers have for one size of payload.
#[derive(Default, Serialize, Deserialize)]
pub struct Shelf {
    pub len: usize,
    /// The block of each, which the ring holds. Cells for short payloads have none.
    pub blocks: Vec<BlockId>,
    pub(super) is_complete: bool,
}

impl Ring {
    pub fn new(key: RingKey, opened: Time) -> Self {
        Self {
            key,
            opened,
            seats: Vec::new(),
            gate: Gate::Diverted,
            span: Span::default(),
            watch: Watch::default(),
            offers: VecDeque::new(),
            offered_bytes: 0,
            offered: 0,
            gets: 0,
            urgent: 0,
            first_expiry: None,
            announced: Default::default(),
            shelves: Default::default(),
            serials: Vec::new(),
            numbered: 0,
            is_crowded: false,
            tidied: None,
            reviewed: Default::default(),
        }
    }

    /// A client can have made the number up.
    pub fn seat(&self, number: u32) -> Option<Seat> {
        self.seats.get(number as usize).copied()
    }

    /// How many messages wait in it.
    pub fn len(&self) -> u32 {
        self.span.tail - self.span.head
    }

    /// How many of those the broker has not offered.
    #[inline]
    pub(super) fn unseen(&self) -> u64 {
        u64::from(self.len()).saturating_sub(self.offers.len() as u64)
    }

    /// How many messages producers have put in it.
    pub(super) fn direct_puts(&self) -> u64 {
        self.span.tail.saturating_sub(self.offered).into()
    }

    pub fn shelf_lens(&self) -> [usize; SHELVES] {
        self.shelves.each_ref().map(|shelf| shelf.len)
    }

    /// What is set aside, so that the message of every cell fits the budget at the closing.
    pub fn cost(&self) -> u64 {
        self.shelves.iter().map(|shelf| shelf.len as u64 * LIGHT_COST).sum()
    }

    /// Keeps serials for what producers have put, so that the broker's next messages come after it.
    pub(super) fn keep_serials(&mut self, clock: &mut Clock) {
        let run = std::mem::replace(&mut self.numbered, self.span.tail)..self.span.tail;
        if !run.is_empty() {
            let first = clock.serial() + 1;
            clock.skip_serials(clock.serial() + run.len() as u64);
            self.serials.push((run, first));
        }
    }

    /// The serial that has been kept for a producer's message, unless its count is made up.
    pub fn serial_of(&self, count: u32) -> Option<u64> {
        let (run, first) =
            self.serials.get(self.serials.partition_point(|it| it.0.end <= count))?;
        Some(first + u64::from(count.checked_sub(run.start)?))
    }
}
