//! A host whose arena, words and connections are plain values.

use std::cell::{OnceCell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::rc::Rc;

use brokerd_protocol::reports::Status;
use brokerd_protocol::shared::direct::{
    DirectRing, Gate, Inventory, Offered, RingKey, SHELVES, Seat, Span, Stub, Taker, Watch,
};
use brokerd_protocol::shared::direct_area::{DIRECT_AREA_BYTES, place};
use brokerd_protocol::shared::permit;
use brokerd_protocol::shared::ticket::Word;
use brokerd_protocol::wire::PREFIX_BYTES;
use brokerd_protocol::{Block, Delivery, Event, Headers, Payload, Ticket};
use memmap2::{MmapMut, MmapRaw};

use super::tape::{Move, Tape};
use crate::ids::Caller;
use crate::{Change, ClientId, Extent, Host, Source, Spilled, Transfer, Transferred};

/// The header that names a message whose payload cannot.
pub const TAG_HEADER: &str = "tag";

/// `len` bytes that begin with `tag`, as far as it fits.
pub fn payload(tag: u64, len: u64) -> Vec<u8> {
    let mut bytes = vec![tag as u8 | 1; len.max(8) as usize];
    bytes[..8].copy_from_slice(&tag.to_le_bytes());
    bytes.truncate(len as usize);
    bytes
}

pub fn number_in(headers: Headers<'_>, header: &str) -> Option<u64> {
    headers.iter().find(|(name, _)| *name == header).map(|(_, number)| number.parse().unwrap())
}

/// The number by which the simulation knows a message. The broker's own have 0.
pub fn tag_of(headers: Headers<'_>, payload: &[u8]) -> u64 {
    (number_in(headers, TAG_HEADER))
        .or_else(|| payload.first_chunk().copied().map(u64::from_le_bytes))
        .unwrap_or(0)
}

/// A frame that the broker has sent.
pub struct Output {
    pub to: Caller,
    frame: Vec<u8>,
    /// For a message: its bytes as they were at that moment.
    pub payload: Rc<[u8]>,
    /// For an offer: whether its word stood beyond its ticket already, as a scribbled one can.
    pub is_forfeit: bool,
}

impl Output {
    pub fn event(&self) -> Event<'_> {
        Event::decode(&self.frame[PREFIX_BYTES..]).expect("the broker's frames decode").1
    }
}

#[derive(Default)]
pub struct FakeHost {
    pub arena: Vec<u8>,
    pub words: BTreeMap<(ClientId, usize), Word>,
    pub outputs: Vec<Output>,
    /// The ranges that it has been asked to trim, and has not reported back.
    pub trimming: Vec<Extent>,
    /// The clients on the plain socket, which have no words.
    pub ringless: BTreeSet<ClientId>,
    pub spill_file: Vec<u8>,
    /// The payloads that the durable log has synced, by their keys.
    pub logged: BTreeMap<u64, Vec<u8>>,
    /// The transfers that it has not carried out yet.
    pub transfers: Vec<(u64, Transfer)>,
    /// The changes that it has been given for the disk, and their numbers.
    pub changes: Vec<(u64, Change)>,
    /// If the run is being recorded.
    pub tape: Option<RefCell<Tape>>,
    direct_area: OnceCell<MmapRaw>,
    digest: DefaultHasher,
}

impl FakeHost {
    pub fn new(arena_len: u64) -> Self {
        Self { arena: vec![0; arena_len as usize], ..Self::default() }
    }

    pub fn record(&self, next: impl FnOnce() -> Move) {
        if let Some(tape) = &self.tape {
            tape.borrow_mut().push(next());
        }
    }

    /// A client writes into a loan.
    pub fn fill(&mut self, start: u64, bytes: &[u8]) {
        self.record(|| Move::Fill(start, bytes.into()));
        self.write_arena(start, bytes);
    }

