//! Lingering clients: those that have disconnected, but whose processes or children may still have
//! views.

use std::time::Duration;

use brokerd_handover as record;
use serde::{Deserialize, Serialize};

use super::{Namespace, Step};
use crate::server::arena::MappingId;
use crate::server::now;
use brokerd_core::{ClientId, Time};

/// Nothing tells when a mapping goes, so we look: soon at first, and then ever less often.
const FIRST_LOOK: Duration = Duration::from_millis(1);
const RAREST_LOOK: Duration = Duration::from_millis(500);

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Lingering {
    all: Vec<LingeringClient>,
    next_look: Option<Time>,
}

#[derive(Clone, Serialize, Deserialize)]
struct LingeringClient {
    client: ClientId,
    mapping_id: MappingId,
    gone_at: Time,
    next_look: Time,
}

impl Lingering {
    pub fn next_look(&self) -> Option<Time> {
        self.next_look
    }

    pub fn export(&self) -> Vec<record::Lingering> {
        let record = |it: &LingeringClient| record::Lingering {
            client: it.client.0,
            mapping: it.mapping_id.0,
            gone_at: it.gone_at.0,
        };
        self.all.iter().map(record).collect()
    }

    /// Each is looked at in the first turn.
    pub fn import(records: &[record::Lingering]) -> Self {
        let client = |it: &record::Lingering| LingeringClient {
            client: ClientId(it.client),
            mapping_id: MappingId(it.mapping),
            gone_at: Time(it.gone_at),
            next_look: Time(0),
        };
        Self {
            all: records.iter().map(client).collect(),
            next_look: records.first().map(|_| Time(0)),
        }
    }
}

impl Namespace {
    pub fn has_lingering_clients(&self) -> bool {
        !self.attributes.lingering.all.is_empty()
    }

    #[cfg(test)]
    pub(super) fn is_lingering(&self, client: ClientId) -> bool {
        self.attributes.lingering.all.iter().any(|gone| gone.client == client)
    }

    /// Keeps the blocks of a client that has gone for as long as its description of the arena is
    /// open or mapped.
    pub(super) fn await_unmapping(&mut self, client: ClientId, mapping_id: MappingId) {
        let host = &mut self.host;
        if host.journal.reading(|| host.arena.is_mapped(mapping_id).into()) == 0 {
            return self.broker.unmapped(host, client);
        }
        let (lingering, next_look) = (&mut self.attributes.lingering, now() + FIRST_LOOK);
        lingering.all.push(LingeringClient { client, mapping_id, gone_at: now(), next_look });
        lingering.next_look = lingering.next_look.into_iter().chain([next_look]).min();
    }

    #[inline]
    pub(super) fn check_lingering(&mut self, now: Time) {
        let lingering = &mut self.attributes.lingering;
        if lingering.next_look.is_none_or(|due| due > now) {
            return;
        }
        let mut unmapped = Vec::new();
        // Those that are nearly due come along, so that many clients share one wake-up.
        for gone in lingering.all.iter_mut().filter(|gone| gone.next_look <= now + RAREST_LOOK / 2)
        {
            gone.next_look = now + (now - gone.gone_at).clamp(FIRST_LOOK, RAREST_LOOK);
            if !self.host.arena.is_mapped(gone.mapping_id) {
                unmapped.push(gone.client);
            }
        }
        unmapped.sort_unstable();
        self.unmapped(&unmapped);
    }

    /// `clients` are sorted.
    pub(super) fn unmapped(&mut self, clients: &[ClientId]) {
        self.note(&Step::Unmapped { clients: clients.into() });
        let lingering = &mut self.attributes.lingering;
        lingering.all.retain(|gone| clients.binary_search(&gone.client).is_err());
        lingering.next_look = lingering.all.iter().map(|gone| gone.next_look).min();
        clients.iter().for_each(|&client| self.broker.unmapped(&mut self.host, client));
    }
}
