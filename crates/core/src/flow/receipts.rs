//! Receipts tell a producer how its message left the queue.

use brokerd_protocol::{Event, Fate, Post};

use crate::message::Message;
use crate::table::ClientId;
use crate::{Broker, Host};

impl Message {
    #[inline(always)]
    pub(super) fn ask_for_receipt(&mut self, producer: ClientId, post: &Post<'_>) {
        if post.receipt != 0 {
            let extras = self.extras.get_or_insert_default();
            (extras.receipt, extras.is_followed) = (Some((producer, post.receipt)), post.follow);
        }
    }

    #[inline(always)]
    pub(super) fn owes_receipt(&self) -> bool {
        self.extras.as_ref().is_some_and(|extras| extras.receipt.is_some())
    }
}

impl<H: Host> Broker<H> {
    /// Sends the receipt that a message still owes, if any, and if its producer is still there.
    #[inline(always)]
    pub(super) fn send_receipt(&mut self, message: &mut Message, fate: Fate) {
        if let Some(extras) = &mut message.extras
            && let Some((producer, receipt)) = extras.receipt
        {
            // Whoever drops dead letters has dealt with them.
            let fate =
                if extras.is_followed_dead && fate == Fate::Dropped { Fate::Done } else { fate };
            extras.is_followed_dead = extras.is_followed && fate == Fate::DeadLettered;
            if !extras.is_followed_dead {
                extras.receipt = None;
            }
            if self.state.clients.get(producer).is_some_and(|client| client.connected) {
                self.host.send(producer, 0, &Event::Receipt { receipt, fate });
            }
        }
    }
}
