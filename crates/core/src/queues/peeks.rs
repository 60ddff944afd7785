//! Showing messages that stay where they are.

use brokerd_protocol::{Delivery, Event, Order, Peeked, error};

use super::Queues;
use super::gets::delivery;
use super::messages::State;
use crate::Result;
use crate::ids::{Caller, ClientId, QueueId};
use crate::objects::{Context, Message, Reader};
use crate::time::Time;

/// A message, and who has claimed it since when.
pub(super) type Shown<'a> = (&'a Message, Option<(ClientId, Time)>);

impl Queues {
    /// False if it has not been answered, as it waits for the disk.
    pub(super) fn show_some(
        &mut self,
        cx: &mut Context,
        id: QueueId,
        to: Caller,
        count: usize,
        which: Peeked,
    ) -> Result<bool> {
        if to.id == 0 {
            return Err(error!(Invalid, "a peek needs an id"));
        }
        // An offer may have promised its consumer the only view.
        self.take_back_offers(cx, id);
        let by = Reader { client: to.client, is_overdue: true };
        if which == Peeked::Delayed {
            self.recall_bundles(cx, id, State::Delayed, count);
        }
        let messages = &self.table[id].messages;
        if which == Peeked::Ready {
            let ready = count.min(messages.backlog.len() as usize);
            let len = within_reach(cx, messages.backlog.upcoming().take(ready)).unwrap_or(ready);
            let Some(len) = self.recall_next(cx, id, (len, len), by)? else { return Ok(false) };
            let next = self.table[id].messages.backlog.upcoming().take(len);
            self.show(cx, id, to, &next.map(|it| (it, None)).collect::<Vec<_>>());
            return Ok(true);
        }
        let mut shown: Vec<Shown<'_>> = if which == Peeked::Delayed {
            let delayed = &messages.delayed;
            if let Some(bundle) =
                delayed.bundles().next().filter(|_| delayed.has_bundle_within(count))
            {
                return cx.objects.check_recall(bundle).map(|()| false);
            }
            delayed.upcoming().take(count).map(|it| (it, None)).collect()
        } else {
            let claims = self.claims().filter(|it| it.2.queue == id);
            claims.map(|(client, _, it)| (&it.message, Some((client, it.since)))).collect()
        };
        shown.sort_by_key(|(message, claim)| claim.map(|(_, since)| (since, message.serial)));
        shown.truncate(count);
        shown.truncate(within_reach(cx, shown.iter().map(|it| it.0)).unwrap_or(count));
        if shown.iter().all(|it| cx.objects.is_resident(it.0)) {
            self.show(cx, id, to, &shown);
            return Ok(true);
        }
        let blocks: Vec<_> = shown.iter().filter_map(|it| it.0.block()).collect();
        cx.objects.recall(&mut cx.env, &blocks, by)?;
        self.awaiting_disk.insert(id);
        Ok(false)
    }

    /// Answers with as many of the messages as fit, and says how many.
    pub(super) fn show(
        &self,
        cx: &mut Context,
        id: QueueId,
        to: Caller,
        shown: &[Shown<'_>],
    ) -> usize {
        let len = cx.objects.fitting_in_reply(&cx.env, to.client, shown.iter().map(|it| it.0));
        let (is_shuffle, now) = (self.table[id].rules.order == Order::Shuffle, cx.env.now());
        for &(message, claim) in &shown[..len] {
            let (claimant, claimed) =
                claim.map_or((0, 0), |(client, since)| (cx.env.clients[client].number, since.0));
            cx.objects.send(&mut cx.env, to, message, |it| {
                let (message_id, since) = (message.id, message.since.0);
                let it = delivery(it, message, 0, [true, is_shuffle], now);
                Event::Message(Delivery { message_id, since, claimant, claimed, ..it })
            });
            cx.objects.give_contents(&cx.env, to.client, message);
        }
        cx.env.reply_done(to, len as u64);
        len
    }
}

/// Where a peek must end, if more would have to come from the disk than memory can spare.
fn within_reach<'a>(
    cx: &Context,
    mut messages: impl Iterator<Item = &'a Message>,
) -> Option<usize> {
    let mut bytes = 0;
    let too_far = messages.position(|it| {
        bytes += it.size();
        bytes > cx.objects.budget() / 4 && !cx.objects.is_resident(it)
    });
    too_far.map(|position| position.max(1))
}
