//! One queue's own state, and what can be decided from it alone. [`flow`](super::flow) moves it.

mod backlog;
mod habit;
mod parties;
mod rules;
mod segments;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt;
use std::time::Duration;

use brokerd_protocol::reports::Totals;
use brokerd_protocol::shared::direct::RingKey;
use brokerd_protocol::{Error, Order, WhenFull, error};
use serde::{Deserialize, Serialize};

use self::backlog::Backlog;
use self::habit::Habit;
pub(super) use self::parties::{Credit, Getter, Joiner, Lane, Letter, Part, Putter, Terms, Turn};
use self::parties::{Getters, Producers};
pub use self::rules::check_name;
pub(super) use self::rules::{DEAD_SUFFIX, Rules};
use self::segments::Segments;
use super::message::{MESSAGE_COST, Message};
use super::random::Random;
use super::table::{ClientId, QueueId};
use super::{Result, Time};
pub use brokerd_log::Phase;

/// The resolution of a shuffle's draws. It leaves room for 2^43 messages.
const DRAW_SCALE: f64 = (1 << 20) as f64;

#[derive(Serialize, Deserialize)]
pub(super) enum Role {
    Queue,
    /// It keeps nothing, and passes each message to these.
    Topic(BTreeSet<QueueId>),
    Subscription {
        topic: QueueId,
        group: Option<String>,
    },
    /// A worker's, which only the scheduler fills and ends.
    Inbox,
}

/// A number of messages, and their payload bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Load {
    pub items: u64,
    pub bytes: u64,
}

/// Where an unfinished message is.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    Delayed,
    Ready,
    Offered,
    Claimed,
}

/// How many messages one consumer has taken in a row, all in the same way.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Streak {
    pub consumer: Option<(ClientId, Terms)>,
    pub len: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Queue {
    pub name: Option<String>,
    pub role: Role,
    pub rules: Rules,
    pub phase: Phase,
    /// What the disk knows it by, or 0 unless it is durable.
    pub number: u64,
    /// The last of the changes that made it durable.
    #[serde(default)]
    pub durable_from: u64,
    /// Everything that holds it, and how much of that is clients.
    pub holds: u64,
    pub clients: u64,
    /// The dead letters of an anonymous queue, which it holds.
    pub dead_letters: Option<QueueId>,
    /// For a topic: the subscription that last held a publisher up, where the next search begins.
    #[serde(default)]
    pub laggard: Option<QueueId>,

    pub backlog: Backlog,
    pub delayed: BTreeMap<(Time, u64), Message>,
    pub segments: Segments,
    /// What counts against its bounds: all but the claimed messages.
    pub load: Load,
    /// The room that credit has been given for, or that puts have while they are synced.
    pub reserved: Load,
    pub claimed: u64,
    /// Messages taken by `get`, less the `task_done` calls.
    pub tasks: i64,
    pub totals: Totals,
    random: Random,
    last_draw: i64,

    pub putters: VecDeque<Putter>,
    #[serde(default)]
    pub turn: Option<Turn>,
    pub getters: Getters,
    pub joiners: Vec<Joiner>,
    pub producers: Producers,
    pub lanes: Vec<Lane>,
    pub credits: BTreeMap<ClientId, Credit>,
    pub low_on_credit: BTreeSet<ClientId>,
    pub streak: Streak,
    /// How long an offer may lie untaken while another consumer waits.
    pub grace: Duration,
    /// Who has let an offer lie for longer, since a message was last taken.
    pub late: BTreeSet<ClientId>,

    pub is_stirred: bool,
    pub wake_at: Option<Time>,

    /// Where its messages are, while its clients work it by themselves.
    pub direct: Option<RingKey>,
    /// The first messages, while copies of them are on offer in a direct ring.
    pub front: VecDeque<Message>,
    pub habit: Habit,
    /// The highest serial of the messages that consumers have taken.
    pub newest_taken: u64,
}

impl Queue {
    pub const FIRST_GRACE: Duration = Duration::from_millis(20);

