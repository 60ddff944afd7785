//! Moving every client from its rings to its socket, for a successor whose rings have another
//! layout.
//!
//! It needs no help from a client, which may be stopped. The client finds its ring closed when it
//! next writes, and sends again on the socket each frame that was not whole in the ring.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::rc::Rc;

use brokerd_protocol::Error;

use super::input::corrupt_ring;
use super::{Namespace, Step};
use crate::server::inbox::Inbox;
use crate::server::link::{Link, hang_up};
use brokerd_core::{ClientId, Time};

impl Namespace {
    /// How many of its clients have rings.
    pub fn clients_with_rings(&self) -> usize {
        self.sessions.iter().filter(|(_, session)| session.has_ring()).count()
    }

    /// Returns the clients that must be dismissed, and why.
    ///
    /// It is one step, and nothing goes through a socket in it. So if the daemon dies before the
    /// next, a replay finishes the move and loses nobody.
    pub fn leave_rings(&mut self, now: Time) -> BTreeMap<ClientId, Error> {
        self.note(&Step::LeaveRings { now });
        let mut clients = self.clients();
        clients.retain(|&client| self.sessions[client].has_ring());
        let mut faults = BTreeMap::new();
        for &client in &clients {
            faults.extend(self.close_ring(client).err().map(|fault| (client, fault)));
        }
        // As in a turn of the loop, the frames are merged by their stamps.
        let mut due: BinaryHeap<_> = clients.iter().map(|&it| Reverse((Time(0), it))).collect();
        while let Some(Reverse((_, client))) = due.pop() {
            let until = due.peek().map_or(now, |&Reverse((stamp, _))| stamp);
            match self.apply_noted(client, now, until) {
                Ok(later) => due.extend(later.map(|stamp| Reverse((stamp, client)))),
                Err(fault) => _ = faults.insert(client, fault),
            }
        }
        self.broker.leave_rings(&mut self.host, now);
        self.broker.flush(&mut self.host, now);
        clients.into_iter().for_each(|client| self.move_to_socket(client));
        faults
    }

    /// Takes in the last of a client's ring, and makes all of its frames due.
    fn close_ring(&mut self, client: ClientId) -> Result<(), Error> {
        let session = &mut self.sessions[client];
        let rest = self.host.journal.long_reading(|| {
            let (ring, mut rest) = (session.link.region.as_ref()?.requests(), Vec::new());
            session.reader.close(ring, &mut rest).ok().map(|_| rest)
        });
        session.inbox.bytes.extend(rest.iter().flatten());
        session.inbox.begin_turn();
        session.reader.skip(rest.ok_or_else(corrupt_ring)?.len());
        // A client that waits for room writes again, and so finds the ring closed.
        session.release_ring();
        Ok(())
    }

    fn move_to_socket(&mut self, client: ClientId) {
        let (session, host) = (&mut self.sessions[client], &mut self.host);
        // If more steps followed, a replay cannot know what went through the socket in them.
        let is_lost = session.link.is_lost || host.journal.is_behind();
        if is_lost {
            hang_up(&session.link.socket);
        }
        session.link =
            Rc::new(Link { socket: Rc::clone(&session.link.socket), region: None, is_lost });
        (session.admission.peer.rings, session.inbox) = (false, Inbox::new(false));
        host.outboxes[client].leave_ring(Rc::clone(&session.link));
        host.retry(client);
    }
}
