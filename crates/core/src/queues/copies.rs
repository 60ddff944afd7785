//! Copies of queues as they were at one instant, for a backup.
//!
//! A copy is a paused anonymous queue whose messages share their payloads with the originals. What is
//! in bundles joins it later, whenever each is opened: for a consumer, or because the copy's reader
//! has come that far. So nothing waits for the reader, and a long backlog need not fit in memory.

use std::collections::{BTreeMap, BTreeSet};

use brokerd_protocol::{Event, Handle, Order, Settings, error};
use serde::{Deserialize, Serialize};

use super::backlog::Position;
use super::messages::State;
use super::{Queues, Role, Rules};
use crate::Result;
use crate::ids::{Caller, Held, QueueId};
use crate::objects::{Context, Message, Reader};

/// One answer has about so many bytes of payloads, or a sixteenth of the budget if that is less.
const ANSWER_BYTES: u64 = 16 << 20;

/// What a copy still lacks.
#[derive(Serialize, Deserialize)]
pub struct Lack {
    pub source: QueueId,
    /// By the places of their first messages in the copy: the segments of the source's bundles.
    pub bundles: BTreeMap<(i64, u64), u32>,
    /// The bundles of delayed messages, which may belong anywhere in the copy.
    pub delayed: BTreeSet<Position>,
}

impl Lack {
    fn is_empty(&self) -> bool {
        self.bundles.is_empty() && self.delayed.is_empty()
    }
}

/// A message that concerns neither the disk, nor a producer, nor a quota.
pub(super) fn replica(cx: &mut Context, original: &Message) -> Message {
    let mut message = original.clone();
    message.extras.iter_mut().for_each(|it| (it.key, it.receipt) = (None, None));
    message.drop_empty_extras();
    (message.segment, message.payer) = (0, None);
    cx.objects.add_holds_of(&message);
    message
}

impl Queues {
    /// Answers with a copy of each queue, which the caller holds.
    pub fn copy(&mut self, cx: &mut Context, caller: Caller, queues: &[Handle]) -> Result<()> {
        let sources = queues.iter().map(|&it| self.find_managed(it)).collect::<Result<Vec<_>>>()?;
        let mut cost = 0;
        for &id in &sources {
            self.take_back_offers(cx, id);
            cost += self.messages(id).map(Message::cost).sum::<u64>();
        }
        let mut claimed = BTreeMap::<QueueId, Vec<Message>>::from_iter(
            sources.iter().map(|&id| (id, Vec::new())),
        );
        if claimed.len() < sources.len() {
            return Err(error!(Invalid, "a queue is named twice; copy each once"));
        }
        for (.., claim) in self.claims() {
            if let Some(messages) = claimed.get_mut(&claim.queue) {
                cost += claim.message.cost();
                messages.push(claim.message.clone());
            }
        }
        let cost = cx.objects.weigh(cost);
        cx.objects.check_fits(cost).map_err(|cause| {
            let [cost, enough] = [cost, cx.objects.used() + 2 * cost].map(brokerd_units::format_size);
            let advice = "copy fewer queues at once, or reload with a larger arena size";
            brokerd_protocol::Error::new(cause.kind(), format!("the arena has no room for {cost}, to copy the messages that are in memory; {advice}, such as {enough}"))
        })?;

        let mut copies = Vec::new();
        let made = sources.iter().try_for_each(|&source| {
            let order = if self.table[source].is_ranked() { Order::Priority } else { Order::Fifo };
            let rules = Rules::new(&Settings::new().order(order).paused(true), true);
            let id = self.create_for(cx, caller.client, None, Role::Queue, rules)?;
            cx.objects.give(&cx.env, caller.client, Held::Queue(id));
            copies.push(id);
            Ok(())
        });
        if made.is_err() {
            copies
                .iter()
                .for_each(|&id| _ = cx.objects.release(&cx.env, caller.client, Held::Queue(id)));
            return made;
        }
        for (&source, &id) in sources.iter().zip(&copies) {
            self.fill_copy(cx, source, id, claimed.remove(&source).unwrap_or_default());
        }
        let handles = copies.into_iter().map(|id| Held::Queue(id).handle()).collect();
        cx.env.reply(caller, &Event::Refs { handles });
        Ok(())
    }

    fn fill_copy(&mut self, cx: &mut Context, source: QueueId, id: QueueId, claimed: Vec<Message>) {
        let messages = &self.table[source].messages;
        let originals = messages.backlog.iter().chain(&claimed).chain(messages.delayed.iter());
        let all = originals.map(|it| replica(cx, it)).collect();
        let places = messages.backlog.bundles().map(|it| (self.place_in(id, it.first), it.segment));
        let delayed = messages.delayed.bundles().map(|it| messages.delayed.position_of(it));
        let lack = Lack { source, bundles: places.collect(), delayed: delayed.collect() };
        if !lack.is_empty() {
            self.lacks.insert(id, lack);
        }
        self.add_to_copy(cx, id, all);
    }

