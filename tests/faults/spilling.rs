//! More than fits in memory, with a disk that works, fills up or fails.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

use brokerd_client::{Batch, Envelope, Order, Peeked};
use rustix::process::{Pid, Resource, Rlimit, prlimit};

use crate::kit::*;

const BUDGET: &str = "8MiB";

fn large(number: u32) -> Vec<u8> {
    number.to_le_bytes().repeat(MIB / 16)
}

fn small(number: u32) -> Vec<u8> {
    number.to_le_bytes().repeat(16)
}

fn number_of_small(payload: &[u8]) -> u32 {
    let number = u32::from_le_bytes(*payload.first_chunk().unwrap());
    assert!(*payload == small(number));
    number
}

fn used(client: &Client) -> u64 {
    client.status().unwrap().arena.used_bytes
}

fn spilled(client: &Client) -> u64 {
    client.status().unwrap().arena.spilled_bytes
}

/// The daemon's descriptor of its spill file, which is the only one of an unlinked file on a disk.
fn spill_file(daemon: &Daemon) -> PathBuf {
    let descriptors = fs::read_dir(format!("/proc/{}/fd", daemon.process.0.id())).unwrap();
    let is_it = |path: &PathBuf| {
        let target = fs::read_link(path).unwrap_or_default().display().to_string();
        target.ends_with("(deleted)") && !target.starts_with("/memfd:")
    };
    descriptors.map(|entry| entry.unwrap().path()).find(is_it).unwrap()
}

fn limit_files(daemon: &Daemon, bytes: Option<u64>) {
    let limit = Rlimit { current: bytes, maximum: None };
    prlimit(Some(Pid::from_child(&daemon.process.0)), Resource::Fsize, limit).unwrap();
}

#[test]
fn a_backlog_of_any_sizes_comes_back_in_order_and_the_file_shrinks() {
    for socket_only in [false, true] {
        let mut daemon = Daemon::with_arena(BUDGET);
        daemon.socket_only = socket_only;
        let client = daemon.client();
        let queue = client.queue("q").unwrap();
        (0..5000).for_each(|next| queue.put(item(next)).unwrap());
        let file = || fs::metadata(spill_file(&daemon)).unwrap();
        assert!(file().blocks() * 512 > 40 * MIB as u64 && file().mode() & 0o077 == 0);
        assert!(client.status().unwrap().arena.used_bytes <= 8 * MIB as u64);
        for next in 0..5000 {
            let message = queue.get().unwrap();
            assert_eq!(number(&message), next);
            assert!(socket_only || message.len() <= 512 || message.is_in_arena());
        }
        wait_until("the file is empty", || {
            spilled(&client) == 0 && file().blocks() * 512 < MIB as u64 / 8
        });
    }
}

#[test]
fn small_messages_leave_with_their_bookkeeping() {
    let daemon = Daemon::with_arena(BUDGET);
    let (client, payload) = (daemon.client(), |number: u32| number.to_le_bytes().repeat(16));
    let queue = client.queue("q").unwrap();
    for start in (0..200_000).step_by(10_000) {
        queue.put_many((start..start + 10_000).map(payload)).unwrap();
    }
    wait_until("little stays in memory", || client.status().unwrap().arena.used_bytes < MIB as u64);
    let info = queue.info().unwrap();
    assert_eq!((info.ready, info.bytes), (200_000, 200_000 * 64));
    assert_eq!(queue.peek(3000).unwrap().last().map(|it| it.to_vec()), Some(payload(2999)));
    for start in (0..100_000).step_by(2000) {
        let batch = queue.get_many(Batch::exactly(2000)).unwrap();
        assert!(batch.iter().zip(start..).all(|(message, next)| **message == payload(next)));
    }
    assert_eq!(queue.purge().unwrap(), 100_000);
    wait_until("the file is empty", || spilled(&client) == 0);
}

