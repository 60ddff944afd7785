//! Small messages that go past the daemon keep every promise.

use std::os::unix::fs::FileExt;
use std::task::{Context, Waker};

use brokerd_client::{Encoding, Envelope, Select};
use brokerd_protocol::shared::direct_area::DIRECT_AREA_BYTES;

use crate::kit::*;
use crate::raw::Raw;

/// A payload of 4 bytes to 4 KiB that says `number` throughout.
fn small(number: u32) -> Vec<u8> {
    let len = [4, 7, 512, 513, 4096][number as usize % 5];
    number.to_le_bytes().repeat(len / 4 + 1)[..len].into()
}

#[track_caller]
fn read(payload: &[u8]) -> u32 {
    let number = u32::from_le_bytes(*payload.first_chunk().unwrap());
    assert!(payload == small(number), "message {number} is torn");
    number
}

/// How many messages [`with_direct_ring`] passes.
const WARM_UP: u64 = 100;

/// The two ends of an empty queue, which have shown that they need no daemon.
fn with_direct_ring(daemon: &Daemon, name: &str, settings: Settings) -> [Queue; 2] {
    let [producer, consumer] =
        [(); 2].map(|()| daemon.client().queue_with(name, &settings).unwrap());
    let pass = |next| {
        producer.put(small(next)).unwrap();
        assert_eq!(read(&consumer.get().unwrap()), next);
    };
    (1..WARM_UP as u32).for_each(pass);
    daemon.process.pause();
    pass(0);
    daemon.process.signal(Signal::CONT);
    [producer, consumer]
}

fn fill(queue: &Queue, numbers: std::ops::Range<u32>) {
    numbers.for_each(|next| queue.put(small(next)).unwrap());
}

fn rest_of(queue: &Queue) -> Vec<u32> {
    backlog(queue).map(|message| read(&message)).collect()
}

#[test]
fn both_ends_wake_each_other_while_the_daemon_is_stopped() {
    let daemon = Daemon::with_arena("2GiB");
    let [producer, consumer] = with_direct_ring(&daemon, "q", Settings::new());
    daemon.process.pause();
    thread::scope(|scope| {
        let (taken, receipts) = std::sync::mpsc::channel();
        let consumer = &consumer;
        scope.spawn(move || (0..2000).try_for_each(|_| taken.send(read(&consumer.get().unwrap()))));
        for next in 0..2000 {
            producer.put(small(next)).unwrap();
            assert_eq!(receipts.recv_timeout(DEADLINE), Ok(next));
        }
    });
}

#[test]
fn reports_count_what_is_in_a_direct_ring() {
    let daemon = Daemon::with_arena("2GiB");
    let [producer, consumer] = with_direct_ring(&daemon, "q", Settings::new());
    let started = Instant::now();
    fill(&producer, 0..5);
    consumer.get().unwrap();
    let (info, bytes) = (producer.info().unwrap(), 7 + 512 + 513 + 4096);
    assert_eq!((producer.len().unwrap(), info.ready, info.bytes), (4, 4, bytes));
    assert_eq!((info.totals.put, info.totals.done), (WARM_UP + 5, WARM_UP + 1));
    assert!(u128::from(info.oldest_age_us.unwrap()) < (started.elapsed() + BRIEF).as_micros());
    assert_eq!(producer.client().status().unwrap().arena.live_bytes, bytes);

    assert_eq!(consumer.peek(10).unwrap().len(), 4);
    assert_eq!(producer.info().unwrap().totals, info.totals, "closing it changes no count");
}