    fn place_in(&self, id: QueueId, (rank, serial): (i64, u64)) -> (i64, u64) {
        (if self.table[id].is_ranked() { rank } else { 0 }, serial)
    }

    fn add_to_copy(&mut self, cx: &mut Context, id: QueueId, messages: Vec<Message>) {
        for message in messages {
            cx.objects.charge_message(&message);
            self.table[id].totals.put += 1;
            self.table[id].messages.put_back(message);
        }
        self.mark_dirty(id);
    }

    /// A bundle of a queue has been opened, and had these messages.
    pub(super) fn pass_to_copies(
        &mut self,
        cx: &mut Context,
        source: QueueId,
        (state, at): (State, Position),
        messages: &[Message],
    ) {
        let ids: Vec<_> =
            self.lacks.iter().filter(|it| it.1.source == source).map(|it| *it.0).collect();
        for id in ids {
            let cross_off = |lack: &mut Lack| match state {
                State::Delayed => lack.delayed.remove(&at),
                _ => lack.bundles.remove(&(at.1, at.2)).is_some(),
            };
            if self.lacks.get_mut(&id).is_some_and(cross_off) {
                let replicas = messages.iter().map(|it| replica(cx, it)).collect();
                self.add_to_copy(cx, id, replicas);
            }
        }
        self.lacks.retain(|_, lack| !lack.is_empty());
    }

    /// A queue drops its bundles. If it is a copy it needs no more, and its own copies stay incomplete.
    pub(super) fn end_copying(&mut self, cx: &mut Context, id: QueueId) {
        self.lacks.remove(&id);
        while let Some((&copy, _)) = self.lacks.iter().find(|it| it.1.source == id) {
            self.shut_down(cx, copy, true);
        }
    }

    /// Hands the next messages of a copy over, or none at its end. False if it waits for the disk.
    pub(super) fn read_copy(
        &mut self,
        cx: &mut Context,
        id: QueueId,
        to: Caller,
        count: usize,
    ) -> Result<bool> {
        let queue = &self.table[id];
        if !queue.rules.paused || !queue.is_anonymous() || to.id == 0 {
            return Err(error!(Invalid, "only a copy can be read like this, and with an id"));
        }
        if !self.is_open(id) {
            return Err(error!(
                Conflict,
                "a queue was purged or deleted while it was being copied; try again"
            ));
        }
        let Some(gap) = self.close_gap(cx, id)? else { return Ok(false) };
        let (queue, mut room) = (&self.table[id], ANSWER_BYTES.min(cx.objects.budget() / 16));
        let is_due = |it: &&Message| {
            let has_room = room > 0;
            room = room.saturating_sub(it.size());
            has_room && self.place_in(id, (it.rank, it.serial)) < gap
        };
        let len = queue.messages.backlog.upcoming().take(count).take_while(is_due).count();
        let least = usize::from(!queue.messages.backlog.is_empty());
        let by = Reader { client: to.client, is_overdue: false };
        let Some(len) = self.recall_next(cx, id, (least, len.max(least)), by)? else {
            return Ok(false);
        };
        let shown: Vec<_> =
            self.table[id].messages.backlog.upcoming().take(len).map(|it| (it, None)).collect();
        for _ in 0..self.show(cx, id, to, &shown) {
            self.table[id].messages.pop().into_iter().for_each(|it| cx.objects.discard(it));
            self.table[id].totals.done += 1;
        }
        self.recall_upcoming(cx, id);
        self.mark_dirty(id);
        Ok(true)
    }

    /// Opens bundles of a copy's source, until its next message comes before all that it lacks.
    /// Returns the place of the first of those, unless it waits for the disk.
    fn close_gap(&mut self, cx: &mut Context, id: QueueId) -> Result<Option<(i64, u64)>> {
        while let Some(&Lack { source, ref bundles, ref delayed }) = self.lacks.get(&id) {
            let (state, at) = match (delayed.first(), bundles.first_key_value()) {
                (Some(&at), _) => (State::Delayed, at),
                (_, Some((&gap, _))) if self.next_place(id).is_some_and(|it| it < gap) => {
                    return Ok(Some(gap));
                }
                (_, Some((&(rank, serial), &segment))) => (State::Ready, (segment, rank, serial)),
                (None, None) => break,
            };
            let bundle = self.table[source].messages.backlog_of(state).bundle_at(at);
            cx.objects.check_recall(bundle)?;
            if !cx.objects.recall_bundle(&mut cx.env, bundle) {
                self.awaiting_disk.insert(id);
                return Ok(None);
            }
            self.open_bundle(cx, source, state, at);
        }
        Ok(Some((i64::MAX, u64::MAX)))
    }

    fn next_place(&self, id: QueueId) -> Option<(i64, u64)> {
        let backlog = &self.table[id].messages.backlog;
        let next = backlog.first().map(|it| (it.rank, it.serial));
        next.or(backlog.bundles().next().map(|it| it.first)).map(|it| self.place_in(id, it))
    }
}
