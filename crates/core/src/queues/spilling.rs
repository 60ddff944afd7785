//! A backlog that is larger than memory: all but its front goes to the disk, and comes back in order.

use std::time::Duration;

use brokerd_log::Change;
use brokerd_protocol::limits::DIRECT_SLOTS;
use brokerd_protocol::{Order, WhenFull};

use super::backlog::Position;
use super::messages::State;
use super::{Queue, Queues};
use crate::Result;
use crate::ids::QueueId;
use crate::objects::{Bundle, Context, Message, Objects, Reader};

/// How many bundles are made in one go, which bounds the pause, and how many are recalled ahead.
const BUNDLES_AT_ONCE: usize = 4;

/// The payloads of so many messages are recalled ahead, at most.
const MESSAGES_AHEAD: usize = 256;

/// How soon a bundle that the clock asks for is tried again: if memory was short, and if its read failed.
const AFTER_SHORTAGE: Duration = Duration::from_secs(1);
const AFTER_FAILURE: Duration = Duration::from_secs(10);

/// How many messages a backlog's first bundles have. Later ones have up to sixteen times as many.
fn least_bundle(objects: &Objects) -> usize {
    (objects.budget() >> 19).clamp(2, 1024) as usize
}

impl Queue {
    /// The most messages that a request waits to have at once.
    fn largest_batch(&self) -> usize {
        self.gets.waiting.largest_batch().max(self.errands.front().map_or(0, |it| it.wanted()))
            as usize
    }

    /// How many of its first messages should be out of bundles.
    fn wanted_front(&self, objects: &Objects) -> usize {
        let least = least_bundle(objects);
        // A ring is fed with many at a time.
        let ahead = if self.direct.ring.is_some() { DIRECT_SLOTS.min(4 * least) } else { least };
        if self.is_gathering { usize::MAX } else { ahead.max(self.largest_batch()) }
    }

    /// Whether its consumers can go on without any of its delayed messages.
    fn has_plenty_ready(&self) -> bool {
        let needed = self.wanted().max(self.rules.min_after_dequeue.saturating_add(1));
        self.messages.segments.first().ready >= needed
    }

    /// How many messages a new sweep could take to the disk, if that is worth beginning.
    fn spare_messages(&self, objects: &Objects, state: State) -> Option<usize> {
        let backlog = self.messages.backlog_of(state);
        // The others may have to give up any message at once.
        let may_wait = self.rules.when_full != WhenFull::DropOldest && !self.is_inbox();
        // A second sweep must find more than the bundles that consumers have had opened.
        let bundles = if backlog.is_swept() { 32 } else { 3 };
        let least = self.wanted_front(objects).saturating_add(bundles * least_bundle(objects));
        Some(backlog.unswept_len()).filter(|&len| may_wait && len >= least)
    }
}

impl Queues {
    /// The most payload bytes that any bundle has.
    pub fn largest_bundle(&self) -> u64 {
        let bundles = self.table.values().flat_map(|it| it.messages.bundles());
        bundles.map(|it| it.load.bytes).max().unwrap_or(0)
    }

    /// Something has come from the disk, or there may be room for it now.
    pub fn wake_readers(&mut self) {
        for id in std::mem::take(&mut self.awaiting_disk) {
            if self.table.get(id).is_some() {
                self.mark_dirty(id);
            }
        }
    }

    /// Goes on with a backlog's sweep. When bookkeeping takes much of the budget, it begins one on
    /// the longest backlog of all.
    #[inline]
    pub(super) fn spill_backlog(&mut self, cx: &mut Context, id: QueueId) {
        for state in State::WAITING {
            let queue = &self.table[id];
            if queue.messages.backlog_of(state).is_swept() && !queue.is_gathering {
                self.add_bundles(cx, id, state);
            }
            let objects = &*cx.objects;
            let spare =
                |(id, queue): (_, &Queue)| Some((queue.spare_messages(objects, state)?, id));
            if objects.has_much_bookkeeping()
                && spare((id, &self.table[id])).is_some()
                && objects.can_spill(cx.env.now(), objects.budget() / 256)
                && let Some((_, longest)) = self.table.iter().filter_map(spare).max()
            {
                self.table[longest].messages.backlog_of_mut(state).begin_sweep();
                self.add_bundles(cx, longest, state);
            }
        }
    }

