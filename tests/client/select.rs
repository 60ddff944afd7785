//! Waiting on several queues at once.

use brokerd_client::Select;

use crate::kit::*;

on_both_transports!(
    any_queue_wakes_it,
    the_queues_take_turns,
    the_queues_that_lose_a_race_lose_nothing,
    it_ends_when_every_queue_has,
    it_needs_queues_of_one_client,
);

fn open(daemon: &Daemon) -> [Queue; 3] {
    let client = daemon.client();
    ["a", "b", "c"].map(|name| client.queue(name).unwrap())
}

fn any_queue_wakes_it(daemon: &Daemon) {
    let (inlets, select) = (open(daemon), Select::new(open(daemon)).unwrap());
    fails(Empty, select.try_get());
    fails(Empty, select.get_timeout(BRIEF));
    thread::scope(|scope| {
        let taken = scope.spawn(|| select.get().unwrap());
        inlets.iter().for_each(|queue| await_consumers(queue, 1));
        fill(&inlets[2], 4..5);
        let (position, message) = taken.join().unwrap();
        assert_eq!((position, number(message)), (2, 4));
    });
    inlets.iter().for_each(|queue| await_consumers(queue, 0));
}

fn the_queues_take_turns(daemon: &Daemon) {
    let (inlets, select) = (open(daemon), Select::new(open(daemon)).unwrap());
    fill(&inlets[0], 0..300);
    (0..100).for_each(|_| assert_eq!(select.get().unwrap().0, 0));
    fill(&inlets[2], 0..1);
    assert!((0..3).any(|_| select.get().unwrap().0 == 2));
}

fn the_queues_that_lose_a_race_lose_nothing(daemon: &Daemon) {
    let (inlets, select) = (open(daemon), Select::new(open(daemon)).unwrap());
    let mut seen = [0; 3];
    thread::scope(|scope| {
        inlets.iter().for_each(|queue| drop(scope.spawn(|| fill(queue, 0..200))));
        for turn in 0..600 {
            let (position, message) = if turn < 300 {
                select.get().unwrap()
            } else {
                let (position, claim) = select.claim().unwrap();
                let (message, lease) = claim.into_parts();
                lease.settle(brokerd_client::Outcome::Ack).unwrap();
                (position, message)
            };
            assert_eq!((message.attempt(), number(&message)), (1, seen[position]));
            seen[position] += 1;
        }
    });
    inlets.iter().for_each(|queue| queue.join().unwrap());
}

fn it_ends_when_every_queue_has(daemon: &Daemon) {
    let (inlets, select) = (open(daemon), Select::new(open(daemon)).unwrap());
    inlets[..2].iter().for_each(|queue| queue.shutdown().unwrap());
    fails(Empty, select.try_get());
    inlets[2].end_epoch().unwrap();
    fill(&inlets[2], 0..1);
    inlets[2].shutdown().unwrap();
    fails(EpochEnd, select.get());
    assert_eq!(select.get().unwrap().0, 2);
    fails(ShutDown, select.get());
}

fn it_needs_queues_of_one_client(daemon: &Daemon) {
    fails(Invalid, Select::new([]));
    fails(Invalid, Select::new([daemon.queue(), daemon.queue()]));
}
