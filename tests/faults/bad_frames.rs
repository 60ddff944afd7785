//! Bad bytes and bad requests: a typed error, or the end of that one connection.

use std::net::Shutdown;

use brokerd_protocol::limits::{
    MAX_BATCH, MAX_CHUNK_BYTES, MAX_FRAME_BYTES, MAX_HEADERS_BYTES, MAX_HELLO_BYTES,
};
use brokerd_protocol::{Block, Event, Get, Handle, Headers, Hello, Payload, Post, Request, Ticket};

use crate::kit::*;
use crate::raw::{Raw, encode, frame, hello};

fn put(queue: Handle, post: Post<'_>) -> Request<'_> {
    Request::Put { queue, post, timeout: None, ticket: None, or_direct: false }
}

fn block(handle: Handle, len: u64) -> Post<'static> {
    Post { payload: Payload::Block(Block { handle, len, offset: 0 }), ..Post::default() }
}

#[test]
fn a_connection_must_begin_with_a_hello() {
    let daemon = Daemon::start();
    for opening in [
        b"GET / HTTP/1.1\r\n\r\n".to_vec(),
        frame(b""),
        frame(&[0xc1; 100]),
        (MAX_HELLO_BYTES as u32 + 1).to_le_bytes().to_vec(),
        encode(&Request::Status {}),
        encode(&Request::Hello(Hello { version: 0, ..hello() })),
    ] {
        let mut raw = Raw::dial(&daemon);
        raw.send(&opening);
        fails(Protocol, raw.answer());
        raw.await_hang_up();
    }
    let newer = Request::Hello(Hello { version: 99, ring_version: 99, ..hello() });
    let welcome = Raw::dial(&daemon).call(&newer).unwrap();
    assert!(matches!(Event::decode(&welcome).unwrap().1, Event::Welcome { version: 1, .. }));
}

#[test]
fn a_malformed_frame_gets_a_protocol_error() {
    let daemon = Daemon::start();
    let nested = |head: &[u8], level: &[u8]| frame(&[head, &level.repeat(MIB), b"\xc0"].concat());
    for bytes in [
        frame(b""),
        frame(b"\x92\x7f\x01"),
        frame(b"\x93\x12\x01\xa1q"),
        frame(b"\x93\x02\x01\xa2\xff\xff"),
        frame(b"\x93\x02\x01\xdb\xff\xff\xff\xff"),
        frame(b"\x93\x0b\x01\xdd\xff\xff\xff\xff"),
        frame(b"\x94\x02\x01\xc0\x81\xa5order\xdb\xff\xff\xff\xff"),
        nested(b"\x94\x04\x01\x01", b"\x91"),
        nested(b"\x94\x02\x01\xc0", b"\x81\xa5order"),
        encode(&Request::Hello(hello())),
        (MAX_FRAME_BYTES as u32 + 1).to_le_bytes().to_vec(),
        u32::MAX.to_le_bytes().to_vec(),
    ] {
        let mut raw = Raw::greet(&daemon);
        raw.send(&bytes);
        fails(Protocol, raw.answer());
    }
    assert!(daemon.process.peak_bytes() < 64 * MIB);
    assert_serves(&daemon);
}

#[test]
fn a_frame_counts_only_when_all_of_it_has_come() {
    let daemon = Daemon::start();
    let queue = daemon.client().queue("q").unwrap();
    let bytes =
        encode(&put(queue.handle(), Post { payload: Payload::Bytes(b"whole"), ..Post::default() }));
    for len in 1..=bytes.len() {
        let mut raw = Raw::greet(&daemon);
        raw.open("q");
        bytes[..len].iter().for_each(|&byte| assert!(raw.send(&[byte])));
        raw.0.shutdown(Shutdown::Write).unwrap();
        raw.await_hang_up();
        assert_eq!(queue.len().unwrap(), u64::from(len == bytes.len()));
    }
    assert_eq!(*queue.get().unwrap(), *b"whole");
}

/// Appends a MessagePack value that is often just what a request expects.
fn plausible_value(dice: &mut Dice, handles: &[Handle], out: &mut Vec<u8>) {
    let mut number = |number: u64| out.extend(rmp_serde::to_vec(&number).unwrap());
    match dice.below(12) {
        0..4 => number(handles[dice.below(handles.len())].0),
        4..6 => number(dice.below(4) as u64),
        6 => number([u64::MAX, u64::MAX / 2, u32::MAX.into(), 5000][dice.below(4)]),
        7 => out.push([0xc0, 0xc2, 0xc3, 0x80][dice.below(4)]),
        8 => out.extend([&b"\xa1q"[..], b"\xa1t", b"\xc4\x01x"][dice.below(3)]),
        9 => out.extend(b"\x91\xc4\x01x"),
        _ => {
            let len = 1 + dice.below(2);
            out.push(0x90 | len as u8);
            (0..len).for_each(|_| plausible_value(dice, handles, out));
        }
    }
}

