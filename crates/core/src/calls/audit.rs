//! For the simulation: recomputes from scratch all that the calls keep count of.

use std::collections::{BTreeMap, BTreeSet};

use super::call::{Hearing, Stage};
use super::window::Allowance;
use super::{Alarm, RECORD_COST};
use crate::State;
use crate::message::Message;
use crate::time::Timer;

impl State {
    /// The requests that the broker keeps.
    fn requests(&self) -> impl Iterator<Item = &Message> {
        self.calls.calls.iter().filter_map(|(_, call)| call.request.as_ref())
    }

    /// What the calls count against the budget, their requests included.
    pub(crate) fn cost_of_calls(&self) -> u64 {
        let calls = &self.calls;
        calls.calls.iter().map(|(_, call)| call.cost()).sum::<u64>()
            + calls.services.iter().map(|(_, service)| service.cost()).sum::<u64>()
            + calls.sequences.iter().map(|(_, sequence)| sequence.cost()).sum::<u64>()
            + calls.handlers.len() as u64 * RECORD_COST
            + self.requests().map(Message::cost).sum::<u64>()
    }

    pub(crate) fn audit_calls(&self) {
        self.audit_accounts();
        self.audit_places();
        self.audit_services();
        for &(due, timer) in &self.timers {
            let planned = match timer {
                Timer::Calls(Alarm::Call(id)) => self.calls.calls[id].wake_at,
                Timer::Calls(Alarm::Service(id)) => self.calls.services[id].wake_at,
                Timer::Calls(Alarm::Sequence(id)) => self.calls.sequences[id].expires_at,
                _ => continue,
            };
            assert_eq!(planned, Some(due), "{timer:?}");
        }
    }

    fn audit_accounts(&self) {
        for (client, holder) in self.clients.iter() {
            let (mut allowance, mut made, mut request_bytes) =
                (Allowance::default(), BTreeMap::new(), 0);
            for (id, call) in self.calls.calls.iter() {
                if call.caller.client != client || call.hearing == Hearing::Done {
                    continue;
                }
                let (room, unread) = (call.window.room, call.window.unread());
                allowance.committed.items += room.items + unread.items;
                allowance.committed.bytes += room.bytes + unread.bytes;
                if let Some((interest, bytes)) = call.window.overdrawn {
                    allowance.overdrafts[interest as usize] += bytes;
                }
                request_bytes += if call.hearing == Hearing::Open { call.request_bytes } else { 0 };
                made.insert(call.caller.id, id);
            }
            let account = &holder.calls;
            assert_eq!((&account.allowance, &account.made), (&allowance, &made), "{client:?}");
            assert_eq!(account.request_bytes, request_bytes, "{client:?}");
            let wishes = self.calls.services.iter().flat_map(|(_, service)| &service.wishes);
            assert_eq!(account.accepts, wishes.filter(|it| it.caller.client == client).count());
        }
    }

    /// Every call is where its stage says, and nowhere else.
    fn audit_places(&self) {
        let (calls, mut stages) = (&self.calls, BTreeMap::new());
        let mut place = |id, stage| assert_eq!(stages.insert(id, stage), None, "{id:?}");
        for (_, service) in calls.services.iter() {
            service.backlog.calls().for_each(|call| place(call, Stage::Queued(None)));
            for &(_, accept) in &service.offers {
                let offer = &self.clients[accept.client].calls.offers[&accept.id];
                offer.calls.iter().for_each(|&call| place(call, Stage::Offered(accept)));
            }
        }
        for (id, handler) in calls.handlers.iter() {
            handler.backlog.calls().for_each(|call| place(call, Stage::Queued(Some(id))));
        }
        for (id, client) in self.clients.iter() {
            client.calls.running.iter().for_each(|&call| place(call, Stage::Running(id)));
        }
        for (_, sequence) in calls.sequences.iter() {
            sequence.waiting.values().for_each(|&call| place(call, Stage::InSequence));
        }
        for (id, call) in calls.calls.iter() {
            assert_eq!(call.stage, stages.remove(&id).unwrap_or(Stage::Over), "{id:?}");
            assert!(call.stage != Stage::Over || call.hearing == Hearing::Ended, "{id:?}");
            assert!(call.deadline.is_none_or(|due| call.wake_at.is_some_and(|at| at <= due)));
        }
        assert!(stages.is_empty(), "{stages:?} are listed, but gone");
    }

    fn audit_services(&self) {
        let calls = &self.calls;
        for (id, service) in calls.services.iter() {
            let own = || calls.calls.iter().map(|(_, call)| call).filter(|call| call.service == id);
            let running = own().filter(|call| matches!(call.stage, Stage::Running(_))).count();
            let unbegun = own().filter(|call| call.stage != Stage::Over).count() - running;
            let paused = own().filter(|call| call.window.need.is_some()).count();
            let handlers = calls.handlers.iter().filter(|(_, it)| it.service == id).count();
            assert_eq!(
                [service.running, service.unbegun, service.paused, service.handlers],
                [running, unbegun, paused, handlers].map(|count| count as u64),
                "{service}"
            );
            assert!(running + unbegun + handlers > 0 || service.is_stirred, "{service} has leaked");
        }
        let listed: BTreeSet<_> = calls.names.values().copied().collect();
        assert!(calls.services.iter().map(|(id, _)| id).collect::<BTreeSet<_>>() == listed);
    }
}
