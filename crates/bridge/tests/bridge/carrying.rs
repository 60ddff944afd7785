//! What crosses the bridge, and what does not.

use async_nats::HeaderMap;
use async_nats::jetstream::stream;
use brokerd_client::Encoding;

use crate::kit::*;

#[test]
fn messages_arrive_once_and_in_order() {
    let Some(server) = Server::start("") else { return };
    let [here, there] = [EXPORT, IMPORT].map(|route| Machine::start(&[&server], route));
    // The bridge has left the queues to their users, whose settings would otherwise conflict.
    here.bridge.await_log("no program has created it");
    let [source, sink] = [&here, &there].map(|it| it.jobs_with(Settings::new().max_items(100)));
    thread::scope(|scope| {
        scope.spawn(|| {
            (0..2000).for_each(|n| fill(&source, n..n + 1, [4, 64, 5000][n as usize % 3]))
        });
        assert_eq!(finish(&sink, 1000), range(0..1000));
        for expected in 1000..2000 {
            assert_eq!(number(&sink.get_timeout(DEADLINE).unwrap()), expected);
        }
    });
    source.join_timeout(DEADLINE).unwrap();
    server.observer().await_messages(STREAM, 0);
    assert_eq!(sink.info().unwrap().totals.put, 2000);
}

#[test]
fn headers_encodings_and_priorities_survive() {
    let Some(server) = Server::start("") else { return };
    let [here, there] = [EXPORT, IMPORT].map(|route| Machine::start(&[&server], route));
    let (source, sink) = (here.jobs(), there.jobs());
    let mut headers = [
        ("trace-id", "4bf92f"),
        ("Trace-Id", "a: b"),
        ("größe", "größer 🙂"),
        ("two words:", "two\r\nlines"),
        ("padded", " x "),
        ("empty", ""),
        ("", "nameless"),
        ("Nats-Msg-Id", "the same each time"),
        ("Nats-Expected-Stream", "another"),
        ("note", "Nats-Msg-Id: the same each time"),
        ("Brokerd-Object", "none"),
        ("brokerd-reason", "it was rejected"),
    ];
    headers.sort_unstable();
    let sent = [(0, 0, 0), (1, -5, 64), (2, i64::MAX, 5000), (3, 0, 2 << 20), (200, i64::MIN, 1)];
    for (encoding, priority, len) in sent {
        let envelope = Envelope::new().encoding(Encoding(encoding)).priority(priority);
        source.put(envelope.headers(headers).wrap(vec![encoding; len])).unwrap();
    }
    for (encoding, priority, len) in sent {
        let message = sink.get_timeout(DEADLINE).unwrap();
        assert_eq!((message.encoding(), message.priority()), (Encoding(encoding), priority));
        assert_eq!(message.headers().collect::<Vec<_>>(), headers);
        assert!(*message == vec![encoding; len]);
    }
}

#[test]
fn a_message_with_local_references_becomes_a_dead_letter() {
    let Some(server) = Server::start("") else { return };
    let [here, there] = [EXPORT, IMPORT].map(|route| Machine::start(&[&server], route));
    let source = here.jobs();
    let object = source.client().put_object(b"local").unwrap();
    source.put(Envelope::new().containing(object.handle()).wrap(item(0, 64))).unwrap();
    source.end_epoch().unwrap();
    fill(&source, 1..2, 64);
    source.shutdown().unwrap();

    assert_eq!(finish(&there.jobs(), 1), [1]);
    let dead = source.dead_letters().unwrap().get_timeout(DEADLINE).unwrap();
    assert_eq!((number(&dead), dead.contained().len()), (0, 1));
    mentions(dead.header("brokerd-reason").unwrap(), &["local references"]);
    here.bridge.await_log("it has been shut down");
}

#[test]
fn other_nats_clients_share_a_stream_that_exists() {
    let Some(server) = Server::start("") else { return };
    let observer = server.observer();
    let subjects = vec!["site.>".into()];
    let config = stream::Config { name: "SITE".into(), subjects, ..Default::default() };
    let stream = block_on(observer.jetstream.create_stream(config)).unwrap();
    let routes = "[[export]]\nqueue = 'out'\nsubject = 'site.out'\nstream = 'SITE'\n\
                  [[import]]\nqueue = 'jobs'\nsubject = 'site.in'\nstream = 'SITE'\n\
                  [[export]]\nqueue = 'astray'\nstream = 'SITE'";
    let machine = Machine::start(&[&server], routes);

    let out = machine.client().queue("out").unwrap();
    out.put(Envelope::new().header("user", "ada").wrap(b"plain")).unwrap();
    observer.await_messages("SITE", 1);
    let seen = block_on(stream.get_raw_message(1)).unwrap();
    assert_eq!(
        (&*seen.payload, seen.headers.get("user").unwrap().as_str()),
        (&b"plain"[..], "ada")
    );

    for (name, value) in [("Brokerd-Encoding", "json"), ("user", "grace")] {
        let mut headers = HeaderMap::new();
        headers.insert(name, value);
        let sent = observer.jetstream.publish_with_headers("site.in", headers, "foreign".into());
        block_on(async { sent.await.unwrap().await.unwrap() });
    }
    let job = claim(&machine.jobs());
    assert_eq!((&*job, job.header("user")), (&b"foreign"[..], Some("grace")));
    machine
        .bridge
        .await_log("message 2 stays in the stream: its header Brokerd-Encoding is \"json\"");

    machine.client().queue("astray").unwrap();
    machine.bridge.await_log("takes [\"site.>\"], not \"brokerd.astray\"");
}

#[test]
fn a_message_that_does_not_fit_one_machine_goes_to_another() {
    let Some(server) = Server::start("") else { return };
    let import = format!("{IMPORT}ack_wait = '1s'");
    let [here, small, large] = [EXPORT, &import, &import].map(|it| Machine::start(&[&server], it));
    let source = here.jobs();
    [64, 5000, 2 << 20, 64].into_iter().zip(0..).for_each(|(len, n)| fill(&source, n..n + 1, len));
    source.join_timeout(DEADLINE).unwrap();
    assert_eq!(finish(&small.jobs_with(Settings::new().max_bytes(1000)), 2), [0, 3]);
    mentions(&small.bridge.log(), &["message 2 stays in the stream", "max_bytes"]);
    assert_eq!(sorted(finish(&large.jobs(), 2)), [1, 2]);
}
