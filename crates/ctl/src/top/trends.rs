//! The latest reading, and the rates and history that earlier ones add to it.

use std::collections::{HashMap, VecDeque};

use brokerd_client::{Handle, QueueInfo};
use serde::Serialize;

use crate::reading::Reading;

/// How many readings a sparkline shows.
pub const HISTORY: usize = 16;

/// A queue's recent past.
#[derive(Default, Serialize)]
pub struct Trend {
    pub put_per_second: f64,
    pub done_per_second: f64,
    #[serde(skip)]
    pub depths: VecDeque<f32>,
    #[serde(skip)]
    pub done_rates: VecDeque<f32>,
    /// The totals that the next rates start from.
    #[serde(skip)]
    counted: (u64, u64),
}

impl Trend {
    /// The first reading has no `seconds` before it, and so no rates.
    fn record(&mut self, queue: &QueueInfo, seconds: Option<f64>) {
        let (put, done) = (queue.totals.put, queue.totals.done);
        if let Some(seconds) = seconds {
            self.put_per_second = put.saturating_sub(self.counted.0) as f64 / seconds;
            self.done_per_second = done.saturating_sub(self.counted.1) as f64 / seconds;
            remember(&mut self.done_rates, self.done_per_second as f32);
        }
        remember(&mut self.depths, queue.ready as f32);
        self.counted = (put, done);
    }
}

fn remember(history: &mut VecDeque<f32>, value: f32) {
    if history.len() == HISTORY {
        history.pop_front();
    }
    history.push_back(value);
}

pub struct Trends {
    pub reading: Reading,
    by_queue: HashMap<Handle, Trend>,
}

impl Trends {
    pub fn new(reading: Reading) -> Self {
        let mut trends = Self { reading, by_queue: HashMap::new() };
        trends.record(None);
        trends
    }

    pub fn advance(&mut self, reading: Reading) {
        let (before, now) = (&self.reading.status, &reading.status);
        if now.pid != before.pid || now.uptime_us <= before.uptime_us {
            // Another daemon may give the same handles to other queues.
            *self = Self::new(reading);
            return;
        }
        let seconds = (now.uptime_us - before.uptime_us) as f64 / 1e6;
        self.reading = reading;
        self.record(Some(seconds));
    }

    fn record(&mut self, seconds: Option<f64>) {
        let mut before = std::mem::take(&mut self.by_queue);
        self.by_queue.reserve(self.reading.queues.len());
        for queue in &self.reading.queues {
            let mut trend = before.remove(&queue.handle).unwrap_or_default();
            trend.record(queue, seconds);
            self.by_queue.insert(queue.handle, trend);
        }
    }

    pub fn of(&self, queue: &QueueInfo) -> &Trend {
        &self.by_queue[&queue.handle]
    }
}
