//! Scripted tapes, for what the broker's simulations leave out.

use std::time::Duration;

use brokerd_protocol::limits::{CONGESTION_BYTES, MAX_HEADERS_BYTES, RING_BYTES};
use brokerd_protocol::shared::direct::{DirectRing, Item, Seat};
use brokerd_protocol::tasks::Fulfilment;
use brokerd_protocol::{
    Block, Delivery, Event, Get, Handle, Headers, Payload, Post, Request, Settings,
};

use super::machine::Machine;
use super::stage::Stage;
use brokerd_core::simulation::{Move, Tape};
use brokerd_core::{ClientId, Peer, Time};

/// Plays each move as it is written, so that the next can depend on the answer.
pub struct Script {
    pub stage: Stage,
    pub tape: Tape,
    pub now: Time,
    pub last_id: u64,
}

pub fn post(bytes: &[u8]) -> Post<'_> {
    Post { payload: Payload::Bytes(bytes), ..Post::default() }
}

pub fn get(queue: Handle) -> Get {
    Get { queue, ..Get::default() }
}

impl Script {
    pub fn new() -> Self {
        Self::on(Machine::new(&Self::blank_tape()))
    }

    pub fn on(machine: Machine) -> Self {
        let tape = Self::blank_tape();
        Self { stage: Stage::new(machine), now: tape.start, tape, last_id: 0 }
    }

    pub fn blank_tape() -> Tape {
        Tape::new(16 << 20, 0, Time(1_000_000_000))
    }

    pub fn play(&mut self, next: Move) {
        self.stage.play(&next);
        self.tape.moves.push(next);
    }

    fn finish(mut self) -> Tape {
        self.tape.end = self.stage.state();
        self.tape
    }

    pub fn connect(&mut self, name: &str, rings: bool) -> ClientId {
        let peer = Peer { name: name.into(), mapped: rings, rings, ..Peer::default() };
        let client = self.stage.connect(&peer, self.now);
        self.tape.moves.push(Move::Connect(client, peer, self.now));
        client
    }

    pub fn pass(&mut self, time: Duration) {
        self.now = self.now + time;
        self.play(Move::Flush(self.now));
    }

    /// Returns the request's id.
    pub fn ask(&mut self, client: ClientId, request: Request<'_>) -> u64 {
        let mut frame = Vec::new();
        self.last_id += 1;
        request.encode(self.last_id, &mut frame);
        self.play(Move::Send(client, vec![frame], self.now));
        self.pass(Duration::ZERO);
        self.last_id
    }

    /// What has come so far under `id`.
    pub fn answers(&self, client: ClientId, id: u64) -> Vec<Event<'_>> {
        let heard = self.stage.remotes[&client].heard.iter();
        let events = heard.map(|(frame, _)| Event::decode(frame).unwrap());
        events.filter(|(of, _)| *of == id).map(|(_, event)| event).collect()
    }

    pub fn call(&mut self, client: ClientId, request: Request<'_>) -> Vec<Event<'_>> {
        let id = self.ask(client, request);
        self.answers(client, id)
    }

    /// The number or the handle with which a request succeeds.
    #[track_caller]
    pub fn done(&mut self, client: ClientId, request: Request<'_>) -> u64 {
        match self.call(client, request).last() {
            Some(&Event::Done { value } | &Event::Opened { handle: Handle(value), .. }) => value,
            Some(Event::Refs { handles }) => handles[0].0,
            other => panic!("the answer is {other:?}"),
        }
    }

    pub fn open(&mut self, client: ClientId, name: &str, settings: Settings) -> Handle {
        let (name, settings) = (Some(name), settings.into());
        Handle(self.done(client, Request::Open { name, settings, existing: false }))
    }

    #[track_caller]
    pub fn put(&mut self, client: ClientId, queue: Handle, post: Post<'_>) {
        self.done(
            client,
            Request::Put { queue, post, timeout: None, ticket: None, or_direct: false },
        );
    }

    pub fn loan(&mut self, client: ClientId, size: u64) -> Block {
        let request = Request::Loan { sizes: vec![size], queue: None, timeout: None };
        match &self.call(client, request)[..] {
            [Event::Blocks { blocks }] => blocks[0],
            other => panic!("the answer is {other:?}"),
        }
    }
}

/// A client stops reading until its gets have to wait, and then catches up. Meanwhile the config
/// changes, a restart is asked for, and another client is dropped.
pub fn congestion() -> Tape {
    let mut script = Script::new();
    let [slow, other] = ["slow", "other"].map(|name| script.connect(name, true));
    let queue = script.open(slow, "q", Settings::new());
    let padding = "x".repeat(MAX_HEADERS_BYTES - 100);
    let headers = Headers::encode([("padding", &*padding)]);
    let heavy = || Post { headers: Headers::from_encoded(&headers), ..post(b"heavy") };
    let count = 64;
    let posts = (0..count).map(|_| heavy()).collect();
    script.done(
        slow,
        Request::PutMany { queue, posts, timeout: None, batch: None, more: false, ticket: None },
    );

    script.play(Move::Stall(slow, true));
    for _ in 0..=(CONGESTION_BYTES + RING_BYTES) / (count * padding.len()) {
        script.ask(slow, Request::Peek { queue, count: count as u32, which: Default::default() });
    }
    let waiting = script.ask(slow, Request::Get(Get { count: Some(2), ..get(queue) }));
    let outboxes = &script.stage.machine.namespace().host.outboxes;
    assert!(outboxes[slow].is_congested);
    script.ask(other, Request::Get(Get { claim: true, count: Some(2), ..get(queue) }));

    script.play(Move::Declare("declared"));
    let restart = script.ask(other, Request::Restart {});
    script.ask(other, Request::Status {});
    script.play(Move::HandOver(script.now));
    script.play(Move::AnswerRestarts(other));
    script.play(Move::Expel(other));
    assert_eq!(script.answers(other, restart), [Event::Done { value: 0 }]);

    script.play(Move::Stall(slow, false));
    script.pass(Duration::from_millis(1));
    assert!(script.answers(slow, waiting).len() > 2, "the get is served in the end");
    script.done(slow, Request::Purge { queue });
    script.finish()
}

