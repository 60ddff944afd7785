//! A seeded simulation of the broker, with clients that stall, cheat and die.
//!
//! Each action lets a client (an `actor`) or the `world` do something. After every call into
//! the broker, its outputs go to the reference `model` of queues and the `ledger` of references,
//! each part recomputes its counts, and the `audit` compares the broker with its clients.
//!
//! To cover a new kind of request, add a table of actions to `actions::FAMILIES`, and what must
//! always hold to `audit::CHECKS`. The model lets requests that it does not know pass.

// Other crates use only the recordings.
#![cfg_attr(not(test), allow(dead_code, unused_imports))]

mod actions;
mod actor;
mod audit;
mod calls;
mod copies;
mod dice;
mod drive;
mod ending;
mod host;
mod ledger;
mod model;
mod rig;
#[cfg(test)]
mod scaling;
mod tape;
mod world;

use std::ops::Range;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{env, thread};

use self::actions::Menu;
pub use self::calls::record_calls;
pub use self::dice::Dice;
pub use self::drive::record_durable;
pub use self::tape::{Move, Tape};
use self::world::World;

const QUICK_SEEDS: u64 = 40;
const ACTIONS_PER_RUN: usize = 400;

/// A run takes a fraction of a second, so by then the broker is going round in circles.
const LIVELOCK_AFTER: Duration = Duration::from_secs(300);

/// Plays one seed to its end. `restore_every` so many actions, the state is saved and loaded.
fn run(seed: u64, restore_every: Option<usize>) -> World {
    play(World::new(seed), Menu::new, ACTIONS_PER_RUN, restore_every)
}

/// A run with queues, references and tasks.
pub fn record_queues(seed: u64, actions: usize) -> Tape {
    Tape::of(play(World::recorded(World::new(seed), seed), Menu::new, actions, None).broker)
}

/// A run in which direct rings open and close.
pub fn record_direct_rings(seed: u64, actions: usize) -> Tape {
    Tape::of(
        play(World::recorded(World::roomy(seed), seed), Menu::with_direct_rings, actions, None)
            .broker,
    )
}

/// A run in which backlogs and values go to the disk and come back.
pub fn record_spilling(seed: u64, actions: usize) -> Tape {
    let world = World::recorded(World::cramped(seed), seed).spilling();
    Tape::of(play(world, Menu::with_spilling, actions, None).broker)
}

/// A run in which actors start, die and restart.
pub fn record_actors(seed: u64, actions: usize) -> Tape {
    let world = World::recorded(World::roomy(seed), seed);
    Tape::of(play(world, Menu::with_actors, actions, None).broker)
}

fn play(
    mut world: World,
    menu: fn(&mut Dice) -> Menu,
    actions: usize,
    restore_every: Option<usize>,
) -> World {
    let menu = menu(&mut world.dice);
    for count in 1..=actions {
        menu.act(&mut world);
        if restore_every.is_some_and(|every| count % every == 0) {
            world.broker.save_and_restore();
        }
    }
    world.wind_down();
    world
}

/// `BROKERD_SIM_SEEDS` is one seed, or a range such as `0..100000`.
pub fn seeds(quick: u64) -> Range<u64> {
    let Ok(text) = env::var("BROKERD_SIM_SEEDS") else { return 0..quick };
    let number = |text: &str| text.parse().expect("BROKERD_SIM_SEEDS is like 7 or 0..1000");
    match text.split_once("..") {
        Some((start, end)) => number(start)..number(end),
        None => number(&text)..number(&text) + 1,
    }
}

/// Names the seed at which `check` panics or hangs.
fn for_each_seed(seeds: Range<u64>, check: fn(u64)) {
    let (passed, progress) = mpsc::channel();
    let mut work = seeds.clone();
    thread::spawn(move || {
        work.try_for_each(|seed| {
            check(seed);
            passed.send(())
        })
    });
    for seed in seeds {
        let fate = match progress.recv_timeout(LIVELOCK_AFTER) {
            Ok(()) => continue,
            Err(RecvTimeoutError::Timeout) => "hangs",
            Err(RecvTimeoutError::Disconnected) => "fails",
        };
        panic!("seed {seed} {fate}; replay it with BROKERD_SIM_SEEDS={seed} BROKERD_SIM_TRACE=1");
    }
}

#[test]
fn the_broker_agrees_with_the_model() {
    for_each_seed(seeds(QUICK_SEEDS), |seed| drop(run(seed, None)));
}

#[test]
fn direct_rings_agree_with_the_model() {
    for_each_seed(seeds(QUICK_SEEDS / 3), |seed| {
        play(World::roomy(seed), Menu::with_direct_rings, ACTIONS_PER_RUN, Some(37));
    });
}

#[test]
fn spilling_agrees_with_the_model() {
    for_each_seed(seeds(QUICK_SEEDS / 3), |seed| {
        play(World::cramped(seed).spilling(), Menu::with_spilling, ACTIONS_PER_RUN, Some(37));
    });
}

#[test]
fn actors_and_resources_agree_with_the_ledger() {
    for_each_seed(seeds(QUICK_SEEDS / 3), |seed| {
        play(World::roomy(seed), Menu::with_actors, ACTIONS_PER_RUN, Some(37));
    });
}

#[test]
fn a_restored_broker_gives_the_same_outputs() {
    for_each_seed(seeds(QUICK_SEEDS / 10), |seed| {
        let outputs = |restore_every| run(seed, restore_every).broker.host.digest();
        assert_eq!(outputs(None), outputs(Some(37)));
    });
}
