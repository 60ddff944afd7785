//! What the fault tests share.

use std::fs::{self, File};
use std::io::Write;
pub use std::thread;
pub use std::time::{Duration, Instant};

pub use brokerd_client::ErrorKind::*;
pub use brokerd_client::{Client, Queue, Settings};
pub use rustix::process::Signal;

pub use crate::support::role::{Child, play};
pub use crate::support::{DEADLINE, Daemon, Process, backlog, fails, mentions, wait_until};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// A timeout that is meant to run out.
pub const BRIEF: Duration = Duration::from_millis(20);

/// A payload that says `number` throughout, so that a torn one shows. Sizes cycle through inline
/// ones and blocks.
pub fn item(number: u32) -> Vec<u8> {
    number.to_le_bytes().repeat([1, 16, 128, 1000, 16, 1000, 20_000][number as usize % 7])
}

/// The number of an intact [`item`].
#[track_caller]
pub fn number(payload: &[u8]) -> u32 {
    let number = u32::from_le_bytes(*payload.first_chunk().unwrap());
    assert!(payload == item(number), "item {number} is torn");
    number
}

/// Numbers that a child writes down as it goes, for the test to read after killing it.
pub struct Diary(File);

impl Diary {
    pub fn begin() -> Self {
        Self(File::create("diary").unwrap())
    }

    pub fn note(&mut self, number: u32) {
        self.0.write_all(&number.to_le_bytes()).unwrap();
    }

    pub fn read(daemon: &Daemon) -> Vec<u32> {
        let bytes = fs::read(daemon.directory().join("diary")).unwrap();
        bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect()
    }
}

/// A seeded source of numbers below a bound.
pub struct Dice(pub u64);

impl Dice {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.0 >> 33) as usize % bound
    }
}

/// Waits until the daemon has dealt with every client but these few.
#[track_caller]
pub fn await_clients(client: &Client, count: u64) {
    wait_until("the other clients have gone", || client.status().unwrap().clients == count);
}

/// Checks that a new client can pass messages.
#[track_caller]
pub fn assert_serves(daemon: &Daemon) {
    let queue = daemon.client().anonymous_queue(&Settings::new()).unwrap();
    for next in 0..7 {
        queue.put(item(next)).unwrap();
        assert_eq!(number(&queue.get().unwrap()), next);
    }
}