/// A direct ring opens, is fed, stocked and reported on, closes around a claim and a put that is
/// halfway, and gives its pages back.
pub fn direct() -> Tape {
    let mut script = Script::new();
    let [producer, consumer] = ["producer", "consumer"].map(|name| script.connect(name, true));
    let queue = script.open(producer, "q", Settings::new());
    let put_by_frame = |script: &mut Script, bytes: &[u8]| {
        let put =
            Request::Put { queue, post: post(bytes), timeout: None, ticket: None, or_direct: true };
        script.done(producer, put);
    };
    // The last messages stay in the ring.
    let refer = |script: &mut Script, client| loop {
        put_by_frame(script, b"offered");
        let answer = script.call(client, Request::Get(get(queue)));
        match answer[..] {
            [Event::Direct(access)] => break Seat::new(access),
            [Event::Message(Delivery { ticket: Some(ticket), .. }), _] => {
                script.play(Move::Take(client, ticket, 1));
            }
            _ => panic!("the answer is {answer:?}"),
        }
    };
    let [taker, seat] = [consumer, producer].map(|client| refer(&mut script, client));
    let key = seat.access.key();
    let step = |script: &mut Script, seat: &Seat, step: fn(&DirectRing, &mut Seat) -> bool| {
        let seat = seat.clone();
        script.play(Move::at_ring(key, move |ring| step(ring, &mut seat.clone())));
        assert_eq!(script.stage.tries.last().unwrap(), "true");
    };
    let claim = |ring: &DirectRing, seat: &mut Seat| {
        ring.take(seat, true, &mut Vec::new(), || 0, |_, _| ()).is_ok()
    };
    let put = |ring: &DirectRing, seat: &mut Seat| {
        ring.put(seat, &Item { payload: Payload::Bytes(b"direct"), ..Item::default() }).is_ok()
    };
    for shelf in [0, 1] {
        script.done(producer, Request::Crowded { place: key.place, shelf: Some(shelf) });
    }
    step(&mut script, &seat, put);
    step(&mut script, &seat, put);
    step(&mut script, &seat, |ring, seat| ring.loan(seat, 1, 1000).is_ok());
    (0..3).for_each(|_| step(&mut script, &taker, claim));
    put_by_frame(&mut script, b"offered later");
    script.call(consumer, Request::Describe { queue });
    step(&mut script, &seat, |ring, seat| ring.begin_put(seat).is_ok());
    script.call(consumer, Request::Peek { queue, count: 100, which: Default::default() });
    script.play(Move::HandOver(script.now));
    script.done(producer, Request::CloseDirect { number: key.number });
    for count in 0..3 {
        script.done(consumer, Request::Ack { claim: key.claim(count), as_get: false });
    }
    script.pass(Duration::from_secs(3));
    assert_eq!(script.done(consumer, Request::Purge { queue }), 2);
    script.finish()
}

/// A client has the daemon write and read a block, which it then overwrites before it has the
/// answer.
pub fn overwritten_block() -> Tape {
    let mut script = Script::new();
    let client = script.connect("reader", true);
    let Block { handle, offset, len } = script.loan(client, 1000);
    script.done(client, Request::Write { handle, offset: 0, bytes: &[1; 1000] });
    let mut frame = Vec::new();
    Request::Read { handle, offset: 0, len }.encode(100, &mut frame);
    script.play(Move::Send(client, vec![frame], script.now));
    script.play(Move::Fill(offset, vec![2; 1000]));
    let queue = script.open(client, "q", Settings::new());
    let payload = Payload::Block(Block { handle, offset, len });
    script.put(client, queue, Post { payload, ..Post::default() });
    script.ask(client, Request::Get(get(queue)));
    script.finish()
}

/// Waits for two promises come and go, and then one promise becomes an alias of the other. The
/// order of the answers must not depend on how much room the lists of waiters happen to have.
pub fn stale_waiters() -> Tape {
    let mut script = Script::new();
    let client = script.connect("waiter", true);
    let promise = || Request::Promise { count: 1, spare: false, timeout: None };
    let promises = [(); 2].map(|()| Handle(script.done(client, promise())));
    let fetch = |at: usize| Request::Fetch { refs: vec![promises[at]], timeout: None, task: None };
    let requests = [0, 0, 0, 0, 0, 1, 1, 1, 1].map(|at| script.ask(client, fetch(at)));
    for &request in &requests[..3] {
        script.done(client, Request::Cancel { request });
    }
    script.ask(client, fetch(0));
    for (promise, alias) in [(promises[0], Some(promises[1])), (promises[1], None)] {
        let fulfilment = Fulfilment { alias, ..Fulfilment::default() };
        script.done(client, Request::Fulfil { promise, fulfilment });
    }
    script.finish()
}
