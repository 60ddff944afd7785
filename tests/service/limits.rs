//! Limits per client and per user, on bytes, connections and queues.

use std::thread;

use brokerd_client::Queue;

use crate::kit::*;

fn limited(limit: &str) -> Daemon {
    Daemon::with_config(&format!(
        "[namespaces.default]\narena_size = '64MiB'\nusers = [{ALICE}, {BOB}]\n{limit}"
    ))
}

/// How many puts of `len` bytes go in before the limit refuses one.
fn fill(queue: &Queue, len: usize) -> usize {
    let payload = vec![1; len];
    let mut outcomes = (0..100_000).map(|count| (count, queue.try_put(&payload)));
    let (count, refusal) = outcomes.find(|(_, outcome)| outcome.is_err()).unwrap();
    mentions(fails(Limit, refusal), &["max_bytes"]);
    count
}

#[test]
fn a_backlog_counts_exactly_whether_or_not_it_went_in_on_credit() {
    let mut daemon = limited("per_client.max_bytes = '1MiB'");
    for socket_only in [false, true] {
        daemon.socket_only = socket_only;
        let queue = daemon.client().queue("jobs").unwrap();
        // A message costs 128 bytes beside its payload, and so does a block.
        for (len, cost) in [(384, 384 + 128), (4000, 4000 + 256), (384, 384 + 128)] {
            assert_eq!(fill(&queue, len), MIB / cost);
            assert_eq!(queue.purge().unwrap() as usize, MIB / cost);
        }
    }
}

#[test]
fn a_queue_that_fills_the_limit_can_be_opened_with_a_type() {
    let daemon = limited("per_client.max_bytes = '1MiB'");
    let client = daemon.client();
    fill(&client.queue("jobs").unwrap(), 1);
    assert_eq!(*client.plain_queue::<u8>("jobs", &Settings::new()).unwrap().get().unwrap(), 1);
}

#[test]
fn loans_count_until_they_are_freed() {
    let daemon = limited("per_client.max_bytes = '1MiB'");
    let client = daemon.client();
    let queue = client.queue("jobs").unwrap();
    mentions(fails(Limit, queue.loan(2 * MIB)), &["2.0 MiB", "1.0 MiB", "per_client.max_bytes"]);
    let mut loan = queue.loan(600 * KIB).unwrap();
    fails(Limit, client.create_object(600 * KIB));
    daemon.client().create_object(600 * KIB).unwrap();

    loan.truncate(KIB);
    loan.send().unwrap();
    drop(client.create_object(600 * KIB).unwrap());
    // Far more than the limit passes through, as long as it is consumed.
    for _ in 0..200 {
        queue.put([0; 100 * KIB]).unwrap();
        queue.claim().unwrap().ack().unwrap();
    }
}

#[test]
fn loans_that_waited_together_cannot_pass_the_limit_together() {
    let daemon = limited("per_client.max_bytes = '40MiB'");
    let hoard = [(); 2].map(|()| daemon.client().create_object(30 * MIB).unwrap());
    let client = daemon.client();
    thread::scope(|scope| {
        let waiters = [(); 2].map(|()| scope.spawn(|| client.create_object(25 * MIB)));
        wait_until("both wait", || client.status().unwrap().arena.waiting == 2);
        drop(hoard);
        let outcomes = waiters.map(|waiter| waiter.join().unwrap());
        let refusals: Vec<_> = outcomes.iter().filter_map(|it| it.as_ref().err()).collect();
        assert_eq!(refusals.iter().map(|error| error.kind()).collect::<Vec<_>>(), [Limit]);
    });
}

#[test]
fn a_users_bytes_outlast_its_clients_and_leave_other_users_alone() {
    if lacks_root() {
        return;
    }
    let daemon = limited("per_user.max_bytes = '64KiB'");
    let jobs = |uid| daemon.join_as(uid, &[], "default").unwrap().queue("jobs").unwrap();
    // Its unused credit must not count against the others.
    let idle = jobs(ALICE);
    idle.put([0; 384]).unwrap();
    (0..20).for_each(|_| jobs(ALICE).put([0; 384]).unwrap());
    assert_eq!(fill(&jobs(ALICE), 384), 128 - 21);
    assert_eq!(fill(&idle, 384), 0);
    assert_eq!(fill(&jobs(BOB), 384), 128);

    let consumer = daemon.client().queue("jobs").unwrap();
    (0..10).for_each(|_| drop(consumer.get().unwrap()));
    assert_eq!(fill(&jobs(ALICE), 384), 10);
}

#[test]
fn a_dead_letter_still_counts_against_its_producer() {
    let daemon = limited("per_user.max_bytes = '64KiB'");
    let client = daemon.client();
    let queue = client.queue("jobs").unwrap();
    daemon.client().queue("jobs").unwrap().put([0; 40 * KIB]).unwrap();
    queue.claim().unwrap().reject("bad").unwrap();
    fails(Limit, client.create_object(40 * KIB));
    client.queue("jobs.dead").unwrap().purge().unwrap();
    client.create_object(40 * KIB).unwrap();
}

#[test]
fn connections_are_limited_for_each_user() {
    if lacks_root() {
        return;
    }
    let daemon = limited("per_user.max_connections = 2");
    let join = |uid| daemon.join_as(uid, &[], "default");
    let [first, _second] = [(); 2].map(|()| join(ALICE).unwrap());
    mentions(fails(Limit, join(ALICE)), &["2 connections", "per_user.max_connections"]);
    join(BOB).unwrap();
    first.close();
    wait_until("there is room for another", || join(ALICE).is_ok());
}

#[test]
fn queues_of_every_kind_are_limited_for_each_client_and_user() {
    let daemon = limited("per_client.max_queues = 2\nper_user.max_queues = 3");
    let (first, second) = (daemon.client(), daemon.client());
    let (named, topic) = (first.queue("a").unwrap(), first.topic("t").unwrap());
    mentions(fails(Limit, first.queue("b")), &["2 queues", "per_client.max_queues"]);
    fails(Limit, first.anonymous_queue(&Settings::new()));
    fails(Limit, topic.subscribe(&Settings::new()));
    fails(Limit, named.dead_letters());

    second.queue("b").unwrap();
    mentions(fails(Limit, second.queue("c")), &["3 queues", "per_user.max_queues"]);
    first.queue("b").unwrap();
    drop(topic);
    second.queue("c").unwrap();
}

#[test]
fn small_messages_that_have_spilled_go_on_counting() {
    let daemon = Daemon::with_config(
        "[namespaces.default]\narena_size = '4MiB'\nper_client.max_bytes = '12MiB'",
    );
    let (queue, payload) = (daemon.client().queue("jobs").unwrap(), [0; 384]);
    for _ in 0..2 {
        let refusal = std::iter::repeat_with(|| queue.put(payload)).find(Result::is_err);
        mentions(fails(Limit, refusal.unwrap()), &["max_bytes"]);
        (0..1000).for_each(|_| drop(queue.get().unwrap()));
        assert_eq!(queue.purge().unwrap() as usize, 12 * MIB / (384 + 128) - 1000);
    }
}
