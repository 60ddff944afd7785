//! One queue, and what can be decided from it alone.

use std::collections::{BTreeSet, VecDeque};
use std::fmt;

use brokerd_log::Phase;
use brokerd_protocol::reports::Totals;
use brokerd_protocol::{Error, Timings, WhenFull, error};
use serde::{Deserialize, Serialize};

use super::direct::Direct;
use super::errands::Errand;
use super::messages::Messages;
use super::rules::Rules;
use super::waiting::{Gets, Producers, Puts, WaitingJoin};
use crate::Result;
use crate::ids::QueueId;
use crate::names::DEAD_SUFFIX;
use crate::objects::{Load, MESSAGE_COST, Message, Payer};
use crate::time::Time;

#[derive(Serialize, Deserialize)]
pub enum Role {
    Queue,
    /// It keeps nothing, and passes each message to its subscriptions.
    Topic {
        subscriptions: BTreeSet<QueueId>,
        /// The one that last held a publisher up, where the next search for such a one begins.
        last_found: Option<QueueId>,
        durable_groups: usize,
    },
    Subscription {
        topic: QueueId,
        group: Option<String>,
    },
    /// A worker's, which only the scheduler fills and ends.
    Inbox,
}

impl Role {
    pub fn new_topic() -> Self {
        Self::Topic { subscriptions: [].into(), last_found: None, durable_groups: 0 }
    }
}

/// A message that a consumer has taken, and that returns unless it is acknowledged.
#[derive(Serialize, Deserialize)]
pub struct Claim {
    /// It may be gone.
    pub queue: QueueId,
    pub message: Message,
    pub deadline: Option<Time>,
    pub since: Time,
}

/// How the disk knows a durable queue.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct OnDisk {
    /// Not 0, once the disk has been told of the queue.
    pub number: u64,
    /// The last of the changes that made it durable.
    pub since_change: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Queue {
    pub name: Option<String>,
    pub role: Role,
    pub rules: Rules,
    pub phase: Phase,
    pub payer: Option<Payer>,
    pub on_disk: OnDisk,
    /// The dead letters of a queue without a name, which it holds.
    pub dead_letters: Option<QueueId>,

    pub messages: Messages,
    pub puts: Puts,
    pub gets: Gets,
    pub direct: Direct,
    pub producers: Producers,
    pub joins: Vec<WaitingJoin>,
    pub errands: VecDeque<Errand>,
    /// Messages taken by `get`, less the `task_done` calls.
    pub tasks: i64,
    pub totals: Totals,
    pub timings: Timings,

    /// Its bundles are coming back and it makes no more, since it is to become durable.
    pub is_gathering: bool,
    /// Until then, it opens bundles only for its clients, and not for the clock.
    pub rests_until: Time,
    pub is_dirty: bool,
    pub wake_at: Option<Time>,
}

impl Queue {
    pub fn new(name: Option<String>, role: Role, rules: Rules, seed: u64) -> Self {
        let (payer, on_disk, dead_letters, puts, gets, direct) = Default::default();
        let (producers, joins, tasks, totals, is_dirty, wake_at) = Default::default();
        let (phase, messages) = (Phase::Open, Messages::new(&rules, seed));
        Self {
            name,
            role,
            rules,
            phase,
            payer,
            on_disk,
            dead_letters,
            messages,
            puts,
            gets,
            direct,
            producers,
            joins,
            errands: VecDeque::new(),
            tasks,
            totals,
            timings: Timings::default(),
            is_gathering: false,
            rests_until: Time::default(),
            is_dirty,
            wake_at,
        }
    }

    pub fn offered(&self) -> impl Iterator<Item = &Message> {
        let in_ring = self.direct.ring.iter().flat_map(|ring| &ring.offers).map(|(_, it)| it);
        self.gets.lanes.iter().flat_map(|lane| &lane.offers).map(|it| &it.message).chain(in_ring)
    }

    /// Every message that it keeps, outside bundles. The claimed ones are kept by their clients.
    pub fn unclaimed(&self) -> impl Iterator<Item = &Message> {
        let Messages { backlog, delayed, .. } = &self.messages;
        self.offered().chain(backlog.iter()).chain(delayed.iter())
    }

    /// What counts against its bounds. A queue whose bytes are bounded has no direct puts.
    #[inline]
    fn load(&self) -> Load {
        Load { items: self.messages.load.items + self.direct.unseen(), ..self.messages.load }
    }

    /// How many more messages of `size` bytes fit within its bounds, beside those `reserved`.
    pub fn room(&self, reserved: Load, size: u64) -> u64 {
        let (Load { items, bytes }, rules) = (self.load(), &self.rules);
        let by_items = rules.max_items.map(|max| max.saturating_sub(items + reserved.items));
        let free_bytes = rules.max_bytes.map(|max| max.saturating_sub(bytes + reserved.bytes));
        let by_bytes = free_bytes.and_then(|free| free.checked_div(size));
        by_items.unwrap_or(u64::MAX).min(by_bytes.unwrap_or(u64::MAX))
    }

