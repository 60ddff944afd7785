//! The world as the broker sees it: outboxes, shared words and the arena, all through the journal.

use std::collections::VecDeque;
use std::sync::Arc;

use brokerd_protocol::limits::CONGESTION_BYTES;
use brokerd_protocol::reports::Status;
use brokerd_protocol::shared::direct::{
    Gate, Inventory, Offered, RingKey, SHELVES, Span, Taker, Watch,
};
use brokerd_protocol::shared::permit;
use brokerd_protocol::shared::region::Region;
use brokerd_protocol::shared::ticket::Word;
use brokerd_protocol::wire::micros;
use brokerd_protocol::{Block, Event};
use serde::{Deserialize, Serialize};

use super::arena::Arena;
use super::disk::{Disk, Recall};
use super::now;
use super::outbox::{Outbox, SendError, overflow};
use super::spill::Spill;
use crate::config::{Credentials, Members};
use crate::store::{Journal, crash_point};
use brokerd_core::ByClient;
use brokerd_core::Source;
use brokerd_core::{Access, Change, ClientId, Extent, Host, Time, Transfer, Transferred};

pub(super) struct NamespaceHost {
    pub arena: Arena,
    pub disk: Option<Disk>,
    /// For the disk, which a daemon that takes over opens last.
    pub recalls: Vec<Recall>,
    pub spill: Spill,
    pub journal: Journal,
    pub outboxes: ByClient<Outbox>,
    pub pending: PendingWork,
    /// A copy of the namespace's access lists.
    pub members: Members,
    /// And of its count of takeovers.
    pub takeovers: u64,
    /// The clients that the next flush has output for.
    listed: Vec<ClientId>,
    /// One bit for each processor, modulo 64, on which a client has been given something to read.
    pub reached: u64,
    started: Time,
}

/// What the broker has asked of its host, and is not done yet.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct PendingWork {
    /// Pages that are being given back to the kernel, in the order in which that will finish.
    pub trims: VecDeque<Extent>,
    /// Who has asked for a restart, and under which id.
    pub restarts: Vec<(ClientId, u64)>,
}

impl NamespaceHost {
    pub fn new(
        arena: Arena,
        journal: Journal,
        pending: PendingWork,
        waker: Arc<mio::Waker>,
    ) -> Self {
        let (outboxes, members, listed, reached) = Default::default();
        let (spill, started) = (Spill::new(arena.share(), waker), now());
        Self {
            arena,
            disk: None,
            recalls: Vec::new(),
            spill,
            journal,
            outboxes,
            pending,
            members,
            takeovers: 0,
            listed,
            reached,
            started,
        }
    }

    /// Sends what can be sent at once, and takes no more. The client's words stay within reach.
    pub fn shut(&mut self, client: ClientId) {
        let outbox = &mut self.outboxes[client];
        let _ = outbox.flush();
        outbox.is_shut = true;
    }

    /// Whether a client has left more unread than it may.
    pub fn has_overflowed(&mut self, client: ClientId) -> bool {
        self.journal.reading(|| self.outboxes[client].is_shut.into()) != 0
    }

    /// Has the next flush try a client again, which may have made room for what is left to send.
    pub fn retry(&mut self, client: ClientId) {
        let outbox = &mut self.outboxes[client];
        if (outbox.len() > 0 || outbox.is_congested) && !outbox.is_listed {
            outbox.is_listed = true;
            self.listed.push(client);
        }
    }

    /// Sends output until some client is in trouble or has caught up, and names that one.
    pub fn flush(&mut self) -> Option<(ClientId, Result<(), SendError>)> {
        while let Some((client, outbox)) = self.next_listed() {
            let sent =
                if outbox.is_shut { Err(SendError::Broken(overflow())) } else { outbox.flush() };
            if sent.is_err() || outbox.has_caught_up() {
                return Some((client, sent));
            }
            let processor = outbox.link.region.as_ref().map(Region::processor);
            self.reached |= processor.map_or(u64::MAX, |processor| 1 << (processor % 64));
        }
        None
    }

    /// A replay's [`flush`](Self::flush): it drops the output that the last daemon has already
    /// sent.
    pub fn drop_repeats(&mut self) {
        while let Some((_, outbox)) = self.next_listed() {
            outbox.drop_repeats();
        }
    }

    fn next_listed(&mut self) -> Option<(ClientId, &mut Outbox)> {
        let mut listed = std::iter::from_fn(|| self.listed.pop());
        let client = listed.find(|&client| self.outboxes.get(client).is_some())?;
        let outbox = &mut self.outboxes[client];
        outbox.is_listed = false;
        Some((client, outbox))
    }
}

#[inline]
fn word(outboxes: &ByClient<Outbox>, client: ClientId, index: usize) -> Option<&Word> {
    Some(outboxes.get(client)?.link.region.as_ref()?.word(index))
}

/// A span as one number, which the journal notes more quickly than a struct.
fn bits(span: Option<Span>) -> u64 {
    span.map_or(u64::MAX, |Span { head, tail }| u64::from(head) << 32 | u64::from(tail))
}

fn span(bits: u64) -> Option<Span> {
    (bits != u64::MAX).then_some(Span { head: (bits >> 32) as u32, tail: bits as u32 })
}

impl Host for NamespaceHost {
    #[inline]
    fn send(&mut self, client: ClientId, id: u64, event: &Event<'_>) {
        let Some(outbox) = self.outboxes.get_mut(client).filter(|outbox| !outbox.is_shut) else {
            return;
        };
        outbox.push(id, event);
        if !std::mem::replace(&mut outbox.is_listed, true) {
            self.listed.push(client);
        }
    }

