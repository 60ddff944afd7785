//! Models of the direct ring, and the daemon and the clients that they have in common.
//!
//! A message is one byte, which is its encoding too, so that a torn one shows.

mod cells;
mod closing;
mod deaths;
mod openings;
mod sleepers;
mod watches;

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use loom::cell::Cell;
use loom::thread::{self, JoinHandle};

use crate::direct::{
    DirectRing, Gate, Inventory, Item, Offered, Refusal, RingKey, SHELVES, Seat, Stub, Use, Wait,
};
use crate::spin::SpinPolicy;
use crate::{Block, DirectAccess, Encoding, Handle, Payload};

thread_local! {
    /// Whether a new thread runs before the one that has spawned it goes on.
    static NEW_THREADS_LEAD: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

/// Explores the interleavings in which threads are preempted so many times at most, since all would
/// take hours. `LOOM_MAX_PREEMPTIONS` overrides that. Returns how many outcomes `run` has had.
///
/// Loom overlooks a race with a load if the writer has loaded the word too, as before each
/// compare-and-swap. So it starts once from each order of the threads, and a model that has several
/// outcomes checks that it has met them all.
fn model<T: Debug>(preemptions: usize, run: impl Fn() -> T + Send + Sync + 'static) -> usize {
    let shared = Arc::new((run, Mutex::new(BTreeSet::new())));
    for new_threads_lead in [true, false] {
        NEW_THREADS_LEAD.set(new_threads_lead);
        let (mut builder, shared) = (loom::model::Builder::new(), Arc::clone(&shared));
        builder.preemption_bound = builder.preemption_bound.or(Some(preemptions));
        builder.check(move || {
            let shared = Arc::clone(&shared);
            let note_outcome = move || {
                let outcome = format!("{:?}", shared.0());
                shared.1.lock().unwrap().insert(outcome);
            };
            // The stack of loom's first thread is too small to build a ring on.
            join(thread::Builder::new().stack_size(1 << 15).spawn(note_outcome).unwrap());
        });
    }
    shared.1.lock().unwrap().len()
}

fn spawn<T: 'static>(run: impl FnOnce() -> T + 'static) -> JoinHandle<T> {
    let thread = thread::spawn(run);
    if NEW_THREADS_LEAD.get() {
        thread::yield_now();
    }
    thread
}

fn join<T>(thread: JoinHandle<T>) -> T {
    thread.join().unwrap()
}

fn sorted(bytes: impl IntoIterator<Item = u8>) -> Vec<u8> {
    let mut bytes = Vec::from_iter(bytes);
    bytes.sort_unstable();
    bytes
}

#[derive(Default)]
struct Arena {
    ring: DirectRing,
    /// The byte of the only block. Loom reports any race on it.
    block: Cell<u8>,
}

/// One opening of a ring, as the daemon has it.
#[derive(Clone)]
struct Opening {
    arena: Rc<Arena>,
    key: RingKey,
    room: u32,
    lens: [usize; SHELVES],
}

impl std::ops::Deref for Opening {
    type Target = DirectRing;

    fn deref(&self) -> &DirectRing {
        &self.arena.ring
    }
}

impl Opening {
    /// It has so many cells for bytes and for blocks, and its gate is open.
    fn new(room: u32, lens: [usize; SHELVES]) -> Self {
        let key = RingKey { place: 0, number: 0 };
        Self { arena: Rc::default(), key, room, lens }.next()
    }

    /// It has these messages from a producer.
    fn with_puts(room: u32, cells: usize, bytes: &[u8]) -> Self {
        let ring = Self::new(room, [cells, 0]);
        bytes.iter().for_each(|&byte| ring.client(0).put(byte).unwrap());
        ring
    }

    /// It has these messages from the daemon, and its gate is diverted.
    fn with_offers(bytes: &[u8]) -> Self {
        let ring = Self::new(2, [0, 0]);
        assert!(ring.set_gate(ring.key, Gate::Diverted));
        ring.offer(0, bytes);
        ring
    }

    /// Opens the same place again.
    fn next(&self) -> Self {
        let key = RingKey { number: self.key.number + 1, ..self.key };
        let ring = Self { key, ..self.clone() };
        ring.open(key);
        for (shelf, &len) in ring.lens.iter().enumerate().filter(|it| *it.1 > 0) {
            ring.stock(key, shelf, len, &[ring.block()][..shelf], true);
        }
        assert!(ring.set_gate(key, Gate::Open));
        ring
    }

    /// Each opening calls the block by another name.
    fn block(&self) -> Block {
        Block { handle: Handle(self.key.number), len: 1, offset: 0 }
    }