#[test]
fn all_else_that_is_done_with_the_queue_comes_after_what_is_in_its_direct_ring() {
    let daemon = Daemon::with_arena("2GiB");
    let ways: [fn(&Queue, &Queue) -> Vec<u32>; 7] = [
        |producer, _| {
            producer.put(Envelope::new().header("a", "b").wrap(small(3))).unwrap();
            vec![]
        },
        |producer, _| {
            producer.put_many([small(3)]).unwrap();
            vec![]
        },
        |producer, consumer| {
            fill(producer, 3..4);
            consumer.claim().unwrap().release().unwrap();
            vec![]
        },
        |producer, consumer| {
            fill(producer, 3..4);
            consumer.get_many(2).unwrap().iter().map(|message| read(message)).collect()
        },
        |producer, _| {
            fill(producer, 3..4);
            producer.shutdown().unwrap();
            fails(ShutDown, producer.put(small(4)));
            vec![]
        },
        |producer, consumer| {
            producer.end_epoch().unwrap();
            fill(producer, 3..4);
            let before = rest_of(consumer);
            assert_eq!(before.len(), 3, "the epoch ends in its place");
            before
        },
        |producer, _| {
            let plain = Client::options().socket_only(true);
            let client = plain.socket(producer.client().socket()).connect().unwrap();
            fill(&client.queue(producer.name().unwrap()).unwrap(), 3..4);
            vec![]
        },
    ];
    for (index, way) in ways.into_iter().enumerate() {
        let [producer, consumer] = with_direct_ring(&daemon, &format!("q{index}"), Settings::new());
        fill(&producer, 0..3);
        let taken = way(&producer, &consumer);
        assert_eq!([taken, rest_of(&consumer)].concat(), [0, 1, 2, 3], "way {index}");
    }
}

#[test]
fn an_encoding_passes_through_a_direct_ring_and_out_of_it() {
    let daemon = Daemon::with_arena("2GiB");
    let [producer, consumer] = with_direct_ring(&daemon, "q", Settings::new());
    ["first", "second"].into_iter().for_each(|value| producer.put_value(value).unwrap());
    producer.put(b"").unwrap();
    let messages = [vec![consumer.get().unwrap()], consumer.get_many(2).unwrap()];
    let seen: Vec<_> = messages.iter().flatten().map(|it| (it.encoding(), it.len())).collect();
    assert_eq!(seen, [(Encoding::MSGPACK, 6), (Encoding::MSGPACK, 7), (Encoding::RAW, 0)]);
}

#[test]
fn bounds_and_timeouts_are_exact() {
    let daemon = Daemon::with_arena("2GiB");
    for (name, bound) in [("one", 1), ("some", 100), ("beyond the direct ring", 3000)] {
        let [producer, consumer] =
            with_direct_ring(&daemon, name, Settings::new().max_items(bound.into()));
        (0..bound).for_each(|next| producer.try_put(small(next)).unwrap());
        let started = Instant::now();
        fails(Full, producer.put_timeout(small(0), BRIEF));
        assert!(started.elapsed() >= BRIEF);
        assert_eq!(rest_of(&consumer), Vec::from_iter(0..bound));
    }
    let [_, consumer] = with_direct_ring(&daemon, "empty", Settings::new());
    let started = Instant::now();
    fails(Empty, consumer.get_timeout(5 * BRIEF));
    assert!(started.elapsed() >= 5 * BRIEF);
}

#[test]
fn a_select_hears_of_a_queue_beside_a_direct_ring() {
    let daemon = Daemon::with_arena("2GiB");
    let [producer, consumer] = with_direct_ring(&daemon, "q", Settings::new());
    let other = consumer.client().queue("other").unwrap();
    let select = Select::new([other.clone(), consumer]).unwrap();
    thread::scope(|scope| {
        let waiter = scope.spawn(|| select.get().unwrap().0);
        let waits = |queue: &Queue| queue.info().unwrap().waiting_consumers == 1;
        wait_until("it waits on both", || waits(&other) && waits(&producer));
        fill(&other, 0..1);
        assert_eq!(waiter.join().unwrap(), 0);
    });
}

#[test]
fn async_puts_that_need_no_block_stay_in_the_order_in_which_they_began() {
    let daemon = Daemon::with_arena("2GiB");
    let [producer, consumer] = with_direct_ring(&daemon, "q", Settings::new());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let mut puts: Vec<_> =
            (0..200).map(|next| Box::pin(producer.put_async(small(5 * next), None))).collect();
        let mut context = Context::from_waker(Waker::noop());
        puts.retain_mut(|put| put.as_mut().poll(&mut context).map(Result::unwrap).is_pending());
        for put in puts.into_iter().rev() {
            put.await.unwrap();
        }
    });
    assert_eq!(rest_of(&consumer), Vec::from_iter((0..1000).step_by(5)));
}