    fn add_bundles(&mut self, cx: &mut Context, id: QueueId, state: State) {
        let (least, bytes) = (least_bundle(cx.objects), cx.objects.budget() as usize / 256);
        let queue = &mut self.table[id];
        let front = queue.wanted_front(cx.objects) + least;
        let is_fifo = queue.rules.order == Order::Fifo && state == State::Ready;
        let backlog = queue.messages.backlog_of_mut(state);
        for _ in 0..BUNDLES_AT_ONCE {
            // Larger ones keep the list of a very long backlog short. Unless it is FIFO, many
            // bundles are open at once.
            let len = least * (1 + backlog.bundles().len() / 64).min(if is_fifo { 16 } else { 4 });
            if !backlog.advance_sweep(front, len) {
                return;
            }
            if !(cx.objects.can_spill(cx.env.now(), bytes as u64)
                && cx.objects.prepare_bundle(&mut cx.env, backlog.next_to_bundle(len, bytes)))
            {
                break;
            }
            backlog.add_bundle(len, bytes, |messages| cx.objects.bundle(&mut cx.env, messages));
        }
        self.awaiting_disk.insert(id);
    }

    /// Opens the bundles that have come back, and sends for what consumers will need next.
    #[inline]
    pub(super) fn recall_ahead(&mut self, cx: &mut Context, id: QueueId) {
        if cx.objects.has_spilled() {
            self.recall_for_clock(cx, id);
            self.recall_bundles(cx, id, State::Ready, self.table[id].wanted_front(cx.objects));
            self.recall_payloads(cx, id);
        }
    }

    /// Opens the bundles among a backlog's first `wanted` messages, as they come from the disk.
    pub(super) fn recall_bundles(
        &mut self,
        cx: &mut Context,
        id: QueueId,
        state: State,
        wanted: usize,
    ) {
        while let backlog = self.table[id].messages.backlog_of(state)
            && backlog.has_bundle_within(wanted)
        {
            let next = backlog.bundles().take(BUNDLES_AT_ONCE);
            let recall = |it| (cx.objects.recall_bundle(&mut cx.env, it), backlog.position_of(it));
            let (true, at) = next.map(recall).collect::<Vec<_>>()[0] else {
                self.awaiting_disk.insert(id);
                return;
            };
            self.open_bundle(cx, id, state, at);
        }
    }

    /// Opens a bundle whose messages are the next to fall due, or one whose messages have expired.
    fn recall_for_clock(&mut self, cx: &mut Context, id: QueueId) {
        let (queue, now) = (&self.table[id], cx.env.now());
        let (ready, delayed) = (&queue.messages.backlog, &queue.messages.delayed);
        let is_next_due = |_: &_| delayed.has_bundle_within(least_bundle(cx.objects));
        let (state, bundle) =
            match (delayed.bundles().next().filter(is_next_due), ready.next_bundle_to_expire()) {
                (Some(bundle), _) => (State::Delayed, bundle),
                (_, Some((expiry, bundle))) if expiry <= now => (State::Ready, bundle),
                _ => return,
            };
        if now < queue.rests_until {
            return self.wake_by(cx, id, queue.rests_until);
        }
        // No consumer sets the pace here, so the budget must, unless they would have nothing to take.
        let cost = cx.objects.weigh(cx.objects.cost_of_opening(bundle));
        let rest = match cx.objects.check_recall(bundle) {
            Err(error) => {
                cx.env.host.warn(&format!("{queue} will try again: {}", error.message()));
                AFTER_FAILURE
            }
            _ if !cx.objects.fits(cost + cx.objects.budget() / 8)
                && (state == State::Ready || queue.has_plenty_ready()) =>
            {
                AFTER_SHORTAGE
            }
            _ if cx.objects.recall_bundle(&mut cx.env, bundle) => {
                let at = queue.messages.backlog_of(state).position_of(bundle);
                return self.open_bundle(cx, id, state, at);
            }
            _ => {
                self.awaiting_disk.insert(id);
                return;
            }
        };
        self.table[id].rests_until = now + rest;
        self.wake_by(cx, id, now + rest);
    }

