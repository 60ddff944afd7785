//! A cold start of the real broker, and a client that takes all that has come back.

use brokerd_protocol::reports::Status;
use brokerd_protocol::shared::direct::{
    Gate, Inventory, Offered, RingKey, SHELVES, Span, Taker, Watch,
};
use brokerd_protocol::wire::PREFIX_BYTES;
use brokerd_protocol::{Block, Event, Get, Handle, Request};

use brokerd_core::{
    Access, Broker, Change, ClientId, Extent, Host, Peer, Time, Transfer, Transferred,
};
use brokerd_log::Catalog;
use brokerd_log::simulated::Simulated;

/// Checks every frame, and notes what the client needs of the answers.
#[derive(Default)]
struct Listener {
    queue: Handle,
    claims: Vec<u64>,
    value: u64,
}

impl Host for Listener {
    fn send(&mut self, _: ClientId, id: u64, event: &Event<'_>) {
        // The frames are compared, since encoding rounds a duration up to microseconds.
        let (mut frame, mut again) = (Vec::new(), Vec::new());
        event.encode(id, &mut frame);
        Event::decode(&frame[PREFIX_BYTES..]).unwrap().1.encode(id, &mut again);
        assert_eq!(frame, again);
        match event {
            Event::Opened { handle, .. } => self.queue = *handle,
            Event::Done { value } => self.value = *value,
            Event::Message(delivery) => self.claims.push(delivery.claim),
            _ => {}
        }
    }

    fn read_word(&mut self, _: ClientId, _: usize) -> u64 {
        unreachable!("the client has no rings")
    }

    fn swap_word(&mut self, _: ClientId, _: usize, _: u64) -> u64 {
        unreachable!("the client has no rings")
    }

    fn advance_permit(&mut self, _: ClientId, _: usize, _: u64, _: u64) -> bool {
        unreachable!("the client has no rings")
    }

    fn open_direct_ring(&mut self, _: RingKey) {
        unreachable!("the client has no rings")
    }

    fn stock_direct_ring(&mut self, _: RingKey, _: usize, _: usize, _: &[Block], _: bool) {
        unreachable!("no direct ring is open")
    }

    fn look_at_direct_ring(&mut self, _: RingKey) -> Option<Span> {
        unreachable!("no direct ring is open")
    }

    fn watch_direct_ring(&mut self, _: RingKey, _: Watch) -> Option<Span> {
        unreachable!("no direct ring is open")
    }

    fn set_direct_gate(&mut self, _: RingKey, _: Gate) -> bool {
        unreachable!("no direct ring is open")
    }

    fn append_to_direct_ring(&mut self, _: RingKey, _: u32, _: &[u8], _: &[Offered]) {
        unreachable!("no direct ring is open")
    }

    fn collect_from_direct_ring(&mut self, _: RingKey, _: &[u32]) -> Vec<Option<Taker>> {
        unreachable!("no direct ring is open")
    }

    fn survey_direct_ring(&mut self, _: RingKey, _: &[usize; SHELVES]) -> Inventory {
        unreachable!("no direct ring is open")
    }

    fn close_direct_ring(&mut self, _: RingKey, _: &[usize; SHELVES]) -> Inventory {
        unreachable!("no direct ring is open")
    }

    /// A large payload never comes back from the log, and is purged from there.
    fn transfer(&mut self, _: u64, _: Transfer) {}

    fn await_transfer(&mut self) -> Transferred {
        unreachable!("there is no spill file")
    }

    fn free_spilled(&mut self, _: Extent) {
        unreachable!("there is no spill file")
    }

    fn read_arena(&mut self, extent: Extent) -> Vec<u8> {
        vec![0; extent.len as usize]
    }

    fn write_arena(&mut self, _: u64, _: &[u8]) {}
    fn clear_direct_ring(&mut self, _: u32) {}
    fn trim(&mut self, _: Extent) {}
    fn store(&mut self, _: u64, _: &Change) {}
    fn complete_status(&mut self, _: &mut Status) {}
    fn warn(&mut self, _: &str) {}
}

pub fn load_and_drain(catalog: &mut Catalog<Simulated>) {
    let (mut broker, mut host) = (Broker::new(1 << 20, 0, 0, Time(2)), Listener::default());
    // A name or a setting that no daemon writes stops the start.
    let Ok(mut restorer) = broker.restore(&mut host, catalog.index.highest, &catalog.index.queues)
    else {
        return;
    };
    let mut buffer = Vec::new();
    for segment in catalog.numbers() {
        for entry in catalog.entries_in(segment).unwrap() {
            let (metadata, payload) = catalog.message(entry, &mut buffer).unwrap();
            restorer.add(&metadata, payload).unwrap();
        }
    }

    let (client, _) = broker.connect(Peer::default(), Access::Member, Time(2));
    let mut id = 0;
    let mut ask = |host: &mut Listener, mut request: Request<'_>, now| {
        id += 1;
        broker.handle(host, client, id, &mut request, now);
    };
    for definition in catalog.index.queues.values() {
        let (name, settings) = (Some(definition.name.as_str()), Box::default());
        ask(&mut host, Request::Open { name, settings, existing: true }, Time(2));
        let queue = host.queue;
        let timeout = Some(Default::default());
        let get = Get { queue, timeout, claim: true, count: Some(100), ..Get::default() };
        ask(&mut host, Request::Get(get), Time(3));
        for claim in std::mem::take(&mut host.claims) {
            ask(
                &mut host,
                Request::Retry { claim, delay: Default::default(), reason: "" },
                Time(4),
            );
        }
        ask(&mut host, Request::Purge { queue }, Time(9));
        ask(&mut host, Request::Size { queue }, Time(9));
        assert_eq!(host.value, 0, "a message is counted but cannot be reached");
    }
}
