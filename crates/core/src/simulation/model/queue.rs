//! A queue as its users think of it: one list of messages, searched anew for every question.

use std::collections::{BTreeSet, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use brokerd_protocol::{Delivery, Get, Handle, Order, Payload, Request, Ticket, Until, WhenFull};

use crate::Time;
use crate::ids::Caller;
use crate::ids::QueueId;
use crate::objects::Load;
use crate::queues::Rules;
use crate::simulation::host::{FakeHost, tag_of};
use brokerd_log::Phase;

/// A message as it was put.
#[derive(Clone)]
pub struct Letter {
    pub tag: u64,
    pub payload: Rc<[u8]>,
    pub refs: Vec<Handle>,
    pub priority: i64,
    pub delay: Duration,
    pub ttl: Option<Duration>,
}

impl Letter {
    /// The letters of a put, less those that point outside the arena.
    pub fn all_in(request: &Request<'_>, host: &FakeHost) -> VecDeque<Self> {
        let posts = match request {
            Request::Put { post, .. } => std::slice::from_ref(post),
            Request::PutMany { posts, .. } => posts,
            _ => &[],
        };
        let letters = posts.iter().filter_map(|post| {
            if matches!(post.payload, Payload::Block(block) if block.len > host.arena.len() as u64)
            {
                return None;
            }
            let payload = host.contents(post.payload);
            Some(Self {
                tag: tag_of(post.headers, payload),
                payload: payload.into(),
                refs: post.refs.clone(),
                priority: post.priority,
                delay: post.delay,
                ttl: post.ttl,
            })
        });
        letters.collect()
    }
}

/// When a claim's time is up.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lapse {
    Never,
    /// This long after the broker has learnt of the take.
    After(Duration),
    At(Time),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    /// Until this time, with a number that breaks ties.
    Delayed(Time, u64),
    Ready,
    Offered {
        lane: Caller,
        ticket: Ticket,
        claim: u64,
    },
    /// `by` is the client with the number of its claim.
    Claimed {
        by: Caller,
        lapse: Lapse,
    },
}

/// A message's place in line. Within one step, the broker may mix arrivals of different kinds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Arrival {
    /// In an earlier step, and the broker gave it this number.
    Earlier(u64),
    Put(u64),
    Due(Time, u64),
    Buried,
}

impl Arrival {
    pub fn is_before(self, other: Self) -> bool {
        match (self, other) {
            (Self::Earlier(a), Self::Earlier(b)) | (Self::Put(a), Self::Put(b)) => a < b,
            (Self::Due(a, tie_a), Self::Due(b, tie_b)) => (a, tie_a) < (b, tie_b),
            (Self::Earlier(_), _) => true,
            _ => false,
        }
    }
}

pub struct Entry {
    pub letter: Letter,
    pub stage: Stage,
    pub arrival: Arrival,
    pub since: Time,
    pub segment: u32,
    pub failures: u32,
    /// It may have killed a consumer and has one attempt left, so it is claimed alone.
    pub is_suspect: bool,
    /// It came back or was moved here, which no bound prevents.
    pub is_forced: bool,
    /// It came back in this step.
    pub is_just_back: bool,
}

impl Entry {
    pub fn is_claimed(&self) -> bool {
        matches!(self.stage, Stage::Claimed { .. })
    }

