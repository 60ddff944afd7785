//! Pairs of processes that pass numbered items, and check every number and every byte.
//!
//! In each pair the source goes on until a file named `stop` appears. Both then say how many items
//! they have seen.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;

use brokerd_client::{Claim, Client, Error, ErrorKind, Queue, Settings};

use crate::support::role::{Child, Line, play};
use crate::support::{Daemon, fails, wait_until};

const BOUND: u32 = 32;
const DURABLE: &str = "durable";

/// A payload that says `number` throughout. Its size is anything from inline to larger than a ring.
pub fn item(number: u32) -> Vec<u8> {
    let words = if number.is_multiple_of(101) {
        100_000
    } else {
        [1, 16, 128, 1000, 16][number as usize % 5]
    };
    number.to_le_bytes().repeat(words)
}

#[track_caller]
pub fn assert_is(payload: &[u8], number: u32) {
    let found = payload.first_chunk().copied().map(u32::from_le_bytes);
    assert_eq!(found, Some(number), "an item is lost, repeated or out of order");
    assert!(payload == item(number), "item {number} is damaged");
}

/// How many items a process has seen, in a file where the test can watch it.
struct Tally {
    file: File,
    count: u32,
}

impl Tally {
    fn add(&mut self, count: u32) {
        self.count += count;
        self.file.write_all_at(&self.count.to_le_bytes(), 0).unwrap();
    }

    /// Checks and counts the next item.
    #[track_caller]
    fn see(&mut self, payload: &[u8]) {
        assert_is(payload, self.count);
        self.add(1);
    }
}

/// Plays a role, which is told the name of what it works on, and says when it is ready.
fn work(role: impl FnOnce(&Client, &str, &mut Line, &mut Tally)) {
    play(|client, mut line| {
        let file = File::create(format!("{}.tally", std::process::id())).unwrap();
        let (name, mut tally) = (line.hear(), Tally { file, count: 0 });
        tally.add(0);
        role(&client, &name, &mut line, &mut tally);
        line.say(tally.count);
    });
}

fn is_stopped() -> bool {
    Path::new("stop").exists()
}

fn bounded() -> Settings {
    Settings::new().max_items(BOUND.into())
}

fn open(client: &Client, name: &str, line: &mut Line) -> Queue {
    let queue = client.queue_with(name, &bounded().durable(name == DURABLE)).unwrap();
    line.say("ready");
    queue
}

/// `None` at the end of a queue.
#[track_caller]
fn until_shut_down<T>(result: Result<T, Error>) -> Option<T> {
    result.map_err(|error| fails(ErrorKind::ShutDown, Err::<(), _>(error))).ok()
}

#[test]
#[ignore = "a role for child processes"]
fn producer() {
    work(|client, name, line, tally| {
        let queue = open(client, name, line);
        while !is_stopped() {
            let first = tally.count;
            (first..first + 12).for_each(|next| queue.put(item(next)).unwrap());
            for next in first + 12..first + 16 {
                let mut loan = queue.loan(item(next).len()).unwrap();
                loan.copy_from_slice(&item(next));
                loan.send().unwrap();
            }
            queue.put_many((first + 16..first + 19).map(item)).unwrap();
            tally.add(19);
        }
        queue.shutdown().unwrap();
    });
}

/// Keeps each view until it has the next, so that it always has one when the daemon dies.
#[test]
#[ignore = "a role for child processes"]
fn getter() {
    work(|client, name, line, tally| {
        let queue = open(client, name, line);
        let mut kept = queue.get().unwrap();
        while let Some(next) = until_shut_down(queue.get()) {
            tally.see(&std::mem::replace(&mut kept, next));
        }
        tally.see(&kept);
    });
}

#[test]
#[ignore = "a role for child processes"]
fn claimer() {
    work(|client, name, line, tally| {
        let queue = open(client, name, line);
        for count in [1, 1, 1, 1, 1, 1, 3].into_iter().cycle() {
            let Some(mut claims) = until_shut_down(queue.claim_many(count)) else { break };
            if tally.count.is_multiple_of(50) {
                claims.pop().unwrap().release().unwrap();
                claims.extend(until_shut_down(queue.claim()));
            }
            for claim in &claims {
                assert_eq!(claim.attempt(), 1, "a claim has not lasted");
                tally.see(claim);
            }
            Claim::ack_many(claims).unwrap();
        }
    });
}

