//! Requests that go through a backlog, and so may have to wait for what has spilled: peeks, requeues,
//! reading a copy, and making a queue durable.

use std::time::Duration;

use brokerd_protocol::limits::MAX_BATCH;
use brokerd_protocol::{Handle, Peeked, Request, Settings, error};
use serde::{Deserialize, Serialize};

use super::claims::relabel;
use super::{Answer, Queues};
use crate::Result;
use crate::clients::Awaits;
use crate::ids::{Caller, Held, QueueId};
use crate::objects::Context;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Errand {
    pub caller: Caller,
    work: Work,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Work {
    Peek {
        count: u32,
        which: Peeked,
    },
    ReadCopy {
        count: u32,
    },
    /// It waits on the dead letters.
    Requeue {
        to: QueueId,
        left: u64,
        moved: u64,
    },
    MakeDurable,
}

impl Errand {
    /// How many messages it needs at once.
    pub fn wanted(&self) -> u64 {
        match self.work {
            Work::Peek { count, which: Peeked::Ready | Peeked::Delayed } => count.into(),
            _ => 1,
        }
    }

    /// The request for what is left of it.
    pub fn request(&self, on: QueueId) -> Request<'static> {
        let queue = Held::Queue(on).handle();
        match self.work {
            Work::Peek { count, which } => Request::Peek { queue, count, which },
            Work::ReadCopy { count } => Request::ReadCopy { copy: queue, count },
            Work::Requeue { to, left, .. } => {
                Request::Requeue { queue: Held::Queue(to).handle(), count: Some(left) }
            }
            Work::MakeDurable => {
                Request::Update { queue, settings: Settings::new().durable(true).into() }
            }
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
        which: Peeked,
    ) -> Result<()> {
        let (id, count) = (self.find_source(queue)?, count.min(MAX_BATCH as u32));
        self.add_errand(cx, id, Errand { caller, work: Work::Peek { count, which } })
    }

    pub fn ask_for_copies(
        &mut self,
        cx: &mut Context,
        caller: Caller,
        copy: Handle,
        count: u32,
    ) -> Result<()> {
        let (id, count) = (self.find_managed(copy)?, count.clamp(1, MAX_BATCH as u32));
        self.add_errand(cx, id, Errand { caller, work: Work::ReadCopy { count } })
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
        let left = self.table[from].messages.load.items.min(count.unwrap_or(u64::MAX));
        self.add_errand(cx, from, Errand { caller, work: Work::Requeue { to, left, moved: 0 } })
    }

    pub(super) fn ask_for_durability(
        &mut self,
        cx: &mut Context,
        caller: Caller,
        id: QueueId,
    ) -> Result<()> {
        self.add_errand(cx, id, Errand { caller, work: Work::MakeDurable })
    }

    fn add_errand(&mut self, cx: &mut Context, id: QueueId, mut errand: Errand) -> Result<()> {
        if !self.run_errand(cx, id, &mut errand)? {
            cx.env.park(errand.caller, Awaits::Messages(id), None)?;
            self.table[id].errands.push_back(errand);
            self.mark_dirty(id);
        }
        Ok(())
    }

    pub(super) fn drop_errand(&mut self, id: QueueId, caller: Caller) {
        let errands = &mut self.table[id].errands;
        if let Some(position) = errands.iter().position(|it| it.caller == caller) {
            errands.remove(position);
            self.stop_gathering(id);
            self.mark_dirty(id);
        }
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
                Err(error) => {
                    self.stop_gathering(id);
                    cx.env.reply_failure(errand.caller, &error);
                }
            }
        }
    }

    /// False if it has not been answered, as it waits for the disk.
    fn run_errand(&mut self, cx: &mut Context, id: QueueId, errand: &mut Errand) -> Result<bool> {
        let answered = match &mut errand.work {
            &mut Work::Peek { count, which } => {
                return self.show_some(cx, id, errand.caller, count as usize, which);
            }
            &mut Work::ReadCopy { count } => {
                return self.read_copy(cx, id, errand.caller, count as usize);
            }
            Work::Requeue { to, left, moved } => {
                self.move_back(cx, [id, *to], left, moved)?.then_some((*to, *moved))
            }
            Work::MakeDurable => self.try_make_durable(cx, id)?.then_some((id, 0)),
        };
        answered
            .inspect(|&(id, value)| self.answer_for(cx, id, errand.caller, Answer::Changed(value)));
        Ok(answered.is_some())
    }

    /// Moves up to `left` dead letters. False if more are still to come from the disk.
    fn move_back(
        &mut self,
        cx: &mut Context,
        [from, id]: [QueueId; 2],
        left: &mut u64,
        moved: &mut u64,
    ) -> Result<bool> {
        self.take_back_offers(cx, from);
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
        while *left > 0 && !must_pause && !self.table[from].messages.is_held_up() {
            let Some(mut message) = self.table[from].messages.pop_oldest() else { return Ok(true) };
            self.table[from].totals.done += 1;
            cx.objects.refund_message(&message);
            message.extras_mut().receipt.iter_mut().for_each(|it| it.is_dead_letter = false);
            relabel(&mut message, &[]);
            self.enqueue(cx, id, message, Duration::ZERO);
            self.mark_dirty(from);
            (*left, *moved) = (*left - 1, *moved + 1);
        }
        if let Some(bundle) = self.table[from].messages.bundles().next().filter(|_| *left > 0) {
            cx.objects.check_recall(bundle)?;
        }
        self.awaiting_disk.extend((*left > 0).then_some(from));
        Ok(*left == 0)
    }
}
