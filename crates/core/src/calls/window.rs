//! Flow control: how much a handler may send before its caller has read it.
//!
//! A handler holds *room* for each call, in items and bytes. Room given ahead of any asking keeps a
//! steady stream free of round trips; it grows with the stream, and may fill half of what a caller
//! is allowed. Beyond that a handler asks for each response, before it takes any of the arena.
//!
//! A caller at its limit may still be waiting for one stream while it ignores the rest. Such a
//! stream gets one response at a time, on an overdraft.

use std::collections::VecDeque;

use brokerd_handover as record;
use brokerd_protocol::calls::{CALLER_ITEMS, STREAM_ITEMS, Terms, caller_bytes};
use serde::{Deserialize, Serialize};

use crate::ids::Held;
use crate::objects::{Load, MESSAGE_COST};

/// The room with which a stream starts.
const FIRST_ROOM: Load = Load { items: 16, bytes: 64 << 10 };

/// How keen a caller is on the next response of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Interest {
    None,
    /// It reads this call among others, as responses come.
    Eager,
    /// It waits for this very call. That has an overdraft of its own, because the reader of the
    /// eager calls may be the one who waits.
    Waiting,
}

impl Interest {
    pub const ALL: [Self; 3] = [Self::None, Self::Eager, Self::Waiting];
}

/// What all the streams of one caller have been allowed.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Allowance {
    /// Unread responses, and room that handlers hold.
    pub committed: Load,
    /// The bytes of those that are over the limit, by [`Interest`].
    pub overdrafts: [u64; 3],
}

impl Allowance {
    fn has_room(&self, budget: u64) -> bool {
        self.committed.items < CALLER_ITEMS && self.committed.bytes < caller_bytes(budget)
    }

    /// Counts a window that has come from another daemon.
    pub fn add(&mut self, window: &Window) {
        self.committed += window.room;
        self.committed += window.unread();
        if let Some((interest, bytes)) = window.overdrawn {
            self.overdrafts[interest as usize] += bytes;
        }
    }

    /// Whether a call may begin, or send one more response.
    pub fn admits(&self, interest: Interest, budget: u64) -> bool {
        self.has_room(budget)
            || (interest != Interest::None
                && self.overdrafts[interest as usize] < caller_bytes(budget) / 4)
    }
}

/// What came of a look at a stream's room.
#[derive(Default)]
pub struct Grant {
    pub more: Load,
    /// Only the caller's other streams hold this one back.
    pub is_starved: bool,
}

/// The flow of one stream.
#[derive(Default, Serialize, Deserialize)]
pub struct Window {
    limit: Load,
    /// What the handler may still send.
    pub room: Load,
    /// The size of a response for which the handler waits.
    pub need: Option<u64>,
    sent: Load,
    /// The size of each response that is not known to be read.
    unread: VecDeque<u64>,
    unread_bytes: u64,
    /// What those have given the caller to hold, each with the number of its response, from 1.
    pub holds: VecDeque<(u64, Held)>,
    /// What has been sent since a response that asked for a report.
    unreported: Load,
    pub is_eager: bool,
    is_awaited: bool,
    pub overdrawn: Option<(Interest, u64)>,
}

impl Window {
    pub fn new(terms: &Terms<'_>, budget: u64) -> Self {
        let items = terms.max_items.unwrap_or(STREAM_ITEMS).min(CALLER_ITEMS);
        let bytes = terms.max_bytes.unwrap_or(caller_bytes(budget) / 4).min(caller_bytes(budget));
        Self { limit: Load { items, bytes }, is_eager: terms.eager, ..Self::default() }
    }

    pub fn export(&self) -> record::Window {
        let &Self { need, is_eager, is_awaited, .. } = self;
        let [limit, room, sent, unreported] =
            [self.limit, self.room, self.sent, self.unreported].map(|it| (it.items, it.bytes));
        let holds = self.holds.iter().map(|&(number, held)| (number, held.handle().0)).collect();
        let (unread, overdrawn) =
            (self.unread.clone().into(), self.overdrawn.map(|(it, bytes)| (it as usize, bytes)));
        record::Window {
            limit,
            room,
            need,
            sent,
            unread,
            holds,
            unreported,
            is_eager,
            is_awaited,
            overdrawn,
        }
    }

    pub fn import(it: &record::Window) -> Self {
        let &record::Window { need, is_eager, is_awaited, .. } = it;
        let [limit, room, sent, unreported] =
            [it.limit, it.room, it.sent, it.unreported].map(|(items, bytes)| Load { items, bytes });
        let holds =
            it.holds.iter().map(|&(number, handle)| (number, Held::import(handle))).collect();
        let (unread, unread_bytes) = (it.unread.clone().into(), it.unread.iter().sum());
        let overdrawn = it.overdrawn.map(|(interest, bytes)| (Interest::ALL[interest], bytes));
        Self {
            limit,
            room,
            need,
            sent,
            unread,
            unread_bytes,
            holds,
            unreported,
            is_eager,
            is_awaited,
            overdrawn,
        }
    }