    fn offer(&self, first: u32, bytes: &[u8]) {
        let frames = Vec::from_iter(bytes.iter().flat_map(|&byte| [byte; 2]));
        let ends = Vec::from_iter((1..=bytes.len()).map(|len| Offered { end: 2 * len, expiry: 0 }));
        self.append(self.key, first, &frames, &ends);
    }

    fn end(&self) -> Inventory {
        self.close(self.key, &self.lens)
    }

    fn client(&self, seat: u32) -> Client {
        let seat = Seat::new(DirectAccess { key: self.key, room: self.room, seat });
        Client { ring: self.clone(), seat }
    }

    fn spawn<T: 'static>(
        &self,
        seat: u32,
        run: impl FnOnce(&mut Client) -> T + 'static,
    ) -> JoinHandle<T> {
        let mut client = self.client(seat);
        spawn(move || run(&mut client))
    }

    /// Gets all that waits.
    fn drain(&self) -> Vec<u8> {
        let mut client = self.client(0);
        std::iter::from_fn(|| client.get().ok()).collect()
    }
}

fn whole(bytes: &[u8], Encoding(byte): Encoding) -> u8 {
    assert!(byte != 0 && bytes == [byte], "a message is torn");
    byte
}

/// The producers' bytes that waited in a closed ring, in their order.
fn queued(inventory: &Inventory) -> Vec<u8> {
    let mut queued = Vec::new();
    for occupant in &inventory.occupants {
        if let Use::Queued(count) = occupant.usage {
            queued.push((count, whole(&occupant.bytes, occupant.encoding)));
        }
    }
    queued.sort_unstable();
    queued.into_iter().map(|(_, byte)| byte).collect()
}

fn uses(inventory: &Inventory) -> Vec<Use> {
    inventory.occupants.iter().map(|occupant| occupant.usage).collect()
}

struct Client {
    ring: Opening,
    seat: Seat,
}

struct Message {
    byte: u8,
    claim: Option<Stub>,
    view: Option<Stub>,
}

impl Client {
    fn put(&mut self, byte: u8) -> Result<(), Refusal> {
        let (payload, encoding) = (Payload::Bytes(&[byte]), Encoding(byte));
        self.ring.put(&mut self.seat, &Item { payload, encoding, ..Item::default() })
    }

    /// Borrows the block, and writes to it.
    fn loan(&mut self, byte: u8) -> Result<Stub, Refusal> {
        let (block, loan) = self.ring.loan(&self.seat, 1, 1)?;
        assert_eq!(block, self.ring.block(), "the block is another opening's");
        self.ring.arena.block.set(byte);
        Ok(loan)
    }

    fn send(&mut self, loan: Stub, byte: u8) -> Result<(), Refusal> {
        let (payload, encoding) = (Payload::Block(self.ring.block()), Encoding(byte));
        self.ring.send(&mut self.seat, loan, &Item { payload, encoding, ..Item::default() })
    }

    fn take(&mut self, is_claim: bool) -> Result<Message, Gate> {
        self.ring.take(
            &mut self.seat,
            is_claim,
            &mut Vec::new(),
            || 1,
            |delivery, stubs| {
                let byte = match delivery.payload {
                    Payload::Bytes(bytes) => whole(bytes, delivery.encoding),
                    Payload::Block(block) => {
                        assert_eq!(block, self.ring.block(), "a message is torn");
                        whole(&[self.ring.arena.block.get()], delivery.encoding)
                    }
                };
                Message { byte, claim: stubs.claim, view: stubs.view }
            },
        )
    }

    fn get(&mut self) -> Result<u8, Gate> {
        self.take(false).map(|message| message.byte)
    }

    fn settle(&self, stub: Option<Stub>) -> bool {
        self.ring.settle(stub.unwrap())
    }

    fn task_done(&mut self) -> bool {
        self.ring.task_done(&mut self.seat)
    }

    fn wait(&self, wait: Wait) {
        self.ring.wait(&self.seat.access, wait, &mut SpinPolicy::default(), Duration::MAX);
    }

    /// Sleeps until it has a message, or the ring has ended.
    fn await_get(&mut self) -> Option<u8> {
        loop {
            match self.get() {
                Ok(byte) => return Some(byte),
                Err(Gate::Closed) => return None,
                Err(_) => self.wait(Wait::Message),
            }
        }
    }

    /// Sleeps until it has put, or has to turn to the daemon.
    fn await_put(&mut self, byte: u8) -> Result<(), Refusal> {
        loop {
            match self.put(byte) {
                Err(Refusal::Full) => self.wait(Wait::Room),
                Err(Refusal::Gate(Gate::Paused)) => self.wait(Wait::Gate),
                outcome => return outcome,
            }
        }
    }
}
