//! Clients that scribble on their rings, never read, never greet or ask for too much.

use std::fs::File;
use std::os::unix::fs::FileExt;

use brokerd_client::Envelope;
use brokerd_protocol::limits::{
    MAX_CHUNK_BYTES, MAX_FRAME_BYTES, MAX_UNREAD_BYTES, MAX_WAITING_BYTES, MAX_WAITING_REQUESTS,
    RING_BYTES, WORDS,
};
use brokerd_protocol::shared::now;
use brokerd_protocol::shared::region::Region;
use brokerd_protocol::shared::ring::{Cursor, Writer};
use brokerd_protocol::{Get, Payload, Post, Request};

use crate::kit::*;
use crate::raw::{Raw, encode, hello};

/// A client on the rings that only writes.
struct Scribbler {
    raw: Raw,
    memory: File,
    region: Region,
    writer: Writer,
}

/// Where the positions that the client publishes lie in its memory.
const REQUESTS_TAIL: usize = 0;
const EVENTS_HEAD: usize = 3 * size_of::<Cursor>() + RING_BYTES;

impl Scribbler {
    fn connect(daemon: &Daemon) -> Self {
        let (raw, memory) = Raw::greet_with_rings(daemon);
        let region = Region::map(&memory.try_clone().unwrap().into()).unwrap();
        Self { raw, memory, region, writer: Writer::default() }
    }

    /// False if the daemon has hung up.
    fn write(&mut self, mut bytes: &[u8]) -> bool {
        while !bytes.is_empty() {
            bytes = &bytes[self.writer.write(self.region.requests(), bytes).unwrap().len..];
            if !self.raw.send(&[0]) {
                return false;
            }
        }
        true
    }

    fn send(&mut self, stamp: u64, request: &Request<'_>) -> bool {
        self.write(&[&stamp.to_le_bytes()[..], &encode(request)].concat())
    }

    fn scribble(&mut self, at: usize, bytes: &[u8]) {
        self.memory.write_all_at(bytes, at as u64).unwrap();
        self.raw.send(&[0]);
    }
}

#[test]
fn an_impossible_ring_position_ends_that_connection() {
    let daemon = Daemon::start();
    let bystander = daemon.client();
    for tail in [1, 2 * RING_BYTES as u64, u64::MAX] {
        let mut scribbler = Scribbler::connect(&daemon);
        scribbler.send(now(), &Request::Status {});
        bystander.status().unwrap();
        // The two lowest bits of the word are flags.
        scribbler.scribble(REQUESTS_TAIL, &(tail << 2).to_le_bytes());
        scribbler.raw.await_hang_up();
    }
    let mut scribbler = Scribbler::connect(&daemon);
    scribbler.scribble(EVENTS_HEAD, &u64::MAX.to_le_bytes());
    (0..RING_BYTES / 50).all(|_| scribbler.send(now(), &Request::Status {}));
    scribbler.raw.await_hang_up();
    drop(scribbler);
    await_clients(&bystander, 1);
}

#[test]
fn garbage_in_a_ring_ends_that_connection() {
    let daemon = Daemon::start();
    let mut scribbler = Scribbler::connect(&daemon);
    scribbler.write(&[0xff; 100]);
    scribbler.raw.await_hang_up();
    assert!(scribbler.memory.set_len(0).is_err(), "shrinking the rings would crash the daemon");
    assert_serves(&daemon);
}

#[test]
fn false_stamps_delay_nobody() {
    let daemon = Daemon::start();
    let (queue, mut scribbler) = (daemon.client().queue("q").unwrap(), Scribbler::connect(&daemon));
    scribbler.send(now(), &Request::Hold { handle: queue.handle() });
    let put = Request::Put {
        queue: queue.handle(),
        post: Post::default(),
        timeout: None,
        ticket: None,
        or_direct: false,
    };
    for stamp in [u64::MAX, 0, now() + 1_000_000_000_000, 1] {
        scribbler.send(stamp, &put);
        queue.get().unwrap();
    }
}

#[test]
fn scribbled_ticket_words_harm_nobody_else() {
    let (daemon, mut dice) = (Daemon::start(), Dice(7));
    let queue = daemon.client().queue("q").unwrap();
    let get = Request::Get(Get { queue: queue.handle(), claim: true, ..Get::default() });
    for round in 0..40 {
        let mut scribbler = Scribbler::connect(&daemon);
        scribbler.send(now(), &Request::Hold { handle: queue.handle() });
        queue.put_many((0..30).map(item)).unwrap();
        let words = scribbler.memory.metadata().unwrap().len() as usize - 8 * WORDS;
        for _ in 0..6 {
            scribbler.send(now(), &get);
            scribbler.send(now(), &Request::Loan { sizes: vec![5000], queue: None, timeout: None });
            queue.len().unwrap();
            let word = [0, u64::MAX, dice.below(20) as u64, 1 << 60][round % 4];
            scribbler.scribble(words, &word.to_le_bytes().repeat(WORDS));
        }
        drop(scribbler);
        await_clients(&queue.client(), 1);
        let left = queue.try_get_many(100).unwrap();
        assert!(left.iter().map(|message| number(message)).eq(0..30), "round {round}");
    }
    daemon.assert_drains();
}

