//! When messages are acknowledged, and how far each side may run ahead.

use async_nats::jetstream::consumer::pull;
use async_nats::jetstream::stream;
use brokerd_client::{ErrorKind, WhenFull};
use futures_util::StreamExt;

use crate::kit::*;

tests! { WithNats:
    a_local_message_is_kept_until_jetstream_confirms_it,
    a_remote_message_is_kept_in_progress_until_a_consumer_has_finished,
    a_message_that_no_consumer_finished_comes_again,
    a_slow_consumer_holds_back_the_producer_on_the_other_machine,
    importers_share_the_work_within_their_windows,
    exporters_share_a_small_stream,
    a_bridge_that_is_stopped_gives_its_window_back,
    a_consumer_that_would_take_the_wrong_messages_is_refused,
    a_subject_that_joins_the_stream_later_is_not_imported,
}

fn a_local_message_is_kept_until_jetstream_confirms_it(nats: &Nats) {
    let server = nats.start("");
    let mut here = Machine::start(&[&server], &format!("timeout = '500ms'\n{EXPORT}"));
    let source = here.jobs_with(Settings::new().max_attempts(2));
    fill(&source, 0..1, 64);
    source.join_timeout(DEADLINE).unwrap();

    // What is sent now waits in the socket, and is stored when the server goes on.
    server.process.signal(Signal::STOP);
    fill(&source, 1..50, 64);
    here.bridge.await_log("will try again");
    here.restart_bridge();
    assert_eq!(source.info().unwrap().totals.done, 1);
    server.process.signal(Signal::CONT);

    source.join_timeout(DEADLINE).unwrap();
    assert_eq!(source.info().unwrap().totals.done, 50);
    assert_eq!(server.observer().state(STREAM).messages, 50, "repeats were stored");
}

fn a_remote_message_is_kept_in_progress_until_a_consumer_has_finished(nats: &Nats) {
    let server = nats.start("");
    let import = format!("{IMPORT}ack_wait = '5s'");
    let [here, there] = [EXPORT, &import].map(|route| Machine::start(&[&server], route));
    let (sink, observer) = (there.jobs(), server.observer());
    let mut answers = block_on(observer.client.subscribe("$JS.ACK.>")).unwrap();
    fill(&here.jobs(), 0..3, 64);

    let [slow, quick, bad] = [(); 3].map(|()| claim(&sink));
    quick.ack().unwrap();
    bad.reject("bad").unwrap();
    assert_eq!(number(&sink.dead_letters().unwrap().get_timeout(DEADLINE).unwrap()), 2);
    observer.await_messages(STREAM, 1);
    // These many signs of progress take longer than `ack_wait`.
    let progress = answers.by_ref().filter(|answer| std::future::ready(answer.payload == "+WPI"));
    block_on(async { tokio::time::timeout(DEADLINE, progress.take(7).count()).await.unwrap() });
    assert_eq!(observer.consumer().delivered.consumer_sequence, 3, "it was delivered again");

    slow.retry().unwrap();
    let again = claim(&sink);
    assert_eq!((number(&again), observer.state(STREAM).messages), (0, 1));
    again.ack().unwrap();
    observer.await_messages(STREAM, 0);
}

fn a_message_that_no_consumer_finished_comes_again(nats: &Nats) {
    let server = nats.start("");
    let [here, there] = [EXPORT, IMPORT].map(|route| Machine::start(&[&server], route));
    let sink = there.jobs();
    fill(&here.jobs(), 0..3, 64);
    wait_until("they have arrived", || sink.len().unwrap() == 3);
    sink.delete().unwrap();
    assert_eq!(sorted(finish(&there.jobs(), 3)), [0, 1, 2]);
}

fn a_slow_consumer_holds_back_the_producer_on_the_other_machine(nats: &Nats) {
    let server = nats.start("");
    let [here, there] = [(EXPORT, 4), (IMPORT, 5)].map(|(route, window)| {
        Machine::start(
            &[&server],
            &format!("[streams]\nmax_messages = 20\n{route}window = {window}"),
        )
    });
    let (source, observer) = (here.jobs_with(Settings::new().max_items(10)), server.observer());
    let sink = there.jobs_with(Settings::new().max_items(3).when_full(WhenFull::Refuse));

    fill(&source, 0..31, 64);
    observer.await_messages(STREAM, 20);
    wait_until("the importer has its window", || observer.consumer().num_ack_pending == 5);
    let brief = Duration::from_millis(200);
    let sent = (31..).find(|&n| source.put_timeout(item(n, 64), brief).is_err()).unwrap();
    assert!(sent <= 20 + 4 + 10, "{sent} messages went in");
    assert_eq!(source.try_put(b"").unwrap_err().kind(), ErrorKind::Full);
    assert_eq!((observer.consumer().num_ack_pending, sink.len().unwrap()), (5, 3));

    thread::scope(|scope| {
        scope.spawn(|| fill(&source, sent..200, 64));
        assert_eq!(finish(&sink, 200), range(0..200));
    });
}