    fn is_congested(&mut self, client: ClientId) -> bool {
        let Some(outbox) = self.outboxes.get_mut(client) else { return false };
        let is_congested = self.journal.reading(|| (outbox.len() > CONGESTION_BYTES).into()) != 0;
        outbox.is_congested |= is_congested;
        is_congested
    }

    fn read_word(&mut self, client: ClientId, index: usize) -> u64 {
        self.journal.reading(|| word(&self.outboxes, client, index).map_or(0, Word::count))
    }

    fn swap_word(&mut self, client: ClientId, index: usize, count: u64) -> u64 {
        let word = word(&self.outboxes, client, index);
        let reached = self.journal.reading(|| word.map_or(0, Word::freeze));
        if let Some(word) = word.filter(|_| !self.journal.is_behind()) {
            word.thaw(count);
            crash_point();
        }
        reached
    }

    fn advance_permit(&mut self, client: ClientId, index: usize, from: u64, to: u64) -> bool {
        let word = word(&self.outboxes, client, index);
        self.journal.reading(|| word.is_none_or(|word| permit::advance(word, from, to)).into()) != 0
    }

    fn open_direct_ring(&mut self, key: RingKey) {
        self.journal.once(|| self.arena.place(key.place).open(key));
    }

    fn stock_direct_ring(
        &mut self,
        key: RingKey,
        shelf: usize,
        len: usize,
        blocks: &[Block],
        is_complete: bool,
    ) {
        self.journal
            .once(|| self.arena.place(key.place).stock(key, shelf, len, blocks, is_complete));
    }

    fn look_at_direct_ring(&mut self, key: RingKey) -> Option<Span> {
        span(self.journal.reading(|| bits(self.arena.place(key.place).span(key))))
    }

    fn watch_direct_ring(&mut self, key: RingKey, watch: Watch) -> Option<Span> {
        span(self.journal.reading(|| {
            let ring = self.arena.place(key.place);
            ring.watch(watch);
            bits(ring.span(key))
        }))
    }

    fn set_direct_gate(&mut self, key: RingKey, gate: Gate) -> bool {
        self.journal.reading(|| self.arena.place(key.place).set_gate(key, gate).into()) != 0
    }

    fn append_to_direct_ring(
        &mut self,
        key: RingKey,
        first: u32,
        frames: &[u8],
        offers: &[Offered],
    ) {
        self.journal.once(|| self.arena.place(key.place).append(key, first, frames, offers));
    }

    fn collect_from_direct_ring(&mut self, key: RingKey, counts: &[u32]) -> Vec<Option<Taker>> {
        self.journal.long_reading(|| self.arena.place(key.place).collect(key, counts))
    }

    fn survey_direct_ring(&mut self, key: RingKey, lens: &[usize; SHELVES]) -> Inventory {
        self.journal.long_reading(|| self.arena.place(key.place).survey(key, lens, false))
    }

    fn close_direct_ring(&mut self, key: RingKey, lens: &[usize; SHELVES]) -> Inventory {
        self.journal.long_reading(|| self.arena.place(key.place).close(key, lens))
    }

    fn clear_direct_ring(&mut self, place: u32) {
        self.journal.once(|| self.arena.clear_place(place));
    }

    // A memory file fails only when the kernel is out of memory. Going on would pass off other
    // bytes as the payload.
    fn read_arena(&mut self, extent: Extent) -> Vec<u8> {
        self.arena.read(extent).expect("the arena can be read")
    }

    fn write_arena(&mut self, start: u64, bytes: &[u8]) {
        self.journal.once(|| self.arena.write(start, bytes).expect("the arena can be written"));
    }

    fn trim(&mut self, extent: Extent) {
        self.pending.trims.push_back(extent);
        if !self.journal.is_replaying() {
            self.arena.trim(extent);
        }
    }

    fn transfer(&mut self, number: u64, transfer: Transfer) {
        match transfer {
            _ if self.journal.is_replaying() => {}
            Transfer::RecallBlock { from: Source::Log { key, len }, to } => {
                self.recalls.push(Recall { number, key, to: Extent { start: to, len } });
            }
            _ => self.spill.transfer(number, transfer),
        }
    }

    fn await_transfer(&mut self) -> Transferred {
        self.spill.await_report()
    }

    fn free_spilled(&mut self, extent: Extent) {
        if !self.journal.is_replaying() {
            self.spill.free(extent);
        }
    }

    fn restart(&mut self, client: ClientId, id: u64) {
        self.pending.restarts.push((client, id));
    }

    fn is_member(&self, uid: u32, groups: Vec<u32>) -> bool {
        self.members.access_of(&Credentials { pid: 0, uid, groups }) == Some(Access::Member)
    }

    fn store(&mut self, number: u64, change: &Change) {
        if let Some(disk) = &mut self.disk {
            disk.store(number, change);
        }
    }

    fn complete_status(&mut self, status: &mut Status) {
        status.version = env!("CARGO_PKG_VERSION").into();
        // A replay must come to an answer of the same length.
        status.pid = self.journal.reading(|| std::process::id().into()) as u32;
        status.uptime_us = self.journal.reading(|| micros(now() - self.started));
        status.arena.resident_bytes = self.journal.reading(|| self.arena.resident_bytes());
        status.restarts = self.journal.reading(|| self.takeovers);
        status.disk = self.journal.long_reading(|| self.disk.as_ref().and_then(Disk::info));
    }

    fn inform(&mut self, message: &str) {
        if !self.journal.is_replaying() {
            tracing::info!("{message}");
        }
    }

    fn warn(&mut self, message: &str) {
        if !self.journal.is_replaying() {
            tracing::warn!("{message}");
        }
    }
}
