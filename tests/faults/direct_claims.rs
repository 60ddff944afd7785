//! Claims, loans and tasks that go past the daemon keep every promise.

use std::collections::BTreeSet;

use brokerd_client::{Claim, Envelope, Order};

use crate::kit::*;

/// Sends an item in a loan if it is large, and puts it otherwise.
fn send(queue: &Queue, next: u32) {
    let item = item(next);
    if item.len() <= 512 {
        return queue.put(item).unwrap();
    }
    let mut loan = queue.loan(item.len()).unwrap();
    loan.copy_from_slice(&item);
    loan.send().unwrap();
}

fn pass([producer, consumer]: &[Queue; 2], numbers: std::ops::Range<u32>) {
    for next in numbers {
        send(producer, next);
        let claim = consumer.claim().unwrap();
        assert_eq!((number(&claim), claim.attempt()), (next, 1));
        claim.ack().unwrap();
    }
}

/// The two ends of an empty queue, whose ring has some cells for every size of [`item`].
fn warmed(daemon: &Daemon, name: &str, settings: Settings) -> [Queue; 2] {
    let ends = [(); 2].map(|()| daemon.client().queue_with(name, &settings).unwrap());
    pass(&ends, 0..300);
    ends
}

/// Runs `work`, which can get no answer from the daemon.
fn without_daemon<T>(daemon: &Daemon, work: impl FnOnce() -> T) -> T {
    daemon.process.pause();
    let outcome = work();
    daemon.process.signal(Signal::CONT);
    outcome
}

fn rest_of(queue: &Queue) -> Vec<(u32, u32)> {
    backlog(queue).map(|it| (number(&it), it.attempt())).collect()
}

#[test]
fn claims_loans_headers_and_refusals_need_no_daemon() {
    let daemon = Daemon::with_arena("2GiB");
    let ends @ [producer, consumer] = &warmed(&daemon, "q", Settings::new().max_items(2));
    without_daemon(&daemon, || {
        pass(ends, 0..5000);
        assert!(!fails(Empty, consumer.try_claim()).is_unanswered());
        assert!(!fails(Empty, consumer.get_timeout(BRIEF / 4)).is_unanswered());
        for next in [0, 3] {
            producer.put(Envelope::new().header("a", "b").wrap(item(next))).unwrap();
        }
        assert!(!fails(Full, producer.try_put(item(0))).is_unanswered());
        assert_eq!((producer.len().unwrap(), consumer.is_empty().unwrap()), (2, false));
        assert!(producer.is_full().unwrap());
        for message in consumer.get_many(8).unwrap() {
            assert_eq!(message.header("a"), Some("b"));
            consumer.task_done().unwrap();
        }
    });
    let info = producer.info().unwrap();
    assert_eq!((info.totals.put, info.totals.done, info.unfinished_tasks), (5302, 5302, 0));
    fails(Invalid, consumer.task_done());
}

#[test]
fn rare_requests_leave_the_ring_open() {
    let daemon = Daemon::with_arena("2GiB");
    let ends @ [producer, consumer] = &warmed(&daemon, "q", Settings::new());
    let requests: [&dyn Fn(); 5] = [
        &|| assert_eq!(producer.len().unwrap(), 0),
        &|| assert_eq!(producer.info().unwrap().ready, 0),
        &|| drop(fails(Empty, consumer.get_timeout(5 * BRIEF))),
        &|| {
            producer.put(vec![7; 3 * MIB]).unwrap();
            assert_eq!(*consumer.get().unwrap(), vec![7; 3 * MIB]);
        },
        &|| {
            producer.put_many([item(1), item(3)]).unwrap();
            assert_eq!(rest_of(consumer), [(1, 1), (3, 1)]);
        },
    ];
    for request in requests {
        request();
        without_daemon(&daemon, || pass(ends, 0..100));
    }
}

#[test]
fn a_claim_and_its_view_last_for_many_laps() {
    let daemon = Daemon::with_arena("2GiB");
    let ends @ [producer, consumer] = &warmed(&daemon, "q", Settings::new());
    let held = [2, 3].map(|next| {
        send(producer, next);
        consumer.claim().unwrap()
    });
    without_daemon(&daemon, || pass(ends, 0..10_000));
    assert_eq!(producer.info().unwrap().in_flight, 2);
    let clients = producer.client().clients().unwrap();
    let holders = clients.iter().map(|it| (it.claims, it.held_bytes)).filter(|it| it.0 > 0);
    assert_eq!(Vec::from_iter(holders), [(2, item(3).len() as u64)]);

    send(producer, 4);
    let ids = held.each_ref().map(Claim::id);
    let [first, second] = held;
    let (view, lease) = second.into_parts();
    lease.settle(brokerd_client::Outcome::Release).unwrap();
    first.retry().unwrap();
    let again = [(); 2].map(|()| consumer.claim().unwrap());
    assert_eq!(again.each_ref().map(|it| (number(it), it.attempt())), [(2, 2), (3, 1)]);
    assert_eq!(again.each_ref().map(Claim::id), ids);
    Claim::ack_many(again).unwrap();
    assert_eq!(rest_of(consumer), [(4, 1)]);
    pass(ends, 0..1000);
    assert_eq!(number(&view), 3);
}

