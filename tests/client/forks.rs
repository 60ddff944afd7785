//! A forked child keeps its views, changes nothing for its parent, and hides no death.
//!
//! Each fork happens in a process of its own, because it touches every client of that process.
#![allow(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind};

use rustix::process::{Pid, WaitOptions, waitpid};

use crate::kit::*;

on_both_transports!(
    a_fork_keeps_its_views_while_the_parent_moves_on,
    a_fork_does_not_hide_the_death_of_its_parent,
);

/// Runs `child` in a forked process, which then exits.
fn fork(child: impl FnOnce()) -> Pid {
    // SAFETY: the only other thread is the test harness, which waits and holds no lock.
    Pid::from_raw(unsafe { libc::fork() }).unwrap_or_else(|| {
        let failed = catch_unwind(AssertUnwindSafe(child)).is_err();
        // SAFETY: this ends the process, without running the parent's exit handlers.
        unsafe { libc::_exit(failed.into()) }
    })
}

#[test]
#[ignore = "a role for child processes"]
fn parent_that_moves_on() {
    play(|client, mut line| {
        let queue = client.queue("q").unwrap();
        warm_up(&queue, &queue, by_get);
        (0..2).for_each(|_| queue.put(item(4)).unwrap());
        let (released, mut kept) = (queue.get().unwrap(), queue.get().unwrap());
        let child = fork(|| {
            kept.make_mut().fill(0);
            line.expect("the arena has been reused");
            assert_eq!(number(&released), 4);
            assert!(!client.is_connected());
            mentions(fails(Disconnected, queue.put(item(1))), &["fork"]);
            Client::connect(client.socket()).unwrap().queue("q").unwrap().put(item(7)).unwrap();
        });
        drop(released);
        queue.len().unwrap();
        line.say("released");
        let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
        assert_eq!(status.exit_status(), Some(0));
        assert_eq!(number(kept), 4, "the child's write reached the parent");
        assert_eq!(drain(&queue), [7]);
        line.say("the child has gone");
        line.expect("done");
    });
}

fn a_fork_keeps_its_views_while_the_parent_moves_on(daemon: &Daemon) {
    let mut parent = daemon.cast(parent_that_moves_on);
    parent.line.expect("released");
    let client = daemon.client();
    drop([(); 200].map(|()| client.put_object([0xff; LARGE]).unwrap()));
    parent.line.say("the arena has been reused");
    parent.line.expect("the child has gone");
    daemon.assert_drains();
    parent.line.say("done");
    parent.finish();
}

#[test]
#[ignore = "a role for child processes"]
fn parent_that_dies() {
    play(|client, mut line| {
        let claim = client.queue("q").unwrap().claim().unwrap();
        fork(|| {
            line.say("forked");
            line.expect("look");
            line.say(number(&claim));
        });
        thread::sleep(NEVER);
    });
}

fn a_fork_does_not_hide_the_death_of_its_parent(daemon: &Daemon) {
    let queue = daemon.queue();
    queue.put(item(4)).unwrap();
    let mut parent = daemon.cast(parent_that_dies);
    parent.line.expect("forked");
    parent.process.kill();
    let mut message = queue.get().unwrap();
    assert_eq!(message.attempt(), 2);
    message.make_mut().fill(0);
    drop(message);
    (0..200).for_each(|_| queue.put([0xff; LARGE]).unwrap());
    parent.line.say("look");
    parent.line.expect("4");
}
