//! Answers that are held back until the disk has caught up.

use brokerd_protocol::error;
use serde::{Deserialize, Serialize};

use crate::Failure;
use crate::clients::Awaits;
use crate::ids::{Caller, QueueId};
use crate::objects::Context;
use crate::queues::Queues;

#[derive(Serialize, Deserialize)]
pub enum Answer {
    /// A success that is only one if the disk agrees.
    Changed(u64),
    /// The same, for a queue that has been made, or made durable.
    Created(QueueId),
    /// A success whatever the disk says. An acknowledgement promises no sync, and a put whose
    /// messages the disk has refused has failed already.
    Done(u64),
    Failed(Failure),
}

/// Its request may have been ended meanwhile.
#[derive(Serialize, Deserialize)]
pub struct HeldAnswer {
    pub change: u64,
    pub caller: Caller,
    pub answer: Answer,
}

impl Queues {
    /// Answers a request that is not parked, once the disk has reported on every change so far.
    pub fn answer_after_sync(&mut self, cx: &mut Context, caller: Caller, answer: Answer) {
        let change = self.disk.last;
        if caller.id == 0 || change == self.disk.reported {
            // What has been reported on and is still unsynced has failed.
            let is_behind = !self.disk.unsynced.is_empty();
            self.answer(cx, caller, answer, is_behind.then_some("the daemon's log says why"));
        } else if cx.env.clients[caller.client].is_connected {
            match cx.env.park(caller, Awaits::Disk(change), None) {
                Ok(()) => self.disk.answers.push_back(HeldAnswer { change, caller, answer }),
                Err(error) => cx.env.reply_failure(caller, &error),
            }
        }
    }

    /// Answers at once, unless the queue is durable.
    pub(in crate::queues) fn answer_for(
        &mut self,
        cx: &mut Context,
        id: QueueId,
        to: Caller,
        answer: Answer,
    ) {
        if self.table[id].awaits_syncs() {
            self.answer_after_sync(cx, to, answer)
        } else {
            self.answer(cx, to, answer, None)
        }
    }

    pub(super) fn answer_through(&mut self, cx: &mut Context, through: u64, failure: Option<&str>) {
        while self.disk.answers.front().is_some_and(|first| first.change <= through)
            && let Some(HeldAnswer { change, caller, answer }) = self.disk.answers.pop_front()
        {
            if cx.env.clients.awaits(caller) == Some(Awaits::Disk(change)) {
                cx.env.unpark(caller);
                // If only puts have failed, nothing that this request stands on is missing.
                self.answer(
                    cx,
                    caller,
                    answer,
                    failure.filter(|_| !self.disk.is_synced_through(change)),
                );
            }
        }
    }

    fn answer(&self, cx: &mut Context, caller: Caller, answer: Answer, failure: Option<&str>) {
        let error = match (answer, failure) {
            (Answer::Done(value), _) | (Answer::Changed(value), None) => {
                return cx.env.reply_done(caller, value);
            }
            (Answer::Created(id), None) if self.table.get(id).is_some() => {
                return self.reply_opened(cx, caller, id);
            }
            (Answer::Created(_), None) => {
                error!(NotFound, "the queue was deleted as soon as it was made; open it again")
            }
            (Answer::Changed(_) | Answer::Created(_), Some(cause)) => error!(
                Storage,
                "that has been done in memory, but a restart would undo it until the disk works \
                 again: {cause}"
            ),
            (Answer::Failed(failure), _) => failure.into(),
        };
        cx.env.reply_failure(caller, &error);
    }
}
