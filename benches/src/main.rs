//! One process of a benchmark. The harness starts it with a [`Job`] as JSON, and ends it.

mod broker;
mod iceoryx;
mod jetstream;
mod payload;
mod roles;
mod timing;

use std::path::PathBuf;
use std::{env, thread};

use serde::Deserialize;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

#[derive(Deserialize)]
struct Job {
    role: Role,
    transport: Kind,
    /// The trial's own socket, server or prefix for shared memory.
    address: String,
    /// The trial's scratch directory.
    directory: PathBuf,
    /// Bytes in a message.
    size: usize,
    /// Messages that may wait in a queue.
    depth: u64,
    /// How many idle clients, or messages of backlog, there are.
    count: u64,
    seconds: f64,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Role {
    Produce,
    Consume,
    Ping,
    Echo,
    Churn,
    Publish,
    Subscribe,
    Idle,
    Probe,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "kebab-case")]
enum Kind {
    BrokerdPut,
    BrokerdLoan,
    BrokerdAck,
    Iceoryx2Blocking,
    Iceoryx2Polling,
    Jetstream,
}

/// A way to move numbered messages over named, one-way channels.
trait Transport {
    /// Gives a function that writes and sends one message, and waits while the channel is full.
    fn sender(&self, channel: &str) -> Result<impl FnMut(u64) -> Result>;

    /// Gives a function that waits for one message, and fails unless it has that number.
    fn receiver(&self, channel: &str) -> Result<impl FnMut(u64) -> Result>;
}

fn main() -> Result {
    let job = env::args().nth(1).ok_or("this is a part of the benchmarks; start benches/run")?;
    let job: Job = serde_json::from_str(&job)?;
    match (job.role, job.transport) {
        (Role::Publish, _) => broker::publish(&job),
        (Role::Subscribe, _) => broker::subscribe(&job),
        (Role::Idle, _) => broker::idle(&job),
        (Role::Probe, _) => broker::probe(&job),
        (_, Kind::Iceoryx2Blocking | Kind::Iceoryx2Polling) => {
            roles::play(&job, &iceoryx::Iceoryx::open(&job)?)
        }
        (_, Kind::Jetstream) => roles::play(&job, &jetstream::JetStream::open(&job)?),
        _ => roles::play(&job, &broker::Broker::open(&job)?),
    }
}

/// Keeps everything as it is, for the harness to measure.
fn rest() -> ! {
    loop {
        thread::park();
    }
}
