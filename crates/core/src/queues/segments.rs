//! Marks cut a queue into segments, and only the first segment is delivered.
//!
//! A mark is the end of an epoch or the loss of a producer. Each consumer counts the marks that it
//! has passed, so the queue need not know its consumers to tell each of them once.

use std::collections::{BTreeMap, VecDeque};

use brokerd_handover::Marks;
use brokerd_protocol::limits::MAX_MARKS;
use serde::{Deserialize, Serialize};

/// The losses whose reasons are remembered for slow consumers. The queue's end repeats the first.
const REMEMBERED_LOSSES: usize = 256;

/// Where the unfinished messages between two marks are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Segment {
    pub ready: u64,
    pub delayed: u64,
    pub offered: u64,
    pub claimed: u64,
}

impl Segment {
    pub fn waiting(&self) -> u64 {
        self.ready + self.delayed + self.offered
    }
}

#[derive(Serialize, Deserialize)]
pub struct Segments {
    /// How many marks have been passed, which is the number of the first segment.
    passed: u32,
    /// Never empty. A mark stands between each two.
    counts: VecDeque<Segment>,
    /// Runs of marks that are losses, by the segment before the last: that before the first, and why.
    losses: BTreeMap<u32, (u32, String)>,
}

impl Default for Segments {
    fn default() -> Self {
        Self { passed: 0, counts: [Segment::default()].into(), losses: BTreeMap::new() }
    }
}

impl Segments {
    pub fn export(&self) -> Marks {
        let losses = self.losses.iter().map(|(&last, (first, why))| (*first, last, why.clone()));
        Marks { passed: self.passed, pending: self.marks() as u32, losses: losses.collect() }
    }

    /// The messages count themselves in afterwards.
    pub fn import(marks: &Marks) -> Self {
        let losses = marks.losses.iter().map(|(first, last, why)| (*last, (*first, why.clone())));
        let counts = vec![Segment::default(); marks.pending as usize + 1].into();
        Self { passed: marks.passed, counts, losses: losses.collect() }
    }

    pub fn passed(&self) -> u32 {
        self.passed
    }

    /// The segment that new messages join.
    pub fn last(&self) -> u32 {
        self.passed + self.marks() as u32
    }

    pub fn marks(&self) -> usize {
        self.counts.len() - 1
    }

    pub fn first(&self) -> &Segment {
        &self.counts[0]
    }

    /// A claim may have outlasted its segment, and then belongs to the first.
    #[inline]
    pub fn of(&mut self, segment: u32) -> &mut Segment {
        &mut self.counts[segment.saturating_sub(self.passed) as usize]
    }

    /// Adds a mark behind all messages, unless there are too many.
    pub fn mark(&mut self, loss: Option<String>) -> bool {
        if self.marks() >= MAX_MARKS || self.last() == u32::MAX {
            return false;
        }
        if let Some(reason) = loss {
            self.losses.insert(self.last(), (self.last(), reason));
            if self.losses.len() > REMEMBERED_LOSSES {
                self.forget_a_reason();
            }
        }
        self.counts.push_back(Segment::default());
        true
    }

    /// The oldest run joins the next if they touch, as they do when many producers die together.
    fn forget_a_reason(&mut self) {
        if let Some((last, oldest)) = self.losses.pop_first()
            && let Some(next) = self.losses.values_mut().next().filter(|next| next.0 == last + 1)
        {
            *next = oldest;
        }
    }

    /// Why a producer was lost, if that is what the mark after `segment` says.
    pub fn loss_after(&self, segment: u32) -> Option<&str> {
        let (_, (first, reason)) = self.losses.range(segment..).next()?;
        (*first <= segment).then_some(reason)
    }

    /// Whether the messages before the first mark are finished. A loss does not wait for claims.
    pub fn can_pass_mark(&self) -> bool {
        let first = self.first();
        self.marks() > 0
            && first.waiting() == 0
            && (first.claimed == 0 || self.loss_after(self.passed).is_some())
    }

    /// Passes the first mark if it can.
    pub fn pass_mark(&mut self) -> bool {
        let (first, can_pass) = (*self.first(), self.can_pass_mark());
        if can_pass {
            self.counts.pop_front();
            self.counts[0].claimed += first.claimed;
            self.passed += 1;
        }
        can_pass
    }
}