    /// How many messages it must hold before every waiting consumer can be served.
    /// Its bounds stretch that far, so that a batch may be larger than they are.
    pub fn wanted(&self) -> u64 {
        match self.gets.waiting.largest_batch() {
            0 => 0,
            batch => batch.saturating_add(self.rules.min_after_dequeue),
        }
    }

    pub fn has_room(&self, reserved: Load, size: u64) -> bool {
        self.room(reserved, size) > 0 || self.load().items + reserved.items < self.wanted()
    }

    /// Whether its bounds can hold a put back or fail it.
    pub fn bounds_puts(&self) -> bool {
        match self.rules.when_full {
            WhenFull::Block => true,
            WhenFull::Refuse => self.topic().is_none(),
            _ => false,
        }
    }

    pub fn can_ever_hold(&self, size: u64) -> bool {
        self.rules.max_bytes.is_none_or(|max| size <= max)
    }

    /// Whether no more messages can join the first segment.
    pub fn is_sealed(&self) -> bool {
        self.messages.segments.marks() > 0
            || (self.phase > Phase::Open && self.puts.reserved.items == 0)
    }

    /// How many messages may be delivered now.
    pub fn available(&self) -> u64 {
        if self.rules.paused {
            return 0;
        }
        let kept_back = if self.is_sealed() { 0 } else { self.rules.min_after_dequeue };
        self.messages.segments.first().ready.saturating_sub(kept_back)
    }

    /// What it holds, and what will join it as soon as it is synced.
    fn expected_load(&self) -> Load {
        let mut load = self.load();
        load += if self.rules.durable { self.puts.reserved } else { Load::default() };
        load
    }

    /// Whether its consumers have nothing to go on with.
    pub fn is_starved(&self) -> bool {
        self.expected_load().items < self.wanted().max(1)
    }

    /// About how much memory its backlog takes.
    pub fn backlog_cost(&self) -> u64 {
        let Load { items, bytes } = self.expected_load();
        bytes + items * MESSAGE_COST
    }

    /// Whether no consumer will ever get another message.
    pub fn has_ended(&self) -> bool {
        match self.phase {
            Phase::Open => false,
            Phase::Draining => self.messages.unfinished() == 0 && self.puts.reserved.items == 0,
            Phase::Closed => true,
        }
    }

    /// Whether it has neither a name of its own nor a group's.
    pub fn is_anonymous(&self) -> bool {
        self.name.is_none() && !matches!(self.role, Role::Subscription { group: Some(_), .. })
    }

    pub fn is_dead_letters(&self) -> bool {
        self.name.as_ref().is_some_and(|name| name.ends_with(DEAD_SUFFIX))
    }

    /// Dead letters must have somewhere to go, so they also join a queue that is closed.
    pub fn may_have_backlog(&self) -> bool {
        self.phase != Phase::Closed || self.is_dead_letters()
    }

    /// Its subscriptions, if it is a topic.
    pub fn subscriptions(&self) -> Option<&BTreeSet<QueueId>> {
        if let Role::Topic { subscriptions, .. } = &self.role { Some(subscriptions) } else { None }
    }

    /// The most queues in which one put on it lands.
    pub fn copies(&self) -> u64 {
        self.subscriptions().map_or(1, BTreeSet::len) as u64
    }

    pub fn is_inbox(&self) -> bool {
        matches!(self.role, Role::Inbox)
    }

    /// Its topic, if it is a subscription.
    pub fn topic(&self) -> Option<QueueId> {
        if let Role::Subscription { topic, .. } = self.role { Some(topic) } else { None }
    }

    pub fn check_open(&self) -> Result<()> {
        let error = || error!(ShutDown, "{self} has been shut down");
        (self.phase == Phase::Open).then_some(()).ok_or_else(error)
    }

    /// Whether a put on it is answered only once the disk has it.
    #[inline]
    pub fn awaits_syncs(&self) -> bool {
        self.rules.durable || matches!(self.role, Role::Topic { durable_groups: 1.., .. })
    }

    /// Refuses what a durable queue cannot keep.
    pub fn check_storable(&self, message: &Message) -> Result<()> {
        if self.awaits_syncs() && !message.refs().is_empty() {
            return Err(error!(
                Invalid,
                "{self} is kept on disk, so it cannot take a message that holds references to objects \
                 or queues, which a restart would lose; put the value itself, or a name"
            ));
        }
        Ok(())
    }

    pub fn full(&self) -> Error {
        let Load { items, bytes } = self.expected_load();
        let noun = if items == 1 { "message" } else { "messages" };
        match self.role {
            Role::Topic { .. } => error!(Full, "a subscriber of {self} is full"),
            _ => error!(Full, "{self} is full, with {items} {noun} of {bytes} B"),
        }
    }
}

impl fmt::Display for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.role, &self.name) {
            (Role::Topic { .. }, Some(name)) => write!(f, "topic {name:?}"),
            _ if self.is_history() => f.write_str("the history"),
            (Role::Subscription { group: Some(group), .. }, _) => write!(f, "group {group:?}"),
            (Role::Subscription { .. }, _) => f.write_str("a subscription"),
            (_, Some(name)) => write!(f, "queue {name:?}"),
            (_, None) => f.write_str("an anonymous queue"),
        }
    }
}
