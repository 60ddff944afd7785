//! A handover with some of everything. The stored one shows when a change needs a new version.
//!
//! Its clients are on the plain socket, so that a test can take their places with new sockets. The
//! numbers that they know are in the queue `notes`. Payloads are inline, as no arena comes with it.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use brokerd_protocol::calls::{Step, Terms};
use brokerd_protocol::reports::Status;
use brokerd_protocol::tasks::{Fulfilment, Job, Value};
use brokerd_protocol::wire::read_map;
use brokerd_protocol::{Delivery, Event, Get, Handle, Headers, Order, Payload, Post, Request};
use brokerd_protocol::{Settings, WhenFull};

use super::machine::Machine;
use super::remote::Remote;
use super::script::{Script, get, post};
use crate::server::namespace::image::Image;
use brokerd_core::simulation::Move;
use brokerd_core::{ClientId, Stored};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures");
const HOUR: Duration = Duration::from_secs(3600);

type Notes = BTreeMap<String, u64>;

fn value(bytes: &[u8]) -> Fulfilment<'_> {
    let value = Value { payload: Payload::Bytes(bytes), ..Value::default() };
    Fulfilment { value, ..Fulfilment::default() }
}

fn synced_through(through: u64) -> Move {
    Move::Stored(Stored { through, failure: None, strays: Vec::new() })
}

fn fetch(reference: u64) -> Request<'static> {
    Request::Fetch { refs: vec![Handle(reference)], timeout: None, task: None }
}

fn accept(handler: u64) -> Request<'static> {
    Request::Accept { handler, timeout: None, count: None, linger: Duration::ZERO }
}

fn deliveries<'a>(events: Vec<Event<'a>>) -> impl Iterator<Item = Delivery<'a>> {
    events.into_iter().filter_map(|event| match event {
        Event::Message(delivery) | Event::Response(delivery) => Some(delivery),
        _ => None,
    })
}

/// The payloads among `events`, with a space between them.
fn words(events: Vec<Event<'_>>) -> String {
    let word = |delivery: Delivery<'_>| match delivery.payload {
        Payload::Bytes(bytes) => String::from_utf8_lossy(bytes).into_owned(),
        Payload::Block(block) => format!("{block:?}"),
    };
    deliveries(events).map(word).collect::<Vec<_>>().join(" ")
}

fn fill(
    script: &mut Script,
    client: ClientId,
    name: &str,
    settings: Settings,
    text: &str,
) -> Handle {
    let queue = script.open(client, name, settings);
    for word in text.split_whitespace() {
        let headers = Headers::encode([("word", word)]);
        let (headers, priority) = (Headers::from_encoded(&headers), word.len() as i64);
        script.put(client, queue, Post { headers, priority, ..post(word.as_bytes()) });
    }
    queue
}

/// Takes all that a queue has for now.
fn drain(script: &mut Script, client: ClientId, name: &str) -> String {
    let queue = script.open(client, name, Settings::new());
    let all = Get { count: Some(100), timeout: Some(Duration::ZERO), ..get(queue) };
    words(script.call(client, Request::Get(all)))
}

fn leave_queues(script: &mut Script, [ann, bob]: [ClientId; 2], notes: &mut Notes) {
    let new = Settings::new;
    fill(script, ann, "fifo", new(), "one two three");
    fill(script, ann, "priority", new().order(Order::Priority), "ccc a bb");
    fill(script, ann, "shuffle", new().order(Order::Shuffle).seed(7), "a b c d");
    fill(script, ann, "latest", new().max_items(2).when_full(WhenFull::DropOldest), "a b c");
    let timed = fill(script, ann, "timed", new(), "");
    script.put(ann, timed, Post { ttl: Some(HOUR / 2), ..post(b"expires") });
    script.put(ann, timed, Post { delay: HOUR / 2, ..post(b"delayed") });
    let queue = fill(script, ann, "epochs", new(), "first");
    let producer = script.done(ann, Request::Register { queue });
    script.done(ann, Request::EndEpoch { queue, producer: Some(producer), timeout: None });
    notes.insert("producer".into(), producer);
    script.play(Move::Declare("declared"));

    // The disk has reported on the queue, but not yet on the put.
    let settings = new().durable(true).into();
    script.ask(ann, Request::Open { name: Some("durable"), settings, existing: false });
    script.play(synced_through(1));
    let queue = script.open(ann, "durable", new());
    script.ask(
        ann,
        Request::Put {
            queue,
            post: post(b"staged"),
            timeout: None,
            ticket: None,
            or_direct: false,
        },
    );

    let queue = fill(script, ann, "full", new().max_items(1), "in");
    script.ask(
        ann,
        Request::Put {
            queue,
            post: post(b"blocked"),
            timeout: None,
            ticket: None,
            or_direct: false,
        },
    );
    let queue = fill(script, bob, "empty", new(), "");
    notes.insert("get".into(), script.ask(bob, Request::Get(get(queue))));

    let queue = fill(script, ann, "jobs", new(), "rejected acked overdue");
    let claims = [None, None, Some(HOUR / 2)].map(|deadline| {
        let answers = script.call(bob, Request::Get(Get { claim: true, deadline, ..get(queue) }));
        deliveries(answers).next().unwrap().claim
    });
    script.done(bob, Request::Reject { claim: claims[0], reason: "no" });
    notes.insert("claim".into(), claims[1]);

    let topic = Handle(script.done(ann, Request::Topic { name: "news", history: 0 }));
    let subscribe = Request::Subscribe { topic, group: Some("readers"), settings: new().into() };
    notes.insert("subscription".into(), script.done(bob, subscribe));
    script.put(ann, topic, post(b"old"));

    // One with credit, an offer and a loan, and one that has gone but still has a view.
    let [ringed, gone] = ["ringed", "ghost"].map(|name| script.connect(name, true));
    let queue = fill(script, ringed, "ahead", new(), "a b c d");
    script.ask(ringed, Request::Get(get(queue)));
    [ringed, gone].into_iter().for_each(|client| _ = script.loan(client, 5000));
    script.play(Move::HangUp(gone));
}

