//! The broker: it has the parts, passes on what one has for another, and drives them.

mod access;
mod handover;
mod lives;
mod memory;
mod reports;
mod requests;
mod waiting;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use brokerd_log::{Definition, Stored};
use brokerd_protocol::{Error, Extent, Settings};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::calls::Calls;
use crate::clients::{Clients, Env};
use crate::collector::collect_cycles;
use crate::ids::ClientId;
use crate::objects::{Context, Notice, Objects, Transferred};
use crate::queues::{Queues, Restorer};
use crate::scheduler::Scheduler;
use crate::time::{Clock, Time, Timer};
use crate::{Host, Result};

/// Credit, spare blocks, direct rings and warm pages are taken back once they have gone unused
/// for between one and two of these intervals.
const TIDY_INTERVAL: Duration = Duration::from_secs(2);

/// All that is known of one namespace.
#[derive(Serialize, Deserialize)]
pub struct Broker {
    pub(crate) clock: Clock,
    pub(crate) clients: Clients,
    pub(crate) objects: Objects,
    pub(crate) queues: Queues,
    pub(crate) calls: Calls,
    pub(crate) scheduler: Scheduler,
    pub(crate) tidy_at: Option<Time>,
    /// From a handover until the first flush: the frames of the requests that were waiting.
    resumed: Option<Vec<(ClientId, ByteBuf)>>,
}

/// The parts and the host, for the length of one call into the broker.
struct Router<'a> {
    cx: Context<'a>,
    queues: &'a mut Queues,
    calls: &'a mut Calls,
    scheduler: &'a mut Scheduler,
    tidy_at: &'a mut Option<Time>,
}

impl Broker {
    /// The arena has room for this many `direct_rings`.
    pub fn new(budget: u64, direct_rings: usize, seed: u64, now: Time) -> Self {
        let (mut clock, clients, calls, scheduler): (Clock, _, _, _) = Default::default();
        clock.advance_to(now);
        let (objects, queues) = (Objects::new(budget), Queues::new(seed, direct_rings));
        Self { clock, clients, objects, queues, calls, scheduler, tidy_at: None, resumed: None }
    }

    #[inline]
    fn router<'a>(&'a mut self, host: &'a mut dyn Host) -> Router<'a> {
        let Self { clock, clients, objects, queues, calls, scheduler, tidy_at, .. } = self;
        let cx = Context { env: Env { host, clock, clients }, objects };
        Router { cx, queues, calls, scheduler, tidy_at }
    }

    pub fn budget(&self) -> u64 {
        self.objects.budget()
    }

    /// The arena must be [long enough](crate::arena_len) for it.
    pub fn set_budget(&mut self, host: &mut dyn Host, budget: u64) {
        self.router(host).set_budget(budget);
    }

    /// No payload that it has is larger.
    pub fn largest_payload(&self) -> u64 {
        self.objects.largest_block().max(self.queues.largest_bundle())
    }

    /// How much of the budget is in use outside the arena.
    pub fn bookkeeping(&self) -> u64 {
        self.objects.usage().bookkeeping
    }

    /// When [`flush`](Self::flush) must next be called, if nothing else happens.
    pub fn next_deadline(&self) -> Option<Time> {
        self.clock.timers().next().map(|(due, _)| due)
    }

    /// Does everything that has become possible or due by `now`.
    pub fn flush(&mut self, host: &mut dyn Host, now: Time) {
        if let Some(requests) = self.resumed.take() {
            self.router(host).resume(requests);
        }
        self.clock.advance_to(now);
        self.router(host).flush();
    }

    /// What it has asked the host to trim, oldest first.
    pub fn trimming(&self) -> &VecDeque<Extent> {
        self.objects.trimming()
    }

    /// The host has given back the pages of an extent that it was asked to trim.
    pub fn trimmed(&mut self, extent: Extent) {
        self.objects.trimmed(extent);
    }

    /// Sets the most bytes that may be spilled. The host must have a file for that.
    pub fn set_spill_size(&mut self, host: &mut dyn Host, size: u64) {
        let Context { env, objects } = self.router(host).cx;
        objects.set_spill_size(&env, size);
    }

    /// Takes the host's report on a [transfer](Host::transfer).
    pub fn transferred(&mut self, host: &mut dyn Host, transferred: Transferred) {
        let mut router = self.router(host);
        router.cx.objects.transferred(&mut router.cx.env, transferred);
        router.plan_tidy();
    }

    /// Asks again for every transfer that is not known to have ended, for a host that is new.
    pub fn resend_transfers(&self, host: &mut dyn Host) {
        self.objects.resend_transfers(host);
    }

