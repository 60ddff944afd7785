//! The life of a request that cannot be answered at once: parked, then served, timed out or cancelled.

use std::time::Duration;

use brokerd_protocol::limits::{MAX_WAITING_BYTES, MAX_WAITING_REQUESTS};
use brokerd_protocol::{Error, error};
use serde::{Deserialize, Serialize};

use super::client::Caller;
use super::table::{ClientId, QueueId, ServiceId, WaiterId};
use super::time::Timer;
use super::{Broker, Host, Result, Time};

/// Where the rest of a parked request is kept.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Awaits {
    Room(QueueId),
    Messages(QueueId),
    Join(QueueId),
    Producers(QueueId),
    Refs(WaiterId),
    Memory,
    /// Memory for the request of a call.
    CallMemory,
    Requests(ServiceId),
    /// It has had its effect, and only its answer waits for the change with this number.
    Disk(u64),
}

#[derive(Serialize, Deserialize)]
pub(super) struct Waiting {
    awaits: Awaits,
    pub deadline: Option<Time>,
    bytes: usize,
}

impl<H: Host> Broker<H> {
    /// Records that a request waits. `bytes` is about how much of the daemon's memory it occupies.
    pub(super) fn park(
        &mut self,
        caller: Caller,
        awaits: Awaits,
        timeout: Option<Duration>,
        bytes: usize,
    ) -> Result<()> {
        let client = &self.state.clients[caller.client];
        if caller.id == 0
            || client.waiting.contains_key(&caller.id)
            || client.lanes.contains_key(&caller.id)
        {
            return Err(error!(
                Invalid,
                "id {} is 0 or in use; a request that may wait needs its own", caller.id
            ));
        }
        if client.waiting.len() + client.lanes.len() - client.lanes_ahead >= MAX_WAITING_REQUESTS
            || client.waiting_bytes + bytes > MAX_WAITING_BYTES
        {
            return Err(error!(
                Limit,
                "this client is at its limit of {MAX_WAITING_REQUESTS} waiting requests or \
                 {MAX_WAITING_BYTES} bytes in them; let some finish, or use another connection"
            ));
        }
        let deadline = timeout.map(|timeout| self.set_timer(timeout, Timer::Request(caller)));
        let client = &mut self.state.clients[caller.client];
        client.waiting.insert(caller.id, Waiting { awaits, deadline, bytes });
        client.waiting_bytes += bytes;
        Ok(())
    }

    /// Records that a request waits no more. Whoever keeps the rest of it must answer it.
    pub(super) fn unpark(&mut self, caller: Caller) {
        let client = &mut self.state.clients[caller.client];
        if let Some(waiting) = client.waiting.remove(&caller.id) {
            client.waiting_bytes -= waiting.bytes;
            self.cancel_timer(waiting.deadline, Timer::Request(caller));
        }
    }

    /// Lets a parked request, whose time is up, wait this much longer.
    pub(super) fn postpone(&mut self, caller: Caller, by: Duration) {
        let deadline = self.set_timer(by, Timer::Request(caller));
        if let Some(waiting) = self.state.clients[caller.client].waiting.get_mut(&caller.id) {
            waiting.deadline = Some(deadline);
        }
    }

    pub(super) fn awaits(&self, caller: Caller) -> Option<Awaits> {
        self.state.clients[caller.client].waiting.get(&caller.id).map(|waiting| waiting.awaits)
    }

    /// Whether a parked request's time is up, so that this flush ends it.
    pub(super) fn is_overdue(&self, caller: Caller) -> bool {
        let waiting = self.state.clients[caller.client].waiting.get(&caller.id);
        waiting.and_then(|waiting| waiting.deadline).is_some_and(|due| due <= self.state.now)
    }

    /// A client that was [congested](Host::is_congested) has caught up, so its gets may go on.
    pub fn relieve(&mut self, client: ClientId) {
        let waiting = self.state.clients[client].waiting.values();
        for awaits in waiting.map(|waiting| waiting.awaits).collect::<Vec<_>>() {
            if let Awaits::Messages(queue) = awaits {
                self.stir(queue);
            }
        }
    }

    pub(super) fn time_out(&mut self, caller: Caller) {
        let error = match self.awaits(caller) {
            None | Some(Awaits::Disk(_)) => return,
            Some(Awaits::Messages(queue)) => return self.make_overdue(queue, caller),
            Some(Awaits::Refs(waiter)) => return self.time_out_waiter(waiter),
            Some(Awaits::Room(queue)) => {
                // A batch that has only waited for puts on credit still goes in as far as it can.
                self.admit(queue);
                if self.grant_overtime(queue, caller) {
                    return;
                }
                self.no_memory(caller).unwrap_or_else(|| self.state.queues[queue].full())
            }
            Some(Awaits::Requests(service)) => return self.time_out_accept(service, caller),
            Some(Awaits::Memory | Awaits::CallMemory) => {
                self.no_memory(caller).unwrap_or_else(|| error!(Full, "the arena is full"))
            }
            Some(Awaits::Join(queue)) => {
                error!(TimedOut, "{} still has unfinished messages", self.state.queues[queue])
            }
            Some(Awaits::Producers(queue)) => {
                error!(
                    TimedOut,
                    "other producers of {} have not ended the epoch", self.state.queues[queue]
                )
            }
        };
        self.fail(caller, &error);
    }

    pub(super) fn cancel(&mut self, caller: Caller) {
        let is_too_late = matches!(self.awaits(caller), Some(Awaits::Disk(_)));
        if is_too_late && self.state.clients[caller.client].connected {
            return;
        }
        self.fail(caller, &error!(Cancelled, "the request was cancelled"));
        self.cancel_call_or_offer(caller);
        if let Some(&queue) = self.state.clients[caller.client].lanes.get(&caller.id) {
            self.close_lanes(queue, |lane| lane.caller == caller);
        }
    }

    pub(super) fn cancel_all(&mut self, client: ClientId) {
        while let Some((&id, _)) = self.state.clients[client].waiting.first_key_value() {
            self.cancel(Caller { client, id });
        }
    }

    /// Ends a parked request, wherever it waits.
    pub(super) fn fail(&mut self, caller: Caller, error: &Error) {
        let Some(awaits) = self.awaits(caller) else { return };
        self.unpark(caller);
        self.leave_line(caller);
        match awaits {
            Awaits::Room(queue) => return self.withdraw_putter(queue, caller, error),
            Awaits::Messages(queue) => self.state.queues[queue].getters.remove(caller),
            Awaits::Join(queue) => {
                self.state.queues[queue].joiners.retain(|joiner| joiner.caller != caller)
            }
            Awaits::Producers(queue) => {
                self.state.queues[queue].producers.at_barrier.retain(|_, other| *other != caller)
            }
            Awaits::Refs(waiter) => self.withdraw_waiter(waiter),
            Awaits::Requests(service) => self.withdraw_wish(service, caller),
            Awaits::Memory | Awaits::CallMemory | Awaits::Disk(_) => {}
        }
        self.reply_failure(caller, error);
    }
}