    pub fn has_lapsed(&self, now: Time) -> bool {
        match self.stage {
            Stage::Claimed { lapse: Lapse::At(due), .. } => due <= now,
            Stage::Claimed { lapse: Lapse::After(term), .. } => term.is_zero(),
            _ => false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mark {
    Epoch,
    Loss,
}

/// What a consumer is owed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Deliver(usize),
    Mark(Mark),
    End,
    Short,
    Wait,
}

/// How many messages a queue must hold to serve `get`. Its bounds stretch that far.
pub fn wanted_by(get: &Get, rules: &Rules) -> u64 {
    let batch = if get.until == Until::Any { 1 } else { get.count.unwrap_or(1) };
    rules.min_after_dequeue.saturating_add(batch.into())
}

/// The tags of the messages that cannot fall due, or expire, until a bundle has been opened.
#[derive(Default)]
pub struct BehindDisk {
    pub delayed: BTreeSet<u64>,
    pub ready: BTreeSet<u64>,
}

pub struct Queue {
    pub rules: Rules,
    pub phase: Phase,
    pub is_topic: bool,
    pub topic: Option<QueueId>,
    pub dead_letters: Option<QueueId>,
    pub entries: Vec<Entry>,
    /// Every mark that it has had. The first `passed` are behind it.
    pub marks: Vec<Mark>,
    pub passed: u32,
    pub tasks: i64,
    pub putters: VecDeque<Caller>,
    pub producers: u32,
    pub ever_registered: u32,
    pub at_barrier: BTreeSet<u64>,
    pub has_lost_a_producer: bool,
    pub has_reported_its_end: bool,
    /// Puts on credit may still come.
    pub awaits_puts: bool,
    /// The furthest that a waiting batch has ever stretched its bounds.
    pub stretch: u64,
    /// What it held when this step began, plus all that has come since.
    pub crowd: Load,
    /// What it has dropped in this step.
    pub dropped: Vec<Entry>,
    pub behind_disk: BehindDisk,
}

impl Queue {
    pub fn new(rules: Rules, is_topic: bool, topic: Option<QueueId>) -> Self {
        Self {
            rules,
            phase: Phase::Open,
            is_topic,
            topic,
            dead_letters: None,
            entries: Vec::new(),
            marks: Vec::new(),
            passed: 0,
            tasks: 0,
            putters: VecDeque::new(),
            producers: 0,
            ever_registered: 0,
            at_barrier: BTreeSet::new(),
            has_lost_a_producer: false,
            has_reported_its_end: false,
            awaits_puts: false,
            stretch: 0,
            crowd: Load::default(),
            dropped: Vec::new(),
            behind_disk: BehindDisk::default(),
        }
    }

    pub fn position(&self, tag: u64) -> Option<usize> {
        self.entries.iter().position(|entry| entry.letter.tag == tag)
    }

    /// What counts against its bounds, of the entries that `counts` picks.
    pub fn load(&self, counts: impl Fn(&Entry) -> bool) -> Load {
        let entries = || self.entries.iter().filter(|entry| !entry.is_claimed() && counts(entry));
        let bytes = entries().map(|entry| entry.letter.payload.len() as u64).sum();
        Load { items: entries().count() as u64, bytes }
    }

    pub fn can_hold(&self, load: Load) -> bool {
        self.rules.max_items.is_none_or(|max| load.items <= max)
            && self.rules.max_bytes.is_none_or(|max| load.bytes <= max)
    }

    /// Whether it makes room by losing messages.
    pub fn is_lossy(&self) -> bool {
        self.rules.when_full == WhenFull::DropOldest
            || (self.rules.when_full == WhenFull::Refuse && self.topic.is_some())
    }

    pub fn add(&mut self, mut letter: Letter, arrival: Arrival, is_forced: bool, now: Time) {
        letter.ttl = letter.ttl.or(self.rules.ttl);
        if self.rules.order == Order::Shuffle {
            letter.priority = 0;
        }
        let stage = match arrival {
            Arrival::Put(tie) if !letter.delay.is_zero() => Stage::Delayed(now + letter.delay, tie),
            _ => Stage::Ready,
        };
        self.crowd.items += 1;
        self.crowd.bytes += letter.payload.len() as u64;
        self.entries.push(Entry {
            letter,
            stage,
            arrival,
            since: now,
            segment: self.marks.len() as u32,
            failures: 0,
            is_suspect: false,
            is_forced,
            is_just_back: false,
        });
    }

    pub fn pass_time(&mut self, now: Time) {
        self.entries.retain_mut(|entry| {
            if let Stage::Delayed(due, tie) = entry.stage
                && due <= now
                && !self.behind_disk.delayed.contains(&entry.letter.tag)
            {
                (entry.stage, entry.arrival) = (Stage::Ready, Arrival::Due(due, tie));
                entry.since = due;
            }
            entry.stage != Stage::Ready
                || self.behind_disk.ready.contains(&entry.letter.tag)
                || entry.letter.ttl.is_none_or(|ttl| now < entry.since + ttl)
        });
    }

    /// Drops all but the claimed messages, and says how many.
    pub fn purge(&mut self) -> u64 {
        self.entries.extract_if(.., |entry| !entry.is_claimed()).count() as u64
    }

    pub fn shut_down(&mut self, immediate: bool) {
        self.at_barrier.clear();
        if immediate {
            self.purge();
            self.phase = Phase::Closed;
        } else if self.phase == Phase::Open {
            self.phase = Phase::Draining;
        }
    }

    pub fn lift_barrier(&mut self) {
        let all_have_come = self.ever_registered >= self.rules.producers;
        if all_have_come && self.producers > 0 && self.at_barrier.len() == self.producers as usize {
            self.at_barrier.clear();
            self.marks.push(Mark::Epoch);
        }
    }

    pub fn finish_producer(&mut self, number: u64, is_lost: bool) {
        self.at_barrier.remove(&number);
        self.producers -= 1;
        let is_lost = is_lost && self.phase == Phase::Open;
        self.has_lost_a_producer |= is_lost;
        if self.producers == 0 && self.ever_registered >= self.rules.producers {
            return self.shut_down(false);
        }
        self.marks.extend(is_lost.then_some(Mark::Loss));
        self.lift_barrier();
    }

    /// The messages before the next mark.
    pub fn current(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(|entry| entry.segment <= self.passed)
    }

    pub fn ready(&self) -> impl Iterator<Item = &Entry> {
        self.current().filter(|entry| entry.stage == Stage::Ready)
    }

    /// An epoch ends when its messages are finished; a loss does not wait for claims.
    pub fn can_pass_mark(&self) -> bool {
        (self.marks.get(self.passed as usize)).is_some_and(|&mark| {
            self.current().all(|entry| mark == Mark::Loss && entry.is_claimed())
        })
    }

    pub fn goes_before(&self, a: &Entry, b: &Entry) -> bool {
        let key = |entry: &Entry| {
            let is_ranked = self.rules.order == Order::Priority;
            (entry.segment, if is_ranked { entry.letter.priority } else { 0 })
        };
        let is_ordered = self.rules.order != Order::Shuffle;
        key(a) < key(b) || (key(a) == key(b) && is_ordered && a.arrival.is_before(b.arrival))
    }

    /// Checks that a message is intact and the next to go, and returns its position.
    pub fn check_next(&self, tag: u64, payload: &[u8], delivery: &Delivery<'_>) -> usize {
        let position = self.position(tag).unwrap_or_else(|| panic!("there is no message {tag}"));
        let entry = &self.entries[position];
        assert_eq!(entry.stage, Stage::Ready, "message {tag}");
        assert!(*payload == *entry.letter.payload, "message {tag} has changed");
        assert_eq!((delivery.failures, &delivery.refs), (entry.failures, &entry.letter.refs));
        if self.rules.order == Order::Priority {
            assert_eq!(delivery.priority, entry.letter.priority);
        }
        if let Some(other) = self.ready().find(|other| self.goes_before(other, entry)) {
            panic!("message {tag} overtakes {}", other.letter.tag);
        }
        position
    }

    /// An offer may yet return to its place, so nothing may go to anyone else meanwhile.
    pub fn check_no_offer_but_to(&self, consumer: Option<Caller>) {
        let is_other =
            |it: &&Entry| matches!(it.stage, Stage::Offered { lane, .. } if Some(lane) != consumer);
        if let Some(other) = self.entries.iter().find(is_other) {
            panic!("a message overtakes {}, which is on offer", other.letter.tag);
        }
    }

    pub fn is_joined(&self, tasks: bool) -> bool {
        self.entries.len() as i64 + if tasks { self.tasks } else { 0 } <= 0
    }

    pub fn judge(&self, get: &Get, is_overdue: bool, now: Time) -> Verdict {
        if let Some(cursor) = get.cursor.filter(|&cursor| cursor < self.passed) {
            return Verdict::Mark(self.marks[cursor as usize]);
        }
        let is_shut = self.phase != Phase::Open && !self.awaits_puts;
        if self.phase == Phase::Closed || (is_shut && self.entries.is_empty()) {
            return Verdict::End;
        }
        let is_sealed = is_shut || self.marks.len() > self.passed as usize;
        let kept_back = if is_sealed { 0 } else { self.rules.min_after_dequeue as usize };
        let available = self.ready().count().saturating_sub(kept_back);
        let is_the_rest =
            is_sealed && !self.current().any(|entry| matches!(entry.stage, Stage::Delayed(..)));
        let has_lingered = || self.ready().any(|entry| entry.since + get.linger <= now);
        let count = get.count.unwrap_or(1) as usize;
        match get.until {
            _ if available == 0 => Verdict::Wait,
            _ if available >= count => Verdict::Deliver(count),
            Until::Any => Verdict::Deliver(available),
            Until::Linger if is_overdue || has_lingered() => Verdict::Deliver(available),
            Until::Linger | Until::FullOrEnd if is_the_rest => Verdict::Deliver(available),
            Until::Full if is_sealed && self.current().count() == available => Verdict::Short,
            _ => Verdict::Wait,
        }
    }
}
