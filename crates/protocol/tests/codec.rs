//! Every frame survives a round trip, and no input makes a decoder panic.

use std::time::Duration;

use brokerd_protocol::calls::{Called, Step, Terms};
use brokerd_protocol::limits::{MAX_BATCH, MAX_FRAME_BYTES};
use brokerd_protocol::tasks::{ActorSpec, Fulfilment, Job, Resource, Value};
use brokerd_protocol::wire::{PREFIX_BYTES, split_frame, write_map};
use brokerd_protocol::{
    Block, Delivery, DirectAccess, Encoding, Error, ErrorKind, Event, Fate, Get, Handle, Headers,
    Hello, Order, Payload, Peeked, Placement, Post, Request, Settings, Ticket, Until, WhenFull,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

/// Values from which to build one frame of every kind. Frames borrow, so they cannot be drawn.
#[derive(Debug)]
struct Parts {
    numbers: [u64; 8],
    flags: [bool; 10],
    texts: [String; 2],
    bytes: Vec<u8>,
    headers: Vec<u8>,
    list: Vec<u64>,
    report: Vec<u8>,
}

/// Zero is the default that writers leave out, and each width has an encoding of its own.
fn number() -> impl Strategy<Value = u64> {
    prop_oneof![Just(0), (any::<u64>(), 0..64).prop_map(|(bits, shift)| bits >> shift)]
}

fn text() -> impl Strategy<Value = String> {
    prop_oneof![Just(String::new()), vec(any::<char>(), 0..40).prop_map(String::from_iter)]
}

prop_compose! {
    fn parts()(
        numbers in proptest::array::uniform(number()),
        flags in any::<[bool; 10]>(),
        texts in [text(), text()],
        bytes in prop_oneof![Just(Vec::new()), vec(any::<u8>(), 0..300)],
        pairs in vec((text(), text()), 0..3),
        list in vec(number(), 0..20),
    ) -> Parts {
        let headers = Headers::encode(pairs.iter().map(|(name, value)| (&**name, &**value)));
        let mut report = Vec::new();
        write_map(&list, &mut report);
        Parts { numbers, flags, texts, bytes, headers, list, report }
    }
}

impl Parts {
    fn maybe<T>(&self, flag: usize, value: T) -> Option<T> {
        self.flags[flag].then_some(value)
    }

    fn duration(&self, number: usize) -> Duration {
        Duration::from_micros(self.numbers[number])
    }

    fn block(&self) -> Block {
        Block { handle: Handle(self.numbers[5]), len: self.numbers[6], offset: self.numbers[7] }
    }

    fn ticket(&self) -> Ticket {
        Ticket::new(self.numbers[3] as usize, self.numbers[4])
    }

    fn post(&self) -> Post<'_> {
        Post {
            payload: self
                .maybe(4, Payload::Block(self.block()))
                .unwrap_or(Payload::Bytes(&self.bytes)),
            encoding: Encoding(self.numbers[1] as u8),
            headers: Headers::from_encoded(&self.headers),
            refs: self.list.iter().copied().map(Handle).collect(),
            priority: (self.numbers[2] as i64).wrapping_mul(if self.flags[5] { -1 } else { 1 }),
            delay: self.duration(3),
            ttl: self.maybe(6, self.duration(4)),
            keep: self.flags[7],
            receipt: self.numbers[5],
            follow: self.flags[9],
            failures: self.numbers[6] as u32,
        }
    }

    fn settings(&self) -> Box<Settings> {
        let [a, b, c, d, e, f, g, _] = self.numbers;
        let mut settings = Settings::new();
        settings.max_items = self.maybe(0, a);
        settings.max_bytes = self.maybe(1, b);
        settings.order =
            self.maybe(2, [Order::Fifo, Order::Priority, Order::Shuffle][a as usize % 3]);
        let policies = [WhenFull::Block, WhenFull::Refuse, WhenFull::DropOldest];
        settings.when_full = self.maybe(3, policies[b as usize % 3]);
        settings.max_attempts = self.maybe(4, c as u32);
        settings.seed = self.maybe(5, d);
        settings.min_after_dequeue = self.maybe(6, e);
        settings.ttl_us = self.maybe(7, f);
        settings.producers = self.maybe(8, g as u32);
        settings.into()
    }

    fn step(&self) -> Option<Step<'_>> {
        self.maybe(9, Step { sequence: &self.texts[1], start: self.flags[7], end: self.flags[8] })
    }

    fn terms(&self) -> Box<Terms<'_>> {
        Box::new(Terms {
            deadline: self.maybe(0, self.duration(0)),
            request_id: &self.texts[0],
            eager: self.flags[1],
            handler_wait: self.maybe(2, self.duration(1)),
            max_items: self.maybe(3, self.numbers[2]),
            max_bytes: self.maybe(4, self.numbers[3]),
            step: self.step(),
        })
    }

    /// In the order of their opcodes.
    fn requests(&self) -> Vec<Request<'_>> {
        let ([a, b, c, ..], [text, other]) = (self.numbers, &self.texts);
        let (queue, handle, flag) = (Handle(a), Handle(a), self.flags[0]);
        let (timeout, name) = (self.maybe(1, self.duration(1)), self.maybe(2, text.as_str()));
        let until = [Until::Any, Until::Linger, Until::FullOrEnd, Until::Full][c as usize % 4];
        let (version, ring_version) = (a as u32, b as u32);
        let Post { payload, encoding, refs, .. } = self.post();
        let value = Value { payload, encoding, refs: refs.clone() };
        let alias = self.maybe(3, Handle(b));
        let fulfilment = Fulfilment { value: value.clone(), alias, failure: name };
        let resources = vec![Resource { name: text, amount: b }; c as usize % 3];
        let job = Job {
            function: other,
            results: refs.clone(),
            arguments: value,
            inputs: refs.clone(),
            pool: name,
            code: alias,
            max_attempts: self.maybe(0, c as u32),
            actor: alias,
            needs: resources.clone(),
            stream: self.maybe(1, queue),
            failures: c as u32,
        };
        let spec = ActorSpec {
            reference: handle,
            class: other,
            name,
            get_if_exists: flag,
            detached: self.flags[1],
            orders: alias,
            max_restarts: b as u32,
            code: self.maybe(0, handle),
            arguments: alias,
            pool: name,
            needs: resources.clone(),
            for_task: self.flags[2],
            inputs: alias.into_iter().collect(),
        };
        vec![
            Request::Hello(Hello {
                version,
                namespace: name,
                name: other,
                map: flag,
                ring_version,
            }),
            Request::Open { name, settings: self.settings(), existing: flag },
            Request::Put {
                or_direct: flag,
                queue,
                post: self.post(),
                timeout,
                ticket: self.maybe(3, self.ticket()),
            },
            Request::PutMany {
                queue,
                posts: vec![self.post(); b as usize % 3],
                timeout,
                batch: self.maybe(1, a),
                more: flag,
                ticket: self.maybe(2, Ticket::new(1, 2)),
            },
            Request::Get(Get {
                queue,
                timeout,
                claim: flag,
                count: self.maybe(2, b as u32),
                until,
                linger: self.duration(3),
                deadline: self.maybe(3, self.duration(4)),
                cursor: self.maybe(4, c as u32),
            }),
            Request::Ack { claim: a, as_get: flag },
            Request::Retry { claim: a, delay: self.duration(1), reason: text },
            Request::Reject { claim: a, reason: text },
            Request::ReleaseClaim { claim: a },
            Request::Extend { claim: a, deadline: self.duration(1) },
            Request::Loan { sizes: self.list.clone(), queue: self.maybe(0, queue), timeout },
            Request::Seal { handle, len: b },
            Request::Hold { handle },
            Request::Release { handle },
            Request::Write { handle, offset: b, bytes: &self.bytes },
            Request::Read { handle, offset: b, len: c },
            Request::Cancel { request: a },
            Request::Size { queue },
            Request::Join { queue, timeout, tasks: flag },
            Request::TaskDone { queue },
            Request::Shutdown { queue, immediate: flag },
            Request::Purge { queue },
            Request::Delete { queue },
            Request::Peek {
                queue,
                count: b as u32,
                which: [Peeked::Ready, Peeked::Claimed, Peeked::Delayed][a as usize % 3],
            },
            Request::DeadLetters { queue },
            Request::Requeue { queue, count: self.maybe(0, b) },
            Request::Register { queue },
            Request::Finish { producer: a, failure: name },
            Request::EndEpoch { queue, producer: self.maybe(0, b), timeout },
            Request::Topic { name: text, history: a },
            Request::Subscribe { topic: queue, group: name, settings: self.settings() },
            Request::Status {},
            Request::Describe { queue },
            Request::ListQueues { from: a },
            Request::ListClients { from: a },
            Request::Pin { client: a },
            Request::Took { lane: a },
            Request::Restart {},
            Request::CloseDirect { number: a },
            Request::Call { service: text, post: self.post(), terms: self.terms() },
            Request::Pull { call: a, read: b, waiting: flag, eager: self.flags[1] },
            Request::LoanForCall { size: a, timeout },
            Request::Serve { service: text, sequence_idle: timeout, about: other, loading: flag },
            Request::Unserve { handler: a, grace: timeout },
            Request::Accept {
                handler: a,
                timeout,
                count: self.maybe(2, b as u32),
                linger: self.duration(3),
            },
            Request::Respond { call: a, post: self.post(), last: flag },
            Request::Reserve { call: a, bytes: b },
            Request::End { call: a },
            Request::Fail { call: a, message: text, detail: &self.bytes },
            Request::GiveUp { call: a, begun: flag },
            Request::DescribeService { service: text },
            Request::Forget { call: a, read: b },
            Request::IsMember { uid: a as u32, groups: vec![b as u32] },
            Request::Promise { count: a as u32, spare: flag, timeout },
            Request::Fulfil { promise: handle, fulfilment: fulfilment.clone() },
            Request::Fetch { refs: refs.clone(), timeout, task: refs.first().copied() },
            Request::Wait { task: refs.last().copied(), refs, count: a as u32, timeout },
            Request::Name { handle, name: text, replace: flag },
            Request::Unname { name: text },
            Request::LookUp { name: text },
            Request::DescribeObject { handle },
            Request::ListObjects { from: a, named: flag },
            Request::Submit { job },
            Request::CancelTask { result: handle, running: flag, force: self.flags[1] },
            Request::Enlist {
                functions: vec![text; b as usize % 3],
                pool: name,
                slots: a as u32,
                cancellations: alias,
                actor: self.maybe(0, handle),
            },
            Request::Slots { worker: handle, slots: b as u32 },
            Request::Complete {
                worker: handle,
                task: Handle(b),
                results: vec![fulfilment; c as usize % 3],
                run_time: timeout,
            },
            Request::Abandon { worker: handle, task: Handle(b) },
            Request::Retire { worker: handle },
            Request::CountWorkers { function: text },
            Request::DescribeScheduler {},
            Request::ListTasks { from: a },
            Request::Update { queue, settings: self.settings() },
            Request::Moved { place: a as u32 },
            Request::Crowded { place: a as u32, shelf: self.maybe(0, b as u32) },
            Request::Provide { pool: text, resources, gpus: vec![other; b as usize % 3] },
            Request::CreateActor { spec },
            Request::LookUpActor { name: text },
            Request::KillActor { actor: handle, restart: flag },
            Request::ActorExited { actor: handle, how: text },
            Request::Reopen { queue },
            Request::Copy { queues: vec![queue; a as usize % 3] },
            Request::ReadCopy { copy: handle, count: b as u32 },
            Request::Draft { settings: self.settings() },
            Request::Install {
                drafts: vec![Placement {
                    draft: handle,
                    name: text,
                    topic: self.maybe(1, queue),
                    settings: self.settings(),
                    shut_down: flag,
                }],
                replace: self.flags[2],
            },
            Request::Threads { count: a as u32 },
        ]
    }

    /// In the order of their opcodes.
    fn events(&self) -> Vec<Event<'_>> {
        let ([a, b, c, d, e, ..], [text, other]) = (self.numbers, &self.texts);
        let Post { payload, encoding, headers, refs, priority, .. } = self.post();
        let (flag, name) = (self.flags[0], self.maybe(1, text.as_str()));
        vec![
            Event::Welcome { version: a as u32, identity: b, client: c, budget: d, clock: e },
            Event::Done { value: a },
            Event::Failed { code: text, message: other, cursor: self.maybe(0, a as u32), count: b },
            Event::Opened {
                handle: Handle(a),
                name,
                cursor: b as u32,
                subscription: flag,
                ignores_priority: self.flags[2],
            },
            Event::Message(Delivery {
                payload,
                ticket: self.maybe(1, self.ticket()),
                claim: a,
                encoding,
                report: flag,
                shared: self.flags[2],
                failures: b as u32,
                headers,
                refs,
                priority,
                tight: self.flags[1],
                message_id: c,
                ttl: self.post().ttl,
                durable: self.flags[3],
                since: d,
                claimant: e,
                claimed: b,
            }),
            Event::Blocks { blocks: vec![self.block(); a as usize % 3] },
            Event::Data { bytes: &self.bytes },
            Event::report(&self.report),
            Event::Offered {},
            Event::Closed {},
            Event::Credit { queue: Handle(a), end: self.ticket(), size: b },
            Event::Spare { block: self.block(), ticket: self.ticket() },
            Event::Direct(DirectAccess {
                queue: Handle(a),
                number: b,
                holds_all: flag,
                ..DirectAccess::default()
            }),
            Event::Warning { message: text },
            Event::Budget { bytes: a },
            Event::Called(Called {
                call: a,
                items: b,
                bytes: c,
                request_id: text,
                deadline: self.maybe(0, self.duration(3)),
                step: self.step(),
            }),
            Event::Room { call: a, items: b, bytes: c },
            Event::Cancelled { call: a, reason: text },
            Event::Expired { handler: a, sequence: text },
            Event::Raised { message: text, detail: &self.bytes },
            Event::Response(Delivery { payload, encoding, report: flag, ..Delivery::default() }),
            Event::Refs { handles: self.post().refs },
            Event::Ready { positions: self.list.iter().map(|&it| it as u32).collect() },
            Event::Receipt {
                receipt: a,
                fate: [Fate::Done, Fate::DeadLettered, Fate::Dropped][b as usize % 3],
            },
        ]
    }

    fn bodies(&self) -> Vec<Vec<u8>> {
        let requests = self.requests().into_iter().map(|it| body(|out| it.encode(7, out)));
        requests.chain(self.events().into_iter().map(|it| body(|out| it.encode(7, out)))).collect()
    }
}

