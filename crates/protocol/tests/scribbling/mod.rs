//! A client scribbles on a direct ring between the steps of the daemon and of other clients. Any
//! bytes are a script for that, so the property test and the fuzz target share it.
//!
//! Every step must end without a panic, and return nothing beyond the bounds of a cell. An opening
//! that nobody has scribbled on must be a sound queue, whatever was done to the one before.

use std::collections::{BTreeSet, VecDeque};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use brokerd_protocol::limits::{
    DIRECT_SLOTS, MAX_DIRECT_BYTES, MAX_DIRECT_RINGS, MAX_INLINE_BYTES, MAX_LIGHT_BYTES,
};
use brokerd_protocol::shared::direct::{
    DirectRing, Gate, Inventory, Item, MAX_FRAME_BYTES, Offered, RingKey, SHELVES, Seat, Stub, Use,
    Wait, Watch, shelf_capacity, shelf_cells,
};
use brokerd_protocol::shared::direct_area::{PLACE_BYTES, place};
use brokerd_protocol::shared::region::sealed_memory;
use brokerd_protocol::shared::spin::SpinPolicy;
use brokerd_protocol::{Block, Delivery, DirectAccess, Encoding, Event, Headers, Payload};
use memmap2::MmapRaw;

const PLACE: u32 = MAX_DIRECT_RINGS as u32 - 1;

// Where things lie in a ring: single words, then the order, and then the cells.
const CELL_BYTES: usize = 32 + MAX_FRAME_BYTES;
const CELLS: usize = size_of::<DirectRing>() - shelf_cells(SHELVES - 1).end * CELL_BYTES;
const ENTRIES: usize = 2 * DIRECT_SLOTS;
pub const ORDER: usize = CELLS - 8 * ENTRIES;

const BYTES: [u8; MAX_INLINE_BYTES] = [7; MAX_INLINE_BYTES];

pub fn play(script: &[u8]) {
    let file = File::from(sealed_memory("direct_area", PLACE_BYTES as u64).unwrap());
    let map = MmapRaw::map_raw(&file).unwrap();
    let (ring, mut script) = (place(&map, PLACE), Script(script));
    let mut opening = Opening::new(ring, 1, &mut script);
    let mut clients: [Client; 3] = std::array::from_fn(|seat| opening.client(seat));
    for _ in 0..256 {
        let seat = script.below(clients.len());
        match script.below(16) {
            _ if script.0.is_empty() => break,
            0..=2 => opening.scribble(&file, &mut script),
            3..=5 => opening.step(&mut script),
            6 if script.below(4) == 0 => {
                opening.close();
                opening = Opening::new(ring, opening.key.number + 1, &mut script);
                // The daemon opens no place under a writer.
                clients.iter_mut().for_each(|client| client.puts.clear());
            }
            // Until then it has the key of an earlier opening.
            6 | 7 if clients[seat].seat.access.key() != opening.key => {
                clients[seat].seat = opening.client(seat).seat;
            }
            _ => clients[seat].step(&mut opening, &mut script),
        }
    }
    opening.close();
}

/// It goes on with zeros after its end.
struct Script<'a>(&'a [u8]);

impl Script<'_> {
    fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    fn below(&mut self, end: usize) -> usize {
        let high = if end > 256 { self.byte() } else { 0 };
        usize::from(u16::from_be_bytes([high, self.byte()])) % end
    }

    fn one_of<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    fn shelf(&mut self) -> usize {
        self.one_of(&[0, 0, 1, SHELVES - 1])
    }
}

/// What the daemon knows of one opening.
struct Opening<'r> {
    ring: &'r DirectRing,
    key: RingKey,
    room: u32,
    lens: [usize; SHELVES],
    /// The last head and tail that it has seen, and the counts of its own messages between them.
    head: u32,
    tail: u32,
    offers: Vec<u32>,
    /// The encodings of the messages that wait, until someone scribbles.
    queue: Option<VecDeque<Encoding>>,
    last: Encoding,
}

impl<'r> Opening<'r> {
    fn new(ring: &'r DirectRing, number: u64, script: &mut Script<'_>) -> Self {
        let key = RingKey { place: PLACE, number };
        let room = script.one_of(&[1, 2, 5, DIRECT_SLOTS as u32]);
        let (lens, offers, last) = Default::default();
        let queue = Some(VecDeque::new());
        let mut opening = Self { ring, key, room, lens, head: 0, tail: 0, offers, queue, last };
        ring.open(key);
        [0, 1].into_iter().for_each(|shelf| opening.stock(shelf, 4));
        assert!(ring.set_gate(key, Gate::Open));
        opening
    }

