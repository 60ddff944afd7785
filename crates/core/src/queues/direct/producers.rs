//! When producers may put in a ring by themselves, and the cells that they get for that.

use brokerd_protocol::limits::DIRECT_SLOTS;
use brokerd_protocol::shared::direct::{Gate, SHELVES, shelf_capacity, shelf_cells};
use brokerd_protocol::{Block, WhenFull};

use super::may_use_rings;
use crate::ids::{Caller, ClientId, QueueId};
use crate::objects::{BLOCK_COST, Context, LIGHT_COST, Limits};
use crate::queues::{Phase, Queue, Queues, Role};

/// What one put that could not have been direct adds to a queue's detours. Above this many, all puts
/// go through the broker, where they can have credit. So a rare one leaves the others alone.
const DETOUR: u32 = 16;
const MAX_DETOURS: u32 = 4 * DETOUR;

/// Consumers have caught up with producers when a ring has no more messages than this.
const CAUGHT_UP: u32 = 2;

/// A shelf of blocks grows to this size, or to [`FEW_CELLS`]. More would only spread a stream over
/// colder memory.
const MAX_SHELF_BYTES: u64 = 8 << 20;
const FEW_CELLS: u64 = 16;

/// A ring is closed before it has kept more runs of serials than this.
const MAX_RUNS: usize = 1024;

impl Queue {
    pub(super) fn ring_room(&self) -> u32 {
        self.rules.max_items.unwrap_or(u64::MAX).min(DIRECT_SLOTS as u64) as u32
    }

    /// Whether a producer that finds its ring full can wait there.
    pub(super) fn ring_holds_all(&self) -> bool {
        self.rules.when_full == WhenFull::Block
            && self.rules.max_items == Some(self.ring_room().into())
    }

    /// Whether the broker could do without hearing of a put.
    fn takes_direct_puts(&self, cx: &Context) -> bool {
        let Self { rules, messages, .. } = self;
        let Limits { per_client, per_user } = cx.objects.limits();
        (matches!(self.role, Role::Queue) && self.phase == Phase::Open)
            && (!self.is_ranked()
                && !rules.durable
                && rules.max_bytes.is_none()
                && rules.ttl.is_none())
            && (messages.segments.marks() == 0 && messages.delayed.is_empty())
            && (per_client.bytes.is_none() && per_user.bytes.is_none())
            && !cx.objects.is_short()
    }

    /// Credit would keep the gate of a ring shut, or let a put that outranks its messages go unseen.
    pub(in crate::queues) fn gives_credit(&self, cx: &Context) -> bool {
        !self.awaits_syncs()
            && (self.direct.ring.is_none() || (self.diverts_puts(cx) && !self.is_ranked()))
    }

    /// Whether its puts go through the broker for more than the moment.
    pub(super) fn diverts_puts(&self, cx: &Context) -> bool {
        let is_crowded = self.direct.ring.as_ref().is_some_and(|ring| ring.is_crowded);
        is_crowded || self.direct.detours > DETOUR || !self.takes_direct_puts(cx)
    }
}

impl Queues {
    /// Keeps producers out of a queue's ring until the next flush, so that the broker knows exactly
    /// how full the queue is, and can add to it.
    #[inline]
    pub(in crate::queues) fn pause_producers(&mut self, cx: &mut Context, id: QueueId) {
        if self.table[id].direct.ring.as_ref().is_some_and(|ring| ring.gate == Gate::Open) {
            self.set_gate(cx, id, Gate::Paused);
            self.mark_dirty(id);
        }
    }

    fn set_gate(&mut self, cx: &mut Context, id: QueueId, gate: Gate) {
        let ring = self.ring(id);
        let before = std::mem::replace(&mut ring.gate, gate);
        if before != gate && !cx.env.host.set_direct_gate(ring.key, gate) {
            return self.close_ring(cx, id);
        }
        if before == Gate::Open && gate != Gate::Open {
            self.poll_ring(cx, id);
            match &mut self.table[id].direct.ring {
                Some(ring) if ring.serials.len() < MAX_RUNS => ring.keep_serials(cx.env.clock),
                _ => self.close_ring(cx, id),
            }
        }
    }

