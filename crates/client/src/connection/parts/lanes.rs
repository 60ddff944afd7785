//! Lanes: the messages that have come under one request's id.
//!
//! Over the rings a message is only an offer until its ticket is taken. A queue's sole consumer has
//! a *lane ahead*, which stays open and is filled before it asks.

use std::collections::{BTreeMap, VecDeque};

use brokerd_protocol::{Block, Delivery, Handle, Request};

use super::returns::Returns;
use crate::connection::parcel::{Contents, Parcel};
use crate::connection::transport::Transport;

/// Which gets a lane of messages sent ahead is good for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Mode {
    pub claim: bool,
    pub cursor: Option<u32>,
}

#[derive(Default)]
pub struct Lanes {
    lanes: BTreeMap<u64, VecDeque<Parcel>>,
    /// Each queue's lane ahead. It has closed if it is not in `lanes`.
    ahead: BTreeMap<Handle, (u64, Mode)>,
}

impl Lanes {
    pub fn open(&mut self, lane: u64) {
        self.lanes.insert(lane, VecDeque::new());
    }

    /// The daemon has taken back what was left in it.
    pub fn close(&mut self, lane: u64) {
        self.lanes.remove(&lane);
    }

    /// How many messages a lane has, if it is open.
    #[inline]
    pub fn len(&self, lane: u64) -> Option<usize> {
        self.lanes.get(&lane).map(VecDeque::len)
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

    /// Makes a lane the lane ahead of `queue`, unless it has closed.
    pub fn set_ahead(&mut self, queue: Handle, lane: u64, mode: Mode) {
        if self.lanes.contains_key(&lane) {
            self.ahead.insert(queue, (lane, mode));
        }
    }

    #[inline]
    pub fn ahead_of(&self, queue: Handle, mode: Mode) -> Option<u64> {
        self.ahead.get(&queue).filter(|ahead| ahead.1 == mode).map(|ahead| ahead.0)
    }

    /// Gives back the messages that `queue` has sent ahead.
    pub fn close_ahead(&mut self, queue: Handle, transport: &mut Transport) {
        if let Some((lane, _)) = self.ahead.remove(&queue)
            && self.lanes.remove(&lane).is_some()
        {
            transport.tell(&Request::Cancel { request: lane });
        }
    }

    /// The next message that `queue` has sent ahead, if it is here already. This is the hot path.
    ///
    /// `prefetch` is given the block of the one after it.
    #[inline(always)]
    pub fn take_next_ahead<T>(
        &mut self,
        queue: Handle,
        mode: Mode,
        transport: &mut Transport,
        adopt: impl FnOnce(&mut Parcel) -> T,
        prefetch: impl FnOnce(&Block),
    ) -> Option<T> {
        let lane = self.ahead_of(queue, mode)?;
        let parcels = self.lanes.get_mut(&lane)?;
        let (ticket, report) =
            parcels.front().and_then(|next| Some((next.ticket?, next.report)))?;
        if transport.take_tickets(ticket, 1)?.watched || report {
            // The message is ours even if the daemon has gone.
            let _ = transport.send_timeless(&Request::Took { lane });
        }
        let adopted = adopt(parcels.front_mut()?);
        parcels.pop_front();
        if let Some(Parcel { contents: Contents::Block(next), .. }) = parcels.front() {
            prefetch(next);
        }
        Some(adopted)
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
        let mut report = false;
        if let Some(ticket) = first.ticket {
            let Some(taken) = transport.take_tickets(ticket, len as u64) else {
                self.close(lane);
                return false;
            };
            report = taken.watched;
        }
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