fn check_queues(script: &mut Script, [ann, bob]: [ClientId; 2], notes: &Notes) {
    let queue = script.open(bob, "fifo", Settings::new());
    let first =
        deliveries(script.call(bob, Request::Peek { queue, count: 1, which: Default::default() }))
            .next()
            .unwrap();
    assert!(first.headers.iter().eq([("word", "one")]));
    fill(script, ann, "latest", Settings::new(), "d");
    fill(script, ann, "empty", Settings::new(), "awaited");
    assert_eq!(words(script.answers(bob, notes["get"])), "awaited");
    script.done(bob, Request::Ack { claim: notes["claim"], as_get: false });
    script.done(ann, Request::Finish { producer: notes["producer"], failure: None });
    script.open(ann, "declared", Settings::new().max_items(3));

    let topic = Handle(script.done(ann, Request::Topic { name: "news", history: 0 }));
    script.put(ann, topic, post(b"new"));
    let both = Get { count: Some(9), ..get(Handle(notes["subscription"])) };
    assert_eq!(words(script.call(bob, Request::Get(both))), "old new");

    let mut shuffled: Vec<_> = drain(script, bob, "shuffle").replace(' ', "").into_bytes();
    shuffled.sort_unstable();
    assert_eq!(shuffled, b"abcd");
    assert_eq!(drain(script, bob, "durable"), "");
    script.play(synced_through(2));
    script.pass(HOUR);
    for (name, expected) in [
        ("durable", "staged"),
        ("fifo", "one two three"),
        ("priority", "a bb ccc"),
        ("latest", "c d"),
        ("timed", "delayed"),
        ("epochs", "first"),
        ("full", "in"),
        ("full", "blocked"),
        ("jobs", "overdue"),
        ("jobs.dead", "rejected"),
    ] {
        assert_eq!(drain(script, bob, name), expected, "in {name:?}");
    }
    assert!(drain(script, bob, "ahead").ends_with("b c d"));
}

fn leave_calls(script: &mut Script, [ann, bob]: [ClientId; 2], notes: &mut Notes) {
    let handler = script
        .done(bob, Request::Serve { service: "s", sequence_idle: None, about: "", loading: false });
    let step = Some(Step { sequence: "talk", start: true, end: false });
    let terms = Terms { deadline: Some(2 * HOUR), step, ..Terms::default() }.into();
    let stream = script.ask(ann, Request::Call { service: "s", post: post(b"running"), terms });
    let Event::Called(ref called) = script.call(bob, accept(handler))[0] else { panic!() };
    let call = called.call;
    script.done(bob, Request::Respond { call, post: post(b"early"), last: false });
    script.ask(ann, Request::Call { service: "s", post: post(b"queued"), terms: Box::default() });
    notes.extend([("handler", handler), ("stream", stream), ("call", call)].map(owned));
}

fn check_calls(script: &mut Script, [ann, bob]: [ClientId; 2], notes: &Notes) {
    script.done(bob, Request::Respond { call: notes["call"], post: post(b"late"), last: true });
    assert_eq!(words(script.answers(ann, notes["stream"])), "late");
    assert_eq!(words(script.call(bob, accept(notes["handler"]))), "queued");
}

fn leave_tasks(script: &mut Script, [ann, bob]: [ClientId; 2], notes: &mut Notes) {
    let promise = || Request::Promise { count: 1, spare: false, timeout: None };
    let [stored, alias, open, running, waiting] = [(); 5].map(|()| script.done(ann, promise()));
    script.done(ann, Request::Fulfil { promise: Handle(stored), fulfilment: value(b"stored") });
    script.done(ann, Request::Name { handle: Handle(stored), name: "name", replace: false });
    let fulfilment = Fulfilment { alias: Some(Handle(open)), ..Fulfilment::default() };
    script.done(ann, Request::Fulfil { promise: Handle(alias), fulfilment });
    let enlist = Request::Enlist {
        functions: vec!["f"],
        pool: None,
        slots: 1,
        cancellations: None,
        actor: None,
    };
    let worker = script.done(bob, enlist);
    for (result, inputs) in [(running, vec![]), (waiting, vec![Handle(running), Handle(alias)])] {
        let (results, arguments) = (vec![Handle(result)], value(b"arguments").value);
        let job = Job { function: "f", results, arguments, inputs, ..Job::default() };
        script.done(ann, Request::Submit { job });
    }
    script.ask(bob, Request::Get(get(Handle(worker))));
    let fetch = script.ask(ann, fetch(waiting));
    notes.extend([("open", open), ("running", running), ("waiting", waiting)].map(owned));
    notes.extend([("worker", worker), ("fetch", fetch)].map(owned));
}

