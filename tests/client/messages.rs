//! Payloads and envelopes, from producer to consumer.

use brokerd_client::{Encoding, ErrorKind, Outgoing};
use brokerd_protocol::limits::{MAX_HEADERS_BYTES, MAX_INLINE_BYTES, RING_BYTES};
use serde::{Deserialize, Serialize};

use crate::kit::*;

on_both_transports!(
    payloads_of_every_size_arrive_unchanged,
    a_long_stream_keeps_its_order,
    a_loan_is_written_in_place_and_can_be_truncated,
    a_dropped_loan_returns_its_space,
    a_payload_in_pieces_arrives_whole,
    values_travel_as_messagepack,
    headers_travel_beside_the_payload,
    a_message_from_get_is_writable,
    a_peek_leaves_messages_queued,
    a_view_outlives_its_queue_and_its_client,
    listings_span_pages,
);

fn payloads_of_every_size_arrive_unchanged(daemon: &Daemon) {
    let (producer, consumer) = (daemon.queue(), daemon.queue());
    let pattern: Vec<u8> = (0..=250).collect::<Vec<u8>>().repeat(20_000);
    for len in [0, 1, MAX_INLINE_BYTES, MAX_INLINE_BYTES + 1, 4096, RING_BYTES + 1, 5_000_000] {
        producer.put(&pattern[..len]).unwrap();
        let message = consumer.get().unwrap();
        assert!(*message == pattern[..len], "{len} bytes");
        assert_eq!(message.is_in_arena(), len > MAX_INLINE_BYTES);
    }
    fails(Empty, consumer.try_get());
}

fn a_long_stream_keeps_its_order(daemon: &Daemon) {
    let (producer, consumer) = (daemon.queue_with(Settings::new().max_items(100)), daemon.queue());
    thread::scope(|scope| {
        scope.spawn(|| fill(&producer, 0..5000));
        (0..5000).for_each(|next| assert_eq!(number(consumer.get().unwrap()), next));
    });
    consumer.join().unwrap();
    let totals = producer.info().unwrap().totals;
    assert_eq!((totals.put, totals.done), (5000, 5000));
}

fn a_loan_is_written_in_place_and_can_be_truncated(daemon: &Daemon) {
    let queue = daemon.queue();
    for len in [LARGE, 3, 0] {
        let mut loan = queue.loan(LARGE).unwrap();
        loan.fill(7);
        loan.truncate(len);
        loan.set_envelope(Envelope::new().header("len", &len.to_string()));
        let address = loan.as_ptr();
        assert_eq!(address as usize % 64, 0);
        loan.send().unwrap();
        assert_eq!(queue.info().unwrap().bytes, len as u64);
        let message = queue.get().unwrap();
        assert_eq!((&*message, message.header("len")), (&*vec![7; len], Some(&*len.to_string())));
        assert!(len < LARGE || message.as_ptr() == address, "the payload was copied");
    }
    queue.loan(0).unwrap().send().unwrap();
    assert!(queue.get().unwrap().is_empty());
}

fn a_dropped_loan_returns_its_space(daemon: &Daemon) {
    let queue = daemon.queue();
    let live = || queue.client().status().unwrap().arena.live_bytes;
    for _ in 0..20 {
        let loan = queue.loan(1 << 16).unwrap();
        assert_eq!(live(), 1 << 16);
        drop(loan);
        assert_eq!(live(), 0);
    }
    assert!(queue.is_empty().unwrap());
}

fn a_payload_in_pieces_arrives_whole(daemon: &Daemon) {
    struct Twice(Vec<u8>);

    impl Outgoing for Twice {
        fn size(&self) -> usize {
            2 * self.0.len()
        }

        fn write_to(&self, out: &mut [u8]) {
            out.chunks_mut(self.0.len()).for_each(|half| half.copy_from_slice(&self.0));
        }
    }

    let queue = daemon.queue();
    for half in [item(1), item(4)] {
        queue.put(Twice(half.clone())).unwrap();
        queue.put_many([Twice(half.clone())]).unwrap();
        (0..2).for_each(|_| assert_eq!(*queue.get().unwrap(), half.repeat(2)));
    }
}