    pub fn new(name: Option<String>, role: Role, rules: Rules, seed: u64) -> Self {
        Self {
            name,
            role,
            phase: Phase::Open,
            number: 0,
            durable_from: 0,
            holds: 0,
            clients: 0,
            dead_letters: None,
            laggard: None,
            backlog: Backlog::new(
                rules.order != Order::Fifo,
                rules.when_full == WhenFull::DropOldest,
            ),
            delayed: BTreeMap::new(),
            segments: Segments::default(),
            load: Load::default(),
            reserved: Load::default(),
            claimed: 0,
            tasks: 0,
            totals: Totals::default(),
            random: Random::new(rules.seed.unwrap_or(seed)),
            last_draw: 0,
            putters: VecDeque::new(),
            turn: None,
            getters: Getters::default(),
            joiners: Vec::new(),
            producers: Producers::default(),
            lanes: Vec::new(),
            credits: BTreeMap::new(),
            low_on_credit: BTreeSet::new(),
            streak: Streak::default(),
            grace: Self::FIRST_GRACE,
            late: BTreeSet::new(),
            is_stirred: false,
            wake_at: None,
            direct: None,
            front: VecDeque::new(),
            habit: Habit::default(),
            newest_taken: 0,
            rules,
        }
    }

    /// Counts a message into a stage.
    #[inline]
    pub fn enter(&mut self, stage: Stage, message: &Message) {
        *self.count_of(stage, message) += 1;
        if stage == Stage::Claimed {
            self.claimed += 1;
        } else {
            self.load.items += 1;
            self.load.bytes += message.size();
        }
    }

    /// Counts a message out of a stage.
    #[inline]
    pub fn leave(&mut self, stage: Stage, message: &Message) {
        *self.count_of(stage, message) -= 1;
        if stage == Stage::Claimed {
            self.claimed -= 1;
        } else {
            self.load.items -= 1;
            self.load.bytes -= message.size();
        }
    }

    #[inline]
    fn count_of(&mut self, stage: Stage, message: &Message) -> &mut u64 {
        let segment = self.segments.of(message.segment);
        match stage {
            Stage::Delayed => &mut segment.delayed,
            Stage::Ready => &mut segment.ready,
            Stage::Offered => &mut segment.offered,
            Stage::Claimed => &mut segment.claimed,
        }
    }

    /// Makes a message ready behind the others, or in the place that its rank gives it.
    #[inline(always)]
    pub fn push(&mut self, mut message: Message, serial: u64, now: Time) {
        (message.serial, message.since) = (serial, now);
        if self.rules.order == Order::Shuffle {
            // Exponential waits have no memory, so each message is equally likely to be next.
            message.rank =
                self.last_draw.saturating_add((self.random.exponential() * DRAW_SCALE) as i64);
        }
        self.put_back(message);
    }

    /// Makes a message ready in the place that it had.
    #[inline(always)]
    pub fn put_back(&mut self, message: Message) {
        self.enter(Stage::Ready, &message);
        self.backlog.insert(message);
    }

    pub fn push_delayed(&mut self, message: Message, serial: u64, due: Time) {
        self.enter(Stage::Delayed, &message);
        self.delayed.insert((due, serial), message);
    }

