//! What the Rust processes of the benchmarks share. The harness gives each a [`Job`], and ends it.

mod crowd;
pub mod payload;
mod roles;
mod tally;
mod timing;

use std::path::PathBuf;
use std::time::Instant;
use std::{env, thread};

use serde::Deserialize;

pub use roles::play;
pub use tally::Tally;
pub use timing::{latency, percentile, report};

pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

#[derive(Deserialize)]
pub struct Job {
    pub role: Role,
    pub transport: Kind,
    /// The trial's own socket, server or prefix for shared memory.
    pub address: String,
    /// The trial's scratch directory.
    pub directory: PathBuf,
    /// Bytes in a message, at most.
    pub size: usize,
    /// The sizes that messages have in turn, if they differ.
    #[serde(default)]
    pub sizes: Vec<usize>,
    /// Messages that may wait in a queue.
    pub depth: u64,
    /// How many idle clients, queues or messages of backlog, there are.
    pub count: u64,
    pub seconds: f64,
    /// Seconds from one round trip to the next, unless they follow at once.
    pub interval: Option<f64>,
    #[serde(default = "one")]
    pub producers: usize,
    #[serde(default = "one")]
    pub consumers: usize,
    /// Which of the producers, or of the consumers, this is.
    #[serde(default)]
    pub index: usize,
    /// Whether producers deal messages to the consumers in turn, since those cannot compete.
    #[serde(default)]
    pub dealt: bool,
    #[serde(skip, default = "Instant::now")]
    pub started: Instant,
}

fn one() -> usize {
    1
}

impl Job {
    pub fn from_arguments() -> Result<Self> {
        let json =
            env::args().nth(1).ok_or("this is a part of the benchmarks; start benches/run")?;
        Ok(serde_json::from_str(&json)?)
    }

    #[inline]
    pub fn size_of(&self, sequence: u64) -> usize {
        match self.sizes.len() {
            0 => self.size,
            len => self.sizes[sequence as usize % len],
        }
    }
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    Produce,
    Consume,
    Ping,
    Echo,
    Call,
    Serve,
    Churn,
    Feed,
    Drain,
    Burst,
    Recover,
    Watch,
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
    BrokerdLoanAck,
    BrokerdBatches,
    BrokerdDurable,
    BrokerdUnbounded,
    Iceoryx2Blocking,
    Iceoryx2Polling,
    Jetstream,
    Pipe,
    Redis,
    Seqpacket,
    ShaqBlocking,
    ShaqPolling,
}

/// A way to move numbered messages over named, one-way channels.
pub trait Transport {
    /// Gives a function that writes and sends one message, and waits while the channel is full.
    fn sender(&self, channel: &str) -> Result<impl FnMut(u64) -> Result>;

    /// Gives a function that waits for one message, and returns its number.
    fn receiver(&self, channel: &str) -> Result<impl FnMut() -> Result<u64>>;
}

/// Keeps everything as it is, for the harness to measure.
pub fn rest() -> ! {
    loop {
        thread::park();
    }
}
