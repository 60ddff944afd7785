//! The limits that take many requests, or large ones, to reach.

use brokerd_client::Batch;
use brokerd_protocol::Request;
use brokerd_protocol::limits::{MAX_MARKS, MAX_PRODUCERS, MAX_REPLY_BYTES};

use crate::kit::*;
use crate::raw::Raw;

/// Checks that `request` succeeds exactly `limit` times.
#[track_caller]
fn reach(raw: &mut Raw, request: &Request<'_>, limit: usize) {
    let mut unanswered = Vec::new();
    request.encode(0, &mut unanswered);
    raw.send(&unanswered.repeat(limit - 1));
    raw.call(request).unwrap();
    mentions(fails(Limit, raw.call(request)), &[&limit.to_string()]);
}

#[test]
fn the_producers_of_a_client_are_bounded() {
    let daemon = Daemon::start();
    let mut raw = Raw::greet(&daemon);
    let queue = raw.open("q");
    reach(&mut raw, &Request::Register { queue }, MAX_PRODUCERS);
    let early = daemon.client().queue("q").unwrap();
    drop(raw);
    // It has more losses ahead of it than the daemon keeps reasons for.
    fails(ProducerLost, early.get());
    fails(ProducerLost, daemon.client().queue("q").unwrap().get());
}

#[test]
fn the_epochs_behind_a_message_are_bounded() {
    let daemon = Daemon::start();
    let (queue, mut raw) = (daemon.client().queue("q").unwrap(), Raw::greet(&daemon));
    queue.put(item(0)).unwrap();
    let request = Request::EndEpoch { queue: raw.open("q"), producer: None, timeout: None };
    reach(&mut raw, &request, MAX_MARKS);
    queue.get().unwrap();
    fails(EpochEnd, queue.get());
    queue.end_epoch().unwrap();
}

#[test]
fn a_batch_over_the_size_of_an_answer_is_refused_or_cut_short() {
    let daemon = Daemon::with_arena("1GiB");
    let queue = daemon.client().queue("q").unwrap();
    let (padding, count) = ("x".repeat(4000), MAX_REPLY_BYTES / 4000);
    let padded = |_| brokerd_client::Envelope::new().header("padding", &padding).wrap(b"");
    queue.put_many((0..count).map(padded)).unwrap();

    mentions(fails(Limit, queue.get_many(Batch::exactly(count))), &[&MAX_REPLY_BYTES.to_string()]);
    let first = queue.get_many(count).unwrap().len();
    assert!(first < count);
    assert_eq!(first + queue.get_many(count).unwrap().len(), count);
}
