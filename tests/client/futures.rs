//! The async forms, under tokio and under an event loop of the program's own.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};

use brokerd_client::Outcome;
use rustix::event::{PollFd, PollFlags, poll};
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinSet;

use crate::kit::*;

on_both_transports!(
    tasks_share_one_client_on_one_thread,
    tasks_and_blocked_threads_share_one_client,
    each_of_many_waiting_tasks_gets_a_message,
    a_client_outlives_a_runtime,
    a_dropped_get_loses_nothing_even_once_it_is_answered,
    gets_that_are_dropped_at_random_lose_nothing,
    dropped_puts_and_loans_leak_nothing,
    an_event_loop_drives_futures_through_the_descriptor,
    a_wait_can_be_resumed_without_losing_its_place,
);

fn one_thread() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

#[track_caller]
fn start<F: Future>(future: F) -> Pin<Box<F>> {
    let mut future = Box::pin(future);
    assert!(future.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
    future
}

async fn produce(queue: Queue, count: u32) {
    for next in 0..count {
        queue.put_async(item(next), None).await.unwrap();
    }
}

async fn consume(queue: Queue, count: u32) {
    for next in 0..count {
        let claim = queue.claim_async(None).await.unwrap();
        assert_eq!(number(&claim), next);
        claim.settle_async(Outcome::Ack).await.unwrap();
    }
}

fn tasks_share_one_client_on_one_thread(daemon: &Daemon) {
    let queue = daemon.queue_with(Settings::new().max_items(2));
    one_thread().block_on(async {
        let consumer = tokio::spawn(consume(queue.clone(), 500));
        produce(queue.clone(), 500).await;
        queue.join_async(None).await.unwrap();
        consumer.await.unwrap();
        fails(Empty, queue.get_async(Some(BRIEF)).await);
    });
}

fn tasks_and_blocked_threads_share_one_client(daemon: &Daemon) {
    let client = daemon.client();
    let [inward, outward, idle] = ["in", "out", "idle"]
        .map(|name| client.queue_with(name, &Settings::new().max_items(1)).unwrap());
    let runtime = Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
    let tasks =
        [runtime.spawn(produce(inward.clone(), 500)), runtime.spawn(consume(outward.clone(), 500))];
    // This thread keeps taking the socket over and handing it back.
    let mut waiting = pin!(idle.get_async(None));
    thread::scope(|scope| {
        scope.spawn(|| (0..500).for_each(|_| outward.put(inward.get().unwrap()).unwrap()));
        while !tasks.iter().all(|task| task.is_finished()) {
            assert!(
                client.block_on_timeout(waiting.as_mut(), Duration::from_micros(100)).is_none()
            );
        }
    });
    tasks.into_iter().for_each(|task| runtime.block_on(task).unwrap());
}

fn each_of_many_waiting_tasks_gets_a_message(daemon: &Daemon) {
    const TASKS: u32 = 1000;
    let (queue, producer) = (daemon.queue(), daemon.queue());
    let producer = thread::spawn(move || {
        await_consumers(&producer, TASKS.into());
        producer.put_many((0..TASKS).map(item)).unwrap();
    });
    let taken = one_thread().block_on(async {
        let take = |queue: Queue| async move { number(queue.get_async(None).await.unwrap()) };
        JoinSet::from_iter((0..TASKS).map(|_| take(queue.clone()))).join_all().await
    });
    assert_eq!(sorted(taken), range(0..TASKS));
    producer.join().unwrap();
}

fn a_client_outlives_a_runtime(daemon: &Daemon) {
    let queue = daemon.queue();
    for _ in 0..3 {
        fails(Empty, one_thread().block_on(queue.get_async(Some(BRIEF))));
    }
}

fn a_dropped_get_loses_nothing_even_once_it_is_answered(daemon: &Daemon) {
    let (producer, consumer) = (daemon.queue(), daemon.queue());
    let waits = (
        start(consumer.get_async(None)),
        start(consumer.claim_async(None)),
        start(consumer.get_many_async(Batch::exactly(3), None)),
    );
    await_consumers(&producer, 3);
    fill(&producer, 0..6);
    consumer.len().unwrap();
    drop(waits);
    consumer.len().unwrap();
    let messages = producer.try_get_many(9).unwrap();
    assert_eq!(numbers(&messages), range(0..6));
    assert!(messages.iter().all(|message| message.attempt() == 1));
}

fn gets_that_are_dropped_at_random_lose_nothing(daemon: &Daemon) {
    let (producer, consumer) = (daemon.queue_with(Settings::new().max_items(2)), daemon.queue());
    let mut received = Vec::new();
    thread::scope(|scope| {
        scope.spawn(|| fill(&producer, 0..500));
        one_thread().block_on(async {
            for turn in 0.. {
                let impatience = async {
                    for _ in 0..turn % 50 {
                        tokio::task::yield_now().await;
                    }
                };
                tokio::select! {
                    message = consumer.get_async(None) => received.push(number(message.unwrap())),
                    () = impatience => {}
                }
                if received.len() == 500 {
                    break;
                }
            }
        });
    });
    assert_eq!(sorted(received), range(0..500));
    assert_eq!(consumer.info().unwrap().totals.retried, 0);
}

fn dropped_puts_and_loans_leak_nothing(daemon: &Daemon) {
    let queue = daemon.queue_with(Settings::new().max_items(1));
    let (client, loan) = (queue.client(), queue.loan(LARGE).unwrap());
    fill(&queue, 0..1);
    let batch = [item(1), item(2)];
    let puts = (start(loan.send_async(None)), start(queue.put_many_async(&batch, None)));
    await_producers(&queue, 2);
    drop(puts);
    assert_eq!(drain(&queue), [0]);

    let object = client.put_object(vec![0; 1 << 20]).unwrap();
    let whole_arena = start(client.create_object_async(client.budget() as usize - (1 << 20), None));
    wait_until("it waits for memory", || client.status().unwrap().arena.waiting == 1);
    drop(object);
    drop(whole_arena);
    wait_until("nothing is held", || client.status().unwrap().arena.live_bytes == 0);
}

/// The least that an event loop does: it polls a future only when that was woken.
pub fn run_by_hand<F: Future>(client: &Client, future: F) -> F::Output {
    struct Flag(AtomicBool);

    impl Wake for Flag {
        fn wake(self: Arc<Self>) {
            self.0.store(true, Ordering::SeqCst);
        }
    }

    let woken = Arc::new(Flag(AtomicBool::new(true)));
    let (waker, mut future) = (Waker::from(Arc::clone(&woken)), pin!(future));
    loop {
        while woken.0.swap(false, Ordering::SeqCst) {
            if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
                return output;
            }
        }
        poll(&mut [PollFd::new(client, PollFlags::IN)], None).unwrap();
        client.dispatch();
    }
}

fn an_event_loop_drives_futures_through_the_descriptor(daemon: &Daemon) {
    let (producer, consumer) = (daemon.queue_with(Settings::new().max_items(2)), daemon.queue());
    thread::scope(|scope| {
        scope.spawn(|| run_by_hand(&producer.client(), produce(producer.clone(), 500)));
        run_by_hand(&consumer.client(), consume(consumer.clone(), 500));
    });
    fails(Empty, run_by_hand(&consumer.client(), consumer.get_async(Some(BRIEF))));
}

fn a_wait_can_be_resumed_without_losing_its_place(daemon: &Daemon) {
    let (first, second) = (daemon.queue(), daemon.queue());
    let mut earlier = pin!(first.get_async(None));
    assert!(first.client().block_on_timeout(earlier.as_mut(), BRIEF).is_none());
    await_consumers(&second, 1);
    let mut later = start(second.get_async(None));
    await_consumers(&second, 2);
    second.put_many([item(0), item(1)]).unwrap();
    let earlier = first.client().block_on_timeout(earlier, DEADLINE).unwrap();
    let later = second.client().block_on_timeout(later.as_mut(), DEADLINE).unwrap();
    assert_eq!(numbers([earlier.unwrap(), later.unwrap()]), [0, 1]);
}
