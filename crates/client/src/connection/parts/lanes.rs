//! Lanes: the messages that have come under one request's id.
//!
//! Over the rings a message is only an offer until its ticket is taken.

use std::collections::{BTreeMap, VecDeque};

use brokerd_protocol::{Delivery, Request};

use super::returns::Returns;
use crate::connection::parcel::Parcel;
use crate::connection::transport::Transport;

#[derive(Default)]
pub struct Lanes {
    lanes: BTreeMap<u64, VecDeque<Parcel>>,
}

impl Lanes {
    pub fn open(&mut self, lane: u64) {
        self.lanes.insert(lane, VecDeque::new());
    }

    /// The daemon has taken back what was left in it.
    pub fn close(&mut self, lane: u64) {
        self.lanes.remove(&lane);
    }

    #[inline]
    pub fn receive(&mut self, lane: u64, delivery: &mut Delivery<'_>, returns: &mut Returns) {
        match self.lanes.get_mut(&lane) {
            Some(parcels) => {
                let last = parcels.len();
                parcels.push_back(Parcel::BLANK);
                parcels[last].fill(delivery);
            }
            None => returns.parcel(Parcel::new(delivery)),
        }
    }

    /// Closes a lane, and returns what was in it.
    pub fn remove(&mut self, lane: u64) -> VecDeque<Parcel> {
        self.lanes.remove(&lane).unwrap_or_default()
    }

    /// Takes up to `wanted` messages of a lane, all at once. False if it has none any more.
    #[inline]
    pub fn take(
        &mut self,
        lane: u64,
        wanted: usize,
        transport: &mut Transport,
        sink: &mut impl FnMut(Parcel),
    ) -> bool {
        let Some(parcels) = self.lanes.get_mut(&lane) else { return false };
        let Some(first) = parcels.front() else { return false };
        let len = wanted.min(parcels.len());
        if first.ticket.is_some_and(|ticket| !transport.take_tickets(ticket, len as u64)) {
            self.close(lane);
            return false;
        }
        let mut report = false;
        for parcel in std::iter::from_fn(|| parcels.pop_front()).take(len) {
            report |= parcel.report;
            sink(parcel);
        }
        if report {
            // The messages are ours even if the daemon has gone.
            let _ = transport.send_timeless(&Request::Took { lane });
        }
        true
    }
}
