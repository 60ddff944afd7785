//! What can be chosen about a queue or a subscription.

use std::sync::Arc;
use std::time::Duration;

use brokerd_client::{Order, Queue, Result, Settings, WhenFull};

use crate::arguments::{if_set, no_choice};
use crate::queue::brokerd_queue;

/// First in, first out. This is the default.
pub const BROKERD_ORDER_FIFO: u64 = 1;
/// The smallest priority first.
pub const BROKERD_ORDER_PRIORITY: u64 = 2;
/// At random.
pub const BROKERD_ORDER_SHUFFLE: u64 = 3;

/// A put on a full queue waits for room. This is the default.
pub const BROKERD_WHEN_FULL_BLOCK: u64 = 1;
/// It fails at once. A subscriber misses the message instead.
pub const BROKERD_WHEN_FULL_REFUSE: u64 = 2;
/// It drops the oldest message.
pub const BROKERD_WHEN_FULL_DROP_OLDEST: u64 = 3;

/// A queue's settings. One that is zero takes its default, or the existing queue's value.
#[repr(C)]
pub struct brokerd_settings {
    /// `sizeof(brokerd_settings)`.
    pub struct_size: usize,
    /// The most messages that wait. No bound by default.
    pub max_items: u64,
    /// The most payload bytes that wait. No bound by default.
    pub max_bytes: u64,
    /// One of `BROKERD_ORDER_*`.
    pub order: u64,
    /// One of `BROKERD_WHEN_FULL_*`.
    pub when_full: u64,
    /// How often a message may be claimed before it becomes a dead letter. Five by default.
    pub max_attempts: u32,
    /// Not zero to keep the queue on disk.
    pub durable: u32,
    /// The time to live of messages that state none. Unlimited by default.
    pub ttl_ms: u64,
    /// Retries this handle's claims unless they are settled or extended within so long. By default a
    /// claim lasts as long as its process.
    pub claim_deadline_ms: u64,
}

impl brokerd_settings {
    /// Makes a handle's value of the queue that `open` gives for these settings.
    pub(crate) fn open(
        &self,
        open: impl FnOnce(&Settings) -> Result<Queue>,
    ) -> Result<brokerd_queue> {
        let mut settings = Settings::new();
        settings.max_items = if_set(self.max_items);
        settings.max_bytes = if_set(self.max_bytes);
        settings.max_attempts = if_set(self.max_attempts);
        settings.durable = if_set(self.durable != 0);
        settings.ttl_us = if_set(self.ttl_ms.saturating_mul(1000));
        settings.order = match self.order {
            0 => None,
            BROKERD_ORDER_FIFO => Some(Order::Fifo),
            BROKERD_ORDER_PRIORITY => Some(Order::Priority),
            BROKERD_ORDER_SHUFFLE => Some(Order::Shuffle),
            other => return Err(no_choice("order", other, "BROKERD_ORDER")),
        };
        settings.when_full = match self.when_full {
            0 => None,
            BROKERD_WHEN_FULL_BLOCK => Some(WhenFull::Block),
            BROKERD_WHEN_FULL_REFUSE => Some(WhenFull::Refuse),
            BROKERD_WHEN_FULL_DROP_OLDEST => Some(WhenFull::DropOldest),
            other => return Err(no_choice("when_full", other, "BROKERD_WHEN_FULL")),
        };
        let queue = open(&settings)?;
        Ok(brokerd_queue(Arc::new(match self.claim_deadline_ms {
            0 => queue,
            deadline => queue.with_claim_deadline(Duration::from_millis(deadline)),
        })))
    }
}
