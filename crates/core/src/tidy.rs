//! Gives back what has gone unused for a while. Once nothing is left, the broker sets no timer.

use std::mem;
use std::time::Duration;

use super::message::Spent;
use super::time::Timer;
use super::{Broker, Host};

/// Credit, spare blocks, direct rings and warm pages go back after one to two of these without use.
const TIDY_INTERVAL: Duration = Duration::from_secs(2);

impl<H: Host> Broker<H> {
    #[inline]
    pub(super) fn plan_tidy(&mut self) {
        if !mem::replace(&mut self.state.tidy_is_due, true) {
            self.set_timer(TIDY_INTERVAL, Timer::Tidy);
        }
    }

    pub(super) fn tidy(&mut self) {
        self.state.tidy_is_due = false;
        self.spent = Spent::default();
        self.retry_declared_durability();
        self.settle_all_lanes();
        self.tidy_direct_rings();
        for queue in self.state.with_credits.clone() {
            self.end_idle_credits(queue);
        }
        for client in self.state.with_stocks.clone() {
            self.take_back_stocks(client, |stock| !mem::take(&mut stock.active));
        }
        if mem::take(&mut self.state.may_have_cycles) {
            self.collect_cycles();
            self.collect_values();
        }
        let idle = self.state.memory.allocator.take_idle();
        self.trim(idle);

        let state = &self.state;
        let can_free_more = !(state.with_credits.is_empty()
            && state.with_stocks.is_empty()
            && state.direct_rings.open().next().is_none()
            && !state.refs.has_work()
            && state.stirred.is_empty());
        if can_free_more || state.memory.allocator.warm() > 0 {
            self.plan_tidy();
        }
    }

    pub(super) fn settle_all_lanes(&mut self) {
        for queue in self.state.with_lanes.clone() {
            self.settle_lanes(queue, false);
        }
    }
}
