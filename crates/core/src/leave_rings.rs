//! Turning every client with rings into one on the plain socket, for a successor whose rings differ.

use brokerd_protocol::shared::permit;
use brokerd_protocol::{Event, error};

use crate::client::{Caller, Client};
use crate::table::{ClientId, QueueId};
use crate::waiting::Awaits;
use crate::{Broker, Host};

impl<H: Host> Broker<H> {
    /// Whether anything depends on the layout of the rings.
    pub fn uses_rings(&self) -> bool {
        self.state.direct_rings.open().next().is_some() || !self.clients_with_rings().is_empty()
    }

    /// Takes back all that was handed out ahead, and ends all use of shared words and direct rings.
    ///
    /// The rings must be closed, and every request in them must have been handled.
    pub fn leave_rings(&mut self) {
        self.close_direct_rings();
        let queues: Vec<QueueId> = self.state.queues.iter().map(|(id, _)| id).collect();
        for id in queues {
            // So that no direct ring opens on the strength of earlier traffic.
            self.state.queues[id].habit.note_get(false);
            self.close_lanes(id, |_| true);
        }
        for client in self.clients_with_rings() {
            self.drop_credits_of(client);
            self.take_back_stocks(client, |_| true);
            let Client { calls, waiting, .. } = &self.state.clients[client];
            let ids: Vec<u64> = calls.offers.keys().chain(waiting.keys()).copied().collect();
            ids.into_iter().for_each(|id| self.end_ring_request(Caller { client, id }));
            if self.may_use_direct_rings(client) {
                self.state.direct_rings.former_users.insert(client);
            }
            self.state.clients[client].peer.rings = false;
        }
    }

    fn clients_with_rings(&self) -> Vec<ClientId> {
        let clients = self.state.clients.iter();
        clients.filter(|(_, it)| it.connected && it.peer.rings).map(|(id, _)| id).collect()
    }

    /// Ends whatever a request still expects of a shared word.
    fn end_ring_request(&mut self, caller: Caller) {
        match self.awaits(caller) {
            None => return self.take_back_offer(caller),
            Some(Awaits::Room(queue)) => return self.void_permit(queue, caller),
            Some(Awaits::Messages(queue)) => self.state.queues[queue].getters.remove(caller),
            Some(Awaits::Requests(service)) => self.withdraw_wish(service, caller),
            Some(_) => return,
        }
        // The client counts on an offer, which it need not take. An empty one makes it ask again.
        self.unpark(caller);
        self.reply(caller, &Event::Offered { lane: caller.id, ahead: false });
    }

    /// A waiting put goes on without its permit, unless it has been withdrawn already.
    fn void_permit(&mut self, id: QueueId, caller: Caller) {
        let putter = self.state.queues[id].putters.iter_mut().find(|it| it.caller == caller);
        if let Some((word, count)) = putter.and_then(|putter| putter.permit.take())
            && !self.host.advance_permit(caller.client, word, count, permit::voided(count))
        {
            self.fail(caller, &error!(Cancelled, "the put was withdrawn"));
        }
    }
}