#[test]
fn a_backlog_in_any_order_leaves_with_its_bookkeeping() {
    let payload = |number: u32| number.to_le_bytes().repeat([4, 16, 400][number as usize % 3]);
    let priority = |number: u32| number * 7919 % 1000;
    for order in [Order::Priority, Order::Shuffle] {
        let daemon = Daemon::with_arena(BUDGET);
        let queue = daemon.client().queue_with("q", &Settings::new().order(order)).unwrap();
        for start in (0..60_000).step_by(1000) {
            let ranked = |it| Envelope::new().priority(priority(it).into()).wrap(payload(it));
            queue.put_many((start..start + 1000).map(ranked)).unwrap();
        }
        let take = |_| {
            daemon.feed_watchdog();
            let message = queue.get().unwrap();
            let number = u32::from_le_bytes(*message.first_chunk().unwrap());
            assert!(*message == payload(number));
            number
        };
        let (mut got, mut all): (Vec<u32>, Vec<u32>) =
            ((0..60_000).map(take).collect(), (0..60_000).collect());
        if order == Order::Priority {
            all.sort_by_key(|&it| priority(it));
        } else {
            // Each draw is from the whole backlog.
            assert!((400..600).contains(&got[..1000].iter().filter(|&&it| it < 30_000).count()));
            got.sort_unstable();
        }
        assert!(got == all);
    }
}

const HOUR: Duration = Duration::from_secs(3600);

#[test]
fn messages_with_a_time_to_live_spill_and_expire_on_the_disk() {
    for order in [Order::Fifo, Order::Priority] {
        let daemon = Daemon::with_arena(BUDGET);
        let client = daemon.client();
        let queue = client.queue_with("q", &Settings::new().order(order)).unwrap();
        // Those that last stand before, among and behind the others.
        let lasts = |number: &u32| !(2000..58_000).contains(number) || number.is_multiple_of(100);
        let wrap = |number: u32| {
            let envelope = Envelope::new().priority((number % 7).into());
            if lasts(&number) { envelope } else { envelope.ttl(Duration::from_secs(3)) }
                .wrap(small(number))
        };
        for start in (0..60_000).step_by(1000) {
            queue.put_many((start..start + 1000).map(wrap)).unwrap();
        }
        let mut lasting: Vec<u32> = (0..60_000).filter(lasts).collect();
        wait_until("the others have expired", || queue.len().unwrap() == lasting.len() as u64);
        lasting.sort_by_key(|it| if order == Order::Fifo { 0 } else { it % 7 });
        lasting.iter().for_each(|&next| assert_eq!(number_of_small(&queue.get().unwrap()), next));

        let wrap = |number| Envelope::new().ttl(HOUR).wrap(small(number));
        (0..60).for_each(|_| queue.put_many((0..1000).map(wrap)).unwrap());
        wait_until("little stays in memory", || used(&client) < 2 * MIB as u64);
        assert_eq!(queue.purge().unwrap(), 60_000);
    }
}

#[test]
fn a_backlog_that_is_retried_with_a_delay_stays_within_the_budget() {
    let daemon = Daemon::with_arena(BUDGET);
    let client = daemon.client();
    let queue = client.queue("q").unwrap();
    for start in (0..40_000).step_by(1000) {
        queue.put_many((start..start + 1000).map(small)).unwrap();
    }
    for _ in 0..40 {
        let claims = queue.claim_many(Batch::exactly(1000)).unwrap();
        claims.into_iter().for_each(|claim| claim.retry_after(HOUR).unwrap());
        // On a busy machine, so many round trips can take minutes.
        daemon.feed_watchdog();
    }
    wait_until("little stays in memory", || used(&client) < MIB as u64);
    assert_eq!(queue.info().unwrap().delayed, 40_000);
    let next = queue.peek_at(Peeked::Delayed, 1000).unwrap();
    assert!(next.iter().map(|it| number_of_small(&it.message)).eq(0..1000));
    assert_eq!(queue.purge().unwrap(), 40_000);
    wait_until("the file is empty", || spilled(&client) == 0);
}

#[test]
fn delayed_messages_fall_due_from_the_disk_and_none_early() {
    let daemon = Daemon::with_arena(BUDGET);
    let (queue, start) = (daemon.client().queue("q").unwrap(), Instant::now());
    let delay = |number: u32| Duration::from_secs([3, 2, 4][number as usize % 3]);
    let wrap = |number| Envelope::new().delay(delay(number)).wrap(small(number));
    for first in (0..60_000).step_by(1000) {
        queue.put_many((first..first + 1000).map(wrap)).unwrap();
    }
    // Those with one delay keep their order.
    let mut next = [0, 1, 2];
    for _ in 0..60_000 {
        let number = number_of_small(&queue.get().unwrap());
        assert!(start.elapsed() >= delay(number));
        daemon.feed_watchdog();
        assert_eq!(std::mem::replace(&mut next[number as usize % 3], number + 3), number);
    }
}

