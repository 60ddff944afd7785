//! Peeks and requeues. Each needs the front of a backlog, and so may have to wait for the disk.

use std::time::Duration;

use brokerd_protocol::limits::MAX_BATCH;
use brokerd_protocol::{Handle, Request, error};
use serde::{Deserialize, Serialize};

use super::claims::relabel;
use super::waiting::Offer;
use super::{Answer, Queues};
use crate::Result;
use crate::clients::Awaits;
use crate::ids::{Caller, Held, QueueId};
use crate::objects::{Context, Reader};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Errand {
    pub caller: Caller,
    /// How many more messages it is for.
    count: u64,
    /// For a requeue: the queue that dead letters go back to, and how many have.
    requeue: Option<(QueueId, u64)>,
}

impl Errand {
    /// How many messages it needs at once.
    pub fn wanted(&self) -> u64 {
        if self.requeue.is_some() { 1 } else { self.count }
    }

    /// The request for what is left of it.
    pub fn request(&self, queue: QueueId) -> Request<'static> {
        let handle = |id| Held::Queue(id).handle();
        match self.requeue {
            Some((to, _)) => Request::Requeue { queue: handle(to), count: Some(self.count) },
            None => Request::Peek { queue: handle(queue), count: self.count as u32 },
        }
    }
}

impl Queues {
    pub fn peek(
        &mut self,
        cx: &mut Context,
        caller: Caller,
        queue: Handle,
        count: u32,
    ) -> Result<()> {
        let (id, count) = (self.find_source(queue)?, u64::from(count).min(MAX_BATCH as u64));
        self.add_errand(cx, id, Errand { caller, count, requeue: None })
    }

    /// Moves dead letters back to their queue, and answers with how many.
    pub fn requeue(
        &mut self,
        cx: &mut Context,
        caller: Caller,
        queue: Handle,
        count: Option<u64>,
    ) -> Result<()> {
        let to = self.find_managed(queue)?;
        self.table[to].check_open()?;
        let Some(from) = self.find_dead_letters(to) else {
            self.answer_for(cx, to, caller, Answer::Changed(0));
            return Ok(());
        };
        self.take_back_offers(cx, from);
        let count = self.table[from].messages.load.items.min(count.unwrap_or(u64::MAX));
        self.add_errand(cx, from, Errand { caller, count, requeue: Some((to, 0)) })
    }

    fn add_errand(&mut self, cx: &mut Context, id: QueueId, mut errand: Errand) -> Result<()> {
        if !self.run_errand(cx, id, &mut errand)? {
            cx.env.park(errand.caller, Awaits::Messages(id), None)?;
            self.table[id].errands.push_back(errand);
            self.mark_dirty(id);
        }
        Ok(())
    }

    #[inline]
    pub(super) fn run_errands(&mut self, cx: &mut Context, id: QueueId) {
        while let Some(mut errand) = self.table[id].errands.pop_front() {
            cx.env.unpark(errand.caller);
            match self.run_errand(cx, id, &mut errand) {
                Ok(true) => {}
                Ok(false) => {
                    cx.env
                        .park(errand.caller, Awaits::Messages(id), None)
                        .expect("it was parked before");
                    return self.table[id].errands.push_front(errand);
                }
                Err(error) => cx.env.reply_failure(errand.caller, &error),
            }
        }
    }

    /// False if it has not been answered, as it waits for the disk.
    fn run_errand(&mut self, cx: &mut Context, id: QueueId, errand: &mut Errand) -> Result<bool> {
        // An offer may have promised its consumer the only view.
        self.take_back_offers(cx, id);
        match &mut errand.requeue {
            None => self.show_next(cx, id, errand.caller, errand.count as usize),
            Some((to, moved)) => {
                let is_done = self.move_back(cx, [id, *to], &mut errand.count, moved)?;
                if is_done {
                    self.answer_for(cx, *to, errand.caller, Answer::Changed(*moved));
                }
                Ok(is_done)
            }
        }
    }

    fn show_next(
        &mut self,
        cx: &mut Context,
        id: QueueId,
        to: Caller,
        count: usize,
    ) -> Result<bool> {
        if to.id == 0 {
            return Err(error!(Invalid, "a peek needs an id"));
        }
        let messages = &self.table[id].messages;
        let ready = count.min(messages.load.items as usize - messages.delayed.len());
        // It ends where more would have to come from the disk than memory can spare.
        let mut bytes = 0;
        let too_far = messages.backlog.upcoming().take(ready).position(|it| {
            bytes += it.size();
            bytes > cx.objects.budget() / 4 && !cx.objects.is_resident(it)
        });
        let (len, by) =
            (too_far.map_or(ready, |it| it.max(1)), Reader { client: to.client, is_overdue: true });
        let Some(len) = self.recall_next(cx, id, (len, len), by)? else { return Ok(false) };
        let upcoming = || self.table[id].messages.backlog.upcoming().take(len);
        let len = cx.objects.fitting_in_reply(&cx.env, to.client, upcoming());
        for message in upcoming().take(len) {
            self.send(cx, id, to, &Offer { claim: 0, message: message.clone() }, true);
            cx.objects.give_contents(&cx.env, to.client, message);
        }
        cx.env.reply_done(to, len as u64);
        Ok(true)
    }

    /// Moves up to `left` dead letters. False if more are still to come from the disk.
    fn move_back(
        &mut self,
        cx: &mut Context,
        [from, id]: [QueueId; 2],
        left: &mut u64,
        moved: &mut u64,
    ) -> Result<bool> {
        let (dead, to) = (&self.table[from], self.table.get(id));
        let to = to.ok_or_else(|| error!(ShutDown, "the queue of {dead} is gone"))?;
        to.check_open()?;
        if dead.rules.durable && !to.rules.durable && *left > 0 {
            return Err(error!(
                Conflict,
                "{dead} is durable and {to} is not, so a stop would lose what is moved there; \
                 nothing was moved. Make {to} durable first, with `brokerctl queue update NAME \
                 --durable`"
            ));
        }
        self.crowd(cx, id);
        // What is moved must go back to the disk as quickly as it comes from there.
        let must_pause =
            *moved > 0 && cx.objects.is_spilling() && !cx.objects.fits(cx.objects.budget() / 4);
        while *left > 0 && !must_pause && !self.table[from].messages.backlog.is_held_up() {
            let Some(mut message) = self.table[from].messages.pop_oldest() else { return Ok(true) };
            self.table[from].totals.done += 1;
            cx.objects.refund_message(&message);
            message.extras_mut().receipt.iter_mut().for_each(|it| it.is_dead_letter = false);
            relabel(&mut message, &[]);
            self.enqueue(cx, id, message, Duration::ZERO);
            self.mark_dirty(from);
            (*left, *moved) = (*left - 1, *moved + 1);
        }
        if let Some(bundle) =
            self.table[from].messages.backlog.bundles().front().filter(|_| *left > 0)
        {
            cx.objects.check_recall(bundle)?;
        }
        self.awaiting_disk.extend((*left > 0).then_some(from));
        Ok(*left == 0)
    }
}
