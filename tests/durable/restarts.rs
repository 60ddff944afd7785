//! What is back after a cold start, and what stays gone.

use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::Duration;

use brokerd_client::{Client, Envelope, ErrorKind, Order, WhenFull};

use crate::kit::{State, durable, jobs, stop, texts};
use crate::support::{DEADLINE, fails, wait_until};

const HOUR: Duration = Duration::from_secs(3600);

#[test]
fn every_way_of_putting_survives_a_kill() {
    let state = State::new();
    let large: Vec<u8> = (0..3_000_000u32).map(|number| (number % 251) as u8).collect();
    let (daemon, client) = state.start();
    let queue = client.queue_with("jobs", &durable().max_items(99).max_attempts(7)).unwrap();
    queue.put(Envelope::new().header("trace", "é1").wrap("small")).unwrap();
    queue.put_many([&b""[..], &large]).unwrap();
    let mut loan = queue.loan(5000).unwrap();
    loan.fill(7);
    loan.send().unwrap();
    queue.put_value(&[1, 2]).unwrap();
    let plain = Client::options().socket(&daemon.socket).socket_only(true).connect().unwrap();
    plain.queue("jobs").unwrap().put(&large[..2000]).unwrap();
    client.queue("volatile").unwrap().put("lost").unwrap();
    drop(daemon);

    let (daemon, client) = state.start();
    fails(ErrorKind::NotFound, client.existing_queue("volatile"));
    let queue = client.queue("jobs").unwrap();
    let info = queue.info().unwrap();
    assert_eq!((info.durable, info.max_items, info.max_attempts), (true, Some(99), Some(7)));
    let got = queue.get_many(10).unwrap();
    assert_eq!((&*got[0], got[0].header("trace")), (&b"small"[..], Some("é1")));
    assert!(got[1].is_empty() && *got[2] == large && *got[3] == [7; 5000]);
    assert_eq!(got[4].value::<[u8; 2]>().unwrap(), [1, 2]);
    assert!(*got[5] == large[..2000] && got.len() == 6);
    drop(got);
    daemon.assert_drains();
}

#[test]
fn attempts_dead_letters_and_open_claims_come_back() {
    let state = State::new();
    let (daemon, client) = state.start();
    let queue = jobs(&client);
    queue
        .put_many(["acked", "got", "rejected", "requeued", "later", "claimed", "retried"])
        .unwrap();
    queue.claim().unwrap().ack().unwrap();
    queue.get().unwrap();
    let [rejected, requeued] = [(); 2].map(|()| queue.claim().unwrap());
    requeued.reject("").unwrap();
    rejected.reject("it is bad").unwrap();
    queue.requeue(Some(1)).unwrap();
    queue.claim().unwrap().retry_after(HOUR).unwrap();
    let _claimed = queue.claim().unwrap();
    (0..2).for_each(|_| queue.claim().unwrap().retry().unwrap());
    drop(daemon);

    for _ in 0..2 {
        let (_daemon, client) = state.start();
        let queue = jobs(&client);
        assert_eq!(texts(&queue), ["claimed", "retried", "requeued"]);
        let attempts: Vec<u32> = queue.peek(9).unwrap().iter().map(|it| it.attempt()).collect();
        assert_eq!((attempts, queue.info().unwrap().delayed), (vec![1, 3, 1], 1));
        let dead = client.existing_queue("jobs.dead").unwrap();
        assert_eq!(texts(&dead), ["rejected"]);
        assert_eq!(dead.peek(1).unwrap()[0].header("brokerd-reason"), Some("it is bad"));
    }
}

#[test]
fn what_was_taken_before_a_stop_stays_gone() {
    let state = State::new();
    for round in 0..3 {
        let (daemon, client) = state.start();
        let queue = jobs(&client);
        if round == 0 {
            queue.put_many((0..300).map(|number| number.to_string())).unwrap();
        }
        for number in round * 100..(round + 1) * 100 {
            if round == 0 {
                assert_eq!(*queue.get().unwrap(), *number.to_string().as_bytes());
            } else {
                let claim = queue.claim().unwrap();
                assert_eq!(*claim, *number.to_string().as_bytes());
                claim.ack().unwrap();
            }
        }
        stop(daemon);
    }
}

