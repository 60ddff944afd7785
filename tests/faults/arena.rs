//! An arena that is too small, full, or partly held, with no disk to spill to.

use brokerd_client::Object;

use crate::kit::*;

const BUDGET: usize = 4 * MIB;

fn small_daemon() -> Daemon {
    Daemon::without_spilling(&BUDGET.to_string())
}

/// Puts payloads of `len` bytes until the queue takes no more, and says how many went in.
fn flood(queue: &Queue, len: usize) -> usize {
    let payload = vec![1; len];
    let full = |_: &usize| loop {
        match queue.try_put(&payload) {
            Err(error) if error.is_unanswered() => {}
            put => break put.map_err(|it| assert_eq!(it.kind(), Full)).is_err(),
        }
    };
    (0..=BUDGET).find(full).expect("the queue took more than the budget")
}

/// Takes all the memory there is.
fn hoard(client: &Client) -> Vec<Object> {
    let take = |len| std::iter::from_fn(move || client.try_create_object(len).ok()?.seal().ok());
    take(64 * KIB).chain(take(KIB)).collect()
}

#[test]
fn a_payload_over_the_budget_is_refused_at_once_with_both_sizes() {
    let daemon = small_daemon();
    let queue = daemon.client().queue("q").unwrap();
    let sizes = [(5 * MIB).to_string(), BUDGET.to_string()];
    mentions(fails(TooLarge, queue.put(vec![0; 5 * MIB])), &[&sizes[0], &sizes[1]]);
    fails(TooLarge, queue.put_many([vec![0; 5 * MIB]]));
    for len in [BUDGET + 1, usize::MAX / 2, usize::MAX] {
        fails(TooLarge, queue.loan(len));
        fails(TooLarge, queue.client().create_object(len));
    }
    assert_serves(&daemon);
}

#[test]
fn a_full_arena_blocks_and_honours_the_timeout() {
    let daemon = small_daemon();
    let (holder, queue) = (daemon.client(), daemon.client().queue("q").unwrap());
    let hoard = hoard(&holder);
    let started = Instant::now();
    fails(Full, queue.loan_timeout(MIB, BRIEF));
    fails(Full, queue.put_timeout(vec![0; MIB], BRIEF));
    assert!(started.elapsed() >= 2 * BRIEF);
    thread::scope(|scope| {
        scope.spawn(|| queue.put(vec![7; MIB]).unwrap());
        wait_until("the put waits", || holder.status().unwrap().arena.waiting == 1);
        drop(hoard);
    });
    assert!(*queue.get().unwrap() == vec![7; MIB]);
}

#[test]
fn the_budget_bounds_a_backlog_of_any_size_of_payload() {
    for len in [0, 100, 600, 5000, 300 * KIB] {
        let daemon = small_daemon();
        let (client, before) = (daemon.client(), daemon.process.peak_bytes());
        let queue = client.queue("q").unwrap();
        let count = flood(&queue, len);
        let arena = client.status().unwrap().arena;
        assert!(arena.used_bytes.max(arena.resident_bytes) <= BUDGET as u64, "{arena:?}");
        let footprint = 256 + if len > 4 * KIB { len.next_multiple_of(4 * KIB) } else { len };
        assert!(count * footprint > BUDGET / 2, "only {count} payloads of {len} bytes fit");
        assert!(daemon.process.peak_bytes() - before < 3 * BUDGET);
        assert_eq!(queue.purge().unwrap(), count as u64);
        daemon.assert_drains();
    }
}

#[test]
fn a_batch_larger_than_the_arena_passes_through_it() {
    for budget in ["64KiB", "1MiB"] {
        let daemon = Daemon::with_arena(budget);
        let [producer, consumer] = [(); 2].map(|()| daemon.client().queue("q").unwrap());
        for len in [100, 513, 1025, 4097] {
            thread::scope(|scope| {
                scope.spawn(|| {
                    (0..1500).for_each(|_| assert_eq!(consumer.get().unwrap().len(), len))
                });
                let sent = producer.put_many(vec![vec![1; len]; 1500]);
                sent.inspect_err(|_| producer.shutdown().unwrap()).unwrap();
            });
        }
    }
}

