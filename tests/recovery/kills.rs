//! `kill -9` of the daemon at random moments: at work, in its recovery, and in a restart.

use std::process::Command;
use std::sync::mpsc::{self, TryRecvError};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use brokerd_client::{Client, ErrorKind};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use crate::load::Load;
use crate::support::{Daemon, fails, wait_until};
use crate::visitors;

const QUICK_KILLS: u32 = 40;

struct Killer<'a> {
    daemon: &'a Daemon,
    client: Client,
    dice: u64,
    kills: u32,
    /// Those that came right after another, before the new daemon was seen to answer.
    repeated_kills: u32,
    restarts: u32,
}

impl Killer<'_> {
    fn below(&mut self, bound: u64) -> u64 {
        self.dice = self.dice.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.dice >> 33) % bound
    }

    fn sleep_up_to(&mut self, millis: u64) {
        thread::sleep(Duration::from_micros(self.below(1000 * millis)));
    }

    /// Kills the supervisor's child as soon as there is one, and waits until it is dead.
    fn kill(&mut self) {
        let supervisor = self.daemon.process.0.id();
        let children = format!("/proc/{supervisor}/task/{supervisor}/children");
        let child = || Pid::from_raw(fs::read_to_string(&children).ok()?.trim().parse().ok()?);
        let try_to_kill = || {
            let pid = child()?;
            let process = pidfd_open(pid, PidfdFlags::empty()).ok()?;
            let has_ended = |timeout: Option<Timespec>| {
                poll(&mut [PollFd::new(&process, PollFlags::IN)], timeout.as_ref())
            };
            // The id may have gone to another process before the descriptor was opened.
            let is_running = child() == Some(pid) && has_ended(Some(Timespec::default())) == Ok(0);
            is_running.then(|| pidfd_send_signal(&process, Signal::KILL))?.ok()?;
            has_ended(None).ok()
        };
        wait_until("there is a daemon to kill", || try_to_kill().is_some());
        self.kills += 1;
    }

    /// At most three daemons in a row die before they are ready, so the supervisor goes on.
    fn strike(&mut self, round: u32) {
        let before = self.client.status().unwrap().pid;
        self.sleep_up_to(50);
        match round % 10 {
            3 => {
                self.client.restart().unwrap();
                self.restarts += 1;
            }
            7 => thread::scope(|scope| {
                let client = self.client.clone();
                let restart = scope.spawn(move || client.restart());
                self.sleep_up_to(100);
                self.kill();
                // If the installed program is the one that was killed, the restart has failed.
                match restart.join().unwrap() {
                    Ok(()) => self.restarts += 1,
                    failed => drop(fails(ErrorKind::Other, failed)),
                }
            }),
            _ => {
                self.kill();
                for _ in 0..[0, 1, 0, 2][round as usize % 4] {
                    self.sleep_up_to(4);
                    self.kill();
                    self.repeated_kills += 1;
                }
            }
        }
        assert_ne!(self.client.status().unwrap().pid, before);
    }
}

#[test]
fn nothing_is_lost_repeated_or_reordered() {
    let kills = env::var("BROKERD_TEST_KILLS")
        .map_or(QUICK_KILLS, |kills| kills.parse().expect("BROKERD_TEST_KILLS is a number"));
    let daemon = Daemon::launch(|socket| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_brokerd"));
        command.arg("--socket").arg(socket).args(["--arena-size", "64MiB"]);
        command.arg("--state-dir").arg(socket.with_file_name("state"));
        command.env_remove("BROKERD_CONFIG");
        command
    });
    let (client, started) = (daemon.client(), Instant::now());
    let mut load = Load::start(&daemon);
    let visits = daemon.client().queue(visitors::QUEUE).unwrap();
    let dice = std::process::id().into();
    let mut killer =
        Killer { daemon: &daemon, client, dice, kills: 0, repeated_kills: 0, restarts: 0 };

    let visits = thread::scope(|scope| {
        let (leash, watch) = mpsc::channel::<()>();
        let daemon = &daemon;
        let host = scope.spawn(move || {
            let goes_on = |_: &u32| watch.try_recv() == Err(TryRecvError::Empty);
            (0..).take_while(goes_on).map(|visit| visitors::receive(daemon, &visits, visit)).count()
        });
        for round in 0.. {
            if killer.kills >= kills || host.is_finished() {
                break;
            }
            killer.strike(round);
            if round % 3 != 0 {
                load.await_progress();
            }
            daemon.feed_watchdog();
        }
        drop(leash);
        host.join().unwrap()
    });
    assert!(visits > 0);
    let items = load.finish(&daemon);
    daemon.assert_drains();
    let Killer { client, kills, repeated_kills, restarts, .. } = killer;
    wait_until("every other client has gone", || client.status().unwrap().clients == 1);
    assert_eq!(client.daemon_identity(), daemon.client().daemon_identity());
    println!(
        "{kills} kills ({repeated_kills} of a daemon that had just started), {restarts} restarts and \
         {visits} killed clients in {:.0?}: {items} items checked, and none lost, repeated or reordered",
        started.elapsed()
    );
}
