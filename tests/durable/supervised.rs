//! Durable queues under a supervisor, where the daemon's successor inherits its puts.

use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread;

use brokerd_client::{Client, ErrorKind};
use rustix::process::{Pid, Signal, kill_process};

use crate::kit::{State, ctl, durable, jobs, stop, texts};
use crate::support::{DEADLINE, Daemon, fails, mentions, wait_until};

fn kill_the_loop(client: &Client) {
    let pid = client.status().unwrap().pid;
    kill_process(Pid::from_raw(pid as i32).unwrap(), Signal::KILL).unwrap();
    wait_until("another has taken over", || client.status().unwrap().pid != pid);
}

fn message(number: u64) -> Vec<u8> {
    number.to_le_bytes().repeat(1 + number as usize % 3 * 200)
}

#[test]
fn kills_and_restarts_lose_and_repeat_nothing() {
    let state = State::new();
    let daemon = state.launch(&["--supervise", "--arena-size", "256MiB"]);
    let (client, sent, is_over) = (daemon.client(), AtomicU64::new(0), AtomicBool::new(false));
    let (producer, consumer) = (jobs(&daemon.client()), jobs(&daemon.client()));
    let mut taken = 0;
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Ordering::Relaxed) {
                let first = sent.load(Ordering::Relaxed);
                producer.put_many((first..first + 3).map(message)).unwrap();
                sent.store(first + 3, Ordering::Relaxed);
            }
        });
        for round in 0..15 {
            if round % 5 == 4 {
                ctl(&daemon, &["restart"]);
            } else {
                kill_the_loop(&client);
            }
            for _ in 0..10 {
                let claim = consumer.claim_timeout(DEADLINE).unwrap();
                assert!(*claim == message(taken) && claim.attempt() == 1, "at {taken}");
                claim.ack().unwrap();
                taken += 1;
            }
        }
        is_over.store(true, Ordering::Relaxed);
    });
    let mut other = state.launch(&[]);
    assert_eq!(other.process.wait().code(), Some(2));
    mentions(other.log(), &["another daemon"]);
    stop(daemon);

    let (_daemon, client) = state.start();
    let (queue, sent) = (jobs(&client), sent.into_inner());
    assert_eq!(queue.len().unwrap(), sent - taken);
    (taken..sent).for_each(|number| assert!(*queue.get().unwrap() == message(number)));
}

#[test]
fn a_restart_takes_up_a_state_directory_that_the_config_has_gained() {
    let state = State::new();
    let config = state.config("");
    let daemon = Daemon::launch(|socket| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_brokerd"));
        command.args(["--supervise", "--config", &config, "--socket"]).arg(socket);
        command
    });
    let client = daemon.client();
    fails(ErrorKind::Invalid, client.queue_with("jobs", &durable()));
    state.config("state_dir = 'state dir'");
    ctl(&daemon, &["restart"]);
    jobs(&client).put("first").unwrap();

    // The directory stays, whatever becomes of the config.
    state.config("this is a mistake");
    kill_the_loop(&client);
    jobs(&client).put("second").unwrap();
    stop(daemon);
    let (_daemon, client) = state.start();
    assert_eq!(texts(&jobs(&client)), ["first", "second"]);
}
