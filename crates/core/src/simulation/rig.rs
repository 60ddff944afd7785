//! A broker with its fake host, as every kind of run has them.

use brokerd_handover::{self as record, Record};
use brokerd_protocol::Request;

use super::host::FakeHost;
use super::tape::Move;
use crate::ids::QueueId;
use crate::objects::{Bundle, Message, Tally};
use crate::{Access, Broker, ClientId, Extent, Peer, SPILL_ADDRESS, Time, arena_len};

pub struct Rig {
    pub state: Broker,
    pub host: FakeHost,
}

impl Rig {
    pub fn new(budget: u64, seed: u64, now: Time) -> Self {
        let state = Broker::new(budget, brokerd_protocol::limits::MAX_DIRECT_RINGS, seed, now);
        Self { state, host: FakeHost::new(arena_len(budget)) }
    }

    pub fn connect(&mut self, peer: &Peer, now: Time) -> (ClientId, u64) {
        let (client, number) = self.state.connect(peer.clone(), Access::Member, now);
        self.host.ringless.extend((!peer.rings).then_some(client));
        self.host.record(|| Move::Connect(client, peer.clone(), now));
        (client, number)
    }

    pub fn handle(&mut self, client: ClientId, id: u64, mut request: Request<'_>, now: Time) {
        self.state.handle(&mut self.host, client, id, &mut request, now);
    }

    pub fn flush(&mut self, now: Time) {
        self.host.record(|| Move::Flush(now));
        self.state.flush(&mut self.host, now);
    }

    /// Says whether the client lingers.
    pub fn hang_up(&mut self, client: ClientId) -> bool {
        self.host.record(|| Move::HangUp(client));
        self.state.disconnect(&mut self.host, client)
    }

    pub fn unmap(&mut self, client: ClientId) {
        self.host.record(|| Move::Unmap(client));
        self.state.unmapped(&mut self.host, client);
    }

    /// A message's payload, wherever it lies.
    pub fn payload_of<'a>(&'a self, message: &'a Message) -> &'a [u8] {
        let Some(Extent { start, len }) = self.state.objects.address_of(message) else {
            let key = message.key().filter(|_| message.block().is_some());
            return key.map_or(message.inline(), |key| &self.host.logged[&key.get()]);
        };
        let (file, start) = match start.checked_sub(SPILL_ADDRESS) {
            Some(start) => (&self.host.spill_file, start),
            None => (&self.host.arena, start),
        };
        &file[start as usize..][..len as usize]
    }

    /// Copies of the messages in the bundles of a queue.
    pub fn bundled_in(&self, id: QueueId) -> Vec<Message> {
        self.look_into(self.state.queues.table()[id].messages.bundles())
    }

    pub fn look_into<'a>(&self, bundles: impl Iterator<Item = &'a Bundle>) -> Vec<Message> {
        bundles
            .flat_map(|it| {
                self.state.objects.look_into(it, &self.host.spill_file, &self.host.logged)
            })
            .collect()
    }

    /// A new daemon's host has none of the last one's transfers.
    fn resend_transfers(&mut self) {
        self.host.transfers.clear();
        self.state.resend_transfers(&mut self.host);
    }

    /// As after a crash: the broker is read back from a snapshot.
    pub fn save_and_restore(&mut self) {
        let saved = postcard::to_stdvec(&self.state).expect("the state serializes");
        self.state = postcard::from_bytes(&saved).expect("the state deserializes");
        if self.state.objects.has_transfers() {
            // The last daemon may have done some without hearing of it.
            self.host.carry_out(0, false);
            self.resend_transfers();
        }
    }

    /// The first half of a restart.
    pub fn take_back_all(&mut self, now: Time) {
        self.host.record(|| Move::HandOver(now));
        self.state.take_back_all(&mut self.host, now);
    }

    /// The second half: the broker is made anew from its records, and flushed.
    pub fn hand_over(&mut self, now: Time) {
        let mut next = None;
        self.state.export(&mut |record| match &record {
            Record::Start(start @ record::Start { .. }) => next = Some(Broker::starting_at(start)),
            record => next.as_mut().expect("the start is first").import(record),
        });
        self.state = next.expect("there is a start");
        self.resend_transfers();
        self.state.flush(&mut self.host, now);
    }

    /// Has each part recompute all that it keeps count of.
    pub fn audit(&self) {
        let (Broker { clock, clients, objects, queues, calls, scheduler, .. }, mut tally) =
            (&self.state, Tally::default());
        queues.tally(&mut tally);
        calls.tally(&mut tally);
        scheduler.tally(&mut tally);
        objects.audit(tally, &self.host.trimming);
        queues.audit(clients);
        calls.audit(clock);
        scheduler.audit(clients, objects, |id| {
            let offers = queues.table()[id].gets.lanes.iter().flat_map(|lane| {
                let first = lane.tickets.next();
                let taken =
                    self.host.count(lane.caller.client, first).saturating_sub(first.count());
                lane.offers.iter().skip(taken as usize).map(|offer| &offer.message)
            });
            let in_ring = queues.table()[id].direct.ring.iter().flat_map(|ring| {
                let is_untaken =
                    |it: &&(u32, _)| self.host.ring(ring.key).taker_of(ring.key, it.0).is_none();
                ring.offers.iter().filter(is_untaken).map(|(_, message)| message)
            });
            offers.chain(in_ring).chain(queues.table()[id].messages.backlog.iter()).collect()
        });
    }
}
