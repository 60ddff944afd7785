//! A host whose arena, words and connections are plain values.

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::rc::Rc;

use brokerd_protocol::reports::Status;
use brokerd_protocol::shared::direct::{
    DirectRing, Item, Leftovers, Reservation, RingKey, Survey, TryError,
};
use brokerd_protocol::shared::direct_area::{DIRECT_AREA_BYTES, place};
use brokerd_protocol::shared::ticket::{Taken, Word};
use brokerd_protocol::tasks::header;
use brokerd_protocol::wire::PREFIX_BYTES;
use brokerd_protocol::{Block, DirectAccess, Event, Headers, Payload, Ticket};
use memmap2::{MmapMut, MmapRaw};

use super::tape::{Move, Tape};
use crate::ids::Caller;
use crate::{Change, ClientId, Extent, Host};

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

/// The number by which the simulation knows a message. The broker's own failures have none.
pub fn tag_of(headers: Headers<'_>, payload: &[u8]) -> u64 {
    (number_in(headers, TAG_HEADER))
        .or_else(|| payload.first_chunk().copied().map(u64::from_le_bytes))
        .or_else(|| headers.iter().any(|(name, _)| name == header::ERROR).then_some(0))
        .expect("a message has a tag")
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

    pub fn take(&self, client: ClientId, first: Ticket, len: usize) -> Option<Taken> {
        self.record(|| Move::Take(client, first, len as u64));
        self.words[&(client, first.index())].take(first.count(), len as u64)
    }

    fn direct(&self, key: RingKey) -> &DirectRing {
        let direct_area =
            self.direct_area.get_or_init(|| MmapMut::map_anon(DIRECT_AREA_BYTES).unwrap().into());
        place(direct_area, key.place).direct()
    }

    pub fn peek(&self, key: RingKey) -> Leftovers {
        self.direct(key).peek(key)
    }

    pub fn reserve(&self, client: ClientId, pass: DirectAccess) -> Result<Reservation, TryError> {
        self.record(|| Move::Reserve(client, pass));
        self.direct(pass.key()).reserve(pass.key(), pass.seat)
    }

    pub fn fill_slot(
        &self,
        client: ClientId,
        pass: DirectAccess,
        slot: Reservation,
        item: &Item,
    ) -> Result<(), TryError> {
        self.record(|| Move::FillSlot(client, pass, item.clone()));
        self.direct(pass.key()).fill(pass.key(), slot, &item.borrowed())
    }

    pub fn take_from_direct_ring(&self, pass: DirectAccess) -> Result<Vec<u8>, TryError> {
        self.record(|| Move::TakeFromRing(pass));
        Ok(self.direct(pass.key()).take(pass.key())?.1.bytes.into())
    }
}

impl Host for FakeHost {
    fn send(&mut self, client: ClientId, id: u64, event: &Event<'_>) {
        let mut frame = Vec::new();
        event.encode(id, &mut frame);
        (client.slot(), &frame[..frame.len().min(256)]).hash(&mut self.digest);
        self.tape.iter().for_each(|tape| tape.borrow_mut().count_output(frame.len()));
        let (payload, ticket) = match event {
            Event::Message(delivery) => (self.contents(delivery.payload).into(), delivery.ticket),
            _ => (Rc::default(), None),
        };
        let is_forfeit = ticket.is_some_and(|ticket| self.count(client, ticket) > ticket.count());
        self.outputs.push(Output { to: Caller { client, id }, frame, payload, is_forfeit });
    }

    fn read_word(&mut self, client: ClientId, word: usize, watch: bool) -> u64 {
        let word = &self.words[&(client, word)];
        if watch { word.watch() } else { word.count() }
    }

    fn swap_word(&mut self, client: ClientId, word: usize, count: u64) -> u64 {
        (client.slot(), word, count).hash(&mut self.digest);
        self.words.entry((client, word)).or_default().skip_to(count)
    }

    fn open_direct_ring(&mut self, key: RingKey, items: &[Item]) {
        self.direct(key).open(key, items);
    }

    fn survey_direct_ring(&mut self, key: RingKey) -> Survey {
        self.direct(key).survey(key)
    }

    fn close_direct_ring(&mut self, key: RingKey) -> Leftovers {
        self.direct(key).close(key)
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

    fn store(&mut self, number: u64, change: &Change) {
        number.hash(&mut self.digest);
        self.changes.push((number, change.clone()));
    }

    fn complete_status(&mut self, _: &mut Status) {}

    fn warn(&mut self, message: &str) {
        message.hash(&mut self.digest);
    }
}
