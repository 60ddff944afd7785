//! The broker's clock starts anew with the machine, so times on the disk are the wall clock's.

use std::time::{Duration, SystemTime};

use crate::server::now;
use brokerd_core::{Change, Standing};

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
        let standing = match change {
            Change::Put(arrival) => &mut arrival.standing,
            Change::Move(standing) => standing,
            _ => return,
        };
        standing.since = standing.since.saturating_add(self.wall).saturating_sub(self.broker);
    }

    pub fn prepare_for_broker(self, standing: &mut Standing) {
        let since = standing.since.saturating_add(self.broker);
        standing.since = since.saturating_sub(self.wall);
        // The broker cannot count from before its clock began.
        let uncounted = Duration::from_nanos(self.wall.saturating_sub(since));
        standing.ttl = standing.ttl.map(|ttl| ttl.saturating_sub(uncounted));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use brokerd_log::simulated::standing;

    #[test]
    fn a_deadline_stays_where_it_was_across_a_reboot() {
        let before = Clocks { broker: 5_000, wall: 1_000_000 };
        let after = Clocks { broker: 10, wall: 1_000_500 };
        let reboot = |since, ttl| {
            let ttl = Some(Duration::from_nanos(ttl));
            let mut change = Change::Move(Box::new(Standing { since, ttl, ..standing(1) }));
            before.prepare_for_disk(&mut change);
            let Change::Move(mut standing) = change else { unreachable!() };
            after.prepare_for_broker(&mut standing);
            (standing.since, standing.ttl.unwrap().as_nanos())
        };
        assert_eq!(reboot(5_800, 70), (310, 70), "a delay has 300 left");
        assert_eq!(reboot(4_900, 1_000), (0, 410), "a time to live has 400 left");
        assert_eq!(reboot(4_900, 50), (0, 0), "it ran out meanwhile");
    }
}