/// Three producers, which between them send each number once, in loans where it is large.
#[test]
#[ignore = "a role for child processes"]
fn competing_producers() {
    work(|client, name, line, tally| {
        let (queue, next) = (open(client, name, line), AtomicU32::new(0));
        compete(client, name, |queue| {
            while !is_stopped() {
                let item = item(next.fetch_add(1, Ordering::Relaxed));
                if item.len() <= 512 {
                    queue.put(item).unwrap();
                } else {
                    let mut loan = queue.loan(item.len()).unwrap();
                    loan.copy_from_slice(&item);
                    loan.send().unwrap();
                }
            }
        });
        tally.add(next.into_inner());
        queue.shutdown().unwrap();
    });
}

#[test]
#[ignore = "a role for child processes"]
fn competing_claimers() {
    work(|client, name, line, tally| {
        let (_queue, shared) = (open(client, name, line), Mutex::new((tally, BTreeSet::new())));
        compete(client, name, |queue| {
            while let Some(claim) = until_shut_down(queue.claim()) {
                let number = u32::from_le_bytes(*claim.first_chunk().unwrap());
                assert_is(&claim, number);
                assert_eq!(claim.attempt(), 1, "a claim has not lasted");
                claim.ack().unwrap();
                // The tally counts up to the first number that is missing.
                let (tally, early) = &mut *shared.lock().unwrap();
                assert!(number >= tally.count && early.insert(number), "{number} is repeated");
                while early.remove(&tally.count) {
                    tally.add(1);
                }
            }
        });
    });
}

/// Runs `role` in three threads, each with a client of its own.
fn compete(client: &Client, name: &str, role: impl Fn(Queue) + Sync) {
    let open = || Client::connect(client.socket()).unwrap().queue(name).unwrap();
    thread::scope(|scope| (0..3).for_each(|_| drop(scope.spawn(|| role(open())))));
}

/// An empty message is its last.
#[test]
#[ignore = "a role for child processes"]
fn publisher() {
    work(|client, name, line, tally| {
        let topic = client.topic(name).unwrap();
        line.say("ready");
        while !is_stopped() {
            topic.publish(item(tally.count)).unwrap();
            tally.add(1);
        }
        topic.publish(b"").unwrap();
    });
}

#[test]
#[ignore = "a role for child processes"]
fn subscriber() {
    work(|client, name, line, tally| {
        let topic = client.topic(name).unwrap();
        let [one, other] = [(); 2].map(|()| topic.subscribe(&bounded()).unwrap());
        line.say("ready");
        loop {
            let [one, other] = [&one, &other].map(|queue| queue.get().unwrap());
            assert!(*one == *other, "the subscriptions differ");
            if one.is_empty() {
                break;
            }
            tally.see(&one);
        }
    });
}

const STREAM_LEN: u32 = 20;

/// Its window is shorter than a stream, so the handler has to pause.
#[test]
#[ignore = "a role for child processes"]
fn caller() {
    work(|client, name, line, tally| {
        let service = client.service(name).max_items(8);
        line.say("ready");
        while !is_stopped() {
            let first = tally.count;
            for response in service.stream(item(first)).unwrap() {
                tally.see(&response.unwrap());
            }
            assert_eq!(tally.count, first + STREAM_LEN);
        }
        service.call(b"").unwrap();
    });
}

#[test]
#[ignore = "a role for child processes"]
fn handler() {
    work(|client, name, line, tally| {
        let handler = client.service(name).handler().unwrap();
        line.say("ready");
        loop {
            let (request, responder) = handler.accept().unwrap();
            if request.is_empty() {
                break responder.reply(b"").unwrap();
            }
            assert_is(&request, tally.count);
            for next in tally.count..tally.count + STREAM_LEN {
                responder.send(item(next)).unwrap();
            }
            responder.end().unwrap();
            tally.add(STREAM_LEN);
        }
    });
}

/// Submits chains of tasks, each of which turns an item into the next. The first waits for a promise.
#[test]
#[ignore = "a role for child processes"]
fn submitter() {
    work(|client, name, line, tally| {
        let successor = client.function(name).max_attempts(1);
        line.say("ready");
        while !is_stopped() {
            let (stored, promise) =
                (client.put(item(tally.count)).unwrap(), client.promise().unwrap());
            let mut last = promise.reference();
            for _ in 0..4 {
                last = successor.submit(b"", &[last]).unwrap();
            }
            promise.alias(&stored).unwrap();
            assert_is(&last.get().unwrap(), tally.count + 4);
            assert_is(&stored.get().unwrap(), tally.count);
            tally.add(4);
        }
        successor.submit(b"", &[]).unwrap().get().unwrap();
    });
}

