//! Many threads on one client, and competing consumers.

use crate::kit::*;

on_both_transports!(
    a_blocked_get_never_blocks_a_put,
    threads_share_one_client,
    competing_clients_get_each_message_once,
    a_second_consumer_gets_what_was_on_offer_to_the_first,
    timeouts_that_race_with_puts_lose_nothing,
    closing_wakes_every_thread,
    a_waiter_outlasts_another_handle_on_its_queue,
    a_crowd_that_mixes_every_call_loses_nothing,
    a_thread_that_waits_for_a_reply_sleeps_through_other_news,
);

fn a_blocked_get_never_blocks_a_put(daemon: &Daemon) {
    let pings = daemon.queue();
    let pongs = pings.client().queue("pongs").unwrap();
    thread::scope(|scope| {
        scope.spawn(|| (0..1000).for_each(|_| pongs.put(pings.get().unwrap()).unwrap()));
        await_consumers(&pings, 1);
        for next in 0..1000 {
            pings.put(item(next)).unwrap();
            assert_eq!(number(pongs.get().unwrap()), next);
        }
    });
}

fn a_thread_that_waits_for_a_reply_sleeps_through_other_news(daemon: &Daemon) {
    let client = daemon.client();
    let promises = [(); 20].map(|()| client.promise().unwrap());
    let asleep = std::sync::Barrier::new(promises.len() + 1);
    thread::scope(|scope| {
        let (client, asleep) = (&client, &asleep);
        let waiters = promises.each_ref().map(|promise| {
            let reference = promise.reference();
            scope.spawn(move || {
                let mut sleeps = 0;
                let value = client.block_on_with(reference.get_async(None), |sleep| {
                    if sleeps == 0 {
                        asleep.wait();
                    }
                    sleeps += 1;
                    sleep(DEADLINE);
                    Ok::<(), ()>(())
                });
                (number(value.unwrap().unwrap()), sleeps)
            })
        });
        asleep.wait();
        (0..1000).for_each(|_| drop(client.status().unwrap()));
        promises.into_iter().for_each(|promise| promise.fulfil(item(7)).unwrap());
        for (value, sleeps) in waiters.map(|waiter| waiter.join().unwrap()) {
            assert!(value == 7 && sleeps < 100, "{value} after {sleeps} sleeps");
        }
    });
}

/// Four producers and four consumers, of which two get and two claim.
fn crowd(open: impl Fn() -> Queue + Sync) {
    let consume = |claims: bool| {
        let (queue, mut taken) = (open(), Vec::new());
        while claims && let Ok(claim) = queue.claim() {
            taken.push(number(&claim));
            claim.ack().unwrap();
        }
        taken.extend(drain_until(ShutDown, &queue));
        taken
    };
    let taken = thread::scope(|scope| {
        let (open, consume) = (&open, &consume);
        let consumers =
            [true, true, false, false].map(|claims| scope.spawn(move || consume(claims)));
        let producers =
            [0, 500, 1000, 1500].map(|at| scope.spawn(move || fill(&open(), at..at + 500)));
        producers.into_iter().for_each(|producer| producer.join().unwrap());
        open().shutdown().unwrap();
        consumers.map(|consumer| consumer.join().unwrap())
    });
    for (numbers, producer) in
        taken.iter().flat_map(|it| (0..4).map(move |producer| (it, producer)))
    {
        assert!(numbers.iter().filter(|&number| number / 500 == producer).is_sorted());
    }
    assert_eq!(sorted(taken.concat()), range(0..2000));
}

fn threads_share_one_client(daemon: &Daemon) {
    let queue = daemon.queue_with(Settings::new().max_items(32));
    crowd(|| queue.clone());
}

fn competing_clients_get_each_message_once(daemon: &Daemon) {
    crowd(|| daemon.queue_with(Settings::new().max_items(32)));
}

