//! Shutdown, registered producers and epochs.

use crate::kit::*;

on_both_transports!(
    after_a_shutdown_puts_fail_and_gets_drain,
    a_shutdown_wakes_every_waiter,
    the_end_waits_for_claims_and_delays,
    an_immediate_shutdown_frees_the_backlog,
    a_put_that_races_a_shutdown_fails_or_arrives,
    a_deleted_queue_frees_its_name,
    the_last_producer_to_finish_ends_the_queue,
    the_end_waits_for_producers_that_start_late,
    a_lost_producer_is_reported_after_its_messages,
    every_consumer_sees_an_epoch_end_once,
    an_epoch_ends_only_when_its_claims_have,
    epochs_of_several_producers_never_mix,
    a_consumer_that_waits_at_a_direct_ring_hears_of_every_end,
);

fn after_a_shutdown_puts_fail_and_gets_drain(daemon: &Daemon) {
    let (producer, consumer) = (daemon.queue(), daemon.queue());
    warm_up(&producer, &consumer, by_get);
    fill(&producer, 0..10);
    daemon.queue().shutdown().unwrap();
    fails(ShutDown, producer.put(item(0)));
    fails(ShutDown, producer.put(item(4)));
    fails(ShutDown, producer.put_many([item(4)]));
    assert_eq!(drain_until(ShutDown, &consumer), range(0..10));
    fails(ShutDown, consumer.try_claim());
    producer.shutdown().unwrap();
}

fn a_shutdown_wakes_every_waiter(daemon: &Daemon) {
    let empty = daemon.queue();
    let full = daemon.client().queue_with("full", &Settings::new().max_items(1)).unwrap();
    fill(&full, 0..1);
    thread::scope(|scope| {
        scope.spawn(|| fails(ShutDown, daemon.queue().get()));
        scope.spawn(|| fails(ShutDown, empty.claim()));
        scope.spawn(|| fails(ShutDown, empty.get_many(Batch::exactly(3))));
        scope.spawn(|| fails(ShutDown, full.put(item(4))));
        await_consumers(&empty, 3);
        await_producers(&full, 1);
        empty.shutdown().unwrap();
        full.shutdown().unwrap();
    });
    assert_eq!(drain_until(ShutDown, &full), [0]);
}

fn the_end_waits_for_claims_and_delays(daemon: &Daemon) {
    let (first, second) = (daemon.queue(), daemon.queue());
    fill(&first, 0..1);
    let claim = first.claim().unwrap();
    first.shutdown().unwrap();
    fails(Empty, second.try_claim());
    claim.retry_after(BRIEF).unwrap();
    let claim = second.claim().unwrap();
    thread::scope(|scope| {
        scope.spawn(|| fails(ShutDown, first.claim()));
        await_consumers(&second, 1);
        claim.ack().unwrap();
    });
}

fn an_immediate_shutdown_frees_the_backlog(daemon: &Daemon) {
    let (producer, consumer) = (daemon.queue(), daemon.queue());
    warm_up(&producer, &consumer, by_get);
    fill(&producer, 0..20);
    producer.put(Envelope::new().delay(NEVER).wrap(item(4))).unwrap();
    by_get(&consumer);
    producer.shutdown_immediately().unwrap();
    fails(ShutDown, consumer.get());
    assert_eq!(producer.info().unwrap().totals.dropped, 20);
    producer.try_join().unwrap();
    daemon.assert_drains();
}

fn a_put_that_races_a_shutdown_fails_or_arrives(daemon: &Daemon) {
    let clients = [(); 3].map(|()| daemon.client());
    for round in 0..30 {
        let [producer, consumer, closer] =
            clients.each_ref().map(|client| client.queue(&format!("q{round}")).unwrap());
        thread::scope(|scope| {
            let sent = scope.spawn(|| (0..).find(|&next| producer.put(item(next)).is_err()));
            let received = scope.spawn(|| drain_until(ShutDown, &consumer));
            wait_until("the stream runs", || closer.info().unwrap().totals.put > round);
            closer.shutdown().unwrap();
            assert_eq!(received.join().unwrap(), range(0..sent.join().unwrap().unwrap()));
        });
    }
}

fn a_deleted_queue_frees_its_name(daemon: &Daemon) {
    let old = daemon.queue_with(Settings::new().max_items(9));
    fill(&old, 0..5);
    daemon.queue().delete().unwrap();
    fails(NotFound, old.client().existing_queue("q"));
    let new = daemon.queue_with(Settings::new().max_items(1));
    fails(ShutDown, old.put(item(0)));
    fails(ShutDown, old.get());
    fails(Empty, new.try_get());
}

