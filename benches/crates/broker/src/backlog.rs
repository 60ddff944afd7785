//! What a client notices of supervision while a long backlog stands.

use std::thread;
use std::time::{Duration, Instant};

use bench_common::{Job, Result, Tally, payload, percentile, report, rest};
use brokerd_client::Queue;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use crate::connect;

/// A snapshot is due when the journal is twice its size, which takes a stream about three times
/// the backlog's messages.
const STREAMED_PER_QUEUED: u64 = 10;

/// Of a longer backlog, a snapshot has only what has not spilled.
const MOST_IN_MEMORY: u64 = 1_000_000;

const BETWEEN_REQUESTS: Duration = Duration::from_micros(500);

fn fill(job: &Job) -> Result<Queue> {
    let queue = connect(job)?.queue("backlog")?;
    let mut buffer = vec![0; job.size];
    for sequence in 0..job.count {
        payload::write(&mut buffer, sequence);
        queue.put(buffer.as_slice())?;
    }
    check_length(&queue, job.count)?;
    Ok(queue)
}

fn check_length(queue: &Queue, expected: u64) -> Result {
    match queue.len()? {
        length if length == expected => Ok(()),
        length => Err(format!("the backlog has {length} messages, not {expected}").into()),
    }
}

/// Kills the trial's daemon, and reports when the next one answered, if it has every message.
pub fn recover(job: &Job) -> Result {
    let queue = fill(job)?;
    let client = queue.client();
    let doomed = client.status()?.pid;
    let pid = Pid::from_raw(doomed.try_into()?).ok_or("the daemon has no process id")?;
    let killed = Instant::now();
    kill_process(pid, Signal::KILL)?;
    // A signal takes a moment to arrive.
    while client.status()?.pid == doomed {}
    let first_answer = killed.elapsed();
    check_length(&queue, job.count)?;
    for sequence in 0..job.count {
        payload::check_whole(&queue.get()?, job, sequence)?;
    }
    report(json!({ "first_answer": first_answer.as_secs_f64() }));
    rest()
}

/// Times requests until the stream that counts in the tally has caused several snapshots.
pub fn watch(job: &Job) -> Result {
    let queue = fill(job)?;
    let streamed = Tally::open(job, 0)?;
    report(json!({}));
    let (started, mut times) = (Instant::now(), Vec::new());
    while streamed.get() < STREAMED_PER_QUEUED * job.count.min(MOST_IN_MEMORY)
        || started.elapsed().as_secs_f64() < job.seconds
    {
        thread::sleep(BETWEEN_REQUESTS);
        let asked = Instant::now();
        check_length(&queue, job.count)?;
        times.push(asked.elapsed());
    }
    report(json!({
        "rate": streamed.get() as f64 / started.elapsed().as_secs_f64(),
        "p99": percentile(&mut times, 99).as_secs_f64(),
        "longest": percentile(&mut times, 100).as_secs_f64(),
    }));
    rest()
}