#[test]
fn random_requests_harm_nobody_else() {
    let (daemon, mut dice) = (Daemon::with_arena("16MiB"), Dice(6));
    let bystander = daemon.client().put_object(item(6)).unwrap();
    for _ in 0..150 {
        let mut raw = Raw::greet(&daemon);
        let anonymous = Request::Open { name: None, settings: Box::default(), existing: false };
        let handles = [
            raw.acquire(&anonymous),
            raw.acquire(&anonymous),
            raw.acquire(&Request::Topic { name: "t", history: 0 }),
            raw.loan(5000),
            bystander.handle(),
        ];
        for _ in 0..400 {
            let (opcode, fields) =
                ([3, 5, 2 + dice.below(36), 2 + dice.below(36)][dice.below(4)], dice.below(4));
            let mut body = vec![0x93 + fields as u8, opcode as u8, dice.below(4) as u8];
            plausible_value(&mut dice, &handles, &mut body);
            (0..fields).for_each(|_| plausible_value(&mut dice, &handles, &mut body));
            if Request::decode(&body).1.is_ok() {
                raw.send(&frame(&body));
            }
        }
        raw.send(&(0..100).map(|_| dice.below(256) as u8).collect::<Vec<_>>());
        let _ = raw.0.shutdown(Shutdown::Write);
        raw.await_hang_up();
    }
    assert_eq!(number(&bystander), 6);
    assert_serves(&daemon);
    drop(bystander);
    let client = daemon.client();
    let names = client.queues().unwrap().into_iter().filter(|info| info.kind == "queue");
    names
        .filter_map(|info| info.name)
        .for_each(|name| client.queue(&name).unwrap().delete().unwrap());
    daemon.assert_drains();
}

#[test]
fn what_another_client_holds_is_out_of_reach() {
    let daemon = Daemon::start();
    let (mut owner, mut other) = (Raw::greet(&daemon), Raw::greet(&daemon));
    let (queue, handle, stale) = (owner.open("q"), owner.loan(5000), other.loan(5000));
    other.open("q");
    other.call(&Request::Release { handle: stale }).unwrap();
    owner.call(&Request::Write { handle, offset: 0, bytes: b"mine" }).unwrap();
    for handle in [handle, stale, Handle(0), Handle(u64::MAX)] {
        for request in [
            put(queue, block(handle, 4)),
            put(queue, Post { refs: vec![handle], ..Post::default() }),
            Request::Write { handle, offset: 0, bytes: b"ours" },
            Request::Read { handle, offset: 0, len: 4 },
            Request::Seal { handle, len: 4 },
            Request::Hold { handle },
            Request::Release { handle },
            Request::Size { queue: handle },
        ] {
            fails(Stale, other.call(&request));
        }
    }
    owner.call(&put(queue, block(handle, 4))).unwrap();
    fails(Stale, owner.call(&Request::Write { handle, offset: 0, bytes: b"late" }));

    let message = owner.call(&Request::Get(Get { queue, claim: true, ..Get::default() })).unwrap();
    let Event::Message(delivery) = Event::decode(&message).unwrap().1 else { panic!() };
    assert!(other.call(&Request::Ack { claim: delivery.claim, as_get: false }).is_err());
    drop(owner);
    assert_eq!(*daemon.client().queue("q").unwrap().get().unwrap(), *b"mine");
}

#[test]
fn a_request_cannot_reach_past_its_own_block() {
    let daemon = Daemon::start();
    let mut raw = Raw::greet(&daemon);
    let (queue, handle) = (raw.open("q"), raw.loan(5000));
    for offset in [4999, 1 << 20, u64::MAX] {
        fails(Invalid, raw.call(&Request::Write { handle, offset, bytes: b"xx" }));
        fails(Invalid, raw.call(&Request::Read { handle, offset, len: 2 }));
    }
    fails(Invalid, raw.call(&Request::Seal { handle, len: 1 << 20 }));
    raw.call(&Request::Seal { handle, len: 10 }).unwrap();
    assert!(raw.call(&Request::Write { handle, offset: 0, bytes: b"sealed" }).is_err());

    let loan = raw.loan(5000);
    fails(Invalid, raw.call(&put(queue, block(loan, 1 << 20))));
    let twice = vec![block(raw.loan(5000), 5000); 2];
    let sent_twice = raw.call(&Request::PutMany {
        queue,
        posts: twice,
        timeout: None,
        batch: None,
        more: false,
        ticket: None,
    });
    assert!(sent_twice.is_err(), "two consumers would each own the same bytes");
}

#[test]
fn requests_past_a_stated_limit_are_refused() {
    let daemon = Daemon::start();
    let mut raw = Raw::greet(&daemon);
    let (queue, handle) = (raw.open("q"), raw.loan(2 * MIB));
    let (bytes, value) = (vec![0; MAX_CHUNK_BYTES + 1], "x".repeat(MAX_HEADERS_BYTES));
    let headers = Headers::encode([("name", value.as_str())]);
    for request in [
        put(queue, Post { payload: Payload::Bytes(&bytes), ..Post::default() }),
        put(queue, Post { headers: Headers::from_encoded(&headers), ..Post::default() }),
        Request::Write { handle, offset: 0, bytes: &bytes },
        Request::Read { handle, offset: 0, len: bytes.len() as u64 },
    ] {
        fails(Limit, raw.call(&request));
    }
    let count = Some(MAX_BATCH as u32 + 1);
    mentions(
        raw.call(&Request::Get(Get { queue, count, ..Get::default() })).unwrap_err(),
        &["65536"],
    );
}

#[test]
fn a_forged_ticket_does_not_get_past_a_bound() {
    let daemon = Daemon::start();
    let full = daemon.client().queue_with("q", &Settings::new().max_items(1)).unwrap();
    full.put(b"").unwrap();
    let mut raw = Raw::greet(&daemon);
    let (queue, timeout) = (raw.open("q"), Some(Duration::ZERO));
    let ticket = Some(Ticket::new(0, 0));
    assert!(
        raw.call(&Request::Put { queue, post: Post::default(), timeout, ticket, or_direct: false })
            .is_err()
    );
    assert_eq!(full.len().unwrap(), 1);
}