#[test]
fn a_reader_that_keeps_every_view_never_runs_the_ring_out_of_blocks() {
    let daemon = Daemon::with_arena("2GiB");
    let [producer, consumer] = &warmed(&daemon, "q", Settings::new().max_items(4));
    let keep = |next: u32| {
        send(producer, 7 * next + 3);
        consumer.get().unwrap()
    };
    let kept: Vec<_> = (0..2000).map(keep).collect();
    assert!(kept.iter().map(|it| number(it)).eq((0..2000).map(|next| 7 * next + 3)));
}

#[test]
fn attempts_deadlines_and_dead_letters_hold() {
    let daemon = Daemon::with_arena("2GiB");
    // A claim that lasts a sixteenth of its deadline may close the ring; then try a longer one.
    let mut deadline = 25 * BRIEF;
    let ends = loop {
        let name = format!("q{}", deadline.as_millis());
        let [producer, consumer] = warmed(&daemon, &name, Settings::new().max_attempts(2));
        let consumer = consumer.with_claim_deadline(deadline);
        send(&producer, 0);
        let began = Instant::now();
        let acked = consumer.claim().unwrap().ack();
        if began.elapsed() < deadline / 16 {
            acked.unwrap();
            break [producer, consumer];
        }
        deadline *= 2;
    };
    let [producer, consumer] = &ends;
    let (started, late) = without_daemon(&daemon, || {
        pass(&ends, 0..10);
        send(producer, 3);
        (Instant::now(), consumer.claim().unwrap())
    });
    let again = producer.claim().unwrap();
    assert!(started.elapsed() >= deadline);
    assert_eq!((number(&again), again.attempt()), (3, 2));
    fails(ClaimExpired, late.ack());
    again.retry().unwrap();
    let dead = producer.dead_letters().unwrap().get().unwrap();
    assert_eq!((number(&dead), dead.header("brokerd-attempts")), (3, Some("2")));
}

#[test]
fn a_loan_of_the_ring_can_be_sent_in_any_way() {
    let daemon = Daemon::with_arena("2GiB");
    let ways: [fn(&Queue, brokerd_client::Loan); 3] = [
        |_, mut loan| {
            loan.set_envelope(Envelope::new().ttl(DEADLINE));
            loan.try_send().unwrap();
        },
        |queue, loan| {
            queue.peek(1).unwrap();
            loan.send().unwrap();
        },
        // After these the queue gives credit, so the send returns before the daemon has seen it.
        |queue, loan| {
            let other = || queue.put(Envelope::new().priority(1).wrap(item(0))).unwrap();
            (0..5).for_each(|_| other());
            assert_eq!(rest_of(queue).len(), 5);
            loan.try_send().unwrap();
        },
    ];
    for (index, way) in ways.into_iter().enumerate() {
        let [producer, consumer] = warmed(&daemon, &format!("q{index}"), Settings::new());
        let mut loan = without_daemon(&daemon, || producer.loan(item(3).len()).unwrap());
        loan.copy_from_slice(&item(3));
        way(&producer, loan);
        assert_eq!(rest_of(&consumer), [(3, 1)], "way {index}");
    }
}

#[test]
fn a_join_waits_for_claims_and_tasks_at_the_ring() {
    let daemon = Daemon::with_arena("2GiB");
    let [producer, consumer] = &warmed(&daemon, "q", Settings::new());
    (0..3).for_each(|next| send(producer, next));
    thread::scope(|scope| {
        let join = scope.spawn(|| producer.join_tasks().unwrap());
        let (claim, _) = (consumer.claim().unwrap(), [(); 2].map(|()| consumer.get().unwrap()));
        consumer.task_done().unwrap();
        claim.ack().unwrap();
        fails(TimedOut, consumer.join_tasks_timeout(BRIEF));
        assert!(!join.is_finished());
        consumer.task_done().unwrap();
    });
}

/// Claims as fast as it can, and notes each number before it acknowledges.
#[test]
#[ignore = "a role for child processes"]
fn claimer() {
    play(|client, mut line| {
        let (queue, mut diary) = (client.queue(&line.hear()).unwrap(), Diary::begin());
        line.say("ready");
        loop {
            let claim = queue.claim().unwrap();
            diary.note(number(&claim));
            claim.ack().unwrap();
        }
    });
}