fn check_tasks(script: &mut Script, [ann, bob]: [ClientId; 2], notes: &Notes) {
    let named = script.done(bob, Request::LookUp { name: "name" });
    assert_eq!(words(script.call(bob, fetch(named))), "stored");
    let worker = Handle(notes["worker"]);
    let complete = |task: &'static str| {
        let (results, task) = (vec![value(task.as_bytes())], Handle(notes[task]));
        Request::Complete { worker, task, results, run_time: None }
    };
    script.done(bob, complete("running"));
    let next = script.ask(bob, Request::Get(get(worker)));
    assert_eq!(words(script.answers(bob, next)), "", "an input is still open");
    script.done(ann, Request::Fulfil { promise: Handle(notes["open"]), fulfilment: value(b"") });
    assert_eq!(words(script.answers(bob, next)), "arguments");
    script.done(bob, complete("waiting"));
    assert_eq!(words(script.answers(ann, notes["fetch"])), "waiting");
}

fn owned((name, number): (&str, u64)) -> (String, u64) {
    (name.into(), number)
}

fn write(file: &File) {
    let (mut script, mut notes) = (Script::new(), Notes::new());
    script.play(Move::Mount);
    let clients = ["ann", "bob"].map(|name| script.connect(name, false));
    for leave in [leave_calls, leave_tasks, leave_queues] {
        leave(&mut script, clients, &mut notes);
    }
    fill(
        &mut script,
        clients[0],
        "notes",
        Settings::new(),
        &serde_json::to_string(&notes).unwrap(),
    );
    script.stage.machine.namespace().take_back_all(script.now);
    script.stage.machine.namespace().export(file).unwrap();
}

/// Has a daemon find `file` as its predecessor's last snapshot.
fn take_over(file: &File) -> (Script, [ClientId; 2]) {
    let image = Image::read(file).unwrap();
    let mut machine = Machine::new(&Script::blank_tape());
    let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
    file.read_exact_at(&mut bytes, 0).unwrap();
    let slot = machine.namespace().host.journal.last_snapshot().unwrap();
    slot.write_all_at(&bytes, 0).unwrap();
    let fd_store = machine.manager().fd_store().unwrap().part(0);
    let remotes = ["ann", "bob"].map(|name| {
        let session =
            image.sessions.iter().find(|session| session.admission.peer.name == name).unwrap();
        let (ours, theirs) = UnixStream::pair().unwrap();
        fd_store.keep(&session.admission.name(), &[theirs.as_fd()]).unwrap();
        (session.client, Remote::on(OwnedFd::from(ours)))
    });
    machine.succeed([]);
    let (mut script, clients) = (Script::on(machine), remotes.each_ref().map(|it| it.0));
    script.stage.remotes.extend(remotes);
    // Above the ids of the requests that still wait.
    script.last_id = 1 << 20;
    for session in image.sessions.iter().filter(|session| !clients.contains(&session.client)) {
        script.play(Move::HangUp(session.client));
    }
    (script, clients)
}

fn check(file: &File) {
    let (mut script, clients) = take_over(file);
    let notes = serde_json::from_str(&drain(&mut script, clients[0], "notes")).unwrap();
    for check in [check_calls, check_tasks, check_queues] {
        check(&mut script, clients, &notes);
    }
    clients.into_iter().for_each(|client| script.play(Move::HangUp(client)));
    let last = script.connect("last", false);
    script.done(last, Request::Unname { name: "name" });
    script.pass(HOUR);
    let Event::Report { mut map } = script.call(last, Request::Status {})[0] else { panic!() };
    let status: Status = read_map(&mut map.0).unwrap();
    assert_eq!((status.clients, status.objects, status.arena.live_bytes), (1, 0, 0));
}

#[test]
fn the_first_release_s_snapshot_is_refused() {
    let refusal = crate::server::namespace::can_read(
        &File::open(format!("{FIXTURES}/snapshot-1.bin")).unwrap(),
    )
    .unwrap_err();
    assert!(refusal.to_string().contains("version"), "{refusal}");
}

#[test]
fn a_stored_handover_of_this_version_goes_on() {
    let path = format!("{FIXTURES}/handover-{}.bin", brokerd_handover::VERSION);
    if std::env::var_os("BROKERD_WRITE_FIXTURE").is_some() {
        write(&File::create_new(&path).expect("a fixture is written once"));
    }
    check(&File::open(path).unwrap());
}

#[test]
fn this_build_s_handover_goes_on() {
    let file = tempfile::tempfile().unwrap();
    write(&file);
    check(&file);
}
