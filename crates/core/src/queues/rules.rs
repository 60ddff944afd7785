//! A queue's settings, checked and with their defaults filled in.

use std::fmt::Display;
use std::time::Duration;

use brokerd_protocol::wire::{micros, write_map};
use brokerd_protocol::{Order, Settings, WhenFull, error};
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::names::{DEAD_SUFFIX, check_name};

const DEFAULT_MAX_ATTEMPTS: u32 = 5;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rules {
    pub max_items: Option<u64>,
    pub max_bytes: Option<u64>,
    pub order: Order,
    pub when_full: WhenFull,
    pub max_attempts: Option<u32>,
    pub seed: Option<u64>,
    pub min_after_dequeue: u64,
    pub ttl: Option<Duration>,
    pub producers: u32,
    pub durable: bool,
    pub paused: bool,
}

impl Rules {
    /// Dead letters are retried without limit unless the settings say otherwise.
    pub fn new(settings: &Settings, for_dead_letters: bool) -> Self {
        Self {
            max_items: settings.max_items,
            max_bytes: settings.max_bytes,
            order: settings.order.unwrap_or_default(),
            when_full: settings.when_full.unwrap_or_default(),
            max_attempts: settings
                .max_attempts
                .or((!for_dead_letters).then_some(DEFAULT_MAX_ATTEMPTS)),
            seed: settings.seed,
            min_after_dequeue: settings.min_after_dequeue.unwrap_or(0),
            ttl: settings.ttl_us.map(Duration::from_micros),
            producers: settings.producers.unwrap_or(1),
            durable: settings.durable.unwrap_or(false),
            paused: settings.paused.unwrap_or(false),
        }
    }

    /// The checked rules of a queue with a checked name.
    pub fn named(name: &str, settings: &Settings) -> Result<Self> {
        check_name("queue name", name)?;
        Self::new(settings, name.ends_with(DEAD_SUFFIX)).check()
    }

    /// The settings that give these rules, as the protocol encodes them.
    pub fn encode(&self) -> Vec<u8> {
        let mut settings = Settings::new()
            .order(self.order)
            .when_full(self.when_full)
            .min_after_dequeue(self.min_after_dequeue)
            .producers(self.producers)
            .durable(self.durable);
        (settings.max_items, settings.max_bytes) = (self.max_items, self.max_bytes);
        (settings.max_attempts, settings.seed) = (self.max_attempts, self.seed);
        (settings.ttl_us, settings.paused) = (self.ttl.map(micros), self.paused.then_some(true));
        let mut encoded = Vec::new();
        write_map(&settings, &mut encoded);
        encoded
    }

    /// Refuses rules under which a queue could not work.
    pub fn check(self) -> Result<Self> {
        let positive = [
            ("max_items", self.max_items),
            ("max_bytes", self.max_bytes),
            ("max_attempts", self.max_attempts.map(u64::from)),
            ("ttl", self.ttl.map(micros)),
            ("producers", Some(self.producers.into())),
        ];
        if let Some((field, _)) = positive.iter().find(|(_, value)| *value == Some(0)) {
            return Err(error!(Invalid, "{field} cannot be 0; give at least 1, or leave it unset"));
        }
        let for_shuffles =
            [("seed", self.seed.is_some()), ("min_after_dequeue", self.min_after_dequeue > 0)];
        if let Some((field, _)) =
            for_shuffles.iter().find(|(_, is_set)| *is_set && self.order != Order::Shuffle)
        {
            let order = self.order;
            return Err(error!(
                Invalid,
                "{field} means nothing with the order {order}; choose shuffle, or leave it unset"
            ));
        }
        if let Some(max_items) =
            self.max_items.filter(|&max_items| max_items <= self.min_after_dequeue)
        {
            return Err(error!(
                Invalid,
                "min_after_dequeue is {}, so a queue with max_items {max_items} could never deliver; \
                 make it smaller than max_items",
                self.min_after_dequeue
            ));
        }
        Ok(self)
    }

