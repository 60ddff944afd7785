//! Calls: a request to a service, answered by a stream of responses and one end.
//!
//! Requests wait here until a handler [accepts](dispatch) them. Responses never wait: each goes
//! straight to its caller, and a handler sends only what it has been given [room](window) for.

#[cfg(any(test, feature = "simulation"))]
mod audit;
mod backlog;
mod call;
mod dispatch;
mod ending;
mod handover;
mod responses;
mod sequences;
mod services;
mod window;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use self::call::Call;
use self::sequences::Sequence;
use self::services::{Handler, Service};
use self::window::Allowance;
use crate::by_client::ByClient;
use crate::ids::{BlockId, CallId, ClientId, HandlerId, SequenceId, ServiceId};
use crate::objects::{Context, Objects};
use crate::table::Table;

/// What the bookkeeping of a call, a sequence, a handler or a service counts against the budget.
const RECORD_COST: u64 = 384;

#[derive(Default, Serialize, Deserialize)]
pub struct Calls {
    calls: Table<CallId, Call>,
    services: Table<ServiceId, Service>,
    handlers: Table<HandlerId, Handler>,
    sequences: Table<SequenceId, Sequence>,
    names: BTreeMap<String, ServiceId>,
    users: ByClient<User>,
    dirty: Vec<ServiceId>,
}

/// What one client has here, as a caller and as a handler.
#[derive(Default, Serialize, Deserialize)]
struct User {
    /// Its own calls that are under way or unread, by the ids of their frames.
    made: BTreeMap<u64, CallId>,
    /// The payloads of the requests of those that are under way.
    request_bytes: u64,
    /// The last block that it borrowed for a request.
    last_loan: Option<BlockId>,
    allowance: Allowance,
    /// The streams and the services that wait for it to read.
    starved: BTreeSet<CallId>,
    held_back: BTreeSet<ServiceId>,

    handlers: BTreeSet<HandlerId>,
    /// How many of its accepts wait, or have a lane.
    accepts: usize,
    running: BTreeSet<CallId>,
}

impl Calls {
    pub fn add_client(&mut self, client: ClientId) {
        self.users.insert(client, User::default());
    }

    pub fn remove_client(&mut self, client: ClientId) {
        self.users.remove(client);
    }

    fn mark_dirty(&mut self, id: ServiceId) {
        if let Some(service) = self.services.get_mut(id)
            && !std::mem::replace(&mut service.is_dirty, true)
        {
            self.dirty.push(id);
        }
    }

    /// For [`Timer::Service`](crate::time::Timer::Service).
    pub fn wake(&mut self, id: ServiceId) {
        self.services[id].wake_at = None;
        self.mark_dirty(id);
    }

    /// Lets one dirty service do all that it can. False if there is none.
    #[inline]
    pub fn advance(&mut self, cx: &mut Context) -> bool {
        self.dirty.pop().map(|id| self.advance_service(cx, id)).is_some()
    }

    pub fn note_loan(&mut self, client: ClientId, block: BlockId) {
        self.users[client].last_loan = Some(block);
    }

    /// Whether a client's next request would wait behind others of its own.
    ///
    /// Such a request may use only the part of the budget that is open to backlogs. Otherwise
    /// waiting requests could take the memory that their own responses need.
    pub fn has_backlog(&self, objects: &Objects, client: ClientId) -> bool {
        let user = &self.users[client];
        user.request_bytes >= objects.budget() / 32
            || user.last_loan.is_some_and(|it| objects.is_unsent(it))
    }
}