fn the_last_producer_to_finish_ends_the_queue(daemon: &Daemon) {
    let (source, consumer) = (daemon.queue(), daemon.queue());
    let [first, second] = [(); 2].map(|()| source.producer().unwrap());
    fill(&source, 0..3);
    first.finish().unwrap();
    assert_eq!((drain(&consumer), consumer.info().unwrap().producers), (range(0..3), 1));
    fill(&source, 3..6);
    second.finish().unwrap();
    assert_eq!(drain_until(ShutDown, &consumer), range(3..6));
    fails(ShutDown, source.producer());
}

fn the_end_waits_for_producers_that_start_late(daemon: &Daemon) {
    let queue = daemon.queue_with(Settings::new().producers(2));
    queue.producer().unwrap().finish().unwrap();
    fails(Empty, queue.try_get());
    queue.producer().unwrap().finish().unwrap();
    fails(ShutDown, queue.try_get());
}

fn a_lost_producer_is_reported_after_its_messages(daemon: &Daemon) {
    let (source, consumer, other) = (daemon.queue(), daemon.queue(), daemon.queue());
    let [failing, dropped, good] = [(); 3].map(|()| source.producer().unwrap());
    fill(&source, 0..3);
    failing.fail("the disk is gone").unwrap();
    fill(&source, 3..6);
    drop(dropped);
    fill(&source, 6..9);
    good.finish().unwrap();

    (0..3).for_each(|next| assert_eq!(number(consumer.get().unwrap()), next));
    mentions(fails(ProducerLost, consumer.get()), &["the disk is gone"]);
    assert_eq!(drain_until(ProducerLost, &consumer), range(3..6));
    assert_eq!(drain_until(ProducerLost, &consumer), range(6..9));
    for _ in 0..4 {
        fails(ProducerLost, other.get());
    }
}

fn every_consumer_sees_an_epoch_end_once(daemon: &Daemon) {
    let (producer, consumer, idle) = (daemon.queue(), daemon.queue(), daemon.queue());
    warm_up(&producer, &consumer, by_get);
    for epoch in [0..10, 10..10, 10..20] {
        fill(&producer, epoch);
        producer.end_epoch().unwrap();
    }
    fill(&producer, 20..25);
    for epoch in [0..10, 10..10, 10..20] {
        assert_eq!(drain_until(EpochEnd, &consumer), range(epoch));
    }
    for _ in 0..3 {
        fails(EpochEnd, idle.try_get());
    }
    assert_eq!((drain(&idle), drain(&consumer)), (range(20..25), vec![]));
}

fn an_epoch_ends_only_when_its_claims_have(daemon: &Daemon) {
    let (first, second) = (daemon.queue(), daemon.queue());
    fill(&first, 0..1);
    first.end_epoch().unwrap();
    fill(&first, 1..2);
    let claim = first.claim().unwrap();
    fails(Empty, second.try_get());
    claim.retry().unwrap();
    assert_eq!(drain_until(EpochEnd, &second), [0]);
    assert_eq!(drain(&second), [1]);
}

fn epochs_of_several_producers_never_mix(daemon: &Daemon) {
    let settings = Settings::new().max_items(16).producers(3);
    let consumers = [(); 3].map(|()| daemon.queue_with(settings.clone()));
    let sources = [0, 100, 200].map(|base| (base, daemon.queue()));
    let sources = sources.map(|(base, queue)| (base, queue.producer().unwrap(), queue));
    thread::scope(|scope| {
        for (base, producer, queue) in sources {
            scope.spawn(move || {
                for start in [base, base + 300, base + 600] {
                    fill(&queue, start..start + 100);
                    producer.end_epoch().unwrap();
                }
                producer.finish().unwrap();
            });
        }
        let consume = |queue| {
            let epochs = [(); 3].map(|()| drain_until(EpochEnd, queue));
            fails(ShutDown, queue.get());
            epochs
        };
        let seen = consumers.each_ref().map(|queue| scope.spawn(move || consume(queue)));
        let seen = seen.map(|consumer| consumer.join().unwrap());
        for (epoch, start) in [0, 300, 600].into_iter().enumerate() {
            let all = seen.iter().flat_map(|epochs| epochs[epoch].clone()).collect();
            assert_eq!(sorted(all), range(start..start + 300));
        }
    });
}

fn a_consumer_that_waits_at_a_direct_ring_hears_of_every_end(daemon: &Daemon) {
    let (producer, consumer) = (daemon.queue(), daemon.queue());
    let [lost, last] = [(); 2].map(|()| producer.producer().unwrap());
    let endings: [(_, Box<dyn FnOnce() -> _>); 3] = [
        (EpochEnd, Box::new(|| producer.end_epoch())),
        (ProducerLost, Box::new(|| lost.fail("no disk"))),
        (ProducerLost, Box::new(|| last.finish())),
    ];
    for (kind, end) in endings {
        warm_up(&producer, &consumer, by_get);
        thread::scope(|scope| {
            scope.spawn(|| fails(kind, consumer.get()));
            await_consumers(&producer, 1);
            end().unwrap();
        });
    }
}