    /// Does one of the transfers. One that `fails` leaves rubbish where it was to write.
    pub fn carry_out(&mut self, index: usize, fails: bool) -> Transferred {
        let range = |it: Extent| it.start as usize..it.end() as usize;
        let (number, transfer) = self.transfers.remove(index);
        let recalled =
            |from: Spilled| (self.spill_file[range(from.extent)].to_vec(), Some(from.checksum));
        let ((mut bytes, expected), to) = match transfer {
            Transfer::SpillBlock { from, to } => {
                ((self.arena[range(from)].to_vec(), None), Some(to))
            }
            Transfer::SpillBytes { bytes, to } => ((bytes, None), Some(to)),
            Transfer::RecallBlock { from: Source::File(from), to } => (recalled(from), Some(to)),
            Transfer::RecallBlock { from: Source::Log { key, .. }, to } => {
                let Some(bytes) = self.logged.get(&key) else {
                    return Transferred { number, outcome: Err("it is finished".into()) };
                };
                ((bytes.clone(), Some(crc32fast::hash(bytes))), Some(to))
            }
            Transfer::RecallBytes { from } => (recalled(from), None),
        };
        let checksum = crc32fast::hash(&bytes);
        bytes.iter_mut().filter(|_| fails).for_each(|byte| *byte = !*byte);
        if let Some(start) = to.map(|it| it as usize) {
            let bytes = std::mem::take(&mut bytes);
            if expected.is_some() {
                self.fill(start as u64, &bytes);
            } else {
                self.spill_file.resize(self.spill_file.len().max(start + bytes.len()), 0);
                self.spill_file[start..][..bytes.len()].copy_from_slice(&bytes);
            }
        }
        let is_good = !fails && expected.is_none_or(|it| it == checksum);
        Transferred {
            number,
            outcome: is_good.then(|| (checksum, bytes.into())).ok_or("it failed".into()),
        }
    }

    /// Stands for everything that the broker has sent, swapped and trimmed.
    pub fn digest(&self) -> u64 {
        self.digest.finish()
    }

    pub fn bytes(&self, block: Block) -> &[u8] {
        &self.arena[block.offset as usize..][..block.len as usize]
    }

    pub fn contents<'a>(&'a self, payload: Payload<'a>) -> &'a [u8] {
        match payload {
            Payload::Bytes(bytes) => bytes,
            Payload::Block(block) => self.bytes(block),
        }
    }

    /// Where the word of a ticket stands.
    pub fn count(&self, client: ClientId, ticket: Ticket) -> u64 {
        self.words[&(client, ticket.index())].count()
    }

    pub fn take(&self, client: ClientId, first: Ticket, len: usize) -> bool {
        self.record(|| Move::Take(client, first, len as u64));
        self.words[&(client, first.index())].take(first.count(), len as u64)
    }

    /// A frame as it reaches a client now.
    pub fn output(&self, to: Caller, frame: Vec<u8>) -> Output {
        let mut output = Output { to, frame, payload: Rc::default(), is_forfeit: false };
        if let Event::Message(Delivery { payload, ticket, .. }) = output.event() {
            let is_forfeit = ticket.is_some_and(|it| self.count(to.client, it) > it.count());
            (output.payload, output.is_forfeit) = (self.contents(payload).into(), is_forfeit);
        }
        output
    }

    pub fn ring(&self, key: RingKey) -> &DirectRing {
        let map = || MmapMut::map_anon(DIRECT_AREA_BYTES).unwrap().into();
        place(self.direct_area.get_or_init(map), key.place)
    }

    /// A client takes a step at the ring of its seat.
    pub fn at_ring<T: Debug>(
        &self,
        seat: &mut Seat,
        step: impl Fn(&DirectRing, &mut Seat) -> T + Send + Sync + 'static,
    ) -> T {
        let before = seat.clone();
        let outcome = step(self.ring(seat.access.key()), seat);
        self.record(|| {
            Move::at_ring(seat.access.key(), move |ring| step(ring, &mut before.clone()))
        });
        outcome
    }

    /// A client takes a step with a stub.
    pub fn with_stub<T: Debug + 'static>(&self, stub: Stub, step: fn(&DirectRing, Stub) -> T) -> T {
        self.record(|| Move::at_ring(stub.key(), move |ring| step(ring, stub)));
        step(self.ring(stub.key()), stub)
    }
}

