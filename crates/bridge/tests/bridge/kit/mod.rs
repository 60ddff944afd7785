//! What the tests share.

mod harness;
mod machine;
mod network;
mod server;

use std::fs::File;
use std::ops::Range;
use std::path::PathBuf;
pub use std::process::Command;
use std::process::{Child, ExitStatus, Stdio};
pub use std::time::Duration;
use std::time::Instant;
pub use std::{env, fs, thread};

pub use brokerd_client::{Claim, Envelope, Queue, Settings};
pub use rustix::process::Signal;
use rustix::process::{Pid, WaitId, WaitIdOptions, kill_process, waitid};

pub use self::harness::*;
pub use self::machine::*;
pub use self::network::*;
pub use self::server::*;

/// Far longer than anything should take, even on a busy machine.
pub const DEADLINE: Duration = Duration::from_secs(60);

pub const BRIDGE: &str = env!("CARGO_BIN_EXE_brokerd-bridge");

/// A command that knows of no daemon.
pub fn command(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", env::var("PATH").unwrap_or_default());
    command
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < DEADLINE, "timed out waiting until {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

#[track_caller]
pub fn mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is missing from: {text}");
    }
}

/// A child that is killed when the test ends, and whose log is shown if that failed.
pub struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    pub fn spawn(command: &mut Command, log: PathBuf) -> Self {
        let file = File::create(&log).unwrap();
        Self { child: command.stdin(Stdio::null()).stderr(file).spawn().unwrap(), log }
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    #[track_caller]
    pub fn await_log(&self, text: &str) {
        wait_until(&format!("the log says {text:?}"), || self.log().contains(text));
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
        if signal == Signal::STOP {
            // Its other threads go on until one has taken the signal.
            let pid = Pid::from_child(&self.child);
            let options = WaitIdOptions::STOPPED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
            wait_until("all its threads have stopped", || {
                waitid(WaitId::Pid(pid), options).unwrap().is_some()
            });
        }
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    pub fn terminate(&mut self) -> ExitStatus {
        self.signal(Signal::TERM);
        wait_until("the process exits", || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        let log = fs::read_to_string(&self.log).unwrap_or_default();
        if thread::panicking() {
            eprintln!("--- {}\n{log}", self.log.display());
        } else {
            assert!(!log.contains("panicked"), "{log}");
        }
    }
}

/// A payload of at least four bytes, which differs throughout from that of any other number.
pub fn item(number: u32, len: usize) -> Vec<u8> {
    // A period that divides no chunk's size shows a chunk that is out of place.
    let period: Vec<u8> = (0..251).map(|at| (at + number) as u8).collect();
    let mut bytes = period.repeat(len / period.len() + 1);
    bytes[..4].copy_from_slice(&number.to_le_bytes());
    bytes.truncate(len);
    bytes
}

/// The number of an intact [`item`].
#[track_caller]
pub fn number(payload: &[u8]) -> u32 {
    let number = u32::from_le_bytes(*payload.first_chunk().unwrap());
    assert!(payload == item(number, payload.len()), "item {number} is damaged");
    number
}

pub fn fill(queue: &Queue, numbers: Range<u32>, len: usize) {
    numbers.for_each(|number| queue.put_timeout(item(number, len), DEADLINE).unwrap());
}

#[track_caller]
pub fn claim(queue: &Queue) -> Claim {
    queue.claim_timeout(DEADLINE).unwrap()
}

/// Finishes the next `count` items, and gives their numbers.
#[track_caller]
pub fn finish(queue: &Queue, count: u32) -> Vec<u32> {
    let finish_one = |_| {
        let job = claim(queue);
        let number = number(&job);
        job.ack().unwrap();
        number
    };
    (0..count).map(finish_one).collect()
}

pub fn range(numbers: Range<u32>) -> Vec<u32> {
    numbers.collect()
}

pub fn sorted(mut numbers: Vec<u32>) -> Vec<u32> {
    numbers.sort_unstable();
    numbers
}
