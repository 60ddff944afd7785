//! A stopped client delays nobody, and keeps its views and its claims.

use crate::kit::*;

/// Streams until it has credit, spare blocks and a direct ring, and then sits on a message and a claim.
#[test]
#[ignore = "a role for child processes"]
fn hoarder() {
    play(|client, mut line| {
        let queue = client.queue("q").unwrap();
        for next in 0..100 {
            queue.put(item(next)).unwrap();
            queue.get().unwrap();
        }
        (0..2).for_each(|_| queue.put(item(6)).unwrap());
        let (claim, message) = (queue.claim().unwrap(), queue.get().unwrap());
        line.say("ready");
        line.expect("look");
        assert_eq!((number(&message), number(&claim)), (6, 6));
        claim.ack().unwrap();
        fails(Full, queue.try_put(item(0)));
        assert_eq!(number(&queue.get().unwrap()), 1000);
    });
}

#[test]
fn others_use_all_that_a_stopped_client_was_given_ahead() {
    let daemon = Daemon::with_arena("8MiB");
    let queue = daemon.client().queue_with("q", &Settings::new().max_items(64)).unwrap();
    let mut child = daemon.cast(hoarder);
    child.line.expect("ready");
    child.process.pause();

    for start in (0..960).step_by(64) {
        (start..start + 64).for_each(|next| queue.try_put(item(next)).unwrap());
        (start..start + 64).for_each(|next| assert_eq!(number(&queue.try_get().unwrap()), next));
    }
    queue.client().try_create_object(7 * MIB).unwrap().fill(0xff);
    assert_eq!(queue.info().unwrap().in_flight, 1);

    (1000..1064).for_each(|next| queue.try_put(item(next)).unwrap());
    child.process.signal(Signal::CONT);
    child.line.say("look");
    child.finish();
}

#[test]
#[ignore = "a role for child processes"]
fn waiter() {
    play(|client, mut line| line.say(number(&client.queue("q").unwrap().get().unwrap())));
}

#[test]
fn a_stopped_waiter_holds_up_no_message() {
    let daemon = Daemon::start();
    let queue = daemon.client().queue("q").unwrap();
    let mut child = daemon.cast(waiter);
    wait_until("it waits", || queue.info().unwrap().waiting_consumers == 1);
    child.process.pause();
    for next in 0..20 {
        queue.put(item(next)).unwrap();
        assert_eq!(number(&queue.get().unwrap()), next);
    }
    queue.put(item(20)).unwrap();
    child.process.signal(Signal::CONT);
    child.line.expect("20");
}

/// Puts and gets without end. The batches are larger than a ring, so it can stop inside a frame.
#[test]
#[ignore = "a role for child processes"]
fn churner() {
    play(|client, mut line| {
        let queue = client.queue("churn").unwrap();
        line.say("ready");
        loop {
            queue.put_many(vec![[7; 500]; 700]).unwrap();
            (0..700).for_each(|_| assert_eq!(*queue.get().unwrap(), [7; 500]));
        }
    });
}

#[test]
fn a_client_that_stops_at_any_point_delays_nobody() {
    let (daemon, mut dice) = (Daemon::start(), Dice(4));
    let queue = daemon.client().queue("churn").unwrap();
    let mut child = daemon.cast(churner);
    child.line.expect("ready");
    for _ in 0..50 {
        thread::sleep(Duration::from_micros(dice.below(2000) as u64));
        child.process.pause();
        assert!(queue.len().unwrap() <= 700);
        assert_serves(&daemon);
        child.process.signal(Signal::CONT);
    }
    let done = queue.info().unwrap().totals.done;
    wait_until("it goes on", || queue.info().unwrap().totals.done > done + 700);
}

/// Enough that a wait which doubled with each of them would never end.
const CROWD: u64 = 32;

#[test]
#[ignore = "a role for child processes"]
fn crowd() {
    play(|client, _| {
        let queues = (0..CROWD).map(|_| Client::connect(client.socket()).unwrap().queue("q"));
        thread::scope(|scope| {
            queues.for_each(|queue| drop(scope.spawn(|| queue.unwrap().get().is_ok())));
        });
    });
}

#[test]
fn many_stopped_waiters_hold_up_no_message() {
    let daemon = Daemon::start();
    let queue = daemon.client().queue("q").unwrap();
    let child = daemon.cast(crowd);
    wait_until("they wait", || queue.info().unwrap().waiting_consumers == CROWD);
    child.process.pause();
    queue.put(item(0)).unwrap();
    assert_eq!(number(&queue.get_timeout(DEADLINE).unwrap()), 0);
}
