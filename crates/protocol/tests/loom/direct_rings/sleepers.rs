//! No wake-up is lost. The futex has no time limit here, so loom reports one as a deadlock.

use super::{Opening, join, model, sorted};
use crate::atomic::{Memory, Sabotage, sabotage, use_memory};
use crate::direct::{Gate, Refusal, Wait};

fn a_put_wakes_a_consumer() {
    let ring = Opening::new(1, [1, 0]);
    let consumer = ring.spawn(1, |it| it.await_get());
    ring.client(2).put(1).unwrap();
    assert_eq!(join(consumer), Some(1));
}

fn an_append_wakes_a_consumer() {
    let ring = Opening::with_offers(&[]);
    let consumer = ring.spawn(1, |it| it.await_get());
    ring.offer(0, &[1]);
    assert_eq!(join(consumer), Some(1));
}

fn the_closing_wakes_all_consumers() {
    let ring = Opening::new(1, [0, 0]);
    let consumers = [1, 2].map(|seat| ring.spawn(seat, |it| it.await_get()));
    ring.end();
    assert_eq!(consumers.map(join), [None; 2]);
}

/// The daemon notifies once for both messages.
fn one_consumer_wakes_the_next_after_an_append() {
    let ring = Opening::with_offers(&[]);
    let consumers = [1, 2].map(|seat| ring.spawn(seat, |it| it.await_get().unwrap()));
    ring.offer(0, &[1, 2]);
    assert_eq!(sorted(consumers.map(join)), [1, 2]);
}

/// The second put notifies nobody until the first sleeper has woken.
fn one_consumer_wakes_the_next_after_two_puts() {
    let ring = Opening::new(2, [2, 0]);
    let consumers = [1, 2].map(|seat| ring.spawn(seat, |it| it.await_get().unwrap()));
    [1, 2].into_iter().for_each(|byte| ring.client(0).put(byte).unwrap());
    assert_eq!(sorted(consumers.map(join)), [1, 2]);
}

fn a_take_wakes_a_producer() {
    let ring = Opening::with_puts(1, 2, &[1]);
    let producer = ring.spawn(1, |it| it.await_put(2));
    assert_eq!(ring.client(2).get(), Ok(1));
    assert_eq!(join(producer), Ok(()));
}

fn a_take_wakes_a_producer_that_holds_out_for_a_batch() {
    let ring = Opening::with_puts(2, 1, &[1]);
    let producer = ring.spawn(1, |it| it.wait(Wait::Consumers));
    assert_eq!(ring.client(2).get(), Ok(1));
    join(producer);
}

fn one_producer_wakes_the_next() {
    let ring = Opening::with_offers(&[1, 2]);
    ring.stock(ring.key, 0, 2, &[], true);
    assert!(ring.set_gate(ring.key, Gate::Open));
    let producers = [3, 4].map(|byte| ring.spawn(byte.into(), move |it| it.await_put(byte)));
    let mut consumer = ring.client(0);
    assert_eq!([consumer.get(), consumer.get()], [Ok(1), Ok(2)]);
    assert_eq!(producers.map(join), [Ok(()); 2]);
}

fn the_end_of_a_pause_wakes_a_producer() {
    let ring = Opening::new(1, [1, 0]);
    let producer = ring.spawn(1, |it| it.await_put(1));
    assert!(ring.set_gate(ring.key, Gate::Paused) && ring.set_gate(ring.key, Gate::Open));
    assert_eq!(join(producer), Ok(()));
}

fn a_diversion_wakes_all_producers() {
    let ring = Opening::with_puts(1, 1, &[1]);
    let producers = [1, 2].map(|seat| ring.spawn(seat, |it| it.await_put(2)));
    assert!(ring.set_gate(ring.key, Gate::Diverted));
    assert_eq!(producers.map(join), [Err(Refusal::Gate(Gate::Diverted)); 2]);
}

fn the_closing_wakes_a_producer() {
    let ring = Opening::with_puts(1, 1, &[1]);
    let producer = ring.spawn(1, |it| it.await_put(2));
    ring.end();
    assert_eq!(join(producer), Err(Refusal::Gate(Gate::Closed)));
}

/// The opening forgets the sleepers so far, while one of them may still be on its way in or out.
fn a_slow_sleeper_takes_no_wake_up_from_a_later_opening() {
    let old = Opening::new(1, [1, 0]);
    let slow = old.spawn(1, |it| it.wait(Wait::Message));
    old.end();
    let new = old.next();
    let consumer = new.spawn(2, |it| it.await_get());
    new.client(0).put(1).unwrap();
    assert_eq!(join(consumer), Some(1));
    join(slow);
}

/// Each model holds on its memory up to its number of preemptions, and deadlocks with each of its sabotages.
macro_rules! wake_ups {
    ($($model:ident: $memory:ident $preemptions:literal $(, $name:ident = $sabotage:ident)*;)*) => {$(
        mod $model {
            use super::*;

            #[test]
            fn always() {
                use_memory(Memory::$memory);
                model($preemptions, $model);
            }

            $(
                #[test]
                #[should_panic = "deadlock"]
                fn $name() {
                    sabotage(Sabotage::$sabotage);
                    always();
                }
            )*
        }
    )*};
}

wake_ups! {
    a_put_wakes_a_consumer: Fenced 2, not_without_fences = NoFences, not_with_early_loads = EarlyLoads;
    an_append_wakes_a_consumer: Fenced 2, not_without_fences = NoFences;
    the_closing_wakes_all_consumers: Sequential 2, not_with_one_wake_up = SingleWakeUps;
    one_consumer_wakes_the_next_after_an_append: Sequential 2, not_unless_passed_on = NoPassingOn;
    one_consumer_wakes_the_next_after_two_puts: Sequential 2, not_unless_passed_on = NoPassingOn;
    a_take_wakes_a_producer: Fenced 2, not_without_fences = NoFences, not_with_early_loads = EarlyLoads;
    a_take_wakes_a_producer_that_holds_out_for_a_batch: Fenced 2, not_without_fences = NoFences;
    one_producer_wakes_the_next: Sequential 1, not_unless_passed_on = NoPassingOn;
    the_end_of_a_pause_wakes_a_producer: Fenced 2, not_without_fences = NoFences;
    a_diversion_wakes_all_producers: Sequential 2, not_with_one_wake_up = SingleWakeUps;
    the_closing_wakes_a_producer: Fenced 1, not_without_fences = NoFences;
    a_slow_sleeper_takes_no_wake_up_from_a_later_opening: Sequential 2;
}