#[test]
fn a_client_that_never_reads_is_dropped_with_bounded_memory() {
    let daemon = Daemon::start();
    let object = daemon.client().put_object(vec![1; MAX_CHUNK_BYTES]).unwrap();
    let (handle, watcher) = (object.handle(), daemon.client());
    let read = Request::Read { handle, offset: 0, len: MAX_CHUNK_BYTES as u64 };

    let mut raw = Raw::greet(&daemon);
    raw.acquire(&Request::Hold { handle });
    raw.send(&encode(&read).repeat(5000));
    await_clients(&watcher, 2);

    let mut scribbler = Scribbler::connect(&daemon);
    let (queue, count) = (watcher.queue("peeked").unwrap(), 256);
    let heavy = || Envelope::new().header("padding", &"x".repeat(4000)).wrap(b"");
    queue.put_many((0..count).map(|_| heavy())).unwrap();
    (0..5000).all(|_| {
        scribbler
            .send(now(), &Request::Peek { queue: queue.handle(), count, which: Default::default() })
    });
    scribbler.raw.await_hang_up();
    assert!(daemon.process.peak_bytes() < 3 * MAX_UNREAD_BYTES);
    assert_serves(&daemon);
}

#[test]
fn pipelined_gets_of_more_than_may_be_unread_lose_nothing() {
    let daemon = Daemon::start();
    let queue = daemon.client().queue("large").unwrap();
    let count = MAX_UNREAD_BYTES / MAX_CHUNK_BYTES + 16;
    (0..count).for_each(|_| queue.put(vec![1; MAX_CHUNK_BYTES]).unwrap());

    let (mut raw, mut gets) = (Raw::greet(&daemon), Vec::new());
    for id in 1..=count as u64 {
        Request::Get(Get { queue: queue.handle(), ..Get::default() }).encode(id, &mut gets);
    }
    raw.send(&gets);
    let frames = (0..2 * count).map(|_| raw.receive().expect("the daemon hung up"));
    assert_eq!(frames.filter(|frame| frame.len() > MAX_CHUNK_BYTES).count(), count);
}

#[test]
fn a_client_that_never_finishes_its_handshake_is_dropped() {
    let daemon = Daemon::start();
    let mut stalled = [(); 100].map(|()| Raw::dial(&daemon));
    stalled[0].send(&encode(&Request::Hello(hello()))[..5]);
    assert_serves(&daemon);
    stalled.iter_mut().for_each(Raw::await_hang_up);
}

#[test]
fn announcing_a_large_frame_costs_no_memory() {
    let daemon = Daemon::start();
    let mut stalled = [(); 50].map(|()| Raw::greet(&daemon));
    stalled.iter_mut().for_each(|raw| assert!(raw.send(&(MAX_FRAME_BYTES as u32).to_le_bytes())));
    assert_serves(&daemon);
    assert!(daemon.process.peak_bytes() < 4 * MAX_FRAME_BYTES);
}

#[test]
fn the_number_of_waiting_requests_is_bounded() {
    let daemon = Daemon::start();
    let mut raw = Raw::greet(&daemon);
    let (get, mut bytes) =
        (Request::Get(Get { queue: raw.open("q"), ..Get::default() }), Vec::new());
    (0..=MAX_WAITING_REQUESTS as u64).for_each(|index| get.encode(index + 1, &mut bytes));
    raw.send(&bytes);
    mentions(fails(Limit, raw.answer()), &[&MAX_WAITING_REQUESTS.to_string()]);
    let info = daemon.client().queue("q").unwrap().info().unwrap();
    assert_eq!(info.waiting_consumers, MAX_WAITING_REQUESTS as u64);
}

#[test]
fn the_bytes_of_waiting_requests_are_bounded() {
    let daemon = Daemon::with_arena("4MiB");
    daemon.client().queue_with("q", &Settings::new().max_items(1)).unwrap().put(b"").unwrap();
    let (mut raw, payload) = (Raw::greet(&daemon), vec![0; MAX_CHUNK_BYTES]);
    let post = Post { payload: Payload::Bytes(&payload), ..Post::default() };
    let put =
        Request::Put { queue: raw.open("q"), post, timeout: None, ticket: None, or_direct: false };
    for id in 1..=(4 * MAX_WAITING_BYTES / MAX_CHUNK_BYTES) as u64 {
        let mut bytes = Vec::new();
        put.encode(id, &mut bytes);
        raw.send(&bytes);
    }
    fails(Limit, raw.answer());
    assert!(daemon.process.peak_bytes() < 2 * MAX_WAITING_BYTES);
}
