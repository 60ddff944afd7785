//! The budget, and who gets memory when there is not enough.

mod line;
mod objects;
mod stocks;

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

pub(super) use self::line::Need;
pub(super) use self::objects::{OBJECT_COST, Object};
pub(super) use self::stocks::Stock;
use super::access::{Accounts, Payer};
use super::allocator::Allocator;
use super::message::Message;
use super::{Broker, Extent, Host, Time};

/// What a queue's bookkeeping counts against the budget.
pub(super) const QUEUE_COST: u64 = 1024;

#[derive(Serialize, Deserialize)]
pub(super) struct Memory {
    pub budget: u64,
    pub allocator: Allocator,
    /// What lies outside the arena: bookkeeping, inline payloads, and room promised to credit.
    pub books: u64,
    /// The payload bytes that someone holds.
    pub live: u64,
    /// Those of them in blocks that a client holds.
    pub with_clients: u64,
    /// How much of `used` is handed out ahead, as credit, spare blocks or direct rings.
    pub ahead: u64,
    /// The requests that wait for memory, oldest first.
    pub line: VecDeque<Need>,
    /// The size of a huge block that has been freed since the last flush.
    pub freed_huge: Option<u64>,
    pub accounts: Accounts,
    line_needs_a_look: bool,
    review_is_due: bool,
    quiet_until: Time,
}

impl Memory {
    pub fn new(budget: u64) -> Self {
        Self {
            budget,
            allocator: Allocator::new(budget),
            books: 0,
            live: 0,
            with_clients: 0,
            ahead: 0,
            line: VecDeque::new(),
            freed_huge: None,
            accounts: Accounts::default(),
            line_needs_a_look: false,
            review_is_due: false,
            quiet_until: Time(0),
        }
    }

    pub fn used(&self) -> u64 {
        self.allocator.used() + self.books
    }

    /// How far backlogs may fill the budget. The rest is for queues whose consumers have nothing,
    /// so that an early stage of a pipeline cannot starve a later one.
    pub fn backlog_limit(&self) -> u64 {
        self.budget / 4 * 3
    }

    /// How much more may be handed out ahead: a small share in all, and none while anyone waits.
    pub fn room_ahead(&self) -> u64 {
        if !self.line.is_empty() {
            return 0;
        }
        (self.budget / 16)
            .saturating_sub(self.ahead)
            .min(self.backlog_limit().saturating_sub(self.used()))
    }

    /// The same, within one client's limits.
    pub fn room_ahead_for(&self, payer: Option<Payer>) -> u64 {
        self.room_ahead().min(self.accounts.room_ahead(payer))
    }

    /// Counts room outside the arena that is handed out ahead.
    pub fn set_aside(&mut self, cost: u64) {
        self.books += cost;
        self.ahead += cost;
    }

    /// Undoes [`set_aside`](Self::set_aside).
    #[inline]
    pub fn take_back(&mut self, cost: u64) {
        self.ahead -= cost;
        self.refund(cost);
    }

    #[inline]
    pub fn refund(&mut self, cost: u64) {
        self.books -= cost;
        self.note_change();
    }

    /// Something has happened that may let a waiting request through.
    #[inline]
    pub fn note_change(&mut self) {
        self.line_needs_a_look = !self.line.is_empty();
    }

    pub fn take_change(&mut self) -> bool {
        std::mem::take(&mut self.line_needs_a_look)
    }

    #[inline]
    pub fn charge_message(&mut self, message: &Message) {
        self.books += message.cost();
        self.accounts.charge(message.payer, message.cost());
        self.live += message.inline_len() as u64;
    }

    #[inline]
    pub fn refund_message(&mut self, message: &Message) {
        self.refund(message.cost());
        self.accounts.refund(message.payer, message.cost());
        self.live -= message.inline_len() as u64;
    }
}

impl<H: Host> Broker<H> {
    /// The host has given back the pages of an extent that it was asked to [trim](Host::trim).
    pub fn trimmed(&mut self, extent: Extent) {
        self.state.memory.allocator.trimmed(extent);
        self.state.memory.note_change();
    }

    /// Gives back `len` warm bytes.
    pub(super) fn trim(&mut self, len: u64) {
        let allocator = &mut self.state.memory.allocator;
        let kept = allocator.warm().saturating_sub(len);
        while let Some(extent) = allocator.start_trim(allocator.warm().saturating_sub(kept)) {
            self.host.trim(extent);
        }
    }

    /// Free pages that are still in memory may only fill what the budget has left.
    pub(super) fn trim_to_budget(&mut self) {
        let memory = &self.state.memory;
        self.trim((memory.used() + memory.allocator.warm()).saturating_sub(memory.budget));
    }
}
