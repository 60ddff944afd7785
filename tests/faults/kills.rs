//! `kill -9` of producers and consumers at random points, hundreds of times.

use brokerd_client::{Batch, Claim};

use crate::kit::*;

const ROUNDS: usize = 120;

/// Lets a child run for a random time, kills it, and waits until the daemon knows.
fn kill_at_random(mut child: Child, dice: &mut Dice, client: &Client) {
    child.line.expect("ready");
    thread::sleep(Duration::from_micros(dice.below(3000) as u64));
    child.process.kill();
    await_clients(client, 1);
}

/// Puts items from 0 on in every way there is, and notes how many have returned.
#[test]
#[ignore = "a role for child processes"]
fn producer() {
    play(|client, mut line| {
        let (queue, mut diary) = (client.queue(&line.hear()).unwrap(), Diary::begin());
        line.say("ready");
        for start in (0..).step_by(12) {
            for next in start..start + 8 {
                queue.put(item(next)).unwrap();
                diary.note(next + 1);
            }
            let mut loan = queue.loan(item(start + 8).len()).unwrap();
            loan.copy_from_slice(&item(start + 8));
            loan.send().unwrap();
            diary.note(start + 9);
            queue.put_many((start + 9..start + 12).map(item)).unwrap();
            diary.note(start + 12);
        }
    });
}

#[test]
fn every_put_that_returned_survives_its_producer() {
    let (mut daemon, mut dice, mut total) = (Daemon::start(), Dice(1), 0);
    let client = daemon.client();
    for round in 0..ROUNDS {
        daemon.socket_only = round % 4 == 3;
        let bound = [4, 64, 1000][round % 3];
        let queue =
            client.queue_with(&format!("q{round}"), &Settings::new().max_items(bound)).unwrap();
        let mut child = daemon.cast(producer);
        child.line.say(queue.name().unwrap());
        let received = thread::scope(|scope| {
            let consumer = scope.spawn(|| {
                let ended = |&next: &u32| match queue.get() {
                    Ok(message) => (assert_eq!(number(&message), next), false).1,
                    end => (fails(ShutDown, end), true).1,
                };
                (0..).find(ended).unwrap()
            });
            kill_at_random(child, &mut dice, &client);
            queue.shutdown().unwrap();
            consumer.join().unwrap()
        });
        let returned = Diary::read(&daemon).pop().unwrap_or(0);
        assert!((returned..=returned + 3).contains(&received), "{received} of {returned}");
        total += received;
    }
    assert!(total > ROUNDS as u32, "the producers were killed before they did anything");
    daemon.assert_drains();
}

/// Claims singly and in threes. It notes each number when it has it, and again after the ack.
#[test]
#[ignore = "a role for child processes"]
fn claimer() {
    play(|client, mut line| {
        let (queue, mut diary) = (client.queue("q").unwrap(), Diary::begin());
        line.say("ready");
        for count in [1, 1, 1, 1, 3].into_iter().cycle() {
            let claims = queue.claim_many(count).unwrap();
            let numbers: Vec<_> = claims.iter().map(|claim| number(claim)).collect();
            numbers.iter().for_each(|&number| diary.note(number));
            Claim::ack_many(claims).unwrap();
            numbers.iter().for_each(|&number| diary.note(number));
        }
    });
}

/// Notes each number that it gets, and scribbles on the payload, which is its own.
#[test]
#[ignore = "a role for child processes"]
fn getter() {
    play(|client, mut line| {
        let (queue, mut diary) = (client.queue("q").unwrap(), Diary::begin());
        line.say("ready");
        loop {
            let mut message = queue.get().unwrap();
            diary.note(number(&message));
            message.make_mut().fill(0xff);
        }
    });
}

const BACKLOG: u32 = 300;

/// Kills a consumer of a backlog, and gives `check` its diary and the attempts of what is left.
fn kill_consumers(role: impl Fn() + Copy, check: fn(&[u32], &[u32])) {
    let (mut daemon, mut dice, mut interrupted) = (Daemon::start(), Dice(2), 0);
    let queue = daemon.client().queue("q").unwrap();
    for round in 0..ROUNDS {
        daemon.socket_only = round % 4 == 3;
        queue.put_many((0..BACKLOG).map(item)).unwrap();
        kill_at_random(daemon.cast(role), &mut dice, &queue.client());
        let rest = match queue.try_get_many(Batch::up_to(1000)) {
            Ok(rest) => rest,
            empty => (fails(Empty, empty), Vec::new()).1,
        };
        let expected = BACKLOG - rest.len() as u32..BACKLOG;
        assert!(rest.iter().map(|message| number(message)).eq(expected), "round {round}");
        let attempts: Vec<_> = rest.iter().map(|message| message.attempt()).collect();
        check(&Diary::read(&daemon), &attempts);
        queue.try_join().unwrap();
        interrupted += usize::from((1..BACKLOG as usize).contains(&rest.len()));
    }
    assert!(interrupted > 0, "no consumer was killed in the middle of its work");
    daemon.assert_drains();
}

#[test]
fn what_a_killed_consumer_had_claimed_is_redelivered() {
    kill_consumers(claimer, |diary, attempts| {
        let notes = |number| diary.iter().filter(|&&noted| noted == number).count();
        let first_left = BACKLOG - attempts.len() as u32;
        assert!((0..first_left).all(|gone| notes(gone) > 0), "a message was lost unseen");
        for (left, &attempt) in (first_left..).zip(attempts) {
            assert!(notes(left) < 2, "{left} came back after its ack");
            assert!(notes(left) == 0 || attempt == 2, "the attempt on {left} did not count");
            assert!(left < first_left + 3 || attempt == 1, "{left} was never taken");
        }
    });
}

#[test]
fn a_killed_getter_loses_at_most_the_message_in_its_hands() {
    kill_consumers(getter, |diary, attempts| {
        let accounted = diary.len() + attempts.len();
        assert!((BACKLOG as usize - 1..=BACKLOG as usize).contains(&accounted), "{accounted}");
    });
}

#[test]
#[ignore = "a role for child processes"]
fn registered_producer() {
    play(|client, mut line| {
        let queue = client.queue("q").unwrap();
        let _producer = queue.producer().unwrap();
        (0..100).for_each(|next| queue.put(item(next)).unwrap());
        let _unsent = (queue.loan(MIB).unwrap(), client.put_object(item(6)).unwrap());
        line.say("ready");
        line.hear();
    });
}

#[test]
fn a_killed_producer_is_lost_after_its_messages() {
    let daemon = Daemon::start();
    let queue = daemon.client().queue("q").unwrap();
    kill_at_random(daemon.cast(registered_producer), &mut Dice(3), &queue.client());
    (0..100).for_each(|next| assert_eq!(number(&queue.get().unwrap()), next));
    (0..2).for_each(|_| drop(fails(ProducerLost, queue.get())));
    daemon.assert_drains();
}
