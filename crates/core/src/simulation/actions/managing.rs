//! Opening, looking at, ending and letting go of queues.

use brokerd_protocol::{Handle, Order, Request, Settings, WhenFull};

use super::Family;
use crate::ClientId;
use crate::simulation::actor::{Kind, Purpose};
use crate::simulation::dice::Dice;
use crate::simulation::world::World;

pub const ALL: Family = &[
    (3, open),
    (2, subscribe),
    (1, open_dead_letters),
    (2, hold),
    (1, release_queue),
    (25, release_objects),
    (4, look),
    (3, join),
    (2, requeue),
    (1, make_durable),
    (1, end),
    (1, end_topic),
    (4, cancel),
];

pub const OPENED: Purpose = Purpose::Hold(Kind::Queue);

pub fn settings(dice: &mut Dice) -> Box<Settings> {
    let mut settings = Settings::new();
    settings.max_items = dice.rarely(2, &[1, 2, 4, 8, 30]);
    settings.max_bytes = dice.rarely(5, &[100, 3000, 40_000]);
    settings.order = dice.rarely(3, &[Order::Priority, Order::Shuffle]);
    settings.when_full = dice.rarely(3, &[WhenFull::Refuse, WhenFull::DropOldest]);
    settings.max_attempts = dice.rarely(2, &[1, 2, 3]);
    settings.ttl_us = dice.rarely(10, &[10_000, 500_000]);
    settings.producers = dice.rarely(4, &[2, 3]);
    if settings.order == Some(Order::Shuffle) {
        settings.min_after_dequeue = dice.rarely(2, &[1, 3]);
    }
    Box::new(settings)
}

/// Whatever the mix, a client has something to work with.
pub fn have_a_queue(world: &mut World, client: ClientId) -> Option<()> {
    let Some(queue) = world.held(client, &[Kind::Queue]) else { return open(world, client) };
    let id = world.broker.state.queues.find(queue).ok()?;
    if world.broker.state.queues.table()[id].check_open().is_err() && world.dice.one_in(8) {
        let holds = &mut world.actor(client).holds;
        holds.remove(holds.iter().position(|hold| hold.block.handle == queue)?);
        world.ask(client, Purpose::Nothing, Request::Delete { queue });
        world.tell(client, Request::Release { handle: queue });
    }
    Some(())
}

fn open(world: &mut World, client: ClientId) -> Option<()> {
    let name = world.dice.of(&[Some("a"), Some("a"), Some("a"), Some("a"), Some("b"), None]);
    let exists = name.is_some_and(|name| world.broker.state.queues.names().contains_key(name));
    let mut settings =
        if exists && !world.dice.one_in(8) { Box::default() } else { settings(&mut world.dice) };
    if world.drive.is_some() && !exists && name.is_some() {
        settings.durable = Some(!world.dice.one_in(3));
    }
    world.ask(client, OPENED, Request::Open { name, settings, existing: false });
    Some(())
}

fn subscribe(world: &mut World, client: ClientId) -> Option<()> {
    let Some(topic) = world.held(client, &[Kind::Topic]) else {
        world.ask(client, Purpose::Hold(Kind::Topic), Request::Topic { name: "t", history: 0 });
        return Some(());
    };
    let group = world.dice.rarely(2, &["g", "g", "h"]);
    let settings = if world.dice.one_in(3) { Box::default() } else { settings(&mut world.dice) };
    world.ask(client, OPENED, Request::Subscribe { topic, group, settings });
    Some(())
}

fn open_dead_letters(world: &mut World, client: ClientId) -> Option<()> {
    let request = if world.dice.one_in(4) {
        let settings = Box::new(Settings::new().max_items(1));
        Request::Open { name: Some("a.dead"), settings, existing: false }
    } else {
        Request::DeadLetters { queue: world.held(client, &[Kind::Queue])? }
    };
    world.ask(client, OPENED, request);
    Some(())
}