#[test]
fn a_try_is_not_refused_for_the_time_that_the_disk_takes() {
    let daemon = Daemon::with_arena(BUDGET);
    let queue = daemon.client().queue("q").unwrap();
    // A disk that is very busy may take longer than a try waits.
    let refused = (0..100).filter(|&next| queue.try_put(large(next)).is_err()).count();
    assert!(refused < 10, "{refused} were refused");
    assert!((0..50).filter(|_| queue.try_get().is_err()).count() < 10);
}

#[test]
fn payloads_of_most_of_the_budget_queue_up() {
    let daemon = Daemon::with_arena(BUDGET);
    let queue = daemon.client().queue_with("q", &Settings::new().order(Order::Priority)).unwrap();
    (0..5).for_each(|next| queue.put(vec![next; 7 * MIB]).unwrap());
    (0..5).for_each(|next| assert!(*queue.get().unwrap() == vec![next; 7 * MIB]));
}

#[test]
fn dead_letters_and_a_slow_subscriber_hold_nobody_up() {
    let daemon = Daemon::with_arena(BUDGET);
    let client = daemon.client();
    let (queue, topic) = (client.queue("q").unwrap(), client.topic("t").unwrap());
    let settings = Settings::new().max_items(1000);
    let [slow, quick] = [(); 2].map(|()| topic.subscribe(&settings).unwrap());
    let payload =
        |next: u32| if next.is_multiple_of(50) { large(next) } else { next.to_le_bytes().into() };
    for next in 0..5000 {
        queue.put(payload(next)).unwrap();
        queue.claim().unwrap().reject("no").unwrap();
        daemon.feed_watchdog();
    }
    for next in 0..100 {
        topic.publish(large(next)).unwrap();
        assert!(*quick.get().unwrap() == large(next));
    }
    assert_serves(&daemon);
    assert_eq!(queue.requeue(None).unwrap(), 5000);
    (0..5000).for_each(|next| assert!(*queue.get().unwrap() == payload(next)));
    (0..100).for_each(|next| assert!(*slow.get().unwrap() == large(next)));
}

#[test]
fn values_of_many_times_the_budget_can_be_kept_and_read_at_once() {
    let daemon = Daemon::with_arena(BUDGET);
    let client = daemon.client();
    let refs: Vec<_> = (0..150).map(|next| client.put(large(next)).unwrap()).collect();
    assert!(refs[0].get().unwrap().is_in_arena());
    let values = client.get_many(&refs).unwrap();
    assert!(values.iter().zip(0..).all(|(value, next)| **value == large(next)));
    drop((refs, values));
    wait_until("the file is empty", || spilled(&client) == 0);
}

#[test]
fn a_busy_queue_is_not_spilled_for_an_idle_one() {
    let daemon = Daemon::with_arena(BUDGET);
    let client = daemon.client();
    let [idle, busy] = ["idle", "busy"].map(|name| client.queue(name).unwrap());
    (0..100).for_each(|next| idle.put(large(next)).unwrap());
    (0..8).for_each(|next| busy.put(large(next)).unwrap());
    for next in 0..400 {
        busy.put(large(next + 8)).unwrap();
        assert!(*busy.get().unwrap() == large(next));
    }
    let counts = fs::read_to_string(format!("/proc/{}/io", daemon.process.0.id())).unwrap();
    let written = counts.lines().find_map(|line| line.strip_prefix("wchar: ")).unwrap();
    assert!(written.parse::<usize>().unwrap() < 130 * large(0).len(), "{written}");
}

