//! Answers that are held back until the disk has caught up.

use brokerd_protocol::{Error, error};
use serde::{Deserialize, Serialize};

use crate::client::Caller;
use crate::table::QueueId;
use crate::waiting::Awaits;
use crate::{Broker, Failure, Host};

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

impl From<&Error> for Answer {
    fn from(error: &Error) -> Self {
        Self::Failed(error.into())
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Awaited {
    change: u64,
    caller: Caller,
    answer: Answer,
}

impl<H: Host> Broker<H> {
    /// Answers a request that is not parked, once the disk has reported on every change so far.
    pub(crate) fn answer_after_sync(&mut self, caller: Caller, answer: Answer) {
        let change = self.state.disk.last;
        if caller.id == 0 || change == self.state.disk.reported {
            // What has been reported on and is still unsynced has failed.
            let is_behind = !self.state.disk.unsynced.is_empty();
            return self.answer(caller, answer, is_behind.then_some("the daemon's log says why"));
        }
        if !self.state.clients[caller.client].connected {
            return;
        }
        match self.park(caller, Awaits::Disk(change), None, 0) {
            Ok(()) => self.state.disk.awaited.push_back(Awaited { change, caller, answer }),
            Err(error) => self.reply_failure(caller, &error),
        }
    }

    /// Answers at once, unless the queue is durable.
    pub(crate) fn answer_for(&mut self, id: QueueId, caller: Caller, answer: Answer) {
        if self.state.queues[id].rules.durable {
            self.answer_after_sync(caller, answer);
        } else {
            self.answer(caller, answer, None);
        }
    }

    /// What a request waits for, if its client is still there.
    pub(super) fn still_awaits(&self, caller: Caller) -> Option<Awaits> {
        self.state.clients.get(caller.client).and_then(|_| self.awaits(caller))
    }

    pub(super) fn answer_through(&mut self, through: u64, failure: Option<&str>) {
        while self.state.disk.awaited.front().is_some_and(|first| first.change <= through)
            && let Some(Awaited { change, caller, answer }) = self.state.disk.awaited.pop_front()
        {
            if matches!(self.still_awaits(caller), Some(Awaits::Disk(awaited)) if awaited == change)
            {
                self.unpark(caller);
                // If only puts have failed, nothing that this request stands on is missing.
                let is_behind = !self.state.disk.is_synced_through(change);
                self.answer(caller, answer, failure.filter(|_| is_behind));
            }
        }
    }

    fn answer(&mut self, caller: Caller, answer: Answer, failure: Option<&str>) {
        let error = match (answer, failure) {
            (Answer::Done(value), _) | (Answer::Changed(value), None) => {
                return self.reply_done(caller, value);
            }
            (Answer::Created(id), None) if self.state.queues.get(id).is_some() => {
                return self.reply_opened(caller, id);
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
        self.reply_failure(caller, &error);
    }
}
