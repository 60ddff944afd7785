//! The daemon dies before any one of its writes and repeats its step, or a client stops there for
//! good, while the others go on.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::{Opening, join, model, queued, uses};
use crate::atomic::{Memory, dies_after, use_memory};
use crate::direct::{Gate, Refusal, Use};

/// Runs a step as far as the process gets, and says whether it has died.
type Mortal<'a> = &'a dyn Fn(&mut dyn FnMut()) -> bool;

/// Runs a model with a death before the first write, then before the second, and so on.
fn with_each_death(preemptions: usize, run: fn(Mortal<'_>)) {
    for writes in 0.. {
        let has_died = Arc::new(AtomicBool::new(false));
        model(preemptions, {
            let has_died = Arc::clone(&has_died);
            move || {
                run(&|step| {
                    let is_dead = dies_after(writes, step);
                    has_died.fetch_or(is_dead, Relaxed);
                    is_dead
                });
            }
        });
        if !has_died.load(Relaxed) {
            return;
        }
    }
}

/// The daemon may also die after its last write, before it has journaled the step.
fn repeat<T>(mortal: Mortal<'_>, step: impl Fn() -> T) -> T {
    mortal(&mut || drop(step()));
    step()
}

#[test]
fn a_repeated_append_adds_each_message_once() {
    with_each_death(1, |mortal| {
        let ring = Opening::with_offers(&[]);
        let consumer = ring.spawn(1, |it| it.get().ok());
        repeat(mortal, || ring.offer(0, &[1, 2]));
        assert_eq!(Vec::from_iter(join(consumer).into_iter().chain(ring.drain())), [1, 2]);
    });
}

#[test]
fn a_repeated_stocking_frees_no_cell() {
    with_each_death(2, |mortal| {
        let ring = Opening::new(1, [0, 0]);
        let producer = ring.spawn(1, |it| it.loan(1).is_ok());
        repeat(mortal, || ring.stock(ring.key, 1, 1, &[ring.block()], true));
        let expected = join(producer).then_some(Use::Loaned(1));
        assert_eq!(uses(&ring.close(ring.key, &[0, 1])), expected.as_slice());
    });
}

#[test]
fn a_repeated_closing_finds_what_clients_have_done() {
    use_memory(Memory::Sequential);
    with_each_death(1, |mortal| {
        let ring = Opening::with_puts(2, 2, &[1]);
        let client = ring.spawn(1, |it| (it.put(2).is_ok(), it.get().ok()));
        let left = queued(&repeat(mortal, || ring.end()));
        let (has_put, got) = join(client);
        let found = Vec::from_iter(got.into_iter().chain(left));
        assert_eq!(found, [1, 2][..1 + usize::from(has_put)]);
    });
}

#[test]
fn a_repeated_closing_wakes_a_consumer() {
    use_memory(Memory::Fenced);
    with_each_death(1, |mortal| {
        let ring = Opening::new(1, [0, 0]);
        let consumer = ring.spawn(1, |it| it.await_get());
        repeat(mortal, || ring.end());
        assert_eq!(join(consumer), None);
    });
}

#[test]
fn a_repeated_append_wakes_a_consumer() {
    use_memory(Memory::Fenced);
    with_each_death(1, |mortal| {
        let ring = Opening::with_offers(&[]);
        let consumer = ring.spawn(1, |it| it.await_get());
        repeat(mortal, || ring.offer(0, &[1]));
        assert_eq!(join(consumer), Some(1));
    });
}

#[test]
fn a_repeated_diversion_wakes_a_producer() {
    use_memory(Memory::Fenced);
    with_each_death(1, |mortal| {
        let ring = Opening::with_puts(1, 1, &[1]);
        let producer = ring.spawn(1, |it| it.await_put(2));
        assert!(repeat(mortal, || ring.set_gate(ring.key, Gate::Diverted)));
        assert_eq!(join(producer), Err(Refusal::Gate(Gate::Diverted)));
    });
}

#[test]
fn a_producer_that_stops_holds_nobody_up() {
    with_each_death(1, |mortal| {
        let ring = Opening::new(2, [2, 0]);
        let other = ring.spawn(1, |it| it.put(1).map(|()| it.get().unwrap()));
        let has_stopped = mortal(&mut || ring.client(2).put(2).unwrap());
        let mut found = vec![join(other).unwrap()];
        found.extend(queued(&ring.end()));
        found.sort_unstable();
        assert!(found == [1, 2] || (has_stopped && found == [1]));
    });
}

#[test]
fn a_claimant_that_stops_holds_nobody_up_and_loses_nothing() {
    with_each_death(1, |mortal| {
        let ring = Opening::with_puts(2, 2, &[1, 2]);
        let other = ring.spawn(1, |it| it.get().unwrap());
        mortal(&mut || drop(ring.client(2).take(true)));
        let (got, inventory) = (join(other), ring.end());
        let [left] = &inventory.occupants[..] else { panic!("a message is lost or repeated") };
        assert_eq!(*left.bytes, [3 - got]);
        assert!(matches!(left.usage, Use::Queued(1) | Use::Taken(..)));
    });
}

/// A client dies in a put, perhaps with the one wake-up that was due, and then it hangs up.
fn die_while_another_sleeps(mortal: Mortal<'_>, closes: bool) {
    let ring = Opening::new(2, [2, 0]);
    let consumer = ring.spawn(1, |it| it.await_get());
    if mortal(&mut || ring.client(2).put(1).unwrap()) && closes {
        ring.end();
    }
    join(consumer);
}

#[test]
fn the_closing_after_a_hang_up_wakes_those_whom_the_dead_client_did_not() {
    use_memory(Memory::Fenced);
    with_each_death(1, |mortal| die_while_another_sleeps(mortal, true));
}

#[test]
#[should_panic = "deadlock"]
fn a_hang_up_needs_the_closing() {
    use_memory(Memory::Fenced);
    with_each_death(1, |mortal| die_while_another_sleeps(mortal, false));
}
