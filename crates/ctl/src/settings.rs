//! A queue's or a subscription's settings, as flags.

use std::time::Duration;

use brokerd_client::{Order, Settings, WhenFull};
use brokerd_protocol::wire::micros;
use clap::Args;

use brokerd_units::{parse_duration, parse_size};

#[derive(Args)]
pub struct SettingFlags {
    /// The most messages that may wait [default: no bound]
    #[arg(long, value_name = "N")]
    max_items: Option<u64>,
    /// The most payload bytes that may wait, such as 64MiB [default: no bound]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_bytes: Option<u64>,
    /// What a put does at a bound: block, refuse or drop-oldest [default: block]
    #[arg(long, value_name = "POLICY")]
    when_full: Option<WhenFull>,
    /// The order of delivery: fifo, priority or shuffle [default: fifo]
    #[arg(long)]
    order: Option<Order>,
    /// How often a message may be tried before it becomes a dead letter [default: 5]
    #[arg(long, value_name = "N")]
    max_attempts: Option<u32>,
    /// The time to live of messages that state none, such as 10m [default: no limit]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    ttl: Option<Duration>,
    /// The seed of a shuffle [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// How many messages a shuffle keeps back to mix with [default: 0]
    #[arg(long, value_name = "N")]
    min_after_dequeue: Option<u64>,
}

impl SettingFlags {
    pub fn settings(&self) -> Settings {
        let mut settings = Settings::new();
        settings.max_items = self.max_items;
        settings.max_bytes = self.max_bytes;
        settings.when_full = self.when_full;
        settings.order = self.order;
        settings.max_attempts = self.max_attempts;
        settings.ttl_us = self.ttl.map(micros);
        settings.seed = self.seed;
        settings.min_after_dequeue = self.min_after_dequeue;
        settings
    }
}