fn values_travel_as_messagepack(daemon: &Daemon) {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Job<'a> {
        path: &'a str,
        size: (u32, u32),
    }

    let (queue, job) = (daemon.queue(), Job { path: "café.png", size: (640, 480) });
    queue.put_value(&job).unwrap();
    let message = queue.get().unwrap();
    assert_eq!((message.encoding(), message.value().unwrap()), (Encoding::MSGPACK, job));
    mentions(fails(ErrorKind::Encoding, message.value::<u64>()), &["u64"]);
}

fn headers_travel_beside_the_payload(daemon: &Daemon) {
    let (producer, consumer) = (daemon.queue(), daemon.queue());
    warm_up(&producer, &consumer, by_get);
    let long = "x".repeat(MAX_HEADERS_BYTES - 100);
    for (next, value) in [(3, "ü"), (4, ""), (5, &long)] {
        let envelope = Envelope::new().header("a", "old").header("b", value).header("a", "new");
        producer.put(envelope.wrap(item(next))).unwrap();
        let message = consumer.get().unwrap();
        assert_eq!(message.headers().collect::<Vec<_>>(), [("b", value), ("a", "new")]);
        assert_eq!((message.header("c"), number(&message)), (None, next));
    }
    let too_long = Envelope::new().header("a", &long).header("b", &long);
    mentions(fails(Limit, producer.put(too_long.wrap(item(4)))), &["headers", "4096"]);
    assert!(producer.is_empty().unwrap());
}

fn a_message_from_get_is_writable(daemon: &Daemon) {
    let queue = daemon.queue();
    fill(&queue, 3..5);
    for in_arena in [false, true] {
        let mut message = queue.get().unwrap();
        message.make_mut().fill(9);
        assert!(message.iter().all(|&byte| byte == 9));
        assert!(daemon.socket_only || message.is_in_arena() == in_arena, "it was copied");
    }
}

fn a_peek_leaves_messages_queued(daemon: &Daemon) {
    let (producer, consumer) = (daemon.queue(), daemon.queue());
    warm_up(&producer, &consumer, by_get);
    assert!(producer.peek(3).unwrap().is_empty());
    fill(&producer, 4..9);
    let peeked = producer.peek(3).unwrap();
    assert_eq!(numbers(producer.peek(100).unwrap()), range(4..9));
    consumer.get().unwrap().make_mut().fill(0);
    assert_eq!(numbers(peeked), range(4..7), "a write to a message reached its peek");
    assert_eq!(drain(&consumer), range(5..9));
}

fn a_view_outlives_its_queue_and_its_client(daemon: &Daemon) {
    let queue = daemon.queue();
    queue.put(item(4)).unwrap();
    let (client, message) = (queue.client(), queue.get().unwrap());
    queue.clone().delete().unwrap();
    client.close();
    assert!(!client.is_connected());
    fails(Disconnected, queue.put(b"late"));

    let other = daemon.queue();
    wait_until("the daemon has seen the hang-up", || other.client().status().unwrap().clients == 1);
    (0..100).for_each(|_| other.put([0xff; LARGE]).unwrap());
    assert_eq!(number(message), 4);
}

fn listings_span_pages(daemon: &Daemon) {
    let options = Client::options().socket(&daemon.socket).socket_only(daemon.socket_only);
    let client = options.name("lister").connect().unwrap();
    let names: Vec<_> = (0..600).map(|index| Some(format!("q{index:03}"))).collect();
    names.iter().flatten().for_each(|name| drop(client.queue(name).unwrap()));
    let mut listed: Vec<_> = client.queues().unwrap().into_iter().map(|info| info.name).collect();
    listed.sort();
    assert_eq!(listed, names);

    let _object = client.put_object([1; LARGE]).unwrap();
    let me = client.clients().unwrap().into_iter().find(|info| info.name == "lister").unwrap();
    assert_eq!((me.pid, me.held_objects, me.held_bytes), (std::process::id(), 1, LARGE as u64));
    assert_eq!(me.transport, if daemon.socket_only { "socket" } else { "rings" });
    let status = client.status().unwrap();
    assert_eq!((status.pid, status.queues), (daemon.process.0.id(), 600));
    assert_eq!(status.arena.budget_bytes, client.budget());
}