#[test]
fn when_the_bound_is_reached_a_put_waits_or_is_told_and_all_still_comes_back() {
    let daemon = Daemon::with(&["--arena-size", BUDGET, "--spill-size", "8MiB"]);
    let client = daemon.client();
    let queue = client.anonymous_queue(&Settings::new()).unwrap();
    let mut len = 0;
    let error = loop {
        match queue.put(large(len)) {
            Ok(()) => len += 1,
            Err(error) => break error,
        }
    };
    assert!(len > 48 && spilled(&client) <= 8 * MIB as u64, "{len}");
    mentions(fails(ArenaFull, Err::<(), _>(error)), &["spill_size", "an anonymous queue with"]);
    (0..len).for_each(|next| assert!(*queue.get().unwrap() == large(next)));
}

#[test]
fn a_disk_that_takes_nothing_loses_nothing() {
    let daemon = Daemon::with_arena(BUDGET);
    let queue = daemon.client().queue("q").unwrap();
    limit_files(&daemon, Some(MIB as u64));
    let len = (0..).find(|&next| queue.put_timeout(large(next), 10 * BRIEF).is_err()).unwrap();
    wait_until("the log says so", || daemon.log().contains("cannot spill"));
    limit_files(&daemon, None);
    (len..100).for_each(|next| queue.put(large(next)).unwrap());
    (0..100).for_each(|next| assert!(*queue.get().unwrap() == large(next)));
}

#[test]
fn damaged_bytes_are_never_delivered() {
    let daemon = Daemon::with_arena(BUDGET);
    let queue = daemon.client().queue("q").unwrap();
    (0..100).for_each(|next| queue.put(large(next)).unwrap());
    let file = File::options().read(true).write(true).open(spill_file(&daemon)).unwrap();
    let flip = || {
        let mut byte = [0];
        file.read_exact_at(&mut byte, 1000).unwrap();
        file.write_all_at(&[!byte[0]], 1000).unwrap();
    };
    flip();
    let mut failures = 0;
    for next in 0..100 {
        let message = queue.get().or_else(|error| {
            mentions(fails(Storage, Err::<(), _>(error)), &["damaged", "kept"]);
            failures += 1;
            flip();
            queue.get()
        });
        assert!(*message.unwrap() == large(next));
    }
    assert_eq!(failures, 1);
}

#[test]
fn a_reader_whose_own_views_leave_no_room_is_told() {
    let daemon = Daemon::with_arena(BUDGET);
    let queue = daemon.client().queue("q").unwrap();
    (0..100).for_each(|next| queue.put(large(next)).unwrap());
    let mut views = Vec::new();
    let error =
        std::iter::repeat_with(|| queue.get().map(|it| views.push(it))).find_map(Result::err);
    mentions(fails(ArenaFull, Err::<(), _>(error.unwrap())), &["drop some views"]);
    let next = std::mem::take(&mut views).len() as u32;
    assert!(*queue.get().unwrap() == large(next));
}

#[test]
fn without_a_disk_it_says_so_once_and_works() {
    let in_memory = tempfile::tempdir_in("/dev/shm").unwrap();
    for directory in ["/proc/none", in_memory.path().to_str().unwrap()] {
        let daemon = Daemon::with(&["--arena-size", BUDGET, "--spill-dir", directory]);
        assert_serves(&daemon);
        assert_eq!(daemon.log().matches("nothing will spill").count(), 1);
        assert_eq!(daemon.client().status().unwrap().arena.spill_size_bytes, 0);
    }
}

#[test]
fn exact_batches_that_do_not_fit_together_are_served_in_turn() {
    let daemon = Daemon::with_arena(BUDGET);
    let queues = ["a", "b"].map(|name| daemon.client().queue(name).unwrap());
    queues.iter().for_each(|queue| (0..100).for_each(|next| queue.put(large(next)).unwrap()));
    thread::scope(|scope| {
        for queue in &queues {
            scope.spawn(|| {
                for start in (0..100).step_by(20) {
                    let batch = queue.get_many(Batch::exactly(20)).unwrap();
                    assert!(batch.iter().zip(start..).all(|(it, next)| **it == large(next)));
                }
            });
        }
    });
}

#[test]
fn a_process_that_stores_more_than_can_spill_is_told() {
    let daemon = Daemon::with(&["--arena-size", BUDGET, "--spill-size", "4MiB"]);
    let client = daemon.client();
    let stored: Result<Vec<_>, _> = (0..100).map(|next| client.put(large(next))).collect();
    mentions(fails(ArenaFull, stored), &["spill_size", "stored objects", "drop some references"]);
}
