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
    a_fork_does_not_see_what_its_parent_writes_later,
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

#[test]
#[ignore = "a role for child processes"]
fn parent_that_writes() {
    play(|client, mut line| {
        const LEN: usize = 1 << 20;
        let queue = client.queue("q").unwrap();
        // The daemon gives the rest of this block to the messages.
        let mut draft = client.create_object(8 * LEN).unwrap();
        draft[0] = 7;
        draft.truncate(1);
        let object = draft.seal().unwrap();
        (0..2).for_each(|_| queue.put(vec![0; LEN]).unwrap());
        let mut messages = [(); 2].map(|()| queue.get().unwrap());

        for value in [1, 2] {
            messages.iter_mut().for_each(|message| message.make_mut().fill(value));
            let child = fork(|| {
                line.expect("look");
                assert!(messages.iter().all(|message| message.iter().all(|&byte| byte == value)));
                assert_eq!(*object, [7]);
            });
            messages.iter_mut().for_each(|message| message.make_mut().fill(9));
            line.say("written");
            let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
            assert_eq!(status.exit_status(), Some(0));
        }
    });
}

fn a_fork_does_not_see_what_its_parent_writes_later(daemon: &Daemon) {
    let mut parent = daemon.cast(parent_that_writes);
    for _ in 0..2 {
        parent.line.expect("written");
        parent.line.say("look");
    }
    parent.finish();
}
