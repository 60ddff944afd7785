//! What the simulation's audit needs to know of changes that are not synced.

use super::{Change, Disk, Keeps};
use crate::holds::Held;
use crate::message::Message;
use crate::table::QueueId;

impl Disk {
    pub fn staged(&self) -> impl Iterator<Item = (QueueId, &Message)> {
        self.unsynced.iter().filter_map(|unsynced| match &unsynced.keeps {
            Keeps::Staged(staged) => Some((staged.queue, &staged.message)),
            _ => None,
        })
    }

    /// Beside those of the staged messages.
    pub fn holds(&self) -> impl Iterator<Item = Held> {
        self.unsynced.iter().filter_map(|unsynced| match &unsynced.keeps {
            Keeps::Nothing => None,
            Keeps::Payload(id) => Some(Held::Object(*id)),
            Keeps::Staged(staged) => Some(Held::Queue(staged.queue)),
        })
    }

    pub fn awaits_arrival(&self, key: u64) -> bool {
        let mut changes = self.unsynced.iter().map(|unsynced| &unsynced.change);
        changes.any(|change| matches!(change, Change::Put(put) if put.metadata.key == key))
    }

    pub fn is_synced(&self) -> bool {
        self.unsynced.is_empty()
    }
}
