//! Readers consume, through a mapping that they cannot make writable.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::ptr::null_mut;

use brokerd_protocol::{Hello, Post, Request, VERSION};
use rustix::fs::{FallocateFlags, Mode, fallocate, fchmod};
use rustix::io::{Errno, pwrite};
use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap, mprotect};
use rustix::process::{Pid, WaitOptions, waitpid};

use crate::kit::*;
use crate::support::role::play;

fn with_readers(more: &str) -> Daemon {
    Daemon::with_config(&format!(
        "[namespaces.default]\narena_size = '16MiB'\nusers = [{ALICE}]\nreaders = [{BOB}]\n\
         reader_groups = [{TEAM}]\n{more}"
    ))
}

#[test]
fn a_reader_consumes_and_its_writes_stay_its_own() {
    if lacks_root() {
        return;
    }
    let daemon = with_readers("");
    let (member, reader) = (daemon.client(), daemon.join_as(BOB, &[], "default").unwrap());
    let (outlet, inlet) = (reader.queue("jobs").unwrap(), member.queue("jobs").unwrap());
    (0..40).for_each(|number| inlet.put([number; 8 * KIB]).unwrap());
    for number in 0..20 {
        let mut message = outlet.get().unwrap();
        assert!(message.is_in_arena());
        message.make_mut()[0] = 255;
        assert!(!message.is_in_arena());
        assert_eq!(message[..2], [255, number]);
    }
    (20..40).for_each(|_| outlet.claim().unwrap().ack().unwrap());

    let subscription = reader.topic("news").unwrap().subscribe(&Settings::new()).unwrap();
    member.topic("news").unwrap().publish(b"extra").unwrap();
    assert_eq!(&*subscription.get().unwrap(), b"extra");
    let object = member.put_object([7; KIB]).unwrap();
    assert_eq!(*reader.object(object.handle()).unwrap(), [7; KIB]);
    drop(object);
    daemon.assert_drains();
}

#[test]
fn a_reader_adds_nothing_and_ends_nothing() {
    if lacks_root() {
        return;
    }
    let daemon = with_readers("");
    let kept = daemon.client().queue("jobs").unwrap();
    kept.put(b"kept").unwrap();
    for (uid, groups) in [(BOB, &[][..]), (CAROL, &[TEAM])] {
        let reader = daemon.join_as(uid, groups, "default").unwrap();
        let queue = reader.queue("jobs").unwrap();
        mentions(fails(Denied, queue.put(b"small")), &["reader", &uid.to_string()]);
        fails(Denied, queue.put([0; 8 * KIB]));
        fails(Denied, queue.loan(KIB));
        fails(Denied, reader.create_object(KIB));
        fails(Denied, reader.topic("news").unwrap().publish(b"fake"));
        fails(Denied, queue.purge());
        fails(Denied, queue.shutdown());
        fails(Denied, queue.delete());
    }
    assert_eq!(kept.len().unwrap(), 1);
    // What is said of a user beats what is said of its group.
    daemon.join_as(ALICE, &[TEAM], "default").unwrap().queue("jobs").unwrap().put(b"").unwrap();
}

/// The outcome of each way of writing through a descriptor.
fn write_attempts(arena: &OwnedFd) -> [Result<(), Errno>; 4] {
    let (read, write) = (ProtFlags::READ, ProtFlags::WRITE);
    // SAFETY: these make new mappings, of which nothing is dereferenced.
    let map = |access| unsafe { mmap(null_mut(), 4096, access, MapFlags::SHARED, arena, 0) };
    [
        map(read | write).map(drop),
        // SAFETY: the mapping is the one just made.
        unsafe { mprotect(map(read).unwrap(), 4096, MprotectFlags::WRITE) },
        pwrite(arena, b"x", 0).map(drop),
        fallocate(arena, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, 4096),
    ]
}

#[test]
fn a_readers_descriptor_cannot_be_made_writable() {
    if lacks_root() {
        return;
    }
    let daemon = with_readers("");
    as_user(ALICE, &[], || assert_eq!(write_attempts(&daemon.greet("default").1[0]), [Ok(()); 4]));
    as_user(BOB, &[], || {
        let arena = &daemon.greet("default").1[0];
        let refusals = [Errno::ACCESS, Errno::ACCESS, Errno::BADF, Errno::BADF];
        assert_eq!(write_attempts(arena), refusals.map(Err));
        assert_eq!(fchmod(arena, Mode::all()), Err(Errno::PERM));

        let reopen = |fd| File::options().write(true).open(format!("/proc/self/fd/{fd}"));
        reopen(File::open("/dev/null").as_ref().unwrap().as_raw_fd()).unwrap();
        assert_eq!(reopen(arena.as_raw_fd()).unwrap_err().raw_os_error(), Some(libc::EACCES));
    });
}

#[test]
#[ignore = "a role for child processes"]
fn reader_that_forks() {
    play(|root, mut line| {
        let socket = root.socket().to_owned();
        drop(root);
        // SAFETY: `setuid` takes a number and touches no memory.
        assert_eq!(unsafe { libc::setuid(BOB) }, 0);
        let queue = Client::connect(&socket).unwrap().queue("jobs").unwrap();
        fails(Limit, Client::connect(&socket));
        let mut message = queue.get().unwrap();
        // SAFETY: the only other thread is the test harness, which waits and holds no lock.
        let Some(child) = Pid::from_raw(unsafe { libc::fork() }) else {
            line.hear();
            let is_intact = *message == [1; 64 * KIB];
            message.make_mut().fill(2);
            // SAFETY: this ends the process, without running the parent's exit handlers.
            unsafe { libc::_exit((!is_intact).into()) }
        };
        drop(message);
        queue.len().unwrap();
        line.say("released");
        let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
        assert_eq!(status.exit_status(), Some(0));
    });
}

#[test]
fn a_readers_fork_keeps_its_views_even_at_the_limit_on_connections() {
    if lacks_root() {
        return;
    }
    let daemon = with_readers("per_client.max_connections = 1");
    let client = daemon.client();
    client.queue("jobs").unwrap().put([1; 64 * KIB]).unwrap();
    let mut reader = daemon.cast(reader_that_forks);
    reader.line.expect("released");
    drop([(); 20].map(|()| client.put_object([0xff; 64 * KIB]).unwrap()));
    reader.line.say("the arena has been reused");
    reader.finish();
    wait_until("the pin has gone", || client.status().unwrap().arena.live_bytes == 0);
}

#[test]
fn a_made_up_ticket_does_not_let_a_reader_put() {
    if lacks_root() {
        return;
    }
    let daemon = with_readers("");
    let queue = daemon.client().queue("jobs").unwrap();
    let mut socket = as_user(BOB, &[], || UnixStream::connect(&daemon.socket).unwrap());
    let (mut frames, ticket) = (Vec::new(), Some(Default::default()));
    Request::Hello(Hello { version: VERSION, ..Hello::default() }).encode(1, &mut frames);
    Request::Put {
        queue: queue.handle(),
        post: Post::default(),
        timeout: None,
        ticket,
        or_direct: false,
    }
    .encode(2, &mut frames);
    socket.write_all(&frames).unwrap();
    socket.shutdown(Shutdown::Write).unwrap();
    let mut answers = Vec::new();
    socket.read_to_end(&mut answers).unwrap();
    mentions(String::from_utf8_lossy(&answers), &["denied", "reader"]);
    assert_eq!(queue.len().unwrap(), 0);
}