impl Host for FakeHost {
    fn send(&mut self, client: ClientId, id: u64, event: &Event<'_>) {
        let mut frame = Vec::new();
        event.encode(id, &mut frame);
        (client.slot(), &frame[..frame.len().min(256)]).hash(&mut self.digest);
        self.tape.iter().for_each(|tape| tape.borrow_mut().count_output(frame.len()));
        self.outputs.push(self.output(Caller { client, id }, frame));
    }

    fn read_word(&mut self, client: ClientId, word: usize) -> u64 {
        self.words[&(client, word)].count()
    }

    fn swap_word(&mut self, client: ClientId, word: usize, count: u64) -> u64 {
        (client.slot(), word, count).hash(&mut self.digest);
        self.words.entry((client, word)).or_default().skip_to(count)
    }

    fn advance_permit(&mut self, client: ClientId, word: usize, from: u64, to: u64) -> bool {
        self.ringless.contains(&client)
            || permit::advance(self.words.entry((client, word)).or_default(), from, to)
    }

    fn open_direct_ring(&mut self, key: RingKey) {
        self.ring(key).open(key);
    }

    fn stock_direct_ring(
        &mut self,
        key: RingKey,
        shelf: usize,
        len: usize,
        blocks: &[Block],
        is_complete: bool,
    ) {
        self.ring(key).stock(key, shelf, len, blocks, is_complete);
    }

    fn look_at_direct_ring(&mut self, key: RingKey) -> Option<Span> {
        self.ring(key).span(key)
    }

    fn watch_direct_ring(&mut self, key: RingKey, watch: Watch) -> Option<Span> {
        self.ring(key).watch(watch);
        self.ring(key).span(key)
    }

    fn set_direct_gate(&mut self, key: RingKey, gate: Gate) -> bool {
        self.ring(key).set_gate(key, gate)
    }

    fn append_to_direct_ring(
        &mut self,
        key: RingKey,
        first: u32,
        frames: &[u8],
        offers: &[Offered],
    ) {
        frames.hash(&mut self.digest);
        self.ring(key).append(key, first, frames, offers);
    }

    fn collect_from_direct_ring(&mut self, key: RingKey, counts: &[u32]) -> Vec<Option<Taker>> {
        self.ring(key).collect(key, counts)
    }

    fn survey_direct_ring(&mut self, key: RingKey, lens: &[usize; SHELVES]) -> Inventory {
        self.ring(key).survey(key, lens, false)
    }

    fn close_direct_ring(&mut self, key: RingKey, lens: &[usize; SHELVES]) -> Inventory {
        self.ring(key).close(key, lens)
    }

    fn clear_direct_ring(&mut self, place: u32) {
        place.hash(&mut self.digest);
    }

    fn read_arena(&mut self, extent: Extent) -> Vec<u8> {
        self.arena[extent.start as usize..extent.end() as usize].to_vec()
    }

    fn write_arena(&mut self, start: u64, bytes: &[u8]) {
        self.arena[start as usize..][..bytes.len()].copy_from_slice(bytes);
    }

    fn trim(&mut self, extent: Extent) {
        (extent.start, extent.len).hash(&mut self.digest);
        self.write_arena(extent.start, &vec![0; extent.len as usize]);
        self.trimming.push(extent);
    }

    fn transfer(&mut self, number: u64, transfer: Transfer) {
        number.hash(&mut self.digest);
        self.transfers.push((number, transfer));
    }

    fn await_transfer(&mut self) -> Transferred {
        self.carry_out(0, false)
    }

    fn free_spilled(&mut self, extent: Extent) {
        let len = self.spill_file.len();
        self.spill_file[len.min(extent.start as usize)..len.min(extent.end() as usize)].fill(0);
    }

    fn store(&mut self, number: u64, change: &Change) {
        number.hash(&mut self.digest);
        self.changes.push((number, change.clone()));
    }

    fn complete_status(&mut self, _: &mut Status) {}

    fn warn(&mut self, message: &str) {
        message.hash(&mut self.digest);
    }
}