fn importers_share_the_work_within_their_windows(nats: &Nats) {
    let server = nats.start("max_payload: 64KB");
    let [here, by_count, by_bytes] =
        [EXPORT, &format!("{IMPORT}window = 10"), &format!("{IMPORT}window_bytes = '200kB'")]
            .map(|route| Machine::start(&[&server], route));
    let (source, observer) = (here.jobs(), server.observer());
    fill(&source, 0..30, 60_000);
    source.join_timeout(DEADLINE).unwrap();
    let (first, second) = (by_count.jobs(), by_bytes.jobs());
    wait_until("both are full", || (first.len().unwrap(), second.len().unwrap()) == (10, 4));
    assert_eq!(observer.consumer().num_pending, 16);

    let held: Vec<_> = (0..4).map(|_| claim(&second)).collect();
    let mut numbers = finish(&first, 26);
    numbers.extend(held.iter().map(|job| number(job)));
    assert_eq!(sorted(numbers), range(0..30));
}

fn exporters_share_a_small_stream(nats: &Nats) {
    let server = nats.start("");
    let [one, two, three, there] = [EXPORT, EXPORT, EXPORT, IMPORT]
        .map(|route| Machine::start(&[&server], &format!("[streams]\nmax_messages = 16\n{route}")));
    for (machine, first) in [(&one, 0), (&two, 200), (&three, 400)] {
        fill(&machine.jobs(), first..first + 200, 64);
    }
    assert_eq!(sorted(finish(&there.jobs(), 600)), range(0..600));
}

fn a_bridge_that_is_stopped_gives_its_window_back(nats: &Nats) {
    let server = nats.start("");
    let import = format!("timeout = '1s'\n{IMPORT}ack_wait = '1h'");
    let [mut here, mut first, second] =
        [EXPORT, &import, &import].map(|it| Machine::start(&[&server], it));
    fill(&here.jobs(), 0..3, 64);
    let sink = first.jobs();
    wait_until("they have arrived", || sink.len().unwrap() == 3);
    assert!(first.bridge.terminate().success() && here.bridge.terminate().success());
    assert_eq!(sorted(finish(&second.jobs(), 3)), [0, 1, 2]);
}

fn a_consumer_that_would_take_the_wrong_messages_is_refused(nats: &Nats) {
    let server = nats.start("");
    let observer = server.observer();
    let config = stream::Config {
        name: STREAM.into(),
        subjects: vec!["brokerd.*".into()],
        ..Default::default()
    };
    let stream = block_on(observer.jetstream.create_stream(config)).unwrap();
    observer.publish("brokerd.other", &[], item(0, 64));
    let consumers = [
        ("other", "brokerd.other", false, r#"takes "brokerd.other", and not just "brokerd.jobs""#),
        ("wider", "brokerd.*", false, r#"takes "brokerd.*", and not just "brokerd.jobs""#),
        ("all", "", false, r#"takes "brokerd.*", and not just "brokerd.jobs""#),
        ("bare", SUBJECT, true, "delivers no payloads"),
    ];
    let mut routes = String::new();
    for (name, filter, headers_only, _) in consumers {
        let (durable_name, filter_subject) = (Some(name.into()), filter.into());
        let consumer =
            pull::Config { durable_name, filter_subject, headers_only, ..Default::default() };
        block_on(stream.create_consumer(consumer)).unwrap();
        routes += &format!("{IMPORT}consumer = '{name}'\n");
    }
    let there = Machine::start(&[&server], &routes);
    let sink = there.jobs();
    for (name, .., complaint) in consumers {
        wait_until("it is refused", || {
            assert!(sink.is_empty().unwrap(), "a foreign message came in");
            there.bridge.log().contains(&format!("{name:?} {complaint}"))
        });
    }
}

fn a_subject_that_joins_the_stream_later_is_not_imported(nats: &Nats) {
    let server = nats.start("");
    let (there, observer) = (Machine::start(&[&server], IMPORT), server.observer());
    let sink = there.jobs();
    observer.consumer();
    let mut config = observer.stream(STREAM).cached_info().config.clone();
    config.subjects.push("other".into());
    block_on(observer.jetstream.update_stream(config)).unwrap();
    observer.publish("other", &[], item(0, 64));
    wait_until("the consumer is refused", || {
        assert!(sink.is_empty().unwrap(), "a foreign message came in");
        there.bridge.log().contains("and not just")
    });
    assert_eq!(observer.state(STREAM).messages, 1);
}
