//! Supervised daemons, and programs that take their place.

use std::os::unix::fs::symlink;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
pub use std::thread;
pub use std::time::Duration;

pub use brokerd_client::Queue;
use rustix::process::{Pid, kill_process};

pub use crate::service::*;

pub const BROKERCTL: &str = env!("CARGO_BIN_EXE_brokerctl");

/// Runs its arguments. To search a `PATH`, `Command` would fork, and every client of every test
/// would then talk to its daemon.
pub fn env() -> Command {
    clean("/usr/bin/env")
}

/// A payload that says `number` throughout. Every other one is too large to be inline.
pub fn item(number: u32) -> Vec<u8> {
    number.to_le_bytes().repeat([4, 2000][number as usize % 2])
}

/// The number of an intact [`item`].
#[track_caller]
pub fn number(payload: &[u8]) -> u32 {
    let number = u32::from_le_bytes(*payload.first_chunk().unwrap());
    assert!(payload == item(number), "item {number} is torn");
    number
}

#[track_caller]
pub fn next(queue: &Queue) -> u32 {
    number(&queue.get_timeout(DEADLINE).unwrap())
}

pub fn pid(number: u32) -> Pid {
    Pid::from_raw(number as i32).unwrap()
}

pub fn has_ended(process: u32) -> bool {
    fs::read_to_string(format!("/proc/{process}/stat")).map_or(true, |stat| stat.contains(") Z "))
}

pub fn has_state(process: u32, state: char) -> bool {
    fs::read_to_string(format!("/proc/{process}/stat")).unwrap().contains(&format!(") {state} "))
}

/// `kill -9`, and waits until that has worked.
pub fn kill(process: u32) {
    kill_process(pid(process), Signal::KILL).unwrap();
    wait_until("the process has ended", || has_ended(process));
}

pub fn children(process: u32) -> Vec<u32> {
    let is_child = |other: &u32| {
        let status = fs::read_to_string(format!("/proc/{other}/status"));
        status.is_ok_and(|status| status.contains(&format!("\nPPid:\t{process}\n")))
    };
    let names = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.file_name());
    names.filter_map(|name| name.to_str()?.parse().ok()).filter(is_child).collect()
}

/// How many sockets have the listener's path, as those have that wait to be accepted.
pub fn sockets_at(path: &Path) -> usize {
    fs::read_to_string("/proc/net/unix").unwrap().matches(path.to_str().unwrap()).count()
}

pub fn open_files(process: u32) -> usize {
    fs::read_dir(format!("/proc/{process}/fd")).unwrap().count()
}

/// The command for a daemon at `socket`, whose program is a link beside it. `launcher` runs it.
pub fn command(launcher: &[&str], socket: &Path, config: &str) -> Command {
    let program = socket.with_file_name("brokerd");
    if !program.is_symlink() && !program.exists() {
        symlink(BROKERD, &program).unwrap();
    }
    let mut command = env();
    command.args(launcher).arg(program).args(arguments(socket, config));
    command
}

impl Daemon {
    pub fn supervised() -> Self {
        Self::supervised_with(&[], "arena_size = '256MiB'")
    }

    pub fn supervised_with(launcher: &[&str], config: &str) -> Self {
        let daemon = Self::launch(|socket| command(launcher, socket, config));
        daemon.await_log("listening");
        daemon
    }

    pub fn plain_client(&self) -> Client {
        Client::options().socket(&self.socket).socket_only(true).connect().unwrap()
    }

    pub fn program(&self) -> PathBuf {
        self.directory().join("brokerd")
    }

    /// Installs a copy of brokerd, which counts as another build, and returns its inode.
    pub fn install_build(&self) -> u64 {
        fs::rename(copy_program(BROKERD, self.directory()), self.program()).unwrap();
        self.program().metadata().unwrap().ino()
    }

    /// [`install_build`](Self::install_build), with another version of the rings in the copy.
    pub fn install_ring_version(&self, version: u32) -> u64 {
        // Other programs do the writing, for the reason in `copy_program`.
        let script = r#"label='brokerd ring version'
            at=$(LC_ALL=C grep -aboF "$label" "$0" | cut -d: -f1)
            printf "\\$1" | dd of="$0" bs=1 seek=$((at + ${#label})) conv=notrunc"#;
        let copy = copy_program(BROKERD, self.directory());
        let (status, text) =
            run(env().args(["sh", "-c", script]).arg(&copy).arg(format!("{version:o}")));
        assert_eq!(status, 0, "{text}");
        fs::rename(copy, self.program()).unwrap();
        self.program().metadata().unwrap().ino()
    }

    pub fn install_script(&self, script: &str) {
        let draft = self.directory().join("script");
        fs::write(&draft, format!("#!/bin/sh\n{script}\n")).unwrap();
        fs::rename(copy_program(draft, self.directory()), self.program()).unwrap();
    }

    /// A program that rehearses as brokerd does, and runs `script` when it is to take over.
    pub fn install_impostor(&self, script: &str) {
        let rehearsal = format!("case \"$*\" in *--rehearse) exec '{BROKERD}' \"$@\";; esac");
        self.install_script(&format!("{rehearsal}\n{script}"));
    }

    pub fn restart(&self) -> (i32, String) {
        run(clean(BROKERCTL).arg("--socket").arg(&self.socket).arg("restart"))
    }

    /// Kills the daemon, and runs `gap` before its supervisor can start the next.
    pub fn crash_and<T>(&self, client: &Client, gap: impl FnOnce() -> T) -> T {
        let daemon = loop_pid(client);
        self.process.pause();
        kill(daemon);
        let outcome = gap();
        self.process.signal(Signal::CONT);
        outcome
    }
}

/// The process that runs the loop.
#[track_caller]
pub fn loop_pid(client: &Client) -> u32 {
    client.status().unwrap().pid
}

/// The inode of the program that runs the loop.
pub fn running_build(client: &Client) -> u64 {
    fs::metadata(format!("/proc/{}/exe", loop_pid(client))).unwrap().ino()
}

pub fn original_build() -> u64 {
    fs::metadata(BROKERD).unwrap().ino()
}

/// Kills the daemon, and waits until another has taken over.
pub fn crash(client: &Client) {
    let daemon = loop_pid(client);
    kill(daemon);
    assert_ne!(loop_pid(client), daemon);
}

/// Sets its flag when it is dropped, so that a failing test's threads end too.
pub struct Stop<'s>(pub &'s AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

/// Runs `step` several times, and checks that a stream flows in order before and after each.
pub fn under_load(from: &Client, to: &Client, steps: usize, mut step: impl FnMut()) {
    let bounded = Settings::new().max_items(64);
    let [from, to] = [from, to].map(|client| client.queue_with("load", &bounded).unwrap());
    let (is_over, received) = (AtomicBool::new(false), AtomicU32::new(0));
    thread::scope(|scope| {
        let _stop = Stop(&is_over);
        scope.spawn(|| {
            let numbers = (0..).take_while(|_| !is_over.load(Relaxed));
            numbers.chain([u32::MAX]).for_each(|number| from.put(item(number)).unwrap());
        });
        scope.spawn(|| {
            for number in std::iter::repeat_with(|| next(&to)).take_while(|&it| it != u32::MAX) {
                assert_eq!(number, received.fetch_add(1, Relaxed));
            }
        });
        let await_flow = || {
            let before = received.load(Relaxed);
            wait_until("the stream flows", || received.load(Relaxed) > before + 200);
        };
        await_flow();
        for _ in 0..steps {
            step();
            await_flow();
        }
    });
}
