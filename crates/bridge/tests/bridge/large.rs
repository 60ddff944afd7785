//! Payloads over the server's limit.

use tokio::io::AsyncReadExt;

use crate::kit::*;

const MIB: usize = 1 << 20;

#[test]
fn they_go_through_the_object_store_and_leave_nothing() {
    let Some(server) = Server::start("") else { return };
    let [here, there] = [EXPORT, IMPORT].map(|route| Machine::start(&[&server], route));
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
    assert_eq!(observer.state(BUCKET_STREAM).messages, 0);
}

#[test]
fn a_full_bucket_makes_them_wait_and_one_that_can_never_fit_is_a_dead_letter() {
    let Some(server) = Server::start("max_payload: 16KB") else { return };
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

#[test]
fn a_message_whose_object_was_removed_by_a_lost_importer_is_finished() {
    let Some(server) = Server::start("max_payload: 16KB") else { return };
    let [here, there] = [EXPORT, IMPORT].map(|route| Machine::start(&[&server], route));
    let (source, observer) = (here.jobs(), server.observer());
    fill(&source, 0..1, 100_000);
    source.join_timeout(DEADLINE).unwrap();
    block_on(observer.stream(BUCKET_STREAM).purge().into_future()).unwrap();
    fill(&source, 1..2, 100_000);
    assert_eq!(finish(&there.jobs(), 1), [1]);
    observer.await_messages(STREAM, 0);
    mentions(&there.bridge.log(), &["message 1 counts as finished"]);
}
