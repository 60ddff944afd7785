//! Clients that connect, claim, fork and are killed, whether there is a daemon just then or not.
#![allow(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind};

use brokerd_client::Queue;

use crate::load::{assert_is, item};
use crate::support::role::play;
use crate::support::{DEADLINE, Daemon};

pub const QUEUE: &str = "visits";

#[test]
#[ignore = "a role for child processes"]
fn visitor() {
    play(|client, mut line| {
        let number = line.hear().parse().unwrap();
        let queue = client.queue(QUEUE).unwrap();
        let claim = queue.claim().unwrap();
        let _never_given_back = (queue.loan(100_000).unwrap(), client.put(item(number)).unwrap());
        // SAFETY: the only other thread is the test harness, which waits and holds no lock.
        if unsafe { libc::fork() } == 0 {
            let _ = catch_unwind(AssertUnwindSafe(|| {
                line.say("forked");
                line.expect("look");
                assert_is(&claim, number);
                line.say("intact");
            }));
            // SAFETY: this ends the process, without running the parent's exit handlers.
            unsafe { libc::_exit(0) }
        }
        loop {
            std::thread::park();
        }
    });
}

/// The visitor's claim must come back once, and its child's view must outlast the message.
pub fn receive(daemon: &Daemon, queue: &Queue, visit: u32) {
    // Such an item is a block.
    let number = 5 * visit + 3;
    queue.put(item(number)).unwrap();
    let mut guest = daemon.cast(visitor);
    guest.line.say(number);
    guest.line.expect("forked");
    guest.process.kill();

    let mut message = queue.get_timeout(DEADLINE).unwrap();
    assert_is(&message, number);
    assert_eq!(message.attempt(), 2);
    message.make_mut().fill(0);
    drop(message);
    assert_eq!(queue.len().unwrap(), 0);
    guest.line.say("look");
    guest.line.expect("intact");
}
