//! A consumer that stops or gives up as it is served does not change the order for the others.

use std::task::{Context, Poll, Waker};

use brokerd_client::{Envelope, Order};

use crate::kit::*;

#[test]
#[ignore = "a role for child processes"]
fn waiter() {
    play(|client, mut line| drop(client.queue(&line.hear()).unwrap().get()));
}

/// A new queue of each order and a busy one, each with a second handle of another client.
fn queues(daemon: &Daemon) -> impl Iterator<Item = [Queue; 2]> {
    let kinds = [(Order::Fifo, 0), (Order::Fifo, 100), (Order::Priority, 0)];
    kinds.into_iter().map(|(order, warm_up)| {
        let (name, settings) = (format!("{order}-{warm_up}"), Settings::new().order(order));
        let ends = [(); 2].map(|()| daemon.client().queue_with(&name, &settings).unwrap());
        for next in 0..warm_up {
            ends[0].put(item(next)).unwrap();
            ends[next as usize % 2].get().unwrap();
        }
        ends
    })
}

fn await_waiter(queue: &Queue) {
    wait_until("it waits", || queue.info().unwrap().waiting_consumers == 1);
}

fn put_three(queue: &Queue) {
    queue.put_many([1, 2, 3].map(item)).unwrap();
}

#[test]
fn behind_a_stopped_waiter() {
    let daemon = Daemon::start();
    for [queue, _] in queues(&daemon) {
        let mut child = daemon.cast(waiter);
        child.line.say(queue.name().unwrap());
        await_waiter(&queue);
        child.process.pause();
        put_three(&queue);
        assert_eq!([(); 3].map(|()| number(&queue.get().unwrap())), [1, 2, 3], "{queue:?}");
    }
}

#[test]
fn behind_a_stopped_waiter_for_a_consumer_on_the_socket() {
    let daemon = Daemon::start();
    let plain = Client::options().socket_only(true).socket(&daemon.socket).connect().unwrap();
    for [queue, _] in queues(&daemon) {
        let mut child = daemon.cast(waiter);
        child.line.say(queue.name().unwrap());
        await_waiter(&queue);
        child.process.pause();
        put_three(&queue);
        let queue = plain.queue(queue.name().unwrap()).unwrap();
        assert_eq!([(); 3].map(|()| number(&queue.get().unwrap())), [1, 2, 3], "{queue:?}");
    }
}

#[test]
fn in_a_deep_priority_queue_or_a_shuffle_beside_gets_that_are_cancelled() {
    let daemon = Daemon::with_arena("2GiB");
    let drain = |settings: &Settings, name: &str, cancels: bool| {
        let [queue, other] = [(); 2].map(|()| daemon.client().queue_with(name, settings).unwrap());
        (0..300).for_each(|it| {
            queue.put(Envelope::new().priority(it * 7 % 5).wrap(item(it as u32))).unwrap()
        });
        let mut order = Vec::new();
        while order.len() < 300 {
            let mut get = Box::pin(other.get_async(None));
            let polled =
                cancels.then(|| get.as_mut().poll(&mut Context::from_waker(Waker::noop())));
            let message = match polled {
                Some(Poll::Ready(message)) => message,
                _ => {
                    drop(get);
                    queue.get()
                }
            };
            order.push(number(&message.unwrap()));
        }
        order
    };
    let shuffle = Settings::new().order(Order::Shuffle).seed(3);
    for (name, settings) in [("p", Settings::new().order(Order::Priority)), ("s", shuffle)] {
        assert_eq!(drain(&settings, name, true), drain(&settings, &name.repeat(2), false));
    }
}

#[test]
fn behind_a_get_that_is_cancelled() {
    let daemon = Daemon::start();
    for [queue, other] in queues(&daemon) {
        let mut get = Box::pin(other.get_async(None));
        assert!(get.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
        await_waiter(&queue);
        put_three(&queue);
        let first = number(&queue.get().unwrap());
        drop(get);
        let rest = [(); 2].map(|()| number(&queue.get().unwrap()));
        assert_eq!((first, rest), (1, [2, 3]), "{queue:?}");
    }
}
