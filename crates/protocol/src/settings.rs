//! What can be chosen about a queue.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::wire::{Field, micros, read_map, write_map};
use crate::{Error, error};

/// Declares an enum that is written as one of a few words, on the wire and by people.
macro_rules! choice {
    ($(#[$meta:meta])* $name:ident for $field:literal {
        $($(#[$doc:meta])* $variant:ident = $word:literal,)*
    }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$doc])* #[serde(rename = $word)] $variant,)*
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self {
                    $(Self::$variant => $word,)*
                })
            }
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self, Error> {
                match text.to_ascii_lowercase().replace('-', "_").as_str() {
                    $($word => Ok(Self::$variant),)*
                    _ => {
                        let words = [$($word),*].join(", ");
                        Err(error!(Invalid, "{} cannot be {text:?}; choose one of {words}", $field))
                    }
                }
            }
        }
    };
}

choice! {
    /// The order in which a queue delivers.
    Order for "order" {
        /// First in, first out.
        #[default]
        Fifo = "fifo",
        /// Smallest priority first, and first in, first out among equals.
        Priority = "priority",
        /// At random, from a seed.
        Shuffle = "shuffle",
    }
}

choice! {
    /// What a put does on a full queue.
    WhenFull for "when_full" {
        /// Waits for room.
        #[default]
        Block = "block",
        /// Fails at once. A subscriber misses the message instead, which counts as a drop.
        Refuse = "refuse",
        /// Drops the oldest message, and counts it.
        DropOldest = "drop_oldest",
    }
}

/// A queue's settings. Those left unset take their defaults, or an existing queue's values.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Settings {
    /// The most messages that wait, delayed ones included. No bound by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_items: Option<u64>,
    /// The most payload bytes that wait. No bound by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_bytes: Option<u64>,
    /// FIFO by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub order: Option<Order>,
    /// Blocking by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub when_full: Option<WhenFull>,
    /// How often a message may be claimed before it becomes a dead letter. Five by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_attempts: Option<u32>,
    /// The seed of a shuffle. Random by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seed: Option<u64>,
    /// How many messages a shuffle keeps back to mix with, until the queue or the epoch ends.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_after_dequeue: Option<u64>,
    /// The time to live, in microseconds, of messages that state none. Unlimited by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ttl_us: Option<u64>,
    /// How many producers must have registered before the last one's finish ends the queue.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub producers: Option<u32>,
    /// Whether the queue is kept on disk, so that a put returns once it is synced. Not by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub durable: Option<bool>,
    /// Whether delivery is held, while puts go on. Opening an existing queue takes no notice of it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub paused: Option<bool>,
}

macro_rules! setters {
    ($($field:ident: $type:ty,)*) => {$(
        #[doc = concat!("Sets [`", stringify!($field), "`](#structfield.", stringify!($field), ").")]
        #[must_use]
        pub fn $field(mut self, $field: $type) -> Self {
            self.$field = Some($field);
            self
        }
    )*};
}

impl Settings {
    /// No settings: the defaults for a new queue, and whatever an existing one has.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        max_items: u64,
        max_bytes: u64,
        order: Order,
        when_full: WhenFull,
        max_attempts: u32,
        seed: u64,
        min_after_dequeue: u64,
        producers: u32,
        durable: bool,
        paused: bool,
    }

    /// Sets [`ttl_us`](#structfield.ttl_us).
    #[must_use]
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.ttl_us = Some(micros(ttl));
        self
    }
}

impl Field<'_> for Box<Settings> {
    fn write(&self, out: &mut Vec<u8>) {
        write_map(self, out);
    }

    fn read(input: &mut &[u8]) -> Result<Self, Error> {
        read_map(input)
    }
}
