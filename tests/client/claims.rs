//! Claims, the ways in which they end, and dead letters.

use std::collections::HashSet;

use brokerd_client::{Claim, Outcome};

use crate::kit::*;

on_both_transports!(
    a_claim_is_in_flight_until_it_is_acknowledged,
    a_released_claim_returns_to_its_place_as_no_attempt,
    a_dropped_claim_is_retried,
    a_retry_can_wait,
    an_id_lasts_through_retries,
    an_id_never_names_another_message,
    the_last_attempt_leaves_a_dead_letter_that_can_be_requeued,
    a_rejected_message_is_a_dead_letter_at_once,
    a_full_queue_of_dead_letters_loses_nothing,
    a_closed_client_loses_an_attempt_only_on_what_it_took,
    a_late_ack_is_refused_and_the_view_stays_valid,
    a_deadline_can_be_extended,
    join_waits_for_every_kind_of_end,
    join_tasks_waits_for_each_task_done,
);

fn counts(queue: &Queue) -> (u64, u64) {
    queue.info().map(|info| (info.ready, info.in_flight)).unwrap()
}

fn a_claim_is_in_flight_until_it_is_acknowledged(daemon: &Daemon) {
    let (producer, consumer) = (daemon.queue(), daemon.queue());
    warm_up(&producer, &consumer, by_claim);
    fill(&producer, 0..10);
    assert_eq!(counts(&producer), (10, 0));
    let claims: Vec<_> = (0..6).map(|_| consumer.claim().unwrap()).collect();
    assert_eq!((numbers(&claims), counts(&producer)), (range(0..6), (4, 6)));
    Claim::ack_many(claims).unwrap();
    assert_eq!(counts(&producer), (4, 0));
    assert_eq!(drain(&consumer), range(6..10));
}

fn a_released_claim_returns_to_its_place_as_no_attempt(daemon: &Daemon) {
    let queue = daemon.queue_with(Settings::new().max_attempts(1));
    warm_up(&queue, &queue, by_claim);
    fill(&queue, 3..9);
    for order in [[0, 1, 2], [2, 1, 0], [1, 2, 0]] {
        let mut claims = [(); 3].map(|()| queue.claim().ok());
        let seen: Vec<_> = claims.iter().flatten().map(|it| (number(it), it.attempt())).collect();
        assert_eq!(seen, [(3, 1), (4, 1), (5, 1)]);
        order.into_iter().for_each(|at| claims[at].take().unwrap().release().unwrap());
    }
    assert_eq!(drain(&queue), range(3..9));
}

fn a_dropped_claim_is_retried(daemon: &Daemon) {
    let queue = daemon.queue();
    warm_up(&queue, &queue, by_claim);
    fill(&queue, 4..7);
    for attempt in 1..4 {
        let claim = queue.claim().unwrap();
        assert_eq!((number(&claim), claim.attempt()), (4, attempt));
    }
    assert_eq!(drain(&queue), range(4..7));
    assert_eq!(queue.info().unwrap().totals.retried, 3);
}

fn a_retry_can_wait(daemon: &Daemon) {
    let queue = daemon.queue();
    fill(&queue, 0..2);
    queue.claim().unwrap().retry_after(NEVER).unwrap();
    let started = Instant::now();
    queue.claim().unwrap().retry_after(BRIEF).unwrap();
    let claim = queue.claim().unwrap();
    assert!(started.elapsed() >= BRIEF);
    assert_eq!((number(&claim), claim.attempt()), (1, 2));
    fails(Empty, queue.try_claim());
    assert_eq!((queue.info().unwrap().delayed, queue.len().unwrap()), (1, 1));
}

fn the_last_attempt_leaves_a_dead_letter_that_can_be_requeued(daemon: &Daemon) {
    let queue = daemon.queue();
    queue.put(Envelope::new().header("user", "ada").wrap(item(4))).unwrap();
    for attempt in 1..=5 {
        let (claim, reason) = (queue.try_claim().unwrap(), format!("failure {attempt}"));
        assert_eq!(claim.attempt(), attempt);
        claim.settle(Outcome::Retry { delay: Duration::ZERO, reason: &reason }).unwrap();
    }
    fails(Empty, queue.try_claim());
    assert_eq!(queue.info().unwrap().totals.dead_lettered, 1);

    let dead = daemon.client().existing_queue("q.dead").unwrap();
    assert_eq!(dead.handle(), queue.dead_letters().unwrap().handle());
    let letter = dead.peek(9).unwrap().pop().unwrap();
    let headers = ["user", "brokerd-reason", "brokerd-attempts"].map(|name| letter.header(name));
    assert_eq!((number(&letter), headers), (4, ["ada", "failure 5", "5"].map(Some)));

    assert_eq!((queue.requeue(None).unwrap(), dead.len().unwrap()), (1, 0));
    let claim = queue.try_claim().unwrap();
    assert_eq!((number(&claim), claim.attempt(), claim.header("user")), (4, 1, Some("ada")));
}

fn a_rejected_message_is_a_dead_letter_at_once(daemon: &Daemon) {
    let queue = daemon.client().anonymous_queue(&Settings::new()).unwrap();
    fill(&queue, 2..5);
    let long = "€".repeat(1000);
    for reason in ["bad", "", &long] {
        queue.claim().unwrap().reject(reason).unwrap();
    }
    assert_eq!(queue.requeue(Some(1)).unwrap(), 1);
    assert_eq!(drain(&queue), [2]);
    let letters = queue.dead_letters().unwrap().get_many(9).unwrap();
    assert_eq!(numbers(&letters), [3, 4]);
    assert_eq!(letters[1].header("brokerd-reason"), Some(&*"€".repeat(341)));
}

