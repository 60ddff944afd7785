//! Promises made ahead, so that storing a value or submitting a task needs no round trip.

use brokerd_protocol::{Handle, Request};

use super::{Reply, Session};
use crate::Result;

/// The most that are asked for at once.
const MAX_ORDER: u32 = 512;

#[derive(Default)]
pub(super) struct Stock {
    spares: Vec<Handle>,
    /// The request for more that is under way.
    order: Option<u64>,
    /// How many were last asked for. It doubles with use.
    size: u32,
}

impl Session<'_> {
    /// Takes `count` promises if there are that many, and orders more in good time.
    pub fn take_promises(&mut self, count: usize) -> Result<Option<Vec<Handle>>> {
        if let Some(order) = self.state.promises.order {
            self.pump();
            if let Some(reply) = self.reply(order) {
                self.state.promises.order = None;
                if let Reply::Refs(handles) = reply {
                    // The oldest goes first, so that handles are used in about their order.
                    self.state.promises.spares.splice(..0, handles.into_iter().rev());
                }
            }
        }
        let stock = &mut self.state.promises;
        let taken = stock.spares.len().checked_sub(count).map(|rest| stock.spares.split_off(rest));
        if stock.order.is_none() && stock.spares.len() <= stock.size as usize / 2 {
            stock.size = (2 * stock.size).clamp(2, MAX_ORDER);
            let request = Request::Promise { count: stock.size, spare: true, timeout: None };
            self.state.promises.order = Some(self.ask(&request)?);
        }
        Ok(taken)
    }
}