/// Holds what a message contained, or what another client has.
fn hold(world: &mut World, client: ClientId) -> Option<()> {
    let other = world.someone(|_| true)?;
    let handle = world.held(other, &[Kind::Queue, Kind::Sealed, Kind::Contained])?;
    world.ask(client, Purpose::Hold(Kind::Sealed), Request::Hold { handle });
    Some(())
}

fn release(world: &mut World, client: ClientId, kinds: &[Kind]) -> Option<()> {
    let index = world.dice.pick(world.actors[&client].holding(kinds))?;
    let handle = world.actor(client).holds.remove(index).block.handle;
    world.tell(client, Request::Release { handle });
    Some(())
}

fn release_queue(world: &mut World, client: ClientId) -> Option<()> {
    release(world, client, &[Kind::Queue, Kind::Topic])
}

fn release_objects(world: &mut World, client: ClientId) -> Option<()> {
    let kinds = [Kind::Kept, Kind::Sealed, Kind::Received, Kind::Contained];
    if world.dice.one_in(8) {
        return release(world, client, &[Kind::Loan]);
    }
    (0..=world.dice.below(4)).filter_map(|_| release(world, client, &kinds)).last()
}

/// Asks what `request` makes of one of the client's queues.
pub fn ask_of_queue(
    world: &mut World,
    client: ClientId,
    request: impl FnOnce(&mut Dice, Handle) -> Request<'static>,
) -> Option<()> {
    let queue = world.held(client, &[Kind::Queue])?;
    let request = request(&mut world.dice, queue);
    world.ask(client, Purpose::Nothing, request);
    Some(())
}

fn look(world: &mut World, client: ClientId) -> Option<()> {
    ask_of_queue(world, client, |dice, queue| match dice.below(8) {
        0 => Request::Status {},
        1 => Request::Describe { queue },
        2 => Request::ListQueues { from: 0 },
        3 => Request::ListClients { from: 0 },
        4 => Request::Peek { queue, count: 3, which: Default::default() },
        _ => Request::Size { queue },
    })
}

fn join(world: &mut World, client: ClientId) -> Option<()> {
    ask_of_queue(world, client, |dice, queue| match dice.below(2) {
        0 => Request::TaskDone { queue },
        _ => Request::Join { queue, timeout: dice.timeout(), tasks: dice.one_in(3) },
    })
}

fn requeue(world: &mut World, client: ClientId) -> Option<()> {
    ask_of_queue(world, client, |dice, queue| Request::Requeue {
        queue,
        count: dice.rarely(2, &[0, 1, 2, u64::MAX]),
    })
}

fn make_durable(world: &mut World, client: ClientId) -> Option<()> {
    world.drive.as_ref()?;
    ask_of_queue(world, client, |_, queue| Request::Update {
        queue,
        settings: Settings::new().durable(true).into(),
    })
}

fn end(world: &mut World, client: ClientId) -> Option<()> {
    ask_of_queue(world, client, |dice, queue| match dice.below(5) {
        0 => Request::Delete { queue },
        1 | 2 => Request::Purge { queue },
        _ => Request::Shutdown { queue, immediate: dice.one_in(3) },
    })
}

fn end_topic(world: &mut World, client: ClientId) -> Option<()> {
    let queue = world.held(client, &[Kind::Topic])?;
    if !world.dice.one_in(4) {
        world.ask(client, Purpose::Nothing, Request::Purge { queue });
        return Some(());
    }
    let holds = &mut world.actor(client).holds;
    holds.remove(holds.iter().position(|hold| hold.block.handle == queue)?);
    world.ask(client, Purpose::Nothing, Request::Delete { queue });
    world.tell(client, Request::Release { handle: queue });
    Some(())
}

/// Gives up a request that waits, or a lane.
fn cancel(world: &mut World, client: ClientId) -> Option<()> {
    let actor = &world.actors[&client];
    let request = world.dice.pick(actor.unanswered.keys().chain(&actor.open_lanes).copied())?;
    world.actor(client).lanes.remove(&request);
    world.tell(client, Request::Cancel { request });
    Some(())
}