#[test]
fn one_held_message_stalls_nothing() {
    let daemon = small_daemon();
    let [producer, consumer] = [(); 2].map(|()| daemon.client().queue("q").unwrap());
    (0..20).for_each(|next| producer.put(item(next)).unwrap());
    let held = consumer.get_many(20).unwrap().swap_remove(13);

    let mut dice = Dice(5);
    let sizes: Vec<_> = (0..1000).map(|_| 1 + dice.below(2 * MIB) / (1 + dice.below(12))).collect();
    assert!(sizes.iter().sum::<usize>() > 50 * BUDGET);
    thread::scope(|scope| {
        scope.spawn(|| {
            for &len in &sizes {
                let mut loan = producer.loan(len).unwrap();
                loan.fill(len as u8);
                loan.send().unwrap();
            }
        });
        for &len in &sizes {
            assert!(*consumer.get().unwrap() == vec![len as u8; len]);
        }
    });
    assert_eq!(number(&held), 13);
}

#[test]
fn a_backlog_leaves_room_for_an_empty_queue() {
    let daemon = small_daemon();
    let client = daemon.client();
    let [early, late] = ["early", "late"].map(|name| client.queue(name).unwrap());
    flood(&early, 16 * KIB);
    thread::scope(|scope| {
        scope.spawn(|| fails(ShutDown, early.put([0; 16 * KIB])));
        wait_until("the early stage waits", || client.status().unwrap().arena.waiting == 1);
        for _ in 0..20 {
            late.put(vec![0; 256 * KIB]).unwrap();
            late.get().unwrap();
        }
        early.shutdown().unwrap();
    });
}

#[test]
fn small_requests_do_not_starve_a_large_one() {
    let daemon = small_daemon();
    let bounded = Settings::new().max_items(32);
    let [producer, consumer] = [(); 2].map(|()| daemon.client().queue_with("q", &bounded).unwrap());
    thread::scope(|scope| {
        // Left alone, this stream keeps half of the arena in use for ever.
        scope.spawn(|| while producer.put([0; 64 * KIB]).is_ok() {});
        wait_until("the queue is full", || consumer.len().unwrap() == 32);
        let large =
            scope.spawn(|| drop(daemon.client().create_object(BUDGET - 128 * KIB).unwrap()));
        wait_until("the large one is served", || {
            drop(consumer.try_get());
            large.is_finished()
        });
        consumer.shutdown().unwrap();
    });
}

#[test]
fn a_process_that_waits_only_for_itself_is_told() {
    let daemon = small_daemon();
    let queue = daemon.client().anonymous_queue(&Settings::new()).unwrap();
    flood(&queue, 64 * KIB);
    mentions(
        fails(ArenaFull, queue.put([0; 64 * KIB])),
        &["64.1 KiB", "4.0 MiB", "an anonymous queue with"],
    );
}

#[test]
fn freed_pages_go_back_to_the_system() {
    let daemon = Daemon::start();
    let client = daemon.client();
    let resident = || client.status().unwrap().arena.resident_bytes as usize;
    let (kept, mut freed) =
        (client.put_object(item(6)).unwrap(), client.create_object(32 * MIB).unwrap());
    freed.fill(1);
    assert!(resident() >= 32 * MIB);
    drop(freed);
    wait_until("the pages have gone", || resident() < 8 * MIB);
    assert_eq!(number(&kept), 6);
}

#[test]
fn the_memory_of_small_messages_goes_back_too() {
    let daemon = Daemon::without_spilling("1GiB");
    let [backlog, kept] = ["backlog", "kept"].map(|name| daemon.client().queue(name).unwrap());
    for _ in 0..40 {
        backlog.put_many(vec![[1; 500]; 4000]).unwrap();
        kept.put([2; 500]).unwrap();
    }
    let before = daemon.process.resident_bytes();
    backlog.purge().unwrap();
    wait_until("the pages have gone", || daemon.process.resident_bytes() < before - 60 * MIB);
}

#[test]
fn queues_cannot_use_up_the_budget() {
    let daemon = small_daemon();
    let client = daemon.client();
    let open = || client.anonymous_queue(&Settings::new());
    let mut queues: Vec<_> = (0..BUDGET / (4 * KIB)).map(|_| open().unwrap()).collect();
    mentions(fails(Limit, open()), &["1024"]);
    queues.pop();
    assert_serves(&daemon);
}

#[test]
fn each_get_from_a_full_arena_makes_room_for_a_put() {
    let daemon = Daemon::without_spilling("32MiB");
    let queue = daemon.client().queue("q").unwrap();
    flood(&queue, 500);
    for _ in 0..3000 {
        queue.get().unwrap();
        queue.put_timeout([1; 500], DEADLINE).unwrap();
    }
}
