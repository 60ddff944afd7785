//! The broker's clock starts anew with the machine, so times on the disk are the wall clock's.

use std::time::{Duration, SystemTime};

use crate::server::now;
use brokerd_core::{Change, Metadata};

/// One moment on both clocks, in nanoseconds.
#[derive(Clone, Copy)]
pub(super) struct Clocks {
    broker: u64,
    wall: u64,
}

impl Clocks {
    pub fn read() -> Self {
        let wall = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self { broker: now().0, wall: wall.as_nanos() as u64 }
    }

    pub fn prepare_for_disk(self, change: &mut Change) {
        let metadata = match change {
            Change::Put(arrival) => &mut arrival.metadata,
            Change::Move(metadata) => metadata,
            _ => return,
        };
        metadata.since = metadata.since.saturating_add(self.wall).saturating_sub(self.broker);
    }

    pub fn prepare_for_broker(self, metadata: &mut Metadata) {
        let since = metadata.since.saturating_add(self.broker);
        metadata.since = since.saturating_sub(self.wall);
        // The broker's times are unsigned, so a moment before the machine started becomes 0.
        let uncounted = Duration::from_nanos(self.wall.saturating_sub(since));
        metadata.ttl = metadata.ttl.map(|ttl| ttl.saturating_sub(uncounted));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use brokerd_log::simulated::metadata;

    #[test]
    fn a_deadline_stays_where_it_was_across_a_reboot() {
        let before = Clocks { broker: 5_000, wall: 1_000_000 };
        let after = Clocks { broker: 10, wall: 1_000_500 };
        let reboot = |since, ttl| {
            let ttl = Some(Duration::from_nanos(ttl));
            let mut change = Change::Move(Box::new(Metadata { since, ttl, ..metadata(1) }));
            before.prepare_for_disk(&mut change);
            let Change::Move(mut metadata) = change else { unreachable!() };
            after.prepare_for_broker(&mut metadata);
            (metadata.since, metadata.ttl.unwrap().as_nanos())
        };
        assert_eq!(reboot(5_800, 70), (310, 70), "a delay has 300 left");
        assert_eq!(reboot(4_900, 1_000), (0, 410), "a time to live has 400 left");
        assert_eq!(reboot(4_900, 50), (0, 0), "it ran out meanwhile");
    }
}
