//! Clients that have gone, but whose processes or children may still have views.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Namespace, Step};
use crate::server::arena::Lease;
use crate::server::now;
use brokerd_core::{ClientId, Time};

/// Nothing tells when a mapping goes, so we look: soon at first, and then ever less often.
const FIRST_LOOK: Duration = Duration::from_millis(1);
const RAREST_LOOK: Duration = Duration::from_millis(500);

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Ghosts {
    all: Vec<Ghost>,
    next_look: Option<Time>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Ghost {
    client: ClientId,
    lease: Lease,
    gone_at: Time,
    next_look: Time,
}

impl Ghosts {
    pub fn next_look(&self) -> Option<Time> {
        self.next_look
    }
}

impl Namespace {
    pub fn has_ghosts(&self) -> bool {
        !self.register.ghosts.all.is_empty()
    }

    #[cfg(test)]
    pub(super) fn is_ghost(&self, client: ClientId) -> bool {
        self.register.ghosts.all.iter().any(|ghost| ghost.client == client)
    }

    /// Keeps the blocks of a client that has gone for as long as its lease is in use.
    pub(super) fn await_unmapping(&mut self, client: ClientId, lease: Lease) {
        let host = &mut self.broker.host;
        if host.journal.reading(|| host.arena.is_mapped(lease).into()) == 0 {
            return self.broker.unmapped(client);
        }
        let (ghosts, next_look) = (&mut self.register.ghosts, now() + FIRST_LOOK);
        ghosts.all.push(Ghost { client, lease, gone_at: now(), next_look });
        ghosts.next_look = ghosts.next_look.into_iter().chain([next_look]).min();
    }

    #[inline]
    pub(super) fn look_for_ghosts(&mut self, now: Time) {
        let ghosts = &mut self.register.ghosts;
        if ghosts.next_look.is_none_or(|due| due > now) {
            return;
        }
        let mut unmapped = Vec::new();
        // Those that are nearly due come along, so that many ghosts share one wake-up.
        for ghost in ghosts.all.iter_mut().filter(|ghost| ghost.next_look <= now + RAREST_LOOK / 2)
        {
            ghost.next_look = now + (now - ghost.gone_at).clamp(FIRST_LOOK, RAREST_LOOK);
            if !self.broker.host.arena.is_mapped(ghost.lease) {
                unmapped.push(ghost.client);
            }
        }
        unmapped.sort_unstable();
        self.unmapped(&unmapped);
    }

    /// `clients` are sorted.
    pub(super) fn unmapped(&mut self, clients: &[ClientId]) {
        self.note(&Step::Unmapped { clients: clients.into() });
        let ghosts = &mut self.register.ghosts;
        ghosts.all.retain(|ghost| clients.binary_search(&ghost.client).is_err());
        ghosts.next_look = ghosts.all.iter().map(|ghost| ghost.next_look).min();
        clients.iter().for_each(|&client| self.broker.unmapped(client));
    }
}