    /// Creates or adjusts the queues of the config, and returns why any is not as declared.
    pub fn declare(
        &mut self,
        host: &mut dyn Host,
        declared: &BTreeMap<String, Settings>,
    ) -> Vec<Error> {
        let Router { mut cx, queues, .. } = self.router(host);
        queues.declare(&mut cx, declared)
    }

    /// Begins loading the durable queues in `definitions`. No message key or queue number on the
    /// disk is above `highest`.
    pub fn restore<'a>(
        &'a mut self,
        host: &'a mut dyn Host,
        highest: u64,
        definitions: &BTreeMap<u64, Definition>,
    ) -> Result<Restorer<'a>> {
        let Router { cx, queues, .. } = self.router(host);
        queues.restore(cx, highest, definitions)
    }

    /// Takes the disk's report on the changes that were [handed to it](Host::store).
    pub fn stored(&mut self, host: &mut dyn Host, report: Stored) {
        let mut router = self.router(host);
        router.queues.stored(&mut router.cx, report);
        router.plan_tidy();
    }

    /// Hands over again all that is not known to be synced, for a disk that has been opened anew.
    pub fn resend_unsynced(&self, host: &mut dyn Host) {
        self.queues.resend_unsynced(host);
    }
}

impl Router<'_> {
    /// Each round does the first thing that there is to do, which may give an earlier part work.
    fn flush(&mut self) {
        while self.cx.objects.pop_notice().map(|notice| self.pass_on(notice)).is_some()
            || self.cx.objects.take_recall_news().then(|| self.wake_readers()).is_some()
            || self.queues.advance(&mut self.cx)
            || self.calls.advance(&mut self.cx)
            || self.cx.objects.advance(&mut self.cx.env)
            || self.scheduler.advance(&mut self.cx, self.queues)
            || self.cx.objects.take_recheck().then(|| self.serve_waitlist()).is_some()
            || self.cx.env.clock.pop_due().map(|timer| self.fire(timer)).is_some()
        {}
        if self.tidy_at.is_none() && (self.cx.objects.may_have_cycles() || self.queues.has_rings())
        {
            self.plan_tidy();
        }
    }

    fn wake_readers(&mut self) {
        self.queues.wake_readers();
        self.scheduler.wake_readers(&mut self.cx);
    }

    fn pass_on(&mut self, notice: Notice) {
        match notice {
            Notice::QueueUnheld(id) => self.queues.destroy_if_unheld(&mut self.cx, id),
            Notice::Settled(watcher, id) => self.scheduler.settled(&mut self.cx, watcher, id),
            Notice::Freed(id) => self.scheduler.recheck_actor(id),
            Notice::TaskAwaited(id) => self.scheduler.suspect(self.cx.env.clock, id),
        }
    }

    fn fire(&mut self, timer: Timer) {
        let cx = &mut self.cx;
        match timer {
            Timer::Queue(id) => self.queues.wake(id),
            Timer::Claim(client, claim) => self.queues.expire_claim(cx, client, claim),
            Timer::Call(id) => self.calls.review_call(cx, id),
            Timer::Service(id) => self.calls.wake(id),
            Timer::Sequence(id) => self.calls.expire_sequence(cx, id),
            Timer::Memory => self.review_waitlist(),
            Timer::Tasks => self.scheduler.review(cx, self.queues),
            Timer::Request(caller) => self.time_out(caller),
            Timer::Tidy => self.tidy(),
        }
    }

    #[inline]
    fn plan_tidy(&mut self) {
        if self.tidy_at.is_none() {
            let due = self.cx.env.now() + TIDY_INTERVAL;
            self.cx.env.clock.plan(self.tidy_at, Some(due), Timer::Tidy);
        }
    }

    /// Gives back what has gone unused for a while. Once nothing is left, the broker sets no timer.
    fn tidy(&mut self) {
        *self.tidy_at = None;
        let may_free_more = self.queues.tidy(&mut self.cx) | self.cx.objects.may_have_cycles();
        if self.cx.objects.may_have_cycles() {
            collect_cycles(&mut self.cx, self.queues);
        }
        if self.cx.objects.tidy(&mut self.cx.env) || may_free_more {
            self.plan_tidy();
        }
    }

    /// Catches up with the tickets that a client has taken without saying so.
    fn poll_client(&mut self, client: ClientId) {
        self.cx.objects.poll_spares(&mut self.cx.env, client);
        self.queues.poll_takes_of(&mut self.cx, client);
        self.calls.poll_lanes_of(&mut self.cx, client);
    }
}