    /// Replaces a bundle that has come back by its messages.
    pub(super) fn open_bundle(
        &mut self,
        cx: &mut Context,
        id: QueueId,
        state: State,
        at: Position,
    ) {
        let bundle = self.table[id].messages.backlog_of_mut(state).remove_bundle(at);
        let messages = cx.objects.unbundle(bundle);
        self.pass_to_copies(cx, id, (state, at), &messages);
        self.table[id].messages.backlog_of_mut(state).insert_opened(messages);
        self.drop_expired(cx, id);
        self.mark_dirty(id);
    }

    /// Brings all of a queue's bundles back, and says whether that is done.
    pub(super) fn gather_bundles(&mut self, cx: &mut Context, id: QueueId) -> Result<bool> {
        self.table[id].is_gathering = true;
        State::WAITING.into_iter().for_each(|state| self.recall_bundles(cx, id, state, usize::MAX));
        let Some(next) = self.table[id].messages.bundles().next() else { return Ok(true) };
        cx.objects.check_recall(next).map(|()| false)
    }

    /// A queue and its dead letters may make bundles again.
    pub(super) fn stop_gathering(&mut self, id: QueueId) {
        let both = [Some(id), self.find_dead_letters(id)];
        both.into_iter().flatten().for_each(|id| self.table[id].is_gathering = false);
    }

    fn recall_payloads(&mut self, cx: &mut Context, id: QueueId) {
        let Queue { gets, direct, .. } = &self.table[id];
        if cx.objects.absent_bytes() > 0 && !(gets.waiting.is_empty() && direct.ring.is_none()) {
            self.recall_upcoming(cx, id);
        }
    }

    pub(super) fn recall_upcoming(&mut self, cx: &mut Context, id: QueueId) {
        let blocks = self.table[id]
            .messages
            .backlog
            .upcoming()
            .take(MESSAGES_AHEAD)
            .filter_map(Message::block);
        if cx.objects.recall_ahead(&mut cx.env, blocks) {
            self.awaiting_disk.insert(id);
        }
    }

    /// How many of the next `len` messages can be sent now, unless that is fewer than `least`. Then
    /// those are sent for, and the queue is dirty again when there is news.
    #[inline]
    pub(super) fn recall_next(
        &mut self,
        cx: &mut Context,
        id: QueueId,
        (least, len): (usize, usize),
        by: Reader,
    ) -> Result<Option<usize>> {
        if !cx.objects.has_spilled() {
            return Ok(Some(len));
        }
        let backlog = &self.table[id].messages.backlog;
        let at_hand =
            backlog.upcoming().take(len).take_while(|it| cx.objects.is_resident(it)).count();
        if at_hand >= least && at_hand < len {
            let blocks = backlog.upcoming().take(len).filter_map(Message::block);
            cx.objects.recall_ahead(&mut cx.env, blocks);
        }
        // A batch is all that is there, as far as memory can be spared for it.
        let is_growing = at_hand < len
            && backlog.upcoming().nth(at_hand).is_some_and(|it| cx.objects.is_on_its_way(it));
        if at_hand >= least && !is_growing {
            return Ok(Some(at_hand));
        }
        self.awaiting_disk.insert(id);
        if at_hand >= least {
            return Ok(None);
        }
        let needed: Vec<&Message> = backlog.upcoming().take(least).collect();
        if let Some(bundle) = backlog.bundles().next().filter(|_| needed.len() < least) {
            cx.objects.check_recall(bundle)?;
            cx.objects.recall_bundle(&mut cx.env, bundle);
            return Ok(None);
        }
        let sizes: Vec<u64> =
            needed.iter().filter(|it| it.block().is_some()).map(|it| it.size()).collect();
        cx.objects.cost_of_blocks(&sizes)?;
        let blocks: Vec<_> = needed.iter().filter_map(|it| it.block()).collect();
        cx.objects.recall(&mut cx.env, &blocks, by)?;
        Ok(None)
    }

    /// Drops the messages of a queue that are in bundles, and says how many.
    pub(super) fn purge_bundles(&mut self, cx: &mut Context, id: QueueId) -> u64 {
        self.end_copying(cx, id);
        let bundles: Vec<Bundle> = self.table[id].messages.take_bundles();
        let len = bundles.iter().map(|bundle| bundle.load.items).sum();
        for bundle in bundles {
            bundle.keys.iter().for_each(|key| _ = self.disk.store(cx, Change::Finish(key)));
            cx.objects.discard_bundle(bundle);
        }
        len
    }
}
