//! The two kinds of word that clients and the daemon race for.

use serde::{Deserialize, Serialize};

use super::RingKey;

/// How many clients one direct ring can tell apart. Each has a number there, its seat.
pub const SEATS: usize = 1 << 11;

/// What a producer finds after the last message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Gate {
    /// It may put here. The ring has every message of the queue.
    Open = 0xffff,
    /// The daemon is putting for someone else, and will soon open the gate again.
    Paused = 0xfffe,
    /// Puts go through the daemon, which may have further messages.
    Diverted = 0xfffd,
    /// The ring has ended, or is damaged.
    Closed = 0xfffc,
}

/// An entry of the order. From the top: 16 bits of the key's number, 32 of a count, and 16 that are
/// the index of a cell or a gate.
#[derive(Clone, Copy, PartialEq)]
pub struct Entry(pub u64);

impl Entry {
    #[inline]
    pub fn message(key: RingKey, count: u32, cell: usize) -> Self {
        Self(key.number << 48 | u64::from(count) << 16 | cell as u64)
    }

    #[inline]
    pub fn end(key: RingKey, count: u32, gate: Gate) -> Self {
        Self::message(key, count, gate as usize)
    }

    #[inline]
    pub fn fits(self, key: RingKey) -> bool {
        self.0 >> 48 == key.number & 0xffff
    }

    #[inline]
    pub fn count(self) -> u32 {
        (self.0 >> 16) as u32
    }

    #[inline]
    pub fn cell(self) -> usize {
        usize::from(self.0 as u16)
    }

    #[inline]
    pub fn gate(self) -> Gate {
        let gates = [Gate::Open, Gate::Paused, Gate::Diverted];
        gates.into_iter().find(|&gate| gate as usize == self.cell()).unwrap_or(Gate::Closed)
    }
}

/// The state of a cell. From the top: 32 bits of its *mark*, 16 that count the claims ever made on
/// it, 11 of the seat that has it, and the flags. A cell without flags is free.
///
/// The mark is one more than the count of the last message that was taken from the cell. It only
/// grows, so it tells for good whether a message that the order has in this cell has been taken.
#[derive(Clone, Copy, PartialEq)]
pub struct State(pub u64);

pub const LOANED: u64 = 1;
/// It has a message, or is being written.
pub const FULL: u64 = 2;
pub const CLAIMED: u64 = 4;
pub const VIEWED: u64 = 8;
pub const FROZEN: u64 = 16;
const FLAGS: u64 = 31;
const SEAT_SHIFT: u32 = 5;
const ONE_CLAIM: u64 = 1 << 16;

/// Each opening starts its marks elsewhere, so that a client which stalls between reading a state
/// and swapping it does not find the same one in a later opening.
#[inline]
fn first_mark(key: RingKey) -> u32 {
    (key.number as u32).wrapping_mul(0x9e37_79b1)
}

impl State {
    #[inline]
    pub fn new(key: RingKey, mark: u32, flags: u64) -> Self {
        Self(u64::from(mark.wrapping_add(first_mark(key))) << 32 | flags)
    }

    #[inline]
    pub fn mark(self, key: RingKey) -> u32 {
        ((self.0 >> 32) as u32).wrapping_sub(first_mark(key))
    }

    #[inline]
    pub fn claims(self) -> u16 {
        (self.0 >> 16) as u16
    }

    pub fn seat(self) -> u32 {
        (self.0 >> SEAT_SHIFT) as u32 % SEATS as u32
    }

    #[inline]
    pub fn flags(self) -> u64 {
        self.0 & FLAGS
    }

    #[inline]
    pub fn has(self, flag: u64) -> bool {
        self.0 & flag != 0
    }

    #[inline]
    pub fn with(self, flags: u64) -> Self {
        Self(self.0 & !FLAGS | flags)
    }

    #[inline]
    pub fn held_by(self, seat: u32, flags: u64) -> Self {
        Self(self.0 & !(ONE_CLAIM - 1) | u64::from(seat % SEATS as u32) << SEAT_SHIFT | flags)
    }

    /// The state once `seat` has taken message `count`. `None` if it can count no more claims.
    #[inline]
    pub fn taken(self, key: RingKey, count: u32, seat: u32, flags: u64) -> Option<Self> {
        let claims = self.claims().checked_add(u16::from(flags & CLAIMED != 0))?;
        Some(
            Self(Self::new(key, count + 1, 0).0 | (u64::from(claims) * ONE_CLAIM))
                .held_by(seat, flags),
        )
    }
}