#[test]
fn those_who_wait_at_a_direct_ring_hear_of_the_daemons_death() {
    let mut daemon = Daemon::with_arena("2GiB");
    let [_, consumer] = with_direct_ring(&daemon, "empty", Settings::new());
    let [producer, _] = with_direct_ring(&daemon, "full", Settings::new().max_items(1));
    fill(&producer, 0..1);
    thread::scope(|scope| {
        scope.spawn(|| fails(Disconnected, consumer.get()));
        wait_until("it waits", || consumer.info().unwrap().waiting_consumers == 1);
        daemon.process.kill();
        fails(Disconnected, producer.put(small(1)));
    });
}

#[test]
fn an_idle_direct_ring_gives_its_memory_back_and_keeps_its_messages() {
    let daemon = Daemon::with_arena("2GiB");
    let [producer, consumer] = with_direct_ring(&daemon, "q", Settings::new());
    fill(&producer, 0..3);
    let arena = || producer.client().status().unwrap().arena;
    assert!(arena().resident_bytes > 0);
    wait_until("it is given back", || arena().resident_bytes == 0 && arena().used_bytes < 4096);
    assert_eq!(rest_of(&consumer), [0, 1, 2]);
}

#[test]
fn rivals_take_the_front_of_a_backlog_in_order_and_make_room_without_a_word() {
    let daemon = Daemon::start();
    let bounded = Settings::new().max_items(3000);
    let [producer, one, other] =
        [(); 3].map(|()| daemon.client().queue_with("q", &bounded).unwrap());
    producer.put_many((0..3000).map(small)).unwrap();
    let take = |numbers: std::ops::Range<u32>| {
        numbers.for_each(|next| {
            assert_eq!(read(&[&one, &other][next as usize % 2].get().unwrap()), next)
        });
    };
    take(0..50);
    daemon.process.pause();
    take(50..500);
    daemon.process.signal(Signal::CONT);
    assert_eq!(producer.len().unwrap(), 2500);

    fill(&producer, 3000..3500);
    fails(Full, producer.try_put(small(0)));
    thread::scope(|scope| {
        scope.spawn(|| fill(&producer, 3500..3501));
        wait_until("it waits", || one.info().unwrap().waiting_producers == 1);
        take(500..501);
    });
    take(501..3501);
    fails(Empty, one.try_get());
}

#[test]
fn a_peek_does_not_reorder_what_rivals_get() {
    let daemon = Daemon::start();
    let queue = daemon.client().queue("q").unwrap();
    queue.put_many((0..3000u32).map(|next| next.to_le_bytes().repeat(1250))).unwrap();
    queue.shutdown().unwrap();
    thread::scope(|scope| {
        let consume = || {
            let queue = daemon.client().queue("q").unwrap();
            let taken = std::iter::from_fn(|| queue.get().ok());
            let numbers = taken.map(|it| u32::from_le_bytes(*it.first_chunk().unwrap()));
            numbers.collect::<Vec<_>>().windows(2).filter(|pair| pair[0] > pair[1]).count()
        };
        let rivals = [(); 3].map(|()| scope.spawn(consume));
        while !queue.peek(1).unwrap().is_empty() {}
        assert!(rivals.into_iter().all(|rival| rival.join().unwrap() == 0));
    });
}

