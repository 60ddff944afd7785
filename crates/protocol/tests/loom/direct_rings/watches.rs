//! The daemon sees a put or a take that races with its watch, or else is told of it.

use super::{Opening, join, model};
use crate::atomic::{Memory, Sabotage, sabotage, use_memory};
use crate::direct::Watch;

fn put() {
    use_memory(Memory::Fenced);
    let ring = Opening::new(1, [1, 0]);
    let producer = ring.spawn(1, |it| it.put(1).is_ok() && it.seat.take_report());
    ring.watch(Watch { put: Some(0), take: None });
    let is_seen = ring.span(ring.key).unwrap().tail > 0;
    assert!(join(producer) || is_seen, "the daemon has missed it");
}

fn take() {
    use_memory(Memory::Fenced);
    let ring = Opening::with_offers(&[1]);
    let consumer = ring.spawn(1, |it| it.get().is_ok() && it.seat.take_report());
    ring.watch(Watch { put: None, take: Some(0) });
    let is_seen = ring.span(ring.key).unwrap().head > 0;
    assert!(join(consumer) || is_seen, "the daemon has missed it");
}

/// A seat answers each watch only once, and the daemon moves its watch on meanwhile.
#[test]
fn a_seat_that_has_answered_one_watch_answers_the_next() {
    use_memory(Memory::Fenced);
    model(3, || {
        let ring = Opening::with_offers(&[1, 2]);
        ring.watch(Watch { put: None, take: Some(0) });
        let consumer =
            ring.spawn(1, |it| [(); 2].map(|()| it.get().is_ok() && it.seat.take_report()));
        ring.watch(Watch { put: None, take: Some(1) });
        let is_seen = ring.span(ring.key).unwrap().head > 1;
        assert!(join(consumer)[1] || is_seen, "the daemon has missed it");
    });
}

macro_rules! watched {
    ($($model:ident),*) => {$(
        mod $model {
            use super::*;

            #[test]
            fn is_seen_or_reported() {
                model(3, $model);
            }

            #[test]
            #[should_panic = "the daemon has missed it"]
            fn needs_the_fence_after_the_watch() {
                sabotage(Sabotage::NoFences);
                model(3, $model);
            }

            #[test]
            #[should_panic = "the daemon has missed it"]
            fn must_read_the_watch_afterwards() {
                sabotage(Sabotage::EarlyLoads);
                model(3, $model);
            }
        }
    )*};
}

watched!(put, take);