    /// These rules of `queue`, with `changes` to all but their durability.
    pub fn updated(&self, queue: &impl Display, changes: &Settings) -> Result<Self> {
        if self.durable && changes.durable == Some(false) {
            return Err(error!(Conflict, "{queue} stays durable until it is deleted"));
        }
        let bound = |new: Option<u64>, old| new.map_or(old, |new| (new > 0).then_some(new));
        let wanted = Self {
            max_items: bound(changes.max_items, self.max_items),
            max_bytes: bound(changes.max_bytes, self.max_bytes),
            order: changes.order.unwrap_or(self.order),
            when_full: changes.when_full.unwrap_or(self.when_full),
            max_attempts: changes.max_attempts.or(self.max_attempts),
            seed: changes.seed.or(self.seed),
            min_after_dequeue: changes.min_after_dequeue.unwrap_or(self.min_after_dequeue),
            ttl: bound(changes.ttl_us, self.ttl.map(micros)).map(Duration::from_micros),
            producers: changes.producers.unwrap_or(self.producers),
            durable: self.durable,
            paused: changes.paused.unwrap_or(self.paused),
        };
        self.check_change(queue, wanted)
    }

    /// These rules of `queue`, with the bounds and lifetimes that the config declares.
    pub fn as_declared(&self, queue: &impl Display, declared: &Self) -> Result<Self> {
        self.check_change(queue, Self { durable: self.durable, paused: self.paused, ..*declared })
    }

    /// Refuses a change to the rules that have shaped a backlog.
    fn check_change(&self, queue: &impl Display, wanted: Self) -> Result<Self> {
        let fixed = [
            ("order", self.order != wanted.order),
            ("when_full", self.when_full != wanted.when_full),
            ("seed", self.seed != wanted.seed),
            ("min_after_dequeue", self.min_after_dequeue != wanted.min_after_dequeue),
            ("producers", self.producers != wanted.producers),
        ];
        match fixed.iter().find(|(_, differs)| *differs) {
            Some((field, _)) => Err(error!(
                Conflict,
                "{queue} keeps its old settings, because {field} cannot change while it exists; \
                 let consumers drain it, and then delete it"
            )),
            None => wanted.check(),
        }
    }

    /// Refuses settings that differ from these, which `queue` has.
    pub fn check_same(&self, queue: &impl Display, wanted: &Settings) -> Result<()> {
        fn same<T: Display + PartialEq>(
            queue: &impl Display,
            field: &str,
            has: Option<T>,
            wanted: Option<T>,
        ) -> Result<()> {
            let Some(wanted) = wanted.filter(|wanted| Some(wanted) != has.as_ref()) else {
                return Ok(());
            };
            let has = has.map_or_else(|| "unset".into(), |has| has.to_string());
            Err(error!(
                Conflict,
                "{queue} exists with {field} {has}, not {wanted}; open it without that setting, or update or delete it first"
            ))
        }
        same(queue, "max_items", self.max_items, wanted.max_items)?;
        same(queue, "max_bytes", self.max_bytes, wanted.max_bytes)?;
        same(queue, "order", Some(self.order), wanted.order)?;
        same(queue, "when_full", Some(self.when_full), wanted.when_full)?;
        same(queue, "max_attempts", self.max_attempts, wanted.max_attempts)?;
        same(queue, "seed", self.seed, wanted.seed)?;
        same(queue, "min_after_dequeue", Some(self.min_after_dequeue), wanted.min_after_dequeue)?;
        same(queue, "ttl_us", self.ttl.map(micros), wanted.ttl_us)?;
        if wanted.durable == Some(true) && !self.durable {
            return Err(error!(
                Conflict,
                "{queue} exists with durable false, not true; run `brokerctl queue update NAME \
                 --durable` on it, which keeps its messages, or open it without that setting"
            ));
        }
        same(queue, "durable", Some(self.durable), wanted.durable)?;
        same(queue, "producers", Some(self.producers), wanted.producers)
    }
}