#[test]
fn a_crowd_loses_and_repeats_nothing() {
    const EACH: u32 = 20_000;
    let daemon = Daemon::with_arena("2GiB");
    for bound in [3, 1000, 1 << 20] {
        let name = format!("q{bound}");
        let [queue, _] = with_direct_ring(&daemon, &name, Settings::new().max_items(bound));
        let open = || daemon.client().queue(&name).unwrap();
        let mut all: Vec<u32> = thread::scope(|scope| {
            let consume = || {
                let queue = open();
                let taken = std::iter::from_fn(|| queue.get().ok()).map(|it| read(&it));
                taken.collect::<Vec<_>>()
            };
            let consumers = [(); 3].map(|()| scope.spawn(consume));
            let producers =
                [0, 1, 2].map(|n| scope.spawn(move || fill(&open(), n * EACH..(n + 1) * EACH)));
            while !producers.iter().all(|producer| producer.is_finished()) {
                assert!((0..20).all(|_| queue.len().unwrap() <= bound));
                // This closes the direct ring in full flow.
                queue.peek(1).unwrap();
                thread::sleep(Duration::from_millis(5));
            }
            queue.shutdown().unwrap();
            consumers.into_iter().flat_map(|consumer| consumer.join().unwrap()).collect()
        });
        all.sort_unstable();
        assert!(all.into_iter().eq(0..3 * EACH), "with a bound of {bound}");
    }
}

/// Puts from 0 on, as fast as it can, and notes how many have returned.
#[test]
#[ignore = "a role for child processes"]
fn streamer() {
    play(|client, mut line| {
        let (queue, mut diary) = (client.queue(&line.hear()).unwrap(), Diary::begin());
        fill(&queue, 0..1);
        line.say("ready");
        for start in (1..).step_by(50) {
            fill(&queue, start..start + 50);
            diary.note(start + 50);
        }
    });
}

/// The stream's producer is stopped at random points, some of them in the middle of a put.
#[test]
fn a_stopped_or_killed_producer_holds_nobody_up_and_loses_nothing() {
    let (daemon, mut dice) = (Daemon::with_arena("2GiB"), Dice(3));
    for round in 0..40 {
        let name = format!("q{round}");
        let [other, consumer] = with_direct_ring(&daemon, &name, Settings::new().max_items(1000));
        let mut child = daemon.cast(streamer);
        child.line.say(&name);
        child.line.expect("ready");
        let (marked, marks) = std::sync::mpsc::channel();
        let received = thread::scope(|scope| {
            let counter = scope.spawn(move || {
                let numbers = std::iter::from_fn(|| consumer.get().ok()).map(|it| read(&it));
                let own = numbers.filter(|&number| number != u32::MAX || marked.send(()).is_err());
                (0..).zip(own).inspect(|(next, number)| assert_eq!(next, number)).count() as u32
            });
            thread::sleep(Duration::from_micros(dice.below(2000) as u64));
            child.process.pause();
            other.put(small(u32::MAX)).unwrap();
            marks.recv_timeout(DEADLINE).expect("a later put gets through");
            child.process.signal(Signal::CONT);
            thread::sleep(Duration::from_micros(dice.below(2000) as u64));
            child.process.kill();
            await_clients(&other.client(), 2);
            other.shutdown().unwrap();
            counter.join().unwrap()
        });
        let returned = Diary::read(&daemon).pop().unwrap_or(1);
        assert!((returned..=returned + 50).contains(&received), "{received} of {returned}");
    }
}

#[test]
fn a_member_that_damages_a_direct_ring_leaves_the_queue_usable() {
    let (daemon, mut dice) = (Daemon::with_arena("2GiB"), Dice(4));
    let (_member, [arena, _]) = Raw::greet_with_files(&daemon);
    let direct_area = arena.metadata().unwrap().len() - DIRECT_AREA_BYTES as u64;
    for round in 0..20 {
        let [producer, consumer] = with_direct_ring(&daemon, &format!("q{round}"), Settings::new());
        fill(&producer, 0..10);
        for _ in 0..1 << (round % 10) {
            let (at, byte) = (dice.below(16 * KIB) as u64 / 64 * 64, dice.below(256) as u8);
            arena.write_all_at(&[byte], direct_area + at + dice.below(8) as u64).unwrap();
        }
        producer.info().unwrap();
        producer.purge().unwrap();
        fill(&producer, 0..3);
        assert_eq!(rest_of(&consumer), [0, 1, 2]);
    }
}