    /// The message that is next, unless a mark comes first.
    #[inline]
    pub fn next(&self) -> Option<&Message> {
        self.backlog.first().filter(|_| self.segments.first().ready > 0)
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<Message> {
        let message = self.pop_by(Backlog::pop_first)?;
        if self.rules.order == Order::Shuffle {
            self.last_draw = self.last_draw.max(message.rank);
        }
        Some(message)
    }

    pub fn pop_expired(&mut self, now: Time) -> Option<Message> {
        self.pop_by(|backlog| backlog.pop_expired(now))
    }

    /// The oldest that is ready, else the first that is delayed.
    pub fn pop_oldest(&mut self) -> Option<Message> {
        self.pop_by(Backlog::pop_oldest)
            .or_else(|| self.pop_delayed(Time(u64::MAX)).map(|(_, message)| message))
    }

    /// A delayed message that is due by `now`, and when it was.
    pub fn pop_delayed(&mut self, now: Time) -> Option<(Time, Message)> {
        let ((due, _), message) =
            self.delayed.first_entry().filter(|first| first.key().0 <= now)?.remove_entry();
        self.leave(Stage::Delayed, &message);
        Some((due, message))
    }

    #[inline(always)]
    fn pop_by(&mut self, pop: impl FnOnce(&mut Backlog) -> Option<Message>) -> Option<Message> {
        let message = pop(&mut self.backlog)?;
        self.leave(Stage::Ready, &message);
        Some(message)
    }

    /// Every message that it keeps. The claimed ones are with their clients.
    pub fn messages(&self) -> impl Iterator<Item = &Message> {
        let offers = self.lanes.iter().flat_map(|lane| &lane.offers).map(|(_, message)| message);
        offers.chain(&self.front).chain(self.backlog.iter()).chain(self.delayed.values())
    }

    /// How many more messages of `size` bytes fit within its bounds, beside those `reserved`.
    pub fn room(&self, reserved: Load, size: u64) -> u64 {
        let by_items =
            self.rules.max_items.map(|max| max.saturating_sub(self.load.items + reserved.items));
        let free_bytes =
            self.rules.max_bytes.map(|max| max.saturating_sub(self.load.bytes + reserved.bytes));
        let by_bytes = free_bytes.and_then(|free| free.checked_div(size));
        by_items.unwrap_or(u64::MAX).min(by_bytes.unwrap_or(u64::MAX))
    }

    /// How many messages it must hold before every waiting consumer can be served.
    /// Its bounds stretch that far, so that a batch may be larger than they are.
    pub fn wanted(&self) -> u64 {
        match self.getters.largest_batch() {
            0 => 0,
            batch => batch.saturating_add(self.rules.min_after_dequeue),
        }
    }

    pub fn has_room(&self, reserved: Load, size: u64) -> bool {
        self.room(reserved, size) > 0 || self.load.items + reserved.items < self.wanted()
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
        self.segments.marks() > 0 || (self.phase > Phase::Open && self.reserved.items == 0)
    }

    /// How many messages may be delivered now.
    pub fn available(&self) -> u64 {
        let kept_back = if self.is_sealed() { 0 } else { self.rules.min_after_dequeue };
        self.segments.first().ready.saturating_sub(kept_back)
    }

    /// A late consumer that asks again was only slow. Such ones must not rob each other for ever.
    pub fn forgive(&mut self, consumer: ClientId) {
        if self.late.contains(&consumer) {
            self.late.clear();
            self.grace = self.grace.saturating_mul(2);
        }
    }

    /// What it holds, and what will join it as soon as it is synced.
    pub fn expected_load(&self) -> Load {
        let Load { items, bytes } =
            if self.rules.durable { self.reserved } else { Load::default() };
        Load { items: self.load.items + items, bytes: self.load.bytes + bytes }
    }

    /// Whether its consumers have nothing to go on with.
    pub fn is_hungry(&self) -> bool {
        self.expected_load().items < self.wanted().max(1)
    }

    /// About how much memory its backlog takes.
    pub fn backlog_cost(&self) -> u64 {
        let Load { items, bytes } = self.expected_load();
        bytes + items * MESSAGE_COST
    }

    pub fn unfinished(&self) -> u64 {
        self.load.items + self.claimed
    }

    /// Whether no consumer will ever get another message.
    pub fn has_ended(&self) -> bool {
        match self.phase {
            Phase::Open => false,
            Phase::Draining => self.unfinished() == 0 && self.reserved.items == 0,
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

    pub fn subscribers(&self) -> Option<&BTreeSet<QueueId>> {
        match &self.role {
            Role::Topic(subscribers) => Some(subscribers),
            _ => None,
        }
    }

    /// The most queues in which one put on it lands.
    pub fn copies(&self) -> u64 {
        self.subscribers().map_or(1, BTreeSet::len) as u64
    }

    pub fn topic(&self) -> Option<QueueId> {
        match self.role {
            Role::Subscription { topic, .. } => Some(topic),
            _ => None,
        }
    }

    pub fn check_open(&self) -> Result<()> {
        if self.phase == Phase::Open {
            Ok(())
        } else {
            Err(error!(ShutDown, "{self} has been shut down"))
        }
    }

    pub fn full(&self) -> Error {
        let Load { items, bytes } = self.expected_load();
        match self.role {
            Role::Topic(_) => error!(Full, "a subscriber of {self} is full"),
            _ => error!(Full, "{self} is full, with {items} messages of {bytes} bytes"),
        }
    }
}

impl fmt::Display for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.role, &self.name) {
            (Role::Topic(_), Some(name)) => write!(f, "topic {name:?}"),
            (Role::Subscription { group: Some(group), .. }, _) => write!(f, "group {group:?}"),
            (Role::Subscription { .. }, _) => f.write_str("a subscription"),
            (_, Some(name)) => write!(f, "queue {name:?}"),
            (_, None) => f.write_str("an anonymous queue"),
        }
    }
}