/// One of two consumers is stopped and killed at random points of a take or an acknowledgement.
#[test]
fn a_stopped_or_killed_consumer_holds_nobody_up_and_loses_nothing() {
    let (daemon, mut dice) = (Daemon::with_arena("2GiB"), Dice(5));
    for round in 0..30 {
        let name = format!("q{round}");
        let [producer, consumer] = warmed(&daemon, &name, Settings::new().max_items(64));
        let mut child = daemon.cast(claimer);
        child.line.say(&name);
        child.line.expect("ready");
        let stop_at = 200 + dice.below(200) as u32;
        let taken = thread::scope(|scope| {
            let consume = scope.spawn(|| {
                let claims = std::iter::from_fn(|| consumer.claim().ok());
                let finish =
                    |claim: Claim| ((number(&claim), claim.attempt()), claim.ack().unwrap()).0;
                claims.map(finish).collect::<Vec<_>>()
            });
            (0..stop_at).for_each(|next| send(&producer, next));
            child.process.pause();
            (stop_at..600).for_each(|next| send(&producer, next));
            child.process.kill();
            producer.shutdown().unwrap();
            consume.join().unwrap()
        });
        let (first_tries, retries): (Vec<_>, Vec<_>) = taken.iter().partition(|it| it.1 == 1);
        assert!(first_tries.is_sorted() && retries.len() <= 1, "{taken:?}");
        let noted = Diary::read(&daemon);
        let all: BTreeSet<u32> = taken.iter().map(|it| it.0).chain(noted.iter().copied()).collect();
        assert!(all.into_iter().eq(0..600), "in round {round}");
        assert!(first_tries.iter().all(|(number, _)| !noted.contains(number)), "in round {round}");
    }
}

/// A queue with the items below 500, of which a consumer has got the first 100.
fn half_drained(daemon: &Daemon, settings: Settings) -> [Queue; 2] {
    let ends = [(); 2].map(|()| daemon.client().queue_with("q", &settings).unwrap());
    (0..500).for_each(|next| ends[0].put(item(next)).unwrap());
    (0..100).for_each(|_| drop(ends[1].get().unwrap()));
    ends
}

#[test]
fn a_priority_queue_drains_without_the_daemon_and_an_urgent_put_still_goes_first() {
    let daemon = Daemon::with_arena("2GiB");
    let [producer, consumer] = half_drained(&daemon, Settings::new().order(Order::Priority));
    without_daemon(&daemon, || {
        (100..200).for_each(|next| assert_eq!(number(&consumer.try_get().unwrap()), next));
    });
    for next in 200..500 {
        if next % 70 == 0 {
            producer.put(Envelope::new().priority(-1).wrap(item(1000 + next))).unwrap();
            assert_eq!(number(&consumer.get().unwrap()), 1000 + next);
        }
        assert_eq!(number(&consumer.get().unwrap()), next);
    }
}

#[test]
fn a_shuffle_keeps_back_its_share_and_gives_the_order_of_its_seed_on_any_transport() {
    let orders = [false, true].map(|socket_only| {
        let daemon = Daemon::with_arena("2GiB");
        let client = Client::options().socket_only(socket_only).socket(&daemon.socket).connect();
        let settings = Settings::new().order(Order::Shuffle).seed(7).min_after_dequeue(50);
        let queue = client.unwrap().queue_with("q", &settings).unwrap();
        let mut order = Vec::new();
        for round in 0..4 {
            (0..300).for_each(|next| queue.put(item(300 * round + next)).unwrap());
            order.extend((0..200).map(|_| number(&queue.get().unwrap())));
        }
        order.extend(rest_of(&queue).into_iter().map(|(number, _)| number));
        assert_eq!(order.len(), 1200 - 50);
        order
    });
    assert_eq!(orders[0], orders[1]);
}

#[test]
fn a_message_that_has_expired_is_not_taken_even_while_the_daemon_is_stopped() {
    let daemon = Daemon::with_arena("2GiB");
    let hour = Duration::from_secs(3600);
    let [producer, consumer] = half_drained(&daemon, Settings::new().ttl(hour));
    without_daemon(&daemon, || {
        for next in 100..500 {
            let message = consumer.try_get().unwrap();
            assert!(number(&message) == next && message.ttl().is_some_and(|ttl| ttl < hour));
        }
    });
    producer.put(Envelope::new().ttl(4 * BRIEF).wrap(item(500))).unwrap();
    producer.info().unwrap();
    let expiry = Instant::now() + 4 * BRIEF;
    without_daemon(&daemon, || {
        wait_until("it has expired", || Instant::now() > expiry);
        fails(Empty, consumer.try_get());
    });
    assert_eq!(producer.info().unwrap().totals.expired, 1);
}

#[test]
fn a_deadline_may_be_any_duration() {
    let daemon = Daemon::with_arena("2GiB");
    let [_, consumer] = half_drained(&daemon, Settings::new());
    for next in 100..500 {
        let deadline = Duration::from_secs(3600) + Duration::from_nanos(333 * u64::from(next / 3));
        let claim = consumer.with_claim_deadline(deadline).claim().unwrap();
        assert_eq!(number(&claim), next);
        claim.ack().unwrap();
    }
}
