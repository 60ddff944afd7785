//! The timed window. A line of JSON tells the harness when it opens, and another what it held.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::{Job, Result};

const WARM_UP: Duration = Duration::from_millis(150);

pub fn report(figures: Value) {
    println!("{figures}");
}

/// Calls `step` with 0, 1, 2 and so on, and reports how often it ran.
pub fn rate(job: &Job, mut step: impl FnMut(u64) -> Result) -> Result {
    // Reading the clock for every small message would show in the result.
    let stride = if job.size <= 4096 { 256 } else { 1 };
    let first = warm_up(job, &mut step)?;
    let (started, mut next) = (Instant::now(), first);
    while started.elapsed().as_secs_f64() < job.seconds {
        (next..next + stride).try_for_each(&mut step)?;
        next += stride;
    }
    report(json!({ "rate": (next - first) as f64 / started.elapsed().as_secs_f64() }));
    Ok(())
}

/// Like [`rate`], but also times each call.
pub fn latency(job: &Job, mut step: impl FnMut(u64) -> Result) -> Result {
    let mut next = warm_up(job, &mut step)?;
    let mut nanos = Vec::new();
    let started = Instant::now();
    let mut last = started;
    while (last - started).as_secs_f64() < job.seconds {
        step(next)?;
        next += 1;
        let now = Instant::now();
        nanos.push(u32::try_from((now - last).as_nanos()).unwrap_or(u32::MAX));
        last = now;
    }
    let count = nanos.len();
    let mut percentile = |p| f64::from(*nanos.select_nth_unstable(count * p / 100).1) / 1e9;
    let rate = count as f64 / (last - started).as_secs_f64();
    report(json!({ "rate": rate, "p50": percentile(50), "p99": percentile(99) }));
    Ok(())
}

/// Runs until a full queue's memory has been touched, and returns the next number.
fn warm_up(job: &Job, step: &mut impl FnMut(u64) -> Result) -> Result<u64> {
    // The first step waits for the other processes to start.
    step(0)?;
    let (started, mut next) = (Instant::now(), 1);
    while next < job.depth + 4 || started.elapsed() < WARM_UP {
        step(next)?;
        next += 1;
    }
    report(json!({}));
    Ok(next)
}
