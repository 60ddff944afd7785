//! What the scenarios share.

use std::ops::Range;
pub use std::thread;
pub use std::time::{Duration, Instant};

pub use brokerd_client::ErrorKind::*;
pub use brokerd_client::{Batch, Client, Envelope, Queue, Settings, WhenFull};

pub use crate::support::role::play;
pub use crate::support::{DEADLINE, Daemon, backlog, fails, mentions, wait_until};

/// A timeout that is meant to run out.
pub const BRIEF: Duration = Duration::from_millis(20);

/// A time that never comes in a test.
pub const NEVER: Duration = Duration::from_secs(3600);

/// A payload size that goes through the arena.
pub const LARGE: usize = 10_000;

/// Runs a scenario, and checks that no memory stays in use once its queues are deleted.
pub fn run(socket_only: bool, scenario: fn(&Daemon)) {
    let mut daemon = Daemon::start();
    daemon.socket_only = socket_only;
    scenario(&daemon);
    let client = daemon.client();
    wait_until("the scenario's clients have gone", || client.status().unwrap().clients == 1);
    for info in client.queues().unwrap() {
        if let (Some(name), "queue") = (&info.name, info.kind.as_str()) {
            client.queue(name).unwrap().delete().unwrap();
        }
    }
    wait_until("no memory is in use", || {
        let status = client.status().unwrap();
        [status.queues, status.objects, status.arena.live_bytes, status.arena.used_bytes] == [0; 4]
    });
}

impl Daemon {
    /// The scenario's queue, through a new client.
    pub fn queue(&self) -> Queue {
        self.queue_with(Settings::new())
    }

    pub fn queue_with(&self, settings: Settings) -> Queue {
        self.client().queue_with("q", &settings).unwrap()
    }
}

/// A payload that says `number` throughout. Every fifth is large.
pub fn item(number: u32) -> Vec<u8> {
    number.to_le_bytes().repeat(if number % 5 == 4 { LARGE / 4 } else { 2 })
}

/// The number of an intact [`item`].
#[track_caller]
pub fn number(payload: impl AsRef<[u8]>) -> u32 {
    let number = u32::from_le_bytes(*payload.as_ref().first_chunk().unwrap());
    assert!(payload.as_ref() == item(number), "item {number} is damaged");
    number
}

pub fn numbers(payloads: impl IntoIterator<Item: AsRef<[u8]>>) -> Vec<u32> {
    payloads.into_iter().map(number).collect()
}

pub fn range(numbers: Range<u32>) -> Vec<u32> {
    numbers.collect()
}

pub fn sorted(mut numbers: Vec<u32>) -> Vec<u32> {
    numbers.sort_unstable();
    numbers
}

#[track_caller]
pub fn fill(queue: &Queue, numbers: Range<u32>) {
    for number in numbers {
        queue.put(item(number)).unwrap();
    }
}

/// Gets everything that is there now.
#[track_caller]
pub fn drain(queue: &Queue) -> Vec<u32> {
    let mut taken = Vec::new();
    loop {
        match queue.try_get() {
            Ok(message) => taken.push(number(message)),
            Err(error) if error.is_unanswered() => drop(queue.info().unwrap()),
            Err(error) if error.kind() == Empty => return taken,
            Err(error) => panic!("after {taken:?}: {error}"),
        }
    }
}

/// Gets messages until a get fails, which it must with `end`.
#[track_caller]
pub fn drain_until(end: brokerd_client::ErrorKind, queue: &Queue) -> Vec<u32> {
    let mut taken = Vec::new();
    loop {
        match queue.get() {
            Ok(message) => taken.push(number(message)),
            failure => return (fails(end, failure), taken).1,
        }
    }
}

/// Streams for a while, so that the queue has a direct ring, or its producer credit and spare
/// blocks. It leaves the queue empty.
pub fn warm_up(producer: &Queue, consumer: &Queue, take: fn(&Queue)) {
    for round in 0..20 {
        fill(producer, 2 * round..2 * round + 2);
        (0..2).for_each(|_| take(consumer));
    }
}

pub fn by_get(queue: &Queue) {
    queue.get().unwrap();
}

pub fn by_claim(queue: &Queue) {
    queue.claim().unwrap().ack().unwrap();
}

#[track_caller]
pub fn await_consumers(queue: &Queue, count: u64) {
    wait_until("the consumers wait", || queue.info().unwrap().waiting_consumers == count);
}

#[track_caller]
pub fn await_producers(queue: &Queue, count: u64) {
    wait_until("the producers wait", || queue.info().unwrap().waiting_producers == count);
}
