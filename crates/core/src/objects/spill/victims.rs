//! Which block spills next.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::ids::BlockId;
use crate::time::Time;

/// A block that has waited this long is not in a busy queue.
const LONG_IDLE: Duration = Duration::from_secs(2);

/// Lists of the blocks that could spill. A block is not taken off them when that changes.
#[derive(Default, Serialize, Deserialize)]
pub struct Victims {
    /// With when nobody looked at them any more, oldest first. The second have a copy on the disk.
    unwritten: VecDeque<(BlockId, Time)>,
    written: VecDeque<(BlockId, Time)>,
    /// Those at the back of a long backlog, whose last is needed last.
    far: Vec<BlockId>,
    /// Those that someone is about to take, which do not spill for a while.
    pub awaited: Vec<BlockId>,
}

impl Victims {
    #[inline]
    pub fn add(&mut self, id: BlockId, now: Time, has_copy: bool) {
        if has_copy { &mut self.written } else { &mut self.unwritten }.push_back((id, now));
    }

    #[inline]
    pub fn add_far(&mut self, id: BlockId) {
        self.far.push(id);
    }

    #[inline]
    pub fn has_written(&self) -> bool {
        !self.written.is_empty()
    }

    /// Forgets the blocks that are gone, once those are most. There are `blocks` in all.
    #[inline]
    pub fn prune(&mut self, blocks: usize, exists: impl Fn(BlockId) -> bool) {
        if self.unwritten.len() + self.written.len() + self.far.len() > 4 * blocks + 256 {
            self.unwritten.retain(|it| exists(it.0));
            self.written.retain(|it| exists(it.0));
            let mut seen = BTreeSet::new();
            self.far.retain(|&id| exists(id) && seen.insert(id));
        }
    }

    /// The one to try next. Unless memory `is_needed` now, the blocks of busy queues are spared.
    /// Unless the disk `has_room`, only those go that need none.
    pub fn pop(&mut self, now: Time, is_needed: bool, has_room: bool) -> Option<BlockId> {
        let since = |list: &VecDeque<(BlockId, Time)>| list.front().map(|it| it.1);
        let oldest = match (since(&self.unwritten).filter(|_| has_room), since(&self.written)) {
            (Some(unwritten), written) if written.is_none_or(|it| unwritten < it) => {
                &mut self.unwritten
            }
            _ => &mut self.written,
        };
        if since(oldest).is_some_and(|since| now - since >= LONG_IDLE) {
            return oldest.pop_front().map(|it| it.0);
        }
        let far = has_room.then(|| self.far.pop()).flatten();
        far.or_else(|| is_needed.then(|| oldest.pop_front())?.map(|it| it.0))
    }
}