    fn client(&self, seat: usize) -> Client {
        let (RingKey { place, number }, room, seat) = (self.key, self.room, seat as u32);
        let access = DirectAccess { place, number, room, seat, ..DirectAccess::default() };
        Client { seat: Seat::new(access), puts: Vec::new(), loans: Vec::new(), stubs: Vec::new() }
    }

    /// Messages are told apart by their encodings.
    fn next_encoding(&mut self) -> Encoding {
        self.last.0 = self.last.0.wrapping_add(1);
        self.last
    }

    fn note_put(&mut self, encoding: Encoding) {
        self.queue.iter_mut().for_each(|queue| queue.push_back(encoding));
    }

    /// Goes through the ring's file, and so shares no code with the others.
    fn scribble(&mut self, file: &File, script: &mut Script<'_>) {
        let count = self.head as usize + script.below(8);
        let cell = match script.below(3) {
            0 => count % DIRECT_SLOTS,
            _ => shelf_cells(script.shelf()).start + script.below(6),
        };
        let at = match script.below(5) {
            0 => 128 * script.below(ORDER / 128) + 8 * script.below(2),
            1 => 8 * script.below(ORDER / 8),
            2 => ORDER + 8 * (count % ENTRIES),
            3 => CELLS + cell * CELL_BYTES,
            _ => CELLS + cell * CELL_BYTES + 8 * script.below(6),
        };
        let mut word = [0; 8];
        file.read_exact_at(&mut word, at as u64).unwrap();
        let old = u64::from_ne_bytes(word);
        let new = match script.below(6) {
            0 => u64::from_ne_bytes(word.map(|_| script.byte())),
            1 => script.one_of(&[0, u64::MAX]),
            2 => old ^ 1 << script.below(64),
            3 => old.wrapping_add((script.byte() as i8 as u64) << script.one_of(&[0, 5, 16, 32])),
            // An entry or a hint that fits the opening.
            _ => {
                let lap = (count + ENTRIES) as u32;
                let count = script.one_of(&[0, count as u32, lap, 1 << 31, u32::MAX]);
                let low = script.one_of(&[cell, cell, 0xfffc, 0xfffd, 0xfffe, 0xffff, 0x7fff]);
                let count = count.wrapping_sub(script.below(3) as u32);
                self.key.number << 48 | u64::from(count) << 16 | low as u64
            }
        };
        file.write_all_at(&new.to_ne_bytes(), at as u64).unwrap();
        self.queue = None;
    }

    fn step(&mut self, script: &mut Script<'_>) {
        let (ring, key) = (self.ring, self.key);
        match script.below(6) {
            0 => self.stock(script.shelf(), script.one_of(&[0, 1, 3, DIRECT_SLOTS])),
            1 => _ = ring.set_gate(key, script.one_of(&[Gate::Open, Gate::Paused, Gate::Diverted])),
            2 => self.append(script.one_of(&[1, 2, 3, 7]), script.below(MAX_INLINE_BYTES)),
            3 => ring.watch(Watch { put: Some(self.tail), take: Some(self.head) }),
            4 => self.check(&ring.survey(key, &self.lens, false)),
            _ => _ = self.look(),
        }
    }

    fn stock(&mut self, shelf: usize, more: usize) {
        let len = shelf_cells(shelf).len().min(self.lens[shelf] + more);
        let blocks = vec![Block::default(); if shelf > 0 { len - self.lens[shelf] } else { 0 }];
        self.ring.stock(self.key, shelf, len, &blocks, more == 0);
        self.lens[shelf] = len;
    }

    /// False if the daemon would close the ring now.
    fn look(&mut self) -> bool {
        let span = self.ring.span(self.key);
        if let Some(queue) = &self.queue {
            assert_eq!(span.map(|it| (it.tail - it.head) as usize), Some(queue.len()));
        }
        let Some(span) = span.filter(|it| it.head <= it.tail) else { return false };
        assert!(span.tail < 1 << 31, "the daemon could not count on from there");
        (self.head, self.tail) = (span.head, span.tail);
        let taken: Vec<u32> = self.offers.extract_if(.., |count| *count < span.head).collect();
        let takers = self.ring.collect(self.key, &taken);
        assert!(self.queue.is_none() || takers.iter().all(Option::is_some));
        true
    }

    fn append(&mut self, messages: u32, len: usize) {
        if !(self.ring.set_gate(self.key, Gate::Paused) && self.look()) {
            return;
        }
        let (mut frames, mut ends) = (Vec::new(), Vec::new());
        let room = (DIRECT_SLOTS as u32).saturating_sub(self.tail - self.head);
        for count in self.tail..self.tail + messages.min(room) {
            let (payload, encoding) = (Payload::Bytes(&BYTES[..len]), self.next_encoding());
            Delivery { payload, encoding, ..Delivery::default() }.encode(&mut frames);
            ends.push(Offered { end: frames.len(), expiry: 0 });
            self.offers.push(count);
            self.note_put(encoding);
        }
        self.ring.append(self.key, self.tail, &frames, &ends);
        self.ring.set_gate(self.key, Gate::Open);
    }

