//! A message wakes the task that it is for, however many others wait.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use tokio::runtime::Builder;
use tokio::task::JoinSet;

use crate::kit::*;

on_both_transports!(idle_tasks_are_not_polled, a_message_wakes_one_of_its_queues_consumers);

async fn counted<T>(polls: Arc<AtomicU32>, future: impl Future<Output = T>) {
    let mut future = pin!(future);
    poll_fn(|context| {
        polls.fetch_add(1, Ordering::Relaxed);
        future.as_mut().poll(context)
    })
    .await;
}

async fn until_polled(polls: &AtomicU32, count: u32) {
    while polls.load(Ordering::Relaxed) < count {
        tokio::task::yield_now().await;
    }
}

fn idle_tasks_are_not_polled(daemon: &Daemon) {
    let (busy, polls) = (daemon.queue(), Arc::new(AtomicU32::new(0)));
    let client = busy.client();
    let (idle, promise) = (client.queue("idle").unwrap(), client.promise().unwrap());
    let unserved = client.service("unserved").handler_wait(NEVER);
    Builder::new_current_thread().enable_io().build().unwrap().block_on(async {
        let mut tasks = JoinSet::new();
        macro_rules! spawn {
            ($it:ident = $value:expr => $wait:expr) => {{
                let $it = $value;
                tasks.spawn(counted(Arc::clone(&polls), async move { drop($wait.await) }));
            }};
        }
        for _ in 0..20 {
            spawn!(it = idle.clone() => it.get_async(None));
            spawn!(it = idle.clone() => it.claim_async(Some(NEVER)));
            spawn!(it = promise.reference() => it.get_async(None));
            spawn!(it = unserved.stream(b"").unwrap() => it.get_async());
            spawn!(it = client.channel().unwrap() => it.get_async());
            spawn!(it = client.service("idle").handler().unwrap() => it.work_async(1, NEVER));
            spawn!(it = client.clone() => it.receipts_async());
        }
        until_polled(&polls, 140).await;
        for next in 0..200 {
            busy.put_async(item(next), None).await.unwrap();
            assert_eq!(number(busy.get_async(None).await.unwrap()), next);
            tokio::task::yield_now().await;
        }
        assert_eq!(polls.load(Ordering::Relaxed), 140);
    });
}

fn a_message_wakes_one_of_its_queues_consumers(daemon: &Daemon) {
    const TASKS: u32 = 200;
    let (producer, consumer, polls) = (daemon.queue(), daemon.queue(), Arc::default());
    // The queue has a direct ring, which all of its tasks could wait at.
    warm_up(&producer, &consumer, by_get);
    Builder::new_current_thread().enable_io().build().unwrap().block_on(async {
        let take = |queue: Queue| async move { queue.get_async(None).await.unwrap() };
        let waits = (0..TASKS).map(|_| counted(Arc::clone(&polls), take(consumer.clone())));
        let mut tasks = JoinSet::from_iter(waits);
        until_polled(&polls, TASKS).await;
        for next in 0..TASKS {
            producer.put_async(item(next), None).await.unwrap();
            tasks.join_next().await.unwrap().unwrap();
        }
    });
    let polls = polls.load(Ordering::Relaxed);
    assert!(polls < 5 * TASKS, "{polls} polls");
}
