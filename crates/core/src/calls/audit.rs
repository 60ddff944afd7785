//! For the simulation: recomputes from scratch all that this part keeps count of.

use std::collections::{BTreeMap, BTreeSet};

use super::call::{Call, Reading, Stage};
use super::sequences::Sequence;
use super::services::Service;
use super::window::Allowance;
use super::{Calls, RECORD_COST};
use crate::objects::Tally;
use crate::time::{Clock, Timer};

impl Calls {
    pub fn tally<'a>(&'a self, tally: &mut Tally<'a>) {
        tally.messages.extend(self.calls.values().filter_map(|call| call.request.as_ref()));
        tally.bookkeeping += self.calls.values().map(Call::cost).sum::<u64>()
            + self.services.values().map(Service::cost).sum::<u64>()
            + self.sequences.values().map(Sequence::cost).sum::<u64>()
            + self.handlers.len() as u64 * RECORD_COST;
    }

    pub fn audit(&self, clock: &Clock) {
        self.audit_users();
        self.audit_places();
        self.audit_services();
        for (due, timer) in clock.timers() {
            let planned = match timer {
                Timer::Call(id) => self.calls[id].wake_at,
                Timer::Service(id) => self.services[id].wake_at,
                Timer::Sequence(id) => self.sequences[id].expires_at,
                _ => continue,
            };
            assert_eq!(planned, Some(due), "{timer:?}");
        }
    }

    fn audit_users(&self) {
        for (client, user) in self.users.iter() {
            let (mut allowance, mut made, mut request_bytes) =
                (Allowance::default(), BTreeMap::new(), 0);
            for (id, call) in self
                .calls
                .iter()
                .filter(|(_, it)| it.caller.client == client && it.reading != Reading::Done)
            {
                allowance.add(&call.window);
                request_bytes += if call.is_open() { call.request_bytes } else { 0 };
                made.insert(call.caller.id, id);
            }
            assert_eq!((&user.allowance, &user.made), (&allowance, &made), "{client:?}");
            assert_eq!(user.request_bytes, request_bytes, "{client:?}");
            let waiting = self.services.values().flat_map(|it| &it.accepts).map(|it| it.caller);
            let offered = self.services.values().flat_map(|it| it.lanes.iter()).map(|it| it.caller);
            assert_eq!(
                user.accepts,
                waiting.chain(offered).filter(|it| it.client == client).count()
            );
        }
    }

    /// Every call is where its stage says, and nowhere else.
    fn audit_places(&self) {
        let mut stages = BTreeMap::new();
        let mut place = |id, stage| assert_eq!(stages.insert(id, stage), None, "{id:?}");
        for service in self.services.values() {
            service.backlog.calls().for_each(|call| place(call, Stage::Queued(None)));
            for lane in service.lanes.iter() {
                lane.offers.iter().for_each(|&call| place(call, Stage::Offered(lane.caller)));
            }
        }
        for (id, handler) in self.handlers.iter() {
            handler.backlog.calls().for_each(|call| place(call, Stage::Queued(Some(id))));
        }
        for (id, user) in self.users.iter() {
            user.running.iter().for_each(|&call| place(call, Stage::Running(id)));
        }
        for sequence in self.sequences.values() {
            sequence.waiting.values().for_each(|&call| place(call, Stage::InSequence));
        }
        for (id, call) in self.calls.iter() {
            assert_eq!(call.stage, stages.remove(&id).unwrap_or(Stage::Over), "{id:?}");
            assert!(call.stage != Stage::Over || call.reading == Reading::Ended, "{id:?}");
            assert!(call.deadline.is_none_or(|due| call.wake_at.is_some_and(|at| at <= due)));
        }
        assert!(stages.is_empty(), "{stages:?} are listed, but gone");
    }

    fn audit_services(&self) {
        for (id, service) in self.services.iter() {
            let own = || self.calls.values().filter(|call| call.service == id);
            let running = own().filter(|call| matches!(call.stage, Stage::Running(_))).count();
            let unbegun = own().filter(|call| call.stage != Stage::Over).count() - running;
            let paused = own().filter(|call| call.window.need.is_some()).count();
            let own_handlers = || self.handlers.iter().filter(|(_, it)| it.service == id);
            let handlers = own_handlers().count();
            let loading = own_handlers().filter(|(_, it)| it.is_loading).count();
            let draining = own_handlers().filter(|(_, it)| it.drains_until.is_some());
            assert!(service.draining == draining.map(|(id, _)| id).collect(), "{service}");
            for it in service.draining.iter().map(|&id| &self.handlers[id]) {
                let is_timed = service.wake_at.is_some() && service.wake_at <= it.drains_until;
                assert!(service.is_dirty || (is_timed && !it.sequences.is_empty()), "{service}");
            }
            assert_eq!(
                [
                    service.running,
                    service.unbegun,
                    service.paused,
                    service.handlers,
                    service.loading
                ],
                [running, unbegun, paused, handlers, loading].map(|count| count as u64),
                "{service}"
            );
            assert!(running + unbegun + handlers > 0 || service.is_dirty, "{service} has leaked");
        }
        let listed: BTreeSet<_> = self.names.values().copied().collect();
        assert!(self.services.iter().map(|(id, _)| id).collect::<BTreeSet<_>>() == listed);
    }
}