    fn close(&mut self) {
        let inventory = self.ring.close(self.key, &self.lens);
        self.check(&inventory);
        let takers = self.ring.collect(self.key, &self.offers);
        let queued = inventory.occupants.iter().filter(|it| matches!(it.usage, Use::Queued(_)));
        let left = queued.count() + takers.iter().filter(|taker| taker.is_none()).count();
        assert!(self.queue.as_ref().is_none_or(|queue| queue.len() == left));
    }

    fn check(&self, inventory: &Inventory) {
        let mut counts = BTreeSet::new();
        for it in &inventory.occupants {
            if let Use::Queued(count) | Use::Taken(count, _) = it.usage {
                assert!(counts.insert(count), "two messages would have one id and one serial");
            }
            assert!(it.position < self.lens[it.shelf] && it.len <= shelf_capacity(it.shelf));
            assert!(it.bytes.len() + it.headers.len() <= MAX_LIGHT_BYTES);
            // The daemon will send these headers to other clients.
            let headers = Headers::from_encoded(&it.headers);
            let (event, mut frame) =
                (Event::Message(Delivery { headers, ..Delivery::default() }), Vec::new());
            event.encode(1, &mut frame);
            assert_eq!(Event::decode(&frame[4..]).unwrap().1, event);
        }
    }
}

struct Client {
    seat: Seat,
    /// The puts that it has begun, its loans, and its claims and views.
    puts: Vec<Stub>,
    loans: Vec<(Block, Stub)>,
    stubs: Vec<Stub>,
}

impl Client {
    fn step(&mut self, opening: &mut Opening<'_>, script: &mut Script<'_>) {
        let (ring, seat) = (opening.ring, &mut self.seat);
        let headers = Headers::encode([("name", "value")].into_iter().take(script.below(2)));
        let item = Item {
            payload: Payload::Bytes(&BYTES[..script.one_of(&[0, 3, 64, MAX_INLINE_BYTES])]),
            headers: Headers::from_encoded(&headers),
            encoding: opening.next_encoding(),
            since: 0,
        };
        let mut put = None;
        match script.below(14) {
            0..=2 => put = Some(ring.put(seat, &item)),
            3 => self.puts.extend(ring.begin_put(seat)),
            4 => put = self.puts.pop().map(|stub| ring.finish_put(seat, stub, &item)),
            5 => self.loans.extend(ring.loan(seat, script.shelf().max(1), 600)),
            6 => {
                let loan = self.loans.pop().filter(|(_, stub)| stub.key() == seat.access.key());
                put = loan.map(|(block, stub)| {
                    ring.send(seat, stub, &Item { payload: Payload::Block(block), ..item })
                        .inspect_err(|_| self.stubs.push(stub))
                });
            }
            7..=9 => self.take(opening, script.below(2) == 0),
            10 => _ = self.stubs.pop().map(|stub| ring.settle(stub)),
            11 => _ = self.loans.pop().map(|(_, stub)| ring.surrender(stub)),
            12 => _ = (ring.task_done(seat), ring.may_cut_short(seat, 4)),
            _ => {
                let wait = script.one_of(&[Wait::Message, Wait::Room, Wait::Gate, Wait::Consumers]);
                ring.wait(&seat.access, wait, &mut SpinPolicy::default(), Duration::ZERO);
            }
        }
        if put == Some(Ok(())) {
            assert!(opening.queue.as_ref().is_none_or(|it| it.len() < opening.room as usize));
            opening.note_put(item.encoding);
        }
    }

    fn take(&mut self, opening: &mut Opening<'_>, is_claim: bool) {
        let taken = opening.ring.take(
            &mut self.seat,
            is_claim,
            &mut Vec::new(),
            || 1,
            |delivery, stubs| {
                // One of the daemon's messages can name any block, which a client checks against its arena.
                if let (Payload::Block(block), Some(_)) = (delivery.payload, stubs.view) {
                    assert!(block.len <= MAX_DIRECT_BYTES as u64);
                }
                assert!(delivery.headers.iter().count() < MAX_FRAME_BYTES);
                self.stubs.extend(stubs.claim.into_iter().chain(stubs.view));
                delivery.encoding
            },
        );
        if let Some(queue) = &mut opening.queue {
            let is_current = self.seat.access.key() == opening.key;
            assert_eq!(taken.ok(), if is_current { queue.pop_front() } else { None });
        }
    }
}
