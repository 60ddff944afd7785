//! Payloads over the server's limit.

use futures_util::StreamExt;
use tokio::io::AsyncReadExt;

use crate::kit::*;

tests! { WithNats:
    they_go_through_the_object_store_and_leave_nothing,
    a_full_bucket_makes_them_wait_and_one_that_can_never_fit_is_a_dead_letter,
    a_message_whose_object_is_missing_stays_in_the_stream,
    a_repeat_of_a_finished_message_needs_no_object,
    objects_that_no_message_names_are_collected,
    an_exporter_that_stalls_stores_again_what_was_collected_meanwhile,
}

const MIB: usize = 1 << 20;

/// A config whose bucket is swept every two seconds.
fn sweeping(route: &str) -> String {
    format!("[streams]\nduplicate_window = '2s'\n{route}")
}

fn they_go_through_the_object_store_and_leave_nothing(nats: &Nats) {
    let server = nats.start("");
    let [here, there] = [EXPORT, IMPORT].map(|route| Machine::start(&[&server], &sweeping(route)));
    let (source, observer) = (here.jobs(), server.observer());
    // With its headers, the first has exactly the server's limit.
    let sizes = [MIB - 60, MIB - 59, 64, MIB, 10 * MIB + 1];
    sizes.into_iter().zip(0..).for_each(|(len, n)| fill(&source, n..n + 1, len));
    source.join_timeout(DEADLINE).unwrap();

    let stream = observer.stream(STREAM);
    let object = |sequence| {
        let message = block_on(stream.get_raw_message(sequence)).unwrap();
        message.headers.get("Brokerd-Object").map(ToString::to_string)
    };
    assert_eq!([1, 2, 3].map(|sequence| object(sequence).is_some()), [false, true, false]);
    // The library checks the digest.
    let (name, mut read) = (object(4).unwrap(), Vec::new());
    block_on(async {
        let bucket = observer.jetstream.get_object_store(BUCKET).await.unwrap();
        bucket.get(name).await.unwrap().read_to_end(&mut read).await.unwrap();
    });
    assert!(read == item(3, MIB));

    let sink = there.jobs();
    for (len, expected) in sizes.into_iter().zip(0..) {
        let job = claim(&sink);
        assert_eq!((number(&job), job.len()), (expected, len));
        assert!(observer.state(BUCKET_STREAM).bytes > 10 << 20, "an object went too soon");
        job.ack().unwrap();
    }
    observer.await_messages(STREAM, 0);
    assert!(observer.state(BUCKET_STREAM).bytes < 1000, "a payload is left");
    observer.await_messages(BUCKET_STREAM, 0);
}

fn a_full_bucket_makes_them_wait_and_one_that_can_never_fit_is_a_dead_letter(nats: &Nats) {
    let server = nats.start("max_payload: 16KB");
    let [here, there] = [EXPORT, IMPORT].map(|route| {
        Machine::start(&[&server], &format!("[streams]\nmax_bytes = '250kB'\n{route}"))
    });
    let source = here.jobs();
    fill(&source, 0..1, 300_000);
    fill(&source, 1..10, 100_000);
    server.observer().await_messages(STREAM, 2);
    assert_eq!(finish(&there.jobs(), 9), range(1..10));
    let dead = source.dead_letters().unwrap().try_get().unwrap();
    mentions(dead.header("brokerd-reason").unwrap(), &["300000 bytes", "max_bytes is 250000"]);
}

fn a_message_whose_object_is_missing_stays_in_the_stream(nats: &Nats) {
    let server = nats.start("max_payload: 16KB");
    let import = format!("{IMPORT}ack_wait = '200ms'");
    let [here, there] = [EXPORT, &import].map(|route| Machine::start(&[&server], route));
    let (observer, sink) = (server.observer(), there.jobs());
    fill(&here.jobs(), 0..1, 100_000);
    assert_eq!(finish(&sink, 1), [0]);
    observer.await_messages(STREAM, 0);

    observer.publish(SUBJECT, &[("Brokerd-Object", "late")], Vec::new());
    wait_until("it has come five times", || {
        assert_eq!(observer.state(STREAM).messages, 1, "it was acknowledged");
        there.bridge.log().matches("message 2 stays in the stream").count() >= 5
    });
    block_on(async {
        let bucket = observer.jetstream.get_object_store(BUCKET).await.unwrap();
        bucket.put("late", &mut &*item(1, 1000)).await.unwrap();
    });
    assert_eq!(finish(&sink, 1), [1]);
}

