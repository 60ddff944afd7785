//! Queues and topics of one type, and values in calls.

use std::sync::Barrier;

use brokerd_client::Outcome;
use brokerd_client::layout;
use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

use crate::kit::*;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Job {
    id: u32,
    path: String,
}

fn job(id: u32) -> Job {
    Job { id, path: "in.wav".into() }
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
struct Frame {
    number: u64,
    pixels: [u8; 100_000],
}
layout!(Frame { number, pixels });

fn any() -> Settings {
    Settings::new()
}

#[test]
fn serde_values_are_put_claimed_and_published() {
    let daemon = Daemon::start();
    let client = daemon.client();
    let jobs = client.typed_queue::<Job>("q", &any().max_items(1)).unwrap();
    jobs.put(&job(1)).unwrap();
    fails(Full, jobs.try_put(&job(2)));
    jobs.claim().unwrap().retry().unwrap();
    let claim = jobs.claim().unwrap();
    assert_eq!((&*claim, claim.attempt()), (&job(1), 2));
    claim.ack().unwrap();
    fails(Empty, jobs.get_timeout(BRIEF));

    let topic = client.typed_topic::<Job>("t").unwrap();
    let (alone, group) = (topic.subscribe(&any()), topic.subscribe_group("g", &any()));
    topic.publish(&job(3)).unwrap();
    topic.untyped().publish_value(&job(4)).unwrap();
    for queue in [alone.unwrap(), group.unwrap()] {
        assert_eq!([queue.get().unwrap(), queue.get().unwrap()], [job(3), job(4)]);
    }
}

#[test]
fn plain_data_is_read_where_it_was_written() {
    let daemon = Daemon::start();
    let client = daemon.client();
    let frames = client.plain_queue::<Frame>("q", &any()).unwrap();
    let topic = client.plain_topic::<Frame>("t").unwrap();
    let subscription = topic.subscribe(&any()).unwrap();
    for (loan, queue) in [(frames.loan(), frames), (topic.loan(), subscription)] {
        let mut loan = loan.unwrap();
        loan.number = 7;
        loan.pixels.fill(1);
        let place = &raw const *loan;
        loan.send().unwrap();
        queue.claim().unwrap().release().unwrap();
        let frame = queue.get().unwrap();
        assert_eq!((&raw const *frame, frame.number, frame.pixels[99_999]), (place, 7, 1));
    }
}

#[test]
fn small_plain_data_is_aligned_in_a_stream() {
    #[derive(Clone, Copy, Pod, Zeroable)]
    #[repr(C, align(64))]
    struct Line([u32; 16]);
    layout!(Line { 0 });

    let daemon = Daemon::start();
    let open = || daemon.client().plain_queue::<Line>("q", &any().max_items(64)).unwrap();
    let (producer, consumer) = (open(), open());
    let producing = thread::spawn(move || {
        for number in (0..3000).step_by(2) {
            producer.put(&Line([number; 16])).unwrap();
            let mut loan = producer.loan().unwrap();
            *loan = Line([number + 1; 16]);
            loan.send().unwrap();
        }
    });
    for number in 0..3000 {
        let line = consumer.claim().unwrap();
        assert!((&raw const *line).is_aligned() && line.0 == [number; 16]);
        line.ack().unwrap();
    }
    producing.join().unwrap();
}

#[test]
fn another_type_is_an_error_that_names_both() {
    let daemon = Daemon::start();
    // The type outlasts the client that has set it.
    daemon.client().typed_queue::<Job>("q", &any()).unwrap();
    let client = daemon.client();
    let error = fails(Conflict, client.typed_queue::<Vec<String>>("q", &any()));
    mentions(error, &["queue \"q\" carries Job (serde), not Vec<String> (serde)"]);

    let _topic = client.plain_topic::<Frame>("q").unwrap();
    mentions(fails(Conflict, client.typed_topic::<Job>("q")), &["topic", "Frame", "Job"]);
    {
        // As two other programs might declare them.
        #[derive(Serialize, Deserialize)]
        struct Job {}
        #[derive(Clone, Copy, Pod, Zeroable)]
        #[repr(C)]
        struct Frame(u64);
        layout!(Frame { 0 });

        client.typed_queue::<Job>("q", &any()).unwrap();
        mentions(
            fails(Conflict, client.plain_topic::<Frame>("q")),
            &["pixels: [u8; 100000] at 8", "{0: u64 at 0}"],
        );
    }

    client.queue("q").unwrap().delete().unwrap();
    client.typed_queue::<String>("q", &any()).unwrap();
    fails(Conflict, client.typed_queue::<Job>("q", &any()));
    assert_eq!(client.named_objects().unwrap().len(), 2);
}

#[test]
fn plain_data_of_one_name_and_size_must_have_the_same_fields() {
    let daemon = Daemon::start();
    let client = daemon.client();
    macro_rules! open {
        ($($field:ident: $type:ty),*) => {{
            #[derive(Clone, Copy, Pod, Zeroable)]
            #[repr(C)]
            struct Size { $($field: $type),* }
            layout!(Size { $($field),* });
            #[derive(Clone, Copy, Pod, Zeroable)]
            #[repr(C)]
            struct Picture { sizes: [Size; 2] }
            layout!(Picture { sizes });
            client.plain_queue::<Picture>("q", &any()).map(drop)
        }};
    }
    open!(width: u32, height: u32).unwrap();
    open!(width: u32, height: u32).unwrap();
    mentions(
        fails(Conflict, open!(height: u32, width: u32)),
        &["width: u32 at 0", "height: u32 at 0"],
    );
    fails(Conflict, open!(width: f32, height: u32));
    fails(Conflict, open!(width: i32, height: u32));
}

#[test]
fn of_two_types_at_once_exactly_one_wins() {
    let daemon = Daemon::start();
    let (first, second, start) = (daemon.client(), daemon.client(), Barrier::new(2));
    for name in (0..30).map(|round| format!("q{round}")) {
        thread::scope(|scope| {
            let other = scope.spawn(|| {
                start.wait();
                first.typed_queue::<u8>(&name, &any()).is_ok()
            });
            start.wait();
            assert_ne!(second.typed_queue::<i8>(&name, &any()).is_ok(), other.join().unwrap());
        });
    }
}

#[test]
fn a_queue_that_fills_the_arena_can_still_be_opened() {
    let daemon = Daemon::without_spilling("1MiB");
    let queue = daemon.queue();
    while queue.try_put(7u64.to_ne_bytes()).is_ok() {}
    assert_eq!(*daemon.client().plain_queue::<u64>("q", &any()).unwrap().get().unwrap(), 7);
}

#[test]
fn a_message_of_no_such_type_becomes_a_dead_letter() {
    let daemon = Daemon::start();
    let numbers = daemon.client().plain_queue::<u64>("q", &any()).unwrap();
    numbers.untyped().put_many(["abc", "abc"]).unwrap();
    numbers.put(&7).unwrap();
    mentions(fails(Encoding, numbers.get()), &["3 bytes", "u64"]);
    fails(Encoding, numbers.claim());
    assert_eq!(*numbers.claim().unwrap(), 7);
    for _ in 0..2 {
        let letter = numbers.untyped().dead_letters().unwrap().try_get().unwrap();
        assert_eq!(&*letter, b"abc");
        mentions(letter.header("brokerd-reason").unwrap(), &["u64"]);
    }
}

#[tokio::test]
async fn typed_futures_can_be_spawned() {
    let daemon = Daemon::start();
    let client = daemon.client();
    let jobs = client.typed_queue::<Job>("jobs", &any()).unwrap();
    let frames = client.plain_queue::<Frame>("frames", &any()).unwrap();
    let task = tokio::spawn(async move {
        jobs.put_async(&job(5), None).await?;
        let claim = jobs.claim_async(None).await?;
        let mut loan = frames.loan_async(None).await?;
        loan.number = claim.id.into();
        loan.send_async(None).await?;
        claim.settle_async(Outcome::Ack).await?;
        frames.get_async(None).await.map(|frame| frame.number)
    });
    assert_eq!(task.await.unwrap().unwrap(), 5);
}

#[test]
fn a_call_takes_and_gives_values() {
    let daemon = Daemon::start();
    let service = daemon.client().service("s").deadline(DEADLINE);
    let handler = service.handler().unwrap();
    let serving = thread::spawn(move || {
        for _ in 0..2 {
            let (request, responder) = handler.accept().unwrap();
            responder.reply_value(&job(request.value().unwrap())).unwrap();
        }
    });
    assert_eq!(service.call_value::<Job>(&6).unwrap(), job(6));
    mentions(fails(Encoding, service.call_value::<bool>(&6)), &["bool"]);
    serving.join().unwrap();
}
