//! Promises made ahead, so that storing a value or submitting a task needs no round trip.

use brokerd_protocol::{Handle, Request};

use crate::connection::reply::Reply;

/// The most that are asked for at once.
const MAX_REFILL: u32 = 512;

#[derive(Default)]
pub struct SparePromises {
    spares: Vec<Handle>,
    /// The id of the request for more that is under way.
    refill: Option<u64>,
    /// How many were last asked for. It doubles with use.
    size: u32,
}

impl SparePromises {
    /// Takes `count` promises if there are that many.
    pub fn take(&mut self, count: usize) -> Option<Vec<Handle>> {
        self.spares.len().checked_sub(count).map(|rest| self.spares.split_off(rest))
    }

    pub fn refill_under_way(&self) -> Option<u64> {
        self.refill
    }

    /// The request for more, if it is time for one.
    pub fn next_refill(&mut self) -> Option<Request<'static>> {
        (self.refill.is_none() && self.spares.len() <= self.size as usize / 2).then(|| {
            self.size = (2 * self.size).clamp(2, MAX_REFILL);
            Request::Promise { count: self.size, spare: true, timeout: None }
        })
    }

    pub fn begin_refill(&mut self, id: u64) {
        self.refill = Some(id);
    }

    pub fn end_refill(&mut self, reply: Reply) {
        self.refill = None;
        if let Reply::Refs(handles) = reply {
            // The oldest goes first, so that handles are used in about their order.
            self.spares.splice(..0, handles.into_iter().rev());
        }
    }
}