#[test]
fn orders_and_endings_come_back() {
    let state = State::new();
    let (daemon, client) = state.start();
    let open = |name, settings| {
        let queue = client.queue_with(name, &settings).unwrap();
        for (priority, text) in [(3, "c"), (1, "a"), (2, "b")] {
            queue.put(Envelope::new().priority(priority).wrap(text)).unwrap();
        }
        queue
    };
    open("ranked", durable().order(Order::Priority));
    open("newest", durable().max_items(2).when_full(WhenFull::DropOldest));
    open("purged", durable()).purge().unwrap();
    open("shut", durable()).shutdown().unwrap();
    let [deleted, remade] = ["deleted", "remade"].map(|name| open(name, durable()));
    let _claims = [deleted.claim().unwrap(), remade.claim().unwrap()];
    deleted.delete().unwrap();
    remade.delete().unwrap();
    client.queue_with("remade", &durable()).unwrap().put("new").unwrap();
    drop(daemon);

    let (_daemon, client) = state.start();
    let open = |name| client.existing_queue(name).unwrap();
    let backlogs =
        ["ranked", "newest", "purged", "shut", "remade"].map(|name| texts(&open(name)).concat());
    assert_eq!(backlogs, ["abc", "ab", "", "cab", "new"]);
    fails(ErrorKind::ShutDown, open("shut").put("more"));
    fails(ErrorKind::NotFound, client.existing_queue("deleted"));
}

#[test]
fn delays_and_lifetimes_run_on_while_the_daemon_is_down() {
    let state = State::new();
    let (daemon, client) = state.start();
    let (queue, brief) = (jobs(&client), Duration::from_millis(300));
    let envelopes = [
        (Envelope::new().ttl(brief), "expires"),
        (Envelope::new().delay(brief), "comes"),
        (Envelope::new().ttl(HOUR), "stays"),
        (Envelope::new().delay(HOUR), "waits"),
    ];
    queue.put_many(envelopes.map(|(envelope, text)| envelope.wrap(text))).unwrap();
    drop(daemon);

    let (_daemon, client) = state.start();
    let queue = jobs(&client);
    wait_until("the brief times have passed", || texts(&queue) == ["stays", "comes"]);
    assert_eq!(queue.info().unwrap().delayed, 1);
}

#[test]
fn no_confirmed_put_is_lost_to_kills_under_load() {
    let state = State::new();
    let confirmed = [const { AtomicU64::new(0) }; 4];
    let message = |producer: usize, number: u64| {
        [&[producer as u8], &number.to_le_bytes()[..], &vec![9; 700 * producer]].concat()
    };
    for round in 0..6 {
        let (daemon, client) = state.start();
        let queue = jobs(&client);
        let mut found = [0; 4];
        for got in queue.peek(60_000).unwrap() {
            let producer = usize::from(got[0]);
            assert!(*got == message(producer, found[producer]), "a message is out of place");
            found[producer] += 1;
        }
        thread::scope(|scope| {
            for (producer, confirmed) in confirmed.iter().enumerate() {
                let known = confirmed.swap(found[producer], Ordering::Relaxed);
                assert!((known..=known + 1).contains(&found[producer]), "{known}, {found:?}");
                let queue = jobs(&daemon.client());
                scope.spawn(move || {
                    while queue.put(message(producer, confirmed.load(Ordering::Relaxed))).is_ok() {
                        confirmed.fetch_add(1, Ordering::Relaxed);
                    }
                });
            }
            wait_until("puts flow", || confirmed[0].load(Ordering::Relaxed) > found[0] + 7 * round);
            drop(daemon);
        });
    }
}

#[test]
fn space_is_given_back_around_an_old_message() {
    let state = State::new();
    let (daemon, client) = state.start();
    let (queue, payload) = (jobs(&client), vec![1; 4 << 20]);
    queue.put("old").unwrap();
    let _old = queue.claim().unwrap();
    for _ in 0..24 {
        queue.put(payload.as_slice()).unwrap();
        queue.claim_timeout(DEADLINE).unwrap().ack().unwrap();
        assert!(state.size() < 64 << 20);
    }
    wait_until("the log has shrunk", || state.size() < 256 << 10);
    drop(daemon);
    let (_daemon, client) = state.start();
    assert_eq!(texts(&jobs(&client)), ["old"]);
}
