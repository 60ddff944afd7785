//! An operation that has returned is seen by any that begins later, in any process.

use std::process::Command;

use rustix::process::Signal;

use crate::kit::*;

on_both_transports!(
    puts_that_alternate_between_processes_keep_their_order,
    a_sentinel_comes_after_everything_that_was_put,
    the_length_is_exact_after_another_process_acts,
    a_stopped_daemon_keeps_the_order_too,
    clients_in_other_time_and_pid_namespaces_keep_the_order,
);

/// Does as it is told, and says when the call has returned.
#[test]
#[ignore = "a role for child processes"]
fn puppet() {
    play(|client, mut line| {
        let queue = client.queue("q").unwrap();
        loop {
            let order = line.hear();
            match order.split(' ').collect::<Vec<_>>()[..] {
                ["put", start, end] => fill(&queue, start.parse().unwrap()..end.parse().unwrap()),
                ["get"] => by_get(&queue),
                _ => panic!("cannot {order}"),
            }
            line.say("done");
        }
    });
}

fn puts_that_alternate_between_processes_keep_their_order(daemon: &Daemon) {
    let mut puppets = [(); 3].map(|()| daemon.cast(puppet));
    for next in 0..1000 {
        let line = &mut puppets[next * next / 7 % 3].line;
        line.say(format!("put {next} {}", next + 1));
        line.expect("done");
    }
    assert_eq!(drain(&daemon.queue()), range(0..1000));
}

fn a_sentinel_comes_after_everything_that_was_put(daemon: &Daemon) {
    let (queue, mut puppets) = (daemon.queue(), [(); 3].map(|()| daemon.cast(puppet)));
    for _ in 0..5 {
        for (puppet, start) in puppets.iter_mut().zip([0, 300, 600]) {
            puppet.line.say(format!("put {start} {}", start + 300));
        }
        puppets.iter_mut().for_each(|puppet| puppet.line.expect("done"));
        queue.put(item(900)).unwrap();
        let mut received = numbers(queue.try_get_many(1000).unwrap());
        assert_eq!(received.pop(), Some(900));
        assert_eq!(sorted(received), range(0..900));
    }
}

fn the_length_is_exact_after_another_process_acts(daemon: &Daemon) {
    let (queue, mut puppets) = (daemon.queue(), [(); 2].map(|()| daemon.cast(puppet)));
    for round in 0..300 {
        for (puppet, order, len) in [(0, "put 3 5", round + 2), (1, "get", round + 1)] {
            puppets[puppet].line.say(order);
            puppets[puppet].line.expect("done");
            assert_eq!(queue.len().unwrap(), len);
        }
    }
}

/// With the daemon stopped, puts on credit pile up in two rings, and only their stamps order them.
fn a_stopped_daemon_keeps_the_order_too(daemon: &Daemon) {
    let producers = [(); 2].map(|()| daemon.queue());
    (0..40).for_each(|next| producers[next % 2].put(item(0)).unwrap());
    producers[0].purge().unwrap();
    let small = range(0..100).into_iter().filter(|number| number % 5 != 4);
    daemon.process.pause();
    thread::scope(|scope| {
        let puts = scope.spawn(|| {
            small.clone().for_each(|next| producers[next as usize % 2].put(item(next)).unwrap());
        });
        // Clients without credit have to wait for the daemon.
        let stopped = Instant::now();
        wait_until("they end or stall", || puts.is_finished() || stopped.elapsed() > 5 * BRIEF);
        daemon.process.signal(Signal::CONT);
    });
    assert_eq!(drain(&producers[0]), small.collect::<Vec<_>>());
}

/// The daemon is stopped during the handshakes, so they tell little about the clocks' difference.
fn clients_in_other_time_and_pid_namespaces_keep_the_order(daemon: &Daemon) {
    let unshare = |shift| ["unshare", "-cpT", "--kill-child", "--monotonic", shift];
    if !Command::new("env").args(unshare("1")).arg("true").status().unwrap().success() {
        return eprintln!("skipped: this user may not make namespaces");
    }
    daemon.process.pause();
    let mut puppets = [&unshare("1000")[..], &unshare("-1"), &[]]
        .map(|launcher| daemon.cast_through(launcher, puppet));
    thread::sleep(10 * BRIEF);
    daemon.process.signal(Signal::CONT);

    let mut put = |puppet: usize, number: u32| {
        puppets[puppet].line.say(format!("put {number} {}", number + 1));
        puppets[puppet].line.expect("done");
    };
    (0..60).for_each(|next| put(next % 3, 0));
    let queue = daemon.queue();
    queue.purge().unwrap();
    let small: Vec<u32> = (0..30).map(|next| 5 * next).collect();
    daemon.process.pause();
    thread::scope(|scope| {
        let puts = scope.spawn(|| small.iter().for_each(|&next| put(next as usize % 3, next)));
        let stopped = Instant::now();
        wait_until("they end or stall", || puts.is_finished() || stopped.elapsed() > 10 * BRIEF);
        // Past any stamp that runs ahead, which the daemon would otherwise clamp.
        thread::sleep(10 * BRIEF);
        daemon.process.signal(Signal::CONT);
    });
    assert_eq!(drain(&queue), small);
}
