//! Backlogs that are larger than memory.

use std::fs;

use brokerd_client::{ErrorKind, Order};

use crate::kit::{State, durable, jobs, stop};
use crate::support::{Daemon, fails, mentions};

const SMALL_AND_UNSPILLED: [&str; 4] = ["--arena-size", "2MiB", "--spill-size", "0"];

fn large(number: u32) -> Vec<u8> {
    number.to_le_bytes().repeat(50_000)
}

/// How many bytes the daemon has read from files, or the disk for it.
fn bytes_read(daemon: &Daemon) -> u64 {
    let counts = fs::read_to_string(format!("/proc/{}/io", daemon.process.0.id())).unwrap();
    counts.lines().find_map(|line| line.strip_prefix("rchar: ")).unwrap().parse().unwrap()
}

#[test]
fn large_payloads_need_no_spill_file_and_a_start_does_not_read_them() {
    let state = State::new();
    let daemon = state.launch(&SMALL_AND_UNSPILLED);
    let queue = jobs(&daemon.client());
    (0..200).for_each(|number| queue.put(large(number)).unwrap());
    assert_eq!(daemon.client().status().unwrap().arena.spilled_bytes, 0);
    drop(daemon);
    let daemon = state.launch(&SMALL_AND_UNSPILLED);
    let queue = jobs(&daemon.client());
    assert!(bytes_read(&daemon) < 20 * large(0).len() as u64, "{}", bytes_read(&daemon));
    (0..200).for_each(|number| assert!(*queue.get().unwrap() == large(number)));
}

#[test]
fn a_damaged_payload_is_never_delivered_and_a_salvage_drops_it() {
    let state = State::new();
    let (daemon, client) = state.start();
    (1..=3).for_each(|number| jobs(&client).put(large(number)).unwrap());
    stop(daemon);
    let mut bytes = fs::read(state.first_segment()).unwrap();
    bytes[large(0).len() * 3 / 2] ^= 1;
    fs::write(state.first_segment(), bytes).unwrap();

    let (daemon, client) = state.start();
    assert!(*jobs(&client).get().unwrap() == large(1));
    mentions(fails(ErrorKind::Storage, jobs(&client).get()), &["damaged", "--salvage"]);
    stop(daemon);
    mentions(state.salvage().1, &["salvaged 1 message"]);
    let (_daemon, client) = state.start();
    assert!(*jobs(&client).get().unwrap() == large(3));
}

#[test]
fn a_long_backlog_of_any_sizes_comes_back_by_priority() {
    let payload = |number: u32| number.to_le_bytes().repeat([4, 300][number as usize % 2]);
    let (state, priority) = (State::new(), |number: u32| number * 7919 % 100);
    let daemon = state.launch(&["--arena-size", "4MiB"]);
    let queue = daemon.client().queue_with("jobs", &durable().order(Order::Priority)).unwrap();
    let ranked =
        |it| brokerd_client::Envelope::new().priority(priority(it).into()).wrap(payload(it));
    queue.put_many((0..20_000).map(ranked)).unwrap();
    drop(daemon);
    let daemon = state.launch(&["--arena-size", "4MiB"]);
    let (queue, mut order) = (jobs(&daemon.client()), Vec::from_iter(0..20_000));
    order.sort_by_key(|&it| priority(it));
    order.into_iter().for_each(|number| assert!(*queue.get().unwrap() == payload(number)));
}

#[test]
fn a_backlog_over_the_budget_that_cannot_spill_stops_the_start_and_loses_nothing() {
    let state = State::new();
    let (daemon, client) = state.start();
    jobs(&client).put_many(vec![vec![5; 500]; 3000]).unwrap();
    stop(daemon);
    let text = state.refusal(&["--arena-size", "1MiB", "--spill-size", "0"]);
    mentions(&text, &["3000 messages", "budget of 1", "larger arena size"]);
    let daemon = state.launch(&["--arena-size", text.trim().rsplit("such as ").next().unwrap()]);
    assert_eq!(jobs(&daemon.client()).len().unwrap(), 3000);
}

#[test]
fn a_backlog_may_be_many_times_the_budget() {
    let payload = |number: u32| {
        number.to_le_bytes().repeat(if number.is_multiple_of(100) { 25_000 } else { 50 })
    };
    let state = State::new();
    let daemon = state.launch(&["--arena-size", "2MiB"]);
    jobs(&daemon.client()).put_many((0..20_000).map(payload)).unwrap();
    drop(daemon);
    let daemon = state.launch(&["--arena-size", "2MiB"]);
    let queue = jobs(&daemon.client());
    (0..15_000).for_each(|number| assert!(*queue.get().unwrap() == payload(number)));
    assert_eq!(queue.purge().unwrap(), 5000);
    drop(daemon);
    assert_eq!(jobs(&state.start().1).len().unwrap(), 0);
}

#[test]
fn a_backlog_that_filled_the_arena_fits_again() {
    for size in [10, 600, 5000] {
        let state = State::new();
        let daemon = state.launch(&["--arena-size", "256KiB"]);
        let (queue, mut claims) = (jobs(&daemon.client()), Vec::new());
        // A queue whose messages are all claimed may use the whole budget.
        loop {
            match queue.try_put(vec![1; size]).map_err(|it| (it.kind(), it.is_unanswered())) {
                // A put whose sync is slow still arrives.
                Ok(()) | Err((ErrorKind::OutcomeUnknown, _)) => claims.push(queue.claim().unwrap()),
                Err((_, true)) => {}
                Err((_, false)) => break,
            }
        }
        drop(daemon);
        let daemon = state.launch(&["--arena-size", "256KiB"]);
        assert_eq!(jobs(&daemon.client()).len().unwrap(), claims.len() as u64);
    }
}

#[test]
fn a_long_backlog_with_delays_and_times_to_live_comes_back() {
    let (state, hour) = (State::new(), std::time::Duration::from_secs(3600));
    let daemon = state.launch(&["--arena-size", "4MiB"]);
    let wrap = |number: u32| {
        let envelope = brokerd_client::Envelope::new().ttl(hour);
        if number.is_multiple_of(2) { envelope } else { envelope.delay(hour) }
            .wrap(number.to_le_bytes())
    };
    let queue = jobs(&daemon.client());
    (0..40).for_each(|it| queue.put_many((it * 1000..it * 1000 + 1000).map(wrap)).unwrap());
    drop(daemon);
    let daemon = state.launch(&["--arena-size", "4MiB"]);
    let queue = jobs(&daemon.client());
    assert_eq!(queue.info().map(|it| (it.ready, it.delayed)).unwrap(), (20_000, 20_000));
    (0..20_000u32).for_each(|it| assert!(*queue.get().unwrap() == (2 * it).to_le_bytes()));
}
