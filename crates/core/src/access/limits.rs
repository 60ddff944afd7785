//! Holding clients and users to their quotas.
//!
//! What would exceed one is refused at once. If it waited, it would hold up those behind it.

use brokerd_protocol::{PIN_NAME, error};

use super::Access;
use super::accounts::{Limits, Payer};
use crate::memory::OBJECT_COST;
use crate::table::QueueId;
use crate::{Broker, ClientId, Host, Peer, Result};
use brokerd_units::format_size;

/// Whose quota it is and the config's name for it, in the order of an account's standing.
const SCOPES: [(&str, &str); 2] = [("this client", "per_client"), ("this user", "per_user")];

impl<H: Host> Broker<H> {
    /// What was made while the namespace had no limit on bytes or queues does not count.
    pub fn set_limits(&mut self, limits: Limits) {
        if std::mem::replace(&mut self.state.memory.accounts.limits, limits) == limits {
            return;
        }
        self.close_direct_rings();
        for id in self.state.clients.iter().map(|(id, _)| id).collect::<Vec<_>>() {
            self.take_back_ahead(id);
            let client = &mut self.state.clients[id];
            client.payer =
                client.payer.or_else(|| self.state.memory.accounts.open(client.peer.uid));
        }
    }

    /// What a peer that is due `access` gets, now that it has as many connections as it has.
    pub fn access_within_limits(&self, peer: &Peer, access: Access) -> Result<Access> {
        match self.check_connections(peer, 1) {
            // A fork at the limit must still be able to keep its views.
            Err(_) if peer.name == PIN_NAME => {
                self.check_connections(peer, 2).map(|()| Access::PinOnly)
            }
            checked => checked.map(|()| access),
        }
    }

    /// Refuses a peer that has all the connections that it may have, counting `times` its quota.
    fn check_connections(&self, peer: &Peer, times: u64) -> Result<()> {
        let Limits { per_client, per_user } = self.state.memory.accounts.limits;
        let of_user = || {
            let clients = self.state.clients.iter().map(|(_, client)| client);
            clients.filter(|client| client.connected && client.peer.uid == peer.uid)
        };
        let refuse = |who: &str, key: &str, max: u64| {
            Err(error!(
                Limit,
                "{who} is at its limit of {max} connections; close some, or raise \
                 {key}.max_connections in the daemon's config"
            ))
        };
        // Processes that the daemon cannot see all have the id 0.
        if let Some(max) = per_client.connections.filter(|_| peer.pid != 0)
            && of_user().filter(|other| other.peer.pid == peer.pid).count() as u64 / times >= max
        {
            return refuse("this process", "per_client", max);
        }
        match per_user.connections {
            Some(max) if of_user().count() as u64 / times >= max => {
                refuse("this user", "per_user", max)
            }
            _ => Ok(()),
        }
    }

    #[inline]
    pub(crate) fn payer(&self, client: ClientId) -> Option<Payer> {
        self.state.clients[client].payer
    }

    /// Refuses blocks of these sizes to a client that cannot afford them.
    pub(crate) fn check_blocks(&mut self, client: ClientId, sizes: &[u64]) -> Result<()> {
        let costs = sizes.iter().map(|size| size.saturating_add(OBJECT_COST));
        self.check_bytes(client, costs.fold(0, u64::saturating_add))
    }

    /// Refuses the next letter of a queue's first putter, if its client cannot afford it, or if the
    /// queue has become durable meanwhile and cannot keep it.
    pub(crate) fn check_letter(&mut self, client: ClientId, id: QueueId) -> Result<()> {
        let queue = &self.state.queues[id];
        let Some(letter) = queue.putters.front().and_then(|putter| putter.letters.front()) else {
            return Ok(());
        };
        self.check_storable(id, &letter.message)?;
        self.check_bytes(client, letter.message.cost() * queue.copies())
    }

    pub(crate) fn check_bytes(&mut self, client: ClientId, cost: u64) -> Result<()> {
        let Some(payer) = self.payer(client) else { return Ok(()) };
        if self.state.memory.accounts.room(payer) < cost {
            self.settle_user(client);
        }
        for ((quota, usage), (who, key)) in
            self.state.memory.accounts.standing(payer).into_iter().zip(SCOPES)
        {
            if let Some(max) = quota.bytes.filter(|max| max.saturating_sub(usage.bytes) < cost) {
                let [cost, used, max] = [cost, usage.bytes, max].map(format_size);
                return Err(error!(
                    Limit,
                    "{who} has {used} in the arena, and {cost} more would be over its limit of \
                     {max}; let consumers catch up, or raise {key}.max_bytes in the daemon's config"
                ));
            }
        }
        Ok(())
    }

    /// Leaves on the accounts of a client's user only what is really in use.
    fn settle_user(&mut self, client: ClientId) {
        let uid = self.state.clients[client].peer.uid;
        let clients = self.state.clients.iter().filter(|(_, other)| other.peer.uid == uid);
        for id in clients.map(|(id, _)| id).collect::<Vec<_>>() {
            self.take_back_ahead(id);
        }
        self.settle_all_lanes();
    }

    fn take_back_ahead(&mut self, client: ClientId) {
        self.take_back_stocks(client, |_| true);
        for queue in self.state.clients[client].credits.clone() {
            self.take_back_credit(queue, client);
        }
    }

    /// Has `create` make a queue that counts against a client, if there is room for it.
    pub(crate) fn create_for(
        &mut self,
        client: ClientId,
        create: impl FnOnce(&mut Self) -> QueueId,
    ) -> Result<QueueId> {
        self.check_room_for_queue()?;
        let Some(payer) = self.payer(client) else { return Ok(create(self)) };
        for ((quota, usage), (who, key)) in
            self.state.memory.accounts.standing(payer).into_iter().zip(SCOPES)
        {
            if let Some(max) = quota.queues.filter(|&max| usage.queues >= max) {
                return Err(error!(
                    Limit,
                    "{who} is at its limit of {max} queues; delete some, or raise {key}.max_queues \
                     in the daemon's config"
                ));
            }
        }
        let id = create(self);
        self.state.memory.accounts.charge_queue(payer, id);
        // The disk must learn whose it is.
        self.store_queue(id);
        Ok(id)
    }
}
