//! The timed window. A line of JSON tells the harness when it opens, and another what it held.

use std::thread;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::{Job, Result};

const WARM_UP: Duration = Duration::from_millis(150);

/// Paced steps before the window, in which whatever adapts to the pace can do so.
const SETTLING_STEPS: u64 = 10;

pub fn report(figures: Value) {
    println!("{figures}");
}

/// Calls `step` with 0, 1, 2 and so on, and reports how often it ran.
pub fn rate(job: &Job, mut step: impl FnMut(u64) -> Result) -> Result {
    // Reading the clock for every small message would show in the result.
    let stride = if job.size <= 4096 { 256 } else { job.sizes.len().max(1) as u64 };
    let first = warm_up(job.depth + 4, &mut step)?;
    report(json!({}));
    let (started, mut next) = (Instant::now(), first);
    while started.elapsed().as_secs_f64() < job.seconds {
        (next..next + stride).try_for_each(&mut step)?;
        next += stride;
    }
    report(json!({ "rate": (next - first) as f64 / started.elapsed().as_secs_f64() }));
    Ok(())
}

/// Like [`rate`], but also times each call, and keeps to the job's interval if it has one.
pub fn latency(job: &Job, mut step: impl FnMut(u64) -> Result) -> Result {
    let interval = job.interval.map(Duration::from_secs_f64);
    let mut next = warm_up(1, &mut step)?;
    if let Some(interval) = interval {
        for _ in 0..SETTLING_STEPS {
            thread::sleep(interval);
            step(next)?;
            next += 1;
        }
    }
    report(json!({}));
    let mut times = Vec::with_capacity(1 << 20);
    let started = Instant::now();
    let (end, mut last) = (started + Duration::from_secs_f64(job.seconds), started);
    while last < end {
        if let Some(interval) = interval {
            let due = started + interval * (times.len() as u32 + 1);
            thread::sleep(due.saturating_duration_since(last));
            last = Instant::now();
        }
        step(next)?;
        next += 1;
        let now = Instant::now();
        times.push(u32::try_from((now - last).as_nanos()).unwrap_or(u32::MAX));
        last = now;
    }
    let rate = times.len() as f64 / (last - started).as_secs_f64();
    let [p50, p99] = [50, 99].map(|percent| f64::from(percentile(&mut times, percent)) / 1e9);
    report(json!({ "rate": rate, "p50": p50, "p99": p99 }));
    Ok(())
}

pub fn percentile<T: Copy + Ord>(values: &mut [T], percent: usize) -> T {
    *values.select_nth_unstable((values.len() - 1) * percent / 100).1
}

/// Runs for a while and at least `steps` times, and returns the next number.
fn warm_up(steps: u64, step: &mut impl FnMut(u64) -> Result) -> Result<u64> {
    // The first step waits for the other processes to start.
    step(0)?;
    let (started, mut next) = (Instant::now(), 1);
    while next < steps || started.elapsed() < WARM_UP {
        step(next)?;
        next += 1;
    }
    Ok(next)
}