#[test]
#[ignore = "a role for child processes"]
fn worker() {
    work(|client, name, line, tally| {
        let worker = client.worker(&[name]).unwrap();
        line.say("ready");
        loop {
            let task = worker.next_task().unwrap();
            let [input] = task.inputs() else { break task.finish(b"").unwrap() };
            tally.see(&input.get().unwrap());
            task.finish(item(tally.count)).unwrap();
        }
    });
}

/// Makes calls ahead, of which the first waits for a promise and so holds the others back.
#[test]
#[ignore = "a role for child processes"]
fn actor_s_caller() {
    work(|client, name, line, tally| {
        let see = client.actor(name).unwrap().method("see");
        line.say("ready");
        while !is_stopped() {
            let (first, gate) = (tally.count, client.promise().unwrap());
            let mut calls = vec![see.submit(item(first), &[gate.reference()]).unwrap()];
            calls.extend((first + 1..first + 8).map(|next| see.submit(item(next), &[]).unwrap()));
            gate.fulfil(b"").unwrap();
            calls.iter().for_each(|call| tally.see(&call.get().unwrap()));
        }
        see.submit(b"", &[]).unwrap().get().unwrap();
    });
}

#[test]
#[ignore = "a role for child processes"]
fn actor() {
    work(|client, name, line, tally| {
        let worker = client.become_actor(name).unwrap();
        line.say("ready");
        loop {
            let call = worker.next_task().unwrap();
            if call.arguments().is_empty() {
                break call.finish(b"").unwrap();
            }
            tally.see(call.arguments());
            call.finish(item(tally.count - 1)).unwrap();
        }
    });
}

/// A source and its sink.
struct Pair {
    name: &'static str,
    children: [Child; 2],
    /// The sink's.
    tally: PathBuf,
}

impl Pair {
    fn start(daemon: &Daemon, name: &'static str, source: impl Fn(), sink: impl Fn()) -> Self {
        let mut children = [daemon.cast(sink), daemon.cast(source)];
        for child in &mut children {
            child.line.say(name);
            child.line.expect("ready");
        }
        let tally = daemon.directory().join(format!("{}.tally", children[0].process.0.id()));
        Self { name, children, tally }
    }

    fn count(&self) -> u32 {
        u32::from_le_bytes(fs::read(&self.tally).unwrap().try_into().unwrap())
    }
}

pub struct Load(Vec<Pair>);

impl Load {
    pub fn start(daemon: &Daemon) -> Self {
        Self(vec![
            Pair::start(daemon, "gets", producer, getter),
            Pair::start(daemon, "claims", producer, claimer),
            Pair::start(daemon, "competing", competing_producers, competing_claimers),
            Pair::start(daemon, DURABLE, producer, claimer),
            Pair::start(daemon, "topic", publisher, subscriber),
            Pair::start(daemon, "calls", caller, handler),
            Pair::start(daemon, "tasks", submitter, worker),
            Pair::start(daemon, "actor", actor_s_caller, actor),
        ])
    }

    /// Waits until every pair has passed more items than it can have had in hand. Without this, the
    /// next recovery would wake a client that the last had left asleep.
    pub fn await_progress(&mut self) {
        let goals: Vec<u32> = self.0.iter().map(|pair| pair.count() + BOUND).collect();
        for (pair, goal) in self.0.iter_mut().zip(goals) {
            wait_until(&format!("{:?} goes on", pair.name), || {
                for child in &mut pair.children {
                    assert_eq!(child.process.0.try_wait().unwrap(), None, "in {:?}", pair.name);
                }
                pair.count() > goal
            });
        }
    }

    /// Returns how many items have been passed.
    pub fn finish(self, daemon: &Daemon) -> u64 {
        File::create(daemon.directory().join("stop")).unwrap();
        let finish = |Pair { name, mut children, .. }| {
            let [received, sent] = children.each_mut().map(|child| child.line.hear());
            assert_eq!(received, sent, "in {name:?}");
            children.into_iter().for_each(Child::finish);
            sent.parse::<u64>().unwrap()
        };
        self.0.into_iter().map(finish).sum()
    }
}
