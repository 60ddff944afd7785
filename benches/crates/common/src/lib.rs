//! What the Rust processes of the benchmarks share. The harness gives each a [`Job`], and ends it.

pub mod payload;
mod roles;
mod timing;

use std::path::PathBuf;
use std::{env, thread};

use serde::Deserialize;

pub use roles::play;
pub use timing::report;

pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

#[derive(Deserialize)]
pub struct Job {
    pub role: Role,
    pub transport: Kind,
    /// The trial's own socket, server or prefix for shared memory.
    pub address: String,
    /// The trial's scratch directory.
    pub directory: PathBuf,
    /// Bytes in a message.
    pub size: usize,
    /// Messages that may wait in a queue.
    pub depth: u64,
    /// How many idle clients, queues or messages of backlog, there are.
    pub count: u64,
    pub seconds: f64,
}

impl Job {
    pub fn from_arguments() -> Result<Self> {
        let json =
            env::args().nth(1).ok_or("this is a part of the benchmarks; start benches/run")?;
        Ok(serde_json::from_str(&json)?)
    }
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    Produce,
    Consume,
    Ping,
    Echo,
    Churn,
    Publish,
    Subscribe,
    Idle,
    Queues,
    Probe,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    BrokerdPut,
    BrokerdLoan,
    BrokerdAck,
    Iceoryx2Blocking,
    Iceoryx2Polling,
    Jetstream,
}

/// A way to move numbered messages over named, one-way channels.
pub trait Transport {
    /// Gives a function that writes and sends one message, and waits while the channel is full.
    fn sender(&self, channel: &str) -> Result<impl FnMut(u64) -> Result>;

    /// Gives a function that waits for one message, and fails unless it has that number.
    fn receiver(&self, channel: &str) -> Result<impl FnMut(u64) -> Result>;
}

/// Keeps everything as it is, for the harness to measure.
pub fn rest() -> ! {
    loop {
        thread::park();
    }
}
