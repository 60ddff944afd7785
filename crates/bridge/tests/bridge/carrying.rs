//! What crosses the bridge, and what does not.

use async_nats::jetstream::stream;
use brokerd_client::Encoding;

use crate::kit::*;

tests! { WithNats:
    messages_arrive_once_and_in_order,
    headers_encodings_and_priorities_survive,
    a_message_with_local_references_becomes_a_dead_letter,
    other_nats_clients_share_a_stream_that_exists,
    a_message_that_does_not_fit_one_machine_goes_to_another,
    a_time_to_live_goes_on_in_the_stream_and_on_the_other_machine,
    a_time_to_live_goes_on_while_the_importing_queue_is_full,
}

fn messages_arrive_once_and_in_order(nats: &Nats) {
    let server = nats.start("");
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

fn headers_encodings_and_priorities_survive(nats: &Nats) {
    let server = nats.start("");
    let import = format!("{IMPORT}pickle = true");
    let [here, there] = [EXPORT, &import].map(|route| Machine::start(&[&server], route));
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

fn a_message_with_local_references_becomes_a_dead_letter(nats: &Nats) {
    let server = nats.start("");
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

fn other_nats_clients_share_a_stream_that_exists(nats: &Nats) {
    let server = nats.start("");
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

    for header in [("Brokerd-Encoding", "json"), ("user", "grace")] {
        observer.publish("site.in", &[header], "foreign".into());
    }
    let job = claim(&machine.jobs());
    assert_eq!((&*job, job.header("user")), (&b"foreign"[..], Some("grace")));
    machine
        .bridge
        .await_log("message 2 stays in the stream: its header Brokerd-Encoding is \"json\"");

    machine.client().queue("astray").unwrap();
    machine.bridge.await_log("takes [\"site.>\"], not \"brokerd.astray\"");
}

fn a_message_that_does_not_fit_one_machine_goes_to_another(nats: &Nats) {
    let server = nats.start("");
    let import = format!("{IMPORT}ack_wait = '1s'");
    let [here, small, large] = [EXPORT, &import, &import].map(|it| Machine::start(&[&server], it));
    let source = here.jobs();
    [64, 5000, 2 << 20, 64].into_iter().zip(0..).for_each(|(len, n)| fill(&source, n..n + 1, len));
    source.join_timeout(DEADLINE).unwrap();
    assert_eq!(finish(&small.jobs_with(Settings::new().max_bytes(1000)), 2), [0, 3]);
    mentions(&small.bridge.log(), &["message 2 stays in the stream", "max_bytes"]);
    assert_eq!(sorted(finish(&large.jobs(), 2)), [1, 2]);
}

fn a_time_to_live_goes_on_in_the_stream_and_on_the_other_machine(nats: &Nats) {
    let server = nats.start("max_payload: 16KB");
    let [here, there] = [EXPORT, IMPORT].map(|route| Machine::start(&[&server], route));
    let (source, observer) = (here.jobs(), server.observer());
    let (brief, long) = (Duration::from_secs(2), Duration::from_secs(3600));
    let put = |number, len, ttl| source.put(Envelope::new().ttl(ttl).wrap(item(number, len)));
    observer.stream(STREAM);
    for (number, len, ttl) in [(0, 64, brief), (1, 50_000, brief), (2, 64, long), (3, 50_000, long)]
    {
        put(number, len, ttl).unwrap();
    }
    source.join_timeout(DEADLINE).unwrap();
    thread::sleep(brief);
    let sink = there.jobs();
    for expected in [2, 3] {
        let job = claim(&sink);
        assert_eq!(number(&job), expected);
        assert!((long / 2..long - brief).contains(&job.message().ttl().unwrap()));
        job.ack().unwrap();
    }
    observer.await_messages(STREAM, 0);

    put(4, 64, brief).unwrap();
    source.join_timeout(DEADLINE).unwrap();
    observer.await_messages(STREAM, 0);
    assert!(sink.is_empty().unwrap());
}

fn a_time_to_live_goes_on_while_the_importing_queue_is_full(nats: &Nats) {
    let server = nats.start("max_payload: 16KB");
    let [here, there] = [EXPORT, IMPORT].map(|route| Machine::start(&[&server], route));
    let (source, observer) = (here.jobs(), server.observer());
    let sink = there.jobs_with(Settings::new().max_items(1));
    fill(&source, 0..1, 64);
    wait_until("the queue is full", || sink.len().unwrap() == 1);
    for len in [64, 50_000] {
        source.put(Envelope::new().ttl(Duration::from_secs(1)).wrap(item(1, len))).unwrap();
        source.join_timeout(DEADLINE).unwrap();
        observer.await_messages(STREAM, 1);
    }
    assert_eq!(sink.info().unwrap().totals.put, 1);
}
