//! How a parked request ends unserved, in whichever part it waits.

use std::time::Duration;

use brokerd_protocol::{Error, error};

use super::Router;
use crate::clients::{Awaits, Source};
use crate::ids::Caller;
use crate::objects::MemoryWait;

/// How long a request that was not to wait may still wait for a spill.
const SPILL_TIME: Duration = Duration::from_secs(1);

impl Router<'_> {
    pub(super) fn time_out(&mut self, caller: Caller) {
        let cx = &mut self.cx;
        // An unbounded queue must not be full just because the disk has yet to make room.
        let needs_room = |wait: &MemoryWait| match cx.env.clients.awaits(caller) {
            Some(Awaits::Room(id)) => wait.demand.queue == Some(id),
            _ => wait.demand.caller == caller,
        };
        if cx.objects.is_spilling()
            && cx.objects.waitlist().iter().any(needs_room)
            && cx.env.postpone_try(caller, SPILL_TIME)
        {
            return;
        }
        let full = match cx.env.clients.awaits(caller) {
            None | Some(Awaits::Disk(_)) => return,
            Some(Awaits::Messages(id)) => {
                return self.queues.time_out_get(id, caller, cx.env.now());
            }
            Some(Awaits::Join(id)) => return self.queues.time_out_join(cx, id, caller),
            Some(Awaits::Producers(id)) => return self.queues.time_out_epoch(cx, id, caller),
            Some(Awaits::Requests(id)) => return self.calls.time_out_accept(cx, id, caller),
            Some(Awaits::Refs(id)) => return self.scheduler.time_out_wait(cx, self.queues, id),
            Some(Awaits::Room(id)) => self.queues.time_out_put(cx, id, caller),
            Some(Awaits::Memory | Awaits::CallMemory) => Some(error!(Full, "the arena is full")),
        };
        // A put may have gone in at the last moment, and may now wait for the disk.
        if let Some(full) =
            full.filter(|_| !matches!(cx.env.clients.awaits(caller), Some(Awaits::Disk(_))))
        {
            let shortage =
                self.cx.objects.wait_of(caller).map(|wait| error!(Full, "{}", self.shortage(wait)));
            self.fail(caller, &shortage.unwrap_or(full));
        }
    }

    /// Ends whatever goes by a request's id: the request itself, its lane, or its call.
    pub(super) fn cancel(&mut self, caller: Caller) {
        let clients = &self.cx.env.clients;
        if matches!(clients.awaits(caller), Some(Awaits::Disk(_)))
            && clients.is_connected(caller.client)
        {
            return;
        }
        self.fail(caller, &error!(Cancelled, "the request was cancelled"));
        match self.cx.env.clients[caller.client].lanes.get(&caller.id) {
            Some(&Source::Queue(id)) => self.queues.close_lane(&mut self.cx, id),
            Some(&Source::Service(id)) => self.calls.close_lane(&mut self.cx, id, caller),
            None => {}
        }
        self.calls.cancel(&mut self.cx, caller);
    }

    pub(super) fn fail(&mut self, caller: Caller, error: &Error) {
        let cx = &mut self.cx;
        match cx.env.clients.awaits(caller) {
            Some(Awaits::Memory | Awaits::CallMemory) => {
                cx.objects.fail_wait(&mut cx.env, caller, error)
            }
            Some(Awaits::Requests(id)) => self.calls.fail_accept(cx, id, caller, error),
            Some(Awaits::Refs(id)) => self.scheduler.fail_wait(cx, id, error),
            _ => self.queues.fail(cx, caller, error),
        }
    }
}
