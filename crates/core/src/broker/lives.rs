//! Clients coming and going.

use brokerd_protocol::{PIN_NAME, error};

use super::{Broker, Router};
use crate::clients::{Access, Awaits, Client, Peer};
use crate::ids::ClientId;
use crate::objects::Limits;
use crate::time::Time;
use crate::{Host, Result};

impl Broker {
    /// Admits a client, and returns its id and the number to tell it.
    pub fn connect(&mut self, peer: Peer, access: Access, now: Time) -> (ClientId, u64) {
        let (uid, number) = (peer.uid, self.clock.next_serial());
        let id = self.clients.connect(peer, access, number, now);
        self.objects.add_client(id, uid);
        self.queues.add_client(id);
        self.calls.add_client(id);
        (id, number)
    }

    pub fn peer(&self, id: ClientId) -> (Peer, Access) {
        (self.clients[id].peer.clone(), self.clients[id].access)
    }

    /// How messages to people refer to a client.
    pub fn label(&self, id: ClientId) -> String {
        self.clients[id].to_string()
    }

    /// Passes a client's work on to others. Its last request must have been handled.
    ///
    /// Returns whether it lingers: it may still have views, so it keeps its blocks until the host
    /// says that it is [`unmapped`](Self::unmapped).
    pub fn disconnect(&mut self, host: &mut dyn Host, id: ClientId) -> bool {
        let lingers = self.router(host).disconnect(id) && self.clients[id].peer.mapped;
        if !lingers {
            self.unmapped(host, id);
        }
        lingers
    }

    /// Forgets a disconnected client, whose mappings are gone.
    pub fn unmapped(&mut self, host: &mut dyn Host, id: ClientId) {
        let mut router = self.router(host);
        router.cx.objects.remove_client(&router.cx.env, id);
        router.plan_tidy();
        self.queues.remove_client(id);
        self.calls.remove_client(id);
        self.clients.remove(id);
    }

    /// What was made while the namespace had no limit on bytes or queues does not count.
    pub fn set_limits(&mut self, host: &mut dyn Host, limits: Limits) {
        let Router { mut cx, queues, .. } = self.router(host);
        if cx.objects.limits() != limits {
            queues.take_back_all(&mut cx);
            cx.objects.set_limits(&cx.env, limits);
        }
    }

    /// Applies the limits on connections to a new peer, to which the config gives `access`.
    pub fn access_within_limits(&self, peer: &Peer, access: Access) -> Result<Access> {
        match self.check_connections(peer, 1) {
            // A fork opens one more connection, only to keep its views valid. That one may pass the
            // limit, up to twice the quota.
            Err(_) if peer.name == PIN_NAME && access != Access::Monitor => {
                self.check_connections(peer, 2).map(|()| Access::PinOnly)
            }
            checked => checked.map(|()| access),
        }
    }

    /// Refuses a peer that has all the connections that it may have, counting `times` its quota.
    fn check_connections(&self, peer: &Peer, times: u64) -> Result<()> {
        let Limits { per_client, per_user } = self.objects.limits();
        // Processes that the daemon cannot see all have the id 0.
        let of_process = per_client.connections.filter(|_| peer.pid != 0);
        for (max, pid, who, key) in [
            (of_process, Some(peer.pid), "this process", "per_client"),
            (per_user.connections, None, "this user", "per_user"),
        ] {
            let counts = |it: &&Client| {
                it.is_connected
                    && it.peer.uid == peer.uid
                    && pid.is_none_or(|pid| it.peer.pid == pid)
            };
            if let Some(max) = max.filter(|&max| {
                self.clients.all().values().filter(counts).count() as u64 / times >= max
            }) {
                return Err(error!(
                    Limit,
                    "{who} is at its limit of {max} connections; close some, or raise \
                     {key}.max_connections in the daemon's config"
                ));
            }
        }
        Ok(())
    }

    /// A client that was [congested](Host::is_congested) has caught up, so its gets may go on.
    pub fn relieve(&mut self, client: ClientId) {
        for (_, awaits) in self.clients.parked_by(client) {
            if let Awaits::Messages(id) = awaits {
                self.queues.recheck(id);
            }
        }
    }
}

impl Router<'_> {
    /// Says whether the client may still use the arena.
    fn disconnect(&mut self, id: ClientId) -> bool {
        self.cx.env.clients.disconnect(id);
        self.cx.env.clients.parked_by(id).into_iter().for_each(|(caller, _)| self.cancel(caller));
        self.calls.disconnect(&mut self.cx, id);
        let may_write = self.queues.disconnect(&mut self.cx, id);
        self.cx.objects.take_back_spares(&mut self.cx.env, id);
        self.scheduler.disconnect(&mut self.cx, self.queues, id);
        self.cx.objects.disconnect(&self.cx.env, id) || may_write
    }

    /// Gives `id` all that client `number` of the same process holds.
    pub(super) fn pin(&mut self, id: ClientId, number: u64) -> Result<()> {
        let (clients, Peer { pid, uid, .. }) =
            (self.cx.env.clients.all(), &self.cx.env.clients[id].peer);
        let source = clients
            .iter()
            .find(|(_, it)| (it.number, it.peer.pid, it.peer.uid) == (number, *pid, *uid));
        let (source, _) =
            source.ok_or_else(|| error!(Stale, "this process has no client {number}"))?;
        self.queues.close_rings_of(&mut self.cx, source);
        self.poll_client(source);
        self.cx.objects.pin(&self.cx.env, id, source);
        Ok(())
    }
}