fn a_second_consumer_gets_what_was_on_offer_to_the_first(daemon: &Daemon) {
    let [producer, first, second] = [(); 3].map(|()| daemon.queue());
    warm_up(&producer, &first, by_get);
    fill(&producer, 0..100);
    assert_eq!(number(first.get().unwrap()), 0);
    assert_eq!(drain(&second), range(1..100));
    fails(Empty, first.try_get());
}

fn timeouts_that_race_with_puts_lose_nothing(daemon: &Daemon) {
    let (producer, consumer) = (daemon.queue_with(Settings::new().max_items(2)), daemon.queue());
    let blink = |turn: u32| Duration::from_micros(u64::from(turn % 8) * 20);
    thread::scope(|scope| {
        scope.spawn(|| {
            for next in 0..500 {
                while let full @ Err(_) = producer.put_timeout(item(next), blink(next)) {
                    fails(Full, full);
                }
            }
        });
        for next in 0..500 {
            let message = loop {
                match consumer.get_timeout(blink(next / 8)) {
                    Ok(message) => break message,
                    empty => drop(fails(Empty, empty)),
                }
            };
            assert_eq!(number(message), next);
        }
    });
    assert!(consumer.is_empty().unwrap());
}

fn closing_wakes_every_thread(daemon: &Daemon) {
    let queue = daemon.queue();
    thread::scope(|scope| {
        (0..4).for_each(|_| drop(scope.spawn(|| fails(Disconnected, queue.get()))));
        await_consumers(&queue, 4);
        queue.client().close();
    });
}

fn a_waiter_outlasts_another_handle_on_its_queue(daemon: &Daemon) {
    let (producer, consumer) = (daemon.queue(), daemon.queue());
    for next in 0..10 {
        warm_up(&producer, &consumer, by_get);
        thread::scope(|scope| {
            scope.spawn(|| assert_eq!(number(consumer.get().unwrap()), next));
            await_consumers(&producer, 1);
            // Dropping a handle gives back its client's credit and seat on that queue.
            drop([&producer, &consumer].map(|queue| queue.client().queue("q").unwrap()));
            producer.put(item(next)).unwrap();
        });
    }
}

fn a_crowd_that_mixes_every_call_loses_nothing(daemon: &Daemon) {
    let queue = daemon.queue_with(Settings::new().max_items(24).max_attempts(u32::MAX));
    let take = |queue: &Queue, turn: usize| match turn / 16 % 8 {
        0 => queue.get().map(|message| vec![number(message)]),
        1 => queue.get_many(5).map(numbers),
        2 => queue.get_many(Batch::exactly_or_rest(30)).map(numbers),
        3 => queue.try_get().map(|message| vec![number(message)]),
        4 => queue.claim().and_then(|claim| claim.release()).map(|()| vec![]),
        5 => queue.claim_many(3).map(|_dropped| vec![]),
        6 => queue.peek(4).map(numbers).map(|_still_queued| vec![]),
        _ => queue.claim().and_then(|claim| {
            let number = number(&claim);
            claim.ack().map(|()| vec![number])
        }),
    };
    let consume = |queue: Queue, first_turn| {
        let mut taken = Vec::new();
        for turn in first_turn.. {
            match take(&queue, turn) {
                Ok(numbers) => taken.extend(numbers),
                Err(error) if error.kind() == Empty => {}
                end => return (fails(ShutDown, end), taken).1,
            }
        }
        unreachable!()
    };
    let taken = thread::scope(|scope| {
        let consumers = [(queue.clone(), 0), (queue.clone(), 40), (daemon.queue(), 80)];
        let consumers = consumers.map(|(queue, turn)| scope.spawn(move || consume(queue, turn)));
        let singles = scope.spawn(|| fill(&daemon.queue(), 0..1500));
        (1500..3000).step_by(10).for_each(|at| queue.put_many((at..at + 10).map(item)).unwrap());
        singles.join().unwrap();
        queue.shutdown().unwrap();
        consumers.map(|consumer| consumer.join().unwrap())
    });
    assert_eq!(sorted(taken.concat()), range(0..3000));
}