fn a_full_queue_of_dead_letters_loses_nothing(daemon: &Daemon) {
    let dead = daemon.client().queue_with("q.dead", &Settings::new().max_items(2)).unwrap();
    let queue = daemon.queue();
    fill(&queue, 0..6);
    (0..6).for_each(|_| queue.claim().unwrap().reject("bad").unwrap());
    assert_eq!(drain(&dead), range(0..6));
}

fn a_closed_client_loses_an_attempt_only_on_what_it_took(daemon: &Daemon) {
    let (producer, consumer) = (daemon.queue(), daemon.queue());
    warm_up(&producer, &consumer, by_claim);
    fill(&producer, 4..10);
    let claim = consumer.claim().unwrap();
    consumer.client().close();
    wait_until("the claim is back", || counts(&producer) == (6, 0));
    let mut again = producer.get_many(Batch::exactly(6)).unwrap();
    assert_eq!(numbers(&again), range(4..10));
    assert_eq!(again.iter().map(|it| it.attempt()).collect::<Vec<_>>(), [2, 1, 1, 1, 1, 1]);
    again[0].make_mut().fill(0);
    assert_eq!(number(&claim), 4);
    fails(Disconnected, claim.ack());
}

fn a_late_ack_is_refused_and_the_view_stays_valid(daemon: &Daemon) {
    let (slow, quick) = (daemon.queue().with_claim_deadline(BRIEF), daemon.queue());
    quick.put(item(4)).unwrap();
    let (view, mut lease) = slow.claim().unwrap().into_parts();
    let mut second = quick.get().unwrap();
    assert_eq!(second.attempt(), 2);
    second.make_mut().fill(0);
    drop(second);
    (0..50).for_each(|_| quick.put([0xff; LARGE]).unwrap());
    fails(ClaimExpired, lease.extend(NEVER));
    fails(ClaimExpired, lease.settle(Outcome::Ack));
    assert_eq!(number(view), 4);
}

fn a_deadline_can_be_extended(daemon: &Daemon) {
    let (queue, other) = (daemon.queue(), daemon.queue());
    fill(&queue, 0..1);
    // On a busy machine the first deadline can pass before the extension; then try a longer one.
    let mut deadline = BRIEF;
    let mut claim = loop {
        let mut claim = queue.with_claim_deadline(deadline).claim().unwrap();
        match claim.extend(NEVER) {
            Ok(()) => break claim,
            late => drop(fails(ClaimExpired, late)),
        }
        deadline *= 4;
    };
    fails(Empty, other.claim_timeout(2 * deadline));
    claim.extend(BRIEF).unwrap();
    other.claim().unwrap().ack().unwrap();
    fails(ClaimExpired, claim.ack());
}

fn join_waits_for_every_kind_of_end(daemon: &Daemon) {
    let (producer, consumer) = (daemon.queue(), daemon.queue());
    warm_up(&producer, &consumer, by_claim);
    producer.try_join().unwrap();
    let endings: [fn(&Queue); 4] = [
        by_get,
        by_claim,
        |queue| queue.claim().unwrap().reject("bad").unwrap(),
        |queue| assert_eq!(queue.purge().unwrap(), 1),
    ];
    for end in endings {
        fill(&producer, 0..1);
        fails(TimedOut, producer.try_join());
        thread::scope(|scope| {
            let joining = scope.spawn(|| producer.join().unwrap());
            fails(TimedOut, producer.join_timeout(BRIEF));
            assert!(!joining.is_finished());
            end(&consumer);
        });
    }
    producer.put(Envelope::new().ttl(BRIEF).wrap(b"")).unwrap();
    producer.join().unwrap();

    fill(&producer, 0..1);
    let _claim = consumer.claim().unwrap();
    fails(TimedOut, producer.try_join());
}

fn join_tasks_waits_for_each_task_done(daemon: &Daemon) {
    let queue = daemon.queue();
    fill(&queue, 0..30);
    (0..30).for_each(|_| by_get(&queue));
    (0..29).for_each(|_| queue.task_done().unwrap());
    queue.try_join().unwrap();
    fails(TimedOut, queue.try_join_tasks());
    queue.task_done().unwrap();
    queue.try_join_tasks().unwrap();
    fails(Invalid, queue.task_done());
}

fn an_id_lasts_through_retries(daemon: &Daemon) {
    let queue = daemon.queue();
    queue.put(b"again").unwrap();
    let id = daemon.queue().claim().unwrap().id();
    for outcome in [Outcome::Release, Outcome::Retry { delay: BRIEF, reason: "" }, Outcome::Ack] {
        let claim = queue.claim().unwrap();
        assert_eq!(claim.id(), id);
        claim.settle(outcome).unwrap();
    }
}

fn an_id_never_names_another_message(daemon: &Daemon) {
    let mut ids = HashSet::new();
    let mut claim_new = |queue: &Queue| {
        let claim = queue.claim().unwrap();
        assert!(ids.insert(claim.id().to_string()), "{} came twice", claim.id());
        claim
    };
    for daemon in [daemon, &Daemon::start()] {
        let queue = daemon.queue();
        queue.put(b"same").unwrap();
        claim_new(&queue).reject("").unwrap();
        claim_new(&queue.dead_letters().unwrap()).release().unwrap();
        assert_eq!(queue.requeue(None).unwrap(), 1);
        claim_new(&queue).ack().unwrap();

        let topic = queue.client().topic("news").unwrap();
        let subscriptions = [(); 2].map(|()| topic.subscribe(&Settings::new()).unwrap());
        topic.publish(b"same").unwrap();
        subscriptions.iter().for_each(|subscription| claim_new(subscription).ack().unwrap());
    }
}