/// What `encode` writes, without the length before it.
fn body(encode: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut out = Vec::new();
    encode(&mut out);
    let body = split_frame(&out, MAX_FRAME_BYTES).unwrap().unwrap();
    assert_eq!(PREFIX_BYTES + body.len(), out.len());
    body.to_vec()
}

/// Whatever the bytes: a typed error, or a frame that survives a round trip of its own.
fn decode_anything(bytes: &[u8]) {
    match Request::decode(bytes) {
        (id, Ok(request)) => {
            assert_eq!(Request::decode(&body(|out| request.encode(id, out))), (id, Ok(request)));
        }
        (_, Err(error)) => assert_eq!(error.kind(), ErrorKind::Protocol),
    }
    if let Err(error) = Event::decode(bytes) {
        assert_eq!(error.kind(), ErrorKind::Protocol);
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn requests_round_trip(parts in parts(), id in number()) {
        for request in parts.requests() {
            let body = body(|out| request.encode(id, out));
            prop_assert_eq!(Request::decode(&body), (id, Ok(request)));
        }
    }

    #[test]
    fn events_round_trip(parts in parts(), id in number()) {
        for event in parts.events() {
            let body = body(|out| event.encode(id, out));
            prop_assert_eq!(Event::decode(&body), Ok((id, event)));
        }
    }

    #[test]
    fn another_decoder_reads_each_frame_as_one_value(parts in parts()) {
        for body in parts.bodies() {
            let mut rest = body.as_slice();
            rmp_serde::from_read::<_, serde::de::IgnoredAny>(&mut rest).unwrap();
            prop_assert!(rest.is_empty());
        }
    }

    #[test]
    fn a_request_that_is_cut_short_or_runs_on_is_refused(parts in parts(), cut: Index, extra: u8) {
        for request in parts.requests() {
            let body = body(|out| request.encode(7, out));
            prop_assert!(Request::decode(&body[..cut.index(body.len())]).1.is_err());
            prop_assert!(Request::decode(&[&body[..], &[extra]].concat()).1.is_err());
        }
    }

    #[test]
    fn damaged_frames_never_panic(parts in parts(), damage in vec(any::<(Index, u8)>(), 1..4)) {
        for mut body in parts.bodies() {
            for (at, byte) in &damage {
                *at.get_mut(&mut body) = *byte;
            }
            decode_anything(&body);
        }
    }

    #[test]
    fn random_bytes_never_panic(fields in 0..16u8, noise in vec(any::<u8>(), 0..64)) {
        decode_anything(&noise);
        for opcode in 0..128 {
            decode_anything(&[&[0x90 | fields, opcode, 1], &noise[..]].concat());
        }
    }

    #[test]
    fn a_frame_is_split_off_only_when_it_is_whole(body in vec(any::<u8>(), 0..50), limit in 0..50usize) {
        let stream = [&(body.len() as u32).to_le_bytes()[..], &body, b"next"].concat();
        for end in 0..=stream.len() {
            let expected = match end.checked_sub(PREFIX_BYTES) {
                Some(_) if body.len() > limit => Err(ErrorKind::Protocol),
                arrived => Ok(arrived.filter(|&len| len >= body.len()).map(|_| &body[..])),
            };
            prop_assert_eq!(split_frame(&stream[..end], limit).map_err(|it| it.kind()), expected);
        }
    }
}

fn refusal(body: &[u8]) -> Error {
    Request::decode(body).1.unwrap_err()
}

/// A new opcode fails this test until the properties above cover it.
#[test]
fn the_properties_cover_every_opcode() {
    use proptest::strategy::ValueTree;

    let mut runner = proptest::test_runner::TestRunner::deterministic();
    let parts = parts().new_tree(&mut runner).unwrap().current();
    let known = |decodes: fn(&[u8]) -> bool| (0..128).filter(move |&it| decodes(&[0x92, it, 1]));
    let requests = known(|body| Request::decode(body).1.is_ok());
    let events = known(|body| Event::decode(body).is_ok());
    // An array of 16 or more has a header of three bytes.
    let opcode = |body: &Vec<u8>| body[if body[0] == 0xdc { 3 } else { 1 }];
    let covered: Vec<u8> = parts.bodies().iter().map(opcode).collect();
    assert_eq!(covered, requests.chain(events).collect::<Vec<_>>());
}

/// The socket protocol is frozen, so these bytes are for ever.
#[test]
fn the_bytes_of_a_put_do_not_change() {
    let post = Post { payload: Payload::Bytes(b"hi"), ..Post::default() };
    let mut out = Vec::new();
    let put =
        Request::Put { queue: Handle(300), post, timeout: None, ticket: None, or_direct: false };
    put.encode(9, &mut out);
    assert_eq!(out, b"\x0d\0\0\0\x94\x03\x09\xce\0\0\x01\x2c\x91\xc4\x02hi");
    // Most libraries write each integer in its shortest form.
    assert_eq!(Request::decode(b"\x94\x03\x09\xcd\x01\x2c\x91\xc4\x02hi"), (9, Ok(put)));
}

#[test]
fn deep_nesting_is_refused_in_every_field() {
    for (opcode, field) in (1..38).flat_map(|opcode| (0..8).map(move |field| (opcode, field))) {
        for level in [&b"\x91"[..], b"\x81\xa5order"] {
            let mut body = vec![0x93 + field, opcode, 1];
            body.extend(vec![0xc0; field.into()]);
            body.extend(level.repeat(100_000));
            body.push(0xc0);
            assert_eq!(refusal(&body).kind(), ErrorKind::Protocol);
        }
    }
}

#[test]
fn a_long_list_is_refused_by_its_length() {
    let loan = |len: usize| [&b"\x93\x0b\x01\xdd"[..], &(len as u32).to_be_bytes()].concat();
    assert!(refusal(&loan(MAX_BATCH + 1)).message().contains("over the limit"));
    assert!(Request::decode(&[loan(MAX_BATCH), vec![1; MAX_BATCH]].concat()).1.is_ok());
}

#[test]
fn a_bad_field_is_named_and_the_id_survives() {
    let (id, request) = Request::decode(b"\x94\x05\x2a\x01\xa4soon");
    assert_eq!(id, 42);
    assert!(request.unwrap_err().message().contains("`timeout`"));
    assert!(refusal(b"\x94\x02\x01\xa1q\x81\xa4size\x01").message().contains("`size`"));
}

#[test]
fn new_fields_are_ignored_in_events_and_refused_in_requests() {
    assert_eq!(Event::decode(b"\x94\x02\x01\x05\xa3new"), Ok((1, Event::Done { value: 5 })));
    assert!(refusal(b"\x94\x12\x01\x05\xa3new").message().contains("more fields"));
}