fn a_repeat_of_a_finished_message_needs_no_object(nats: &Nats) {
    let server = nats.start("max_payload: 16KB");
    let [here, there] = [EXPORT, IMPORT].map(|route| Machine::start(&[&server], route));
    let (observer, sink) = (server.observer(), there.jobs());
    fill(&here.jobs(), 0..1, 100_000);
    let job = claim(&sink);
    let name = job_object(&observer, 1);
    job.ack().unwrap();
    observer.await_messages(STREAM, 0);
    observer.publish(SUBJECT, &[("Brokerd-Object", &name)], Vec::new());
    observer.await_messages(STREAM, 0);
    assert_eq!(sink.info().unwrap().totals.put, 1);
}

fn job_object(observer: &Observer, sequence: u64) -> String {
    let message = block_on(observer.stream(STREAM).get_raw_message(sequence)).unwrap();
    message.headers.get("Brokerd-Object").unwrap().to_string()
}

fn objects_that_no_message_names_are_collected(nats: &Nats) {
    let server = nats.start("max_payload: 16KB");
    let [here, there] = [EXPORT, IMPORT].map(|route| Machine::start(&[&server], &sweeping(route)));
    let (source, observer) = (here.jobs(), server.observer());
    fill(&source, 0..3, 100_000);
    source.join_timeout(DEADLINE).unwrap();
    let each = observer.state(BUCKET_STREAM).messages / 3;
    // Another client's objects have their chunks under random subjects.
    let bucket = block_on(observer.jetstream.get_object_store(BUCKET)).unwrap();
    for name in ["orphan", "named"] {
        block_on(bucket.put(name, &mut &*item(3, 1000))).unwrap();
    }
    observer.publish(SUBJECT, &[("Brokerd-Object", "named")], Vec::new());
    observer.publish("$O.brokerd_jobs_payloads.C.unfinished", &[], item(9, 1000));
    block_on(observer.stream(STREAM).delete_message(2)).unwrap();

    observer.await_messages(BUCKET_STREAM, 2 * each + 2);
    assert_eq!(finish(&there.jobs(), 3), [0, 2, 3]);
    observer.await_messages(BUCKET_STREAM, 0);
}

fn an_exporter_that_stalls_stores_again_what_was_collected_meanwhile(nats: &Nats) {
    let server = nats.start("max_payload: 1KB");
    let [here, there] = [EXPORT, IMPORT].map(|route| Machine::start(&[&server], &sweeping(route)));
    let (source, observer) = (here.jobs(), server.observer());
    let mut stored = 0;
    // Another pause is tried if this one comes only after the message.
    for expected in 0.. {
        let mut chunks = block_on(observer.client.subscribe(format!("$O.{BUCKET}.C.*"))).unwrap();
        // Once this is answered, the server has the subscription too.
        observer.stream(STREAM);
        fill(&source, expected..expected + 1, 2 * MIB);
        block_on(async { tokio::time::timeout(DEADLINE, chunks.next()).await.unwrap() });
        here.bridge.signal(Signal::STOP);
        let mut is_collected = false;
        wait_until("the object is collected, or its message is there", || {
            let bucket = observer.state(BUCKET_STREAM);
            is_collected = bucket.last_sequence > stored && bucket.messages == 0;
            is_collected || observer.state(STREAM).last_sequence > u64::from(expected)
        });
        here.bridge.signal(Signal::CONT);
        assert_eq!(finish(&there.jobs(), 1), [expected]);
        if is_collected {
            return;
        }
        observer.await_messages(BUCKET_STREAM, 0);
        stored = observer.state(BUCKET_STREAM).last_sequence;
    }
}