    pub fn interest(&self) -> Interest {
        match self.unread.is_empty() {
            true if self.is_awaited => Interest::Waiting,
            true if self.is_eager => Interest::Eager,
            _ => Interest::None,
        }
    }

    pub fn sent(&self) -> u64 {
        self.sent.items
    }

    pub fn unread(&self) -> Load {
        Load { items: self.unread.len() as u64, bytes: self.unread_bytes }
    }

    pub fn covers(&self, bytes: u64) -> bool {
        self.room.items > 0 && self.room.bytes >= bytes
    }

    /// Gives the handler the room that it needs and what it is likely to, as far as it may have it.
    pub fn grant(&mut self, allowance: &mut Allowance, budget: u64) -> Grant {
        let (unread, mut grant) = (self.unread(), Grant::default());
        if unread.items >= self.limit.items || unread.bytes >= self.limit.bytes {
            return grant;
        }
        if let Some(need) = self.need {
            if !allowance.admits(self.interest(), budget) {
                return Grant { is_starved: true, ..grant };
            }
            self.overdraw(allowance, need, budget);
            let (items, bytes) =
                (1u64.saturating_sub(self.room.items), need - self.room.bytes.min(need));
            (grant.more, self.need) = (Load { items, bytes }, None);
        }

        let ahead = |of: fn(Load) -> u64, of_caller: u64| {
            let target = of(self.limit).min(of(FIRST_ROOM).max(of(self.sent).saturating_mul(2)));
            let missing = target.saturating_sub(of(unread) + of(self.room) + of(grant.more));
            let spare = (of_caller / 2).saturating_sub(of(allowance.committed) + of(grant.more));
            let more = missing.min(spare);
            (more, more > 0 && more >= target / 4)
        };
        let (items, many_items) = ahead(|load| load.items, CALLER_ITEMS);
        let (bytes, many_bytes) = ahead(|load| load.bytes, caller_bytes(budget));
        // A little more is not worth a frame.
        if many_items || many_bytes || grant.more != Load::default() {
            grant.more += Load { items, bytes };
        }
        self.room += grant.more;
        allowance.committed += grant.more;
        grant
    }

    fn overdraw(&mut self, allowance: &mut Allowance, bytes: u64, budget: u64) {
        if !allowance.has_room(budget) {
            self.repay(allowance);
            let (interest, bytes) = (self.interest(), bytes + MESSAGE_COST);
            allowance.overdrafts[interest as usize] += bytes;
            self.overdrawn = Some((interest, bytes));
        }
    }

    fn repay(&mut self, allowance: &mut Allowance) {
        if let Some((interest, bytes)) = self.overdrawn.take() {
            allowance.overdrafts[interest as usize] -= bytes;
        }
    }

    /// Uses room for a response, and says whether the caller is to report reading it.
    pub fn spend(&mut self, bytes: u64) -> bool {
        self.room -= Load::one(bytes);
        self.count(bytes);
        let report = self.overdrawn.is_some()
            || self.unreported.items >= self.limit.items / 4
            || self.unreported.bytes >= self.limit.bytes / 4;
        if report {
            self.unreported = Load::default();
        }
        report
    }

    /// Records what the last response gave the caller to hold.
    pub fn note_holds(&mut self, holds: impl Iterator<Item = Held>) {
        self.holds.extend(holds.map(|held| (self.sent.items, held)));
    }

    /// Counts a handler's error, which needs no room, as one more response.
    pub fn spend_on_error(&mut self, allowance: &mut Allowance, bytes: u64, budget: u64) {
        self.overdraw(allowance, bytes, budget);
        allowance.committed += Load::one(bytes);
        self.count(bytes);
    }

    fn count(&mut self, bytes: u64) {
        self.unread.push_back(bytes);
        self.unread_bytes += bytes;
        self.sent += Load::one(bytes);
        self.unreported += Load::one(bytes);
        (self.need, self.is_awaited) = (None, false);
    }

    /// The caller has read this many responses in all.
    pub fn note_read(&mut self, allowance: &mut Allowance, read: u64, waiting: bool) {
        let known = self.sent.items - self.unread.len() as u64;
        let items = read.clamp(known, self.sent.items) - known;
        let bytes = self.unread.drain(..items as usize).sum();
        self.unread_bytes -= bytes;
        self.holds.drain(..self.holds.partition_point(|&(number, _)| number <= read));
        allowance.committed -= Load { items, bytes };
        self.is_awaited = waiting && self.unread.is_empty();
        // A wait that has been given up must not use up what the next one needs.
        if items > 0 || (!waiting && matches!(self.overdrawn, Some((Interest::Waiting, _)))) {
            self.repay(allowance);
        }
    }

    /// Takes back the handler's room.
    pub fn close(&mut self, allowance: &mut Allowance) {
        allowance.committed -= std::mem::take(&mut self.room);
        self.need = None;
        if self.unread.is_empty() {
            self.repay(allowance);
        }
    }
}