    /// Lets producers at the ring once the broker has nothing to add to it.
    pub(in crate::queues) fn adjust_gate(&mut self, cx: &mut Context, id: QueueId) {
        let has_backlog = !self.table[id].messages.backlog.is_empty();
        let Some(ring) = &mut self.table[id].direct.ring else { return };
        ring.is_crowded = has_backlog || (ring.is_crowded && ring.len() > CAUGHT_UP);
        if self.table[id].diverts_puts(cx) {
            return self.set_gate(cx, id, Gate::Diverted);
        }
        self.take_back_credit_on(cx, id);
        let puts = &self.table[id].puts;
        let is_idle = puts.waiting.is_empty() && puts.credit.is_empty() && puts.turn.is_none();
        self.set_gate(cx, id, if is_idle { Gate::Open } else { Gate::Paused });
    }

    /// A single put has come to the broker. With `or_direct`, its producer would use the ring.
    #[inline]
    pub(in crate::queues) fn note_put(&mut self, id: QueueId, or_direct: bool) {
        let detours = &mut self.table[id].direct.detours;
        *detours =
            if or_direct { detours.saturating_sub(1) } else { MAX_DETOURS.min(*detours + DETOUR) };
    }

    /// Tells a producer of the queue's ring, if that is of use to it.
    pub(in crate::queues) fn invite(&mut self, cx: &mut Context, id: QueueId, client: ClientId) {
        let queue = &self.table[id];
        if queue.direct.ring.is_some() && !queue.diverts_puts(cx) && may_use_rings(cx, client) {
            self.refer(cx, id, Caller { client, id: 0 }, None);
        }
    }

    /// A producer has found no cell on a shelf of a ring, or else no room in it.
    pub fn relieve_ring(
        &mut self,
        cx: &mut Context,
        client: ClientId,
        place: u32,
        shelf: Option<u32>,
    ) {
        let Some(id) = self.ring_at(client, place) else { return };
        let shelf = shelf.map(|shelf| shelf as usize).filter(|&shelf| shelf < SHELVES);
        self.mark_dirty(id);
        if shelf.is_some_and(|shelf| self.extend_shelf(cx, id, shelf)) {
            return;
        }
        self.poll_ring(cx, id);
        let Some(ring) = &mut self.table[id].direct.ring else { return };
        match shelf.map(|shelf| ring.shelves[shelf].len) {
            // The budget has no room for any.
            Some(0) => self.table[id].direct.detours = MAX_DETOURS,
            // Clients keep most of the cells, which become ordinary claims and holds.
            Some(cells) if (ring.len() as usize) < cells / 2 => self.close_ring(cx, id),
            _ => ring.is_crowded = true,
        }
    }

    /// Adds cells, as far as the queue can use them and the budget allows. False if it cannot.
    fn extend_shelf(&mut self, cx: &mut Context, id: QueueId, index: usize) -> bool {
        let (room, capacity) = (u64::from(self.table[id].ring_room()), shelf_capacity(index));
        let (backlog, ring) = (self.table[id].backlog_cost(), self.ring(id));
        let (key, seats, shelf) = (ring.key, ring.seats.len() as u64, &mut ring.shelves[index]);
        let (len, has_blocks) = (shelf.len as u64, index > 0);
        let (wanted, cost, most) = match has_blocks {
            true => (
                len + (len / 2).max(2),
                LIGHT_COST + BLOCK_COST + capacity,
                FEW_CELLS.max(MAX_SHELF_BYTES / capacity),
            ),
            false => ((4 * len).max(FEW_CELLS), LIGHT_COST, u64::MAX),
        };
        // Each client may have some in hand. Several rings share what can be handed out ahead.
        let affordable = (cx.objects.room_ahead_for(None, backlog) + len * cost) / 4 / cost;
        let limits = [room + FEW_CELLS.max(4 * seats), affordable, shelf_cells(index).len() as u64];
        let most = limits.into_iter().fold(most, u64::min);
        let mut blocks: Vec<Block> = Vec::new();
        while (shelf.len as u64) < wanted.min(most) {
            if has_blocks {
                let Some(block) = cx.objects.stock(capacity) else { break };
                shelf.blocks.push(block);
                blocks.push(cx.objects.block(block));
            }
            shelf.len += 1;
            cx.objects.set_aside(None, LIGHT_COST);
        }
        cx.objects.trim_to_budget(&mut cx.env);
        let (has_grown, was_complete) = (shelf.len as u64 > len, shelf.is_complete);
        shelf.is_complete = !has_grown || shelf.len as u64 >= most;
        if has_grown || !was_complete {
            cx.env.host.stock_direct_ring(key, index, shelf.len, &blocks, shelf.is_complete);
        }
        has_grown || (!was_complete && len > 0)
    }
}
